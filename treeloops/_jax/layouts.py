"""Applying JAX's array operations to arrays whose axes are stored in another order.

A `Laid` value is an array with the *order* in which it stores the axes that a jaxpr expects.
`apply` takes an equation and such operands, and computes the same result with as few transposes as
it can. An order changes speed and never a value, so any operation may fall back on the jaxpr's own
order.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from . import hijax, ops
from .graph import Graph
from .jaxprs import avals_of, rebind
from .products import product_axes, source_axes
from .source import standing_for
from .types import Array, Constant, Eqn, Literal

# Entry `j` is the axis of the jaxpr's array that is stored as axis `j`.
Order = tuple[int, ...]
# Chooses the order for an array of a given shape.
Preference = Callable[[Sequence[int]], Order]


class Laid(NamedTuple):
    """An array that is stored as `lax.transpose(x, order)`, where `x` is what the jaxpr has."""

    array: Constant
    order: Order

    @staticmethod
    def plain(x: Constant) -> "Laid":
        return Laid(x, tuple(range(jnp.ndim(x))))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in the jaxpr."""
        return tuple(jnp.shape(self.array)[j] for j in self.stored(range(len(self.order))))

    def stored(self, axes: Sequence[int]) -> tuple[int, ...]:
        """Returns the places where the jaxpr's `axes` are stored."""
        return tuple(map(self.order.index, axes))

    def to(self, order: Sequence[int] | None = None) -> Constant:
        """Returns the array in `order`, which defaults to the jaxpr's. A scalar suits any order."""
        order = tuple(range(len(self.order)) if order is None else order)
        if order == self.order or not self.order:
            return self.array
        return lax.transpose(self.array, self.stored(order))

    def broadcast(self, shape: Sequence[int], places: Sequence[int], order: Order) -> Array:
        """Returns `lax.broadcast_in_dim(x, shape, places)`, stored in `order`."""
        mine = sorted(range(len(places)), key=lambda axis: order.index(places[axis]))
        stored = [order.index(places[axis]) for axis in mine]
        return lax.broadcast_in_dim(self.to(mine), permuted(shape, order), stored)


def permuted(items: Sequence[Any], order: Order) -> tuple:
    return tuple(items[axis] for axis in order)


def _without(order: Order, axes: Sequence[int]) -> Order:
    """Returns the order of what is left of an array once its `axes` are gone."""
    return tuple(a - sum(gone < a for gone in axes) for a in order if a not in axes)


def _bound(eqn: Eqn, args: Sequence[Constant], order: Order, **params: object) -> list[Laid]:
    """Evaluates `eqn` with new `params`, for results that are stored in `order`."""
    return [Laid(x, order) for x in rebind(eqn.replace(params=eqn.params | params), args)]


