"""Lets our solvers run in Optimistix's functions, such as `optimistix.minimise`.

Optimistix drives a solver by `init`, `step`, `terminate` and `postprocess`. The base class here
writes those four once, in terms of the five methods that our own driver calls.

Optimistix's wrappers, such as `BestSoFarMinimiser`, take the `aux` of a step to belong to the `y`
that went in, while ours belongs to the `y` that comes out. So inside a wrapper, a step reports the
`aux` of the step before, and the solve ends one idle step later, once the wrapper has seen the last
point.
"""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import jax.tree_util as jtu
import optimistix as optx

from .._arguments.trees import is_array
from .._arguments.types import RealScalar
from .._frontend.vectors import choose, to_vector
from .._jax import Array, Flag
from ._base import AbstractSolver, Problem, State
from ._reasons import as_result
from ._tolerances import checked_tolerance
from .problems.base import FunctionWithAux


def _is_wrapped(fn: FunctionWithAux) -> bool:
    """Whether a wrapper is calling. Wrappers add to `aux` by a partial application of `fn`."""
    return isinstance(fn, eqx.Partial)


def solution_of(y: Any, aux: list[Array], state: Any, figures: dict[str, Array]) -> optx.Solution:
    """Returns the solution at `y` of one of our solvers, with the counts of its `state`."""
    counts = {
        "num_steps": state.evaluations,
        "num_evaluations": state.evaluations,
        "num_iterations": state.iterations,
    }
    stats = counts | figures | {"stop_reason": state.reason}
    return optx.Solution(y, as_result(state.reason), aux, stats, None)


class AbstractOwnSolver(AbstractSolver[Problem, State]):
    """One of treeloops' own solvers.

    Its state has the fields `evaluations`, `iterations`, `done` and `reason`, and a `current` point
    with the field `aux`.
    """

    @abc.abstractmethod
    def _pose(self, fn: FunctionWithAux, y: Any, args: Any, options: dict) -> Problem:
        """Returns the problem that one of Optimistix's functions means by `fn` and `args`."""

    @abc.abstractmethod
    def _iterate(self, like: Any, state: State) -> Any:
        """Returns the current point, as a PyTree like `like`."""

    def init(
        self,
        fn: FunctionWithAux,
        y: Any,
        args: Any,
        options: dict,
        f_struct: object,
        aux_struct: object,
        tags: frozenset,
    ) -> State:
        return self._start(self._pose(fn, y, args, options), y, options)

    def step(
        self, fn: FunctionWithAux, y: Any, args: Any, options: dict, state: Any, tags: frozenset
    ) -> tuple[Any, State, Any]:
        problem = self._pose(fn, y, args, options)
        new: Any = self._step(problem, y, options, state)
        aux = new.current.aux
        if _is_wrapped(fn):
            aux = choose(state.evaluations == 0, aux, state.current.aux)
        return self._iterate(y, new), new, problem.aux.fill(aux)

    def terminate(
        self, fn: FunctionWithAux, y: Any, args: Any, options: dict, state: Any, tags: frozenset
    ) -> tuple[Flag, optx.RESULTS]:
        done = state.done
        if _is_wrapped(fn):
            for seen, last in zip(to_vector(y), to_vector(self._iterate(y, state))):
                done &= jnp.array_equal(seen, last, equal_nan=True)
        return done, optx.RESULTS.where(done, as_result(state.reason), optx.RESULTS.successful)

    def postprocess(
        self,
        fn: FunctionWithAux,
        y: Any,
        aux: Any,
        args: Any,
        options: dict,
        state: State,
        tags: frozenset,
        result: optx.RESULTS,
    ) -> tuple[Any, Any, dict]:
        sol = self._finish(self._pose(fn, y, args, options), y, options, state).solution
        arrays = iter(sol.aux)
        aux = jtu.tree_map(lambda x: next(arrays) if is_array(x) else x, aux)
        # Optimistix counts its own steps.
        return sol.value, aux, {k: v for k, v in sol.stats.items() if k != "num_steps"}


class AbstractPlainSolver(AbstractOwnSolver[Problem, State]):
    """One of our solvers whose only settings are its two tolerances."""

    # These are arrays or `None`, but Optimistix declares them to be floats.
    rtol: Any
    atol: Any

    def __init__(self, rtol: RealScalar | None = None, atol: RealScalar | None = None) -> None:
        self.rtol = checked_tolerance("rtol", rtol)
        self.atol = checked_tolerance("atol", atol)

    @property
    def norm(self) -> Callable[[Any], Array]:
        return optx.max_norm
