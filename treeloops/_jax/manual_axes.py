"""Setting the `shard_map` axes that a value is typed as varying over.

Inside a `shard_map`, a value's type lists the axes over which the value may differ between devices.
JAX can add such an axis for free, but removes one only by a collective. The functions here also
remove axes, by a change of type alone. That is needed for code that loses track of the axes, such
as Lineax, and for values that are known to agree between devices.
"""

from collections.abc import Callable

import jax
from jax import lax

from .arrays import vary, varying
from .graph import trace
from .primitives import ad, batching, lower_with, new_primitive
from .types import Array, Aval

# The identity, with a result that no longer varies over `axes`. For a value that is the same on
# every device, that equals `pmean` without the communication, so it has the transpose of `pmean`.
_unvary_p = new_primitive("unvary")


def _unvary_type(x: Aval, *, axes: frozenset) -> Aval:
    manual = x.manual_axis_type.update(varying=varying(x) - axes)
    return x.update(manual_axis_type=manual)


def _unvary_transpose(cotangent: Array, _: object, *, axes: frozenset) -> list[Array]:
    return [vary(cotangent, axes) / lax.axis_size(tuple(axes))]


_unvary_p.def_abstract_eval(_unvary_type)
lower_with(_unvary_p, lambda x, axes: x)
ad.deflinear2(_unvary_p, _unvary_transpose)
batching.defvectorized(_unvary_p)


def with_axes(x: Array, axes: frozenset) -> Array:
    """Returns `x`, typed as varying over exactly `axes`.

    Nothing checks that `x` agrees between devices along an axis that is dropped. The caller must
    know that it does, or that the difference is harmless.
    """
    dropped = varying(jax.typeof(x)) - axes
    return vary(_unvary_p.bind(x, axes=dropped) if dropped else x, axes)


def retyped(
    fn: Callable[[Array], Array], x: Array, varies: bool
) -> tuple[Callable[[Array], Array], frozenset]:
    """Wraps `fn` so that its argument, its result and its closure all vary over the same axes.

    `x` is an example of the argument. Inside the wrapper, `fn` still sees the original types.

    Returns:
        The wrapper, and the common axes. If `varies`, those are all the axes that `x` or a
            closed-over array varies over. Otherwise there are none.
    """
    graph, consts = trace(lambda x: [fn(x)], [jax.typeof(x)])
    original = [varying(aval) for aval in graph.in_avals]
    axes = frozenset().union(*original) if varies else frozenset()
    consts = [with_axes(const, axes) for const in consts]
    return lambda x: with_axes(graph(*map(with_axes, (x, *consts), original))[0], axes), axes
