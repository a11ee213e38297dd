"""Diagonal scaling, which makes L-BFGS independent of the units of the parameters.

Each parameter has a *scale*, and the inverse Hessian starts from the squares of the scales. The
first scales come from the start. Later ones are fitted to the stored pairs, at no evaluation: with
`s . y = 1`, an entry of `y` is at most the root of the Hessian's diagonal entry, and an entry of
`s` is at most the root of the inverse Hessian's. The root of their ratio is the scale that suits
both.

Scales are powers of two, so scaling rounds nothing, and they have no derivative.
"""

import jax.numpy as jnp
from jax import lax

from ..._frontend.vectors import (
    Real,
    Vector,
    choose,
    divide,
    entries,
    magnitudes,
    multiply,
    scale,
)
from ..._jax import Array, Flag, Index
from .._kernels import computed_once, reduced
from ..problems.box import Box
from .inverse_hessian import History
from .stagnation import Monitor

# The sizes of the start are its scales if they are at odds with the gradient's by this much more
# than chance would have them.
_SKEW = 30
# A box is small if its far corner is within this multiple of the start's size.
_SMALL_BOX = 3
# In a small box, the first step aims this many times as far as that corner.
_OVERSHOOT = 100

# New scales are considered once in this many evaluations, if this many pairs are stored...
_PERIOD = 10
_FEWEST_PAIRS = 5
# ...if as many steps again, at this rate, would gain less than this share of the largest loss...
_SLOW = 0.005
# ...and if the gradient has fallen by less than this factor for each evaluation.
_BRISK = 0.75
# New scales are worth the loss of conjugacy if they fit the pairs this much better...
_BETTER_FIT = 3
# ...or if they expect this much more gain from the gradient.
_MORE_GAIN = 10
# The scale of a parameter that has moved, and has shown no curvature, grows by this factor.
_GROWTH = 16
# A scale that is too large shows in the next pairs, but one that is too small may not. So a
# parameter with less than this share of the usual part in the pairs gets a larger scale...
_NEGLECTED = 0.1
# ...by up to this factor.
_FAVOUR = 100


def rounded(new: Vector, old: Vector) -> Vector:
    """Rounds the scales `new` to powers of two. An entry out of range keeps its `old` one."""

    def one(x: Array, otherwise: Array) -> Array:
        limits = jnp.finfo(x.dtype)
        x = lax.reduce_precision(x, limits.nexp, 0)
        return jnp.where((x >= limits.tiny) & (x <= 1 / limits.tiny), x, otherwise)

    return list(map(one, new, old))


def _squares(vector: Vector) -> Vector:
    return multiply(vector, vector)


def of_start(y: Vector, gradient: Vector, ones: Vector) -> Vector:
    """Returns the sizes of the start if its small entries have the large gradients, else `ones`."""
    y, gradient = magnitudes(y), magnitudes(gradient)
    known = [jnp.where(x > 0, g, 0) for x, g in zip(y, gradient)]
    overlap, y_square, known_square, most = reduced(
        [multiply(y, gradient), _squares(y), _squares(known)], [y]
    )
    size = jnp.asarray(entries(y), overlap.dtype)
    skewed = jnp.sqrt(y_square) * jnp.sqrt(known_square) > _SKEW * jnp.sqrt(size) * overlap

    def guess(x: Array, g: Array) -> Array:
        # An entry at zero gets the step that would change the loss as much as the others' steps do.
        usual = (overlap / size).astype(x.dtype)
        return jnp.where(x > 0, x, jnp.minimum(usual / g, most.astype(x.dtype)))

    return choose(skewed, rounded(list(map(guess, y, gradient)), ones), ones)


def first_gamma(box: Box | None, y: Vector, free_gradient: Vector, scales: Vector) -> Real:
    """Returns the `gamma` of the first step, whose length does not depend on the loss's scale."""
    maxima = [scaled := magnitudes(multiply(free_gradient, scales))]
    if box is not None:
        room = zip(free_gradient, box.room(y, free_gradient), scales)
        maxima.append([jnp.where(g == 0, 0, x / u) for g, x, u in room])
        maxima.append([jnp.abs(x) / u for x, u in zip(y, scales)])
    steepness, *of_box = reduced(maxima=maxima)
    # The step has length one, in scaled parameters. Dividing first keeps the squares in range.
    per_steepness = divide(jnp.ones_like(steepness), steepness)
    (squares,) = reduced([_squares(scale(per_steepness, scaled))])
    gamma = per_steepness * lax.rsqrt(jnp.where(squares > 0, squares, 1))
    if of_box:
        # Aiming well past the walls finds many active bounds at once. In a large box such a step
        # could land on a plateau.
        width, size = of_box
        gamma = jnp.where(
            width <= _SMALL_BOX * (1 + size), _OVERSHOOT * width * per_steepness, gamma
        )
    return jnp.where((gamma > 0) & (gamma < jnp.inf), gamma, 1)


def is_due(
    monitor: Monitor, evaluations: Index, pairs: Index, slope: Real, grad_norm: Real
) -> Flag:
    """Whether progress is slow enough to consider new scales. `slope` is the last search's."""
    count = evaluations.astype(slope.dtype)
    due = (evaluations % _PERIOD == 0) & (pairs >= _FEWEST_PAIRS)
    due &= -slope * count < _SLOW * monitor.loss_size
    return due & (grad_norm > monitor.gradient_size * _BRISK**count)


def fitted(history: History, scales: Vector, gradient: Vector) -> tuple[Vector, Flag]:
    """Returns the scales that fit the pairs, and whether they are clearly better than `scales`.

    The new scales suit a `gamma` of one. Pairs that a restart has hidden count too.
    """
    steps, changes = (
        [jnp.max(jnp.abs(x), axis=0) for x in rows] for rows in (history.s, history.y)
    )

    def best(s: Array, y: Array, old: Array) -> Array:
        ratio = jnp.sqrt(s) / jnp.sqrt(y)
        grown = _GROWTH * jnp.sqrt(history.gamma).astype(old.dtype) * old
        # A parameter that has not moved keeps its scale, which must not dwindle with `gamma`.
        return jnp.where(s > 0, jnp.where(y > 0, ratio, grown), jnp.minimum(old, 1 / y))

    new = list(map(best, steps, changes, scales))
    parts = multiply(steps, changes)
    scaled = [s / u for s, u in zip(steps, scales)], multiply(changes, scales)
    gradients = multiply(gradient, new), multiply(gradient, scales)
    fit, *squares = reduced([parts, *map(_squares, (*scaled, *gradients))])
    step_norm, change_norm, (new_gain, old_gain) = *map(jnp.sqrt, squares[:2]), squares[2:]
    # With perfect scales, the product of the two norms would equal `fit`.
    better = step_norm * change_norm > _BETTER_FIT * fit
    better |= new_gain / old_gain * change_norm > _MORE_GAIN * step_norm
    least = jnp.minimum(_NEGLECTED * fit / entries(parts), 1)
    better, least = computed_once((better, least))
    favour = lambda x: jnp.clip(jnp.sqrt(jnp.sqrt(least.astype(x.dtype) / x)), 1, _FAVOUR)
    return rounded([jnp.where(x > 0, u * favour(x), u) for u, x in zip(new, parts)], scales), better
