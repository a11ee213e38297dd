"""Solves and their derivatives on data in its own units, and on a GPU's arithmetic."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
import scipy.optimize

import treeloops as tl
from benchmarks import mgh, regressions, units

from ..helpers import assert_close, slow
from ..snippets import ROOT

pytestmark = pytest.mark.usefixtures("relaxed")


def _squares(w, args):
    return jnp.sum((args[0] @ w - args[1]) ** 2)


@pytest.mark.parametrize("size", [2, slow(100)])
@pytest.mark.heavy
def test_a_parameter_with_little_weight_has_its_derivative(size, single):
    # Two blocks that have nothing to do with each other.
    rng = np.random.default_rng(0)
    mix = np.eye(size // 2) + rng.normal(size=(size // 2, size // 2)) / size
    block = lambda y, a: jnp.sum((mix @ (y - a)) ** 2)

    # With many parameters the lightest block is too faint to converge, but its Hessian is constant.
    solve = lambda fn, a: tl.minimise(fn, tl.LBFGS(), jnp.zeros(size), a, throw=size == 2)

    @jax.jit
    def both(weight):
        fn = lambda y, a: block(y[: size // 2], a) + weight * block(y[size // 2 :], a)
        return jax.jvp(lambda a: solve(fn, a).value, (1.3,), (1.0,))

    for weight in (1e-7, 1e-14, 1e9):
        y, slope = both(weight)
        assert_close(slope, np.ones(size), 1e-4)
        if size == 2:
            assert_close(y, np.full(2, 1.3), 1e-5)


@pytest.mark.parametrize("mode", [jax.jacfwd, slow(jax.jacrev)])
@pytest.mark.heavy
def test_least_squares_with_a_column_at_any_scale(mode, single):
    rng = np.random.default_rng(0)
    p, r = rng.lognormal(0, 0.5, 200), rng.uniform(0, 0.1, 200)
    x, y = np.stack([np.ones(200), p, r], 1), 1 + p + 30 * r + 0.1 * rng.normal(size=200)
    exact = np.linalg.lstsq(x, y)[0]

    @jax.jit
    def both(scales):
        fn = lambda w, c: jnp.sum((x * scales @ w - c * y) ** 2)
        fit = lambda c: (tl.minimise(fn, tl.LBFGS(), jnp.zeros(3), c).value * scales,) * 2
        return mode(fit, has_aux=True)(1.0)

    for s in (1, 1e2, 1e4, 1e7, 1e-7):
        np.testing.assert_allclose(both(np.array([1, s, 1])), [exact, exact], rtol=1e-3)


@pytest.mark.slow
def test_raw_tables_in_float32():
    names = "longley", "cpunish", "macrodata", "wine", "danish_data", "iris", "ccard"
    tables = {k: v for k, v in regressions.tables().items() if k.startswith(names)}
    fits = dict(zip(tables, units.fits(tables.values(), "float32")))
    assert all(fit.solved and fit.converged and fit.error < 0.02 for fit in fits.values()), fits


@pytest.mark.slow
def test_a_valley_that_rounding_hides_is_found_in_any_units(single):
    model = regressions.tables()["longley, linear"]
    for seed in range(10):
        scales = 10 ** np.random.default_rng(seed).uniform(-2, 2, 7)
        scaled = model._replace(x=model.x * scales).astype("f4")
        w = tl.minimise(regressions.loss, tl.LBFGS(), jnp.zeros(7), scaled).value
        assert regressions.excess(w, scaled, regressions.exact_fit(scaled)) < 0.01


@pytest.mark.slow
def test_300_columns_whose_scales_span_1e7():
    fits = list(units.fits(units.synthetic([300], 1), "float32"))
    assert all(fit.solved and fit.converged and not fit.error >= 0.02 for fit in fits), fits


def _boxed(seed):
    rng = np.random.default_rng(seed)
    x, scales = rng.normal(size=(50, 8)) + 1, 10 ** rng.uniform(-3.5, 3.5, 8)
    y, lower, upper = x @ rng.normal(size=8), -rng.random(8), rng.random(8)
    exact = scipy.optimize.lsq_linear(x, y, (lower, upper), "bvls").x
    return x * scales, y, (lower / scales, upper / scales), exact / scales, scales


@pytest.mark.slow
def test_no_solve_in_a_box_stops_early(single):
    """A fault in telling progress from rounding shows in one of several hundred."""
    for x, y, bounds, exact, _ in map(_boxed, range(3000)):
        w = tl.minimise(_squares, tl.LBFGS(), jnp.zeros(8), (x, y), bounds=bounds).value
        found, least = (np.sum((x @ np.asarray(v) - y) ** 2) for v in (w, exact))
        assert found < least * (1 + 1e-4) + 1e-8


@pytest.mark.slow
@pytest.mark.parametrize(("lower", "span"), [(-np.inf, 8), (0, 8), (1e-12, 8), (0, 12)])
def test_one_large_start_does_not_coarsen_the_other_parameters(single, lower, span):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        x, y = rng.normal(size=(25, 8)) + 0.5, rng.normal(size=25)
        scales = 10.0 ** rng.integers(-span, span + 1, 8)
        start = 100 * rng.integers(-3, 4, 8) / scales
        lows = np.where(rng.random(8) < 0.6, lower, -np.inf)
        args, bounds = (jnp.asarray(x * scales), jnp.asarray(y)), (jnp.asarray(lows), None)
        w = tl.minimise(_squares, tl.LBFGS(), jnp.asarray(start), args, bounds=bounds).value
        exact = scipy.optimize.lsq_linear(x, y, (lows * scales, np.inf), "bvls").x
        found, least = (np.sum((x @ v - y) ** 2) for v in (np.asarray(w) * scales, exact))
        assert found < least * 1.001, seed


@pytest.mark.slow
def test_bounds_in_any_units(single):
    inside = []

    def fn(w, args):
        x, y, lower, upper = args
        jax.debug.callback(inside.append, jnp.all((lower <= w) & (w <= upper)))
        return jnp.sum((x @ w - y) ** 2)

    for seed in range(8):
        x, y, bounds, exact, scales = _boxed(seed)
        w = tl.minimise(fn, tl.LBFGS(), jnp.zeros(8), (x, y, *bounds), bounds=bounds).value
        assert_close(w * scales, exact * scales, 1e-3)
    jax.effects_barrier()
    assert inside and all(inside)


@pytest.mark.slow
def test_a_small_collinear_problem_converges_with_the_defaults():
    data = regressions.tables()["breast_cancer, logistic"]
    sol = tl.minimise(regressions.loss, tl.LBFGS(), jnp.zeros(31), data, max_steps=1500)
    assert abs(regressions.loss(sol.value, data) - 53.794611) < 1e-6


@pytest.mark.slow
def test_the_35_problems_rescaled():
    for seed in range(3):
        fits = list(units.rescaled(mgh.PROBLEMS, seed))
        assert sum(fit.solved for fit in fits) >= 33
        assert all(fit.solved or not fit.converged for fit in fits)


@pytest.mark.slow
def test_a_warm_start_without_its_intercept(single):
    fn = lambda w, args: jnp.mean((args[0] @ w - args[1]) ** 2)
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = np.c_[np.ones(300), rng.normal(size=(300, 10))[:, 1:] + 20]
        y = x @ rng.normal(size=10) + 3 * rng.normal(size=300)
        exact = np.linalg.lstsq(x, y)[0]
        assert_close(tl.minimise(fn, tl.LBFGS(), np.r_[0, exact[1:]], (x, y)).value, exact, 0.05)


@pytest.mark.slow
def test_a_distant_minimum_is_not_unbounded(single):
    square = lambda x, far: (x - far) ** 2
    expanded = lambda x, far: x * (x - 2 * far)
    for fn in (square, expanded):
        np.testing.assert_allclose(tl.minimise(fn, tl.LBFGS(), 1.0, 1e15).value, 1e15, rtol=1e-6)
    falling = lambda x, _: -x
    for wall in (1e15, 1e30):
        assert tl.minimise(falling, tl.LBFGS(), 1.0, bounds=(0, wall)).value == np.float32(wall)


@pytest.mark.slow
def test_units_and_surveys_in_optimistix(single):
    model = regressions.tables()["longley, linear"].astype("f4")
    w = optx.minimise(regressions.loss, tl.LBFGS(), jnp.zeros(7), model, max_steps=2000).value
    assert regressions.excess(w, model, regressions.exact_fit(model)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("bits", [10, 7])
def test_products_rounded_as_on_an_accelerator(bits):
    command = [sys.executable, "-m", "tests.coarse_products", str(bits)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def _far_from_centred(rows, columns, offset, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)) + offset * (np.arange(columns) < 3)
    y = x @ rng.normal(size=columns) + 50 + 3 * rng.normal(size=rows)
    x = np.c_[np.ones(rows), x] * 10 ** rng.uniform(-2, 2, columns + 1)
    return x.astype("f4"), y.astype("f4")


def _errors_of_the_derivative(mode, loss, problems, minimise=tl.minimise):
    """A fit is linear in the response, so it is its own derivative in the response's scale."""

    @jax.jit
    def slope(x, y):
        def fit(c):
            how = {"max_steps": 50, "throw": False, "adjoint": tl.ImplicitAdjoint()}
            return minimise(loss, tl.LBFGS(), 0 * x[0], (x, c * y), **how).value

        return mode(fit)(1.0)

    for x, y in problems:
        size = np.abs(x).max(axis=0).astype(float)
        exact = np.linalg.lstsq(x / size, y.astype(float))[0]
        yield np.abs(slope(x, y) * size - exact).max() / np.abs(exact).max()


