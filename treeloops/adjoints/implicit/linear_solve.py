"""Solves one linear system, and judges the answer in each entry's own scale.

The inputs are a `Method`, a matrix as the function `matvec` that multiplies a flat vector by it,
and a right-hand side. The outputs are an answer and a flag that says whether the answer passes.
Nothing here raises or has a derivative rule: `checked_solve.py` adds both.

The unknowns may have very different units, so a small *residual*, `rhs - matvec(x)`, can hide a
small entry that is all wrong. The system is therefore scaled first, and the answer is refined until
each row's residual is as small as the rounding of that row's own terms.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
from jax import lax

from ..._frontend.across import across_lanes
from ..._frontend.vectors import divide
from ..._jax import Array, Flag
from .linear_methods import (
    FREE_ULPS,
    Flat,
    Linear,
    as_matrix,
    default_solver,
    equilibrated,
    iterated,
    max_norm,
    probe,
    pseudoinverse,
    row_sizes,
    takes,
    tolerances,
    with_lineax,
)

# Up to this size, the matrix is formed and factorised.
LARGEST_DENSE = 64
# The most rounds of refinement.
_ROUNDS = 6
# How large a residual rounding may leave, in units in the last place of the residual's terms.
_ULPS = 100
# A residual of this share of the right-hand side passes, however precise the dtype is.
_SMALL = 1e-8
# A residual may be this many times the tolerance of the user's solver.
_SLACK = 10
# The largest share of a unique answer that rounding the right-hand side may change.
_UNCERTAINTY = 0.02


class Structure(enum.Enum):
    """What is known of the matrix."""

    # The matrix is symmetric and positive semidefinite.
    HESSIAN = enum.auto()
    # The matrix is `J - I`, for a Jacobian `J` that is likely to contract.
    ITERATION = enum.auto()
    GENERAL = enum.auto()


@dataclasses.dataclass(frozen=True)
class Method:
    """The settings of a linear solve."""

    structure: Structure
    # The user's solver, or `None` for the default methods.
    linear_solver: lx.AbstractLinearSolver | None
    # The machine epsilon of the problem's coarsest dtype.
    eps: float
    # Lineax's tags, by which the user has described the matrix.
    tags: frozenset = frozenset()
    # Whether to refuse a matrix that is singular to this precision, even if the system has answers.
    unique: bool = False
    # Whether the right-hand side is a cotangent.
    is_transposed: bool = False

    @property
    def psd(self) -> bool:
        """Whether the matrix is taken to be symmetric and positive semidefinite."""
        return self.structure is Structure.HESSIAN

    @property
    def symmetric(self) -> bool:
        return self.psd or lx.symmetric_tag in self.tags

    def transposed(self) -> "Method":
        """Returns the settings for a solve with the transposed matrix."""
        return dataclasses.replace(self, tags=lx.transpose_tags(self.tags), is_transposed=True)

    def lineax(self, like: Flat) -> tuple[lx.AbstractLinearSolver, frozenset]:
        """Returns the Lineax solver for the scaled matrix, and the tags that hold after scaling."""
        solver, tags = self.linear_solver, self.tags - {lx.unit_diagonal_tag}
        # A stationary point may be a saddle, whose Hessian is not positive semidefinite. So a
        # user's solver gets this tag only if it refuses the matrix otherwise.
        if self.psd and (solver is None or not takes(solver, like, like, tags)):
            tags |= {lx.positive_semidefinite_tag}
        return default_solver(like.size, self.eps, tags) if solver is None else solver, tags

    def _tolerances(self, like: Flat) -> Array:
        """Returns the tolerances of the user's solver, after a zero in case there are none."""
        asked = [] if self.linear_solver is None else tolerances(self.linear_solver)
        return jnp.stack([jnp.asarray(x).astype(like.dtype) for x in (0, *asked)])

    def goal(self, rhs: Flat) -> Array:
        """Returns the residual at which refinement may stop.

        That residual follows the strictest tolerance of the user's solver, and is zero if there is
        no such tolerance.
        """
        asked = self._tolerances(rhs)
        strictest = jnp.where(asked > 0, asked, asked.max()).min()
        return _SLACK * strictest * max_norm(rhs)

    def is_dense(self, rhs: Flat) -> bool:
        """Whether to form the matrix and factorise it."""
        small = isinstance(rhs.size, int) and rhs.size <= LARGEST_DENSE
        return small and self.linear_solver is None

    def allowed(self, x: Flat, rhs: Flat) -> Array:
        """Returns the largest residual that passes, for a matrix that is scaled to size one."""
        least = _SMALL
        if self.linear_solver is not None:
            least = jnp.maximum(self.eps**0.5, _SLACK * self._tolerances(rhs).sum())
        size = max_norm(rhs)
        # A huge `x` makes any residual look like rounding, hence the upper limit.
        most = jnp.maximum(least, self.eps**0.25)
        return jnp.clip(_ULPS * self.eps * (max_norm(x) + size), least * size, most * size)


