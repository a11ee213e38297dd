"""Past a stated limit, a quick error; below it, tracing that is linear in the size of the body."""

import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import treeloops as tl

from ..helpers import DIRECT, loop, repeat, slow

windows = lambda **options: tl.sliding_windows(jnp.ones(3), **{"window": 2} | options)
halve = lambda run: run(lambda x: x > 1, lambda x: x / 2, 8.0)
MANY = tl.RecursiveCheckpointAdjoint(10**9)


@pytest.mark.parametrize(
    "name, limit, call",
    [
        ("`capacity`", 2**31 - 1, lambda: tl.Buffer.empty(0.0, 2**31)),
        ("`capacity`", 2**31 - 1, lambda: tl.Buffer.empty(0.0, 1).grow(2**31)),
        ("`k`", 2**31 - 1, lambda: tl.Buffer.empty(0.0, 1).last(2**31)),
        ("`stride`", 2**31 - 1, lambda: windows(stride=2**32)),
        ("`window`", 2**31 - 1, lambda: windows(window=2**32)),
        ("dilation`", 2**31 - 1, lambda: windows(window=5, dilation=2**30)),
        ("`length`", 2**31 - 1, lambda: tl.scan(lambda c, _: (c, None), 0, length=2**31)),
        ("`checkpoints`", 2**24, lambda: halve(loop(MANY, None))),
        ("`history_length`", 2**14, lambda: tl.LBFGS(history_length=10**6)),
        ("`max_steps`", 2**31 - 1, lambda: halve(loop(DIRECT, 2**40))),
        (
            "`max_steps`",
            2**31 - 1,
            lambda: tl.minimise(lambda y, _: y, tl.LBFGS(), 0.0, history=True, max_steps=2**40),
        ),
    ],
)
def test_past_a_limit(name, limit, call):
    with pytest.raises(ValueError, match=f"{name},? must be at most {limit}"):
        call()


def test_a_bound_limits_the_checkpoints():
    run = lambda x: repeat(loop(MANY, 1000), 3, lambda x: x * x, x)
    assert jax.grad(run)(1.0) == 8


def calls(fn):
    """The Python functions that `fn` enters, which stand in for its time."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        fn()
    finally:
        sys.setprofile(None)
    return count


def in_cond(step):
    return lambda xs: lax.cond(jax.tree.leaves(xs)[0].sum() > 0, step, lambda xs: xs, xs)


sines = lambda xs: [jnp.sin(x) for x in xs]
appends = lambda bufs: [buf.append(jnp.sin(buf[-1])) for buf in bufs]
as_buffers = lambda xs: [tl.Buffer.empty(x, 4).append(x) for x in xs]
# How to make the carry of a list of scalars, and the body.
SHAPES = {
    "cond": (list, in_cond(sines)),
    "buffers": (as_buffers, appends),
    "buffers in cond": (as_buffers, lambda b: lax.cond(b[0][0] > 0, appends, lambda b: b, b)),
    "nested": (as_buffers, lambda bufs: repeat(loop(), 2, appends, bufs)),
    # A derivative gets one leaf further with each step.
    "delay line": (
        lambda xs: [xs[0]] + [jnp.zeros(())] * (len(xs) - 1),
        lambda xs: [jnp.sin(x) for x in [xs[-1], *xs[:-1]]],
    ),
}


@pytest.mark.parametrize(
    "name, transform, size",
    [
        ("cond", lambda f: f, 40),
        *(slow(name, lambda f: f, 12) for name in ("buffers", "buffers in cond", "nested")),
        slow("cond", jax.grad, 20),
        slow("delay line", jax.grad, 10),
    ],
)
def test_lowering_is_linear_in_the_leaves(name, transform, size):
    start, body = SHAPES[name]

    def work(leaves):
        def total(xs, n):
            outs = jax.tree.leaves(repeat(loop(), n, lambda c: body(c), start(xs)))
            return sum(x.sum() for x in outs if x.dtype == float)

        return calls(lambda: jax.jit(transform(total)).lower([1.0] * leaves, 2))

    work(2)
    few, more, most = (work(3 + i * size) for i in range(3))
    assert most - more <= 1.05 * (more - few)
