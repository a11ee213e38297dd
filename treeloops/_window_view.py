"""A lazy view of the sliding windows of some arrays, or of the entries of a Buffer.

A `Windows` holds only the original data and the geometry. A scan pads arrays once with `padded`,
and reads one window at each step with `window_at`. So the windows, which overlap, are never all in
memory together.

The *span* of a window is the distance from its first entry to its last, and the *stride* is the
distance between the starts of successive windows. Along several axes, the windows are numbered in
row-major order.
"""

import dataclasses
import math
from typing import Any, Generic, NamedTuple, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax import lax
from jaxtyping import ArrayLike

from . import _jax
from ._buffer import Buffer
from ._ir.rows import select, take
from ._ir.slices import read
from ._jax import Array, Index, Size
from ._jax.indexing import Layout

X = TypeVar("X")


class Slide(NamedTuple):
    """How the windows move along one axis."""

    window: Size
    stride: Size
    dilation: Size
    # The numbers of entries to pad with, before and after the data.
    pad: tuple[Size, Size]
    axis: int

    @property
    def span(self) -> Size:
        return (self.window - 1) * self.dilation


class Windows(eqx.Module, Generic[X]):
    """What [`sliding_windows`][treeloops.sliding_windows] returns."""

    xs: Any
    # The values to pad with: a PyTree prefix of the data, with scalars for leaves.
    fill_value: Any
    # Each has the fields of a `Slide`, as a plain tuple so that a pickle names no further class.
    geometry: tuple[tuple, ...] = eqx.field(static=True)
    mode: str = eqx.field(static=True, default="constant")
    # For windows by time, the number of entries in each.
    counts: Any = None

    @property
    def slides(self) -> list[Slide]:
        return [Slide(*fields) for fields in self.geometry]

    def __len__(self) -> int:
        if not isinstance(self.xs, Buffer):
            return count(self)
        return _fitting(len(self.xs), self.slides[0]) if len(self.xs) else 0


