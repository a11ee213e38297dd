"""A lazy view of the sliding windows of some arrays.

`sliding_windows` checks its arguments and returns a `Windows`, which holds only the original arrays
and the geometry. A scan pads the arrays once with `padded`, and reads one window at each step with
`window_at`. So the windows, which overlap, are never all in memory together.

The *span* of a window is the distance from its first entry to its last, and the *stride* is the
distance between the starts of successive windows.
"""

from typing import Any, Generic, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jaxtyping import ArrayLike

from . import _jax
from ._arguments.casts import is_mangled
from ._arguments.checks import (
    MAX_COUNT,
    check_limit,
    common_length,
    describe,
    leaf_name,
    named_leaves,
    static_int,
    structure_difference,
)
from ._arguments.trees import SCALARS, is_array
from ._arguments.types import Padding, StaticInt
from ._ir.errors import Error, check, gate
from ._ir.rows import take
from ._jax import Array, Index, Size

X = TypeVar("X")


class Windows(eqx.Module, Generic[X]):
    """What [`sliding_windows`][treeloops.sliding_windows] returns."""

    xs: Any
    # The values to pad with: a PyTree prefix of `xs`, with scalars for leaves.
    fill_value: Any
    window: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)
    dilation: int = eqx.field(static=True)
    # The numbers of entries to pad with, before and after the data.
    pad: tuple[int, int] = eqx.field(static=True)
    axis: int = eqx.field(static=True)

    def __len__(self) -> int:
        return count(self)


