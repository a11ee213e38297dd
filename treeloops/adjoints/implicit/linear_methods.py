"""The numerical parts for solving a linear system that is known only by its products.

A matrix is given as `matvec`, the function that multiplies a flat vector by it. An argument called
`like` supplies only the size and type of such a vector. Since the entries cannot be seen, their
sizes are estimated from products with *probes*, which are fixed pseudo-random vectors.

This module scales a matrix, and applies its inverse by factorising, by Lineax or by plain
iteration. `linear_solve.py` chooses between those methods and judges their answers.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import ArrayLike, Float

from ..._frontend.vectors import choose
from ..._jax import Array, Size

Flat = Float[Array, " n"]
Linear = Callable[[Flat], Flat]

# Each of these tags says which entries are zero, and so still holds after rows and columns are
# scaled.
SPARSITY_TAGS = frozenset(
    {lx.diagonal_tag, lx.tridiagonal_tag, lx.lower_triangular_tag, lx.upper_triangular_tag}
)

# In `float32`, a right-hand side may have this many units in its last place along the directions
# that a factorisation dropped. Rounding leaves up to about half as many along a direction that is
# free.
FREE_ULPS = 20

# The number of probes from which the size of a row is estimated.
_PROBES = 4
# A row is scaled only if its size is off the usual size by more than this factor, so that a
# well-scaled system keeps its structure.
_UNEVEN = 8
# Once a row is being scaled, scaling goes on until it is within this factor of the usual size.
_EVEN = 1.5
# The most rounds of scaling. Each round halves the logarithm of the remaining imbalance.
_ROUNDS = 12

# Plain iteration is first judged after this many steps, and again each time that the count doubles.
_FIRST_JUDGEMENT = 24
# The iteration goes on if, since it was last judged, its largest change has fallen to this share.
_CONTRACTION = 0.9
# The iteration also goes on if its relative change has fallen to this share. An iterate that grows
# steadily with no limit would halve its relative change, so the share is below a half.
_RELATIVE_CONTRACTION = 0.4
_MOST_STEPS = 2**15
# Convergence is tested once in this many steps.
_STEPS_PER_TEST = 4
# The iteration has converged if no entry changes by more than this many units in its last place.
_EXACT_ULPS = 8
# The iteration only jitters if the change is within this many units in the last place of the
# largest entry, and is no longer falling. It stops after `_JITTER_TESTS` such tests in a row.
_JITTER_ULPS = 16
_JITTER_TESTS = 2


def probe(like: Array, number: Array | int = 0) -> Array:
    """Returns a fixed pseudo-random array with the type of `like`. Each `number` gives another.

    The entries are between 0.5 and 1.5 in magnitude, so none is zero. They come from a hash of the
    index, and so have no pattern that a problem is likely to share.
    """
    index = jnp.arange(like.size, dtype=jnp.uint32).reshape(like.shape)
    bits = index * jnp.uint32(0x9E3779B1) + jnp.asarray(number + 1).astype(jnp.uint32) * jnp.uint32(
        0x85EBCA6B
    )
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    uniform = (bits >> 8).astype(jnp.float32) / 2**23 - 1
    # Adding the zeros gives the result the sharding of `like`.
    return (uniform + jnp.where(uniform < 0, -0.5, 0.5)).astype(like.dtype) + jnp.zeros_like(like)


def max_norm(x: Array) -> Array:
    return jnp.max(jnp.abs(x))


def row_sizes(matvec: Linear, weights: Flat) -> Flat:
    """Estimates the largest term in each entry of `matvec(weights)`, even if the terms cancel.

    Multiplying `weights` by a probe gives the terms random signs, so that they do not cancel in
    every product.
    """
    sample = lambda k, sizes: jnp.maximum(sizes, jnp.abs(matvec(weights * probe(weights, k))))
    return lax.fori_loop(0, _PROBES, sample, jnp.zeros_like(weights))


def equilibrated(matvec: Linear, vecmat: Linear | None, like: Flat) -> tuple[Flat, Flat]:
    """Returns factors for the rows and factors for the columns that scale each to about size one.

    This is Ruiz's iteration, with sizes estimated from probes. `vecmat` multiplies by the
    transpose. If it is `None`, the matrix is symmetric, and the two sets of factors are equal so
    that it stays symmetric.
    """

    def rescale(factors: Flat, scaled: Array, sizes: Flat, usual: Array) -> tuple:
        """Takes one round for the rows, or for the columns, whose current sizes are `sizes`.

        Returns the new factors, which of them have been scaled so far, and whether another round is
        needed.
        """
        ratio = jnp.where((sizes > 0) & (sizes < jnp.inf), usual / sizes, 1)
        error = jnp.maximum(ratio, 1 / ratio)
        scaled |= error > _UNEVEN
        return (
            jnp.where(scaled, factors * jnp.sqrt(ratio), factors),
            scaled,
            jnp.any(scaled & (error > _EVEN)),
        )

    def improve(state: tuple) -> tuple:
        count, _, usual, (left, scaled_left), (right, scaled_right) = state
        sizes = left * row_sizes(matvec, right)
        known = (sizes > 0) & (sizes < jnp.inf)
        mean = jnp.mean(jnp.log(jnp.where(known, sizes, 1)), where=known)
        # The size to aim for is the geometric mean of the rows' sizes in the first round.
        usual = jnp.where((count == 0) & jnp.any(known), jnp.exp(mean), usual)
        *rows, again = rescale(left, scaled_left, sizes, usual)
        columns = rows
        if vecmat is not None:
            *columns, more = rescale(right, scaled_right, right * row_sizes(vecmat, left), usual)
            again |= more
        return count + 1, again, usual, tuple(rows), tuple(columns)

    ones = jnp.ones_like(like), jnp.zeros_like(like, bool)
    start = jnp.int32(0), jnp.array(True), jnp.ones((), like.dtype), ones, ones
    # The state is the round, whether to go on, the usual size, and for the rows and the columns
    # each their factors and which of those have been scaled. `_ROUNDS` ends the loop at the latest.
    _, _, usual, (left, _), (right, _) = lax.while_loop(
        lambda state: state[1] & (state[0] < _ROUNDS), improve, start
    )
    return left * lax.rsqrt(usual), right * lax.rsqrt(usual)


def as_matrix(matvec: Linear, like: Flat) -> Float[Array, "n n"]:
    """Forms the matrix, from its products with the columns of the identity."""
    # The products run one at a time, since each may need as much memory as the user's whole
    # function.
    return lax.map(matvec, jnp.eye(like.size, dtype=like.dtype)).T


def pseudoinverse(matrix: Float[Array, "n n"], symmetric: bool) -> tuple[Linear, Array]:
    """Factorises `matrix`, and drops the directions that rounding leaves undetermined.

    Returns a function that multiplies by the pseudoinverse, and whether no direction was dropped.
    """
    if symmetric:
        values, left = jnp.linalg.eigh(matrix)
        right = left.T
    else:
        left, values, right = jnp.linalg.svd(matrix)
    largest = max_norm(values)
    significant = jnp.abs(values) > 4 * jnp.finfo(matrix.dtype).eps * largest
    inverse = jnp.where(significant, 1 / values, 0)
    return lambda v: (inverse * (v @ left)) @ right, jnp.all(significant)


def default_solver(size: Size, eps: float, tags: frozenset) -> lx.AbstractLinearSolver:
    """Returns the Lineax solver for a system that is too large for a dense factorisation.

    The solver is iterative, unless `tags` show a sparsity that makes a direct solve cheap.
    """
    if tags & SPARSITY_TAGS:
        return lx.AutoLinearSolver(well_posed=True)
    if lx.positive_semidefinite_tag in tags:
        return lx.CG(10 * eps, 10 * eps, stabilise_every=None, max_steps=10 * size + 100)
    restart = size if size <= 200 else 50
    return lx.GMRES(eps**0.75, eps**0.75, restart=restart, stagnation_iters=3)


def tolerances(solver: object) -> list[ArrayLike]:
    """Returns the `rtol` and `atol` of a Lineax solver, and those of the solvers that it wraps.

    A solution from a user's solver is checked against the accuracy that the user asked of it.
    """
    is_solver = lambda x: isinstance(x, lx.AbstractLinearSolver)
    own = [getattr(solver, name, None) for name in ("rtol", "atol")]
    inner = filter(is_solver, jax.tree.leaves(list(vars(solver).values()), is_leaf=is_solver))
    scalars = [x for x in own if isinstance(x, ArrayLike) and jnp.ndim(x) == 0]
    return scalars + [x for wrapped in inner for x in tolerances(wrapped)]


def operator_of(matvec: Linear, like: Flat, tags: frozenset) -> lx.AbstractLinearOperator:
    return lx.FunctionLinearOperator(matvec, jax.eval_shape(lambda: like), tags)


def takes(solver: lx.AbstractLinearSolver, rows: Array, columns: Array, tags: frozenset) -> bool:
    """Whether `solver` accepts a matrix with these tags, of shape `(rows.size, columns.size)`.

    Lineax's Cholesky and CG, for example, refuse a matrix that is not tagged as definite. Only the
    shapes and dtypes of `rows` and `columns` matter.
    """
    shape, dtype = rows.shape, rows.dtype
    stand_in = operator_of(lambda v: jnp.full(shape, v.sum(), dtype), columns, tags)
    try:
        eqx.filter_eval_shape(lambda solver: solver.init(stand_in, {}), solver)
    except ValueError:
        return False
    return True


def with_lineax(
    solver: lx.AbstractLinearSolver, matvec: Linear, rhs: Flat, tags: frozenset
) -> Flat:
    """Solves a system with a Lineax solver, and leaves the caller to judge the answer.

    The entries of the matrix and of `rhs` must already be scaled to about size one.
    """
    # Lineax's CG gives NaN at an eigenvalue below `200 * size * eps`, whatever the largest one is.
    # With both sides multiplied by this factor, that happens only past a condition number of
    # `1 / eps`.
    factor = 200.0 * rhs.size if lx.positive_semidefinite_tag in tags else 1.0
    operator = operator_of(lambda v: factor * matvec(v), rhs, tags)
    return lx.linear_solve(operator, factor * rhs, solver, throw=False).value


class _Progress(NamedTuple):
    """How far plain iteration has got, at one test of convergence."""

    # The largest change of any entry in the last step.
    size: Array
    # The largest change in proportion to the size of its own entry.
    relative: Array
    # The number of entries that are not zero. It grows while the iteration spreads to new entries.
    reached: Array


def iterated(matvec: Linear, rhs: Flat, eps: float) -> tuple[Flat, Array]:
    """Iterates `x = x + matvec(x) - rhs`, for as long as that contracts at a useful rate.

    For a fixed point of a map with the Jacobian `J`, `matvec` is `J - I`. This is then the
    iteration that differentiating `y = map(y)` step by step would give. Unlike a factorisation or a
    Krylov method, it does not depend on the units of the unknowns.

    Returns the last `x`, and the largest last change of an entry, relative to that entry of
    `|x| + |rhs|`. If the iteration ended while it only jittered, some entries are still in doubt,
    and the change is given as infinite.
    """

    def advance(state: tuple) -> tuple:
        """Takes `_STEPS_PER_TEST` steps, and decides whether to go on.

        The state holds the number of steps, the iterate, the `_Progress` when the rate was last
        judged, the last relative change that was no jitter, the number of jittering tests in a row,
        and whether to go on. `_MOST_STEPS` ends the loop at the latest.
        """
        count, x, last_judged, last_relative, jitter_count, _ = state
        x = lax.fori_loop(1, _STEPS_PER_TEST, lambda _, x: x + (matvec(x) - rhs), x)
        change = matvec(x) - rhs
        x, count = x + change, count + _STEPS_PER_TEST
        relative = max_norm(jnp.where(change == 0, 0, change / (jnp.abs(x) + jnp.abs(rhs))))
        now = _Progress(max_norm(change), relative, jnp.sum(x != 0, dtype=jnp.int32))
        jitters = (now.size <= _JITTER_ULPS * eps * max_norm(x)) & (relative >= last_relative)
        # An entry that has only just become nonzero has changed by all of itself, which is no
        # jitter.
        jitters &= relative < 1
        jitter_count = jnp.where(jitters, jitter_count + 1, 0)
        useful = (now.size < _CONTRACTION * last_judged.size) | (now.reached > last_judged.reached)
        useful |= relative < _RELATIVE_CONTRACTION * last_judged.relative
        # The rate is judged when the count is `_FIRST_JUDGEMENT` times a power of two.
        due = (count % _FIRST_JUDGEMENT == 0) & (
            lax.population_count(count // _FIRST_JUDGEMENT) == 1
        )
        going = (
            (relative > _EXACT_ULPS * eps) & (jitter_count < _JITTER_TESTS) & (count < _MOST_STEPS)
        )
        last_judged = choose(due | (count == _STEPS_PER_TEST), now, last_judged)
        return (
            count,
            x,
            last_judged,
            jnp.where(jitters, last_relative, relative),
            jitter_count,
            going & (useful | ~due),
        )

    infinity, zero = jnp.full((), jnp.inf, rhs.dtype), jnp.int32(0)
    start = zero, -rhs, _Progress(infinity, infinity, zero), infinity, zero, jnp.array(True)
    _, x, _, relative, jitter_count, _ = lax.while_loop(lambda state: state[-1], advance, start)
    return x, jnp.where(jitter_count > 0, jnp.inf, relative)
