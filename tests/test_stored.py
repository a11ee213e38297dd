"""What earlier releases wrote still opens.

tests/stored holds format 1, and tests/stored/format2 format 2, both with `float64` off.
"""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest

import treeloops as tl

from .helpers import loop, repeat

STORED = Path(__file__).parent / "stored"


@pytest.fixture(autouse=True)
def _float32():
    with jax.enable_x64(False):
        yield


def distance(y, target):
    return jnp.sum((y - target) ** 2)


def entry(x):
    return {"position": jnp.full(3, x, "f4"), "step": jnp.int32(x)}


def check_buffer(buf):
    assert (buf.length, buf.capacity, buf.overflowed, buf.on_overflow) == (2, 4, False, "raise")
    entries = repeat(loop(), 1, lambda b: b.append(entry(3)), buf).to_arrays()
    assert entries["step"].tolist() == [1, 2, 3]
    assert entries["position"].tolist() == [[x] * 3 for x in (1, 2, 3)]


def check_solution(sol):
    np.testing.assert_allclose(sol.value, [3, -1], atol=1e-5)
    assert sol.result == optx.RESULTS.successful and sol.aux is None and sol.state is None
    assert sol.stats["stop_reason"] == tl.StopReason.converged and sol.stats["grad_norm"] < 1e-5
    assert 0 < sol.stats["num_iterations"] < sol.stats["num_evaluations"] == sol.stats["num_steps"]


def check_info(info):
    assert type(info) is tl.LoopInfo and info.num_steps == 5 and info.max_steps_reached


def check_solver(solver):
    assert (solver.rtol, solver.atol, solver.gtol) == (1e-3, 1e-4, 1e-5)
    check_solution(tl.minimise(distance, solver, jnp.zeros(2), jnp.array([3.0, -1.0])))


# How to check each, and a template whose values all differ from those stored.
OBJECTS = {
    "buffer": (check_buffer, lambda: tl.Buffer.empty(entry(0), 4)),
    "solution": (
        check_solution,
        lambda: tl.minimise(distance, tl.LBFGS(), jnp.ones(2), 9.0, max_steps=0, throw=False),
    ),
    "info": (check_info, lambda: loop(with_info=True)(lambda x: x < 1, lambda x: x + 1, 0)[1]),
    "solver": (check_solver, lambda: tl.LBFGS(1, 1, gtol=1)),
}


@pytest.mark.parametrize("name", OBJECTS)
@pytest.mark.heavy
def test_serialised_leaves(name):
    check, template = OBJECTS[name]
    with open(STORED / f"{name}.eqx", "rb") as file:
        check(eqx.tree_deserialise_leaves(file, template()))
        assert not file.read(), "a stored leaf was left over"


def unpickled(name):
    """As it was stored, and after another round trip."""
    stored = pickle.loads((STORED / f"{name}.pickle").read_bytes())
    return stored, pickle.loads(pickle.dumps(stored))


@pytest.mark.parametrize("name", OBJECTS)
@pytest.mark.heavy
def test_pickles(name):
    for x in unpickled(name):
        OBJECTS[name][0](x)


@pytest.mark.parametrize(
    "name, expected",
    [
        ("checkpoint", tl.RecursiveCheckpointAdjoint(3, 4096)),
        ("direct", tl.DirectAdjoint()),
        ("implicit", tl.ImplicitAdjoint(lx.LU())),
    ],
)
def test_pickled_adjoints(name, expected):
    stored, again = unpickled(name)
    assert stored == again == expected
    if name != "implicit":
        assert jax.grad(lambda x: repeat(loop(stored), 2, jnp.square, x))(2.0) == 32


@pytest.mark.heavy
def test_a_solution_of_optimistix_with_our_solver_and_its_state():
    solve = lambda steps: optx.minimise(
        distance, tl.LBFGS(), jnp.zeros(2), jnp.array([3.0, -1.0]), max_steps=steps, throw=False
    )
    loaded = tl.load(STORED / "optimistix.eqx", solve(0))
    for sol in (loaded, *unpickled("optimistix")):
        np.testing.assert_allclose([sol.value, sol.state.current.y[0]], [[3, -1]] * 2, atol=1e-5)
        assert sol.state.evaluations == sol.stats["num_evaluations"] > 0
        assert all(map(np.array_equal, jax.tree.leaves(sol), jax.tree.leaves(loaded)))


def test_other_pickles():
    assert all(reason == tl.StopReason.stalled for reason in unpickled("reason"))
    for windows in unpickled("windows"):
        assert tl.scan(lambda _, w: (None, w.sum()), None, windows)[1].tolist() == [7, 1, 3, 5]


