"""Dividing a memory budget between checkpoints and the tape.

An adjoint states what the user allows as a `Budget`. Given a `Demand`, which has the sizes that a
loop would have to store, and the platform's cost model, the budget returns a plan.

  - A *checkpoint* is a copy of the loop's state, from which later steps can be replayed. A *slot*
  is the memory for one checkpoint.
  - A step's *residuals* are the values that its derivative needs, and the *tape* holds the
  residuals of consecutive steps.
- A *block* is the steps that are replayed onto the tape together, and then reversed.
  - The *taped prefix* is the first steps of the loop, which the first pass tapes so that they need
  no replay.
  - A *checkpoint interval* is the steps between two places where a checkpoint may be taken. It is
  one block, unless `_divided` makes it longer.
- A *lane* is one element of a `vmap`'s batch.
"""

import dataclasses
import itertools
import math
from typing import NamedTuple, cast

from .._arguments.checks import MAX_COUNT, check_limit
from .._jax import Size
from .cost_model import FRUGAL_TAPE_BYTES, CostModel
from .plans import InversionPlan, Limit, Plan, RevolvePlan, TapePlan

# The schedule counts slots and the steps of a block in `int32`, with room to multiply them.
MOST_CHECKPOINTS = 2**24
_LONGEST_BLOCK = 2**24


@dataclasses.dataclass(frozen=True)
class Demand:
    """What a loop would store. Sizes are in bytes, for all its `lanes` together."""

    # The loop's step limit, if it has one.
    max_steps: Size | None
    # Whether the loop is sure to take all `max_steps` steps, as a scan is.
    full: bool
    # The size of one checkpoint.
    checkpoint: int
    # The size of the residuals of one step.
    step: int
    lanes: int
    # Whether the step has only operations that XLA can fuse, and so no product or convolution.
    fuses: bool = False


def _root(number: int, degree: int) -> int:
    """Returns the `degree`-th root of `number`, rounded up to an integer."""
    root = round(number ** (1 / degree))
    return root + (root**degree < number)


def _divided(plan: RevolvePlan, demand: Demand, model: CostModel) -> RevolvePlan:
    """Lengthens the plan's checkpoint intervals, where each use of the schedule is slow.

    On an accelerator, a loop of unknown length waits for the host at every round. An interval of
    several blocks is reversed by nested loops of known length, with no schedule. Each level of
    nesting needs checkpoints of its own, which come out of the plan's slots. The plan is returned
    unchanged if it needs no schedule, or has too few slots to spare.
    """
    steps, block = demand.max_steps, plan.block
    if not model.engine.waits_for_host or plan.holds_all(steps):
        return plan
    if demand.full and isinstance(steps, int):
        # Each level costs one replay of every step. So take the fewest levels at which every
        # interval has a checkpoint, which leaves no schedule at all.
        blocks = math.ceil(steps / block)
        for levels in range(2, blocks.bit_length() + 1):
            factor = _root(blocks, levels)
            slots = math.ceil(blocks / factor ** (levels - 1))
            if slots + factor * (levels - 1) <= plan.slots:
                return dataclasses.replace(plan, slots=slots, branching=(factor,) * (levels - 1))
    # The schedule has to stay, so make the intervals just long enough that it is rarely consulted.
    blocks = math.ceil(model.plan.shortest_interval / block)
    if blocks == 1 or demand.checkpoint > model.plan.largest_divided_carry:
        return plan
    levels = math.ceil(math.log(blocks, model.plan.largest_branching))
    branching = (_root(blocks, levels),) * levels
    # The schedule keeps at least half of the slots.
    if 2 * sum(branching) > plan.slots:
        return plan
    return dataclasses.replace(plan, slots=plan.slots - sum(branching), branching=branching)


def few_copies(steps: Size | None, model: CostModel) -> int:
    """Returns the fewest checkpoints with which no step is replayed more than the model allows.

    `n` checkpoints reverse `comb(n + r, n)` steps with `r` replays of each. The result is at least
    3, which is also the result if `steps` is not a fixed integer.
    """
    replays, steps = model.plan.most_replays_without_log, steps if isinstance(steps, int) else 0
    return next(n for n in itertools.count(3) if math.comb(n + replays, n) >= steps)


class _Cap(NamedTuple):
    """A bound on a count, with the reason for it that `explain` reports.

    Caps compare by `most` first, so `min` or `max` of several also picks the reason that decides.
    """

    most: int
    why: Limit


