"""A user's carry, paired with a counter that the loop keeps for itself.

`fori_loop` and a scan over a Buffer may have a traced number of steps, which cannot be a
`max_steps`. They put a counter in the carry and test it in the condition. Every adjoint, a user's
included, then sees an ordinary loop.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.tree_util as jtu

from .._arguments.types import Scalar


@dataclasses.dataclass(frozen=True)
class _Key:
    """A PyTree key that prints as exactly `text`."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Counted:
    """The carry of a counting loop: the counter, and the user's own carry."""

    count: Scalar
    carry: Any

    def undone(self, inverse: Callable[[Scalar, Any], Any]) -> "Counted":
        """Returns the state one step earlier, for `ReversibleAdjoint`.

        `inverse` maps the earlier count and the current carry to the earlier carry.
        """
        return Counted(self.count - 1, inverse(self.count - 1, self.carry))


# The user's carry gets an empty key, so that its leaves keep their paths in errors and in
# `explain`.
jtu.register_pytree_with_keys(
    Counted,
    lambda x: (((_Key("'s counter"), x.count), (_Key(""), x.carry)), None),
    lambda _, children: Counted(*children),
)
