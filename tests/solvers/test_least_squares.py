"""`least_squares` and `covariance`, against SciPy and closed forms."""

import io
import pickle

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
import scipy.optimize
from jax import lax

import treeloops as tl
from benchmarks import equations, many_equations

from ..helpers import assert_close, compilations, scratch_bytes

LM = tl.LevenbergMarquardt()
T = np.linspace(0, 3, 12)
SEEN = 2 * np.exp(-1.3 * T) + 0.5 + 0.2 * np.sin(37 * T)
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def decay(p, seen):
    return p[0] * jnp.exp(-p[1] * T.astype(p.dtype)) + p[2] - seen


def by_scipy():
    residuals = lambda p: p[0] * np.exp(-p[1] * T) + p[2] - SEEN
    return scipy.optimize.least_squares(residuals, np.ones(3), "cs", **TIGHT).x


def fit(fn, y0, **options):
    return tl.least_squares(lambda y, _: fn(y), LM, y0, **options)


def test_a_fit_is_scipys_and_compiles_once():
    assert_close(tl.least_squares(decay, LM, np.ones(3), SEEN).value, by_scipy(), 1e-7)
    with compilations() as events:
        sol = tl.least_squares(decay, LM, np.ones(3), 2 * SEEN)
    assert not events
    assert_close(sol.stats["loss"], np.sum(decay(sol.value, 2 * SEEN) ** 2) / 2)


@pytest.mark.parametrize("upper", [None, 1.5])
@pytest.mark.heavy
def test_derivatives_use_the_whole_hessian(upper):
    def rate(a):
        bounds = upper and (None, jnp.array([upper * a, 9, 9]))
        return tl.least_squares(decay, LM, jnp.ones(3), SEEN + a * T**2 / 99, bounds=bounds).value[
            1
        ]

    def exact(a):
        def stationary(p):
            curve = np.exp(-p[1] * T)
            r = p[0] * curve + p[2] - SEEN - a * T**2 / 99
            return [p[0] - upper * a if upper else r @ curve, r @ (T * curve), r.sum()]

        return scipy.optimize.root(stationary, by_scipy(), tol=1e-14).x[1]

    below, at, above = map(exact, (0.99, 1, 1.01))
    first, second = jax.jvp(jax.grad(rate), (1.0,), (1.0,))
    np.testing.assert_allclose(first, (above - below) / 0.02, rtol=1e-3)
    np.testing.assert_allclose(second, (above - 2 * at + below) / 1e-4, rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 8])
def test_the_iterations_can_be_differentiated(size):
    columns = np.random.default_rng(0).normal(size=(12, size)) / 3
    fn = lambda p, a: jnp.exp(columns @ p) - a * SEEN

    def total(a, **how):
        return tl.least_squares(fn, LM, jnp.zeros(size), a, max_steps=200, **how).value.sum()

    unrolled = jax.grad(total)(1.0, adjoint=tl.RecursiveCheckpointAdjoint())
    assert_close(unrolled, (total(1.0001) - total(0.9999)) / 2e-4, 1e-5)


def test_any_pytree_with_aux_history_and_lanes():
    def fn(p, z):
        return {"complex": p["z"] ** 2 - z, "real": [p["x"] - 1, p["x"] - 3]}, p["x"] * 2

    how = {"has_aux": True, "history": True, "throw": False, "max_steps": 50}
    solve = lambda z: tl.least_squares(fn, LM, {"z": 1 + 1j, "x": 0.0, "name": None}, z, **how)
    sol = jax.vmap(solve)(jnp.array([2j, -3 + 4j, np.nan]))
    assert_close([sol.value["z"][:2], sol.aux[:2]], [np.array([1 + 1j, 1 + 2j]), np.full(2, 4)])
    assert (sol.stats["stop_reason"] == tl.StopReason.nonfinite).tolist() == [False, False, True]
    assert np.all(sol.stats["history"].length == sol.stats["num_iterations"])