@dataclasses.dataclass(frozen=True)
class Inverse:
    """The settings of a backward pass that recovers each state by the user's inverse of the step.

    Rounding errors grow as the inverse is applied, so the pass restarts from up to `checkpoints`
    stored states. `rtol` is the adjoint's tolerance for those errors.
    """

    checkpoints: int
    rtol: float | None

    def plan(self, demand: Demand) -> InversionPlan:
        """Spaces the checkpoints evenly if the number of steps is known.

        Otherwise the interval is one step, and the schedule widens the gaps as the loop runs.
        """
        steps, slots, interval = demand.max_steps, self.checkpoints, 1
        if isinstance(steps, int):
            interval = math.ceil(steps / slots) if demand.full else 1
            slots = min(slots, math.ceil(steps / interval))
        return InversionPlan(slots, interval)


@dataclasses.dataclass(frozen=True)
class Budget:
    """The memory that an adjoint allows a gradient. Bytes are for one lane on one device.

    A limit that is `None` is left to the cost model.
    """

    checkpoints: int | None = None
    # The limit on the checkpoints and the tape together.
    max_bytes: int | None = None
    tape_bytes: int | None = None
    # Whether to tape every step, however much memory that takes.
    direct: bool = False
    # Whether to keep the checkpoints in host memory, where `max_bytes` does not count them.
    offload: bool = False
    # The settings for recovering states by an inverse. Where the inverse cannot serve, as for a
    # second derivative, the other fields decide the plan.
    inverse: Inverse | None = None

    def check(self, max_steps: Size | None) -> None:
        """Raises if this budget cannot be met for a loop with the step limit `max_steps`."""
        if self.direct and max_steps is None:
            raise ValueError(
                "`DirectAdjoint` stores every step, so it needs a finite `max_steps`. Give "
                "one, or use `RecursiveCheckpointAdjoint`."
            )
        if self.direct:
            check_limit("With `DirectAdjoint`, `max_steps`", max_steps, MAX_COUNT)
        # A huge `checkpoints` is harmless where the step limit or `max_bytes` caps the slots
        # anyway.
        short = isinstance(max_steps, int) and max_steps <= MOST_CHECKPOINTS
        if (self.max_bytes is None or self.offload) and not short:
            check_limit("`checkpoints`", self.checkpoints, MOST_CHECKPOINTS)

    def less(self, size: int) -> "Budget":
        """Returns this budget with `size` bytes taken out of `max_bytes`, if that limit is set."""
        left = self.max_bytes and self.max_bytes - size
        return dataclasses.replace(self, max_bytes=left)

    def plan(self, demand: Demand, model: CostModel) -> Plan:
        """Plans a gradient whose first pass is still to be built, and so can fill a tape.

        The first pass tapes every step if all of them fit. Otherwise it takes checkpoints.
        """
        steps = demand.max_steps
        if self.direct:
            return TapePlan(cast(Size, steps))
        room = model.plan.whole_tape_bytes if demand.full else model.plan.tape_bytes
        if isinstance(steps, int) and 1 < steps <= self._block(demand, model, room).most:
            return TapePlan(steps)
        return self.revolve(demand, model, may_tape_prefix=True)

    def revolve(
        self, demand: Demand, model: CostModel, may_tape_prefix: bool = False
    ) -> RevolvePlan:
        """Plans a gradient that replays steps from checkpoints.

        `may_tape_prefix` says whether the first pass can still be changed to fill a taped prefix.
        """
        steps = demand.max_steps
        block = self._block(demand, model, model.plan.tape_bytes)
        slots = self._slots(demand, model, block.most)
        if isinstance(steps, int):
            block = min(block, _Cap(steps, Limit.STEPS))
            slots = min(slots, _Cap(math.ceil(steps / block.most), Limit.STEPS))
        prefix = self._prefix(demand, model, block.most) if may_tape_prefix else 0
        if self.max_bytes is not None and not self.offload:
            # Replays reuse the rows of the prefix, and a block of one step needs no tape.
            taped_steps = prefix or block.most * (block.most > 1)
            left = self.max_bytes * demand.lanes - taped_steps * demand.step
            slots = min(slots, _Cap(left // max(1, demand.checkpoint), Limit.MAX_BYTES))
        count = min(max(1, slots.most), MOST_CHECKPOINTS)
        plan = RevolvePlan(count, block.most, prefix, slots_limit=slots.why, block_limit=block.why)
        return _divided(plan, demand, model)

    def _prefix(self, demand: Demand, model: CostModel, block: int) -> int:
        """Returns the number of steps in the taped prefix, or 0 for no prefix.

        A prefix is never shorter than `block`, because blocks are replayed onto the same tape.
        """
        if self.tape_bytes is None and self != Budget():
            # The user has limited memory, and has not asked for a tape. A prefix is kept between
            # the two passes, so an outer `lax.scan` would store one for each of its steps.
            return 0
        if block == 1 and demand.fuses:
            # With no tape, XLA fuses such a step's replay into its backward step. That is quicker
            # than writing and reading residuals that do not fit in the cache.
            return 0
        rows, steps = self._block(demand, model, model.plan.prefix_bytes).most, demand.max_steps
        if not demand.full:
            rows = min(rows, max(block, model.plan.longest_prefix))
        elif (
            model.engine.waits_for_host
            or not isinstance(steps, int)
            or rows < model.plan.least_prefix_share * steps
        ):
            return 0
        rows = min(rows, steps) if isinstance(steps, int) else rows
        return rows if rows >= max(block, model.plan.shortest_prefix) else 0

    def queue_room(self, model: CostModel, lanes: int, tape: int, checkpoints: int) -> int:
        """Returns the bytes that are left for the queue, given those of `tape` and `checkpoints`.

        The queue holds the operands of several steps, so that one product can add them all to a
        weight's cotangent. It counts as part of the tape. All sizes are for all `lanes` together.
        """
        rooms = [model.queue.most_bytes]
        if self.tape_bytes is not None:
            rooms.append(self.tape_bytes * lanes - tape)
        elif self.checkpoints is not None:
            rooms.append(FRUGAL_TAPE_BYTES - tape)
        if self.max_bytes is not None:
            rooms.append(self.max_bytes * lanes - tape - checkpoints * (not self.offload))
        return max(0, min(rooms))

    def _block(self, demand: Demand, model: CostModel, room: int) -> _Cap:
        """Returns how many steps to tape at a time, which is at least one.

        `room` is the size of the tape in bytes, unless the user's limits decide otherwise.
        """

        def within(size: int, why: Limit) -> _Cap:
            return _Cap(size // max(1, demand.step), why)

        if self.tape_bytes is not None:
            caps = [within(self.tape_bytes * demand.lanes, Limit.TAPE_BYTES)]
        else:
            caps = [within(room, Limit.DEFAULT)]
            if self.checkpoints is not None and FRUGAL_TAPE_BYTES < room:
                caps.append(within(FRUGAL_TAPE_BYTES, Limit.CHECKPOINTS))
            if not (demand.full and isinstance(demand.max_steps, int)):
                caps.append(_Cap(model.plan.longest_block, Limit.DEFAULT))
        if self.max_bytes is not None:
            # The tape leaves at least half of the budget to checkpoints, and room for at least one.
            total = self.max_bytes * demand.lanes
            share = total if self.offload else min(total // 2, total - demand.checkpoint)
            caps.append(within(share, Limit.MAX_BYTES))
        most, why = min(*caps, _Cap(_LONGEST_BLOCK, Limit.DEFAULT))
        return _Cap(max(1, most), why)

    def _slots(self, demand: Demand, model: CostModel, block: int) -> _Cap:
        """Returns how many checkpoints to keep, before `max_bytes` is taken into account."""
        if self.checkpoints is not None:
            return _Cap(self.checkpoints, Limit.CHECKPOINTS)
        slots = _Cap(model.plan.checkpoints_without_limit, Limit.DEFAULT)
        if isinstance(demand.max_steps, int):
            bits = min(demand.max_steps, MAX_COUNT).bit_length()
            slots = _Cap(min(4 * bits, 2 * bits + 28), Limit.DEFAULT)
        if demand.step < model.plan.tiny_step_bytes:
            return slots
        # Checkpoints that are small beside the tape cost little memory, and more of them save
        # replays.
        room = min(block * demand.step, model.plan.tape_bytes)
        spare = min(room // max(1, demand.checkpoint), model.plan.most_spare_checkpoints)
        return max(slots, _Cap(spare, Limit.DEFAULT))
