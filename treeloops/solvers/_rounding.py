"""Deciding whether rounding explains a residual, so that a point counts as a root.

The size of a residual says nothing by itself, since its units are unknown. So `is_root` evaluates
the user's function again with every intermediate value slightly changed, and compares the residual
with the effect of those changes.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._arguments.trees import stop_gradient
from .._frontend.across import across_lanes
from .._frontend.vectors import Real, Vector, finite_part, to_vector
from .._jax import Array, Atom, Eqn, Flag, ops
from .._jax.graph import Env, operands
from .._jax.layouts import is_elementwise
from ..adjoints.implicit.linear_methods import probe
from .problems.base import AbstractProblem

# The effect of rounding is sampled in so many patterns...
_SAMPLES = 8
# ...with errors this many times too large, and scaled back, so that a jump in `fn` counts for less.
_REACH = 4
# The error of an unknown, or of an operation on single entries, in units in the last place.
_ULPS = 4
# An operation that combines many entries, or is a whole loop, has this power of `eps` as its error.
_ACCUMULATED = 2 / 3
# The share of itself by which a negligible unknown is moved.
_NUDGE = 1 / 16


def _shaken(x: Array, share: Array, pattern: Array | int) -> Array:
    """Returns `x`, changed by about this `share` of itself in a pseudo-random `pattern`."""
    return x + x * probe(x, pattern) * share.astype(x.dtype)


def _error(eqn: Eqn | None, x: Array) -> float:
    """Returns the relative error that `eqn` may add to its result `x`. `None` is for an unknown."""
    eps = float(jnp.finfo(x.dtype).eps)
    if eqn is not None and ops.moves_entries(eqn) and not ops.is_conversion(eqn):
        return 0.0
    if eqn is None or is_elementwise(eqn):
        return min(_ULPS * eps, eps**_ACCUMULATED)
    return eps**_ACCUMULATED


def _perturbed(
    problem: AbstractProblem, residual: Sequence[Atom], y: Vector, size: Real, sample: Array | int
) -> Vector:
    """Returns the residual, with each value that comes from `y` given `size` times its error."""
    graph = problem.graph
    varied, patterns = graph.dependents(graph.invars[: len(y)]), itertools.count(1)

    def rounded(eqn: Eqn, x: Array) -> Array:
        error = _error(eqn, x) if _jax.is_inexact(jax.typeof(x)) else 0
        return _shaken(x, size * error, next(patterns) * _SAMPLES + sample) if error else x

    def rule(eqn: Eqn, env: Env) -> list[Array] | None:
        if varied.isdisjoint(eqn.outvars):
            return None
        return [rounded(eqn, x) for x in _jax.rebind(eqn, operands(eqn, env))]

    env: Env = dict(zip(graph.invars, [*y, *problem.consts]))
    return to_vector(list(map(jnp.asarray, graph.compute(env, residual, rule))))


def is_root(problem: AbstractProblem, residual: Sequence[Atom], y: Vector, scale: Real) -> Flag:
    """Whether rounding explains each entry of `residual`, which are values of the problem's graph.

    `problem` must be `silent`. An unknown that is negligible beside `scale` may stand for zero, if
    the residual vanishes with it. The differences are central, so that curvature explains nothing
    where the residual is merely least.
    """
    tolerance = problem.eps**_ACCUMULATED
    negligible = [jnp.abs(x) <= tolerance * scale.astype(x.dtype) for x in y]

    def effect(sample: Array) -> Vector:
        """Returns how far the residual moves in one sample of the rounding errors.

        Even samples move every value, and odd samples move the negligible unknowns.
        """
        of_all = sample % 2 == 0

        def moved(sign: Array) -> Vector:
            size = sign * jnp.where(of_all, _REACH, 0).astype(sign.dtype)
            own = [
                jnp.where(~of_all & small, sign * _NUDGE, size * _error(None, x))
                for small, x in zip(negligible, y)
            ]
            point = [_shaken(x, share, sample) for x, share in zip(y, own)]
            point = point if problem.box is None else problem.box.project(point)
            return _perturbed(problem, residual, point, size, sample)

        weight = jnp.where(of_all, 1 / _REACH, _REACH / _NUDGE)
        ends = lax.map(moved, jnp.array([1, -1], scale.dtype))
        return [weight.astype(x.dtype) * jnp.abs(x[0] - x[1]) / 2 for x in ends]

    effects = finite_part(lax.map(effect, jnp.arange(_SAMPLES)))
    zeroed = [jnp.where(small, 0, x) for small, x in zip(negligible, y)]
    zeroed = zeroed if problem.box is None else problem.box.project(zeroed)
    exactly = lambda point: _perturbed(problem, residual, point, jnp.zeros_like(scale), 0)
    values = lax.map(exactly, [jnp.stack(pair) for pair in zip(y, zeroed)])

    def is_explained(pair: Array, effects: Array) -> Flag:
        (here, at_zero), rounding = jnp.abs(pair), jnp.max(effects[::2], axis=0)
        vanishes = (here <= jnp.max(effects[1::2], axis=0)) & (at_zero <= rounding + _NUDGE * here)
        return jnp.all((here <= rounding) | vanishes)

    return jnp.all(jnp.stack(list(map(is_explained, values, effects))))


def confirmed_root(wanted: Flag, problem: AbstractProblem, y: Vector, scale: Real) -> Flag:
    """Returns `wanted & is_root(...)` for the problem's value, and runs only if a lane wants it."""
    problem, y, scale = stop_gradient((problem.silent(), y, scale))
    test = lambda: wanted & is_root(problem, problem.graph.outvars[: problem.width], y, scale)
    return lax.cond(across_lanes(wanted), test, lambda: wanted)
