"""No entry, digit or error is dropped in silence."""

import os
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import treeloops as tl

from ..helpers import assert_close, loop, repeat
from ..snippets import ROOT


def three(capacity, x):
    return tl.Buffer.empty(x, capacity).append(x).append(2 * x).append(3 * x)


def local(capacity, x):
    return three(capacity, x)[-1]


def with_rule(capacity, x):
    fn = jax.custom_vjp(lambda x: local(capacity, x))
    fn.defvjp(lambda x: (fn(x), None), lambda _, g: (3 * g,))
    return fn(x)


def in_while(capacity, x):
    going, grow = lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1].append(x))
    return lax.while_loop(going, grow, (0, tl.Buffer.empty(x, capacity)))[1][-1] * 3


# Each needs a capacity of three, and gives `3 * x`.
LOCAL = {
    "body": local,
    "length alone": lambda n, x: x * tl.Buffer.empty(x, n).extend(jnp.ones(3)).length.astype(float),
    "jit": jax.jit(local, static_argnums=0),
    "vmap": lambda n, x: jax.vmap(lambda x: local(n, x))(x[None])[0],
    "cond": lambda n, x: lax.cond(x > 0, lambda: local(n, x), lambda: x),
    "scan": lambda n, x: lax.scan(lambda x, _: (local(n, x), None), x, length=1)[0],
    "while": in_while,
    "checkpoint": jax.checkpoint(local, static_argnums=0),
    "custom_vjp": with_rule,
    "through a cond": lambda n, x: lax.cond(x > 0, lambda b: b, lambda b: b, three(n, x))[-1],
    "inner loop": lambda n, x: repeat(loop(), 1, lambda x: local(n, x), x),
}


@pytest.mark.parametrize("name", LOCAL)
@pytest.mark.slow_after(5)
def test_a_buffer_that_is_local_to_the_body(name):
    run = lambda capacity: lambda x: repeat(loop(), 2, lambda x: LOCAL[name](capacity, x), x)
    assert run(3)(1.0) == 9
    failing = run(2) if name == "while" else eqx.filter_jit(jax.grad(run(2)))
    with pytest.raises(Exception, match="Buffer overflowed"):
        failing(jnp.array(1.0))


