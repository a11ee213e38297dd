"""Notices when L-BFGS has stopped making progress, and estimates the rounding error of the loss.

A *stall* is a run of evaluations in which neither the loss nor the gradient has fallen. It says
nothing of success: `curvature_check.py` decides that.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Int

from ..._arguments.records import Record
from ..._frontend.vectors import Real, Vector
from ..._jax import Array, Flag, Index

# A loss is a sum of many rounded terms, so a change of fewer units in the last place is noise.
_LOSS_ULPS = 8
# Where the terms cancel there is more noise, which shows as a rise over a step too short to matter.
# One rise is one sample of the noise, so this many times as much is allowed.
_NOISE_MARGIN = 4
# Past this many units in the last place of the largest loss, such a rise is a jump in the function.
_MOST_NOISE_ULPS = 1e3

# A gradient that falls to this share is progress, even where the loss can no longer show any.
_FLATTER = 0.9
# A stall is this many evaluations without progress...
_PATIENCE = 25
# ...or one in this many of the evaluations so far, since a badly conditioned problem is slow to
# show any progress.
_PATIENT_SHARE = 4
# Fewer evaluations make a stall if the curvature check follows, and the gradient is within
# `_FLAT_ULPS` units in the last place of the largest that it has been.
_SHORT_PATIENCE = 8
_FLAT_ULPS = 30
# A step that changed no parameter counts as this many idle evaluations.
_STANDSTILL = _PATIENCE // 4


class Monitor(Record):
    """What the solve has seen of its own progress, and of the problem's magnitudes."""

    # The loss and the scaled gradient's max-norm that the next progress has to beat.
    loss: Real
    gradient: Real
    # The number of evaluations since the last progress.
    idle: Int[Array, ""]
    # The number of stalls since the loss last fell.
    stalls: Int[Array, ""]
    # The largest magnitude in the start, and of any accepted loss and gradient.
    start_size: Real
    loss_size: Real
    gradient_size: Real
    # The rounding error that has been seen in the loss.
    noise: Real

    @staticmethod
    def start(size: Real) -> "Monitor":
        zero, none = jnp.zeros_like(size), jnp.zeros_like(size, jnp.int32)
        return Monitor(zero + jnp.inf, zero + jnp.inf, none, none, size, zero, zero, zero)

    def tolerance(self, loss: Real, eps: float) -> Real:
        """Returns the smallest change in `loss` that is not noise."""
        return lax.stop_gradient(jnp.maximum(least_change(loss, eps), self.noise))

    def resolution(self, y: Vector, scales: Vector, gamma: Real, eps: float) -> Vector:
        """Returns the smallest step in each parameter that is not noise.

        For a parameter at zero, that step is `eps**3` of the start's size. The start's size may be
        another parameter's, in other units, so it is capped by the distance over which this
        parameter would change the whole loss.
        """
        span = jnp.sqrt(gamma) * jnp.sqrt(self.loss_size)

        def least(x: Array, scale: Array) -> Array:
            usual = jnp.minimum(span.astype(x.dtype) * scale, self.start_size.astype(x.dtype))
            return eps * (jnp.abs(x) + eps**2 * usual) + jnp.finfo(x.dtype).tiny

        return lax.stop_gradient(list(map(least, y, scales)))

    def after_step(
        self, loss: Real, grad_norm: Real, steepness: Real, moved: Flag, eps: float
    ) -> "Monitor":
        """Returns the monitor after an accepted step. `steepness` is the scaled gradient's norm."""
        lower = loss < self.loss - self.tolerance(loss, eps)
        progress = lower | (steepness < _FLATTER * self.gradient)
        return self.replace(
            loss=jnp.where(lower, loss, self.loss),
            gradient=jnp.where(progress, steepness, self.gradient),
            idle=jnp.where(moved, jnp.where(progress, 0, self.idle), self.idle + _STANDSTILL),
            # Noise that was seen at a larger loss may have shrunk with it.
            noise=self.noise * jnp.where(lower & (loss > 0), jnp.minimum(loss / self.loss, 1), 1),
            stalls=jnp.where(lower, 0, self.stalls),
            loss_size=jnp.maximum(self.loss_size, jnp.abs(loss)),
            gradient_size=jnp.maximum(self.gradient_size, grad_norm),
        )

    def noise_in(self, rise: Real, eps: float) -> Real:
        """Returns the noise that an unexplained `rise` at the end of a failed search shows."""
        return jnp.minimum(_NOISE_MARGIN * rise, _MOST_NOISE_ULPS * eps * self.loss_size)

    def is_exhausted(self, evaluations: Index, grad_norm: Real, checks: bool, eps: float) -> Flag:
        """Whether the idle evaluations make a stall. `checks` says if a check would follow."""
        is_flat = checks & (grad_norm <= _FLAT_ULPS * eps * self.gradient_size)
        least = jnp.where(is_flat, _SHORT_PATIENCE, _PATIENCE)
        return self.idle >= jnp.maximum(least, evaluations // (_PATIENT_SHARE * (1 + checks)))


def least_change(loss: Real, eps: float) -> Real:
    """Returns the rounding error of a loss whose terms do not cancel."""
    return _LOSS_ULPS * eps * jnp.abs(loss)
