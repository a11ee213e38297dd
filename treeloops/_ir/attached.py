"""Giving a value a derivative that is not the derivative of how the value was computed.

`jax.custom_jvp` is the usual tool, but it is not safe. When JAX 0.10.2 splits a `lax.scan` for
reverse mode, it replaces each `custom_jvp` in the body by its plain function. A second derivative
then silently misses the rule. A primitive keeps its rule through every transformation.
"""

from collections.abc import Sequence

import jax

from .. import _jax
from .._jax import Array, Axis, Dim, Tangent, ad, batching
from .rows import to_front

_tangent_of_p = _jax.new_primitive("tangent_of")


def with_tangent_of(value: Array, source: Array) -> Array:
    """Returns `value`, whose derivative is that of `source`. The two have one type."""
    return _tangent_of_p.bind(value, source)


def _batch_both(axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
    if all(dim is None for dim in dims):
        return with_tangent_of(*args), None
    # The result needs a batch axis wherever its tangent has one.
    return with_tangent_of(*(to_front(axis, x, dim, args) for x, dim in zip(args, dims))), 0


_tangent_of_p.def_abstract_eval(lambda value, _: value)
_jax.lower_with(_tangent_of_p, lambda value, _: value)
ad.primitive_jvps[_tangent_of_p] = lambda primals, dots: (with_tangent_of(*primals), dots[1])
batching.fancy_primitive_batchers[_tangent_of_p] = _batch_both


_needs_rule_p = _jax.new_primitive("needs_rule")


def needing_its_rule(values: Sequence[Array], sources: Sequence[object]) -> list[Array]:
    """Returns `values`, as the function of a `custom_jvp` whose rule differentiates in `sources`.

    The rule normally hides this function from derivatives. If JAX has dropped the rule, a
    derivative reaches this function, which then raises in place of giving zero.
    """
    sources = [x for x in sources if isinstance(x, jax.Array) and _jax.is_inexact(x)]
    return [
        _needs_rule_p.bind(x, *sources) if _jax.is_inexact(jax.typeof(x)) else x for x in values
    ]


def _refuse(primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
    raise NotImplementedError(
        "This version of JAX drops the implicit derivative of a solve inside `lax.scan`, "
        "`lax.map` or `lax.fori_loop`, once that loop has been differentiated in reverse mode. For "
        "a second derivative, use `treeloops.scan` for that loop, or upgrade JAX."
    )


_needs_rule_p.def_abstract_eval(lambda value, *_: value)
_jax.lower_with(_needs_rule_p, lambda value, *_: value)
ad.primitive_jvps[_needs_rule_p] = _refuse
batching.fancy_primitive_batchers[_needs_rule_p] = lambda _, xs, dims: (
    _needs_rule_p.bind(*xs),
    dims[0],
)
