"""The solver on whole collections of problems, judged beside SciPy."""

import jax
import pytest

from benchmarks import mgh, other_problems, robustness

pytestmark = pytest.mark.usefixtures("relaxed")


@pytest.mark.slow
def test_more_garbow_hillstrom():
    standard = robustness.score(robustness.standard(mgh.PROBLEMS))
    assert standard.solved == 35 and standard.ratio <= 1.05
    scaled = robustness.score(robustness.scaled(mgh.PROBLEMS))
    assert scaled.solved >= 95 and standard.false_successes == scaled.false_successes == 0


@pytest.mark.slow
def test_float32():
    with jax.enable_x64(False):
        score = robustness.score(robustness.standard(mgh.PROBLEMS, "float32"))
    assert score.solved >= 32 and score.evaluations <= 10_000 and score.false_successes == 0


@pytest.mark.parametrize(
    "cases",
    [
        lambda: robustness.standard(other_problems.PROBLEMS),
        lambda: robustness.bounded(mgh.PROBLEMS),
    ],
    ids=["other problems", "bounded"],
)
@pytest.mark.slow
def test_beside_scipy(cases):
    score = robustness.score(cases())
    assert not score.missed and score.ratio <= 1.15 and score.false_successes == 0
