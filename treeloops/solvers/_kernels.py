"""Helps XLA to compile a solver's step to few kernels.

A step has hundreds of scalar operations and a few dozen reductions. XLA's CPU compiler gives each
reduction, and each quotient that is used twice, a kernel of its own, and it repeats all cheaper
operations in every kernel that needs their results. Both the time to compile a small solve and the
time to run it follow the number and the size of those kernels. Nothing here changes a value beyond
the order of a sum.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax import lax

from .. import _jax
from .._frontend.across import across_lanes
from .._frontend.vectors import Real, Vector, dtype_of, largest
from .._jax import Array, Flag
from .._memory.cost_model import cost_model

T = TypeVar("T")
U = TypeVar("U")


class Packing(Generic[T]):
    """Stacks the scalars of PyTrees like `like` into short arrays, each computed by one kernel.

    If packing is not `wanted`, both methods change nothing.
    """

    def __init__(self, like: T, wanted: bool = True) -> None:
        leaves, self.treedef = jtu.tree_flatten(like)
        self.dtypes = [x.dtype for x in leaves]
        # In `shard_map`, `aux` may differ between devices where the rest does not, and so must
        # not share an array with it.
        wanted = wanted and not jax.sharding.get_abstract_mesh().manual_axes
        names = [x.dtype.name if wanted and x.ndim == 0 else "" for x in leaves]
        # Flags go with the floats, from which most of them are computed.
        for_flags = next((name for name in names if name in ("float32", "float64")), "int32")
        by_dtype: dict[str, list[int]] = {}
        for i, name in enumerate(names):
            if name in ("bool", "int32", "float32", "float64"):
                by_dtype.setdefault(for_flags if name == "bool" else name, []).append(i)
        size = cost_model().solver.packed_scalars
        self.groups = [
            (np.dtype(dtype), indices[start : start + size])
            for dtype, indices in by_dtype.items()
            for start in range(0, len(indices), size)
        ]

    def pack(self, tree: T) -> tuple[list[Array], T]:
        """Returns the arrays of scalars, and `tree` with `None` in their places."""
        leaves, arrays = jtu.tree_leaves(tree), []
        for dtype, indices in self.groups:
            scalars = [lax.convert_element_type(leaves[i], dtype) for i in indices]
            arrays.append(lax.concatenate([lax.reshape(x, (1,)) for x in scalars], 0))
            for i in indices:
                leaves[i] = None
        return arrays, self.treedef.unflatten(leaves)

    def unpack(self, arrays: Sequence[Array], rest: T) -> T:
        """Undoes `pack`."""
        leaves = self.treedef.flatten_up_to(rest)
        for (_, indices), array in zip(self.groups, arrays):
            for x, i in zip(lax.split(array, [1] * len(indices)), indices):
                leaves[i] = lax.convert_element_type(lax.reshape(x, ()), self.dtypes[i])
        return self.treedef.unflatten(leaves)


def computed_once(tree: T) -> T:
    """Returns `tree`, with its scalars computed here and not again by each of their users."""
    packing = Packing(tree)
    arrays, rest = packing.pack(tree)
    return packing.unpack(lax.optimization_barrier(arrays), rest)


def rarely(wanted: Flag, change: Callable[[T, U], T], value: T, operands: U) -> T:
    """Returns `change(value, operands)`, or just `value` if that is not `wanted` in any lane.

    Under `vmap`, `change` runs in all lanes or in none, so it must leave the other lanes alone.
    """
    outer, inner = Packing(value), Packing(operands)
    # Under `shard_map`, both branches must give values that vary over the same axes.
    axes = frozenset().union(*(_jax.varying(jax.typeof(x)) for x in jtu.tree_leaves(operands)))
    alike = lambda tree: jtu.tree_map(lambda x: _jax.vary(x, axes), tree)

    def changed(value: tuple, operands: tuple) -> tuple:
        return outer.pack(alike(change(outer.unpack(*value), inner.unpack(*operands))))

    packed = outer.pack(alike(value)), inner.pack(operands)
    return outer.unpack(*lax.cond(across_lanes(wanted), changed, lambda x, _: x, *packed))


def _total(vector: Vector) -> Real:
    return functools.reduce(jnp.add, [jnp.sum(x).astype(dtype_of(vector)) for x in vector])


@jax.custom_jvp
def _jointly(sums: list[Array], maxima: list[Array]) -> list[Real]:
    """Reduces all these arrays in one operation. JAX's own derivative of that is a long program."""
    arrays, operations = sums + maxima, [lax.add] * len(sums) + [lax.max] * len(maxima)
    combine = lambda a, b: [operation(x, y) for operation, x, y in zip(operations, a, b)]
    zeros = [np.zeros((), x.dtype) for x in arrays]
    return lax.reduce(arrays, zeros, combine, range(arrays[0].ndim))


@_jointly.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[list[Real], list[Real]]:
    results, dots = _jointly(*primals), list(map(jnp.sum, tangents[0]))
    return results, dots + [jnp.zeros_like(x) for x in results[len(dots) :]]


def reduced(sums: Sequence[Vector] = (), maxima: Sequence[Vector] = ()) -> list[Real]:
    """Returns the sum of each vector in `sums`, followed by the maximum of each in `maxima`.

    A maximum is at least zero, and has no derivative. All the vectors must have the same shapes.
    """
    (first, *others), maxima = [*sums, *maxima][0], lax.stop_gradient(maxima)
    is_small = isinstance(first.size, int) and first.size <= cost_model().solver.jointly_reduced
    if others or not is_small or any(_jax.spec(jax.typeof(first))):
        return [*map(_total, sums), *map(largest, maxima)]
    return _jointly([x for (x,) in sums], [x for (x,) in maxima])
