"""Gathers the second-order evidence that a point is a minimum.

When L-BFGS stalls, the iterate may be a minimum. It may also be a saddle, a kink, or a point in a
valley so flat that rounding hides its slope from any line search. The check stays at the iterate,
and minimises the quadratic model of the loss there by conjugate gradients. It passes only if that
model can gain no more than the loss's rounding error, which is called the *level* here.

Each product with the Hessian is a difference of gradients over a *probe*: a step that is long
enough to raise the loss far above the level (`probe.py`). So `fn` needs no second derivative, and
the product is accurate even along a valley. The probes' pairs go into the L-BFGS history, whose
direction for the model's gradient, the *residual*, is then the next conjugate direction. So the
check needs only two vectors of its own. If it finds a gain, L-BFGS goes on with those pairs, and so
takes the Newton step.

| The iterate is | What the check sees |
|---|---|
| A saddle | A probe has a lower loss, and is taken as a step. |
| In a hidden valley | The model gains more than the level. |
| At a kink | The model gains a fixed share of the probe's own rise, however short the probe. |
| Where the gradient is wrong | No probe has a loss and a gradient that agree. |
| On a free direction | The gradient has nothing along it, so the model gains nothing. |

The gradient alone may never point along a direction of negative curvature, as at a symmetric
saddle. So the first probe is pseudo-random, and the model starts a little way along it. Coming back
takes the model through every direction in which the loss is not flat.

With bounds, a check that is about to pass goes on in `inward_probes.py`.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Int

from ..._arguments.records import Record
from ..._frontend.vectors import (
    Real,
    Vector,
    add,
    choose,
    dtype_of,
    entries,
    magnitudes,
    multiply,
    scale,
    subtract,
)
from ..._jax import Array, Flag, Index
from ...adjoints.implicit.linear_methods import probe as pseudo_random
from .._kernels import computed_once, reduced
from ..problems.box import Box
from . import probe
from .probe import Line
from .scaling import rounded
from .trial import Trial

# A gain that could not be realised shows that the loss is noisier than was thought. So each further
# check at the same loss has a level this many times as high, and there are at most `MOST_CHECKS`
# of them.
_ESCALATION = 30
MOST_CHECKS = 3
# The model starts with a residual this many times the one at which it counts as solved.
_DISPLACEMENT = 1e4
# The scale of a parameter that has shown no curvature grows by this factor at each probe.
_GROWTH = 1e3
# A check makes at most this many probes for each parameter, and `_SPARE_PROBES` more. A large
# problem gets as many probes as the solve has had evaluations, and at least `_MANY_PROBES`.
_PROBES_EACH = 4
_SPARE_PROBES = 10
_MANY_PROBES = 300
# The value of `Check.probes` at the first inward probe.
INWARD = 2**30


class Check(Record):
    """The state of the check."""

    # The number of probes that have been used, or -1 if no check is going on.
    probes: Int[Array, ""]
    # The gradient of the model, multiplied by the scales. Before the first probe it is
    # pseudo-random.
    residual: Vector
    # For each parameter, a lower bound on the root of its entry on the Hessian's diagonal.
    stiffness: Vector
    # What the model gains along the probes so far.
    gain: Real
    # The most that rounding the parameters changes the loss.
    rounding: Real
    line: Line

    @staticmethod
    def start(like: Vector) -> "Check":
        zero = jnp.zeros((), dtype_of(like))
        residual = [pseudo_random(x, i) for i, x in enumerate(like)]
        zeros = [jnp.zeros_like(x) for x in like]
        return Check(jnp.int32(-1), residual, zeros, zero, zero, Line.start(zero))

    @property
    def is_on(self) -> Flag:
        return self.probes >= 0

    @property
    def is_inward(self) -> Flag:
        return self.probes >= INWARD

    @property
    def is_low(self) -> Flag:
        """Whether a quadratic model would be solved by now, so that the probes should be lower."""
        return self.probes - _SPARE_PROBES // 4 >= jnp.asarray(entries(self.residual), jnp.int32)

    def model_gradient(
        self, box: Box | None, y: Vector, gradient: Vector, scales: Vector
    ) -> Vector:
        """Returns the vector whose L-BFGS direction is the line of the next probe."""
        residual = [r / u for r, u in zip(self.residual, scales)]
        if box is None:
            return residual
        # The first probe leaves a bound wherever the gradient does not hold it there.
        held, leaving = box.blocked(y, gradient), box.blocked(y, residual)
        inward = [jnp.where(b & (self.probes == 0), -r, r) for b, r in zip(leaving, residual)]
        return [jnp.where(h, g, r) for h, g, r in zip(held, gradient, inward)]

    def next_length(self, slope: Real, loss: Real, stalls: Index, eps: float) -> Real:
        """Returns the length of the next probe, on whose line the model has this `slope`."""
        level = probe.level_of(loss, self.rounding, _leniency(stalls, loss), eps)
        return self.line.next_length(slope, probe.height_of(level, self.rounding, self.is_low, eps))


def _leniency(stalls: Index, like: Real) -> Real:
    """Returns the factor on the level of the check that follows so many `stalls` at one loss."""
    one = jnp.ones_like(like)
    factors = [jnp.where(stalls > k, _ESCALATION, one) for k in range(1, MOST_CHECKS)]
    return functools.reduce(jnp.multiply, factors)


class Site(NamedTuple):
    """The iterate that is being checked, and what else the check reads from the solver's state."""

    y: Vector
    loss: Real
    gradient: Vector
    # The smallest step in each parameter that is not noise.
    resolution: Vector
    # The noise that has been seen in the loss, and the number of stalls since the loss last fell.
    noise: Real
    stalls: Index
    evaluations: Index
    # The largest magnitude in the start.
    start_size: Real


