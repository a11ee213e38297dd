"""`tuned_for`, `tape_bytes`, and what `explain` says of the plans that they give."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import treeloops as tl

from ..helpers import (
    DEFAULT,
    DIRECT,
    Counter,
    assert_close,
    loop,
    python_loop,
    repeat,
    rotate,
    scratch_bytes,
)

KIB, MIB = 2**10, 2**20
Adjoint = tl.RecursiveCheckpointAdjoint


def gradient(adjoint=DEFAULT, max_steps=1000, body=jnp.sin):
    return jax.grad(lambda x, n: repeat(loop(adjoint, max_steps), n, body, x).sum())


def carry(size):
    return jax.ShapeDtypeStruct((size // 4,), jnp.float32)


def reported(name, report):
    """A report gives no size for checkpoints or a tape that the gradient does not have."""
    (size,) = re.findall(rf"{name}: (\d+) bytes", report) or [0]
    assert size or "replayed: no" in report or f"{name}: There is none" in report
    return int(size)


@pytest.mark.parametrize(
    "adjoint",
    [DEFAULT, Adjoint(20, tape_bytes=0), Adjoint(3, tape_bytes=2 * MIB), DIRECT],
    ids=["default", "no tape", "long tape", "direct"],
)
def test_the_bytes_reported_are_the_bytes_used(adjoint):
    fn, x = gradient(adjoint, 200), carry(32 * KIB)
    report = tl.explain(fn, x, 5)
    total = reported("checkpoints", report) + reported("tape", report)
    assert total <= scratch_bytes(fn, x, 5) <= total + 8 * 32 * KIB


@pytest.mark.parametrize("tape_bytes, replayed", [(0, True), (400, True), (10**6, False)])
@pytest.mark.slow_after(2)
def test_whether_steps_are_replayed(tape_bytes, replayed):
    counter = Counter()
    fn = gradient(Adjoint(tape_bytes=tape_bytes), body=lambda x: jnp.sin(counter(x)))
    report = tl.explain(fn, jnp.ones(2), 20)
    assert counter.count == 0, "`explain` ran something"
    assert bool(re.search("backward pass runs each (later )?step once more", report)) == replayed
    assert 0.9 * tape_bytes * replayed <= reported("tape", report) <= tape_bytes
    fn(jnp.ones(2), 20).block_until_ready()
    assert counter.count == 20 * (1 + replayed)


@pytest.mark.parametrize("size", [4, KIB, 100 * KIB, 8 * MIB])
@pytest.mark.parametrize(
    "platform, most", [("cpu", 8 * MIB), ("gpu", 128 * MIB), ("tpu", 128 * MIB)]
)
@pytest.mark.slow_after(4)
def test_the_default_tape_keeps_to_its_limits(platform, most, size):
    with tl.tuned_for(platform):
        report = lambda adjoint: tl.explain(gradient(adjoint, 10**6), carry(size), 5)
        assert f"tuned for {platform}" in report(DEFAULT)
        assert reported("tape", report(DEFAULT)) <= most * 3 // 4
        assert reported("tape", report(Adjoint(checkpoints=4))) <= MIB
        capped = report(Adjoint(max_bytes=10 * size + 100, tape_bytes=10**9))
        assert reported("tape", capped) + reported("checkpoints", capped) <= 10 * size + 100


def test_tape_bytes_is_for_each_lane():
    lanes = jax.vmap(lambda x: repeat(loop(Adjoint(tape_bytes=4 * KIB)), 5, jnp.sin, x))
    report = tl.explain(jax.grad(lambda xs: lanes(xs).sum()), jnp.ones((3, 128)))
    assert reported("tape", report) == 12 * KIB and "lanes: All 3 lanes run together" in report


def test_tuned_for_is_part_of_the_cache_key():
    fn = jax.jit(gradient(max_steps=200))
    scratch = lambda: fn.lower(carry(64 * KIB), 5).compile().memory_analysis().temp_size_in_bytes
    before = scratch()
    with tl.tuned_for("gpu"):
        assert scratch() >= 200 * 64 * KIB > 2 * before
        with tl.tuned_for("cpu"):
            assert scratch() == before
    assert scratch() == before


def test_the_plan_is_that_of_the_trace():
    with tl.tuned_for("gpu"):
        traced = jax.make_jaxpr(lambda x: repeat(loop(), 5, jnp.sin, x).sum())(carry(KIB))
    run = lambda x: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, x)[0]
    assert "tuned for gpu" in tl.explain(jax.grad(run), carry(KIB))


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.slow_after(1)
def test_no_plan_changes_a_result(platform):
    final = lambda run, a, n: repeat(run, n, lambda x: rotate(x, a), jnp.ones(2))[0]
    with tl.tuned_for(platform):
        got = jax.vmap(jax.grad(final, 1), (None, None, 0))(
            loop(max_steps=None), 0.3, jnp.arange(3)
        )
    assert_close(got, jnp.array([jax.grad(final, 1)(python_loop, 0.3, n) for n in range(3)]))


def fate(body, path="carry[1].data", transform=jax.grad):
    """Returns the line on a leaf. A Buffer has none only if it is in place and in no checkpoint."""

    def final(a):
        step = lambda c: (c[0] + 1, body(c[1], c[0], a), jnp.sin(a * c[2]), c[3])
        init = 0, tl.Buffer.empty(0.0, 20).append(a), jnp.ones(1000), jnp.ones(1000)
        _, buf, x, _ = loop()(lambda c: c[0] < 5, step, init)
        return buf[-1] + x[0]

    report = tl.explain(transform(final), 1.0)
    (line,) = [x for x in report.splitlines() if x.startswith(f"  {path},")] or [None]
    return line


grow = lambda buf, i, a: buf.append(a * buf[-1])


def test_what_happens_to_each_large_leaf():
    assert fate(grow) is None
    assert "copied into each checkpoint, because of `sin` at test_plans.py:" in fate(
        grow, "carry[2]"
    )
    assert fate(grow, "carry[2]", lambda f: f) is None
    assert fate(grow, "carry[3]") is None


@pytest.mark.parametrize(
    "body, culprit",
    [
        (lambda buf, i, a: buf.set(0, a * buf[0]), "`set`"),
        (lambda buf, i, a: lax.fori_loop(0, 2, lambda _, b: grow(b, i, a), buf), "`scan`"),
        (lambda buf, i, a: lax.stop_gradient(grow(buf, i, a)), "`stop_gradient`"),
    ],
)
def test_the_operation_that_forces_a_copy(body, culprit):
    line = fate(body)
    # No gradient passes a `stop_gradient`, so no checkpoint needs that Buffer.
    what = "not updated in place" if "stop" in culprit else "copied into each checkpoint"
    assert "float64[20]" in line and what in line and culprit in line
    assert f"test_plans.py:{inspect.getsourcelines(body)[1]}." in line


def test_a_mapped_cond_brings_no_copy():
    body = lambda buf, i, a: lax.cond(a > 0, lambda: grow(buf, i, a), lambda: buf)
    assert fate(body) is None
    assert fate(body, transform=lambda f: lambda a: jax.vmap(f)(jnp.full(2, a))) is None


@pytest.mark.heavy
def test_every_loop_is_reported_once_with_its_line():
    def fn(x, name, n):
        inner = lambda x, _: (tl.bounded_while_loop(jnp.isfinite, jnp.sin, x, max_steps=n), None)
        x = jax.checkpoint(jax.jit(lambda x: tl.scan(inner, x, length=3)[0]))(x)
        return tl.minimise(lambda y, x: (y - x) ** 2, tl.LBFGS(), 0.0, x).value

    first = inspect.getsourcelines(fn)[1]
    report = tl.explain(jax.grad(fn), np.float64(1), "static", 7)
    assert re.findall(r"^(\w+) at test_plans.py:(\d+).*\n.* takes (.*) steps", report, re.M) == [
        ("scan", str(first + 2), "exactly 3"),
        ("bounded_while_loop", str(first + 1), "at most 7"),
        ("solver", str(first + 3), "at most 10000"),
    ]
    assert "no treeloops loop" in tl.explain(lambda: (jnp.ones(2), "not an array"))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: tl.tuned_for("cuda"), ValueError, "'cpu', 'gpu' or 'tpu', not 'cuda'"),
        (lambda: Adjoint(tape_bytes=-1), ValueError, "`tape_bytes` must be at least 0"),
        (lambda: Adjoint(tape_bytes=1.5), TypeError, "`tape_bytes` must be an integer"),
        (lambda: tl.explain(3), TypeError, "`fn` must be callable"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
