"""Carrying a state's many scalars as a few short arrays. The cost model says when that pays."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import jax.tree_util as jtu

from .._jax import Array
from .._memory.cost_model import cost_model

T = TypeVar("T")


class Packing(Generic[T]):
    def __init__(self, like: T, wanted: bool) -> None:
        leaves, self.treedef = jtu.tree_flatten(like)
        self.dtypes = [x.dtype for x in leaves]
        # In `shard_map`, `aux` may differ between devices where the rest does not, and so must
        # not share an array with it.
        wanted = wanted and not jax.sharding.get_abstract_mesh().manual_axes
        by_dtype: dict[str, list[int]] = {}
        for i, x in enumerate(leaves):
            if wanted and x.ndim == 0 and x.dtype.name in ("bool", "int32", "float32", "float64"):
                by_dtype.setdefault("int32" if x.dtype == bool else x.dtype.name, []).append(i)
        size = cost_model().solver.packed_scalars
        self.groups = [
            (dtype, indices[start : start + size])
            for dtype, indices in by_dtype.items()
            for start in range(0, len(indices), size)
        ]

    def pack(self, tree: T) -> tuple[list[Array], T]:
        """The arrays of scalars, and `tree` with `None` in their places."""
        leaves, arrays = jtu.tree_leaves(tree), []
        for dtype, indices in self.groups:
            arrays.append(jnp.stack([jnp.asarray(leaves[i], dtype) for i in indices]))
            for i in indices:
                leaves[i] = None
        return arrays, self.treedef.unflatten(leaves)

    def unpack(self, arrays: Sequence[Array], rest: T) -> T:
        leaves = self.treedef.flatten_up_to(rest)
        for (_, indices), array in zip(self.groups, arrays):
            for j, i in enumerate(indices):
                leaves[i] = array[j].astype(self.dtypes[i])
        return self.treedef.unflatten(leaves)
