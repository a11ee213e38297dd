"""One workload for each job of the library, beside the fastest of its rivals."""

import time
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import optimistix as optx

import treeloops as tl

from . import (
    bodies,
    differential_equations,
    ensembles,
    lanes,
    many_equations,
    rivals,
    sequences,
    small_bodies,
    solver,
)
from .bodies import normal
from .harness import compare, duration, table

# Our function, the rivals' functions by name, and the arguments of them all.
Job = tuple[Callable, dict[str, Callable], tuple]


def _early_stop() -> Job:
    body = bodies.mlp()
    gradient = lambda repeat: jax.grad(rivals.loss(repeat, body.step, 4096), (0, 1))
    others = {
        "Equinox, checkpointed": gradient(rivals.checkpointed),
        "Equinox, bounded": gradient(rivals.bounded),
    }
    return gradient(rivals.treeloops), others, (body.parameters, body.start, jnp.int32(200))


def _uneven_lanes() -> Job:
    body = lanes.layer()
    gradient = lambda repeat, size=None: lanes.batched(lanes.OUTSIDE, repeat, body, size)
    others = {"Equinox under `vmap`": gradient(rivals.checkpointed)} | {
        f"Equinox under `lax.map`, {size or 1} at a time": gradient(rivals.checkpointed, size)
        for size in (0, 8)
    }
    args = body.parameters, lanes.starts(body, 1024), jnp.asarray(lanes.log_normal(1024))
    return gradient(rivals.treeloops), others, args


def _ensemble() -> Job:
    body, steps = small_bodies.lorenz(), 500
    ours = lambda step, x, *_: tl.scan(lambda x, _: (step(x), None), x, length=steps)[0]
    lane = lambda repeat: lambda x: rivals.loss(repeat, body.step, steps)(body.parameters, x, steps)
    theirs, gradient = lane(rivals.told(steps)), lambda batch: jax.grad(lambda x: batch(x).sum())
    others = {
        "`lax.scan` under `vmap`": gradient(jax.vmap(theirs)),
        "`lax.scan` under `lax.map`": gradient(lambda x: jax.lax.map(theirs, x)),
    }
    return gradient(jax.vmap(lane(ours))), others, (lanes.starts(body, ensembles.LANES),)


def _appends() -> Job:
    ours, equinox, scan = (jax.grad(fill(2000)) for fill in sequences.FILLS.values())
    args = normal(0, 64, 64, scale=1 / 8), normal(1, 64), jnp.int32(1999)
    return ours, {"Equinox, with `buffers`": equinox, "`lax.scan`": scan}, args


def _windows() -> Job:
    scans = {k: jax.grad(fn, (0, 1)) for k, fn in sequences.window_functions()[0].items()}
    ours = scans.pop("`sliding_window_scan`")
    return ours, scans, (normal(1, 5000, 16), normal(0, sequences.WINDOW, 16, scale=0.02))


def _equation() -> Job:
    field, y0, rates, saveat = differential_equations.problems()["Lotka-Volterra"]
    gradient = lambda adjoint: differential_equations.gradient(field, saveat, adjoint)
    batch = lambda adjoint: jax.vmap(gradient(adjoint), (None, 0))
    others = {"Diffrax's default": batch(diffrax.RecursiveCheckpointAdjoint())}
    return batch(tl.diffrax_adjoint()), others, (rates, y0 + normal(0, 128, 2, scale=0.1))


def _minima() -> Job:
    x, start = normal(0, 100, 30), jnp.zeros(30)
    loss = lambda w, labels: jnp.mean(jax.nn.softplus(-labels * (x @ w))) + 0.01 * w @ w
    ours = lambda labels: tl.minimise(loss, tl.LBFGS(gtol=1e-4), start, labels).value
    others = {
        "Optax": lambda labels: solver.optax_lbfgs(loss, start, labels, 1e-4),
        "Optimistix": lambda labels: (
            optx.minimise(loss, optx.LBFGS(1e-4, 1e-4), start, labels, throw=False).value
        ),
    }
    labels = jnp.sign(normal(1, 1000, 30) @ x.T + normal(2, 1000, 100))
    return jax.vmap(ours), {k: jax.vmap(fn) for k, fn in others.items()}, (labels,)


def _fits() -> Job:
    decay, start = many_equations.decay, jnp.float32([100, 1, 10])
    # Optimistix stops within its tolerances of the loss, so the losses are compared.
    loss = lambda solve: jax.vmap(lambda seen: jnp.sum(decay(solve(seen).value, seen) ** 2))
    ours = lambda seen: tl.least_squares(decay, tl.LevenbergMarquardt(), start, seen)
    method = optx.LevenbergMarquardt(1e-4, 1e-4)
    theirs = lambda seen: optx.least_squares(decay, method, start, seen, throw=False)
    return loss(ours), {"Optimistix": loss(theirs)}, (many_equations.curves(1000),)


JOBS: dict[str, Callable[[], Job]] = {
    "Gradient of an MLP's loop that stops after 200 of 4,096 steps": _early_stop,
    "Gradient of 1,024 lanes with log-normal numbers of steps": _uneven_lanes,
    "Gradient of 1,024 Lorenz systems, 500 steps each": _ensemble,
    "Gradient of 2,000 appends of 64 numbers": _appends,
    "Gradient of a scan over 5,000 windows": _windows,
    "Gradients of 128 Diffrax solves": _equation,
    "1,000 logistic regressions by L-BFGS": _minima,
    "1,000 curve fits by Levenberg-Marquardt": _fits,
}


def _first_call(fn: Callable, args: Any) -> float:
    """Returns the seconds to trace and compile, with JAX's caches emptied."""
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(fn).lower(*args).compile()
    return time.perf_counter() - start


def jobs() -> str:
    rows = []
    for name, job in JOBS.items():
        ours, others, args = job()
        row = compare({"ours": ours, **others}, *args, budget=3, tolerance=1e-2)
        best = min(others, key=lambda rival: row[rival].seconds)
        mine, theirs = row["ours"].seconds, row[best].seconds
        first = " / ".join(f"{_first_call(fn, args):.1f}" for fn in (ours, others[best]))
        rows.append([name, best, duration(mine), f"{theirs / mine:.1f}", first])
    header = ["Job", "Best rival", "Our run time", "Lead", "First call, s: ours / theirs"]
    return table(header, rows)
