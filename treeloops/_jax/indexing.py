"""One description for all the ways in which JAX reads or writes parts of an array.

JAX spells an indexed access as a slice, a dynamic slice, a dynamic update, a gather or a scatter.
`indexing` takes any such equation and returns an `Indexing`, from which a pass can make the same
access with the primitives of `_ir/slices.py`. The pass then has one form to handle.

The array that is accessed is the *table*. A *window* is a rectangular part of the table, and its
*start* is the position of its first entry. A window *fits* if it lies wholly inside the table.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from . import ops
from .jaxprs import avals_of
from .types import Array, Aval, Eqn, Flag, Index, Size


@dataclasses.dataclass(frozen=True)
class Layout:
    """Says how an `int32` array of starts picks windows from a table.

    The starts have the shape `(*paired, *windows, len(axes))`, and the values of the windows have
    the shape `(*paired, *windows, *shape)`. Here `paired` stands for the table's sizes along its
    paired axes, and `windows` for any further axes that enumerate windows.
    """

    # The size of a window along each axis of the table.
    sizes: tuple[Size, ...]
    # The axes of the table for which a start has a coordinate. Along the others it is zero.
    axes: tuple[int, ...]
    # The batch axes of the table, in order. Each slice along such an axis has starts of its own, in
    # the matching leading axis of the starts.
    paired: tuple[int, ...] = ()
    # Whether reading a window that does not fit sends no cotangent back to the table, as by default
    # in JAX's gather. Otherwise the cotangent goes to the clamped window.
    drops: bool = False

    @property
    def kept(self) -> list[int]:
        """The axes of the table that a window's values have: all but the paired axes."""
        return [axis for axis in range(len(self.sizes)) if axis not in self.paired]

    @property
    def shape(self) -> tuple[Size, ...]:
        """The shape of the values of one window."""
        return tuple(self.sizes[axis] for axis in self.kept)

    def _last(self, table: Array, starts: Index) -> Index:
        """Returns the largest start at which a window fits, in the shape of `starts`."""
        last = [table.shape[axis] - self.sizes[axis] for axis in self.axes]
        return jnp.broadcast_to(jnp.stack([jnp.asarray(n, jnp.int32) for n in last]), starts.shape)

    def fits(self, table: Array, starts: Index) -> Flag:
        """Returns one flag for each window, which is set if the window lies inside the table."""
        return jnp.all((starts >= 0) & (starts <= self._last(table, starts)), axis=-1)

    def clamped(self, table: Array, starts: Index) -> Index:
        """Returns `starts`, each moved by as little as makes its window fit."""
        return jnp.minimum(jnp.maximum(starts, 0), self._last(table, starts))

    def behind(self, size: Size, indexed: bool = False, paired: bool = False) -> "Layout":
        """Returns the layout of the same windows in a table that has one more leading axis.

        A window has the given `size` along the new axis. If `indexed`, each start has a new first
        coordinate for that axis. If `paired`, the new axis is a paired axis.
        """
        shifted = lambda axes, first: (0,) * first + tuple(axis + 1 for axis in axes)
        axes = shifted(self.axes, indexed), shifted(self.paired, paired)
        return Layout((size, *self.sizes), *axes, self.drops)

    def disjoint(self, table: Array, starts: Index) -> tuple[Index, "Layout"]:
        """Splits windows that may overlap into cells that do not, and returns starts and a layout.

        A cell has size 1 along each of `axes`. The cells cover every entry of the windows that fit
        exactly once. Their number must be static, so the cells that are not needed start at -1.
        """
        batch, rank = starts.shape[: len(self.paired)], len(self.axes)
        offsets = np.indices([self.sizes[axis] for axis in self.axes], np.int32).reshape(rank, -1).T
        cells = starts[..., None, :] + lax.expand_dims(offsets, range(starts.ndim - 1))
        cells = jnp.where(self.fits(table, starts)[..., None, None], cells, -1)
        # Sorting puts equal cells side by side, so that all but the first of them can be left out.
        columns = jnp.unstack(cells.reshape(*batch, -1, rank), axis=-1)
        cells = jnp.stack(lax.sort(columns, num_keys=rank), axis=-1)
        is_repeat = jnp.all(cells[..., 1:, :] == cells[..., :-1, :], axis=-1, keepdims=True)
        cells = jnp.concatenate(
            [cells[..., :1, :], jnp.where(is_repeat, -1, cells[..., 1:, :])], -2
        )
        sizes = (1 if axis in self.axes else size for axis, size in enumerate(self.sizes))
        return cells, dataclasses.replace(self, sizes=tuple(sizes))


