"""The public functions `sliding_window_scan` and `sliding_window_map`."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax.tree_util as jtu

from ._arguments.checks import check_callable, optional_int
from ._arguments.trees import is_array
from ._arguments.types import Padding, PerAxis, StaticInt
from ._buffer import Buffer
from ._frontend.cache import compiled
from ._frontend.errors.failures import raise_failures
from ._jax.tracebacks import ShortTraceback
from ._scan import scan
from ._window_map import window_map
from ._window_view import Windows, grid
from ._windows import sliding_windows
from .adjoints._base import LoopAdjoint
from .adjoints._checkpoint import RecursiveCheckpointAdjoint

_Carry = TypeVar("_Carry")
Y = TypeVar("Y")


def _on_the_grid(view: Windows, ys: Any) -> Any:
    """Gives the stacked results `ys` one leading axis for each axis along which windows slide."""
    unstack = lambda y: y.reshape(*grid(view), *y.shape[1:]) if is_array(y) else y
    return jtu.tree_map(unstack, ys) if len(view.slides) > 1 else ys


def _without_carry(f: Callable[[Any], Any], carry: None, window: Any) -> tuple[None, Any]:
    return carry, f(window)


def sliding_window_scan(
    f: Callable[[_Carry, Any], tuple[Any, Y]],
    init: _Carry,
    xs: Any,
    *,
    window: PerAxis,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: Padding = "valid",
    fill_value: Any = 0,
    axis: PerAxis = 0,
    mode: str = "constant",
    times: Any = None,
    duration: Any = None,
    reverse: bool = False,
    adjoint: LoopAdjoint = RecursiveCheckpointAdjoint(),
) -> tuple[_Carry, Y]:
    """A [`scan`][treeloops.scan] over the [`sliding_windows`][treeloops.sliding_windows] of `xs`.

    `f` maps `(carry, window)` to `(carry, y)`; the other arguments are those of the two.

    Returns:
        `(carry, ys)`, where each leaf of `ys` is `(windows, *y)`, with one such leading axis for
        each `axis`. Over a Buffer, `ys` is a Buffer.

    Example:
        ```python
        _, sums = tl.sliding_window_scan(
            lambda _, w: (None, w.sum()), None, jnp.arange(10), window=3, stride=2, dilation=2
        )
        assert sums.tolist() == [6, 12, 18]
        ```
    """
    view = sliding_windows(
        xs,
        window,
        stride=stride,
        dilation=dilation,
        padding=padding,
        fill_value=fill_value,
        axis=axis,
        mode=mode,
        times=times,
        duration=duration,
    )
    carry, ys = scan(f, init, view, reverse=reverse, adjoint=adjoint)
    return carry, _on_the_grid(view, ys)


def sliding_window_map(
    f: Callable[[Any], Y],
    xs: Any,
    *,
    window: PerAxis,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: Padding = "valid",
    fill_value: Any = 0,
    axis: PerAxis = 0,
    mode: str = "constant",
    times: Any = None,
    duration: Any = None,
    batch_size: StaticInt | None = None,
) -> Y:
    """Applies `f` to each of the [`sliding_windows`][treeloops.sliding_windows] of `xs`.

    With no carry between windows, it runs them in vectorised chunks of `batch_size`. By default a
    chunk's windows take at most 512 KiB on a CPU, and all that `f` and its gradient hold for them
    about 8 MiB. On an accelerator the limits are 32 MiB and 256 MiB.

    Returns:
        `ys`, where each leaf is `(windows, *y)`, with one such leading axis for each `axis`.
        Over a Buffer, `ys` is a Buffer.

    Example:
        ```python
        peaks = tl.sliding_window_map(jnp.max, jnp.array([1, 5, 2, 3, 0]), window=2)
        assert peaks.tolist() == [5, 5, 3, 3]
        ```
    """
    check_callable(f=f)
    view = sliding_windows(
        xs,
        window,
        stride=stride,
        dilation=dilation,
        padding=padding,
        fill_value=fill_value,
        axis=axis,
        mode=mode,
        times=times,
        duration=duration,
    )
    size = optional_int("batch_size", batch_size, 1)
    if isinstance(xs, Buffer):
        if size is not None:
            raise ValueError("The windows of a Buffer run one at a time, so take no `batch_size`.")
        return scan(eqx.Partial(_without_carry, f), None, view)[1]
    with ShortTraceback():
        ys, failures = compiled(window_map, f, view, size)
    return _on_the_grid(view, raise_failures(ys, failures))
