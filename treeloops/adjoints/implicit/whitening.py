"""Inverts a small symmetric matrix in `float32`, to more digits than its entries hold.

The input is the function `matvec` that multiplies a flat vector by a matrix `H`. The output is a
*whitening*: a basis in which `H` is the identity, up to signs.

Rounding the entries of a Hessian such as `X.T @ X` costs the square of the condition number of `X`.
Products with that Hessian, which JAX computes as `X.T @ (X @ v)`, lose only the first power. So
each round forms the matrix again, from products, in the basis that the last round found. There the
matrix is nearly the identity, and rounding its entries does little harm.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ..._frontend.vectors import choose
from ..._jax import Array, Flag, Index
from ..._jax.graph import trace
from ..._jax.manual_axes import retyped
from .linear_methods import FREE_ULPS, Flat, Linear, max_norm, probe

# The number of solves that follow the first. Each solves for the residual that is left.
CORRECTIONS = 2

_ROUNDS = 3
_PROBES = 3
# The number of products that test whether the entries are stored.
_MULTIPLES = 4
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
# A direction may be free if its eigenvalue is at most this many units in the last place of the
# largest. Rounding the entries changes an eigenvalue of `_ROUNDED_ULPS` by several per cent.
_WEAK_ULPS = 50
_ROUNDED_ULPS = 8


class Whitening(NamedTuple):
    """A basis in which `basis.T @ H @ basis` is a diagonal matrix of `signs`, if it is `valid`.

    If the whitening is not valid, `signs` is zero, so `solve` gives zero. `basis` is then zero too,
    unless it is still good enough for `accepts` to measure a residual with.
    """

    basis: Float[Array, "n n"]
    signs: Flat
    valid: Flag
    # The factors that scale `H` to a unit diagonal.
    units: Flat
    # The eigenvectors of that scaled matrix whose eigenvalues may be only rounding, as columns. The
    # other columns are zero.
    weak: Float[Array, "n n"]

    def ignores_weak_directions(self, rhs: Float[Array, "*count n"], eps: float) -> Flag:
        """Whether each right-hand side in `rhs` has nothing but rounding along `weak`."""
        scaled = rhs * self.units.reshape((1,) * (rhs.ndim - 1) + (-1,))
        return max_norm(scaled @ self.weak) <= FREE_ULPS * eps * max_norm(scaled)

    def solve(self, rhs: Flat) -> Flat:
        """Returns the `x` that solves `H @ x = rhs`."""
        # Forming the inverse as one matrix would round away all but its largest directions.
        return self.basis @ (self.signs * (rhs @ self.basis))

    def accepts(self, residual: Flat, rhs: Flat) -> Flag:
        """Whether `residual` is small beside `rhs`, in the Hessian's own norm.

        In that norm, a barely determined direction counts as much as any other.
        """
        return max_norm(residual @ self.basis) <= _TOLERABLE * max_norm(rhs @ self.basis)


class _Entries(NamedTuple):
    """What the first round learns from the entries of `H`."""

    # Whether products come from stored entries, as when a loss forms `X.T @ X`. Only then is the
    # product with a multiple of a unit vector exactly that multiple of a column.
    are_stored: Flag
    # The factors that scale `H` to a unit diagonal, and the eigenvectors after that scaling.
    units: Flat
    vectors: Float[Array, "n n"]
    # The size of each eigenvalue, in units in the last place of the largest.
    ulps: Flat


class _Round(NamedTuple):
    """The state of the rounds, which end when `error` is small, or after `_ROUNDS`."""

    number: Index
    basis: Float[Array, "n n"]
    signs: Flat
    # The error of one solve in this basis.
    error: Float[Array, ""]
    entries: _Entries


def _is_symmetric(matrix: Float[Array, "n n"]) -> Flag:
    """Whether `matrix`, which is scaled to a unit diagonal, can be treated as symmetric.

    The test is strict, because treating a nearly symmetric matrix as symmetric would leak large
    unknowns into small ones.
    """
    near = jnp.abs(matrix - matrix.T) <= _MIRRORED
    return jnp.all(near & (jnp.abs(matrix) >= _MIRRORED * jnp.abs(matrix.T)))


def whitening_of(matvec: Linear, like: Flat, eps: float, known_symmetric: bool) -> Whitening:
    """Returns the whitening of the matrix `matvec`, which acts on vectors like `like`.

    `eps` is the machine epsilon of the problem. Unless the matrix is `known_symmetric`, its
    symmetry is tested, and the whitening is not valid if the test fails. The result has no
    derivative, and is typed as varying over no `shard_map` axis.
    """
    graph, consts = trace(lambda v: [matvec(v)], [jax.typeof(like)])
    consts = lax.stop_gradient(consts)
    matvec = retyped(lambda v: graph(v, *consts)[0], like, varies=False)[0]
    like = jnp.zeros(like.shape, like.dtype)
    probes = jnp.stack([probe(like, k) for k in range(_PROBES)])
    columns, factors = np.arange(_MULTIPLES) % like.size, probe(jnp.zeros(_MULTIPLES, like.dtype))
    multiples = factors[:, None] * np.eye(like.size, dtype=like.dtype)[columns]

    def improve(old: _Round) -> _Round:
        """Forms the matrix in the current basis, and changes to its scaled eigenvectors."""
        # The products run one at a time, since each may need as much memory as the user's whole
        # function.
        formed = lax.map(matvec, old.basis.T) @ old.basis
        sizes = jnp.abs(jnp.diagonal(formed))
        scale = lax.rsqrt(jnp.where(sizes > 0, sizes, 1))
        matrix = scale[:, None] * formed * scale[None, :]
        values, vectors = jnp.linalg.eigh(matrix)
        floor = jnp.finfo(like.dtype).eps * max_norm(values)
        sizes = jnp.maximum(jnp.abs(values), floor)
        basis = old.basis @ (scale[:, None] * vectors * lax.rsqrt(sizes)[None, :])
        signs = jnp.sign(values)
        products = lax.map(matvec, jnp.concatenate([probes @ basis.T, multiples]))
        error = max_norm(signs[None, :] * (products[:_PROBES] @ basis) - probes)
        if not known_symmetric:
            # A matrix that is not symmetric gets a NaN error, which unlike a large one ends the
            # rounds.
            error = jnp.where((old.number > 0) | _is_symmetric(matrix), error, jnp.nan)
        are_stored = jnp.all(products[_PROBES:] == factors[:, None] * formed[columns])
        found = _Entries(are_stored, scale, vectors, sizes / floor)
        entries = choose(old.number == 0, found, old.entries)
        return _Round(old.number + 1, basis, signs, error, entries)

    ones, infinity = jnp.ones_like(like), jnp.full((), jnp.inf, like.dtype)
    eye = jnp.diag(ones)
    start = _Round(jnp.int32(0), eye, ones, infinity, _Entries(jnp.array(False), ones, eye, ones))
    _, basis, signs, error, entries = lax.while_loop(
        lambda x: (x.number < _ROUNDS) & (x.error > max(_GOOD, 8 * eps)), improve, start
    )
    # Each correction multiplies the error by `error` again. `condition` converts an error in the
    # Hessian's norm to one in the units of the unknowns.
    condition = max_norm(basis / entries.units[:, None])
    valid = (error <= max(_TOLERABLE, 8 * eps)) & (
        error ** (1 + CORRECTIONS) * condition <= _TOLERABLE
    )
    # With stored entries, an eigenvalue of a few units in the last place is made by their rounding,
    # however well it inverts.
    valid &= ~entries.are_stored | (entries.ulps.min() > _ROUNDED_ULPS)
    basis, signs = jnp.where(error <= _RESOLVED, basis, 0), jnp.where(valid, signs, 0)
    weak = jnp.where(entries.ulps[None, :] <= _WEAK_ULPS, entries.vectors, 0)
    return Whitening(basis, signs, valid, entries.units, weak)
