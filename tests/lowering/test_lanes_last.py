"""A batch whose lane axis is stored last has the values and derivatives of each lane alone."""

import itertools
import re

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pytest
from jax import lax

import treeloops as tl

from ..helpers import assert_close, tight, widths

pytestmark = pytest.mark.usefixtures("on_a_cpu", "relaxed")
LANES = 8


def _with_lanes(x):
    """An array with an axis as long as the batch, which the pass may mistake for the lanes."""
    return (jnp.tile(x, (2, 2))[:, ::-1] @ jnp.tile(x, (2, 1))).reshape(2, 4, 4).mean(0) / 9


def _positive(x):
    return x @ x.T + jnp.eye(4)


# Each maps a 4 by 4 matrix, another that may be shared, an integer and a key to a 4 by 4 matrix.
OPERATIONS = [
    lambda x, w, i, key: x @ w.T + jnp.outer(x[0], w @ x[:, 1]),
    lambda x, w, i, key: jnp.einsum("abc,cbd->ad", x.reshape(4, 2, 2), w.reshape(2, 2, 4)),
    lambda x, w, i, key: x * (jnp.tile(x.ravel(), 2) @ jnp.tile(w.ravel(), 2)) / 9,
    lambda x, w, i, key: _with_lanes(x),
    lambda x, w, i, key: x.sum(0) + x.max(1, keepdims=True) * x.prod() + jnp.all(x > -1, 0),
    lambda x, w, i, key: jnp.stack([*x][::-1], 1) + jnp.concatenate(jnp.split(x, [1], 1)[::-1], 1),
    lambda x, w, i, key: jnp.pad(x[1::2, :3], ((1, 1), (0, 1)), constant_values=0.5) + x.cumsum(1),
    lambda x, w, i, key: x.at[1:3, 0].add(w[0, :2]).at[np.array([3, 0])].set(x[np.array([1, 1])]),
    lambda x, w, i, key: x.at[i % 4].mul(0.5) + x[:, x.argmax() % 4] + jnp.diag(x),
    lambda x, w, i, key: lax.dynamic_update_slice(x, lax.dynamic_slice(w, (i, i), (1, 2)), (i, i)),
    lambda x, w, i, key: x + 0.1 * jax.random.normal(jax.random.fold_in(key, i), (4, 4)),
    lambda x, w, i, key: jnp.sort(x, 0) + jnp.fft.fft(x).real + jnp.tril(w),
    lambda x, w, i, key: jnp.linalg.solve(x + 2 * jnp.eye(4)[::-1] * (3 + x[0, 0]), w),
    lambda x, w, i, key: jnp.linalg.cholesky(_positive(x)) + jnp.linalg.slogdet(_positive(x))[1],
    lambda x, w, i, key: lax.cond(i % 2 == 0, lambda: x @ x, lambda: jax.nn.softplus(x).T),
    lambda x, w, i, key: sum(lax.scan(lambda c, row: (c @ w / 2 + row, c[0]), x, x, reverse=True)),
    lambda x, w, i, key: jax.checkpoint(lambda x: jax.nn.softmax(x @ w, 0))(x),
    lambda x, w, i, key: (x + 1j * w).T @ x[::-1] + jnp.cross(x[0, :3], w[1, 1:]).sum(),
]


def _step(operations):
    def step(w, i, state):
        x, key = state
        for operation in operations:
            x = jnp.tanh(jnp.real(operation(x, w, i, key)))
        return x, jax.random.split(key)[0]

    return step


def _ours(step, even, adjoint):
    def loss(w, x, key, steps):
        def body(state):
            i, inner, rows = state
            inner = step(w, i, inner)
            return i + 1, inner, rows.append(inner[0][0])

        start = jnp.int32(0), (x, key), tl.Buffer.empty(x[0], 4)
        if even:
            last = tl.scan(lambda s, _: (body(s), None), start, length=3, adjoint=adjoint)[0]
        else:
            last = tl.bounded_while_loop(
                lambda s: s[0] < steps, body, start, max_steps=4, adjoint=adjoint
            )
        return jnp.sum(last[1][0] ** 2) + last[2].data.sum()

    return loss


