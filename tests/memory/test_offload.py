"""Checkpoints in host memory change no result. tests/gpu_build.py checks what the device holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treeloops as tl

from ..helpers import assert_close, each_lane, loop, python_loop, repeat, rotate, widths

OFFLOAD = tl.RecursiveCheckpointAdjoint(3, tape_bytes=64, offload=True)
X = np.array([0.3, 0.8])


def orbit(while_loop, a, x, steps):
    def body(carry):
        x, key = carry
        key, now = jax.random.split(key)
        return rotate(x, a * jax.random.uniform(now)), key

    return repeat(while_loop, steps, body, (x, jax.random.key(0)))[0][0]


def test_the_checkpoints_are_in_host_memory():
    def spaces(adjoint):
        run = jax.grad(lambda a: orbit(loop(adjoint), a, X, 9))
        first = next(e for e in jax.make_jaxpr(run)(0.7).eqns if "program" in e.params)
        return {x.aval.memory_space for x in first.outvars if x.aval.shape == (3, 2)}

    assert spaces(OFFLOAD) == {jax.memory.Space.Host}
    assert spaces(tl.RecursiveCheckpointAdjoint(3, tape_bytes=64)) == {jax.memory.Space.Device}
    assert "each, in host memory" in tl.explain(
        jax.grad(lambda a: orbit(loop(OFFLOAD), a, X, 9)), 0.7
    )


MODES = {
    "grad": lambda f: jax.value_and_grad(f, (0, 1)),
    "jit": lambda f: jax.jit(jax.value_and_grad(f, (0, 1))),
    "hessian": lambda f: jax.hessian(f, (0, 1)),
    "grad of grad": lambda f: jax.grad(jax.grad(f)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "in a scan": lambda f: jax.grad(
        lambda a, x: jax.lax.map(lambda a: f(a, x), jnp.stack([a, 2 * a])).sum()
    ),
}


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.slow_after(2)
def test_derivatives(mode, platform):
    with tl.tuned_for(platform):
        got = mode(lambda a, x: orbit(loop(OFFLOAD), a, x, 17))(0.7, X)
    assert_close(got, mode(lambda a, x: orbit(python_loop, a, x, 17))(0.7, X))


@pytest.mark.parametrize("most", [300, 4])
@pytest.mark.parametrize("copies", [1, 6])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_uneven_lanes(copies, most):
    steps, lane = np.int32([0, 3, min(most, 11)]), lambda a, n: orbit(loop(OFFLOAD, most), a, X, n)
    expected = each_lane(lambda n: jax.grad(orbit, 1)(python_loop, 0.7, X, n), steps)
    steps, expected = jnp.tile(steps, copies), jnp.tile(expected, copies)
    with widths(2, 7):
        assert_close(jax.jit(jax.vmap(jax.grad(lane), (None, 0)))(0.7, steps), expected)
        total = jax.jit(jax.grad(lambda a: jax.vmap(lane, (None, 0))(a, steps).sum()))(0.7)
    assert_close(total, expected.sum())


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_a_sharded_carry(kind):
    mesh = jax.make_mesh(
        (4,), ("d",), (getattr(jax.sharding.AxisType, kind, jax.sharding.AxisType.Auto),)
    )
    final = lambda x: tl.scan(lambda x, _: (jnp.sin(x), None), x, length=20, adjoint=OFFLOAD)[0]
    run = (
        jax.shard_map(final, in_specs=jax.P("d"), out_specs=jax.P("d"))
        if kind == "shard_map"
        else final
    )
    x = np.linspace(0.1, 1, 64)
    with jax.set_mesh(mesh):
        got = jax.jit(jax.grad(lambda x: jnp.sum(run(x) ** 2)))(jax.device_put(x, jax.P("d")))
    expected = jax.grad(lambda x: jnp.sum(repeat(python_loop, 20, jnp.sin, x) ** 2))(x)
    assert got.sharding.shard_shape(x.shape) == (16,)
    assert_close(np.asarray(got), np.asarray(expected))


def test_max_bytes_counts_only_the_device():
    adjoint = tl.RecursiveCheckpointAdjoint(20, max_bytes=100, offload=True)
    run = jax.grad(lambda x: repeat(loop(adjoint), 9, jnp.sin, x).sum())
    assert "20 copies of the carry, of 8000 bytes each, in host memory" in tl.explain(
        run, jnp.ones(1000)
    )


def test_bad_offload():
    with pytest.raises(TypeError, match="`offload` must be"):
        tl.RecursiveCheckpointAdjoint(offload="host")
