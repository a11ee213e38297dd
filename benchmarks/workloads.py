"""The loop bodies that the benchmarks run, and each library's way of running them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import treeloops as tl


class Workload(NamedTuple):
    step: Callable[[Any, jax.Array], jax.Array]
    parameters: Any
    start: jax.Array


def _pendulum(p: jax.Array, x: jax.Array) -> jax.Array:
    return x + 0.01 * jnp.stack([x[1], -p[0] * jnp.sin(x[0]) - p[1] * x[1]])


def _mlp(p: tuple, x: jax.Array) -> jax.Array:
    return x + 0.01 * jnp.tanh(x @ p[0]) @ p[1]


def _field(p: jax.Array, u: jax.Array) -> jax.Array:
    neighbours = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
    return u + 0.1 * (neighbours - 4 * u) + 0.01 * p * jnp.sin(u)


def normal(seed: int, *shape: int, scale: float = 1.0) -> jax.Array:
    return jnp.asarray(scale * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def workload(name: str) -> Workload:
    if name == "pendulum":
        return Workload(_pendulum, jnp.float32([1.0, 0.1]), jnp.float32([1.0, 0.0]))
    if name == "mlp":
        weights = tuple(normal(seed, 128, 128, scale=128**-0.5) for seed in (0, 1))
        return Workload(_mlp, weights, normal(2, 32, 128))
    return Workload(_field, jnp.float32(0.5), normal(0, 256, 256))


# Runs `body` on `x` for a traced number of `steps`, under a static `bound`.
Repeat = Callable[[Callable, Any, Any, int], Any]


def _with_while(while_loop: Callable) -> Repeat:
    def repeat(body: Callable, x: Any, steps: Any, bound: int) -> Any:
        step = lambda c: (c[0] + 1, body(c[1]))
        return while_loop(lambda c: c[0] < steps, step, (jnp.int32(0), x), max_steps=bound)[1]

    return repeat


def scan_with_cond(body: Callable, x: Any, steps: Any, bound: int) -> Any:
    # Checkpointed, or it would store the weights at every step.
    @jax.checkpoint
    def step(x: Any, i: jax.Array) -> tuple:
        return lax.cond(i < steps, body, lambda x: x, x), None

    return lax.scan(step, x, jnp.arange(bound))[0]


def told(steps: int) -> Repeat:
    return lambda body, x, *_: lax.scan(lambda x, _: (body(x), None), x, length=steps)[0]


treeloops = _with_while(tl.bounded_while_loop)
checkpointed = _with_while(lambda *a, **k: eqxi.while_loop(*a, **k, kind="checkpointed"))
bounded = _with_while(lambda *a, **k: eqxi.while_loop(*a, **k, kind="bounded"))
lax_while = _with_while(lambda *a, max_steps: lax.while_loop(*a))


def loss(repeat: Repeat, step: Callable, bound: int) -> Callable:
    """The final state's squared norm, from the parameters, the start and K."""
    return lambda p, x, steps: jnp.sum(repeat(lambda x: step(p, x), x, steps, bound) ** 2)
