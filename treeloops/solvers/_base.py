"""What the driver asks of a solver."""

import abc
import dataclasses
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax.tree_util as jtu
import optimistix as optx
from jaxtyping import ArrayLike, Int

from .._arguments.records import Record
from .._arguments.trees import is_array
from .._frontend.vectors import Real, Vector
from .._jax import Array, Flag, Size
from ._problem import AbstractProblem, FunctionWithAux

_Problem = TypeVar("_Problem", bound=AbstractProblem)
_State = TypeVar("_State")


@dataclasses.dataclass(frozen=True)
class Request:
    """The static arguments of a solve."""

    # Of the public function.
    name: str
    has_aux: bool
    max_steps: Size | None
    throw: bool
    history: bool
    progress: bool
    keep_state: bool = False
    batch_size: int | None = None


class Status(Record):
    """How far a solve has got."""

    # What `max_steps` limits.
    steps: Int[Array, ""]
    # Each of these gets an entry in the history.
    iterations: Int[Array, ""]
    # What that entry, and the progress bar, show.
    figures: dict[str, Real]


def with_arrays(aux: Any, arrays: list[Array]) -> Any:
    rest = iter(arrays)
    return jtu.tree_map(lambda x: next(rest) if is_array(x) else x, aux)


class Prelude(abc.ABC, Generic[_State]):
    """A solve's first steps, if they can run on a smaller state than the rest."""

    steps: int

    @abc.abstractmethod
    def enter(self, state: _State) -> _State:
        """The smaller one. Past the prelude, it gives the solution, and cannot go on."""

    @abc.abstractmethod
    def leave(self, small: _State, saved: _State | None) -> _State:
        """The whole state, after steps that led to `small` from the start or from `saved`."""


class AbstractSolver(eqx.Module, Generic[_Problem, _State]):
    """A solver whose state holds its iterate and `aux`, so that the driver carries only that.

    The first three methods have Optimistix's signatures. `fn` is the problem, and `y` the start.
    """

    @abc.abstractmethod
    def init(
        self,
        fn: FunctionWithAux,
        y: Any,
        args: None,
        options: dict,
        f_struct: object,
        aux_struct: list,
        tags: frozenset,
    ) -> _State: ...

    @abc.abstractmethod
    def step(
        self, fn: FunctionWithAux, y: Any, args: None, options: dict, state: _State, tags: frozenset
    ) -> tuple[object, _State, object]: ...

    @abc.abstractmethod
    def terminate(
        self, fn: FunctionWithAux, y: Any, args: None, options: dict, state: _State, tags: frozenset
    ) -> tuple[Flag, optx.RESULTS]: ...

    @abc.abstractmethod
    def _idles(self) -> bool:
        """Whether a step after the end changes nothing.

        Then all lanes of a `vmap` step until the last is done, which spares selecting states.
        """

    @abc.abstractmethod
    def _check(
        self, request: Request, options: dict | None, bounded: bool, adjoint: object
    ) -> None:
        """Raises if it cannot do what is asked."""

    @abc.abstractmethod
    def _status(self, state: _State) -> Status: ...

    @abc.abstractmethod
    def _solution(
        self, problem: _Problem, y0: Any, options: dict, state: _State, request: Request
    ) -> optx.Solution:
        """The solution, whose `aux` is a list of arrays."""

    @abc.abstractmethod
    def _tolerances(self) -> dict[str, ArrayLike | None]: ...

    @abc.abstractmethod
    def _reopened(self, problem: _Problem, state: _State) -> _State:
        """`state`, ready to go on under other tolerances than those that it was run with."""

    def _prelude(self, state: _State) -> Prelude[_State] | None:
        return None

    def _held(self, problem: _Problem, state: _State) -> tuple[Vector, Vector]:
        """Where a bound holds the solution, and the way down. With no bounds, both are empty."""
        return [], []


class AbstractSplitSolver(AbstractSolver[_Problem, _State]):
    """Most of its steps need only a part of `step`, which the driver runs in a loop of its own."""

    @abc.abstractmethod
    def _advance(self, problem: _Problem, y0: Any, state: _State) -> _State:
        """That part."""

    @abc.abstractmethod
    def _waits(self, state: _State) -> Flag | None:
        """Whether it needs the rest before it can advance, or `None` if it never does."""

    def _attend(self, problem: _Problem, state: _State) -> _State | None:
        """The rest of the last step; or `None`, for whole steps until it no longer waits."""
        return None
