"""The first pass tapes the first steps of a loop, so that those are not replayed."""

import jax
import jax.numpy as jnp
import pytest

import treeloops as tl

from ..helpers import (
    DEFAULT,
    Counter,
    assert_close,
    each_lane,
    loop,
    python_loop,
    repeat,
    rotate,
    scratch_bytes,
    tight,
)

MIB = 2**20


def final(run, a, n, body=rotate):
    return repeat(run, n, lambda x: body(x, a), jnp.ones(2))[0]


def exact(a, n):
    return jax.grad(final, 1)(python_loop, a, n)


@pytest.mark.parametrize("max_steps", [4096, None])
@pytest.mark.slow_after(1)
def test_a_short_loop_is_not_replayed(max_steps):
    counter = Counter()
    body = lambda x: jnp.sin(counter(x))
    fn = jax.grad(lambda x: repeat(loop(DEFAULT, max_steps), 50, body, x).sum())
    fn(jnp.ones(8192)).block_until_ready()
    assert counter.count == 50


@pytest.mark.parametrize("block", [2, 1, 6])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_every_count_of_steps(block):
    counter, adjoint = Counter(), tight(20, block, prefix=6)
    body = lambda x, a: rotate(counter(x), a)
    fn = jax.jit(jax.grad(lambda a, n: final(loop(adjoint), a, n, body)))
    for n in range(15):
        counter.count = 0
        assert_close(fn(0.3, n), exact(0.3, n))
        # A replay overwrites the last block's worth of rows.
        assert counter.count == (n if n <= 6 else 2 * n - (6 - block))


def test_a_backward_pass_can_be_run_twice():
    _, back = jax.vjp(lambda a: final(loop(tight(2, 2, prefix=4)), a, 9), 0.3)
    assert_close([back(1.0)[0], back(2.0)[0]], [exact(0.3, 9), 2 * exact(0.3, 9)])


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_uneven_lanes(outside):
    fn = lambda a, n: final(loop(tight(2, 2, prefix=4)), a, n)
    lanes = jax.vmap(jax.grad(fn)) if outside else jax.grad(lambda *xs: jax.vmap(fn)(*xs).sum())
    a = jnp.array([0.3, 0.5, 0.7])
    for n in jnp.array([[0, 3, 4], [1, 9, 5]]):
        assert_close(lanes(a, n), each_lane(exact, a, n))


@pytest.mark.slow
@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
def test_second_derivatives(outer):
    second = lambda run, n: outer(jax.grad(lambda a: final(run, a, n)))(0.3)
    for n in (3, 7):
        assert_close(second(loop(tight(2, 2, prefix=4)), n), second(python_loop, n))


def test_lanes_do_not_multiply_the_head():
    one = lambda x: repeat(loop(max_steps=4096), 5, jnp.sin, x).sum()
    xs = jnp.ones((64, 8192))
    assert "ends within 64 steps" in tl.explain(jax.grad(one), xs[0])
    assert "ends within" not in tl.explain(jax.vmap(jax.grad(one)), xs)
    assert scratch_bytes(jax.vmap(jax.grad(one)), xs) <= 60 * xs.nbytes + 64 * MIB // 2


@pytest.mark.parametrize("budget", [{"checkpoints": 4}, {"max_bytes": MIB}])
def test_whoever_is_short_of_memory_gets_no_head(budget):
    run = loop(tl.RecursiveCheckpointAdjoint(**budget), 4096)
    fn = jax.grad(lambda x: repeat(run, 5, jnp.sin, x).sum())
    assert "replayed: yes" in tl.explain(fn, jnp.ones(1024))
