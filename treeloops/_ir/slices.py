"""Reading and writing rectangular *windows* of a large array, which is called a *table*.

`read` and `write` take a table, the starts of the windows, and a `Layout` that says how to read the
starts. They do the work of JAX's slices, gathers and scatters. But a loop can find these primitives
in its body, and transpose them so that they touch only the windows of the table's cotangent.

A window *fits* if it lies wholly inside the table. A read moves a window that does not fit until it
does, and a write leaves such a window out. Windows that are set must not overlap.
"""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._jax import Array, Aval, Axis, Dim, Index, MaybeLinear, Tangent, ad, batching
from .._jax.indexing import Layout
from .rows import any_sharding, select, to_front

# "swap" is a "set" whose old values are put back before the step ends. An undo log, from which the
# backward pass restores the table, therefore need not record it.
Mode = Literal["set", "add", "swap"]

read_p = _jax.new_primitive("read")
write_p = _jax.new_primitive("write")
# A `read` that also returns its table. Its transpose adds into the table's existing cotangent,
# whereas the transpose of `read` has to start from a table of zeros. It exists only to be
# transposed.
peek_p = _jax.new_primitive("peek", multiple_results=True)


def read(table: Array, starts: Index, layout: Layout) -> Array:
    """Returns the values of the windows of `table` that begin at `starts`."""
    return read_p.bind(*_jax.vary_alike(table, starts), layout=layout)


def write(table: Array, starts: Index, values: Array, layout: Layout, mode: Mode) -> Array:
    """Returns `table` with `values` written to its windows, or added there if `mode` is "add"."""
    return write_p.bind(*_jax.vary_alike(table, starts, values), layout=layout, mode=mode)


def _values_type(table: Aval, starts: Aval, *, layout: Layout) -> Aval:
    """Returns the type of the values that a `read` gives."""
    of_table, of_starts = _jax.spec(table), _jax.spec(starts)[len(layout.paired) : -1]
    axes = [of_table[axis] for axis in layout.paired], of_starts, [of_table[a] for a in layout.kept]
    # If the starts are sharded, the values take their mesh, since the table may have none.
    like = starts.update(dtype=table.dtype) if any(of_starts) else table
    return _jax.reshaped(like, (*starts.shape[:-1], *layout.shape), sum(map(tuple, axes), ()))


def _corner(starts: Index, layout: Layout) -> list[Index | np.int32]:
    """Returns the start of a single window along every axis of the table."""
    given = {axis: starts[i] for i, axis in enumerate(layout.axes)}
    return [given.get(axis, np.int32(0)) for axis in range(len(layout.sizes))]


def _dimensions(starts: Index, layout: Layout) -> tuple[tuple[int, ...], ...]:
    """Returns the fields of `GatherDimensionNumbers`, which suit `ScatterDimensionNumbers` too."""
    inside = tuple(range(starts.ndim - 1, starts.ndim - 1 + len(layout.shape)))
    return inside, (), layout.axes, layout.paired, tuple(range(len(layout.paired)))


def _windows(table: Array, starts: Index, layout: Layout) -> Array:
    """Reads the windows, by a dynamic slice for a single start and otherwise by a gather."""
    if starts.ndim == 1:
        corner = _corner(starts, layout)
        return lax.dynamic_slice(table, corner, layout.sizes, allow_negative_indices=False)
    dimensions = lax.GatherDimensionNumbers(*_dimensions(starts, layout))
    return lax.gather(table, starts, dimensions, layout.sizes, mode="clip")


def _read(table: Array, starts: Index, *, layout: Layout) -> Array:
    out = _values_type(jax.typeof(table), jax.typeof(starts), layout=layout)
    if 0 in out.shape:
        return _jax.zeros(out)
    return any_sharding(functools.partial(_windows, layout=layout), out, table, starts)


def _write(table: Array, starts: Index, values: Array, *, layout: Layout, mode: Mode) -> Array:
    def update(table: Array, starts: Index, values: Array) -> Array:
        if starts.ndim > 1:
            dimensions = lax.ScatterDimensionNumbers(*_dimensions(starts, layout))
            scatter = lax.scatter_add if mode == "add" else lax.scatter
            return scatter(table, starts, values, dimensions, mode="drop")
        # A dynamic update clamps its start, so a window that does not fit writes the old values
        # back.
        old = _windows(table, starts, layout)
        new = select(layout.fits(table, starts), old + values if mode == "add" else values, old)
        return _jax.update_slice(table, new, _corner(starts, layout))

    if 0 in values.shape:
        return table
    return any_sharding(update, jax.typeof(table), table, starts, values)


def _read_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, layout: Layout
) -> tuple[Array, Array]:
    table, starts = primals
    return read(table, starts, layout), read(_jax.instantiate(tangents[0]), starts, layout)


