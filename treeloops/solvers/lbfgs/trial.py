"""Chooses a direction, and evaluates one trial point along it.

With bounds, this is a two-metric projection method (Bertsekas, 1982). An entry is *held* if its own
scaled gradient step would reach a bound, and it then moves straight to that bound. The other
entries are *free*, and take the L-BFGS direction of the free part of the gradient. The line search
follows the projection of that line on the box. A bound that is never reached changes no step.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ..._frontend.vectors import (
    Real,
    Vector,
    add,
    finite_part,
    magnitudes,
    multiply,
    scale,
    subtract,
)
from ..._jax import Array, Flag
from .._kernels import reduced
from ..problems.box import Box
from .inverse_hessian import History


@dataclasses.dataclass(frozen=True)
class Objective:
    """The problem, as a function of vectors in the layout of the state."""

    # Maps a point, and another at which the derivatives are finite, to the loss, the gradient and
    # the arrays of `aux`.
    evaluate: Callable[[Vector, Vector], tuple[Real, Vector, list[Array]]]
    box: Box | None
    eps: float

    def free(self, y: Vector, gradient: Vector) -> Vector:
        """Returns `gradient`, with zeros in the entries whose descent a bound stops."""
        if self.box is None:
            return gradient
        return [jnp.where(b, 0, g) for b, g in zip(self.box.blocked(y, gradient), gradient)]


class Trial(NamedTuple):
    """An evaluation. If it is not `finite`, the vectors other than `y` are safe to compute with."""

    y: Vector
    loss: Real
    gradient: Vector
    aux: list[Array]
    finite: Flag
    # The max-norm of the projected gradient.
    grad_norm: Real
    # The max-norm of the entries of `y` that have no bound ahead of them.
    open_size: Real
    # The max-norm of the gradient's scaled entries, without those that a bound stops.
    steepness: Real
    # The multiple of the direction that was tried.
    length: Real
    # The step `s` from the iterate, after rounding and projection.
    step: Vector
    # The change `y` in the gradient, in the entries that moved, and the product `s . y`.
    change: Vector
    curvature: Real
    # The change in the loss that the gradient at the iterate predicts, and the slope of the loss
    # along the projected line at the trial.
    expected: Real
    slope: Real
    # The slope at the iterate, along the step as it was rounded.
    first_slope: Real
    # Whether the projection has stopped an entry that was moving.
    is_bent: Flag

    def unexplained(self, old_loss: Real) -> Real:
        """Returns the rise from `old_loss` that no convex loss with these gradients could have."""
        most = self.first_slope + jnp.maximum(self.curvature, 0)
        return jnp.where(self.finite, self.loss - old_loss - most, 0)


def direction_of(
    box: Box | None, history: History, y: Vector, gradient: Vector, scales: Vector, nearby: Flag
) -> Vector:
    """Returns a descent direction at `y`. Entries off their bounds are held only if `nearby`."""
    if box is None:
        return finite_part(history.direction(gradient, scales))
    room = box.room(y, gradient)
    gamma = lax.stop_gradient(jnp.where(nearby, history.gamma, 0))
    reach = [jnp.abs(g) * u * gamma.astype(g.dtype) * u for g, u in zip(gradient, scales)]
    held = [(x <= most) & (g != 0) for x, most, g in zip(room, reach, gradient)]
    free = [jnp.where(h, 0, g) for h, g in zip(held, gradient)]
    line = finite_part(history.at(free).direction(free, scales))

    def entry(d: Array, h: Array, x: Array, wall: Array, lower: Array, upper: Array) -> Array:
        leaves = jnp.where(d < 0, x <= lower, x >= upper)
        return jnp.where(h, jnp.where(h, wall, x) - x, jnp.where(leaves, 0, d))

    return finite_part(list(map(entry, line, held, y, box.facing(gradient), *box)))


def is_freer_backwards(
    box: Box, y: Vector, direction: Vector, length: Real, scales: Vector
) -> Flag:
    """Whether the bounds cut off less of a step of this `length` if it goes against `direction`.

    A probe measures the same curvature either way, and one that is cut off measures another line.
    """

    def cut_off(against: Vector) -> Vector:
        parts = zip(scale(length, magnitudes(direction)), box.room(y, against), scales)
        return [jnp.square(jnp.maximum(x - room, 0) / u) for x, room, u in parts]

    ahead, behind = reduced(
        lax.stop_gradient([cut_off([-d for d in direction]), cut_off(direction)])
    )
    return behind < ahead


def _landed(box: Box, start: Vector, y: Vector, direction: Vector) -> tuple[Vector, Vector]:
    """Projects `y`. Returns that point, and a mask of the entries that have reached a bound.

    An entry that is within rounding of its bound lands exactly on it.
    """
    walls = box.facing([-d for d in direction])
    reached = [
        (jnp.sign(d) * (wall - x) <= 2 * jnp.finfo(x.dtype).eps * jnp.abs(x - at)) & (d != 0)
        for d, wall, x, at in zip(direction, walls, y, start)
    ]
    return [jnp.where(r, wall, x) for r, wall, x in zip(reached, walls, y)], reached


def evaluate(
    objective: Objective,
    start: Vector,
    old_gradient: Vector,
    scales: Vector,
    direction: Vector,
    length: Real,
    old_slope: Real,
) -> Trial:
    """Evaluates the point that is `length` along `direction` from `start`, within the bounds.

    `old_gradient` is the gradient at `start`, and `old_slope` is its product with `direction`.
    """
    box, y, of_box = objective.box, add(start, scale(length, direction)), []
    if box is not None:
        y, reached = _landed(box, start, y, direction)
        direction = [jnp.where(r, 0, d) for r, d in zip(reached, direction)]
        of_box = [[r.astype(x.dtype) for r, x in zip(reached, y)]]
    loss, gradient, aux = objective.evaluate(y, start)
    loss, projected, sizes = loss.astype(length.dtype), magnitudes(gradient), magnitudes(y)
    if box is not None:
        # An infinite slope that a bound stops, as of `sqrt` at zero, counts only by its sign.
        stopped = [b & jnp.isinf(g) for b, g in zip(box.blocked(y, gradient), gradient)]
        gradient = [jnp.where(b, jnp.sign(g), g) for b, g in zip(stopped, gradient)]
        room = box.room(y, gradient)
        projected = [
            jnp.where(jnp.isinf(g), g * g, jnp.minimum(jnp.abs(g), r))
            for g, r in zip(gradient, room)
        ]
        sizes = [jnp.where(jnp.isfinite(r), 0, x) for r, x in zip(room, sizes)]
    gradient, step = finite_part(gradient), finite_part(subtract(y, start))
    change = subtract(gradient, old_gradient)
    if box is not None:
        # The pair is that of the entries which moved, as if the others were constants.
        change = [jnp.where(s == 0, 0, x) for s, x in zip(step, change)]
    scaled = magnitudes(multiply(objective.free(y, gradient), scales))
    slope, curvature, first_slope, size, norm, steepness, *bent = reduced(
        [multiply(gradient, direction), multiply(step, change), multiply(step, old_gradient)],
        [sizes, projected, scaled, *of_box],
    )
    size, norm, steepness = lax.stop_gradient((size, norm, steepness))
    finite = jnp.isfinite(loss) & jnp.isfinite(slope) & jnp.isfinite(size) & jnp.isfinite(norm)
    is_bent = bent[0] > 0 if bent else jnp.zeros_like(finite)
    # A step below the rounding of the parameters still counts by its length.
    expected = jnp.where(is_bent, jnp.minimum(first_slope, 0), length * old_slope)
    slope = jnp.where(finite, slope, 0)
    return Trial(
        y,
        loss,
        gradient,
        aux,
        finite,
        norm,
        size,
        steepness,
        length,
        step,
        change,
        curvature,
        expected,
        slope,
        first_slope,
        is_bent,
    )
