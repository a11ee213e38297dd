"""A loop whose number of steps is known when it starts.

An accelerator waits for the host at each test of a loop whose trip count the compiler does not
know. Unlike `lax.fori_loop`, `repeat` can take a traced number of steps in *unrolled chunks*, inner
loops of a known length, and so test its condition only once for each chunk.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax import Index

T = TypeVar("T")


def repeat(
    times: Index | int, body: Callable[[Index, T], T], init: T, unroll: int = 1, chunk: int = 1
) -> T:
    """Applies `carry = body(i, carry)` for each `i` below `times`, and returns the last carry.

    If `times` is a Python integer, XLA knows the trip count. Otherwise the loop takes `chunk` steps
    at a time while that many are left, and then one step at a time. `unroll` is as for `lax.scan`.
    """

    def step(carry: tuple[Index, T]) -> tuple[Index, T]:
        return carry[0] + 1, body(*carry)

    def several(length: int, carry: tuple[Index, T]) -> tuple[Index, T]:
        return lax.scan(lambda c, _: (step(c), None), carry, length=length, unroll=unroll)[0]

    if isinstance(times, int):
        return several(times, (jnp.int32(0), init))[1] if times else init
    carry, chunk = (jnp.zeros_like(times), init), max(chunk, unroll)
    if chunk > 1:
        # The test avoids `<=`. With that and a negative constant, the XLA of JAX 0.10.2 counts one
        # trip where there should be none.
        fits = lambda carry: carry[0] < times - np.int32(chunk - 1)
        carry = lax.while_loop(fits, functools.partial(several, chunk), carry)
    return lax.while_loop(lambda carry: carry[0] < times, step, carry)[1]
