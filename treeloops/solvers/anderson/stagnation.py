"""Tells an iteration that has reached its rounding error from one that is slow, or is lost.

The inputs are the norms of each step's residual. *Jitter* is a residual that keeps changing, as
rounding error does, but makes no progress. A residual that stays the same is a drift, and no
jitter.
"""

import jax.numpy as jnp
from jaxtyping import Int

from ..._arguments.records import Record
from ..._frontend.vectors import Real
from ..._jax import Array, Flag, Index

# A residual of so few units in the last place is as good as zero.
_EXACT_ULPS = 2
# Rounding in `fn` may leave more. Each key is a number of units in the last place that is accepted,
# once the residual has only jittered for as many steps as the key's value.
_NOISE_ULPS = {30: 20, 1000: 100}
# This many steps will do if each entry is within the smallest key, in its own scale.
_FEW = 5
# A relative residual makes progress when it falls to this share. That of an entry which tends to
# zero stays the same, but for rounding.
_FALL = 0.99
# A residual that changes by less than this share of itself is no jitter.
_STEADY = 0.1
# Information can take long to cross a problem, as along a chain of states, with nothing to show
# for it. So give up only after this many steps without progress, and half of those so far.
_PATIENCE = 1000


class Residual(Record):
    """The max-norms of the residual `fn(y) - y`, and of `y`."""

    norm: Real
    # The norm with each entry divided by its own size, so that units do not matter.
    relative: Real
    # The norm with each entry divided by the largest that it has been. Unlike `relative`, this
    # falls for an entry that tends to zero.
    lasting: Real
    # The norm of the difference from the last residual.
    change: Real
    size: Real


class Stagnation(Record):
    start_size: Real
    # The largest norm so far.
    largest: Real
    # The least of each norm so far.
    norm: Real
    relative: Real
    lasting: Real
    # The number of steps since any norm last fell, and how many of the latest were jitter.
    idle: Int[Array, ""]
    jitter: Int[Array, ""]

    @staticmethod
    def start(size: Real) -> "Stagnation":
        never, none = jnp.full_like(size, jnp.inf), jnp.zeros_like(size, jnp.int32)
        return Stagnation(size, jnp.zeros_like(size), never, never, never, none, none)

    def _ulp(self, residual: Residual, eps: float) -> Real:
        """Returns a unit in the last place of `y`, which is positive even at the origin."""
        return eps * (residual.size + eps * self.start_size)

    def is_negligible(self, residual: Residual, eps: float) -> Flag:
        """Whether the residual is only the largest entries' rounding. Others may still move."""
        return residual.norm <= _EXACT_ULPS * self._ulp(residual, eps)

    def after(self, residual: Residual, mixed: Flag, eps: float) -> "Stagnation":
        """Returns the record after an accepted step, which was plain unless it was `mixed`."""
        negligible = self.is_negligible(residual, eps)
        progress = (residual.norm < self.norm) & ~negligible
        # The relative norms also fall as a drift makes `y` grow, so they count only once the plain
        # norm is too near its rounding to say more.
        drowned = residual.norm <= max(_NOISE_ULPS) * self._ulp(residual, eps)
        falls = residual.relative < _FALL * self.relative
        progress |= drowned & falls & (residual.relative > _EXACT_ULPS * eps)
        progress |= (
            drowned & (residual.lasting < self.lasting) & (residual.lasting > _EXACT_ULPS * eps)
        )
        steady = (residual.change < _STEADY * residual.norm) & ~negligible
        # Mixing serves the large entries, and may set the small ones back.
        relative = jnp.where(mixed | falls, residual.relative, self.relative)
        lasting = jnp.where(mixed, residual.lasting, jnp.minimum(residual.lasting, self.lasting))
        return self.replace(
            largest=jnp.maximum(self.largest, residual.norm),
            norm=jnp.minimum(self.norm, residual.norm),
            relative=relative,
            lasting=lasting,
            idle=jnp.where(progress, 0, self.idle + 1),
            jitter=jnp.where(progress | steady, 0, self.jitter + 1),
        )

    def at_rounding_level(self, residual: Residual, eps: float) -> Flag:
        """Whether rounding is all that is left of the residual."""
        # A drift never shrinks, however large it makes `y`. A start may be at the solution.
        shrunk = (residual.norm <= self.largest / 2) | (self.largest <= self._ulp(residual, eps))
        done = (residual.relative <= _EXACT_ULPS * eps) & shrunk
        done |= (residual.relative <= min(_NOISE_ULPS) * eps) & (self.jitter >= _FEW) & shrunk
        for ulps, steps in _NOISE_ULPS.items():
            done |= (self.jitter >= steps) & (residual.norm <= ulps * self._ulp(residual, eps))
        return done

    def exhausted(self, evaluations: Index) -> Flag:
        """Whether the iteration has made no progress for so long that it is to be given up."""
        return self.idle >= jnp.maximum(_PATIENCE, evaluations // 2)
