"""`least_squares` and `root_find` on thousands of small problems, and on a large one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax.scipy.stats import norm

import treeloops as tl

from .harness import compare, duration, mebibytes, table

_TIMES = np.linspace(0, 4, 16, dtype="f4")


def decay(p: jax.Array, seen: jax.Array) -> jax.Array:
    return p[0] * jnp.exp(-p[1] * _TIMES) + p[2] - seen


def curves(count: int = 4096) -> jax.Array:
    rng = np.random.default_rng(0)
    truth = rng.uniform([50, 0.5, 5], [200, 3, 50], (count, 3)).astype("f4")
    return jax.vmap(decay)(truth, rng.normal(size=(count, len(_TIMES))).astype("f4"))


def call_price(volatility: jax.Array, option: tuple) -> jax.Array:
    """Black and Scholes's price of a call on a share at 100, with no interest."""
    strike, years = option
    spread = volatility * jnp.sqrt(years)
    d = jnp.log(100 / strike) / spread + spread / 2
    return 100 * norm.cdf(d) - strike * norm.cdf(d - spread)


def mispricing(volatility: jax.Array, args: tuple) -> jax.Array:
    return call_price(volatility, args[0]) - args[1]


def options(count: int = 2000) -> tuple[tuple, jax.Array]:
    """Returns the arguments of `mispricing` for so many options, and their true volatilities."""
    rng = np.random.default_rng(0)
    truth, years, distance = rng.uniform([0.05, 0.05, -2], [1, 3, 2], (count, 3)).astype("f4").T
    option = jnp.asarray(100 * np.exp(distance * truth * years**0.5)), jnp.asarray(years)
    return (option, call_price(truth, option)), jnp.asarray(truth)


def _rows(job: str, solves: dict[str, Callable], data: Any, is_wrong: Callable) -> list[list]:
    """`is_wrong` maps the solutions of one solver, and those of all, to a flag for each lane."""
    batches, values = {k: jax.vmap(lambda x, f=f: f(x).value) for k, f in solves.items()}, {}
    row = compare(batches, data, check=values.__setitem__, budget=2)
    ours = next(iter(row.values()))
    return [
        [
            job,
            name,
            duration(x.seconds),
            f"{x.seconds / ours.seconds:.1f}",
            f"{x.compile_seconds:.1f}",
            int(is_wrong(values[name], values).sum()),
        ]
        for name, x in row.items()
    ]


def by_the_thousand() -> str:
    seen, start, ours = curves(), jnp.float32([100, 1, 10]), tl.LevenbergMarquardt()
    loss = lambda p: jnp.sum(jax.vmap(decay)(p, seen) ** 2, axis=1)
    least = lambda values: jnp.nanmin(jnp.stack(list(map(loss, values.values()))), axis=0)
    theirs, how = optx.LevenbergMarquardt(1e-4, 1e-4), {"throw": False}
    fits = {
        "treeloops": lambda x: tl.least_squares(decay, ours, start, x),
        "with bounds": lambda x: tl.least_squares(decay, ours, start, x, bounds=(0, None)),
        "Optimistix": lambda x: optx.least_squares(decay, theirs, start, x, **how),
    }
    rows = _rows("4,096 decay curves", fits, seen, lambda p, all: ~(loss(p) < 1.01 * least(all)))
    (args, truth), guess, bisection = options(), jnp.float32(0.3), optx.Bisection(1e-5, 1e-5)
    bracket = {"lower": 0.01, "upper": 3.0}
    roots = {
        "`Brent`": lambda x: tl.root_find(mispricing, tl.Brent(), guess, x, bounds=(0.01, 3)),
        "`Newton`": lambda x: tl.root_find(
            mispricing, tl.Newton(), guess, x, bounds=(0.01, 3), **how
        ),
        "`optx.Bisection`": lambda x: optx.root_find(
            mispricing, bisection, guess, x, bracket, **how
        ),
    }
    rows += _rows(
        "2,000 implied volatilities", roots, args, lambda v, _: ~(abs(v / truth - 1) < 1e-3)
    )
    return table(["job", "solver", "time", "over the first", "compile, s", "wrong"], rows)


def tridiagonal(y: jax.Array, args: None) -> jax.Array:
    """Broyden's tridiagonal system."""
    padded = jnp.pad(y, 1)
    return (3 - 2 * y) * y - padded[:-2] - 2 * padded[2:] + 1


def large() -> str:
    solves = {
        "`least_squares`": lambda y: (
            tl.least_squares(tridiagonal, tl.LevenbergMarquardt(), y).value
        ),
        "`root_find`": lambda y: tl.root_find(tridiagonal, tl.Newton(), y).value,
    }
    row = compare(solves, -jnp.ones(50_000), budget=1)
    rows = [[name, duration(x.seconds), mebibytes(x.scratch_bytes)] for name, x in row.items()]
    return table(["", "time", "scratch, MiB"], rows)
