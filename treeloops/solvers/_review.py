"""What L-BFGS does now and then, and before it ends: fit its units, and look for more progress.

A stall is the end only after two more attempts. If a parameter might gain in other units, the
solve restarts in those. And if the gradient could hide a valley, it makes a survey.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._arguments.trees import stop_gradient
from .._frontend.across import across_lanes
from .._frontend.vectors import choose, divide, max_norm, multiply, square
from .._jax import Flag
from . import _units
from ._bounds import Box
from ._inverse_hessian import products
from ._iteration import Need, Run
from ._line_search import Search
from ._problem import Problem
from ._stop import StopReason
from ._survey import Survey, is_worthwhile

# The units are reviewed at every so many evaluations, if there are enough pairs to go by...
_PERIOD = 10
_FEWEST_PAIRS = 5
# ...if, at this rate, as many steps again would gain less than this share of the largest loss...
_SLOW = 0.005
# ...and if the gradient has fallen by less than this factor for each evaluation.
_BRISK = 0.75
# The restarts in other units that may follow each other with no progress between.
_RESCUES = 3
# The most probes in a survey, for each pair in the memory.
_PROBES = 3


def is_due(run: Run) -> Flag:
    """Whether progress is slow enough to look at the units."""
    monitor, count = run.monitor, run.evaluations.astype(run.monitor.loss.dtype)
    due = (run.evaluations % _PERIOD == 0) & (run.memory.count >= _FEWEST_PAIRS)
    due &= -run.search.origin.slope * count < _SLOW * monitor.loss_size
    return due & (run.current.steepness > monitor.gradient_size * _BRISK**count)


def _begin(problem: Problem, run: Run) -> Run:
    """Sets the first units, `gamma` and step. None depends on the objective's scale."""
    when, old = run.need == Need.START, run.review
    problem, y, gradient = stop_gradient((problem, run.current.y, run.gradient))
    # The whole gradient: it shows a parameter's unit even where a bound holds that still.
    unit = choose(when, _units.of_start(y, gradient, old.unit), old.unit)
    scaled = multiply(problem.free_gradient(y, run.gradient), unit)
    steepness = lax.stop_gradient(max_norm(scaled))
    one = jnp.ones_like(steepness)
    gamma = divide(one, steepness, 1.0)
    # One unit long.
    step = lax.rsqrt(jnp.maximum(square([gamma.astype(x.dtype) * x for x in scaled]), 1))
    if problem.box is not None:
        # In a small box it aims well past the walls, which finds many active bounds at once. In a
        # large one that could land on a plateau.
        y, *sides = ([x / u for x, u in zip(vector, unit)] for vector in (y, *problem.box))
        width = Box(*sides).farthest_wall(y, gradient)
        small = width <= 3 * (1 + max_norm(y))
        gamma, step = choose(small, (divide(100 * width, steepness, 1.0), one), (gamma, step))
    return run.replace(
        review=old.replace(unit=unit),
        search=run.search.replace(step=jnp.where(when, step, run.search.step)),
        memory=run.memory.replace(gamma=jnp.where(when, gamma, run.memory.gamma)),
        monitor=run.monitor.replace(gradient=jnp.where(when, steepness, run.monitor.gradient)),
    )


def resumed(run: Run, when: Flag) -> Run:
    """`run` at the start of a search, with any survey over and its true gradient back."""
    gradient, survey = choose(when, run.true_gradient(), run.gradient), run.review.survey
    slopes = jnp.where(when, products(run.memory.s, gradient), run.memory.slopes)
    loss = run.search.origin.loss
    return run.replace(
        gradient=gradient,
        search=choose(when, Search.unaimed(loss, jnp.ones_like(loss)), run.search),
        memory=run.memory.replace(slopes=slopes),
        monitor=run.monitor.replace(idle=jnp.where(when, 0, run.monitor.idle)),
        review=run.review.replace(survey=survey.replace(left=jnp.where(when, 0, survey.left))),
    )


