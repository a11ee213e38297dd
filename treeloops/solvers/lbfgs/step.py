"""One step of L-BFGS: evaluate a trial point, and decide what to try next.

A step makes exactly one evaluation, whether that belongs to a line search or to the curvature
check. So `fn` is traced once, and the lanes of a `vmap` never wait for each other's searches. A
step after the end changes nothing that is returned, so the loop need not mask finished lanes.

The work that few steps need, which is new scales and the curvature check, is in one conditional.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from ..._frontend.vectors import Real, Vector, choose, divide, multiply, subtract
from ..._jax import Array, Flag
from .._kernels import computed_once, rarely, reduced
from .._reasons import StopReason
from . import curvature_check, inward_probes, scaling
from .curvature_check import Reading, Site
from .inverse_hessian import History, Pair
from .line_search import Sample, Search
from .stagnation import Monitor
from .state import Point, State
from .trial import Objective, Trial, direction_of, evaluate, is_freer_backwards

# The first probe of a repeated check is at least this many units in the last place long.
_RETRY_ULPS = 16


@dataclasses.dataclass(frozen=True)
class Criteria:
    """What counts as success."""

    # Maps a trial, the iterate, and whether the line search accepts the step between them, to
    # whether the user's tolerances are met.
    meets: Callable[[Point, Point, Flag], Flag]
    # Whether a stall leads to the curvature check, and passing that check is a success too.
    checks: bool


class _Aim(NamedTuple):
    """Where a step is going."""

    direction: Vector
    # The loss at the iterate, and the slope along the direction.
    origin: Sample
    # The multiple of the direction to try, and the least multiple that changes a parameter.
    length: Real
    shortest: Real
    # The smallest step in each parameter that is not noise.
    resolution: Vector


class _Verdict(NamedTuple):
    """What the line search makes of a trial."""

    accept: Flag
    # The trial is accepted, and meets the user's tolerances.
    converged: Flag
    # The trial is rejected, and the search can go no further.
    failed: Flag
    # Neither the loss nor the gradient is making progress.
    stalled: Flag
    # The trial is accepted, and has the positive curvature that a pair needs.
    store: Flag
    # New scales are to be considered, or are to be taken whatever they are worth.
    scaling_due: Flag
    scaling_forced: Flag
    # The noise in the loss, which a failed search may have shown to be larger.
    noise: Real


class _Rare(NamedTuple):
    """What the rare work may change."""

    reading: Reading
    slopes: Float[Array, " length"]
    rescaled: Flag


def _driving_gradient(objective: Objective, criteria: Criteria, state: State) -> Vector:
    """Returns the gradient that the direction descends, which during a check is the model's."""
    if not criteria.checks:
        return state.gradient
    model = state.check.model_gradient(objective.box, state.current.y, state.gradient, state.scales)
    return choose(state.check.is_on, lax.stop_gradient(model), state.gradient)


def _aim(objective: Objective, criteria: Criteria, state: State, probing: Flag) -> _Aim:
    """Computes the direction, which is the same at every trial of one search or probe."""
    at, history, monitor, eps = state.current, state.history, state.monitor, objective.eps
    driving = _driving_gradient(objective, criteria, state)
    direction = direction_of(objective.box, history, at.y, driving, state.scales, ~probing)
    resolution = monitor.resolution(at.y, state.scales, history.gamma, eps)
    ulps = [jnp.abs(d) / r for d, r in zip(direction, resolution)]
    # Only the curvature check needs these two maxima, but one reduction for all is the quickest.
    measured = (resolution, direction) if criteria.checks else ()
    sizes = [[jnp.abs(x) / u for x, u in zip(v, state.scales)] for v in measured]
    slope, most_ulps, *maxima = reduced([multiply(driving, direction)], [ulps, *sizes])
    loss, length = jnp.where(state.is_first, 0, at.loss), state.search.step
    if criteria.checks:
        of_probe = state.check.next_length(slope, loss, monitor.stalls, eps)
        # Where the whole loss is rounding, a check fails unless a probe moves the large parameters.
        is_retry = (monitor.stalls > 1) & (state.check.probes == 0) & (state.check.line.tries == 0)
        is_retry &= jnp.abs(loss) <= eps**1.5 * monitor.loss_size
        coarsest, longest = maxima
        least = jnp.where(is_retry, divide(_RETRY_ULPS * coarsest, longest), 0)
        of_probe = jnp.maximum(of_probe, least)
        length = jnp.where(probing, lax.stop_gradient(of_probe), length)
        if objective.box is not None:
            freer = is_freer_backwards(objective.box, at.y, direction, length, state.scales)
            backwards = probing & (state.check.probes > 0) & freer
            direction = choose(backwards, [-d for d in direction], direction)
            inward = probing & state.check.is_inward
            direction = choose(inward, lax.stop_gradient(state.check.residual), direction)
            length = jnp.where(inward, 1, length)
    length, shortest = jnp.where(state.done, 0, length), 1 / lax.stop_gradient(most_ulps)
    loss, length, shortest = computed_once((loss, length, shortest))
    return _Aim(direction, Sample(jnp.zeros_like(loss), loss, slope), length, shortest, resolution)


