"""Other packages' loops, as they are and through `rewrite_loops`. It needs the `clients` extra."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.optimize
from jax import lax

import treeloops as tl

from .bodies import normal
from .harness import compare, duration, mebibytes, table


def transport_cost(points: jax.Array, epsilon: jax.Array) -> jax.Array:
    """OTT's Sinkhorn, whose number of iterations grows as `epsilon` falls."""
    from ott.geometry import pointcloud
    from ott.problems.linear import linear_problem
    from ott.solvers.linear import sinkhorn

    targets = normal(1, *points.shape).astype(points.dtype) + 1
    geometry = pointcloud.PointCloud(points, targets, epsilon=epsilon)
    return sinkhorn.Sinkhorn()(linear_problem.LinearProblem(geometry)).reg_ot_cost


def nuts_chain(key: jax.Array, start: jax.Array, draws: int = 20) -> jax.Array:
    """BlackJAX's NUTS on Neal's funnel, where the length of a trajectory varies widely."""
    import blackjax

    def log_density(x: jax.Array) -> jax.Array:
        return -(x[0] ** 2 / 9 + jnp.sum(x[1:] ** 2) * jnp.exp(-x[0]) + (x.size - 1) * x[0]) / 2

    nuts = blackjax.nuts(log_density, 0.1, jnp.ones_like(start))
    step = lambda state, key: (nuts.step(key, state)[0], None)
    return lax.scan(step, nuts.init(start), jax.random.split(key, draws))[0].position


def by_conjugate_gradients(shift: jax.Array, b: jax.Array) -> jax.Array:
    """Solves a shifted Laplacian, which takes more iterations as `shift` falls."""
    matvec = lambda x: (2 + shift) * x - jnp.roll(x, 1) - jnp.roll(x, -1)
    return jax.scipy.sparse.linalg.cg(matvec, b, tol=1e-8)[0]


def by_bfgs(a: jax.Array) -> jax.Array:
    """Minimises Rosenbrock's function, whose minimum is at `(a, a**2)`."""
    loss = lambda x: (a - x[0]) ** 2 + 10 * (x[1] - x[0] ** 2) ** 2
    return jax.scipy.optimize.minimize(loss, jnp.zeros(2, a.dtype), method="BFGS").x


def skipping_scan(by_cond: bool, length: int = 20_000) -> Callable[..., jax.Array]:
    """A scan of `length` steps, of which all but the first 20 are skipped."""

    def loss(weights: jax.Array, x: jax.Array) -> jax.Array:
        def step(carry: tuple, _: None) -> tuple:
            x, time, count = carry
            work, going = lambda: (jnp.tanh(weights @ x), time + 0.05), time < 0.99
            if by_cond:
                x, time = lax.cond(going, work, lambda: (x, time))
            else:
                x, time = jnp.where(going, work()[0], x), jnp.where(going, work()[1], time)
            return (x, time, count + 1), x[0]

        (x, _, _), ys = lax.scan(step, (x, 0.0, 0), length=length)
        return x.sum() + ys.mean()

    return loss


def _jobs() -> Iterator[tuple[str, Callable, Callable, tuple]]:
    """Yields a name, the function before and after rewriting, and its arguments."""
    from examples import robot

    def both(name: str, transform: Callable, fn: Callable, *args: Any) -> tuple:
        return name, transform(fn), transform(tl.rewrite_loops(fn)), args

    flight, throw = robot.flight_function(), jnp.asarray(robot.FIRST_THROW)
    miss = lambda throw: robot.squared_miss(flight(throw))
    name = "MJX, gradient of a throw; before by `jacfwd`"
    yield name, jax.jacfwd(miss), jax.grad(tl.rewrite_loops(miss)), (throw,)
    shifts, sides = 0.3 * jnp.exp(2 * normal(4, 256)), normal(5, 256, 1000)
    yield both("`jax.scipy`, 256 CG solves", jax.vmap, by_conjugate_gradients, shifts, sides)
    yield both("`jax.scipy`, 256 BFGS solves", jax.vmap, by_bfgs, normal(6, 256))
    for how, by_cond in ("lax.cond", True), ("jnp.where", False):
        name = f"Gradient of a scan that skips 19,980 of 20,000 steps by `{how}`"
        yield both(name, jax.grad, skipping_scan(by_cond), normal(7, 16, 16) / 4, normal(8, 16))


def before_and_after() -> str:
    rows = []
    for name, before, after, args in _jobs():
        new, old = compare({"after": after, "before": before}, *args).values()
        rows.append(
            [
                name,
                duration(old.seconds),
                duration(new.seconds),
                f"{old.seconds / new.seconds:.2f}",
                f"{mebibytes(old.scratch_bytes)} / {mebibytes(new.scratch_bytes)}",
                f"{old.compile_seconds:.1f} / {new.compile_seconds:.1f}",
            ]
        )
    pair = ", before / after"
    return table(
        ["Job", "Before", "After", "Gain", f"Scratch in MiB{pair}", f"Compile in s{pair}"], rows
    )