def on_one_device(fn):
    mesh = jax.make_mesh((1,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


HIDDEN = {
    "shard_map": lambda f, x: on_one_device(f)(x),
    "while's condition": lambda f, x: lax.while_loop(lambda y: f(y) < 0, lambda y: y + 1, 3 * x),
    "platform_dependent": lambda f, x: lax.platform_dependent(x, cpu=f, default=f),
    "custom_root": lambda f, x: lax.custom_root(
        lambda y: y - 3 * x, x, lambda _, y: f(y), lambda _, y: y
    ),
    "custom_linear_solve": lambda f, x: lax.custom_linear_solve(
        lambda v: v / 3, x, lambda _, b: f(b)
    ),
}


@pytest.mark.parametrize("name", HIDDEN)
@pytest.mark.slow_after(2)
def test_a_buffer_deep_inside_another_function(name):
    run = lambda n: repeat(loop(), 2, lambda x: HIDDEN[name](lambda x: local(n, x), x), 1.0)
    assert run(3) == 9
    with pytest.raises(Exception, match="Buffer overflowed"):
        run(2).block_until_ready()


def test_a_call_with_an_append_a_literal_and_another_check():
    def step(buf, k):
        x = loop(max_steps=3, throw=True)(lambda x: x < 4, lambda x: x * k, buf[-1])
        return buf.append(x)

    ruled = jax.custom_jvp(step)
    ruled.defjvp(lambda primals, tangents: (step(*primals), tangents[0]))
    for fn in (jax.checkpoint(step), ruled):
        run = lambda k: repeat(loop(), 2, lambda b: fn(b, k), tl.Buffer.empty(0.0, 3).append(1.0))
        assert run(2.0).to_arrays().tolist() == [1, 4, 4]
        with pytest.raises(Exception, match="max_steps=3"):
            jax.block_until_ready(run(1.1))


def choose(when, a, b):
    return jax.tree.map(lambda x, y: jnp.where(when, x, y), a, b)


@pytest.mark.parametrize("select", [choose, lambda p, a, b: lax.cond(p, lambda: a, lambda: b)])
def test_a_buffer_that_is_reset(select):
    def run(capacity):
        empty = tl.Buffer.empty(0, capacity)

        def step(buf, i):
            buf = buf.append(i)
            return select(i % 4 == 3, empty, buf), buf[-1]

        return tl.scan(step, empty, jnp.arange(8))[1]

    assert run(4).tolist() == list(range(8))
    for capacity in (2, 3):
        with pytest.raises(RuntimeError, match="Buffer overflowed"):
            run(capacity)


def test_a_buffer_that_comes_in_overflowed():
    lost = jax.jit(lambda: tl.Buffer.empty(0.0, 1).extend(jnp.ones(2)))()
    outer = tl.Buffer.empty(lost, 2, on_overflow="drop")
    for run in (
        lambda: repeat(loop(), 1, lambda outer: outer.append(lost), outer),
        lambda: repeat(loop(), 1, lambda _: tl.Buffer.empty(0.0, 1), lost),
        lambda: tl.scan(lambda c, b: (b[-1], None), 0.0, jax.tree.map(lambda x: x[None], lost)),
        lambda: list(lost),
    ):
        with pytest.raises(RuntimeError, match="Buffer overflowed"):
            run()


def test_a_buffer_that_is_an_entry_of_another():
    def run(capacity):
        inner = tl.Buffer.empty(0.0, capacity)
        body = lambda outer: outer.append(inner.extend(jnp.ones(3)))
        return repeat(loop(), 2, body, tl.Buffer.empty(inner, 2))

    assert run(3)[1].length == 3
    with pytest.raises(RuntimeError, match="Buffer overflowed"):
        run(2)


@pytest.mark.slow
def test_a_local_buffer_elsewhere():
    for run in (
        lambda: loop()(lambda x: local(2, x) < 9, lambda x: x + 1, 1.0),
        lambda: loop(max_steps=None)(lambda x: x < 3, lambda x: local(2, x) / 2, 1.0),
        lambda: tl.collect_while(lambda x: x < 9, lambda x: (local(2, x), x), 1.0),
        lambda: tl.sliding_window_map(lambda w: local(2, w[0]), jnp.ones(3), window=1),
        lambda: tl.minimise(lambda y, _: (local(2, y) - 1) ** 2, tl.LBFGS(), 0.0).value.item(),
        jax.disable_jit()(lambda: repeat(loop(), 2, lambda x: local(2, x), 1.0)),
    ):
        with pytest.raises(Exception, match="Buffer overflowed"):
            run()


def add_one(buf):
    return buf.append(1.0)


def fill_up(buf):
    return lax.while_loop(lambda b: b.length < 2, lambda b: b.append(b.get(-1) + 1), buf)


@pytest.mark.parametrize(
    "guarded",
    [
        lambda b: b.append(1.0, where=b.length < 2),
        lambda b: choose(b.length < 2, b.append(1.0), b),
        lambda b: lax.cond(b.length < 2, lambda b: b.append(1.0), lambda b: b, b),
        fill_up,
        lambda b: lax.cond(b.length < 2, lambda b: b.append(b.append(1.0)[-1]), lambda b: b, b),
        lambda b: lax.cond(b.length < 2, lambda b: repeat(loop(), 1, add_one, b), lambda b: b, b),
        lambda b: add_one(lax.cond(b.length < 2, lambda b: b, lambda b: b.pop()[0], b)),
        lambda b: choose(b.length < 2, jax.checkpoint(add_one)(b), b),
    ],
    ids=["where", "undone", "cond", "while", "read", "inner loop", "pop", "undone call"],
)
def test_an_append_that_does_not_happen_loses_nothing(guarded):
    start = jax.vmap(lambda has: tl.Buffer.empty(0.0, 2).append(1.0, has))(jnp.array([False, True]))
    assert repeat(loop(), 4, jax.vmap(guarded), start).length.tolist() == [2, 2]
    assert jax.vmap(lambda b: repeat(loop(), 4, guarded, b))(start).length.tolist() == [2, 2]


def test_the_branch_that_a_lane_takes_does_overflow():
    branch = lambda x: lax.cond(x > 0, lambda b: b.append(x)[-1], lambda b: x, full)
    full = tl.Buffer.empty(0.0, 1).append(1.0)
    assert repeat(loop(), 1, jax.vmap(branch), jnp.array([-1.0, -2.0])).tolist() == [-1, -2]
    with pytest.raises(RuntimeError, match="Buffer overflowed"):
        repeat(loop(), 1, jax.vmap(branch), jnp.array([-1.0, 2.0]))


def test_a_local_buffer_in_the_branch_that_a_lane_does_not_take():
    def last_positive(v):
        buf = tl.Buffer.empty(0.0, 2)
        for x in v:
            buf = buf.append(x, where=x > 0)
        return v * buf[-1]

    lane = lambda v: lax.cond(jnp.sum(v > 0) <= 2, last_positive, lambda v: v, v)
    got = repeat(loop(), 1, jax.vmap(lane), jnp.array([[1.0, 2, -1], [1, 2, 3]]))
    assert got.tolist() == [[2, 4, -2], [1, 2, 3]]


def test_a_truncated_gradient_is_not_mistaken_for_a_branch():
    def step(carry, t):
        i, x = choose(t % 2 == 0, carry, lax.stop_gradient(carry))
        return (i + 1, repeat(loop(throw=True), 400 * i, jnp.sin, x)), None

    with pytest.raises(RuntimeError, match="max_steps=300"):
        tl.scan(step, (jnp.int32(0), 1.0), jnp.arange(2))


def test_an_index_too_large_for_int32():
    with jax.enable_x64(False):
        buf = tl.Buffer.empty(0.0, 4, on_overflow="drop").extend(jnp.array([5.0, 6.0]))
        for i in (
            np.int64(2**32 + 1),
            np.array([1 - 2**32]),
            np.uint64(2**63),
            np.uint32(2**32 - 1),
        ):
            assert jax.jit(lambda buf: buf[i])(buf).sum() == 0
        assert jax.jit(lambda b: b.set(np.int64(2**32), 1.0))(buf)[0] == 5


def count_into(dtype, start, **options):
    step = lambda c: (c[0] + 1, c[1].append(c[0]))
    return repeat(loop(), 4, step, (start, tl.Buffer.empty(jnp.zeros((), dtype), 4, **options)))[1]


@pytest.mark.parametrize(
    "dtype, fits, wraps", [("int8", 124, 126), ("uint8", 0, -1), ("float16", 1.0, 1e5)]
)
def test_a_weakly_typed_entry_that_the_dtype_cannot_hold(dtype, fits, wraps):
    assert count_into(dtype, fits).to_arrays().tolist() == [fits + i for i in range(4)]
    with pytest.raises(RuntimeError, match=f"dtype {dtype}, which cannot hold"):
        count_into(dtype, wraps)
    with pytest.raises(ValueError, match=f"dtype {dtype}, which cannot hold"):
        tl.Buffer.empty(jnp.zeros((), dtype), 1).append(wraps if wraps != 126 else 128)


def test_such_an_entry_is_dropped_on_request():
    buf = count_into("int8", 126, on_overflow="drop")
    assert buf.to_arrays().tolist() == [126, 127] and buf.overflowed


def test_a_numpy_entry_that_jax_would_narrow():
    with jax.enable_x64(False):
        buf = tl.Buffer.empty(0, 2)
        assert buf.append(np.int64(7))[0] == 7
        with pytest.raises(ValueError, match="cannot hold"):
            buf.extend(np.array([1, 2**40]))


@pytest.mark.parametrize("bound", [None, 10**12])
def test_throw_at_the_most_steps(bound, monkeypatch):
    monkeypatch.setattr("treeloops._frontend.build.MAX_COUNT", 50)
    with pytest.raises(RuntimeError, match="the most that any loop can"):
        loop(max_steps=bound, throw=True)(lambda x: x > 0, lambda x: x + 1, 1.0)


@pytest.mark.parametrize(
    "dtype, fill", [(bool, np.nan), (bool, 2), ("float16", 1e9), ("uint8", -1), ("int32", 0.5)]
)
def test_a_fill_value_that_the_dtype_cannot_hold(dtype, fill):
    xs = jnp.zeros(3, dtype)
    run = lambda fill: tl.sliding_window_map(
        lambda w: w[0], xs, window=2, padding="causal", fill_value=fill
    )
    assert run(1).tolist() == jax.jit(run)(1).tolist() == [1, 0, 0]
    with pytest.raises(ValueError, match="cannot hold `fill_value"):
        run(fill)
    with pytest.raises(Exception, match="cannot hold this `fill_value"):
        eqx.filter_jit(run)(jnp.asarray(fill))


def test_a_fill_value_is_judged_by_the_dtype_that_jax_gives_the_data():
    with jax.enable_x64(False), pytest.raises(ValueError, match="dtype int32, which cannot hold"):
        tl.sliding_windows(np.arange(3), 2, padding="causal", fill_value=2**40)


def test_a_buffer_whose_length_was_cast():
    buf = tl.Buffer.empty(0.0, 400).extend(jnp.ones(301))
    cast = jax.tree.map(lambda x: x.astype(jnp.bfloat16), buf)
    uses = [lambda b: b.to_arrays(), lambda b: b.data, lambda b: b.mask, lambda b: b[0], list]
    uses += [
        lambda b: b.append(1.0),
        lambda b: b.pop(),
        lambda b: repeat(loop(), 1, lambda b: b, b),
    ]
    for use in uses:
        with pytest.raises(TypeError, match="`buf.map`"):
            use(cast)
    assert buf.map(lambda x: x.astype(jnp.bfloat16)).to_arrays().shape == (301,)


def test_map_keeps_the_unused_rows_out_of_it():
    def total(a, count):
        buf = tl.Buffer.empty(a, 3).append(a, count > 0).append(2 * a, count > 1)
        return buf.map(lambda x: {"y": a * jnp.log(x) + 1}).data["y"].sum()

    got = jax.jit(jax.vmap(jax.value_and_grad(total), (None, 0)))(2.0, jnp.arange(3))
    logs = np.log([1, 2, 8])
    assert_close(got, (2 * logs + np.arange(3), logs + np.arange(3)))


@pytest.mark.heavy
def test_errors_as_nan():
    environment = os.environ | {"EQX_ON_ERROR": "nan"}
    command = [sys.executable, "-m", "tests.errors_as_nan"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "all NaN" in result.stdout, result.stderr
