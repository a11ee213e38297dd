"""What `minimise` and `fixed_point` share: their checks, and the derivative of a solution."""

import dataclasses
import warnings
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import jax.tree_util as jtu
import optimistix as optx
from jax import lax

from .._arguments.checks import MAX_COUNT, check_limit, leaf_name
from .._arguments.trees import is_module, stop_gradient
from .._frontend.errors.failures import raise_failures
from .._frontend.vectors import Vector, from_vector, is_parameter, to_vector
from .._ir.errors import Failure
from ..adjoints._base import AbstractAdjoint, describe_adjoint
from ..adjoints._checkpoint import RecursiveCheckpointAdjoint
from ..adjoints.implicit.adjoint import ImplicitAdjoint, implicit_root
from ..adjoints.implicit.linear_solve import Structure
from ._advice import failures_of
from ._base import AbstractSolver, Request
from ._driver import Outcome, Solve, run_solver
from ._optimistix import OptimistixSolver


def prepare(
    solver: Any, adjoint: object, request: Request, options: dict | None, bounded: bool
) -> tuple[AbstractSolver, optx.AbstractAdjoint]:
    """The solver and the adjoint as the driver wants them, if they can do what is asked."""
    if not isinstance(adjoint, optx.AbstractAdjoint):
        raise TypeError(
            "`adjoint` must be an instance of an adjoint, from `treeloops` or `optimistix`, not "
            f"{describe_adjoint(adjoint)}."
        )
    if isinstance(adjoint, optx.ImplicitAdjoint):
        # Ours is the same method, but knows of bounds and checks its linear solve.
        adjoint = ImplicitAdjoint(adjoint.linear_solver)
    if request.batch_size and not isinstance(adjoint, AbstractAdjoint | ImplicitAdjoint):
        raise ValueError(
            f"`batch_size` needs one of treeloops' adjoints, but {describe_adjoint(adjoint)}, "
            "brings a loop of its own."
        )
    driven = solver if isinstance(solver, AbstractSolver) else OptimistixSolver(solver)
    driven._check(request, options, bounded, adjoint)
    if request.history and request.max_steps is None:
        raise ValueError("`history=True` needs a finite `max_steps`, for its capacity.")
    if request.history:
        check_limit("With `history=True`, `max_steps`", request.max_steps, MAX_COUNT)
    return driven, adjoint


def warn_of_integers(y0: Any) -> None:
    """Of one that looks like a float without its point: all else in `y0` is solved for."""
    leaves = jtu.tree_leaves(y0, is_leaf=is_module)
    rest = [x for x in leaves if type(x) is not int]
    solved = lambda x: is_parameter(x) or is_module(x) or isinstance(x, float | complex)
    if 0 < len(rest) < len(leaves) and all(map(solved, rest)):
        leaves = jtu.tree_leaves_with_path(y0, is_leaf=is_module)
        path, value = next((path, x) for path, x in leaves if type(x) is int)
        warnings.warn(
            f"{leaf_name('y0', path)} is a Python int, so it is held fixed. Write `{value}.0` to "
            "solve for it, or pass it in `args`.",
            stacklevel=3,
        )


def parameters_of(y0: Any) -> Any:
    """`y0`, with no weakly typed array."""
    if not any(is_parameter(x) and x.size for x in jtu.tree_leaves(y0)):
        raise ValueError(
            "`y0` has nothing to optimise or solve for: it needs a floating-point array, or a "
            "Python float outside any Module. Integers pass through, so write `1.0` for `1`."
        )
    return from_vector(y0, to_vector(y0))


def _implicit(
    solve: Solve, y: Vector, outcome: Outcome, adjoint: ImplicitAdjoint, structure: Structure
) -> Vector:
    """`y`, moving with its wall where one holds it, and solving the equation elsewhere."""
    function, box, held = solve.problem.function, solve.problem.box, outcome.held

    def place(z: Vector, walls: Vector, held: Vector) -> Vector:
        return [jnp.where(h, wall, x) for h, wall, x in zip(held, walls, z)] if held else z

    def equation(z: Vector, parameters: tuple) -> Vector:
        function, walls, held = parameters
        return place(function.equation(place(z, walls, held)), [jnp.zeros_like(x) for x in z], held)

    # At the value of `y`, which may be within `gtol` of the wall, but with its derivative.
    walls = [] if box is None else box.facing(outcome.descent)
    walls = [jnp.where(h, wall, 0) for h, wall in zip(held, walls)]
    walls = [x + (wall - lax.stop_gradient(wall)) for x, wall in zip(y, walls)]
    how = {"structure": structure, "eps": function.eps, "throw": solve.request.throw}
    parameters = function.silent(), walls, held
    free = implicit_root(equation, y, parameters, linear_solver=adjoint.linear_solver, **how)
    return place(free, walls, held)


def differentiable_solution(
    solve: Solve, adjoint: optx.AbstractAdjoint, structure: Structure
) -> tuple[optx.Solution, list[Failure]]:
    function = solve.problem.function
    y0 = function.lift(solve.y0)
    solve = dataclasses.replace(solve, y0=eqx.filter(y0, is_parameter))
    if isinstance(adjoint, ImplicitAdjoint):
        plain = dataclasses.replace(stop_gradient(solve), through_steps=False)
        y, outcome = run_solver(plain, RecursiveCheckpointAdjoint())
        y = _implicit(solve, y, outcome, adjoint, structure)
        aux = function.differentiable_aux(y, lax.stop_gradient(outcome.solution.aux))
    else:
        y, outcome = run_solver(solve, adjoint)
        aux = outcome.solution.aux
    sol = dataclasses.replace(
        outcome.solution, value=from_vector(y0, y), aux=function.aux.fill(aux)
    )
    return sol, outcome.failures


def checked(
    sol: optx.Solution,
    failures: list[Failure],
    solver: AbstractSolver,
    y0: Any,
    request: Request,
    bounded: bool,
) -> optx.Solution:
    # Optimistix's solvers have raised theirs, in its own words.
    if request.throw and not isinstance(solver, OptimistixSolver):
        failures = failures + failures_of(sol, solver, request, bounded)
    return raise_failures(sol, failures, y0, (sol.result, sol.stats))
