"""The one way in which checkpoints and tapes are allocated, written and read."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import equinox as eqx
from jax import lax
from jaxtyping import Shaped

from .. import _jax
from .._arguments.records import Record
from .._ir.program import Program
from .._ir.rows import put, take
from .._jax import Array, Aval, Flag, Index, Size
from .._memory.plan import Plan
from .._memory.schedule import Schedule


class Store(Record):
    """Numbered slots, each of which holds one array for each stack."""

    stacks: list[Shaped[Array, "slots ..."]]
    # A store that is a loop variable is still to be differentiated and batched, which only our
    # row operations do at O(1) a step. The engine's own comes after that, and slices directly.
    transformable: bool = eqx.field(static=True, default=False)
    # The types that say in which memory a row belongs once it is read, if not in its stack's.
    homes: tuple[Aval, ...] = eqx.field(static=True, default=())

    @staticmethod
    def allocate(avals: Iterable[Aval], slots: Size, varying: frozenset = frozenset()) -> "Store":
        """`varying` are the `shard_map` axes along which devices fill different slots."""
        return Store([_jax.vary(_jax.stacked_zeros(aval, slots), varying) for aval in avals])

    @staticmethod
    def of_checkpoints(
        program: Program,
        variables: Sequence[int],
        slots: int,
        stacks: list[Array] | None = None,
        varying: frozenset = frozenset(),
    ) -> "Store":
        """New and wherever the budget wants them, unless the `stacks` are given."""
        if stacks is None:
            stacks = Store.allocate(program.stored_types(variables), slots, varying).stacks
        return Store(stacks, homes=tuple(program.avals[i] for i in variables))

    def read(self, slot: Index) -> list[Array]:
        get = take if self.transformable else _jax.get_row
        rows = [get(stack, slot) for stack in self.stacks]
        return list(map(_jax.stored_like, rows, self.homes)) if self.homes else rows

    def write(self, slot: Index, values: Sequence[Array]) -> "Store":
        set_ = functools.partial(put, mode="fill") if self.transformable else _jax.set_row
        stacks = [set_(stack, slot, x) for stack, x in zip(self.stacks, values, strict=True)]
        return self.replace(stacks=stacks)

    def write_if(self, when: Flag, slot: Index, values: Sequence[Array]) -> "Store":
        return lax.cond(when, Store.write, lambda store, *_: store, self, slot, values)


@dataclasses.dataclass(frozen=True)
class Saved:
    """The checkpoints that a forward pass took."""

    store: Store
    schedule: Schedule
    plan: Plan
    # Whether it has only the first, and leaves the rest to the backward pass.
    only_first: bool = False
    # The state after the last step, if the plan is for an inverse.
    last: list[Array] | None = None
