"""The three ways in which a backward pass gets the states of the forward pass, as plain data.

A budget makes a plan, and a program carries the plan with its checkpoints. For each kind of plan,
`_engine/strategies/` has one class that runs the plan's forward pass and its backward pass.

The *first pass* is the run of a loop that gives its value. A step's *residuals* are the values that
its derivative needs, and a *tape* holds them for consecutive steps. A *checkpoint* is a copy of the
loop's state, and a *slot* is the memory for one. The *schedule* decides at run time which states
the slots hold.
"""

import abc
import dataclasses
import enum
import math

from .._jax import Size


class Limit(enum.IntEnum):
    """What kept a count in a plan from being larger, for `explain`.

    If several limits give the same count, the first of them in this order is reported.
    """

    # The loop has no more steps to store.
    STEPS = enum.auto()
    # The fields of a `Budget` that have these names.
    CHECKPOINTS = enum.auto()
    MAX_BYTES = enum.auto()
    TAPE_BYTES = enum.auto()
    # The cost model, or a fixed rule.
    DEFAULT = enum.auto()


@dataclasses.dataclass(frozen=True)
class TapePlan:
    """The first pass tapes the residuals of all `steps`, so no step is replayed."""

    steps: Size


@dataclasses.dataclass(frozen=True)
class AbstractCheckpointPlan(abc.ABC):
    """The first pass stores up to `slots` checkpoints, each at a multiple of `interval` steps."""

    slots: int
    # What decided the number of `slots`, which `explain` reports.
    slots_limit: Limit = dataclasses.field(
        default=Limit.DEFAULT, compare=False, repr=False, kw_only=True
    )

    @property
    @abc.abstractmethod
    def interval(self) -> int:
        """The number of steps between two positions at which the schedule may take a checkpoint."""

    @property
    @abc.abstractmethod
    def rows(self) -> int:
        """The number of states that the first pass hands to the backward pass."""

    @property
    @abc.abstractmethod
    def checkpoints(self) -> int:
        """The most states that are stored at once, counting those that the backward pass adds."""

    def holds_all(self, max_steps: Size | None) -> bool:
        """Whether every interval gets a checkpoint, so that no schedule is needed."""
        return isinstance(max_steps, int) and max_steps <= self.slots * self.interval


@dataclasses.dataclass(frozen=True)
class RevolvePlan(AbstractCheckpointPlan):
    """The backward pass replays steps from the checkpoints, by the binomial schedule."""

    # The number of steps that are replayed onto the tape at a time. A block of one needs no tape.
    block: int
    # The length of the taped prefix: the first steps of the loop, which the first pass tapes so
    # that they need no replay.
    prefix: int = 0
    # The branching factors. An interval is divided into `branching[0]` segments, each of those into
    # `branching[1]` segments, and so on down to blocks. Each segment gets a checkpoint. The loops
    # that reverse an interval then have known lengths, which an accelerator needs.
    branching: tuple[int, ...] = ()
    # What decided the length of `block`, which `explain` reports.
    block_limit: Limit = dataclasses.field(
        default=Limit.DEFAULT, compare=False, repr=False, kw_only=True
    )

    def segment(self, level: int) -> int:
        """Returns the steps in one segment of an interval that has been divided `level` times."""
        return self.block * math.prod(self.branching[level:])

    @property
    def interval(self) -> int:
        return self.segment(0)

    @property
    def rows(self) -> int:
        return self.slots

    @property
    def checkpoints(self) -> int:
        return self.slots + sum(self.branching)


@dataclasses.dataclass(frozen=True)
class InversionPlan(AbstractCheckpointPlan):
    """The backward pass recovers each state from the next state, by the user's inverse.

    The checkpoints only limit how far rounding errors can grow. The state after the last step is
    stored after the checkpoints, in one more row.
    """

    # The value of `interval`.
    spacing: int

    @property
    def interval(self) -> int:
        return self.spacing

    @property
    def rows(self) -> int:
        return self.slots + 1

    @property
    def checkpoints(self) -> int:
        return self.rows


Plan = TapePlan | AbstractCheckpointPlan
