"""Small products and reductions, written out as elementwise operations.

XLA calls a library for each product, and for each lane of a batched one, which costs far more than
the arithmetic of a tiny matrix. The functions here take such an equation and its operands, in the
form of `layouts.py`, and compute the result from slices that XLA can fuse and vectorise.

Each result comes from one named call, which a `Graph` does not inline. The choice of the values to
store for a derivative then sees one product, and not its many slices.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from . import hijax, ops
from .jaxprs import avals_of
from .layouts import Laid, Order, is_reduction, permuted, reduced_axes
from .primitives import PREFIX
from .products import product_axes
from .types import Array, Eqn

_NAME = PREFIX + "written_out"
_COMBINE = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_prod": lax.mul,
    "reduce_sum": lax.add,
}


def call(fn: Callable[..., Sequence[Array]], *args: Array) -> Sequence[Array]:
    """Returns `fn(*args)`, as one equation for which `is_written_out` holds."""
    named = lambda *xs: fn(*xs)
    named.__name__ = _NAME
    return jax.jit(named)(*args)


def fenced(fn: Callable[..., Sequence[Array]], *args: Array) -> Sequence[Array]:
    """Does the same as `call`, with each operand and result stored in memory.

    Otherwise XLA would fuse a chain of such calls, and compute an array again for every slice.
    """
    fence = lambda xs: list(map(lax.optimization_barrier, xs))
    return call(lambda *xs: fence(fn(*fence(xs))), *args)


def is_written_out(eqn: Eqn) -> bool:
    return ops.call_name(eqn) == _NAME


def terms(eqn: Eqn) -> int | None:
    """Counts the terms in an entry of the result, or gives `None` if `eqn` cannot be written out.

    Narrow floats and integers may be summed in a wider type, and so are left to XLA.
    """
    is_product = ops.is_product(eqn)
    if not (is_product or (is_reduction(eqn) and hijax.kind(eqn) in _COMBINE)):
        return None
    avals = avals_of([*eqn.invars, *eqn.outvars])
    exact = jnp.float32, jnp.float64, jnp.complex64, jnp.complex128, *[jnp.bool_] * (not is_product)
    if not any(all(aval.dtype == dtype for aval in avals) for dtype in exact):
        return None
    # Any other named algorithm may ask for operands that are rounded first.
    precision = eqn.params.get("precision")
    if not (isinstance(precision, tuple | None) or precision is lax.DotAlgorithmPreset.F32_F32_F32):
        return None
    axes = product_axes(eqn)[0].summed if is_product else reduced_axes(eqn)
    return math.prod(avals[0].shape[axis] for axis in axes) or None


def _slices(x: Laid, axes: Sequence[int]) -> Iterator[Laid]:
    """Yields the part of `x` at each index along `axes`, without those axes."""
    stored, shape = x.stored(axes), x.array.shape
    rest = sorted(axis for axis in x.order if axis not in axes)
    order = tuple(rest.index(axis) for axis in x.order if axis in rest)
    for index in itertools.product(*(range(shape[j]) for j in stored)):
        at = dict(zip(stored, index))
        start = [at.get(j, 0) for j in range(len(shape))]
        stop = [at[j] + 1 if j in at else size for j, size in enumerate(shape)]
        yield Laid(lax.squeeze(lax.slice(x.array, start, stop), stored), order)


def _product(eqn: Eqn, args: Sequence[Laid], order: Order, in_one_sum: bool) -> Array:
    shape, sides = avals_of(eqn.outvars)[0].shape, product_axes(eqn)
    # For each operand, the axis of the result that each of its axes becomes. The summed axes are
    # numbered after those of the result.
    places, first_free = [], len(sides[0].batch)
    for side in sides:
        place = dict(zip(side.batch, itertools.count()))
        place |= dict(zip(side.free, itertools.count(first_free)))
        places.append(place | dict(zip(side.summed, itertools.count(len(shape)))))
        first_free += len(side.free)
    if in_one_sum:
        summed = permuted(args[0].shape, sides[0].summed)
        wide = (*range(len(shape), len(shape) + len(summed)), *order)
        lhs, rhs = (
            x.broadcast(shape + summed, [place[axis] for axis in sorted(place)], wide)
            for x, place in zip(args, places)
        )
        return jnp.sum(lhs * rhs, tuple(range(len(summed))))

    def factors(i: int) -> Iterator[Array]:
        kept = [places[i][axis] for axis in sorted((*sides[i].batch, *sides[i].free))]
        return (x.broadcast(shape, kept, order) for x in _slices(args[i], sides[i].summed))

    return functools.reduce(lax.add, map(lax.mul, factors(0), factors(1)))


def evaluate(eqn: Eqn, args: Sequence[Laid], order: Order, in_one_sum: bool = False) -> Laid:
    """Returns the result, in `order`, of an equation that has a number of `terms`.

    With `in_one_sum`, a product becomes one multiplication and one reduction, whatever its size.
    """

    def run(*arrays: Array) -> list[Array]:
        laid = [Laid(array, x.order) for array, x in zip(arrays, args)]
        if ops.is_product(eqn):
            return [_product(eqn, laid, order, in_one_sum)]
        parts = (x.to(order) for x in _slices(laid[0], reduced_axes(eqn)))
        return [functools.reduce(_COMBINE[hijax.kind(eqn)], parts)]

    return Laid(fenced(run, *(x.array for x in args))[0], order)