def _refined(
    method: Method, matvec: Linear, rough: Linear, attempt: Linear, rhs: Flat
) -> tuple[Flat, Flag, Flag]:
    """Solves a scaled system by iterative refinement: each round solves for the remaining residual.

    The aim is that each row's residual is only the rounding of that row's own terms. A user's
    solver may stop by another measure, as LSMR does, so it too is called again until the residual
    meets its tolerance. `rough` and `attempt` are as in `_Scaled`.

    Returns the answer, whether the residual as a whole is small, and whether every row's residual
    is down to rounding.
    """

    def refine(state: tuple) -> tuple:
        # `x` is the best answer so far. `unresolved` is its residual, with zeros in the rows that
        # are down to rounding. The loop goes on only while a round halves that, and for at most
        # `_ROUNDS` rounds.
        count, x, residual, unresolved, _ = state
        error = max_norm(unresolved)
        new = x + error * attempt(divide(unresolved, error))
        new_residual = rhs - matvec(new)
        # Leaving out the rows that are done gives a part of the problem with little weight its
        # turn.
        rounding = _ULPS * method.eps * (row_sizes(rough, new) + jnp.abs(rhs))
        new_unresolved = jnp.where(jnp.abs(new_residual) <= rounding, 0, new_residual)
        better = max_norm(new_unresolved) < error
        best = jax.tree.map(
            lambda a, b: jnp.where(better, a, b),
            (new, new_residual, new_unresolved),
            (x, residual, unresolved),
        )
        going = (max_norm(new_unresolved) < error / 2) & (max_norm(new_unresolved) > goal)
        return count + 1, *best, going

    goal = method.goal(rhs)
    start = jnp.int32(0), jnp.zeros_like(rhs), rhs, rhs, jnp.array(True)
    _, x, residual, unresolved, _ = lax.while_loop(
        lambda s: s[-1] & (s[0] < _ROUNDS), refine, start
    )
    return x, max_norm(residual) <= method.allowed(x, rhs), jnp.all(unresolved == 0)


class _Scaled(NamedTuple):
    """A matrix with its rows multiplied by `left` and its columns by `right`."""

    left: Flat
    right: Flat
    # Multiplies by the scaled matrix, perhaps more cheaply and less accurately than `matvec` does.
    rough: Linear
    # Multiplies by an approximate inverse of the scaled matrix.
    attempt: Linear
    # False if the scaled matrix was found to be singular. Only a factorisation can find that.
    regular: Flag


def _factors(method: Method, matvec: Linear, like: Flat, units: Flat | None) -> tuple[Flat, Flat]:
    """Returns the factors for the rows and for the columns, from `units` if those are known."""
    if units is not None:
        return 1 / units, units
    vecmat = lambda v: jax.linear_transpose(matvec, like)(v)[0]
    return equilibrated(matvec, None if method.symmetric else vecmat, like)


def _dense(method: Method, matvec: Linear, like: Flat, units: Flat | None) -> _Scaled:
    """Forms the matrix, scales it, and factorises it."""
    matrix = as_matrix(matvec, like)
    left, right = _factors(method, matrix.__matmul__, like, units)
    matrix = left[:, None] * matrix * right[None, :]
    return _Scaled(left, right, matrix.__matmul__, *pseudoinverse(matrix, method.psd))


