"""The limited-memory approximation `H` of the inverse Hessian.

The inputs are *pairs* `(s, y)`: a step, and the change in the gradient over that step. The output
is the search direction `-H @ gradient`.

This is the two-loop recursion in block form (Byrd, Nocedal and Schnabel, 1994). With the pairs
scaled so that `s . y = 1`, and `R[i, j] = s[i] . y[j]` for `i` no newer than `j`, each loop is a
triangular solve with `R`. Keeping the inverse of `R` makes that solve one product, and needs no
order among the slots, so lanes of a `vmap` with different histories share all their work.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from ... import _jax
from ..._arguments.records import Record
from ..._frontend.vectors import (
    Real,
    Vector,
    add,
    choose,
    divide,
    dtype_of,
    multiply,
    scale,
    subtract,
)
from ..._ir.rows import put
from ..._jax import Array, Flag
from .._kernels import computed_once, reduced
from .._rows import combine, products

# The loss counts as quadratic over two pairs if their two cross products differ, in square, by less
# than this share of the new curvature. At least this share of the curvature must be new.
_QUADRATIC = 1e-4


def _matvec(matrix: Float[Array, "m m"], vector: Float[Array, " m"]) -> Float[Array, " m"]:
    return jnp.sum(matrix * vector[None, :], axis=1)


class Pair(NamedTuple):
    s: Vector
    y: Vector
    # The product `s . y`.
    curvature: Real
    # Whether the pair is to be stored.
    store: Flag


class History(Record):
    """The last few pairs, each in a slot."""

    s: Vector
    y: Vector
    # A copy of the newest pair, which is cheaper to read under `vmap` than its slot is.
    newest: tuple[Vector, Vector]
    # The product of each `s` with the gradient. The change in these gives each `s . y` of a new
    # pair with no further pass over the history.
    slopes: Float[Array, " length"]
    # The rows and columns of an empty slot are zero, which hides whatever that slot holds.
    r_inverse: Float[Array, "length length"]
    # The number of pairs stored since the last restart. The next goes in slot `count % length`.
    count: Int[Array, ""]
    # The recursion starts from a diagonal matrix: `gamma` times the square of each entry's scale.
    gamma: Real

    @staticmethod
    def empty(like: Vector, length: int) -> "History":
        rows = [_jax.stacked_zeros(jax.typeof(x), length) for x in like]
        dtype, zeros = dtype_of(like), [jnp.zeros_like(x) for x in like]
        slopes, r_inverse = jnp.zeros(length, dtype), jnp.zeros((length, length), dtype)
        none, one = jnp.int32(0), jnp.ones((), dtype)
        return History(rows, rows, (zeros, zeros), slopes, r_inverse, none, one)

    @property
    def length(self) -> int:
        return len(self.slopes)

    def at(self, gradient: Vector) -> "History":
        """Returns the history with the slopes of another gradient."""
        return self.replace(slopes=products(self.s, gradient))

    def _overlap(self, pair: Pair) -> tuple[Real, Real]:
        """Returns the multiples of the newest `y` and `s` that make `pair` conjugate to those.

        On a quadratic the two multiples are equal, and subtracting them gives the pair that an
        exact line search would have given. Elsewhere they are returned as zero.
        """
        a, b = reduced([multiply(self.newest[0], pair.y), multiply(pair.s, self.newest[1])])
        rest = pair.curvature - a * b
        quadratic = ((a - b) ** 2 <= _QUADRATIC * rest) & (rest > _QUADRATIC * pair.curvature)
        return choose(pair.store & quadratic & (self.count > 0) & (self.length > 1), (a, b), (0, 0))

    def updated(self, pair: Pair, gradient: Vector, scales: Vector, restart: Flag) -> "History":
        """Returns the history at a new `gradient`, with `pair` stored if that is wanted.

        A pair can be stored only if `slopes` are those of `gradient - pair.y`. A `restart` forgets
        all pairs.
        """
        store = pair.store & ~restart
        length = jnp.int32(self.length)
        last = lax.rem(self.count - 1, length)
        a, b = self._overlap(pair)
        factor = jnp.where(store, lax.rsqrt(jnp.where(store, pair.curvature - a * b, 1)), 0)
        a, b, factor, store = computed_once((a, b, factor, store))
        s = scale(factor, subtract(pair.s, scale(b, self.newest[0])))
        y = scale(factor, subtract(pair.y, scale(a, self.newest[1])))
        # Without the barrier, XLA would compute these for each use, from a copy of the last pair.
        s, y = lax.optimization_barrier((s, y))
        slot = jnp.where(store, lax.rem(self.count, length), -1)
        all_s = [put(rows, slot, x, "set") for rows, x in zip(self.s, s)]
        all_y = [put(rows, slot, x, "set") for rows, x in zip(self.y, y)]
        slopes = products(all_s, gradient)

        # Dropping the first row and column of a triangular matrix drops the same part of its
        # inverse, and a new last column follows by back-substitution. `against` is the column of
        # the uncorrected pair, and the correction changes one entry of the result.
        slots = jnp.arange(self.length, dtype=jnp.int32)
        new, previous = slots == slot, slots == last
        against = jnp.where(new, 0, factor * (slopes - self.slopes))
        column = jnp.where(previous, factor * a, 0) - _matvec(self.r_inverse, against)
        kept = jnp.where(new[:, None] | restart, 0, self.r_inverse)
        scaled = multiply(scales, y)
        return History(
            s=all_s,
            y=all_y,
            newest=choose(store, (s, y), self.newest),
            slopes=slopes,
            r_inverse=jnp.where(new[None, :], jnp.where(new, 1, column)[:, None], kept),
            count=jnp.where(restart, 0, self.count + store.astype(jnp.int32)),
            gamma=divide(
                store.astype(factor.dtype), reduced([multiply(scaled, scaled)])[0], self.gamma
            ),
        )

    def direction(self, gradient: Vector, scales: Vector) -> Vector:
        """Returns `-H @ gradient`, for the gradient that `slopes` belong to."""
        alpha = _matvec(self.r_inverse, self.slopes)
        r = multiply(scales, subtract(combine(alpha, self.y), gradient))
        r = multiply(scales, scale(self.gamma, r))
        beta = _matvec(self.r_inverse.T, -alpha - products(self.y, r))
        return add(r, combine(beta, self.s))