def valley(y, a):
    return jnp.sum(10 * (y[1:] - y[:-1] ** 2) ** 2 + (a - y[:-1]) ** 2)


def cosine(y, a):
    return a * jnp.cos(y)


def in_format_2(name, template):
    """From its serialised leaves, from its pickle, and after another round trip. All must agree."""
    with open(STORED / "format2" / f"{name}.eqx", "rb") as file:
        loaded = tl.load(file, template)
        assert not file.read(), "a stored leaf was left over"
    copies = loaded, *unpickled(f"format2/{name}")
    for copy in copies[1:]:
        pairs = zip(jax.tree.leaves(copy), jax.tree.leaves(loaded), strict=True)
        for a, b in pairs:
            np.testing.assert_array_equal(a, b)
    return copies


# The parameters, the evaluations in all after one more is allowed, and the bounds. The last solve
# had already converged when it was saved.
STATES = {
    "state": (4, 21, None),
    "state_bounded": (4, 21, (-1, 2)),
    "state_long_history": (20, 93, None),
}


def test_every_file_of_format_2_has_a_test():
    both = [*STATES, "fixed_point", "anderson", "optimistix", "states"]
    names = {f"{name}.{kind}" for name in both for kind in ("eqx", "pickle")}
    assert {path.name for path in (STORED / "format2").iterdir()} == names | {
        "adjoints.pickle",
        "others.pickle",
    }


@pytest.mark.parametrize("name", STATES)
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_a_saved_state_goes_on_to_the_minimum(name):
    size, evaluations, bounds = STATES[name]

    def piece(steps, state=None):
        options = {"bounds": bounds, "state": state, "keep_state": True, "throw": False}
        return tl.minimise(valley, tl.LBFGS(), jnp.zeros(size), 1.0, max_steps=steps, **options)

    blank = lambda x: jnp.zeros(x.shape, x.dtype)
    for state in in_format_2(name, jax.tree.map(blank, jax.eval_shape(lambda: piece(1).state))):
        # One evaluation from the start would leave a loss of 3 or more.
        sol = piece(1, state)
        assert sol.stats["num_evaluations"] == evaluations and valley(sol.value, 1.0) < 1e-4
        for _ in range(500):
            if sol.stats["stop_reason"] == tl.StopReason.max_steps_reached:
                sol = piece(1, sol.state)
        assert sol.result == optx.RESULTS.successful
        np.testing.assert_allclose(sol.value, np.ones(size), atol=1e-3)


@pytest.mark.heavy
def test_a_fixed_point_and_its_solver():
    solve = lambda solver, a: tl.fixed_point(cosine, solver, jnp.zeros(3), a)
    blank = lambda x: jnp.zeros(x.shape, x.dtype)
    template = jax.tree.map(blank, jax.eval_shape(lambda: solve(tl.Anderson(), 1.0)))
    for sol in in_format_2("fixed_point", template):
        np.testing.assert_allclose(sol.value, [0.739085] * 3, atol=1e-6)
        assert sol.result == optx.RESULTS.successful and sol.aux is None and sol.state is None
        assert sol.stats["stop_reason"] == tl.StopReason.converged
        assert sol.stats["residual_norm"] < 1e-6
        assert 0 < sol.stats["num_iterations"] < sol.stats["num_evaluations"]
        assert sol.stats["num_evaluations"] == sol.stats["num_steps"]
    for solver in in_format_2("anderson", tl.Anderson(1, 1)):
        assert eqx.tree_equal(solver, tl.Anderson(1e-3, 1e-4))
        np.testing.assert_allclose(solve(solver, 1.0).value, [0.739085] * 3, atol=1e-3)


@pytest.mark.heavy
def test_a_solution_of_optimistix_in_format_2():
    template = optx.minimise(valley, tl.LBFGS(), jnp.zeros(4), 1.0, max_steps=0, throw=False)
    for sol in in_format_2("optimistix", template):
        np.testing.assert_allclose([sol.value, sol.state.current.y[0]], np.ones((2, 4)), atol=1e-4)
        assert sol.result == optx.RESULTS.successful and sol.state.done
        assert sol.stats["stop_reason"] == tl.StopReason.converged
        assert sol.state.evaluations == sol.stats["num_evaluations"] == sol.stats["num_steps"] > 20


def in_parts(y, a):
    return valley(jnp.concatenate([y["head"][None], y["rest"]]), a), y["head"]


