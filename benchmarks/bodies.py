"""Loop bodies from real use, in `float32`.

The cost model was tuned on those in `TUNED`, and the rest are its check.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np


class Body(NamedTuple):
    step: Callable[[Any, Any], Any]
    parameters: Any
    start: Any
    # The steps of a short loop and of a long one.
    lengths: tuple[int, int]


def normal(seed: int, *shape: int, scale: float = 1.0) -> jax.Array:
    return jnp.asarray(scale * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def _weight(seed: int, rows: int, columns: int) -> jax.Array:
    return normal(seed, rows, columns, scale=rows**-0.5)


def _row(table: jax.Array, time: jax.Array) -> jax.Array:
    return table[time.astype(jnp.int32) % len(table)]


def pendulum() -> Body:
    def step(p: jax.Array, x: jax.Array) -> jax.Array:
        return x + 0.01 * jnp.stack([x[1], -p[0] * jnp.sin(x[0]) - p[1] * x[1]])

    return Body(step, jnp.float32([1.0, 0.1]), jnp.float32([1.0, 0.0]), (50, 4000))


def mlp() -> Body:
    def step(p: tuple, x: jax.Array) -> jax.Array:
        return x + 0.01 * jnp.tanh(x @ p[0]) @ p[1]

    return Body(step, (_weight(0, 128, 128), _weight(1, 128, 128)), normal(2, 32, 128), (50, 1000))


def field() -> Body:
    def step(p: jax.Array, u: jax.Array) -> jax.Array:
        neighbours = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return u + 0.1 * (neighbours - 4 * u) + 0.01 * p * jnp.sin(u)

    return Body(step, jnp.float32(0.5), normal(0, 256, 256), (50, 1000))


def lstm() -> Body:
    cell = eqx.nn.LSTMCell(64, 256, dtype=jnp.float32, key=jax.random.key(0))
    inputs = normal(0, 100, 8, 64)

    def step(cell: eqx.nn.LSTMCell, state: tuple) -> tuple:
        time, hidden = state
        return time + 1, jax.vmap(cell)(_row(inputs, time), hidden)

    return Body(step, cell, (jnp.float32(0), (normal(1, 8, 256), normal(2, 8, 256))), (30, 500))


def convolution() -> Body:
    layer = eqx.nn.Conv2d(16, 16, 3, padding=1, dtype=jnp.float32, key=jax.random.key(0))

    def step(layer: eqx.nn.Conv2d, x: jax.Array) -> jax.Array:
        return x + 0.02 * jnp.tanh(jax.vmap(layer)(x))

    return Body(step, layer, normal(0, 2, 16, 24, 24), (20, 200))


def transformer() -> Body:
    def normalised(x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, algorithm="stable")

    def step(p: tuple, x: jax.Array) -> jax.Array:
        q, k, v = jnp.einsum("td,dnhe->nhte", normalised(x), p[0].reshape(128, 3, 4, 32))
        weights = jax.nn.softmax(jnp.einsum("hte,hse->hts", q, k) / 32**0.5)
        x += 0.02 * jnp.einsum("hts,hse->the", weights, v).reshape(x.shape) @ p[1]
        return x + 0.02 * jax.nn.gelu(normalised(x) @ p[2]) @ p[3]

    shapes = (128, 384), (128, 128), (128, 512), (512, 128)
    weights = tuple(_weight(seed, *shape) for seed, shape in enumerate(shapes))
    return Body(step, weights, normal(4, 16, 128), (12, 200))


def sinkhorn() -> Body:
    def step(cost: jax.Array, f: jax.Array) -> jax.Array:
        g = -0.05 * jax.nn.logsumexp((f[:, None] - cost) / 0.05, axis=0)
        return -0.05 * jax.nn.logsumexp((g[None, :] - cost) / 0.05, axis=1)

    cost = jnp.sum((normal(0, 128, 1, 2) - normal(1, 1, 128, 2)) ** 2, axis=2) / 8
    return Body(step, cost, normal(2, 128, scale=0.1), (30, 500))


def n_body() -> Body:
    def step(mass: jax.Array, state: tuple) -> tuple:
        x, v = state
        apart = x[None] - x[:, None]
        pull = mass[None] * (jnp.sum(apart**2, axis=2) + 0.1) ** -1.5
        v += 0.002 * jnp.sum(pull[:, :, None] * apart, axis=1)
        return x + 0.002 * v, v

    state = normal(0, 64, 3), normal(1, 64, 3, scale=0.3)
    return Body(step, jnp.full(64, 1 / 64, jnp.float32), state, (40, 1000))


def kalman() -> Body:
    seen = normal(0, 100, 4)

    def step(p: tuple, state: tuple) -> tuple:
        (move, observe), (time, mean, spread, misfit) = p, state
        mean, spread = move @ mean, move @ spread @ move.T + 0.1 * jnp.eye(8, dtype=mean.dtype)
        surprise = _row(seen, time) - observe @ mean
        variance = observe @ spread @ observe.T + jnp.eye(4, dtype=mean.dtype)
        gain = jnp.linalg.solve(variance, observe @ spread).T
        misfit += 0.01 * surprise @ jnp.linalg.solve(variance, surprise)
        return time + 1, mean + gain @ surprise, spread - gain @ variance @ gain.T, misfit

    state = jnp.float32(0), normal(1, 8), jnp.eye(8, dtype=jnp.float32), jnp.float32(0)
    return Body(step, (0.6 * _weight(2, 8, 8), _weight(3, 4, 8)), state, (40, 1000))


def runge_kutta() -> Body:
    """The pair of Bogacki and Shampine. As in Diffrax, the step size has no derivative."""

    def step(p: tuple, state: tuple) -> tuple:
        y, h = state
        slope = lambda y: jnp.tanh(jnp.tanh(y @ p[0]) @ p[1]) @ p[2] - 0.1 * y
        a = slope(y)
        b = slope(y + h / 2 * a)
        c = slope(y + 3 * h / 4 * b)
        new = y + h * (2 * a + 3 * b + 4 * c) / 9
        error = jnp.linalg.norm(h * (-5 * a / 72 + b / 12 + c / 9 - slope(new) / 8)) / 1e-3
        factor = jnp.clip(0.9 * jax.lax.stop_gradient(error) ** (-1 / 3), 0.2, 5)
        return jnp.where(error <= 1, new, y), jnp.minimum(h * factor, 0.01)

    weights = _weight(0, 8, 64), _weight(1, 64, 64), _weight(2, 64, 8)
    return Body(step, weights, (normal(3, 8), jnp.float32(0.001)), (25, 1000))


def wave() -> Body:
    def step(speed: jax.Array, state: tuple) -> tuple:
        old, u = state
        wide = jnp.pad(u, 1)
        curvature = wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2] - 4 * u
        return u, 2 * u - old + speed**2 * curvature

    start = normal(0, 128, 128)
    return Body(step, 0.5 + normal(1, 128, 128, scale=0.02), (start, start), (40, 1000))


def gated_block() -> Body:
    """One token through a gated feed-forward block, as in decoding."""

    def step(p: tuple, x: jax.Array) -> jax.Array:
        return x + 0.002 * (jax.nn.silu(x @ p[0]) * (x @ p[1])) @ p[2]

    weights = _weight(0, 256, 512), _weight(1, 256, 512), _weight(2, 512, 256)
    return Body(step, weights, normal(3, 256), (30, 300))


def predator_and_prey() -> Body:
    """The classical Runge-Kutta method: many tiny operations, each with a residual."""

    def step(rates: jax.Array, y: jax.Array) -> jax.Array:
        slope = lambda y: y * (rates[:2] + rates[2:] * y[::-1])
        a = slope(y)
        b = slope(y + 0.005 * a)
        c = slope(y + 0.005 * b)
        return y + 0.01 * (a + 2 * b + 2 * c + slope(y + 0.01 * c)) / 6

    return Body(step, jnp.float32([1.5, -3, -1, 1]), jnp.ones(2, jnp.float32), (50, 2000))


TUNED = pendulum, mlp, field, lstm, convolution, transformer
CHECKED = sinkhorn, n_body, kalman, runge_kutta, wave
