"""Reading and writing a few rows of a large array, which is called a *table*.

Buffers, and the inputs and outputs of scans, are read by `take` and written by `put`. These are
primitives so that a loop can find such accesses in its body, and keep their cost independent of the
table's size. Each is the transpose of the other. A row index that is out of range reads zeros and
writes nothing. A negative index is out of range, and does not count from the end.

With `batch` leading axes `B`, a table has the shape `(*B, n, *element)`, an index `(*B, *I)` and
the rows `(*B, *I, *element)`. The index may have size 1 along any axis of `B`, and is then shared
along that axis. With a `width`, each index starts that many consecutive rows, which adds an axis
after `I`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._jax import (
    Array,
    Aval,
    Axis,
    Dim,
    Eqn,
    Flag,
    Index,
    MaybeLinear,
    Size,
    Tangent,
    ad,
    batching,
)

# "fill" is a "set" into rows that are known to be zero. It can therefore be transposed like "add",
# which is cheaper because the rows of the cotangent need not be cleared.
Mode = Literal["set", "add", "fill"]

take_p = _jax.new_primitive("take")
put_p = _jax.new_primitive("put")

# A `take` that also returns its table. Its transpose adds into the table's existing cotangent,
# whereas the transpose of `take` has to start from a table of zeros. It exists only to be
# transposed.
tap_p = _jax.new_primitive("tap", multiple_results=True)


def take(
    table: Array,
    index: Index,
    limit: Index | None = None,
    *,
    batch: int = 0,
    width: Size | None = None,
) -> Array:
    """Returns the rows of `table` at `index`, with zeros for any that lie outside `[0, limit)`.

    `limit` defaults to the number of rows. The module's docstring explains `batch` and `width`.
    Consecutive rows that start inside the table must also end inside it, because a slice that
    overhangs the end is moved back, and so reads the wrong rows.
    """
    if limit is None:
        limit = jnp.asarray(table.shape[batch], jnp.int32)
    if _jax.is_checked_key(table):
        read = lambda data: take(data, index, limit, batch=batch, width=width)
        return _jax.through_key_data(read, table)
    return take_p.bind(*_jax.vary_alike(table, index, limit), batch=batch, width=width)


def put(
    table: Array,
    index: Index,
    rows: Array,
    mode: Mode,
    *,
    batch: int = 0,
    width: Size | None = None,
) -> Array:
    """Returns `table` with `rows` written at `index`, or added there if `mode` is "add"."""
    if _jax.is_checked_key(table):
        write = lambda data, rows: put(data, index, rows, mode, batch=batch, width=width)
        return _jax.through_key_data(write, table, rows)
    args = _jax.vary_alike(table, index, rows)
    return put_p.bind(*args, mode=mode, batch=batch, width=width)


@dataclasses.dataclass(frozen=True)
class Access:
    """The parameters of a `take` or a `put`."""

    batch: int
    width: Size | None
    mode: Mode | None = None

    @staticmethod
    def of(eqn: Eqn) -> "Access":
        return Access(**eqn.params)


def _rows_type(table: Aval, index: Aval, *_: object, batch: int, width: Size | None) -> Aval:
    """Returns the type of the rows that a `take` reads."""

    def layout(of_table: tuple, of_index: tuple, of_width: Size | None) -> tuple:
        """Arranges one item for each axis of the rows, given those of the table and the index."""
        width_axis = () if width is None else (of_width,)
        return (*of_table[:batch], *of_index[batch:], *width_axis, *of_table[batch + 1 :])

    shape = layout(table.shape, index.shape, width)
    axes = layout(_jax.spec(table), _jax.spec(index), None)
    # If the index is sharded, the rows take its mesh, since the table may have none.
    like = index.update(dtype=table.dtype) if any(_jax.spec(index)) else table
    return _jax.reshaped(like.update(memory_space=table.memory_space), shape, axes)


def each_row(index: Index, width: Size | None) -> Array:
    """Returns the index of every row that is accessed, with a new last axis if there is a `width`.

    All the rows of a negative index get -1, so that none of them comes into range.
    """
    if width is None:
        return index
    index = index[..., None]
    offsets = lax.broadcasted_iota(np.int32, (*index.shape[:-1], width), index.ndim - 1)
    return jnp.where(index < 0, -1, index + offsets)


def select(keep: Flag, new: Array, old: Array) -> Array:
    """Returns `jnp.where(keep, new, old)`, where `keep` has the leading axes of `new` and `old`.

    The arrays may be in host memory, and the result is in the memory space of `new`.
    """
    keep = lax.expand_dims(keep, range(keep.ndim, jnp.ndim(new)))
    chosen = _jax.where(keep, _jax.on_device(new), _jax.on_device(old))
    return _jax.stored_like(chosen, jax.typeof(new))


def zero_outside(rows: Array, index: Index, limit: Index, width: Size | None) -> Array:
    """Returns `rows`, which were read at `index`, with zeros for those outside `[0, limit)`."""
    each = each_row(index, width)
    return select((each >= 0) & (each < limit), rows, _jax.zeros(jax.typeof(rows)))


def _is_single(index: Index, batch: int) -> bool:
    """Whether `index` is one position for the whole batch, so that a slice can replace a gather."""
    return index.shape == (1,) * batch


def _over_batch(
    fn: Callable[..., Array], batch: int, table: Array, index: Index, *rows: Array
) -> Array:
    """Maps `fn(table, index, *rows)` over `batch` leading axes, sharing an index of size 1."""
    if batch == 0:
        return fn(table, index, *rows)
    shared = index.shape[0] == 1
    inner = functools.partial(_over_batch, fn, batch - 1)
    axes = (0, None if shared else 0) + (0,) * len(rows)
    return jax.vmap(inner, axes)(table, index[0] if shared else index, *rows)


def any_sharding(fn: Callable[..., Array], out: Aval, *args: Array) -> Array:
    """Returns `fn(*args)` with the sharding of `out`, and lets the compiler shard the inside.

    JAX has no sharding rule for a gather or a scatter under explicit mesh axes.
    """
    if any(any(_jax.spec(jax.typeof(x))) for x in args):
        return cast(Array, jax.sharding.auto_axes(fn, out_sharding=out.sharding)(*args))
    return fn(*args)


def _start(table: Array, index: Index, batch: int) -> list[Index | np.int32]:
    """Returns the start along every axis of `table`, for a slice at a single `index`."""
    zero = np.int32(0)
    return [index.reshape(()) if axis == batch else zero for axis in range(table.ndim)]


def _consecutive_rows(table: Array, index: Index, batch: int, width: Size | None) -> Array:
    """Returns `width` rows, or one row, from a single `index` that is clamped so that they fit."""
    shape = list(table.shape)
    shape[batch] = 1 if width is None else width
    start = _start(table, index, batch)
    return _jax.dynamic_slice(table, start, shape)


def _take(table: Array, index: Index, limit: Index, *, batch: int, width: Size | None) -> Array:
    """Implements `take_p`, by a dynamic slice for a single index and otherwise by a gather."""
    out = _rows_type(jax.typeof(table), jax.typeof(index), batch=batch, width=width)
    if 0 in table.shape:
        return _jax.zeros(out)

    def read(table: Array, index: Index, limit: Index) -> Array:
        if _is_single(index, batch):
            rows = _jax.reshape_to(_consecutive_rows(table, index, batch, width), out)
        else:
            rows = _over_batch(gather, batch, _jax.on_device(table), index)
        return _jax.stored_like(zero_outside(rows, index, limit, width), out)

    def gather(table: Array, index: Index) -> Array:
        if width is None:
            return table.at[index].get(mode="clip", wrap_negative_indices=False)
        windows = jax.vmap(lambda start: _consecutive_rows(table, start, 0, width))(index.ravel())
        return windows.reshape(*index.shape, *windows.shape[1:])

    return any_sharding(read, out, table, index, limit)


def _put(
    table: Array, index: Index, rows: Array, *, mode: str, batch: int, width: Size | None
) -> Array:
    """Implements `put_p`, by a dynamic update for a single index and otherwise by a scatter."""
    if 0 in table.shape:
        return table

    def write(table: Array, index: Index, rows: Array) -> Array:
        if not _is_single(index, batch):
            args = _jax.on_device(table), each_row(index, width), _jax.on_device(rows)
            return _jax.stored_like(_over_batch(scatter, batch, *args), jax.typeof(table))
        old = _jax.on_device(_consecutive_rows(table, index, batch, width))
        new = _jax.on_device(rows).reshape(old.shape)
        # A dynamic update clamps its index, so an index out of range writes the old rows back.
        inside = (index >= 0) & (index < table.shape[batch])
        new = select(inside, old + new if mode == "add" else new, old)
        return _jax.update_slice(table, new, _start(table, index, batch))

    def scatter(table: Array, index: Index, rows: Array) -> Array:
        update = table.at[index].add if mode == "add" else table.at[index].set
        return update(rows, mode="drop", wrap_negative_indices=False)

    return any_sharding(write, jax.typeof(table), table, index, rows)


def _take_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], **params: object
) -> tuple[Array, Array]:
    tangent = take_p.bind(tangents[0], *primals[1:], **params)
    return take_p.bind(*primals, **params), tangent


def _put_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], **params: object
) -> tuple[Array, Array]:
    table, rows = _jax.instantiate(tangents[0]), _jax.instantiate(tangents[2])
    return put_p.bind(*primals, **params), put_p.bind(table, primals[1], rows, **params)


def _tap_transpose(
    cotangents: Sequence[Tangent],
    _: object,
    index: Index,
    limit: Index,
    *,
    batch: int,
    width: Size | None,
) -> list[Tangent | None]:
    """Adds the cotangent of the rows that were read into the cotangent of the table."""
    table_cotangent, rows = cotangents
    if not isinstance(rows, ad.Zero):
        rows = zero_outside(rows, index, limit, width)
        table_cotangent = put(
            _jax.instantiate(table_cotangent), index, rows, "add", batch=batch, width=width
        )
    return [table_cotangent, None, None]


def _take_transpose(
    rows: Tangent, table: ad.UndefinedPrimal, *args: Index, batch: int, width: Size | None
) -> list[Tangent | None]:
    nothing = ad.Zero(table.aval)
    return _tap_transpose((nothing, rows), table, *args, batch=batch, width=width)


def _put_transpose(
    cotangent: Tangent,
    table: MaybeLinear,
    index: Index,
    rows: MaybeLinear,
    *,
    mode: Mode,
    batch: int,
    width: Size | None,
) -> list[Array | None]:
    """Reads the cotangent of the rows from the cotangent of the table."""
    if isinstance(cotangent, ad.Zero):
        return [None, None, None]
    taken = take(cotangent, index, batch=batch, width=width)
    if mode == "set":
        # The old values of these rows were overwritten, so they get no cotangent.
        blank = _jax.zeros(jax.typeof(taken))
        cotangent = put(cotangent, index, blank, "set", batch=batch, width=width)
    if not isinstance(rows, ad.UndefinedPrimal):
        return [cotangent, None, None]
    taken = _jax.conform(taken, rows.aval)
    return [cotangent if ad.is_undefined_primal(table) else None, None, taken]


def to_front(axis: Axis, x: Array, dim: Dim, operands: Sequence[Array]) -> Array:
    """Returns `x` with its batch axis first, and broadcasts `x` if `dim` says that it has none.

    `x` is one of the `operands` of a batching rule. If the `vmap` is over an explicit mesh axis,
    the result is sharded over that axis.
    """
    x = batching.broadcast(x, axis.size, 0, None) if dim is None else jnp.moveaxis(x, dim, 0)
    if axis.explicit_mesh_axis is None:
        return x
    # A constant has no mesh of its own to be sharded over.
    meshes = (jax.typeof(operand).sharding.mesh for operand in operands)
    mesh = next((m for m in meshes if not m.empty), jax.sharding.get_abstract_mesh())
    spec = jax.P(axis.explicit_mesh_axis, *_jax.spec(jax.typeof(x))[1:])
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, spec))


def _index_to_front(index: Index, dim: Dim) -> Array:
    """Returns `index` with its batch axis first. An unbatched index gets an axis of size 1."""
    return jnp.expand_dims(index, 0) if dim is None else jnp.moveaxis(index, dim, 0)


def _take_batch(
    axis: Axis, args: Sequence[Array], dims: Sequence[Dim], *, batch: int, width: Size | None
) -> tuple:
    """Batches a `take`. A batched table adds an axis to `B`, and a batched index alone to `I`."""
    (table, index, limit), (table_dim, index_dim, limit_dim) = args, dims
    if limit_dim is not None:
        # The primitive has one limit for the whole batch, so each lane's limit is applied
        # afterwards.
        def unlimited(table: Array, index: Index, limit: Index) -> Array:
            rows = take(table, index, batch=batch, width=width)
            return zero_outside(rows, index, limit, width)

        return jax.vmap(unlimited, tuple(dims))(*args), 0
    if table_dim is not None:
        table, index = (jnp.moveaxis(table, table_dim, 0), _index_to_front(index, index_dim))
        return take(table, index, limit, batch=batch + 1, width=width), 0
    if index_dim is not None:
        index = jnp.moveaxis(index, index_dim, batch)
    out_dim = None if index_dim is None else batch
    return take(table, index, limit, batch=batch, width=width), out_dim


def _put_batch(
    axis: Axis,
    args: Sequence[Array],
    dims: Sequence[Dim],
    *,
    mode: Mode,
    batch: int,
    width: Size | None,
) -> tuple:
    if all(dim is None for dim in dims):
        return put(args[0], args[1], args[2], mode, batch=batch, width=width), None
    table, rows = (to_front(axis, args[i], dims[i], args) for i in (0, 2))
    index = _index_to_front(args[1], dims[1])
    return put(table, index, rows, mode, batch=batch + 1, width=width), 0


take_p.def_abstract_eval(_rows_type)
put_p.def_abstract_eval(lambda table, *_, **__: table.strip_weak_type())
tap_p.def_abstract_eval(lambda *args, **params: (args[0], _rows_type(*args, **params)))
_jax.lower_with(take_p, _take)
_jax.lower_with(put_p, _put)
ad.primitive_jvps[take_p] = _take_jvp
ad.primitive_jvps[put_p] = _put_jvp
ad.primitive_transposes[take_p] = _take_transpose
ad.primitive_transposes[put_p] = _put_transpose
ad.primitive_transposes[tap_p] = _tap_transpose
batching.fancy_primitive_batchers[take_p] = _take_batch
batching.fancy_primitive_batchers[put_p] = _put_batch