is_elementwise = ops.Named(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg
    nextafter not or pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor""",
    newer="one_minus_square",
)
is_reduction = ops.Named(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
)
_is_reshape = ops.Named("reshape squeeze")
_is_iota = ops.Named("iota")
_is_stack = ops.Named("stack")
_is_unstack = ops.Named("unstack")
_is_gather = ops.Named("gather")
_is_scatter = ops.Named("scatter scatter-add scatter-max scatter-min scatter-mul")

# The operations below keep the rank of their first operand. This table names each one's parameters
# that have an item for each axis, and the next table names the parameters that hold axes.
_FOR_EACH_AXIS = {
    "dynamic_slice": ("slice_sizes",),
    "dynamic_update_slice": (),
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
    "tile": ("reps",),
}
_HOLDS_AXES = {
    "concatenate": "dimension",
    "rev": "dimensions",
    "split": "axis",
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
}
_keeps_rank = ops.Named(" ".join([*_FOR_EACH_AXIS, *_HOLDS_AXES]))
_takes_starts = ops.Named("dynamic_slice dynamic_update_slice")


def _same_rank(eqn: Eqn, args: Sequence[Laid], order: Order) -> list[Laid]:
    name, params = hijax.kind(eqn), {}
    for key in _FOR_EACH_AXIS.get(name, ()):
        params[key] = eqn.params[key] and permuted(eqn.params[key], order)
    if key := _HOLDS_AXES.get(name):
        axes = eqn.params[key]
        params[key] = (
            tuple(map(order.index, axes)) if isinstance(axes, tuple) else order.index(axes)
        )
    arrays = [x.to(order) for x in args]
    if _takes_starts(eqn):
        first = len(arrays) - len(order)
        arrays[first:] = permuted(arrays[first:], order)
    return _bound(eqn, arrays, order, **params)


def _reshaped(x: Laid, shape: Sequence[int], prefer: Preference) -> Laid | None:
    """Reshapes `x`, if the axis that is stored last stays whole."""
    before, after = prefer(x.shape), prefer(shape)
    if not (before and after):
        return None
    split = lambda shape, axis: (math.prod(shape[:axis]), shape[axis])
    if split(x.shape, before[-1]) != split(shape, after[-1]):
        return None
    return Laid(lax.reshape(x.to(before), permuted(shape, after)), after)


def _indexed(eqn: Eqn, args: Sequence[Laid]) -> list[Laid] | None:
    """Evaluates a gather or a scatter whose windows span all of the axis that is stored last."""
    x, numbers = args[0], eqn.params["dimension_numbers"]
    # The dimension numbers of both kinds have the same five fields, under different names.
    window, collapsed, index_map, batch, _ = (tuple(map(int, axes)) for axes in numbers)
    *rest, last = x.order
    if rest != sorted(rest) or batch or last in (*collapsed, *index_map):
        return None
    spanned = [axis for axis in range(len(x.order)) if axis not in collapsed]
    place = window[spanned.index(last)]
    rank = len(args[2].order) if _is_scatter(eqn) else len(avals_of(eqn.outvars)[0].shape)
    order = (*(axis for axis in range(rank) if axis != place), place)
    window = tuple(sorted(map(order.index, window)))
    numbers = type(numbers)(window, x.stored(collapsed), x.stored(index_map))
    if _is_scatter(eqn):
        arrays = x.array, args[1].to(), args[2].to(order)
        return _bound(eqn, arrays, x.order, dimension_numbers=numbers)
    sizes = permuted(eqn.params["slice_sizes"], x.order)
    return _bound(eqn, [x.array, args[1].to()], order, dimension_numbers=numbers, slice_sizes=sizes)


def reduced_axes(reduction: Eqn) -> tuple[int, ...]:
    return tuple(map(int, reduction.params["axes"]))


def _product(eqn: Eqn, lhs: Laid, rhs: Laid) -> list[Laid]:
    batch, summed, _ = zip(*product_axes(eqn))
    stored = lambda pair: (lhs.stored(pair[0]), rhs.stored(pair[1]))
    order = tuple(range(len(batch[0])))
    for x, *gone in zip((lhs, rhs), summed, batch):
        order += tuple(len(order) + axis for axis in _without(x.order, [*gone[0], *gone[1]]))
    numbers = stored(summed), stored(batch)
    return _bound(eqn, [lhs.array, rhs.array], order, dimension_numbers=numbers)


def apply(eqn: Eqn, args: Sequence[Laid], prefer: Preference) -> list[Laid] | None:
    """Evaluates `eqn`, or returns `None` if the operation needs the jaxpr's own order.

    An operation that combines or makes arrays uses the order that `prefer` gives for its result.
    Any other keeps the order of its operand, so that a slice of a large array moves only the slice.
    """
    if not eqn.outvars:
        return None
    out = avals_of(eqn.outvars)[0]
    order = prefer(out.shape)
    if is_elementwise(eqn):
        return _bound(eqn, [x.to(order) for x in args], order)
    if ops.is_transpose(eqn):
        new_axis = list(eqn.params["permutation"]).index
        return [Laid(args[0].array, tuple(map(new_axis, args[0].order)))]
    if ops.is_broadcast(eqn):
        places = list(source_axes(eqn))
        return [Laid(args[0].broadcast(out.shape, places, order), order)]
    if _is_iota(eqn):
        axis = order.index(eqn.params["dimension"])
        return [Laid(lax.broadcasted_iota(out.dtype, permuted(out.shape, order), axis), order)]
    if _keeps_rank(eqn):
        return _same_rank(eqn, args, order if ops.joins(eqn) else args[0].order)
    if _is_reshape(eqn) and (eqn.params["dimensions"] is None or "new_sizes" not in eqn.params):
        return (x := _reshaped(args[0], out.shape, prefer)) and [x]
    if _is_stack(eqn):
        axis = int(eqn.params["axis"])
        arrays = [x.to(_without(order, [axis])) for x in args]
        return _bound(eqn, arrays, order, axis=order.index(axis))
    if _is_unstack(eqn):
        x, axis = args[0], int(eqn.params["axis"])
        return _bound(eqn, [x.array], _without(x.order, [axis]), axis=x.order.index(axis))
    if is_reduction(eqn):
        x, axes = args[0], reduced_axes(eqn)
        return _bound(eqn, [x.array], _without(x.order, axes), axes=tuple(sorted(x.stored(axes))))
    if (_is_gather(eqn) or _is_scatter(eqn)) and args[0].order:
        return _indexed(eqn, args)
    return _product(eqn, *args) if ops.is_product(eqn) else None


def evaluate(
    graph: Graph, args: Sequence[Laid], rule: Callable[[Eqn, list[Laid]], list[Laid] | None]
) -> list[Laid]:
    """Evaluates `graph` by `rule`. An equation that `rule` declines gets the jaxpr's own order."""
    env = {var: Laid.plain(x) for var, x in graph.consts.items()} | dict(zip(graph.invars, args))
    read = lambda atoms: [Laid.plain(a.val) if isinstance(a, Literal) else env[a] for a in atoms]
    for eqn in graph.needed(graph.outvars, effects=True)[0]:
        with standing_for(eqn), eqn.ctx.manager:
            outs = rule(eqn, read(eqn.invars))
            outs = outs or map(Laid.plain, rebind(eqn, [x.to() for x in read(eqn.invars)]))
        env.update(zip(eqn.outvars, outs))
    return read(graph.outvars)
