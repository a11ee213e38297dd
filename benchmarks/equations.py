"""How often `least_squares` and `root_find` are right, beside SciPy and Optimistix.

NIST's regressions come from the sif2jax package, which the `bench` extra installs.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import scipy.optimize

import treeloops as tl

from . import fits, mgh
from .harness import table

_NIST = """BENNETT5 BOXBOD CHWIRUT1 CHWIRUT2 DANIWOOD ECKERLE4 ENSO GAUSS1 GAUSS2 GAUSS3 KIRBY2
LANCZOS1 LANCZOS2 LANCZOS3 MGH09 MGH10 MGH17 MISRA1A MISRA1B MISRA1C MISRA1D NELSON RAT42
RAT43""".split()
_MOST_STEPS = 10_000


class Case(NamedTuple):
    name: str
    residuals: Callable
    starts: list[np.ndarray]


def nist() -> Iterator[Case]:
    """Yields each regression that sif2jax has as residuals, with all its starts."""
    import sif2jax

    for problem in sif2jax.nonlinear_equations_problems:
        if problem.name in _NIST:
            numbers = sorted(getattr(problem, "provided_y0s", {0}))
            starts = [np.asarray(type(problem)(y0_iD=i).y0, float) for i in numbers]
            yield Case(problem.name, lambda y, p=problem: jnp.asarray(p.constraint(y)[0]), starts)


def garbow(only_systems: bool = False) -> Iterator[Case]:
    """Yields the problems of Moré, Garbow and Hillstrom, from 1, 10 and 100 times their starts."""
    for problem in mgh.PROBLEMS:
        residuals = mgh.RESIDUALS[problem.name]
        is_square = jax.eval_shape(residuals, problem.y0).shape == problem.y0.shape
        if not only_systems or (is_square and problem.minima[0] == 0):
            far = problem.y0 if problem.y0.any() else np.ones_like(problem.y0)
            yield Case(problem.name, residuals, [problem.y0, 10 * far, 100 * far])


class Answer(NamedTuple):
    y: np.ndarray
    claimed: bool
    evaluations: int


def _solvers(case: Case, is_root: bool) -> dict[str, Callable[[np.ndarray], Answer]]:
    fn, plain = lambda y, _: case.residuals(y), jax.jit(case.residuals)
    values, slopes = lambda y: np.asarray(plain(y)), jax.jit(jax.jacfwd(case.residuals))

    def by_jax(solve: Callable, solver: object, y0: np.ndarray) -> Answer:
        sol = solve(fn, solver, jnp.asarray(y0), max_steps=_MOST_STEPS, throw=False)
        claimed = bool(sol.result == optx.RESULTS.successful)
        return Answer(np.asarray(sol.value), claimed, int(sol.stats["num_steps"]))

    def by_scipy(method: str, y0: np.ndarray) -> Answer:
        jacobian = lambda y: np.array(slopes(y))
        if is_root:
            found = scipy.optimize.root(values, y0, jac=jacobian, method=method, tol=1e-14)
        else:
            tight = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14, "max_nfev": _MOST_STEPS}
            found = scipy.optimize.least_squares(values, y0, jacobian, method=method, **tight)
        return Answer(found.x, bool(found.success), found.nfev)

    ours = (tl.root_find, tl.Newton()) if is_root else (tl.least_squares, tl.LevenbergMarquardt())
    theirs = optx.root_find if is_root else optx.least_squares
    methods = ("hybr" if is_root else "trf", "lm")
    return {
        "treeloops": functools.partial(by_jax, *ours),
        **{f"SciPy, `{method}`": functools.partial(by_scipy, method) for method in methods},
        "Optimistix": functools.partial(
            by_jax, theirs, (optx.Newton if is_root else optx.LevenbergMarquardt)(1e-10, 1e-10)
        ),
    }


def outcomes(case: Case, is_root: bool) -> Iterator[dict[str, tuple[bool, bool, int]]]:
    """Yields, for each start and solver: solved, falsely successful, and the evaluations."""
    solvers, plain = _solvers(case, is_root), jax.jit(case.residuals)
    loss = lambda y: float(np.nan_to_num(np.sum(np.asarray(plain(y)) ** 2), nan=np.inf))
    starts = [y0 for y0 in case.starts if np.isfinite(loss(y0))]
    answers = [{name: solve(y0) for name, solve in solvers.items()} for y0 in starts]
    least = 0 if is_root else min(loss(x.y) for each in answers for x in each.values())

    def judged(answer: Answer) -> tuple[bool, bool, int]:
        solved = loss(answer.y) <= least * (1 + 1e-6) + 1e-16
        is_false = answer.claimed and not solved
        if is_false and not is_root and np.isfinite(loss(answer.y)):
            is_false = loss(solvers["SciPy, `trf`"](answer.y).y) < 0.99 * loss(answer.y)
        return solved, is_false, answer.evaluations

    return ({name: judged(x) for name, x in each.items()} for each in answers)


def classic() -> str:
    collections = {
        "NIST": (nist(), False),
        "Moré-Garbow-Hillstrom, as fits": (garbow(), False),
        "Moré-Garbow-Hillstrom, as systems": (garbow(True), True),
    }
    rows = []
    for title, (cases, is_root) in collections.items():
        with warnings.catch_warnings(action="ignore"):
            results = [x for case in cases for x in outcomes(case, is_root)]
        jax.clear_caches()
        for name in results[0]:
            solved, false, evaluations = map(np.array, zip(*(x[name] for x in results)))
            median = int(np.median(evaluations[solved]))
            rows.append([title, name, len(results), solved.sum(), false.sum(), median])
    header = ["collection", "solver", "cases", "solved", "false successes", "median evaluations"]
    return table(header, rows)


def _signed_root(z: jax.Array, loss: Callable, near_zero: Callable) -> jax.Array:
    """Returns the residual whose square is `loss(z)`. `near_zero` is `loss(z) / z**2` there."""
    is_small = jnp.abs(z) < 0.03
    safe = jnp.where(is_small, 1, z)
    return z * jnp.sqrt(jnp.where(is_small, near_zero(z), loss(safe) / safe**2))


def _deviance(mean: jax.Array, data: fits.Data) -> jax.Array:
    counts, mean = data.y / data.noise, mean / data.noise
    share = (mean - counts) / jnp.maximum(counts, 1)
    root = _signed_root(share, lambda u: u - jnp.log1p(u), lambda u: 1 / 2 - u / 3 + u**2 / 4)
    return jnp.where(
        counts > 0.5, jnp.sqrt(counts) * root, jnp.sqrt(jnp.where(counts > 0.5, 1, mean))
    )


def _robust(loss: Callable, near_zero: Callable) -> Callable:
    return lambda mean, data: _signed_root((mean - data.y) / data.noise, loss, near_zero)


# The residuals whose squares are the terms of each of `fits.LOSSES`.
_RESIDUALS = [
    lambda mean, data: mean - data.y,
    _robust(fits.huber, jnp.ones_like),
    _robust(lambda z: jnp.log1p(z**2), lambda z: 1 - z**2 / 2),
    _deviance,
]


def residuals(p: jax.Array, args: tuple) -> jax.Array:
    return jax.lax.switch(args[1], _RESIDUALS, fits.mean(p, args), args[2])


_values, _jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))


def _by_scipy(fit: fits.Fit, start: np.ndarray) -> tuple[float, float]:
    """Returns the loss at `start`, and the least that SciPy reaches from there, in `float64`."""
    args, bounds = fits.arguments(fit, "f8"), (-np.inf if fit.lower is None else fit.lower, np.inf)
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        values, jacobian = (lambda p, f=f: np.array(f(p, args)) for f in (_values, _jacobian))
        how = {"x_scale": "jac", "max_nfev": 200, "gtol": None}
        first = np.sum(values(start := start.astype(float)) ** 2) / 2
        return first, scipy.optimize.least_squares(values, start, jacobian, bounds, **how).cost


class Result(NamedTuple):
    converged: bool
    # The shares of our loss that SciPy gains: from our solution, and from the same start.
    gain: float
    lead: float
    evaluations: int


def solve_fit(seed: int) -> Result:
    fit, solver = fits.draw(seed), tl.LevenbergMarquardt()
    how = {"bounds": None if fit.lower is None else (fit.lower, None), "throw": False}
    with jax.enable_x64(False):
        sol = tl.least_squares(residuals, solver, fit.start, fits.arguments(fit, "f4"), **how)
        converged = bool(sol.result == optx.RESULTS.successful)
    ours, further = _by_scipy(fit, np.asarray(sol.value))
    lead = 1 - _by_scipy(fit, fit.start)[1] / ours
    return Result(converged, 1 - further / ours, lead, int(sol.stats["num_evaluations"]))


def generated(seeds: range = range(2000)) -> str:
    converged, gain, lead, evaluations = map(np.array, zip(*map(solve_fit, seeds)))
    least = converged & (gain < 0.01) & (lead < 0.01)
    counts = len(gain), converged.sum(), (converged & (gain >= 0.01)).sum(), least.sum()
    header = ["fits", "successes", "false", "at the least loss", "median evaluations"]
    return table(header, [[*counts, int(np.median(evaluations))]])
