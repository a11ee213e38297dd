"""Taking some lanes out of a batched program's variables, and putting them back.

A *lane* is one element of a `vmap`'s batch. Under nested `vmap`s, the lanes of every `vmap` that
can be regrouped form one list, and a variable may have an axis for each of those `vmap`s. A `Group`
converts between the variables of the whole batch and those of the *compacted* program, which runs a
few lanes along one axis. The two programs number their variables alike.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._ir.program import Program
from ..._ir.slices import read, write
from ..._jax import Array, Index
from ..._jax.indexing import Layout
from ..._jax.manual_axes import with_axes


def lane_axes(program: Program, i: int) -> dict[int, int]:
    """Maps each `vmap` that can be regrouped to its axis in variable `i`, if it has one there.

    The `vmap`s are numbered from the innermost.
    """
    return {n: axis for n, axis in enumerate(program.variables[i].lanes) if axis is not None}


def by_lane(program: Program, counter: Array) -> Array:
    """Reshapes the counter `GO` or `COUNT` to a matrix, with a row for each lane.

    The innermost `vmap` varies fastest down the rows. The columns are the entries of the `vmap`s
    that cannot be regrouped.
    """
    axes = [*lane_axes(program, program.go).values()][::-1]
    lanes = math.prod(counter.shape[axis] for axis in axes)
    return jnp.moveaxis(counter, axes, range(len(axes))).reshape(lanes, -1)


@dataclasses.dataclass(frozen=True)
class Group:
    """A few lanes of `whole_batch`, which the program `compacted` runs."""

    whole_batch: Program
    compacted: Program
    # The sizes of the `vmap`s that can be regrouped, innermost first.
    sizes: tuple[int, ...]
    # The lanes of the group, numbered as the rows of `by_lane`.
    ids: Index

    def _windows(self, i: int, shape: Sequence[int], slots: Index | None) -> tuple[Index, Layout]:
        """Returns the starts and the layout of the group's lanes in the batch's variable `i`.

        `shape` is the shape of the array to index. With `slots`, which has an entry for each lane,
        that array is a stack of the variable's checkpoints.
        """
        places = {} if slots is None else {0: slots}
        for level, axis in lane_axes(self.whole_batch, i).items():
            index = lax.div(self.ids, np.int32(math.prod(self.sizes[:level])))
            places[axis + (slots is not None)] = lax.rem(index, np.int32(self.sizes[level]))
        axes = tuple(sorted(places))
        starts = jnp.stack([places[axis] for axis in axes], axis=-1)
        sizes = tuple(1 if axis in places else size for axis, size in enumerate(shape))
        return starts[0] if len(starts) == 1 else starts, Layout(sizes, axes)

    def _axis(self, i: int) -> int:
        """Returns the axis of the lanes in variable `i` of `compacted`, or 0 if it has none."""
        return max(lane_axes(self.compacted, i).items(), default=(0, 0))[1]

    def _is_sum(self, i: int) -> bool:
        """Whether variable `i` is a cotangent in which several lanes add to the same entry.

        Such a variable has an axis for some of the `vmap`s, but not all. In a group each lane has a
        sum of its own, which starts from zero and is added to the whole batch's afterwards.
        """
        axes = lane_axes(self.whole_batch, i)
        return self.whole_batch.variables[i].backward and 0 < len(axes) < len(self.sizes)

    def taken(self, i: int, x: Array, slots: Index | None = None) -> Array:
        """Returns the group's part of `x`, the value of variable `i` in the whole batch.

        With `slots`, `x` is a stack of the variable's checkpoints, and each lane reads its own
        slot.
        """
        aval = self.compacted.avals[i]
        if self.compacted.variables[i].absent or self._is_sum(i):
            return _jax.zeros(aval)
        if not lane_axes(self.whole_batch, i):
            return x if slots is None else _jax.get_row(x, slots[0])
        # Devices may pick different lanes of an array that they share, which would type the rows as
        # varying. Nothing here depends on that type, so the rows keep the variable's.
        rows = with_axes(read(x, *self._windows(i, x.shape, slots)), _jax.varying(aval))
        if len(self.ids) == 1:
            return rows.reshape(aval.shape)
        rest = np.delete(aval.shape, self._axis(i)).tolist()
        return jnp.moveaxis(rows.reshape(len(self.ids), *rest), 0, self._axis(i))

    def take(self, values: Sequence[Array]) -> list[Array]:
        """Returns the group's part of each of `values`, the batch's first variables in order."""
        return [self.taken(i, x) for i, x in enumerate(values)]

    def spread(self, i: int, each: Array) -> Array:
        """Broadcasts `each`, which has a value for each lane, to variable `i` of `compacted`."""
        shape = self.compacted.avals[i].shape
        if len(self.ids) == 1:
            return jnp.broadcast_to(each[0], shape)
        return lax.broadcast_in_dim(each, shape, (self._axis(i),))

    def put_one(self, i: int, whole: Array, x: Array, slots: Index | None = None) -> Array:
        """Returns `whole`, the batch's value of variable `i`, with the group's value `x` put back.

        With `slots`, `whole` is a stack of checkpoints. Each lane writes to its own slot, or writes
        nothing if that slot is -1.
        """
        if self.compacted.variables[i].absent:
            return whole
        if not lane_axes(self.whole_batch, i):
            return x
        starts, layout = self._windows(i, whole.shape, slots)
        rows = x if len(self.ids) == 1 else jnp.moveaxis(x, self._axis(i), 0)
        rows = rows.reshape(*starts.shape[:-1], *layout.shape)
        new = write(whole, starts, rows, layout, "add" if self._is_sum(i) else "set")
        return with_axes(new, _jax.varying(jax.typeof(whole)))

    def put(
        self, wholes: Mapping[int, Array], parts: Sequence[Array] | Mapping[int, Array]
    ) -> dict[int, Array]:
        """Returns `wholes`, the batch's variables by index, with the group's `parts` put back."""
        return {i: self.put_one(i, whole, parts[i]) for i, whole in wholes.items()}
