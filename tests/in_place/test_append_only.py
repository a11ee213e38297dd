"""The proof that a Buffer only grows: what it accepts, and where it gives up."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.lax import stop_gradient as sg

import treeloops as tl

from ..helpers import assert_close, is_append_only, loop, python_loop, repeat, tight


def four_steps(body, a):
    x, buf = repeat(loop(max_steps=1000), 4, body, (a, tl.Buffer.empty(a, 8).append(a)))
    return x + buf[-1]


def test_reading_a_stopped_buffer():
    def run(a):
        def body(c):
            x, buf = c
            old, buf = sg(buf), buf.append(a * x)
            return x + jnp.sin(old[-1]), buf

        return four_steps(body, a)

    for mode in (jax.grad, jax.jacfwd):
        assert_close(jax.jit(mode(run))(0.7), 4.32296, 1e-5)


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("inner", [jax.grad, jax.jacfwd])
@pytest.mark.slow_after(1)
def test_appending_to_a_stopped_buffer(outer, inner):
    run = lambda a: four_steps(lambda c: (c[0] + jnp.sin(c[1][-1]), sg(c[1]).append(a * c[0])), a)
    assert_close(jax.jit(outer(inner(run)))(0.7), -9.50693, 1e-5)


def adopted(buf, while_loop=None):
    return repeat(while_loop or loop(), 1, lambda _: buf, tl.Buffer.empty(0.0, buf.capacity))


def table(buf):
    return jax.tree.leaves(buf)[0]


def test_an_inner_loop_that_adopts_the_buffer():
    def run(a):
        body = lambda c: (c[0] * table(adopted(c[1])).sum(), c[1].append(a * c[0]))
        return repeat(loop(max_steps=1000), 3, body, (a, tl.Buffer.empty(a, 8).append(a)))[0]

    assert_close(jax.grad(run)(0.9), 20.28296, 1e-6)


def with_length(buf, length):
    return eqx.tree_at(lambda b: b.length, buf, length)


def old_table_at_a_carried_length(run, x, b):
    step = lambda c: (c[0] + with_length(b, c[1].length)[-1], c[1].append(x))
    return repeat(run, 2, step, (x, b))


def old_table_at_a_scanned_length(run, x, b):
    step = lambda c, _: ((c[0] + with_length(b, c[1])[-1], c[1] + 1), None)
    return lax.scan(step, (x, b.length), length=2)[0][0], b.append(x)


def inner_condition_reads(run, x, b):
    going = lambda c: (c[1] < 2) & (run is python_loop or c[0][-1] < 99)
    return x, run(going, lambda c: (c[0].append(x * c[0][-1]), c[1] + 1), (b, 0))[0]


# Each maps (loop, x, buffer) to (x, buffer).
PROVEN = {
    "old version": lambda run, x, b: (x + b[-1], b.append(x).append(x * b[0])),
    "stopped read": lambda run, x, b: (lambda new: (x + new[-2] * sg(b)[-1], new))(b.append(x)),
    "cond": lambda run, x, b: (x + b[-1], lax.cond(x > 1, lambda: b.append(x), lambda: b)),
    "nested append": inner_condition_reads,
    "read in scan": lambda run, x, b: (
        lax.scan(lambda y, _: (y * b[-1], None), x, length=2)[0],
        b.append(x),
    ),
    "read in checkpoint": lambda run, x, b: (
        jax.checkpoint(lambda b: x + b.data.sum())(b),
        b.append(x),
    ),
}
UNPROVEN = {
    "stopped": lambda run, x, b: (x + b[-1], sg(b.append(x))),
    "stopped in cond": lambda run, x, b: (x + b[-1], lax.cond(x > 1, sg, lambda b: b, b).append(x)),
    "adopted": lambda run, x, b: (x + table(adopted(b, run)).sum(), b.append(x)),
    "raw table": lambda run, x, b: (x + table(b).sum(), b.append(x)),
    "raw table of a fork": lambda run, x, b: (x + table(b.append(x * x)).sum(), b.append(x)),
    "fork in cond": lambda run, x, b: (
        lax.cond(x > 1, lambda: b.append(x * x)[-1], lambda: x),
        b.append(x),
    ),
    "fork in a loop": lambda run, x, b: (
        repeat(run, 2, lambda c: (c[0] + c[1][-1], c[1].append(c[0])), (x, b))[0],
        b.append(x),
    ),
    "later length": lambda run, x, b: (lambda new: (x + with_length(b, new.length)[-1], new))(
        b.append(x)
    ),
    "carried length": old_table_at_a_carried_length,
    "scanned length": old_table_at_a_scanned_length,
    "unknown operation": lambda run, x, b: (x + b[-1], lax.optimization_barrier(b).append(x)),
}


def program(name, while_loop):
    def run(a):
        def body(c):
            x, buf = (PROVEN | UNPROVEN)[name](while_loop, a * c[0], c[1])
            return 1 + jnp.sin(x), buf

        x, buf = repeat(while_loop, 4, body, (a, tl.Buffer.empty(a, 16).append(a)))
        return x + buf[-1]

    return run


@pytest.mark.parametrize("name", [*PROVEN, *UNPROVEN])
def test_the_verdict(name):
    assert is_append_only(program(name, loop()), 0.8) == (name in PROVEN)


@pytest.mark.parametrize("name", [*PROVEN, *UNPROVEN])
@pytest.mark.slow
def test_either_verdict_gives_the_right_gradient(name):
    loops = loop(tight()), python_loop
    assert_close(*(jax.jit(jax.value_and_grad(program(name, run)))(0.8) for run in loops))
