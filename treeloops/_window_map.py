"""Implements `sliding_window_map`: maps a function over windows, in vectorised chunks.

The inputs are a function and a lazy view of windows, and the output has a row for each window. One
`vmap` over all windows would hold them all in memory, and a scan over single windows would be slow.
So a scan runs over *chunks* of windows, and each step applies the function to one chunk by `vmap`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.tree_util as jtu

from ._analysis.footprint import bytes_per_lane
from ._analysis.opaque import is_opaque
from ._frontend.carry import split_output
from ._frontend.loop import Loop, Settings
from ._ir.errors import Failure
from ._jax import Index, Size
from ._jax.graph import trace
from ._memory.cost_model import cost_model
from ._memory.sizes import num_bytes
from ._window_view import Windows, count, padded, window_at
from .adjoints._base import run_loop
from .adjoints._checkpoint import RecursiveCheckpointAdjoint


def window_map(
    f: Callable[[Any], Any], view: Windows, batch_size: int | None
) -> tuple[Any, list[Failure]]:
    """Returns `f` of each window of `view`, stacked, and the run-time errors still to be raised.

    The errors are those of `f`, such as a Buffer's overflow. The caller raises them, once the
    compiled code has returned. `batch_size` is the most windows in a chunk, or `None` to let the
    cost model choose.
    """
    # Any padding that the user asked for is written into the data, so each window is a plain slice.
    total, view = count(view), padded(view)
    # A trace of `f`'s array results for one window shows its memory and any derivative rules.
    one_window = lambda i: split_output(f(window_at(view, i)))[0]
    traced = functools.cache(lambda: trace(one_window, [jax.typeof(jnp.int32(0))]))
    if batch_size is None:
        batch_size = _chunk_size(view, bytes_per_lane(*traced()))
    if isinstance(total, int):
        # Keep the number of chunks, but even out their sizes, so that the last needs little
        # filling.
        batch_size = max(1, math.ceil(total / max(1, math.ceil(total / batch_size))))

    def run(first: int, chunks: Size, size: int) -> tuple[Any, list[Failure]]:
        """Maps `f` over `chunks` chunks of `size` windows each, from window number `first` on."""

        def step(_: None, chunk: Index) -> tuple[None, Any]:
            # The last chunk is filled up with its last window, which is safe to pass to `f`.
            indices = first + chunk * size + jnp.arange(size, dtype=jnp.int32)
            indices = jnp.minimum(indices, jnp.asarray(total - 1, jnp.int32))
            return None, jax.vmap(lambda i: f(window_at(view, i)))(indices)

        # The scan has no condition and no carry. Its default adjoint bounds the gradient's memory.
        loop = Loop(None, step, None, Settings("sliding_window_map", chunks, collects=True))
        result, failures = run_loop(RecursiveCheckpointAdjoint(), loop)
        return jtu.tree_map(lambda y: y.reshape(chunks * size, *y.shape[2:]), result.ys), failures

    # An equation is opaque if it may hold a user's derivative rule.
    if total % batch_size == 0 or not any(map(is_opaque, traced()[0].eqns)):
        ys, failures = run(0, (total + batch_size - 1) // batch_size, batch_size)
        return jtu.tree_map(lambda y: y[:total], ys), failures
    # `f` may hold a user's derivative rule, which need not map the zero cotangents of the filling
    # to zero. So no chunk is filled up, and the remaining windows get a loop of their own. A
    # symbolic number of windows has no known remainder, so those windows run one at a time.
    if not isinstance(total, int):
        return run(0, total, 1)
    chunks, rest = divmod(total, batch_size)
    (ys, failures), (last, last_failures) = (
        run(0, chunks, batch_size),
        run(chunks * batch_size, 1, rest),
    )
    return jtu.tree_map(lambda *parts: jnp.concatenate(parts), ys, last), failures + last_failures


def _chunk_size(view: Windows, working_bytes: int) -> int:
    """Returns the default number of windows in a chunk, by the cost model's two limits.

    One limit is on the bytes of the windows themselves. The other is on the memory that `f` and its
    gradient hold for them, which is `working_bytes` for each window.
    """
    model, window = cost_model(), jax.eval_shape(window_at, view, jnp.int32(0))
    window_bytes = num_bytes(map(jax.typeof, jtu.tree_leaves(window)))
    by_windows = model.windows.chunk_bytes // max(1, window_bytes)
    return max(1, min(by_windows, model.windows.working_bytes // max(1, working_bytes)))
