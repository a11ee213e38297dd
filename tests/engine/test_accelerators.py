"""The plans for an accelerator, run on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import treeloops as tl
from treeloops._memory.budget import Budget, Demand
from treeloops._memory.cost_model import GPU
from treeloops._memory.plans import TapePlan

from ..helpers import assert_close, loop, python_loop, python_scan, repeat, rotate, tight
from ..waits import waits

KIB, MIB = 2**10, 2**20


@pytest.fixture(autouse=True)
def _on_a_gpu():
    with tl.tuned_for("gpu"):
        yield


def test_the_count_of_waits():
    branch = lambda i, x: lax.cond(i > 2, jnp.sin, jnp.cos, x)
    assert waits(lambda n: lax.fori_loop(0, n, branch, 1.0), jnp.int32(7)) == 8 + 7
    assert waits(lambda x: lax.fori_loop(0, 7, lambda _, x: 2 * x, x), jnp.ones(())) == 0


def test_a_conditional_in_a_graph_does_not_wait():
    def count(branch):
        step = lambda i, x: lax.cond(i > 2, branch, jnp.cos, x)
        return waits(lambda n: lax.fori_loop(0, n, step, 1.0), jnp.int32(7), graphs=True)

    assert count(jnp.sin) == 8
    assert count(lambda x: lax.fori_loop(0, 3, lambda _, x: 2 * x, x)) == 8 + 7


@pytest.mark.parametrize(
    "size, max_steps",
    [(8 * MIB, 4096), (4 * KIB, 10**6), (64 * KIB, 4096), (512 * KIB, None), (2 * MIB, 1000)],
)
@pytest.mark.parametrize("body", [jnp.sin, lambda x: jnp.sin(jnp.sin(x) * jnp.tanh(x * x))])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_a_loop_that_stops_early_seldom_waits(size, max_steps, body):
    fn = jax.grad(lambda x, n: repeat(loop(max_steps=max_steps), n, body, x).sum())
    assert 1000 <= waits(fn, jnp.ones(size // 4, jnp.float32), jnp.int32(1000)) <= 1250


@pytest.mark.parametrize("length", [1000, 1, 7, 100_003])
@pytest.mark.slow_after(1)
def test_a_scan_never_waits(length):
    fn = jax.grad(lambda x: tl.scan(lambda x, _: (jnp.sin(x), None), x, length=length)[0].sum())
    assert waits(fn, jnp.ones(MIB)) == 0


@pytest.mark.heavy
def test_a_scan_of_any_size_has_a_static_plan_within_its_checkpoints():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        steps, size = (int(2 ** rng.uniform(1, top)) for top in (31, 32))
        plan = Budget().plan(Demand(steps, True, size, 2 * size, 1), GPU)
        if not isinstance(plan, TapePlan):
            assert plan.holds_all(steps), (steps, size)
            assert plan.checkpoints * size <= max(
                4 * steps.bit_length() * size, GPU.plan.tape_bytes
            )
        few = int(rng.integers(1, 40))
        plan = Budget(few).plan(Demand(steps, False, size, size, 1), GPU)
        assert isinstance(plan, TapePlan) or plan.checkpoints <= few


PLANS = [
    tight(3, 2, branching=(2, 3)),
    tight(2, 1, branching=(3, 2)),
    tight(2, 2, prefix=5, branching=(2,)),
]


@pytest.mark.parametrize("adjoint", PLANS)
@pytest.mark.parametrize("platform", ["gpu", "cpu"])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_every_count_of_steps_under_a_nested_plan(adjoint, platform):
    final = lambda run, a, n: repeat(run, n, lambda x: rotate(x, a), jnp.ones(2))[0]
    with tl.tuned_for(platform):
        fn = jax.jit(jax.grad(lambda a, n: final(loop(adjoint), a, n)))
        for n in [*range(14), 24, 25, 47]:
            assert_close(fn(0.3, n), jax.grad(final, 1)(python_loop, 0.3, n))


@pytest.mark.parametrize("length", [23, 1, 12, 36, 41])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_every_length_of_a_scan_under_a_nested_plan(length):
    def loss(scan, xs):
        x, ys = scan(lambda x, a: (rotate(x, a), x[0] * a), jnp.ones(2), xs)
        return x[0] + ys @ xs

    xs, ours = jnp.linspace(0, 1, length), lambda *args: tl.scan(*args, adjoint=PLANS[0])
    assert_close(jax.grad(loss, 1)(ours, xs), jax.grad(loss, 1)(python_scan, xs))


def test_unrolling_a_last_stride_that_is_shorter_than_a_round():
    def final(scan, x):
        return scan(lambda x, _: (jnp.sin(x), None), x, jnp.zeros(13))[0]

    ours = lambda *args: tl.scan(*args, unroll=3, adjoint=tight(1, 4, branching=(1,)))
    got = jax.jit(jax.grad(lambda x: final(ours, x)))(1.0)
    assert_close(got, jax.grad(final, 1)(python_scan, 1.0))