@pytest.mark.parametrize(
    "mode, shape, minimise",
    [
        (jax.jacfwd, (50_000, 3), tl.minimise),
        (jax.jacrev, (50_000, 3), tl.minimise),
        (jax.jacfwd, (5000, 70), tl.minimise),
        (jax.jacfwd, (50_000, 3), optx.minimise),
    ],
)
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_the_rounding_of_long_sums_does_not_spoil_a_derivative(mode, shape, minimise, single):
    problems = (_far_from_centred(*shape, 100, seed) for seed in range(5))
    errors = np.array([*_errors_of_the_derivative(mode, _squares, problems, minimise)])
    assert np.all(errors < 0.01), errors


@pytest.mark.slow
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_derivative_through_a_gram_matrix_is_right_or_refused(mode, single):
    def loss(w, args):
        x, y = args
        return w @ (x.T @ x) @ w - 2 * w @ (x.T @ y)

    problems = (_far_from_centred(30, 3, x, seed) for x in (3, 100, 1000) for seed in range(5))
    errors = np.array([*_errors_of_the_derivative(mode, loss, problems)])
    assert np.all(errors[:5] < 0.01) and not np.any(errors > 0.05), errors


def _quadratic_trend(offset, seed):
    """Integers, which `float32` holds exactly, with an orthonormal basis of the columns."""
    rng = np.random.default_rng(seed)
    u = rng.integers(-10, 11, 200)
    x, y = np.vander(u + offset, 3), rng.normal(size=200) + 0.05 * u**2
    return x.astype("f4"), y.astype("f4"), np.linalg.qr(np.vander(u, 3))[0]


