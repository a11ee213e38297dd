"""Reads `bounds` as people type them.

The input is the user's `bounds` and `y0`. The output is a lower and an upper bound for each leaf of
`y0`. Reading has two stages. `_sides` brings every spelling to the pair `(lower, upper)`, and
`_spread` then hands out each *side* of that pair to the leaves. Which spelling is meant is decided
by types and shapes alone, never by values, so that a program cannot change its meaning with its
data.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jaxtyping import ArrayLike

from ... import _jax
from ..._arguments.checks import describe, leaf_name
from ..._arguments.trees import is_array, is_series
from .start import is_inexact


def _is_scalar(x: object) -> bool:
    """Whether `x` is one bound: a number, or `None` for no bound."""
    return x is None or isinstance(x, int | float) or (is_array(x) and not x.ndim)


def _is_sequence(x: object) -> bool:
    return type(x) in (list, tuple) or (isinstance(x, np.ndarray) or is_array(x)) and x.ndim > 0


def _is_leaf(y: Any) -> bool:
    return jtu.all_leaves([y])


def _children(y: Any) -> list[tuple[Any, Any]]:
    """Returns the key and the value of each child of the PyTree node `y`."""
    children = jtu.tree_leaves_with_path(y, is_leaf=lambda x: x is not y)
    return [(path[0], child) for path, child in children]


def _name(key: Any) -> Any:
    """Returns the dictionary key, attribute name or index that a PyTree's `key` stands for."""
    return next(getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field))


def _named_parts(given: Mapping, y: Any, path: tuple) -> dict[Any, tuple[Any, tuple]]:
    """Returns each named part of `y` with its path, and checks that `given` names no others."""
    if is_series(y):
        parts = {label: (0.0, (*path, jtu.DictKey(label))) for label in y.index}
    else:
        children = [] if _is_leaf(y) else _children(y)
        parts = {_name(key): (child, (*path, key)) for key, child in children}
    if unknown := [name for name in given if name not in parts]:
        raise ValueError(
            f"`bounds` is not a PyTree prefix of `y0`: it names {unknown[0]!r}, but "
            f"{leaf_name('y0', path)} has {'only ' + str(list(parts)) if parts else 'no names'}."
        )
    return parts


def _flat_shape(y: Any) -> tuple | None:
    """Returns the shape of `y` if it is one array or a list of numbers, as in SciPy."""
    if _is_leaf(y):
        return np.shape(y)
    return (len(y),) if isinstance(y, list | tuple) and all(map(_is_scalar, y)) else None


def _is_pair_for_each_entry(bounds: Any, shape: tuple) -> bool:
    is_pair = lambda x: _is_sequence(x) and len(x) == 2 and all(map(_is_scalar, x))
    if len(bounds) != np.prod(shape):
        return False
    return bounds.shape[1:] == (2,) if is_array(bounds) else all(map(is_pair, bounds))


def _looks_like_pairs_for_leaves(bounds: Any, y: Any) -> bool:
    """Whether `bounds` is a list of two tuples, as in SciPy, for a `y` of two arrays."""
    is_pair = lambda x: type(x) is tuple and len(x) == 2
    is_list = type(bounds) is list and len(bounds) == 2 and all(map(is_pair, bounds))
    return is_list and isinstance(y, list | tuple) and len(y) == 2


def _ambiguous(bounds: Any, path: tuple) -> TypeError:
    shown = lambda x: "x" if _jax.is_traced(x) else x.item() if is_array(x) else x
    (a, b), (c, d) = ([shown(x) for x in pair] for pair in bounds)
    return TypeError(
        f"The bounds of {leaf_name('y0', path)} can be read in two ways, since it has two "
        "parameters. If they are a `(low, high)` pair for each parameter, as in SciPy, write "
        f"`([{a}, {c}], [{b}, {d}])`. If they are `(lower, upper)`, write `([{a}, {b}], [{c}, "
        f"{d}])`. A tuple of two lists or arrays always means `(lower, upper)`."
    )


def _sides(bounds: Any, y: Any, path: tuple) -> tuple[Any, Any]:
    """Returns any spelling of the `bounds` of `y` as `(lower, upper)`."""
    if bounds is None:
        return None, None
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        # SciPy's `Bounds` turns a scalar into an array of one entry.
        plain = lambda x: x[0] if is_array(x) and x.shape == (1,) else x
        return plain(bounds.lb), plain(bounds.ub)
    if isinstance(bounds, Mapping):
        parts = _named_parts(bounds, y, path)
        pairs = {name: _sides(value, *parts[name]) for name, value in bounds.items()}
        return {k: v[0] for k, v in pairs.items()}, {k: v[1] for k, v in pairs.items()}
    if isinstance(bounds, list | tuple) or _is_sequence(bounds):
        shape = _flat_shape(y)
        if shape is not None and _is_pair_for_each_entry(bounds, shape):
            if len(bounds) != 2:
                return _transposed(bounds, shape)
            if not isinstance(bounds, tuple) or tuple in map(type, bounds):
                raise _ambiguous(bounds, path)
        if _looks_like_pairs_for_leaves(bounds, y):
            raise TypeError(
                f"The bounds of {leaf_name('y0', path)} can be read in two ways: as a "
                "`(low, high)` pair for each of its two parts, or as `(lower, upper)`. Write "
                "`([low, low], [high, high])`, with an item for each part in each list."
            )
        if len(bounds) == 2:
            return bounds[0], bounds[1]
    raise TypeError(
        f"The bounds of {leaf_name('y0', path)} must be a pair `(lower, upper)`, a `(low, high)` "
        "pair for each entry, a dict of such bounds, or an object with `lb` and `ub`, not "
        f"{describe(bounds)}."
    )