class Indexing(NamedTuple):
    """A description of an equation that reads or writes windows of its first operand.

    A read has a `result`, and a write has `values`.
    """

    layout: Layout
    # The number of windows.
    windows: int
    # Computes the starts from all the operands of the equation.
    starts: Callable[[Sequence[Array]], Index]
    # Whether a window that does not fit is moved until it does. Otherwise the window is left out.
    clamps: bool
    # Computes a read's result from the windows' values and from which windows fit.
    result: Callable[[Array, Flag], Array] | None = None
    # Computes the values that a write puts in the windows, from all the operands of the equation.
    values: Callable[[Sequence[Array]], Array] | None = None
    # Combines a window's old values with a write's values. It is `None` if the write simply sets.
    combine: Callable[[Array, Array], Array] | None = None
    # Whether a write may have the same window twice.
    repeats: bool = False

    @property
    def entries(self) -> int:
        """The number of entries in all the windows together."""
        return self.windows * math.prod(self.layout.sizes)


# How each kind of scatter combines old values with new ones.
_COMBINE = {
    "scatter": None,
    "scatter-add": lax.add,
    "scatter-mul": lax.mul,
    "scatter-min": lax.min,
    "scatter-max": lax.max,
}


def _int32(index: Array) -> Index:
    """Returns `index` as `int32`. An index that is too large is clipped, and stays out of range."""
    index = jnp.asarray(index)
    if index.dtype.itemsize >= 4 and index.dtype != np.int32:
        index = jnp.clip(index, max(-1, jnp.iinfo(index.dtype).min), np.iinfo(np.int32).max)
    return lax.convert_element_type(index, np.int32)


def _one_window(
    table: Aval, sizes: Sequence[int], start: Callable[[Sequence[Array], int], Array]
) -> Indexing | None:
    """Describes an access to one window, or returns `None` if the window is the whole table.

    `start(operands, axis)` returns the window's start along one axis.
    """
    axes = tuple(axis for axis, size in enumerate(sizes) if size != table.shape[axis])
    starts = lambda args: jnp.stack([_int32(start(args, axis)) for axis in axes])
    return Indexing(Layout(tuple(sizes), axes), 1, starts, clamps=True) if axes else None


def _many_windows(
    eqn: Eqn,
    sizes: Sequence[int],
    axes: Sequence[int],
    paired: Sequence[int],
    partners: Sequence[int],
    inside: Sequence[int],
) -> tuple[Indexing, list[int]]:
    """Describes what a gather and a scatter have in common.

    Args:
        eqn: The gather or scatter, whose second operand holds the indices.
        sizes: The field of that name in `Layout`, as are `axes` and `paired`.
        partners: The axis of the indices that belongs to each paired axis of the table.
        inside: The axes that run within a window in JAX's values, which are the result of a gather
            or the updates of a scatter.

    Returns:
        An `Indexing` that has neither `result` nor `values` yet, and the permutation that takes the
            axes of JAX's values to the order that `Layout` uses.
    """
    index = avals_of(eqn.invars)[1]
    # The last axis of the indices holds the coordinates. Of the others, the paired axes go first.
    order = [*partners, *(axis for axis in range(index.ndim - 1) if axis not in partners)]
    outside = [axis for axis in range(len(order) + len(inside)) if axis not in inside]
    starts = lambda args: jnp.transpose(_int32(args[1]), [*order, len(order)])
    layout = Layout(tuple(sizes), tuple(axes), tuple(paired))
    clamps = eqn.params["mode"] == lax.GatherScatterMode.CLIP
    access = Indexing(layout, math.prod(index.shape[:-1]), starts, clamps)
    return access, [*(outside[axis] for axis in order), *inside]


