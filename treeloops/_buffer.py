"""A list that can grow inside compiled code."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Generic, Literal, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from . import _jax
from ._alarm import alarm
from ._checks import (
    common_length,
    describe,
    leaf_name,
    predicate,
    promote,
    static_int,
    structure_difference,
)
from ._dispatch import SCALARS, is_array
from ._jax import Value
from ._rows import put, take
from ._types import BoolScalar, Indices, StaticInt

T = TypeVar("T")
Entry = TypeVar("Entry")

OVERFLOW_MESSAGE = (
    "A Buffer overflowed: it was full, so appended entries were lost. Inside compiled "
    "code it cannot grow. Give it a larger `capacity`, or pass `on_overflow='drop'` and "
    "check `overflowed` yourself."
)

_in_python_loop = contextvars.ContextVar("in_python_loop", default=False)


@contextlib.contextmanager
def as_if_traced() -> Iterator[None]:
    """Makes Buffers behave under `disable_jit` as they do in a compiled loop."""
    token = _in_python_loop.set(True)
    try:
        yield
    finally:
        _in_python_loop.reset(token)


def _concrete(*values: Any) -> bool:
    return not (_in_python_loop.get() or any(map(_jax.is_traced, values)))


def treeloops_claim(length: Value, wanted: Value, capacity: Value) -> tuple:
    """Rows for new entries, the new length, and whether any did not fit.

    A loop looks for this function by name, to prove that a Buffer only grows.
    """
    count = wanted.astype(jnp.int32)
    index = length + (jnp.cumsum(count, dtype=jnp.int32) - 1 if wanted.ndim else 0)
    fits = wanted & (index < capacity)
    grown = length + jnp.sum(fits, dtype=jnp.int32)
    return jnp.where(fits, index, -1), grown, jnp.any(wanted & ~fits)


CLAIM = treeloops_claim.__name__
_claim = jax.jit(treeloops_claim)


@jax.jit
def _read(data: Any, index: Value, length: Value) -> Any:
    return jtu.tree_map(lambda table: take(table, index, length), data)


@jax.jit
def _write(data: Any, index: Value, rows: Any) -> Any:
    return jtu.tree_map(lambda table, x: put(table, index, x, "set"), data, rows)


@functools.partial(jax.jit, static_argnums=2)
def _read_all(data: Any, length: Value, capacity: Any) -> Any:
    return jtu.tree_map(lambda x: take(x, jnp.int32(0), length, width=capacity), data)


def _as_array(x: Any, name: str) -> Value:
    if not (is_array(x) or isinstance(x, SCALARS)):
        raise TypeError(f"A Buffer holds arrays and numbers, but {name} is {describe(x)}.")
    return jnp.asarray(x)


def _fit(x: Any, table: Value, name: str, leading: int) -> Value:
    """Checks one leaf of an entry, and casts it if that loses nothing."""
    array = _as_array(x, name)
    have, want = jax.typeof(array), jax.typeof(table)
    if array.ndim < leading or array.shape[leading:] != table.shape[1:]:
        raise ValueError(
            f"The entries of this Buffer have shape {table.shape[1:]}, but {name} has "
            f"shape {array.shape}" + (", with entries along axis 0." if leading else ".")
        )
    if have.dtype != want.dtype:
        keys = any(jnp.issubdtype(t.dtype, jax.dtypes.extended) for t in (have, want))
        if keys or not (
            promote(have, want) == want.dtype
            if have.weak_type
            else np.can_cast(have.dtype, want.dtype)
        ):
            raise TypeError(
                f"The entries of this Buffer have dtype {want.dtype}, which cannot hold "
                f"{name} of dtype {have.dtype} without loss. Cast it with `astype`."
            )
    return jnp.asarray(x, want.dtype)


class Buffer(eqx.Module, Generic[T]):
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

    # The leaves, in this order, are the stored format.
    _data: Any
    length: Int[ArrayLike, "..."]
    overflowed: Bool[ArrayLike, "..."]
    capacity: Any = eqx.field(static=True)
    on_overflow: str = eqx.field(static=True)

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
                `overflowed`. With `"raise"`, the outermost loop then raises, and so do
                `data` and `to_arrays` outside loops. With `"drop"`, nothing does.
        """
        capacity = static_int("capacity", capacity, 0)
        if on_overflow not in ("raise", "drop"):
            raise ValueError(f"`on_overflow` must be 'raise' or 'drop', not {on_overflow!r}.")

        def table(path: tuple, x: Any) -> Value:
            if not isinstance(x, jax.ShapeDtypeStruct):
                x = _as_array(x, leaf_name("like", path))
            return _jax.stacked_zeros(jax.typeof(x), capacity)

        data = jtu.tree_map_with_path(table, like)
        return Buffer(data, jnp.zeros((), jnp.int32), jnp.zeros((), bool), capacity, on_overflow)

    def append(self, x: T | Any, where: BoolScalar = True) -> "Buffer[T]":
        """Adds `x` at the end, if the boolean scalar `where` holds."""
        rows = self._entries(x, "x", leading=0)
        return self._add(rows, predicate(where, "`where` must be"))

    def extend(self, xs: T | Any) -> "Buffer[T]":
        """Appends each entry of `xs`, whose leaves are `(count, *entry)` arrays."""
        rows = self._entries(xs, "xs", leading=1)
        lengths = {leaf_name("xs", p): x.shape[0] for p, x in jtu.tree_leaves_with_path(rows)}
        count = common_length(lengths, "axis 0") if lengths else 0
        return self._add(rows, jnp.ones(count, bool))

    def set(self, i: Indices, x: T | Any) -> "Buffer[T]":
        """Replaces entry `i`. A loop that does this checkpoints the whole Buffer."""
        rows = self._entries(x, "x", leading=0)
        index = self._index(i)
        if index.ndim:
            raise TypeError(f"`set` takes a single index, not {describe(index)}.")
        index = jnp.where(index < self.length, index, -1)
        return dataclasses.replace(self, _data=_write(self._data, index, rows))

    def pop(self) -> tuple["Buffer[T]", T]:
        """Removes and returns the last entry.

        A loop that does this checkpoints the whole Buffer.
        """
        if _concrete(self.length) and not np.any(self.length):
            raise IndexError("Cannot pop from an empty Buffer.")
        x = self[-1]
        cleared = self.set(-1, jtu.tree_map(lambda x: _jax.zeros(jax.typeof(x)), x))
        return dataclasses.replace(cleared, length=jnp.maximum(self.length - 1, 0)), x

    def grow(self, capacity: StaticInt) -> "Buffer[T]":
        """The same entries, with room for `capacity` in all."""
        self._check_single()
        capacity = static_int("capacity", capacity, self.capacity)

        def pad(table: Value) -> Value:
            row = jax.typeof(take(table, jnp.int32(0)))
            return jnp.concatenate([table, _jax.stacked_zeros(row, capacity - self.capacity)])

        return dataclasses.replace(self, _data=jtu.tree_map(pad, self._data), capacity=capacity)

    def __getitem__(self, i: Indices) -> T:
        """Entry `i`, or stacked entries for an array of indices.

        A negative index counts back from `length`. Out of range is an `IndexError` if
        both the index and the length are concrete, and gives zeros otherwise.
        """
        return _read(self._data, self._index(i), self.length)

    def last(self, k: StaticInt) -> T:
        """The newest `k` entries as `(k, *entry)`, oldest first, padded in front with zeros."""
        self._check_single()
        back = jnp.arange(-static_int("k", k, 0), 0, dtype=jnp.int32)
        return _read(self._data, self.length + back, self.length)

    @property
    def mask(self) -> Bool[Array, "... capacity"]:
        """Which rows of `data` hold entries."""
        length = jnp.expand_dims(self.length, -1)
        return (
            jax.lax.broadcasted_iota(
                jnp.int32, (*length.shape[:-1], self.capacity), length.ndim - 1
            )
            < length
        )

    @property
    def data(self) -> T:
        """All rows as `(capacity, *entry)`, with zeros from `length` on."""
        if jnp.ndim(self.length):
            return jax.vmap(lambda lane: lane.data)(self)
        return _read_all(self._data, self._checked_length(), self.capacity)

    def to_arrays(self) -> T:
        """Exactly the entries, as `(length, *entry)`. Not available under `jit`."""
        self._check_single()
        if _jax.is_traced(self.length):
            raise TypeError(
                "`to_arrays` needs a concrete length, since that decides the shape of its "
                "result, so it cannot run under `jit` or `vmap`. Use `data` and `mask`, "
                "or return the Buffer and call it outside."
            )
        length = int(self._checked_length())
        return jtu.tree_map(lambda table: jnp.asarray(table)[:length], self._data)

    def __iter__(self) -> Iterator[T]:
        # Python would otherwise index upwards for ever, waiting for an `IndexError`.
        self._check_single()
        if _jax.is_traced(self.length):
            raise TypeError("Cannot iterate over a Buffer whose length is traced.")
        return (self[i] for i in range(self._size()))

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
        """The length, which must be concrete."""
        return int(np.asarray(self.length))

    def _checked_length(self) -> Value:
        if self.on_overflow == "drop" or _in_python_loop.get():
            return self.length
        return alarm(self.overflowed, OVERFLOW_MESSAGE, self.length)[0]

    def _check_single(self) -> None:
        if jnp.ndim(self.length):
            raise ValueError(
                f"This is a batch of Buffers of shape {jnp.shape(self.length)}. Use it "
                "under `jax.vmap`, or pick one with `jax.tree.map(lambda x: x[i], buf)`."
            )

    def _entries(self, x: Any, root: str, leading: int) -> Any:
        self._check_single()
        if jtu.tree_structure(x) != jtu.tree_structure(self._data):
            difference = structure_difference(root, self._data, x)
            raise TypeError(
                f"`{root}` does not have the structure of this Buffer's entries:\n{difference}"
            )

        def fit(path: tuple, leaf: Any, table: Value) -> Value:
            return _fit(leaf, table, leaf_name(root, path), leading)

        return jtu.tree_map_with_path(fit, x, self._data)

    def _index(self, i: Any) -> Value:
        self._check_single()
        if not (type(i) is int or (is_array(i) and jnp.issubdtype(i.dtype, jnp.integer))):
            raise TypeError(
                f"A Buffer's index must be an integer, not {describe(i)}. For a range, "
                "use `last` or `data`."
            )
        if _concrete(i, self.length):
            length = self._size()
            if np.any(np.asarray(i) >= length) or np.any(np.asarray(i) < -length):
                raise IndexError(f"Index {i} is out of range for a Buffer of length {length}.")
        if isinstance(i, int):
            i = max(min(i, 2**30), -(2**30))
        elif i.dtype.itemsize >= 4 and i.dtype != jnp.int32:
            i = jnp.clip(i, max(jnp.iinfo(i.dtype).min, -(2**30)), 2**30)
        index = jnp.asarray(i).astype(jnp.int32)
        return jnp.where(index < 0, index + self.length, index)

    def _add(self, rows: Any, wanted: Value) -> "Buffer[T]":
        buffer = self
        if _concrete(self.length) and not _jax.is_staging():
            count = wanted.size if _jax.is_traced(wanted) else int(np.sum(wanted))
            capacity = self.capacity
            while capacity < self._size() + count:
                capacity = max(1, 2 * capacity)
            buffer = self.grow(capacity) if capacity != self.capacity else self
        room = jnp.asarray(buffer.capacity, jnp.int32)
        index, length, lost = _claim(self.length, wanted, room)
        data = _write(buffer._data, index, rows)
        return dataclasses.replace(
            buffer, _data=data, length=length, overflowed=self.overflowed | lost
        )


def is_buffer(x: object) -> bool:
    return isinstance(x, Buffer)


def buffers_in(tree: Any) -> list[Buffer]:
    return [x for x in jtu.tree_leaves(tree, is_leaf=is_buffer) if is_buffer(x)]
