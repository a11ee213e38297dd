"""The operands and the results of a program, arranged by loop variable.

A *program* is a traced loop over a flat list of loop variables, each of which is known by its
position in that list. JAX gives a rule flat lists with one item for each operand or result: arrays,
tangents, batch axes or flags. `Program.operands` and `Program.results` sort such a list into the
records here, so that a rule need not count positions.

A *checkpoint* is a stored copy of some variables at one step, and a *slot* is the memory for one.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from .._memory.plans import AbstractCheckpointPlan

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Checkpointed:
    """Says which `variables` have checkpoints among a program's operands or results.

    `plan` gives the number and the spacing of those checkpoints.
    """

    plan: AbstractCheckpointPlan
    variables: tuple[int, ...]

    def following(self, sources: Sequence[int]) -> "Checkpointed":
        """Renumbers the variables: new variable `j` is checkpointed if old `sources[j]` was."""
        return Checkpointed(self.plan, positions(self.variables, sources))

    def without(self, variables: Iterable[int]) -> "Checkpointed | None":
        """Leaves out `variables`, and returns `None` if no variable remains.

        The remaining checkpoints are still of use. A forward pass that recomputes the missing
        variables resets the others from their checkpoints, and so stays on the first pass's path.
        """
        rest = tuple(sorted(set(self.variables).difference(variables)))
        return Checkpointed(self.plan, rest) if rest else None


def positions(chosen: Iterable[int], sources: Sequence[int]) -> tuple[int, ...]:
    """Returns the positions in `sources` that hold one of `chosen`."""
    chosen = set(chosen)
    return tuple(j for j, i in enumerate(sources) if i in chosen)


def replaced(values: Sequence[T], changes: Mapping[int, T]) -> list[T]:
    """Returns a copy of `values`, with `changes[i]` at each position `i` that `changes` has."""
    return [changes.get(i, x) for i, x in enumerate(values)]


def _renumbered(items: Mapping[int, T], places: Mapping[int, int]) -> dict[int, T]:
    """Changes each key `i` to `places[i]`, and drops the keys that `places` lacks."""
    return {places[i]: x for i, x in items.items() if i in places}


@dataclasses.dataclass(frozen=True)
class Checkpoints(Generic[T]):
    """One item for each array that makes up a program's checkpoints."""

    # Maps each checkpointed variable to its stack, which is an array with one row for each slot.
    stacks: Mapping[int, T]
    # A packed `Schedule`, which says what step each slot holds.
    schedule: T

    def renumbered(self, places: Mapping[int, int]) -> "Checkpoints[T]":
        """Keeps the stack of each variable `i` in `places`, under the new number `places[i]`."""
        return Checkpoints(_renumbered(self.stacks, places), self.schedule)

    def updated(self, stacks: Mapping[int, T]) -> "Checkpoints[T]":
        """Returns these checkpoints, with `stacks` added or put in place of the old stacks."""
        return Checkpoints({**self.stacks, **stacks}, self.schedule)


@dataclasses.dataclass(frozen=True)
class Operands(Generic[T]):
    """One item for each operand of a program."""

    # The initial value of every variable. A cotangent runs backward, and so starts at the last
    # step.
    initial: list[T]
    checkpoints: Checkpoints[T] | None = None

    def pick(self, kept: Sequence[int]) -> "Operands[T]":
        """Returns the operands for a program that has only the variables `kept`, in that order."""
        places = {i: j for j, i in enumerate(kept)}
        checkpoints = self.checkpoints and self.checkpoints.renumbered(places)
        return Operands([self.initial[i] for i in kept], checkpoints)

    def extended(self, more: Sequence[T]) -> "Operands[T]":
        """Returns these operands, followed by the initial values `more` of new variables."""
        return Operands([*self.initial, *more], self.checkpoints)


@dataclasses.dataclass(frozen=True)
class Results(Generic[T]):
    """One item for each result of a program."""

    # Maps each variable that is an output to its final value.
    finals: Mapping[int, T]
    checkpoints: Checkpoints[T] | None = None

    def renumbered(self, places: Mapping[int, int]) -> "Results[T]":
        """Keeps the results of each variable `i` in `places`, under the new number `places[i]`."""
        checkpoints = self.checkpoints and self.checkpoints.renumbered(places)
        return Results(_renumbered(self.finals, places), checkpoints)

    def pick(self, kept: Sequence[int]) -> "Results[T]":
        """Returns the results for a program that has only the variables `kept`, in that order."""
        return self.renumbered({i: j for j, i in enumerate(kept)})

    def spread(self, kept: Sequence[int]) -> "Results[T]":
        """Undoes the renumbering of `pick`: variable `j` becomes variable `kept[j]`."""
        return self.renumbered(dict(enumerate(kept)))

    def updated(self, other: "Results[T]") -> "Results[T]":
        """Returns these results, with the finals and stacks of `other` in place of their own.

        Both must describe the same run of a loop, so the schedule stays. These results also decide
        whether there are checkpoints: if they have none, those of `other` are ignored.
        """
        checkpoints = self.checkpoints
        if checkpoints and other.checkpoints:
            checkpoints = checkpoints.updated(other.checkpoints.stacks)
        return Results({**self.finals, **other.finals}, checkpoints)
