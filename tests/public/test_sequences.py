"""Sequences whose length is traced, against Python's lists."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import treeloops as tl

from ..helpers import DIRECT, assert_close, each_lane, python_scan, slow, tight

VALUES = np.array([1.0, 2.0, 0.5, 3.0, 1.5, 2.5])


def padded(xs, n):
    return jnp.where(jnp.arange(len(xs)) < n, xs, jnp.nan)


def step(a):
    # Its derivative is not finite at the zeros past the length.
    return lambda x, row: (jnp.sin(x) + a * jnp.log(row), x * row)


def weighed(carry, ys):
    return carry + jnp.sum(ys * jnp.arange(1.0, len(ys) + 1))


def by_buffer(a, xs, n, **options):
    carry, ys = tl.scan(step(a), a, tl.Buffer.from_arrays(padded(xs, n), n), **options)
    return weighed(carry, ys.data)


def by_list(a, xs, n, reverse):
    return weighed(*python_scan(step(a), a, xs[:n], reverse)) if n else a


@pytest.mark.parametrize(
    "transform, reverse, options",
    [
        (jax.grad, True, {"adjoint": tight()}),
        slow(jax.grad, False, {"adjoint": DIRECT, "unroll": 2}),
        slow(jax.hessian, True, {}),
    ],
)
def test_a_scan_over_a_buffer(transform, reverse, options):
    fn = jax.jit(transform(lambda *args: by_buffer(*args, reverse=reverse, **options), (0, 1)))
    for n in 0, 4, 6:
        assert_close(fn(0.7, VALUES, n), transform(by_list, (0, 1))(0.7, VALUES, n, reverse))


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
def test_lanes_of_different_lengths(reverse):
    lengths = np.array([3, 0, 6])
    lanes = lambda a, xs: jax.vmap(lambda n: by_buffer(a, xs, n, reverse=reverse))(lengths)
    lists = lambda a, xs: each_lane(lambda n: by_list(a, xs, n, reverse), lengths)
    got, expected = (jax.jacrev(fn, (0, 1)) for fn in (lanes, lists))
    assert_close(jax.jit(got)(0.7, VALUES), expected(0.7, VALUES))


def test_outputs_keep_the_place_and_the_losses_of_their_inputs():
    xs = tl.Buffer.from_arrays({"n": np.array([1, 2, 3])}, 4, on_overflow="drop").truncate(2)
    total, ys = tl.scan(lambda s, x: (s + x["n"], s + x["n"]), 0, xs, reverse=True)
    assert total == 3 and ys.data.tolist() == [3, 2, 0] and ys.length == 2 and ys.overflowed


def test_a_batch_of_buffers_has_a_step_for_each_buffer():
    batch = jax.vmap(lambda n: tl.Buffer.from_arrays(VALUES, n))(jnp.array([2, 4]))
    assert tl.scan(lambda _, buf: (None, buf[-1]), None, batch)[1].tolist() == [2, 3]


@pytest.mark.parametrize("as_buffer", [False, True])
def test_scan_while_says_whether_xs_ran_out(as_buffer):
    xs = tl.Buffer.from_arrays(VALUES, 3) if as_buffer else VALUES[:3]
    add = lambda total, x: (total + x, x)
    run = jax.jit(lambda most: tl.scan_while(lambda s: s < most, add, 0.0, xs, with_info=True))
    for most, steps, ran_out in (0.0, 0, False), (2.0, 2, False), (3.2, 3, False), (9.0, 3, True):
        (total, ys), info = run(most)
        assert total == sum(VALUES[:steps]) and ys.length == steps
        assert (info.num_steps, info.max_steps_reached) == (steps, ran_out)


def test_truncating_is_slicing():
    buf = tl.Buffer.from_arrays(VALUES, 4)
    truncate = jax.jit(lambda n: buf.truncate(n))
    for n in -(2**40), -5, -1, 0, 2, 5, 2**32 + 1:
        kept, short = VALUES[:4][:n].tolist(), truncate(n)
        assert short.length == len(kept)
        assert jax.tree.leaves(short)[0].tolist() == kept + [0] * (6 - len(kept))


def test_a_length_past_the_rows_is_an_overflow():
    def local(n):
        body = lambda x, _: (x + tl.Buffer.from_arrays(VALUES, n)[-1], None)
        return tl.scan(body, 0.0, length=2)[0]

    make = jax.jit(lambda n: tl.Buffer.from_arrays(VALUES, n))
    assert make(-1).length == 0 and not make(6).overflowed and local(jnp.array(6)) == 5
    for use in make(7).to_arrays, lambda: tl.scan(lambda *x: x, 0.0, make(7)):
        with pytest.raises(RuntimeError, match="overflowed"):
            use()
    with pytest.raises(RuntimeError, match="overflowed"):
        jax.jit(local)(7)
    with pytest.raises(ValueError, match="6 rows of `xs`, not 7"):
        local(7)


def test_len_and_bool():
    empty = tl.Buffer.empty(0.0, 3)
    assert (len(empty), bool(empty)) == (0, False)
    assert (len(empty.append(0.0)), bool(empty.append(0.0))) == (1, True)
    with pytest.raises(TypeError, match="buf.length"):
        jax.jit(len)(empty)
    with pytest.raises(TypeError, match="buf.length > 0"):
        jax.jit(lambda buf: 1 if buf else 0)(empty)
    assert jax.tree.map(lambda _: None, empty) and jax.eval_shape(lambda: empty)


@pytest.mark.parametrize("window, least", [(4, 3), slow(5, 2)])
def test_a_centred_rolling_mean(window, least):
    series = np.array([1.0, np.nan, 3.0, 4.0, 5.0, np.nan, np.nan, 8.0])
    xs = {"value": np.nan_to_num(series), "gap": np.isnan(series)}

    def mean(w):
        seen = jnp.sum(~w["gap"]).astype(float)
        return jnp.where(seen >= least, w["value"].sum() / seen, jnp.nan)

    pad, fill = (window // 2, (window - 1) // 2), {"value": 0.0, "gap": True}
    got = tl.sliding_window_map(mean, xs, window=window, padding=pad, fill_value=fill)
    expected = pd.Series(series).rolling(window, center=True, min_periods=least).mean()
    np.testing.assert_allclose(got, expected)


def test_a_fill_value_is_a_prefix_and_has_a_gradient():
    def total(fill):
        xs = (VALUES[:3], 2 * VALUES[:3]), np.arange(3)
        view = tl.sliding_windows(xs, 2, stride=2, padding=(3, 0), fill_value=(fill, -1))
        _, ((a, b), c) = tl.scan(lambda _, w: (None, w), None, view)
        return a.sum() + b.sum(), c

    slope, c = jax.grad(total, has_aux=True)(0.5)
    assert slope == 6 and c.tolist() == [[-1, -1], [-1, 0], [1, 2]]


BUFFER = lambda: tl.Buffer.from_arrays(VALUES)
PAIR = lambda **options: tl.sliding_windows({"a": VALUES, "b": VALUES > 1}, 2, **options)


@pytest.mark.parametrize(
    "call, error, match",
    [
        (lambda: tl.Buffer.from_arrays(VALUES, 7), ValueError, "from 0 to the 6 rows"),
        (lambda: tl.Buffer.from_arrays(VALUES, -1), ValueError, "from 0 to the 6 rows"),
        (lambda: tl.Buffer.from_arrays(VALUES, np.arange(2)), TypeError, "jax.vmap"),
        (lambda: tl.Buffer.from_arrays([1.0, 2.0]), TypeError, r"`xs\[0\]` is float"),
        (lambda: tl.Buffer.from_arrays((VALUES, VALUES[1:])), ValueError, "Lengths must agree"),
        (lambda: tl.Buffer.from_arrays(None), ValueError, "no arrays"),
        (lambda: BUFFER().truncate(1.0), TypeError, "`n` must be an integer"),
        (lambda: tl.scan(lambda *x: x, 0, BUFFER(), length=2), ValueError, "truncate"),
        (lambda: tl.scan(lambda *x: x, 0, [BUFFER()]), ValueError, r"`xs\[0\]` is a Buffer"),
        (lambda: PAIR(padding=(1, -1)), ValueError, r"`padding\[1\]` must be at least 0"),
        (lambda: PAIR(padding=(1, 2, 3)), ValueError, "a pair"),
        (lambda: PAIR(fill_value={"a": 0}), TypeError, r"\['b'\]` is missing"),
        (lambda: PAIR(padding=(0, 1), fill_value={"a": 0, "b": 2}), ValueError, r"\['b'\]` has"),
    ],
)
def test_bad_arguments(call, error, match):
    with pytest.raises(error, match=match):
        call()
