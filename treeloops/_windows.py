"""The public function `sliding_windows`, which checks its arguments and returns a lazy view."""

import dataclasses
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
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
from ._arguments.trees import SCALARS, is_array, without_pandas
from ._arguments.types import Padding, PerAxis
from ._buffer import Buffer
from ._ir.errors import Error, check, gate
from ._jax import Array, Size
from ._times import entries_within
from ._window_view import Slide, Windows, count

X = TypeVar("X")

_MODES = "constant", "edge", "reflect", "wrap"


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


def _for_each_axis(name: str, value: Any, axes: int) -> list:
    """Returns the argument `name` as a list with an item for each of so many `axes`."""
    is_one = not isinstance(value, tuple | list)
    if is_one or (name == "padding" and not any(isinstance(x, str | tuple | list) for x in value)):
        return [value] * axes
    if len(value) != axes:
        raise ValueError(f"`{name}` has {len(value)} items, but `axis` names {axes}.")
    return list(value)


def _slide(window: Any, stride: Any, dilation: Any, padding: Any, axis: Any) -> Slide:
    window = static_int("window", window, 1, MAX_COUNT)
    stride = static_int("stride", stride, 1, MAX_COUNT)
    dilation = static_int("dilation", dilation, 1, MAX_COUNT)
    axis, span = static_int("axis", axis, None), (window - 1) * dilation
    check_limit("The span of a window, `(window - 1) * dilation`,", span, MAX_COUNT)
    return Slide(window, stride, dilation, _padding(padding, span), axis)


def _length(names: list[str], leaves: list, slide: Slide, mode: str) -> Size:
    """Checks the `leaves` of `xs` along the axis of `slide`, and returns their length there."""
    lengths, axis = {}, slide.axis
    for name, x in zip(names, leaves):
        if not is_array(x):
            dates = getattr(getattr(x, "dtype", None), "kind", "") in ("m", "M")
            raise TypeError(
                f"Windows are taken of arrays, but {name} is {describe(x)}."
                + " JAX has no dates: pass the seconds since the first one." * dates
            )
        if not -x.ndim <= axis < x.ndim:
            raise ValueError(f"{name} is {describe(x)}, which has no axis {axis}.")
        lengths[name] = x.shape[axis]
    if not lengths:
        raise ValueError("`xs` has no arrays to take windows of.")
    length = common_length(lengths, f"axis {axis}")
    check_limit("The length of `xs`, with its padding,", length + sum(slide.pad), MAX_COUNT)
    if mode != "constant" and length == 0 and slide.pad != (0, 0):
        raise ValueError(f"`mode={mode!r}` repeats entries, but `xs` has none along axis {axis}.")
    return length


def sliding_windows(
    xs: X,
    window: PerAxis,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: Padding = "valid",
    fill_value: Any = 0,
    axis: PerAxis = 0,
    mode: str = "constant",
    times: Any = None,
    duration: Any = None,
) -> Windows[X]:
    """A lazy view of the windows of `xs`, to pass to a scan as `xs` or as part of it.

    The view copies nothing. Each step slices its own window, and slices it again going
    back, so no array of size (windows x window length) ever exists. `len` gives the
    number of windows; data shorter than one window has none.

    Args:
        xs: A PyTree of arrays of one length along `axis`. Or one
            [`Buffer`][treeloops.Buffer], whose view must be the whole `xs` of a scan, which then
            takes a step for each window of its entries.
        window: The number of entries in a window. A window has the layout of `xs`, with
            `axis` cut to this size.
        stride: The distance between the starts of successive windows.
        dilation: The distance between successive entries of a window.
        padding: With `span = (window - 1) * dilation`: `"valid"` pads nothing, `"causal"`
            pads `(span, 0)` and `"same"` pads `(span // 2, span - span // 2)`. A pair
            `(before, after)` pads that many entries.
        fill_value: The scalar to pad with, or a prefix of `xs` with one for each part.
        axis: The axis to slide along, or a tuple of axes. With a tuple, `window`, `stride`,
            `dilation` and `padding` may each have an item for each axis, and a scan takes the
            windows in row-major order.
        mode: What to pad with, as in `jnp.pad`: `"constant"`, `"edge"`, `"reflect"` or `"wrap"`.
        times: A sorted time for each entry, as numbers or dates. There is then one window for each
            entry `i`, of the entries up to `i` whose time is in `(times[i] - duration, times[i]]`.
            Each is a pair `(values, mask)` of `window` rows: first padding, and then the entries.
            More than `window` entries is an error.
        duration: The length of each window, in the units of `times`.

    Example:
        ```python
        series = jnp.arange(6.0)
        pairs = (tl.sliding_windows(series[:-1], 3), series[3:])
        _, errors = tl.scan(lambda _, x: (None, x[1] - x[0].mean()), None, pairs)
        assert errors.tolist() == [2.0, 2.0, 2.0]
        ```
    """
    axes = list(axis) if isinstance(axis, tuple | list) else [axis]
    given = {"window": window, "stride": stride, "dilation": dilation, "padding": padding}
    slides = list(map(_slide, *(_for_each_axis(*x, len(axes)) for x in given.items()), axes))
    if not (isinstance(mode, str) and mode in _MODES):
        raise ValueError(f"`mode` must be one of {_MODES}, not {mode!r}.")
    if mode != "constant" and not (type(fill_value) is int and fill_value == 0):
        raise ValueError(f"`fill_value` is for `mode='constant'`, and not for {mode!r}.")
    xs = without_pandas(xs)
    is_buffer, by_time = isinstance(xs, Buffer), times is not None or duration is not None
    if isinstance(xs, Buffer):
        xs._check_single()
        if [slide.axis for slide in slides] != [0] or by_time:
            raise ValueError("Windows over a Buffer take no `times`, and no `axis` but 0.")
    data = xs._data if isinstance(xs, Buffer) else xs
    names, leaves, treedef = named_leaves("xs", data)
    lengths = [_length(names, leaves, slide, mode) for slide in slides]
    if not slides or any(len({s.axis % x.ndim for s in slides}) < len(slides) for x in leaves):
        raise ValueError(f"`axis` must name one or more different axes, not {axis}.")
    counts, values = None, _fill_values(fill_value, data)
    if by_time:
        first, *others = slides
        if others or first != Slide(first.window, 1, 1, (0, 0), first.axis) or mode != "constant":
            raise ValueError("Windows by time have one axis, and no stride, dilation or padding.")
        counts = entries_within(times, duration, lengths[0], first.window)
        slides = [first._replace(pad=(first.span, 0))]
    if padding != "valid" or by_time:
        checked = treedef.unflatten(map(_fillable, leaves, names, values))
        xs = dataclasses.replace(cast(Any, xs), _data=checked) if is_buffer else checked
    view = Windows(xs, fill_value, tuple(map(tuple, slides)), mode, counts)
    check_limit("The number of windows", count(view), MAX_COUNT)
    return view
