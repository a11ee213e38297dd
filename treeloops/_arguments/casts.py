"""Checking whether a value survives a cast that its dtype alone does not make safe.

A user's value is cast where it must take a given dtype, such as an entry of a Buffer or a bound of
`fori_loop`. `is_mangled` takes the value and that dtype, and returns a flag on which the caller can
raise. A cast *mangles* a value if it overflows, or drops a fraction or an imaginary part.
"""

from collections.abc import Iterable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from .. import _jax
from .._jax import Flag
from .trees import is_array


def _range(dtype: np.dtype) -> tuple[int, int]:
    """Returns the lowest and the highest value of `dtype`."""
    if dtype == np.bool_:
        return 0, 1
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    # A float's range is judged by its exponent alone. So `bfloat16` counts as holding every
    # `float32`, from which it differs only by rounding.
    return -(2 ** int(jnp.finfo(dtype).maxexp)), 2 ** int(jnp.finfo(dtype).maxexp)


def _is_complex(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def _is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def numpy_for(*values: object) -> Any:
    """Returns `jax.numpy` if any of `values` is traced, or else NumPy.

    NumPy has 64 bits, and keeps the answer for concrete values concrete, even under `jit`.
    """
    return jnp if any(map(_jax.is_traced, values)) else np


def is_mangled(x: ArrayLike, dtype: np.dtype, rows: Any = None) -> Flag:
    """Whether a cast to `dtype` would change any entry of `x`, other than by rounding to a float.

    If `rows` is given, only that many leading rows count. The flag is concrete if its operands are,
    or if the two dtypes alone decide the answer.
    """
    # A Python integer may be too large for any array, so it is compared in Python.
    if type(x) is int and not _is_inexact(dtype):
        return cast(Flag, np.bool_(not _range(dtype)[0] <= x <= _range(dtype)[1]))
    flags = _is_mangled(x if is_array(x) else np.asarray(float(x) if type(x) is int else x), dtype)
    if rows is not None and (_jax.is_traced(flags) or flags.any()):
        xp = numpy_for(flags, rows)
        flags = flags.any(tuple(range(1, flags.ndim)))
        flags = flags & (xp.arange(flags.shape[0], dtype="int32") < xp.asarray(rows, "int32"))
    return flags.any()


def _is_mangled(x: Any, dtype: np.dtype) -> Any:
    """Flags each mangled entry of an array, or returns one false flag if the dtypes allow none."""
    if x.dtype == dtype:
        return np.False_
    (source_low, source_high), (low, high) = _range(x.dtype), _range(dtype)
    # The kinds are ordered as integer, float, complex, and each kind holds the kinds before it.
    holds_kind = _is_complex(dtype) >= _is_complex(x.dtype) and _is_inexact(dtype) >= _is_inexact(
        x.dtype
    )
    if holds_kind and low <= source_low and source_high <= high:
        return np.False_
    # NumPy keeps the answer for a concrete array concrete, even under `jit`.
    xp, x = (jnp, x) if _jax.is_traced(x) else (np, np.asarray(x))
    if _is_complex(x.dtype):
        imaginary = _is_mangled(x.imag, dtype) if _is_complex(dtype) else x.imag != 0
        return _is_mangled(x.real, dtype) | imaginary
    with np.errstate(all="ignore"):
        if _is_inexact(dtype):
            # A cast to a float may round, so it fails only if it makes or loses an infinity or NaN.
            narrow = x.astype(dtype)
            return (xp.isfinite(x) != xp.isfinite(narrow)) | (xp.isnan(x) != xp.isnan(narrow))
        if not _is_inexact(x.dtype):
            # Both dtypes are integers. The limits are clipped so that the dtype of `x` holds them.
            low, high = (
                np.asarray(end, x.dtype) for end in (max(low, source_low), min(high, source_high))
            )
            return (x < low) | (x > high)
        # A float survives a cast to an integer if it is whole and in range. `high + 1` is a power
        # of two, and so is exact as a float where `high` might not be.
        wide = x.astype(np.float32) if x.dtype.itemsize < 4 else x
        return ~((wide >= float(low)) & (wide < float(high + 1)) & (wide == xp.round(wide)))


def check_not_cut(arrays: Iterable[object]) -> None:
    """Raises for a NumPy integer that JAX would silently cut to 32 bits, such as a timestamp."""
    for x in arrays:
        if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu":
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            if (cut := np.extract(_is_mangled(x, dtype), x)).size:
                raise ValueError(
                    f"An argument holds the integer {cut[0]}, which JAX would cut to {dtype}. "
                    "Subtract an offset, convert to a coarser unit, or enable `jax_enable_x64`. "
                    "The `times` of windows stay exact if your function closes over them."
                )
