"""The public function `root_find`. `_solve.py` has the stages that it shares with `minimise`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax import lax

from .. import _jax
from .._arguments.checks import check_callable, describe
from .._arguments.types import RootFinder, SolverAdjoint, StaticInt
from .._frontend.across import across_lanes
from .._ir.errors import Error, Failure, check_figures, is_set
from .._jax import Array
from .._jax.tracebacks import ShortTraceback
from ..adjoints.implicit.adjoint import ImplicitAdjoint
from ._advice import GOING_ON, Advice
from ._base import Request
from ._reasons import StopReason
from ._solve import checked, prepare, solve
from .brent import Brent
from .gauss_newton.solvers import Newton
from .problems.residuals import Roots

Y = TypeVar("Y")

_NEWTON = Advice(
    going_on=GOING_ON,
    stalled="",
    unbounded="The residuals vanish only as `y` grows without limit, so no root was found.",
    nonfinite="A residual or its derivative is not finite (NaN or infinite) at the start. Check "
    "`y0` and the data in `args`.",
    no_root="The solve stalled at a point that is not a root: no step makes the residuals smaller. "
    "Try another `y0`, or for one unknown `Brent`, and check that there is a root within any "
    "`bounds`. If `fn` is only approximate, as with an adaptive ODE solver inside, give the "
    "solver an `atol` above its error.",
)
_BRENT = Advice(
    going_on=GOING_ON,
    stalled="",
    unbounded="`fn` changes sign at a pole, and not at a root. Choose `bounds` that leave it out.",
    nonfinite="`fn` is NaN at a point of the bracket. Check `bounds` and the data in `args`.",
    no_root="`fn` changes sign by a jump, and not at a root. If `fn` is only approximate, give "
    "`Brent` a tolerance, such as `rtol=1e-4`.",
)


def _same_sign(values: np.ndarray | None) -> str:
    shown = (
        "" if values is None else f": {values[0]:.6g} at the lower and {values[1]:.6g} at the upper"
    )
    return f"`fn` has the same sign at both `bounds`{shown}. `Brent` needs a change of sign."


def _unbracketed(sol: optx.Solution) -> list[Failure]:
    """Returns the failure of a bracket with no change of sign, whose message quotes `fn` there."""
    values: Array = lax.stop_gradient(sol.stats["at_bounds"])
    failed = (sol.stats["stop_reason"] == StopReason.invalid_bounds) & ~jnp.isnan(values[0])
    if not _jax.is_traced(failed):
        return [Failure(failed, Error(_same_sign(np.asarray(values))))] if is_set(failed) else []
    # Under `vmap`, both values must come from one of the lanes that failed.
    lower = across_lanes(jnp.where(failed, values[0], -jnp.inf))
    upper = across_lanes(jnp.where(failed & (values[0] == lower), values[1], -jnp.inf))
    tripped = check_figures(across_lanes(failed), lambda: jnp.stack([lower, upper]), _same_sign)
    return [Failure(failed & tripped, Error(_same_sign(None)))]


def root_find(
    fn: Callable[[Y, Any], Any],
    solver: RootFinder,
    y0: Y,
    args: Any = None,
    options: dict[str, Any] | None = None,
    *,
    bounds: Any = None,
    has_aux: bool = False,
    max_steps: StaticInt | None = 10_000,
    adjoint: SolverAdjoint = ImplicitAdjoint(),
    throw: bool = True,
    history: bool = False,
    progress: bool = False,
    state: Any = None,
    keep_state: bool = False,
    batch_size: StaticInt | None = None,
) -> optx.Solution[Y, Any]:
    """Finds a `y` at which `fn(y, args)` is zero. It is differentiable in `args` and closures.

    The arguments that are not listed here are those of [`minimise`][treeloops.minimise].

    Args:
        fn: Returns any PyTree of residuals, or `(residuals, aux)`.
        solver: A [`Newton`][treeloops.Newton], a [`Brent`][treeloops.Brent], or one of Optimistix's
            root finders, which take no `bounds` or `history`.
        options: Passed to one of Optimistix's solvers.
        bounds: Where to look, in any spelling that `minimise` takes. For `Brent` it is the bracket.
            A root does not depend on its bounds.
        max_steps: The most evaluations of `fn`, or `None` for no limit.

    Returns:
        An `optimistix.Solution`. With treeloops' solvers, `value` is the root, or on failure the
        point with the smallest residuals. `stats` is as for
        [`fixed_point`][treeloops.fixed_point], and with `Brent` also has `at_bounds`, the values of
        `fn` at the two bounds.

    Example:
        ```python
        def cube_root(a):
            return tl.root_find(lambda y, a: y**3 - a, tl.Newton(), 1.0, a).value

        assert jnp.isclose(cube_root(8.0), 2) and jnp.isclose(jax.grad(cube_root)(8.0), 1 / 12)
        ```
    """
    check_callable(fn=fn)
    flags = has_aux, throw, history, progress, keep_state
    request = Request.of("root_find", max_steps, batch_size, *flags)
    if not isinstance(solver, optx.AbstractRootFinder):
        raise TypeError(
            "`solver` must be an instance of `Newton`, of `Brent` or of one of Optimistix's root "
            f"finders, not {describe(solver)}."
        )
    is_brent = isinstance(solver, Brent)
    if is_brent and options:
        raise ValueError("Here `Brent` takes no options. Its bracket is `bounds=(lower, upper)`.")
    ours, adjoint = prepare(solver, adjoint, request, bounds is not None, Newton)
    with ShortTraceback():
        sol, failures = solve(Roots, fn, ours, y0, args, options, bounds, adjoint, request, state)
    if is_brent and throw:
        failures = failures + _unbracketed(sol)
    return checked(sol, failures, ours, y0, (_BRENT if is_brent else _NEWTON) if throw else None)
