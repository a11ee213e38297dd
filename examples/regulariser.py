"""Tune a ridge penalty by gradient descent through a fit with non-negative weights.

The data are the diabetes set of Efron, Hastie, Johnstone and Tibshirani (2004), which
scikit-learn ships. The reference is scikit-learn's `Ridge(positive=True)`.
"""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge

import treeloops as tl

from .plotting import OUTPUT, save

# Few enough to overfit, so that the penalty matters.
TRAINING_ROWS = 40


class Data(NamedTuple):
    x: np.ndarray
    y: np.ndarray


def squared_errors(model: dict, data: Data) -> jax.Array:
    return (data.x @ model["weights"] + model["intercept"] - data.y) ** 2


def training_loss(model: dict, args: tuple) -> jax.Array:
    data, penalty = args
    return jnp.sum(squared_errors(model, data)) + penalty * jnp.sum(model["weights"] ** 2)


def validation_loss(log_penalty: jax.Array, split: tuple[Data, Data]) -> jax.Array:
    training, validation = split
    start = {"weights": jnp.zeros(training.x.shape[1]), "intercept": 0.0}
    bounds = {"weights": 0, "intercept": None}, None
    fit = tl.minimise(
        training_loss, tl.LBFGS(), start, (training, jnp.exp(log_penalty)), bounds=bounds
    )
    return jnp.mean(squared_errors(fit.value, validation))


def with_scikit_learn(log_penalty: float, split: tuple[Data, Data]) -> float:
    ridge = Ridge(np.exp(log_penalty), positive=True, tol=1e-12).fit(*split[0])
    return float(np.mean((ridge.predict(split[1].x) - split[1].y) ** 2))


def main(output: Path = OUTPUT) -> tuple[float, float]:
    x, y = load_diabetes(return_X_y=True)
    x, y = x / x.std(axis=0), y / y.std()
    split = (Data(x[:TRAINING_ROWS], y[:TRAINING_ROWS]), Data(x[TRAINING_ROWS:], y[TRAINING_ROWS:]))

    tuned = tl.minimise(validation_loss, tl.LBFGS(gtol=1e-8), 0.0, split, history=True)
    reference = scipy.optimize.minimize_scalar(with_scikit_learn, bounds=(-3, 6), args=(split,))
    loss = tuned.stats["history"][-1]["loss"]
    for name, log_penalty, value, fits in [
        ("treeloops", tuned.value, loss, tuned.stats["num_evaluations"]),
        ("scikit-learn", reference.x, reference.fun, reference.nfev),
    ]:
        print(f"{name:>12}: penalty {np.exp(log_penalty):.3f}, loss {value:.6f}, in {fits} fits")

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, grid = figure.subplots(), np.linspace(-3, 6, 60)
    axes.semilogx(
        np.exp(grid), [with_scikit_learn(p, split) for p in grid], label="scikit-learn, on a grid"
    )
    axes.plot(np.exp(tuned.value), loss, "C3o", label="found by its gradient")
    axes.set(xlabel="ridge penalty", ylabel="validation loss")
    axes.legend()
    save(figure, output, "regulariser.png")
    return float(tuned.value), reference.x


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
