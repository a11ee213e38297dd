"""A batched program's way to fewer lanes.

The program itself runs all its lanes at every step, and is what the rules transform. Beside it
goes a recipe for the same program on a few lanes, to which each rule adds what it has just done.
Only the engine follows the recipe. A pass that does not know of it drops it, which costs time and
never changes a result.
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
class Narrowing(Generic[_Program]):
    # The sizes of the `vmap`s whose lanes can be regrouped, innermost first.
    sizes: tuple[int, ...]
    # `None` if that does not pay, unless a further `vmap` adds lanes.
    widths: Widths | None
    # The estimated seconds of a step of one lane alone.
    alone: float
    # The program for so many of those lanes, with the same variables; `None` if there is none.
    at: Callable[[int], _Program | None]

    @property
    def lanes(self) -> int:
        return math.prod(self.sizes)

    def then(self, change: Callable[[_Program], _Program | None]) -> "Narrowing[_Program]":
        """`change` is kept until the program runs, so it must not close over any array."""
        at = self.at
        return dataclasses.replace(self, at=functools.cache(lambda n: (x := at(n)) and change(x)))


in_group_p = _jax.new_primitive("in_group")


def in_group(count: Index) -> Flag:
    """Whether the step that asks is being run for only some lanes. `count` is any of its values."""
    return in_group_p.bind(count)


in_group_p.def_abstract_eval(lambda count: count.update(dtype=bool, weak_type=False))
_jax.lower_with(in_group_p, lambda count: count != count)
_jax.define_no_derivative(in_group_p)
batching.defvectorized(in_group_p)
