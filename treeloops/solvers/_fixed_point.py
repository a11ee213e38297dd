"""The public function `fixed_point`.

It checks its arguments, and traces the user's function into a `FixedPoint`. The *driver*, which is
the loop that runs any solver, then solves the problem, and the adjoint gives the solution its
derivative. Run-time errors come back as *failures*, each a flag with a message, which are raised
outside the compiled part.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import optimistix as optx

from .._arguments.checks import check_callable, describe
from .._arguments.trees import trace_scalars
from .._arguments.types import FixedPointSolver, SolverAdjoint, StaticInt
from .._frontend.cache import compiled
from .._ir.errors import Failure
from .._jax.tracebacks import ShortTraceback
from ..adjoints.implicit.adjoint import ImplicitAdjoint
from ._advice import Advice
from ._base import AbstractSolver, Request
from ._driver import Solve
from ._in_optimistix import AbstractOwnSolver
from ._optimistix import OptimistixSolver
from ._solve import checked, differentiable_solution, prepare
from .anderson.solver import Anderson
from .problems.fixed_point import FixedPoint
from .problems.start import as_floats, parameters_of

Y = TypeVar("Y")

_ADVICE = Advice(
    going_on="",
    stalled="`fn` has a fixed point, and does not cycle around it",
    unbounded="The iteration diverges: its iterates are unbounded. For a fixed point that repels, "
    "use `root_find`.",
    nonfinite="`fn` is not finite (NaN or infinite) at the start, or at a point that plain "
    "iteration reaches from there. Check `y0` and the data in `args`.",
)


def _fixed_point(
    fn: Callable[[Any, Any], Any],
    solver: AbstractSolver,
    y0: Any,
    args: Any,
    options: dict,
    adjoint: optx.AbstractAdjoint,
    request: Request,
) -> tuple[optx.Solution, list[Failure]]:
    """Runs the compiled part of `fixed_point`, and returns the solution and its failures."""
    y0 = parameters_of(y0)
    inner = solver.inner if isinstance(solver, OptimistixSolver) else solver
    # A root finder is given `fn(y) - y`, whose root is the fixed point.
    as_root = not isinstance(inner, optx.AbstractFixedPointSolver)
    problem = FixedPoint.of(fn, y0, args, request.has_aux).replace(as_root=as_root)
    if as_root and isinstance(solver, AbstractOwnSolver):
        problem = problem.roots(y0)
    return differentiable_solution(Solve(solver, problem, y0, options, request), adjoint)


def fixed_point(
    fn: Callable[[Y, Any], Any],
    solver: FixedPointSolver,
    y0: Y,
    args: Any = None,
    options: dict[str, Any] | None = None,
    *,
    has_aux: bool = False,
    max_steps: StaticInt | None = 10_000,
    adjoint: SolverAdjoint = ImplicitAdjoint(),
    throw: bool = True,
    history: bool = False,
    progress: bool = False,
    batch_size: StaticInt | None = None,
) -> optx.Solution[Y, Any]:
    """Finds a `y` that equals `fn(y, args)`. It is differentiable in `args` and closures.

    Args:
        fn: Returns a PyTree like `y`, or that and `aux`. A new Python closure compiles again;
            new `args`, or new arrays in an `eqx.Partial` or a Module, do not.
        solver: An [`Anderson`][treeloops.Anderson], a [`Newton`][treeloops.Newton], or one of
            Optimistix's fixed-point solvers or root finders.
        y0: Any PyTree. Its inexact arrays are solved for, and so are Python floats outside
            Modules. Integers are converted or refused as in [`minimise`][treeloops.minimise]. `fn`
            must return all other leaves as they are.
        args: Any PyTree. Arrays and Python floats outside Modules are traced; integers,
            booleans and strings are static.
        options: Passed to one of Optimistix's solvers. `Anderson` takes none.
        has_aux: Whether `fn` returns `(y, aux)`.
        max_steps: The most evaluations of `fn`, or `None` for no limit. For Optimistix's
            solvers, it counts their steps.
        adjoint: [`ImplicitAdjoint`][treeloops.ImplicitAdjoint] differentiates the fixed
            point, wherever the solve began; the adjoints of loops differentiate the iterations.
        throw: Whether a failure raises. Otherwise, check `result`.
        history: Whether to record each iteration in `stats["history"]`, a
            [`Buffer`][treeloops.Buffer] of `{"residual_norm": ...}`. `Anderson` only.
        progress: Whether to show a progress bar.
        batch_size: How many lanes of an enclosing `vmap` run at a time. By default the cost
            model chooses. It never changes a result beyond rounding.

    Returns:
        An `optimistix.Solution`. With `Anderson`, `value` is the point that met the test, or on
        failure the last one at which `fn` was finite, and `aux` belongs to it. `stats` has
        `num_steps` and `num_evaluations` (which are equal), `num_iterations`, `residual_norm`,
        the max-norm of `fn(y) - y`, and `stop_reason`, a [`StopReason`][treeloops.StopReason].

    Example:
        ```python
        def limit(a):
            return tl.fixed_point(lambda z, a: 0.9 * z + a, tl.Anderson(), 10.0, a).value

        assert jnp.isclose(limit(2.0), 20)
        assert jnp.isclose(jax.grad(limit)(1.0), 10)  # though it starts at the solution
        ```
    """
    check_callable(fn=fn)
    flags = has_aux, throw, history, progress, False
    request = Request.of("fixed_point", max_steps, batch_size, *flags)
    if not isinstance(solver, optx.AbstractFixedPointSolver | optx.AbstractRootFinder):
        raise TypeError(
            "`solver` must be an instance of `Anderson`, or of one of Optimistix's fixed-point "
            f"solvers or root finders, not {describe(solver)}."
        )
    driver_solver, adjoint = prepare(solver, adjoint, request, False, Anderson)
    # Python integers and booleans stay static, since `fn` may use them as shapes or in branches.
    traced = trace_scalars((as_floats(y0), args), (float, complex))
    with ShortTraceback():
        sol, failures = compiled(
            _fixed_point, fn, driver_solver, *traced, options or {}, adjoint, request
        )
    return checked(sol, failures, driver_solver, y0, _ADVICE if throw else None)
