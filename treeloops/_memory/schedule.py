"""Where to keep checkpoints, when the length of the loop is not known in advance.

Everything here is integer arithmetic on block numbers. With `s` checkpoints, and each
block run at most `r` times before it is reversed, at most `b(s, r) = (s + r)! / (s! r!)`
blocks can be reversed (Griewank, 1992). docs/internals.md derives both directions from that.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Int

from .._arguments.checks import MAX_COUNT
from .._arguments.records import Record
from .._jax import Array, get_row, set_row, vary_alike

_Scalar = Int[Array, ""]


class Schedule(Record):
    """A stack of `depth` checkpoints, earliest first.

    `slots` says where each is stored, so that dropping one moves no carries. A negative `depth`
    marks checkpoints that end where the lanes were regrouped, and may leave no slot for the rest.
    """

    positions: Int[Array, " size"]
    slots: Int[Array, " size"]
    depth: _Scalar

    @staticmethod
    def regular(size: int, depth: _Scalar) -> "Schedule":
        """One checkpoint at each of the first `depth` blocks."""
        index = vary_alike(jnp.arange(size, dtype=jnp.int32), depth)[0]
        return Schedule(index, index, depth)

    @staticmethod
    def unpack(packed: Int[Array, " packed"]) -> "Schedule":
        size = packed.shape[0] // 2
        return Schedule(packed[:size], packed[size:-1], packed[-1])

    def pack(self) -> Int[Array, " packed"]:
        return jnp.concatenate([self.positions, self.slots, self.depth[None]])

    def top(self) -> tuple[_Scalar, _Scalar]:
        """The position and slot of the latest checkpoint."""
        return get_row(self.positions, self.depth - 1), get_row(self.slots, self.depth - 1)

    def push(self, position: _Scalar, when: Bool[Array, ""]) -> "Schedule":
        position = lax.select(when, position, get_row(self.positions, self.depth))
        positions = set_row(self.positions, self.depth, position)
        return Schedule(positions, self.slots, self.depth + when.astype(jnp.int32))

    def before(self, end: _Scalar) -> "Schedule":
        """Only the first checkpoint, and those that precede block `end`."""
        index = jnp.arange(self.slots.size, dtype=jnp.int32)
        kept = (index < self.depth) & (self.positions < end)
        return self.replace(depth=jnp.maximum(jnp.sum(kept, dtype=jnp.int32), 1))

    def pop(self, end: _Scalar) -> "Schedule":
        """Frees the latest checkpoint if only blocks before it remain."""
        return self.replace(depth=self.depth - (self.top()[0] >= end).astype(jnp.int32))


class Recorder(Record):
    """The schedule on the way forward.

    `reach[j]` is how many blocks checkpoint `j` may cover: `b(s, r)`, for the
    `s` slots that will be free when it is reached going back. `r` starts at zero, and
    grows only when no checkpoint can be dropped without exceeding a reach.
    """

    schedule: Schedule
    reach: Int[Array, " size"]

    @staticmethod
    def start(size: int, zero: _Scalar) -> "Recorder":
        return Recorder(Schedule.regular(size, zero), jnp.full_like(zero, 1, shape=(size,)))

    def offer(self, position: _Scalar) -> tuple["Recorder", Bool[Array, ""]]:
        """Decides whether to store this block's start, in the slot that `top` names."""

        def with_room() -> tuple["Recorder", Bool[Array, ""]]:
            store = position >= 0
            return self.replace(schedule=self.schedule.push(position, store)), store

        full = self.schedule.depth == self.reach.size
        return lax.cond(full, lambda: self._offer_when_full(position), with_room)

    def _offer_when_full(self, position: _Scalar) -> tuple["Recorder", Bool[Array, ""]]:
        schedule = self.schedule
        positions, slots, depth = schedule.positions, schedule.slots, schedule.depth
        index = jnp.arange(slots.size, dtype=jnp.int32)
        following = jnp.concatenate([positions[1:], position[None]])
        fits = following - jnp.roll(positions, 1) <= jnp.roll(self.reach, 1)
        # The latest whose predecessor can take over its blocks. The first always stays.
        victim = jnp.max(jnp.where(fits, index, 0))

        def drop() -> "Recorder":
            recycled = jnp.concatenate([slots[1:], get_row(slots, victim)[None]])
            shift = index >= victim
            moved = (jnp.where(shift, following, positions), jnp.where(shift, recycled, slots))
            return self.replace(schedule=Schedule(*moved, depth))

        def widen(state: tuple) -> tuple:
            # Pascal's rule: b(s, r + 1) = b(s, r) + b(s - 1, r + 1).
            j, fewer, reach = state
            wider = jnp.minimum(get_row(reach, j) + fewer, MAX_COUNT // 2)
            return j - 1, wider, set_row(reach, j, wider)

        def repeat_more() -> "Recorder":
            start = depth - 1, jnp.ones_like(depth), self.reach
            return self.replace(reach=lax.while_loop(lambda s: s[0] >= 0, widen, start)[2])

        return lax.cond(victim > 0, drop, repeat_more), victim > 0

    def next_offer(self) -> _Scalar:
        return self.schedule.top()[0] + get_row(self.reach, self.schedule.depth - 1)


class Spacer(Record):
    """The way forward for an inverse, whose drift grows with the longest gap between checkpoints.

    They are `gap` apart. With every slot full, every other one is dropped and the gap doubles.
    """

    schedule: Schedule
    gap: _Scalar

    @staticmethod
    def start(size: int, zero: _Scalar) -> "Spacer":
        return Spacer(Schedule.regular(size, zero), zero + 1)

    def offer(self, position: _Scalar) -> tuple["Spacer", Bool[Array, ""]]:
        old, size = self.schedule, self.schedule.slots.size
        full = old.depth == size
        gap = jnp.where(full, 2 * jnp.minimum(self.gap, MAX_COUNT // 2), self.gap)
        slots = jnp.where(full, jnp.concatenate([old.slots[::2], old.slots[1::2]]), old.slots)
        depth = jnp.where(full, (size + 1) // 2, old.depth)
        keep = (lax.rem(position, gap) == 0) & (depth < size)
        positions = jnp.arange(size, dtype=jnp.int32) * gap
        return Spacer(Schedule(positions, slots, depth + keep.astype(jnp.int32)), gap), keep

    def next_offer(self) -> _Scalar:
        depth, alone = self.schedule.depth, self.schedule.slots.size == 1
        return jnp.where(alone | (self.gap > MAX_COUNT // depth), MAX_COUNT, depth * self.gap)


def advance(blocks: _Scalar, slots: _Scalar) -> _Scalar:
    """How far to run before the next checkpoint, to reverse `blocks` >= 2 optimally.

    `slots` counts the checkpoint at the start. This is the binomial rule of Griewank and
    Walther (2000): with `r` the least for which
    `b(s, r) >= blocks`, advance `min(b(s, r - 1), blocks - b(s - 1, r - 1))`.
    """

    def gain(r: _Scalar, whole: _Scalar) -> _Scalar:
        # b(s - 1, r + 1) from b(s, r), without overflow.
        quotient = jnp.minimum(lax.div(whole, r + 1), lax.div(blocks, slots) + 1)
        return quotient * slots + lax.div(lax.rem(whole, r + 1) * slots, r + 1)

    def too_short(state: tuple) -> Bool[Array, ""]:
        r, whole, _ = state
        return gain(r, whole) < blocks - whole

    def repeat_once_more(state: tuple) -> tuple:
        r, whole, _ = state
        fewer = gain(r, whole)
        return r + 1, whole + fewer, fewer

    one = jnp.ones_like(blocks)
    _, whole, fewer = lax.while_loop(too_short, repeat_once_more, (one - 1, one, one))
    return jnp.minimum(whole, blocks - fewer)
