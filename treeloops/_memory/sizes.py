"""Counting the bytes that arrays take, from their types.

Every decision about memory uses this one count, so that checkpointing and `explain` agree.
"""

import math
from collections.abc import Iterable

from .. import _jax
from .._jax import Aval
from .cost_model import NOMINAL_SIZE


def num_bytes(avals: Iterable[Aval]) -> int:
    """Returns the total size on one device of arrays with these types.

    Only the explicit sharding that a type shows is taken into account. A symbolic dimension counts
    as `NOMINAL_SIZE`, and an array that has one counts as unsharded.
    """
    total = 0
    for aval in avals:
        shape = aval.shape
        if not all(isinstance(size, int) for size in shape):
            shape = [size if isinstance(size, int) else NOMINAL_SIZE for size in shape]
        elif any(_jax.spec(aval)):
            shape = aval.sharding.shard_shape(shape)
        total += math.prod(shape) * aval.dtype.itemsize
    return total
