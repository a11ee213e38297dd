"""A note on a residual, which says where the first pass may have left it.

The note is only ever a shortcut: it returns the residual, so any rule may drop it.
"""

from collections.abc import Sequence

from .. import _jax
from .._jax import Array, Axis, Dim, Eqn, Index, Tangent, ad, batching
from .._jax.graph import Env, operands

taped_p = _jax.new_primitive("taped")


def taped(x: Array, stack: Array, filled: Index) -> Array:
    """`x`, which at each step `k < filled` of the program around it equals `stack[k]`."""
    return taped_p.bind(x, stack, filled)


def without_note(eqn: Eqn, env: Env) -> Sequence[Array] | None:
    return operands(eqn, env)[:1] if eqn.primitive is taped_p else None


def _jvp(primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
    return primals[0], tangents[0]


def _batch(_: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
    return (taped(*args) if all(dim is None for dim in dims) else args[0]), dims[0]


taped_p.def_abstract_eval(lambda x, *_: x)
_jax.lower_with(taped_p, lambda x, *_: x)
ad.primitive_jvps[taped_p] = _jvp
batching.fancy_primitive_batchers[taped_p] = _batch