def _matrix_free(method: Method, matvec: Linear, like: Flat, units: Flat | None) -> _Scaled:
    """Scales the matrix without forming it, and inverts it with a Lineax solver."""
    left, right = _factors(method, matvec, like, units)
    scaled, (solver, tags) = lambda v: left * matvec(right * v), method.lineax(like)
    attempt = functools.partial(with_lineax, solver, scaled, tags=tags)
    return _Scaled(left, right, scaled, attempt, jnp.array(True))


def general(
    method: Method, matvec: Linear, rhs: Flat, units: Flat | None = None
) -> tuple[Flat, Flag]:
    """Solves any system by scaling and refinement. Returns the answer, and whether it passes.

    `units` gives the typical size of each unknown, which is also that of its equation. Without
    `units`, the scaling is estimated from the matrix.
    """
    prepare = _dense if method.is_dense(rhs) else _matrix_free
    left, right, rough, attempt, regular = prepare(method, matvec, rhs, units)
    x, solved, each_row = _refined(
        method, lambda v: left * matvec(right * v), rough, attempt, left * rhs
    )
    if not method.psd and units is None:
        # Scaling the rows and the columns separately can make a regular matrix look singular. The
        # direction that the factorisation then dropped may be the whole of a small entry, so every
        # row's residual has to be small.
        solved &= regular | each_row
    if method.unique:
        # No residual shows what was lost when the right-hand side was rounded. So solve for noise
        # of that size, and see how far it moves the answer.
        # A cotangent of a Hessian goes on through the same data that make the Hessian nearly
        # singular, which takes out most of the products' own rounding.
        terms = 0 if method.psd and method.is_transposed else row_sizes(rough, x)
        noise = probe(rhs) * (terms + jnp.abs(left * rhs))
        size = max_norm(noise)
        uncertainty = method.eps / 4 * size * max_norm(attempt(divide(noise, size)))
        solved &= regular & (uncertainty <= _UNCERTAINTY * max_norm(x))
    elif method.psd and rhs.dtype == jnp.float32:
        outside = max_norm(left * (rhs - matvec(right * x)))
        solved &= regular | (outside <= FREE_ULPS * method.eps * max_norm(left * rhs))
    return right * x, solved


def unless(solved: Flag, x: Flat, otherwise: Callable[[], tuple[Flat, Flag]]) -> tuple[Flat, Flag]:
    """Returns `x` if it is `solved`, and else the answer of `otherwise`, with whether it passes.

    Under `vmap`, `otherwise` runs only if some problem of the batch needs it.
    """
    fallback, fallback_solved = lax.cond(across_lanes(~solved), otherwise, lambda: (x, solved))
    return jnp.where(solved, x, fallback), solved | fallback_solved


def unchecked(method: Method, matvec: Linear, rhs: Flat) -> tuple[Flat, Flag]:
    """Solves a system by the method that suits its structure, and does not raise on failure.

    Returns the answer, and whether it passes. The system of a fixed point is first iterated. If the
    iteration does not converge, or the user has chosen a solver, the iterate only supplies the
    units for `general`.
    """
    if method.structure is not Structure.ITERATION:
        return general(method, matvec, rhs)
    x, change = iterated(matvec, rhs, method.eps)
    solved = (change <= _ULPS * method.eps) & (method.linear_solver is None)

    def otherwise() -> tuple[Flat, Flag]:
        # If the iteration diverged, the right-hand side is the only guide to the entries' sizes.
        guess = jnp.where(jnp.all(jnp.isfinite(x * x)), x, -rhs)
        # An entry whose terms cancel has more rounding error than its own size suggests.
        terms = row_sizes(lambda v: matvec(v) + v, guess) + jnp.abs(guess) + jnp.abs(rhs)
        within_rounding = jnp.all(jnp.abs(rhs - matvec(guess)) <= _ULPS * method.eps * terms)
        within_rounding &= jnp.all(jnp.isfinite(terms)) & (method.linear_solver is None)
        # Even an iteration that was given up has shown the size of each entry.
        units = jnp.maximum(divide(terms, max_norm(terms)), jnp.finfo(terms.dtype).tiny ** 0.5)
        solve_in_units = lambda: general(method, matvec, rhs, units)
        return unless(solved | within_rounding, jnp.where(solved, x, guess), solve_in_units)

    return unless(solved, x, otherwise)
