"""Factorisations and triangular solves of many tiny matrices, written as elementwise operations.

XLA calls LAPACK once for each matrix of a batch. The functions here take the batch with each
matrix's row and column axes *first*, so that every operation is vectorised over the matrices. They
give the results of JAX's `lu`, `cholesky` and `triangular_solve`.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from . import ops, written_out
from .jaxprs import avals_of
from .layouts import Laid, Order
from .types import Array, Eqn

_is_lu = ops.Named("lu")
_is_cholesky = ops.Named("cholesky")
_is_triangular_solve = ops.Named("triangular_solve")


def rows(eqn: Eqn) -> int | None:
    """Returns the size of the real, square matrix of `eqn`, or `None` for any other equation."""
    if not (_is_lu(eqn) or _is_cholesky(eqn) or _is_triangular_solve(eqn)):
        return None
    matrix = avals_of(eqn.invars)[0]
    is_real = matrix.dtype in (jnp.float32, jnp.float64)
    return matrix.shape[-1] if is_real and 0 < matrix.shape[-1] == matrix.shape[-2] else None


def _index(x: Array, axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, x.shape, axis)


def _swapped(x: Array, k: int, other: Array) -> Array:
    """Exchanges row `k` of `x` with the later row `other`, which differs between the matrices."""
    other = jnp.broadcast_to(other, x.shape[1:])
    found = functools.reduce(lambda a, i: jnp.where(other == i, x[i], a), range(k, len(x)), x[k])
    row = _index(x, 0)
    return jnp.where(row == k, found[None], jnp.where(row == other[None], x[k][None], x))


def _lu(a: Array) -> list[Array]:
    """Gaussian elimination with partial pivoting. Returns the factors, pivots and permutation."""
    n, pivots, permutation = len(a), [], _index(a[0], 0)
    row, column = _index(a, 0), _index(a, 1)
    for k in range(n - 1):
        pivot, largest = jnp.full(a.shape[2:], k, jnp.int32), jnp.abs(a[k, k])
        for i in range(k + 1, n):
            pivot = jnp.where(jnp.abs(a[i, k]) > largest, i, pivot)
            largest = jnp.maximum(largest, jnp.abs(a[i, k]))
        pivots.append(pivot := lax.optimization_barrier(pivot))
        a, permutation = lax.optimization_barrier([_swapped(x, k, pivot) for x in (a, permutation)])
        # As in LAPACK, a column of zeros is left as it is.
        factors = (a[:, k] / jnp.where(a[k, k] == 0, 1, a[k, k])[None])[:, None]
        below = jnp.where(column == k, factors, a - factors * a[k][None])
        a = lax.optimization_barrier(jnp.where((row > k) & (column >= k), below, a))
    return [a, jnp.stack([*pivots, jnp.full(a.shape[2:], n - 1, jnp.int32)]), permutation]


def _cholesky(a: Array) -> list[Array]:
    """Returns the lower factor, whose lower triangle is NaN unless `a` is positive definite."""
    row, column = _index(a, 0), _index(a, 1)
    for k in range(len(a)):
        root = jnp.where(a[k, k] > 0, jnp.sqrt(a[k, k]), jnp.nan)[None]
        new = jnp.where(_index(a[0], 0) == k, root, a[:, k] / root)
        rest = jnp.where((row > k) & (column > k), a - new[:, None] * new[None], a)
        a = lax.optimization_barrier(jnp.where(column == k, new[:, None], rest))
    # A pivot that is not positive makes NaN of every later one.
    factor = jnp.where(jnp.isnan(a[-1, -1])[None, None], jnp.nan, a)
    return [jnp.where(row >= column, factor, 0)]


def _triangular_solve(eqn: Eqn, a: Array, b: Array) -> list[Array]:
    # A solve from the right is the transpose of a solve from the left.
    params, swap = eqn.params, lambda x, when: jnp.swapaxes(x, 0, 1) if when else x
    is_transposed = params["transpose_a"] == params["left_side"]
    a, b = swap(a, is_transposed), swap(b, not params["left_side"])
    solved: dict[int, Array] = {}
    for i in range(len(a))[:: 1 if params["lower"] != is_transposed else -1]:
        x = functools.reduce(lambda x, j: x - a[i, j][None] * solved[j], solved, b[i])  # noqa: B023
        solved[i] = x if params["unit_diagonal"] else x / a[i, i][None]
    return [swap(jnp.stack([solved[i] for i in sorted(solved)]), not params["left_side"])]


def evaluate(eqn: Eqn, args: Sequence[Laid], batch: Order) -> list[Laid]:
    """Returns the results of an equation that has `rows`. `batch` orders the batch axes."""
    order = lambda rank: (*range(len(batch), rank), *batch)

    def run(*arrays: Array) -> list[Array]:
        method = _lu if _is_lu(eqn) else _cholesky if _is_cholesky(eqn) else None
        return method(*arrays) if method else _triangular_solve(eqn, *arrays)

    outs = written_out.fenced(run, *(x.to(order(len(x.order))) for x in args))
    return [Laid(x, order(x.ndim)) for x in outs]
