"""An inner loop that writes to an outer loop's array costs the steps that it takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import treeloops as tl

from ..helpers import assert_close, each_lane, large_ops_in_loops, scratch_bytes, slow

SIZE = 2**15


def update(a, k, table):
    """Finite only where an earlier step has left a positive number."""
    return table.at[k + 1].set(1.5 + jnp.sin(a * jnp.sqrt(table[k])))


def nest(a, counts, limit, size=SIZE):
    """Outer step `i` takes `counts[i]` inner steps, each from the entry that the last one wrote."""

    def outer(carry, count):
        k, table = carry
        step = lambda j, table: update(a, k + j, table)
        return (k + count, tl.fori_loop(0, count, step, table, max_steps=limit)), None

    table = jnp.full(size, -1.0, a.dtype).at[0].set(a)
    k, table = tl.scan(outer, (jnp.int32(0), table), counts)[0]
    return table[k] + table[k // 2]


def flat(a, counts):
    """The oracle, which has no loop of ours and no array."""
    steps = int(np.sum(counts))
    step = lambda x, _: (1.5 + jnp.sin(a * jnp.sqrt(x)), x)
    last, path = lax.scan(step, a, length=steps)
    return last + jnp.append(path, last)[steps // 2]


@pytest.mark.parametrize("limit", [100_000, slow(None)])
@pytest.mark.heavy
def test_a_generous_inner_limit_whether_or_not_the_steps_fit_in_the_log(limit):
    total, a = lambda a, counts: nest(a, counts, limit), jnp.array(0.7)
    slope, few = jax.jit(jax.grad(total)), np.arange(300, dtype=np.int32) % 4
    assert "its reads are logged" in tl.explain(slope, a, few)
    for counts in (few, few + 100):
        assert_close(slope(a, counts), jax.grad(flat)(a, counts))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.vmap(jax.grad(f)),
        lambda f: jax.grad(lambda *args: jax.vmap(f)(*args).sum()),
        lambda f: jax.vmap(jax.hessian(f)),
        lambda f: jax.vmap(jax.grad(jax.grad(f))),
    ],
    ids=["vmap of grad", "grad of vmap", "hessian", "grad of grad"],
)
@pytest.mark.parametrize("limit", [3, 100_000])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_lanes_that_take_no_inner_step_while_others_do(limit, transform):
    a, counts = (
        jnp.array([0.7, 0.5, 0.9]),
        np.array([[0, 2, 3, 0], [3, 0, 0, 1], [1, 0, 2, 0]], "i4"),
    )
    got = jax.jit(transform(lambda a, counts: nest(a, counts, limit)))(a, counts)
    alone = lambda a, counts: transform(lambda a: flat(a, counts))(a[None])[0]
    assert_close(got, each_lane(alone, a, counts))


@pytest.mark.heavy
def test_a_generous_inner_limit_needs_little_memory():
    args = jnp.float32(0.7), np.full(300, 3, np.int32)
    slope = jax.grad(lambda *args: nest(*args, 100_000, size=2**20))
    assert scratch_bytes(slope, *args) <= 9 * 4 * 2**20


@pytest.mark.parametrize("transform", [jax.grad, slow(lambda f: f)], ids=["grad", "value"])
@pytest.mark.in_place
@pytest.mark.heavy
def test_no_step_touches_the_array_if_the_inner_count_is_mapped(transform):
    args = jnp.linspace(0.5, 0.8, 4, dtype="f4"), np.full((4, 300), 3, np.int32)
    batch = jax.vmap(transform(lambda *args: nest(*args, 4, size=2**18)))
    assert not large_ops_in_loops(batch, *args, size=2**18)


@pytest.mark.slow
def test_devices_of_which_only_one_outgrows_its_log():
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    few = np.arange(300, dtype=np.int32) % 4

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
    def totals(a, counts):
        return nest(a, counts[0], 100_000)[None]

    got = jax.jit(jax.grad(lambda a: totals(a, np.stack([few, few + 100])).sum()))(jnp.array(0.7))
    assert_close(got, jax.grad(lambda a: flat(a, few) + flat(a, few + 100))(0.7))


def test_a_value_alone_keeps_no_log():
    args = jnp.float32(0.7), np.full(300, 3, np.int32)
    for limit in (3, 100_000):
        value = lambda *args: nest(*args, limit, size=2**16)
        assert scratch_bytes(value, *args) <= 4 * 2**16 + 2048
