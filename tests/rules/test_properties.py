"""Random loops under random stacks of transformations, against a Python loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treeloops as tl

from ..helpers import assert_close, each_lane, loop, python_loop, rotate

BODIES = [
    lambda x, y, a: (rotate(x, a), y),
    lambda x, y, a: (rotate(x, y), jnp.sin(y + a * x[0])),
    lambda x, y, a: (x.at[0].add(0.3 * jnp.tanh(y)), a * x[1]),
    lambda x, y, a: (jnp.where(x > 0, jnp.cos(x), x * a), jnp.ones(())),
]
# Each packs and unpacks (count, x, y).
STRUCTURES = [
    (lambda *c: c, lambda c: c),
    (lambda i, x, y: {"z": [i, None], "a": (x, "s", y)}, lambda c: (c["z"][0], *c["a"][::2])),
    (lambda i, x, y: [jnp.append(x, y), i], lambda c: (c[1], c[0][:2], c[0][2])),
]
V = np.array([0.3, -0.7, 0.5])


def transformed(name, fn, real, trips):
    """Each takes and gives a function from a vector and a trip count to a vector."""
    if name == "vmap":
        over = (lambda *a: jax.vmap(fn)(*a)) if real else (lambda *a: each_lane(fn, *a))
        return lambda v, n: over(jnp.stack([v, v[::-1]]), (n + trips) % 6).sum(0)
    return {
        "grad": lambda v, n: jax.grad(lambda v: fn(v, n) @ V)(v),
        "jvp": lambda v, n: jax.jvp(lambda v: fn(v, n), (v,), (jnp.cos(v),))[1],
        "linearize": lambda v, n: jax.linearize(lambda v: fn(v, n), v)[1](jnp.cos(v)),
        "checkpoint": jax.checkpoint(fn) if real else fn,
        "jit": jax.jit(fn) if real else fn,
    }[name]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow_after(2)
def test_random_loop(seed):
    rng = np.random.default_rng(seed)
    step, (pack, unpack) = rng.choice(BODIES), STRUCTURES[rng.integers(3)]
    budget = tl.RecursiveCheckpointAdjoint(rng.integers(1, 5), rng.choice([48, 200, None]))
    adjoint = tl.DirectAdjoint() if seed % 4 == 0 else budget
    kinds = ["grad", "grad", "jvp", "vmap", "vmap", "linearize", "checkpoint", "jit"]
    names = rng.choice(kinds, rng.choice([2, 3, 3]))
    trips, steps = rng.integers(0, 6, (3, 2)), rng.integers(0, 6)

    def build(while_loop, real):
        def fn(v, n):
            def body(c):
                i, x, y = unpack(c)
                return pack(i + 1, *step(x, y, v[2]))

            out = while_loop(lambda c: unpack(c)[0] < n, body, pack(0, v[:2], v[0] * v[2]))
            return jnp.append(*unpack(out)[1:])

        for name, lanes in zip(names, trips):
            fn = transformed(name, fn, real, lanes)
        return fn

    got = jax.jit(build(loop(adjoint), True))(V, steps)
    assert_close(got, build(python_loop, False)(jnp.array(V), steps))
