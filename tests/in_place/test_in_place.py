"""A write costs the rows that it touches, however it is spelt."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import treeloops as tl
from benchmarks.spellings import SPELLINGS, Spelling, at_set, loss

from ..helpers import (
    assert_close,
    each_lane,
    large_ops_in_loops,
    loop,
    scratch_bytes,
    tight,
)

every_spelling = pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
RING = SPELLINGS["a ring"]


def inputs(width, lanes=()):
    rng = np.random.default_rng(0)
    return rng.normal(size=(width, width)) / width**0.5, rng.normal(size=(*lanes, width))


def jax_alone(steps):
    """So many steps, with no loop around them that could rewrite them."""

    def run(cond, body, carry):
        skip = lambda carry, _: (lax.cond(cond(carry), body, lambda x: x, carry), None)
        return lax.scan(skip, carry, length=steps)[0]

    return run


def oracle(spelling, capacity):
    return loss(spelling, capacity, jax_alone(12))


@every_spelling
@pytest.mark.slow_after(2)
def test_the_gradient_with_uneven_lanes(spelling):
    (w, xs), steps = inputs(4, [3]), jnp.array([11, 0, 6], jnp.int32)
    lanes = jax.vmap(loss(spelling, 512, loop(tight(), 12)), (None, 0, 0))
    got = jax.jit(jax.grad(lambda *args: lanes(*args, steps).sum(), (0, 1)))(w, xs)
    one = jax.jit(jax.grad(oracle(spelling, 512), (0, 1)))
    dw, dx = each_lane(lambda x, n: one(w, x, n), xs, steps)
    assert_close(got, (dw.sum(0), dx))


def assert_follows_the_rows(spelling, lanes):
    capacity, (w, x) = 16384, inputs(48, lanes)
    gradient = jax.grad(loss(spelling, capacity, loop(max_steps=1000)))
    if lanes:
        gradient = jax.vmap(gradient, (None, 0, 0))
    args = w.astype("float32"), x.astype("float32"), jnp.full(lanes, 1000, jnp.int32)
    assert not large_ops_in_loops(gradient, *args, size=capacity * 48)
    table = jax.tree.leaves(jax.eval_shape(lambda: spelling.start(args[0][0], capacity)))[0]
    assert scratch_bytes(gradient, *args) <= 4 * table.size * 4 * np.prod(lanes) + 8 * 2**20


@every_spelling
@pytest.mark.slow_after(2)
@pytest.mark.in_place
def test_no_step_touches_the_whole_array(spelling):
    assert_follows_the_rows(spelling, ())


@every_spelling
@pytest.mark.slow
@pytest.mark.in_place
def test_nor_does_one_under_vmap(spelling):
    assert_follows_the_rows(spelling, (2,))


@pytest.mark.in_place
def test_that_check_fails_for_a_body_that_copies():
    def halving(i, x, w, a):
        return at_set(i, x, w, a / 2)

    with pytest.raises(AssertionError):
        assert_follows_the_rows(Spelling(RING.start, halving), ())


def attention(i, x, w, a):
    a = a.at[i % 900].set(x @ w)
    return jnp.tanh(jax.nn.softmax(a @ x) @ a + x), a


@pytest.mark.heavy
def test_a_body_that_reads_it_all_keeps_no_copies():
    spelling, (w, x) = Spelling(RING.start, attention), inputs(48)
    gradient = jax.grad(loss(spelling, 16384, loop(max_steps=1000)))
    assert scratch_bytes(gradient, w, x, jnp.int32(9)) < 8 * 16384 * 48 * 8
    args = *inputs(4), jnp.int32(9)
    got = jax.grad(loss(spelling, 1024, loop(tight(), 12)))(*args)
    assert_close(got, jax.grad(oracle(spelling, 1024))(*args))


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_a_second_derivative_through_an_undo_log(outer):
    args = *inputs(4), jnp.int32(11)
    ours = loss(RING, 512, loop(tight(), 12))
    assert "An undo log of" in tl.explain(jax.grad(ours), *args)
    hessian = lambda fn: jax.jit(outer(jax.grad(fn, 1), 1))(*args)
    assert_close(hessian(ours), hessian(oracle(RING, 512)))


def test_a_lane_that_takes_no_step_keeps_the_tangent_of_a_shared_array():
    def final(a, steps):
        body = lambda c: (c[0] + 1, c[1].at[0].set(jnp.sin(c[1][0])))
        return loop()(lambda c: c[0] < steps, body, (0, jnp.full(2048, a)))[1][0]

    slopes = jax.jacfwd(jax.vmap(final, (None, 0)))(0.5, jnp.arange(2))
    assert_close(slopes, jnp.array([1, np.cos(0.5)]))


def fate(step, max_steps=1000, capacity=4096):
    fn = loss(Spelling(RING.start, step), capacity, loop(max_steps=max_steps))
    report = tl.explain(jax.grad(fn), *inputs(48), jnp.int32(5))
    return next(line for line in report.splitlines() if " carry[2]," in line)


def test_explain_says_why_there_is_an_undo_log_or_none():
    assert "in place. An undo log of 388000 bytes" in fate(RING.step)
    unlimited = fate(RING.step, None)
    assert "in place, but copied into each checkpoint" in unlimited
    assert "An undo log would avoid that, but needs a finite `max_steps`" in unlimited
    assert "all 100000000 steps would take 38800000000 bytes" in fate(RING.step, 10**8)


halve = lambda i, x, w, a: at_set(i, x, w, a / 2)
flip = lambda i, x, w, a: lax.cond(i > 1, at_set, lambda *args: (x, args[3][::-1]), i, x, w, a)
negate = lambda i, x, w, a: lax.fori_loop(0, 2, lambda _, c: at_set(i, c[0], w, -c[1]), (x, a))


@pytest.mark.parametrize("step, culprit", [(halve, "div"), (flip, "rev"), (negate, "neg")])
def test_explain_names_the_operation_that_copies(step, culprit):
    site = f"test_in_place.py:{inspect.getsourcelines(step)[1]}"
    assert f"It is copied into each checkpoint, because of `{culprit}` at {site}." in fate(step)


def overlapping(i, x):
    windows = lax.ScatterDimensionNumbers((1,), (), (0,))
    return lax.scatter_add(x, jnp.array([[1], [2], [999]]), jnp.full((3, 3), x[2]), windows)


@pytest.mark.parametrize("body", [lambda i, x: x.at[jnp.array([2, 7, 2])].add(x[0]), overlapping])
def test_a_finished_lane_whose_additions_overlap(body):
    start, steps = jnp.linspace(1, 2, 512), [1, 0, 4]
    ours = lambda a, n: tl.fori_loop(0, n, body, a * start, max_steps=4)[:4].sum()
    theirs = lambda a, n: lax.fori_loop(0, n, body, a * start)[:4].sum()
    slopes = jax.jacrev(jax.vmap(ours, (None, 0)))(1.0, jnp.array(steps))
    assert_close(slopes, jnp.stack([jax.grad(theirs)(1.0, n) for n in steps]))


def test_a_product_that_is_not_written_sees_no_other_row():
    def final(a):
        body = lambda i, x: jnp.where(i == 1, x.at[5].mul(a), x)
        return tl.fori_loop(0, 3, body, jnp.ones(256).at[0].set(-jnp.inf))[5]

    assert jax.grad(final)(2.0) == 1


@pytest.mark.parametrize("mode", [None, "clip", "fill", "promise_in_bounds"])
def test_a_read_out_of_range_has_the_derivatives_of_jax(mode):
    def total(x, fori_loop):
        read = lambda i: x.at[jnp.array([0, 1000]) + i].get(mode=mode, fill_value=0)
        return fori_loop(0, 2, lambda i, s: s + read(i).sum() + x[jnp.stack([i, 999])].sum(), 0.0)

    for derivative in (jax.jacrev(total), jax.jacfwd(total)):
        x = jnp.ones(256)
        assert_close(derivative(x, tl.fori_loop), derivative(x, lax.fori_loop))


@pytest.mark.parametrize("size", [400, 16])
def test_a_read_out_of_range_has_the_second_derivative_of_jax(size):
    def total(p, fori_loop):
        def body(i, carry):
            table = carry[0].at[i].set(p)
            return table, carry[1] + table[jnp.array([i + 5, i + size])].sum() ** 2

        return fori_loop(0, 2, body, (jnp.full(size, p), 0.0))[1]

    second = jax.grad(jax.grad(total))
    assert second(1.0, tl.fori_loop) == second(1.0, lax.fori_loop) == 8


@pytest.mark.heavy
def test_nested_conds_that_write_lower_to_a_size_that_is_linear_in_their_depth():
    def final(p, depth, fori_loop):
        def chain(j, i, carry):
            def write(carry):
                x = jnp.sin(p * carry[0] + carry[1][i + j - 1])
                return chain(j + 1, i, (x, carry[1].at[i + j].set(x)))

            return lax.cond(carry[0].sum() < 3.3, write, lambda x: x, carry) if j < depth else carry

        start = jnp.full(4, 0.5), jnp.zeros((512, 4))
        return fori_loop(0, 20, lambda i, carry: chain(0, i, carry), start)[1].sum()

    lowered = lambda n: jax.jit(lambda p: final(p, n, tl.fori_loop)).lower(0.7).as_text()
    assert lowered(16).count("\n") < 4.2 * lowered(4).count("\n")
    assert_close(jax.grad(final)(0.7, 3, tl.fori_loop), jax.grad(final)(0.7, 3, lax.fori_loop))