def _gather(eqn: Eqn) -> Indexing:
    """Describes a `gather`."""
    dims, (out,) = eqn.params["dimension_numbers"], avals_of(eqn.outvars)
    paired = dims.operand_batching_dims, dims.start_indices_batching_dims
    sizes = eqn.params["slice_sizes"]
    access, order = _many_windows(eqn, sizes, dims.start_index_map, *paired, dims.offset_dims)
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP

    def result(values: Array, fits: Flag) -> Array:
        if fills:
            fits = lax.broadcast_in_dim(fits, values.shape, range(fits.ndim))
            values = lax.select(fits, values, lax.full_like(values, eqn.params["fill_value"]))
        # The reshape drops the axes of size 1 that the gather collapses.
        shaped = values.reshape([out.shape[axis] for axis in order])
        return jnp.transpose(shaped, np.argsort(order).tolist())

    # In every mode but `CLIP`, the transpose of a gather leaves out a window that does not fit. The
    # gather itself still clamps such a window, unless the mode fills it.
    layout = dataclasses.replace(access.layout, drops=not access.clamps)
    return access._replace(layout=layout, result=result, clamps=not fills)


def _scatter(eqn: Eqn) -> Indexing | None:
    """Describes a scatter, or returns `None` if it applies a function, as `x.at[i].apply` does."""
    dims, (table, index, updates) = eqn.params["dimension_numbers"], avals_of(eqn.invars)
    combine = _COMBINE[eqn.primitive.name]
    if combine is None and eqn.params["update_jaxpr"] is not None:
        return None
    paired = dims.operand_batching_dims, dims.scatter_indices_batching_dims
    window_sizes = (updates.shape[axis] for axis in dims.update_window_dims)
    unit_axes = {*dims.inserted_window_dims, *dims.operand_batching_dims}
    sizes = [1 if axis in unit_axes else next(window_sizes) for axis in range(table.ndim)]
    axes = dims.scatter_dims_to_operand_dims
    access, order = _many_windows(eqn, sizes, axes, *paired, dims.update_window_dims)

    def values(args: Sequence[Array]) -> Array:
        leading = [updates.shape[axis] for axis in order[: index.ndim - 1]]
        return jnp.transpose(args[2], order).reshape(*leading, *access.layout.shape)

    # Windows in different slices along a paired axis cannot coincide.
    several = access.windows > math.prod(table.shape[axis] for axis in paired[0])
    repeats = several and not eqn.params["unique_indices"]
    return access._replace(values=values, combine=combine, repeats=repeats)


def indexing(eqn: Eqn) -> Indexing | None:
    """Describes `eqn`, or returns `None` if `eqn` is not an access that `Indexing` can express.

    Strided slices, one-hot modes, and arrays with an empty or symbolic dimension are left to JAX.
    """
    if not ops.is_indexing(eqn):
        return None
    avals, (out,) = avals_of(eqn.invars), avals_of(eqn.outvars)
    if not all(isinstance(n, int) and n for aval in (*avals, out) for n in aval.shape):
        return None
    name, params = eqn.primitive.name, eqn.params
    if name == "dynamic_update_slice":
        access = _one_window(avals[0], avals[1].shape, lambda args, axis: args[2 + axis])
        return access and access._replace(values=lambda args: args[1])
    if name == "dynamic_slice":
        access = _one_window(avals[0], out.shape, lambda args, axis: args[1 + axis])
    elif name == "slice" and set(params["strides"] or [1]) == {1}:
        access = _one_window(avals[0], out.shape, lambda _, axis: params["start_indices"][axis])
    elif name == "slice" or params["mode"] == lax.GatherScatterMode.ONE_HOT:
        return None
    else:
        return _gather(eqn) if name == "gather" else _scatter(eqn)
    return access and access._replace(result=lambda values, _: values)
