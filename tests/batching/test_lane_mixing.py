"""A batching rule that may mix lanes sees the whole batch, and other lanes still regroup."""

import re

import diffrax
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching

import treeloops as tl

from ..helpers import assert_close, loop, repeat, slow, tight

pytestmark = pytest.mark.usefixtures("on_a_cpu")

X = np.random.default_rng(0).normal(size=(64, 3))
STEPS = 1 + np.arange(64, dtype=np.int32) % 5


def lanes_lines(fn, *args):
    return re.findall(r"lanes: (.*)", tl.explain(fn, *args))


@jax.custom_batching.custom_vmap
def centred(x):
    return x


@centred.def_vmap
def _(size, batched, x):
    return x - x.mean(axis=0, keepdims=True), True


centred_p = Primitive("centred")
centred_p.def_abstract_eval(lambda x: x)
batching.primitive_batchers[centred_p] = lambda xs, dims: (
    xs[0] - xs[0].mean(axis=dims[0], keepdims=True),
    dims[0],
)


def in_the_batch(body, steps, x):
    """The oracle. A finished lane repeats its first step, and keeps its state."""
    start = x
    for k in range(5):
        active = (k < steps)[:, None]
        x = jnp.where(active, jax.vmap(body)(jnp.where(active, x, lax.stop_gradient(start))), x)
    return x


def with_jvp(function, tangent):
    op = jax.custom_jvp(function)
    op.defjvps(lambda t, _, x: tangent(x, t))
    return op


def with_vjp(cotangent):
    op = jax.custom_vjp(lambda x: x)
    op.defvjp(lambda x: (x, x), lambda x, g: (cotangent(x, g),))
    return op


def by_lineax(x):
    operator = lx.FunctionLinearOperator(lambda v: 2 * v + 0.1 * centred(x) * v, x)
    return lx.linear_solve(
        operator, x, lx.Normal(lx.CG(1e-12, 1e-12, max_steps=9)), throw=False
    ).value


MIXERS = {
    "custom_vmap": centred,
    "unknown primitive": centred_p.bind,
    "unvmap": lambda x: x * eqxi.unvmap_max((10 * x[0]).astype(int)).astype(float) / 20,
    "in a scan": lambda x: lax.scan(lambda x, _: (centred(x), None), x, length=2)[0],
    "in a checkpoint": jax.checkpoint(centred),
    "in a custom_jvp": with_jvp(centred, lambda x, t: t),
    "in a loop": lambda x: tl.fori_loop(0, 2, lambda _, x: centred(x), x),
    "in a root": lambda x: lax.custom_root(
        lambda y: y - x, x, lambda _, x: centred(x), lambda _, b: b
    ),
}


@pytest.mark.parametrize("batch_size", [None, 8])
@pytest.mark.parametrize("mix", MIXERS.values(), ids=MIXERS)
@pytest.mark.slow_after(6)
def test_a_rule_that_mixes_lanes_sees_them_all(mix, batch_size):
    body = lambda x: jnp.tanh(mix(x) + 0.3)
    ours = jax.vmap(lambda n, x: repeat(loop(batch_size=batch_size), n, body, x))
    assert_close(ours(STEPS, X), jax.jit(in_the_batch, static_argnums=0)(body, STEPS, X))
    assert re.match("All 64 lanes run together.* mix(es)? them", lanes_lines(ours, STEPS, X)[0])


def test_batch_size_does_not_split_even_lanes_that_a_rule_mixes():
    body = lambda x: jnp.tanh(centred(x) + 0.3)
    ours = jax.vmap(lambda x: tl.fori_loop(0, 5, lambda _, x: body(x), x, batch_size=8))
    assert_close(ours(X), in_the_batch(body, np.full(64, 5), X))


IN_RULES = {
    "vjp": with_vjp(lambda x, g: g * centred(x)),
    "jvp": with_jvp(lambda x: x, lambda x, t: t * centred(x)),
}


def gradient(order, lane):
    batch = jax.vmap(lane)
    if order == "vmap of grad":
        return jax.vmap(jax.grad(lambda n, x: lane(n, x).sum(), 1))
    if order == "grad of nested":
        twice = jax.vmap(batch, (None, 0))
        return jax.grad(lambda n, x: twice(n, jnp.stack([x, x])).sum() / 2, 1)
    return jax.grad(lambda n, x: batch(n, x).sum(), 1)


@pytest.mark.parametrize("batch_size", [8, slow(None), slow(1)])
@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad", slow("grad of nested")])
@pytest.mark.parametrize("name", ["vjp", slow("jvp")])
def test_a_derivative_rule_that_mixes_lanes_sees_them_all(name, order, batch_size):
    body = lambda x: jnp.tanh(IN_RULES[name](x) + 0.3)
    lane = lambda n, x: repeat(loop(tight(), batch_size=batch_size), n, body, x)
    expected = jax.jit(jax.grad(lambda x: in_the_batch(body, STEPS, x).sum()))(X)
    assert_close(jax.jit(gradient(order, lane))(STEPS, X), expected)


def test_a_second_derivative_rule_that_mixes_lanes_sees_them_all():
    slope = with_jvp(jnp.cos, lambda x, t: t * centred(x))
    body = with_jvp(jnp.sin, lambda x, t: t * slope(x))
    ours = jax.vmap(lambda n, x: repeat(loop(batch_size=8), n, body, x))
    push = lambda fn: lambda x: jax.jvp(fn, (x,), (np.ones_like(X),))[1]
    first, second = push(lambda x: ours(STEPS, x)), push(push(lambda x: ours(STEPS, x)))
    assert_close(second(X), jax.jit(push(push(lambda x: in_the_batch(body, STEPS, x))))(X))
    assert lanes_lines(first, X)[0].startswith("64 lanes run 8 at a time")


