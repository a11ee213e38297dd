"""Proposing the next trial, from the linear model of the residuals at the last accepted point."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ..._frontend.vectors import Real, choose, divide
from ..._jax import Array, Flag
from ...adjoints.implicit.linear_methods import max_norm, probe
from .._kernels import computed_once
from ..problems.box import Box
from .jacobian import AbstractJacobian, Flat
from .model import Model, Point
from .state import Best, Goal, Proposal, State, least_damping

# A share of the loss that is too small to matter, even if it is more than the estimated rounding.
NEGLIGIBLE = 1e-4
# A restart moves each unknown by up to this share of itself.
_FIRST_JOLT, _LATER_JOLT = 2.0**-7, 2.0**-3
# A column has collapsed at this share of its largest size.
_COLLAPSED = 1e-3
# For so many evaluations, a damped step is also limited by the size of each unknown.
_CAUTIOUS_EVALUATIONS = 48


def power_of_two(x: Array) -> Array:
    """Rounds a positive `x` down to a power of two, by clearing its mantissa. Zero gives one."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), f"int{info.bits}")
    rounded = lax.bitcast_convert_type((bits >> info.nmant) << info.nmant, x.dtype)
    return jnp.where(rounded > 0, jnp.minimum(rounded, 1 / info.tiny), 1)


def weighted(weights: Flat | None, r: Flat) -> Flat:
    return r if weights is None else weights * r


def new_weights(state: State, jacobian: AbstractJacobian) -> Flat:
    """Weighs the equations of a root alike, whatever their units. Each restart does so anew."""
    y, r = state.point.y, state.point.r
    # The first attempt takes the unknowns to be of one size, and the next ones as they are.
    sizes = jacobian.terms(jnp.where(state.restarts == 0, 1, y))
    sizes = jnp.where((state.restarts > 0) | (sizes == 0), sizes + jnp.abs(r), sizes)
    return jnp.where(state.restarts == 2, 1, 1 / power_of_two(jacobian.evened(sizes)))


class Findings(NamedTuple):
    """What the linear model says of the point from which steps are taken."""

    here: Best
    # Whether the step would change the residuals by no more than their rounding.
    is_exact: Flag
    # Whether every residual is within the rounding of its terms.
    is_zero: Flag
    # Whether the gradient is negligible beside the largest that its columns have allowed.
    is_level: Flag
    # Whether the gradient asks for a change of the residuals beyond all that the unknowns now make.
    # The loss may then be level only because the model is negligible beside the data.
    is_remote: Flag
    is_regular: Flag
    # The length of the step, over that of `y`, in scaled unknowns.
    length: Real
    # A point nearby, for a restart.
    jolted: Flat


def _jolted(box: Box | None, state: State, sizes: Flat, gradient: Flat) -> Flat:
    """Returns the point from which to restart. `sizes` are those of the columns now."""
    y, unit, steepest = state.point.y, state.unit, state.steepest
    # A jolt changes the residuals by a share of themselves, and an unknown by a share at most.
    reach = divide(16 / unit, sizes, jnp.inf)
    most = jnp.where(y != 0, jnp.abs(y), jnp.where(sizes > 0, reach, 1))
    if state.weights is None:
        # An unknown that only the last jolt took from zero has no size of its own yet.
        most = jnp.where(state.current.y == 0, jnp.maximum(most, 1), most)
    else:
        # A root's weights may be far off, and an unknown may be small only by chance.
        most = jnp.where((y != 0) & (state.restarts == 0), most, jnp.maximum(max_norm(y), 1))
    reach = jnp.minimum(reach, most)
    count = state.restarts.astype(y.dtype)
    share = jnp.where(count == 0, _FIRST_JOLT, _LATER_JOLT)
    jolt = share * power_of_two(reach) * probe(y, state.restarts)
    if box is not None:
        # A jolt that a bound would cut off goes the other way, or a saddle there would be missed.
        jolt = jnp.where(box.room([y], [-jolt])[0] < jnp.abs(jolt), -jolt, jolt)
        # Later restarts cross part of the box, in case the solve began on a plateau.
        ahead = lax.stop_gradient((box.facing([gradient])[0] - y) * count / 4)
        jolt += jnp.where(jnp.isfinite(ahead), ahead, 0)
    # An unknown that has lost its effect is on a plateau, and goes back to or towards its start.
    back = state.y0 + (y - state.y0) * (count / 4)
    jolted = jnp.where(sizes < _COLLAPSED * steepest, back, y + jolt)
    return jolted if box is None else box.project([jolted])[0]


