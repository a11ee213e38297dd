"""Windows along several axes, by time and over a Buffer, against NumPy and pandas."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import treeloops as tl

from ..helpers import assert_close, large_ops_in_loops

MODES = "constant", "edge", "reflect", "wrap"
whole = lambda window: window


@pytest.mark.parametrize("mode", MODES)
def test_several_axes_in_each_mode(mode):
    x = np.random.default_rng(0).normal(size=(4, 2, 5))
    how = {"window": (3, 2), "axis": (-1, 0), "stride": (2, 1), "dilation": (1, 2), "mode": mode}
    fn = lambda x: tl.sliding_window_map(whole, x, padding=((7, 1), "same"), **how)
    by_numpy = lambda x: sliding_window_view(np.pad(x, ((1, 1), (0, 0), (7, 1)), mode), (3, 2, 3))
    expected = lambda x: by_numpy(x)[:, 0, ::2, ::2].swapaxes(0, 1)
    got, pull = jax.vjp(fn, x)
    assert_close(got, expected(x))
    # The windows are linear in `x`, so the gradient is their adjoint.
    other = np.cos(9 * x)
    assert_close(np.vdot(pull(got)[0], other), np.vdot(got, expected(other)))
    scanned = tl.sliding_window_scan(lambda n, w: (n + 1, n), 0, x, padding="same", **how)[1]
    assert scanned.tolist() == np.arange(12).reshape(3, 4).tolist()


def test_an_image_smaller_than_its_window_has_no_windows():
    assert tl.sliding_window_map(jnp.sum, np.ones((5, 2)), window=3, axis=(0, 1)).shape == (3, 0)


@pytest.mark.parametrize("mode", MODES)
def test_windows_of_a_buffer_are_those_of_its_entries(mode):
    x, lengths = np.arange(1.0, 8), [0, 1, 2, 7]
    fill = {"fill_value": -1.0} if mode == "constant" else {}
    how = {"window": 3, "stride": 2, "dilation": 2, "padding": (4, 3), "mode": mode, **fill}
    lane = lambda x, n: tl.sliding_window_map(whole, tl.Buffer.from_arrays(x, n), **how)
    batch = lambda x: jax.vmap(lane, (None, 0))(x, np.array(lengths))
    got, slope, expected_slope = batch(x), jax.grad(lambda x: batch(x).data.sum())(x), np.zeros(7)
    assert got.length[0] == 0
    for i, n in list(enumerate(lengths))[1:]:
        padded = np.pad(x[:n], (4, 3), mode, **({"constant_values": -1} if fill else {}))
        expected = sliding_window_view(padded, 5)[::2, ::2]
        assert_close(got.data[i, : got.length[i]], expected)
        expected_slope += (expected.reshape(-1, 1) == x).sum(0)
    assert_close(slope, expected_slope)


def test_reading_all_entries_by_blocks_costs_no_step_the_capacity():
    def decode(w):
        def step(cache):
            blocks = tl.sliding_windows(cache, 4, stride=4, padding=(0, 3))
            total = tl.scan(lambda s, rows: (s + jnp.sin(rows).sum(0), None), 0 * w, blocks)[0]
            return cache.append(w * jnp.cos(total))

        start = tl.Buffer.empty(w, 4096)
        return tl.bounded_while_loop(lambda c: c.length < 9, step, start, max_steps=16)[-1].sum()

    def by_hand(w):
        rows = []
        for _ in range(9):
            rows.append(w * jnp.cos(sum(map(jnp.sin, rows), 0 * w)))
        return rows[-1].sum()

    w = jnp.linspace(0.1, 1, 64)
    assert_close(jax.grad(decode)(w), jax.grad(by_hand)(w))
    assert not large_ops_in_loops(jax.grad(decode), w, size=4096 * 64)


def _sums(times, duration, x=None, window=12):
    x = np.arange(1.0, len(times) + 1) if x is None else x
    total = lambda w: w[0].sum() + 1000 * w[1].sum().astype(w[0].dtype)
    return tl.sliding_window_map(total, x, window=window, times=times, duration=duration)


@pytest.mark.parametrize("kind", ["dates", "list", "nanoseconds", "traced", "floats"])
def test_windows_by_time_are_pandas(kind, single):
    offsets = np.cumsum(np.random.default_rng(0).integers(0, 6, 40))
    nanoseconds = 1_700_000_000 * 10**9 + offsets
    rolling = pd.Series(np.arange(1.0, 41), pd.to_datetime(nanoseconds)).rolling("10ns")
    got = {
        "dates": lambda: _sums(pd.to_datetime(nanoseconds, utc=True), pd.Timedelta("10ns")),
        "list": lambda: _sums(list(pd.to_datetime(nanoseconds)), np.timedelta64(10, "ns")),
        "nanoseconds": lambda: jax.jit(lambda: _sums(nanoseconds, 10))(),
        "traced": lambda: jax.jit(_sums)(offsets - 2**31, 9.5),
        "floats": lambda: jax.jit(_sums)(offsets / 4, 2.5),
    }[kind]()
    assert_close(got, (rolling.sum() + 1000 * rolling.count()).to_numpy())


def test_each_lane_may_have_its_own_times():
    times = np.array([[0, 1, 2], [0, 5, 5]])
    slopes = jax.vmap(jax.grad(lambda x, t: _sums(t, 2, x).sum()))(np.ones((2, 3)), times)
    assert slopes.tolist() == [[2, 2, 1], [1, 2, 1]]


@pytest.mark.parametrize("transform", [whole, jax.jit])
@pytest.mark.parametrize(
    "times, duration, message",
    [([0, 2, 1], 1, "sorted"), ([0, 0, 0], 1, "more than `window=2`"), ([0, 1, 2], 0, "positive")],
)
def test_bad_times_raise(transform, times, duration, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        transform(lambda t, d: _sums(t, d, window=2))(np.array(times), duration).block_until_ready()


def test_extend_needs_room_only_for_what_it_appends():
    def total(xs, n):
        step = lambda _, buf: buf.extend(xs, length=n)
        return tl.fori_loop(0, 2, step, tl.Buffer.empty(0.0, 4)).data.sum()

    xs = jnp.array([1, 2, np.nan, 4, 5])
    values, slopes = jax.vmap(jax.value_and_grad(total), (None, 0))(xs, jnp.arange(3))
    assert values.tolist() == [0, 2, 6] and slopes[2].tolist() == [2, 2, 0, 0, 0]
    for n, message in (3, "overflow"), (-1, "`length`"):
        with pytest.raises(RuntimeError, match=message):
            jax.jit(total)(xs, n).block_until_ready()


def test_extend_takes_a_buffer():
    part = tl.Buffer.from_arrays(jnp.arange(9.0), 2)
    both = jax.jit(lambda part: tl.Buffer.empty(0.0, 3).extend(part).extend(part, 1))(part)
    assert both.to_arrays().tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match="2 entries"):
        both.extend(part, 3)


def sizes(times, duration):
    how = {"window": 8, "times": times, "duration": duration}
    return tl.sliding_window_map(lambda w: w[1].sum(), jnp.ones(len(times)), **how)


@pytest.mark.parametrize(
    "times, duration",
    [
        (np.int32([0, 10**9, 2 * 10**9]), 5 * 10**9),
        (np.int32([-2 * 10**9, 0, 2 * 10**9]), 3 * 10**9),
        (np.float32([0, 3e9, 5e9, 6e9, 2e10]), 5 * 10**9),
        (np.int32([0, 20_000_000, 20_000_001, 20_000_002]), 20_000_001.0),
        (np.float32(4e6) + np.float32([0, 1, 1, 2, 3, 5]), 2.0),
        (np.float32(4e6) + np.float32([0, 1, 1, 2, 3, 5]), 2.5),
    ],
)
def test_a_duration_keeps_its_digits_in_32_bits(times, duration):
    exact = times.tolist()
    expected = [sum(t - s < duration for s in exact[: i + 1]) for i, t in enumerate(exact)]
    with jax.enable_x64(False):
        assert sizes(times, duration).tolist() == expected
        assert jax.jit(lambda times: sizes(times, duration))(times).tolist() == expected


@pytest.mark.parametrize("gap", [10.0, 100.0, 6000.0])
def test_a_duration_that_is_lost_in_rounding_is_an_error(gap, single):
    seconds = 1.7e9 + gap * np.arange(6)
    assert sizes(seconds, 1.5 * gap).tolist() == [1, 2, 2, 2, 2, 2]
    with pytest.raises(Exception, match="lost in the rounding"):
        jax.jit(lambda times: sizes(times, 1.5 * gap))(seconds).block_until_ready()


@pytest.mark.parametrize("start", [0, -7, 3600])
def test_a_decimal_time_on_the_edge_is_outside_its_window(start, single):
    traced = jax.jit(sizes)
    for times in start + np.arange(200) / 10, np.linspace(start, start + 19.9, 200):
        for entries in 1, 2, 3, 7:
            expected = np.minimum(np.arange(1, 201), entries).tolist()
            assert sizes(times, entries / 10).tolist() == expected
            assert traced(times, entries / 10).tolist() == expected


def test_times_that_lose_nothing_take_a_traced_duration():
    with jax.enable_x64(False):
        assert jax.jit(lambda d: sizes(2**40 + np.array([0, 3, 5]), d))(3).tolist() == [1, 1, 2]
    months = np.array(["2024-01", "2024-02", "2024-04"], "M8[M]")
    assert sizes(months, np.timedelta64(40, "D")).tolist() == [1, 2, 1]
    assert sizes(months, np.timedelta64(2, "M")).tolist() == [1, 2, 1]
    with pytest.raises(TypeError, match="differ in length"):
        sizes(months.astype("M8[D]"), np.timedelta64(2, "M"))
    spans = [datetime.timedelta(seconds=s) for s in (0, 3, 5)]
    assert sizes(spans, spans[1]).tolist() == [1, 1, 2]


@pytest.mark.parametrize("on_overflow", ["raise", "drop"])
def test_rows_past_the_length_may_hold_anything(on_overflow):
    empty = tl.Buffer.empty(jnp.uint8(0), 4, on_overflow=on_overflow)
    padded = lambda n: empty.extend(jnp.where(jnp.arange(3) < 2, 7, -1), length=n)
    for buffer in padded(2), jax.jit(padded)(2):
        assert buffer.to_arrays().tolist() == [7, 7] and not buffer.overflowed
    with pytest.raises(ValueError, match="cannot hold"):
        padded(3)
    with jax.enable_x64(False):
        wide = lambda n: tl.Buffer.from_arrays(np.array([1, 2, 2**62]), n, on_overflow=on_overflow)
        assert wide(2).data.tolist() == jax.jit(wide)(2).data.tolist() == [1, 2, 0]
    assert len(tl.Buffer.empty(0.0, 300).extend(jnp.ones(260), length=jnp.uint8(100))) == 100


def test_keys_are_padded():
    keys = jax.random.split(jax.random.key(0), 3)
    last = tl.sliding_window_map(lambda w: w[-1], keys, window=2, padding="causal")
    assert jnp.all(last == keys)


@pytest.mark.parametrize("mode", MODES)
def test_symbolic_sizes(mode):
    how = {"window": 3, "axis": (0, 1), "padding": "same", "mode": mode}
    fn = jax.jit(lambda x: tl.sliding_window_map(jnp.sum, x, **how))
    x = np.arange(20.0).reshape(4, 5)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, m"), x.dtype)
    expected = sliding_window_view(np.pad(x, 1, mode), (3, 3)).sum((2, 3))
    assert_close(jax.export.export(fn)(shape).call(x), expected)


def test_a_batch_of_views_is_refused():
    view = lambda n: tl.sliding_windows(tl.Buffer.from_arrays(jnp.ones(5), n), 2)
    with pytest.raises(ValueError, match="jax.vmap"):
        tl.scan(lambda c, w: (c, w.sum()), 0, jax.vmap(view)(jnp.array([2, 3])))