def _conclude(run: Run, stalled: Flag, accepts_rounding: bool) -> Run:
    converged = stalled & run.review.explained & accepts_rounding
    return run.ended([(stalled, StopReason.stalled), (converged, StopReason.converged)])


def _reconsider(problem: Problem, run: Run, accepts_rounding: bool) -> Run:
    (problem, seen), eps = stop_gradient((problem, run)), problem.objective.eps
    at, old, monitor, stalled = seen.current, run.review, seen.monitor, run.need == Need.STALL
    gradient = problem.free_gradient(at.y, seen.gradient)
    resolution = monitor.resolution(at.y, old.unit, seen.memory.gamma, eps)
    tolerance = monitor.tolerance(at.loss, eps)
    found = _units.estimate(seen.memory, old.unit, gradient, resolution, tolerance)

    surveys = accepts_rounding and bool(old.survey.gradient)
    sizes = at.loss, at.steepness, at.size, seen.memory.stiffness()
    explained = old.explained | (stalled & monitor.at_rounding_level(*sizes, eps))
    # What would be reported as a failure anyway is worth less effort.
    rescue = stalled & ~found.settled & (old.attempts < jnp.where(explained, _RESCUES, 1))
    survey = stalled & ~rescue & (old.attempts <= _RESCUES) & surveys
    survey &= is_worthwhile(gradient, found.own, at.loss, found.noise, eps)
    refit = (run.need == Need.UNITS) & ~found.settled & found.better
    unit = choose(rescue | refit, found.unit, old.unit)
    # One parameter that is too bold can block the rest, so the second restart is not.
    unit = choose(rescue & (old.attempts != 1), found.bold, unit)
    unit = choose(survey, found.own, unit)
    changed = rescue | refit | survey

    new = old.replace(
        unit=unit,
        attempts=jnp.where(survey, _RESCUES + 1, old.attempts + rescue.astype(jnp.int32)),
        explained=explained,
    )
    if surveys:
        begun = Survey(run.gradient, found.noise, jnp.int32(_PROBES * run.memory.length))
        new = new.replace(survey=choose(survey, begun, old.survey))
    steepness = jnp.where(changed, max_norm(multiply(gradient, unit)), monitor.gradient)
    memory = run.memory.replace(gamma=jnp.where(changed, 1, run.memory.gamma))
    run = run.replace(
        review=new,
        memory=memory.fitted(unit, changed),
        monitor=monitor.replace(gradient=steepness, idle=jnp.where(rescue, 0, monitor.idle)),
    )
    return _conclude(run, stalled & ~rescue & ~survey, accepts_rounding)


def _after_survey(run: Run) -> Run:
    return _conclude(resumed(run, run.need >= Need.VALLEY), run.need == Need.NO_VALLEY, True)


def _changeable(run: Run) -> tuple:
    parts = run.review, run.gradient, run.search, run.monitor, run.done, run.reason
    return *parts, run.memory.gamma, run.memory.slopes


def reviewed(problem: Problem, run: Run, accepts_rounding: bool) -> Run:
    """`run`, with its `need` met."""

    # Under `shard_map`, what has not yet been computed from `y` is not yet typed as varying.
    axes = _jax.varying(jax.typeof(run.current.y[0]))
    alike = lambda tree: jax.tree.map(lambda x: _jax.vary(x, axes), tree)

    def when(wanted: Flag, change: Callable[[Run], Run], run: Run) -> Run:
        # Each changes nothing in a lane that has no need of it.
        branches = (lambda: alike(_changeable(change(run)))), (lambda: alike(_changeable(run)))
        return eqx.tree_at(_changeable, run, lax.cond(across_lanes(wanted), *branches))

    need = run.need
    run = when(need == Need.START, lambda run: _begin(problem, run), run)
    wanted = (need == Need.UNITS) | (need == Need.STALL)
    run = when(wanted, lambda run: _reconsider(problem, run, accepts_rounding), run)
    if accepts_rounding and run.review.survey.gradient:
        run = when(need >= Need.VALLEY, _after_survey, run)
    return run.replace(need=jnp.zeros_like(need))
