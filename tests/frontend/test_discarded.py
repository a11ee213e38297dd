"""A small value that `jnp.where` discards sends nothing back through a gradient."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import treeloops as tl

from ..helpers import assert_close, each_lane, python_scan, slow


def python_where(flag, yes, no):
    return yes() if flag else no()


def eager_where(flag, yes, no):
    return jnp.where(flag, yes(), no())


def one_choice(where, x, a):
    return where(x > 0, lambda: a * jnp.sqrt(x) - 1, lambda: a - x)


def flag_from_the_candidate(where, x, a):
    candidate = lambda: a * jnp.log(x) / (x - a)
    return where(jnp.abs(candidate()) < 9, candidate, lambda: a * a - x) - 2


def nested_choices(where, x, a):
    inner = lambda: a * where(a > 0, lambda: jnp.sqrt(x), lambda: 1 / x)
    return where(x < 0, lambda: a - x, inner) - 1.7 * a


def in_a_cond(where, x, a):
    if where is python_where:
        return one_choice(where, x, a)
    return lax.cond(a > 0, lambda: one_choice(where, x, a), lambda: x)


BODIES = one_choice, flag_from_the_candidate, nested_choices, in_a_cond


def final(scan, where, body):
    return lambda a: scan(lambda x, _: (body(where, x, a), x), -a, jnp.zeros(5))[0]


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("order", [1, slow(2)])
def test_a_discarded_nan_stays_out_of_the_gradient(body, order):
    derivative = jax.grad if order == 1 else lambda fn: jax.grad(jax.grad(fn))
    a = jnp.array([0.3, 0.7])
    assert jnp.isnan(jax.grad(final(lax.scan, eager_where, body))(a[0]))
    got = jax.jit(jax.vmap(derivative(final(tl.scan, eager_where, body))))(a)
    assert_close(got, each_lane(derivative(final(python_scan, python_where, body)), a))


def test_a_nan_that_is_chosen_stays():
    step = lambda x, _: (jnp.where(x < 1, jnp.sqrt(x), x), None)
    assert jnp.isnan(jax.grad(lambda x: tl.scan(step, x, length=2)[0])(-1.0))
