"""Finds the length of one probe of the curvature check, and says what the probe shows.

A *probe* is a step from a stalled iterate, over which the change in the gradient measures the
curvature. The *level* is the rounding error of the loss. If a probe is too short, the change in the
gradient is all rounding, and if it is too long, the loss is not quadratic over it. So a probe aims
for a *height*, its `s . y`, that is a fixed multiple of the level, and it is tried again at another
length if it misses. Everything here is a scalar, and has no derivative.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Int

from ..._arguments.records import Record
from ..._frontend.vectors import Real, choose
from ..._jax import Array, Flag
from .stagnation import least_change
from .trial import Trial

# A gain is real if it is this many times the level.
SIGNIFICANT = 2
# Rounding the parameters changes the loss by about this share of the worst case.
_TYPICAL_ROUNDING = 0.05
# Leniency cannot raise the level past this share of the loss, unless it is there already, as it is
# in a fit that has no residual.
_MOST_EXCUSED = 2e-3
# The height is the level times this power of `eps`, and at least `_LEAST_HEIGHT` times the level.
_HEIGHT_POWER = -0.5
_LEAST_HEIGHT = 1000
# A low probe has this many times less height, as far as the rounding of the parameters allows.
_LOWERING = 50
# A probe may miss the height by a factor of this power of `eps`, and at least by `_LEAST_WINDOW`.
_WINDOW_POWER = -0.2
_LEAST_WINDOW = 10
# The length changes by at most this factor from one try to the next, and at most so often.
_STRETCH = 1e3
_RETRIES = 8
# In this many tries, the loss has to be nearly quadratic over the probe.
_STRICT_TRIES = 2
# A probe's loss and gradients agree if its `s . y` is at least this share of the curvature in its
# loss.
_EXPLAINED = 1 / 8
# No valley that the dtype can follow is flatter than this power of `eps`, beside the diagonal of
# the Hessian. A direction that is flatter is free.
_FLATTEST_POWER = 1.5


def level_of(loss: Real, rounding: Real, leniency: Real, eps: float) -> Real:
    """Returns the level, given the most that `rounding` the parameters changes the loss."""
    least = jnp.maximum(least_change(loss, eps), jnp.finfo(loss.dtype).tiny / eps)
    least = jnp.maximum(least, _TYPICAL_ROUNDING * rounding)
    is_all_rounding = jnp.abs(loss) * _MOST_EXCUSED <= least
    most = jnp.where(is_all_rounding, jnp.inf, _MOST_EXCUSED * jnp.abs(loss))
    return jnp.minimum(leniency * least, most)


def height_of(level: Real, rounding: Real, low: Flag, eps: float) -> Real:
    """Returns the height to aim for. A `low` probe is more nearly quadratic, but is noisier."""
    lowest = jnp.clip(_TYPICAL_ROUNDING * rounding, level / _LOWERING, level)
    return jnp.where(low, lowest, level) * max(eps**_HEIGHT_POWER, _LEAST_HEIGHT)


class Line(Record):
    """The tries that have been made along one direction."""

    # The length of the next try, or zero before the first.
    length: Real
    # The longest try that was too short, and the shortest that was too long.
    too_short: Real
    too_long: Real
    tries: Int[Array, ""]

    @staticmethod
    def start(zero: Real) -> "Line":
        return Line(zero, zero, zero + jnp.inf, jnp.int32(0))

    def next_length(self, slope: Real, height: Real) -> Real:
        """Returns the length to try. The history predicts a curvature of `-slope`."""
        guess = jnp.sqrt(height) * lax.rsqrt(jnp.abs(slope))
        return jnp.where(self.tries > 0, self.length, jnp.where(guess < jnp.inf, guess, 0))


class Seen(NamedTuple):
    """What one try shows."""

    # The try can go into the model.
    usable: Flag
    # The loss cannot be made to rise along this line, which is free or is cut short by bounds.
    is_flat: Flag
    # The try has a lower loss than the iterate.
    descends: Flag
    # The try is not usable, and no tries are left.
    is_lost: Flag
    # The most that the loss can fall along the line.
    gain: Real
    # The new estimates of the effect of rounding the parameters, and of the level.
    rounding: Real
    level: Real
    # The line with this try, and with the length of the next.
    line: Line


def judge(
    line: Line,
    trial: Trial,
    loss: Real,
    noise: Real,
    span_squared: Real,
    ulp_change: Real,
    rounding: Real,
    leniency: Real,
    low: Flag,
    eps: float,
) -> Seen:
    """Judges the `trial` of a probe from an iterate with this `loss`.

    Args:
        line: The earlier tries in this direction.
        trial: The evaluation at the end of the probe.
        loss: The loss at the iterate.
        noise: The noise that line searches have seen in the loss. A gradient can be far more
            accurate than its loss, so this excuses only a rise, and never a gain.
        span_squared: The square of the probe's length, in the norm of the Hessian's diagonal.
        ulp_change: The most that rounding the parameters can change the probe's `s . y`.
        rounding: The most that rounding the parameters changes the loss, as estimated so far.
        leniency: A factor on the level.
        low: Whether the probe is to be low.
        eps: The machine epsilon of the problem.
    """
    curvature, slope, length = trial.curvature, trial.first_slope, trial.length
    rise = trial.loss - loss
    # On a quadratic, the part of the rise that the slope does not explain is half of `s . y`.
    size = jnp.where(
        trial.finite, jnp.maximum(jnp.abs(curvature), jnp.abs(rise - slope) - noise), jnp.inf
    )
    agrees = trial.finite & (curvature > _EXPLAINED * size)
    window = max(eps**_WINDOW_POWER, _LEAST_WINDOW)
    # The probe shows how much rounding matters, unless it is so long that it may be far from
    # quadratic. A probe of only a few units in the last place is never that long.
    worst = ulp_change * (ulp_change / curvature)
    least = jnp.maximum(level_of(loss, rounding, leniency, eps), worst)
    is_near = agrees & (size <= window * height_of(least, least / _TYPICAL_ROUNDING, low, eps))
    rounding = jnp.where(is_near, jnp.maximum(rounding, worst), rounding)
    level = level_of(loss, rounding, leniency, eps)
    height = height_of(level, rounding, low, eps)
    too_short, too_long = size * window < height, ~(size <= window * height)

    # Far along a flat line, the rounding of the parameters alone changes the loss by about `blur`.
    span = jnp.sqrt(span_squared)
    blur = eps * span * jnp.sqrt(jnp.abs(loss))
    significant = SIGNIFICANT * level
    descends = (
        trial.finite & (rise < -significant - blur - noise) & (slope + curvature / 2 < -significant)
    )
    most_stretch = jnp.sqrt(height * eps**-_FLATTEST_POWER) / span
    is_last, is_bracketed = line.tries >= _RETRIES, line.too_long < jnp.inf
    is_cut = (trial.is_bent & (trial.slope == 0)) | (length == 0)
    is_flat = too_short & ~is_bracketed & ((most_stretch <= 2) | is_last | is_cut)
    # A probe that descends only a little is first stretched, to measure the valley that it is in.
    descends &= ~(too_short & ~is_bracketed & (most_stretch > 2) & ~is_last & ~is_cut)
    # If the loss is not quadratic at the full height, a lower probe is better. Some losses, such as
    # a fourth power, are quadratic at no height, so after a few tries any agreement has to do.
    is_quadratic = (
        jnp.abs(rise - slope - curvature / 2) <= _EXPLAINED * curvature + significant + noise
    )
    will_do = is_quadratic | (line.tries >= _STRICT_TRIES)
    high_enough = ~too_short | (is_bracketed & (curvature > window * level))
    usable = ~descends & (is_flat | (agrees & will_do & high_enough & ~too_long))

    # A convex line lies above its tangents at both ends, which limits the quadratic's gain on a
    # line that levels off. A flat line that rises is taken to fall as much behind the iterate.
    fall = jnp.abs(slope)
    limit = jnp.where(slope < 0, curvature + slope - rise + noise, fall)
    gain = jnp.where(curvature > 0, fall * (jnp.minimum(fall / 2, limit) / curvature), 0)
    gain = jnp.where(is_flat & (slope > curvature), jnp.minimum(slope, rise), gain)
    gain = jnp.maximum(gain - blur, 0)

    # A probe whose loss and gradients disagree may have passed over a hill, so it counts as too
    # long.
    short, long = choose(too_short, (length, line.too_long), (line.too_short, length))
    most_stretch = jnp.where(too_short, jnp.minimum(most_stretch, _STRETCH), 1 / 4)
    stretch = jnp.clip(jnp.sqrt(height / size), 1 / _STRETCH, most_stretch)
    stretch = jnp.where((short > 0) & (long < jnp.inf), jnp.sqrt(long / short), stretch)
    length = jnp.where(short > 0, short, length) * stretch
    line = Line(length, short, long, line.tries + 1)
    return Seen(usable, is_flat, descends, is_last & ~usable, gain, rounding, level, line)
