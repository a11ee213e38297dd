"""The public function `minimise`.

It checks its arguments, and traces the user's function into a `Minimisation`. The *driver*, which
is the loop that runs any solver, then solves the problem, and the adjoint gives the solution its
derivative. Run-time errors come back as *failures*, each a flag with a message, which are raised
outside the compiled part.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import optimistix as optx

from .._arguments.checks import check_callable, describe
from .._arguments.types import Minimiser, SolverAdjoint, StaticInt
from .._jax.tracebacks import ShortTraceback
from ..adjoints.implicit.adjoint import ImplicitAdjoint
from ._advice import GOING_ON, Advice
from ._base import Request
from ._solve import checked, prepare, solve
from .lbfgs.solver import LBFGS
from .problems.minimisation import Minimisation

Y = TypeVar("Y")


def _advice(bounded: bool) -> Advice:
    limits = "close the open sides of `bounds`" if bounded else "add `bounds`"
    moved = ", once that is moved within `bounds`" if bounded else ""
    return Advice(
        going_on=GOING_ON,
        stalled="`fn` is smooth here, and that a hand-written gradient matches it",
        unbounded="The objective appears to be unbounded below. Check its sign, or add a penalty, "
        f"or {limits}.",
        nonfinite="The objective or its gradient is not finite (NaN or infinite) at the "
        f"start{moved}. Check `y0` and the data in `args`.",
    )


def minimise(
    fn: Callable[[Y, Any], Any],
    solver: Minimiser,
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
    """Minimises `fn(y, args)`. The solution is differentiable in `args`, closures and bounds.

    Args:
        fn: Returns a real scalar, or `(loss, aux)`. A new Python closure compiles again;
            new `args`, or new arrays in an `eqx.Partial` or a Module, do not.
        solver: An [`LBFGS`][treeloops.LBFGS], or one of Optimistix's minimisers.
        y0: Any PyTree. Its inexact arrays are optimised, and so are Python floats outside
            Modules. Each keeps its dtype. A pandas Series, a list of numbers and a start with only
            integers are converted to floats. Any other integer outside a Module is an error, and
            all other leaves pass through.
        args: Any PyTree. Arrays and Python floats outside Modules are traced; integers,
            booleans and strings are static.
        options: `{"autodiff_mode": "fwd"}` takes gradients in forward mode, for an `fn` that has
            no reverse mode. Optimistix's minimisers may take more.
        bounds: `(lower, upper)`, each a PyTree prefix of `y0`; a `(low, high)` pair for each entry;
            a dict of bounds by name; or an object with `lb` and `ub`. `None` or infinity is no
            bound, and so is a name that a dict leaves out. `fn` is never evaluated outside the
            bounds. `LBFGS` only.
        has_aux: Whether `fn` returns `(loss, aux)`.
        max_steps: The most evaluations of `fn`, or `None` for no limit. For Optimistix's
            minimisers, it counts their steps.
        adjoint: [`ImplicitAdjoint`][treeloops.ImplicitAdjoint] differentiates the
            solution; the adjoints of loops differentiate the iterations.
        throw: Whether a failure raises. Otherwise, check `result`.
        history: Whether to record each iteration in `stats["history"]`, a
            [`Buffer`][treeloops.Buffer] of `{"loss": ..., "grad_norm": ...}`. `LBFGS` only.
        progress: Whether to show a progress bar.
        state: The `sol.state` of an earlier call with the same `fn`, `args` and `bounds`. That
            solve goes on as if it had never stopped, up to rounding, for `max_steps` more
            evaluations, and `y0` only gives the structure.
        keep_state: Whether to fill `sol.state`. It can be saved with
            `eqx.tree_serialise_leaves` and read with [`load`][treeloops.load], for which a solve
            with `max_steps=0` gives the template.
        batch_size: How many lanes of an enclosing `vmap` run at a time. By default the cost
            model chooses. It never changes a result beyond rounding.

    Returns:
        An `optimistix.Solution`. With `LBFGS`, `value` is the point that met the test, or
        on failure the finite point of lowest loss, and `aux` belongs to it. `stats` has
        `num_steps` and `num_evaluations` (which are equal), `num_iterations`, `grad_norm`
        and `stop_reason`, a [`StopReason`][treeloops.StopReason].

    Example:
        ```python
        def distance(y, target):
            return jnp.sum((y - target) ** 2)

        target = jnp.array([3.0, -3.0])
        sol = tl.minimise(distance, tl.LBFGS(), jnp.zeros(2), target, bounds=(0, 1))
        assert sol.value.tolist() == [1, 0]
        ```
    """
    check_callable(fn=fn)
    flags = has_aux, throw, history, progress, keep_state
    request = Request.of("minimise", max_steps, batch_size, *flags)
    if not isinstance(solver, optx.AbstractMinimiser):
        raise TypeError(
            "`solver` must be an instance of `LBFGS` or of one of Optimistix's "
            f"minimisers, not {describe(solver)}."
        )
    bounded = bounds is not None
    ours, adjoint = prepare(solver, adjoint, request, bounded, LBFGS)
    with ShortTraceback():
        results = solve(Minimisation, fn, ours, y0, args, options, bounds, adjoint, request, state)
    return checked(*results, ours, y0, _advice(bounded) if throw else None)
