"""Making and converting arrays so that they have an exact JAX type.

A loop's carry must keep one type, and JAX's types hold more than a shape and a dtype. The functions
here take arrays and abstract values (`Aval`), and return arrays that also agree in these parts:

- The *memory space* is the device's memory or the host's.
- The *spec* names the explicit mesh axes over which each dimension is sharded.
- The *varying axes* are the `shard_map` axes over which the value may differ between devices.
  - An *unreduced* array stands for the sum of the terms that the devices along a mesh axis hold. A
  *reduced* array is the same on all those devices, and has an unreduced cotangent. Both marks exist
  for explicit mesh axes and for the axes of a `shard_map`.

Several functions wrap an operation of `lax` that, in some supported version, rejects such a type.
"""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import jax
import jax.core
import jax.numpy as jnp
import jax.ref
import numpy as np
from jax import lax
from jax.extend.core import primitives
from jax.interpreters import ad

from .partial_sums import lacks_rules, on_terms
from .types import Array, Aval, Flag, Index, Size, Tangent

max_dim, min_dim = jax.core.max_dim, jax.core.min_dim


def is_traced(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_ref(x: object) -> bool:
    return isinstance(x, jax.Ref) or (
        is_traced(x) and isinstance(jax.typeof(x), jax.ref.AbstractRef)
    )


def ref_row(ref: object, index: Index) -> object:
    """Returns `ref.at[index]`. The oldest supported JAX has `at` only on a traced Ref."""
    return jax.ref.AbstractRef.at.fget(ref)[index]


def flag(name: str) -> bool:
    """Returns the value of the boolean option `name` in `jax.config`."""
    return bool(getattr(jax.config, name))


def types_of(values: Iterable[Array]) -> list[Aval]:
    return [jax.typeof(x) for x in values]


def varying(aval: Aval) -> frozenset:
    """Returns the `shard_map` axes over which a value of this type may differ between devices."""
    return aval.manual_axis_type.varying


def vary(x: Array, axes: frozenset) -> Array:
    """Returns `x`, typed as varying over `axes` as well as over the axes that it has.

    An axis over which `x` is unreduced is skipped, since such a value already differs between
    devices.
    """
    have = jax.typeof(x).manual_axis_type
    # One `pcast` can start from only one state, so reduced axes and invariant axes are cast apart.
    for group in (axes & have.reduced, axes - have.reduced - have.varying - have.unreduced):
        x = lax.pcast(x, tuple(sorted(group, key=str)), to="varying") if group else x
    return x


def vary_alike(*xs: Array) -> list[Array]:
    """Returns `xs`, each typed as varying over every axis that any of them varies over."""
    axes = frozenset().union(*(varying(jax.typeof(x)) for x in xs))
    return [vary(x, axes) for x in xs]


def conform(x: Array, aval: Aval) -> Array:
    """Returns `x` with the dtype, weak type, sharding and memory space of `aval`.

    The result also gains the varying and reduced `shard_map` axes of `aval`. No axis is removed.
    """
    have = jax.typeof(x)
    if (have.dtype, have.weak_type) != (aval.dtype, aval.weak_type):
        x = primitives.convert_element_type_p.bind(
            x, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )
    if spec(have) != spec(aval) or reductions(have) != reductions(aval):
        x = jax.sharding.reshard(x, aval.sharding)
    manual = have.manual_axis_type
    if missing := aval.manual_axis_type.reduced - manual.reduced - manual.varying:
        x = lax.pcast(x, tuple(sorted(missing, key=str)), to="reduced")
    return vary(stored_like(x, aval), varying(aval))


def _moved(x: Array, space: enum.Enum) -> Array:
    source = jax.typeof(x).memory_space
    # Without `src`, the transpose of a move to the host leaves the cotangent there.
    return x if source == space else jax.device_put(x, space, src=source)


def stored_like(x: Array, aval: Aval) -> Array:
    """Returns `x`, moved to the memory space of `aval`."""
    return _moved(x, aval.memory_space)


def on_device(x: Array) -> Array:
    """Returns `x` in device memory. Most operations need all their operands in one memory space."""
    return _moved(x, jax.memory.Space.Device)


def in_host_memory(aval: Aval) -> Aval:
    """Returns the type `aval`, moved to host memory.

    The type of a PRNG key is returned unchanged: JAX cannot move keys, and they are small.
    """
    extended = jnp.issubdtype(aval.dtype, jax.dtypes.extended)
    return aval if extended else aval.update(memory_space=jax.memory.Space.Host)


def spec(aval: Aval) -> tuple:
    """Returns the explicit mesh axes that shard each dimension, or `None` for an unsharded one."""
    axes = tuple(aval.sharding.spec.partitions)
    return axes + (None,) * (len(aval.shape) - len(axes))


def reductions(aval: Aval) -> tuple[frozenset, frozenset]:
    """Returns the explicit mesh axes over which `aval` is reduced, and then the unreduced ones."""
    return aval.sharding.spec.reduced, aval.sharding.spec.unreduced


def is_sharded(aval: Aval) -> bool:
    """Whether `aval` is sharded, reduced or unreduced over an explicit mesh axis."""
    return any(spec(aval)) or any(reductions(aval))


def has_reduction(aval: Aval) -> bool:
    """Whether `aval` is reduced or unreduced, over an explicit mesh axis or a `shard_map` axis."""
    manual = aval.manual_axis_type
    return any(reductions(aval)) or bool(manual.reduced or manual.unreduced)


def where(keep: Flag, new: Array, old: Array) -> Array:
    """Returns `jnp.where(keep, new, old)`, also for reduced and unreduced arrays.

    `jnp.where` itself cannot broadcast such an array. The type of `new` decides the result's type.
    """
    aval = jax.typeof(new)
    if not has_reduction(aval):
        return jnp.where(keep, new, old)
    if not has_reduction(jax.typeof(old)) and not varying(jax.typeof(old)):
        # Every device gets a copy of `old`. An unreduced array stands for the sum of those copies,
        # so in that case the caller's `old` must be zero or NaN.
        old = _marked_like(jnp.broadcast_to(old, aval.shape), aval)
    if lacks_rules(aval):
        return on_terms(jnp.where, keep, new, old)
    if varying(jax.typeof(keep)) - varying(aval) and aval.manual_axis_type.unreduced:
        # `select` would cast its cases to varying, which an unreduced array cannot be.
        return lax.cond(keep.reshape(()), lambda: new, lambda: old)
    if jnp.ndim(keep):
        sharding = aval.sharding.update(spec=jax.P(*spec(aval))) if is_sharded(aval) else None
        keep = jnp.broadcast_to(keep, aval.shape, out_sharding=sharding)
    return lax.select(keep, new, old)


def _marked_like(x: Array, aval: Aval) -> Array:
    """Returns `x`, which is the same on all devices, with the type `aval`.

    Only the type changes, and each device keeps its own copy. If `aval` is unreduced, the result
    therefore stands for the sum of the copies.
    """
    manual = aval.manual_axis_type
    x = vary(
        conform(x, aval.update(manual_axis_type=type(manual)())), manual.varying | manual.unreduced
    )
    for to in ("unreduced", "reduced"):
        x = lax.pcast(x, tuple(sorted(getattr(manual, to), key=str)), to=to)
    return x


def reshaped(aval: Aval, shape: tuple, axes: tuple) -> Aval:
    """Returns a strong type like `aval`, but with this `shape` and with `axes` as its spec."""
    sharding = aval.sharding.update(spec=aval.sharding.spec.update(partitions=axes))
    return aval.update(shape=shape, sharding=sharding, weak_type=False)


def zeros(aval: Aval) -> Array:
    """Returns zeros of exactly the type `aval`."""
    if aval.memory_space != jax.memory.Space.Device:
        return stored_like(zeros(aval.update(memory_space=jax.memory.Space.Device)), aval)
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        sharding = aval.sharding if any(spec(aval)) else None
        filled = lax.full(aval.shape, 0, aval.dtype, sharding=sharding)
        return vary(filled, varying(aval))
    if (manual := aval.manual_axis_type).reduced or manual.unreduced:
        # In older versions of JAX, `zeros_like_aval` leaves out the reduced and unreduced marks.
        return _marked_like(zeros(aval.update(manual_axis_type=type(manual)())), aval)
    filled = ad.zeros_like_aval(aval)
    # Outside `set_mesh`, newer versions of JAX return replicated zeros whatever the sharding.
    return conform(filled, aval) if is_sharded(aval) else filled


def stacked_zeros(aval: Aval, rows: Size) -> Array:
    """Returns zeros for `rows` values of type `aval`, stacked along a new, unsharded first axis."""
    return zeros(reshaped(aval, (rows, *aval.shape), (None, *spec(aval))))


def update_slice(array: Array, update: Array, start: Sequence[Index | np.int32]) -> Array:
    """Returns `lax.dynamic_update_slice(array, update, start)`, for a non-negative `start`.

    The `lax` function needs both arrays on one mesh and in one memory space, but a constant has no
    mesh. So the arrays are first made to agree. Unreduced arrays are accepted too.
    """
    have, new = jax.typeof(array).sharding, jax.typeof(update).sharding
    if have.mesh.empty and not new.mesh.empty:
        array = jax.sharding.reshard(array, have.update(mesh=new.mesh))
    elif new.mesh.empty and not have.mesh.empty:
        update = jax.sharding.reshard(update, new.update(mesh=have.mesh))
    update = stored_like(update, jax.typeof(array))
    write = lambda at, x, new: lax.dynamic_update_slice(x, new, at, allow_negative_indices=False)
    return on_terms(write, list(start), array, update)


def dynamic_slice(array: Array, start: Sequence[Index | np.int32], shape: Sequence[Size]) -> Array:
    """Returns `lax.dynamic_slice` for a non-negative `start`, also of an unreduced array."""
    read = lambda start, x: lax.dynamic_slice(x, start, shape, allow_negative_indices=False)
    return on_terms(read, list(start), array)


def reshape_to(x: Array, aval: Aval) -> Array:
    """Returns `x` in the shape of `aval`. JAX 0.10 cannot infer a reduced result's sharding."""
    if any(reductions(jax.typeof(x))):
        return lax.reshape(x, aval.shape, out_sharding=aval.sharding)
    return x.reshape(aval.shape)


def set_row(array: Array, index: Index, row: Array) -> Array:
    """Returns `array` with `array[index]` set to `row`. An index past the end is clamped."""
    start = [index] + [np.int32(0)] * (array.ndim - 1)
    return update_slice(array, lax.expand_dims(row, (0,)), start)


def get_row(array: Array, index: Index) -> Array:
    """Returns `array[index]` for a non-negative scalar `index`, which is clamped to the array."""
    read = lambda i, x: lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False)
    return on_terms(read, index, array, new_axes=-1)


def is_key(x: Array | Aval) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_checked_key(x: Array | Aval) -> bool:
    """Whether `x` is a PRNG key, and `jax_debug_key_reuse` is counting the uses of keys.

    That checker assumes that a treeloops primitive uses up every key that goes in or comes out. So
    callers pass such a key to a primitive as plain data.
    """
    return flag("jax_debug_key_reuse") and is_key(x)


def through_key_data(fn: Callable[..., Array], *keys: Array) -> Array:
    """Applies `fn` to the integer data of `keys`, and wraps the result as a key like the first."""
    data = fn(*map(jax.random.key_data, keys))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(keys[0]))


def is_inexact(aval: Array | Aval) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_zero(tangent: object) -> bool:
    """Whether `tangent` is one of JAX's symbolic zeros."""
    return isinstance(tangent, ad.Zero)


def instantiate(tangent: Tangent) -> Array:
    """Returns `tangent` as an array, filling in the zeros if it is a symbolic zero."""
    return zeros(cast(Aval, tangent.aval)) if isinstance(tangent, ad.Zero) else tangent


def zero_tangent(x: Array) -> ad.Zero:
    """Returns a symbolic zero with the type of the tangent of `x`."""
    return ad.Zero(jax.typeof(x).to_tangent_aval())
