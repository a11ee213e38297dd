"""Our adjoint with Lineax's solvers and tags, and our solvers in Optimistix's functions."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest

import treeloops as tl

from ..helpers import assert_close, slow

SUCCESS = optx.RESULTS.successful


@pytest.fixture(autouse=True)
def _as_users_run(relaxed):
    with jax.enable_x64(False):
        yield


def banded(size, below, on, above):
    return below * np.eye(size, k=-1) + on * np.eye(size) + above * np.eye(size, k=1)


def conditioned(size, condition):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(size, size)))[0] for _ in range(2))
    return left * np.geomspace(1, condition, size) @ right


UNITS = np.geomspace(1e-2, 1e2, 6)
POSITIVE = banded(6, -1, 3, -1)
LOWER = np.tril(np.full((6, 6), 0.3), -1) + np.eye(6)


class Stay(optx.AbstractRootFinder):
    """Returns its start, so that a test pays for the derivative alone."""

    rtol = atol = 0.0
    norm = staticmethod(optx.max_norm)

    def init(self, *_):
        return None

    def step(self, fn, y, *_):
        return y, None, None

    def terminate(self, *_):
        return jnp.array(True), SUCCESS

    def postprocess(self, fn, y, aux, *_):
        return y, aux, {}


def check_linear_root(matrix, linear_solver, tags, tolerance=2e-3, modes=("reverse",)):
    """The root of `matrix @ y = b`, against NumPy's pseudoinverse."""
    rows, columns = matrix.shape
    rng, inverse = np.random.default_rng(1), np.linalg.pinv(matrix)
    dtype = "c8" if np.iscomplexobj(matrix) else "f4"
    seed, tangent = rng.normal(size=columns), matrix @ rng.normal(size=columns)

    def root(b):
        options = {"adjoint": tl.ImplicitAdjoint(linear_solver), "tags": frozenset(tags)}
        fn = lambda y, b: matrix.astype(dtype) @ y - b
        return optx.root_find(fn, Stay(), jnp.zeros(columns, dtype), b, **options).value

    def check(got, expected):
        assert np.abs(got - expected).max() <= tolerance * np.abs(expected).max()

    b = jnp.zeros(rows, dtype)
    if "reverse" in modes:
        check(jax.jit(jax.grad(lambda b: (root(b) @ seed).real))(b), seed @ inverse)
    if "forward" in modes:
        check(jax.jit(lambda t: jax.jvp(root, (b,), (t,))[1])(b + tangent), inverse @ tangent)


PSD, NSD = lx.positive_semidefinite_tag, lx.negative_semidefinite_tag
SYSTEMS = {
    "NumPy tolerance": (POSITIVE, lx.CG(np.float32(1e-5), 1e-5), [PSD]),
    "LSMR": (conditioned(100, 9), lx.LSMR(1e-5, 1e-5), []),
    "tridiagonal": (banded(6, -1, 3, 0.5), lx.Tridiagonal(), [lx.tridiagonal_tag]),
    "lower": (LOWER * UNITS, lx.Triangular(), [lx.lower_triangular_tag]),
    "upper": (LOWER.T, lx.Triangular(), [lx.upper_triangular_tag]),
    "unit diagonal": (
        LOWER * UNITS / UNITS[:, None],
        lx.Triangular(),
        [lx.lower_triangular_tag, lx.unit_diagonal_tag],
    ),
    "diagonal": (np.diag(UNITS * [1, -1, 1, 1, -1, 1]), lx.Diagonal(), [lx.diagonal_tag]),
    "negative Cholesky": (-POSITIVE * UNITS * UNITS[:, None], lx.Cholesky(), [NSD]),
    "negative CG": (-POSITIVE, lx.CG(1e-5, 1e-5), [NSD]),
    "symmetric": (
        banded(6, 1, 0.3, 1) * UNITS[:, None] ** 0.5 * UNITS**0.5,
        lx.Normal(lx.Cholesky()),
        [lx.symmetric_tag],
    ),
    "inner tolerance": (conditioned(40, 9), lx.Normal(lx.CG(np.array(1e-5, "f4"), 1e-5)), []),
    "BiCGStab": (banded(30, -1, 3, 0.5), lx.BiCGStab(np.float64(1e-5), 1e-5), []),
    "GMRES": (banded(30, -1, 3, 0.5), lx.GMRES(1e-5, 1e-5), []),
    "tall QR": (np.tile(conditioned(6, 2e3), (2, 1)), lx.QR(), []),
    "tall LU": (np.tile(POSITIVE, (2, 1)), lx.LU(), []),
    "tag alone": (banded(1000, -1, 1, 0), None, [lx.tridiagonal_tag]),
}


