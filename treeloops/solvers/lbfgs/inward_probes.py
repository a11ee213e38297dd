"""Ends a curvature check with probes that move parameters off their bounds.

The check's quadratic model can miss two ways down from the bounds. So a check that is about to pass
goes on with *inward probes*. One that shows a way down is taken as a step.

- The model leaves out the parameters that the gradient holds on a bound. Rounding can ruin just
  those entries of the gradient, as it does for a scale that has collapsed to 1e-10. The first
  inward probe moves those parameters, and descends if the loss does not rise and goes on falling.
- A parameter is *loose* if it is on a bound and its gradient is negligible, as for non-negative
  factors at zero. Two or more of those make a *corner*, where the bounds cut off a probe whichever
  way it points. At a corner, a few probes measure the scales. The rest look for negative curvature
  within the bounds, by projected gradient descent on the Rayleigh quotient. That quotient has local
  minima, and the exact problem is NP-hard. So there are several *rounds*: the first starts along
  all the loose parameters, and each of the others along one.

These probes reuse the fields of `Check`. `residual` holds the next step, `gain` holds the key that
`_along_one` last returned, and `probes` counts on from `INWARD`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ..._frontend.vectors import (
    Real,
    Vector,
    add,
    choose,
    divide,
    entries,
    finite_part,
    magnitudes,
    multiply,
    scale,
)
from ..._jax import Array, Flag, Index
from ...adjoints.implicit.linear_methods import probe as pseudo_random
from .._kernels import computed_once, reduced
from ..problems.box import Box
from . import curvature_check, probe
from .curvature_check import INWARD, MOST_CHECKS, Check, Reading, Site
from .scaling import rounded
from .trial import Trial

# The first probe moves a parameter by at most this share of its own size or of the start's.
_LONGEST = 1e-3
# So many probes measure the scales, and each changes a scale by at most `_MOST_RESCALED`.
_SCALING_PROBES = 5
_MOST_RESCALED = 32
# The terms of a product with the Hessian may cancel to this share by chance.
_CANCELLED = 1 / 16
# A round has two probes for each parameter and `_SPARE` more, up to `_LONGEST_ROUND`. The rounds
# together have at most `_MOST_PROBES`.
_SPARE = 8
_LONGEST_ROUND = 50
_MOST_PROBES = 300
# The changes of direction shrink from the whole direction to this share of it, within each round.
_LAST_TURN = 0.04


class _Corner(NamedTuple):
    """The directions in which a probe may go."""

    # 1 for a loose parameter on its lower bound, -1 on its upper bound, and otherwise 0.
    ways: Vector
    # A mask of the parameters that the gradient holds on a bound. One that is loose moves anyway.
    held: Vector
    # The length of a probe along each parameter alone.
    reach: Vector


def _step_of_held(box: Box, site: Site, height: Real) -> Vector:
    """Returns a step off the bounds, over which the gradient predicts a rise of `height` each."""

    def entry(held: Array, y: Array, g: Array, lower: Array, upper: Array) -> Array:
        most = _LONGEST * jnp.maximum(jnp.abs(y), site.start_size.astype(y.dtype))
        return jnp.where(
            held & (lower < upper), jnp.clip(height.astype(g.dtype) / g, -most, most), 0
        )

    return list(map(entry, box.blocked(site.y, site.gradient), site.y, site.gradient, *box))


def _corner(box: Box, site: Site, reach: Vector, level: Real) -> _Corner:
    def way(y: Array, g: Array, step: Array, lower: Array, upper: Array) -> Array:
        is_loose = jnp.abs(g) * step <= level.astype(g.dtype)
        return jnp.where(is_loose, (y <= lower).astype(y.dtype) - (y >= upper).astype(y.dtype), 0)

    ways = list(map(way, site.y, site.gradient, reach, *box))
    return _Corner(ways, box.blocked(site.y, site.gradient), reach)


def _equilibrated(site: Site, trial: Trial, scales: Vector, height: Real) -> Vector:
    """Returns scales in which each parameter's part in a probe like `trial` is nearer `height`."""

    def entry(u: Array, g: Array, old: Array) -> Array:
        part = jnp.abs(u * (g - old)) * lax.rsqrt(height).astype(u.dtype)
        wanted = jnp.where(part < _CANCELLED, _CANCELLED**0.5, jnp.minimum(part, 1))
        factor = jnp.where(trial.finite, jnp.sqrt(wanted / part), 0)
        return u * jnp.clip(factor, 1 / _MOST_RESCALED, _MOST_RESCALED)

    return rounded(list(map(entry, scales, trial.gradient, site.gradient)), scales)