def an_ode(x):
    term = diffrax.ODETerm(lambda t, y, _: -y * y)
    controller = diffrax.PIDController(1e-3, 1e-3)
    return diffrax.diffeqsolve(
        term, diffrax.Heun(), 0.0, 1.0, 0.1, x, stepsize_controller=controller
    ).ys[0]


HARMLESS = {
    "sequential_vmap": jax.custom_batching.sequential_vmap(jnp.sin),
    "lineax": lambda x: lx.linear_solve(lx.MatrixLinearOperator(jnp.diag(x)), x).value,
    "a solve": lambda x: tl.fixed_point(lambda y, x: jnp.cos(y) * x, tl.Anderson(), x, x).value,
    "optimistix": lambda x: optx.root_find(lambda y, x: y - x, optx.Newton(1e-6, 1e-6), x, x).value,
    "diffrax": an_ode,
    "sorting and drawing": lambda x: x[
        jnp.searchsorted(x, jax.random.normal(jax.random.key(0), 3))
    ],
}


@pytest.mark.parametrize("body", HARMLESS.values(), ids=HARMLESS)
@pytest.mark.slow_after(2)
def test_a_library_that_treats_lanes_apart_lets_them_regroup(body, relaxed):
    ours = jax.vmap(lambda n, x: repeat(loop(batch_size=8), n, body, x))
    assert lanes_lines(ours, STEPS, X)[0].startswith("64 lanes run 8 at a time")


def test_a_rule_inside_a_linear_operator_is_found():
    ours = jax.vmap(lambda n, x: repeat(loop(batch_size=8), n, by_lineax, x))
    assert "`custom_vmap` rule may mix them" in lanes_lines(ours, STEPS, X)[0]


class Widest:
    """The identity, which notes the most lanes that it has met at once."""

    def __init__(self):
        self.lanes = 0

    def _note(self, x):
        self.lanes = max(self.lanes, x.size)
        return np.ones_like(x)

    def __call__(self, x):
        first = lax.stop_gradient(x[0])
        return x * jax.pure_callback(self._note, first, first, vmap_method="broadcast_all")


@pytest.mark.heavy
def test_a_batch_inside_a_solve_keeps_its_batch_size():
    widest = Widest()
    lane = lambda n, x: repeat(loop(batch_size=8), n, lambda x: jnp.cos(widest(x)), x)
    fn = lambda x: (
        tl.fixed_point(lambda y, _: 0.5 * jax.vmap(lane)(STEPS, y), tl.Anderson(), x).value
    )
    y = jax.block_until_ready(fn(X))
    assert widest.lanes == 8
    assert_close(y, 0.5 * in_the_batch(jnp.cos, STEPS, y), 1e-6)
    assert any(line.startswith("64 lanes run 8 at a time") for line in lanes_lines(fn, X))


@pytest.mark.slow
def test_an_inner_batch_keeps_its_batch_size_in_a_masked_lane():
    rule = with_vjp(lambda x, g: g + 0.1)
    inner = jax.vmap(lambda n, x: repeat(loop(batch_size=8), n, lambda x: jnp.cos(rule(x)), x))
    outer = jax.vmap(lambda n, x: repeat(loop(), n, lambda x: inner(STEPS, x), x), (0, None))
    ours = jax.grad(lambda x: outer(np.array([1, 2]), x).sum())

    def one_lane(n, x):
        step = lambda x, k: (lax.cond(k < n, lambda: jnp.cos(rule(x)), lambda: x), None)
        return lax.scan(step, x, np.arange(5, dtype=np.int32))[0]

    each = lambda x: lax.map(lambda args: one_lane(*args), (STEPS, x))
    assert_close(jax.jit(ours)(X), jax.jit(jax.grad(lambda x: (each(x) + each(each(x))).sum()))(X))
    assert not lanes_lines(ours, X)[1].startswith("All")


@pytest.mark.slow
def test_an_inner_batch_that_reads_a_table_keeps_its_batch_size():
    def run(while_loop, table):
        def lane(n, x):
            step = lambda c: (c[0] + 1, jnp.sin(c[1] + table[c[0] + n]))
            return while_loop(lambda c: c[0] < n, step, (np.int32(0), x))[1]

        return tl.fori_loop(0, 2, lambda _, x: jax.vmap(lane)(STEPS, x), X).sum()

    def masked(cond, body, init):
        step = lambda c, _: (lax.cond(cond(c), body, lambda c: c, c), None)
        return lax.scan(step, init, length=5)[0]

    table = jnp.linspace(0, 99, 3 * 2**15).reshape(-1, 3)
    slope = lambda while_loop: jax.grad(lambda table: run(while_loop, table))
    assert lanes_lines(slope(loop(batch_size=8)), table)[0].startswith("64 lanes run 8 at a time")
    assert_close(jax.jit(slope(loop(batch_size=8)))(table), jax.jit(slope(masked))(table))


def test_explain_says_why_batch_size_does_not_split_even_lanes():
    body = lambda i, x: lax.cond(i > 1, jnp.sin, jnp.cos, x)
    ours = jax.vmap(lambda x: tl.fori_loop(0, 3, body, x, batch_size=8))
    assert "would give a batch axis to a `cond`" in lanes_lines(ours, X)[0]
