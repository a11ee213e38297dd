"""Four host devices, and two processes. pytest's time-out catches a deadlock."""

import itertools
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import treeloops as tl

from ..helpers import (
    assert_close,
    both_adjoints,
    each_lane,
    loop,
    python_loop,
    repeat,
    scratch_bytes,
    tight,
)

pytestmark = pytest.mark.timeout(300)
either_check = pytest.mark.parametrize("check_vma", [True, False])
either_axes = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,))


def per_device(fn, check_vma=True):
    """Maps `fn(w, x, steps)` over scalars `x` and `steps`, with `w` replicated."""
    return jax.shard_map(
        lambda w, x, steps: fn(w, x[0], steps[0])[None],
        mesh=make_mesh(),
        in_specs=(P(), P("d"), P("d")),
        out_specs=P("d"),
        check_vma=check_vma,
    )


X, STEPS = jnp.array([0.1, 0.2, 0.3, 0.4]), jnp.array([1, 2, 3, 4])


def derivatives(fn, steps=STEPS):
    total = lambda w, x: jnp.sum(fn(w, x, steps) ** 2)
    gradient = jax.grad(total, (0, 1))
    return lambda w, x: (gradient(w, x), jax.grad(lambda w: gradient(w, x)[0])(w))


def plain(while_loop, w, x, steps):
    return repeat(while_loop, steps, lambda x: jnp.sin(x * jnp.exp(w)) + w, x)


def weight_inside_a_scan(while_loop, w, x, steps):
    inner = lambda x: lax.scan(lambda y, _: (jnp.sqrt(y * w), None), x, length=2)[0] - 0.5
    return while_loop(lambda x: x > 0, inner, x * steps.astype(float) ** 3)


def buffered(while_loop, w, x, steps):
    buf = tl.Buffer.empty(0.0, 6).append(w)
    return repeat(while_loop, steps, lambda b: b.append(jnp.sin(b[-1] * w + x)), buf).data.sum()


def nested(while_loop, w, x, steps):
    return repeat(while_loop, steps, lambda x: plain(while_loop, w, x, 5 - steps), x)


@pytest.mark.parametrize("fn", [plain, weight_inside_a_scan, buffered, nested])
@pytest.mark.slow
def test_devices_take_different_numbers_of_steps(fn):
    alone = lambda w, x, steps: each_lane(lambda *a: fn(python_loop, w, *a), x, steps)
    expected = derivatives(alone)(0.5, X)
    for adjoint, check_vma in itertools.product([tight(), tl.DirectAdjoint()], [True, False]):
        ours = per_device(lambda *a: fn(loop(adjoint), *a), check_vma)
        assert_close(jax.jit(derivatives(ours))(0.5, X), expected)


@both_adjoints
@either_check
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_collectives_run_in_lockstep(check_vma, adjoint):
    def device(w, x, steps):
        def step(c, scale):
            y = jnp.sin(c[1] + w * lax.psum(c[1], "d"))
            return (c[0] + 1, y), y * scale

        xs = jnp.arange(1.0, 6)
        (_, y), ys = tl.scan_while(lambda c: c[0] < steps, step, (0, x), xs, adjoint=adjoint)
        return y + ys.data.sum() + ys.length.astype(float)

    def together(w, x, steps):
        total = 0
        for k in range(4):
            x = jnp.where(k < steps, jnp.sin(x + w * x.sum()), x)
            total += jnp.where(k < steps, x * (k + 1) + 1, 0)
        return x + total

    steps = jnp.array([0, 2, 4, 1])
    ours = derivatives(per_device(device, check_vma), steps)
    assert_close(jax.jit(ours)(0.5, X), derivatives(together, steps)(0.5, X))


@pytest.mark.heavy
def test_shard_map_without_jit_and_with_vmap_inside():
    lanes = lambda w, x, n: jax.vmap(lambda n: plain(loop(tight()), w, x, n))(
        jnp.stack([n, n - 1])
    ).sum()
    alone = lambda w: sum(plain(python_loop, w, x, n - k) for x, n in zip(X, STEPS) for k in (0, 1))
    total = lambda w: per_device(lanes)(w, X, STEPS).sum()
    assert_close(jax.value_and_grad(total)(0.5), jax.value_and_grad(alone)(0.5))


@either_check
def test_throw_on_one_device(check_vma):
    run = lambda bound: jax.jit(
        per_device(lambda *a: plain(loop(max_steps=bound, throw=True), *a), check_vma)
    )
    assert_close(run(4)(0.5, X, STEPS), each_lane(lambda *a: plain(python_loop, 0.5, *a), X, STEPS))
    with pytest.raises(Exception, match="max_steps=3"):
        run(3)(0.5, X, STEPS).block_until_ready()


