"""Slicing and selecting *unreduced* arrays, for which JAX before 0.12.2 has few rules.

An unreduced array stands for a sum, of which each device along a mesh axis holds one term. Moving
the entries of each term in the same way moves the entries of the sum. So `on_terms` takes a
function that only moves entries, and applies it to each device's term as to an ordinary array.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import ad, batching, mlir

from .types import Array, Aval, Primitive

# The identity. Its result has `manual` as its varying, reduced and unreduced `shard_map` axes.
_retype_p = Primitive("treeloops_retype")
_retype_p.def_abstract_eval(lambda x, manual: x.update(manual_axis_type=manual))
mlir.register_lowering(_retype_p, lambda _, x, manual: [x])
batching.defvectorized(_retype_p)
ad.deflinear2(_retype_p, lambda g, x, manual: [_retyped(g, x.aval.manual_axis_type)])


def _retyped(x: Array, manual: Any) -> Array:
    return _retype_p.bind(x, manual=manual)


def lacks_rules(aval: Aval) -> bool:
    """Whether `aval` is unreduced, in a version of JAX that does not expand it to a plain array."""
    return (
        bool(aval.sharding.spec.unreduced or aval.manual_axis_type.unreduced) and not aval.is_high
    )


def is_lost_in_loops(aval: Aval) -> bool:
    """Whether `lax.while_loop` forgets that `aval` is unreduced, and so computes wrong values."""
    return hasattr(aval, "sharding") and bool(aval.sharding.spec.unreduced) and lacks_rules(aval)


def on_terms(fn: Callable[..., Array], which: Any, *arrays: Array, new_axes: int = 0) -> Array:
    """Returns `fn(which, *arrays)`, also if `arrays` are unreduced and JAX has no rule for `fn`.

    Args:
        fn: A function that only moves entries of `arrays`, as a slice or a `where` does.
        which: The indices or flags that pick the entries.
        *arrays: The arrays, which are either all unreduced over the same axes or all ordinary. The
            result is unreduced like the first.
        new_axes: How many more leading axes the result has than the first array. It may be
            negative.
    """
    aval = jax.typeof(arrays[0])
    if not lacks_rules(aval):
        return fn(which, *arrays)
    # A `shard_map` turns explicit mesh axes into manual axes, which the code below handles.
    if axes := aval.sharding.spec.unreduced:

        def spec(ndim: int) -> jax.P:
            return aval.sharding.spec.update(partitions=(None,) * ndim)

        return jax.shard_map(
            lambda *args: on_terms(fn, *args),
            mesh=aval.sharding.mesh,
            in_specs=(jax.P(), *(spec(x.ndim) for x in arrays)),
            out_specs=spec(aval.ndim + new_axes),
            axis_names=axes,
        )(which, *arrays)
    manual = aval.manual_axis_type
    # To `fn`, the terms are an ordinary array that varies between the devices.
    plain = type(manual)(varying=manual.varying | manual.unreduced, reduced=manual.reduced)
    return _retyped(fn(which, *(_retyped(x, plain) for x in arrays)), manual)
