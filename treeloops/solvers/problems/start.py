"""Reads `y0` as people type it.

Solvers change only floating-point leaves. `as_floats` converts the integers that can only have been
meant as starting values. Any other integer might be either a starting value or a constant, and
holding it fixed would report success for a parameter that was never fitted. So it is an error.
"""

import numbers
from typing import Any

import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np

from ..._arguments.checks import describe, leaf_name
from ..._arguments.trees import is_array, is_module, is_series
from ..._frontend.vectors import from_vector, is_parameter, to_vector


def _is_integer(x: object) -> bool:
    if is_array(x):
        return bool(jnp.issubdtype(x.dtype, jnp.integer))
    return isinstance(x, numbers.Integral) and not isinstance(x, bool)


def is_inexact(x: object) -> bool:
    """Whether `x` is a floating-point or complex array, or such a Python number."""
    return is_parameter(x) or isinstance(x, float | complex)


def _is_list_of_numbers(x: Any) -> bool:
    """Whether `x` is a list or a plain tuple, perhaps nested, that holds nothing but scalars."""
    is_number = lambda x: (_is_integer(x) or is_inexact(x)) and not np.ndim(x)
    return type(x) in (list, tuple) and all(is_number(v) or _is_list_of_numbers(v) for v in x)


def _as_float(x: Any) -> Any:
    if not _is_integer(x):
        return x
    return x.astype(float) if is_array(x) else float(x)


def as_floats(y0: Any) -> Any:
    """Returns `y0` with each Series as an array, and with the integers converted that are starts.

    Integers are starts if `y0` has no floats at all, or if they are in a list of numbers that has a
    float. A Module is left as it is.
    """
    if is_parameter(y0):
        return y0

    def converted(x: Any) -> Any:
        if is_series(x):
            array = x.to_numpy()
            return array if is_parameter(array) else array.astype(float)
        mixed = _is_list_of_numbers(x) and any(map(is_inexact, jtu.tree_leaves(x)))
        return jtu.tree_map(_as_float, x) if mixed else x

    y0 = jtu.tree_map(converted, y0, is_leaf=lambda x: is_module(x) or _is_list_of_numbers(x))
    floats = list(filter(is_inexact, jtu.tree_leaves(y0)))
    if not floats:
        return jtu.tree_map(_as_float, y0, is_leaf=is_module)
    for path, x in jtu.tree_leaves_with_path(y0, is_leaf=is_module):
        # If every float is an empty array, `parameters_of` has the better message.
        if _is_integer(x) and any(map(np.size, floats)):
            raise TypeError(
                f"{leaf_name('y0', path)} is an integer ({describe(x)}), but only floats are "
                "solved for. To solve for it, make it a float, as in `1.0` for `1`. To hold it "
                "fixed, pass it in `args`."
            )
    return y0


def parameters_of(y0: Any) -> Any:
    """Checks that `y0` has something to solve for, and returns it with no weakly typed array."""
    if not any(is_parameter(x) and x.size for x in jtu.tree_leaves(y0)):
        raise ValueError(
            "`y0` has nothing to optimise or solve for: it needs a floating-point array that is "
            "not empty, or a Python number outside any Module."
        )
    return from_vector(y0, to_vector(y0))
