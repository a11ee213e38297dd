"""Data as users hold it: pandas objects, and NumPy integers that need all of their 64 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import treeloops as tl

from ..helpers import assert_close

# Microseconds that are still sorted once they are cut to 32 bits, so no other check notices.
STAMPS = 1_714_557_600 * 10**6 + np.array([0, 60, 4380]) * 10**6


def misfit(y, times):
    count = lambda window: window[1].sum(dtype=float)
    return y - tl.sliding_window_map(count, jnp.ones(3), window=4, times=times, duration=3 * 10**8)


TAKERS = {
    "args": lambda t: tl.least_squares(misfit, tl.LevenbergMarquardt(), jnp.zeros(3), t).value,
    "xs": lambda t: tl.scan(lambda _, x: (None, x), None, t)[1],
    "carry": lambda t: tl.fori_loop(0, 2, lambda _, x: x + 1, {"t": t[0]}),
    "windows": lambda t: tl.sliding_window_map(jnp.max, t, window=2),
    "series": lambda t: tl.sliding_window_map(jnp.max, pd.Series(t), window=2),
    "under jit": lambda t: jax.jit(lambda: tl.scan(lambda _, x: (None, x), None, t)[1])(),
}


@pytest.mark.parametrize("name", TAKERS)
def test_integers_are_never_cut_to_32_bits(name):
    with jax.enable_x64(False), pytest.raises(ValueError, match="1714557600000000.*int32"):
        TAKERS[name](STAMPS)


def test_integers_that_fit_are_taken():
    assert_close(TAKERS["args"](STAMPS), np.array([1.0, 2, 1]))
    with jax.enable_x64(False):
        ends = np.array([-(2**31), 2**31 - 1])
        assert TAKERS["xs"](ends).tolist() == ends.tolist()
        assert TAKERS["xs"](ends[:0]).shape == (0,)


def test_a_series_or_a_frame_is_scanned_like_its_array():
    series = pd.Series([3.0, 1, 2], pd.to_datetime(["10:00", "10:04", "10:30"], format="%H:%M"))
    frame = pd.DataFrame({"a": series, "b": 2 * series})
    total = lambda _, x: (None, x[0] + x[1].sum())
    assert tl.scan(total, None, (jnp.zeros(3), frame))[1].tolist() == [9, 3, 6]
    sums = tl.scan_while(lambda _: True, total, None, (jnp.zeros(3), series))[1]
    assert sums.to_arrays().tolist() == [3, 1, 2]
    by_time = {"window": 2, "times": series.index, "duration": pd.Timedelta("10min")}
    sums = tl.sliding_window_map(lambda w: w[0].sum(), series, **by_time)
    assert sums.tolist() == series.rolling("10min").sum().tolist()
    buffer = tl.Buffer.from_arrays(series, 2).extend(series, length=1)
    assert buffer.to_arrays().tolist() == [3, 1, 3]


def test_dates_have_no_windows():
    with pytest.raises(TypeError, match="seconds since"):
        tl.sliding_windows(pd.date_range("2024-05-01", periods=3), 2)