@pytest.mark.parametrize("name", SYSTEMS)
@pytest.mark.slow_after(3)
def test_any_linear_solver_and_tags(name):
    check_linear_root(*SYSTEMS[name])


@pytest.mark.parametrize("name", SYSTEMS)
@pytest.mark.slow
def test_any_linear_solver_and_tags_in_forward_mode(name):
    check_linear_root(*SYSTEMS[name], modes=["forward"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Complex support")
def test_tags_on_complex_unknowns():
    check_linear_root(banded(6, 1j, 3 + 1j, 0.5), lx.Tridiagonal(), [lx.tridiagonal_tag])


@pytest.mark.slow
def test_a_false_tag_is_never_quiet():
    with pytest.raises(Exception, match="linear solve"):
        check_linear_root(conditioned(6, 9), lx.Diagonal(), [lx.diagonal_tag])


def _quadratic(y, b):
    return y @ POSITIVE @ y / 2 - b @ y


ENTRY_POINTS = {
    "tl.minimise": lambda b, tags, **k: tl.minimise(_quadratic, tl.LBFGS(), 0 * b, b, **k),
    "minimise": lambda b, **k: optx.minimise(_quadratic, tl.LBFGS(), 0 * b, b, **k),
    "fixed_point": lambda b, **k: optx.fixed_point(
        lambda y, b: y - (POSITIVE @ y - b) / 5, tl.Anderson(), 0 * b, b, **k
    ),
    "least_squares": lambda b, **k: optx.least_squares(
        lambda y, b: np.linalg.cholesky(POSITIVE).T @ (y - np.linalg.inv(POSITIVE) @ b),
        optx.GaussNewton(1e-4, 1e-4),
        0 * b,
        b,
        **k,
    ),
}


@pytest.mark.parametrize(
    "name, linear_solver, tags",
    [
        ("tl.minimise", lambda tolerance: lx.CG(tolerance, tolerance), []),
        ("minimise", lambda _: lx.Tridiagonal(), [lx.tridiagonal_tag]),
        ("fixed_point", lambda _: lx.Cholesky(), [NSD]),
        ("least_squares", lambda _: lx.Tridiagonal(), [lx.tridiagonal_tag, PSD]),
    ],
)
@pytest.mark.slow
def test_traced_tolerances_and_tags_in_each_function(name, linear_solver, tags):
    def total(b, tolerance):
        adjoint = tl.ImplicitAdjoint(linear_solver(tolerance))
        return ENTRY_POINTS[name](b, tags=frozenset(tags), adjoint=adjoint).value.sum()

    got = jax.vmap(jax.grad(jax.jit(total)), (None, 0))(jnp.ones(6), jnp.array([1e-5, 1e-6]))
    assert_close(got, np.stack([np.linalg.solve(POSITIVE, np.ones(6))] * 2), 1e-4)


def circle(y, radius):
    """Zero at `(0.6, 0.8) * radius`."""
    return {"on": y @ y - radius**2, "along": 4 * y[:1] - 3 * y[1:]}


ON_CIRCLE = np.array([0.6, 0.8])


@pytest.mark.parametrize(
    "solver, adjoint",
    [
        (tl.LBFGS(), optx.ImplicitAdjoint()),
        slow(tl.LBFGS(), tl.ImplicitAdjoint()),
        slow(tl.LBFGS(1e-2, 1e-5, norm=optx.two_norm), optx.ImplicitAdjoint()),
        slow(tl.LBFGS(rtol=1e-2), optx.ImplicitAdjoint()),
        slow(tl.LBFGS(gtol=1e-2), optx.ImplicitAdjoint()),
        slow(optx.BestSoFarMinimiser(tl.LBFGS()), optx.ImplicitAdjoint()),
        slow(pickle.loads(pickle.dumps(tl.LBFGS())), optx.ImplicitAdjoint()),
    ],
)
def test_a_root_by_lbfgs_and_its_derivative(solver, adjoint):
    root = lambda r: optx.root_find(circle, solver, jnp.ones(2), r, adjoint=adjoint).value
    got = jax.jit(lambda r: jax.jvp(root, (r,), (1.0,)))(3.0)
    assert_close(got, (3 * ON_CIRCLE, ON_CIRCLE), 1e-4)


@pytest.mark.slow
def test_our_adjoint_differentiates_the_root_that_any_minimiser_finds():
    solver, fn = optx.BFGS(1e-3, 1e-3), lambda y, a: y**3 - a
    root = lambda a: optx.root_find(fn, solver, 1.0, a, adjoint=tl.ImplicitAdjoint()).value
    assert_close(jax.grad(root)(8.0), 1 / 12, 1e-3)


@pytest.mark.parametrize("solver", [tl.LBFGS(), slow(tl.LBFGS(1e-3, 1e-3)), slow(tl.LBFGS(gtol=1))])
def test_a_least_residual_is_no_root(solver):
    def solve(scale, offset, start):
        fn = lambda y, _: jnp.stack([scale * (y[0] - 1), (y[1] - 2) ** 2 + offset])
        return optx.root_find(fn, solver, jnp.full(2, start), throw=False)

    solve = jax.jit(solve)
    for scale, offset, start in [(1.0, 1.0, 5.0), (1e5, 0.01, 5.0), (1.0, 1.0, 1e4)]:
        assert solve(scale, offset, start).result == optx.RESULTS.nonlinear_divergence
    sol = solve(1.0, -2.0, 5.0)
    assert sol.result == SUCCESS and abs(abs(sol.value[1] - 2) - 2**0.5) < 1e-3


@pytest.mark.parametrize(
    "fn, start, root",
    [
        (lambda y: jnp.exp(y) - 1.001, 1.0, np.log(1.001)),
        (jnp.sin, 0.5, 0.0),
        (lambda y: y**3, 1.0, 0.0),
        (lambda y: 1e-9 * (y * y - 2e8), 1.0e3, 2e8**0.5),
        (lambda y: y * y - 2, 2**0.5, 2**0.5),
    ],
)
@pytest.mark.slow
def test_roots_in_any_units(fn, start, root):
    assert_close(optx.root_find(lambda y, _: fn(y), tl.LBFGS(), start).value, root, 1e-5)


@pytest.mark.slow
def test_a_jump_is_no_root():
    fn = lambda y, _: jnp.where(y > 1, y, 3 - y)
    assert optx.root_find(fn, tl.LBFGS(), 4.0, throw=False).result != SUCCESS


@pytest.mark.slow
def test_lbfgs_in_the_other_functions():
    assert_close(optx.fixed_point(lambda y, _: jnp.cos(y), tl.LBFGS(), 1.0).value, 0.739085, 1e-5)
    apart = lambda y, _: y - jnp.array([1.0, 3.0])
    assert_close(optx.least_squares(apart, tl.LBFGS(), 0.0).value, 2.0, 1e-5)


@pytest.mark.parametrize("minimise", [optx.minimise, tl.minimise])
@pytest.mark.slow
def test_the_best_so_far_includes_the_last_step(minimise):
    fn, solver = lambda y, _: ((y - 3) ** 2, y), optx.BestSoFarMinimiser(tl.LBFGS(gtol=1e-4))
    sol = minimise(fn, solver, 0.0, has_aux=True)
    assert_close((sol.value, sol.aux), (3.0, 3.0), 1e-4)


@pytest.mark.parametrize("fixed_point", [optx.fixed_point, tl.fixed_point])
@pytest.mark.slow
def test_the_best_fixed_point_so_far_includes_the_last_step(fixed_point):
    fn, solver = lambda y, _: (0.9 * y + 1, y), optx.BestSoFarFixedPoint(tl.Anderson(atol=1e-4))
    sol = fixed_point(fn, solver, jnp.zeros(()), has_aux=True)
    assert abs(0.9 * sol.value + 1 - sol.value) < 1e-4 and sol.aux == sol.value


def test_the_leaves_of_lbfgs_are_its_tolerances_and_its_norm():
    assert jax.tree.leaves(tl.LBFGS()) == [optx.max_norm]
    assert jax.tree.leaves(tl.LBFGS(1, 2, gtol=3, norm=abs)) == [1, 2, 3, abs]
    assert eqx.tree_equal(pickle.loads(pickle.dumps(tl.LBFGS())), tl.LBFGS())
    x = jnp.array([3.0, -4.0])
    assert_close(jax.value_and_grad(tl.LBFGS(norm=optx.two_norm).norm)(x), (5.0, x / 5), 1e-6)
