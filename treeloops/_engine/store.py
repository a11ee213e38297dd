"""The one way in which checkpoints and tapes are allocated, written and read.

A *checkpoint* is a copy of the state at some step, and a *tape* holds the values that the
derivatives of consecutive steps need. Both live in a `Store`, which has one *stack* for each stored
array and one row of each stack for each *slot*. `Saved` adds to a store of checkpoints the schedule
that says which step each slot holds. Checkpoints are taken only at multiples of the plan's
*interval*, and a *position* is a step number divided by that interval.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Shaped

from .. import _jax
from .._arguments.records import Record
from .._ir.program import Program
from .._ir.rows import put, take
from .._jax import Array, Aval, Flag, Index, Size
from .._memory.plans import AbstractCheckpointPlan
from .._memory.schedule import Schedule


class Store(Record):
    """Numbered slots, each of which holds one array for each stack."""

    stacks: list[Shaped[Array, "slots ..."]]
    # Whether the stacks are loop variables. Those are still to be differentiated and batched, which
    # only our row operations do at O(1) a step. The engine's own stores come after every
    # transformation, and so are sliced directly.
    transformable: bool = eqx.field(static=True, default=False)
    # Checkpoints may be kept in host memory. Each stack then has a type here, in whose memory space
    # a row belongs once it is read. If this is empty, a row stays in the memory of its stack.
    homes: tuple[Aval, ...] = eqx.field(static=True, default=())

    @staticmethod
    def allocate(avals: Iterable[Aval], slots: Size, varying: frozenset = frozenset()) -> "Store":
        """Returns a store of zeros, in which each slot holds arrays of the types `avals`.

        `varying` are the `shard_map` axes along which devices fill different slots.
        """
        return Store([_jax.vary(_jax.stacked_zeros(aval, slots), varying) for aval in avals])

    @staticmethod
    def of_checkpoints(
        program: Program,
        variables: Sequence[int],
        slots: int,
        stacks: list[Array] | None = None,
        varying: frozenset = frozenset(),
    ) -> "Store":
        """Returns a store for checkpoints of `variables`.

        The store wraps `stacks` if those are given. Otherwise it is new, and lies in the memory
        that the program's budget asks for. `varying` is as for `allocate`.
        """
        if stacks is None:
            stacks = Store.allocate(program.stored_types(variables), slots, varying).stacks
        return Store(stacks, homes=tuple(program.avals[i] for i in variables))

    def read(self, slot: Index) -> list[Array]:
        """Returns the arrays in `slot`, one for each stack."""
        get = take if self.transformable else _jax.get_row
        rows = [get(stack, slot) for stack in self.stacks]
        return list(map(_jax.stored_like, rows, self.homes)) if self.homes else rows

    def write(self, slot: Index, values: Sequence[Array]) -> "Store":
        """Returns the store with `values` in `slot`."""
        set_ = functools.partial(put, mode="fill") if self.transformable else _jax.set_row
        stacks = [set_(stack, slot, x) for stack, x in zip(self.stacks, values, strict=True)]
        return self.replace(stacks=stacks)

    def write_if(self, when: Flag, slot: Index, values: Sequence[Array]) -> "Store":
        """Returns the store with `values` in `slot` if `when` holds, and otherwise unchanged."""
        return lax.cond(when, Store.write, lambda store, *_: store, self, slot, values)


@dataclasses.dataclass(frozen=True)
class Saved:
    """The checkpoints that a forward pass took."""

    store: Store
    schedule: Schedule
    plan: AbstractCheckpointPlan
    # The variable that each stack belongs to.
    variables: tuple[int, ...]
    # Whether every interval has a checkpoint, with that of interval `i` in slot `i`.
    dense: bool
    # A group of lanes may start partway through an interval. This is the number of steps by which
    # its first interval falls short.
    lead: Index | None = None
    # In a group, a lane that has finished has no later checkpoints. This maps a variable and a step
    # to a mask of that variable's entries whose lanes are still running at that step.
    running: Callable[[int, Index], Flag] | None = None

    def start_of(self, position: Index) -> Index:
        """Returns the first step of interval `position`, counted from the first checkpoint."""
        step = position * self.plan.interval
        return step if self.lead is None else jnp.maximum(step - self.lead, 0)

    def intervals_in(self, steps: Index) -> Index:
        """Returns the number of intervals that the first `steps` steps touch."""
        steps = steps if self.lead is None else steps + self.lead
        return (steps - 1) // self.plan.interval + 1

    def without_groups(self) -> "Saved":
        """Returns the checkpoints for a backward pass that keeps all its lanes together.

        The first pass may have run its last steps in groups, which a negative depth shows. The
        schedule has no checkpoints for those steps.
        """
        depth = self.schedule.depth
        # At least half of the slots are then left free, for replaying the steps that ran in groups.
        depth = jnp.where(depth < 0, jnp.minimum(-depth, self.plan.slots // 2), depth)
        return self.at_depth(jnp.maximum(depth, 1))

    def at_depth(self, depth: Index) -> "Saved":
        """Returns the same store, with a schedule of only its first `depth` checkpoints."""
        return dataclasses.replace(self, schedule=self.schedule.replace(depth=depth))

    def only(self, variables: Sequence[int]) -> "Saved | None":
        """Returns the checkpoints of `variables` alone, or `None` if `variables` is empty."""
        places = [self.variables.index(i) for i in variables]
        pick = lambda items: [items[j] for j in places]
        store = Store(pick(self.store.stacks), homes=tuple(pick(self.store.homes)))
        return (
            dataclasses.replace(self, store=store, variables=tuple(variables)) if places else None
        )