class Reading(NamedTuple):
    """What one evaluation of the check has shown."""

    check: Check
    # The scales and `gamma` to go on with.
    scales: Vector
    gamma: Real
    # Whether the probe's pair is to go into the history.
    store: Flag
    # The probe has a lower loss, and is to be taken as a step. That ends the check.
    descends: Flag
    # The check has ended with the evidence that the iterate is a minimum.
    passed: Flag
    # The check has ended without that evidence, and no other check may follow.
    failed: Flag


def _lone_gains(box: Box | None, y: Vector, gradient: Vector, stiffness: Vector) -> Vector:
    """Returns, for each parameter, twice the most that moving it alone could gain."""
    gains = [jnp.where(g == 0, 0, jnp.square(g / k)) for g, k in zip(gradient, stiffness)]
    if box is None:
        return gains
    pairs = zip(gradient, box.room(y, gradient))
    return [jnp.fmin(x, 2 * jnp.abs(g) * room) for x, (g, room) in zip(gains, pairs)]


def read(
    box: Box | None, eps: float, site: Site, before: Reading, trial: Trial, probing: Flag
) -> Reading:
    """Takes one step of the check, given a probe's `trial`. Unless `probing`, returns `before`."""
    check, scales, is_first = before.check, before.scales, before.check.probes == 0
    s, change = trial.step, subtract(trial.gradient, site.gradient)
    residual = choose(is_first, site.gradient, [r / u for r, u in zip(check.residual, scales)])
    scaled, spanned = [x / u for x, u in zip(s, scales)], multiply(s, check.stiffness)
    model_slope, scaled_square, span_squared, ulp_change = reduced(
        [
            multiply(s, residual),
            multiply(scaled, scaled),
            multiply(spanned, spanned),
            multiply(site.resolution, magnitudes(change)),
        ]
    )
    leniency = _leniency(site.stalls, site.loss)
    seen = probe.judge(
        check.line,
        trial,
        site.loss,
        site.noise,
        span_squared,
        ulp_change,
        check.rounding,
        leniency,
        check.is_low,
        eps,
    )
    usable, level = probing & seen.usable, seen.level

    # A flat line gets the least curvature that the probe could have seen, so that the model moves
    # on.
    damped = seen.is_flat & (scaled_square > 0)
    height = probe.height_of(level, seen.rounding, check.is_low, eps)
    curvature = trial.curvature + jnp.where(damped, height, 0)
    per_root = jnp.where(usable & (curvature > 0), lax.rsqrt(curvature), 0)
    damping = jnp.where(damped, per_root * height / scaled_square, 0)
    # The model goes to its minimum along the probe, or at first a little way along it.
    share = jnp.where(is_first, _DISPLACEMENT * eps**0.5 * jnp.sqrt(level), -model_slope * per_root)
    seen, usable, per_root, damping, share = computed_once((seen, usable, per_root, damping, share))
    level = seen.level
    y = add(scale(per_root, change), scale(damping, [x / u for x, u in zip(scaled, scales)]))
    residual = add(residual, scale(jnp.where(usable, share, 0), y))
    if box is not None:
        held = box.blocked(site.y, site.gradient)
        residual = [jnp.where(h, g, r) for h, g, r in zip(held, site.gradient, residual)]
    # This `y` belongs to a pair with `s . y = 1`. So by the Cauchy-Schwarz inequality, the square
    # of each entry is at most that entry of the Hessian's diagonal.
    stiffness = list(map(jnp.maximum, check.stiffness, magnitudes(y)))
    unsolved = _lone_gains(box, site.y, residual, stiffness)
    left, steepest = reduced(maxima=[unsolved, _lone_gains(box, site.y, site.gradient, stiffness)])

    gain = check.gain + jnp.where(usable, seen.gain, 0)
    probes, size = check.probes + usable.astype(jnp.int32), jnp.asarray(entries(s), jnp.int32)
    # Conjugate gradients solve a quadratic model in `size` probes. If many more do not, the probes
    # contradict each other. A large problem may run out of probes before that.
    contradicts = (probes - _SPARE_PROBES) // _PROBES_EACH >= size
    is_spent = probes >= jnp.maximum(site.evaluations - probes, _MANY_PROBES)
    descends = probing & seen.descends
    found = descends | (gain > probe.SIGNIFICANT * level)
    # The model is solved once its residual could not hide the level in a valley that is `eps` flat.
    solved = usable & (left <= eps * level)
    # A line search cannot see a gain below the noise, so the check goes on to find a larger one.
    is_visible = descends | (gain > probe.SIGNIFICANT * jnp.maximum(level, site.noise))
    over = probing & (is_visible | solved | seen.is_lost | contradicts | is_spent)
    # If the model was not solved, the gradient itself has to be negligible. It need only be down to
    # rounding if many probes found no gain, or if the whole loss is rounding.
    is_zero = jnp.abs(site.loss) <= probe.SIGNIFICANT * level
    is_thorough = is_spent | (check.is_low & (gain * _ESCALATION <= level))
    is_level = steepest <= jnp.where(is_thorough | is_zero, _ESCALATION, eps) * level
    passed = over & ~found & (solved | is_level)
    failed = over & ~passed & (site.stalls >= MOST_CHECKS)
    # The first probe's pair is left out, or the model would come straight back along it.
    store = (usable & ~seen.is_flat & (found | ~is_first)) | (descends & (trial.curvature > level))
    over, passed, failed, store = computed_once((over, passed, failed, store))

    # The diagonal that has been measured so far preconditions the next probes.
    old = scale(jnp.where(is_first, jnp.sqrt(before.gamma), 1), scales)
    limits = [
        jnp.where(x > eps * level.astype(x.dtype), _GROWTH * u, u) for x, u in zip(unsolved, old)
    ]
    new = rounded([jnp.minimum(1 / k, u) for k, u in zip(stiffness, limits)], scales)
    scales = choose(usable, new, scales)
    gamma = jnp.where(usable & is_first, 1 / size.astype(level.dtype), before.gamma)

    fresh = Check.start(site.y)
    retried = choose(probing, (seen.rounding, seen.line), (check.rounding, check.line))
    check = check.replace(rounding=retried[0], line=retried[1])
    advanced = Check(probes, multiply(residual, scales), stiffness, gain, seen.rounding, fresh.line)
    check = choose(over, fresh, choose(usable, advanced, check))
    return Reading(check, scales, gamma, store | before.store, descends, passed, failed)
