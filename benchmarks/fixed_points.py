"""`fixed_point` beside Optimistix's, and beside plain iteration with a hand-written adjoint."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax.scipy.special import logsumexp

import treeloops as tl

from .harness import check_close, compare, duration, table

TOLERANCE = 1e-6


def sinkhorn(u: jax.Array, cost: jax.Array) -> jax.Array:
    v = -logsumexp(u[:, None] - cost, axis=0)
    u = -logsumexp(v[None, :] - cost, axis=1)
    # Potentials are defined up to a constant.
    return u - u.mean()


def bellman(values: jax.Array, args: tuple) -> jax.Array:
    transitions, rewards = args
    return jnp.max(rewards + 0.99 * transitions @ values, axis=1)


def layer(z: jax.Array, args: tuple) -> jax.Array:
    weights, x = args
    return jnp.tanh(z @ weights + x)


def problems() -> dict[str, tuple[Callable, tuple, Any]]:
    """Each function, with the shape of its fixed point and its arguments."""
    rng = np.random.default_rng(0)
    cost = np.sum((rng.random((100, 1, 2)) - rng.random((100, 2))) ** 2, axis=-1) / 0.01
    process = rng.dirichlet(np.full(200, 0.05), (200, 5)), rng.random((200, 5))
    gaussian = rng.normal(size=(128, 128))
    slow, fast = 0.97 * np.linalg.qr(gaussian)[0], 0.97 * gaussian / np.linalg.norm(gaussian, 2)
    x = 0.1 * rng.normal(size=(32, 128))
    return {
        "Sinkhorn": (sinkhorn, (100,), cost),
        "value iteration": (bellman, (200,), process),
        "orthogonal layer, 32 rows": (layer, x.shape, (slow, x)),
        "orthogonal layer, 1 row": (layer, (128,), (slow, x[0])),
        "Gaussian layer, 32 rows": (layer, x.shape, (fast, x)),
    }


def _iterate(fn: Callable, y: jax.Array, size: Callable = jnp.abs) -> tuple[jax.Array, jax.Array]:
    moving = lambda s: jnp.any(jnp.abs(s[2] - s[1]) >= TOLERANCE * (1 + size(s[2])))
    going = lambda s: moving(s) & (s[0] < 10_000)
    count, _, y = jax.lax.while_loop(going, lambda s: (s[0] + 1, s[2], fn(s[2])), (1, y, fn(y)))
    return y, count


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _by_hand(fn: Callable, shape: tuple, args: Any) -> jax.Array:
    return _iterate(lambda y: fn(y, args), jnp.zeros(shape))[0]


def _forward(fn: Callable, shape: tuple, args: Any) -> tuple:
    y = _by_hand(fn, shape, args)
    return y, (y, args)


def _backward(fn: Callable, shape: tuple, saved: tuple, cotangent: jax.Array) -> tuple:
    pullback = jax.vjp(fn, *saved)[1]
    # At size one, so that the tolerance means the same whatever the loss.
    largest = lambda u: jnp.abs(u).max()
    size = largest(cotangent)
    # Judged by the largest entry, or the rounding of a small one could keep it from ever stopping.
    step = lambda u: cotangent / size + pullback(u)[0]
    adjoint = _iterate(step, cotangent / size, largest)[0]
    return (pullback(adjoint * size)[1],)


_by_hand.defvjp(_forward, _backward)


def _ours(fn: Callable, shape: tuple, args: Any) -> optx.Solution:
    return tl.fixed_point(fn, tl.Anderson(TOLERANCE, TOLERANCE), jnp.zeros(shape), args)


def solver_gradients(fn: Callable, shape: tuple) -> dict[str, Callable]:
    """The gradient in `args` of the fixed point's squared norm, by each solver."""
    y0 = jnp.zeros(shape)
    plain = optx.FixedPointIteration(TOLERANCE, TOLERANCE)
    solvers = {
        "ours": lambda args: _ours(fn, shape, args).value,
        "Optimistix": lambda args: (
            optx.fixed_point(fn, plain, y0, args, max_steps=10_000, throw=False).value
        ),
        "by hand": functools.partial(_by_hand, fn, shape),
    }
    return {k: jax.grad(lambda a, s=s: jnp.sum(s(a) ** 2)) for k, s in solvers.items()}


def _row(fn: Callable, shape: tuple, args: Any) -> list:
    gradients, args = solver_gradients(fn, shape), jax.tree.map(jnp.asarray, args)
    expected = gradients["by hand"](args)
    row = compare(gradients, args, check=lambda k, got: check_close(k, got, expected, 5e-3))
    plain = _iterate(lambda y: fn(y, args), jnp.zeros(shape))[1]
    counts = _ours(fn, shape, args).stats["num_evaluations"], plain
    ratios = (f"{row[k].seconds / row['by hand'].seconds:.2f}" for k in ("ours", "Optimistix"))
    return [*map(int, counts), duration(row["by hand"].seconds), *ratios]


def gradients() -> str:
    header = ["problem", "evaluations", "plain", "gradient by hand", "ours over it", "Optimistix's"]
    return table(header, [[name, *_row(*problem)] for name, problem in problems().items()])


def plain_iteration() -> str:
    """Times the gradient of 16 lanes of a 96-wide layer, with plain iteration on both sides."""
    rng, y0 = np.random.default_rng(0), jnp.zeros(96)
    gaussian, xs = rng.normal(size=(96, 96)), jnp.asarray(rng.normal(size=(16, 96)), "f4")
    solvers = {
        "ours": (tl.fixed_point, tl.Anderson(TOLERANCE, TOLERANCE, history_length=0)),
        "Optimistix": (optx.fixed_point, optx.FixedPointIteration(TOLERANCE, TOLERANCE)),
    }

    def gradient(fixed_point: Callable, solver: Any) -> Callable:
        solve = lambda w, x: fixed_point(layer, solver, y0, (w, x), max_steps=10_000).value
        return jax.grad(lambda w, xs: jnp.sum(jax.vmap(solve, (None, 0))(w, xs) ** 2), (0, 1))

    rows = []
    for name, weights in {
        "Gaussian, of norm 0.9": 0.9 * gaussian / np.linalg.norm(gaussian, 2),
        "orthogonal, of norm 0.9": 0.9 * np.linalg.qr(gaussian)[0],
    }.items():
        gradients = {k: gradient(*v) for k, v in solvers.items()}
        ours, rival = compare(gradients, jnp.asarray(weights, "f4"), xs, budget=2).values()
        rows.append([name, duration(ours.seconds), f"{ours.seconds / rival.seconds:.2f}"])
    return table(["weights", "time", "over Optimistix's"], rows)
