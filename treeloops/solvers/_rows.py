"""Products with a history of vectors.

A solver keeps its last few vectors as *rows*: a `Vector` whose arrays each have one more axis in
front. Small products are written elementwise, because under `vmap` a matrix product is one library
call for each lane. Large products are computed at full precision on any device.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._frontend.vectors import Vector, dtype_of
from .._jax import Array
from .._memory.cost_model import cost_model
from .._rewrites.precision import exact


def _contract(rows: Array, other: Array) -> Array:
    """Contracts `rows`, of shape `(m, *shape)`, with an array of `shape` or of `(k, *shape)`."""
    own = tuple(range(1, rows.ndim))
    if other.ndim < rows.ndim and other.size <= cost_model().solver.elementwise_entries:
        return jnp.sum(rows * other[None], axis=own)
    axes = own, tuple(range(other.ndim - len(own), other.ndim))
    sharding = jax.P() if any(_jax.spec(jax.typeof(rows))) else None
    return lax.dot_general(rows, other, (axes, ((), ())), exact(rows, other), out_sharding=sharding)


def products(rows: Vector, other: Vector) -> Array:
    """Returns the dot product of each row with `other`, or with each row of `other`."""
    parts = [_contract(x, y).astype(dtype_of(rows)) for x, y in zip(rows, other)]
    return functools.reduce(jnp.add, parts)


def combine(weights: Array, rows: Vector) -> Vector:
    """Returns the sum of the rows, each multiplied by its weight."""
    costs = cost_model().solver

    def weighted_sum(x: Array) -> Array:
        w = weights.astype(x.dtype)
        if len(x) <= costs.unrolled_history and x.size <= costs.elementwise_entries * len(x):
            return functools.reduce(lax.add, (w[j] * x[j] for j in range(len(x))))
        return jnp.tensordot(w, x, 1, precision=exact(w, x))

    return [weighted_sum(x) for x in rows]
