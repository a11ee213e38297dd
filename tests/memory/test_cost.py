"""What a gradient costs, by counting evaluations and by asking the compiler."""

import jax
import jax.numpy as jnp
import pytest

import treeloops as tl
from benchmarks.plots import optimum

from ..helpers import DEFAULT, DIRECT, Counter, loop, repeat, scratch_bytes

MIB = 2**20


def evaluations(transform, adjoint, steps, bound, size=1):
    counter = Counter()
    fn = lambda x, n: repeat(loop(adjoint, bound), n, lambda x: jnp.sin(counter(x)), x).sum()
    run = jax.jit(lambda x, n: transform(lambda x: fn(x, n))(x))
    jax.block_until_ready(run(jnp.ones(size, jnp.float32), steps))
    return counter.count


hvp = lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (x,))
grad_of_grad = lambda f: jax.grad(lambda x: jax.grad(f)(x).sum())


@pytest.mark.parametrize("bound", [1000, 10**9, None])
@pytest.mark.slow_after(1)
def test_evaluations_follow_the_steps_taken(bound):
    assert evaluations(lambda f: lambda x: jax.jvp(f, (x,), (x,)), DEFAULT, 50, bound) == 50
    assert evaluations(jax.grad, DEFAULT, 50, bound) == 50
    assert evaluations(jax.grad, DEFAULT, 500, bound) == 1000
    assert evaluations(hvp, DEFAULT, 50, bound) == 100
    assert evaluations(grad_of_grad, DEFAULT, 50, bound) <= 200


def test_nothing_is_replayed_when_all_is_stored():
    assert evaluations(jax.grad, DIRECT, 50, 1000) == 50
    assert evaluations(jax.grad, DEFAULT, 50, 100) == 50


@pytest.mark.parametrize("steps, checkpoints", [(20, 8), (45, 8), (200, 8), (150, 16)])
@pytest.mark.slow_after(1)
def test_evaluations_without_a_tape(steps, checkpoints):
    adjoint = tl.RecursiveCheckpointAdjoint(checkpoints)
    count = evaluations(jax.grad, adjoint, steps, 10**6, MIB // 4)
    assert 1 <= count / (steps + optimum(steps, checkpoints)) <= 1.3


def memory(adjoint, bound, transform=jax.grad, size=MIB):
    def run(x, a, steps):
        fn = lambda x: repeat(loop(adjoint, bound), steps, lambda x: a * jnp.sin(x), x).sum()
        return transform(fn)(x)

    return scratch_bytes(run, jnp.ones(size // 4, jnp.float32), jnp.float32(1), 5)


@pytest.mark.parametrize("checkpoints", [1, 8, 40])
@pytest.mark.slow_after(2)
def test_checkpoints_cap_memory(checkpoints):
    adjoint = tl.RecursiveCheckpointAdjoint(checkpoints)
    assert checkpoints * MIB <= memory(adjoint, 10**6) <= (checkpoints + 8) * MIB


def test_default_memory_is_logarithmic():
    small, large = memory(DEFAULT, 4096), memory(DEFAULT, 10**6)
    assert small < large <= min(80 * MIB, 2 * small)
    assert memory(DEFAULT, None) <= 72 * MIB


@pytest.mark.parametrize("transform", [hvp, grad_of_grad])
@pytest.mark.slow_after(1)
def test_second_order_stays_checkpointed(transform):
    assert memory(tl.RecursiveCheckpointAdjoint(8), 10**6, transform) <= 48 * MIB


@pytest.mark.parametrize("carries", [1, 5, 30])
@pytest.mark.slow_after(1)
def test_max_bytes_caps_checkpoints_and_tape(carries):
    size = 2**14
    adjoint = tl.RecursiveCheckpointAdjoint(max_bytes=carries * size + 8)
    assert memory(adjoint, 10**6, size=size) <= (carries + 8) * size


def test_the_program_does_not_grow_with_the_bound():
    def lines(bound):
        fn = jax.grad(lambda x, n: repeat(loop(max_steps=bound), n, jnp.sin, x))
        return len(jax.jit(fn).lower(1.0, 5).as_text().splitlines())

    assert lines(10**5) == lines(10**9)


def test_a_costly_step_on_a_small_carry_is_replayed_only_once():
    counter = Counter()
    body = lambda x: jnp.sin(counter(x) * jnp.arange(2.0**16)).mean()
    gradient = jax.jit(jax.grad(lambda x, n: repeat(loop(max_steps=10**5), n, body, x)))
    gradient(1.0, 300).block_until_ready()
    assert counter.count == 600
