"""The limited-memory inverse Hessian.

This is the two-loop recursion in block form (Byrd, Nocedal and Schnabel, 1994). With the
pairs `(s, y)` scaled so that `s . y = 1`, and `R[i, j] = s[i] . y[j]` for `i` no newer than
`j`, each loop is a triangular solve with `R`. Keeping `R^-1` makes that one product, and
needs no order among the slots, so lanes with different histories share all their work.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._jax import Value
from .._rows import put
from .._vectors import Vector, add, divide, dot, dtype_of, scale, subtract

# The default on a GPU or a TPU is too coarse for curvature.
matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def _contract(rows: Value, other: Value) -> Value:
    """`(m, *shape)` with `(*shape,)` or with `(k, *shape)`."""
    axes = tuple(range(1, rows.ndim)), tuple(range(other.ndim - rows.ndim + 1, other.ndim))
    sharding = jax.P() if any(_jax.spec(jax.typeof(rows))) else None
    return lax.dot_general(
        rows, other, (axes, ((), ())), lax.Precision.HIGHEST, out_sharding=sharding
    )


def products(rows: Vector, other: Vector) -> Value:
    """The dot product of each stacked vector in `rows` with `other`, or with each of its."""
    parts = [_contract(x, y).astype(dtype_of(rows)) for x, y in zip(rows, other)]
    return functools.reduce(jnp.add, parts)


def combine(weights: Value, rows: Vector) -> Vector:
    return [
        jnp.tensordot(weights.astype(x.dtype), x, 1, precision=lax.Precision.HIGHEST)
        for x in rows
    ]


class Memory(NamedTuple):
    s: Vector
    y: Vector
    # Zero in the rows and columns of empty slots, which are thereby ignored.
    r_inverse: Value
    # The pairs stored since the last restart. The next goes in slot `count % length`.
    count: Value
    # The initial inverse Hessian is this multiple of the identity.
    gamma: Value

    @staticmethod
    def empty(like: Vector, length: int) -> "Memory":
        rows = [_jax.stacked_zeros(jax.typeof(x), length) for x in like]
        dtype = dtype_of(like)
        return Memory(rows, rows, jnp.zeros((length, length), dtype), jnp.int32(0), jnp.ones((), dtype))

    @property
    def length(self) -> int:
        return len(self.r_inverse)

    def ages(self) -> Value:
        """Zero for the newest slot. A slot is in use if its age is below `count`."""
        return (self.count - 1 - jnp.arange(self.length, dtype=jnp.int32)) % self.length

    def restarted(self, when: Value) -> "Memory":
        return self._replace(
            r_inverse=jnp.where(when, 0, self.r_inverse), count=jnp.where(when, 0, self.count)
        )

    def updated(self, s: Vector, y: Vector, curvature: Value, when: Value) -> "Memory":
        """Adds a pair with `s . y = curvature`, in place of the oldest."""
        factor = jnp.where(when, lax.rsqrt(jnp.where(when, curvature, 1)), 0)
        s, y = scale(factor, s), scale(factor, y)
        slot = jnp.where(when, self.count % self.length, -1)
        all_s = [put(rows, slot, x, "set") for rows, x in zip(self.s, s)]
        all_y = [put(rows, slot, x, "set") for rows, x in zip(self.y, y)]

        # The inverse of a triangular matrix without its first row and column is that part
        # of its inverse; a new last column follows by back-substitution.
        new = jnp.arange(self.length, dtype=jnp.int32) == slot
        kept = jnp.where(new[:, None] | new[None, :], 0, self.r_inverse)
        column = jnp.where(new, 1, -matmul(kept, products(all_s, y)))
        r_inverse = jnp.where(new[None, :], column[:, None], kept)
        gamma = divide(jnp.ones_like(self.gamma), dot(y, y), self.gamma)
        return Memory(all_s, all_y, r_inverse, self.count + when.astype(jnp.int32), gamma)

    def direction(self, gradient: Vector) -> Vector:
        """`-H @ gradient`."""
        alpha = matmul(self.r_inverse, products(self.s, gradient))
        r = scale(self.gamma, subtract(combine(alpha, self.y), gradient))
        beta = matmul(-alpha - products(self.y, r), self.r_inverse)
        return add(r, combine(beta, self.s))
