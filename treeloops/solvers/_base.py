"""The interface between the driver and a solver.

A solver is five methods on a state of its own. The driver carries that state through a loop, and
knows nothing else of the method or of the kind of problem.
"""

import abc
import dataclasses
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import equinox as eqx
import optimistix as optx
from jaxtyping import ArrayLike, Bool, Int

from .._arguments.checks import checked_batch_size, optional_int
from .._frontend.vectors import Real, Vector
from .._jax import Array, Size
from .problems.base import AbstractProblem

Problem = TypeVar("Problem", bound=AbstractProblem)
State = TypeVar("State")


@dataclasses.dataclass(frozen=True)
class Request:
    """The static arguments of a solve."""

    has_aux: bool
    max_steps: Size | None
    throw: bool
    history: bool
    # The label of the progress bar, or `None` for no bar.
    progress: str | None
    keep_state: bool
    batch_size: int | None

    @staticmethod
    def of(function: str, max_steps: object, batch_size: object, *flags: object) -> "Request":
        """Checks the arguments of a public `function`. `flags` are the other five, in order."""
        has_aux, throw, history, progress, keep_state = map(bool, flags)
        limit, label = optional_int("max_steps", max_steps, 0), function if progress else None
        size = checked_batch_size(batch_size)
        return Request(has_aux, limit, throw, history, label, keep_state, size)


class Status(NamedTuple):
    """How far a solve has got."""

    done: Bool[Array, ""]
    # The number of calls of `_step`, which is what `max_steps` limits.
    steps: Int[Array, ""]
    # The number of steps that moved the iterate. Each gets an entry in the history.
    iterations: Int[Array, ""]
    # The numbers that the history and the progress bar show.
    figures: dict[str, Real]


class Outcome(NamedTuple):
    """The end of a solve."""

    # The `aux` of this solution is a list of arrays.
    solution: optx.Solution
    # For each entry that a bound holds, -1 if that is the lower bound and 1 if it is the upper. The
    # other entries are 0. A problem with no bounds has `None`.
    held: Vector | None = None


class AbstractSolver(eqx.Module, Generic[Problem, State]):
    """A solver, as the driver runs it. Its state holds the iterate and `aux`.

    In each method, `y0` is the start, as a PyTree with only the leaves that are solved for.
    """

    # Whether a step after the end changes nothing. All lanes of a `vmap` can then step until the
    # last is done, with no selecting between old and new states.
    _IDLES: ClassVar[bool] = True
    # The names of the fields that hold tolerances.
    _TOLERANCES: ClassVar[tuple[str, ...]] = ("rtol", "atol")

    @abc.abstractmethod
    def _start(self, problem: Problem, y0: Any, options: dict) -> State:
        """Checks the options, and returns the state before the first evaluation."""

    @abc.abstractmethod
    def _step(self, problem: Problem, y0: Any, options: dict, state: State) -> State:
        """Returns the state after one more step."""

    @abc.abstractmethod
    def _status(self, state: State) -> Status:
        """Reads the progress of the solve from its state."""

    @abc.abstractmethod
    def _finish(self, problem: Problem, y0: Any, options: dict, state: State) -> Outcome:
        """Returns the solution, whether the solve has ended or was cut short."""

    @abc.abstractmethod
    def _reopen(self, state: State) -> State:
        """Returns a saved state, made ready to go on under other tolerances."""


def tolerances_of(solver: AbstractSolver) -> dict[str, ArrayLike | None]:
    """Returns the solver's tolerances by name, with `None` for one that was not given."""
    values = {name: getattr(solver, name) for name in solver._TOLERANCES}
    return {name: x if isinstance(x, ArrayLike) else None for name, x in values.items()}
