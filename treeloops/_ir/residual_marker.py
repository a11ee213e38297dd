"""The residual marker, which says where the first pass of a gradient may have stored a residual.

A *residual* is a value of a loop's step that the step's derivative needs. The first pass may store
the residuals of its first few steps, which are the *taped prefix*. In the backward program each
residual is marked with its stack of stored values, so that the engine can read those steps and need
not replay them.

The marker is only a shortcut. It returns the computed residual, so any rule may drop it. `jvp` and
`vmap` do drop it, since they would multiply a tape that was sized without them.
"""

from collections.abc import Sequence

from .. import _jax
from .._jax import Array, Axis, Dim, Eqn, Index, Tangent, ad, batching
from .._jax.graph import Env, operands

residual_marker_p = _jax.new_primitive("residual_marker")


def mark_residual(x: Array, stack: Array, filled: Index) -> Array:
    """Returns `x`, marked as equal to `stack[k]` at each step `k < filled` of its loop."""
    return residual_marker_p.bind(x, stack, filled)


def without_marker(eqn: Eqn, env: Env) -> Sequence[Array] | None:
    """Replaces a residual marker by its residual. This is a `Rule` for evaluating a `Graph`."""
    return operands(eqn, env)[:1] if eqn.primitive is residual_marker_p else None


def _jvp(primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
    return primals[0], tangents[0]


def _batch(_: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
    return (mark_residual(*args) if all(dim is None for dim in dims) else args[0]), dims[0]


residual_marker_p.def_abstract_eval(lambda x, *_: x)
_jax.lower_with(residual_marker_p, lambda x, *_: x)
ad.primitive_jvps[residual_marker_p] = _jvp
batching.fancy_primitive_batchers[residual_marker_p] = _batch
