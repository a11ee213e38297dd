"""Derivatives of every order and mode, against Python loops and closed forms."""

import itertools

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import treeloops as tl
from treeloops._memory.plans import RevolvePlan

from ..helpers import (
    Counter,
    assert_close,
    every_adjoint,
    loop,
    programs,
    python_loop,
    repeat,
    rotate,
    tight,
)

X = np.array([0.3, 1.0, 0.4])


def orbit(while_loop, v, steps=7):
    return repeat(while_loop, steps, lambda x: rotate(x, v[2]), v[:2])


def energy(while_loop, v):
    return jnp.sum(orbit(while_loop, v) ** 3)


def compare(transform, fn, *args):
    expected = transform(lambda *a: fn(python_loop, *a))(*args)
    for adjoint in (tight(), tl.DirectAdjoint()):
        assert_close(jax.jit(transform(lambda *a: fn(loop(adjoint), *a)))(*args), expected)


@every_adjoint
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_every_mix_of_forward_and_reverse(adjoint):
    power = lambda a: repeat(loop(adjoint), 6, lambda x: x * a, 1.0)
    modes = jax.jacfwd, jax.grad
    assert [mode(power)(1.5) for mode in modes] == [45.5625] * 2
    for outer, inner in itertools.product(modes, repeat=2):
        assert outer(inner(power))(1.5) == 151.875


def transpose_of_jvp(f):
    return lambda v: jax.linear_transpose(lambda t: jax.jvp(f, (v,), (t,))[1], v)(1.0)


def transpose_of_batched_linearize(f):
    def run(v):
        batched = jax.vmap(jax.linearize(f, v)[1])
        return jax.linear_transpose(batched, jnp.eye(3))(jnp.arange(3.0))

    return run


TRANSFORMS = {
    "linearize": lambda f: lambda v: jax.linearize(f, v)[1](v),
    "transpose of jvp": transpose_of_jvp,
    "transpose of vmap of linearize": transpose_of_batched_linearize,
    "transpose of vjp": lambda f: lambda v: jax.linear_transpose(jax.vjp(f, v)[1], 1.0)((v,)),
    "grad of linearize": lambda f: jax.grad(lambda v: jax.linearize(f, v)[1](v)),
    "linearize of grad": lambda f: lambda v: jax.linearize(jax.grad(f), v)[1](v),
    "hessian": jax.hessian,
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(f)),
    "third, reverse": lambda f: jax.jacrev(jax.jacrev(jax.grad(f))),
    "third, mixed": lambda f: jax.jacrev(jax.jacfwd(jax.grad(f))),
    "checkpoint": lambda f: jax.value_and_grad(jax.checkpoint(f)),
    "checkpoint, twice": lambda f: jax.jacrev(jax.grad(jax.checkpoint(f))),
    "checkpoint of grad": lambda f: jax.jacrev(jax.checkpoint(jax.grad(f))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.slow_after(4)
@pytest.mark.heavy
def test_transform(name):
    compare(TRANSFORMS[name], energy, jnp.array(X))


def in_itself(while_loop, v):
    def body(c):
        i, x = c
        return i + 1, repeat(while_loop, i, lambda y: rotate(y, v[2] * x[0]), x)

    return while_loop(lambda c: c[0] < 4, body, (0, v[:2]))[1][0]


def in_scan(while_loop, v):
    step = lambda x, _: (repeat(while_loop, 3, lambda y: rotate(y, v[2]), x), x)
    if while_loop is python_loop:
        return step(step(v[:2], None)[0], None)[0][0]
    return lax.scan(step, v[:2], length=2)[0][0]


def in_cond(while_loop, v):
    if while_loop is python_loop:
        return energy(while_loop, v)
    return lax.cond(v[0] > 0, lambda: energy(while_loop, v), lambda: v[1])


def lax_inside(while_loop, v):
    def body(x):
        x = lax.scan(lambda y, _: (rotate(y, v[2]), None), x, length=2)[0]
        return lax.cond(x[0] > 0, jax.checkpoint(jnp.sin), lambda y: y * v[2], x)

    return repeat(while_loop, 4, body, v[:2])[0]


def in_place(while_loop, v):
    def body(c):
        i, x = c
        return i + 1, x.at[i % 3].set(jnp.sin(x[(i + 1) % 3]) * x[i % 3] + v[i % 2])

    return while_loop(lambda c: c[0] < 7, body, (0, v))[1].sum()


def closures(while_loop, v):
    return while_loop(lambda x: x < 5 * v[1], lambda x: x * (1 + v[0]) + v[2], v[0])


@pytest.mark.parametrize("fn", [in_itself, in_scan, in_cond, lax_inside, in_place, closures])
@pytest.mark.slow
def test_composition(fn):
    def transform(f):
        gradient = jax.grad(f)
        return lambda v: (jax.jvp(gradient, (v,), (v,)), jax.vjp(gradient, v)[1](v))

    compare(transform, fn, jnp.array(X))


@jax.custom_vjp
def skewed(x):
    return jnp.sin(x)


# Not the true derivative, so that a result shows whether the rule was used.
skewed.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * x**2,))


def equinox_loop(kind):
    step = lambda c: (c[0] + 1, jnp.sin(c[1]) + 0.1 * c[1])
    cond = lambda c: c[0] < 2
    return lambda x: eqxi.while_loop(cond, step, (0, x), max_steps=3, kind=kind)[1]


