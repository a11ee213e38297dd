"""Continuing a solve, its options, and what its errors advise."""

import pickle

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest

import treeloops as tl

from ..helpers import assert_close, slow, stack
from ..snippets import ROOT

KEEP = {"keep_state": True, "throw": False}


def chain(y, a):
    return jnp.sum(100 * (y[1:] - y[:-1] ** 2) ** 2 + (a - y[:-1]) ** 2)


def ending(sol):
    return sol.value, sol.result, sol.stats["num_steps"]


@pytest.mark.parametrize(
    "solver, size, bounds",
    [
        (tl.LBFGS(), 2, None),
        pytest.param(tl.LBFGS(), 24, None, marks=pytest.mark.slow),
        slow(tl.LBFGS(gtol=1e-9), 5, (-2, 0.9)),
        slow(optx.BFGS(1e-9, 1e-9), 3, None),
    ],
)
@pytest.mark.heavy
def test_a_solve_goes_on_as_if_never_interrupted(solver, size, bounds, tmp_path, relaxed):
    solve = lambda **k: tl.minimise(chain, solver, jnp.full(size, -1.0), 1.0, bounds=bounds, **k)
    whole, template = solve(), solve(max_steps=0, **KEEP).state
    state = template
    for piece in range(1, whole.stats["num_steps"] // 7 + 3):
        sol = solve(max_steps=7, state=state, **KEEP)
        assert sol.stats["num_steps"] == min(7 * piece, whole.stats["num_steps"])
        eqx.tree_serialise_leaves(tmp_path / "state.eqx", sol.state)
        state = eqx.tree_deserialise_leaves(tmp_path / "state.eqx", template)
        state = pickle.loads(pickle.dumps(state))
    assert_close(ending(sol), ending(whole), 1e-12)
    assert size < 24 or whole.stats["num_steps"] > 100


@pytest.mark.slow
def test_lanes_go_on_from_unequal_states_and_keep_their_derivatives():
    y0 = jnp.full(12, -1.0)
    solve = lambda a, **k: tl.minimise(chain, tl.LBFGS(), y0, a, **k)
    more = lambda state: solve(1.0, max_steps=30, state=state, **KEEP)
    states = [solve(1.0, max_steps=0, **KEEP).state]
    for _ in range(4):
        states.append(more(states[-1]).state)
    expected = stack([ending(more(state)) for state in states])
    assert_close(jax.vmap(lambda state: ending(more(state)))(stack(states)), expected, 1e-6)

    slope = jax.grad(lambda a: solve(a, state=states[2]).value[0])(1.0)
    mixed = jax.jacfwd(jax.grad(chain), 1)(jnp.ones(12), 1.0)
    assert_close(slope, -np.linalg.solve(jax.hessian(chain)(jnp.ones(12), 1.0), mixed)[0], 1e-7)


@pytest.mark.slow
def test_a_finished_solve_goes_on_under_a_tighter_tolerance():
    solve = lambda gtol, **k: tl.minimise(
        chain, tl.LBFGS(gtol=gtol), -jnp.ones(2), 1.0, **KEEP, **k
    )
    rough = solve(1e-2)
    again, fine = (solve(gtol, state=rough.state) for gtol in (1e-2, 1e-10))
    assert again.stats["num_steps"] == rough.stats["num_steps"] and rough.stats["grad_norm"] > 1e-8
    assert fine.result == optx.RESULTS.successful and fine.stats["grad_norm"] <= 1e-10


@pytest.mark.slow
def test_a_state_from_another_problem_or_version_is_refused():
    call = {"fn": chain, "solver": tl.LBFGS(), "y0": -jnp.ones(2), "args": 1.0, "max_steps": 9}
    state = tl.minimise(**call, **KEEP).state
    future = eqx.tree_at(lambda s: s.version, state, state.version + 1)
    for changes, message in [
        ({"y0": jnp.ones(3)}, r"float64\[2\] where `y0` has float64\[3\]"),
        ({"solver": tl.LBFGS(history_length=3)}, "history_length"),
        ({"bounds": (-5, 5)}, "other `bounds`"),
        ({"args": 1.001}, "other values"),
        ({"state": future}, "format version"),
    ]:
        with pytest.raises(Exception, match=message):
            tl.minimise(**call | {"state": state} | changes, throw=False)
    with pytest.raises(Exception, match="format version"):
        eqx.filter_jit(lambda state: tl.minimise(**call, state=state, throw=False).value)(future)
    offset = lambda y, a: 1e12 + (y[1] - a) ** 2
    with pytest.raises(Exception, match="other values"):
        state = tl.minimise(**call | {"fn": offset}, **KEEP).state
        tl.minimise(**call | {"fn": offset, "args": 2.0}, state=state, throw=False)
    call["bounds"] = -5, 5
    state = tl.minimise(**call, **KEEP).state
    with pytest.raises(Exception, match="other `bounds`"):
        tl.minimise(**call | {"bounds": (-5, 4)}, state=state, throw=False)


@pytest.mark.slow
def test_a_stored_state_goes_on():
    with jax.enable_x64(False):
        solve = lambda **k: tl.minimise(chain, tl.LBFGS(), -jnp.ones(2), 1.0, **k)
        template = solve(max_steps=0, **KEEP).state
        with open(ROOT / "tests" / "stored" / "state.eqx", "rb") as file:
            state = tl.load(file, template)
            assert not file.read()
        sol = solve(state=state, max_steps=30)
    assert sol.stats["num_steps"] > 20
    assert_close(sol.value, np.ones(2), 1e-4)


@pytest.mark.parametrize("minimise", [tl.minimise, slow(optx.minimise)])
@pytest.mark.heavy
def test_gradients_in_forward_mode(minimise):
    def fn(y, a):
        # This has no reverse mode.
        cube = jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * y), (0, 1.0))[1]
        return (cube - a) ** 2

    solve = lambda a: minimise(fn, tl.LBFGS(), jnp.ones(()), a, {"autodiff_mode": "fwd"}).value
    if minimise is tl.minimise:
        assert_close(jax.jvp(solve, (8.0,), (1.0,)), (2.0, 1 / 12))
    else:
        assert_close(solve(jnp.array(8.0)), 2.0)


