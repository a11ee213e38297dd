"""The checkpoints that lanes take once they run in groups.

A *lane* is one element of a `vmap`'s batch. All lanes step together until few are left. At that
step they *part*, and the rest run in small *groups*. The *origin* is the start of the checkpoint
interval in which they part, and positions here count from it.

A schedule is for all lanes at once, but the lanes of a group are at different steps. So each lane
keeps evenly spaced checkpoints in its own part of the stacks, at slots that follow from its count
alone. The backward pass of a group starts its replays from those checkpoints.

If the plan has a slot for every interval, a lane uses those slots. Otherwise an odd number `size`
of slots is set aside, and the checkpoint at position `p` goes in slot `p % size`. A lane stores
only the multiples of the least power of two, `gap`, for which `p < size * gap`. Those all fall in
different slots, so doubling the gap overwrites only checkpoints that are no longer wanted.
"""

import dataclasses
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._ir.program import Program
from ..._ir.rows import select
from ..._ir.signature import Checkpointed
from ..._jax import Array, Flag, Index
from ..._memory.plans import AbstractCheckpointPlan, RevolvePlan
from ..._memory.schedule import Schedule
from ..backward_needs import BackwardNeeds
from ..repeat import repeat
from ..store import Saved, Store
from .lanes import Group


def _power_of_two(number: int) -> int:
    """Returns the largest power of two that is no more than `number`, or 1 if there is none."""
    return 1 << max(0, number.bit_length() - 1)


