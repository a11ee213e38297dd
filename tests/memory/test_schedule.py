"""The schedule, replayed on a simulator and compared with the binomial optimum."""

import functools
from math import comb

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.plots import optimum
from treeloops._memory.schedule import BinomialSchedule, advance


@functools.cache
def splits(most=4000, slots=70):
    grid = jnp.meshgrid(jnp.arange(most + 1), jnp.arange(slots + 1), indexing="ij")
    n, s = (jnp.maximum(x, low).astype(jnp.int32) for x, low in zip(grid, (2, 1)))
    table = np.asarray(jax.jit(jax.vmap(jax.vmap(advance)))(n[:, 2:], s[:, 2:]))
    single = np.asarray(jax.jit(jax.vmap(advance))(n[:, 1], s[:, 1]))
    return np.column_stack([single, single, table])


@functools.cache
def reversal_cost(steps, slots):
    cost = 0
    while steps > 1:
        ahead = int(splits()[steps, slots])
        assert 1 <= ahead < steps and (slots > 1 or ahead == steps - 1)
        cost += ahead + reversal_cost(steps - ahead, slots - 1)
        steps = ahead
    return cost


def record(slots, steps):
    """Yields each length, and the positions of the checkpoints of a loop that long."""
    offer = jax.jit(lambda r, at: (r := r.offer(at), r[0].next_offer()))
    recorder, due, stored = BinomialSchedule.start(slots, jnp.int32(0)), 0, {}
    for at in range(steps):
        if at == due:
            (recorder, keep), due = offer(recorder, np.int32(at))
            positions, where, depth = jax.device_get(jax.tree.leaves(recorder.schedule))
            due, positions = int(due), positions[:depth].tolist()
            if keep:
                stored[where[depth - 1]] = at
            assert due > at and depth <= slots
            assert [stored[slot] for slot in where[:depth]] == positions
        yield at + 1, positions


def test_going_back_is_optimal():
    for slots in (1, 2, 3, 5, 8, 20, 64):
        for steps in [*range(1, 120), 500, 1999, 4000]:
            assert reversal_cost(steps, slots) == optimum(steps, slots)


@pytest.mark.parametrize("slots", [1, 2, 3, 8, 9, 12, 16, 24, 36, 64])
def test_evaluations_stay_near_the_offline_optimum(slots):
    for steps, positions in record(slots, 4000 if slots > 1 else 100):
        assert positions[0] == 0 and positions == sorted(set(positions))
        lengths = np.diff([*positions, steps])
        replays = sum(reversal_cost(int(n), slots - j) for j, n in enumerate(lengths))
        if steps >= 20:
            ratio = (2 * steps + replays) / (steps + optimum(steps, slots))
            assert ratio <= (1.1 if slots >= 8 else 1.2)


@pytest.mark.parametrize("slots", [2, 64, 1000])
def test_advance_does_not_overflow(slots):
    blocks, r = 2**30, 0
    while comb(slots + r, slots) < blocks:
        r += 1
    expected = min(comb(slots + r - 1, slots), blocks - comb(slots + r - 2, slots - 1))
    assert advance(jnp.int32(blocks), jnp.int32(slots)) == expected
