"""Counting the entries in each window that is defined by a duration.

Timestamps are often 64-bit integers, which JAX would cut to 32 bits by default. So concrete times
are compared in NumPy, exactly, and only the counts go to the device.
"""

import datetime
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from . import _jax
from ._arguments.checks import describe
from ._arguments.trees import is_series
from ._ir.errors import Error, Failure, check_all, gate
from ._jax import Array, Size

_UNSORTED = (
    "`times` must be sorted from the earliest to the latest, and have no NaN. If they were sorted "
    "64-bit integers, JAX has cut them to 32 bits: keep them as a NumPy array, and not as an "
    "argument of a jitted function, or enable `jax_enable_x64`."
)
_NOT_POSITIVE = "`duration` must be positive."


def _in_numpy(x: Any) -> Any:
    """Converts a pandas date or time span by its own method, which keeps its nanoseconds."""
    return x.to_numpy() if is_series(x) else x


def _as_numbers(times: Any, duration: Any) -> tuple[Any, Any]:
    """Returns the times as an array and the duration as a scalar, with dates as integers."""
    if not _jax.is_traced(times):
        # The `base` of a pandas dtype with a time zone is that of plain dates, in UTC.
        times = np.asarray(times, getattr(getattr(times, "dtype", None), "base", None))
        if times.dtype == object and all(isinstance(x, datetime.date) for x in times.flat):
            times = np.array([np.datetime64(_in_numpy(x)) for x in times.flat])
    if times.dtype.kind in "mM":
        if not isinstance(duration, datetime.timedelta | np.timedelta64):
            raise TypeError(
                "`times` are dates, so `duration` must be a time span, such as "
                f"`np.timedelta64(10, 's')` or `pd.Timedelta('10s')`, not {describe(duration)}."
            )
        duration = np.timedelta64(_in_numpy(duration))
        if np.isnat(times).any():
            raise ValueError(_UNSORTED)
        offsets = times - times[:1]
        unit = np.result_type(offsets, duration)
        return offsets.astype(unit).astype(np.int64), duration.astype(unit).astype(np.int64)
    duration = duration if _jax.is_traced(duration) else np.asarray(duration)
    if times.dtype.kind not in "iuf" or duration.dtype.kind not in "iuf" or duration.ndim:
        raise TypeError(
            "`times` and `duration` must be real numbers and a real scalar, or dates and a time "
            f"span, not {describe(times)} and {describe(duration)}."
        )
    return times, duration


def _first_entries(times: Any, duration: Any, xp: Any) -> Any:
    """Returns the first entry of each window, by `xp`, which is NumPy or `jax.numpy`."""
    if times.dtype.kind == "f":
        return xp.searchsorted(times, times - xp.asarray(duration).astype(times.dtype), "right")
    # Offsets from the first time are exact as unsigned integers, even where a signed one overflows.
    unsigned = np.dtype(f"uint{8 * times.dtype.itemsize}")
    offsets = (times - times[:1]).astype(unsigned)
    duration = xp.ceil(duration) if duration.dtype.kind == "f" else duration
    kind = np.finfo if duration.dtype.kind == "f" else np.iinfo
    most = np.asarray(min(np.iinfo(unsigned).max, kind(duration.dtype).max)).astype(duration.dtype)
    is_short, duration = duration <= most, xp.minimum(duration, most).astype(unsigned)
    later = xp.searchsorted(offsets, offsets - duration, "right")
    return xp.where(is_short & (offsets >= duration), later, 0)


def entries_within(times: Any, duration: Any, length: Size, window: int) -> Array:
    """Counts, for each entry, the entries up to it that are less than `duration` older.

    It raises if there are more than `window`, or if the times are not sorted.
    """
    if times is None or duration is None:
        raise TypeError("`times` and `duration` must be given together.")
    times, duration = _as_numbers(times, duration)
    if times.shape != (length,):
        raise ValueError(f"`times` must have the shape ({length},) of `xs`, not {times.shape}.")
    is_traced = _jax.is_traced(times) or _jax.is_traced(duration)
    if is_traced and not _jax.is_traced(times) and times.itemsize > jnp.result_type(times).itemsize:
        raise TypeError(
            f"With a traced `duration`, these {times.dtype} `times` would lose digits. Pass a "
            "concrete `duration`, or enable `jax_enable_x64`."
        )
    xp = jnp if is_traced else np
    times, duration = lax.stop_gradient((times, duration)) if is_traced else (times, duration)
    counts = xp.arange(1, length + 1, dtype="int32")
    # An entry is in its own window, even if the duration is lost in the rounding of its time.
    counts = xp.maximum(counts - _first_entries(times, duration, xp).astype("int32"), 1)
    cure = "Raise `window`." if is_traced else f"Raise `window` to {counts.max(initial=0)}."
    problems = {
        _UNSORTED: xp.any(times[1:] < times[:-1]) | xp.any(times != times),
        _NOT_POSITIVE: ~(duration > 0),
        f"A window of this `duration` holds more than `window={window}` entries. {cure}": (
            xp.any(counts > window)
        ),
    }
    for message, happened in problems.items():
        if not _jax.is_traced(happened) and happened:
            raise ValueError(message)
    return gate(check_all([Failure(x, Error(message)) for message, x in problems.items()]), counts)
