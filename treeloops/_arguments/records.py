"""The base class for the states that the package's own loops carry.

Such a state must be a PyTree. Named fields make it easier to read and to update than a tuple.
"""

import dataclasses
from typing import TypeVar

import equinox as eqx

_Self = TypeVar("_Self", bound="Record")


class Record(eqx.Module):
    """A PyTree with named, typed fields."""

    def replace(self: _Self, **changes: object) -> _Self:
        """Returns a copy in which the given fields have new values."""
        return dataclasses.replace(self, **changes)
