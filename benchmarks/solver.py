"""L-BFGS beside Optax's, Optimistix's and SciPy's. Needs float64."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import treeloops as tl

from . import mgh, quadratics, regressions, robustness, units
from .harness import compare, duration, table
from .quadratics import GTOL


def optax_lbfgs(fn: Callable, y: jax.Array, args: Any, gtol: float = GTOL) -> jax.Array:
    solver, loss = optax.lbfgs(), lambda y: fn(y, args)
    # This reuses the line search's last evaluation.
    evaluate = optax.value_and_grad_from_state(loss)

    def step(carry: tuple) -> tuple:
        y, state = carry
        value, grad = evaluate(y, state=state)
        update, state = solver.update(grad, state, y, value=value, grad=grad, value_fn=loss)
        return y + update, state

    def going(carry: tuple) -> jax.Array:
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 10_000) & (jnp.abs(grad).max() > gtol))

    return jax.lax.while_loop(going, step, (y, solver.init(y)))[0]


def _quadratics(shape: tuple, spread: float, transform: Callable) -> str:
    return table(
        quadratics.HEADER, quadratics.rows(shape, spread, transform, {"Optax": optax_lbfgs})
    )


def many_problems() -> str:
    return _quadratics((1000, 100), 1.0, jax.vmap)


def sharing_data() -> str:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 200))
    labels = np.sign(x @ rng.normal(size=200) + rng.normal(size=2000))

    def loss(w: jax.Array, args: tuple) -> jax.Array:
        x, penalty = args
        return jnp.mean(jax.nn.softplus(-labels * (x @ w))) + penalty * w @ w

    def fits(size: int | None) -> Callable:
        solver, start = tl.LBFGS(gtol=GTOL), jnp.zeros(200)
        fit = lambda *args: tl.minimise(loss, solver, start, args, batch_size=size).value
        return jax.vmap(fit, (None, 0))

    functions = {"the default": fits(None), "`batch_size=1`": fits(1), "all together": fits(128)}
    row = compare(functions, jnp.asarray(x), jnp.exp(rng.normal(size=128)) / 1000)
    lines = [[name, duration(m.seconds), f"{m.compile_seconds:.2f}"] for name, m in row.items()]
    return table(["lanes", "time", "compile, s"], lines)


def one_large_problem() -> str:
    return _quadratics((10**6,), 0.3, lambda fn: fn)


def solved() -> str:
    lines = []
    for name, cases in robustness.COLLECTIONS.items():
        s = robustness.score(cases())
        lines.append(
            [
                name,
                s.cases,
                s.solved,
                s.solved_by_scipy,
                len(s.missed),
                s.evaluations,
                f"{s.ratio:.2f}",
                s.false_successes,
                s.false_successes_of_scipy,
            ]
        )
    header = [
        "collection",
        "cases",
        "solved",
        "by SciPy",
        "by SciPy only",
        "evaluations",
        "over SciPy's",
        "false successes",
        "SciPy's",
    ]
    return table(header, lines)


def in_own_units() -> str:
    tables, synthetic = regressions.tables().values(), units.synthetic((3, 30, 100, 300), 3)
    collections = {
        "tables, `float32`": units.fits(tables, "float32"),
        "tables, `float64`": units.fits(tables, "float64"),
        "synthetic, `float32`": units.fits(synthetic, "float32"),
        "the 35, rescaled": (
            fit for seed in range(5) for fit in units.rescaled(mgh.PROBLEMS, seed)
        ),
    }
    lines = []
    for name, fits in collections.items():
        solved, converged, evaluations, errors = map(np.array, zip(*fits))
        counts = [solved, converged & ~solved, solved & ~converged]
        slopes = [errors < 0.02, np.isnan(errors), errors >= 0.02]
        slopes = [""] * 3 if "35" in name else map(np.sum, slopes)
        lines.append(
            [name, len(solved), *map(np.sum, counts), int(np.median(evaluations)), *slopes]
        )
    header = ["collection", "cases", "solved", "false successes", "false failures"]
    return table([*header, "median evaluations", "derivatives right", "refused", "wrong"], lines)
