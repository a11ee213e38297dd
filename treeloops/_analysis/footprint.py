"""Estimating the memory that each lane of a vectorised function holds at once.

A *lane* is one element of a `vmap`'s batch. The input is a traced function, and the output is a
number of bytes, from which a map over sliding windows chooses how many windows to vectorise at a
time. The estimate comes from jaxprs alone, so nothing is compiled.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp

from .. import _jax
from .._jax import Array, Aval, Constant, Jaxpr, avals_of, ops
from .._jax.graph import Graph, vars_in
from .._memory.sizes import num_bytes


def _axis_sizes(jaxpr: Jaxpr) -> Iterator[int]:
    """Yields the static size of each axis of each array in `jaxpr`, at any depth."""
    for aval in avals_of([*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]):
        yield from (size for size in getattr(aval, "shape", ()) if isinstance(size, int))
    for eqn in jaxpr.eqns:
        for inner in ops.inner_jaxprs(eqn):
            yield from _axis_sizes(inner)


def _peak_bytes(jaxpr: Jaxpr, size_of: Callable[[Aval], int]) -> int:
    """Returns the most bytes that are live at once, beyond the inputs, if nothing is fused."""
    last_use = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in vars_in(eqn.invars)}
    last_use |= dict.fromkeys(vars_in(jaxpr.outvars), len(jaxpr.eqns))
    # `freed[i]` is the number of bytes whose last use is equation `i`.
    freed, live_bytes, peak = [0] * (len(jaxpr.eqns) + 1), 0, 0
    for i, eqn in enumerate(jaxpr.eqns):
        inside = max((_peak_bytes(inner, size_of) for inner in ops.inner_jaxprs(eqn)), default=0)
        peak = max(peak, live_bytes + inside)
        for var, aval in zip(eqn.outvars, avals_of(eqn.outvars)):
            live_bytes += size_of(aval)
            freed[last_use.get(var, i)] += size_of(aval)
        peak, live_bytes = max(peak, live_bytes), live_bytes - freed[i]
    return peak


def bytes_per_lane(graph: Graph, consts: Sequence[Constant]) -> int:
    """Estimates the peak bytes for each lane of a `vmap` of `graph`, and of its gradient.

    The `vmap` is over the first input of `graph`, which is an index. The gradient is in the other
    inputs, whose values are `consts`. The estimate counts temporaries, results, residuals and
    cotangents, but no array that the lanes share.
    """
    # The function is traced with a prime number of lanes that divides none of its own axis sizes.
    # An array then belongs to the lanes exactly if one of its sizes is a multiple of that prime,
    # even after a reshape has merged the lane axis with another.
    sizes = set(_axis_sizes(graph.jaxpr)) - {0}
    primes = (n for n in itertools.count(3) if all(n % k for k in range(2, n)))
    lanes = next(n for n in primes if all(size % n for size in sizes))

    def size_of(aval: Aval) -> int:
        shape = aval.shape if hasattr(aval, "dtype") else ()
        batched = any(isinstance(size, int) and size % lanes == 0 for size in shape)
        return num_bytes([aval]) if batched else 0

    def value(*consts: Constant) -> list[Array]:
        return jax.vmap(lambda i: graph(i, *consts))(jnp.arange(lanes, dtype=jnp.int32))

    def with_gradient(*consts: Constant) -> list[Array]:
        inexact = {i: x for i, x in enumerate(consts) if _jax.is_inexact(jax.typeof(x))}

        def inexact_outputs(inexact: dict) -> tuple[list[Array], list[Array]]:
            outs = value(*(inexact.get(i, x) for i, x in enumerate(consts)))
            return list(filter(_jax.is_inexact, outs)), outs

        seeds, pullback, outs = jax.vjp(inexact_outputs, inexact, has_aux=True)
        return [*outs, *pullback(seeds)[0].values()]

    traced = functools.partial(_jax.to_jaxpr, avals=graph.in_avals[1:])
    try:
        jaxpr = traced(with_gradient)[0]
    except Exception:
        # The function has no reverse mode, which a user's rule may signal by any kind of error.
        jaxpr = traced(value)[0]
    return _peak_bytes(jaxpr, size_of) // lanes
