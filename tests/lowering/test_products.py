"""The rewrites of convolutions and of products with a weight, and `unroll`."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import treeloops as tl
from benchmarks.harness import with_costs

from ..helpers import (
    DEFAULT,
    DIRECT,
    assert_close,
    each_lane,
    loop,
    python_loop,
    python_scan,
    repeat,
    rotate,
    scratch_bytes,
    tight,
)


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) / 3)


def loss(run, body):
    return lambda w, x, n: jnp.sum(jnp.sin(repeat(run, n, lambda x: body(w, x), x)))


def lowered(fn, *args):
    return jax.jit(fn).lower(*args).as_text()


def random_convolution(rng):
    rank, groups = rng.integers(1, 4), int(rng.choice([1, 2]))
    in_batch = bool(rng.integers(2))
    some = lambda low, high: tuple(map(int, rng.integers(low, high, rank)))
    specs = [tuple(map(int, rng.permutation(rank + 2))) for _ in range(3)]
    sizes = (2 * groups, 2 if in_batch else 2 * groups, *some(5, 7)), (3 * groups, 2, *some(1, 3))
    shapes = [[size[i] for i in np.argsort(spec)] for size, spec in zip(sizes, specs)]
    options = {
        "window_strides": some(1, 3),
        "padding": list(zip(some(-1, 3), some(0, 3))),
        "lhs_dilation": some(1, 3),
        "rhs_dilation": some(1, 3),
        "dimension_numbers": lax.ConvDimensionNumbers(*specs),
        "batch_group_count" if in_batch else "feature_group_count": groups,
    }
    return shapes, options


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.slow_after(2)
def test_any_convolution(seed):
    shapes, options = random_convolution(np.random.default_rng(seed))
    x, w = (normal(seed, *shape).astype(("float32", "float64")[seed % 2]) for shape in shapes)
    body = lambda w, x: x * jnp.mean(jnp.cos(lax.conv_general_dilated(x, w, **options)))
    gradient = lambda run: jax.value_and_grad(loss(run, body), (0, 1))
    got = gradient(loop(tight()))(w, x, 3)
    assert_close(got, gradient(python_loop)(w, x, 3), (1e-4, 1e-9)[seed % 2])


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.checkpoint, lambda f: lambda x: lax.fori_loop(0, 2, lambda _, x: f(x), x)],
)
def test_every_convolution_is_channels_last_on_a_cpu(wrap):
    layer = eqx.nn.Conv2d(4, 4, 3, padding=1, groups=2, key=jax.random.key(0))
    fn = jax.grad(loss(loop(), lambda layer, x: wrap(lambda x: layer(x))(x)), (0, 1))
    layouts = lambda: set(re.findall(r"dim_numbers = (\S.*?), window", lowered(fn, layer, x, 3)))
    x = normal(0, 4, 6, 6)
    assert layouts() == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}
    with tl.tuned_for("gpu"):
        assert "[b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1]" in layouts()


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.slow_after(1)
def test_a_convolution_on_each_device(inside):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("i")), "out_specs": jax.P("i")}
    spread = lambda f: jax.shard_map(f, mesh=mesh, **specs)
    body = lambda w, x: x + jnp.tanh(lax.conv(x, w, (1,), "SAME"))
    thrice = lambda run, body: lambda w, x: repeat(run, 3, lambda x: body(w, x), x)
    gradient = lambda f: jax.jit(jax.grad(lambda w, x: f(w, x).sum(), (0, 1)))
    ours = thrice(loop(), spread(body)) if inside else spread(thrice(loop(), body))
    args = normal(0, 2, 2, 3), normal(1, 4, 2, 5)
    assert_close(gradient(ours)(*args), gradient(lambda w, x: body(w, body(w, body(w, x))))(*args))


@pytest.fixture
def small_weights():
    """A cost model under which any product is queued."""
    limits = {"least_weight_bytes": 0, "least_ratio": 0, "fewest_rows": 0}
    with with_costs("queue", **limits, fewest_steps=2, most_steps=3):
        yield


BODIES = {
    "on the right": ((2, 6), lambda w, x: jnp.tanh(x @ w)),
    "on the left": ((2, 6), lambda w, x: jax.vmap(lambda x: jnp.tanh(w @ x))(x)),
    "one row": ((6,), lambda w, x: jnp.tanh(x @ w) + jnp.sin(x @ w.T)),
    "twice": ((2, 6), lambda w, x: jnp.tanh(jnp.sin(x @ w) @ -w.T)),
    "beside another use": ((2, 6), lambda w, x: jnp.tanh(x @ w) + w[:2] * x),
    "reshaped": (
        (1, 3, 2),
        lambda w, x: jnp.tanh(jnp.einsum("nab,bcad->ncd", x, w.reshape(2, 3, 3, 2))),
    ),
    "heads": ((2, 2, 3), lambda w, x: jnp.einsum("nhd,dhe->nhe", x, w.reshape(3, 2, 6))[..., :3]),
    "complex": ((2, 6), lambda w, x: jnp.real(lax.complex(x, x * x) @ lax.complex(w, w.T))),
}


@pytest.mark.parametrize("adjoint", [tight(2, 2), DIRECT], ids=["replayed", "taped"])
@pytest.mark.parametrize("name", BODIES)
@pytest.mark.slow_after(2)
def test_a_weight_in_any_spelling(small_weights, name, adjoint):
    shape, body = BODIES[name]
    w, x = normal(0, 6, 6), normal(1, *shape)
    fn = jax.jit(jax.value_and_grad(loss(loop(adjoint, 12), body), (0, 1)))
    assert ("queue" in tl.explain(fn, w, x, 3)) == (name != "complex")
    for n in (0, 1, 3, 7):
        assert_close(fn(w, x, n), jax.value_and_grad(loss(python_loop, body), (0, 1))(w, x, n))


@pytest.mark.parametrize("name", ["on the left", "twice"])
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.slow_after(1)
def test_uneven_lanes(small_weights, name, shared):
    shape, body = BODIES[name]
    w, xs, ns = normal(0, 6, 6), normal(1, 3, *shape), jnp.array([5, 0, 2])
    one = loss(loop(tight()), body)
    expected = each_lane(lambda x, n: jax.grad(loss(python_loop, body))(w, x, n), xs, ns)
    if shared:
        fn = jax.grad(lambda *args: jax.vmap(one, (None, 0, 0))(*args).sum())
    else:
        fn = jax.vmap(jax.grad(one), (None, 0, 0))
    assert "queue" in tl.explain(fn, w, xs, ns)
    assert_close(fn(w, xs, ns), expected.sum(0) if shared else expected)


@pytest.mark.slow
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivatives(small_weights, outer):
    w, x = normal(0, 6, 6), normal(1, 2, 6)
    hessian = lambda run: outer(jax.grad(loss(run, BODIES["twice"][1])))(w, x, 4)
    assert_close(hessian(loop(tight())), hessian(python_loop))


def test_a_cotangent_that_a_step_reads_is_not_queued(small_weights):
    def total(run, w, x):
        step = lambda c: (jnp.sin(c[0]), jnp.tanh(c[1] @ c[0]))
        return repeat(run, 5, step, (w, x))[1].sum()

    w, x = normal(0, 6, 6), normal(1, 2, 6)
    assert "queue" not in tl.explain(jax.grad(total, 1), loop(), w, x)
    assert_close(jax.grad(total, 1)(loop(), w, x), jax.grad(total, 1)(python_loop, w, x))


def test_the_queue_keeps_to_the_budget():
    w, x = jnp.ones((256, 256)), jnp.ones((8, 256))
    fn = lambda adjoint: jax.grad(loss(loop(adjoint, 4096), BODIES["on the left"][1]))
    assert "take 1 matrix product for 16 steps" in tl.explain(fn(DEFAULT), w, x, 5)
    capped = fn(tl.RecursiveCheckpointAdjoint(max_bytes=2**18))
    assert "queue" not in tl.explain(capped, w, x, 5)
    assert scratch_bytes(capped, w, x, 5) <= 2**18 + 1.5 * w.nbytes


@pytest.mark.parametrize("adjoint", [tight(2, 4), DEFAULT, tight(3, 3, prefix=4)])
@pytest.mark.parametrize("unroll", [3, True, 0, False, 100])
@pytest.mark.slow_after(1)
def test_unrolling_changes_no_result(adjoint, unroll):
    def total(scan, xs):
        x, ys = scan(lambda x, a: (rotate(x, a), x[0] * a), jnp.ones(2), xs, reverse=True)
        return x[0] + ys @ xs

    xs, gradient = normal(0, 11), jax.value_and_grad(total, 1)
    ours = lambda *args, **options: tl.scan(*args, **options, unroll=unroll, adjoint=adjoint)
    assert_close(gradient(ours, xs), gradient(python_scan, xs))


def test_steps_are_unrolled_forward_and_backward():
    def count(transform, name, unroll):
        fn = lambda x: tl.scan(lambda x, _: (jnp.sin(x), None), x, length=12, unroll=unroll)[0]
        text = jax.jit(transform(fn)).lower(1.0).compile().as_text()
        return text.count(f" {name}(")

    assert [count(lambda f: f, "sine", unroll) for unroll in (1, 4, True)] == [1, 4, 12]
    assert count(jax.grad, "multiply", 4) >= 4 * count(jax.grad, "multiply", 1) > 0


@pytest.mark.parametrize("unroll, error", [(-1, ValueError), (1.5, TypeError)])
def test_a_bad_unroll(unroll, error):
    with pytest.raises(error, match="unroll"):
        tl.scan(lambda x, _: (x, None), 0, length=3, unroll=unroll)
