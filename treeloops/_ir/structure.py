"""The description of a loop that every transformation consumes and produces.

A *program* repeats one traced step over a flat list of *loop variables*, each of which is one array
and is known by its position in the list. The forward variables `x` run from the first step to the
last. The backward variables `y`, if there are any, then run from the last step to the first:

    x[k + 1], y[k] = step(x[k], y[k + 1])

`x[k + 1]` never depends on `y`, and the step is linear in `y`. A user's loop has no `y`; its
gradient is a program whose `y` are cotangents. Differentiating, transposing or batching a program
gives another program, which is why they compose in any order.

A variable is *fixed* if it has the same value at every step, and otherwise is *moving*. A
*checkpoint* is a stored copy of some forward variables at one step. A *lane* is one element of a
`vmap`'s batch.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from .. import _jax
from .._jax import Array, Atom, Aval, Size, Var
from .._jax.graph import Graph, Rule
from .origin import Origin
from .signature import Checkpointed, Checkpoints, Operands, Results
from .variables import LoopVar, Role

T = TypeVar("T")


class Trips(enum.Enum):
    """How many steps a program takes."""

    # The program runs until its step says to stop, or until it reaches its `LIMIT` variable.
    EARLY_EXIT = enum.auto()
    # The program takes exactly `LIMIT` steps, as when it repeats the steps of a forward pass.
    COUNTED = enum.auto()
    # The program takes exactly `max_steps` steps, in every lane.
    FIXED = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AbstractProgram:
    """A loop's step, the variables that the step updates, and when the loop ends.

    This class only answers questions. `Program` adds the ways to derive one program from another.
    """

    # The step takes every variable, and returns the new values of the moving variables.
    step: Graph
    variables: tuple[LoopVar, ...]
    # The variables whose final values are results.
    outputs: tuple[int, ...]
    # The static limit on the number of steps, if the loop has one.
    max_steps: Size | None
    trips: Trips
    origin: Origin
    # The size of each `vmap` that has been applied to the program, innermost first.
    lanes: tuple[Size, ...] = ()
    # The sizes of those `vmap`s that reach a primal variable. A `jacrev` reaches only cotangents,
    # so a backward pass has the same `primal_lanes` as its first pass.
    primal_lanes: tuple[Size, ...] = ()
    # The checkpoints that the program takes, and returns among its results.
    saves: Checkpointed | None = None
    # The checkpoints that the program gets among its operands. They only spare the program a
    # forward pass, so any rule may drop them, and no cotangent flows into them.
    restores: Checkpointed | None = None
    # Whether the program is the linear part of a derivative, with a step in which no equation has
    # both linear and known results.
    separated: bool = False
    # Whether the user's step computes only on small arrays; see `_analysis/small_steps.py`.
    is_small: bool = False

    def __post_init__(self) -> None:
        n = len(self.variables)
        assert (len(self.step.invars), len(self.step.outvars)) == (n, len(self.moving))
        stored = [x.variables for x in (self.saves, self.restores) if x]
        for indices in (self.outputs, *stored):
            assert list(indices) == sorted(set(indices)) and all(0 <= i < n for i in indices)
        assert not any(self.variables[i].backward for indices in stored for i in indices)
        assert not (self.saves and self.has_backward)
        assert self.trips is not Trips.FIXED or self.max_steps is not None
        assert self.variables[self.limit].fixed and len(self.counters) == 3

    def __repr__(self) -> str:
        stored = self.saves or self.restores
        plan, backward = stored and stored.plan, len(self.backward)
        return f"Program(max_steps={self.max_steps}, backward={backward}, plan={plan})"

    def where(self, test: Callable[[LoopVar], bool]) -> list[int]:
        """Returns the positions of the variables for which `test` holds."""
        return [i for i, variable in enumerate(self.variables) if test(variable)]

    def _the(self, role: Role) -> int:
        """Returns the position of the one variable that has `role`."""
        (index,) = (i for i, variable in enumerate(self.variables) if variable.role is role)
        return index

    @functools.cached_property
    def go(self) -> int:
        """The position of the flag that says whether to take another step."""
        return self._the(Role.GO)

    @functools.cached_property
    def count(self) -> int:
        """The position of the number of steps taken so far."""
        return self._the(Role.COUNT)

    @functools.cached_property
    def limit(self) -> int:
        """The position of the most steps to take."""
        return self._the(Role.LIMIT)

    @functools.cached_property
    def counters(self) -> frozenset[int]:
        return frozenset((self.go, self.count, self.limit))

    @functools.cached_property
    def fixed(self) -> list[int]:
        return [i for i, variable in enumerate(self.variables) if variable.fixed]

    @functools.cached_property
    def moving(self) -> list[int]:
        return [i for i, variable in enumerate(self.variables) if not variable.fixed]

    @functools.cached_property
    def backward(self) -> list[int]:
        return [i for i, variable in enumerate(self.variables) if variable.backward]

    @functools.cached_property
    def earlier(self) -> dict[int, int]:
        """Maps each variable that the user's inverse can recover to its `EARLIER` variable.

        Given the state after a step, the step's output for the `EARLIER` variable is the value that
        the recovered variable had before that step.
        """
        undoing = {x.source: i for i, x in enumerate(self.variables) if x.role is Role.EARLIER}
        leaves = self.where(lambda x: x.source in undoing and x.role is not Role.EARLIER)
        return {i: undoing[self.variables[i].source] for i in leaves}

    def can_invert(self, state: Collection[int]) -> bool:
        """Whether `state` has variables, and the user's inverse recovers every one of them."""
        return bool(state) and self.earlier.keys() >= set(state)

    @property
    def has_backward(self) -> bool:
        return bool(self.backward)

    @property
    def is_plain(self) -> bool:
        """Whether the program is no part of a reverse-mode derivative, not even its first pass."""
        derived = self.has_backward or self.saves or self.restores or self.separated
        stores = self.where(lambda x: x.role in (Role.TAPE, Role.PREFIX))
        return not (derived or stores or self.trips is Trips.COUNTED)

    @property
    def num_lanes(self) -> int:
        """The number of lanes over all the `vmap`s. A symbolic size counts as 1."""
        return math.prod(size for size in self.lanes if isinstance(size, int))

    @functools.cached_property
    def avals(self) -> list[Aval]:
        """The type of each variable."""
        return self.step.in_avals

    @functools.cached_property
    def outs(self) -> list[Atom]:
        """The atom of the step that holds each variable's new value: its input, if it is fixed."""
        return self.merge(list[Atom](self.step.invars), self.step.outvars)

    def ins(self, indices: Iterable[int]) -> list[Var]:
        """Returns the inputs of the step that hold the variables `indices`."""
        return [self.step.invars[i] for i in indices]

    def merge(self, values: Sequence[T], moved: Sequence[T]) -> list[T]:
        """Returns `values`, with the items of `moved` in the places of the moving variables."""
        merged = list(values)
        for i, value in zip(self.moving, moved, strict=True):
            merged[i] = value
        return merged

    def apply(self, values: Sequence[Array], rule: Rule | None = None) -> list[Array]:
        """Takes one step, and returns every variable. `rule` may replace equations of the step."""
        return self.merge(values, self.step(*values, rule=rule))

    def stored_types(self, indices: Iterable[int]) -> list[Aval]:
        """Returns the types that the variables `indices` have in one checkpoint."""
        avals = [self.avals[i] for i in indices]
        return list(map(_jax.in_host_memory, avals)) if self.origin.budget.offload else avals

    def operands(self, flat: Iterable[T]) -> Operands[T]:
        """Sorts a flat list, with one item for each operand of the loop primitive, by variable."""
        items = iter(flat)
        return Operands([next(items) for _ in self.variables], _take(self.restores, items))

    def results(self, flat: Iterable[T]) -> Results[T]:
        """Sorts a flat list, with one item for each result of the loop primitive, by variable."""
        items = iter(flat)
        return Results({i: next(items) for i in self.outputs}, _take(self.saves, items))

    def flat_operands(self, operands: Operands[T]) -> list[T]:
        """Undoes `operands`. Checkpoints that `restores` does not name are left out."""
        return [*operands.initial, *_flat(self.restores, operands.checkpoints)]

    def flat_results(self, results: Results[T]) -> list[T]:
        """Undoes `results`. Whatever `outputs` and `saves` do not name is left out."""
        finals = [results.finals[i] for i in self.outputs]
        return finals + _flat(self.saves, results.checkpoints)


def _take(layout: Checkpointed | None, items: Iterator[T]) -> Checkpoints[T] | None:
    """Takes from `items` one stack for each variable of `layout`, and then the schedule."""
    return layout and Checkpoints({i: next(items) for i in layout.variables}, next(items))


def _flat(layout: Checkpointed | None, given: Checkpoints[T] | None) -> list[T]:
    """Returns the stacks of `given` that `layout` names, and then the schedule."""
    if layout is None:
        return []
    assert given is not None
    return [*(given.stacks[i] for i in layout.variables), given.schedule]
