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
    max_norm,
    scale,
    smallest,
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
    point = Point(y, zero + jnp.inf, zero + jnp.inf, aux)
    return State(
        current=point,
        gradient=zeros,
        best=point,
        direction=zeros,
        search=Search.start(zero, zero, zero + jnp.inf),
        memory=Memory.empty(y, history_length),
        monitor=Monitor.start(lax.stop_gradient(max_norm(y))),
        evaluations=jnp.int32(0),
        iterations=jnp.int32(0),
        done=~valid,
        reason=StopReason.where(valid, StopReason.max_steps_reached, StopReason.invalid_bounds),
    )


def _unit_scale(gradient: Vector) -> Value:
    """`1 / |gradient|`, without overflow: the first step has length one."""
    size = lax.stop_gradient(max_norm(gradient))
    unit = scale(divide(jnp.ones_like(size), size), gradient)
    square = dot(unit, unit)
    return divide(lax.rsqrt(jnp.where(square > 0, square, 1)), size, 1.0)


def step(problem: Problem, state: State) -> State:
    box, eps = problem.box, problem.eps
    current, search, monitor = state.current, state.search, state.monitor
    running, first = ~state.done, state.evaluations == 0

    length = jnp.where(running, search.step, 0)
    if box is None:
        y = add(current.y, scale(length, state.direction))
    else:
        y = box.move(current.y, state.direction, length)
    loss, gradient, aux = problem.evaluate(y, current.y)
    loss = loss.astype(length.dtype)
    size = lax.stop_gradient(max_norm(y))
    finite = jnp.isfinite(loss) & jnp.isfinite(size) & jnp.isfinite(dot(gradient, state.direction))
    bottomless = loss == -jnp.inf
    reported = gradient if box is None else box.projected_gradient(y, gradient)
    trial = Point(y, loss, lax.stop_gradient(max_norm(reported)), aux)
    # From here on a non-finite trial is unused, but would still make derivatives NaN.
    gradient = choose(finite, gradient, state.gradient)
    slope = dot(gradient, state.direction)
    best = choose(running & (first | (finite & (loss <= state.best.loss))), trial, state.best)
    sample = Sample(length, *choose(finite, (loss, slope), search.origin[1:]))

    tolerance = lax.stop_gradient(monitor.tolerance(search.origin.loss, eps))
    wolfe = search.accepts(sample, tolerance)
    converged = problem.converged(trial, current, wolfe & ~first)
    converged &= first | (loss <= current.loss + tolerance)
    accept = running & finite & (first | wolfe | converged)
    shortest = smallest([divide(eps * jnp.abs(x), jnp.abs(d), jnp.inf) for x, d in zip(current.y, state.direction)])
    continued, failed = search.after(sample, finite, tolerance, lax.stop_gradient(shortest))
    failed = running & ~accept & (failed | ~(search.origin.slope < 0))

    free = gradient if box is None else box.free_gradient(y, gradient)
    steepness = trial.grad_norm if box is None else lax.stop_gradient(max_norm(free))
    new_gradient = choose(accept, gradient, state.gradient)
    new_current = choose(accept, trial, current)
    s, change = subtract(new_current.y, current.y), subtract(new_gradient, state.gradient)
    curvature = dot(s, change)
    expected = jnp.maximum(eps * -length * search.origin.slope, jnp.finfo(curvature.dtype).tiny)
    curved = accept & ~first & (curvature > expected) & jnp.isfinite(curvature)
    memory = state.memory.updated(s, change, curvature, curved).restarted(failed)
    # Without curvature to go by, keep the length of the last step.
    gamma = jnp.where(accept & (memory.count == 0), memory.gamma * length, memory.gamma)
    memory = memory._replace(gamma=jnp.where(first, _unit_scale(choose(accept, free, state.gradient)), gamma))

    distance = length * max_norm(state.direction)
    monitor = monitor._replace(idle=monitor.idle + 1)
    seen = monitor.accepted(loss, steepness, first | (distance > monitor.resolution(size, eps)), eps)
    seen = choose(accept, seen, monitor)
    secant = divide(jnp.abs(sample.slope - search.origin.slope), length * dot(state.direction, state.direction))
    stiffness = jnp.where(curved, jnp.maximum(1 / memory.gamma, 0.9 * monitor.stiffness), monitor.stiffness)
    # A rise over a step too short to matter is rounding error, unless it is a jump.
    rise = jnp.minimum(4 * (continued.high.loss - search.origin.loss), 1e3 * eps * monitor.loss_size)
    noisier = failed & (rise > tolerance)
    seen = seen._replace(
        gradient_size=jnp.maximum(monitor.gradient_size, jnp.where(finite, steepness, 0)),
        stiffness=jnp.where(stiffness > 0, stiffness, secant),
        noise=jnp.where(noisier, rise, monitor.noise),
    )
    seen = lax.stop_gradient(seen)

    if box is None:
        direction, longest = memory.direction(new_gradient), search.longest
    else:
        direction = bounded_direction(box, new_current.y, new_gradient, memory)
        longest = jnp.maximum(box.longest_step(new_current.y, direction), 1)
    new_slope = dot(new_gradient, direction)
    usable = jnp.isfinite(new_slope)
    direction = choose(accept | failed, choose(usable, direction, state.direction), state.direction)
    fresh = Search.start(jnp.where(accept, sample.loss, search.origin.loss), jnp.where(usable, new_slope, 0), longest)
    search = choose(accept | failed, fresh, continued)

    evaluations = state.evaluations + 1
    stalled = failed & (state.memory.count == 0) & ~noisier
    stalled |= (accept | failed) & seen.exhausted(evaluations)
    stuck = new_gradient if box is None else box.free_gradient(new_current.y, new_gradient)
    rounded = seen.at_rounding_level(new_current.loss, max_norm(stuck), max_norm(new_current.y), eps)
    runaway = finite & (loss < current.loss) & (size * eps**2 > jnp.maximum(monitor.start_size, 1))
    overflowing = finite & (loss < -jnp.finfo(loss.dtype).max * eps)
    ends = [
        (stalled, StopReason.stalled),
        (stalled & rounded & problem.accepts_rounding, StopReason.converged),
        (accept & converged, StopReason.converged),
        (~first & (bottomless | runaway | overflowing), StopReason.unbounded),
        (first & ~finite, StopReason.nonfinite),
    ]
    done, reason = state.done, state.reason
    for happened, why in ends:
        done, reason = done | happened, StopReason.where(running & happened, why, reason)
    return State(
        current=new_current,
        gradient=new_gradient,
        best=best,
        direction=direction,
        search=choose(running, search, state.search),
        memory=memory,
        monitor=seen,
        evaluations=jnp.where(running, evaluations, state.evaluations),
        iterations=state.iterations + (accept & ~first).astype(jnp.int32),
        done=done,
        reason=reason,
    )
