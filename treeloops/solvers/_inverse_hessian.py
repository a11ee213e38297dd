"""The limited-memory inverse Hessian.

This is the two-loop recursion in block form (Byrd, Nocedal and Schnabel, 1994). With the
pairs `(s, y)` scaled so that `s . y = 1`, and `R[i, j] = s[i] . y[j]` for `i` no newer than
`j`, each loop is a triangular solve with `R`. Keeping `R^-1` makes that one product, and
needs no order among the slots, so lanes with different histories share all their work.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from .. import _jax
from .._arguments.records import Record
from .._frontend.vectors import (
    Real,
    Vector,
    add,
    choose,
    divide,
    dot,
    dtype_of,
    multiply,
    scale,
    subtract,
)
from .._ir.rows import put
from .._jax import Array, Flag
from .._memory.cost_model import cost_model
from .._rewrites.precision import exact


def matvec(matrix: Float[Array, "m n"], vector: Float[Array, " n"]) -> Float[Array, " m"]:
    return jnp.sum(matrix * vector[None, :], axis=1)


def _contract(rows: Array, other: Array) -> Array:
    """`(m, *shape)` with `(*shape,)` or with `(k, *shape)`."""
    own = tuple(range(1, rows.ndim))
    if other.ndim < rows.ndim and other.size <= cost_model().solver.elementwise_entries:
        return jnp.sum(rows * other[None], axis=own)
    axes = own, tuple(range(other.ndim - len(own), other.ndim))
    sharding = jax.P() if any(_jax.spec(jax.typeof(rows))) else None
    return lax.dot_general(rows, other, (axes, ((), ())), exact(rows, other), out_sharding=sharding)


def products(rows: Vector, other: Vector) -> Array:
    """The dot product of each stacked vector in `rows` with `other`, or with each of its."""
    parts = [_contract(x, y).astype(dtype_of(rows)) for x, y in zip(rows, other)]
    return functools.reduce(jnp.add, parts)


def combine(weights: Array, rows: Vector) -> Vector:
    def weighted_sum(x: Array) -> Array:
        w = weights.astype(x.dtype)
        model = cost_model()
        if len(
            x
        ) <= model.solver.unrolled_history and x.size <= model.solver.elementwise_entries * len(x):
            return functools.reduce(lax.add, (w[j] * x[j] for j in range(len(x))))
        return jnp.tensordot(w, x, 1, precision=exact(w, x))

    return [weighted_sum(x) for x in rows]


# XLA's CPU runtime runs a loop on one thread if none of its arrays is larger than this.
_SERIAL_BYTES = 512


class Memory(Record):
    s: Vector
    y: Vector
    # A copy of the newest pair.
    newest: tuple[Vector, Vector]
    # Each `s . gradient`. The change in these gives each `s . y` without another pass.
    slopes: Float[Array, " length"]
    # In blocks of rows. Zero in the rows and columns of empty slots, which hides those.
    r_inverse: list[Float[Array, "_ length"]]
    # The pairs stored since the last restart. The next goes in slot `count % length`.
    count: Int[Array, ""]
    # The initial inverse Hessian is diagonal: this multiple of each unit squared.
    gamma: Real

    @staticmethod
    def empty(like: Vector, length: int) -> "Memory":
        rows = [_jax.stacked_zeros(jax.typeof(x), length) for x in like]
        dtype = dtype_of(like)
        r_inverse = jnp.zeros((length, length), dtype)
        history_bytes = max(x.size for x in rows) * dtype.itemsize
        # Halving the one array that is just too large keeps a small solve on one thread.
        # States are saved, so every platform gets the CPU's shapes.
        halve = max(history_bytes, r_inverse.nbytes // 2) <= _SERIAL_BYTES < r_inverse.nbytes
        blocks = list(jnp.array_split(r_inverse, 2 if halve else 1))
        zeros, slopes = [jnp.zeros_like(x) for x in like], jnp.zeros(length, dtype)
        return Memory(rows, rows, (zeros, zeros), slopes, blocks, jnp.int32(0), jnp.ones((), dtype))

    @property
    def length(self) -> int:
        return len(self.slopes)

    def ages(self) -> Int[Array, " length"]:
        """Zero for the newest slot. A slot is in use if its age is below `count`."""
        return (self.count - 1 - jnp.arange(self.length, dtype=jnp.int32)) % self.length

    def _by_block(self, vector: Array) -> list[tuple[Array, Array]]:
        return list(zip(self.r_inverse, jnp.array_split(vector, len(self.r_inverse))))

    def _overlap(self, s: Vector, y: Vector, curvature: Real, store: Flag) -> tuple[Array, Array]:
        """The multiples of the newest `y` and `s` to subtract, to make a pair conjugate to it.

        On a quadratic the two are equal, and the corrected pair is the one that an exact line
        search would have given. Elsewhere they are zero.
        """
        a, b = dot(self.newest[0], y), dot(s, self.newest[1])
        rest = curvature - a * b
        quadratic = ((a - b) ** 2 <= 1e-4 * rest) & (rest > 1e-4 * curvature)
        return choose(store & quadratic & (self.count > 0) & (self.length > 1), (a, b), (0, 0))

    def updated(
        self,
        s: Vector,
        y: Vector,
        curvature: Real,
        gradient: Vector,
        *,
        store: Flag,
        restart: Flag,
    ) -> "Memory":
        """Moves to a new `gradient`, and may store a pair for which `s . y = curvature`."""
        a, b = self._overlap(s, y, curvature, store)
        factor = jnp.where(store, lax.rsqrt(jnp.where(store, curvature - a * b, 1)), 0)
        s = scale(factor, subtract(s, scale(b, self.newest[0])))
        y = scale(factor, subtract(y, scale(a, self.newest[1])))
        # Or XLA would work them out for each use, from a copy of the last pair.
        s, y = lax.optimization_barrier((s, y))
        slot = jnp.where(store, lax.rem(self.count, jnp.int32(self.length)), -1)
        all_s = [put(rows, slot, x, "set") for rows, x in zip(self.s, s)]
        all_y = [put(rows, slot, x, "set") for rows, x in zip(self.y, y)]
        slopes = products(all_s, gradient)

        # The inverse of a triangular matrix without its first row and column is that part
        # of its inverse; a new last column follows by back-substitution. `against` is that of
        # the uncorrected pair, whose correction changes one entry of the result.
        new = jnp.arange(self.length, dtype=jnp.int32) == slot
        against = jnp.where(new, 0, factor * (slopes - self.slopes))
        r_inverse = []
        shifts = jnp.array_split(jnp.where(self.ages() == 0, factor * a, 0), len(self.r_inverse))
        for (block, new_row), shift in zip(self._by_block(new), shifts):
            column = jnp.where(new_row, 1, shift - matvec(block, against))
            kept = jnp.where(jnp.logical_or(new_row[:, None], restart), 0, block)
            r_inverse.append(jnp.where(new[None, :], column[:, None], kept))
        count = jnp.where(restart, 0, self.count + store.astype(jnp.int32))
        newest = choose(store, (s, y), self.newest)
        return Memory(all_s, all_y, newest, slopes, r_inverse, count, self.gamma)

    def fitted(self, unit: Vector, when: Flag) -> "Memory":
        """With the `gamma` that suits the newest pair in these units, if there is one."""
        y = multiply(unit, self.newest[1])
        gamma = divide(jnp.ones_like(self.gamma), dot(y, y), self.gamma)
        return self.replace(gamma=jnp.where(when & (self.count > 0), gamma, self.gamma))

    def stiffness(self) -> Real:
        """The largest curvature in any pair, those that a restart has hidden included."""
        squares = [jnp.sum(x * x, axis=tuple(range(1, x.ndim))) for x in self.y]
        return jnp.max(functools.reduce(jnp.add, [x.astype(self.gamma.dtype) for x in squares]))

    def direction(self, gradient: Vector, unit: Vector) -> Vector:
        """`-H @ gradient`, for the gradient of the last update."""
        alpha = jnp.concatenate([matvec(block, self.slopes) for block in self.r_inverse])
        r = multiply(unit, subtract(combine(alpha, self.y), gradient))
        r = multiply(unit, scale(self.gamma, r))
        parts = self._by_block(-alpha - products(self.y, r))
        beta = functools.reduce(jnp.add, [matvec(block.T, part) for block, part in parts])
        return add(r, combine(beta, self.s))
