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
from ._arguments.casts import numpy_for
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
_LOST = (
    "`duration` is lost in the rounding of `times`. Count the times from the first one, before "
    "they become a JAX array, or pass integers or dates."
)

# A floating-point time within so many units in the last place of a window's edge is on that edge.
_EDGE_ULPS = 2
# That margin may be at most this share of the duration. The second share is for times so large that
# even whole numbers are rounded, as are seconds since 1970 in `float32`.
_MOST_BLUR = 1 / 16
_MOST_COARSE_BLUR = 1e-3
# Among exact whole numbers the margin is at most this, so that it never reaches the next one.
_MOST_WHOLE_BLUR = 1 / 16


def _in_numpy(x: Any) -> Any:
    """Converts a pandas date or time span by its own method, which keeps its nanoseconds."""
    return x.to_numpy() if is_series(x) else x


def _as_counts(times: np.ndarray, duration: Any) -> tuple[np.ndarray, Any]:
    """Returns dates or time spans, and the `duration`, as integers in one unit."""
    if not isinstance(duration, datetime.timedelta | np.timedelta64):
        raise TypeError(
            "`times` are dates, so `duration` must be a time span, such as "
            f"`np.timedelta64(10, 's')` or `pd.Timedelta('10s')`, not {describe(duration)}."
        )
    duration = np.timedelta64(_in_numpy(duration))
    if np.isnat(times).any():
        raise ValueError(_UNSORTED)
    in_months = [np.datetime_data(x.dtype)[0] in ("M", "Y") for x in (times, duration)]
    if in_months == [False, True]:
        raise TypeError("Months and years differ in length, so give `duration` in days.")
    if in_months == [True, False] and times.dtype.kind == "M":
        times = times.astype("M8[D]")
    offsets = times - times[:1]
    unit = np.result_type(offsets, duration)
    return offsets.astype(unit).astype(np.int64), duration.astype(unit).astype(np.int64)


def _as_numbers(times: Any, duration: Any) -> tuple[Any, Any]:
    """Returns the times as an array and the duration as a scalar, with dates as integers."""
    if not _jax.is_traced(times):
        # The `base` of a pandas dtype with a time zone is that of plain dates, in UTC.
        times = np.asarray(times, getattr(getattr(times, "dtype", None), "base", None))
        for kind, convert in (datetime.date, np.datetime64), (datetime.timedelta, np.timedelta64):
            if times.dtype == object and all(isinstance(x, kind) for x in times.flat):
                times = np.array([convert(_in_numpy(x)) for x in times.flat])
    if times.dtype.kind in "mM":
        return _as_counts(times, duration)
    given, duration = duration, duration if _jax.is_traced(duration) else np.asarray(duration)
    if times.dtype.kind not in "iuf" or duration.dtype.kind not in "iuf" or duration.ndim:
        raise TypeError(
            "`times` and `duration` must be real numbers and a real scalar, or dates and a time "
            f"span, not {describe(times)} and {describe(given)}."
        )
    return times, duration


def _by_floats(times: Any, duration: Any) -> tuple[Any, Any]:
    """Returns the first entry of each window, and whether rounding has lost the `duration`.

    An entry within rounding of a window's edge is on it, and so outside the window. That is what
    decimal times such as 0.2 and 0.3 intend for a duration of 0.1.
    """
    xp = numpy_for(times, duration)
    duration_eps = float(jnp.finfo(duration.dtype if duration.dtype.kind == "f" else float).eps)
    duration = duration.astype(times.dtype)
    # A time near zero may have been computed from the first time, and has that one's rounding.
    spacing = xp.spacing(xp.maximum(xp.abs(times), xp.abs(times[:1])))
    blur = _EDGE_ULPS * spacing + duration_eps * duration
    # Whole numbers are exact, as long as the dtype could have held a fraction beside them.
    is_exact = xp.all((times == xp.round(times)) & (spacing < 1))
    is_lost = blur > xp.where(spacing < 1, _MOST_BLUR * duration, _MOST_COARSE_BLUR * duration)
    edge = times - (duration - xp.where(is_exact, xp.minimum(blur, _MOST_WHOLE_BLUR), blur))
    return xp.searchsorted(times, edge, "right"), xp.any((is_lost & ~is_exact) | (edge >= times))


def _by_integers(times: Any, duration: Any) -> tuple[Any, Any]:
    """Like `_by_floats`, for times whose differences are exact."""
    # Offsets from the first time are exact as unsigned integers, even where a signed one overflows.
    unsigned = np.dtype(f"uint{8 * times.dtype.itemsize}")
    offsets, xp = (times - times[:1]).astype(unsigned), numpy_for(duration)
    duration = xp.ceil(duration) if duration.dtype.kind == "f" else duration
    kind = np.finfo if duration.dtype.kind == "f" else np.iinfo
    most = np.asarray(min(np.iinfo(unsigned).max, kind(duration.dtype).max)).astype(duration.dtype)
    is_short, duration = duration <= most, xp.minimum(duration, most).astype(unsigned)
    xp = numpy_for(times, duration)
    later = xp.searchsorted(offsets, offsets - duration, "right")
    return xp.where(is_short & (offsets >= duration), later, 0), np.False_


def _narrowed(times: np.ndarray) -> np.ndarray:
    """Returns concrete `times` in a dtype that JAX has, counted from the first if they must be."""
    dtype = jnp.result_type(times)
    for shifted in times, times - times[:1]:
        if np.array_equal(shifted.astype(dtype), shifted, equal_nan=True):
            return shifted.astype(dtype)
    raise TypeError(
        f"With a traced `duration`, these {times.dtype} `times` would lose digits. Pass a "
        f"concrete `duration`, cast the times to {dtype} yourself, or enable `jax_enable_x64`."
    )


def entries_within(times: Any, duration: Any, length: Size, window: int) -> Array:
    """Counts, for each entry, the entries up to it that are less than `duration` older.

    It raises if there are more than `window`, or if the times are not sorted.
    """
    if times is None or duration is None:
        raise TypeError("`times` and `duration` must be given together.")
    times, duration = _as_numbers(times, duration)
    if times.shape != (length,):
        raise ValueError(f"`times` must have the shape ({length},) of `xs`, not {times.shape}.")
    if _jax.is_traced(duration) and not _jax.is_traced(times):
        times = _narrowed(times)
    times, duration = (lax.stop_gradient(x) if _jax.is_traced(x) else x for x in (times, duration))
    first, is_lost = (_by_floats if times.dtype.kind == "f" else _by_integers)(times, duration)
    xp, is_traced = numpy_for(first), _jax.is_traced(first)
    counts = xp.arange(1, length + 1, dtype="int32") - first.astype("int32")
    cure = "Raise `window`." if is_traced else f"Raise `window` to {counts.max(initial=0)}."
    problems = {
        _UNSORTED: xp.any(times[1:] < times[:-1]) | xp.any(times != times),
        _NOT_POSITIVE: ~(duration > 0),
        _LOST: is_lost,
        f"A window of this `duration` holds more than `window={window}` entries. {cure}": (
            xp.any(counts > window)
        ),
    }
    for message, happened in problems.items():
        if not _jax.is_traced(happened) and happened:
            raise ValueError(message)
    return gate(check_all([Failure(x, Error(message)) for message, x in problems.items()]), counts)
