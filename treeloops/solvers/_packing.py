"""Carrying a state's many scalars as a few short arrays.

For a small problem, the time goes into launching a kernel and a copy for each leaf of the
carry. On XLA's CPU runtime, packing them halves the time of a step.
"""

from typing import Any

import jax.numpy as jnp
import jax.tree_util as jtu

# XLA does not fuse a longer concatenation.
_GROUP = 8


class Packing:
    def __init__(self, like: Any, enabled: bool) -> None:
        leaves, self.treedef = jtu.tree_flatten(like)
        self.dtypes = [x.dtype for x in leaves]
        by_dtype: dict[Any, list[int]] = {}
        for i, x in enumerate(leaves):
            if enabled and x.ndim == 0 and x.dtype.name in ("bool", "int32", "float32", "float64"):
                by_dtype.setdefault("int32" if x.dtype == bool else x.dtype.name, []).append(i)
        self.groups = [
            (dtype, indices[start : start + _GROUP])
            for dtype, indices in by_dtype.items()
            for start in range(0, len(indices), _GROUP)
        ]

    def pack(self, tree: Any) -> tuple[list, list]:
        leaves, arrays = jtu.tree_leaves(tree), []
        for dtype, indices in self.groups:
            arrays.append(jnp.stack([jnp.asarray(leaves[i], dtype) for i in indices]))
            for i in indices:
                leaves[i] = None
        return arrays, leaves

    def unpack(self, packed: tuple[list, list]) -> Any:
        leaves = list(packed[1])
        for (_, indices), array in zip(self.groups, packed[0]):
            for j, i in enumerate(indices):
                leaves[i] = array[j].astype(self.dtypes[i])
        return self.treedef.unflatten(leaves)