def _point(trial: Trial) -> Point:
    return Point(trial.y, trial.loss, trial.grad_norm, trial.aux)


def _judge(
    eps: float, criteria: Criteria, state: State, aim: _Aim, trial: Trial, searching: Flag
) -> tuple[_Verdict, Search]:
    """Judges a trial, if it belongs to a line search. Also returns the search to go on with."""
    search, first, origin, old = state.search, state.is_first, aim.origin, state.monitor
    tolerance = old.tolerance(origin.loss, eps)
    sample = Sample(search.step, jnp.where(trial.finite, trial.loss, origin.loss), trial.slope)
    decreases = sample.decreases(origin, trial.expected, tolerance, state.iterations == 0)
    decreases &= trial.finite
    wolfe = search.accepts(origin, sample, decreases, trial.is_bent)
    meets = criteria.meets(_point(trial), state.current, wolfe & ~first)
    meets &= first | (trial.loss <= origin.loss + tolerance)
    accept = searching & trial.finite & (first | wolfe | meets)
    continued, failed = search.after(
        origin,
        sample,
        trial.finite,
        trial.unexplained(origin.loss),
        decreases,
        tolerance,
        aim.shortest,
    )
    failed = searching & ~accept & (failed | ~(origin.slope < 0))

    noise = lax.stop_gradient(old.noise_in(continued.unexplained, eps))
    noisier = failed & (noise > tolerance)
    # With no check to turn to, a failed search first starts again from steepest descent.
    stalled = failed & ~noisier & ((state.history.count == 0) | criteria.checks)
    # The check can also cut short a search that is only narrowing its bracket.
    may_end = accept | failed | (searching & criteria.checks & (continued.high.step > 0))
    monitor, evaluations = _watched(eps, state, aim, trial, accept), state.evaluations + 1
    stalled |= may_end & monitor.is_exhausted(
        evaluations, state.current.grad_norm, criteria.checks, eps
    )
    stalled = (stalled | (accept & (trial.steepness == 0))) & ~(accept & meets)

    least = jnp.maximum(-eps * trial.expected, jnp.finfo(noise.dtype).tiny)
    store = accept & ~first & (trial.curvature > least) & jnp.isfinite(trial.curvature)
    due = scaling.is_due(old, evaluations, state.history.count, origin.slope, trial.grad_norm)
    forced = stalled & (old.stalls == 0) & ~first & (not criteria.checks)
    noise = jnp.where(noisier, noise, old.noise)
    verdict = computed_once(
        _Verdict(accept, accept & meets, failed, stalled, store, accept & due, forced, noise)
    )
    is_over = verdict.accept | verdict.failed | verdict.stalled | ~searching
    return verdict, choose(is_over, Search.start(jnp.ones_like(noise)), continued)


def _watched(eps: float, state: State, aim: _Aim, trial: Trial, accept: Flag) -> Monitor:
    """Returns the monitor after `trial`."""
    idle = state.monitor.replace(idle=state.monitor.idle + 1)
    moved = state.is_first | (aim.length > aim.shortest)
    stepped = idle.after_step(trial.loss, trial.grad_norm, trial.steepness, moved, eps)
    return lax.stop_gradient(choose(accept, stepped, idle))


def _rare_work(
    objective: Objective, criteria: Criteria, history: History, before: _Rare, operands: tuple
) -> _Rare:
    """Sets the first scales, fits new ones, or takes a step of the check, as each lane needs."""
    site, trial, first, due, forced, probing = lax.stop_gradient(operands)
    box, history, reading = (
        lax.stop_gradient(objective.box),
        lax.stop_gradient(history),
        before.reading,
    )
    scales, gamma = lax.stop_gradient((reading.scales, reading.gamma))
    free = lax.stop_gradient(objective.free(trial.y, trial.gradient))
    # The whole gradient is used, since it shows a parameter's scale even where a bound holds that.
    initial = scaling.of_start(trial.y, trial.gradient, scales)
    fitted, better = scaling.fitted(history.replace(gamma=gamma), scales, free)
    refit, slopes = (due & better) | forced, before.slopes
    if criteria.checks:
        known = objective.eps, site, lax.stop_gradient(reading), trial, probing
        read = curvature_check.read(box, *known) if box is None else inward_probes.read(box, *known)
        reading = read._replace(gamma=jnp.where(probing, read.gamma, reading.gamma))
        if box is None:
            model = read.check.model_gradient(None, site.y, site.gradient, read.scales)
            at_end = choose(read.descends, trial.gradient, site.gradient)
            after = choose(read.check.is_on, model, at_end)
            # A pair is stored by the slopes of the gradient before it.
            slopes = jnp.where(probing, history.at(subtract(after, trial.change)).slopes, slopes)
    # The length of the first step has a derivative, unlike all else here.
    first_gamma = scaling.first_gamma(
        box, trial.y, objective.free(trial.y, operands[1].gradient), initial
    )
    reading = reading._replace(
        scales=choose(first, initial, choose(refit, fitted, reading.scales)),
        gamma=jnp.where(first, first_gamma, jnp.where(refit, 1, reading.gamma)),
    )
    return _Rare(reading, slopes, first | refit)


