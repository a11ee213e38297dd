"""Deciding where to keep the checkpoints of a loop whose length is not known in advance.

A *checkpoint* is a copy of the loop's state, and a *slot* is the memory for one. Everything here is
traced integer arithmetic on *positions*, which count checkpoint intervals from the start of the
loop. The engine stores and reads the states themselves. The online schedules place checkpoints on
the way forward, and `advance` places them on the way back.

With `s` checkpoints, and each interval run at most `r` times before it is reversed, at most
`b(s, r) = (s + r)! / (s! r!)` intervals can be reversed (Griewank, 1992). docs/internals.md derives
both directions from that bound.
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

    Checkpoint `j` holds the state at `positions[j]`, and is stored in slot `slots[j]`. `slots` is a
    permutation, so dropping a checkpoint renumbers the slots and moves no state.

    A first pass under `vmap` negates `depth` if it went on to run the batch in smaller groups. The
    stack then covers only the steps before that point, and may leave no slot free for the rest.
    `_engine/groups/run.py` restores the sign before any method here sees the stack.
    """

    positions: Int[Array, " size"]
    slots: Int[Array, " size"]
    depth: _Scalar

    @staticmethod
    def regular(size: int, depth: _Scalar) -> "Schedule":
        """Returns a stack of `size` slots, with a checkpoint at each position below `depth`."""
        index = vary_alike(jnp.arange(size, dtype=jnp.int32), depth)[0]
        return Schedule(index, index, depth)

    @staticmethod
    def unpack(packed: Int[Array, " packed"]) -> "Schedule":
        """Rebuilds a schedule from the array that `pack` returned."""
        size = packed.shape[0] // 2
        return Schedule(packed[:size], packed[size:-1], packed[-1])

    def pack(self) -> Int[Array, " packed"]:
        """Returns the schedule as one array, which can be a single result of the loop primitive."""
        return jnp.concatenate([self.positions, self.slots, self.depth[None]])

    def top(self) -> tuple[_Scalar, _Scalar]:
        """Returns the position and the slot of the latest checkpoint."""
        return get_row(self.positions, self.depth - 1), get_row(self.slots, self.depth - 1)

    def push(self, position: _Scalar, when: Bool[Array, ""]) -> "Schedule":
        """Adds a checkpoint at `position`, if `when` is set. A slot must then be free."""
        # If the stack is full, the index is clamped to the top entry, which must keep its value.
        position = lax.select(when, position, get_row(self.positions, self.depth))
        positions = set_row(self.positions, self.depth, position)
        return Schedule(positions, self.slots, self.depth + when.astype(jnp.int32))

    def before(self, end: _Scalar) -> "Schedule":
        """Drops the checkpoints at position `end` and later, but always keeps the first."""
        index = jnp.arange(self.slots.size, dtype=jnp.int32)
        is_earlier = (index < self.depth) & (self.positions < end)
        return self.replace(depth=jnp.maximum(jnp.sum(is_earlier, dtype=jnp.int32), 1))

    def pop(self, end: _Scalar) -> "Schedule":
        """Drops the latest checkpoint if it is at position `end` or later.

        This is cheaper than `before`, for a caller that goes back by one interval at a time.
        """
        return self.replace(depth=self.depth - (self.top()[0] >= end).astype(jnp.int32))