@dataclasses.dataclass(frozen=True)
class GroupSlots:
    """How the slots of a plan are divided between the whole batch and the lanes in groups."""

    plan: AbstractCheckpointPlan
    # Whether the plan has a slot for every interval.
    dense: bool
    # The number of slots for groups. If it is 1, groups take no checkpoints.
    size: int
    # The steps from one position to the next, which are a whole number of intervals.
    unit: int

    @staticmethod
    def of(program: Program, plan: AbstractCheckpointPlan) -> "GroupSlots":
        """Divides the slots of `plan`, in the same way for the first pass and the backward pass."""
        if plan.holds_all(program.max_steps):
            return GroupSlots(plan, True, plan.slots, plan.interval)
        intervals = _power_of_two(
            program.origin.model.engine.group_checkpoint_steps // plan.interval
        )
        # Groups get about a third of the slots, made odd. An inverse's plan has none to spare.
        size = plan.slots // 3 | 1 if isinstance(plan, RevolvePlan) else 1
        return GroupSlots(plan, False, size, intervals * plan.interval)

    @property
    def shared(self) -> int:
        """The number of slots for the steps that all lanes take together.

        The last of these is also the groups' slot for position 0, which they never write.
        """
        return self.plan.slots if self.dense else self.plan.slots - self.size + 1

    def origin(self, parted: Index) -> Index:
        """Returns the step of position 0, if the lanes part at step `parted`."""
        return parted - lax.rem(parted, np.int32(self.plan.interval))

    def _spacing(self, offset: Index) -> Index:
        """Returns the steps between checkpoints, for a lane `offset` steps past the origin."""
        if self.dense:
            return jnp.full_like(offset, self.unit)
        rounds = lax.div(lax.div(offset, np.int32(self.unit)), np.int32(self.size))
        # The shift is the bit length of `rounds`, which gives the least power of two above it.
        return np.int32(self.unit) << (32 - lax.clz(rounds))

    def _slot(self, origin: Index, offset: Index) -> Index:
        """Returns the slot for a lane's checkpoint at `offset` steps past the origin."""
        if self.dense:
            return lax.div(origin + offset, np.int32(self.unit))
        position = lax.div(offset, np.int32(self.unit))
        return lax.rem(position, np.int32(self.size)) + (self.shared - 1)

    def due(self, origin: Index, counts: Index) -> tuple[Index, Index]:
        """Says which checkpoints are due, for lanes that have taken `counts` steps.

        Returns:
            For each lane, the slot to write now, or -1 if none is due; and the steps from now to
            the lane's next checkpoint.
        """
        offset = jnp.maximum(counts - origin, 0)
        spacing = self._spacing(offset)
        past = lax.rem(offset, spacing)
        writes = (past == 0) & ((offset > 0) | self.dense)
        return jnp.where(writes, self._slot(origin, offset), -1), spacing - past

    def marked(self, schedule: Schedule, origin: Index, groups_ran: Flag) -> Schedule:
        """Extends the schedule of the `shared` slots to all slots, and records the groups in it.

        The added positions hold the step `origin`, and the depth is negative if `groups_ran`. From
        those two marks, `for_group` can tell whether the lanes' checkpoints are there.
        """
        spare = jnp.arange(self.shared, self.plan.slots, dtype=jnp.int32) + jnp.zeros_like(origin)
        positions = jnp.concatenate([schedule.positions, jnp.zeros_like(spare) + origin])
        depth = jnp.maximum(schedule.depth, 1)
        slots = jnp.concatenate([schedule.slots, spare])
        return Schedule(positions, slots, jnp.where(groups_ran, -depth, depth))

    def layout_for(self, compacted: Program, given: Checkpointed) -> Checkpointed:
        """Returns the layout of the checkpoints that the backward pass of one group reads.

        `compacted` is the group's program, and `given` is the layout for the whole batch. A few
        lanes have room on the tape for longer blocks, so several blocks may be merged into one.
        """
        plan, group_plan = cast(RevolvePlan, self.plan), BackwardNeeds(compacted).plan
        block = group_plan.block if isinstance(group_plan, RevolvePlan) else group_plan.interval
        merged = 1 if plan.branching else _power_of_two(block // plan.interval)
        slots = -(-plan.slots // merged) if self.dense else plan.slots
        plan = dataclasses.replace(plan, slots=slots, block=plan.block * merged, prefix=0)
        return Checkpointed(plan, given.variables)

    def for_group(
        self, group: Group, given: Saved, start: list[Array], parted: Index, lengths: Index
    ) -> Saved:
        """Gathers the checkpoints of one group's lanes into a store for the group's backward pass.

        Args:
            group: The lanes, and the program that runs them.
            given: The checkpoints of the whole batch.
            start: The group's variables at step `parted`, which become its first checkpoint.
            parted: The step at which the lanes parted.
            lengths: The step at which each lane of the group ends.
        """
        compacted, origin = group.compacted, self.origin(parted)
        assert compacted.restores is not None
        plan, variables = compacted.restores.plan, given.variables
        last = jnp.max(lengths) - 1 - origin
        # The longest lane has the widest spacing. Spacings differ by powers of two, so every other
        # lane has a checkpoint at the same steps, for as long as it ran.
        spacing = jnp.maximum(self._spacing(last), plan.interval)
        depth = lax.div(last, spacing) + 1
        if not self.dense:
            # The first pass may not have run in groups, or not from the same step. The group then
            # has only its first checkpoint.
            marked = (given.schedule.depth < 0) & (given.schedule.positions[-1] == origin)
            depth = jnp.where(marked, depth, 1)
        running = lambda i, step: group.spread(i, step < lengths)

        def copy(j: Index, store: Store) -> Store:
            offset = (j + 1) * spacing
            slots = jnp.zeros_like(lengths) + self._slot(origin, offset)
            rows = [group.taken(i, x, slots) for i, x in zip(variables, given.store.stacks)]
            if len(lengths) > 1:
                # A lane that has finished left no checkpoint here, and needs some valid state.
                pairs = zip(variables, rows)
                rows = [select(running(i, origin + offset), x, start[i]) for i, x in pairs]
            return store.write(j + 1, rows)

        store = Store.of_checkpoints(compacted, variables, plan.slots)
        store = store.write(jnp.zeros_like(parted), [start[i] for i in variables])
        schedule = Schedule.regular(plan.slots, depth)
        positions = schedule.positions * lax.div(spacing, np.int32(plan.interval))
        return Saved(
            repeat(depth - 1, copy, store),
            schedule.replace(positions=positions),
            plan,
            variables,
            self.dense,
            lead=parted - origin,
            running=running if len(lengths) > 1 else None,
        )
