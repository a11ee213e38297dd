"""A seeded generator of nonlinear fits and likelihoods in raw units, and a judge of their solves.

Each fit has the data that a user would have: times in years, wavelengths in ångströms, counts on a
baseline, and nothing centred or scaled. Its start is a plausible guess. `LBFGS()` solves it in
`float32`, and SciPy then goes on from that point in `float64`. A success is *false* if SciPy gains
1%.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import treeloops as tl

from .harness import table

POINTS = 60
_LEAST_NOISE_ULPS = 100
Rng = np.random.Generator


class Data(NamedTuple):
    t: Any
    y: Any
    # The size of the noise, which robust losses and likelihoods are told.
    noise: Any


class Fit(NamedTuple):
    model: str
    loss: str
    data: Data
    start: np.ndarray
    # Infinite where a parameter has no bound. `None` if none has.
    lower: np.ndarray | None


def _spread(rng: Rng, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _axis(rng: Rng) -> tuple[np.ndarray, float]:
    """Returns the points of a series, and their extent. Most series are far from zero."""
    origin, extent = [(0, 10), (0, 3600), (1960, 60), (6540, 50), (380, 400), (0, 1e-3)][
        rng.integers(6)
    ]
    return origin + np.linspace(0, extent, POINTS), extent


def _peak(rng: Rng) -> tuple:
    """Draws a peak on a sloping baseline. Like each draw, it gives the points, truth and start."""
    t, extent = _axis(rng)
    height, width = _spread(rng, 1e-2, 1e4), extent * rng.uniform(0.04, 0.12)
    centre, base = t[0] + extent * rng.uniform(0.3, 0.7), height * _spread(rng, 0.1, 10)
    slope = 0.1 * height / extent * rng.normal()
    truth = np.array([height, centre, width, base - slope * t.mean(), slope])
    guess = [height * _spread(rng, 0.5, 2), centre + width * rng.uniform(-1, 1)]
    return t, truth, np.array([*guess, width * _spread(rng, 0.6, 2), base, 0]), height


def _sigmoid(rng: Rng) -> tuple:
    t, extent = _axis(rng)
    truth = np.array(
        [_spread(rng, 1, 1e9), rng.uniform(6, 20) / extent, t[0] + extent * rng.uniform(0.3, 0.7)]
    )
    start = [truth[0] * _spread(rng, 0.5, 2), truth[1] * _spread(rng, 0.3, 3), t.mean()]
    return t, truth, np.array(start), truth[0]


def _positive(shape: Callable[[Rng, float, float], list]) -> Callable[[Rng], tuple]:
    """Returns the draw of a curve that starts at zero, from the `shape` of its parameters."""

    def draw(rng: Rng) -> tuple:
        extent, height = _spread(rng, 1e-4, 1e5), _spread(rng, 1e-4, 1e6)
        truth = np.array(shape(rng, extent, height))
        start = truth * np.exp(rng.uniform(-1, 1, len(truth)))
        return np.linspace(extent / POINTS, extent, POINTS), truth, start, height

    return draw


def _season(rng: Rng) -> tuple:
    t, height = 1990 + np.arange(POINTS) / 12, _spread(rng, 0.1, 1e3)
    trend, base = height * rng.normal(), height * _spread(rng, 1, 100)
    truth = np.array([base - trend * t.mean(), trend, height, rng.uniform(-1, 1)])
    return t, truth, np.array([base, 0, height / 2, 0]), height


# Each model with its draw, and the parameters that a user might bound at zero.
MODELS: dict[str, tuple[Callable, Callable[[Rng], tuple], list[int]]] = {
    "Gaussian peak": (
        lambda p, t: p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2) / 2) + p[3] + p[4] * t,
        _peak,
        [0],
    ),
    "Lorentzian peak": (
        lambda p, t: p[0] / (1 + ((t - p[1]) / p[2]) ** 2) + p[3] + p[4] * t,
        _peak,
        [0],
    ),
    "logistic growth": (lambda p, t: p[0] * jax.nn.sigmoid(p[1] * (t - p[2])), _sigmoid, [0, 1]),
    "Gompertz growth": (
        lambda p, t: p[0] * jnp.exp(-jnp.exp(jnp.minimum(-p[1] * (t - p[2]) / 2, 30))),
        _sigmoid,
        [0, 1],
    ),
    "decay": (
        lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2],
        _positive(lambda rng, x, h: [h, rng.uniform(1, 8) / x, h * _spread(rng, 0.05, 10)]),
        [0, 1, 2],
    ),
    "two decays": (
        lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2] * jnp.exp(-p[3] * t),
        _positive(
            lambda rng, x, h: [
                h,
                rng.uniform(8, 20) / x,
                h * _spread(rng, 0.3, 3),
                rng.uniform(0.5, 2) / x,
            ]
        ),
        [0, 1, 2, 3],
    ),
    "saturation": (
        lambda p, t: p[0] * t / (p[1] + t),
        _positive(lambda rng, x, h: [h, x * _spread(rng, 0.05, 1)]),
        [0, 1],
    ),
    "trend and season": (
        lambda p, t: p[0] + p[1] * t + p[2] * jnp.sin(2 * jnp.pi * (t - 1990) + p[3]),
        _season,
        [2],
    ),
}


def huber(z: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(z) < 1.35, z**2, 2.7 * jnp.abs(z) - 1.35**2)


def _deviance(mean: jax.Array, data: Data) -> jax.Array:
    """Poisson's, for counts in which one is worth `data.noise`. A negative mean gives NaN."""
    counts, mean = data.y / data.noise, mean / data.noise
    return mean - counts - counts * jnp.log(mean / jnp.maximum(counts, 1))


