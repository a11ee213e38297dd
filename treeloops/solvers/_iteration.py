"""One step of L-BFGS: evaluate a trial point, and decide what to try next.

A step makes exactly one evaluation and has no branches, so the objective is traced once
and lanes of a `vmap` never wait for each other's line searches. A step after the end
changes nothing, so finished lanes need no masking by the loop.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from .._jax import Value
from .._vectors import (
    Vector,
    add,
    choose,
    divide,
    dot,
    dtype_of,
    largest,
    max_norm,
    scale,
    subtract,
)
from ._bounds import Box, bounded_direction
from ._inverse_hessian import Memory
from ._line_search import Sample, Search
from ._stop import Monitor, StopReason


class Point(NamedTuple):
    y: Vector
    loss: Value
    # Of the projected gradient.
    grad_norm: Value
    # The max-norms of the gradient's entries that no bound blocks, and of `y`.
    steepness: Value
    size: Value
    aux: Any


class Problem(NamedTuple):
    # From a point and a safe one to the loss, the gradient and `aux`.
    evaluate: Callable
    box: Box | None
    eps: float
    # Whether a trial, and the step to it from the current point, meet the tolerances.
    converged: Callable[[Point, Point, Value], Value]
    # Whether to count it as success when rounding prevents more progress.
    accepts_rounding: bool


class State(NamedTuple):
    current: Point
    gradient: Vector
    best: Point
    direction: Vector
    search: Search
    memory: Memory
    monitor: Monitor
    evaluations: Value
    iterations: Value
    done: Value
    reason: Any

    def solution(self) -> Point:
        return choose(self.reason == StopReason.converged, self.current, self.best)


def start(y: Vector, aux: Any, history_length: int, box: Box | None) -> State:
    valid = jnp.array(True) if box is None else box.is_valid()
    if box is not None:
        y = choose(valid, box.project(y), y)
    zero, zeros = jnp.zeros((), dtype_of(y)), [jnp.zeros_like(x) for x in y]
    point = Point(y, zero + jnp.inf, zero + jnp.inf, zero, zero, aux)
    return State(
        current=point,
        gradient=zeros,
        best=point,
        direction=zeros,
        search=Search.start(zero, zero, zero, zero + jnp.inf),
        memory=Memory.empty(y, history_length),
        monitor=Monitor.start(lax.stop_gradient(max_norm(y))),
        evaluations=jnp.int32(0),
        iterations=jnp.int32(0),
        done=~valid,
        reason=StopReason.where(valid, StopReason.max_steps_reached, StopReason.invalid_bounds),
    )


class _Trial(NamedTuple):
    """An evaluation. Whatever is not `finite` in it has been made safe to compute with."""

    point: Point
    gradient: Vector
    sample: Sample
    finite: Value


def _finite_part(vector: Vector) -> Vector:
    # Even an unused NaN would spread through derivatives.
    return [jnp.where(jnp.isfinite(x), x, 0) for x in vector]


def _evaluate(problem: Problem, state: State) -> _Trial:
    box, start, direction = problem.box, state.current.y, state.direction
    length = jnp.where(state.done, 0, state.search.step)
    y = add(start, scale(length, direction)) if box is None else box.move(start, direction, length)
    loss, gradient, aux = problem.evaluate(y, start)
    loss = loss.astype(length.dtype)

    size, norm = lax.stop_gradient((max_norm(y), max_norm(gradient)))
    gradient = _finite_part(gradient)
    slope = dot(gradient, direction)
    finite = jnp.isfinite(loss) & jnp.isfinite(slope) & jnp.isfinite(size) & jnp.isfinite(norm)
    steepness = norm
    if box is not None:
        norms = (
            max_norm(box.projected_gradient(y, gradient)),
            max_norm(box.free_gradient(y, gradient)),
        )
        norm, steepness = choose(finite, lax.stop_gradient(norms), (norm, norm))
    sample = Sample(length, *choose(finite, (loss, slope), state.search.origin[1:]))
    return _Trial(Point(y, loss, norm, steepness, size, aux), gradient, sample, finite)


def _first_guess(box: Box | None, trial: _Trial) -> tuple[Value, Value]:
    """The first `gamma`, and whether to cut the first step to length one.

    Neither depends on the objective's scale. In a small box the first step aims well past the
    walls, which finds many active bounds at once. In a large one it could land on a plateau.
    """
    reach, cut = jnp.ones_like(trial.point.size), jnp.array(True)
    if box is not None:
        width = lax.stop_gradient(box.farthest_wall(trial.point.y, trial.gradient))
        cut = width > 3 * (1 + trial.point.size)
        reach = jnp.where(cut, reach, 100 * width)
    return divide(reach, trial.point.steepness, 1.0), cut


def _learn(
    problem: Problem, state: State, trial: _Trial, accept: Value, failed: Value
) -> tuple[Memory, Value]:
    """The memory after a trial, and whether it gained a pair."""
    length, origin, first = trial.sample.step, state.search.origin, state.evaluations == 0
    curvature = length * (trial.sample.slope - origin.slope)
    least = jnp.maximum(-problem.eps * length * origin.slope, jnp.finfo(length.dtype).tiny)
    curved = accept & ~first & (curvature > least) & jnp.isfinite(curvature)
    pair = scale(length, state.direction), subtract(trial.gradient, state.gradient)
    gradient = choose(accept, trial.gradient, state.gradient)
    memory = state.memory.updated(*pair, curvature, gradient, store=curved, restart=failed)

    # With no curvature to go by, keep the length of the last step.
    gamma = jnp.where(accept & (memory.count == 0), memory.gamma * length, memory.gamma)
    return memory._replace(gamma=gamma), curved


def _aim(problem: Problem, state: State, loss: Value, cut: Value) -> tuple[Vector, Search]:
    """A direction from the current point, and a search along it that may be `cut` to length one."""
    box, y, memory = problem.box, state.current.y, state.memory
    if box is None:
        direction, longest = _finite_part(memory.direction(state.gradient)), state.search.longest
    else:
        direction = _finite_part(bounded_direction(box, y, state.gradient, memory))
        longest = jnp.maximum(box.longest_step(y, direction), 1)
    slope = dot(state.gradient, direction)
    square = jnp.where(cut, jnp.maximum(-memory.gamma * slope, 1), 1)
    return direction, Search.start(loss, slope, lax.rsqrt(square), longest)


def _ending(
    problem: Problem, old: State, new: State, trial: _Trial, converged: Value, stalled: Value
) -> tuple[Value, Any]:
    eps, first, loss = problem.eps, old.evaluations == 0, trial.point.loss
    at = new.current
    rounded = new.monitor.at_rounding_level(at.loss, at.steepness, at.size, eps)
    far = trial.point.size * eps**2 > jnp.maximum(old.monitor.start_size, 1)
    runaway = trial.finite & (loss < old.current.loss) & far
    # In rising order of precedence.
    ends = [
        (stalled, StopReason.stalled),
        (converged | (stalled & rounded & problem.accepts_rounding), StopReason.converged),
        (~first & (runaway | (loss < -jnp.finfo(loss.dtype).max * eps)), StopReason.unbounded),
        (first & ~trial.finite, StopReason.nonfinite),
    ]
    done, reason = old.done, old.reason
    for happened, why in ends:
        done, reason = (done | happened, StopReason.where(~old.done & happened, why, reason))
    return done, reason


def step(problem: Problem, state: State) -> State:
    eps, current, search = problem.eps, state.current, state.search
    running, first = ~state.done, state.evaluations == 0
    trial = _evaluate(problem, state)
    point, sample = trial.point, trial.sample

    tolerance = lax.stop_gradient(state.monitor.tolerance(search.origin.loss, eps))
    wolfe = search.accepts(sample, tolerance)
    converged = problem.converged(point, current, wolfe & ~first)
    converged &= first | (point.loss <= current.loss + tolerance)
    accept = running & trial.finite & (first | wolfe | converged)
    ulps = [
        jnp.abs(d) / state.monitor.resolution(jnp.abs(x), eps)
        for x, d in zip(current.y, state.direction)
    ]
    shortest = 1 / lax.stop_gradient(largest(ulps))
    continued, failed = search.after(sample, trial.finite, tolerance, shortest)
    failed = running & ~accept & (failed | ~(search.origin.slope < 0))
    memory, curved = _learn(problem, state, trial, accept, failed)
    gamma, cut = _first_guess(problem.box, trial)
    memory = memory._replace(gamma=jnp.where(first, gamma, memory.gamma))

    monitor = state.monitor.evaluated(jnp.where(trial.finite, point.steepness, 0))
    moved = first | (sample.step > shortest)
    monitor = choose(accept, monitor.accepted(point.loss, point.steepness, moved, eps), monitor)
    # Before any pair, the direction is `-gamma * gradient`, which gives its length.
    along = divide(
        jnp.abs(divide(sample.slope, search.origin.slope, 1.0) - 1),
        sample.step * state.memory.gamma,
    )
    monitor = monitor.curved(curved, 1 / memory.gamma, along)
    monitor, noisier = monitor.failed(
        failed, continued.high.loss - search.origin.loss, tolerance, eps
    )

    improved = running & (first | (trial.finite & (point.loss <= state.best.loss)))
    new = state._replace(
        current=choose(accept, point, current),
        gradient=choose(accept, trial.gradient, state.gradient),
        best=choose(improved, point, state.best),
        memory=memory,
        monitor=lax.stop_gradient(monitor),
        evaluations=state.evaluations + running.astype(jnp.int32),
        iterations=state.iterations + (accept & ~first).astype(jnp.int32),
    )
    # While a search goes on, nothing that its direction depends on changes.
    loss = jnp.where(accept, sample.loss, search.origin.loss)
    direction, fresh = _aim(problem, new, loss, first & cut)
    # A failed search starts again from steepest descent, unless that is what failed.
    stalled = failed & (state.memory.count == 0) & ~noisier
    stalled |= (accept | failed) & monitor.exhausted(new.evaluations)
    done, reason = _ending(problem, state, new, trial, accept & converged, stalled)
    search = choose(accept | failed | done, fresh, continued)
    return new._replace(direction=direction, search=search, done=done, reason=reason)
