"""Deciding whether rounding explains a residual, so that a point counts as a root.

The size of a residual says nothing by itself, since its units are unknown. So `is_root` evaluates
the user's function again with every intermediate value slightly changed, and compares the residual
with the effect of those changes.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from .._arguments.trees import stop_gradient
from .._frontend.across import across_lanes
from .._frontend.vectors import Real, Vector, finite_part, to_vector
from .._jax import Array, Atom, Flag, Index
from .._jax.graph import Env, Rule
from ..adjoints.implicit.linear_methods import probe
from ._perturbation import OPAQUE_POWER, Perturbation, simple_error
from .problems.base import AbstractProblem

# The effect of rounding is sampled in so many patterns...
_SAMPLES = 8
# ...with errors this many times too large, and scaled back, so that a jump in `fn` counts for less.
_REACH = 4
# The share of itself by which a negligible unknown is moved.
_NUDGE = 1 / 16


def _computed(
    problem: AbstractProblem, residual: Sequence[Atom], y: Vector, rule: Rule | None = None
) -> Vector:
    env: Env = dict(zip(problem.graph.invars, [*y, *problem.consts]))
    return to_vector(list(map(jnp.asarray, problem.graph.compute(env, residual, rule))))


def _perturbed(
    problem: AbstractProblem, residual: Sequence[Atom], y: Vector, size: Real, sample: Index
) -> Vector:
    """Returns the residual, with each value that comes from `y` given `size` times its error."""
    graph = problem.graph
    varied, perturb = graph.dependents(graph.invars[: len(y)]), Perturbation.of(size, sample).rule
    rule = lambda eqn, env: None if varied.isdisjoint(eqn.outvars) else perturb(eqn, env)
    return _computed(problem, residual, y, rule)


def is_root(problem: AbstractProblem, residual: Sequence[Atom], y: Vector, scale: Real) -> Flag:
    """Whether rounding explains each entry of `residual`, which are values of the problem's graph.

    `problem` must be `silent`. An unknown that is negligible beside `scale` may stand for zero, if
    the residual vanishes with it. The differences are central, so that curvature explains nothing
    where the residual is merely least.
    """
    tolerance = problem.eps**OPAQUE_POWER
    negligible = [jnp.abs(x) <= tolerance * scale.astype(x.dtype) for x in y]

    def effect(sample: Array) -> Vector:
        """Returns how far the residual moves in one sample of the rounding errors.

        Even samples move every value, and odd samples move the negligible unknowns.
        """
        of_all = sample % 2 == 0

        def moved(sign: Array) -> Vector:
            size = sign * jnp.where(of_all, _REACH, 0).astype(sign.dtype)
            own = [
                jnp.where(~of_all & small, sign * _NUDGE, size * simple_error(x))
                for small, x in zip(negligible, y)
            ]
            point = [x + x * probe(x, sample) * share.astype(x.dtype) for x, share in zip(y, own)]
            point = point if problem.box is None else problem.box.project(point)
            return _perturbed(problem, residual, point, size, sample)

        weight = jnp.where(of_all, 1 / _REACH, _REACH / _NUDGE)
        ends = lax.map(moved, jnp.array([1, -1], scale.dtype))
        return [weight.astype(x.dtype) * jnp.abs(x[0] - x[1]) / 2 for x in ends]

    effects = finite_part(lax.map(effect, jnp.arange(_SAMPLES, dtype=jnp.int32)))
    zeroed = [jnp.where(small, 0, x) for small, x in zip(negligible, y)]
    zeroed = zeroed if problem.box is None else problem.box.project(zeroed)
    exactly = lambda point: _computed(problem, residual, point)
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
