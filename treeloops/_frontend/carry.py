"""Traces a user's condition and body, at types that the body leaves unchanged.

The *carry* is the PyTree that one step passes to the next. A compiled loop needs it as a flat list
of arrays with fixed types, but the first carry may hold Python scalars, weakly typed arrays and
leaves that are not arrays at all. `Carry` flattens the PyTree, and promotes its leaves to what a
step makes of them. `TracedLoop` traces the functions again until no leaf needs promoting, and holds
the resulting graphs, from which `build.py` makes a program.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax.tree_util as jtu

from .. import _jax
from .._arguments.checks import describe, named_leaves, predicate, promote, structure_difference
from .._arguments.trees import SCALARS, Skeleton, is_array, split_arrays, trace_scalars
from .._jax import Array, Aval
from .._jax.graph import Graph
from .._jax.partial_sums import is_lost_in_loops
from .._jax.refs import trace_purely
from .buffers import buffers_in, named_buffers
from .errors.codes import BufferPath, ErrorCodes
from .errors.gather import can_fail, gathered
from .loop import Condition, Step


class _DtypeChanged(TypeError):
    """Raised when the body changes a leaf's dtype in a way that promotion cannot explain."""


def _same(a: object, b: object) -> bool:
    """Whether the static leaf `a` came back from the body, as `b`, unchanged."""
    return a is b or (type(a) is type(b) and not is_array(b) and (a == b) is True)


class Carry:
    """A flattened carry, whose leaves are promoted in place as the body is traced.

    `dynamic` lists the positions in `leaves` of the arrays. All other leaves are static, and the
    body must return them as they were.
    """

    def __init__(self, tree: Any, stays_weak: bool = False) -> None:
        # Whether a weakly typed leaf stays weak when a step returns it strongly typed, in the same
        # dtype.
        self.stays_weak = stays_weak
        self.names, self.leaves, self.treedef = named_leaves("carry", tree)
        self.dynamic = [i for i, leaf in enumerate(self.leaves) if is_array(leaf)]

    @property
    def arrays(self) -> list[Array]:
        return [self.leaves[i] for i in self.dynamic]

    def build(self, arrays: Sequence[Array]) -> Any:
        """Returns the user's PyTree, with `arrays` in the places of the dynamic leaves."""
        leaves = list(self.leaves)
        for i, array in zip(self.dynamic, arrays, strict=True):
            leaves[i] = array
        return self.treedef.unflatten(leaves)

    def tables(self) -> dict[int, int]:
        """Maps each data array of a Buffer to the Buffer's length, as positions in `arrays`."""
        position: dict[object, int] = {leaf: i for i, leaf in enumerate(self.dynamic)}
        return {
            position[table]: position[buffer.length]
            # Each leaf is replaced by its number, so a Buffer's fields tell where its leaves are.
            for buffer in buffers_in(self.treedef.unflatten(range(len(self.leaves))))
            for table in jtu.tree_leaves(buffer._data)
            if table in position and buffer.length in position
        }

    def buffer_paths(self) -> dict[int, BufferPath]:
        """Maps the position in `arrays` of each `length` and `overflowed` to its Buffer's path."""
        position: dict[object, int] = {leaf: i for i, leaf in enumerate(self.dynamic)}
        numbered = self.treedef.unflatten(range(len(self.leaves)))
        return {
            position[leaf]: BufferPath(path, buffer.capacity)
            for path, buffer in named_buffers("carry", numbered)
            for leaf in (buffer.length, buffer.overflowed)
            if leaf in position
        }

    def flatten(self, new: Any) -> tuple[list[Array], list[int]]:
        """Checks and flattens a carry that the body has returned.

        Returns the arrays at the dynamic positions, and the positions in `leaves` of the static
        scalars that the body has changed. The caller has to make those scalars dynamic.
        """
        leaves, treedef = jtu.tree_flatten(new)
        if treedef != self.treedef:
            difference = structure_difference("carry", self.build(self.arrays), new)
            raise TypeError(
                "The loop's body must return a carry with the structure that it was "
                f"given, static fields and Buffer capacities included:\n{difference}"
            )
        changed, dynamic = [], set(self.dynamic)
        for i, (old, leaf) in enumerate(zip(self.leaves, leaves)):
            numeric = is_array(leaf) or isinstance(leaf, SCALARS)
            # A dynamic leaf may be any array or number. A static leaf has to be the same.
            if numeric if i in dynamic else _same(old, leaf):
                continue
            if not (numeric and isinstance(old, SCALARS)):
                raise TypeError(
                    f"The loop's body changed {self.names[i]} from {describe(old)} to "
                    f"{describe(leaf)}. Only arrays and numbers may change; any other "
                    "leaf must be returned as it was."
                )
            changed.append(i)
        return [jnp.asarray(leaves[i]) for i in self.dynamic], changed

    def make_dynamic(self, indices: Sequence[int]) -> None:
        """Turns the static scalars at these positions in `leaves` into arrays."""
        for i in indices:
            self.leaves[i] = jnp.asarray(self.leaves[i])
        self.dynamic = sorted([*self.dynamic, *indices])

    def settle(self, types: Sequence[Aval]) -> bool:
        """Promotes the arrays towards `types`, which are the types that a step made of them.

        Returns whether every array kept its type, in which case the step need not be traced again.
        """
        settled = True
        for i, new in zip(self.dynamic, types):
            old = jax.typeof(self.leaves[i])
            target = _joined_type(self.names[i], old, new)
            if self.stays_weak:
                target = target.update(weak_type=old.weak_type)
            if target != old:
                self.leaves[i] = _jax.conform(self.leaves[i], target)
                # A difference that `conform` cannot remove must not cause endless retracing.
                settled = settled and jax.typeof(self.leaves[i]) == old
        return settled