def _along_all(corner: _Corner, number: Index) -> Vector:
    """Returns a pseudo-random direction that the bounds allow. Each `number` gives another."""

    def entry(i: int, way: Array, held: Array) -> Array:
        x = pseudo_random(way, number + i)
        return jnp.where(way == 0, jnp.where(held, 0, x), way * jnp.abs(x))

    return [entry(i, *parts) for i, parts in enumerate(zip(corner.ways, corner.held))]


def _along_one(corner: _Corner, last: Real) -> tuple[Vector, Real]:
    """Returns the direction of the loose parameter whose key follows `last`, and that key.

    The keys are pseudo-random, and take their turns from the largest down.
    """
    keys = [jnp.abs(way * pseudo_random(way, i)) for i, way in enumerate(corner.ways)]
    (key,) = reduced(maxima=[[jnp.where(k < last.astype(k.dtype), k, 0) for k in keys]])
    return [jnp.where(k == key.astype(k.dtype), w, 0) for k, w in zip(keys, corner.ways)], key


def _turned(corner: _Corner, site: Site, trial: Trial, share: Real) -> Vector:
    """Returns the direction of `trial`, changed by this `share` towards less curvature."""
    z = [s / h for s, h in zip(trial.step, corner.reach)]
    product = [(g - old) * h for g, old, h in zip(trial.gradient, site.gradient, corner.reach)]
    quotient = divide(*reduced([multiply(z, product), multiply(z, z)]))

    def descent(z: Array, product: Array, way: Array, held: Array) -> Array:
        x = quotient.astype(z.dtype) * z - product
        return jnp.where(jnp.where(way == 0, held, (z == 0) & (way * x < 0)), 0, x)

    change = list(map(descent, z, product, corner.ways, corner.held))
    size, steepest = reduced(maxima=[magnitudes(z), magnitudes(change)])
    keep, turn = computed_once((divide(jnp.ones_like(size), size), divide(share, steepest)))
    return add(scale(keep, z), scale(turn, change))


def read(box: Box, eps: float, site: Site, before: Reading, trial: Trial, probing: Flag) -> Reading:
    """Does the work of `curvature_check.read`, and then takes the inward probes."""
    check = before.check
    inward, earlier = probing & check.is_inward, check.probes - INWARD
    new = curvature_check.read(box, eps, site, before, trial, probing & ~inward)
    level = probe.level_of(site.loss, check.rounding, jnp.ones_like(site.loss), eps)
    height = probe.height_of(level, check.rounding, jnp.zeros_like(probing), eps)
    rise = jnp.where(earlier == 0, level, -probe.SIGNIFICANT * level - site.noise)
    descends = inward & trial.finite & (trial.loss <= site.loss + rise) & (trial.slope < 0)

    measures = inward & (earlier > 0) & (earlier <= _SCALING_PROBES)
    scales = choose(measures, _equilibrated(site, trial, new.scales, height), new.scales)
    corner = _corner(box, site, scale(jnp.sqrt(height), scales), level)
    first = _step_of_held(box, site, height)
    loose, longest = reduced([magnitudes(corner.ways)], [magnitudes(first)])
    length = jnp.minimum(2 * jnp.asarray(entries(first), jnp.int32) + _SPARE, _LONGEST_ROUND)
    rounds = jnp.minimum(loose.astype(jnp.int32) + 1, _MOST_PROBES // length)
    searched = earlier - _SCALING_PROBES
    starts = new.passed & ((longest > 0) | (loose > 1))
    goes_on = inward & ~descends & (loose > 1) & (searched < rounds * length)

    turns = lax.rem(searched, length)
    progress = turns.astype(level.dtype) / length.astype(level.dtype)
    turned = _turned(corner, site, trial, _LAST_TURN**progress)
    direction, key = choose(
        searched <= 0,
        (_along_all(corner, earlier), jnp.full_like(level, jnp.inf)),
        choose(turns == 0, _along_one(corner, check.gain), (turned, check.gain)),
    )
    fresh = Check.start(site.y)
    following = fresh.replace(
        probes=jnp.where(starts, INWARD, check.probes + 1),
        residual=choose(starts, first, finite_part(multiply(direction, corner.reach))),
        gain=key,
        rounding=check.rounding,
    )
    return new._replace(
        check=choose(starts | goes_on, following, choose(inward, fresh, new.check)),
        scales=scales,
        descends=new.descends | descends,
        passed=(new.passed & ~starts) | (inward & ~descends & ~goes_on),
        failed=new.failed | (descends & (site.stalls >= MOST_CHECKS)),
    )
