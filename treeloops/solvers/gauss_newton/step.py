"""One step of Levenberg-Marquardt, which is also one step of the damped Newton method.

A step evaluates the *trial* point, accepts or rejects it, and proposes the next. The proposal
minimises the linear model of the residuals plus a *damping* term, in unknowns that are scaled as by
Moré (1978). Every scale and damping is a power of two, and so has no derivative.

A damped step can be small far from a solution, so only an *undamped* step may end a solve:

- A fit has converged when the undamped step would gain no more than the rounding of the loss.
- Once damped steps gain nothing, the damping is *swept* upwards from zero. If no damping gains
  either, the solve has *stalled*.
- A stall, or an end with dependent columns, may be a saddle or a plateau. So the solve *restarts*
  from a point nearby with new scales, and keeps the first end unless a later one is clearly better.
"""

import jax.numpy as jnp

from ..._frontend.vectors import choose, divide
from ..._jax import Flag
from .._kernels import computed_once
from .ending import concluded, end_of_fit, end_of_root
from .model import Model, Point
from .proposal import new_weights, power_of_two, propose, weighted
from .state import Goal, Outcome, State, least_damping

_FIRST_DAMPING = 2.0**-8
# A trial is accepted if it gains this share of what the linear model predicted.
_ACCEPTED = 1e-4
# A trial is refused if the Jacobian there, over the step, changes the residuals by this many times
# their size before the step. For a linear function the multiple is about one.
_STEEPEST = 64


def _judge(model: Model, state: State, trial: Point) -> Outcome:
    old, new = (weighted(state.weights, x.r) * state.unit for x in (state.point, trial))
    gain, proposal = (
        divide(jnp.sum((old - new) * (old + new)), jnp.sum(old**2), -1.0),
        state.proposal,
    )
    # Zero times a value that is not finite is NaN, so one sum tests them all.
    tested = trial.r if trial.columns is None else jnp.sum(0 * trial.columns, axis=0) + trial.r
    is_finite = jnp.sum(0 * tested) + jnp.sum(0 * trial.y) == 0
    # Where the loss cannot show the gain, the linear model is trusted.
    is_hidden = (jnp.abs(proposal.predicted) <= proposal.noise) & (gain >= -4 * proposal.noise)
    is_better = gain > _ACCEPTED * jnp.abs(proposal.predicted)
    # From a nearly stationary point, a step leaps so far that it can land lower by chance.
    slope = weighted(state.weights, model.jacobian(trial).times(trial.y - state.point.y))
    is_leap = jnp.sum((slope * state.unit) ** 2) > _STEEPEST**2 * jnp.sum(old**2)
    accepted = is_finite & (proposal.is_start | (is_better | is_hidden) & ~is_leap)
    return Outcome(is_finite, accepted, accepted & (gain > proposal.noise), gain)


def _needs_correction(state: State, outcome: Outcome) -> Flag:
    """Whether a trial failed right after progress, as it does where a valley bends."""
    proposal = state.proposal
    is_plain = ~(proposal.is_partial | proposal.is_flat | jnp.any(proposal.pinned))
    return is_plain & outcome.is_finite & ~outcome.accepted & (state.growth == 2) & ~state.swept


def _new_damping(state: State, outcome: Outcome, is_root: bool) -> State:
    """Updates the damping, by how well the linear model predicted the trial."""
    proposal, damping, least = state.proposal, state.damping, least_damping(state.point.y)
    # Adding the curvature along a step to the damping about halves that step.
    raised = lambda growth: power_of_two(2 * damping + (growth - 1) * proposal.curvature)
    ratio = divide(outcome.gain, proposal.predicted, 1.0)
    # A damping far below the curvature does nothing for this step, and may hold back weaker ones.
    is_idle = (ratio > 0.75) & (damping < proposal.curvature / 8)
    on_progress = jnp.where(
        ratio > 0.25, jnp.where(is_idle, damping / 64, damping / 2), raised(1.5)
    )
    new = jnp.where(outcome.progress, on_progress, raised(state.growth))
    # Newly pinned entries change the problem, so the same damping gets another try.
    is_retried = ~outcome.progress & (
        jnp.any(proposal.pinned) | proposal.is_partial & proposal.is_flat
    )
    new = jnp.where(is_retried & (proposal.is_partial | ~state.swept), damping, new)
    new = jnp.where(_needs_correction(state, outcome), damping, new)
    sweeps = ~proposal.is_partial & (proposal.is_flat | proposal.is_close & ~state.swept)
    new = jnp.where(proposal.is_start, 0 if is_root else _FIRST_DAMPING, jnp.where(sweeps, 0, new))
    new = jnp.clip(new, least, 1 / least)
    swept = (new == least) | (state.swept & ~outcome.progress & ~proposal.is_start)
    growth = jnp.where(outcome.accepted, 2, jnp.minimum(2 * state.growth, 16))
    return state.replace(damping=new, growth=growth, swept=swept)


def _advance(model: Model, goal: Goal, before: State) -> State:
    trial = model.evaluate(before.proposal.y, before.point)
    outcome, is_start = computed_once(_judge(model, before, trial)), before.proposal.is_start
    state = computed_once(_new_damping(before, outcome, goal.is_root))
    state = state.replace(point=choose(outcome.accepted, trial, before.point))
    jacobian = model.jacobian(state.point)
    if goal.is_root:
        weights = choose(is_start, new_weights(state, jacobian), before.weights)
        state = state.replace(weights=weights)
    state, found = propose(model, goal, state, jacobian, trial, _needs_correction(before, outcome))
    if goal.is_root:
        end = end_of_root(model, goal, before, state, outcome, found)
    else:
        end = end_of_fit(goal, before, state, outcome, found)
    return concluded(goal, before, state, outcome, found, computed_once(end))


def step(model: Model, goal: Goal, state: State) -> State:
    """Returns the state after one more evaluation, or as it is if the solve has ended."""
    return choose(state.done, state, _advance(model, goal, state))