def _joined_type(name: str, old: Aval, new: Aval) -> Aval:
    """Returns the type at which to carry a leaf that enters a step as `old` and leaves as `new`.

    A weak dtype may be promoted, and the leaf may become sharded or vary over more `shard_map`
    axes. Any other change raises an error that calls the leaf `name`.
    """
    change = f"The loop's body changed {name} from {describe(old)} to {describe(new)}."
    if old.shape != new.shape:
        raise TypeError(
            f"{change} A leaf must keep its shape: start it at its final shape, or "
            "collect values in a `Buffer`."
        )
    dtype = old.dtype
    if new.dtype != dtype:
        is_key = any(jnp.issubdtype(t.dtype, jax.dtypes.extended) for t in (old, new))
        if not is_key and old.weak_type:
            dtype = promote(old, new)
        elif is_key or not new.weak_type or promote(old, new) != dtype:
            raise _DtypeChanged(
                f"{change} A leaf must keep its dtype: cast the initial value or the "
                "result with `astype`."
            )
    if old.manual_axis_type.unreduced != new.manual_axis_type.unreduced:
        raise TypeError(
            f"The loop's body changed {name} from {old} to {new}. A leaf must stay unreduced over "
            "the same mesh axes: cast the initial value with `jax.lax.pcast`."
        )
    weak = old.weak_type and (new.weak_type or new.dtype != dtype)
    base = new if _jax.is_sharded(new) and not _jax.is_sharded(old) else old
    axes = _jax.varying(old) | _jax.varying(new)
    if not axes <= _jax.varying(base):
        base = new.update(manual_axis_type=new.manual_axis_type.update(varying=axes))
    return base.update(dtype=dtype, weak_type=weak)


def split_output(y: Any) -> tuple[list[Array], Skeleton]:
    """Splits a step's output into its arrays, which include its Python scalars, and the rest."""
    arrays, skeleton = split_arrays(trace_scalars(y))
    return [jnp.asarray(x) for x in arrays], skeleton


