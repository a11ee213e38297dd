"""Validates `rtol` and `atol`, and applies them as Optimistix does."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jaxtyping import ArrayLike

from .. import _jax
from .._arguments.checks import describe
from .._arguments.trees import is_array
from .._frontend.vectors import Vector, from_vector
from .._jax import Array, Flag


def checked_tolerance(name: str, value: Any) -> ArrayLike | None:
    """Returns `value` as a NumPy scalar, which is traced, so that a new value compiles nothing."""
    if value is None:
        return None
    real_scalar = is_array(value) and not value.ndim and not jnp.iscomplexobj(value)
    if not (type(value) in (int, float) or real_scalar):
        raise TypeError(f"`{name}` must be a real scalar or `None`, not {describe(value)}.")
    if _jax.is_traced(value):
        return value
    if not float(value) >= 0:
        raise ValueError(f"`{name}` must be at least 0, not {value}.")
    return np.float64(value)


def relative_change(after: Array, before: Array, rtol: Any, atol: Any) -> Array:
    """Returns the change in multiples of `atol + rtol * |before|`. `None` counts as zero."""
    dtype = jnp.finfo(after.dtype).dtype
    rtol, atol = (jnp.asarray(0 if x is None else x).astype(dtype) for x in (rtol, atol))
    change = jnp.abs(after - before)
    return jnp.where(change == 0, 0, change / (atol + rtol * jnp.abs(before)))


def is_close(
    like: Any, after: Vector, before: Vector, rtol: Any, atol: Any, norm: Callable[[Any], Array]
) -> Flag:
    """Whether the change is within the tolerances. `norm` gets a PyTree like `like`."""
    trees = (eqx.filter(from_vector(like, x), eqx.is_inexact_array) for x in (after, before))
    with jax.numpy_dtype_promotion("standard"):
        return norm(jtu.tree_map(lambda a, b: relative_change(a, b, rtol, atol), *trees)) < 1
