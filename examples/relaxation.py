"""Fit a decay curve to every pixel of an image, and map the rate and its standard error.

The image is a simulated magnetic resonance scan: twelve echoes of a phantom, whose signal decays at
a rate that depends on the tissue. Everything is in `float32`, in seconds and in the scanner's
counts.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from matplotlib.figure import Figure

import treeloops as tl

from .plotting import OUTPUT, save

ECHOES = np.linspace(0.01, 0.12, 12, dtype="f4")
SIZE, NOISE = 96, 25.0


def phantom() -> tuple[np.ndarray, np.ndarray]:
    """Returns the signal and the rate of each pixel. The signal fades with distance from a coil."""
    x, y = np.meshgrid(*[np.linspace(-1, 1, SIZE)] * 2)
    rate = np.full_like(x, 12.0)
    for left, top, radius, value in (0, 0, 0.8, 20), (-0.3, -0.2, 0.25, 35), (0.35, 0.25, 0.2, 6):
        rate[np.hypot(x - left, y - top) < radius] = value
    return 1200 * np.exp(-0.6 * x), rate


def misfit(p: dict, seen: jax.Array) -> jax.Array:
    return p["signal"] * jnp.exp(-p["rate"] * ECHOES) - seen


def fit_pixel(seen: jax.Array) -> tuple[jax.Array, jax.Array]:
    start = {"signal": seen[0], "rate": 10.0}
    best = tl.least_squares(misfit, tl.LevenbergMarquardt(), start, seen, bounds=(0, None)).value
    return best["rate"], jnp.sqrt(tl.covariance(misfit, best, seen)["rate"]["rate"])


def with_scipy(seen: np.ndarray) -> tuple[float, float]:
    model = lambda t, signal, rate: signal * np.exp(-rate * t)
    best, spread = scipy.optimize.curve_fit(model, ECHOES, seen, [seen[0], 10])
    return best[1], np.sqrt(spread[1, 1])


def plot(truth: np.ndarray, rate: np.ndarray, error: np.ndarray) -> Figure:
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = ("true rate", truth, 40), ("fitted rate", rate, 40), ("standard error", error, 3)
    for axes, (title, image, most) in zip(figure.subplots(1, 3), panels):
        figure.colorbar(axes.imshow(image, vmin=0, vmax=most), label="per second")
        axes.set(title=title, xticks=[], yticks=[])
    return figure


def main(output: Path = OUTPUT) -> tuple[float, float]:
    signal, truth = phantom()
    clean = signal[..., None] * np.exp(-truth[..., None] * ECHOES)
    seen = np.random.default_rng(0).normal(clean, NOISE).astype("f4")

    rate, error = map(np.asarray, jax.jit(jax.vmap(jax.vmap(fit_pixel)))(seen))

    reference = np.array([with_scipy(pixel) for pixel in seen[SIZE // 2]]).T
    disagreement = np.abs(np.stack([rate[SIZE // 2], error[SIZE // 2]]) / reference - 1).max()
    covered = np.mean(np.abs(rate - truth) < error)
    print(f"Along the middle row, SciPy's rates and errors are within {disagreement:.0e} of ours.")
    print(f"{covered:.0%} of the rates are within one standard error. Theory says 66%.")
    save(plot(truth, rate, error), output, "relaxation.png")
    return float(disagreement), float(covered)


if __name__ == "__main__":
    main()
