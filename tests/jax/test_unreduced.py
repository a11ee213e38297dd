"""Arrays that are `reduced` or `unreduced` over a mesh axis, against `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import reshard

import treeloops as tl

from ..helpers import DEFAULT, assert_close, loop, slow, tight

REDUCED, UNREDUCED = P(reduced={"x"}), P(unreduced={"x"})
unreduced = lambda x: lax.pcast(x, "x", to="unreduced")


@pytest.fixture
def args():
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        rng = np.random.default_rng(0)
        layouts = [((4, 4), P()), ((2, 4), P("x")), ((5, 2, 4), P(None, "x"))]
        yield [jax.device_put(rng.normal(size=shape), spec) for shape, spec in layouts]


def a_weight(scan, w, x, xs):
    w = reshard(w, REDUCED)
    return scan(lambda x, row: (jnp.tanh(x @ w + row), None), x, xs)[0].sum()


def a_weight_for_each_step(scan, w, x, xs):
    ws = reshard(jnp.stack([w * k for k in range(5)]), REDUCED)
    return scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0].sum()


def a_sum_and_its_terms(scan, w, x, xs):
    def step(carry, row):
        x = jnp.tanh(carry[1] @ w + row)
        term = jnp.einsum("bi,bj->ij", x, row, out_sharding=UNREDUCED)
        return (carry[0] + term, x), term

    (total, _), terms = scan(step, (reshard(jnp.zeros((4, 4)), UNREDUCED), x), xs)
    return jnp.sum(reshard(total, P()) ** 2) + jnp.sum(reshard(terms, P()) ** 2)


def a_sum_that_the_gradient_reads(scan, w, x, xs):
    def step(total, row):
        return total + jnp.einsum(
            "bi,bj->ij", jnp.sin(row @ reshard(total, P())), row, out_sharding=UNREDUCED
        ), None

    return jnp.sum(reshard(scan(step, reshard(w, UNREDUCED), xs)[0], P()) ** 2)


def per_device(device):
    @functools.wraps(device)
    def total(scan, w, x, xs):
        specs = {"in_specs": (REDUCED, P("x"), P(None, "x")), "out_specs": P("x")}
        run = jax.shard_map(functools.partial(device, scan), **specs)
        return run(reshard(w, REDUCED), x, xs).sum()

    return total


@per_device
def a_weight_and_a_sum_per_device(scan, w, x, xs):
    def step(carry, row):
        x = jnp.tanh(carry[1] @ w + row)
        return (carry[0] + unreduced(x), x), unreduced(x)

    (total, x), terms = scan(step, (unreduced(x), x), xs)
    return x * lax.psum(total, "x") + lax.psum(terms, "x").sum(axis=0)


@per_device
def a_carried_weight_per_device(scan, w, x, xs):
    step = lambda c, row: ((c[0] + c[0], jnp.tanh(c[1] @ c[0] + row)), None)
    return scan(step, (w, x), xs)[0][1]


CASES = [
    a_weight,
    a_sum_that_the_gradient_reads,
    a_weight_and_a_sum_per_device,
    slow(a_sum_and_its_terms),
    slow(a_weight_for_each_step),
    slow(a_carried_weight_per_device),
]


@pytest.mark.parametrize(
    "adjoint, wrap",
    [(tight(), lambda f: f), slow(DEFAULT, lambda f: f), slow(tight(), jax.checkpoint)],
)
@pytest.mark.parametrize("fn", CASES)
def test_values_and_gradients_are_those_of_lax(args, fn, adjoint, wrap):
    in_shard_map = fn in (a_weight_and_a_sum_per_device, a_carried_weight_per_device)
    if in_shard_map and jax.__version_info__ < (0, 12):
        pytest.skip("`lax.scan` has no gradient here in this JAX.")
    ours = lambda step, *rest: tl.scan(wrap(step), *rest, adjoint=adjoint)
    both = lambda scan: jax.jit(jax.value_and_grad(functools.partial(fn, scan), (0, 1, 2)))(*args)
    if fn in (a_sum_and_its_terms, a_sum_that_the_gradient_reads) and jax.__version_info__ < (
        0,
        12,
    ):
        with pytest.raises(NotImplementedError, match="unreduced array.*Upgrade"):
            both(ours)
    else:
        assert_close(both(ours), both(lax.scan))


@pytest.mark.parametrize("lockstep", [False, True])
def test_devices_may_take_different_numbers_of_steps(args, lockstep):
    @per_device
    def fn(while_loop, w, x, xs):
        steps = 2 + lax.axis_index("x")
        shared = lambda x: 0 * lax.psum(lax.stop_gradient(x), "x") if lockstep else 0
        if while_loop:
            body = lambda c: (c[0] + 1, jnp.tanh(c[1] @ w) + shared(c[1]), c[2] + unreduced(c[1]))
            _, x, total = while_loop(lambda c: c[0] < steps, body, (0, x, unreduced(x)))
            return x * lax.psum(total, "x")
        total = x
        for k in range(3):
            x, total = jnp.where(k < steps, jnp.tanh(x @ w), x), total + jnp.where(k < steps, x, 0)
        return x * lax.psum(total, "x")

    both = lambda run: jax.jit(jax.value_and_grad(functools.partial(fn, run), (0, 1)))(*args)
    assert_close(both(loop(tight())), both(None))
