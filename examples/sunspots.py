"""Fit an autoregression to the yearly sunspot numbers, forecast the next peak, and
differentiate its height through both the forecast and the fit.

The data are the 309 years that statsmodels ships, from the US National Geophysical Data
Center. Run it with `make demo`.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from statsmodels.datasets import sunspots
from statsmodels.tsa.ar_model import AutoReg

import treeloops as tl

from .plotting import OUTPUT, save

LAGS = 9
MAX_YEARS = 10_000

Model = dict[str, jax.Array]


def predict(model: Model, window: jax.Array) -> jax.Array:
    """The next value, from the last nine, oldest first."""
    return model["intercept"] + model["lags"] @ window[::-1]


def fitted_values(model: Model, series: jax.Array) -> jax.Array:
    step = lambda _, window: (None, predict(model, window))
    return tl.sliding_window_scan(step, None, series[:-1], window=LAGS)[1]


def loss(model: Model, args: tuple) -> jax.Array:
    series, penalty = args
    errors = fitted_values(model, series) - series[LAGS:]
    return jnp.mean(errors**2) + penalty * jnp.sum(model["lags"] ** 2)


def fit(series: jax.Array, penalty: float | jax.Array) -> Model:
    start = {"intercept": np.zeros(()), "lags": np.zeros(LAGS)}
    return tl.minimise(loss, tl.LBFGS(), start, (series, penalty)).value


def forecast(model: Model, series: jax.Array) -> tl.Buffer:
    """The last nine years, and then predictions up to the year after the next peak."""

    def before_the_fall(values: tl.Buffer) -> jax.Array:
        earlier, top, later = values.last(3)
        return (values.length < LAGS + 2) | (top <= earlier) | (later >= top)

    return tl.bounded_while_loop(
        before_the_fall,
        lambda values: values.append(predict(model, values.last(LAGS))),
        tl.Buffer.empty(series[0], LAGS + MAX_YEARS).extend(series[-LAGS:]),
        max_steps=MAX_YEARS,
        throw=True,
    )


@jax.jit
def peak_height(penalty: float | jax.Array, series: jax.Array) -> jax.Array:
    return forecast(fit(series, penalty), series)[-2]


def refit(series: jax.Array, penalties: np.ndarray) -> tuple[list[Model], int]:
    """A model for each penalty, and the number of compilations that they took."""
    events = []
    listen = lambda event, _, **__: events.append(event)
    jax.monitoring.register_event_duration_secs_listener(listen)
    models = [fit(series, float(penalty)) for penalty in penalties]
    jax.monitoring.unregister_event_duration_listener(listen)
    return models, sum(event.endswith("backend_compile_duration") for event in events)


def plot(years: np.ndarray, series: jax.Array, model: Model, future: jax.Array) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    whole, recent = figure.subplots(1, 2, width_ratios=(5, 2), sharey=True)
    for axes in (whole, recent):
        axes.plot(years, series, color="0.6", label="observed")
        axes.plot(years[LAGS:], fitted_values(model, series), lw=1, label="fit, a year ahead")
        axes.plot(years[-1] + np.arange(len(future)), future, "C3.-", label="forecast")
        axes.set_xlabel("year")
    whole.set_ylabel("sunspot number")
    whole.legend(loc="upper left", ncols=3)
    recent.set_xlim(years[-25], years[-1] + len(future) + 1)
    return figure


def main(output: Path = OUTPUT) -> dict[str, float]:
    table = sunspots.load_pandas().data
    years, series = table["YEAR"].to_numpy(), jnp.asarray(table["SUNACTIVITY"].to_numpy())

    (model,), first = refit(series, np.zeros(1))
    ours = np.append(model["intercept"], model["lags"])
    error = np.abs(ours - AutoReg(np.asarray(series), LAGS).fit().params).max()
    print(f"Intercept {ours[0]:.6f}, first lag {ours[1]:.6f}; AutoReg differs by {error:.1e}")

    models, later = refit(series, np.geomspace(0.1, 1000, 20))
    print(f"The first fit took {first} compilation; {len(models)} more penalties took {later}")

    future = forecast(model, series).to_arrays()[LAGS - 1 :]
    ahead = len(future) - 2
    print(f"The next peak is {future[-2]:.4f}, {ahead} years on, in {years[-1] + ahead:.0f}")

    slope, h = jax.grad(peak_height)(0.0, series), 1e-3
    differenced = (peak_height(h, series) - peak_height(-h, series)) / (2 * h)
    print(f"d(peak)/d(penalty) is {slope:.6f}; finite differences give {differenced:.6f}")

    save(plot(years, series, model, future), output, "sunspots.png")
    results = {"error": error, "first": first, "later": later, "peak": future[-2]}
    return results | {"ahead": ahead, "slope": slope, "differenced": differenced}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
