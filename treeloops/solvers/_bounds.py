"""Box constraints, and the search direction of L-BFGS-B.

The method is that of Byrd, Lu, Nocedal and Zhu (1995), with the projected subspace step of
Morales and Nocedal (2011). The Cauchy point is found by a few Newton steps along the
projected gradient path, as visiting its breakpoints one by one does not vectorise.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax import lax
from jaxtyping import ArrayLike

from .. import _jax
from .._arguments.checks import describe, leaf_name
from .._arguments.trees import is_array
from .._frontend.vectors import (
    Real,
    Vector,
    add,
    choose,
    divide,
    dot,
    is_parameter,
    largest,
    multiply,
    scale,
    smallest,
    subtract,
    widest,
)
from .._jax import Array, Flag, Index
from .._memory.cost_model import cost_model
from ._inverse_hessian import Memory, combine, matvec, products

_CAUCHY_ITERATIONS = 12


def spread_bounds(bounds: Any, y0: Any) -> tuple[list, list]:
    """The lower and the upper bound of each leaf of `y0`, checked as far as is possible."""
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(
            f"`bounds` must be a pair `(lower, upper)`, not {describe(bounds)}. If it has a pair "
            "for each entry, as in SciPy, pass `tuple(zip(*bounds))`."
        )
    leaves = jtu.tree_leaves_with_path(y0)
    paths = {path for path, _ in leaves}
    if () in paths and isinstance(bounds, list) and all(isinstance(x, tuple) for x in bounds):
        raise TypeError(
            "`bounds` looks like SciPy's list, with a pair for each entry. Here it is one pair "
            "`(lower, upper)`: pass `tuple(zip(*bounds))`."
        )
    # A list in the place of an array stands for its entries.
    is_leaf = lambda path, x: x is None or (path in paths and isinstance(x, list | tuple))
    sides = []
    for side, prefix, default in zip(("lower", "upper"), bounds, (-np.inf, np.inf)):
        named, treedef = jtu.tree_flatten_with_path(prefix, is_leaf, is_leaf_takes_path=True)
        values = [value for _, value in named]
        try:
            subtrees = treedef.flatten_up_to(y0)
        except ValueError as error:
            raise ValueError(f"The {side} bound is not a PyTree prefix of `y0`: {error}") from None
        values = [v for v, sub in zip(values, subtrees) for _ in jtu.tree_leaves(sub)]
        sides.append([_checked_bound(side, v, default, *leaf) for v, leaf in zip(values, leaves)])
    for (path, _), lower, upper in zip(leaves, *sides):
        if not (_jax.is_traced(lower) or _jax.is_traced(upper)):
            lower, upper = np.asarray(lower), np.asarray(upper)
            if not np.all((lower <= upper) & (lower < np.inf) & (upper > -np.inf)):
                raise ValueError(
                    f"The bounds of {leaf_name('y0', path)} are crossed or NaN: every lower "
                    "bound must be at most its upper bound, and leave a finite point."
                )
    return sides[0], sides[1]


def _stacked(name: str, entries: list | tuple, default: float) -> ArrayLike:
    filled = jtu.tree_map(
        lambda x: default if x is None else x, entries, is_leaf=lambda x: x is None
    )
    traced = any(map(_jax.is_traced, jtu.tree_leaves(filled)))
    try:
        return (jnp if traced else np).asarray(filled, float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is not a regular list of real numbers: {error}") from None


def _checked_bound(side: str, bound: Any, default: float, path: tuple, y: Any) -> ArrayLike:
    if bound is None or not (is_parameter(y) or isinstance(y, float | complex)):
        return np.float64(default)
    name = f"The {side} bound of {leaf_name('y0', path)}"
    if isinstance(bound, list | tuple):
        bound = _stacked(name, bound, default)
    if not (is_array(bound) or isinstance(bound, int | float)) or jnp.iscomplexobj(bound):
        raise TypeError(f"{name} must be a real number or array, not {describe(bound)}.")
    if jnp.iscomplexobj(y):
        raise TypeError(f"{name} must be `None`, since complex numbers have no order.")
    shape, target = np.shape(bound), np.shape(y)
    if len(shape) > len(target) or any(a not in (1, b) for a, b in zip(shape[::-1], target[::-1])):
        raise ValueError(f"{name} has shape {shape}, which does not broadcast to {target}.")
    return bound if is_array(bound) else np.float64(bound)


class Box(NamedTuple):
    lower: Vector
    upper: Vector

    @staticmethod
    def around(y0: Any, lower: list, upper: list) -> "Box":
        def side(bounds: list) -> Vector:
            pairs = [(b, y) for b, y in zip(bounds, jtu.tree_leaves(y0)) if is_parameter(y)]
            # Rounded to the leaf's dtype first, since that is where it is evaluated.
            rounded = [(b.astype(jnp.finfo(y.dtype).dtype), y) for b, y in pairs]
            return [
                lax.broadcast_to_rank(b, y.ndim + jnp.iscomplexobj(y)).astype(widest(y.dtype))
                for b, y in rounded
            ]

        return Box(side(lower), side(upper))

    def is_valid(self) -> Flag:
        return jnp.all(
            jnp.stack(
                [jnp.all((lo <= hi) & (lo < jnp.inf) & (hi > -jnp.inf)) for lo, hi in zip(*self)]
            )
        )

    def project(self, y: Vector) -> Vector:
        # Not `clip`, whose derivative at a bound is shared between its arguments.
        return [jnp.where(x <= lo, lo, jnp.where(x >= hi, hi, x)) for x, lo, hi in zip(y, *self)]

    def projected_gradient(self, y: Vector, gradient: Vector) -> Vector:
        """`y - project(y - gradient)`, without the cancellation."""
        return [jnp.clip(g, x - hi, x - lo) for g, x, lo, hi in zip(gradient, y, *self)]

    def blocked(self, y: Vector, gradient: Vector, margin: ArrayLike = 0.0) -> Vector:
        """Where a bound, no farther away than `margin`, stops descent."""
        return [
            (lo == hi)
            | (jnp.where(g > 0, x - lo, hi - x) <= jnp.asarray(margin, x.dtype)) & (g != 0)
            for g, x, lo, hi in zip(gradient, y, *self)
        ]

    def free_gradient(self, y: Vector, gradient: Vector) -> Vector:
        return [jnp.where(b, 0, g) for b, g in zip(self.blocked(y, gradient), gradient)]

    def facing(self, direction: Vector) -> Vector:
        """The bound that each entry moves towards."""
        return [jnp.where(d > 0, hi, lo) for d, lo, hi in zip(direction, *self)]

    def _room(self, y: Vector, direction: Vector) -> Vector:
        walls = self.facing(direction)
        return [divide(w - x, d, jnp.inf) for w, x, d in zip(walls, y, direction)]

    def farthest_wall(self, y: Vector, gradient: Vector) -> Array:
        """The distance, in the max-norm, to the corner that descent heads for."""
        walls = self.facing([-g for g in gradient])
        return largest(
            [jnp.where(g == 0, 0, jnp.abs(w - x)) for g, w, x in zip(gradient, walls, y)]
        )

    def open_size(self, y: Vector, gradient: Vector) -> Real:
        """The largest of the entries that no wall lies ahead of."""
        walls = self.facing([-g for g in gradient])
        return largest([jnp.where(jnp.isinf(w), jnp.abs(x), 0) for w, x in zip(walls, y)])

    def longest_step(self, y: Vector, direction: Vector) -> Array:
        return smallest(self._room(y, direction))

    def move(self, y: Vector, direction: Vector, step: Real) -> Vector:
        """`y + step * direction`, landing exactly on a bound that it reaches."""
        moved = self.project(add(y, scale(step, direction)))
        return [
            jnp.where(room * (1 - 4 * jnp.finfo(x.dtype).eps) <= step.astype(x.dtype), wall, x)
            for x, room, wall in zip(moved, self._room(y, direction), self.facing(direction))
        ]


def _masked(mask: Vector, vector: Vector) -> Vector:
    return [jnp.where(lax.broadcast_to_rank(m, x.ndim), x, 0) for m, x in zip(mask, vector)]


class _Model:
    """The Hessian `B = (I - W M^-1 W^T) / gamma`, with `W = [sqrt(gamma) Y, S / sqrt(gamma)]`.

    It takes and gives vectors in multiples of `unit`, which the memory's pairs are not in.
    """

    def __init__(self, memory: Memory, unit: Vector) -> None:
        self.memory, self.root = memory, jnp.sqrt(memory.gamma)
        self.unit, self.per_unit = unit, [1 / u for u in unit]
        ages = memory.ages()
        self.newer = ages[:, None] < ages[None, :]
        self.used = jnp.tile(ages < memory.count, 2)
        self.identity = jnp.eye(memory.length, dtype=self.root.dtype)

    def project(self, v: Vector) -> Array:
        y = products(self.memory.y, multiply(self.unit, v)) * self.root
        s = products(self.memory.s, multiply(self.per_unit, v)) / self.root
        return jnp.where(self.used, jnp.concatenate([y, s]), 0)

    def expand(self, weights: Array) -> Vector:
        y, s = jnp.split(weights, 2)
        y, s = combine(y * self.root, self.memory.y), combine(s / self.root, self.memory.s)
        return add(multiply(self.unit, y), multiply(self.per_unit, s))

    def middle(self, free: Vector | None) -> Array:
        """`M - W_F^T W_F` for the `free` entries `F`, arranged so that nothing cancels."""
        s = [rows * u[None] for rows, u in zip(self.memory.s, self.per_unit)]
        y, gamma = [rows * u[None] for rows, u in zip(self.memory.y, self.unit)], self.memory.gamma
        held = s if free is None else _masked([~f for f in free], s)
        corner, cross = -self.identity, jnp.where(self.newer, products(held, y), 0)
        if free is not None:
            loose = _masked(free, y)
            corner -= products(loose, y) * gamma
            cross -= jnp.where(self.newer, 0, products(s, loose))
        matrix = jnp.block([[corner, cross.T], [cross, products(held, s) / gamma]])
        spare = jnp.eye(len(matrix), dtype=matrix.dtype)
        return jnp.where(self.used[:, None] & self.used[None, :], matrix, spare)


def _eliminate(matrix: Array) -> Array:
    """The inverse, by Gauss-Jordan elimination with partial pivoting."""
    index = jnp.arange(len(matrix), dtype=jnp.int32)

    def clear(both: Array, column: Index) -> tuple[Array, None]:
        pivot = lax.argmax(jnp.where(index >= column, jnp.abs(both[:, column]), -1), 0, jnp.int32)
        row, here = both[pivot] / both[pivot, column], (index == column)[:, None]
        both = jnp.where((index == pivot)[:, None], both[column][None], both)
        return jnp.where(here, row[None], both - both[:, column, None] * row[None]), None

    both = jnp.concatenate([matrix, jnp.eye(len(matrix), dtype=matrix.dtype)], axis=1)
    return lax.scan(clear, both, index)[0][:, len(matrix) :]


@jax.custom_jvp
def _inverse(matrix: Array) -> Array:
    """Zeros if the matrix is singular, which leaves a scaled gradient step."""
    inverse = jnp.linalg.inv(matrix) if cost_model().solver.calls_lapack else _eliminate(matrix)
    return jnp.where(jnp.all(jnp.isfinite(inverse)), inverse, 0)


@_inverse.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # In terms of the result, so that it is finite when the matrix is singular.
    inverse = _inverse(*primals)
    return inverse, -jnp.linalg.multi_dot([inverse, *tangents, inverse], precision="highest")


def _cauchy_step(
    box: Box, y: Vector, g: Vector, memory: Memory, unit: Vector, inverse: Array
) -> Array:
    """A `t` near the first minimum of the model along `project(y - t g)`."""
    model, gamma = _Model(memory, unit), memory.gamma

    def examine(t: Real) -> tuple[Array, Array]:
        point = box.project(subtract(y, scale(t, g)))
        z, downhill = subtract(point, y), box.free_gradient(point, g)
        wz, wd = model.project(z), model.project(downhill)
        value = dot(g, z) + (dot(z, z) - jnp.sum(wz * matvec(inverse, wz))) / gamma / 2
        length = dot(downhill, downhill)
        fall = length + (dot(downhill, z) - jnp.sum(wd * matvec(inverse, wz))) / gamma
        curvature = (length - jnp.sum(wd * matvec(inverse, wd))) / gamma
        return value, jnp.maximum(divide(fall, curvature), 0)

    def improve(state: tuple) -> tuple:
        count, t, value, ahead = state
        new_value, new_ahead = examine(t + ahead)
        better = (count == 0) | (new_value < value)
        new = choose(better, (t + ahead, new_value, new_ahead), (t, value, ahead / 3))
        return count + 1, *new

    def unsettled(state: tuple) -> Array:
        count, t, _, ahead = state
        return (count == 0) | ((count < _CAUCHY_ITERATIONS) & (ahead > 0.01 * t))

    zero = jnp.zeros_like(gamma)
    return lax.while_loop(unsettled, improve, (jnp.zeros_like(zero, jnp.int32), zero, zero, zero))[
        1
    ]


def bounded_direction(
    box: Box, y: Vector, gradient: Vector, memory: Memory, unit: Vector
) -> Vector:
    """A descent direction whose whole step stays in the box."""
    model = _Model(memory, unit)
    # The units are powers of two, so this rounds nothing.
    unbounded, y, *sides = (
        multiply(model.per_unit, x) for x in (memory.direction(gradient, unit), y, *box)
    )
    box, gradient = Box(*sides), multiply(unit, gradient)
    inverse = _inverse(model.middle(None))
    t = _cauchy_step(*lax.stop_gradient((box, y, gradient, memory, unit, inverse)))
    cauchy = box.project(subtract(y, scale(t, gradient)))
    free = [~b for b in box.blocked(cauchy, gradient)]

    # Minimise the model over the free entries, with the others held at their bounds.
    held = _masked([~f for f in free], subtract(cauchy, y))
    coupling = model.expand(matvec(inverse, model.project(held)))
    rhs = _masked(free, subtract(coupling, scale(memory.gamma, gradient)))
    weights = matvec(_inverse(model.middle(free)), model.project(rhs))
    step = add(rhs, _masked(free, model.expand(weights)))
    # With nothing held, the inverse form gives the same step with less rounding.
    none_held = largest([(~f).astype(x.dtype) for f, x in zip(free, y)]) == 0
    step = choose(none_held, unbounded, add(step, held))

    def within(step: Vector) -> Vector:
        return Box(subtract(box.lower, y), subtract(box.upper, y)).project(step)

    # If projecting spoils descent, go from the Cauchy point only as far as the box allows.
    to_cauchy = within(scale(-t, gradient))
    onward = subtract(step, to_cauchy)
    fraction = jnp.clip(box.longest_step(cauchy, onward), 0, 1)
    truncated = within(add(to_cauchy, scale(fraction, onward)))
    return multiply(unit, choose(dot(gradient, within(step)) < 0, within(step), truncated))
