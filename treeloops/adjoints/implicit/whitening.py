"""Inverts a small symmetric matrix in `float32`, to more digits than its entries hold.

The input is the function `matvec` that multiplies a flat vector by a matrix `H`. The output is a
*whitening*: a basis in which `H` is the identity, up to signs.

Rounding the entries of a Hessian such as `X.T @ X` costs the square of the condition number of `X`.
Products with that Hessian, which JAX computes as `X.T @ (X @ v)`, lose only the first power. So
each round forms the matrix again, from products, in the basis that the last round found. There the
matrix is nearly the identity, and rounding its entries does little harm.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from ..._jax import Array, Flag
from .linear_methods import Flat, Linear, max_norm, probe

# The number of solves that follow the first. Each solves for the residual that is left.
CORRECTIONS = 2

_ROUNDS = 3
_PROBES = 3
# The error of one solve is measured in the Hessian's own norm, on a few fixed pseudo-random
# vectors. An error below this is not worth another round.
_GOOD = 1e-3
# The largest error of one solve that passes. It also limits the error of a corrected solve, with
# each entry measured in its own units.
_TOLERABLE = 0.02
# Below this error, every direction is known to be determined.
_RESOLVED = 0.5
# A matrix counts as symmetric if mirrored entries differ by less than this share of the diagonal,
# and neither is less than this share of the other.
_MIRRORED = 1e-3


class Whitening(NamedTuple):
    """A basis in which `basis.T @ H @ basis` is a diagonal matrix of `signs`, if it is `valid`.

    If the whitening is not valid, `signs` is zero, so `solve` gives zero. `basis` is then zero too,
    unless it is still good enough for `accepts` to measure a residual with.
    """

    basis: Float[Array, "n n"]
    signs: Flat
    valid: Flag

    def solve(self, rhs: Flat) -> Flat:
        """Returns the `x` that solves `H @ x = rhs`."""
        # Forming the inverse as one matrix would round away all but its largest directions.
        return self.basis @ (self.signs * (rhs @ self.basis))

    def accepts(self, residual: Flat, rhs: Flat) -> Flag:
        """Whether `residual` is small beside `rhs`, in the Hessian's own norm.

        In that norm, a barely determined direction counts as much as any other.
        """
        return max_norm(residual @ self.basis) <= _TOLERABLE * max_norm(rhs @ self.basis)


def _is_symmetric(matrix: Float[Array, "n n"]) -> Flag:
    """Whether `matrix`, which is scaled to a unit diagonal, can be treated as symmetric.

    The test is strict, because treating a nearly symmetric matrix as symmetric would leak large
    unknowns into small ones.
    """
    near = jnp.abs(matrix - matrix.T) <= _MIRRORED
    return jnp.all(near & (jnp.abs(matrix) >= _MIRRORED * jnp.abs(matrix.T)))


def whitened(matvec: Linear, like: Flat, eps: float, known_symmetric: bool) -> Whitening:
    """Returns the whitening of the matrix `matvec`, which acts on vectors like `like`.

    `eps` is the machine epsilon of the problem. Unless the matrix is `known_symmetric`, its
    symmetry is tested, and the whitening is not valid if the test fails.
    """

    def transformed(basis: Array, vectors: Array) -> Array:
        """Returns `basis.T @ H @ v` for each row `v` of `vectors`."""
        # The products run one at a time, since each may need as much memory as the user's whole
        # function.
        return lax.map(matvec, vectors) @ basis

    probes = jnp.stack([probe(like, k) for k in range(_PROBES)])

    def improve(state: tuple) -> tuple:
        """Forms the matrix in the current basis, and changes to its scaled eigenvectors.

        The state holds the round, the basis, the signs, the units of the unknowns (from the
        diagonal of `H`), and the error of one solve in that basis. The rounds end when that error
        is small, or after `_ROUNDS`.
        """
        count, basis, _, units, _ = state
        matrix = transformed(basis, basis.T)
        sizes = jnp.abs(jnp.diagonal(matrix))
        scale = lax.rsqrt(jnp.where(sizes > 0, sizes, 1))
        matrix = scale[:, None] * matrix * scale[None, :]
        values, vectors = jnp.linalg.eigh(matrix)
        floor = jnp.finfo(like.dtype).eps * max_norm(values)
        lengths = lax.rsqrt(jnp.maximum(jnp.abs(values), floor))
        basis, signs = basis @ (scale[:, None] * vectors * lengths[None, :]), jnp.sign(values)
        error = max_norm(signs[None, :] * transformed(basis, probes @ basis.T) - probes)
        if not known_symmetric:
            # A matrix that is not symmetric gets a NaN error, which unlike a large one ends the
            # rounds.
            error = jnp.where((count > 0) | _is_symmetric(matrix), error, jnp.nan)
        return count + 1, basis, signs, jnp.where(count == 0, scale, units), error

    ones, infinity = jnp.ones_like(like), jnp.full((), jnp.inf, like.dtype)
    start = jnp.int32(0), jnp.diag(ones), ones, ones, infinity
    _, basis, signs, units, error = lax.while_loop(
        lambda state: (state[0] < _ROUNDS) & (state[-1] > max(_GOOD, 8 * eps)), improve, start
    )
    # Each correction multiplies the error by `error` again. `condition` converts an error in the
    # Hessian's norm to one in the units of the unknowns.
    condition = max_norm(basis / units[:, None])
    valid = (error <= max(_TOLERABLE, 8 * eps)) & (
        error ** (1 + CORRECTIONS) * condition <= _TOLERABLE
    )
    return Whitening(jnp.where(error <= _RESOLVED, basis, 0), jnp.where(valid, signs, 0), valid)
