"""The problems of `least_squares` and `root_find`, whose `fn` returns *residuals*."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ... import _jax
from ..._arguments.checks import describe, named_leaves
from ..._arguments.trees import SCALARS, is_array
from ..._frontend.vectors import Real, Vector, is_parameter, max_norm, square, to_vector
from ..._jax import Array, ops
from ..._jax.graph import anywhere_in, trace
from ...adjoints.implicit.linear_solve import Structure
from .base import AbstractProblem


def has_forward_mode(fn: Callable[[Any], Any], x: Any) -> bool:
    """Whether `jax.jvp` of `fn` can run at arguments like `x`. A `custom_vjp` prevents that."""
    leaves, tree = jax.tree.flatten(x)
    tangents = lambda *xs: jax.tree.leaves(jax.jvp(fn, (x := tree.unflatten(xs),), (x,))[1])
    try:
        graph = trace(tangents, _jax.types_of(leaves))[0]
    except (TypeError, NotImplementedError):
        return False
    return not any(anywhere_in(eqn, ops.is_only_transposable) for eqn in graph.eqns)


def has_reverse_mode(fn: Callable[[Any], Any], x: Any) -> bool:
    """Whether `jax.vjp` of `fn` can run at arguments like `x`. A `lax.while_loop` prevents that."""

    def pulled_back(x: Any) -> Any:
        value, pull = jax.vjp(fn, x)
        return pull(value)

    try:
        jax.eval_shape(pulled_back, x)
    except ValueError:
        return False
    return True


class AbstractResiduals(AbstractProblem):
    VALUE = "residuals"

    @staticmethod
    def arrays_of(value: Any, y: Any) -> list[Array]:
        names, leaves, _ = named_leaves("residuals", value)
        arrays = [jnp.asarray(x) if is_array(x) or isinstance(x, SCALARS) else x for x in leaves]
        for name, x in zip(names, arrays):
            if not is_parameter(x):
                raise TypeError(
                    f"`fn` must return floating-point residuals, but {name} is {describe(x)}. If "
                    "`fn` returns `(residuals, aux)`, pass `has_aux=True`."
                )
        if not any(x.size for x in arrays):
            raise ValueError(f"`fn` must return at least one residual, not {describe(value)}.")
        return arrays

    def residuals(self, y: Vector) -> tuple[Vector, list[Array]]:
        """Returns the residuals as real arrays, and `aux`."""
        arrays, aux = self.outputs(y)
        return to_vector(arrays), aux

    def merit(self, y: Vector) -> Real:
        return max_norm(self.residuals(y)[0])

    def __call__(self, y: Any, args: None) -> tuple[Any, list[Array]]:
        residuals, aux = self.residuals(to_vector(y))
        # A solver for one unknown expects one scalar.
        return residuals[0] if len(residuals) == 1 else residuals, aux


class LeastSquares(AbstractResiduals):
    """At a solution, the gradient of half the sum of squares is zero."""

    STRUCTURE = Structure.HESSIAN

    def equation(self, y: Vector) -> Vector:
        loss = lambda y: square(self.residuals(y)[0]) / 2
        gradient = (jax.grad if has_reverse_mode(loss, y) else jax.jacfwd)(loss)(y)
        return [g.astype(x.dtype) for g, x in zip(gradient, y)]


class Roots(AbstractResiduals):
    """At a solution, the residuals are zero."""

    STRUCTURE = Structure.GENERAL

    def equation(self, y: Vector) -> Vector:
        return self.residuals(y)[0]
