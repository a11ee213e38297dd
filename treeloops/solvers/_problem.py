"""What a solver is given as its `fn`. Each ignores `args`, having its own."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import lax

from .._frontend.vectors import Real, Vector, from_vector, subtract, to_vector
from .._jax import Array
from ._bounds import Box
from ._function import AbstractFunction
from ._mapping import Mapping
from ._objective import Objective, is_forward

# A solver's `fn`, as Optimistix calls it: maps `(y, args)` to `(value, aux)`.
FunctionWithAux = Callable[[Any, Any], tuple[Any, Any]]


class AbstractProblem(eqx.Module):
    box: Box | None

    @property
    @abc.abstractmethod
    def function(self) -> AbstractFunction: ...

    @abc.abstractmethod
    def __call__(self, y: Any, args: None) -> tuple[Any, list[Array]]:
        """As Optimistix's solvers call it."""

    @abc.abstractmethod
    def structure(self, y: Any) -> Any:
        """That of the call's first result."""


class Problem(AbstractProblem):
    """A minimisation."""

    objective: Objective

    @staticmethod
    def of(fn: FunctionWithAux, y: Any, args: Any, options: dict) -> "Problem":
        """In Optimistix's functions, `fn` is still the user's, and returns `aux` as well."""
        if isinstance(fn, Problem):
            return fn
        return Problem(None, Objective.of(fn, y, args, True).replace(forward=is_forward(options)))

    @property
    def function(self) -> Objective:
        return self.objective

    def __call__(self, y: Any, args: None) -> tuple[Real, list[Array]]:
        (loss,), aux = self.objective.outputs(to_vector(y))
        return lax.convert_element_type(loss, loss.dtype), aux

    def structure(self, y: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), self.objective.graph.out_avals[0].dtype)

    def free_gradient(self, y: Vector, gradient: Vector) -> Vector:
        return gradient if self.box is None else self.box.free_gradient(y, gradient)


class FixedPointProblem(AbstractProblem):
    mapping: Mapping
    # Whether a call gives `fn(y) - y`, as a root finder wants.
    as_root: bool = eqx.field(static=True)

    @property
    def function(self) -> Mapping:
        return self.mapping

    def __call__(self, y: Any, args: None) -> tuple[Any, list[Array]]:
        image, aux = self.mapping.image(to_vector(y))
        return from_vector(y, subtract(image, to_vector(y)) if self.as_root else image), aux

    def structure(self, y: Any) -> Any:
        return jax.eval_shape(lambda: y)
