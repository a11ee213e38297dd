"""Compiles a public function once, however many times it is called outside `jit`.

`compiled(fn, *args)` splits the arguments into arrays, which are traced, and a `Skeleton`, which is
the PyTree structure with all other leaves. The skeleton selects a cached `jax.jit` function.

`jax.jit`'s own static arguments would not do, because they must be hashable and are kept alive.
`lax`'s loops keep a traced function for as long as that very function object lives. This cache does
the same for a function inside a PyTree, so new arrays beside the function compile nothing. Any
other object may have been mutated since the last call, so its state is part of the key.
"""

import collections
import contextvars
import dataclasses
import enum
import functools
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np

from .. import _jax
from .._arguments.casts import check_not_cut
from .._arguments.trees import Skeleton, split_arrays
from .._jax import Array, PyTreeDef

_MOST_ENTRIES = 256
# Past these sizes, looking for a change in an object would take as long as tracing again, so the
# call is not cached.
_MOST_OBJECTS = 2000
_MOST_BYTES = 2**24

_DEFINED_IN_PYTHON = 1 << 9  # `Py_TPFLAGS_HEAPTYPE`
_ATOMS = frozenset({type(None), bool, int, str, bytes})
# Objects of these types enter a key by identity alone, and their state is not inspected.
_BY_IDENTITY = (types.FunctionType, types.ModuleType, type, jax.Array, jax.Ref)


def _is_setting(x: object) -> bool:
    """Whether `x` is one of treeloops' frozen records, which hold nothing of the user's."""
    return type(x).__module__.startswith("treeloops.") and not isinstance(x, eqx.Module)


def _attributes(x: object) -> list:
    """Returns the state of `x`: its `__dict__`, its slots, and the plain data of its classes."""
    values = [getattr(x, "__dict__", None)]
    for kind in type(x).__mro__:
        for name, member in vars(kind).items() if kind.__flags__ & _DEFINED_IN_PYTHON else ():
            if isinstance(member, types.MemberDescriptorType):
                values.append(getattr(x, name, None))
            elif not (name.startswith(("__", "_abc_")) or hasattr(member, "__get__")):
                values.append(member)
    return values


def _is_mutable(x: object) -> bool:
    """Whether `x` is a list, dict, set or unfrozen dataclass, or a tuple that holds one."""
    if isinstance(x, tuple):
        return any(map(_is_mutable, x))
    is_unfrozen = dataclasses.is_dataclass(x) and not getattr(x, "__dataclass_params__").frozen  # noqa: B009
    return is_unfrozen or isinstance(x, list | dict | set)


class _TooLarge(Exception):
    """Raised when the static arguments hold too much state for a key to be worth making."""


class _Key:
    """A snapshot of a call's static arguments, whose `value` is the key into the cache.

    The value holds only the `id` of an object that it knows by identity, so the cache does not keep
    the user's functions alive.
    """

    def __init__(self, fn: Callable[..., Any], skeleton: Skeleton) -> None:
        # The objects whose `id` is in the value. When one dies, its cache entry has to go.
        self.watched: list[object] = []
        # The static fields of PyTree nodes that can be mutated. A cached result may hand these very
        # objects out again, so an entry is valid only while they are unchanged.
        self.mutable: list[object] = []
        # Maps the `id` of each visited object to its number, which ends cycles. The object is held
        # too, so that no temporary can reuse its `id` during the walk.
        self.seen: dict[int, tuple[int, object]] = {}
        leaves = tuple(x and self._of(x[0]) for x in skeleton.leaves)
        self.value = fn, self._of_tree(skeleton.treedef), leaves

    def _of_tree(self, treedef: PyTreeDef) -> Hashable:
        """Returns a snapshot of a PyTree structure, including the static fields of its nodes."""
        node = treedef.node_data()
        if node is None:
            return None
        data = None if node[1] is None else self._of(node[1])
        if node[0] is not dict and _is_mutable(node[1]):
            self.mutable.append(node[1])
        return node[0], data, *map(self._of_tree, treedef.children())

    def of_mutable(self, fields: list[object]) -> Hashable:
        """Returns a snapshot of `fields` alone, to compare with one that was taken earlier."""
        self.seen = {}
        return self._of(fields)

    def _identity(self, x: object) -> Hashable:
        """Returns the `id` of `x`, or `x` itself if no weak reference could report its death."""
        if not type(x).__weakrefoffset__:
            return x
        self.watched.append(x)
        return id(x)

    def _of(self, x: Any) -> Hashable:
        """Returns a snapshot of any object: by value, identity or state, as its type requires."""
        kind = type(x)
        if kind in _ATOMS or _is_setting(x) or isinstance(x, enum.Enum):
            return kind, x
        if isinstance(x, float | complex):
            # Unlike `==`, the text tells 0.0 from -0.0, and makes a NaN equal to itself.
            return kind, repr(x)
        if kind in (tuple, list):
            return kind, *map(self._of, x)
        if kind is types.MethodType:
            # Python makes a new bound method at each access, so it is seldom found in the cache
            # again. The same happens in `lax`.
            return self._identity(x), self._of(x.__self__)
        if isinstance(x, _BY_IDENTITY) or (callable(x) and kind.__module__.startswith("jax")):
            return self._identity(x)
        if id(x) in self.seen:
            return "again", self.seen[id(x)][0]
        self.seen[id(x)] = len(self.seen), x
        if len(self.seen) > _MOST_OBJECTS:
            raise _TooLarge
        return kind, self._state(x)

    def _state(self, x: object) -> Hashable:
        """Returns a snapshot of the contents and attributes of an object that may be mutated."""
        if isinstance(x, np.ndarray | np.generic) and x.dtype != object:
            if x.nbytes > _MOST_BYTES:
                raise _TooLarge
            return x.dtype, x.shape, hash(x.tobytes())
        if isinstance(x, jtu.PyTreeDef):
            return self._of_tree(x)
        if isinstance(x, types.BuiltinMethodType):
            return self._identity(x)
        by_value = type(x).__eq__ is not object.__eq__
        if isinstance(x, functools.partial):
            contents = x.func, x.args, x.keywords
        elif isinstance(x, dict):
            contents = list(x.items())
        elif isinstance(x, tuple | list | set | frozenset | collections.deque | np.ndarray):
            contents = x.tolist() if isinstance(x, np.ndarray) else list(x)
        elif by_value and not dataclasses.is_dataclass(x):
            # The object may keep state in C, where `_attributes` cannot see it. So the object
            # itself goes into the key. If it is not hashable, the call is not cached.
            return x, self._of(_attributes(x))
        else:
            contents = None
        # A new callable may read globals that an equal one did not, and `lax` would trace it again.
        # So a callable counts by identity even if it defines `__eq__`.
        identity = self._identity(x) if callable(x) or not by_value else None
        return identity, self._of((contents, _attributes(x)))


