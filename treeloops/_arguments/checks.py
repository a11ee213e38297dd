"""Validating plain arguments, and the wording that error messages share.

The public functions pass their integers, predicates and callables through here. A check returns the
argument in the form that the package uses, or raises an error that names the argument and the fix.

A *static* integer is one that is known when a function is traced. Under `jax.export` it may be a
symbolic size, and a *fixed* integer is a static integer that is not symbolic.
"""

import operator
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jaxtyping import Bool

from .. import _jax
from .._jax import Array, Aval, PyTreeDef, Size
from .trees import SCALARS, is_array

# Steps and rows are counted in `int32`.
MAX_COUNT = 2**31 - 1


def describe(x: object) -> str:
    """Returns a short text for `x` in a message: an array's type, or else a class and a `repr`."""
    shape, dtype = getattr(x, "shape", None), getattr(x, "dtype", None)
    if shape is not None and dtype is not None:
        array = f"{dtype}[{','.join(map(str, shape))}]"
        return f"Ref of {array}" if _jax.is_ref(x) else array
    text = repr(x)
    return f"{type(x).__name__} {text if len(text) < 60 else text[:57] + '...'}"


def leaf_name(root: str, path: tuple) -> str:
    """Returns the name of a leaf in a message, such as `carry.x[0]`, from its key `path`.

    `root` is the name of the whole PyTree. A Buffer's private field is shown by its public name.
    """
    return f"`{root}{jtu.keystr(path)}`".replace("._data", ".data")


def named_leaves(root: str, tree: Any) -> tuple[list[str], list[Any], PyTreeDef]:
    """Returns the name of each leaf of `tree`, the leaves, and the structure.

    The structure comes from a flatten without keys, because a PyTree class may give another
    structure when it is flattened with keys.
    """
    leaves, treedef = jtu.tree_flatten(tree)
    return [leaf_name(root, path) for path, _ in jtu.tree_leaves_with_path(tree)], leaves, treedef


def static_int(name: str, value: object, minimum: int | None, most: int | None = None) -> Size:
    """Returns the argument `name` as a Python integer or a symbolic size, or raises.

    An integer must lie between `minimum` and `most` inclusive, where those are given.
    """
    if jax.export.is_symbolic_dim(cast(int, value)):
        return cast(Size, value)
    if _jax.is_traced(value):
        raise TypeError(
            f"`{name}` fixes the shape of the compiled program, so it must be a Python "
            f"or NumPy integer, but it is a traced {describe(value)}. Make it a static "
            "argument, and put any dynamic limit in `cond_fun`."
        )
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(cast(int, value))
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {describe(value)}.") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, not {number}.")
    check_limit(f"`{name}`", number, most)
    return number


def optional_int(name: str, value: object, minimum: int, most: int | None = None) -> Size | None:
    """Validates `value` like `static_int`, but lets `None` through."""
    return None if value is None else static_int(name, value, minimum, most)


def fixed_int(name: str, value: object, minimum: int, most: int | None = None) -> int:
    """Validates `value` like `static_int`, but also refuses a symbolic size."""
    number = static_int(name, value, minimum, most)
    if not isinstance(number, int):
        raise TypeError(f"`{name}` must be a fixed integer, not the symbolic size {number}.")
    return number


def checked_batch_size(value: object) -> int | None:
    return None if value is None else fixed_int("batch_size", value, 1)


def saturated(x: Any) -> Array:
    """Converts integers to `int32`, clipping those that do not fit.

    An index that is too large thus stays out of range, where a plain cast could wrap it into range.
    """
    if isinstance(x, int):
        x = max(min(x, MAX_COUNT), -MAX_COUNT - 1)
    elif x.dtype.itemsize >= 4 and x.dtype != jnp.int32:
        clip = jnp.clip if isinstance(x, jax.Array) else np.clip
        x = clip(x, max(jnp.iinfo(x.dtype).min, -MAX_COUNT - 1), MAX_COUNT)
    return jnp.asarray(x).astype(jnp.int32)


def int32_scalar(name: str, value: Any) -> Array:
    """Returns the argument `name` as `int32`. It must be an integer scalar, and may be traced."""
    if jax.export.is_symbolic_dim(value):
        return jnp.asarray(value, jnp.int32)
    integer = is_array(value) and jnp.issubdtype(value.dtype, jnp.integer)
    if not (type(value) is int or (integer and not value.ndim)):
        fix = " For a batch, use `jax.vmap`." if integer else ""
        raise TypeError(f"`{name}` must be an integer scalar, not {describe(value)}.{fix}")
    return saturated(value)


def check_limit(subject: str, size: Size | None, most: int | None) -> None:
    """Raises if `size` is a fixed integer above `most`. `subject` starts the message."""
    if most is not None and isinstance(size, int) and size > most:
        raise ValueError(f"{subject} must be at most {most}, not {size}.")


def check_callable(**functions: object) -> None:
    """Raises unless every argument is callable. The message names the argument by its keyword."""
    for name, fn in functions.items():
        if not callable(fn):
            raise TypeError(f"`{name}` must be callable, not {describe(fn)}.")


def predicate(value: object, subject: str = "`cond_fun` must return") -> Bool[Array, ""]:
    """Returns `value` as a boolean scalar array, or raises a message that starts with `subject`."""
    if is_array(value) or isinstance(value, SCALARS):
        array = jnp.asarray(value)
        if array.shape == () and array.dtype == jnp.bool_:
            return array
        fix = (
            "Reduce it with `jnp.any` or `jnp.all`, or use `jax.vmap` for separate lanes."
            if array.shape
            else "Compare it with something, as in `x > 0`."
        )
        raise TypeError(f"{subject} a boolean scalar, not {describe(array)}. {fix}")
    raise TypeError(f"{subject} a boolean scalar, not {describe(value)}.")


def structure_difference(root: str, expected: Any, got: Any) -> str:
    """Returns the lines of a message that says how the structures of two PyTrees differ."""
    before, after = (
        [leaf_name(root, path) for path, _ in jtu.tree_leaves_with_path(tree)]
        for tree in (expected, got)
    )
    lines = [f"  - {name} is missing" for name in before if name not in after]
    lines += [f"  + {name} is new" for name in after if name not in before]
    lines += [f"  expected {jtu.tree_structure(expected)}", f"  got      {jtu.tree_structure(got)}"]
    return "\n".join(lines)


def common_length(lengths: Mapping[str, Size], along: str) -> Size:
    """Returns the one length that all of `lengths` share, or raises.

    The keys name the things that were measured, and `along` names the axis, for the message.
    """
    (first, length), *others = lengths.items()
    for name, other in others:
        if other != length:
            raise ValueError(
                f"Lengths must agree along {along}, but {first} has length {length} and "
                f"{name} has length {other}."
            )
    return length


def promote(*types: Aval) -> np.dtype:
    """Returns the dtype to which `types` promote by the standard rules, even in strict mode."""
    with jax.numpy_dtype_promotion("standard"):
        # A weak type is passed as a Python scalar, which is how `result_type` knows that it is
        # weak.
        return jnp.result_type(*(t.dtype.type(0).item() if t.weak_type else t.dtype for t in types))
