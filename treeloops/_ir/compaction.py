"""Rebuilds a batched program for a smaller batch, so that finished lanes can be left out.

A *program* is a traced loop, and a *lane* is one element of a `vmap`'s batch. A batched program
runs all its lanes at every step. Its `Compaction` is a recipe for a *compacted variant*, which is
the same program on a smaller *group* of lanes. `vmap` starts the recipe, and `Program.transform`
adds each later pass to it. The recipe is followed only when a variant is asked for, so unused batch
sizes are never traced.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Generic, TypeVar

from .. import _jax
from .._jax import Flag, Index, batching
from .._memory.widths import Widths

_Program = TypeVar("_Program")


@dataclasses.dataclass(frozen=True, eq=False)
class Compaction(Generic[_Program]):
    """The recipe for the compacted variants of one program, and the group size chosen for it."""

    # The sizes of the `vmap`s whose lanes can be regrouped, innermost first.
    sizes: tuple[int, ...]
    # How many lanes to run at a time. It is `None` while the lanes are too few for groups to pay,
    # which a further `vmap` may change.
    widths: Widths | None
    # The estimated seconds for one step of a single lane.
    alone: float
    # Builds the variant for a given number of lanes, or returns the reason why there is none.
    at: Callable[[int], _Program | str]

    @property
    def lanes(self) -> int:
        """The number of lanes that can be regrouped, over all the `vmap`s."""
        return math.prod(self.sizes)

    @property
    def starts_in_groups(self) -> bool:
        """Whether groups run from the first step, so that the whole batch takes no step."""
        return self.widths is not None and self.widths.few >= self.lanes

    def then(self, change: Callable[[_Program], _Program | str]) -> "Compaction[_Program]":
        """Returns a recipe that follows this one and then applies `change`.

        `change` may return a reason in place of a program. It outlives the current trace, so it
        must hold no tracer.
        """
        before = self.at

        @functools.cache
        def at(width: int) -> _Program | str:
            variant = before(width)
            return variant if isinstance(variant, str) else change(variant)

        return dataclasses.replace(self, at=at)


in_group_p = _jax.new_primitive("in_group")


def in_group(count: Index) -> Flag:
    """Whether the step that asks is being run for only a group of the batch's lanes.

    The flag is false, unless the engine replaces the equation when it builds the step for a group.
    `count` is an integer of the step, whose value is ignored. It ties the equation to the step, and
    gives the flag its shape.
    """
    return in_group_p.bind(count)


in_group_p.def_abstract_eval(lambda count: count.update(dtype=bool, weak_type=False))
_jax.lower_with(in_group_p, lambda count: count != count)
_jax.define_no_derivative(in_group_p)
batching.defvectorized(in_group_p)
