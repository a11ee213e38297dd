"""A step that Diffrax rejects adds nothing to a derivative. Odd solvers work as in Diffrax."""

import diffrax as dfx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest

import treeloops as tl

from ..helpers import DEFAULT, DIRECT, assert_close, slow, tight

pytestmark = [pytest.mark.usefixtures("relaxed"), pytest.mark.heavy]


def level(k, adjoint=DEFAULT, solver=None):
    """A draining tank. For `k = 1`, the first step goes below zero and is rejected."""
    term = dfx.ODETerm(lambda t, h, k: -k * jnp.sqrt(h))
    options = {
        "stepsize_controller": dfx.PIDController(rtol=1e-9, atol=1e-9),
        "adjoint": tl.diffrax_adjoint(adjoint),
        "saveat": dfx.SaveAt(ts=[1.0, 1.9]),
        "max_steps": 200,
    }
    return dfx.diffeqsolve(term, solver or dfx.Tsit5(), 0, 1.9, 1.9, 1.0, k, **options).ys[1]


exact = lambda k: (1 - 0.95 * k) ** 2
LANES = jnp.array([1.0, 0.01, 0.9])
TRANSFORMS = {
    "grad": lambda fn: jax.grad(fn)(1.0),
    "grad of vmap": lambda fn: jax.grad(lambda s: jax.vmap(fn)(s * LANES).sum())(1.0),
    "grad of grad": lambda fn: jax.grad(jax.grad(fn))(1.0),
    "jacfwd": lambda fn: jax.jacfwd(fn)(1.0),
    "hessian": lambda fn: jax.hessian(fn)(1.0),
    "vmap of vmap of grad": lambda fn: jax.vmap(jax.vmap(jax.grad(fn)))(jnp.outer(LANES, LANES)),
    "grad of grad of vmap": lambda fn: jax.grad(jax.grad(lambda s: jax.vmap(fn)(s * LANES).sum()))(
        1.0
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.slow_after(2)
def test_a_step_that_leaves_the_domain(name):
    assert_close(jax.jit(lambda: TRANSFORMS[name](level))(), TRANSFORMS[name](exact), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"adjoint": tight()}, {"adjoint": DIRECT}, {"solver": dfx.HalfSolver(dfx.Bosh3())}]
)
def test_other_adjoints_and_solvers(options):
    assert_close(jax.grad(lambda k: level(k, **options))(1.0), -0.095, 1e-5)


@pytest.mark.parametrize("batched", [slow(False), slow(True)])
def test_an_implicit_step_that_overflows(batched):
    def total(p):
        def field(t, x, p):
            return jnp.stack(
                [jnp.exp(p[0] - x[0]) - jnp.exp(p[1]), jnp.exp(p[1] + x[0] - x[1]) - 1]
            )

        controller = dfx.PIDController(rtol=1e-8, atol=1e-8)
        start = dfx.ODETerm(field), dfx.Kvaerno5(), 0, 3, 0.1, jnp.zeros(2), p
        options = {"stepsize_controller": controller, "adjoint": tl.diffrax_adjoint()}
        return dfx.diffeqsolve(*start, **options).ys.sum()

    p = jnp.array([[1.0, 9.0], [1.0, 0.5]])
    got = jax.grad(lambda p: jax.vmap(total)(p).sum())(p)[0] if batched else jax.grad(total)(p[0])
    assert_close(got, jnp.array([1.962878, -0.999996]), 1e-5)


class ComplexSteps(dfx.AbstractERK):
    """Two Euler steps of complex sizes, which together have second order."""

    tableau = dfx.ButcherTableau(
        a_lower=(np.array([0.5 + 0.5j]),),
        b_sol=np.array([0.5 + 0.5j, 0.5 - 0.5j]),
        b_error=np.array([0.5, -0.5]),
        c=np.array([0.5 + 0.5j]),
    )
    interpolation_cls = dfx.ThirdOrderHermitePolynomialInterpolation.from_k

    def order(self, terms):
        return 2


ODD = {
    "complex tableau": lambda: {"solver": ComplexSteps(), "y0": jnp.ones(2, complex)},
    "scalar field": lambda: {
        "terms": dfx.ODETerm(lambda t, y, a: -a * y.sum()),
        "saveat": dfx.SaveAt(t1=True, dense=True),
    },
    "scalar control": lambda: {
        "terms": dfx.ControlTerm(lambda t, y, a: -a * y.sum(), lambda s, t: t - s),
        "solver": dfx.Tsit5(),
        "saveat": dfx.SaveAt(t1=True, dense=True),
    },
    "a Ref": lambda: {
        "terms": dfx.ODETerm(lambda t, y, _, rate=jax.new_ref(0.7): -rate[...] * y),  # noqa: B008
        "stepsize_controller": dfx.PIDController(rtol=1e-4, atol=1e-4),
    },
    "real control": lambda: {
        "terms": dfx.ControlTerm(lambda t, y, a: a * jnp.abs(y), lambda s, t: t - s),
        "y0": jnp.ones(2, complex),
        "event": dfx.Event(lambda t, y, args, **_: y[0].real - 1.5, optx.Newton(1e-9, 1e-9)),
    },
}


@pytest.mark.filterwarnings("ignore:Complex dtype support", "ignore:Casting complex values")
@pytest.mark.parametrize("case", ODD)
def test_odd_solves_agree_with_diffrax(case):
    def solve(**options):
        term = dfx.ODETerm(lambda t, y, a: -a * y**2)
        start = {"terms": term, "solver": dfx.Heun(), "y0": jnp.ones(2), "args": 0.7}
        return dfx.diffeqsolve(t0=0, t1=1, dt0=0.1, **start | ODD[case]() | options).ys

    assert_close(solve(adjoint=tl.diffrax_adjoint()), solve())