def _two_decays(p):
    return p[0] * jnp.exp(-p[1] * T) + p[2] * jnp.exp(-p[3] * T) - np.exp(-T) - np.exp(-4 * T)


@pytest.mark.parametrize(
    "fn, y0, least",
    [
        (_two_decays, np.ones(4), 0),
        (lambda p: p[0] * p[1] * T + 2 * T, np.zeros(2), 0),
        (lambda p: jnp.log(p) + 9, 5.0, 0),
        (lambda p: p.sum() - 1, np.zeros(9), 0),
        (lambda p: p**2 + 1, 3.0, 0.5),
    ],
    ids=["saddle", "zero Jacobian", "NaN at a trial", "one residual", "singular at the minimum"],
)
@pytest.mark.slow_after(2)
def test_awkward_starts(fn, y0, least):
    assert_close(fit(fn, y0).stats["loss"], least, 1e-12)


@pytest.mark.parametrize("fn", [lambda p: p[0] * p[1] * T - T, lambda p: p**2 - 1])
@pytest.mark.slow_after(1)
def test_a_saddle_at_a_corner_is_left(fn):
    assert fit(fn, np.zeros(2), bounds=(0, None)).stats["loss"] < 1e-20


@pytest.mark.heavy
def test_a_model_that_is_negligible_beside_the_data_is_no_success(single):
    t = jnp.linspace(0, 30, 40)
    misfit = lambda p, _: p[0] * jnp.exp(p[1] * t) - 37 * jnp.exp(0.22 * t)
    solve = lambda rate: tl.least_squares(misfit, LM, jnp.stack([rate**0, rate]), throw=False)
    sol = jax.vmap(solve)(jnp.linspace(-1, 1, 41))
    succeeded = np.asarray(sol.result == optx.RESULTS.successful)
    assert succeeded.sum() >= 35
    np.testing.assert_allclose(sol.value[succeeded, 1], 0.22, 1e-4)


@pytest.mark.slow
def test_an_amplitude_that_starts_at_one(single):
    t = jnp.linspace(400, 700, 150)
    peak = lambda p: p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2) / 2) + p[3]
    for height in 1e3, 1e4:
        seen, y0 = peak([height, 570, 13.5, 47]), jnp.array([1.0, 565, 15, 1])
        sol = tl.least_squares(lambda p, seen: peak(p) - seen, LM, y0, seen, max_steps=300)
        np.testing.assert_allclose(sol.value[0], height, 1e-4)


@pytest.mark.parametrize("size", [3, 9])
@pytest.mark.slow_after(1)
def test_a_free_direction_is_left_alone(size, single):
    t, seen = T.astype("f4"), SEEN.astype("f4")
    found = fit(lambda p: p[1:].sum() * t - seen, jnp.zeros(size)).value
    np.testing.assert_allclose(found[1:].sum(), T @ SEEN / (T @ T), rtol=1e-5)
    assert found[0] == 0 and np.abs(found).max() < 1


def test_data_far_above_the_start_lead_to_no_plateau(single):
    sol = tl.least_squares(decay, LM, jnp.ones(3), (1e6 * SEEN).astype("f4"))
    np.testing.assert_allclose(sol.value[1], by_scipy()[1], rtol=1e-3)


def test_a_wrong_derivative_is_no_success():
    backwards = lambda p: 2 * lax.stop_gradient(p) - p
    with pytest.raises(RuntimeError, match="hand-written derivative"):
        fit(lambda p: backwards(p) * T - SEEN, 5.0)


def test_a_peak_on_a_raw_baseline(single):
    t = np.arange(6540, 6591, dtype="f4")
    model = lambda p: 400 * jnp.exp(-(((t - p[0]) / 3) ** 2) / 2) + p[1] + p[2] * t
    seen, start = jnp.round(model(jnp.array([6564.0, 1000, 0]))), jnp.array([6563.0, 1000, 0])
    for solver in (LM, tl.LevenbergMarquardt(1e-4, 1e-4)):
        sol = tl.least_squares(lambda p, _: model(p) - seen, solver, start)
        assert 2 * sol.stats["loss"] < 2.9


