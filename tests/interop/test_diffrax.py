"""`diffeqsolve` on our loop, against Diffrax's own adjoints."""

import diffrax as dfx
import jax
import jax.numpy as jnp
import optimistix as optx
import pytest

import treeloops as tl

from ..helpers import DIRECT, assert_close, large_ops_in_loops, tight

# Diffrax mixes dtypes.
pytestmark = pytest.mark.usefixtures("relaxed")

RATES, TIMES = jnp.array([1.5, 0.7]), jnp.linspace(0.1, 3, 200)
OURS = tl.diffrax_adjoint()


def field(t, y, rates):
    return jnp.stack([rates[0] * y[1], -jnp.sin(y[0]) - 0.1 * rates[1] * y[1]])


def noisy(path):
    diffusion = dfx.ControlTerm(lambda t, y, rates: 0.1 * rates, path)
    return dfx.MultiTerm(dfx.ODETerm(field), diffusion)


def sde(solver, **options):
    path = dfx.VirtualBrownianTree(0, 3, 0.01, (), jax.random.key(0), **options)
    return {"terms": noisy(path), "solver": solver, "stepsize_controller": dfx.ConstantStepSize()}


CASES = {
    "times": lambda: {"saveat": dfx.SaveAt(t0=True, ts=TIMES)},
    "end": lambda: {},
    "jumps": lambda: {
        "solver": dfx.Dopri5(),
        "terms": dfx.ODETerm(lambda t, y, rates: field(t, y, rates) + (t > 1)),
        "stepsize_controller": dfx.PIDController(rtol=1e-5, atol=1e-7, jump_ts=jnp.ones(1)),
    },
    "backward, with no slope handed on": lambda: {
        "solver": dfx.Ralston(),
        "t0": 1,
        "t1": 0.8,
        "dt0": None,
    },
    "steps": lambda: {"saveat": dfx.SaveAt(steps=True)},
    "subs": lambda: {
        "saveat": dfx.SaveAt(
            subs=[dfx.SubSaveAt(steps=2), dfx.SubSaveAt(ts=TIMES, fn=lambda t, y, _: t * y[0])]
        )
    },
    "wrapped": lambda: {"solver": dfx.HalfSolver(dfx.Heun())},
    "an event that reads the solver": lambda: {
        "solver": dfx.Bosh3(),
        "event": dfx.Event(lambda t, y, args, solver, **_: t > solver.tableau.num_stages / 4),
    },
    "dense": lambda: {"saveat": dfx.SaveAt(dense=True)},
    "event": lambda: {
        "event": dfx.Event(lambda t, y, args, **_: y[0], optx.Newton(1e-10, 1e-10)),
        "saveat": dfx.SaveAt(ts=TIMES, t1=True),
    },
    "implicit": lambda: {"solver": dfx.Kvaerno3(), "saveat": dfx.SaveAt(ts=TIMES)},
    "SDE": lambda: sde(dfx.Heun()),
    "SDE with stages": lambda: sde(dfx.ShARK(), levy_area=dfx.SpaceTimeLevyArea),
}


def loss(adjoint, **options):
    def total(rates):
        defaults = {
            "terms": dfx.ODETerm(field),
            "solver": dfx.Tsit5(),
            "stepsize_controller": dfx.PIDController(rtol=1e-5, atol=1e-7),
            "max_steps": 512,
        }
        start = {"t0": 0, "t1": 3, "dt0": 0.1, "y0": jnp.array([1.0, 0.0]), "args": rates}
        sol = dfx.diffeqsolve(adjoint=adjoint, **defaults | start | options)
        saved = [sol.evaluate(1.234)] if sol.interpolation else jax.tree.leaves((sol.ts, sol.ys))
        return sum(jnp.sum(jnp.where(jnp.isfinite(x), x, 0) ** 2) for x in saved)

    return total


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_both_modes(case):
    expected = jax.value_and_grad(loss(dfx.RecursiveCheckpointAdjoint(), **case()))(RATES)
    ours = loss(tl.diffrax_adjoint(tight(3, 2)), **case())
    assert_close(jax.value_and_grad(ours)(RATES), expected, 1e-7)
    assert_close(jax.jacfwd(ours)(RATES), expected[1], 1e-7)


@pytest.mark.slow
def test_a_hessian_with_no_step_limit():
    options = {"solver": dfx.Bosh3(), "saveat": dfx.SaveAt(ts=TIMES)}
    expected = jax.jacfwd(jax.jacfwd(loss(dfx.ForwardMode(), **options)))(RATES)
    assert_close(jax.hessian(loss(OURS, max_steps=None, **options))(RATES), expected, 1e-7)


@pytest.mark.slow
def test_lanes_that_take_different_steps():
    options, rates = CASES["times"](), jnp.stack([RATES, 9 * RATES])
    expected = jax.vmap(jax.grad(loss(dfx.RecursiveCheckpointAdjoint(), **options)))(rates)
    assert_close(jax.vmap(jax.grad(loss(OURS, **options)))(rates), expected, 1e-7)


@pytest.mark.slow
@pytest.mark.in_place
def test_saving_a_step_costs_a_row():
    gradient = jax.grad(loss(OURS, max_steps=2**15, **CASES["dense"]()))
    assert not large_ops_in_loops(gradient, RATES, size=2**15)


@pytest.mark.heavy
def test_noise_that_a_replay_would_change():
    path = dfx.UnsafeBrownianPath((), jax.random.key(0))
    options = sde(dfx.Euler()) | {"terms": noisy(path), "max_steps": 32}
    with pytest.raises(ValueError, match="VirtualBrownianTree"):
        loss(OURS, **options)(RATES)
    got = jax.grad(loss(tl.diffrax_adjoint(DIRECT), **options))(RATES)
    assert_close(got, jax.jacfwd(loss(dfx.ForwardMode(), **options))(RATES))


def test_one_library_s_adjoint_in_the_other():
    with pytest.raises(TypeError, match=r"Diffrax's.*treeloops\.diffrax_adjoint"):
        loss(DIRECT)(RATES)
    for adjoint in (dfx.DirectAdjoint(), OURS):
        with pytest.raises(TypeError, match=r"(?s)treeloops'.*diffrax\.diffeqsolve"):
            tl.scan(lambda x, _: (x, x), 1.0, length=2, adjoint=adjoint)
    with pytest.raises(TypeError, match=r"treeloops'.*diffrax\.diffeqsolve"):
        tl.diffrax_adjoint(dfx.RecursiveCheckpointAdjoint())
