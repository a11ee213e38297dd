"""`vmap` equals each lane run alone."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import treeloops as tl

from ..helpers import (
    assert_close,
    both_adjoints,
    each_lane,
    every_adjoint,
    loop,
    python_loop,
    repeat,
    rotate,
    scratch_bytes,
    stack,
)


def summed(fn):
    return lambda *args: fn(*args).sum()


@every_adjoint
@pytest.mark.slow_after(1)
def test_finished_lanes_make_no_nan(adjoint):
    run = lambda x: loop(adjoint)(lambda x: x > 0, lambda x: jnp.sqrt(x) - 2, x)
    x = jnp.array([1.0, 25.0, 900.0, -4.0])
    expected = jnp.array([0.5, 0.0288675, 0.000434023, 1.0])
    with jax.debug_nans():
        assert_close(jax.vmap(jax.grad(run))(x), expected, 1e-7)
        assert_close(jax.grad(summed(jax.vmap(run)))(x), expected, 1e-7)


@both_adjoints
def test_a_lane_that_never_starts_has_an_invalid_closure(adjoint):
    def run(while_loop, shared, own):
        body = lambda x: x + shared * jnp.sqrt(own)
        return while_loop(lambda x: (x < 3) & (own > 0), body, shared)

    own = jnp.array([-1.0, 4.0, 0.0, 1.0])
    ours = jax.vmap(lambda *a: run(loop(adjoint), *a), (None, 0))
    alone = lambda s, own: each_lane(lambda o: run(python_loop, s, o), own)
    got, expected = (jax.grad(summed(f), (0, 1))(0.7, own) for f in (ours, alone))
    assert_close(got, expected)


@both_adjoints
@pytest.mark.heavy
def test_finished_lanes_trip_no_check_and_hang_no_inner_loop(adjoint):
    def body(x):
        x = eqx.error_if(x, x <= 0, "a rejected state")
        doublings = lax.while_loop(lambda y: y < 100, lambda y: 2 * y, lax.stop_gradient(x))
        return x - 1 + 0 * doublings

    run = lambda x: loop(adjoint)(lambda x: x > 0, body, x)
    values, slopes = jax.vmap(jax.value_and_grad(run))(jnp.array([1.5, 4.5, -2.0]))
    assert values.tolist() == [-0.5, -0.5, -2.0] and slopes.tolist() == [1, 1, 1]
    assert jax.vmap(run)(jnp.array([-1.0, -2.0])).tolist() == [-1, -2]


def test_leaves_that_need_no_batch_axis_get_none():
    run = lambda x, y: repeat(loop(), 3, lambda c: (c[0] + c[1], c[1] + 1), (x, y))
    x, y = jax.vmap(run, (0, None), (0, None))(jnp.array([0, 10]), 1)
    assert x.tolist() == [6, 16] and y == 4

    uneven = lambda x: loop()(lambda c: c[0] < 3, lambda c: (c[0] + c[1], c[1]), (x, 2))
    x, y = jax.vmap(uneven, 0, (0, None))(jnp.array([0, 10]))
    assert x.tolist() == [4, 10] and y == 2


def orbit(while_loop, steps, x, angle):
    return repeat(while_loop, steps, lambda x: rotate(x, angle), x)[0]


LANES = (jnp.array([3, 0, 7]), jnp.arange(6.0).reshape(3, 2) / 5, jnp.array([0.1, 0.5, 0.9]))


@both_adjoints
@pytest.mark.parametrize("axes", list(itertools.product([0, None], repeat=3))[:-1])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_every_mix_of_mapped_and_unmapped(axes, adjoint):
    args = [x if axis == 0 else x[0] for x, axis in zip(LANES, axes)]

    def alone(fn, *args):
        lanes = [[x if a is None else x[i] for x, a in zip(args, axes)] for i in range(3)]
        return stack([fn(*lane) for lane in lanes])

    def both_orders(over_lanes, while_loop, *args):
        fn = lambda *a: orbit(while_loop, *a)
        inside = over_lanes(jax.value_and_grad(fn, (1, 2)), *args)
        return inside, jax.grad(lambda *a: over_lanes(fn, *a).sum(), (1, 2))(*args)

    ours = lambda *a: both_orders(lambda f, *a: jax.vmap(f, axes)(*a), loop(adjoint), *a)
    assert_close(jax.jit(ours)(*args), both_orders(alone, python_loop, *args))


@both_adjoints
@pytest.mark.slow
def test_nested_with_grad_between(adjoint):
    steps, x, angles = jnp.array([[3, 0, 5], [0, 0, 0], [1, 6, 2]]), jnp.ones(2), LANES[2]

    def run(over, while_loop):
        def row(steps, angle):
            return over(lambda n: orbit(while_loop, n, x, angle))(steps).sum()

        return over(jax.value_and_grad(jax.grad(row, 1), 1))(steps, angles)

    alone = lambda fn: lambda *args: each_lane(fn, *args)
    assert_close(run(jax.vmap, loop(adjoint)), run(alone, python_loop))


@both_adjoints
@pytest.mark.slow
def test_inside_a_batched_cond(adjoint):
    def run(while_loop, cond, n, x, angle):
        return cond(angle > 0.3, lambda: orbit(while_loop, 4, x, angle), lambda: angle**2)

    ours = jax.vmap(jax.grad(lambda *a: run(loop(adjoint), lax.cond, *a), (1, 2)))
    choose = lambda p, a, b: a() if p else b()
    alone = jax.grad(lambda *a: run(python_loop, choose, *a), (1, 2))
    assert_close(ours(*LANES), each_lane(alone, *LANES))


@both_adjoints
@pytest.mark.heavy
def test_empty_batch(adjoint):
    fn = lambda *a: orbit(loop(adjoint), *a)
    empty = [x[:0] for x in LANES]
    assert jax.vmap(jax.grad(fn, 1))(*empty).shape == (0, 2)
    shared = lambda angle: jax.vmap(fn, (0, 0, None))(*empty[:2], angle).sum()
    assert jax.grad(shared)(0.5) == 0


@both_adjoints
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_a_collective_sees_the_final_state_of_finished_lanes(adjoint):
    steps = jnp.array([1, 0, 4])

    def lane(n, x, a):
        return repeat(loop(adjoint), n, lambda x: jnp.sin(x + a * lax.psum(x, "i")), x)

    def together(x, a):
        for k in range(4):
            x = jnp.where(k < steps, jnp.sin(x + a * x.sum()), x)
        return x

    x = jnp.array([0.1, 0.2, 0.3])
    ours = lambda x, a: jax.vmap(lane, (0, 0, None), axis_name="i")(steps, x, a)
    expected = jax.value_and_grad(summed(together), (0, 1))(x, 0.3)
    assert_close(jax.value_and_grad(summed(ours), (0, 1))(x, 0.3), expected)
    inside = jax.vmap(jax.grad(lane, 1), (0, 0, None), axis_name="i")(steps, x, 0.3)
    assert_close(inside, expected[1][0])


@pytest.mark.heavy
def test_axis_index_is_not_a_collective():
    def lane(x):
        step = lambda x: jnp.sqrt(x) - 2 - lax.axis_index("i").astype(float)
        return loop()(lambda x: x > 0, step, x)

    slopes = jax.vmap(jax.grad(lane), axis_name="i")(jnp.array([1.0, 49.0]))
    assert_close(slopes, jnp.array([0.5, 1 / 56]))


@pytest.mark.parametrize("adjoint", [tl.RecursiveCheckpointAdjoint(4), tl.DirectAdjoint()])
@pytest.mark.heavy
def test_shared_weights_are_stored_once(adjoint):
    def total(w, x, steps):
        layer = jax.jit(lambda w, x: jnp.tanh(x @ jnp.exp(w).T))
        lane = lambda x, n: repeat(loop(adjoint, 16), n, lambda x: layer(w, x), x)
        return jax.vmap(lane)(x, steps).sum()

    w = jnp.ones((1024, 1024))
    assert scratch_bytes(jax.grad(total), w, w[:8], jnp.arange(8)) < 6 * w.nbytes


@pytest.mark.heavy
def test_a_large_carry_in_a_lane_that_never_starts():
    fn = lambda while_loop, w, x: while_loop(lambda x: x[0] > 0, lambda x: jnp.log(w * x), x).sum()
    xs = jnp.array([-1.0, 0.5, 1.1])[:, None] * jnp.ones((1, 2**14))
    ours = lambda w: jax.vmap(lambda x: fn(loop(), w, x))(xs).sum()
    alone = lambda w: sum(fn(python_loop, w, x) for x in xs)
    assert_close(jax.value_and_grad(ours)(1.1), jax.value_and_grad(alone)(1.1))


def test_lanes_whose_only_collective_is_a_permutation_run_in_lockstep():
    pass_on = lambda _, x: 1 + jax.lax.ppermute(x, "i", [(0, 1), (1, 0)])
    run = lambda x, n: tl.fori_loop(0, n, pass_on, x)
    got = jax.vmap(run, axis_name="i")(jnp.array([10.0, 20.0]), jnp.array([1, 2]))
    # The first lane ends at 21, which the second receives in its second step.
    assert got.tolist() == [21, 22]
