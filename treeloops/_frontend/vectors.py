"""A PyTree of parameters as a list of real arrays, and linear algebra on such lists.

The solvers and the implicit derivative work on a `Vector`, so that they need not know about
PyTrees, complex numbers or half precision. `to_vector` makes one of a user's PyTree, and
`from_vector` goes back. Only `ravel` concatenates the arrays. Everywhere else each array keeps its
own dtype and sharding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax import lax
from jaxtyping import Float

from .. import _jax
from .._arguments.trees import is_array
from .._jax import Array, Flag, Size

T = TypeVar("T")

Vector = list[Array]
# A real scalar. Under `vmap`, each problem of the batch has its own.
Real = Float[Array, ""]


def is_parameter(x: object) -> bool:
    """Whether `x` is a leaf that a solver changes: a floating-point or complex array."""
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def widest(*dtypes: np.dtype) -> np.dtype:
    """Returns the real dtype, of at least 32 bits, that is as precise as all of `dtypes`."""
    return jnp.dtype("float64" if max(jnp.finfo(t).bits for t in dtypes) > 32 else "float32")


def precision(*dtypes: np.dtype) -> float:
    """Returns the machine epsilon of the coarsest of `dtypes`."""
    return max(float(jnp.finfo(t).eps) for t in dtypes)


def to_vector(tree: Any) -> Vector:
    """Returns the inexact arrays of `tree`, as real arrays of at least 32 bits.

    A complex array gains a last axis of size 2, for its real and imaginary parts.
    """

    def real(x: Array) -> Array:
        parts = jnp.stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x
        return lax.convert_element_type(parts, widest(x.dtype))

    return [real(x) for x in jtu.tree_leaves(tree) if is_parameter(x)]


def from_vector(like: T, vector: Sequence[Array]) -> T:
    """Undoes `to_vector`. The structure, the dtypes and all other leaves come from `like`."""
    arrays = iter(vector)

    def restore(old: Any) -> Any:
        if not is_parameter(old):
            return old
        x = next(arrays)
        x = lax.complex(x[..., 0], x[..., 1]) if jnp.iscomplexobj(old) else x
        return x.astype(old.dtype)

    return jtu.tree_map(restore, like)


def dtype_of(vector: Vector) -> np.dtype:
    return widest(*(x.dtype for x in vector))


def _reduce(
    combine: Callable[[Array, Array], Array], vector: Vector, parts: Sequence[Array]
) -> Array:
    """Combines `parts`, one scalar for each array of `vector`, in the vector's widest dtype."""
    return functools.reduce(combine, [x.astype(dtype_of(vector)) for x in parts])


def dot(a: Vector, b: Vector) -> Real:
    # `jnp.vdot` has no sharding rule.
    return _reduce(jnp.add, a, [jnp.sum(x * y) for x, y in zip(a, b)])


def square(vector: Vector) -> Real:
    """Returns the squared Euclidean norm."""
    return dot(vector, vector)


def largest(vector: Vector) -> Real:
    """Returns the largest entry, or zero if no entry is positive."""
    return _reduce(jnp.maximum, vector, [jnp.max(x, initial=0) for x in vector])


def max_norm(vector: Vector) -> Real:
    return largest(magnitudes(vector))


def scale(factor: Real, vector: Vector) -> Vector:
    return [factor.astype(x.dtype) * x for x in vector]


def add(a: Vector, b: Vector) -> Vector:
    return [x + y for x, y in zip(a, b)]


def subtract(a: Vector, b: Vector) -> Vector:
    return [x - y for x, y in zip(a, b)]


def multiply(a: Vector, b: Vector) -> Vector:
    return [x * y for x, y in zip(a, b)]


def magnitudes(vector: Vector) -> Vector:
    return [jnp.abs(x) for x in vector]


def entries(vector: Vector) -> Size:
    """Returns the total number of entries."""
    return sum(x.size for x in vector)


def choose(when: Flag, a: T, b: object) -> T:
    """Returns the PyTree `a` if `when` is true, and otherwise `b`, which has the same structure."""
    return jtu.tree_map(lambda x, y: jnp.where(when, x, y), a, b)


def finite_part(vector: Vector) -> Vector:
    """Replaces the non-finite entries by zero, since even an unused NaN spreads in derivatives."""
    return [jnp.where(jnp.isfinite(x), x, 0) for x in vector]


def divide(a: Array, b: Array, otherwise: Array | float = 0.0) -> Array:
    """Returns `a / b` where that is finite, and `otherwise` elsewhere, with a finite derivative."""
    is_finite = jnp.abs(a) < jnp.abs(b) * jnp.finfo(b.dtype).max
    return jnp.where(is_finite, jnp.where(is_finite, a, 0) / jnp.where(is_finite, b, 1), otherwise)


def ravel(vector: Vector) -> Array:
    """Concatenates a vector into one flat array, replicated over any explicit mesh axes."""

    def flat(x: Array) -> Array:
        whole = _jax.reshaped(jax.typeof(x), x.shape, (None,) * x.ndim)
        return _jax.conform(x, whole).ravel().astype(dtype_of(vector))

    return jnp.concatenate([flat(x) for x in vector])


def unravel(like: Vector, flat: Array) -> Vector:
    """Undoes `ravel`, giving each array the shape, dtype and sharding of its match in `like`."""
    parts = lax.split(flat, [x.size for x in like])
    return [_jax.conform(part.reshape(x.shape), jax.typeof(x)) for part, x in zip(parts, like)]