def propose(
    model: Model, goal: Goal, state: State, jacobian: AbstractJacobian, trial: Point, corrects: Flag
) -> tuple[State, Findings]:
    """Solves the damped problem at `state.point`, and returns the state with the new proposal.

    If it `corrects` the rejected `trial`, the model includes the curvature that the trial met.
    """
    y, eps, box, old = state.point.y, model.problem.eps, model.box, state.proposal
    r = weighted(state.weights, state.point.r)
    unit = 1 / power_of_two(max_norm(r))
    jacobian, r = jacobian.scaled(state.weights, None), r * unit
    sizes = lax.stop_gradient(jacobian.column_sizes())
    is_undamped = state.damping == least_damping(y)
    scales = jnp.where(is_undamped | old.is_start, sizes, jnp.maximum(state.scales, sizes))
    steepest = jnp.where(old.is_start & goal.is_root, sizes, jnp.maximum(state.steepest, sizes))
    # Scaled by its column alone, an unknown with little effect would leap onto a plateau. So a
    # damped step takes its whole size to be worth at least as much as the residuals. That
    # also holds back an amplitude that starts far too small, and so applies only at first.
    extent = jnp.maximum(jnp.abs(y), jnp.abs(state.y0))
    is_cautious = ~is_undamped & (state.restarts == 0) & (state.evaluations < _CAUTIOUS_EVALUATIONS)
    reach = jnp.where(is_cautious & (state.y0 != 0), extent, 0)
    factors = 1 / power_of_two(jnp.maximum(scales, divide(1 / unit, reach)))
    gradient, held, free = (
        jacobian.transposed(r),
        jnp.zeros_like(y, jnp.int32),
        jnp.ones_like(y, bool),
    )
    if box is not None:
        (blocked,) = box.blocked([y], [gradient])
        held = jnp.where(blocked, jnp.where(gradient < 0, jnp.int32(1), -1), held)
        gradient, free = jnp.where(blocked, 0, gradient), ~blocked & ~old.pinned
    scaled = jacobian.scaled(None, jnp.where(free, factors, 0))
    bent = (weighted(state.weights, trial.r) - jacobian.times(trial.y - y)) * unit
    damped = scaled.solve(jnp.where(corrects, bent, r), state.damping, free, state.swept, eps)
    step = computed_once(damped).step * (factors / unit)
    # An unknown that `fn` ignores goes back to where it was before a restart.
    target = jnp.where((sizes == 0) & (state.restarts > 0), state.current.y, y + step)
    new_y, pinned = target, old.pinned
    if box is not None:
        (new_y,) = box.project([target])
        pinned = (new_y != target) & (new_y == y)

    change, loss = jacobian.times(new_y - y) * unit, jnp.sum(r**2)
    rounding = eps * (jacobian.terms(y) * unit + jnp.abs(r))
    gain, predicted = divide(damped.gain, loss), divide(-jnp.sum(change * (2 * r + change)), loss)
    noise = jnp.minimum(eps + divide(jnp.sqrt(jnp.sum((r * rounding) ** 2)), loss), 0.25)
    is_exact = damped.gain <= jnp.sum(rounding**2) / 16
    curvature = divide(damped.gain, jnp.sum(damped.step**2))
    is_partial, is_close = jnp.any(old.pinned), goal.is_close(y, target)
    figures = gain, predicted, noise, curvature
    is_flat = (gain <= noise) | jnp.all(target == y)
    proposal = Proposal(new_y, *figures, pinned, is_close, is_flat, is_partial, jnp.array(False))

    proposal = computed_once(choose(corrects, old.replace(y=new_y, is_partial=corrects), proposal))

    plain = state.point.r
    largest = power_of_two(max_norm(plain))
    norm = (
        jnp.sqrt(loss) / unit
        if state.weights is None
        else largest * jnp.linalg.norm(plain / largest)
    )
    here = Best(y, state.point.aux, norm, max_norm(plain), max_norm(gradient) / unit, held)
    is_level = jnp.max(divide(gradient, steepest) ** 2) <= (NEGLIGIBLE + 16 * noise) * loss
    length = divide(max_norm(step * sizes), max_norm(y * sizes), jnp.inf)
    # A coarse dtype in one leaf must not excuse the other equations of a root.
    finest = float(jnp.finfo(y.dtype).eps) / eps if goal.is_root else 1
    is_zero = jnp.all(jnp.abs(r) <= 2 * finest * rounding)
    evidence = [length <= eps**0.5, (gain <= NEGLIGIBLE) & damped.is_regular]
    earlier = [flag & ~old.is_start for flag in (state.is_near, state.is_slight)]
    is_near, is_slight = choose(is_undamped & ~is_partial, evidence, earlier)
    scaling = {"unit": unit, "scales": scales, "steepest": steepest}
    state = state.replace(proposal=proposal, is_near=is_near, is_slight=is_slight, **scaling)
    jolted = _jolted(box, state, sizes, gradient)
    pull = max_norm(divide(gradient, steepest))
    is_remote = pull > unit * max_norm(extent * steepest)
    # From a start at zero, a solution at zero has no size to compare the gradient's rounding with.
    is_remote &= ~is_exact | (max_norm(state.y0 * steepest) > 0)
    flags = is_exact, is_zero, is_level, is_remote, damped.is_regular
    return state, Findings(here, *flags, length, jolted)
