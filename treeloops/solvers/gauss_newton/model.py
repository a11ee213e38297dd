"""The user's residuals as a function of one flat array, with their Jacobian."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Float

from ..._arguments.records import Record
from ..._frontend.vectors import Vector, ravel, unravel
from ..._jax import Array
from ..._memory.cost_model import cost_model
from ..problems.box import Box
from ..problems.residuals import AbstractResiduals, has_forward_mode, has_reverse_mode
from .jacobian import AbstractJacobian, Dense, Flat
from .matrix_free import MatrixFree


class Point(Record):
    """An evaluation of the residuals."""

    y: Flat
    r: Flat
    # The columns of the Jacobian, unless that is too large to store.
    columns: Float[Array, "n m"] | None
    aux: list[Array]


@dataclasses.dataclass(frozen=True)
class Model:
    """A problem whose unknowns are arrays `like` these."""

    problem: AbstractResiduals
    like: Vector

    def _flat(self, problem: AbstractResiduals, y: Flat) -> tuple[Flat, list[Array]]:
        residuals, aux = problem.residuals(unravel(self.like, y))
        return ravel(residuals).astype(y.dtype), aux

    def _quietly(self, y: Flat) -> Flat:
        return self._flat(self.problem.silent(), y)[0]

    @property
    def box(self) -> Box | None:
        """The bounds, as a box around one flat array."""
        whole = lambda side: [ravel([b + jnp.zeros_like(x) for b, x in zip(side, self.like)])]
        return self.problem.box and Box(*map(whole, self.problem.box))

    def blank(self, y: Flat) -> Point:
        """Returns a point at `y` that is not yet evaluated. This chooses the kind of Jacobian."""
        values = self.problem.graph.out_avals[: self.problem.width]
        n, m = (
            y.size,
            sum(x.size * (1 + jnp.issubdtype(x.dtype, jnp.complexfloating)) for x in values),
        )
        costs, zeros = cost_model().solver, lambda *shape: jnp.zeros_like(y, shape=shape)
        is_large = n > costs.always_dense_unknowns and (m + n) * n > costs.dense_entries
        # Products with the Jacobian and with its transpose need both modes.
        modes = has_forward_mode, has_reverse_mode
        is_free = is_large and all(has_mode(self._quietly, y) for has_mode in modes)
        return Point(y, zeros(m), None if is_free else zeros(n, m), self.problem.blank_aux())

    def evaluate(self, y: Flat, safe: Point) -> Point:
        """Returns the point at `y`. `safe` is an earlier point, where `fn` is finite."""
        is_forward = safe.columns is not None and has_forward_mode(self._quietly, y)

        def compute(problem: AbstractResiduals, vector: Vector) -> tuple[tuple, list[Array]]:
            fn, (y,) = lambda y: self._flat(problem, y), vector
            if safe.columns is None:
                r, aux = fn(y)
                return (r, None), aux
            if is_forward:
                column = lambda v: jax.jvp(fn, (y,), (v,), has_aux=True)
                basis = jnp.eye(len(y), dtype=y.dtype) + jnp.zeros_like(y)[None]
                r, columns, aux = jax.vmap(column, out_axes=(None, 0, None))(basis)
                return (r, columns), aux
            r, pull, aux = jax.vjp(fn, y, has_aux=True)
            basis = jnp.eye(len(r), dtype=r.dtype) + jnp.zeros_like(r)[None]
            return (r, jax.vmap(pull, out_axes=1)(basis)[0]), aux

        (r, columns), aux = self.problem.guarded(compute, [y], [safe.y])
        return Point(y, r, columns, aux)

    def jacobian(self, point: Point) -> AbstractJacobian:
        if point.columns is not None:
            return Dense(point.columns)
        forward = jax.linearize(self._quietly, point.y)[1]
        backward = lambda u: cast(Flat, jax.linear_transpose(forward, point.y)(u)[0])
        return MatrixFree(forward, backward, point.y, point.r)
