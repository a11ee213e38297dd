"""The public function `covariance`: the uncertainty of fitted parameters.

Both kinds of fit give a *factor* `F` such that the covariance is `F @ F.T`. Neither forms a matrix
whose condition number is the square of the data's, which `float32` could not hold.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax import lax
from jaxtyping import Float

from .. import _jax
from .._arguments.checks import check_callable
from .._arguments.trees import trace_scalars
from .._frontend.cache import compiled
from .._frontend.errors.failures import raise_failures
from .._frontend.vectors import is_parameter, ravel, to_vector, unravel
from .._ir.errors import Error, Failure
from .._jax import Array, Flag
from .._jax.manual_axes import with_axes
from .._jax.tracebacks import ShortTraceback
from .._rewrites.precision import precise
from ..adjoints.implicit.linear_methods import Flat, Linear
from ..adjoints.implicit.whitening import whitening_of
from .gauss_newton.model import Model, Point
from .gauss_newton.proposal import power_of_two
from .problems.minimisation import Minimisation
from .problems.residuals import LeastSquares, has_forward_mode, has_reverse_mode
from .problems.start import as_floats, parameters_of

_Matrix = Float[Array, "n n"]

# The largest share of a standard error that rounding may change.
_UNCERTAINTY = 0.02
# The Hessian may change by this share over a step towards the minimum. That step goes past the
# minimum by some units in the last place, but is at most `_NEARBY` standard errors long.
_MOST_CHANGE = 0.5
_NEARBY = 0.03
_OVERSHOOT_ULPS = 16

_CURES = (
    "The data do not determine every parameter, at least in this dtype: fix a redundant one, "
    "centre the columns, or use `float64`."
)
_SINGULAR = Error(f"The Jacobian of the residuals is singular or not finite. {_CURES}")
_NOT_POSITIVE = Error(
    "The Hessian is not positive definite. Either `y` is not a minimum of `fn`, which must be a "
    f"negative log-likelihood, or the Hessian is singular. {_CURES}"
)
_OUT_OF_RANGE = Error(
    "A variance is too large or too small for its dtype. Give that parameter units in which it is "
    "nearer to one, or use `float64`."
)


def _inverse(triangle: _Matrix) -> _Matrix:
    identity = jnp.eye(len(triangle), dtype=triangle.dtype) + jnp.zeros_like(triangle)
    return lax.linalg.triangular_solve(triangle, identity, left_side=True)


def _of_residuals(problem: LeastSquares, like: list[Array]) -> tuple[_Matrix, Flag]:
    """Returns the factor of `s² (JᵀJ)⁻¹`, and whether rounding leaves it determined."""
    y, model = ravel(like), Model(problem, like)
    n, m = len(y), len(model.blank(y).r)
    if m <= n:
        raise ValueError(
            f"`fn` returns {m} residuals for {n} parameters, but the noise can be estimated only "
            "from more residuals than parameters. For a likelihood, return a scalar."
        )
    point = model.evaluate(y, Point(y, y, jnp.zeros((n, m), y.dtype), []))
    assert point.columns is not None
    units = power_of_two(jnp.max(jnp.abs(point.columns), axis=1))[:, None]
    triangle = jnp.linalg.qr((point.columns / units).T, mode="r")
    inverse, size = _inverse(triangle), power_of_two(jnp.max(jnp.abs(point.r)))
    lengths = jnp.linalg.norm(lax.stop_gradient(triangle), axis=0)[:, None]
    is_regular = problem.eps * jnp.linalg.norm(lax.stop_gradient(inverse) * lengths) < _UNCERTAINTY
    noise = size * jnp.sqrt(jnp.sum((point.r / size) ** 2) / (m - n))
    return inverse * (noise / units), is_regular & jnp.isfinite(noise)


def _linearised(problem: Minimisation, like: list[Array]) -> tuple[Flat, Linear]:
    """Returns the gradient at `like`, and the function that multiplies by the Hessian there."""
    y = ravel(like)
    loss = lambda y: problem.merit(unravel(like, y))
    gradient = (jax.grad if has_reverse_mode(loss, y) else jax.jacfwd)(loss)
    if has_forward_mode(gradient, y):
        return jax.linearize(gradient, y)
    if not has_reverse_mode(gradient, y):
        raise TypeError(
            "`covariance` needs the second derivative of a scalar `fn`. If `fn` calls Diffrax, "
            "give `diffeqsolve` the argument `adjoint=treeloops.diffrax_adjoint()`."
        )
    value, pull = jax.vjp(gradient, y)
    return value, lambda v: pull(v)[0]


def _formed(problem: Minimisation, like: list[Array], basis: _Matrix) -> _Matrix:
    """Returns the Hessian at `like`, in this `basis`."""
    return lax.map(_linearised(problem, like)[1], basis.T) @ basis


def _is_steady(
    problem: Minimisation, like: list[Array], gradient: Flat, product: Linear, basis: _Matrix
) -> Flag:
    """Whether the Hessian, which is the identity in `basis`, is about the same past the minimum.

    `gradient` and `product` are what `_linearised` gives at `like`. Along a curve of equally good
    fits, as for `a * b`, the only curvature comes from the gradient that the fit has left. That
    curvature changes its sign where the gradient does.
    """
    y = ravel(like)
    overshoot = _OVERSHOOT_ULPS * problem.eps * jnp.abs(y) * jnp.sign(gradient)
    step = basis @ (gradient @ basis) + overshoot
    # A sum of squares may lack the division by the noise, which its value then shows.
    most = _NEARBY * jnp.sqrt(jnp.maximum(jnp.abs(problem.merit(like)), 1)).astype(y.dtype)
    past = y - step / jnp.maximum(jnp.sqrt(jnp.abs(step @ product(step))) / most, 1)
    change = _formed(problem, unravel(like, past), basis) - jnp.eye(len(y), dtype=y.dtype)
    # A NaN shows only that the point is outside the domain of `fn`.
    return ~jnp.any(jnp.abs(change) > _MOST_CHANGE)


def _of_likelihood(problem: Minimisation, like: list[Array]) -> tuple[_Matrix, Flag]:
    """Returns the factor of the inverse Hessian, and whether the Hessian is positive definite."""
    fixed, at = lax.stop_gradient((problem.consts, like))
    fixed = problem.replace(consts=fixed)
    gradient, product = _linearised(fixed, at)
    whitening = whitening_of(product, gradient, problem.eps, True)
    basis, signs = (with_axes(x, _jax.varying(jax.typeof(gradient))) for x in whitening[:2])
    # In that basis the Hessian is nearly the identity, and any basis gives the right derivative.
    factor = basis @ _inverse(jnp.linalg.cholesky(_formed(problem, like, basis)).T)
    is_positive = jnp.all(signs > 0) & jnp.all(jnp.isfinite(factor))
    return factor, is_positive & _is_steady(fixed, at, gradient, product, basis)


def _covariance(fn: Callable[[Any, Any], Any], y: Any, args: Any) -> tuple[Any, list[Failure]]:
    y = parameters_of(y)
    leaves, structure = jtu.tree_flatten(eqx.filter(y, is_parameter))
    if any(map(jnp.iscomplexobj, leaves)):
        raise TypeError("`y` must be real. Split a complex leaf into its real and imaginary parts.")
    problem = LeastSquares.of(fn, y, args, False)
    problem, like = problem.replace(graph=precise(problem.graph)), to_vector(problem.lift(y))
    is_scalar = [aval.shape for aval in problem.graph.out_avals] == [()]
    with jax.default_matmul_precision("highest"):
        if is_scalar:
            factor, is_fine = _of_likelihood(Minimisation(**vars(problem)), like)
        else:
            factor, is_fine = _of_residuals(problem, like)
        matrix = factor @ factor.T
    ends = np.cumsum([x.size for x in leaves])[:-1].tolist()

    def blocks(a: Array, rows: Array) -> Any:
        parts = zip(leaves, jnp.split(rows, ends, axis=1))
        return structure.unflatten(part.reshape(a.shape + b.shape) for b, part in parts)

    result = structure.unflatten(map(blocks, leaves, jnp.split(matrix, ends)))
    variances = jnp.diagonal(matrix)
    is_lost = jnp.isinf(variances) | (variances == 0) & jnp.any(factor != 0, axis=1)
    return result, [
        Failure(~is_fine, _NOT_POSITIVE if is_scalar else _SINGULAR),
        Failure(is_fine & jnp.any(is_lost), _OUT_OF_RANGE),
    ]


def covariance(fn: Callable[[Any, Any], Any], y: Any, args: Any = None) -> Any:
    """The covariance of the parameters `y` of a fit. It raises unless they are all determined.

    If `fn` returns one scalar, that is a negative log-likelihood, and the result is the inverse
    of its Hessian. Otherwise `fn` returns `m` residuals for `n` parameters, and the result is
    `s² (JᵀJ)⁻¹` with `s² = sum(r²) / (m - n)`, as in SciPy's `curve_fit`. It ignores bounds.

    Args:
        fn: The function that was given to [`minimise`][treeloops.minimise] or to
            [`least_squares`][treeloops.least_squares], without any `aux`.
        y: The fitted parameters, which must be real.
        args: As for `minimise`.

    Returns:
        A PyTree with the structure that `jax.hessian` gives: `result["a"]["b"]` has the shape of
        `y["a"]` and then that of `y["b"]`. A leaf of `y` that is not a parameter gives `None`.

    Example:
        ```python
        seen = jnp.array([1.0, 2.0, 6.0])
        variance = tl.covariance(lambda mean, seen: seen - mean, seen.mean(), seen)
        assert jnp.isclose(variance, seen.var(ddof=1) / 3)
        ```
    """
    check_callable(fn=fn)
    traced = trace_scalars((as_floats(y), args), (float, complex))
    with ShortTraceback():
        result, failures = compiled(_covariance, fn, *traced)
    return raise_failures(result, failures)