def _runs_away(eps: float, state: State, trial: Trial) -> Flag:
    """Whether the loss or a parameter is about to overflow, with no bound in its way.

    Any lower limit would depend on the units.
    """
    most, size = jnp.finfo(trial.loss.dtype).max, trial.open_size
    far = (size > most**0.5) & (size * eps**2 > state.monitor.start_size)
    falling = trial.finite & (trial.loss < jnp.minimum(state.current.loss, 0))
    return (falling & far) | ((trial.loss < -most * eps) & (size != 0))


def step(objective: Objective, criteria: Criteria, state: State) -> State:
    """Returns the state after one more evaluation."""
    eps, at, history, running = objective.eps, state.current, state.history, ~state.done
    first, probing = running & state.is_first, running & state.check.is_on & criteria.checks
    aim = _aim(objective, criteria, state, probing)
    trial = evaluate(
        objective, at.y, state.gradient, state.scales, aim.direction, aim.length, aim.origin.slope
    )
    verdict, search = _judge(eps, criteria, state, aim, trial, running & ~probing)

    # With no curvature to go by, the next step is as long as this one.
    blind, no = verdict.accept & ~first & (history.count == 0), jnp.zeros_like(first)
    gamma = jnp.where(blind, history.gamma * aim.length, history.gamma)
    unchanged = _Rare(
        Reading(state.check, state.scales, gamma, verdict.store, no, no, no), history.slopes, no
    )
    site = Site(
        at.y,
        aim.origin.loss,
        state.gradient,
        aim.resolution,
        state.monitor.noise,
        state.monitor.stalls,
        state.evaluations,
        state.monitor.start_size,
    )
    needs = first, verdict.scaling_due, verdict.scaling_forced, probing
    work = functools.partial(_rare_work, objective, criteria, history)
    reading, slopes, rescaled = rarely(
        functools.reduce(jnp.logical_or, needs),
        work,
        unchanged,
        (site, trial._replace(aux=[]), *needs),
    )

    accept, stalled = verdict.accept | reading.descends, verdict.stalled
    improved = first | (running & trial.finite & (trial.loss <= state.best.loss))
    monitor = _watched(
        eps, state.replace(monitor=state.monitor.replace(noise=verdict.noise)), aim, trial, accept
    )
    check = reading.check
    new = state.replace(
        evaluations=state.evaluations + running.astype(jnp.int32),
        iterations=state.iterations + (accept & ~first).astype(jnp.int32),
        current=choose(accept, _point(trial), at),
        gradient=choose(accept, trial.gradient, state.gradient),
        best=choose(improved, _point(trial), state.best),
        scales=reading.scales,
        search=search,
        monitor=monitor.replace(
            gradient=jnp.where(rescaled | probing | stalled, jnp.inf, monitor.gradient),
            idle=jnp.where(probing | stalled, 0, monitor.idle),
            # Only the progress of a line search earns more checks, and that of a probe does not.
            stalls=jnp.where(probing, state.monitor.stalls, monitor.stalls)
            + stalled.astype(jnp.int32),
        ),
        check=check.replace(probes=jnp.where(stalled & criteria.checks, 0, check.probes)),
    )
    driving = _driving_gradient(objective, criteria, new)
    if objective.box is not None:
        # The slopes are computed for each direction, so here they need only give the pair's own.
        slopes, driving = jnp.zeros_like(slopes), trial.change
    pair = Pair(trial.step, trial.change, trial.curvature, reading.store)
    history = history.replace(gamma=reading.gamma, slopes=slopes)
    history = history.updated(pair, driving, reading.scales, restart=verdict.failed | stalled)

    gave_up = reading.failed | (stalled & ~verdict.scaling_forced & (not criteria.checks))
    return new.replace(history=history).ended(
        [
            (gave_up, StopReason.stalled),
            (verdict.converged | reading.passed, StopReason.converged),
            (~first & _runs_away(eps, state, trial), StopReason.unbounded),
            (first & ~trial.finite, StopReason.nonfinite),
        ]
    )
