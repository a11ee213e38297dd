"""With no tolerance, a success of L-BFGS is a minimum: at any size, in bounds and under `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
import scipy.optimize

import treeloops as tl
from benchmarks import fits

from ..helpers import Counter, assert_close, slow

SUCCESS = optx.RESULTS.successful


@pytest.fixture(autouse=True)
def _as_users_run(relaxed):
    with jax.enable_x64(False):
        yield


def solve(fn, y0, args=None, **options):
    return tl.minimise(fn, tl.LBFGS(), y0, args, **options)


WAVELENGTHS = np.arange(6540.0, 6591)


def spectrum(p, counts):
    peak = 400 * jnp.exp(-(((WAVELENGTHS - p[0]) / 3) ** 2) / 2)
    return jnp.sum((peak + p[1] + p[2] * WAVELENGTHS - counts) ** 2)


@pytest.mark.parametrize("bounds", [None, slow(([6540, 0, None], None))])
def test_a_peak_on_a_raw_baseline(bounds):
    counts = np.round(400 * np.exp(-(((WAVELENGTHS - 6564) / 3) ** 2) / 2) + 1000)
    y = solve(spectrum, jnp.array([6563.0, 1000, 0]), counts, bounds=bounds).value
    assert spectrum(y, counts) < 2.9 and abs(y[0] - 6564) < 0.01


@pytest.mark.slow
def test_noisy_spectra_under_vmap():
    rng = np.random.default_rng(0)
    centres = rng.uniform(6560, 6568, (140, 1))
    counts = rng.poisson(400 * np.exp(-(((WAVELENGTHS - centres) / 3) ** 2) / 2) + 1000)
    fit = lambda counts: solve(spectrum, jnp.array([6563.0, 1000, 0]), counts).value
    for y, data in zip(np.asarray(jax.vmap(fit)(counts.astype("f4")), float), counts):
        # For a given centre the fit is linear.
        shifts = y[0] + np.linspace(-0.2, 0.2, 21)[:, None]
        rest = data - 400 * np.exp(-(((WAVELENGTHS - shifts) / 3) ** 2) / 2)
        least = np.linalg.lstsq(np.vander(WAVELENGTHS - 6565, 2), rest.T)[1].min()
        assert np.sum((rest[10] - y[1] - y[2] * WAVELENGTHS) ** 2) < 1.01 * least


@pytest.mark.heavy
def test_a_scale_that_collapses_on_its_bound_is_no_success():
    x, y = np.arange(8.0), np.array([5.0, 6, 10, 11, 13, 15, 12, 18])

    def huber(p, _):
        z = jnp.abs(y - p[0] - p[1] * x) / p[2]
        return p[2] * jnp.sum(1 + jnp.where(z < 1.35, z**2, 2.7 * z - 1.35**2))

    # On the bound, the gradient in the scale is all rounding. About one start in eight ends there.
    starts = jnp.array([0.0, 0, 1]) + 0.3 * jax.random.uniform(jax.random.key(0), (60, 3))
    fit = lambda y0: solve(huber, y0, bounds=([None, None, 1e-10], None), throw=False)
    sol = jax.vmap(fit)(starts.at[0].set(jnp.array([0.0, 0, 1])))
    is_least = abs(jax.vmap(huber, (0, None))(sol.value, None) - 19.833) < 1e-3
    assert jnp.all((sol.result != SUCCESS) | is_least) and is_least.mean() > 0.8


@pytest.mark.heavy
def test_an_infinite_slope_at_a_bound():
    assert solve(lambda x, _: jnp.sqrt(x), 1.0, bounds=(0, 10)).value == 0


@pytest.mark.slow
def test_a_start_far_from_the_minimum_in_a_huge_box():
    with jax.enable_x64(True):
        sol = solve(lambda x, _: x + 1 / x, 1e-12, bounds=(1e-12, np.finfo(float).max))
    assert_close(sol.value, 1.0, 1e-7)


TIMES = np.linspace(0, 4, 40)


def two_decays(p, _):
    fit = p[0] * jnp.exp(-p[1] * TIMES) + p[2] * jnp.exp(-p[3] * TIMES)
    return jnp.sum((fit - 3 * np.exp(-3 * TIMES) - np.exp(-0.4 * TIMES)) ** 2)


def rank_one(y, _):
    target = np.outer(np.linspace(1, 2, 100), np.linspace(-1, 1, 100))
    return jnp.sum((jnp.outer(*y) - target) ** 2)


# Each has a least loss of zero.
SADDLES = {
    "two equal terms": (two_decays, np.ones(4), None),
    "a maximum": (lambda y, _: 1 + jnp.cos(y), 0.0, None),
    "a maximum on a bound": (lambda y, _: jnp.sum((1 - y**2) ** 2), np.zeros(3), (0, None)),
    "an inflection": (lambda y, _: y**4 + 4 * y**3 + 27, 0.0, None),
    "factors at zero": (rank_one, (np.zeros(100), np.zeros(100)), None),
    "beside weights in any units": (
        lambda y, _: (y[0] ** 2 - 1) ** 2 + jnp.logspace(-9, 3, 499) @ (y[1:] - 0.01) ** 2,
        np.zeros(500),
        None,
    ),
    "one way out of 300": (
        lambda y, _: jnp.sum((y[1:] - 1) ** 2) + (y[0] ** 2 - 1) ** 2 / 10,
        np.zeros(300),
        None,
    ),
}


@pytest.mark.parametrize("name", SADDLES)
@pytest.mark.slow_after(2)
@pytest.mark.heavy
def test_a_saddle_is_left(name):
    fn, y0, bounds = SADDLES[name]
    assert fn(solve(fn, y0, bounds=bounds).value, None) < 1e-4


@pytest.mark.heavy
def test_a_saddle_at_a_corner_is_left_in_any_units():
    rng = np.random.default_rng(0)
    matrices = rng.normal(size=(60, 4, 4))
    matrices = (matrices + matrices.transpose(0, 2, 1)) / 2 + np.eye(4)
    units = 10 ** rng.uniform(-3, 3, (60, 4)) * rng.choice([-1, 1], (60, 4))

    def fn(y, args):
        matrix, z = args[0], y * args[1]
        return 1 + z @ matrix @ z / 2 + (z @ z) ** 2 / 4

    def least(matrix, unit):
        bounds = jnp.where(unit > 0, 0, -jnp.inf), jnp.where(unit > 0, jnp.inf, 0)
        return fn(solve(fn, jnp.zeros(4), (matrix, unit), bounds=bounds).value, (matrix, unit))

    inside = rng.dirichlet(np.full(4, 0.3), 5000)
    inside /= np.linalg.norm(inside, axis=1, keepdims=True)
    is_saddle = np.einsum("ki,bij,kj->bk", inside, matrices, inside).min(axis=1) < -0.1
    assert 20 < is_saddle.sum() < 50
    assert np.all(jax.vmap(least)(matrices, units)[is_saddle] < 1)


def _squares(w, args):
    return jnp.sum((args[0] @ w - args[1]) ** 2)


@pytest.mark.slow
def test_an_exact_fit_with_zeros_on_the_bounds_succeeds():
    for rng in map(np.random.default_rng, range(100)):
        x, w = rng.uniform(0, 1, (30, 8)), rng.uniform(0, 2, 8) * (rng.random(8) < 0.4)
        found = solve(_squares, jnp.zeros(8), (x, x @ w), bounds=(0, None)).value
        np.testing.assert_allclose(found, w, atol=1e-5)


@pytest.mark.parametrize("columns", [4, 40, 300])
@pytest.mark.slow
def test_a_column_of_years_at_any_size(columns):
    for rng in map(np.random.default_rng, range(5)):
        rows = 5 * columns + 50
        years = rng.uniform(2000, 2020, rows)
        x = np.c_[np.ones(rows), years, rng.normal(size=(rows, columns - 2))].astype("f4")
        y = x[:, 2:] @ rng.normal(size=columns - 2) + 0.1 * (years - 2010) + rng.normal(size=rows)
        w = np.asarray(solve(_squares, jnp.zeros(columns), (x, y)).value, float)
        assert np.sum((x @ w - y) ** 2) < 1.002 * np.linalg.lstsq(x.astype(float), y)[1][0]


@pytest.mark.parametrize("columns", [5, slow(100)])
@pytest.mark.heavy
def test_a_free_direction_is_no_failure(columns):
    for rng in map(np.random.default_rng, range(10)):
        x, y = rng.normal(size=(300, columns)), rng.normal(size=300)
        # One column is a sum of two others, and one is unused.
        x[:, 0], x[:, 1] = x[:, 2] + x[:, 3], 0
        w = np.asarray(solve(_squares, jnp.zeros(columns), (x, y)).value, float)
        exact = np.linalg.lstsq(x, y)[0]
        assert_close(x @ w, x @ exact, 1e-2)
        assert w[1] == 0 and np.abs(w).max() < 10


@pytest.mark.slow
def test_the_check_needs_no_second_derivative_and_counts_its_evaluations():
    counter = Counter()

    @jax.custom_vjp
    def loss(y):
        return jnp.sum(jnp.cosh(y - 1))

    slope = lambda y: jax.pure_callback(lambda y: np.sinh(y - 1), jax.typeof(y), y)
    loss.defvjp(lambda y: (loss(y), y), lambda y, g: (g * slope(y),))
    sol = solve(lambda y, _: loss(counter(y)), jnp.ones(3))
    assert (
        sol.value.tolist() == [1, 1, 1] and 1 < sol.stats["num_evaluations"] == counter.count < 12
    )


@pytest.mark.slow
def test_generated_fits():
    results = list(map(fits.solve, range(400)))
    assert not [x for x in results if x.converged and x.gain >= 0.01]
    assert np.mean([x.converged for x in results]) >= 0.98


@pytest.mark.slow
def test_the_judge_of_fits_sees_a_point_that_is_no_minimum():
    assert all(fits.gain(fit, fit.start) > 0.01 for fit in map(fits.draw, range(16)))


@pytest.mark.parametrize("dtype", ["float64", slow("float32")])
@pytest.mark.heavy
def test_a_fixed_point_with_an_entry_that_dies_out_slowly(dtype):
    rates = np.array([2, 0.999], dtype)
    with jax.enable_x64(True):
        sol = tl.fixed_point(lambda x, r: r * x / (1 + x), tl.Anderson(), np.ones(2, dtype), rates)
    assert sol.stats["num_evaluations"] < 2000
    assert_close(sol.value, np.array([1.0, 0]), 3000 * np.finfo(dtype).eps)


@pytest.mark.slow
def test_bounds_that_are_never_reached_cost_no_evaluation():
    times = np.linspace(0, 3, 16)
    fn = lambda p, y: jnp.sum((p[0] * jnp.exp(-p[1] * times) + p[2] - y) ** 2)
    data = 2 * np.exp(-1.5 * times) + 1 + 0.01 * np.random.default_rng(0).normal(size=(200, 16))
    free, bounded = (
        jax.vmap(lambda y: solve(fn, jnp.ones(3), y, bounds=bounds))(data)
        for bounds in (None, (-100, None))
    )
    assert_close(bounded.value, free.value, 1e-3)
    assert bounded.stats["num_steps"].mean() < 1.1 * free.stats["num_steps"].mean()


@pytest.mark.slow
def test_a_start_that_dwarfs_the_solution_excuses_nothing():
    for rng in map(np.random.default_rng, range(100)):
        x, y = rng.normal(size=(30, 2)), rng.normal(size=30)
        w = solve(_squares, jnp.array([1e14, 0]), (x, y), bounds=(0, None)).value
        assert_close(w, scipy.optimize.nnls(x, y)[0], 1e-2)


@pytest.mark.slow
def test_a_curved_valley_from_a_stiff_penalty():
    fn = lambda y, c: jnp.sum((y - c) ** 2) + 1e5 * (y @ y - 1) ** 2
    for c in np.random.default_rng(0).normal(size=(40, 6)):
        assert_close(solve(fn, jnp.ones(6), c).value, c / np.linalg.norm(c), 1e-2)


@pytest.mark.slow
def test_parameters_near_their_bounds_do_not_prolong_the_check():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 500)) / 500**0.5
    fn = lambda w, labels: jnp.sum(jax.nn.softplus(-labels * (x @ w))) + w @ w
    for labels in np.sign(rng.normal(size=(5, 100))):
        assert solve(fn, jnp.zeros(500), labels, bounds=(0, None)).stats["num_evaluations"] < 120