class _Input(NamedTuple):
    """Stands, in a cached result, for the static leaf at `position` among the arguments.

    Holding the leaf itself would keep it alive, and would return an earlier call's object.
    """

    position: int


# Maps the arrays among the arguments to the arrays of the result and the result's skeleton.
_Jitted = Callable[..., tuple[list[Array], Skeleton]]


class _Entry(NamedTuple):
    """One entry of the cache."""

    jitted: _Jitted
    # A weak reference to each object that the key knows by identity. Its callback drops this entry.
    watchers: list[weakref.ref]
    # The mutable static fields of the call that was traced, and their state after that call.
    mutable: list[object]
    snapshot: Hashable


# The entries, with the most recently used last.
_cache: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()

# The skeleton of the call in progress. A jitted function that closed over the skeleton would keep
# the user's objects alive.
_arguments: contextvars.ContextVar[Skeleton] = contextvars.ContextVar("arguments")


def _jit(fn: Callable[..., Any]) -> _Jitted:
    """Returns `fn` as a jitted function of arrays, which reads all else from `_arguments`."""

    def call(*arrays: Array) -> tuple[list, Skeleton]:
        given = _arguments.get()
        results, skeleton = split_arrays(fn(*given.fill(arrays)))
        places = {id(x[0]): (_Input(i), _Input) for i, x in enumerate(given.leaves) if x}
        leaves = tuple(x and places.get(id(x[0]), x) for x in skeleton.leaves)
        return results, Skeleton(skeleton.treedef, leaves)

    call.__name__ = fn.__name__.strip("_")
    return jax.jit(call)


def _key(fn: Callable[..., Any], given: Skeleton) -> _Key | None:
    """Returns the key of a call, or `None` if the call cannot be cached."""
    try:
        key = _Key(fn, given)
        hash(key.value)
    except (_TooLarge, RecursionError, TypeError):
        return None
    return key


def _remember(key: _Key | None, jitted: _Jitted) -> None:
    """Adds `jitted` to the cache, and evicts the least recently used entry if the cache is full."""
    if key is not None:
        # A callback receives the dead reference. `pop` takes that as its default, and so does not
        # raise if the entry has already gone.
        drop = functools.partial(_cache.pop, key.value)
        watchers = [weakref.ref(x, drop) for x in key.watched]
        _cache[key.value] = _Entry(jitted, watchers, key.mutable, key.of_mutable(key.mutable))
    if len(_cache) > _MOST_ENTRIES:
        _cache.popitem(last=False)


def compiled(fn: Callable[..., Any], *args: Any) -> Any:
    """Returns `fn(*args)`, with the arrays in `args` traced and all other leaves held static.

    `fn` is called directly inside `jit`, under `disable_jit` or the tracer-leak checker, and if the
    arguments give no key.
    """
    arrays, given = split_arrays(args)
    check_not_cut(arrays)
    inline = _jax.flag("jax_disable_jit") or _jax.flag("jax_check_tracer_leaks")
    key = None if inline or _jax.is_staging() else _key(fn, given)
    if key is None:
        return fn(*given.fill(map(jnp.asarray, arrays)))
    entry = _cache.pop(key.value, None)
    if entry is not None and entry.snapshot != key.of_mutable(entry.mutable):
        entry = None
    if entry is not None:
        _cache[key.value] = entry
    jitted = _jit(fn) if entry is None else entry.jitted
    token = _arguments.set(given)
    try:
        arrays, skeleton = jitted(*arrays)
    finally:
        _arguments.reset(token)
    if entry is None:
        # The key is made again, because tracing may itself change an object, for example by filling
        # a cache inside it.
        _remember(_key(fn, given), jitted)
    leaves = (given.leaves[x[0].position] if x and x[1] is _Input else x for x in skeleton.leaves)
    return Skeleton(skeleton.treedef, tuple(leaves)).fill(arrays)