@pytest.mark.heavy
def test_states_of_every_kind_in_one_file(relaxed):
    parts = lambda size: {"head": jnp.zeros(()), "rest": jnp.zeros(size - 1)}

    def solve(solver, size, a=1.0, state=None, max_steps=1000):
        options = {"has_aux": True, "keep_state": True, "throw": False, "max_steps": max_steps}
        return tl.minimise(in_parts, solver, parts(size), a, state=state, **options)

    lanes = jax.vmap(lambda a, state=None: solve(tl.LBFGS(), 12, a, state))
    others = optx.BFGS(1e-5, 1e-5), optx.BestSoFarMinimiser(tl.LBFGS())
    shapes = jax.eval_shape(
        lambda: [
            lanes(jnp.ones(2)).state,
            *(solve(solver, 3).state for solver in others),
            optx.minimise(in_parts, tl.LBFGS(), parts(12), 1.0, has_aux=True),
            optx.fixed_point(cosine, tl.Anderson(), jnp.zeros(3), 1.0),
        ]
    )
    template = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    with open(STORED / "format2" / "states.eqx", "rb") as file:
        loaded = tl.load(file, template)
        assert not file.read(), "a stored leaf was left over"
    for batch, *states, minimum, fixed in (loaded, *unpickled("format2/states")):
        going_on = [solve(solver, 3, state=state) for solver, state in zip(others, states)]
        for sol in (lanes(jnp.ones(2), batch), *going_on, minimum):
            assert np.all(sol.result == optx.RESULTS.successful) and np.all(
                sol.stats["num_steps"] > 15
            )
            np.testing.assert_allclose([sol.value["head"], sol.aux], 1, atol=1e-3)
        np.testing.assert_allclose(minimum.state.current.y[0], 1, atol=1e-2)
        assert fixed.state.stagnation.norm < 1e-6 and fixed.state.mixer.safeguard.pause >= 8


def test_load_reads_the_current_format_and_refuses_a_later_one(tmp_path):
    state, solution = (unpickled(f"format2/{name}")[0] for name in ("state", "optimistix"))
    eqx.tree_serialise_leaves(tmp_path / "now", [state, solution])
    blank = jax.tree.map(jnp.zeros_like, [state, solution.state])
    like = [blank[0], eqx.tree_at(lambda x: x.state, solution, blank[1])]
    assert eqx.tree_equal(tl.load(tmp_path / "now", like), [state, solution])
    later = eqx.tree_at(lambda x: x.version, state, state.version + 1)
    eqx.tree_serialise_leaves(tmp_path / "later", later)
    with pytest.raises(Exception, match="format version"):
        tl.load(tmp_path / "later", state)


@pytest.mark.heavy
def test_the_adjoints_of_format_2():
    for offloaded, truncated, reversible in unpickled("format2/adjoints"):
        assert offloaded == tl.RecursiveCheckpointAdjoint(3, tape_bytes=0, offload=True)
        assert truncated == tl.TruncatedAdjoint(2)
        assert reversible == tl.ReversibleAdjoint(abs, checkpoints=2)
    slope = lambda adjoint: jax.grad(lambda a: repeat(loop(adjoint), 5, lambda x: x + a, 0.0))(1.0)
    assert (slope(offloaded), slope(truncated)) == (5, 2)


def test_the_other_objects_of_format_2():
    for diffrax, implicit, solver, buffer, windows, info in unpickled("format2/others"):
        assert diffrax == tl.diffrax_adjoint(tl.DirectAdjoint())
        assert implicit == tl.ImplicitAdjoint(lx.LU())
        assert (solver.rtol, solver.atol, solver.gtol, solver.history_length) == (
            1e-3,
            None,
            None,
            3,
        )
        check_buffer(buffer)
        check_info(info)
        assert tl.scan(lambda _, w: (None, w.sum()), None, windows)[1].tolist() == [1, 3, 5]


def test_a_new_pickle_names_no_file_that_may_move():
    state = unpickled("format2/state")[0]
    objects = [*unpickled("format2/others")[0], *unpickled("format2/adjoints")[0], state]
    objects += [tl.Anderson(), tl.StopReason.converged]
    modules = set(re.findall(rb"treeloops[\w.]*", pickle.dumps(objects, protocol=2)))
    assert modules == {b"treeloops", b"treeloops._stored"}


def test_an_old_pickle_opens_before_treeloops_is_imported():
    path = STORED / "format2" / "others.pickle"
    code = f"import pickle; assert len(pickle.load(open({str(path)!r}, 'rb'))) == 6"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=STORED.parents[1])
