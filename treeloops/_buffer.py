"""`Buffer`, a list that can grow inside compiled code.

A Buffer stores each leaf of its entries in a *table*, an array with `capacity` rows, and counts the
rows in use by a traced `length`. Every access goes through the primitives `take`, `put` and
`reserve_rows`, which an enclosing loop can find in its body. That is how a loop keeps an access
O(1) in its gradient, and reports an overflow once at its end.

An error is raised in Python where the values are concrete. Otherwise it becomes a `Failure`, an
error with a traced flag, and the results pass through a *gate*, which makes them depend on the
run-time check of that flag. The fields and the checks are in `_frontend/buffers.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, Literal, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax import lax
from jaxtyping import Bool

from . import _jax
from ._arguments.checks import (
    MAX_COUNT,
    check_callable,
    common_length,
    describe,
    int32_scalar,
    leaf_name,
    named_leaves,
    predicate,
    saturated,
    static_int,
    structure_difference,
)
from ._arguments.trees import is_array, without_pandas
from ._arguments.types import BoolScalar, Indices, IntScalar, StaticInt
from ._frontend.buffers import AbstractBuffer, gated_rows, left_to_python_loop, python_loop
from ._frontend.entries import as_array, fit, map_entries, or_default, row_types
from ._ir.access import trim
from ._ir.buffer_errors import BAD_READ, BAD_WRITE, EMPTY_POP, OVERFLOW, fault
from ._ir.errors import Error, Failure, check_all
from ._ir.reserve import reserve_rows
from ._ir.rows import put, take
from ._jax import Array, Flag, Index, Size

T = TypeVar("T")
Entry = TypeVar("Entry")

_BAD_LENGTH = Error("The `length` of `extend` must be from 0 to the number of entries of `xs`.")


def _concrete(*values: object) -> bool:
    """Whether `values` can be used in Python, to raise an error or to grow the Buffer at once.

    Inside a loop that runs under `disable_jit` nothing counts as concrete, so that the loop behaves
    as it does when compiled.
    """
    return python_loop.get() is None and not any(map(_jax.is_traced, values))


_reserve_rows = jax.jit(reserve_rows, static_argnames=("reporter", "error"))


@jax.jit
def _read(data: Any, index: Index, length: Index) -> Any:
    """Returns the rows at `index` of each table in `data`, with zeros outside `[0, length)`."""
    return jtu.tree_map(lambda table: take(table, index, length), data)


@jax.jit
def _write(data: Any, index: Index, rows: Any) -> Any:
    """Sets the rows at `index` of each table in `data`. An index of -1 writes nothing."""
    return jtu.tree_map(lambda table, x: put(table, index, x, "set"), data, rows)


@functools.partial(jax.jit, static_argnums=2)
def _read_all(data: Any, length: Index, capacity: Size) -> Any:
    """Returns each table in `data` whole, with zeros from row `length` on."""
    return jtu.tree_map(lambda x: take(x, jnp.int32(0), length, width=capacity), data)


class Buffer(AbstractBuffer, Generic[T]):
    """An immutable list of PyTrees with a fixed capacity, for use in any loop.

    Make one with [`Buffer.empty`][treeloops.Buffer.empty] and put it anywhere in a carry.
    In treeloops' loops, appending or reading a few entries costs O(1) per step, forward
    and backward, and checkpoints do not copy it.

    Attributes:
        length: The number of entries, an `int32` scalar.
        overflowed: Whether an entry was ever lost for lack of room, a boolean scalar.
        capacity: The number of entries that there is room for.
        on_overflow: `"raise"` or `"drop"`.

    Example:
        ```python
        buf = tl.Buffer.empty(0.0, capacity=8).append(1.0).append(2.0)
        assert buf.length == 2 and buf[-1] == 2.0
        ```
    """

    @staticmethod
    def empty(
        like: Entry, capacity: StaticInt, *, on_overflow: Literal["raise", "drop"] | str = "raise"
    ) -> "Buffer[Entry]":
        """Makes a Buffer with no entries.

        Args:
            like: One entry, or its `jax.ShapeDtypeStruct`s. Its values are not used.
            capacity: The room to allocate. While the length is concrete, outside
                treeloops' loops, the Buffer doubles when it is full.
            on_overflow: Otherwise a full Buffer keeps its oldest entries and sets
                `overflowed`. With `"raise"`, the outermost loop then raises, and so does any
                read but `get`; so does an index that is out of range. With `"drop"`, compiled
                code raises nothing: such a read gives zeros, and such a write does nothing.
        """
        capacity = static_int("capacity", capacity, 0, MAX_COUNT)
        if on_overflow not in ("raise", "drop"):
            raise ValueError(f"`on_overflow` must be 'raise' or 'drop', not {on_overflow!r}.")

        def table(name: str, x: object) -> Array:
            if not isinstance(x, jax.ShapeDtypeStruct):
                x = as_array(x, name)
            return _jax.stacked_zeros(jax.typeof(x), capacity)

        names, leaves, treedef = named_leaves("like", like)
        data = treedef.unflatten(map(table, names, leaves))
        return Buffer(data, jnp.zeros((), jnp.int32), jnp.zeros((), bool), capacity, on_overflow)

    @staticmethod
    def from_arrays(
        xs: Entry,
        length: IntScalar | None = None,
        *,
        on_overflow: Literal["raise", "drop"] | str = "raise",
    ) -> "Buffer[Entry]":
        """Makes a Buffer of the first `length` rows of padded arrays.

        Args:
            xs: A PyTree of `(capacity, *entry)` arrays. The padding may hold anything, even
                NaN: it becomes zero, and so does its gradient.
            length: How many rows are entries, which may be traced. By default, all are.
            on_overflow: As for `empty`. A `length` past the capacity is an overflow.
        """
        xs = without_pandas(xs)
        like, capacity = row_types(xs)
        blank = Buffer.empty(like, capacity, on_overflow=on_overflow)
        room = jnp.asarray(capacity, jnp.int32)
        wanted = room if length is None else int32_scalar("length", length)
        known = length is not None and _concrete(length) and isinstance(capacity, int)
        if known and not 0 <= (given := int(np.asarray(length))) <= capacity:
            if given < 0 or on_overflow == "raise":
                raise ValueError(
                    f"`length` must be from 0 to the {capacity} rows of `xs`, not {given}."
                )
        rows, failures = blank._entries(xs, "xs", 1, length)
        buffer, usable = blank._screened(failures, True)
        # `buffer.length` is zero, but it carries the gate of the entries' check. The sum also tells
        # a loop that this is a new Buffer, even if `length` came from another one.
        size = jnp.where(usable, jnp.clip(wanted, 0, room), 0) + buffer.length
        buffer = dataclasses.replace(buffer, _data=_read_all(rows, size, capacity), length=size)
        if length is None or (known and int(np.asarray(length)) <= capacity):
            return buffer
        # A `length` past the capacity is an overflow, which is reported as one more append to the
        # full Buffer.
        return buffer._reserved(wanted > room)[0]

    def append(self, x: T | Any, where: BoolScalar = True) -> "Buffer[T]":
        """Adds `x` at the end, if the boolean scalar `where` holds."""
        rows, failures = self._entries(x, "x", leading=0)
        wanted = predicate(where, "`where` must be")
        buffer, usable = self._screened(failures, where if isinstance(where, bool) else wanted)
        return buffer._add(rows, wanted & usable if failures else wanted)

    def extend(self, xs: T | Any, length: IntScalar | None = None) -> "Buffer[T]":
        """Appends the entries of `xs`, a Buffer or a PyTree of `(count, *entry)` arrays.

        With `length`, which may be traced, only the first `length` entries are appended, and only
        those need room. It must be from 0 to the number of entries of `xs`.
        """
        available, buffer, xs = None, self, without_pandas(xs)
        if isinstance(xs, Buffer) and not jnp.ndim(xs.length):
            lost = jnp.logical_or(self.overflowed, xs.overflowed)
            buffer = dataclasses.replace(self, overflowed=lost)
            xs, available = xs.data, jnp.asarray(xs.length, jnp.int32)
        asked = None if length is None else int32_scalar("length", length)
        rows, failures = self._entries(xs, "xs", 1, length)
        lengths = {leaf_name("xs", p): x.shape[0] for p, x in jtu.tree_leaves_with_path(rows)}
        count = common_length(lengths, "axis 0") if lengths else 0
        buffer, usable = buffer._screened(failures, True)
        wanted = jnp.full(count, usable)
        if asked is not None:
            most = count if available is None else available
            at_once = _concrete(length, most) and self._raises_at_once()
            if at_once and not 0 <= int(np.asarray(length)) <= most:
                raise ValueError(
                    f"`length` must be from 0 to the {most} entries of `xs`, not {length}."
                )
            outside = Failure((asked < 0) | (asked > most), _BAD_LENGTH)
            buffer = buffer._gated(buffer._check(outside, reads=False))
            available = jnp.minimum(asked, most)
        if available is not None:
            wanted &= jnp.arange(count, dtype=jnp.int32) < available
        return buffer._add(rows, wanted)

    def set(self, i: Indices, x: T | Any, where: BoolScalar = True) -> "Buffer[T]":
        """Replaces entry `i`, if the boolean scalar `where` holds. Then `i` must be in range."""
        rows, failures = self._entries(x, "x", leading=0)
        index, wanted = self._index(i), predicate(where, "`where` must be")
        if index.ndim:
            raise TypeError(f"`set` takes a single index, not {describe(index)}.")
        when = where if _concrete(where) or isinstance(where, bool) else wanted
        outside = self._out_of_range(i, index, BAD_WRITE, when)
        buffer, usable = self._screened(failures, cast(Flag, when))
        buffer = buffer._gated(self._check(outside, reads=False))
        index = jnp.where((index < buffer.length) & usable & wanted, index, -1)
        return dataclasses.replace(buffer, _data=_write(buffer._data, index, rows))

    def pop(self) -> tuple["Buffer[T]", T]:
        """Removes and returns the last entry, which must exist."""
        if _concrete(self.length) and not np.any(self.length) and self._raises_at_once():
            raise IndexError("Cannot pop from an empty Buffer.")
        index = self._index(-1)
        tripped = self._check(self._out_of_range(-1, index, EMPTY_POP))
        x = _read(self._data, index, self.length)
        data = _write(self._data, index, jtu.tree_map(lambda x: _jax.zeros(jax.typeof(x)), x))
        rest = dataclasses.replace(self, _data=data, length=jnp.maximum(self.length - 1, 0))
        return rest._gated(tripped), gated_rows(tripped, x)

    def truncate(self, n: IntScalar) -> "Buffer[T]":
        """The first `n` entries, as `entries[:n]` of a list: a negative `n` counts back."""
        self._check_single()
        stop, old = int32_scalar("n", n), jnp.asarray(self.length, jnp.int32)
        length = jnp.clip(jnp.where(stop < 0, stop + old, stop), 0, old)
        data = jtu.tree_map(lambda table: trim(table, length), self._data)
        return dataclasses.replace(self, _data=data, length=length)

    def map(self, f: Callable[[T], Entry]) -> "Buffer[Entry]":
        """A Buffer of `f` of each entry, with the same length and capacity.

        Unlike `jax.tree.map`, it leaves `length` alone, and the rows past it zero.
        """
        self._check_single()
        check_callable(f=f)
        data = map_entries(f, self._data, self.mask)
        return Buffer(data, self.length, self.overflowed, self.capacity, self.on_overflow)

    def grow(self, capacity: StaticInt) -> "Buffer[T]":
        """The same entries, with room for `capacity` in all."""
        self._check_single()
        capacity = static_int("capacity", capacity, self.capacity, MAX_COUNT)

        def pad(table: Array) -> Array:
            row = jax.typeof(take(table, jnp.int32(0)))
            return jnp.concatenate([table, _jax.stacked_zeros(row, capacity - self.capacity)])

        return dataclasses.replace(self, _data=jtu.tree_map(pad, self._data), capacity=capacity)

    def __getitem__(self, i: Indices) -> T:
        """Entry `i`, or stacked entries for an array of indices.

        A negative index counts back from `length`. An index that is out of range is an error: an
        `IndexError` outside compiled code, and otherwise a run-time error, when the program
        runs. For an entry that may be missing, use [`get`][treeloops.Buffer.get].
        """
        index = self._index(i)
        tripped = self._check(self._out_of_range(i, index, BAD_READ))
        return gated_rows(tripped, _read(self._data, index, self.length))

    def get(self, i: Indices, default: Any = 0) -> T:
        """As `buf[i]`, but gives `default` for an index that is out of range, and never raises.

        Args:
            i: An index, or an array of them. A negative one counts back from `length`.
            default: An entry, or a PyTree prefix of one, such as a single number. Each of its
                leaves is broadcast, and must fit the entries' dtype.

        Example:
            ```python
            buf = tl.Buffer.empty(0.0, capacity=8).append(1.0)
            assert buf.get(jnp.array([0, 1]), default=-1).tolist() == [1, -1]
            ```
        """
        index = self._index(i)
        rows = _read(self._data, index, self.length)
        return or_default(rows, (index >= 0) & (index < self.length), default)

    def last(self, k: StaticInt) -> T:
        """The newest `k` entries as `(k, *entry)`, oldest first, padded in front with zeros."""
        self._check_single()
        back = jnp.arange(-static_int("k", k, 0, MAX_COUNT), 0, dtype=jnp.int32)
        return gated_rows(self._check(), _read(self._data, self.length + back, self.length))

    @property
    def mask(self) -> Bool[Array, "... capacity"]:
        """Which rows of `data` hold entries."""
        self._check_intact()
        length = jnp.expand_dims(self.length, -1)
        return (
            lax.broadcasted_iota(jnp.int32, (*length.shape[:-1], self.capacity), length.ndim - 1)
            < length
        )

    @property
    def data(self) -> T:
        """All rows as `(capacity, *entry)`, with zeros from `length` on."""
        self._check_intact()
        if jnp.ndim(self.length):
            return jax.vmap(lambda lane: lane.data)(self)
        checked = self._gated(self._check())
        return _read_all(checked._data, checked.length, self.capacity)

    def to_arrays(self) -> T:
        """Exactly the entries, as `(length, *entry)`. Not available under `jit`."""
        self._check_single()
        if _jax.is_traced(self.length):
            raise TypeError(
                "`to_arrays` needs a concrete length, since that decides the shape of its "
                "result, so it cannot run under `jit` or `vmap`. Use `data` and `mask`, "
                "or return the Buffer and call it outside."
            )
        length, checked = self._size(), self._gated(self._check())
        return jtu.tree_map(lambda table: jnp.asarray(table)[:length], checked._data)

    def __len__(self) -> int:
        self._check_single()
        if _jax.is_traced(self.length):
            raise TypeError("`len` needs a concrete length, but this is traced. Use `buf.length`.")
        return self._size()

    def __bool__(self) -> bool:
        if _jax.is_traced(self.length) or (is_array(self.length) and self.length.ndim):
            raise TypeError(
                "A Buffer whose length is traced, or a batch of Buffers, is neither true nor "
                "false to Python. Test `buf.length > 0`, or `buf is not None`."
            )
        # A gradient, or one half of an `eqx.partition`, has no integer length, and counts as true.
        has_length = isinstance(self.length, int) or (
            is_array(self.length) and self.length.dtype.kind == "i"
        )
        return not has_length or self._size() > 0

    def __iter__(self) -> Iterator[T]:
        # Without this method Python would index upwards until an `IndexError`, which might never
        # come.
        self._check_single()
        if _jax.is_traced(self.length):
            raise TypeError("Cannot iterate over a Buffer whose length is traced.")
        checked = self._gated(self._check())
        return (checked.get(i) for i in range(self._size()))

    def __repr__(self) -> str:
        leaves = jtu.tree_leaves(self)
        if all(is_array(x) and not _jax.is_traced(x) for x in leaves) and not jnp.ndim(self.length):
            length = self._size()
            with jax.ensure_compile_time_eval(), np.printoptions(threshold=20, edgeitems=2):
                entries = jtu.tree_map(lambda x: x[:length], self._data)
                contents = eqx.tree_pformat(entries, short_arrays=False)
            state = f"length={length}" + (", overflowed" if self.overflowed else "")
        else:
            contents = eqx.tree_pformat(self._data)
            state = f"length={eqx.tree_pformat(self.length)}"
        return f"Buffer({contents}, {state}, capacity={self.capacity})"

    def _size(self) -> int:
        """Returns the length as a Python integer. The length must be concrete."""
        return int(np.asarray(self.length))

    def _screened(
        self, failures: list[Failure], wanted: Flag | bool
    ) -> tuple["Buffer[T]", Flag | bool]:
        """Handles the `failures` of casting an entry, which count only if the write is `wanted`.

        A concrete failure raises now. A traced one becomes a run-time check, or with
        `on_overflow="drop"` makes the entry count as lost. Returns the Buffer to write to, and
        whether the entry may be written.
        """
        failures = [Failure(f.happened & wanted, f.error) for f in failures]
        for failure in failures:
            if not _jax.is_traced(failure.happened) and failure.happened:
                raise ValueError(failure.error.message)
        if self.on_overflow == "raise" or not failures:
            return self._gated(check_all(failures)), True
        lost = functools.reduce(jnp.logical_or, [f.happened for f in failures])
        return dataclasses.replace(self, overflowed=self.overflowed | lost), ~lost

    def _check_single(self) -> None:
        """Raises unless this is one intact Buffer, and not a batch of them outside its `vmap`."""
        self._check_intact()
        if jnp.ndim(self.length):
            raise ValueError(
                f"This is a batch of Buffers of shape {jnp.shape(self.length)}. Use it "
                "under `jax.vmap`, or pick one with `jax.tree.map(lambda x: x[i], buf)`."
            )

    def _entries(
        self, x: Any, root: str, leading: int, rows: Any = None
    ) -> tuple[Any, list[Failure]]:
        """Checks `x` against the Buffer's entries, and casts it to their dtypes.

        `root` is the name of `x` in messages. `leading` is 0 for a single entry, and 1 for entries
        stacked along axis 0, where any after the first `rows` may hold anything. Returns the cast
        PyTree, and a failure for each cast that may have changed a value.
        """
        self._check_single()
        if jtu.tree_structure(x) != jtu.tree_structure(self._data):
            difference = structure_difference(root, self._data, x)
            raise TypeError(
                f"`{root}` does not have the structure of this Buffer's entries:\n{difference}"
            )
        names, leaves, treedef = named_leaves(root, x)
        tables = jtu.tree_leaves(self._data)
        fitted = [fit(*leaf, leading, rows) for leaf in zip(leaves, tables, names)]
        return treedef.unflatten(row for row, _ in fitted), [f for _, fs in fitted for f in fs]

    def _index(self, i: Indices) -> Index:
        """Checks the type of `i`, and returns it as `int32` rows. A negative index counts back."""
        self._check_single()
        if not (type(i) is int or (is_array(i) and jnp.issubdtype(i.dtype, jnp.integer))):
            raise TypeError(
                f"A Buffer's index must be an integer, not {describe(i)}. For a range, "
                "use `last` or `data`."
            )
        index = saturated(i)
        return jnp.where(index < 0, index + self.length, index)

    def _raises_at_once(self) -> bool:
        """Whether an index that is known to be out of range raises in Python.

        Code that is being traced may be a branch that is never taken, so its errors wait until run
        time. With `on_overflow="drop"` there is no run-time check to wait for.
        """
        return self.on_overflow == "drop" or not _jax.is_staging()

    def _out_of_range(
        self, i: Indices, index: Index, template: str, when: BoolScalar = True
    ) -> Failure | None:
        """Checks that the user's index `i` is in range, if `when` holds.

        Returns `None` if the index is known to be fine. A known error raises `IndexError` if it
        need not wait. Otherwise the result is a failure for run time, with the message `template`.
        `index` is `self._index(i)`.
        """
        if _concrete(i, self.length, when):
            length = self._size()
            if not (when and (np.any(np.asarray(i) >= length) or np.any(np.asarray(i) < -length))):
                return None
            if self._raises_at_once():
                # If entries were lost, the overflow is the likely cause, and the better message.
                lost = _concrete(self.overflowed) and self.overflowed
                raise IndexError(
                    fault(OVERFLOW, self.capacity).message
                    if lost and self.on_overflow == "raise"
                    else f"Index {i} is out of range for a Buffer of length {length}."
                )
        # The length must be the last operand of each operation here. That is how `Paths`, in
        # `_frontend/errors/codes.py`, finds which Buffer of a carry the error is about.
        outside = (index < 0) | (index >= self.length)
        outside = outside if when is True else jnp.logical_and(when, outside)
        return Failure(outside, fault(template, self.capacity))

    def _add(self, rows: Any, wanted: Flag) -> "Buffer[T]":
        """Appends the `wanted` entries of `rows`. Outside compiled code, a full Buffer grows."""
        buffer = self
        if _concrete(self.length) and not _jax.is_staging():
            count = wanted.size if _jax.is_traced(wanted) else int(np.sum(wanted))
            capacity = self.capacity
            while capacity < self._size() + count:
                capacity = max(1, 2 * capacity)
            buffer = self.grow(capacity) if capacity != self.capacity else self
        buffer, index = buffer._reserved(wanted)
        return dataclasses.replace(buffer, _data=_write(buffer._data, index, rows))

    def _reserved(self, wanted: Flag) -> tuple["Buffer[T]", Index]:
        """Reserves rows for the `wanted` entries, and records an overflow if any does not fit.

        Returns the Buffer with its new length, and the row for each entry. An entry that is not
        wanted, or does not fit, gets row -1.
        """
        room, raises = jnp.asarray(self.capacity, jnp.int32), self.on_overflow == "raise"
        reporter, error = "loop" if raises else "nobody", fault(OVERFLOW, self.capacity)
        index, length, lost = _reserve_rows(
            self.length, wanted, room, reporter=reporter, error=error
        )
        if raises:
            left_to_python_loop([Failure(lost, error)])
        return dataclasses.replace(self, length=length, overflowed=self.overflowed | lost), index
