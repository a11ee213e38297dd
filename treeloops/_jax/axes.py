"""Following one axis of a graph's results back to the axes of its inputs.

Once `vmap` has batched a `while`, the equation no longer says which of its constants have a batch
axis. `input_axes` recovers that from the body, whose results all have the batch axis in front.
"""

from collections.abc import Sequence

from . import ops
from .graph import Graph, vars_in
from .jaxprs import aval_of
from .types import Eqn, Var

_reduces = ops.Named("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum")
_reshapes = ops.Named("reshape squeeze")
# Operations in which each axis of an operand stays in its place.
_keeps_axes = ops.Named(
    """abs acos add add_any asin atan atan2 clamp concatenate convert_element_type copy cos cosh
    cumsum div dynamic_update_slice erf exp expm1 integer_pow lgamma log log1p logistic max min mul
    neg pad pow rem rev rsqrt select_n sin sinh slice split sqrt square sub tan tanh"""
)


def _product_axes(eqn: Eqn, axis: int) -> list[int | None]:
    """Returns `_operand_axes` for a `dot_general`."""
    summed, batch = eqn.params["dimension_numbers"]
    left, right = (
        [i for i in range(aval_of(x).ndim) if i not in (*summed[side], *batch[side])]
        for side, x in enumerate(eqn.invars)
    )
    pairs = [*zip(*batch), *((i, None) for i in left), *((None, i) for i in right)]
    return list(pairs[axis])


def _operand_axes(eqn: Eqn, axis: int) -> Sequence[int | None]:
    """Returns the axis of each leading operand that becomes `axis` of the result, if known."""
    if _keeps_axes(eqn):
        return [axis] * len(eqn.invars)
    if ops.is_broadcast(eqn):
        kept = eqn.params["broadcast_dimensions"]
        return [kept.index(axis) if axis in kept else None]
    if ops.is_transpose(eqn):
        return [eqn.params["permutation"][axis]]
    if _reduces(eqn):
        return [
            [i for i in range(aval_of(eqn.invars[0]).ndim) if i not in eqn.params["axes"]][axis]
        ]
    if _reshapes(eqn):
        return [0] if axis == 0 and 0 not in (eqn.params["dimensions"] or ()) else []
    if ops.has_own_derivative(eqn) and len(eqn.outvars) == 1:
        return input_axes(Graph(ops.callee(eqn)), axis)
    return _product_axes(eqn, axis) if ops.is_product(eqn) else []


def input_axes(graph: Graph, axis: int) -> list[int | None]:
    """Returns the axis of each input that becomes `axis` of the results, or `None` if unknown."""
    axes: dict[Var, int] = dict.fromkeys(vars_in(graph.outvars), axis)
    for eqn in reversed(graph.eqns):
        if (out := next((var for var in eqn.outvars if var in axes), None)) is None:
            continue
        size = aval_of(out).shape[axes[out]]
        for atom, i in zip(eqn.invars, _operand_axes(eqn, axes[out])):
            # An operand that is broadcast along the axis has the size 1 there, or is a scalar.
            if isinstance(atom, Var) and i is not None and aval_of(atom).shape[i:][:1] == (size,):
                axes.setdefault(atom, i)
    return [axes.get(var) for var in graph.invars]