@pytest.mark.parametrize("first", range(0, 400, 40))
@pytest.mark.slow
def test_generated_fits_succeed_truly(first, relaxed):
    results = [equations.solve_fit(seed) for seed in range(first, first + 40)]
    assert all(x.converged and x.gain < 0.01 for x in results)
    assert sum(x.lead >= 0.01 for x in results) <= 1


def test_fn_stays_within_its_bounds():
    def fn(p):
        p = eqx.error_if(p, jnp.any((p < 0.7) | (p > 1.5)), "outside")
        return decay(p, SEEN)

    residuals = lambda p: np.asarray(decay(p, SEEN))
    expected = scipy.optimize.least_squares(residuals, np.ones(3), bounds=(0.7, 1.5), **TIGHT).x
    assert_close(fit(fn, np.zeros(3), bounds=(0.7, 1.5)).value, expected, 1e-6)


def _by_diffrax(rate):
    term, saveat = diffrax.ODETerm(lambda t, y, _: -rate * y), diffrax.SaveAt(ts=T)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 3, 0.1, 1.0, saveat=saveat).ys


def _by_while(rate):
    step = lambda c: (c[0] + 1, c[1] * jnp.exp(-rate * T / 2))
    return lax.while_loop(lambda c: c[0] < 2, step, (0, jnp.ones_like(T)))[1]


@pytest.mark.parametrize("model", [_by_while, _by_diffrax])
@pytest.mark.heavy
def test_fn_needs_only_one_mode(model, relaxed):
    assert_close(fit(lambda rate: model(rate) - np.exp(-0.7 * T), 1.0).value, 0.7, 1e-6)


@pytest.mark.heavy
def test_a_large_fit_forms_no_matrix():
    def solve(y):
        fn = lambda y, _: [many_equations.tridiagonal(y, None), 0.1 * y]
        sol = tl.least_squares(fn, LM, y, bounds=(-0.7, None))
        return sol.value, jax.grad(lambda y: sum(jnp.sum(r**2) for r in fn(y, None)))(sol.value)

    assert scratch_bytes(solve, -jnp.ones(50_000)) < 200e6
    found, gradient = jax.jit(solve)(-jnp.ones(2000))
    assert (
        np.any(found == -0.7)
        and np.abs(np.where(found == -0.7, gradient < 0, gradient)).max() < 1e-6
    )


def test_a_saved_solve_goes_on():
    solve = lambda **how: tl.least_squares(decay, LM, np.ones(3), SEEN, throw=False, **how)
    part, file = solve(max_steps=3, keep_state=True), io.BytesIO()
    assert part.stats["stop_reason"] == tl.StopReason.max_steps_reached
    eqx.tree_serialise_leaves(file, pickle.loads(pickle.dumps(part.state)))
    rest, whole = solve(state=tl.load(io.BytesIO(file.getvalue()), part.state)), solve()
    assert_close([rest.value, rest.stats["num_steps"]], [whole.value, whole.stats["num_steps"]])