def _alone(step):
    def loss(w, x, key, steps):
        def body(state, i):
            new = step(w, i, state)
            return (jnp.where(i < steps, new[0], state[0]), new[1]), (i < steps) * new[0][0].sum()

        (x, _), rows = lax.scan(body, (x, key), jnp.arange(3, dtype=jnp.int32))
        return jnp.sum(x**2) + rows.sum()

    return loss


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.slow_after(6)
@pytest.mark.heavy
def test_random_steps(seed):
    """Every six seeds use each operation once."""
    rng, order = np.random.default_rng(seed), np.random.default_rng(seed // 6).permutation(18)
    step = _step([OPERATIONS[i] for i in order[seed % 6 :: 6]])
    even, shared, inside = (bool(x) for x in rng.integers(2, size=3))
    adjoint = [tl.RecursiveCheckpointAdjoint(), tight(), tight(prefix=2)][rng.integers(3)]
    lanes = LANES if even or rng.random() < 0.5 else 19
    w, x = rng.normal(size=(2, lanes, 4, 4)) / 2
    steps = np.full(lanes, 3) if even else rng.integers(4, size=lanes)
    keys, axes = jax.random.split(jax.random.key(seed), lanes), (None if shared else 0, 0, 0, 0)
    w, loss = w[0] if shared else w, _ours(step, even, adjoint)
    lane = jax.jit(jax.value_and_grad(_alone(step), (0, 1)))
    each = [lane(w if shared else w[i], x[i], keys[i], steps[i]) for i in range(lanes)]
    value, (dw, dx) = jax.tree.map(lambda *xs: np.stack(xs), *each)
    if inside:
        fn, expected = jax.vmap(jax.value_and_grad(loss, (0, 1)), axes), (value, (dw, dx))
    else:
        fn = jax.value_and_grad(lambda *args: jax.vmap(loss, axes)(*args).sum(), (0, 1))
        expected = value.sum(), (dw.sum(0) if shared else dw, dx)
    with widths(LANES, int(rng.choice([9, 19])), 0, 5):
        assert_close(jax.jit(fn)(w, x, keys, steps), expected)


def _once(fn):
    """Applies `fn` as the one step of a loop."""
    return lambda *args: jax.tree.map(
        lambda y: y[0], tl.scan(lambda _, x: (None, fn(*x)), None, [x[None] for x in args])[1]
    )


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_factorisations_are_lapacks(rows):
    a, b = np.random.default_rng(0).normal(size=(2, 16, rows, rows))
    a[0], a[1, :, 0], a[2] = 0, 0, np.eye(rows)

    def everything(a, b):
        names = "left_side", "lower", "transpose_a", "unit_diagonal"
        flags = [dict(zip(names, x)) for x in itertools.product([False, True], repeat=4)]
        solves = [lax.linalg.triangular_solve(b, a, **x) for x in flags]
        return lax.linalg.lu(a), lax.linalg.cholesky(a @ a.T - 0.01 * jnp.eye(rows)), solves

    compiled = jax.jit(jax.vmap(_once(everything))).lower(a, b).compile()
    assert "lapack_" not in compiled.as_text()
    for got, expected in zip(*map(jax.tree.leaves, (compiled(a, b), jax.vmap(everything)(a, b)))):
        np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-9)


def _filtered(move, spread):
    return tl.scan(lambda s, _: (move @ s @ move.T, None), spread, length=50)[0].sum()


def test_a_small_step_has_its_lanes_last_and_calls_no_product():
    matrices = jnp.ones((24, 3, 3))
    text = jax.jit(jax.vmap(jax.grad(_filtered))).lower(matrices, matrices).as_text()
    assert "dot_general" not in text
    assert set(re.findall(r"stablehlo.multiply.*<(\S*24\S*)xf64>", text)) == {"3x3x24"}


def test_a_long_matrix_for_each_lane_keeps_the_lanes_first():
    lane = lambda w, x: tl.scan(lambda x, _: (jnp.tanh(w @ x), None), x, length=5)[0].sum()
    text = jax.jit(jax.vmap(jax.grad(lane))).lower(jnp.ones((24, 20, 20)), jnp.ones((24, 20)))
    assert "dot_general" in text.as_text() and "20x24x" not in text.as_text()


def test_a_large_shared_weight_keeps_the_lanes_first():
    lane = lambda w, x: tl.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=5)[0]
    text = jax.jit(jax.vmap(lane, (None, 0))).lower(jnp.eye(64), jnp.ones((24, 64))).as_text()
    assert "dot_general" in text and "64x24x" not in text


def test_second_derivatives_under_two_vmaps():
    moves, spreads = np.random.default_rng(0).normal(size=(2, 8, 9, 2, 2)) / 3
    by_lax = lambda m, s: lax.scan(lambda s, _: (m @ s @ m.T + m, None), s, length=5)[0].sum()
    ours = lambda m, s: tl.scan(lambda s, _: (m @ s @ m.T + m, None), s, length=5, adjoint=tight())[
        0
    ].sum()
    run = lambda fn: jax.jit(jax.vmap(jax.vmap(jax.hessian(fn)), (0, None)))(moves, spreads[0])
    assert_close(run(ours), run(by_lax))