@pytest.mark.slow
def test_bounds_as_lists():
    fn = lambda y, _: jnp.sum((y - jnp.array([3.0, -3.0])) ** 2)
    solve = lambda *bounds: tl.minimise(fn, tl.LBFGS(), jnp.zeros(2), bounds=bounds).value
    assert solve([0, 0], [1, 2]).tolist() == solve([0, 0], [1, None]).tolist() == [1, 0]
    assert_close(solve([None, -1], [None, 2]), np.array([3, -1]))
    assert jax.jit(lambda top: solve([0, 0], [top, 2]))(2.0).tolist() == [2, 0]


@pytest.mark.slow
def test_advice_fits_the_call():
    def message(solver, dtype, **options):
        kink = lambda y, _: jnp.abs(y[1] - y[0] ** 2) * 100 + jnp.abs(1 - y[0])
        with pytest.raises(Exception, match="The solve") as caught:
            tl.minimise(kink, solver, jnp.array([-1.2, 1], dtype), **options)
        return str(caught.value)

    free, strict = message(tl.LBFGS(), "float64"), message(tl.LBFGS(gtol=1e-9), "float32")
    assert "`rtol=1e-4`" in free and "gtol" not in free and "`float64`" not in free
    assert "raise `gtol`" in strict and "rtol" not in strict and "`float64`" in strict
    assert "keep_state=True" in message(tl.LBFGS(), "float64", max_steps=3)


@pytest.mark.slow
def test_fitting_a_diffrax_model(relaxed):
    times = jnp.linspace(0, 3, 10)

    def fit(scale):
        def misfit(rate, scale):
            ys = diffrax.diffeqsolve(
                diffrax.ODETerm(lambda t, y, rate: -rate * y),
                diffrax.Tsit5(),
                *(0, 3, 0.1, 1.0, rate),
                saveat=diffrax.SaveAt(ts=times),
                stepsize_controller=diffrax.PIDController(1e-4, 1e-6),
            ).ys
            return jnp.sum((ys - jnp.exp(-scale * times)) ** 2)

        return tl.minimise(misfit, tl.LBFGS(), 1.0, scale).value

    assert_close(fit(0.7), 0.7, 1e-4)
    with pytest.raises(TypeError, match="diffrax.DirectAdjoint"):
        jax.grad(fit)(0.7)
