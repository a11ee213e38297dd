"""Reading and rewriting the matrix products and convolutions that JAX has traced.

A *product* is a `dot_general` equation. The functions here take such an equation or a convolution,
and describe its axes, count its work, or compute it in another layout. They keep JAX's dimension
numbers out of the passes that estimate a step's time or make the step faster.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from . import ops
from .jaxprs import avals_of, rebind, to_jaxpr
from .types import Array, Eqn, Jaxpr


def channels_last(convolution: Eqn) -> Eqn:
    """Returns an equation that computes `convolution` with its channels last.

    The new equation is a `jit` call with the same operands and result. Inside, it transposes the
    image to the layout NHWC and the kernel to HWIO, and transposes the NHWC result back.
    """
    params = convolution.params
    # These are the positions of the image's batch (n) and channel (c) axes, and of the kernel's
    # output (o) and input (i) channel axes.
    (n, c, *space), (o, i, *window), result = params["dimension_numbers"]
    groups, rank = params["batch_group_count"], len(result)
    image = (0, rank - 1, *range(1, rank - 1))
    layout = lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)
    changes = {"dimension_numbers": layout, "batch_group_count": 1}
    # The gradient of a grouped kernel has groups in the batch, which become groups of channels.
    changes["feature_group_count"] = params["feature_group_count"] * groups

    def channels_last(x: Array, kernel: Array) -> Array:
        x = lax.transpose(x, (n, *space, c))
        batch, *sizes, channels = x.shape
        if groups > 1:
            x = x.reshape(groups, batch // groups, *sizes, channels)
            x = lax.transpose(x, (*range(1, rank), 0, rank))
            x = x.reshape(batch // groups, *sizes, groups * channels)
        kernel = lax.transpose(kernel, (*window, i, o))
        (y,) = rebind(convolution.replace(params=params | changes), [x, kernel])
        return lax.transpose(y, np.argsort([result[0], *result[2:], result[1]]).tolist())

    with convolution.ctx.manager:
        call = lambda *xs: [jax.jit(channels_last)(*xs)]
        (eqn,) = to_jaxpr(call, avals_of(convolution.invars))[0].eqns
    return convolution.replace(primitive=eqn.primitive, params=eqn.params)


class Axes(NamedTuple):
    """The axes of one operand of a product, by the part that each plays.

    The product's result has the batch axes first, then the free axes of the left operand, and then
    the free axes of the right operand.
    """

    batch: tuple[int, ...]
    summed: tuple[int, ...]
    free: tuple[int, ...]


def product_axes(product: Eqn) -> list[Axes]:
    """Returns the `Axes` of the left operand and of the right operand."""
    summed, batch = product.params["dimension_numbers"]
    plain = lambda axes: tuple(map(int, axes))
    ranks = [len(aval.shape) for aval in avals_of(product.invars)]
    return [
        Axes(plain(b), plain(s), tuple(i for i in range(rank) if i not in (*b, *s)))
        for b, s, rank in zip(batch, summed, ranks)
    ]


def multiplications(eqn: Eqn) -> int:
    """Counts the multiplications in a product or a convolution. A symbolic size counts as 1."""
    (_, rhs), (result,) = avals_of(eqn.invars), avals_of(eqn.outvars)
    if ops.is_product(eqn):
        summed = product_axes(eqn)[1].summed
    else:
        summed = eqn.params["dimension_numbers"].rhs_spec[1:]
    sizes = [*result.shape, *(rhs.shape[axis] for axis in summed)]
    return math.prod(size for size in sizes if isinstance(size, int))


def product_like(
    product: Eqn, lhs: Array, rhs: Array, summed: tuple[int, int], batch: int = 0
) -> Array:
    """Multiplies `lhs` by `rhs`, with the precision and the result dtype of `product`.

    The first `batch` axes of both operands are batch axes. `summed` gives the one axis of each
    operand that is contracted.
    """
    numbers = ((summed[0],), (summed[1],)), (tuple(range(batch)),) * 2
    params = product.params | {"dimension_numbers": numbers, "out_sharding": None}
    return rebind(product.replace(params=params), [lhs, rhs])[0]


def in_two_sums(product: Eqn, pair: int) -> Jaxpr:
    """Returns `product` as a product that keeps its `pair`-th pair of summed axes, and a sum."""
    summed, batch = product.params["dimension_numbers"]
    batch = tuple((axes[pair], *kept) for axes, kept in zip(summed, batch))
    summed = tuple((*axes[:pair], *axes[pair + 1 :]) for axes in summed)
    first = product.replace(params=product.params | {"dimension_numbers": (summed, batch)})
    both = lambda *args: [lax.reduce_sum(rebind(first, args)[0], (0,))]
    return to_jaxpr(both, avals_of(product.invars))[0]


def merge_axes(x: Array, *groups: Sequence[int]) -> Array:
    """Transposes and reshapes `x`, so that each of `groups` of its axes becomes a single axis."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return lax.transpose(x, [axis for group in groups for axis in group]).reshape(sizes)


def source_axes(eqn: Eqn) -> dict[int, int]:
    """Maps each axis of a transpose's or a broadcast's result to the operand's axis that it was.

    The axes that a broadcast adds are left out.
    """
    if "permutation" in eqn.params:
        return dict(enumerate(map(int, eqn.params["permutation"])))
    return {int(axis): i for i, axis in enumerate(eqn.params["broadcast_dimensions"])}
