"""Where to keep checkpoints, when the length of the loop is not known in advance.

Everything here is integer arithmetic on block numbers. With `s` checkpoints, and each
block run at most `r` times before it is reversed, at most `binomial(s + r, s)` blocks
can be reversed (Griewank, 1992). docs/internals.md derives both directions from that.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from ._storage import MAX_COUNT

Scalar = Int[Array, ""]


class Schedule(NamedTuple):
    """A stack of `depth` checkpoints, earliest first.

    `slots` says where each is stored, so that dropping one moves no carries.
    """

    positions: Int[Array, " size"]
    slots: Int[Array, " size"]
    depth: Scalar

    @staticmethod
    def regular(size: int, depth: Scalar) -> "Schedule":
        """One checkpoint at each of the first `depth` blocks."""
        index = jnp.arange(size, dtype=jnp.int32) + 0 * depth
        return Schedule(index, index, depth)

    @staticmethod
    def unpack(packed: Int[Array, " packed"]) -> "Schedule":
        size = packed.shape[0] // 2
        return Schedule(packed[:size], packed[size:-1], packed[-1])

    def pack(self) -> Int[Array, " packed"]:
        return jnp.concatenate([self.positions, self.slots, self.depth[None]])

    def top(self) -> tuple[Scalar, Scalar]:
        """The position and slot of the latest checkpoint."""
        return self.positions[self.depth - 1], self.slots[self.depth - 1]

    def push(self, position: Scalar, when: Bool[Array, ""]) -> "Schedule":
        here = when & (jnp.arange(self.slots.size, dtype=jnp.int32) == self.depth)
        positions = jnp.where(here, position, self.positions)
        return Schedule(positions, self.slots, self.depth + when.astype(jnp.int32))

    def pop(self, end: Scalar) -> "Schedule":
        """Frees the latest checkpoint if only blocks before it remain."""
        return self._replace(depth=self.depth - (self.top()[0] >= end).astype(jnp.int32))


class Recorder(NamedTuple):
    """The schedule on the way forward.

    `reach[j]` is how many blocks checkpoint `j` may cover: `binomial(s + r, s)`, for the
    `s` slots that will be free when it is reached going back. `r` starts at zero, and
    grows only when no checkpoint can be dropped without exceeding a reach.
    """

    schedule: Schedule
    reach: Int[Array, " size"]

    @staticmethod
    def start(size: int, zero: Scalar) -> "Recorder":
        return Recorder(Schedule.regular(size, zero), jnp.ones(size, jnp.int32) + zero)

    def offer(self, position: Scalar) -> tuple["Recorder", Bool[Array, ""]]:
        """Decides whether to store this block's start, in the slot that `top` names."""
        positions, slots, depth = self.schedule
        size = slots.size
        index = jnp.arange(size, dtype=jnp.int32)
        following = jnp.concatenate([positions[1:], position[None]])
        merged = following - jnp.roll(positions, 1)
        droppable = (index > 0) & (merged <= jnp.roll(self.reach, 1))
        drop = (depth == size) & jnp.any(droppable)
        store = (depth < size) | drop

        victim = lax.argmin(jnp.where(droppable, merged, MAX_COUNT), 0, jnp.int32)
        shift = drop & (index >= victim)
        recycled = jnp.concatenate([slots[1:], slots[victim][None]])
        schedule = Schedule(
            jnp.where(shift, following, positions),
            jnp.where(shift, recycled, slots),
            depth - drop.astype(jnp.int32),
        )
        # Pascal's rule, summed. Clipping first keeps the sum within 32 bits.
        wider = 1 + lax.cumsum(jnp.minimum(self.reach, MAX_COUNT // 2 // size), reverse=True)
        reach = jnp.where(store, self.reach, jnp.maximum(wider, self.reach + 1))
        return Recorder(schedule.push(position, store), reach), store

    def next_offer(self) -> Scalar:
        return self.schedule.top()[0] + self.reach[self.schedule.depth - 1]


def advance(blocks: Scalar, slots: Scalar) -> Scalar:
    """How far to run before the next checkpoint, to reverse `blocks` >= 2 optimally.

    `slots` counts the checkpoint at the start. This is the binomial rule of Griewank and
    Walther (2000): with `b(s, r) = binomial(s + r, s)` and `r` the least for which
    `b(s, r) >= blocks`, advance `min(b(s, r - 1), blocks - b(s - 1, r - 1))`.
    """

    def increment(r: Scalar, whole: Scalar) -> Scalar:
        # b(s - 1, r + 1) from b(s, r), without overflow.
        quotient = jnp.minimum(whole // (r + 1), blocks // slots + 1)
        return quotient * slots + whole % (r + 1) * slots // (r + 1)

    def too_short(state: tuple) -> Bool[Array, ""]:
        r, whole, _ = state
        return increment(r, whole) < blocks - whole

    def repeat_once_more(state: tuple) -> tuple:
        r, whole, _ = state
        fewer = increment(r, whole)
        return r + 1, whole + fewer, fewer

    one = jnp.ones_like(blocks)
    _, whole, fewer = lax.while_loop(too_short, repeat_once_more, (one - 1, one, one))
    return jnp.minimum(whole, blocks - fewer)