@pytest.mark.parametrize("how", ["grad of vmap", "vmap of grad", "jacrev"])
def test_a_chaotic_product_is_replayed_exactly(how, single):
    """The path does not depend on `w`, so at 1 the gradient is the value."""
    mixing = 3 * np.random.default_rng(0).normal(size=(8, 8)).astype("f4")

    def total(w, x):
        def step(state, _):
            x = jnp.sin(mixing @ state[0] + (mixing @ mixing[:, :2]).sum(1) * state[0].sum())
            return (x, state[1] + w * x), None

        return tl.scan(step, (x, 0 * x), length=300, adjoint=tight(4, 3))[0][1]

    xs, ones = jnp.linspace(0, 1, 128).reshape(16, 8), jnp.ones(16)
    if how == "jacrev":
        slope, value = jax.jacrev(lambda w: (y := total(w, xs[0]), y), has_aux=True)(1.0)
    elif how == "vmap of grad":
        value, slope = jax.vmap(jax.value_and_grad(lambda w, x: total(w, x)[0]))(ones, xs)
    else:
        value, pull = jax.vjp(lambda w: jax.vmap(total)(w, xs)[:, 0], ones)
        (slope,) = pull(ones)
    np.testing.assert_allclose(slope, value, atol=1e-3)


def _nest(scale, x, extra=lambda i, x: x, **options):
    def step(x, i):
        halve = lambda y: y / (1.5 + jnp.sin(y))
        inner = tl.bounded_while_loop(lambda y: y[0] > 1, halve, scale * x, max_steps=50)
        return extra(i, inner) + 1, inner.sum()

    return tl.scan(step, x, jnp.arange(4), **options)[1].sum()


@pytest.mark.parametrize("size, group", [(2, 32), (2000, 1)])
def test_a_nest_chooses_its_width_once(size, group):
    scales, xs = jnp.geomspace(0.1, 100, 70), jnp.ones((70, size))
    report = tl.explain(jax.vmap(_nest), scales, xs)
    assert f"70 lanes run {group} at a time" in report and "The loop around it decides" in report
    slopes = jax.jit(jax.grad(lambda s: jax.vmap(_nest)(s, xs).sum()))(scales)
    assert_close(slopes, lax.map(lambda s: jax.jacfwd(_nest)(s, xs[0]), scales))


def test_a_nest_is_not_split_if_that_would_turn_a_cond_into_a_select():
    extra = lambda i, x: lax.cond(i == 1, jnp.sqrt, jnp.negative, x)
    report = tl.explain(jax.vmap(lambda s: _nest(s, jnp.ones(2), extra)), jnp.ones(70))
    assert "All 70 lanes run together, since they share one number of steps" in report


def test_a_nest_calls_back_once_for_a_value_that_the_lanes_share():
    extra = lambda i, x: x + jax.pure_callback(np.sin, jax.typeof(x[0]), i.astype(float))
    lane, scales = lambda s: _nest(s, jnp.ones(2), extra), jnp.arange(16.0)
    assert_close(jax.vmap(lane)(scales), lax.map(lane, scales))


def test_an_infinite_variance_has_a_cholesky_factor():
    matrices = jnp.stack([jnp.diag(jnp.array([1, jnp.inf, 4]))] * 8)
    assert_close(jax.vmap(_once(jnp.linalg.cholesky))(matrices), jnp.sqrt(matrices))


def test_a_scan_takes_a_batch_size():
    def total(x, batch_size):
        step = lambda c, u: (jax.nn.softplus(c * u), c)
        return tl.scan(step, x, jnp.arange(5.0), reverse=True, batch_size=batch_size)[1].sum()

    xs, slope = jnp.linspace(-1, 1, 11), lambda size: jax.vmap(jax.grad(lambda x: total(x, size)))
    assert "11 lanes run 4 at a time" in tl.explain(jax.vmap(lambda x: total(x, 4)), xs)
    assert_close(slope(4)(xs), slope(None)(xs))
    with pytest.raises(ValueError, match="batch_size"):
        total(1.0, 0)


def test_many_small_lanes_compile_one_width():
    def lane(x, steps):
        return tl.fori_loop(0, steps, lambda _, x: jnp.tanh(x), x, max_steps=4096)

    xs, steps = jnp.ones(1024), jnp.ones(1024, int)
    assert "1024 lanes run 64 at a time" in tl.explain(jax.vmap(lane), xs, steps)
    text = jax.jit(jax.grad(lambda x: jax.vmap(lane)(x, steps).sum())).lower(xs).as_text()
    assert set(re.findall(r"stablehlo.tanh.*<(\d+)xf64>", text)) == {"64"}
