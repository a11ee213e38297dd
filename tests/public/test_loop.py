"""Values, options, carries and bad input."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treeloops as tl

from ..helpers import (
    DIRECT,
    assert_close,
    both_adjoints,
    compilations,
    every_adjoint,
    loop,
    python_loop,
    python_scan,
    repeat,
    rotate,
)


@pytest.mark.parametrize("bound", [0, 1, 3, np.int64(4), np.uint8(9), None, 10**12])
def test_bound(bound):
    def run(a):
        step = lambda c: (c[0] + 1, c[1] * a)
        (_, x), info = loop(max_steps=bound, with_info=True)(lambda c: c[0] < 4, step, (0, a))
        return x, info

    steps = 4 if bound is None else min(int(bound), 4)
    (x, info), slope = jax.value_and_grad(run, has_aux=True)(2.0)
    assert (x, slope) == (2.0 ** (steps + 1), (steps + 1) * 2.0**steps)
    assert (info.num_steps, info.max_steps_reached) == (steps, steps < 4)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: jax.jit(jax.grad(f))])
def test_throw(wrap):
    run = wrap(lambda x: loop(max_steps=3, throw=True)(lambda x: x < 8, lambda x: 2 * x, x))
    assert run(1.0) == 8.0
    with pytest.raises(Exception, match="max_steps=3"):
        jax.block_until_ready(run(0.5))


@every_adjoint
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.slow_after(2)
def test_scan(adjoint, reverse):
    def f(x, inputs):
        x = rotate(x, inputs["angle"]) + inputs["push"]
        return x, (x[0] * x[1], x)

    rng = np.random.default_rng(0)
    args = jnp.ones(2), {"angle": rng.normal(size=11), "push": rng.normal(size=(11, 2))}
    ours = lambda x, xs: tl.scan(f, x, xs, reverse=reverse, adjoint=adjoint)
    out, pull = jax.vjp(ours, *args)
    expected, pull_expected = jax.vjp(lambda *a: python_scan(f, *a, reverse), *args)
    assert_close((out, pull(out)), (expected, pull_expected(out)))


def test_scan_of_nothing():
    carry, ys = tl.scan(lambda c, x: (c + x, {"y": x}), jnp.ones(2), jnp.zeros((0, 2)))
    assert carry.tolist() == [1, 1] and ys["y"].shape == (0, 2)
    assert tl.scan(lambda c, _: (c + 1, None), 0, length=np.int32(3)) == (3, None)


def test_scan_over_stacked_modules():
    keys = jax.random.split(jax.random.key(0), 3)
    make = lambda key: eqx.nn.MLP(2, 2, 4, 1, key=key)
    x, _ = tl.scan(lambda x, mlp: (mlp(x), None), jnp.ones(2), eqx.filter_vmap(make)(keys))
    assert_close(x, make(keys[2])(make(keys[1])(make(keys[0])(jnp.ones(2)))))


def test_weak_types_promote_until_stable():
    assert repeat(loop(), 3, lambda x: x + 0.5, 0) == 1.5
    half = jnp.float32(0.5)
    out = repeat(loop(), 3, lambda c: (c[0] + half, c[0], c[1], c[3] + 1), (0, 0, 0, 0))
    assert out == (1.5, 1.0, 0.5, 3)
    assert [x.dtype for x in out[:3]] == [jnp.float32] * 3 and out[3].weak_type
    assert repeat(loop(), 1, lambda _: 0, jnp.float32(1)).dtype == jnp.float32


@both_adjoints
@pytest.mark.slow_after(1)
def test_every_kind_of_leaf(adjoint):
    def total(while_loop, a):
        def body(c):
            key, sub = jax.random.split(c["key"])
            noise = jax.random.normal(sub)
            return c | {
                "key": key,
                "flag": ~c["flag"],
                "z": c["z"] * jax.lax.complex(a, jnp.where(c["flag"], noise, a)),
                "half": c["half"] * a.astype(jnp.bfloat16),
                "empty": c["empty"] * a,
            }

        init = {"key": jax.random.key(1), "flag": jnp.array(True), "z": 1 + 1j, "name": "x"}
        init |= {"half": jnp.bfloat16(1), "none": None, "empty": jnp.zeros((0, 3)), "f": abs}
        out = repeat(while_loop, 5, body, init)
        assert out["name"] == "x" and out["f"] is abs and out["half"].dtype == jnp.bfloat16
        return jnp.abs(out["z"]) + out["half"].astype(float) + out["empty"].sum()

    run = jax.value_and_grad(total, 1)
    assert_close(run(loop(adjoint), jnp.array(0.5)), run(python_loop, jnp.array(0.5)))


@every_adjoint
def test_low_precision_gradients_accumulate_in_float32(adjoint):
    def total(w):
        run = loop(adjoint, 1000)
        return repeat(run, 600, lambda x: x + w.astype(jnp.float32), jnp.float32(0))

    gradient = jax.grad(total)(jnp.bfloat16(1))
    assert gradient.dtype == jnp.bfloat16 and float(gradient) == 600


@pytest.mark.slow
def test_modules_in_the_carry(relaxed):
    key = jax.random.key(0)
    mlp = eqx.nn.MLP(2, 2, 4, 1, key=key)
    attention = eqx.nn.MultiheadAttention(1, 2, key=key)
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="ema")
    x = jax.random.normal(key, (3, 2))

    def total(models, while_loop):
        def body(c):
            (mlp, attention), x, state = c
            x = jax.vmap(mlp)(attention(x, x, x)) + x
            x, state = jax.vmap(norm, (0, None), (0, None), "batch")(x, state)
            return c[0], x, state

        return jnp.sin(repeat(while_loop, 3, body, (models, x, state))[1]).sum()

    got, expected = (eqx.filter_grad(total)((mlp, attention), run) for run in (loop(), python_loop))
    assert_close(got, expected, 1e-7)


def test_module_scalars_are_static_unless_changed():
    class State(eqx.Module):
        count: int
        double: bool
        x: float

    def body(s):
        return State(s.count + 1, s.double, s.x * (2 if s.double else 3))

    out = loop()(lambda s: s.count < 3, body, State(0, True, 1.0))
    assert out.double is True and (out.count, out.x) == (3, 8.0)


@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit, eqx.filter_grad])
def test_new_arrays_compile_nothing(wrap):
    cond = lambda x: x < 100
    scale = lambda a, x: a * x
    step = lambda a, c, x: (a * c + x, c)

    @wrap
    def run(a, x, xs):
        y = tl.bounded_while_loop(cond, eqx.Partial(scale, a), x, max_steps=1000)
        return tl.scan(eqx.Partial(step, a), y, xs)[0]

    a, b, xs = jnp.array(2.0), jnp.array(3.0), np.ones(3)
    with compilations() as first:
        run(a, np.float64(1), xs)
    with compilations() as second:
        run(b, np.float64(5), xs + 1)
    assert first and not second


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"cond_fun": lambda c: 1}, TypeError, "boolean scalar, not int"),
        ({"cond_fun": lambda c: c["x"][0]}, TypeError, "boolean scalar, not float64"),
        ({"cond_fun": lambda c: c["x"] > 0}, TypeError, r"bool\[2\].*jnp.any"),
        ({"cond_fun": lambda c: None}, TypeError, "boolean scalar, not NoneType"),
        ({"body_fun": lambda c: c | {"x": c["x"][:1]}}, TypeError, r"carry\['x'\].*shape"),
        (
            {"body_fun": lambda c: c | {"x": c["x"][:1]}, "max_steps": 0},
            TypeError,
            r"carry\['x'\].*float64\[2\] to float64\[1\]",
        ),
        ({"body_fun": lambda c: c | {"x": c["x"] > 0}}, TypeError, r"carry\['x'\].*dtype"),
        ({"body_fun": lambda c: c | {"y": 1}}, TypeError, r"carry\['y'\]` is new"),
        ({"body_fun": lambda c: c | {"s": "b"}}, TypeError, r"carry\['s'\].*'a' to.*'b'"),
        ({"body_fun": lambda c: None}, TypeError, r"carry\['x'\]` is missing"),
        ({"body_fun": 3}, TypeError, "`body_fun` must be callable"),
        ({"max_steps": -1}, ValueError, "`max_steps` must be at least 0"),
        ({"max_steps": 10.0}, TypeError, "`max_steps` must be an integer"),
        ({"max_steps": True}, TypeError, "`max_steps` must be an integer"),
        ({"max_steps": None, "adjoint": DIRECT}, ValueError, "finite `max_steps`"),
        ({"adjoint": tl.ImplicitAdjoint()}, TypeError, "is for solvers"),
        ({"adjoint": tl.DirectAdjoint}, TypeError, "must be an instance"),
        (
            {"adjoint": tl.RecursiveCheckpointAdjoint(max_bytes=15)},
            ValueError,
            "less than one carry, which takes 16",
        ),
    ],
)
def test_bad_input(changes, error, message):
    arguments = {
        "cond_fun": lambda c: c["x"][0] < 5,
        "body_fun": lambda c: c | {"x": c["x"] + 1},
        "init": {"x": jnp.ones(2), "s": "a"},
        "max_steps": 5,
    }
    with pytest.raises(error, match=message):
        tl.bounded_while_loop(**arguments | changes)


def test_more_bad_input():
    with pytest.raises(TypeError, match="`max_steps`.*traced"):
        jax.jit(lambda n: loop(max_steps=n)(lambda x: x < 1, lambda x: x, 0))(3)
    with pytest.raises(ValueError, match="`checkpoints` must be at least 1"):
        tl.RecursiveCheckpointAdjoint(0)
    with pytest.raises(TypeError, match=r"pair `\(carry, y\)`"):
        tl.scan(lambda c, x: c, 0.0, jnp.ones(3))
    with pytest.raises(ValueError, match="`length` must be given"):
        tl.scan(lambda c, x: (c, x), 0.0)
    with pytest.raises(ValueError, match="has length 4 and `xs` has length 3"):
        tl.scan(lambda c, x: (c, x), 0.0, jnp.ones(3), length=4)
    with pytest.raises(ValueError, match=r"`xs\[1\]`.*no axis"):
        tl.scan(lambda c, x: (c, x), 0.0, (jnp.ones(3), 2.0))
