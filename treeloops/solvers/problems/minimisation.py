"""The problem of `minimise`: a scalar loss, whose gradient is zero at a solution."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from ..._arguments.checks import describe
from ..._arguments.trees import SCALARS, is_array
from ..._frontend.vectors import Real, Vector, to_vector
from ..._jax import Array
from ...adjoints.implicit.linear_solve import Structure
from .base import AbstractProblem


def is_forward(options: dict | None) -> bool:
    """Whether the options ask for gradients in forward mode."""
    mode = (options or {}).get("autodiff_mode", "bwd")
    if not (isinstance(mode, str) and mode in ("bwd", "fwd")):
        raise ValueError(f"`autodiff_mode` must be 'bwd' or 'fwd', not {describe(mode)}.")
    return mode == "fwd"


class Minimisation(AbstractProblem):
    # Whether to take the gradient in forward mode.
    forward: bool = eqx.field(static=True, default=False)

    VALUE = "loss"
    STRUCTURE = Structure.HESSIAN

    @staticmethod
    def arrays_of(value: Any, y: Any) -> list[Array]:
        if is_array(value) or isinstance(value, SCALARS):
            value = jnp.asarray(value)
            if value.shape == () and jnp.issubdtype(value.dtype, jnp.floating):
                return [value]
        raise ValueError(
            f"`fn` must return a real floating-point scalar, not {describe(value)}. Sum an "
            "array, or pass `has_aux=True` if it returns `(loss, aux)`."
        )

    def under(self, options: dict) -> "Minimisation":
        return self.replace(forward=is_forward(options))

    def _loss_and_gradient(self, y: Vector) -> tuple[tuple[Real, Vector], list[Array]]:
        def loss_of(y: Vector) -> tuple[Real, tuple]:
            (loss,), aux = self.outputs(y)
            return loss, (loss, aux)

        gradient, (loss, aux) = (jax.jacfwd if self.forward else jax.grad)(loss_of, has_aux=True)(y)
        return (loss, [g.astype(x.dtype) for g, x in zip(gradient, y)]), aux

    def equation(self, y: Vector) -> Vector:
        return self._loss_and_gradient(y)[0][1]

    def merit(self, y: Vector) -> Real:
        return self.outputs(y)[0][0]

    def __call__(self, y: Any, args: None) -> tuple[Real, list[Array]]:
        (loss,), aux = self.outputs(to_vector(y))
        # The conversion drops a weak type.
        return lax.convert_element_type(loss, loss.dtype), aux

    def evaluate(self, y: Vector, safe: Vector) -> tuple[tuple[Real, Vector], list[Array]]:
        """Returns the loss with its gradient, and `aux`. `safe` is as in `guarded`."""
        return self.guarded(Minimisation._loss_and_gradient, y, safe)
