"""A gradient belongs to the path that was returned, even where rounding errors grow."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treeloops as tl

from ..fuzz import chaos
from ..fuzz.chaos import OPTIMISED, Chaos
from ..helpers import Counter, assert_close, slow, tight, widths

pytestmark = pytest.mark.usefixtures("on_a_cpu")

START = np.array([1, 1.01, 1.02], np.float32)


@pytest.fixture(autouse=True)
def _float32():
    with jax.enable_x64(False):
        yield


def lorenz(x):
    return chaos.MAPS["lorenz"][0](x, 28.0)


def in_the_carry(step, w, x, steps, **options):
    def body(_, carry):
        x = step(carry[0])
        return x, carry[1] + w * x[0]

    return tl.fori_loop(0, steps, body, (x, 0 * w), **options)[1]


def in_a_ring(step, w, x, steps, max_steps=2000, **options):
    def body(i, carry):
        x = step(carry[0][i % 512])
        return carry[0].at[(i + 1) % 512].set(x), carry[1] + w * x[0]

    ring = jnp.zeros((512, 3), x.dtype).at[0].set(x)
    return tl.fori_loop(0, steps, body, (ring, 0 * w), max_steps=max_steps, **options)[1]


@pytest.mark.heavy
def test_a_state_that_is_kept_in_a_ring():
    total = lambda w, steps: in_a_ring(lorenz, w, jnp.asarray(START), steps)
    assert "updated in place. An undo log of" in tl.explain(jax.grad(total), 1.0, jnp.int32(2000))
    value, slope = jax.jit(jax.value_and_grad(total), compiler_options=OPTIMISED)(1.0, 2000)
    np.testing.assert_allclose(slope, value, atol=0.1)
    assert jax.jit(total, compiler_options=OPTIMISED)(1.0, 2000) == value


@pytest.mark.heavy
def test_lanes_that_are_regrouped():
    xs, steps = 1 + np.arange(300, dtype=np.float32).reshape(100, 3) / 100, 2000 - np.arange(100)
    both = jax.vmap(jax.value_and_grad(lambda *a: in_the_carry(lorenz, *a)), (None, 0, 0))
    assert re.search(r"100 lanes run \d+ at a time", tl.explain(both, 1.0, xs, steps))
    values, slopes = jax.jit(both, compiler_options=OPTIMISED)(1.0, xs, steps)
    np.testing.assert_allclose(slopes, values, atol=0.1)


@pytest.mark.parametrize("name", ["lattice", slow("lorenz 96"), slow("sums")])
@pytest.mark.heavy
def test_a_replay_repeats_the_first_pass_bit_for_bit(name):
    step, x, p = chaos.MAPS[name]

    def total(weights, x, p):
        def f(carry, w):
            x = step(carry[0], p)
            return (x, carry[1] + w * carry[0][0]), (carry[0][0], x[0])

        (_, total), path = tl.scan(f, (x, 0.0), weights, adjoint=tight(3, 100))
        return total, path

    slopes = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True), compiler_options=OPTIMISED)
    (replayed, *_), (path, _) = slopes(np.ones(600, "f4"), np.asarray(x, "f4"), np.float32(p))
    assert replayed.tolist() == path.tolist()


def noisy(x):
    """A step that rounds differently each time that it is run, as it may on a GPU."""
    rng = np.random.default_rng(0)
    noise = lambda x: (1 + 2e-7 * rng.normal(size=x.shape)).astype(np.float32)
    still = jax.lax.stop_gradient(x)
    return lorenz(x) * jax.pure_callback(noise, x, still, vmap_method="broadcast_all")


def one_lane(total):
    return jax.value_and_grad(total)(1.0, jnp.asarray(START), jnp.int32(1500))


def many_lanes(total):
    lanes = np.arange(16, dtype=np.int32)
    return jax.vmap(total), (START + lanes[:, None].astype("f4") / 9, 1500 - 80 * lanes)


def vmap_of_grad(total):
    run, args = many_lanes(jax.value_and_grad(total))
    return run(jnp.ones(16), *args)


def grad_of_vmap(total):
    run, args = many_lanes(total)
    values, pull = jax.vjp(lambda w: run(w, *args), jnp.ones(16))
    return values, pull(jnp.ones(16))[0]


def grad_of_grad(total):
    return one_lane(jax.grad(lambda w, *args: total(w * w / 2, *args)))


@pytest.mark.parametrize("plan", [(1, 99), (3, 9, 1, 1)], ids=["only groups", "both"])
@pytest.mark.parametrize("transform", [vmap_of_grad, grad_of_vmap])
@pytest.mark.parametrize("max_steps", [None, 1500])
@pytest.mark.parametrize("loop", [in_the_carry, in_a_ring])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_each_lane_is_replayed_from_its_own_checkpoints(loop, max_steps, transform, plan):
    options = {"max_steps": max_steps, "adjoint": tight(47, 32)}
    with widths(*plan):
        values, slopes = transform(lambda *args: loop(noisy, *args, **options))
    # On another path, the sums would be a thousand apart.
    np.testing.assert_allclose(slopes, values, atol=5)


@pytest.mark.parametrize("transform", [one_lane, grad_of_grad])
@pytest.mark.parametrize("loop", [in_a_ring, in_the_carry])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_every_replay_starts_from_a_state_of_the_first_pass(loop, transform):
    value, slope = transform(lambda *args: loop(noisy, *args, adjoint=tight(47, 32)))
    np.testing.assert_allclose(slope, value, atol=5)


def test_an_undo_log_costs_no_further_evaluation():
    counter = Counter()
    total = lambda w, steps: in_a_ring(lambda x: jnp.sin(counter(x)), w, jnp.asarray(START), steps)
    jax.block_until_ready(jax.jit(jax.value_and_grad(total))(1.0, 1000))
    assert 1000 < counter.count <= 2000


@pytest.mark.parametrize("plan", [(1, 99), (3, 9, 2, 1), (2, 99, 0, 1)])
@pytest.mark.parametrize("order", [vmap_of_grad, grad_of_vmap])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_checkpoints_of_groups_that_outgrow_their_slots(order, plan):
    """Three slots then hold checkpoints 128, 256 and at last 512 steps apart."""

    def total(w, x, steps):
        turn = lambda _, x: x + 0.01 * w * jnp.sin(jnp.roll(x, 1) * jnp.array([1.0, -1, 2]))
        return tl.fori_loop(0, steps, turn, x, adjoint=tight(9, 4)).sum()

    with jax.enable_x64(True), widths(*plan):
        _, args = many_lanes(total)
        wide = lambda w, x, steps: total(w, x.astype(float), steps)
        forward = jax.vmap(jax.jacfwd(wide))(jnp.ones(16), *args)
        assert_close(order(wide)[1], forward, 1e-7)


@pytest.mark.parametrize("around", ["while", "cond"])
@pytest.mark.slow
def test_a_chaotic_step_inside_control_flow(around):
    chaos.check(Chaos("lattice", "carry", around, "few", None, "grad of vmap"))
