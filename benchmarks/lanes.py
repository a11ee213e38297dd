"""Batches whose lanes take unequal numbers of steps."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from . import bodies
from .bodies import Body, normal

MEAN, SLOWEST, BOUND = 30, 25, 4096


def layer() -> Body:
    return Body(
        lambda w, x: x + 0.01 * jnp.tanh(x @ w), normal(0, 64, 64, scale=1 / 8), normal(1, 64), ()
    )


def gru() -> Body:
    cell = eqx.nn.GRUCell(16, 128, dtype=jnp.float32, key=jax.random.key(0))
    return Body(lambda cell, h: h + 0.01 * cell(h[:16], h), cell, normal(0, 128), ())


def heat() -> Body:
    return bodies.field()._replace(start=normal(0, 16, 16))


def orbits() -> Body:
    state = normal(0, 8, 3), normal(1, 8, 3, scale=0.3)
    return Body(bodies.n_body().step, jnp.full(8, 1 / 8, jnp.float32), state, ())


def _from_quantiles(inverse_cdf: Callable, lanes: int) -> np.ndarray:
    sizes = inverse_cdf((np.arange(lanes) + 0.5) / lanes)
    steps = np.clip(np.round(MEAN * sizes / sizes.mean()), 1, SLOWEST * MEAN)
    return np.random.default_rng(0).permutation(steps).astype(np.int32)


def log_normal(lanes: int, spread: float = 1.0) -> np.ndarray:
    return _from_quantiles(lambda q: np.exp(spread * scipy.special.ndtri(q)), lanes)


def straggler(lanes: int, times: int = SLOWEST) -> np.ndarray:
    return np.where(np.arange(lanes) == lanes // 3, times * MEAN, MEAN).astype(np.int32)


SPREADS: dict[str, Callable[[int], np.ndarray]] = {
    "even": lambda lanes: np.full(lanes, MEAN, np.int32),
    "uniform": lambda lanes: _from_quantiles(lambda q: q, lanes),
    "log-normal": log_normal,
    "Pareto": lambda lanes: _from_quantiles(lambda q: q ** (-1 / 1.5), lanes),
    "straggler": straggler,
}


def starts(body: Body, lanes: int) -> Any:
    scales = 1 + normal(9, lanes, scale=0.01)
    return jax.tree.map(lambda x: jax.vmap(lambda s: s * x)(scales), body.start)
