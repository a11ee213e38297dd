"""L-BFGS in `optimistix.root_find` and `optimistix.fixed_point`, which take any minimiser.

Those functions minimise `solver.norm(residual)`, and end when the solver does and
`solver.norm(residual) < solver.atol`. That leaves three things to the solver:

- A norm has a kink at the root, which stalls L-BFGS. So the squares are minimised instead.
- A norm's Hessian is singular, which makes the implicit derivative wrong. `Norm` adds curvature.
- A minimum need not be a root. With no `atol` to decide, `is_root` does.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from ... import _jax
from ..._frontend.vectors import Real, Vector, max_norm, square, to_vector
from ..._jax import Array, Atom, Eqn, Flag, ops
from ..._jax.graph import Env, is_in, retrace
from .._rounding import is_root
from ..problems.minimisation import Minimisation

_MARKER = _jax.PREFIX + "norm"


class NoTolerance(eqx.Module):
    """An `atol` that was not given. Like `None` it has no leaves, but every norm is below it."""

    def __gt__(self, norm: object) -> bool:
        return True

    def __bool__(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, NoTolerance)

    def __hash__(self) -> int:
        return hash(None)


def given(tolerance: Any) -> Any:
    """Returns `tolerance`, or `None` if it was not given."""
    return None if isinstance(tolerance, NoTolerance) else tolerance


def _with_curvature(value: Array, *residual: Array) -> Array:
    """Adds a term whose value and gradient are zero, and whose Hessian is `I / |residual|`."""
    fixed = lax.stop_gradient(list(residual))
    size = max_norm(fixed)
    size = jnp.where(size > 0, jnp.maximum(size, jnp.finfo(size.dtype).tiny ** 0.5), 1)
    change = [jnp.where(jnp.isfinite(x), x - at, 0) for x, at in zip(residual, fixed)]
    return value + (square(change) / (2 * size)).astype(value.dtype)


_with_curvature.__name__ = _MARKER
_marked = jax.jit(_with_curvature)


class Norm(eqx.Module):
    """The user's norm, in value and gradient, with the curvature of a sum of squares.

    With it, the Hessian of `norm(residual(y))` at a root is `J.T @ G @ J` for a positive definite
    `G`, which cancels in the implicit function theorem and leaves the derivative of the root.
    """

    fn: Callable[[Any], Array]

    def __call__(self, tree: Any) -> Array:
        value, residual = jnp.asarray(self.fn(tree)), to_vector(tree)
        return _marked(value, *residual) if residual else value

    def __eq__(self, other: object) -> bool:
        return bool(self.fn == unwrapped(other))

    def __hash__(self) -> int:
        return hash(self.fn)


def unwrapped(norm: Any) -> Any:
    """Returns the norm that the user gave."""
    return norm.fn if isinstance(norm, Norm) else norm


def _is_asarray(eqn: Eqn) -> bool:
    """Whether `eqn` is a conversion, or the identity that Optimistix passes each result through."""
    identity = ops.is_custom_jvp(eqn) and len(eqn.invars) == 1
    return ops.is_conversion(eqn) or identity


def _residual_of(objective: Minimisation) -> list[Atom]:
    """Returns the residual whose `Norm` is the loss, or `[]` outside of `root_find`."""
    graph = objective.graph
    loss = graph.outvars[0]
    while is_in(loss, graph.producer) and _is_asarray(graph.producer[loss]):
        loss = graph.producer[loss].invars[0]
    if not is_in(loss, graph.producer) or ops.call_name(graph.producer[loss]) != _MARKER:
        return []
    # `root_find` also returns the residual in `aux`, unlike a user who only minimises a norm.
    return list(graph.producer[loss].invars[1:]) if len(graph.outvars) > 1 else []


class RootProblem(eqx.Module):
    """An objective that is the norm of a residual."""

    objective: Minimisation
    residual: tuple[Atom, ...] = eqx.field(static=True)

    @staticmethod
    def of(objective: Minimisation) -> "RootProblem | None":
        residual = _residual_of(objective)
        return RootProblem(objective, tuple(residual)) if residual else None

    def squares(self) -> Minimisation:
        """Returns half the sum of squares, with the norm as one more array after those of `aux`."""
        graph = self.objective.graph

        def outputs(*inputs: Array) -> list[Array]:
            env: Env = dict(zip(graph.invars, inputs))
            norm, *aux = graph.compute(env, graph.outvars, effects=True)
            residual = list(map(jnp.asarray, graph.compute(env, self.residual)))
            return [square(residual) / 2, *aux, norm]

        return self.objective.replace(graph=retrace(graph, outputs))

    def is_root(self, y: Vector, scale: Real) -> Flag:
        """Whether rounding explains each entry of the residual, whatever its units."""
        problem = RootProblem.of(self.objective.silent())
        assert problem is not None
        return is_root(problem.objective, problem.residual, y, scale)