@either_axes
@pytest.mark.parametrize("adjoint", [tight(), tl.DirectAdjoint()])
@pytest.mark.slow
def test_sharded_arrays(kind, adjoint):
    def total(w, x, steps):
        def body(c):
            x, buf = c
            return jnp.tanh(x @ w) + 0.1 * buf.last(2).sum(0), buf.append(x)

        y, buf = repeat(loop(adjoint), 5, body, (x, tl.Buffer.empty(x, 5)))
        _, ys = tl.scan(lambda c, x: (c * x, c), y, buf.data, adjoint=adjoint)
        lane = lambda x, n: repeat(loop(adjoint), n, lambda x: jnp.sin(x @ w), x)
        _, sums = tl.sliding_window_scan(lambda c, w: (c, w.prod()), None, x, window=2)
        return ys.sum() + jax.vmap(lane)(x, steps).sum() + sums.sum()

    w, x, steps = jnp.eye(3) + 0.1, jnp.linspace(0, 1, 24).reshape(8, 3), jnp.arange(8)
    gradient = jax.jit(jax.value_and_grad(total, (0, 1)))
    expected = gradient(w, x, steps)
    with jax.set_mesh(make_mesh(kind)):
        got = gradient(jax.device_put(w, P()), *jax.device_put((x, steps), P("d")))
    assert_close(got, expected)
    assert got[1][1].sharding.spec[0] == "d"


@either_axes
def test_checkpoints_are_sharded_like_the_carry(kind):
    def total(x, steps):
        return repeat(loop(tl.RecursiveCheckpointAdjoint(32), 10**4), steps, jnp.sin, x).sum()

    x = jax.device_put(jnp.ones(2**20), NamedSharding(make_mesh(kind), P("d")))
    assert scratch_bytes(jax.grad(total), x, 5) <= 40 * x.nbytes / 4


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    root = Path(__file__).parents[2]
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    options = {
        "cwd": root,
        "env": environment,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    command = [sys.executable, "-m", "tests.distributed_worker", address]
    workers = [subprocess.Popen([*command, str(rank)], **options) for rank in (0, 1)]
    try:
        outputs = [worker.communicate(timeout=100)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for worker, output in zip(workers, outputs):
        assert worker.returncode == 0 and "gradients agree" in output, output


@pytest.mark.heavy
def test_explicit_axes_with_no_mesh_set():
    def total(w, x):
        body = lambda c: (jnp.sin(c[0] * w) + c[1][-1], c[1].append(c[0]))
        y, buf = repeat(loop(tight()), 4, body, (x, tl.Buffer.empty(x, 5).append(x)))
        _, ys = tl.scan(lambda c, x: (c * x, c), y, buf.data)
        return ys.sum()

    x, gradient = jnp.linspace(0, 1, 8), jax.jit(jax.grad(total, (0, 1)))
    sharded = jax.device_put(x, NamedSharding(make_mesh(AxisType.Explicit), P("d")))
    assert_close(gradient(0.5, sharded), gradient(0.5, x))


def test_appending_in_a_cond_under_vmap_over_an_explicit_axis():
    def lane(x):
        buf = tl.Buffer.empty(x, 2).append(x, where=x > 0)
        return lax.cond(x > 0.25, lambda: buf.append(2 * x), lambda: buf)[-1]

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        got = jax.jit(jax.vmap(lane))(jax.device_put(X, P("d")))
    assert_close(got, jnp.array([0.1, 0.2, 0.6, 0.8]))


def test_a_shard_map_in_the_body_with_an_operation_that_jax_expands_late():
    def device(x):
        return x + jnp.searchsorted(jnp.arange(4.0), x).astype(float)

    body = jax.shard_map(device, mesh=make_mesh(), in_specs=P("d"), out_specs=P("d"))
    assert_close(repeat(loop(), 2, body, X), X + 3)


@pytest.mark.parametrize("kind", ["least_squares", "minimise"])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_solves_from_one_start_over_an_explicitly_sharded_batch(kind):
    solve = {
        "least_squares": lambda x: tl.least_squares(jnp.subtract, tl.LevenbergMarquardt(), 1.0, x),
        "minimise": lambda x: tl.minimise(lambda y, x: jnp.sum((y - x) ** 2), tl.LBFGS(), 1.0, x),
    }[kind]
    xs = jnp.arange(12.0).reshape(4, 3) ** 2
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        means = jax.jit(jax.vmap(lambda x: solve(x).value))(jax.device_put(xs, P("d")))
    assert_close(jax.device_get(means), xs.mean(axis=1))


def test_each_device_has_its_own_covariance():
    variance = lambda w, x, _: tl.covariance(lambda y, x: x * y**2 / 2, w, x)
    xs = jnp.arange(1.0, 5)
    assert_close(jax.jit(per_device(variance))(0.0, xs, xs), 1 / xs)
