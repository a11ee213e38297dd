"""Stepping inside one of Optimistix's wrappers, such as `BestSoFarMinimiser`.

A wrapper takes the `aux` of a step to be that of the `y` that went in, and ours is that of the `y`
that comes out. So inside a wrapper a step reports the `aux` of the step before, and the solve ends
one idle step later, once the wrapper has seen the last point.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp

from .._frontend.vectors import Vector, from_vector, to_vector
from .._jax import Flag
from ._problem import FunctionWithAux


def is_wrapped(fn: FunctionWithAux) -> bool:
    """The wrappers add to `aux` by a partial application, and Optimistix's functions pass none."""
    return isinstance(fn, eqx.Partial)


def has_reported(fn: FunctionWithAux, y: Any, last: Vector) -> Flag | bool:
    """Whether no wrapper is still to see `last`, after a step from `y`."""
    if not is_wrapped(fn):
        return True
    pairs = zip(to_vector(y), to_vector(from_vector(y, last)))
    return jnp.all(jnp.stack([jnp.array_equal(a, b, equal_nan=True) for a, b in pairs]))
