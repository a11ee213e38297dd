"""`root_find`, with `Newton` and with `Brent`."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
import scipy.optimize
import scipy.special
from jax import lax

import treeloops as tl
from benchmarks import many_equations

from ..helpers import assert_close

NEWTON, BRENT = tl.Newton(), tl.Brent()
CONVERGED, STALLED, UNBOUNDED = (
    getattr(tl.StopReason, x) for x in ("converged", "stalled", "unbounded")
)

# Each with Newton's start, a bracket, and the root or the reason why there is none.
SCALARS = [
    (lambda x: jnp.arctan(x - 2), 300.0, (-9, 300), 2),
    (lambda x: x**2 - 4 + 9 * jnp.minimum(x, 0), 0.0, (0, 5), 2),
    (lambda x: jnp.log(x) + 9, 5.0, (0, 5), np.exp(-9)),
    (lambda x: jnp.exp(x) - 1.001, 30.0, (-1, 50), np.log(1.001)),
    (lambda x: 1e-20 * (x / 1e12 - 3), 0.0, (0, 1e15), 3e12),
    (lambda x: (x - 1.3) ** 3, 0.0, (0, 2), 1.3),
    (lambda x: x * jnp.exp(-(x**2)), 0.3, (-5, 6), 0),
    (lambda x: x + jnp.where(x > 1.3, 0, -2), 0.0, (0, 2), STALLED),
    (lambda x: 1 / (x * x - 2), 1.5, (1, 2), UNBOUNDED),
]


def _any_scalar(x, case):
    return lax.switch(case, [fn for fn, *_ in SCALARS], x)


@pytest.mark.parametrize("solver", [NEWTON, BRENT], ids=["Newton", "Brent"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.heavy
def test_one_unknown(solver, dtype):
    with jax.enable_x64(dtype == "f8"):
        for case, (_, start, bracket, root) in enumerate(SCALARS):
            how = {"throw": False, "bounds": bracket if solver is BRENT else None}
            sol = tl.root_find(_any_scalar, solver, start, np.int32(case), **how)
            reason = sol.stats["stop_reason"]
            if isinstance(root, tl.StopReason):
                assert reason == root if solver is BRENT else reason != CONVERGED, case
            else:
                assert reason == CONVERGED, case
                np.testing.assert_allclose(sol.value, root, 3e-4 if dtype == "f4" else 1e-11, 1e-20)


def test_a_tolerance_hides_no_pole_and_no_jump():
    fn = lambda y, pole: jnp.where(
        pole, y**3 + 0.1 / (y - 0.3), y - 0.3 + jnp.where(y > 0.3, 0.2, -0.2)
    )
    for pole, message in (True, "pole"), (False, "jump"):
        with pytest.raises(RuntimeError, match=f"changes sign .* {message}"):
            tl.root_find(fn, tl.Brent(atol=1e-2), 0.0, np.bool_(pole), bounds=(-10, 10))


@pytest.mark.slow
def test_a_large_system_that_is_badly_conditioned():
    def bratu(u, _):
        wide = jnp.pad(u, 1)
        return (wide[2:] - 2 * u + wide[:-2]) * 2001**2 + jnp.exp(u)

    sol = tl.root_find(bratu, NEWTON, jnp.zeros(2000), max_steps=30)
    assert abs(sol.value.max() - 0.140539) < 1e-5


def test_brent_takes_about_as_many_evaluations_as_scipy():
    fn, ours, theirs = lambda x, a: jnp.exp(x) * x - a, 0, 0
    for a in np.geomspace(0.01, 1000, 12):
        sol = tl.root_find(fn, BRENT, 0.0, a, bounds=(0, 9))
        root, info = scipy.optimize.brentq(
            lambda x, a: np.exp(x) * x - a, 0, 9, a, 1e-99, full_output=True
        )
        assert_close(sol.value, root, 1e-14)
        ours, theirs = ours + int(sol.stats["num_evaluations"]), theirs + info.function_calls
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize(
    "transform", [lambda f: f, lambda f: lambda a: jax.jit(jax.vmap(f))(jnp.array([1.0, a, 2]))]
)
def test_no_change_of_sign_gives_both_values(transform):
    solve = lambda a: tl.root_find(lambda x, a: x**2 - a, BRENT, 0.0, a, bounds=(0, 2)).value
    with pytest.raises((RuntimeError, ValueError), match="-7 at the lower and -3 at the upper"):
        jax.block_until_ready(transform(solve)(7.0))


@pytest.mark.parametrize("solver", [NEWTON, tl.Newton(rtol=1e-4)], ids=["exact", "rtol"])
@pytest.mark.slow_after(1)
def test_a_least_residual_is_no_root(solver):
    for least in (1.0, 1e-9):
        with pytest.raises(RuntimeError, match="not a root"):
            tl.root_find(lambda x, least: (x - 1000) ** 2 + least, solver, 0.0, least)


@pytest.mark.heavy
def test_a_stationary_start_does_not_leap_to_where_rounding_explains_anything(single):
    def arm(angles, target):
        first, both = angles[0], angles.sum()
        return jnp.stack([jnp.cos(first) + jnp.cos(both), jnp.sin(first) + jnp.sin(both)]) - target

    rng = np.random.default_rng(0)
    radii = np.append(rng.uniform(0.3, 1.9, 40), rng.uniform(2.1, 3, 40))
    targets = (radii * np.exp(1j * rng.uniform(0, 6.28, 80))).astype("c8").view("f4").reshape(80, 2)
    upright = jnp.array([np.pi / 2, 0])
    sol = jax.vmap(lambda x: tl.root_find(arm, NEWTON, upright, x, throw=False))(targets)
    assert np.array_equal(sol.stats["stop_reason"] == CONVERGED, radii < 2)
    assert np.abs(jax.vmap(arm)(sol.value, targets)[:40]).max() < 1e-3


@pytest.mark.parametrize(
    "fn, y0, bracket",
    [
        (lambda y: (y - 1e6) ** 2 + 100, 3.0, None),
        (lambda y: (y[0] - 1e6, y[1] + y[2] - 1, y[1] + y[2] - 2), np.zeros(3), None),
        (lambda y: (y[0] - 1, (y[1] - 100) ** 2 + 5), (jnp.bfloat16(1), 3.0), None),
        (lambda y: jnp.sum((y - jnp.array([0.0, 2])) ** 2 + 1e4) - 20001.7, 3.0, None),
        (lambda y: jnp.floor(y) - 20000.5, 1.0, (0, 1e6)),
        (lambda y: jnp.floor(y) - 2.5, jnp.bfloat16(3), (0, 10)),
        (lambda y: 1 / (y - 5e5) + (y - 5e5), 1.0, (0, 1e6)),
    ],
    ids=["parabola", "parallel lines", "mixed dtypes", "short sum", "jump", "coarse jump", "pole"],
)
@pytest.mark.slow_after(1)
def test_a_large_or_coarse_unknown_excuses_no_residual(fn, y0, bracket, single):
    solver = BRENT if bracket else NEWTON
    sol = tl.root_find(lambda y, _: fn(y), solver, y0, bounds=bracket, throw=False)
    assert sol.stats["stop_reason"] != CONVERGED


def _owed(scan):
    def balance(rate, payment):
        month = lambda owed, _: (owed * (1 + rate) - payment, None)
        return scan(month, jnp.float32(2e5), None, length=360)[0]

    return balance


def _growth(wrap):
    gain = wrap(lambda rate: 2e7 * (jnp.exp(rate) - 1))
    return lambda rate, payment: gain(rate) - payment


def _with_a_rule(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(fn, primals, tangents))
    return wrapped


def _cube(rate, payment):
    root = payment / 2e5
    return jnp.polyval(jnp.stack([root**0, -3 * root, 3 * root**2, -(root**3)]), rate)


def _shape(xp, special):
    return lambda x, payment: xp.log(1e4 * x + 1) - special.digamma(1e4 * x + 1) - payment / 2e5


def _annuity(rate, payment):
    return 2e5 * rate / (1 - (1 + rate) ** -360) - payment


ROUNDED_INSIDE = {
    "our scan": (_owed(tl.scan), _annuity, 1e-4),
    "lax's scan": (_owed(lax.scan), _annuity, 1e-4),
    "checkpoint": (_growth(jax.checkpoint), lambda x, p: 2e7 * np.expm1(x) - p, 1e-2),
    "custom_jvp": (_growth(_with_a_rule), lambda x, p: 2e7 * np.expm1(x) - p, 1e-2),
    "digamma": (_shape(jnp, jax.scipy.special), _shape(np, scipy.special), 1e-3),
    "polyval": (_cube, lambda x, p: x - p / 2e5, 2e-2),
}


@pytest.mark.parametrize("name", ROUNDED_INSIDE)
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_rounding_inside_a_loop_or_a_call_explains_a_residual(name, single):
    (fn, exact, rtol), payments = ROUNDED_INSIDE[name], np.arange(700, 1700, 25, "f4")
    solver = BRENT if name == "polyval" else NEWTON
    solve = lambda payment: tl.root_find(fn, solver, 0.005, payment, bounds=(0, 0.02)).value
    expected = [scipy.optimize.brentq(exact, 1e-6, 0.02, float(x)) for x in payments]
    np.testing.assert_allclose(jax.vmap(solve)(payments), expected, rtol)


def test_a_root_at_infinity_is_no_root(single):
    with pytest.raises(RuntimeError, match="grows without limit"):
        tl.root_find(lambda x, _: jnp.exp(-x), NEWTON, 0.0)


@pytest.mark.parametrize("solver", [NEWTON, BRENT], ids=["Newton", "Brent"])
@pytest.mark.heavy
def test_derivatives_of_every_order_also_on_a_bound(solver):
    root = lambda a: tl.root_find(lambda x, a: x**3 - a, solver, 1.0, a, bounds=(0.1, 2)).value
    a = np.array([8.0, 3.0])
    got = jax.vmap(lambda a: jax.jvp(jax.grad(root), (a,), (1.0,)))(a)
    assert_close(got, (a ** (-2 / 3) / 3, -2 * a ** (-5 / 3) / 9))


@pytest.mark.heavy
def test_a_system_in_any_units(single):
    def fn(y, units):
        u, v = y["u"] / units[0], y["v"] / units[1]
        return units[2] * (u**2 + v**2 - 25), units[3] * (jnp.log(u / 3) + v - 4)

    for units in 10 ** np.random.default_rng(0).uniform(-9, 9, (20, 4)).astype("f4"):
        y0 = {"u": 1.5 * units[0], "v": 9 * units[1]}
        y = tl.root_find(fn, NEWTON, y0, units, bounds=(0, None)).value
        residuals = np.array(fn(y, units)) / units[2:]
        assert np.abs(residuals).max() < 1e-4, units


@pytest.mark.heavy
def test_a_large_system_forms_no_matrix():
    solve = lambda y: tl.root_find(many_equations.tridiagonal, NEWTON, y).value
    compiled = jax.jit(solve).lower(y0 := -jnp.ones(50_000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200e6
    assert np.abs(many_equations.tridiagonal(compiled(y0), None)).max() < 1e-12


@pytest.mark.parametrize("solver", [BRENT, NEWTON], ids=["Brent", "Newton"])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_implied_volatilities(solver, single, relaxed):
    args, truth = many_equations.options()
    solve = lambda x: tl.root_find(many_equations.mispricing, solver, 0.3, x, bounds=(0.01, 3))
    np.testing.assert_allclose(jax.vmap(solve)(args).value, truth, rtol=1e-3)


@pytest.mark.slow
def test_with_optimistix_both_ways(relaxed):
    fn, bracket, y0 = lambda x, a: x**3 - a, {"lower": 0.0, "upper": 3.0}, jnp.array(1.0)
    roots = [
        lambda a: tl.root_find(fn, optx.Newton(1e-12, 1e-12), y0, a),
        lambda a: tl.root_find(fn, optx.Bisection(1e-12, 1e-12), y0, a, bracket),
        lambda a: optx.root_find(fn, NEWTON, y0, a),
        lambda a: optx.root_find(fn, BRENT, y0, a, bracket),
        lambda a: tl.fixed_point(lambda x, a: a / x**2, NEWTON, y0, a),
    ]
    for root in roots:
        assert_close(jax.value_and_grad(lambda a, f=root: f(a).value)(8.0), (2, 1 / 12))


@pytest.mark.parametrize("kind", [tl.Newton, tl.Brent])
@pytest.mark.slow
def test_a_saved_solve_goes_on_to_a_tighter_tolerance(kind):
    solve = lambda *a, **k: tl.root_find(lambda x, _: x**3 - 2, *a, 3.0, bounds=(0, 9), **k)
    rough = solve(kind(0.01, 0.01), keep_state=True)
    assert 1e-14 < abs(rough.value - 2 ** (1 / 3)) < 0.03
    assert_close(solve(kind(), state=rough.state).value, 2 ** (1 / 3), 1e-14)


@pytest.mark.parametrize(
    "y0, bounds, message",
    [
        (1.0, None, "needs a bracket"),
        (np.ones(3), (0, 1), "one real unknown"),
        (1.0, (0, None), "finite"),
    ],
)
def test_brent_says_what_it_needs(y0, bounds, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        tl.root_find(lambda x, _: x, BRENT, y0, bounds=bounds)