class BinomialSchedule(Record):
    """Places checkpoints on the way forward, for a backward pass that replays steps.

    `reach[j]` is the most intervals that may lie between checkpoint `j` and the next. It is
    `b(s, r)`, for the `s` slots that the backward pass will have when it gets to checkpoint `j`.
    `r` starts at zero, and grows only when no checkpoint can be dropped without exceeding a reach.
    """

    schedule: Schedule
    reach: Int[Array, " size"]

    @staticmethod
    def start(size: int, zero: _Scalar) -> "BinomialSchedule":
        """Returns an empty schedule of `size` slots, which varies over devices as `zero` does."""
        return BinomialSchedule(Schedule.regular(size, zero), jnp.full_like(zero, 1, shape=(size,)))

    def offer(self, position: _Scalar) -> tuple["BinomialSchedule", Bool[Array, ""]]:
        """Decides whether to store the state at `position`.

        Returns:
            The new schedule, and whether to store the state. If so, the slot is the one that `top`
                of the new stack names.
        """

        def with_room() -> tuple["BinomialSchedule", Bool[Array, ""]]:
            # This is always true. It is computed so that it has the type of the other branch's
            # flag.
            store = position >= 0
            return self.replace(schedule=self.schedule.push(position, store)), store

        full = self.schedule.depth == self.reach.size
        return lax.cond(full, lambda: self._offer_when_full(position), with_room)

    def _offer_when_full(self, position: _Scalar) -> tuple["BinomialSchedule", Bool[Array, ""]]:
        """Makes room by dropping a checkpoint, or else declines the offer and increases `r`."""
        schedule = self.schedule
        positions, slots, depth = schedule.positions, schedule.slots, schedule.depth
        index = jnp.arange(slots.size, dtype=jnp.int32)
        following = jnp.concatenate([positions[1:], position[None]])
        # Checkpoint `j` can be dropped if checkpoint `j - 1` reaches as far as checkpoint `j + 1`.
        fits = following - jnp.roll(positions, 1) <= jnp.roll(self.reach, 1)
        # Drop the latest such checkpoint. The first always stays, so 0 means that none can go.
        victim = jnp.max(jnp.where(fits, index, 0))

        def drop() -> "BinomialSchedule":
            # The checkpoints after the victim move down, and the new top takes the victim's slot.
            recycled = jnp.concatenate([slots[1:], get_row(slots, victim)[None]])
            shift = index >= victim
            moved = (jnp.where(shift, following, positions), jnp.where(shift, recycled, slots))
            return self.replace(schedule=Schedule(*moved, depth))

        def widen(state: tuple) -> tuple:
            # Pascal's rule gives b(s, r + 1) = b(s, r) + b(s - 1, r + 1). The loop goes down the
            # stack, so `fewer` is the new reach of the checkpoint above `j`, which has one slot
            # fewer. The cap keeps the next sum within `int32`.
            j, fewer, reach = state
            wider = jnp.minimum(get_row(reach, j) + fewer, MAX_COUNT // 2)
            return j - 1, wider, set_row(reach, j, wider)

        def repeat_more() -> "BinomialSchedule":
            start = depth - 1, jnp.ones_like(depth), self.reach
            return self.replace(reach=lax.while_loop(lambda s: s[0] >= 0, widen, start)[2])

        return lax.cond(victim > 0, drop, repeat_more), victim > 0

    def next_offer(self) -> _Scalar:
        """Returns the position to offer next, which is as far as the latest checkpoint reaches."""
        return self.schedule.top()[0] + get_row(self.reach, self.schedule.depth - 1)


class UniformSchedule(Record):
    """Places checkpoints on the way forward, for a backward pass that inverts steps.

    The rounding errors of an inverse grow with the longest gap between checkpoints, so the
    checkpoints are evenly spaced, `gap` positions apart. When every slot is full, every other
    checkpoint is dropped and the gap doubles.
    """

    schedule: Schedule
    gap: _Scalar

    @staticmethod
    def start(size: int, zero: _Scalar) -> "UniformSchedule":
        """Returns an empty schedule of `size` slots, which varies over devices as `zero` does."""
        return UniformSchedule(Schedule.regular(size, zero), zero + 1)

    def offer(self, position: _Scalar) -> tuple["UniformSchedule", Bool[Array, ""]]:
        """Returns the new schedule, and whether its top slot is to get the state at `position`."""
        old, size = self.schedule, self.schedule.slots.size
        full = old.depth == size
        gap = jnp.where(full, 2 * jnp.minimum(self.gap, MAX_COUNT // 2), self.gap)
        # The checkpoints at even places stay, and the slots of the others become free.
        slots = jnp.where(full, jnp.concatenate([old.slots[::2], old.slots[1::2]]), old.slots)
        depth = jnp.where(full, (size + 1) // 2, old.depth)
        keep = (lax.rem(position, gap) == 0) & (depth < size)
        positions = jnp.arange(size, dtype=jnp.int32) * gap
        return UniformSchedule(
            Schedule(positions, slots, depth + keep.astype(jnp.int32)), gap
        ), keep

    def next_offer(self) -> _Scalar:
        """Returns the position to offer next, or `MAX_COUNT` if no later state will be stored."""
        depth, alone = self.schedule.depth, self.schedule.slots.size == 1
        return jnp.where(alone | (self.gap > MAX_COUNT // depth), MAX_COUNT, depth * self.gap)


def advance(blocks: _Scalar, slots: _Scalar) -> _Scalar:
    """Returns how many intervals to replay before the next checkpoint, on the way back.

    `blocks` is the number of intervals that are left to reverse, and is at least 2. `slots` counts
    the free slots, and also the checkpoint from which the replay starts.

    This is the binomial rule of Griewank and Walther (2000), which gives the fewest replays. With
    `s = slots`, and the least `r` for which `b(s, r) >= blocks`, it advances by
    `min(b(s, r - 1), blocks - b(s - 1, r - 1))`.
    """

    def gain(r: _Scalar, reach: _Scalar) -> _Scalar:
        # Returns b(s - 1, r + 1) = b(s, r) * s / (r + 1), given `reach` = b(s, r). Dividing first
        # avoids overflow, and the cap applies only where the result exceeds `blocks` anyway.
        quotient = jnp.minimum(lax.div(reach, r + 1), lax.div(blocks, slots) + 1)
        return quotient * slots + lax.div(lax.rem(reach, r + 1) * slots, r + 1)

    def too_short(state: tuple) -> Bool[Array, ""]:
        r, reach, _ = state
        return gain(r, reach) < blocks - reach

    def repeat_once_more(state: tuple) -> tuple:
        r, reach, _ = state
        reach_with_fewer = gain(r, reach)
        return r + 1, reach + reach_with_fewer, reach_with_fewer

    # The loop carries `r`, b(s, r) and b(s - 1, r), and keeps b(s, r) < blocks. Each round adds at
    # least 1 to b(s, r), so the loop ends, and its `r` is then one less than the rule's.
    one = jnp.ones_like(blocks)
    _, reach, reach_with_fewer = lax.while_loop(too_short, repeat_once_more, (one - 1, one, one))
    return jnp.minimum(reach, blocks - reach_with_fewer)


# Places the checkpoints of a first pass, which does not know how many steps the loop will take.
OnlineSchedule = BinomialSchedule | UniformSchedule
