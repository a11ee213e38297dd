"""The one driver: it runs any solver's steps on a loop, under any adjoint."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax.numpy as jnp
import optimistix as optx
from jax import lax

from .. import _jax
from .._arguments.checks import MAX_COUNT
from .._arguments.trees import is_array
from .._buffer import Buffer
from .._frontend.across import across_lanes, in_any_lane
from .._frontend.progress import Progress
from .._frontend.vectors import Vector, entries, to_vector
from .._ir.errors import Failure
from .._jax import Array, Flag, Index, Size
from .._memory.cost_model import cost_model
from ..adjoints._base import WhileLoop, WhileLoopFunction
from ._base import AbstractSolver, AbstractSplitSolver, Prelude, Request
from ._packing import Packing
from ._problem import AbstractProblem
from ._saved import SavedState, load, save

_NO_TAGS = frozenset()


class Solve(eqx.Module):
    """Its arrays are all that the iterations depend on."""

    solver: AbstractSolver
    problem: AbstractProblem
    y0: Any
    options: dict
    request: Request = eqx.field(static=True)
    saved: SavedState | None = None
    # Whether the steps themselves may be differentiated.
    through_steps: bool = eqx.field(static=True, default=True)


class _Carry(NamedTuple):
    # Those of the state, if they are packed.
    scalars: list[Array]
    state: Any
    history: Buffer | None


def _start(solve: Solve) -> tuple[Any, list[Failure]]:
    solver, problem, y0 = solve.solver, solve.problem, solve.y0
    structures = problem.structure(y0), problem.function.aux_structure()
    state = solver.init(problem, y0, None, solve.options, *structures, _NO_TAGS)
    return (state, []) if solve.saved is None else load(solver, problem, y0, state, solve.saved)


def _steps(
    solve: Solve,
    while_loop: WhileLoopFunction,
    bar: Progress | None,
    first: Index,
    has_prelude: bool,
    state: Any,
    history: Buffer | None,
    until: int | None = None,
) -> tuple[Any, Buffer | None]:
    """Runs to the end, to `max_steps` past the `first`, or `until` that many in all."""
    solver, problem, limit = solve.solver, solve.problem, solve.request.max_steps
    call = problem, solve.y0, None, solve.options
    # Another library's loop may carry nothing but arrays.
    arrays, static = eqx.partition(state, is_array)
    size = entries(to_vector(solve.y0))
    packing = Packing(arrays, solver._idles() and size <= cost_model().solver.packed_parameters)
    # Saved lanes may have got unequally far, and so spend unequally many steps in a prelude.
    together = solver._idles() and (solve.saved is None or not has_prelude)
    any_lane = across_lanes if together else lambda flag: flag
    # Our own loop can leave finished lanes behind, and is told that they need no masks.
    outer, ours = while_loop, isinstance(while_loop, WhileLoop)
    if isinstance(while_loop, WhileLoop):
        outer = dataclasses.replace(while_loop, batch_size=solve.request.batch_size, idles=together)

    def pack(state: object, history: Buffer | None) -> _Carry:
        return _Carry(*packing.pack(eqx.filter(state, is_array)), history)

    def unpack(carry: _Carry) -> Any:
        return eqx.combine(packing.unpack(carry.scalars, carry.state), static)

    def steps_of(carry: _Carry) -> Index:
        return solver._status(unpack(carry)).steps

    def allowed(carry: _Carry) -> Flag:
        steps, more = steps_of(carry), jnp.array(True)
        if limit is not None:
            more &= steps - first < _jax.min_dim(limit, MAX_COUNT)
        return more if until is None else more & (steps < until)

    def running(carry: _Carry) -> Flag:
        return ~solver.terminate(*call, unpack(carry), _NO_TAGS)[0] & allowed(carry)

    def recorded(change: Callable[[Any], Any], carry: _Carry) -> _Carry:
        old, history = unpack(carry), carry.history
        new = change(old)
        status = solver._status(new)
        if history is not None:
            advanced = status.iterations > solver._status(old).iterations
            history = history.append(lax.stop_gradient(status.figures), advanced)
        if bar is not None:
            bar.update(status.steps, status.figures)
        return pack(new, history)

    def in_parts(solver: AbstractSplitSolver, carry: _Carry) -> _Carry:
        waits = lambda carry: any_lane(solver._waits(unpack(carry)))
        active, begun = running(carry), steps_of(carry)

        def going(carry: _Carry) -> Flag:
            # Lanes are regrouped only between these loops. So under `vmap` those pause now and
            # then; and whenever a lane runs out of steps, which in a group not all do at once.
            long = steps_of(carry) - begun >= cost_model().solver.steps_between_pauses
            pause = in_any_lane(active & (long | ~allowed(carry)))
            return any_lane(running(carry)) & ~(pause & together)

        advance = functools.partial(recorded, functools.partial(solver._advance, problem, solve.y0))
        carry = while_loop(lambda c: going(c) & ~waits(c), advance, carry, max_steps=None)
        state = solver._attend(problem, unpack(carry))
        if state is not None:
            return pack(state, carry.history)
        return while_loop(lambda c: going(c) & waits(c), whole, carry, max_steps=None)

    body = whole = functools.partial(recorded, lambda state: solver.step(*call, state, _NO_TAGS)[1])
    # An adjoint that differentiates the steps is shown one loop, of whole steps.
    if isinstance(solver, AbstractSplitSolver) and not solve.through_steps:
        body = whole if solver._waits(state) is None else functools.partial(in_parts, solver)
    cond = running if ours else lambda carry: any_lane(running(carry))
    carry = outer(cond, body, pack(state, history), max_steps=limit)
    return unpack(carry), carry.history


def _in_two_parts(
    solve: Solve,
    prelude: Prelude,
    run: Callable[..., tuple[Any, Buffer | None]],
    state: Any,
    history: Buffer | None,
) -> tuple[Any, Buffer | None]:
    small, history = run(prelude.enter(state), history, prelude.steps)
    rest = lambda: run(prelude.leave(small, None if solve.saved is None else state), history)
    limit = solve.request.max_steps
    if solve.saved is not None or solve.request.keep_state:
        return rest()
    if isinstance(limit, int) and limit <= prelude.steps:
        return small, history

    def finish() -> tuple:
        whole, longer = rest()
        return prelude.enter(whole), longer

    # Most solves are over, and need not even make the larger state.
    reached = across_lanes(solve.solver._status(small).steps >= prelude.steps)
    return lax.cond(reached, finish, lambda: (small, history))


def _iterations(
    solve: Solve, state: Any, while_loop: WhileLoopFunction
) -> tuple[Any, Buffer | None]:
    """The final state, and the history if one was asked for."""
    solver, request, history = solve.solver, solve.request, None
    if request.history:
        like = solver._status(state).figures
        history = Buffer.empty(like, cast(Size, request.max_steps), on_overflow="drop")
    bar = Progress(request.name, None, lambda figures: figures) if request.progress else None
    prelude, first = solver._prelude(state), solver._status(state).steps
    run = functools.partial(_steps, solve, while_loop, bar, first, prelude is not None)

    if prelude is None:
        state, history = run(state, history)
    else:
        state, history = _in_two_parts(solve, prelude, run, state, history)
    if bar is not None:
        status = solver._status(state)
        bar.close(status.steps, status.figures)
    return state, history


class Outcome(NamedTuple):
    solution: optx.Solution
    # Where a bound holds it, and which way it would go otherwise.
    held: Vector
    descent: Vector
    # Those of a saved state that does not fit.
    failures: list[Failure]


def _primal(inputs: tuple[Solve, WhileLoopFunction]) -> tuple[Vector, Outcome]:
    solve, while_loop = inputs
    state, failures = _start(solve)
    state, history = _iterations(solve, state, while_loop)
    sol = solve.solver._solution(solve.problem, solve.y0, solve.options, state, solve.request)
    if history is not None:
        sol = dataclasses.replace(sol, stats={**sol.stats, "history": history})
    y = to_vector(sol.value)
    if solve.request.keep_state:
        first = to_vector(solve.y0) if solve.saved is None else solve.saved.points[0]
        sol = dataclasses.replace(sol, state=save(solve.solver, solve.problem, first, y, state))
    return y, Outcome(sol, *solve.solver._held(solve.problem, state), failures)


def _equation(y: Vector, _: object, inputs: tuple[Solve, WhileLoopFunction]) -> Vector:
    return inputs[0].problem.function.equation(y)


def run_solver(solve: Solve, adjoint: optx.AbstractAdjoint) -> tuple[Vector, Outcome]:
    """The solution's parameters, with the derivative that `adjoint` gives them, and the rest.

    Optimistix's interface to an adjoint, which ours have too, appends a `while_loop` to the
    inputs. It also takes the equation that the result satisfies, in case it wants that.
    """
    return adjoint.apply(_primal, _equation, (solve,), _NO_TAGS)
