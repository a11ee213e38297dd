"""A scan that skips its last steps stops early, and one that could wake up again does not."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import treeloops as tl

from ..helpers import assert_close, python_loop, slow

N = 9
XS = jnp.linspace(0.1, 0.5, N)
where = jnp.where


def work(x, w, row=0.0):
    return w * x + 0.1 * jnp.sin(x + row) + 0.3


def by_cond(w, c, row):
    x, done, i = c
    x = lax.cond(done, lambda: x, lambda: work(x, w, row))
    return (x, done | (x > 3), i + 1), x * row + i.astype(float)


def by_where(w, c, row):
    x, _, i = c
    new = where(x < 3, work(x, w), x)
    return (new, c[1], i + where(x < 3, 1, 0)), where(x < 3, new, 0.0)


def flag_from_the_state(w, c, row):
    x = where(c[1], c[0], work(c[0], w, row))
    return (x, x > 3, c[2] - 2), (x, c[1])


def flag_in_the_branches(w, c, row):
    step = lambda: (work(c[0], w), c[0] > 3)
    return (*lax.cond(~c[1], step, lambda: (c[0], True)), c[2]), None


def counter_as_the_test(w, c, row):
    x, done, i = c
    return (where((i < 4) & (x < 3), work(x, w), x), done, i + 1), x


def still_summing(w, c, row):
    x = lax.cond(c[1], lambda: c[0] + row, lambda: lax.fori_loop(0, 9, lambda _, x: x * w, c[0]))
    return (x, c[1] | (x > 3), c[2]), jnp.sin(x)


def in_a_checkpoint(w, c, row):
    return jax.checkpoint(by_cond)(w, c, row)


def wakes_by_the_counter(w, c, row):
    return (where(c[2] % 3 == 1, c[0], work(c[0], w)), c[1], c[2] + 1), c[0]


def wakes_by_xs(w, c, row):
    x = where(c[1], c[0], work(c[0], w))
    return (x, (c[1] | (x > 1)) & (row < 0.4), c[2]), x


def toggles(w, c, row):
    return (where(c[1], c[0], work(c[0], w)), ~c[1], c[2]), c[0]


def decays_while_skipped(w, c, row):
    return (where(c[0] > 2, 0.7 * c[0], work(c[0], w)), c[1], c[2]), c[0]


def waits_then_starts(w, c, row):
    return (where(c[2] < 3, c[0], work(c[0], w)), c[1], c[2] + 1), c[0]


STOPPING = [by_cond, by_where, flag_from_the_state, flag_in_the_branches, counter_as_the_test]
STOPPING += [still_summing, in_a_checkpoint]
WAKING = [wakes_by_the_counter, wakes_by_xs, toggles, decays_while_skipped, waits_then_starts]


def scanning(body, reverse=False):
    def fn(w, x, xs):
        init = x, jnp.array(False), jnp.array(0)
        return lax.scan(lambda c, row: body(w, c, row), init, xs, reverse=reverse)

    return fn


def with_gradient(fn):
    def loss(*args):
        results = fn(*args)
        leaves = (x.astype(float).ravel() for x in jax.tree.leaves(results))
        return sum(jnp.sin(x) @ jnp.arange(1.0, x.size + 1) for x in leaves), results

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))


def stops(fn, *args):
    return "stops at its first skipped step" in tl.explain(tl.rewrite_loops(fn), *args)


@pytest.mark.parametrize("body", STOPPING + WAKING)
def test_only_a_flag_that_stays_set_stops_a_scan(body):
    assert stops(scanning(body), jnp.array(1.2), jnp.array(1.0), XS) == (body in STOPPING)


@pytest.mark.heavy
@pytest.mark.parametrize("body", [*STOPPING, *map(slow, WAKING)])
@pytest.mark.parametrize("reverse", [False, slow(True)])
def test_values_and_gradients_are_those_of_the_scan(body, reverse):
    fn = scanning(body, reverse)
    ours, theirs = with_gradient(tl.rewrite_loops(fn)), with_gradient(fn)
    # These stop in the middle, at once, and never.
    for w, x in (1.1, 1.0), (1.2, 5.0), (0.5, 0.1):
        args = jnp.array(w), jnp.array(x), XS
        assert_close(ours(*args), theirs(*args))


@pytest.mark.heavy
@pytest.mark.parametrize("body", [by_cond, *map(slow, STOPPING[1:])])
@pytest.mark.parametrize("inside", [False, True])
def test_lanes_that_stop_apart(body, inside):
    fn, lanes = scanning(body), lambda fn: jax.vmap(fn, (None, 0, None))
    ours = tl.rewrite_loops(lanes(fn)) if inside else lanes(tl.rewrite_loops(fn))
    args = jnp.array(1.1), jnp.array([1.0, 5.0, 2.0]), XS
    assert_close(with_gradient(ours)(*args), with_gradient(lanes(fn))(*args))
    assert stops(lanes(fn), *args)


def test_a_counter_that_overflows_wakes_the_scan():
    def fn(i):
        step = lambda c, _: ((where(c[1] < 100, c[0] + 1, c[0]), c[1] + 1), None)
        return lax.scan(step, (0, i), length=40)[0]

    for start in 70, 95:
        assert tl.rewrite_loops(fn)(jnp.int8(start)) == fn(jnp.int8(start))


def test_keys_and_effects_go_on_in_skipped_steps():
    calls = []

    def fn(x, key):
        def step(c, _):
            key, draw = jax.random.split(c[1])
            noisy = lambda x: lax.fori_loop(
                0, 99, lambda _, x: x + jax.random.uniform(draw) / 50, x
            )
            jax.debug.callback(lambda: calls.append(1))
            return (lax.cond(c[0] > 3, lambda x: x, noisy, c[0]), key), None

        x, key = lax.scan(step, (x, key), length=N)[0]
        return x, jax.random.key_data(key)

    args = jnp.array(1.0), jax.random.key(0)
    assert stops(fn, *args)
    got = tl.rewrite_loops(fn)(*args)
    jax.effects_barrier()
    assert len(calls) == N
    assert_close(got, fn(*args))


def halving(outputs, xs, step=lambda x: x / 2):
    return lambda x: lax.scan(
        lambda x, row: (lax.cond(x < 0.5, lambda: x, lambda: step(x)), outputs(x, row)), x, xs
    )


def test_outputs_that_vmap_would_change():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), N)
    noisy = halving(lambda x, key: x + jax.random.normal(key), keys)
    assert_close(tl.rewrite_loops(noisy)(jnp.array(1.0)), noisy(1.0))


def test_two_calls_of_a_rule_stay_apart():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))
    clip = jax.jit(clip)
    final = lambda x: halving(lambda *_: None, XS, lambda x: (clip(x) + clip(x)) / 4)(x)[0]
    assert_close(jax.grad(tl.rewrite_loops(final))(3.0), jax.grad(final)(3.0))


def test_devices_that_share_their_xs():
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    on_device = lambda x: halving(jnp.multiply, XS)(x[0])[1]
    fn = jax.shard_map(on_device, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    x = jnp.array([1.0, 4.0])
    assert_close(tl.rewrite_loops(fn)(x), jax.jit(fn)(x))


def test_a_skipped_step_sends_back_no_nan():
    step = lambda x: 0.9 * jnp.sqrt(x - 1)
    fn = lambda x: lax.scan(lambda x, _: (where(x > 1, step(x), x), x), x, length=N)[0]
    assert jnp.isnan(jax.grad(fn)(30.0))
    expected = jax.grad(lambda x: python_loop(lambda x: x > 1, step, x))(30.0)
    assert_close(jax.grad(tl.rewrite_loops(fn))(30.0), expected)


def test_the_skipped_steps_do_not_run():
    """No machine could take this many steps within the time limit of a test."""

    def fn(x):
        def step(_, x):
            return where(x[0] < 100, x + jnp.tanh(x).sum() / len(x), x)

        return lax.fori_loop(0, 2**31 - 1, step, x)[0]

    assert 100 < tl.rewrite_loops(fn)(jnp.ones(2000)) < 101
