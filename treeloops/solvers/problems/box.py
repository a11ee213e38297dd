"""Box constraints on a `Vector`: a lower and an upper bound for each entry."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import jax.tree_util as jtu
from jax import lax
from jaxtyping import ArrayLike

from ..._frontend.vectors import Vector, is_parameter, widest
from ..._jax import Flag


class Box(NamedTuple):
    """Each bound broadcasts against its array of the vector. A missing bound is infinite."""

    lower: Vector
    upper: Vector

    @staticmethod
    def around(y0: Any, lower: list, upper: list) -> "Box":
        """Makes the box for the parameters of `y0`, from a bound for each of its leaves."""

        def side(bounds: list) -> Vector:
            pairs = [(b, y) for b, y in zip(bounds, jtu.tree_leaves(y0)) if is_parameter(y)]
            # A bound is rounded to its leaf's dtype first, since `fn` is evaluated in that dtype.
            rounded = [(b.astype(jnp.finfo(y.dtype).dtype), y) for b, y in pairs]
            return [
                lax.broadcast_to_rank(b, y.ndim + jnp.iscomplexobj(y)).astype(widest(y.dtype))
                for b, y in rounded
            ]

        return Box(side(lower), side(upper))

    def is_valid(self) -> Flag:
        """Whether the box holds a finite point."""
        each = [jnp.all((lo <= hi) & (lo < jnp.inf) & (hi > -jnp.inf)) for lo, hi in zip(*self)]
        return jnp.all(jnp.stack(each))

    def project(self, y: Vector) -> Vector:
        # `clip` would share the derivative at a bound between the entry and the bound.
        return [jnp.where(x <= lo, lo, jnp.where(x >= hi, hi, x)) for x, lo, hi in zip(y, *self)]

    def facing(self, gradient: Vector) -> Vector:
        """Returns the bound that each entry meets as it moves against `gradient`."""
        return [jnp.where(g < 0, hi, lo) for g, lo, hi in zip(gradient, *self)]

    def room(self, y: Vector, gradient: Vector) -> Vector:
        """Returns how far each entry can move against `gradient`."""
        return [jnp.abs(wall - x) for wall, x in zip(self.facing(gradient), y)]

    def blocked(self, y: Vector, gradient: Vector, margin: ArrayLike = 0.0) -> Vector:
        """Returns a mask of the entries whose descent a bound stops within `margin`."""
        return [
            (lo == hi) | (room <= jnp.asarray(margin, g.dtype)) & (g != 0)
            for g, room, lo, hi in zip(gradient, self.room(y, gradient), *self)
        ]
