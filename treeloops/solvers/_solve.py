"""What the public solver functions share, before and after the driver.

`prepare` checks that a solver and an adjoint can do what is asked. `solve` reads the user's
arguments, and `differentiable_solution` runs the driver and gives the solution its derivative.
`checked` raises the error of a failed solve.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import optimistix as optx
from jax import lax

from .._arguments.checks import MAX_COUNT, check_limit
from .._arguments.trees import stop_gradient, trace_scalars
from .._frontend.cache import compiled
from .._frontend.errors.failures import raise_failures
from .._frontend.vectors import Vector, from_vector, is_parameter
from .._ir.errors import Failure
from ..adjoints._base import AbstractAdjoint, describe_adjoint
from ..adjoints._checkpoint import RecursiveCheckpointAdjoint
from ..adjoints.implicit.adjoint import ImplicitAdjoint, implicit_root
from ._advice import Advice, failures_of
from ._base import AbstractSolver, Request
from ._driver import Solve, run_solver
from ._optimistix import OptimistixSolver
from ._saved import SavedState, check_type
from .problems.base import AbstractProblem
from .problems.bounds import bounds_of_leaves
from .problems.box import Box
from .problems.start import as_floats, parameters_of


def prepare(
    solver: Any, adjoint: object, request: Request, bounded: bool, own: type
) -> tuple[AbstractSolver, optx.AbstractAdjoint]:
    """Returns the solver and the adjoint as the driver needs them, if they can do what is asked.

    `own` is treeloops' solver for this kind of problem, which an error may recommend.
    """
    if not isinstance(adjoint, optx.AbstractAdjoint):
        raise TypeError(
            "`adjoint` must be an instance of an adjoint, from `treeloops` or `optimistix`, not "
            f"{describe_adjoint(adjoint)}."
        )
    if isinstance(adjoint, optx.ImplicitAdjoint):
        # Ours is the same method, but knows of bounds and checks its linear solve.
        adjoint = ImplicitAdjoint(adjoint.linear_solver)
    on_our_loop = isinstance(adjoint, AbstractAdjoint | ImplicitAdjoint)
    if request.batch_size and not on_our_loop:
        raise ValueError(
            f"`batch_size` needs one of treeloops' adjoints, but {describe_adjoint(adjoint)}, "
            "brings a loop of its own."
        )
    if not isinstance(solver, AbstractSolver):
        needs = f"needs treeloops' `{own.__name__}`"
        if bounded or request.history:
            raise ValueError(
                f"`{'history' if request.history else 'bounds'}` {needs}, but the solver is "
                f"Optimistix's `{type(solver).__name__}`."
            )
        if request.progress and not on_our_loop:
            raise ValueError(f"`progress` {needs}, or one of its adjoints.")
        solver = OptimistixSolver(solver, request)
    if request.history and request.max_steps is None:
        raise ValueError("`history=True` needs a finite `max_steps`, for its capacity.")
    if request.history:
        check_limit("With `history=True`, `max_steps`", request.max_steps, MAX_COUNT)
    return solver, adjoint


def _placed(z: Vector, walls: Vector, held: Vector | None) -> Vector:
    """Returns `z`, with each entry that a bound holds taken from `walls`."""
    if held is None:
        return z
    return [jnp.where(side != 0, wall, x) for side, wall, x in zip(held, walls, z)]


def _free_equation(z: Vector, parameters: tuple[AbstractProblem, Vector, Vector | None]) -> Vector:
    """Returns the problem's equation in the entries that no bound holds, and zero in the rest."""
    problem, walls, held = parameters
    return _placed(problem.equation(_placed(z, walls, held)), list(map(jnp.zeros_like, z)), held)


def _implicit(solve: Solve, y: Vector, held: Vector | None, adjoint: ImplicitAdjoint) -> Vector:
    """Returns the solution `y` with its implicit derivative.

    An entry that a bound holds moves with that bound. The other entries keep the equation at zero.
    """
    problem, walls = solve.problem, []
    if problem.box is not None and held is not None:
        for x, side, lower, upper in zip(y, held, *problem.box):
            wall = jnp.where(side > 0, upper, jnp.where(side < 0, lower, 0))
            # The entry keeps its value, which may be up to `gtol` from the wall.
            walls.append(x + (wall - lax.stop_gradient(wall)))
    free = implicit_root(
        _free_equation,
        y,
        (problem.silent().replace(box=None), walls, held),
        linear_solver=adjoint.linear_solver,
        structure=problem.STRUCTURE,
        eps=problem.eps,
        throw=solve.request.throw,
    )
    return _placed(free, walls, held)


def differentiable_solution(
    solve: Solve, adjoint: optx.AbstractAdjoint
) -> tuple[optx.Solution, list[Failure]]:
    """Runs a solve. Returns its solution, and the failures of a saved state that does not fit."""
    problem = solve.problem
    y0 = problem.lift(solve.y0)
    solve = dataclasses.replace(solve, y0=eqx.filter(y0, is_parameter))
    if isinstance(adjoint, ImplicitAdjoint):
        y, ((sol, held), failures) = run_solver(stop_gradient(solve), RecursiveCheckpointAdjoint())
        y = _implicit(solve, y, held, adjoint)
        aux = problem.differentiable_aux(y, lax.stop_gradient(sol.aux))
    else:
        y, ((sol, _), failures) = run_solver(solve, adjoint)
        aux = sol.aux
    return dataclasses.replace(sol, value=from_vector(y0, y), aux=problem.aux.fill(aux)), failures


def _posed_and_solved(
    kind: type[AbstractProblem],
    fn: Callable[[Any, Any], Any],
    solver: AbstractSolver,
    y0: Any,
    args: Any,
    options: dict,
    bounds: tuple[list, list] | None,
    adjoint: optx.AbstractAdjoint,
    request: Request,
    state: SavedState | None,
) -> tuple[optx.Solution, list[Failure]]:
    """Runs the compiled part of `solve`. `bounds` has both bounds of each leaf of `y0`."""
    y0 = parameters_of(y0)
    box = None if bounds is None else Box.around(y0, *bounds)
    problem = kind.of(fn, y0, args, request.has_aux).replace(box=box).under(options)
    return differentiable_solution(Solve(solver, problem, y0, options, request, state), adjoint)


def solve(
    kind: type[AbstractProblem],
    fn: Callable[[Any, Any], Any],
    solver: AbstractSolver,
    y0: Any,
    args: Any,
    options: dict | None,
    bounds: Any,
    adjoint: optx.AbstractAdjoint,
    request: Request,
    state: Any,
) -> tuple[optx.Solution, list[Failure]]:
    """Solves a problem of this `kind`. `solver` and `adjoint` are as `prepare` returns them."""
    check_type(state)
    start = as_floats(y0)
    bounds = None if bounds is None else bounds_of_leaves(bounds, y0, start)
    # Python integers and booleans stay static, since `fn` may use them as shapes or in branches.
    traced = trace_scalars((start, args), (float, complex))
    rest = options or {}, bounds, adjoint, request, state
    return compiled(_posed_and_solved, kind, fn, solver, *traced, *rest)


def checked(
    sol: optx.Solution,
    failures: list[Failure],
    solver: AbstractSolver,
    y0: Any,
    advice: Advice | None,
) -> optx.Solution:
    """Returns `sol`, or raises. With `throw=False` there is no `advice` for a failed solve."""
    # Optimistix's solvers have already raised their failures, in Optimistix's words.
    if advice is not None and not isinstance(solver, OptimistixSolver):
        failures = failures + failures_of(sol, solver, advice)
    return raise_failures(sol, failures, y0, (sol.result, sol.stats))