def _fitting(size: Size, slide: Slide) -> Size:
    """Returns the number of windows in `size` entries, which may be a symbolic size."""
    return _jax.max_dim((size + sum(slide.pad) - slide.span - 1) // slide.stride + 1, 0)


def grid(view: Windows) -> tuple[Size, ...]:
    """Returns the number of windows along each axis. For a Buffer, that is the most it can have."""
    shape = (
        (view.xs.capacity,) if isinstance(view.xs, Buffer) else jtu.tree_leaves(view.xs)[0].shape
    )
    return tuple(_fitting(shape[slide.axis], slide) for slide in view.slides)


def count(view: Windows) -> Size:
    return math.prod(grid(view))


def windows_in_buffer(view: Windows) -> Index:
    """Returns the number of windows over the entries of a Buffer. An empty Buffer has none."""
    (slide,), length = view.slides, jnp.asarray(view.xs.length, jnp.int32)
    fitting = (length + (sum(slide.pad) - slide.span - 1)) // slide.stride + 1
    return jnp.where(length > 0, jnp.maximum(fitting, 0), 0)


def _fill(value: Any, dtype: np.dtype) -> Array:
    """Casts a fill value to `dtype`, which `_fillable` has checked can hold it."""
    if jnp.iscomplexobj(value) and not jnp.issubdtype(dtype, jnp.complexfloating):
        value = value.real
    # A Python number goes through NumPy, since JAX would first round it to its default dtype.
    return cast(Array, value if isinstance(value, jax.Array) else np.asarray(value)).astype(dtype)


def _fills(view: Windows, data: Any) -> Any:
    return jax.tree.broadcast(view.fill_value, data)


def _repeated(mode: str, rows: Array, length: Index) -> Array:
    """Maps `rows` outside `[0, length)` to the entries that the padding `mode` repeats there."""
    if mode == "edge":
        return jnp.clip(rows, 0, length - 1)
    if mode == "wrap":
        return rows % jnp.maximum(length, 1)
    period = jnp.maximum(2 * length - 2, 1)
    return jnp.minimum(rows % period, period - rows % period)


def _padded_along(slide: Slide, mode: str, x: Array, value: ArrayLike) -> Array:
    (before, after), axis = slide.pad, slide.axis % x.ndim
    if slide.pad == (0, 0):
        return x
    # No number converts to a random key. `take` pads keys, since a row out of range gives zeros.
    if mode != "constant" or jnp.issubdtype(x.dtype, jax.dtypes.extended):
        length = jnp.asarray(x.shape[axis], jnp.int32)

        def part(first: Index, size: Size) -> Array:
            rows = first + jnp.arange(size, dtype=jnp.int32)
            rows = rows if mode == "constant" else _repeated(mode, rows, length)
            return take(x, rows.reshape((1,) * axis + rows.shape), batch=axis)

        start = -jnp.asarray(before, jnp.int32)
        return jnp.concatenate([part(start, before), x, part(length, after)], axis)
    widths = [(*slide.pad, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    # Pad with zeros, and then select the fill value. JAX takes the gradient of `pad`'s own fill
    # as a difference of two sums, which loses digits, and in JAX 0.10.2 fails unless the data
    # has a gradient too.
    x = lax.pad(x, np.zeros((), x.dtype), widths)
    size = x.shape[axis]
    place = jnp.arange(size).reshape([size if i == axis else 1 for i in range(x.ndim)])
    return jnp.where((place < before) | (place >= size - after), _fill(value, x.dtype), x)


def padded(view: Windows) -> Windows:
    """Returns a view of the same windows, with the padding written into any arrays."""
    if isinstance(view.xs, Buffer):
        view.xs._check_single()
        return view
    xs = view.xs
    for slide in view.slides:
        pad = lambda x, value, slide=slide: _padded_along(slide, view.mode, x, value)
        xs = jtu.tree_map(pad, xs, _fills(view, xs))
    geometry = tuple(tuple(slide._replace(pad=(0, 0))) for slide in view.slides)
    return dataclasses.replace(view, xs=xs, geometry=geometry)


def _filled(view: Windows, window: Any, keep: Array) -> Any:
    """Returns `window`, with the fill value in the rows that it is not to `keep`."""

    def fill(x: Array, value: ArrayLike) -> Array:
        if jnp.issubdtype(x.dtype, jax.dtypes.extended):
            return x
        rows = jnp.moveaxis(x, axis := view.slides[0].axis, 0)
        return jnp.moveaxis(select(keep, rows, jnp.full_like(rows, _fill(value, x.dtype))), 0, axis)

    return jtu.tree_map(fill, window, _fills(view, window))


def _of_buffer(view: Windows, index: Index) -> Any:
    (slide,), length = view.slides, jnp.asarray(view.xs.length, jnp.int32)
    rows = slide.dilation * jnp.arange(slide.window, dtype=jnp.int32)
    rows += index * slide.stride - slide.pad[0]
    if view.mode != "constant":
        rows = _repeated(view.mode, rows, length)
    window = jtu.tree_map(lambda table: take(table, rows, length), view.xs._data)
    return window if slide.pad == (0, 0) else _filled(view, window, (rows >= 0) & (rows < length))


def _along_one_axis(slide: Slide, index: Index, x: Array) -> Array:
    # `take` treats the axes before `axis` as batch axes, which all share the one index.
    axis, start = slide.axis % x.ndim, index * slide.stride
    if slide.dilation == 1:
        return take(x, start.reshape((1,) * axis), batch=axis, width=slide.window)
    rows = start + slide.dilation * jnp.arange(slide.window, dtype=jnp.int32)
    return take(x, rows.reshape((1,) * axis + (-1,)), batch=axis)


def _along_several_axes(view: Windows, index: Index, x: Array) -> Array:
    starts, sizes, steps = {}, list(x.shape), [1] * x.ndim
    for slide, size in reversed(list(zip(view.slides, grid(view)))):
        axis = slide.axis % x.ndim
        index, place = jnp.divmod(index, jnp.asarray(_jax.max_dim(size, 1), jnp.int32))
        starts[axis], sizes[axis], steps[axis] = (
            place * slide.stride,
            slide.span + 1,
            slide.dilation,
        )
    if count(view) == 0:
        block = jnp.zeros_like(x, shape=sizes)
    else:
        axes = tuple(sorted(starts))
        block = read(x, jnp.stack([starts[axis] for axis in axes]), Layout(tuple(sizes), axes))
    return lax.slice(block.reshape(sizes), [0] * x.ndim, sizes, steps)


def window_at(view: Windows, index: Index) -> Any:
    """Returns window number `index` of a view that has been `padded`."""
    slide, *others = view.slides
    if isinstance(view.xs, Buffer):
        return _of_buffer(view, index)
    if others:
        return jtu.tree_map(lambda x: _along_several_axes(view, index, x), view.xs)
    window = jtu.tree_map(lambda x: _along_one_axis(slide, index, x), view.xs)
    if view.counts is None:
        return window
    mask = jnp.arange(slide.window, dtype=jnp.int32) >= slide.window - take(view.counts, index)
    return _filled(view, window, mask), mask
