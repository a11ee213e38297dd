"""Separating the arrays in a user's PyTree, which are traced, from the leaves that stay static.

A user's carry or arguments may hold functions, strings and other objects that JAX cannot trace.
`split_arrays` takes such a PyTree, and returns its arrays and a `Skeleton` that holds all the rest.
`Skeleton.fill` puts the two together again.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeGuard, TypeVar

import equinox as eqx
import jax
import jax.tree_util as jtu
import numpy as np
from jax import lax

from .._jax import Array, PyTreeDef

T = TypeVar("T")

SCALARS = (bool, int, float, complex)


def is_module(x: object) -> bool:
    return isinstance(x, eqx.Module)


def is_array(x: object) -> TypeGuard[Array]:
    """Whether `x` is a JAX array, or a NumPy array or scalar that JAX accepts.

    Unlike `eqx.is_array`, this is false for NumPy arrays of strings, dates and objects.
    """
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSUMm"
    return isinstance(x, jax.Array)


def is_series(x: object) -> bool:
    """Whether `x` is a pandas Series, DataFrame or Index. pandas is not a dependency."""
    return hasattr(x, "to_numpy")


def without_pandas(tree: T) -> T:
    """Returns `tree` with a NumPy array in place of each pandas object outside its Modules."""
    if not any(map(is_series, jtu.tree_leaves(tree))):
        return tree
    return jtu.tree_map(lambda x: x.to_numpy() if is_series(x) else x, tree, is_leaf=is_module)


def stop_gradient(tree: T) -> T:
    """Applies `lax.stop_gradient` to the arrays in `tree`, and leaves the other leaves alone."""
    arrays, rest = eqx.partition(tree, is_array)
    return eqx.combine(lax.stop_gradient(arrays), rest)


@dataclasses.dataclass(frozen=True)
class Traced:
    """Wraps a Python scalar that `split_arrays` is to treat as an array, so that it is traced."""

    value: bool | int | float | complex


def trace_scalars(tree: Any, types: tuple[type, ...] = SCALARS) -> Any:
    """Returns `tree` with each Python scalar of one of `types` wrapped in `Traced`.

    The scalars inside an Equinox Module stay static, because the Module's code may branch on them.
    A solver leaves `int` and `bool` out of `types`, because its `args` may hold shapes and options.
    """

    def mark(x: object) -> object:
        return Traced(x) if isinstance(x, SCALARS) and _kind(x) in types else x

    return jtu.tree_map(mark, tree, is_leaf=is_module)


def _kind(x: object) -> type:
    """Returns the first of `SCALARS` that `x` is an instance of, so a `bool` is not an `int`."""
    return next(kind for kind in SCALARS if isinstance(x, kind))


@jtu.register_static
@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A PyTree without its arrays.

    Unlike the static half of `eqx.partition` it can be returned from `jit`, and it is hashable
    whenever its leaves are.
    """

    treedef: PyTreeDef
    # One item for each leaf: `None` for an array, and otherwise the leaf and its type. The type
    # keeps skeletons apart that would compare equal, since `1 == 1.0 == True`.
    leaves: tuple

    def fill(self, arrays: Iterable[object]) -> Any:
        """Rebuilds the PyTree, with `arrays` in the places of its arrays, in order."""
        arrays = iter(arrays)
        leaves = [next(arrays) if x is None else x[0] for x in self.leaves]
        return self.treedef.unflatten(leaves)


def split_arrays(tree: Any) -> tuple[list[Array], Skeleton]:
    """Returns the arrays and `Traced` scalars of `tree`, and a skeleton that holds the rest."""
    leaves, treedef = jtu.tree_flatten(tree)
    arrays, rest = [], []
    for x in leaves:
        if isinstance(x, Traced) or is_array(x):
            arrays.append(x.value if isinstance(x, Traced) else x)
            rest.append(None)
        else:
            rest.append((x, type(x)))
    return arrays, Skeleton(treedef, tuple(rest))
