"""Steps of small simulations and filters, of which people run ensembles under `vmap`.

The cost model was tuned on those in `TUNED`, and the rest are its check.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from .bodies import Body, n_body, normal

_SERIES = 100


def _runge_kutta(slope: Callable, y: jax.Array, h: float) -> jax.Array:
    a = slope(y)
    b = slope(y + h / 2 * a)
    c = slope(y + h / 2 * b)
    return y + h / 6 * (a + 2 * b + 2 * c + slope(y + h * c))


def _observed(seed: int, *shape: int) -> Callable:
    """Returns the function that looks up a shared series at a time, which is a float."""
    series = normal(seed, _SERIES, *shape)
    return lambda time: series[time.astype(jnp.int32) % _SERIES]


def lorenz() -> Body:
    def step(p: jax.Array, y: jax.Array) -> jax.Array:
        def slope(y: jax.Array) -> jax.Array:
            u, v, w = y
            return jnp.array([p[0] * (v - u), u * (p[1] - w) - v, u * v - p[2] * w])

        return _runge_kutta(slope, y, 0.005)

    return Body(step, jnp.float32([10, 28, 8 / 3]), jnp.ones(3, jnp.float32), ())


def tracking() -> Body:
    """A Kalman filter with 6 states and one observation."""
    seen = _observed(0)

    def step(p: tuple, state: tuple) -> tuple:
        (move, observe), (time, mean, spread) = p, state
        mean, spread = move @ mean, move @ spread @ move.T + 0.1 * jnp.eye(6, dtype=mean.dtype)
        gain = spread @ observe / (observe @ spread @ observe + 1)
        mean += gain * (seen(time) - observe @ mean)
        return time + 1, mean, spread - jnp.outer(gain, observe @ spread)

    state = jnp.float32(0), normal(1, 6), jnp.eye(6, dtype=jnp.float32)
    return Body(step, (normal(2, 6, 6, scale=0.25), normal(3, 6)), state, ())


def six_masses() -> Body:
    state = normal(0, 6, 3), normal(1, 6, 3, scale=0.3)
    return Body(n_body().step, jnp.full(6, 1 / 6, jnp.float32), state, ())


def hidden_markov() -> Body:
    """The forward algorithm, with 8 states."""
    seen = _observed(0)

    def step(p: tuple, state: tuple) -> tuple:
        (moves, means), (time, belief, likelihood) = p, state
        joint = belief @ moves * jnp.exp(-((seen(time) - means) ** 2) / 2)
        return time + 1, joint / joint.sum(), likelihood + 0.01 * jnp.log(joint.sum())

    parameters = jax.nn.softmax(normal(1, 8, 8)), normal(2, 8)
    return Body(step, parameters, (jnp.float32(0), jnp.full(8, 1 / 8), jnp.float32(0)), ())


def cart_pole() -> Body:
    def step(gains: jax.Array, state: jax.Array) -> jax.Array:
        _, speed, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (10 * jnp.tanh(gains @ state) + 0.05 * spin**2 * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        return state + 0.01 * jnp.stack([speed, push - 0.05 * turn * cos / 1.1, spin, turn])

    return Body(step, jnp.float32([0.1, 0.2, 3, 0.5]), normal(0, 4, scale=0.1), ())


def epidemic() -> Body:
    """Susceptible and infected people in 4 age groups, with a matrix of contacts."""

    def step(p: tuple, state: tuple) -> tuple:
        (contacts, recovery), (susceptible, infected) = p, state
        new = susceptible * -jnp.expm1(-0.1 * contacts @ infected)
        return susceptible - new, infected + new - 0.1 * recovery * infected

    state = jnp.full(4, 0.99, jnp.float32), jnp.full(4, 0.01, jnp.float32)
    return Body(step, (jnp.abs(normal(0, 4, 4)) / 2, jnp.float32(0.5)), state, ())


def spinning_top() -> Body:
    """Euler's equations for a rigid body, and its orientation as a quaternion."""

    def step(inertia: jax.Array, state: tuple) -> tuple:
        q, spin = state
        spin += 0.01 * jnp.cross(inertia * spin, spin) / inertia
        turn = jnp.concatenate([-q[None, 1:] @ spin, q[0] * spin + jnp.cross(q[1:], spin)])
        q += 0.005 * turn
        return q / jnp.linalg.norm(q) * (1 + 0.1 * q[0]), spin

    return Body(step, jnp.float32([1, 2, 3]), (jnp.float32([1, 0, 0, 0]), normal(0, 3)), ())


