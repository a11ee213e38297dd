"""A strong-Wolfe line search, as a state machine that takes one evaluation at a time.

It brackets and interpolates as MINPACK-2's `dcsrch` does. Once rounding hides the
decrease in the loss it goes by slopes alone, after Hager and Zhang (2005).
"""

import jax.numpy as jnp
from jax import lax

from ..._arguments.records import Record
from ..._frontend.vectors import Real, choose, divide
from ..._jax import Flag, Index
from .._kernels import computed_once

# A step must lower the loss by this share of what the first slope predicts.
_SUFFICIENT_DECREASE = 1e-4
# The first step's length is a guess. Asking more of it keeps it from landing on a distant plateau.
_FIRST_DECREASE = 0.25
# A step must bring the slope down to this share of the first slope.
_CURVATURE = 0.9
_MOST_TRIALS = 20


class Sample(Record):
    """The loss and its slope, a `step` along the line."""

    step: Real
    loss: Real
    slope: Real

    def decreases(self, origin: "Sample", expected: Real, tolerance: Real, first: Flag) -> Flag:
        """Whether the loss has changed by enough of the `expected` change, or only by noise."""
        expected = jnp.where(first, _FIRST_DECREASE * expected, _SUFFICIENT_DECREASE * expected)
        change = self.loss - origin.loss
        return (change <= expected) | (jnp.abs(change) <= tolerance)


def _cubic_minimum(a: Sample, b: Sample, otherwise: Real) -> Real:
    """Returns the minimum of the cubic through two samples, or `otherwise` if there is none."""
    width = b.step - a.step
    theta = 3 * divide(a.loss - b.loss, width) + a.slope + b.slope
    size = lax.stop_gradient(jnp.abs(theta) + jnp.abs(a.slope) + jnp.abs(b.slope))
    theta, left, right = (divide(x, size) for x in (theta, a.slope, b.slope))
    square = theta**2 - left * right
    root = jnp.sqrt(jnp.where(square > 0, square, 1))
    # This is `root + theta`, in a form that does not cancel when the minimum is very close to `a`.
    total = jnp.where(theta < 0, divide(-left * right, root - theta), root + theta)
    fraction = divide(total - left, 2 * root - left + right, -1.0)
    return jnp.where((square > 0) & (fraction > 0), a.step + fraction * width, otherwise)


class Search(Record):
    """The state of one search. Each method takes the `origin`, which is the sample at step zero."""

    # The step to try next.
    step: Real
    # A minimum lies beyond `low`, where the slope is negative. A step of zero stands for the
    # origin.
    low: Sample
    # Once the step of `high` is positive, a minimum lies before it. Its loss and slope are known
    # only if `finite`.
    high: Sample
    finite: Flag
    # The part of the rise to `high` that the gradients do not explain.
    unexplained: Real
    trials: Index
    # Whether the search has given up on the curvature condition, and is going back to `low`.
    retreating: Flag

    @staticmethod
    def start(step: Real) -> "Search":
        zero, no = jnp.zeros_like(step), jnp.zeros_like(step, bool)
        blank = Sample(zero, zero, zero)
        return Search(step, blank, blank, no, zero, jnp.zeros_like(step, jnp.int32), no)

    def accepts(self, origin: Sample, trial: Sample, decreases: Flag, is_bent: Flag) -> Flag:
        """Whether to end the search at `trial`.

        Where a bound has bent the line, the slope jumps, and may be small nowhere. Any decrease
        will then do.
        """
        flat = jnp.abs(trial.slope) <= -_CURVATURE * origin.slope
        return self.retreating | ((origin.slope < 0) & decreases & (flat | is_bent))

    def after(
        self,
        origin: Sample,
        trial: Sample,
        finite: Flag,
        unexplained: Real,
        decreases: Flag,
        tolerance: Real,
        shortest: Real,
    ) -> tuple["Search", Flag]:
        """Returns the search after a rejected trial, and whether the search has failed.

        A change in the loss below `tolerance` is noise, and steps that differ by less than
        `shortest` reach the same point.
        """
        old = self.replace(low=choose(self.low.step > 0, self.low, origin))
        short = decreases & (trial.loss <= old.low.loss + tolerance) & (trial.slope < 0)
        as_low = trial, old.high, self.finite, self.unexplained
        ends = computed_once(choose(short, as_low, (old.low, trial, finite, unexplained)))
        low, high, *_ = ends
        new = Search(self.step, *ends, self.trials + 1, self.retreating)
        bracketed = high.step > 0
        step = jnp.where(bracketed, new._interpolate(tolerance), old._extrapolate(trial))
        over = (bracketed & (high.step - low.step <= shortest)) | (new.trials >= _MOST_TRIALS)
        retreating = over & (low.loss < origin.loss - tolerance)
        step = jnp.where(retreating, low.step, step)
        step, retreating, over = computed_once((step, retreating, over))
        return new.replace(step=step, retreating=retreating), over & ~retreating

    def _extrapolate(self, trial: Sample) -> Real:
        """Returns a longer step than `trial`, which was too short."""
        width = trial.step - self.low.step
        # The growth speeds up, so that any scale is reached within the trials allowed.
        farthest = trial.step + width * 4 ** jnp.maximum(
            1 + self.trials, 2 * self.trials - 4
        ).astype(width.dtype)
        secant = trial.step + width * divide(trial.slope, self.low.slope - trial.slope)
        guess = jnp.where(secant > trial.step, secant, farthest)
        return jnp.clip(guess, trial.step + 1.1 * width, farthest)

    def _interpolate(self, tolerance: Real) -> Real:
        """Returns a step between `low` and `high`."""
        low, high = self.low, self.high
        width, rise = high.step - low.step, high.loss - low.loss
        middle = low.step + width / 2
        cubic = _cubic_minimum(low, high, middle)
        # A cubic overestimates the step when the loss rises steeply.
        fall = -low.slope * width
        quadratic = low.step + width * divide(fall, 2 * (rise + fall), 0.5)
        guess = jnp.where((rise > 0) & (quadratic < cubic), (cubic + quadratic) / 2, cubic)
        secant = low.step + width * divide(low.slope, low.slope - high.slope, 0.5)
        guess = jnp.where((jnp.abs(rise) <= tolerance) & (high.slope > 0), secant, guess)
        trials = self.trials.astype(width.dtype)
        margin = jnp.where(low.step > 0, 0.1, 1e-3**trials)
        guess = jnp.clip(guess, low.step + margin * width, high.step - 0.1 * width)
        retreat = width * 0.25**trials
        return jnp.where(self.finite, guess, jnp.where(low.step > 0, middle, retreat))
