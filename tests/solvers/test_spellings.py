"""`bounds` and `y0` as people type them."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import Bounds

import treeloops as tl
from treeloops.solvers.problems.bounds import bounds_of_leaves
from treeloops.solvers.problems.start import as_floats

from ..helpers import assert_close

INF = np.inf


def entries(bounds, y0):
    """The lower bound of every entry, and the upper bound of every entry."""
    start = as_floats(y0)
    leaves = jax.tree.leaves(start)
    return [
        np.concatenate(
            [np.broadcast_to(b, np.shape(y)).ravel() for b, y in zip(side, leaves)]
        ).tolist()
        for side in bounds_of_leaves(bounds, y0, start)
    ]


class Three(NamedTuple):
    a: float
    b: float
    c: float


PAIRS = [(0, 1), (None, 2), (-3, None)]
LOWER, UPPER = [0, -INF, -3], [1, 2, INF]
BY_NAME = dict(zip("abc", PAIRS))
SERIES = pd.Series([0.0, 0, 0], index=list("abc"))


@pytest.mark.parametrize("y0", [np.zeros(3), [0, 0.0, 0], (0, 0, 0), Three(0.0, 0.0, 0.0), SERIES])
@pytest.mark.parametrize(
    "bounds",
    [
        PAIRS,
        tuple(PAIRS),
        list(map(list, PAIRS)),
        np.array(PAIRS),
        np.c_[LOWER, UPPER],
        jnp.array([LOWER, UPPER]),
        (LOWER, UPPER),
        (np.array(LOWER), tuple(UPPER)),
        Bounds(LOWER, UPPER),
    ],
)
def test_bounds_by_position(bounds, y0):
    assert entries(bounds, y0) == [LOWER, UPPER]


@pytest.mark.parametrize("y0", [dict.fromkeys("abc", 0.0), Three(0.0, 0.0, 0.0), SERIES])
@pytest.mark.parametrize("bounds", [BY_NAME, ({"c": -3, "a": 0}, {"b": 2, "a": 1})])
def test_bounds_by_name(bounds, y0):
    assert entries(bounds, y0) == [LOWER, UPPER]


def test_other_spellings_of_bounds():
    backwards = pd.Series(LOWER, index=list("abc"))[::-1]
    assert entries((backwards, None), SERIES) == [LOWER, [INF] * 3]
    assert entries(Bounds(0, 1), 0.5) == entries([(0, 1)], np.zeros(1)) == [[0], [1]]
    nested = {"w": np.zeros(3), "inner": {"x": 0.0, "y": 0.0}}
    expected = [[-INF, 5, *LOWER], [INF, 6, *UPPER]]
    assert entries({"w": PAIRS, "inner": {"y": (5, 6)}}, nested) == expected
    layer = eqx.nn.Linear(1, 1, key=jax.random.key(0))
    assert entries({"bias": (0, None)}, layer) == [[-INF, 0], [INF, INF]]
    for y0 in (np.zeros(2), [0.0, 0.0], (0.0, 0.0)):
        for bounds in (([0, 0], [1, 2]), (np.zeros(2), np.array([1, 2])), Bounds(0, [1, 2])):
            assert entries(bounds, y0) == [[0, 0], [1, 2]]


@pytest.mark.parametrize("y0", [np.zeros(2), [0.0, 0.0], (0.0, 0.0)])
@pytest.mark.parametrize(
    "bounds",
    [((0, 1), (2, 3)), [(0, 1), (2, 3)], [[0, 1], [2, 3]], np.array([[0, 1], [2, 3]])],
)
def test_bad_bounds_with_two_readings_show_both(bounds, y0):
    with pytest.raises(TypeError, match=r"\(\[0, 2\], \[1, 3\]\).*\(\[0, 1\], \[2, 3\]\)"):
        entries(bounds, y0)


@pytest.mark.parametrize(
    "bounds, y0, message",
    [
        (((0, None), (0, None)), np.zeros(2), r"\(\[0, 0\], \[None, None\]\)"),
        ([(0, 1), (2, 3)], (np.zeros(3), np.zeros(4)), "two ways"),
        ({"d": (0, 1)}, dict.fromkeys("abc", 0.0), r"'d'.*\['a', 'b', 'c'\]"),
        (({"d": 0}, None), SERIES, "'d'"),
        ({"a": 0}, {"a": 0.0}, r"`y0\['a'\]` must be a pair"),
        (PAIRS, np.zeros(4), "pair for each entry"),
        (([0, 0], None), [0.0, 0.0, 0.0], "not a PyTree prefix"),
    ],
)
def test_bad_bounds(bounds, y0, message):
    with pytest.raises((TypeError, ValueError), match=message):
        entries(bounds, y0)


def distance(y, target):
    return jnp.sum((jnp.asarray(y) - target) ** 2)


@pytest.mark.heavy
def test_traced_pairs_have_derivatives():
    solve = lambda top: (
        tl.minimise(distance, tl.LBFGS(), [0, 0, 0], 9.0, bounds=[(0, top), *PAIRS[1:]]).value
    )
    assert_close(jax.jvp(solve, (4.0,), (1.0,)), ([4.0, 2.0, 9.0], [1.0, 0.0, 0.0]))


@pytest.mark.parametrize(
    "y0", [[-1.2, 1], np.array([-1, 1]), pd.Series([-1, 1], index=["a", "b"]), (-1, np.int64(1))]
)
@pytest.mark.slow_after(2)
@pytest.mark.heavy
def test_integers_that_can_only_be_starts_are_solved_for(y0):
    target = np.array([0.5, 2.5])
    assert_close(np.asarray(tl.minimise(distance, tl.LBFGS(), y0, target).value), target)


def test_which_integers_are_converted():
    kinds = lambda y0: "".join(np.asarray(x).dtype.kind for x in jax.tree.leaves(as_floats(y0)))
    assert kinds(0) == "f" and kinds({"a": 1, "b": jnp.arange(2)}) == kinds([[1], [2.0]]) == "ff"
    assert kinds({"flag": True, "w": [1, 2.0], "x": SERIES}) == "bfff"


@pytest.mark.parametrize("solve", [(tl.minimise, tl.LBFGS()), (tl.fixed_point, tl.Anderson())])
@pytest.mark.parametrize(
    "y0, name",
    [
        ({"a": np.int64(5), "b": 0.0}, r"y0\['a'\]"),
        (Three(0.0, 1, 0.0), r"y0\.b"),
        ([jnp.ones(2), jnp.arange(2)], r"y0\[1\]"),
        ({"shape": (2, 3), "w": 0.0}, r"y0\['shape'\]\[0\]"),
    ],
)
def test_bad_integer_beside_floats(solve, y0, name):
    with pytest.raises(TypeError, match=f"`{name}` is an integer.*make it a float.*`args`"):
        solve[0](lambda y, _: y, solve[1], y0)


def test_a_bound_that_excludes_zero_does_not_round_to_zero():
    tiny, y0 = np.finfo("f4").tiny, np.ones(2, "f4")
    assert entries(([1e-50, -1], [1, -1e-50]), y0) == [[tiny, -1], [1, -tiny]]
