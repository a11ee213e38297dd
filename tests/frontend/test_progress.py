import jax
import jax.numpy as jnp
import optimistix as optx
import pytest

import treeloops as tl
from treeloops._frontend import progress as _progress

from ..helpers import loop, repeat, tight


def bars(capsys):
    """The last state of each bar that was shown."""
    jax.effects_barrier()
    assert not _progress._open
    return [line.split("\r")[-1] for line in capsys.readouterr().err.split("\n") if line]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f(1.0, 37),
        lambda f: jax.jit(jax.grad(f))(1.0, 37),
        lambda f: jax.vmap(jax.grad(f), (None, 0))(1.0, jnp.array([0, 37, 5])),
        lambda f: jax.grad(lambda x: jax.vmap(f, (None, 0))(x, jnp.array([37, 5])).sum())(1.0),
    ],
)
@pytest.mark.slow_after(2)
def test_one_bar_counts_the_real_steps(transform, capsys):
    transform(lambda x, n: repeat(loop(tight(), 500, progress=True), n, jnp.sin, x))
    (bar,) = bars(capsys)
    assert "37/500" in bar


def test_the_other_loops(capsys):
    step = lambda i, _=None: (i + 1, i)
    tl.scan(step, 0, length=900, progress=True)
    tl.scan_while(lambda i: i < 4, step, 0, length=9, progress=True)
    tl.collect_while(lambda i: i < 100, step, 0, progress=True)
    first, second, third = bars(capsys)
    assert "900/900" in first and "4/9" in second and "100step" in third


@pytest.fixture
def histories(monkeypatch):
    """The counts that each bar shows, in the order in which the bars are made."""
    made = []

    class Bar(_progress.tqdm):
        def __init__(self, **options):
            super().__init__(**options)
            made.append([])
            self.history = made[-1]

        def update(self, n):
            super().update(n)
            self.history.append(self.n)

    monkeypatch.setattr(_progress, "tqdm", Bar)
    return made


def test_nested_loops_with_one_bound_have_their_own_bars(histories):
    run = loop(max_steps=9, progress=True)
    repeat(run, 3, lambda x: repeat(run, 2, jnp.sin, x), 1.0).block_until_ready()
    jax.effects_barrier()
    assert sorted(histories) == [[1, 2, 2]] * 3 + [[1, 2, 3, 3]] and not _progress._open


def test_runs_that_overlap_have_their_own_bars(histories):
    progress = _progress.Progress("loop", 9)
    # As from two threads, of which the second overtakes the first.
    for count, final in [(1, 0), (2, 0), (1, 0), (2, 0), (3, 0), (3, 1), (3, 0), (4, 0), (4, 1)]:
        progress._show(count, {}, bool(final))
    assert histories == [[1, 2, 3, 4, 4], [1, 2, 3, 3]] and not _progress._open


def test_updates_are_throttled(monkeypatch):
    counts = []
    show = lambda _, count, *args, **kwargs: counts.append(int(count))
    monkeypatch.setattr(_progress.Progress, "_show", show)
    repeat(loop(max_steps=None, progress=True), 100_000, jnp.sin, 1.0).block_until_ready()
    jax.effects_barrier()
    assert 20 < len(counts) < 150 and counts == sorted(counts) and counts[-1] == 100_000


@pytest.mark.slow
def test_the_solver_shows_the_loss_and_the_gradient(capsys, relaxed):
    fn = lambda y, a: jnp.cosh(y - a) + 1
    solve = lambda a, solver: tl.minimise(fn, solver, 0.0, a, progress=True).value
    jax.jit(jax.vmap(jax.grad(lambda a: solve(a, tl.LBFGS()))))(jnp.array([1.0, 2.0]))
    (bar,) = bars(capsys)
    assert "loss=2" in bar and "grad_norm=" in bar
    solve(1.0, optx.BFGS(1e-6, 1e-6))
    assert len(bars(capsys)) == 1


@pytest.mark.heavy
def test_no_progress_adds_nothing():
    def program(progress):
        solve = lambda x: tl.minimise(
            lambda y, _: y**2, tl.LBFGS(), x, throw=False, progress=progress
        )
        fn = lambda x: solve(repeat(loop(progress=progress), 3, jnp.sin, x)).value
        return str(jax.make_jaxpr(fn)(1.0))

    assert "callback" in program(True) and "callback" not in program(False)
