"""The one driver, which runs any solver's steps on a loop, under any adjoint.

The input is a `Solve`: a solver, a problem and a start. The output is the solution, with its
history and its saved state if those were asked for. The driver uses only the five methods of
`AbstractSolver`.
"""

import dataclasses
from typing import Any, NamedTuple, cast

import equinox as eqx
import optimistix as optx
from jax import lax

from .._arguments.trees import is_array
from .._buffer import Buffer
from .._frontend.across import across_lanes
from .._frontend.progress import Progress
from .._frontend.vectors import Vector, entries, to_vector
from .._ir.errors import Failure
from .._jax import Array, Flag, Size
from .._memory.cost_model import cost_model
from ..adjoints._base import WhileLoop, WhileLoopFunction
from ._base import AbstractSolver, Outcome, Request
from ._kernels import Packing
from ._saved import SavedState, restore, save
from .problems.base import AbstractProblem


class Solve(eqx.Module):
    """One call of a solver. Its arrays are all that the iterations depend on."""

    solver: AbstractSolver
    problem: AbstractProblem
    y0: Any
    options: dict
    request: Request = eqx.field(static=True)
    saved: SavedState | None = None


class _Carry(NamedTuple):
    # The scalars of the state, if they are packed.
    scalars: list[Array]
    # The other arrays of the state.
    state: Any
    history: Buffer | None


def _iterate(solve: Solve, state: Any, while_loop: WhileLoopFunction) -> tuple[Any, Buffer | None]:
    """Steps until the solve ends, or `max_steps` times. Returns the state and the history."""
    solver, request, history = solve.solver, solve.request, None
    if request.history:
        like = solver._status(state).figures
        history = Buffer.empty(like, cast(Size, request.max_steps), on_overflow="drop")
    bar = Progress(request.progress, None, lambda figures: figures) if request.progress else None
    # Another library's loop may carry nothing but arrays.
    arrays, static = eqx.partition(state, is_array)
    is_small = entries(to_vector(solve.y0)) <= cost_model().solver.packed_parameters
    packing = Packing(arrays, solver._IDLES and is_small)

    def pack(state: object, history: Buffer | None) -> _Carry:
        return _Carry(*packing.pack(eqx.filter(state, is_array)), history)

    def unpack(carry: _Carry) -> Any:
        return eqx.combine(packing.unpack(carry.scalars, carry.state), static)

    def running(carry: _Carry) -> Flag:
        return ~solver._status(unpack(carry)).done

    def body(carry: _Carry) -> _Carry:
        old, history = unpack(carry), carry.history
        new = solver._step(solve.problem, solve.y0, solve.options, old)
        status = solver._status(new)
        if history is not None:
            advanced = status.iterations > solver._status(old).iterations
            history = history.append(lax.stop_gradient(status.figures), advanced)
        if bar is not None:
            bar.update(status.steps, status.figures)
        return pack(new, history)

    cond = running
    if isinstance(while_loop, WhileLoop):
        # Our own loop can leave finished lanes behind, and is told if they need no masks.
        batching = {"batch_size": request.batch_size, "idles": solver._IDLES}
        while_loop = dataclasses.replace(while_loop, **batching)
    elif solver._IDLES:
        cond = lambda carry: across_lanes(running(carry))
    carry = while_loop(cond, body, pack(state, history), max_steps=request.max_steps)
    state = unpack(carry)
    if bar is not None:
        status = solver._status(state)
        bar.close(status.steps, status.figures)
    return state, carry.history


# The outcome of a solve, and the failures of a saved state that does not fit it.
Results = tuple[Outcome, list[Failure]]


def _primal(inputs: tuple[Solve, WhileLoopFunction]) -> tuple[Vector, Results]:
    solve, while_loop = inputs
    solver, problem, y0, saved = solve.solver, solve.problem, solve.y0, solve.saved
    state, failures = solver._start(problem, y0, solve.options), []
    if saved is not None:
        state, failures = restore(solver, problem, y0, state, saved)
    state, history = _iterate(solve, state, while_loop)
    outcome = solver._finish(problem, y0, solve.options, state)
    sol = outcome.solution
    if history is not None:
        sol = dataclasses.replace(sol, stats={**sol.stats, "history": history})
    y = to_vector(sol.value)
    if solve.request.keep_state:
        first = to_vector(y0) if saved is None else saved.points[0]
        sol = dataclasses.replace(sol, state=save(solver, problem, first, y, state))
    return y, (outcome._replace(solution=sol), failures)


def _equation(y: Vector, _: object, inputs: tuple[Solve, WhileLoopFunction]) -> Vector:
    return inputs[0].problem.equation(y)


def run_solver(solve: Solve, adjoint: optx.AbstractAdjoint) -> tuple[Vector, Results]:
    """Returns the solution's parameters, with the derivative that `adjoint` gives, and the rest.

    Optimistix's interface to an adjoint, which ours have too, appends a `while_loop` to the inputs.
    It also takes the equation that the result satisfies, in case the adjoint needs that.
    """
    return adjoint.apply(_primal, _equation, (solve,), frozenset())