@pytest.mark.heavy
def test_with_optimistix_both_ways(relaxed):
    theirs = optx.LevenbergMarquardt(1e-10, 1e-10)
    assert_close(tl.least_squares(decay, theirs, jnp.ones(3), SEEN).value, by_scipy(), 1e-6)
    assert_close(optx.least_squares(decay, LM, jnp.ones(3), SEEN).value, by_scipy(), 1e-6)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: fit(lambda y: (y, 1), 1.0), "has_aux=True"),
        (lambda: fit(lambda y: None, 1.0), "at least one residual"),
        (lambda: fit(lambda y: y, 1.0, options={"lower": 0}), "bounds="),
        (lambda: tl.least_squares(decay, tl.LBFGS(), np.ones(3)), "call `minimise`"),
        (lambda: tl.covariance(lambda y, _: y, np.ones(2)), "more residuals than parameters"),
        (lambda: tl.covariance(lambda y, _: y.sum() * T - SEEN, np.ones(2)), "singular"),
        (lambda: tl.covariance(lambda y, _: y[0] * y[1], np.zeros(2)), "not positive"),
        (lambda: tl.covariance(lambda y, _: y.sum() ** 2, np.zeros(2)), "not positive"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()


def test_the_covariance_of_residuals_is_curve_fits():
    model = lambda t, a, k, c: a * np.exp(-k * t) + c
    found, expected = scipy.optimize.curve_fit(model, T, SEEN, by_scipy())
    fn = lambda p, seen: decay(jnp.append(p["curve"], p["offset"]), seen)
    got = tl.covariance(fn, {"curve": found[:2], "offset": found[2]}, SEEN)
    assert_close(got["curve"], {"curve": expected[:2, :2], "offset": expected[:2, 2]}, 1e-6)
    assert_close(got["offset"]["offset"], expected[2, 2], 1e-6)


@pytest.mark.heavy
def test_the_gradient_that_a_fit_leaves_does_not_determine_a_redundant_parameter():
    misfit = lambda p, seen: p[0] * p[1] * T - seen
    surprise = lambda p, seen: jnp.sum(misfit(p, seen) ** 2) / 2
    slope = T @ SEEN / (T @ T)
    for error in 1e-15, -1e-15, 1e-6, -1e-6:
        with pytest.raises(RuntimeError, match="not positive"):
            tl.covariance(surprise, np.array([2, slope * (1 + error) / 2]), SEEN)


@pytest.mark.slow
def test_the_covariance_of_a_location_that_dwarfs_its_spread(single):
    seen = np.random.default_rng(0).normal(101325, 0.5, 200).astype("f4")
    surprise = lambda p, seen: jnp.sum(jnp.log(p[1]) + ((seen - p[0]) / p[1]) ** 2 / 2)
    mean, spread = seen.mean(dtype=float), seen.std(dtype=float)
    found = tl.covariance(surprise, jnp.array([mean, spread]), seen)
    np.testing.assert_allclose(np.diag(found), spread**2 / np.array([200, 400]), 1e-2)


@pytest.mark.parametrize("unit", [1e-23, 1e22])
@pytest.mark.slow_after(1)
def test_a_variance_out_of_range_is_an_error(unit, single):
    misfit = lambda p, seen: p * unit * T.astype("f4") - seen
    with pytest.raises(RuntimeError, match="too large or too small"):
        tl.covariance(misfit, 1 / unit, SEEN.astype("f4"))


@pytest.mark.slow
def test_factors_at_zero_are_no_fit(single):
    u, v = np.random.default_rng(0).uniform(0.5, 2, (2000, 2, 5)).astype("f4").transpose(1, 0, 2)
    misfit, zeros = lambda p, seen: jnp.outer(*p) - seen, (jnp.zeros(5), jnp.zeros(5))
    losses = jax.vmap(lambda u, v: tl.least_squares(misfit, LM, zeros, jnp.outer(u, v)).stats)(u, v)
    assert losses["loss"].max() < 1e-6


def test_the_covariance_of_a_likelihood_in_raw_units_and_its_derivative(single):
    x = np.stack([np.ones(40), np.arange(1980, 2020)], 1)
    loss = lambda w, noise: jnp.sum((x.astype("f4") @ w) ** 2) / (2 * noise**2)
    got, slope = jax.jvp(lambda noise: tl.covariance(loss, jnp.zeros(2), noise), (3.0,), (1.0,))
    np.testing.assert_allclose(got, 9 * np.linalg.inv(x.T @ x), rtol=1e-3)
    np.testing.assert_allclose(slope, 6 * np.linalg.inv(x.T @ x), rtol=1e-3)