def neural_ode() -> Body:
    """Heun's method, whose slope is an MLP of 4, 16 and 4 units."""

    def step(p: tuple, y: jax.Array) -> jax.Array:
        slope = lambda y: p[2] @ jax.nn.softplus(p[0] @ y + p[1])
        return y + 0.005 * (slope(y) + slope(y + 0.01 * slope(y)))

    return Body(step, (normal(0, 16, 4) / 2, normal(1, 16), normal(2, 4, 16) / 4), normal(3, 4), ())


def navigation() -> Body:
    """An extended Kalman filter with 4 states, which solves for the gain of 2 observations."""
    seen = _observed(0, 2)

    def step(noise: jax.Array, state: tuple) -> tuple:
        time, mean, spread = state
        move = lambda x: x.at[:2].add(0.1 * x[2] * jnp.array([jnp.cos(x[3]), jnp.sin(x[3])]))
        slope = jax.jacfwd(move)(mean)
        mean, spread = move(mean), slope @ spread @ slope.T + jnp.diag(noise)
        variance = spread[:2, :2] + 100 * jnp.eye(2, dtype=mean.dtype)
        gain = jnp.linalg.solve(variance, spread[:2]).T
        return time + 1, mean + gain @ (seen(time) - mean[:2]), spread - gain @ spread[:2]

    state = jnp.float32(0), normal(1, 4), jnp.eye(4, dtype=jnp.float32)
    return Body(step, jnp.float32([0.1, 0.1, 0.01, 0.001]), state, ())


def volatility() -> Body:
    """The likelihood of a GARCH(1, 1) model, which has only scalars."""
    seen = _observed(0)

    def step(p: jax.Array, state: tuple) -> tuple:
        time, variance, misfit = state
        square = seen(time) ** 2
        misfit += 0.01 * (jnp.log(variance) + square / variance)
        return time + 1, p[0] + p[1] * square + p[2] * variance, misfit

    return Body(step, jnp.float32([0.1, 0.1, 0.8]), tuple(jnp.float32([0, 1, 0])), ())


def oscillators() -> Body:
    """Kuramoto's model of 10 coupled phases."""

    def step(rates: jax.Array, phases: jax.Array) -> jax.Array:
        return phases + 0.01 * (rates + jnp.sin(phases[None] - phases[:, None]).mean(axis=1))

    return Body(step, normal(0, 10), normal(1, 10), ())


def double_pendulum() -> Body:
    """A step that solves for the accelerations with a mass matrix."""

    def step(masses: jax.Array, state: tuple) -> tuple:
        angles, spins = state
        apart, carried = angles[0] - angles[1], jnp.array([masses.sum(), masses[1]])
        inertia = jnp.diag(carried) + masses[1] * jnp.cos(apart) * (1 - jnp.eye(2, dtype="f4"))
        swing = masses[1] * jnp.sin(apart) * jnp.array([-(spins[1] ** 2), spins[0] ** 2])
        spins += 0.01 * jnp.linalg.solve(inertia, swing - 9.8 * carried * jnp.sin(angles))
        return angles + 0.01 * spins, spins

    return Body(step, jnp.float32([1, 2]), (normal(0, 2), normal(1, 2)), ())


TUNED = lorenz, tracking, six_masses, hidden_markov, cart_pole, navigation
CHECKED = epidemic, spinning_top, neural_ode, volatility, oscillators, double_pendulum