# Each maps the model's values and the data to the terms of the loss, none of which is negative.
LOSSES: dict[str, Callable[[jax.Array, Data], jax.Array]] = {
    "squares": lambda mean, data: (mean - data.y) ** 2,
    "Huber": lambda mean, data: huber((mean - data.y) / data.noise),
    "Cauchy": lambda mean, data: jnp.log1p(((mean - data.y) / data.noise) ** 2),
    "Poisson": _deviance,
}


@functools.partial(jax.jit, static_argnums=0)
def _values(function: Callable, p: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns a model's values, and the largest term that any one parameter contributes."""
    return function(p, t), jnp.abs(jax.jacfwd(function)(p, t) * p[None]).max()


def draw(seed: int) -> Fit:
    rng = np.random.default_rng(seed)
    model = list(MODELS)[seed % len(MODELS)]
    function, truths, positive = MODELS[model]
    t, truth, start, height = truths(rng)
    with jax.enable_x64(True):
        (mean, terms), (guess, _) = (
            jax.device_get(_values(function, p, t)) for p in (truth, start)
        )
    loss, noise = rng.choice(list(LOSSES), p=[0.4, 0.2, 0.2, 0.2]), height * _spread(rng, 1e-3, 0.1)
    # `float32` cannot represent a fit whose noise is near the rounding of the model's own terms.
    noise = max(noise, _LEAST_NOISE_ULPS * np.finfo("f4").eps * terms)
    y = mean + noise * rng.normal(size=POINTS)
    if loss == "Poisson" and min(mean.min(), guess.min()) > 1e-6 * height:
        noise = noise**2 / mean.max()
        y = noise * rng.poisson(mean / noise)
    elif loss in ("Huber", "Cauchy"):
        y += 20 * noise * rng.normal(size=POINTS) * (rng.random(POINTS) < 0.08)
    else:
        loss = "squares"
    lower = np.where(np.isin(np.arange(len(start)), positive), 0, -np.inf)
    # A negative constant gives the saturation curve poles, between which there are true minima.
    is_bounded = rng.random() < 0.3 or model == "saturation"
    data = Data(*(np.asarray(x, "f4") for x in (t, y, noise)))
    return Fit(model, str(loss), data, start.astype("f4"), lower if is_bounded else None)


def mean(p: jax.Array, args: tuple) -> jax.Array:
    """The model's values. Models with the same number of parameters share one compilation."""
    model, _, data = args
    return jax.lax.switch(model, [MODELS[name][0] for name in _with_parameters(len(p))], p, data.t)


def objective(p: jax.Array, args: tuple) -> jax.Array:
    return jnp.sum(jax.lax.switch(args[1], list(LOSSES.values()), mean(p, args), args[2]))


@functools.cache
def _with_parameters(size: int) -> list[str]:
    return [
        k
        for k, (_, truths, _) in MODELS.items()
        if len(truths(np.random.default_rng(0))[1]) == size
    ]


def arguments(fit: Fit, dtype: str) -> tuple:
    model = _with_parameters(len(fit.start)).index(fit.model)
    data = Data(*(x.astype(dtype) for x in fit.data))
    return np.int32(model), np.int32(list(LOSSES).index(fit.loss)), data


_value_and_grad = jax.jit(jax.value_and_grad(objective))
_hessian = jax.jit(jax.hessian(objective))


def gain(fit: Fit, found: np.ndarray) -> float:
    """Returns the share of the loss at `found` that SciPy gains from there, in `float64`.

    SciPy runs twice: on the parameters as they are, and on parameters that are scaled by the
    Hessian's diagonal, so that the units do not stop it too.
    """
    args, found = arguments(fit, "f8"), found.astype(float)
    with jax.enable_x64(True):
        first = float(_value_and_grad(found, args)[0])
        diagonal = np.abs(np.diagonal(_hessian(found, args))) / first
        least = first
        for unit in (np.ones_like(found), np.where(diagonal > 0, diagonal + 1e-300, 1) ** -0.5):

            def scaled(z: np.ndarray, unit: np.ndarray = unit) -> tuple[float, np.ndarray]:
                loss, gradient = jax.device_get(_value_and_grad(found + unit * z, args))
                return (
                    (loss / first, unit * gradient / first) if np.isfinite(loss) else (1e9, 0 * z)
                )

            bounds = (
                None if fit.lower is None else scipy.optimize.Bounds((fit.lower - found) / unit)
            )
            options = {"ftol": 0, "gtol": 1e-12, "maxfun": 300}
            result = scipy.optimize.minimize(
                scaled, 0 * found, jac=True, method="L-BFGS-B", bounds=bounds, options=options
            )
            least = min(least, first * result.fun)
    return 1 - least / first


class Result(NamedTuple):
    seed: int
    model: str
    converged: bool
    # As returned by `gain`.
    gain: float
    evaluations: int


def solve(seed: int) -> Result:
    fit = draw(seed)
    bounds = None if fit.lower is None else (fit.lower, None)
    with jax.enable_x64(False):
        sol = tl.minimise(
            objective, tl.LBFGS(), fit.start, arguments(fit, "f4"), bounds=bounds, throw=False
        )
        converged = bool(sol.stats["stop_reason"] == tl.StopReason.converged)
    return Result(
        seed,
        fit.model,
        converged,
        gain(fit, np.asarray(sol.value)),
        int(sol.stats["num_evaluations"]),
    )


def _row(name: str, results: Iterable[Result]) -> list:
    _, _, converged, gains, evaluations = map(np.array, zip(*results))
    worst = f"{100 * gains[converged].max():.2g}%"
    return [
        name,
        len(gains),
        converged.sum(),
        (gains[converged] >= 0.01).sum(),
        worst,
        int(np.median(evaluations)),
    ]


def successes(seeds: range = range(2000)) -> str:
    results = list(map(solve, seeds))
    rows = [_row(name, (x for x in results if x.model == name)) for name in MODELS]
    header = ["model", "fits", "successes", "false", "SciPy's largest gain", "median evaluations"]
    return table(header, [*rows, _row("all", results)])
