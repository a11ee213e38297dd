"""Decides when Anderson's method mixes, and when it takes plain steps, which cost less.

The steps come in *stretches*, each all plain or all mixed. The safeguard first measures the rate of
plain steps, and keeps to them if they converge fast. Otherwise it mixes, for as long as mixing does
much better. Each pause in the mixing is longer than the last. So mixing that never helps costs
little, and cannot keep plain iteration from converging.
"""

import jax.numpy as jnp
from jaxtyping import Bool, Int

from ..._arguments.records import Record
from ..._frontend.vectors import Real, choose
from ..._jax import Array, Flag

# A rate is the change in the logarithm of the residual over one step. Plain steps are fast below
# the first of these rates, and slow above the second.
_FAST = -0.5
_SLOW = -0.02
# Mixing has to be this many times as fast as plain steps were, and to reach at least this rate.
_SPEEDUP = 2
_LEAST = -0.002
# Mixing is judged over this many steps, or if plain steps were slow, over up to this many.
_WINDOW = 8
_LONG_WINDOW = 32
# The length of the first pause, the factor by which pauses grow, and the longest pause.
_PAUSE = 8
_LONGER = 4
_LONGEST = 2**24


class Safeguard(Record):
    mixing: Bool[Array, ""]
    # The residual at the start of this stretch, its length so far, and when it is next judged.
    mark: Real
    steps: Int[Array, ""]
    due: Int[Array, ""]
    plain_rate: Real
    pause: Int[Array, ""]

    @staticmethod
    def start(like: Real) -> "Safeguard":
        zero, none = jnp.zeros_like(like), jnp.int32(0)
        return Safeguard(jnp.array(False), zero, none, none, zero, none + _PAUSE)

    def after(self, norm: Real, allowed: Flag) -> "Safeguard":
        """Returns the safeguard after a step that left a residual of this `norm`."""
        steps = self.steps + 1
        rate = jnp.log(norm / self.mark) / steps.astype(norm.dtype)
        pays = rate < jnp.minimum(_SPEEDUP * self.plain_rate, _LEAST)
        patient = (self.plain_rate > _SLOW) & (steps < _LONG_WINDOW)
        mixing = allowed & jnp.where(self.mixing, pays, (self.mark > 0) & ~(rate < _FAST))
        paused = self.mixing & ~mixing
        anew = Safeguard(
            mixing=mixing,
            mark=norm,
            steps=jnp.zeros_like(steps),
            due=jnp.where(mixing, _WINDOW, jnp.where(paused, self.pause, 1)),
            plain_rate=jnp.where(self.mixing, self.plain_rate, rate),
            pause=jnp.where(paused, jnp.minimum(_LONGER * self.pause, _LONGEST), self.pause),
        )
        judged = (steps >= self.due) & ~(self.mixing & ~pays & patient)
        return choose(judged | (self.mixing & ~allowed), anew, self.replace(steps=steps))