class TracedLoop:
    """A loop's condition and body as graphs, with the first carry promoted to suit them.

    `body` takes the carry's arrays, the step's index and `body_consts`. It returns the carry's
    arrays, and then the arrays of the step's output, whose structure is `output`. `cond` takes the
    carry's arrays and `cond_consts`, and returns a flag. A scan has no `cond`.

    If the loop `can_fail`, each graph returns one more result: the code of its first run-time
    error, as numbered by `errors`.
    """

    def __init__(self, cond_fun: Condition | None, step: Step, init: Any) -> None:
        # The `shard_map` axes along which devices may stop at different steps.
        self.axes: frozenset = frozenset()
        self.cond: Graph | None = None
        self.cond_consts: list[Array] = []
        self.output: Skeleton
        self.carry = Carry(init)
        try:
            self._settle(cond_fun, step)
        except _DtypeChanged as error:
            # A weak leaf that was made strong may have promoted another leaf's dtype. `lax`'s loops
            # never make a leaf strong in the same dtype, so try again by their rule.
            self.carry = Carry(init, stays_weak=True)
            try:
                self._settle(cond_fun, step)
            except _DtypeChanged:
                raise TypeError(*error.args) from None
        if lost := list(filter(is_lost_in_loops, self.body.in_avals + self.body.out_avals)):
            raise NotImplementedError(
                f"The loop uses an unreduced array, {lost[0]}, for which `lax.while_loop` gives "
                "wrong values in this version of JAX. Upgrade to JAX 0.12.2, or put the loop "
                "inside `jax.shard_map`, or reshard the array so that it is summed."
            )
        self.errors = ErrorCodes()
        self.can_fail = can_fail(self.body) or (self.cond is not None and can_fail(self.cond))
        if self.can_fail:
            paths = self.carry.buffer_paths()
            self.body = gathered(self.body, self.errors, paths)
            self.cond = self.cond and gathered(self.cond, self.errors, paths)

    def _settle(self, cond_fun: Condition | None, step: Step) -> None:
        """Traces the body and the condition until neither changes the carry's types."""
        # A round that fails makes a static scalar dynamic, promotes a weak type, shards a leaf or
        # adds a varying axis. No round undoes such a change, and only finitely many are possible,
        # so the loop ends.
        while not (self._trace_body(step) and self._trace_cond(cond_fun)):
            pass

    @property
    def unchanged(self) -> set[int]:
        """The positions among the carry's arrays of those that the body returns as it got them."""
        n = len(self.carry.dynamic)
        return {i for i in range(n) if self.body.outvars[i] is self.body.invars[i]}

    def _trace_body(self, step: Step) -> bool:
        """Traces the body and promotes the carry. Returns whether the carry's types were stable."""
        carry, changed = self.carry, []

        def body(*args: Array) -> list[Array]:
            new, y = step(carry.build(args[:-1]), args[-1])
            arrays, changed[:] = carry.flatten(new)
            outputs, self.output = split_output(y)
            return arrays + outputs

        index = _jax.vary(jnp.zeros((), jnp.int32), self.axes)
        avals = [jax.typeof(x) for x in (*carry.arrays, index)]
        self.body, self.body_consts = trace_purely(body, avals)
        if changed:
            carry.make_dynamic(changed)
            return False
        return carry.settle(self.body.out_avals)

    def _trace_cond(self, cond_fun: Condition | None) -> bool:
        """Traces the condition. Returns whether it varies over no new `shard_map` axis."""
        if cond_fun is None:
            return True
        carry = self.carry
        self.cond, self.cond_consts = trace_purely(
            lambda *arrays: [predicate(cond_fun(carry.build(arrays)))],
            [jax.typeof(x) for x in carry.arrays],
        )
        axes = _jax.varying(self.cond.out_avals[0])
        if axes <= self.axes:
            return True
        self.axes |= axes
        # Devices along these axes take different numbers of steps, so every leaf that a step
        # changes will differ between them.
        for i in set(carry.dynamic).difference(carry.dynamic[j] for j in self.unchanged):
            carry.leaves[i] = _jax.vary(carry.leaves[i], axes)
        return False
