"""Large batches of small loops, beside the better of `vmap` and `lax.map` over `lax`'s own loop."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import treeloops as tl

from . import clients, rivals, small_bodies
from .bodies import Body, normal
from .harness import compare, duration, geometric_mean, table

LANES, STEPS, BOUND = 1024, 100, 4096


def _one_by_one(fn: Callable) -> Callable:
    return lambda *args: lax.map(lambda lane: fn(*lane), args)


def _by_scan(body: Callable, x: Any, *_: object) -> Any:
    return tl.scan(lambda x, _: (body(x), None), x, length=STEPS)[0]


def _gradient(batch: Callable) -> Callable:
    return jax.grad(lambda *args: batch(*args).sum(), (0, 1))


def _row(body: Body) -> list[float]:
    """Our two loops' leads in the value and in the gradient, and their times to compile."""
    scales = 1 + normal(9, LANES, scale=0.01)
    spread = lambda tree: jax.tree.map(lambda x: jax.vmap(lambda s: s * x)(scales), tree)
    args = spread(body.parameters), spread(body.start), jnp.full(LANES, STEPS)
    lane = lambda repeat: rivals.loss(repeat, body.step, BOUND)
    batches = {
        "scan": jax.vmap(lane(_by_scan)),
        "while": jax.vmap(lane(rivals.treeloops)),
        "map": _one_by_one(lane(rivals.told(STEPS))),
        "vmap": jax.vmap(lane(rivals.told(STEPS))),
    }
    leads = []
    for transform in (lambda fn: fn, _gradient):
        row = compare({name: transform(fn) for name, fn in batches.items()}, *args, budget=0.7)
        best = min(row["map"].seconds, row["vmap"].seconds)
        leads += [best / row[name].seconds for name in ("scan", "while")]
    start = time.perf_counter()
    jax.jit(_gradient(jax.vmap(lane(rivals.checkpointed)))).lower(*args).compile()
    equinox = time.perf_counter() - start
    return leads + [row[name].compile_seconds / equinox for name in ("scan", "while")]


def small_steps() -> str:
    tuned, checked = (
        {body.__name__: _row(body()) for body in bodies}
        for bodies in (small_bodies.TUNED, small_bodies.CHECKED)
    )
    mean = lambda rows: list(map(geometric_mean, zip(*rows.values())))
    rows = tuned | checked
    rows |= {"geometric mean": mean(rows), "of the last six": mean(checked)}
    kinds = ("value", "gradient", "compile")
    header = ["body", *(f"{kind}, {loop}" for kind in kinds for loop in ("scan", "while"))]
    return table(header, [[name, *(f"{x:.2f}" for x in row)] for name, row in rows.items()])


def _predator_and_prey(adjoint: Any) -> Callable:
    import diffrax

    def final(rates: jax.Array) -> jax.Array:
        term = diffrax.ODETerm(lambda t, y, _: y * (rates[:2] + rates[2:] * y[::-1]))
        how = {"stepsize_controller": diffrax.PIDController(1e-5, 1e-5), "adjoint": adjoint}
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 5, 0.1, jnp.ones(2), **how).ys.sum()

    return jax.grad(final)


def whole_programs() -> str:
    import diffrax

    chains = jax.random.split(jax.random.key(0), 128), normal(3, 128, 10)
    clouds = normal(0, 128, 32, 2), 0.2 * jnp.exp(normal(2, 128))
    rates = jnp.float32([1.5, -3, -1, 1]) * (1 + normal(0, LANES, 4, scale=0.1))
    rewritten = lambda fn: (tl.rewrite_loops(fn), fn)
    adjoints = tl.diffrax_adjoint(), diffrax.RecursiveCheckpointAdjoint()
    # A chain's path is chaotic, so one bit of rounding gives other draws.
    jobs = {
        "BlackJAX, 128 chains of NUTS": (*rewritten(clients.nuts_chain), chains, jnp.inf),
        "OTT, 128 Sinkhorn solves": (*rewritten(clients.transport_cost), clouds, 2e-3),
        "Diffrax, 1,024 solves": (*map(_predator_and_prey, adjoints), (rates,), 2e-3),
    }
    rows = []
    for name, (ours, theirs, args, tolerance) in jobs.items():
        functions = {"ours": jax.vmap(ours), "vmap": jax.vmap(theirs), "map": _one_by_one(theirs)}
        row = list(compare(functions, *args, budget=2, tolerance=tolerance).values())
        ratio = row[0].seconds / min(x.seconds for x in row[1:])
        first_calls = " / ".join(f"{x.compile_seconds:.1f}" for x in row)
        rows.append([name, *(duration(x.seconds) for x in row), f"{ratio:.2f}", first_calls])
    return table(["job", "ours", "`vmap`", "`lax.map`", "over the faster", "compile, s"], rows)
