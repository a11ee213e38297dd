"""What L-BFGS costs beside its rivals: the first call, bounds, and a call with no outer `jit`.

Each figure is measured on a regularised logistic regression with 4, 30 and 500 parameters, in
`float32`. Our solver is `LBFGS()`, so its curvature check is compiled and run.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx

import treeloops as tl

from .harness import check_close, fastest, geometric_mean, table
from .solver import optax_lbfgs

SIZES = 4, 30, 500
LANES = 128
_ROWS = 100
# No fit comes near the first bounds. The second hold about half of the parameters.
_FAR, _ACTIVE = (-100.0, 100.0), (0.0, 100.0)


def _loss(w: jax.Array, args: tuple) -> jax.Array:
    x, labels = args
    return jnp.sum(jax.nn.softplus(-labels * (x @ w))) + w @ w


def _data(size: int, lanes: tuple[int, ...] = ()) -> tuple:
    """Returns the features, which all lanes share, and each lane's labels."""
    rng = np.random.default_rng(size)
    x = rng.normal(size=(_ROWS, size)) / np.sqrt(size)
    labels = np.sign(rng.normal(size=(*lanes, size)) @ x.T + rng.normal(size=(*lanes, _ROWS)))
    return jnp.asarray(x, "f4"), jnp.asarray(labels, "f4")


def _ours(args: tuple, bounds: tuple | None = None) -> jax.Array:
    return tl.minimise(_loss, tl.LBFGS(), jnp.zeros_like(args[0][0]), args, bounds=bounds).value


def _optax(args: tuple) -> jax.Array:
    return optax_lbfgs(_loss, jnp.zeros_like(args[0][0]), args, gtol=1e-4)


def _in_lanes(solve: Callable[[tuple], jax.Array]) -> Callable[[tuple], jax.Array]:
    return jax.vmap(solve, ((None, 0),))


def _compile_seconds(functions: list[Callable], args: Any, rounds: int = 3) -> np.ndarray:
    """Returns the least time to trace and compile each function, with JAX's caches emptied."""
    seconds = np.empty((rounds, len(functions)))
    for i, j in np.ndindex(seconds.shape):
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(lambda args, j=j: functions[j](args)).lower(args).compile()
        seconds[i, j] = time.perf_counter() - start
    return seconds.min(axis=0)


def _first_calls(size: int) -> list[float]:
    bounded = functools.partial(_ours, bounds=_FAR)
    ours, with_bounds, rival = _compile_seconds([_ours, bounded, _optax], _data(size))
    many, many_rivals = _compile_seconds(
        [_in_lanes(_ours), _in_lanes(_optax)], _data(size, (LANES,))
    )
    return [ours / rival, with_bounds / rival, many / many_rivals]


def _bounds(size: int) -> list[float]:
    args = _data(size, (LANES,))
    # The bounds are traced, so that the two bounded solves share a compilation.
    solve = jax.jit(lambda bounds: _in_lanes(functools.partial(_ours, bounds=bounds))(args))
    check_close("far bounds", solve(_FAR), solve(None), 1e-3)
    calls = {str(b): functools.partial(solve, b) for b in (None, _FAR, _ACTIVE)}
    none, far, active = fastest(calls, budget=1).values()
    return [far / none, active / none]


def _repeated_calls(size: int) -> list[float]:
    args, start = _data(size), jnp.zeros(size)

    def call(minimise: Callable, solver: Any) -> Callable:
        return lambda: minimise(_loss, solver, start, args, max_steps=10_000).value

    calls = {
        "same tolerance": call(tl.minimise, tl.LBFGS(1e-5, 1e-5)),
        "no tolerance": call(tl.minimise, tl.LBFGS()),
        "Optimistix": call(optx.minimise, optx.LBFGS(1e-5, 1e-5)),
    }
    for name, solve in calls.items():
        check_close(name, solve(), calls["no tolerance"](), 1e-2)
    same, default, rival = fastest(calls, budget=1).values()
    return [same / rival, default / rival]


_FIGURES = [
    "Trace and compile, over Optax's L-BFGS",
    "The same with bounds, over Optax's without",
    f"The same under `vmap` of {LANES}",
    f"Run time of {LANES} lanes with bounds that are never reached, over none",
    "The same with half of the bounds active",
    "A repeated call with no outer `jit`, over Optimistix's, both with tolerances of 1e-5",
    "The same with `LBFGS()`, which goes on to rounding and checks the curvature",
]


def costs() -> str:
    columns = [[*_first_calls(n), *_bounds(n), *_repeated_calls(n)] for n in SIZES]
    rows = [
        [name, *(f"{x:.2f}" for x in (*ratios, geometric_mean(ratios)))]
        for name, ratios in zip(_FIGURES, zip(*columns))
    ]
    return table(["ratio", *(f"{n} parameters" for n in SIZES), "geometric mean"], rows)
