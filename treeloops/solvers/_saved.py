"""Saves a solver's state in `sol.state`, and takes it up again.

A state is only valid for the problem that it came from, and going on with another would give a
wrong answer with no sign. So a `SavedState` also records the bounds, and the problem's merit at two
points, which `restore` compares with those of the new call.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax import lax
from jaxtyping import Float, Shaped

from .. import _jax
from .._arguments.checks import describe
from .._arguments.trees import is_array, split_arrays, stop_gradient
from .._frontend.vectors import Vector, choose, dtype_of, to_vector
from .._ir.errors import Error, Failure
from .._jax import Array
from ._base import AbstractSolver, tolerances_of
from .problems.base import AbstractProblem

# A change to any solver's state needs a new version, and a migration in `_stored/`.
VERSION = 2

# Merits that differ by this many units in the last place count as equal.
_ULPS = 16

_OTHER_VERSION = Error(
    f"`state` is not of format version {VERSION}, which is the one that this release of treeloops "
    "reads. If an earlier release wrote it, read the file with `treeloops.load`. If a later one "
    "did, use that release, or start again with its solution as `y0`."
)
_AFRESH = "To start from where that solve ended, pass its `value` as `y0`, and no `state`."
_OTHER_FUNCTION = Error(
    "`state` is from another problem: `fn` with these `args` gives other values than it did. "
    + _AFRESH
)
_OTHER_BOUNDS = Error(f"`state` is from another problem, with other `bounds`. {_AFRESH}")


class SavedState(eqx.Module):
    """`sol.state`, with `keep_state=True`. Its fields are not for reading."""

    version: Shaped[Array | np.ndarray | np.generic, "..."]
    # The solve's first and last points, and the problem's merit at each.
    points: list[Vector]
    losses: Float[Array, "*batch 2"]
    bounds: list[Array]
    # A tolerance that was not given is negative.
    tolerances: Float[Array, "*batch _"]
    # The arrays of the solver's own state.
    arrays: list[Array]


def check_type(state: object) -> None:
    if not isinstance(state, SavedState | None):
        raise TypeError(
            "`state` must be the `sol.state` of a solve with `keep_state=True`, not "
            f"{describe(state)}."
        )
    if state is not None:
        check_version(state)


def check_version(state: SavedState) -> None:
    if not _jax.is_traced(state.version) and np.any(state.version != VERSION):
        raise ValueError(_OTHER_VERSION.message)


def _merits(problem: AbstractProblem, points: list[Vector]) -> Float[Array, "2"]:
    problem = stop_gradient(problem.silent())

    def merit(y: Vector) -> Array:
        y = y if problem.box is None else problem.box.project(y)
        # The barrier makes XLA compile the function alike, and so round alike, in every use.
        y, consts = lax.optimization_barrier((y, problem.consts))
        return problem.replace(consts=consts).merit(y).astype(dtype_of(y))

    return jnp.stack([merit(y) for y in lax.stop_gradient(points)])


def _bounds(problem: AbstractProblem, like: Vector) -> list[Array]:
    sides = problem.box or ()
    return [bound + jnp.zeros_like(x) for side in sides for bound, x in zip(side, like)]


def _tolerances(solver: AbstractSolver, like: Vector) -> Float[Array, " _"]:
    values = [-1.0 if x is None else x for x in tolerances_of(solver).values()]
    return jnp.stack([jnp.asarray(x).astype(dtype_of(like)) for x in values])


def save(
    solver: AbstractSolver, problem: AbstractProblem, first: Vector, last: Vector, state: Any
) -> SavedState:
    """Returns `state` in its stored format. The solve began at `first`, and has reached `last`."""
    known = _merits(problem, [first, last]), _bounds(problem, last), _tolerances(solver, last)
    arrays = [jnp.asarray(x).astype(x.dtype) for x in jtu.tree_leaves(state) if is_array(x)]
    return SavedState(jnp.int32(VERSION), [first, last], *stop_gradient(known), arrays)


def _check_alike(saved: list[Array], wanted: list[Array], difference: str) -> None:
    if [(x.shape, x.dtype) for x in saved] != [(x.shape, x.dtype) for x in wanted]:
        raise ValueError(f"`state` is from another problem, with {difference}. {_AFRESH}")


def restore(
    solver: AbstractSolver, problem: AbstractProblem, y0: Any, fresh: Any, saved: SavedState
) -> tuple[Any, list[Failure]]:
    """Returns the state that `saved` holds, or for another problem's, `fresh` and a failure."""
    y, (arrays, skeleton) = to_vector(y0), split_arrays(fresh)
    shapes = [", ".join(map(describe, x)) for x in (saved.points[0], y)]
    _check_alike(saved.points[0], y, f"parameters of {shapes[0]} where `y0` has {shapes[1]}")
    _check_alike(saved.bounds, _bounds(problem, y), "other `bounds`")
    _check_alike(saved.arrays, arrays, "another solver, `history_length` or `aux`")

    same_bounds = jnp.array(True)
    for then, now in zip(saved.bounds, _bounds(problem, y)):
        same_bounds &= jnp.all((then == now) | (jnp.isnan(then) & jnp.isnan(now)))
    then, now = saved.losses, _merits(problem, saved.points)
    # Another device may round otherwise. But a constant in the loss must not hide a change.
    eps, size = problem.eps, jnp.where(jnp.isfinite(then), jnp.abs(then), 0)
    fall = jnp.nan_to_num(jnp.abs(then[0] - then[1]))
    slack = _ULPS * eps * size + eps**0.5 * jnp.minimum(size, fall) + eps**1.5 * fall
    close = jnp.abs(now - then) <= slack
    same_losses = jnp.all(close | (now == then) | (jnp.isnan(now) & jnp.isnan(then)))
    known = jnp.asarray(saved.version) == VERSION
    failures = [
        Failure(~known, _OTHER_VERSION),
        Failure(known & ~same_bounds, _OTHER_BOUNDS),
        Failure(known & same_bounds & ~same_losses, _OTHER_FUNCTION),
    ]

    usable = known & same_bounds & same_losses
    state = skeleton.fill(choose(usable, saved.arrays, arrays))
    retuned = usable & jnp.any(saved.tolerances != _tolerances(solver, y))
    options = (split_arrays(x)[0] for x in (solver._reopen(state), state))
    return skeleton.fill(choose(retuned, *options)), failures