grad_of_grad = lambda f: jax.value_and_grad(jax.grad(f))


@pytest.mark.parametrize(
    "inner, transform",
    [
        (skewed, grad_of_grad),
        (skewed, jax.hessian),
        # On its own, Equinox's checkpointed loop has no grad of grad.
        (equinox_loop("checkpointed"), jax.hessian),
        (equinox_loop("bounded"), grad_of_grad),
    ],
)
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_bodies_with_their_own_rules(inner, transform):
    def fn(while_loop, a):
        return repeat(while_loop, 3, lambda x: inner(x * a) + x, a)

    compare(transform, fn, jnp.array(0.7))


@pytest.mark.heavy
def test_constants_that_appear_only_in_a_derivative():
    # The rule closes over an array inside `jit`, as Optimistix's and Lineax's rules do.
    scale = jax.custom_jvp(lambda x: x * X)
    scale.defjvp(jax.jit(lambda primals, tangents: (primals[0] * X, tangents[0] * X)))
    fn = lambda while_loop, v: repeat(while_loop, 3, lambda x: jnp.sin(scale(x)), v).sum()
    compare(lambda f: lambda v: jax.vjp(jax.grad(f), v)[1](v), fn, jnp.array(X))


@pytest.mark.heavy
def test_a_body_with_operations_that_jax_expands_late():
    def fn(while_loop, v):
        body = lambda x: x * v[jnp.searchsorted(jnp.sort(v), x) % 3] + jnp.nanmax(v)
        return repeat(while_loop, 4, body, v[0])

    compare(jax.value_and_grad, fn, jnp.array(X))
    assert_close(fn(loop(), jnp.array(X)), fn(python_loop, jnp.array(X)))


@every_adjoint
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_unused_infinite_derivatives_poison_nothing(adjoint):
    run = loop(adjoint)

    def unused_output(a):
        inner = lambda c: repeat(run, 2, lambda c: (c[0] * a, jnp.sqrt(c[1] * a)), c)
        return repeat(run, 2, inner, (1.0, 0.0))[0]

    def constant_input(a):
        return repeat(run, 4, lambda c: (c[0] * a + jnp.sqrt(c[1]), c[1] * 2), (1.0, 0.0))[0]

    for fn, mode in itertools.product([unused_output, constant_input], [jax.grad, jax.jacfwd]):
        assert mode(fn)(2.0) == 32.0


def test_a_constant_closure_has_no_cotangent():
    def total(x, w):
        return repeat(loop(), 5, lambda x: jnp.tanh(w @ x), x).sum()

    def sums_into_w(argnums):
        text = jax.jit(jax.grad(total, argnums)).lower(jnp.ones(37), jnp.eye(37)).as_text()
        made = [line for line in text.splitlines() if line.endswith("tensor<37x37xf64>")]
        return [line for line in made if "stablehlo.add" in line or "dot" in line]

    assert sums_into_w((0, 1)) and not sums_into_w(0)


@pytest.mark.parametrize("block", [1, 2])
@pytest.mark.usefixtures("on_a_cpu")
def test_tight_replays_three_steps_of_a_scalar_across_blocks(block):
    counter = Counter()
    run = lambda x, n: repeat(loop(tight(block=block)), n, lambda x: jnp.sin(counter(x)), x)
    forward, backward = programs(jax.grad(run), 1.0, 3)
    assert (
        forward.saves.plan == backward.restores.plan == RevolvePlan(slots=2, block=block)
        and block < 3
    )
    jax.jit(jax.grad(run))(1.0, 7).block_until_ready()
    # Some steps run a third time, from a checkpoint before their own block.
    assert counter.count > 14


@pytest.mark.parametrize("steps", [0, 1, 255, 256, 257, 1500])
@pytest.mark.slow_after(2)
def test_blocks_and_eviction(steps):
    def run(scan, v):
        def step(c, _):
            i, x = c
            return (i + 1, jnp.where(i < steps, rotate(x, v[2]), x)), None

        return scan(step, (0, v[:2]), length=1500)[0][1][0]

    ours = lambda v: orbit(loop(tl.RecursiveCheckpointAdjoint(2), None), v, steps)[0]
    assert_close(jax.grad(ours)(jnp.array(X)), jax.grad(run, 1)(lax.scan, jnp.array(X)))


def test_float32():
    v = jnp.array(X, jnp.float32)
    gradient = jax.grad(energy, 1)(loop(tight()), v)
    assert gradient.dtype == jnp.float32
    assert_close(gradient, jax.grad(energy, 1)(python_loop, jnp.array(X)), 1e-4)


@every_adjoint
@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.slow_after(2)
def test_a_check_in_the_body_fires_under_grad(adjoint, scan):
    def run(x):
        body = lambda x: 2 * eqx.error_if(x, x > 3, "too large")
        if scan:
            return tl.scan(lambda x, _: (body(x), None), x, length=3, adjoint=adjoint)[0]
        return repeat(loop(adjoint), 3, body, x)

    gradient = eqx.filter_jit(jax.grad(run))
    assert gradient(jnp.array(0.1)) == 8
    with pytest.raises(Exception, match="too large"):
        gradient(jnp.array(1.0))
