"""The public function `least_squares`. `_solve.py` has what it shares with `minimise`."""

from collections.abc import Callable
from typing import Any, TypeVar

import optimistix as optx

from .._arguments.checks import check_callable, describe
from .._arguments.types import LeastSquaresSolver, SolverAdjoint, StaticInt
from .._jax.tracebacks import ShortTraceback
from ..adjoints.implicit.adjoint import ImplicitAdjoint
from ._advice import GOING_ON, Advice
from ._base import Request
from ._solve import checked, prepare, solve
from .gauss_newton.solvers import LevenbergMarquardt
from .problems.residuals import LeastSquares

Y = TypeVar("Y")

_ADVICE = Advice(
    going_on=GOING_ON,
    stalled="`fn` is smooth here, and that a hand-written derivative matches it",
    unbounded="The parameters grow without limit. Add `bounds`.",
    nonfinite="A residual or its derivative is not finite (NaN or infinite) at the start. Check "
    "`y0` and the data in `args`. For missing data, replace the NaN first, and then zero the "
    "residual.",
)


def least_squares(
    fn: Callable[[Y, Any], Any],
    solver: LeastSquaresSolver,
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
    """Minimises the sum of the squares of `fn(y, args)`, differentiably in `args` and bounds.

    The arguments that are not listed here are those of [`minimise`][treeloops.minimise].

    Args:
        fn: Returns any PyTree of residuals, or `(residuals, aux)`. It needs a forward or a reverse
            mode, and a second derivative only if the fit is differentiated.
        solver: A [`LevenbergMarquardt`][treeloops.LevenbergMarquardt], or one of Optimistix's
            least-squares solvers, which take no `bounds` or `history`.
        options: Passed to one of Optimistix's solvers.
        max_steps: The most evaluations of `fn`, each with its Jacobian, or `None` for no limit.

    Returns:
        An `optimistix.Solution`. With `LevenbergMarquardt`, `value` is the point of lowest loss,
        and `aux` belongs to it. `stats` is as for `minimise`, and also has the `loss`, which is
        half the sum of squares.

    Example:
        ```python
        def misfit(line, points):
            x, y = points
            return line["slope"] * x + line["offset"] - y

        points = jnp.array([2020.0, 2021, 2022]), jnp.array([1.0, 4, 5])
        start = {"slope": 0.0, "offset": 0.0}
        sol = tl.least_squares(misfit, tl.LevenbergMarquardt(), start, points)
        assert jnp.isclose(sol.value["slope"], 2, rtol=1e-3)
        ```
    """
    check_callable(fn=fn)
    flags = has_aux, throw, history, progress, keep_state
    request = Request.of("least_squares", max_steps, batch_size, *flags)
    if not isinstance(solver, optx.AbstractLeastSquaresSolver):
        raise TypeError(
            "`solver` must be an instance of `LevenbergMarquardt` or of one of Optimistix's "
            f"least-squares solvers, not {describe(solver)}. For a minimiser, sum the squares and "
            "call `minimise`."
        )
    ours, adjoint = prepare(solver, adjoint, request, bounds is not None, LevenbergMarquardt)
    with ShortTraceback():
        results = solve(LeastSquares, fn, ours, y0, args, options, bounds, adjoint, request, state)
    return checked(*results, ours, y0, _ADVICE if throw else None)
