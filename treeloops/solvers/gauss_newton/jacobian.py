"""The Jacobian `J` of the residuals, and the form in which it is a matrix.

Residuals and unknowns are flat arrays here. A Jacobian can be scaled, can say how large
its rows and columns are, and can solve the *damped* problem: the `s` that minimises
`|r + J s|² + damping |s|²`. It never forms `JᵀJ`, which would square the condition number.
"""

import abc
import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from ..._frontend.vectors import Real
from ..._jax import Array, Flag
from ..._memory.cost_model import cost_model

# A flat array, with an entry for each unknown or for each residual.
Flat = Float[Array, " _"]

# A column may depend on the earlier ones if this share of its length is left without them.
_DEPENDENT = 1e-3


class Damped(NamedTuple):
    """The solution of the damped problem."""

    step: Flat
    # By how much the step lowers the damped sum of squares.
    gain: Real
    # Whether the columns are known to be independent.
    is_regular: Flag


class AbstractJacobian(abc.ABC):
    @abc.abstractmethod
    def times(self, v: Flat) -> Flat: ...

    @abc.abstractmethod
    def transposed(self, u: Flat) -> Flat: ...

    @abc.abstractmethod
    def scaled(self, rows: Flat | None, columns: Flat | None) -> "AbstractJacobian":
        """Returns the Jacobian with its rows and its columns multiplied by these factors."""

    @abc.abstractmethod
    def terms(self, v: Flat) -> Flat:
        """Returns about the sum of the magnitudes of the terms in each entry of `J v`."""

    @abc.abstractmethod
    def column_sizes(self) -> Flat: ...

    @abc.abstractmethod
    def solve(self, r: Flat, damping: Real, free: Array, exactly: Flag, eps: float) -> Damped:
        """Solves the damped problem, in which only the columns that are `free` are not zero.

        Unless `exactly` is set, an iterative method may stop early.
        """

    def evened(self, sizes: Flat) -> Flat:
        """Returns sizes of rows or columns, without the differences that are only estimation."""
        return sizes


def _beyond_rounding(slope: Array, rounding: Array) -> Array:
    """Zeroes a slope that rounding could have made. Divided by a tiny pivot, it would be a leap."""
    return slope - lax.stop_gradient(jnp.where(jnp.abs(slope) <= rounding, slope, 0))


def _by_gram_schmidt(stacked: Array, rounding: Flat) -> tuple[Flat, Real, Flat]:
    """Solves a least-squares problem by modified Gram-Schmidt, in elementwise operations.

    The rows of `stacked` are the columns of the matrix, and then the residuals. Returns the step,
    its gain, and the squares of the pivots.
    """
    rest, factors, pivots, steps = stacked, [], [], []
    for k in range(len(stacked) - 1):
        products = jnp.sum(rest * rest[:1], axis=1)
        slope = _beyond_rounding(products[-1:], rounding[k])
        factors.append(jnp.concatenate([products[1:-1], slope]) / products[0])
        pivots.append(products[0])
        rest = rest[1:] - factors[-1][:, None] * rest[:1]
    for row in reversed(factors):
        steps.insert(0, -sum((row[j] * step for j, step in enumerate(steps)), row[-1]))
    gain = sum(row[-1] ** 2 * pivot for row, pivot in zip(factors, pivots))
    return jnp.stack(steps), jnp.asarray(gain), jnp.stack(pivots)


def _by_householder(stacked: Array, rounding: Flat) -> tuple[Flat, Real, Flat]:
    """Does the same as `_by_gram_schmidt` by a library's QR factorisation."""
    n = len(stacked) - 1
    # A last row keeps the residuals independent of the columns, so that QR has a derivative.
    last = (jnp.arange(n + 1) == n).astype(stacked.dtype)
    triangle = jnp.linalg.qr(jnp.concatenate([stacked.T, last[None]]), mode="r")
    pivots = jnp.diagonal(triangle)[:n]
    along = _beyond_rounding(triangle[:n, n], rounding / jnp.abs(pivots))
    step = lax.linalg.triangular_solve(triangle[:n, :n], -along[:, None], left_side=True)
    return step[:, 0], jnp.sum(along**2), pivots**2


@dataclasses.dataclass(frozen=True)
class Dense(AbstractJacobian):
    """A Jacobian that is stored by columns. Its products are elementwise, and so never rounded."""

    columns: Float[Array, "n m"]

    def times(self, v: Flat) -> Flat:
        return jnp.sum(self.columns * v[:, None], axis=0)

    def transposed(self, u: Flat) -> Flat:
        return jnp.sum(self.columns * u[None], axis=1)

    def scaled(self, rows: Flat | None, columns: Flat | None) -> "Dense":
        matrix = self.columns if rows is None else self.columns * rows[None]
        return Dense(matrix if columns is None else matrix * columns[:, None])

    def terms(self, v: Flat) -> Flat:
        return jnp.sum(jnp.abs(self.columns * v[:, None]), axis=0)

    def column_sizes(self) -> Flat:
        return jnp.max(jnp.abs(self.columns), axis=1)

    def solve(self, r: Flat, damping: Real, free: Array, exactly: Flag, eps: float) -> Damped:
        n, both = len(self.columns), jnp.concatenate([self.columns, r[None]])
        squares = jnp.sum(lax.stop_gradient(both) ** 2, axis=1)
        rounding = jnp.finfo(r.dtype).eps * jnp.sqrt(squares[:n] * squares[n])
        stacked = jnp.concatenate([both, jnp.sqrt(damping) * jnp.eye(n + 1, n, dtype=r.dtype)], 1)
        is_small = n <= cost_model().solver.written_out_unknowns
        step, gain, pivots = (_by_gram_schmidt if is_small else _by_householder)(stacked, rounding)
        return Damped(
            step, gain, jnp.all(~free | (pivots > _DEPENDENT**2 * squares[:n] + 4 * damping))
        )
