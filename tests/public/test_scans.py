"""`scan_while`, `collect_while` and the windows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import treeloops as tl

from ..helpers import (
    DEFAULT,
    DIRECT,
    assert_close,
    both_adjoints,
    compilations,
    each_lane,
    every_adjoint,
    large_ops_in_loops,
    programs,
    python_scan,
    scratch_bytes,
    tight,
)


@every_adjoint
@pytest.mark.slow
def test_scan_while_over_windows_and_targets(adjoint):
    def step(c, x):
        window, target = x
        return c + jnp.sin(window.prod() * c - target) ** 2 + 0.3, c * window[0]

    def ours(series, stop):
        xs = tl.sliding_windows(series[:-1], 3), series[3:]
        c, ys = tl.scan_while(lambda c: c < stop, step, series[0], xs, adjoint=adjoint)
        return c + (ys.data**2).sum(), ys.length

    def python(series, stop):
        c, ys = series[0], []
        while c < stop and len(ys) < 7:
            c, y = step(c, (series[len(ys) : len(ys) + 3], series[len(ys) + 3]))
            ys.append(y**2)
        return c + sum(ys), len(ys)

    series, stops = jnp.linspace(0.5, 1.5, 10), jnp.array([0.0, 2.0, 99.0])
    derivatives = lambda f: (
        lambda stop: (
            jax.value_and_grad(f, has_aux=True)(series, stop),
            jax.grad(lambda s: jax.grad(f, has_aux=True)(s, stop)[0] @ series)(series),
        )
    )
    assert_close(jax.jit(jax.vmap(derivatives(ours)))(stops), each_lane(derivatives(python), stops))


@pytest.mark.parametrize("steps", [0, 1, 64, 65, 1500])
def test_collect_while(steps):
    (carry, ys), info = tl.collect_while(
        lambda i: i < steps, lambda i: (i + 1, {"y": jnp.full(2, i)}), 0, with_info=True
    )
    assert carry == info.num_steps == steps and not info.max_steps_reached
    assert_close(ys, {"y": np.arange(steps)[:, None].repeat(2, 1)})


def test_collect_while_bound_gradient_and_reuse():
    cond, f = lambda x: x < 1e30, lambda x: (2 * x, x)
    for bound in (0, 3, 70):
        (_, ys), info = tl.collect_while(cond, f, 1.0, max_steps=bound, with_info=True)
        assert ys.shape == (bound,) and info.max_steps_reached
    with pytest.raises(RuntimeError, match="max_steps=3"):
        tl.collect_while(cond, f, 1.0, max_steps=3, throw=True)
    with compilations() as events:
        assert len(tl.collect_while(cond, f, 9.0)[1]) == 97
    assert not events
    total = lambda x: tl.collect_while(cond, f, x)[1].sum()
    assert_close(jax.grad(total)(1.0), 2.0**100 - 1)
    for transformed in (jax.jit(total), lambda x: jax.vmap(total)(jnp.array([x]))):
        with pytest.raises(TypeError, match="Use `scan_while`"):
            transformed(1.0)


@both_adjoints
def test_stride_and_dilation(adjoint):
    def sums(x):
        options = {"window": 3, "stride": 2, "dilation": 2, "adjoint": adjoint}
        return tl.sliding_window_scan(lambda c, w: (c, w.sum()), None, x, **options)[1]

    x = jnp.arange(10.0)
    assert sums(x).tolist() == [6, 12, 18]
    assert jax.grad(lambda x: sums(x).sum())(x).tolist() == [1, 0, 2, 0, 3, 0, 2, 0, 1, 0]


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.slow_after(4)
def test_random_windows_against_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 12, rng.integers(1, 4)))
    window, stride, dilation = rng.integers(1, [5, 4, 3])
    axis, padding = (rng.integers(-len(shape), len(shape)), ["valid", "causal", "same"][seed % 3])
    options = {"window": window, "stride": stride, "dilation": dilation, "axis": axis}
    options |= {"padding": padding, "fill_value": 7}
    x = rng.normal(size=shape)

    span = (window - 1) * dilation
    pads = {"valid": (0, 0), "causal": (span, 0), "same": (span // 2, span - span // 2)}
    positions = np.pad(np.arange(shape[axis]), pads[padding], constant_values=shape[axis])
    rows = np.zeros((0, window), int)
    if len(positions) > span:
        rows = sliding_window_view(positions, span + 1)[::stride, ::dilation]

    def materialised(x):
        extended = jnp.concatenate([x, 7 + 0 * jnp.take(x, np.array([0]), axis)], axis)
        return jnp.moveaxis(jnp.take(extended, rows, axis), axis % len(shape), 0)

    scanned = lambda x: tl.sliding_window_scan(
        lambda c, w: (c, w), None, x, reverse=bool(seed % 2), **options
    )[1]
    mapped = lambda x: tl.sliding_window_map(lambda w: w, x, batch_size=seed % 4 or None, **options)
    both = lambda f: lambda x: (f(x), jax.grad(lambda x: jnp.sin(f(x)).sum())(x))
    expected = jax.jit(both(materialised))(x)
    assert_close(jax.jit(both(scanned))(x), expected)
    assert_close(
        jax.jit(jax.vmap(both(mapped)))(x[None]), jax.tree.map(lambda y: y[None], expected)
    )
    assert len(tl.sliding_windows(x, **options)) == len(rows)


@pytest.mark.parametrize("adjoint", [tight(), DIRECT])
@pytest.mark.slow
def test_second_derivatives_of_windows_of_a_pytree(adjoint):
    step = lambda c, w: (jnp.sin(c * w["a"].prod() + w["b"][0, 1]), c)
    xs = {"a": jnp.linspace(1, 2, 8), "b": jnp.linspace(0, 1, 16).reshape(8, 2)}
    rows = sliding_window_view(np.arange(8), 3)
    ours = lambda xs: tl.sliding_window_scan(step, 1.0, xs, window=3, reverse=True, adjoint=adjoint)
    python = lambda xs: python_scan(step, jnp.ones(()), jax.tree.map(lambda x: x[rows], xs), True)
    got, expected = (jax.jit(jax.hessian(lambda xs: f(xs)[1].sum()))(xs) for f in (ours, python))
    assert_close(got, expected)


@pytest.mark.parametrize("adjoint", [DEFAULT, DIRECT])
@pytest.mark.parametrize("padding", ["valid", "causal"])
@pytest.mark.in_place
def test_windows_are_never_materialised(adjoint, padding):
    def total(data, weights):
        step = lambda c, w: (jnp.tanh(0.5 * c + (w * weights).sum()), c)
        options = {"window": 100, "padding": padding, "adjoint": adjoint}
        return tl.sliding_window_scan(step, jnp.float32(0), data, **options)[1].sum()

    data = jnp.ones((20_000, 16), "float32")
    gradient = jax.grad(total, (0, 1))
    assert scratch_bytes(gradient, data, data[:100]) <= 2 * data.nbytes + 2**21
    assert large_ops_in_loops(gradient, data, data[:100], size=data.size) == []


@pytest.mark.slow
def test_a_rolling_product_needs_a_few_megabytes():
    x = jnp.ones(100_000)
    scanned = lambda x: tl.sliding_window_scan(lambda c, w: (c, w.prod()), None, x, window=500)[1]
    mapped = lambda x: tl.sliding_window_map(jnp.prod, x, window=500)
    for fn in (scanned, mapped):
        assert scratch_bytes(jax.grad(lambda x: fn(x).sum()), x) < 8e6
    slopes = jax.grad(lambda x: mapped(x).sum())(x[:2000])
    assert slopes[np.array([0, 9, 1000])].tolist() == [1, 10, 500]


def _solve(w):
    kernel = jnp.exp(-((w[:, None] - w[None, :]) ** 2)) + jnp.eye(len(w), dtype=w.dtype)
    return jnp.linalg.solve(kernel, w).sum()


def _recurrence(w):
    """Small, but for the residuals of its gradient."""
    return jax.lax.scan(lambda x, _: (jnp.sin(x), None), w, length=1024)[0].sum()


@jax.custom_vjp
def _heavy_rule(w):
    return w.sum()


_heavy_rule.defvjp(lambda w: (w.sum(), w), lambda w, g: (g * jax.grad(_solve)(w),))


def _nested(w):
    return jax.lax.cond(w[0] > 0, jax.checkpoint(jax.jit(_solve)), jnp.sum, w)


def _without_gradient(w):
    step = lambda c: (c[0] + 1, c[1] * _solve(c[1]))
    return jax.lax.while_loop(lambda c: c[0] < 3, step, (0, w))[1].sum()


@pytest.mark.parametrize("f", [_solve, _recurrence, _heavy_rule, _nested, _without_gradient])
@pytest.mark.slow_after(1)
def test_a_chunk_of_windows_allows_for_what_f_holds(f, on_a_cpu):
    total = lambda x: tl.sliding_window_map(f, x, window=1024).sum()
    fn = total if f is _without_gradient else jax.grad(total)
    assert scratch_bytes(fn, jnp.ones(5000, "float32")) <= 130 * 2**20


@pytest.mark.parametrize(
    "f",
    [jnp.sum, jnp.var, lambda w: w @ w, lambda w: jnp.tanh(w @ jnp.ones((1024, 1000), w.dtype))],
)
def test_a_cheap_f_has_chunks_that_are_sized_by_the_windows(f, on_a_cpu):
    mapped = lambda x: tl.sliding_window_map(f, x, window=1024)
    (program,) = programs(mapped, jnp.ones(1023 + 1280, "float32"))
    assert program.max_steps == 10


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"window": 0}, ValueError, "`window` must be at least 1"),
        ({"stride": 0}, ValueError, "`stride` must be at least 1"),
        ({"dilation": -1}, ValueError, "`dilation` must be at least 1"),
        ({"window": 2.0}, TypeError, "`window` must be an integer"),
        ({"padding": "full"}, ValueError, "`padding` must be.*'full'"),
        ({"axis": 1}, ValueError, "has no axis 1"),
        ({"padding": "same", "fill_value": np.nan}, ValueError, "cannot hold"),
        ({"fill_value": np.ones(2)}, TypeError, "must be a scalar"),
        ({"xs": None}, ValueError, "no arrays"),
        (
            {"xs": {"a": np.ones(10), "b": np.ones(9)}},
            ValueError,
            r"`xs\['a'\]` has length 10 and `xs\['b'\]` has length 9",
        ),
    ],
)
def test_bad_windows(options, error, message):
    with pytest.raises(error, match=message):
        tl.sliding_windows(**{"xs": np.arange(10), "window": 2} | options)
