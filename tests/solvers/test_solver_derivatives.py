"""Derivatives of solutions, against closed forms."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest

import treeloops as tl

from ..helpers import DEFAULT, DIRECT, assert_close, scratch_bytes, slow

IMPLICIT = tl.ImplicitAdjoint()


def shrunk(y, a):
    return (y["x"] - 1) ** 2 + a * y["x"] ** 2


def in_args(a):
    y = tl.minimise(shrunk, tl.LBFGS(), {"x": 0.0, "unused": 1.0}, a).value
    return y["x"] + y["unused"]


def closed_over(a):
    return tl.minimise(lambda y, _: shrunk(y, a), tl.LBFGS(), {"x": 0.0}).value["x"]


@pytest.mark.parametrize("solve", [in_args, slow(closed_over)])
@pytest.mark.slow
def test_both_modes_and_second_order(solve):
    def both(outer, inner):
        first = inner(solve)
        return first(1.0), outer(first)(1.0)

    modes = jax.grad, jax.jacfwd
    pairs = list(itertools.product(modes, modes))[solve is in_args :: 2]
    for outer, inner in pairs:
        assert_close(jax.jit(lambda: both(outer, inner))(), (-0.25, 0.25))


@pytest.mark.parametrize("adjoint", [IMPLICIT, slow(DEFAULT), slow(DIRECT)])
@pytest.mark.heavy
def test_ridge_regression(adjoint):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(30, 6)), rng.normal(size=30)

    def ours(b, penalty):
        fn = lambda w, _: (jnp.sum((a @ w - b) ** 2) + penalty * w @ w, penalty * w[0])
        sol = tl.minimise(
            fn, tl.LBFGS(), jnp.zeros(6), has_aux=True, adjoint=adjoint, max_steps=300
        )
        return jnp.sin(sol.value).sum() + sol.aux

    def exact(b, penalty):
        w = jnp.linalg.solve(a.T @ a + penalty * jnp.eye(6), a.T @ b)
        return jnp.sin(w).sum() + penalty * w[0]

    got, expected = (
        jax.jit(jax.vmap(jax.grad(f, (0, 1)), (None, 0)))(b, jnp.array([0.1, 30.0]))
        for f in (ours, exact)
    )
    assert_close(got, expected, 1e-8)


@pytest.mark.parametrize("adjoint", [IMPLICIT, slow(DEFAULT)])
@pytest.mark.slow
def test_active_bounds(adjoint):
    def ours(v):
        fn = lambda y, a: (y[0] - a) ** 2 + (y[1] - a * y[0]) ** 2 + (y[2] + a) ** 2
        bounds = v[2], jnp.stack([v[1], jnp.inf, 5.0])
        return tl.minimise(fn, tl.LBFGS(), jnp.zeros(3), v[0], bounds=bounds, adjoint=adjoint).value

    exact = lambda v: jnp.stack([v[1], v[0] * v[1], v[2]])
    transform = jax.hessian if adjoint is IMPLICIT else jax.jacfwd
    v = jnp.array([3.0, 0.5, -1.0])
    got, expected = (
        jax.jit(lambda v: (jax.jacrev(f)(v), transform(f)(v)))(v) for f in (ours, exact)
    )
    assert_close(got, expected, 1e-7)


@pytest.mark.slow
def test_iterations_through_nonfinite_trials_have_finite_gradients():
    def solve(a):
        fn = lambda y, a: a * y - jnp.sqrt(a * y) / a
        return tl.minimise(fn, tl.LBFGS(), 0.5, a, adjoint=DEFAULT).value

    assert_close(jax.grad(solve)(3.0), -3 / (4 * 3.0**4), 1e-7)


@pytest.mark.slow
def test_a_truncated_solve_has_the_derivative_of_its_iterations():
    def solve(a):
        fn = lambda y, a: jnp.sum(jnp.cosh(y * jnp.arange(1.0, 4) - a))
        return tl.minimise(
            fn, tl.LBFGS(), jnp.zeros(3), a, max_steps=4, adjoint=DEFAULT, throw=False
        ).value.sum()

    assert_close(jax.grad(solve)(1.3), (solve(1.3 + 1e-6) - solve(1.3 - 1e-6)) / 2e-6, 1e-6)


@pytest.mark.parametrize("dtype, tol", [("float64", 1e-8), ("float32", 1e-3)])
@pytest.mark.slow
def test_many_parameters_in_little_memory(dtype, tol):
    scales = jnp.geomspace(1, 100, 20_000, dtype=dtype)

    def total(target, factor):
        fn = lambda y, t: factor * jnp.sum(scales * y**2 / 2 - t * y)
        return tl.minimise(fn, tl.LBFGS(), jnp.zeros_like(scales), target).value.sum()

    gradient = jax.jit(jax.grad(total))
    assert scratch_bytes(gradient, scales, 1.0) < 30e6
    for factor in (1.0, 1e-6, 1e6):
        assert_close(gradient(scales, factor), 1 / scales, tol)


@pytest.mark.parametrize("size", [3, 70])
@pytest.mark.slow
def test_second_order_in_float32_and_in_shard_map(size):
    weights = np.linspace(1, 2, size, dtype="f4")
    fn = lambda y, a: jnp.sum(jnp.exp(y) - a * weights * y)
    solve = lambda a: tl.minimise(fn, tl.LBFGS(history_length=5), 0 * weights, a).value[:1]
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(solve, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    a = np.arange(1, 5, dtype="f4")
    got = jax.jit(lambda a: jax.jvp(jax.grad(lambda a: mapped(a).sum()), (a,), (a,)))(a)
    assert_close(got, (1 / a, -1 / a), 1e-3)


@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize(
    "fn", [lambda y, a: jnp.sum(y**4 - a * y), lambda y, a: (y[0] + y[1]) ** 2 - a * y[0]]
)
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_a_singular_solve_is_never_quiet(fn, mode):
    def slope(a, throw):
        return mode(lambda a: tl.minimise(fn, tl.LBFGS(), jnp.zeros(2), a, throw=throw).value[0])(a)

    assert jnp.isnan(eqx.filter_jit(slope)(jnp.zeros(()), False))
    with pytest.raises(Exception, match="linear solve"):
        eqx.filter_jit(slope)(jnp.zeros(()), True)


@pytest.mark.slow
def test_another_linear_solver():
    def slope(linear_solver):
        fn = lambda y, a: jnp.sum(jnp.arange(1.0, 9) * y**2 / 2 - a * y)
        adjoint = tl.ImplicitAdjoint(linear_solver)
        solve = lambda a: tl.minimise(fn, tl.LBFGS(), jnp.zeros(8), a, adjoint=adjoint, throw=False)
        return jax.grad(lambda a: solve(a).value.sum())(1.0)

    assert_close(slope(lx.LU()), (1 / np.arange(1, 9)).sum())
    assert jnp.isnan(slope(lx.CG(1e-9, 1e-9, max_steps=2)))
    with pytest.raises(TypeError, match="Lineax solver"):
        tl.ImplicitAdjoint("lu")


@pytest.mark.heavy
def test_a_hand_written_gradient():
    @jax.custom_vjp
    def loss(y, a):
        return jnp.exp(y) - a * y

    loss.defvjp(
        lambda y, a: (jnp.exp(y) - a * y, (y, a)),
        lambda r, g: (g * (jnp.exp(r[0]) - r[1]), -g * r[0]),
    )
    solve = lambda a: tl.minimise(loss, tl.LBFGS(), 0.0, a).value
    assert_close(jax.value_and_grad(solve)(2.0), (np.log(2), 0.5))


MATRIX = np.array([[0.1, 0.5], [-0.3, 0.2]])
PROBLEMS = {
    "root_find": lambda a, **k: optx.root_find(
        lambda y, a: {"r": MATRIX @ y + a**2 - y}, optx.Newton(1e-12, 1e-12), jnp.zeros(2), a, **k
    ),
    "fixed_point": lambda a, **k: optx.fixed_point(
        lambda y, a: MATRIX @ y + a**2, optx.FixedPointIteration(1e-12, 1e-12), jnp.zeros(2), a, **k
    ),
    "least_squares": lambda a, **k: optx.least_squares(
        lambda y, a: jnp.tile(MATRIX @ y + a**2 - y, 2),
        optx.GaussNewton(1e-12, 1e-12),
        jnp.zeros(2),
        a,
        **k,
    ),
}


@pytest.mark.parametrize("adjoint", [IMPLICIT, DEFAULT, DIRECT])
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.slow_after(3)
@pytest.mark.heavy
def test_our_adjoints_in_optimistix(name, adjoint, relaxed):
    first = np.linalg.solve(np.eye(2) - MATRIX, np.ones(2))[0]
    slope = jax.grad(lambda a: PROBLEMS[name](a, adjoint=adjoint).value[0])
    if name == "fixed_point":
        assert_close(jax.jit(lambda a: jax.jvp(slope, (a,), (1.0,)))(1.5), (3 * first, 2 * first))
    else:
        assert_close(jax.jit(slope)(1.5), 3 * first)


@pytest.mark.heavy
def test_optimistix_aux_has_no_quiet_zero_gradient(relaxed):
    def aux(a):
        fn = lambda y, a: (y - a, y * a)
        return optx.root_find(
            fn, optx.Newton(1e-9, 1e-9), jnp.zeros(()), a, has_aux=True, adjoint=IMPLICIT
        ).aux

    with pytest.raises(ValueError, match="only the `value`"):
        jax.grad(aux)(1.0)