@pytest.mark.slow
def test_the_gradient_of_a_prediction_is_right_or_refused(single):
    """Its cotangent has almost nothing in the direction that the data barely determine."""
    fit = lambda x, y: tl.minimise(_squares, tl.LBFGS(), jnp.zeros(3), (x, y), throw=False).value
    leverages = jax.jit(jax.grad(lambda y, x: x[0] @ fit(x, y)))
    problems = (_quadratic_trend(at, seed) for at in (100, 700, 1000, 2000) for seed in range(8))
    errors = np.array(
        [np.abs(leverages(y, x) - q @ q[0]).max() / np.abs(q @ q[0]).max() for x, y, q in problems]
    )
    assert np.all(errors[:8] < 0.01) and not np.any(errors > 0.05), errors


@pytest.mark.slow
def test_a_gradient_that_ignores_a_free_direction_is_not_refused(single):
    """Adding one vector to the weights of every class changes no probability."""

    def cross_entropy(w, x, labels):
        return -jnp.mean(jnp.sum(labels * jax.nn.log_softmax(x @ w), axis=1))

    def held_out(scale, x, labels):
        loss = lambda w, scale: cross_entropy(w, scale * x[:200], labels[:200])
        w = tl.minimise(loss, tl.LBFGS(), jnp.zeros((4, 3)), scale).value
        # The fit is in inverse proportion to `scale`.
        at = lambda w: cross_entropy(w, x[200:], labels[200:])
        return at(w), -jnp.vdot(jax.grad(at)(w), w)

    slope = jax.jit(jax.grad(held_out, has_aux=True))
    for rng in map(np.random.default_rng, range(20)):
        x, labels = rng.normal(size=(300, 4)), np.eye(3)[rng.integers(3, size=300)]
        got, expected = slope(1.0, x.astype("f4"), labels.astype("f4"))
        assert abs(got - expected) < 0.01 * abs(expected) + 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("columns", [2, 64])
