"""What exact replays cost, and what a generous limit or a mapped count costs a nest of loops."""

import gc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import treeloops as tl

from . import bodies, rivals
from .harness import compare, duration, geometric_mean, mebibytes, table, with_costs


def _with_merged_products(fn: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with with_costs("lowering", fixes_rounding=False):
            return fn(*args)

    return run


def rounding() -> str:
    rows = {}
    for body in bodies.TUNED + bodies.CHECKED:
        load, ratios = body(), []
        for transform in (lambda fn: fn, lambda fn: jax.grad(fn, (0, 1))):
            make = lambda t=transform, x=load: t(rivals.loss(rivals.treeloops, x.step, 4096))
            functions = {"fixed": make(), "free": _with_merged_products(make())}
            args = load.parameters, load.start, jnp.int32(load.lengths[-1])
            # Or the first of the two would pay for tracing the body's library functions.
            jax.jit(make()).lower(*args)
            gc.collect()
            fixed, free = compare(functions, *args, budget=1.5).values()
            ratios += [fixed.seconds / free.seconds, fixed.compile_seconds / free.compile_seconds]
        rows[body.__name__] = ratios
    columns = list(zip(*rows.values()))
    rows = {"geometric mean": map(geometric_mean, columns), "greatest": map(max, columns)}
    return table(
        ["", "value", "its compilation", "gradient", "its compilation"],
        ([name, *(f"{x:.2f}" for x in ratios)] for name, ratios in rows.items()),
    )


def _nest(limit: int | None) -> Callable[[jax.Array, jax.Array], jax.Array]:
    def total(a: jax.Array, count: jax.Array) -> jax.Array:
        def outer(i: jax.Array, array: jax.Array) -> jax.Array:
            write = lambda j, x: x.at[3 * i + j + 1].set(jnp.sin(a * x[3 * i + j] + 1))
            return tl.fori_loop(0, count, write, array, max_steps=limit)

        return jnp.sum(tl.fori_loop(0, 300, outer, jnp.full(2**20, a)) ** 2)

    return total


def nests() -> str:
    limits = {f"inner `max_steps={n}`": jax.grad(_nest(n)) for n in (100_000, None, 4)}
    found = compare(limits, jnp.float32(0.5), jnp.int32(3), budget=2)
    slope = jax.grad(_nest(4))
    lanes = {
        "4 lanes, each with its own count": jax.vmap(slope),
        "4 lanes that share the count": lambda a, counts: jax.vmap(slope, (0, None))(a, counts[0]),
    }
    found |= compare(lanes, jnp.linspace(0.5, 0.8, 4), jnp.full(4, 3), budget=2)
    return table(
        ["", "time", "scratch, MiB", "seconds to compile"],
        (
            [name, duration(x.seconds), mebibytes(x.scratch_bytes), f"{x.compile_seconds:.1f}"]
            for name, x in found.items()
        ),
    )
