"""A differentiable linear solve, whose answer is checked in every mode and at every order.

`checked_solve` takes a matrix, as the function `matvec` that multiplies a flat vector by it, and a
right-hand side. It wraps the methods of `linear_solve.py` in `lax.custom_linear_solve`, so the
solves that JAX derives from this one are checked too. A failure raises, or gives NaN.

In `float32` a small *residual*, `rhs - matvec(x)`, does not show that the answer is right. So there
the answer is corrected afterwards, and a small matrix is inverted by *whitening*: finding a basis
in which it is nearly the identity. docs/limits.md says what the checks can still miss.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Float

from ... import _jax
from ..._ir.errors import Error, check, gate
from ..._jax import Array, Flag
from ..._jax.manual_axes import retyped, with_axes
from .linear_methods import Flat, Linear
from .linear_solve import Method, Structure, general, unchecked, unless
from .whitening import CORRECTIONS, Whitening, whitening_of

# Maps the settings, a matrix and a right-hand side to an answer and whether that answer passes.
_Solver = Callable[[Method, Linear, Flat], tuple[Flat, Flag]]

_FAILED = Error(
    "The linear solve for an implicit derivative failed. The Hessian or Jacobian at the solution "
    "is singular, not finite, or too badly conditioned for this dtype, whatever the units. "
    "Regularise the problem, centre or drop nearly collinear columns, give `ImplicitAdjoint` "
    "another `linear_solver`, or use `RecursiveCheckpointAdjoint`."
)


def _typed(whitening: Whitening, axes: frozenset) -> Whitening:
    """Returns `whitening`, with its arrays typed as varying over exactly the `shard_map` `axes`."""
    return Whitening(*(with_axes(part, axes) for part in whitening))


def _by_whitening(
    whitening: Whitening, stays_free: Flag, method: Method, matvec: Linear, rhs: Flat
) -> tuple[Flat, Flag]:
    """Solves a system by `whitening`. Returns the answer, and whether it passes.

    If the whitening is not valid, a matrix that may not be symmetric gets the general method. A
    Hessian is refused, with one exception: a cotangent passes if the Hessian's weak directions are
    free, as when a loss ignores a shift of all logits. The Hessian cannot tell a free direction
    from one that the data barely determine. So neither the cotangent nor a change of the parameters
    may have more than rounding along those directions. `stays_free` says the latter.
    """
    whitening, stays_free = _typed(whitening, frozenset()), with_axes(stays_free, frozenset())
    x = whitening.solve(rhs)
    solved = whitening.valid & jnp.all(jnp.isfinite(x))
    if method.psd and not method.is_transposed:
        return x, solved

    def otherwise() -> tuple[Flat, Flag]:
        x, solved = general(dataclasses.replace(method, unique=not method.psd), matvec, rhs)
        if method.psd:
            solved &= stays_free & whitening.ignores_weak_directions(rhs, method.eps)
        return x, solved & whitening.accepts(rhs - matvec(x), rhs)

    return unless(solved, x, otherwise)


def _unvarying(solve: _Solver, method: Method, matvec: Linear, rhs: Flat) -> tuple[Flat, Flag]:
    """Calls `solve` at full matmul precision, on values that vary over no `shard_map` axis.

    Lineax loses track of varying axes, so they are removed here and put back afterwards. Returns
    the answer, and whether it passes. A zero `rhs` always passes, and a non-finite one never does.
    """
    axes = _jax.varying(jax.typeof(rhs))
    if axes:
        matvec, rhs = retyped(matvec, rhs, varies=False)[0], with_axes(rhs, frozenset())
    with jax.default_matmul_precision("highest"):
        x, solved = solve(method, matvec, rhs)
    solved = (solved & jnp.all(jnp.isfinite(rhs))) | jnp.all(rhs == 0)
    return _jax.vary(x, axes), _jax.vary(solved, axes)


def checked_solve(
    matvec: Linear,
    rhs: Flat,
    remainder: Linear,
    *,
    linear_solver: lx.AbstractLinearSolver | None,
    structure: Structure,
    tags: frozenset,
    eps: float,
    throw: bool,
    singular: Flag,
    samples: Float[Array, "count n"] | None,
) -> Flat:
    """Returns the `x` that solves `matvec(x) = rhs`.

    Args:
        matvec: Multiplies a flat vector by the matrix.
        rhs: The right-hand side.
        remainder: Maps `x` to `rhs - matvec(x)`, but cancels the terms of the two before it sums
            them, and so is more accurate.
        linear_solver: The user's Lineax solver, or `None` for the default methods.
        structure: What is known of the matrix.
        tags: Lineax's tags for the matrix.
        eps: The machine epsilon of the problem's coarsest dtype.
        throw: Whether a failure raises. Otherwise it gives NaN.
        singular: Whether the caller has found the system singular. If so, the solve fails whatever
            its residual.
        samples: The right-hand sides for a few pseudo-random changes of the parameters, or `None`
            if those cannot be computed.
    """
    axes = rhs_axes = _jax.varying(jax.typeof(rhs))
    if jax.sharding.get_abstract_mesh().manual_axes:
        # `custom_linear_solve` makes its operands vary over the same axes, but only after it has
        # traced `matvec`, which is too late.
        matvec, axes = retyped(matvec, rhs, varies=True)
        rhs, singular = _jax.vary(rhs, axes), _jax.vary(singular, axes)

    # In `float32`, real data can give a matrix a direction that is determined, but by little more
    # than rounding. The answer would be wrong in that direction, and its residual need not show it,
    # so both modes demand a unique answer. The one exception is in `_by_whitening`. A fixed point's
    # system is iterated, which leaves a free direction alone.
    is_float32 = rhs.dtype == jnp.float32
    unique = is_float32 and structure is not Structure.ITERATION
    forward = Method(structure, linear_solver, eps, tags, unique)
    backward = forward.transposed()

    def solution(rhs: Flat, *solves: Callable[[Linear, Flat], Flat]) -> Flat:
        """Solves for `rhs` differentiably, given the solves for the matrix and its transpose."""
        x = lax.custom_linear_solve(matvec, _jax.vary(rhs, axes), *solves, symmetric=backward.psd)
        return with_axes(x, rhs_axes)

    def checked(solve: _Solver, method: Method, matvec: Linear, rhs: Flat) -> Flat:
        """Returns the answer of `solve`, or raises or gives NaN if that answer does not pass."""
        x, solved = _unvarying(solve, method, matvec, rhs)
        solved &= ~singular
        return gate(check(~solved, _FAILED), x) if throw else jnp.where(solved, x, jnp.nan)

    def first_solve(solve: _Solver) -> Flat:
        """Returns the answer before any correction, checked in forward and in reverse mode."""
        return solution(rhs, *(functools.partial(checked, solve, m) for m in (forward, backward)))

    # Whitening needs a symmetric matrix. It is tried on a general one too, which may turn out to be
    # symmetric, as when the equation is a gradient.
    if is_float32 and backward.is_dense(rhs) and structure is not Structure.ITERATION:
        whitening = whitening_of(matvec, rhs, eps, backward.psd)
        stays_free = jnp.array(False)
        if samples is not None:
            stays_free = whitening.ignores_weak_directions(with_axes(samples, frozenset()), eps)
        known = _typed(whitening, axes), with_axes(stays_free, axes)
        x = first_solve(functools.partial(_by_whitening, *known))
        for _ in range(CORRECTIONS):
            x += _typed(whitening, rhs_axes).solve(remainder(x))
        return x

    x = first_solve(unchecked)
    if is_float32 and forward.psd:
        # The correction would be zero but for rounding, so its transpose can be taken as zero. A
        # cotangent is checked in the first solve.
        plain = dataclasses.replace(forward, unique=False)
        correction = lambda *system: _unvarying(general, plain, *system)[0]
        x += solution(remainder(x), correction, lambda _, rhs: jnp.zeros_like(rhs))
    return x
