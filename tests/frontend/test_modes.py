"""Side effects, debugging modes and export."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import treeloops as tl

from ..helpers import (
    DIRECT,
    assert_close,
    both_adjoints,
    every_adjoint,
    loop,
    python_loop,
    repeat,
    rotate,
    tight,
)


@every_adjoint
@pytest.mark.parametrize(
    "transform", [jax.jacfwd, jax.grad, jax.hessian, lambda f: jax.grad(jax.grad(f))]
)
@pytest.mark.slow_after(4)
def test_a_print_fires_once_per_step(adjoint, transform, capsys):
    def body(x):
        jax.debug.print("step {}", x)
        return x * x

    transform(lambda x: repeat(loop(adjoint), 3, body, x))(2.0)
    jax.effects_barrier()
    assert capsys.readouterr().out.splitlines() == ["step 2.0", "step 4.0", "step 16.0"]


@both_adjoints
@pytest.mark.heavy
def test_nested_callbacks_fire_once_per_step(adjoint):
    seen = []
    note = lambda label: lambda *_: seen.append(label)

    def inner(x):
        jax.debug.callback(note("inner"), x, ordered=True)
        return jnp.sin(x)

    def body(x):
        io_callback(note("io"), None, x)
        x = lax.cond(x > -9, inner, jnp.cos, x)
        return repeat(loop(adjoint), 2, jax.jit(inner), x)

    def cond(c):
        jax.debug.callback(note("cond"))
        return c[0] < 5

    run = lambda x: loop(adjoint)(cond, lambda c: (c[0] + 1, body(c[1])), (0, x))[1]
    jax.jit(jax.grad(run))(1.0).block_until_ready()
    jax.effects_barrier()
    assert [seen.count(label) for label in ("io", "inner", "cond")] == [5, 15, 6]


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda: lax.cond(True, f, f)])
@pytest.mark.heavy
def test_only_storing_every_step_can_use_the_result_of_an_io_callback(wrap):
    answers = itertools.cycle([2.0, 3.0, 4.0])
    struct = jax.ShapeDtypeStruct((), float)
    fetch = wrap(lambda: io_callback(lambda: np.float64(next(answers)), struct, ordered=True))
    run = lambda adjoint: lambda x: repeat(loop(adjoint), 3, lambda x: (x * fetch()) ** 2, x)
    value = ((2.0**2 * 3) ** 2 * 4) ** 2
    assert run(tight())(1.0) == value
    assert jax.value_and_grad(run(DIRECT))(1.0) == (value, 8 * value)
    assert jax.grad(jax.grad(run(DIRECT)))(1.0) == 56 * value
    assert next(answers) == 2
    with pytest.raises(ValueError, match="io_callback.*`DirectAdjoint`"):
        jax.grad(run(tight()))(1.0)


def test_a_generator_with_a_hidden_state_is_not_replayed():
    body = lambda x: x * lax.rng_uniform(1.0, 2.0, ())
    run = lambda adjoint: jax.value_and_grad(lambda x: repeat(loop(adjoint), 3, body, x))(1.0)
    assert_close(*run(DIRECT))
    with pytest.raises(ValueError, match="rng_uniform"):
        run(tight())


@pytest.mark.heavy
def test_disable_jit_gives_concrete_values():
    seen = []

    def body(x):
        seen.append(float(lax.stop_gradient(x)))
        return x * 2 + 0.5

    run = lambda x: loop()(lambda x: x < 3, body, x)
    with jax.disable_jit():
        assert run(0) == 3.5 and seen == [0, 0.5, 1.5]
        assert jax.grad(run)(0.0) == 8
        carry, ys = tl.scan(lambda c, x: (c + int(x), c), 0, jnp.arange(3), reverse=True)
        assert carry == 3 and ys.tolist() == [3, 2, 0]
        _, ys = tl.scan_while(lambda c: c < 2, lambda c, _: (c + 1, c), 0, length=4)
        assert ys.data.tolist() == [0, 1, 0, 0]
        doubling = lambda x: loop(tight())(lambda x: x < 3, lambda x: 2 * x, x)
        assert jax.vmap(jax.grad(doubling))(jnp.array([1.0, 2.0])).tolist() == [4, 2]
        with pytest.raises(RuntimeError, match="overflowed"):
            repeat(loop(), 3, lambda b: b.append(1.0), tl.Buffer.empty(0.0, 2))


def test_debug_nans():
    run = lambda x: repeat(loop(), 3, jnp.log, x)
    with jax.debug_nans():
        assert_close(jax.grad(run)(100.0), 1 / (100 * np.log(100) * np.log(np.log(100))))
        with pytest.raises(FloatingPointError):
            run(2.0)


@pytest.mark.parametrize(
    "compose",
    [
        lambda check, f: check(f),
        lambda check, f: check(jax.grad(f)),
        lambda check, f: check(jax.jacfwd(f)),
        lambda check, f: lambda x: check(jax.vmap(f))(jnp.array([-1.0, x])),
        lambda check, f: lambda x: jax.grad(lambda x: check(f)(x)[::-1], has_aux=True)(x)[::-1],
    ],
)
def test_checkify(compose):
    def body(x):
        checkify.check(x < 50, "too large")
        return jnp.sqrt(x - 1) - 2

    run = lambda x: loop(tight())(lambda x: x > 0, body, x)
    check = lambda f: checkify.checkify(f, checkify.all_checks)
    checked = jax.jit(compose(check, run))
    error, value = checked(26.0)
    assert error.get() is None
    assert_close(
        value,
        compose(
            lambda f: lambda x: (None, f(x)),
            lambda x: loop()(lambda x: x > 0, lambda x: jnp.sqrt(x - 1) - 2, x),
        )(26.0)[1],
    )
    assert "too large" in checked(101.0)[0].get()
    assert "nan" in checked(0.5)[0].get()


@every_adjoint
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_checking_leaks_and_types(adjoint):
    def run(while_loop, a):
        def body(c):
            x, buf = c
            return rotate(x, a + buf[-1]), buf.append(x[0])

        init = jnp.ones(2), tl.Buffer.empty(0.0, 8).append(a)
        return repeat(while_loop, 3, body, init)[0][0]

    ours = jax.value_and_grad(lambda a: run(loop(adjoint), a))
    expected = jax.value_and_grad(run, 1)(python_loop, 0.5)
    with jax.checking_leaks(), jax.enable_checks(True):
        assert_close(ours(0.5), expected)
        assert_close(jax.jit(jax.vmap(ours))(jnp.array([0.5]))[1][0], expected[1])


def everything(adjoint, x, a):
    def body(c):
        x, buf = c
        return x + a * jnp.sin(x + buf[-1]) ** 2 + 0.5, buf.append(x)

    init = x, tl.Buffer.empty(x, 40, on_overflow="drop")
    y, buf = loop(adjoint)(lambda c: c[0].min() < 3, body, init)
    _, ys = tl.scan_while(lambda c: c < 99, lambda c, x: (c * a + x, c), a, y, adjoint=adjoint)
    _, sums = tl.sliding_window_scan(
        lambda c, w: (c * w[0], c + w[1]), a, y, window=2, padding="causal", adjoint=adjoint
    )
    return ys.data.sum() + buf.data.sum() + sums.sum()


@both_adjoints
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_accelerators_get_no_host_callback(platform, adjoint):
    fn = jax.value_and_grad(lambda x, a: everything(adjoint, x, a), (0, 1))
    batched = jax.jit(lambda x, a: (fn(x[0], a), jax.vmap(fn, (0, None))(x, a)))
    exported = jax.export.export(batched, platforms=[platform])(jnp.ones((2, 3)), 0.5)
    text = exported.mlir_module()
    assert "stablehlo.while" in text
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|outfeed)", text)


@pytest.mark.parametrize("adjoint", [tl.RecursiveCheckpointAdjoint(2), tl.DirectAdjoint()])
@pytest.mark.slow
def test_export_with_symbolic_shapes(adjoint):
    fn = jax.jit(jax.vmap(jax.value_and_grad(lambda x, a: everything(adjoint, x, a), (0, 1))))
    lanes, size = jax.export.symbolic_shape("lanes, size")
    types = (jax.ShapeDtypeStruct((lanes, size), float), jax.ShapeDtypeStruct((lanes,), float))
    exported = jax.export.deserialize(jax.export.export(fn)(*types).serialize())
    args = jnp.linspace(0, 2, 6).reshape(2, 3), jnp.array([0.3, 0.6])
    assert_close(exported.call(*args), fn(*args))


def test_exporting_a_window_map_of_any_length():
    sums = jax.jit(lambda x: tl.sliding_window_map(jnp.sum, x, window=2))
    shape = jax.export.symbolic_shape("n", constraints=["n >= 2"])
    exported = jax.export.export(sums)(jax.ShapeDtypeStruct(shape, float))
    assert exported.call(jnp.arange(4.0)).tolist() == [1, 3, 5]
