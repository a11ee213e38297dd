"""The problem of `fixed_point`: a map from `y` to its *image*, which at a solution equals `y`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu

from ... import _jax
from ..._arguments.checks import describe, named_leaves, promote, structure_difference
from ..._arguments.trees import SCALARS, is_array
from ..._frontend.vectors import (
    Real,
    Vector,
    from_vector,
    is_parameter,
    max_norm,
    subtract,
    to_vector,
)
from ..._jax import Array
from ...adjoints.implicit.linear_solve import Structure
from .base import AbstractProblem
from .residuals import Roots


def _checked(name: str, new: Any, old: Array) -> Array:
    """Returns `new`, the image of the leaf `old`, if it has the same shape and dtype."""
    if is_array(new) or isinstance(new, SCALARS):
        new = jnp.asarray(new)
        if new.shape == old.shape and promote(jax.typeof(new), jax.typeof(old)) == old.dtype:
            # A coarser result keeps its dtype, since it sets the precision of the solve.
            coarser = is_parameter(new) and jnp.iscomplexobj(new) == jnp.iscomplexobj(old)
            return new if coarser and not new.weak_type else new.astype(old.dtype)
    raise TypeError(
        f"`fn` must keep the shape and dtype of {name}, which is {describe(old)}, but it returned "
        f"{describe(new)}. Start from a `y0` that is like the result."
    )


class FixedPoint(AbstractProblem):
    # Whether a call gives `fn(y) - y`, which is what Optimistix's root finders need.
    as_root: bool = eqx.field(static=True, default=False)

    VALUE = "y"
    STRUCTURE = Structure.ITERATION

    @staticmethod
    def arrays_of(value: Any, y: Any) -> list[Array]:
        names, leaves, structure = named_leaves("y0", y)
        if jtu.tree_structure(value) != structure:
            raise TypeError(
                "`fn` must return a PyTree with the structure of `y0`, or with `has_aux=True` that "
                f"and `aux`:\n{structure_difference('y0', y, value)}"
            )
        arrays = []
        for name, new, old in zip(names, jtu.tree_leaves(value), leaves):
            if is_parameter(old):
                arrays.append(_checked(name, new, old))
            elif not (new is old or (not (is_array(new) or is_array(old)) and new == old)):
                raise TypeError(
                    f"Only floating-point leaves are solved for, so `fn` must return {name}, which "
                    f"is {describe(old)}, as it is. Make it a float, or return it in `aux`."
                )
        return arrays

    def image(self, y: Vector) -> tuple[Vector, list[Array]]:
        arrays, aux = self.outputs(y)
        return list(map(_jax.conform, to_vector(arrays), _jax.types_of(y))), aux

    def equation(self, y: Vector) -> Vector:
        return subtract(self.image(y)[0], y)

    def roots(self, like: Any) -> Roots:
        """Returns the problem of a root of `fn(y) - y`, for a `y` that is `like` this."""

        def displacement(y: Any, _: None) -> tuple[Vector, Any]:
            image, aux = self.image(to_vector(y))
            return subtract(image, to_vector(y)), self.aux.fill(aux)

        return Roots.of(displacement, like, None, True)

    def merit(self, y: Vector) -> Real:
        return max_norm(self.equation(y))

    def __call__(self, y: Any, args: None) -> tuple[Any, list[Array]]:
        image, aux = self.image(to_vector(y))
        return from_vector(y, subtract(image, to_vector(y)) if self.as_root else image), aux

    def evaluate(self, y: Vector, safe: Vector) -> tuple[Vector, list[Array]]:
        """Returns the image and `aux`. `safe` is as in `guarded`."""
        return self.guarded(FixedPoint.image, y, safe)