def test_least_squares_in_optimistix_is_right_or_refused(columns, single):
    @jax.jit
    def slope(x, y, change):
        how = {"adjoint": tl.ImplicitAdjoint(), "throw": False, "max_steps": 3}
        solver = optx.LevenbergMarquardt(1e-2, 1e-2)
        fit = lambda y: optx.least_squares(lambda w, y: x @ w - y, solver, 0 * x[0], y, **how).value
        return jax.jvp(fit, (y,), (change,))[1]

    for offset in (1, 3e3, 2e4, 1e5):
        x, y = _far_from_centred(200, columns, offset, 0)
        size, change = np.abs(x).max(axis=0).astype(float), np.sin(np.arange(200, dtype="f4") ** 2)
        exact = np.linalg.lstsq(x / size, change.astype(float))[0]
        try:
            got = np.asarray(slope(x, y, change))
        except (RuntimeError, ValueError) as error:
            assert offset > 1 and "linear solve" in str(error)
        else:
            assert np.abs(got * size - exact).max() < 0.05 * np.abs(exact).max(), offset


@pytest.mark.slow
def test_a_nearly_symmetric_jacobian_leaks_nothing_into_a_small_entry(single):
    @jax.jit
    @jax.jacfwd
    def slope(a, coupling, large):
        fn = lambda y, a: jnp.array([y[0] + coupling * y[1] - large * a, y[1] - a])
        how = {"adjoint": tl.ImplicitAdjoint(), "throw": False}
        return optx.root_find(fn, optx.Newton(1e-5, 1e-5), jnp.ones(2), a, **how).value

    for coupling in (0.0, 1e-6, 1e-4, 0.003, 0.01, 0.02, 0.1):
        for large in (1e6, 1e8, 1e14):
            np.testing.assert_allclose(slope(1.0, coupling, large), [large, 1], rtol=1e-4)


def _gram(w, args):
    x, y = args
    return w @ (x.T @ x) @ w - 2 * w @ (x.T @ y)


@pytest.mark.slow
@pytest.mark.parametrize("loss, columns", [(_gram, 4), (_squares, 80)])
def test_a_gradient_along_columns_that_nearly_agree_is_right_or_refused(loss, columns, single):
    fit = lambda x, y: tl.minimise(loss, tl.LBFGS(), 0 * x[0], (x, y), max_steps=9, throw=False)
    leverages, errors = jax.jit(jax.grad(lambda y, x: x[0] @ fit(x, y).value)), []
    for gap in (1e-2, 1e-3, 1e-4, 3e-5) + (1e-6, 1e-7) * (columns > 4):
        for rng in map(np.random.default_rng, range(4 if columns > 4 else 100)):
            x, y = rng.normal(size=(200, columns)).astype("f4"), rng.normal(size=200).astype("f4")
            x[:, 1] = x[:, 0] + gap * x[:, 1]
            exact = x[0] @ np.linalg.pinv(x.astype(float))
            errors.append(np.linalg.norm(leverages(y, x) - exact) / np.linalg.norm(exact))
    assert np.all(np.array(errors[:4]) < 0.01) and not np.any(np.array(errors) > 0.05), errors


@pytest.mark.slow
def test_the_gradient_of_a_nearly_singular_root_is_right_or_refused(single):
    @jax.jit
    def slope(matrix, seed):
        how = {"adjoint": tl.ImplicitAdjoint(), "throw": False, "max_steps": 1}
        solver, fn = optx.Newton(1e-3, 1e-3), lambda y, b: matrix @ y - b
        return jax.grad(lambda b: seed @ optx.root_find(fn, solver, 0 * b, b, **how).value)(
            0 * seed
        )

    for least in (1e-3, 1e-7, 1e-8):
        rng = np.random.default_rng(0)
        left, right = (np.linalg.qr(rng.normal(size=(6, 6)))[0] for _ in range(2))
        matrix = (left * [1, 1, 1, 1, 1, least] @ right).astype("f4")
        seed = (rng.normal(size=6) @ matrix).astype("f4")
        try:
            got = np.asarray(slope(matrix, seed))
        except (RuntimeError, ValueError) as error:
            assert least < 1e-3 and "linear solve" in str(error)
        else:
            assert_close(got, np.linalg.solve(matrix.T.astype(float), seed), 0.02)