def _write_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, layout: Layout, mode: Mode
) -> tuple[Array, Array]:
    table, starts, values = primals
    dots = _jax.instantiate(tangents[0]), starts, _jax.instantiate(tangents[2])
    return write(table, starts, values, layout, mode), write(*dots, layout, mode)


def _peek_transpose(
    cotangents: Sequence[Tangent], _: object, starts: Index, *, layout: Layout
) -> list[Tangent | None]:
    """Adds the cotangent of the windows that were read into the cotangent of the table."""
    table_cotangent, values = cotangents
    if not isinstance(values, ad.Zero):
        table_cotangent = _jax.instantiate(table_cotangent)
        starts = starts if layout.drops else layout.clamped(table_cotangent, starts)
        table_cotangent = write(table_cotangent, starts, values, layout, "add")
    return [table_cotangent, None]


def _read_transpose(
    values: Tangent, table: ad.UndefinedPrimal, starts: Index, *, layout: Layout
) -> list[Tangent | None]:
    return _peek_transpose((ad.Zero(table.aval), values), table, starts, layout=layout)


def _write_transpose(
    cotangent: Tangent,
    table: MaybeLinear,
    starts: Index,
    values: MaybeLinear,
    *,
    layout: Layout,
    mode: Mode,
) -> list[Array | None]:
    """Reads the cotangent of the written values from the cotangent of the table."""
    if isinstance(cotangent, ad.Zero):
        return [None, None, None]
    taken = read(cotangent, starts, layout)
    blank = _jax.zeros(jax.typeof(taken))
    if not layout.drops:
        # A window that was left out gets no cotangent. A write with `drops` is exempt: it is the
        # transpose of a read, so its own transpose must be that read again, which clamps.
        taken = select(layout.fits(cotangent, starts), taken, blank)
    if mode != "add":
        # The old values of these windows were overwritten, so they get no cotangent.
        cotangent = write(cotangent, starts, blank, layout, "set")
    if not isinstance(values, ad.UndefinedPrimal):
        return [cotangent, None, None]
    taken = _jax.conform(taken, values.aval)
    return [cotangent if ad.is_undefined_primal(table) else None, None, taken]


def _read_batch(axis: Axis, args: Sequence[Array], dims: Sequence[Dim], *, layout: Layout) -> tuple:
    """Batches a `read`.

    If only the starts are batched, the batch is one more axis of windows. If only the table is,
    each window spans the whole batch. If both are, the batch is a paired axis of the layout.
    """
    (table, starts), (table_dim, starts_dim) = args, dims
    if table_dim is None:
        if starts_dim is None:
            return read(table, starts, layout), None
        batch_dim = len(layout.paired)
        return read(table, jnp.moveaxis(starts, starts_dim, batch_dim), layout), batch_dim
    table = jnp.moveaxis(table, table_dim, 0)
    if starts_dim is None:
        return read(table, starts, layout.behind(axis.size)), starts.ndim - 1
    return read(table, jnp.moveaxis(starts, starts_dim, 0), layout.behind(1, paired=True)), 0


def _write_batch(
    axis: Axis, args: Sequence[Array], dims: Sequence[Dim], *, layout: Layout, mode: Mode
) -> tuple:
    """Batches a `write`, whose table needs a batch axis if any operand has one.

    With shared starts, each window spans the whole batch. Otherwise the batch is a paired axis.
    """
    if all(dim is None for dim in dims):
        return write(args[0], args[1], args[2], layout, mode), None
    (table, values), starts = (to_front(axis, args[i], dims[i], args) for i in (0, 2)), args[1]
    if dims[1] is None:
        values = jnp.moveaxis(values, 0, starts.ndim - 1)
        return write(table, starts, values, layout.behind(axis.size), mode), 0
    starts = jnp.moveaxis(starts, dims[1], 0)
    return write(table, starts, values, layout.behind(1, paired=True), mode), 0


read_p.def_abstract_eval(_values_type)
write_p.def_abstract_eval(lambda table, *_, **__: table.strip_weak_type())
peek_p.def_abstract_eval(lambda *args, **params: (args[0], _values_type(*args, **params)))
_jax.lower_with(read_p, _read)
_jax.lower_with(write_p, _write)
ad.primitive_jvps[read_p] = _read_jvp
ad.primitive_jvps[write_p] = _write_jvp
ad.primitive_transposes[read_p] = _read_transpose
ad.primitive_transposes[write_p] = _write_transpose
ad.primitive_transposes[peek_p] = _peek_transpose
batching.fancy_primitive_batchers[read_p] = _read_batch
batching.fancy_primitive_batchers[write_p] = _write_batch
