"""Deciding whether a loop's step is small, and so runs best with the lanes of a `vmap` last.

The question is asked once, of the user's own step. Every derivative and every batch of that loop
inherits the answer, so a replay has the arithmetic of the first pass.
"""

import math
from collections.abc import Iterable

from .._ir.access import is_read, is_write
from .._jax import Aval, Eqn, avals_of, ops
from .._jax.graph import anywhere_in
from .._memory.cost_model import LayoutCosts


def _entries(avals: Iterable[Aval]) -> int | float:
    """Returns the size of the largest of `avals`, which is infinite if it is symbolic."""
    sizes = (math.prod(getattr(aval, "shape", ())) for aval in avals)
    return max((size if isinstance(size, int) else math.inf for size in sizes), default=0)


def is_small(eqns: Iterable[Eqn], costs: LayoutCosts) -> bool:
    """Whether `eqns` compute only on small arrays. They may read and write rows of large ones."""

    def is_large(eqn: Eqn) -> bool:
        if ops.inner_jaxprs(eqn) or is_write(eqn) or ops.is_indexing(eqn):
            return False
        touched = eqn.outvars if is_read(eqn) else [*eqn.invars, *eqn.outvars]
        return ops.is_convolution(eqn) or _entries(avals_of(touched)) > costs.most_entries

    return costs.most_entries > 0 and not any(anywhere_in(eqn, is_large) for eqn in eqns)
