"""A user's carry, beside a counter that the loop keeps for itself."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.tree_util as jtu

from .._arguments.types import Scalar


@dataclasses.dataclass(frozen=True)
class _Key:
    text: str

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Counted:
    """A limit that is traced goes in the carry and the condition, where any adjoint sees it."""

    count: Scalar
    carry: Any

    def undone(self, inverse: Callable[[Scalar, Any], Any]) -> "Counted":
        """The one before, given a function of the count then and the carry now."""
        return Counted(self.count - 1, inverse(self.count - 1, self.carry))


# With no key of its own, the carry's leaves keep their names in errors and in `explain`.
jtu.register_pytree_with_keys(
    Counted,
    lambda x: (((_Key("'s counter"), x.count), (_Key(""), x.carry)), None),
    lambda _, children: Counted(*children),
)