def count(view: Windows) -> Size:
    """Returns the number of windows, which may be a symbolic size."""
    size = jtu.tree_leaves(view.xs)[0].shape[view.axis] + sum(view.pad)
    span = (view.window - 1) * view.dilation
    return _jax.max_dim((size - span - 1) // view.stride + 1, 0)


def _fill(value: Any, dtype: np.dtype) -> Array:
    """Casts a fill value to `dtype`, which `_fillable` has checked can hold it."""
    if jnp.iscomplexobj(value) and not jnp.issubdtype(dtype, jnp.complexfloating):
        value = value.real
    # A Python number goes through NumPy, since JAX would first round it to its default dtype.
    return cast(Array, value if isinstance(value, jax.Array) else np.asarray(value)).astype(dtype)


def padded(view: Windows) -> Windows:
    """Returns a view of the same windows, with the padding written into the data."""
    if view.pad == (0, 0):
        return view

    def pad(x: Array, value: ArrayLike) -> Array:
        widths = [(0, 0, 0)] * x.ndim
        widths[view.axis] = (*view.pad, 0)
        if jnp.issubdtype(x.dtype, jax.dtypes.extended):
            # No number converts to a random key, so keys are padded with a key of zeros.
            return jax.lax.pad(x, _jax.zeros(jax.typeof(x)).ravel()[0], widths)
        # Pad with zeros, and then select the fill value. JAX takes the gradient of `pad`'s own fill
        # as a difference of two sums, which loses digits, and in JAX 0.10.2 fails unless the data
        # has a gradient too.
        x = jax.lax.pad(x, np.zeros((), x.dtype), widths)
        size, (before, after) = x.shape[view.axis], view.pad
        shape = [1] * x.ndim
        shape[view.axis] = size
        place = jnp.arange(size).reshape(shape)
        return jnp.where((place < before) | (place >= size - after), _fill(value, x.dtype), x)

    xs = jtu.tree_map(pad, view.xs, jax.tree.broadcast(view.fill_value, view.xs))
    return Windows(xs, None, view.window, view.stride, view.dilation, (0, 0), view.axis)


def window_at(view: Windows, index: Index) -> Any:
    """Returns window number `index`. The view must have no padding, or have been `padded`."""

    def read(x: Array) -> Array:
        # `take` treats the axes before `axis` as batch axes, which all share the one index.
        axis, start = view.axis % x.ndim, index * view.stride
        if view.dilation == 1:
            return take(x, start.reshape((1,) * axis), batch=axis, width=view.window)
        rows = start + view.dilation * jnp.arange(view.window, dtype=jnp.int32)
        return take(x, rows.reshape((1,) * axis + (-1,)), batch=axis)

    return jtu.tree_map(read, view.xs)


def _fillable(x: Array, name: str, fill_value: ArrayLike) -> Array:
    """Returns `x`, after checking that its dtype can hold `fill_value`.

    A traced `fill_value` is checked at run time, and the result then depends on that check.
    """
    if jnp.issubdtype(x.dtype, jax.dtypes.extended):
        return x
    dtype = jax.typeof(x).dtype
    mangled, problem = is_mangled(fill_value, dtype), f"{name} has dtype {dtype}, which cannot hold"
    if _jax.is_traced(mangled):
        return gate(check(mangled, Error(f"{problem} this `fill_value`.")), x)
    if mangled:
        raise ValueError(f"{problem} `fill_value={fill_value}`.")
    return x


def _padding(padding: object, span: Size) -> tuple[Size, Size]:
    """Returns the user's `padding` as the numbers of entries before and after the data."""
    named = {"valid": (0, 0), "causal": (span, 0), "same": (span // 2, span - span // 2)}
    if isinstance(padding, str) and padding in named:
        return named[padding]
    if not isinstance(padding, tuple | list) or len(padding) != 2:
        raise ValueError(
            "`padding` must be 'valid', 'causal' or 'same', or a pair `(before, after)` of "
            f"integers, not {padding!r}."
        )
    return static_int("padding[0]", padding[0], 0), static_int("padding[1]", padding[1], 0)


def _fill_values(fill_value: Any, xs: Any) -> list[ArrayLike]:
    """Checks `fill_value`, and returns the scalar that it gives to each leaf of `xs`."""
    for path, value in jtu.tree_leaves_with_path(fill_value):
        if not (isinstance(value, SCALARS) or (is_array(value) and not value.ndim)):
            name = leaf_name("fill_value", path)
            raise TypeError(f"{name} must be a scalar, not {describe(value)}.")
    try:
        return jtu.tree_leaves(jax.tree.broadcast(fill_value, xs))
    except ValueError:
        raise TypeError(
            "`fill_value` must be a scalar, or a prefix of `xs` with a scalar for each part:\n"
            + structure_difference("fill_value", xs, fill_value)
        ) from None


def sliding_windows(
    xs: X,
    window: StaticInt,
    *,
    stride: StaticInt = 1,
    dilation: StaticInt = 1,
    padding: Padding = "valid",
    fill_value: Any = 0,
    axis: StaticInt = 0,
) -> Windows[X]:
    """A lazy view of the windows of `xs`, to pass to a scan as `xs` or as part of it.

    The view copies nothing. Each step slices its own window, and slices it again going
    back, so no array of size (windows x window length) ever exists. `len` gives the
    number of windows; data shorter than one window has none.

    Args:
        xs: A PyTree of arrays of one length along `axis`.
        window: The number of entries in a window. A window has the layout of `xs`, with
            `axis` cut to this size.
        stride: The distance between the starts of successive windows.
        dilation: The distance between successive entries of a window.
        padding: With `span = (window - 1) * dilation`: `"valid"` pads nothing, `"causal"`
            pads `(span, 0)` and `"same"` pads `(span // 2, span - span // 2)`. A pair
            `(before, after)` pads that many entries.
        fill_value: The scalar to pad with, or a prefix of `xs` with one for each part.
        axis: The axis to slide along.

    Example:
        ```python
        series = jnp.arange(6.0)
        pairs = (tl.sliding_windows(series[:-1], 3), series[3:])
        _, errors = tl.scan(lambda _, x: (None, x[1] - x[0].mean()), None, pairs)
        assert errors.tolist() == [2.0, 2.0, 2.0]
        ```
    """
    window = static_int("window", window, 1, MAX_COUNT)
    stride = static_int("stride", stride, 1, MAX_COUNT)
    dilation = static_int("dilation", dilation, 1, MAX_COUNT)
    axis = static_int("axis", axis, None)
    span = (window - 1) * dilation
    check_limit("The span of a window, `(window - 1) * dilation`,", span, MAX_COUNT)
    pad = _padding(padding, span)

    lengths = {}
    names, leaves, treedef = named_leaves("xs", xs)
    for name, x in zip(names, leaves):
        if not is_array(x):
            raise TypeError(f"Windows are taken of arrays, but {name} is {describe(x)}.")
        if not -x.ndim <= axis < x.ndim:
            raise ValueError(f"{name} is {describe(x)}, which has no axis {axis}.")
        lengths[name] = x.shape[axis]
    if not lengths:
        raise ValueError("`xs` has no arrays to take windows of.")
    length = common_length(lengths, f"axis {axis}")
    check_limit("The length of `xs`, with its padding,", length + sum(pad), MAX_COUNT)
    values = _fill_values(fill_value, xs)
    if padding != "valid":
        xs = treedef.unflatten(map(_fillable, leaves, names, values))
    return Windows(xs, fill_value, window, stride, dilation, pad, axis)
