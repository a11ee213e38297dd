"""Each library's way of running a loop body."""

from collections.abc import Callable
from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax

import treeloops as tl

# Runs `body` on `x` for a traced number of `steps`, under a static `bound`.
Repeat = Callable[[Callable, Any, Any, int], Any]


def with_while(while_loop: Callable) -> Repeat:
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


treeloops = with_while(tl.bounded_while_loop)
checkpointed = with_while(lambda *a, **k: eqxi.while_loop(*a, **k, kind="checkpointed"))
bounded = with_while(lambda *a, **k: eqxi.while_loop(*a, **k, kind="bounded"))
lax_while = with_while(lambda *a, max_steps: lax.while_loop(*a))


def loss(repeat: Repeat, step: Callable, bound: int) -> Callable:
    """The final state's squared norm, from the parameters, the start and K."""

    def total(p: Any, x: Any, steps: Any) -> jax.Array:
        final = repeat(lambda x: step(p, x), x, steps, bound)
        return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(final))

    return total