def _transposed(pairs: Any, shape: tuple) -> tuple[Any, Any]:
    """Returns a `(low, high)` pair for each entry of an array of this shape as `(lower, upper)`."""
    sides = (pairs[:, 0], pairs[:, 1]) if is_array(pairs) else map(list, zip(*pairs))
    lower, upper = map(_as_array, ("`bounds`",) * 2, sides, (-np.inf, np.inf))
    return lower.reshape(shape), upper.reshape(shape)


def _spread(name: str, side: Any, y: Any, path: tuple) -> list:
    """Returns the bound that `side` gives to each leaf of `y`. `name` says which side it is."""
    if _is_scalar(side) or y is None:
        return [side] * len(jtu.tree_leaves(y))
    if is_series(side):
        # Labels are matched if `y` has any. Otherwise only the order counts.
        side = dict(side) if is_series(y) or isinstance(y, Mapping) else side.to_numpy()
    if isinstance(side, Mapping):
        parts = _named_parts(side, y, path)
        if is_series(y):
            return [[side.get(label) for label in parts]]
        return [b for key, part in parts.items() for b in _spread(name, side.get(key), *part)]
    if _is_leaf(y):
        return [side]
    children = _children(y)
    by_position = isinstance(y, list | tuple) and _is_sequence(side)
    if by_position and (not is_array(side) or _flat_shape(y) is not None):
        parts = list(side)
    elif _is_leaf(side):
        parts = [side] * len(children)
    else:
        parts = [child for _, child in _children(side)] if type(side) is type(y) else []
    if len(parts) != len(children):
        raise ValueError(
            f"The {name} bound is not a PyTree prefix of `y0`: it has {describe(side)} where "
            f"{leaf_name('y0', path)} is {describe(y)}."
        )
    pairs = zip(parts, children)
    return [b for part, (key, child) in pairs for b in _spread(name, part, child, (*path, key))]


def _as_array(subject: str, entries: Any, default: float) -> Any:
    """Returns a list of bounds as an array, with `default` in the place of `None`."""
    if is_array(entries):
        return entries
    entries = entries.tolist() if isinstance(entries, np.ndarray) else entries
    fill = lambda x: default if x is None else x
    filled = jtu.tree_map(fill, entries, is_leaf=lambda x: x is None)
    traced = any(map(_jax.is_traced, jtu.tree_leaves(filled)))
    try:
        return (jnp if traced else np).asarray(filled, float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{subject} is not a regular list of real numbers: {error}") from None


def _checked(name: str, bound: Any, default: float, path: tuple, y: Any) -> ArrayLike:
    """Returns the bound of the leaf `y` as an array. `default` stands for no bound."""
    if bound is None or not is_inexact(y):
        return np.float64(default)
    subject = f"The {name} bound of {leaf_name('y0', path)}"
    if isinstance(bound, list | tuple | np.ndarray):
        bound = _as_array(subject, bound, default)
    if not (is_array(bound) or isinstance(bound, int | float)) or jnp.iscomplexobj(bound):
        raise TypeError(f"{subject} must be a real number or array, not {describe(bound)}.")
    if jnp.iscomplexobj(y):
        raise TypeError(f"{subject} must be `None`, since complex numbers have no order.")
    shape, target = np.shape(bound), np.shape(y)
    if len(shape) > len(target) or any(a not in (1, b) for a, b in zip(shape[::-1], target[::-1])):
        raise ValueError(f"{subject} has shape {shape}, which does not broadcast to {target}.")
    if isinstance(bound, jax.Array):
        return bound
    # A bound that excludes zero must not round to zero.
    tiny = float(jnp.finfo(jnp.result_type(y)).tiny)
    bound, inward = np.asarray(bound, float), -np.sign(default)
    return np.where((inward * bound > 0) & (inward * bound < tiny), inward * tiny, bound)


def bounds_of_leaves(bounds: Any, typed: Any, y0: Any) -> tuple[list, list]:
    """Returns the lower bound of each leaf of `y0`, and the upper bound of each.

    `typed` is the start as the user typed it, which still has the labels of a Series, and `y0` is
    the start after `as_floats`. Bounds that are not traced are checked for being crossed.
    """
    leaves, sides = jtu.tree_leaves_with_path(y0), []
    for name, side, default in zip(
        ("lower", "upper"), _sides(bounds, typed, ()), (-np.inf, np.inf)
    ):
        values = _spread(name, side, typed, ())
        sides.append([_checked(name, v, default, *leaf) for v, leaf in zip(values, leaves)])
    for (path, _), lower, upper in zip(leaves, *sides):
        if not (_jax.is_traced(lower) or _jax.is_traced(upper)):
            lower, upper = np.asarray(lower), np.asarray(upper)
            if not np.all((lower <= upper) & (lower < np.inf) & (upper > -np.inf)):
                raise ValueError(
                    f"The bounds of {leaf_name('y0', path)} are crossed or NaN: every lower "
                    "bound must be at most its upper bound, and leave a finite point."
                )
    return sides[0], sides[1]
