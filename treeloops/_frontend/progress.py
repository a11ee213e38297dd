"""Progress bars, driven by callbacks from compiled code.

A loop calls `Progress.update` in each step, and `Progress.close` after the last. Both stage a
`jax.debug.callback`, which moves a `tqdm` bar on the host. One compiled loop may be executed many
times, even at once, so `Progress` holds no bar itself: each execution finds its bar in `_open`.
Under `vmap`, one bar shows the lane that has got furthest.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from tqdm.auto import tqdm

from .._ir.compaction import in_group
from .._ir.errors import NO
from .._jax import Array, Flag, Index, Size
from .across import across_lanes

_lock = threading.Lock()
# The bars of the loops that are running, with the most recently advanced last.
_open: list[tuple["Progress", tqdm]] = []

# A bar is updated `2**_PER_DOUBLING_LOG2` times while its count doubles, but at least `_PER_TOTAL`
# times over all of `max_steps`.
_PER_DOUBLING_LOG2 = 3
_PER_TOTAL = 100


@dataclasses.dataclass(frozen=True)
class Progress:
    """The description of a loop's progress bar. `total` is the step limit, if one is known."""

    label: str
    total: int | None
    # Maps the carry to the scalars to show beside the bar.
    report: Callable[[Any], dict[str, Array]] | None = None

    def _take_bar(self, count: int, final: bool, partial: bool) -> tqdm:
        """Removes from `_open` the bar of the execution that has reached `count`, and returns it.

        If there is no such bar, the execution has just begun, and a new bar is made.

        Compiled code that is nested, or is run by several threads or devices, has no identifier for
        an execution. But all executions report at the same counts, so the right bar is the nearest
        one behind `count`. A `final` report may repeat the bar's count. A `partial` report comes
        from a group of only some lanes of a `vmap`, and may be behind its bar.
        """
        behind = [
            (bar.n, i)
            for i, (progress, bar) in enumerate(_open)
            if progress == self and (partial or bar.n < count + final)
        ]
        if behind:
            return _open.pop(max(behind)[1])[1]
        return tqdm(desc=self.label, total=self.total, unit="step")

    def _show(
        self, count: Index, shown: Mapping[str, Array], final: bool, partial: Flag = NO
    ) -> None:
        """Moves a bar to `count` on the host, and closes the bar if the report is `final`."""
        with _lock:
            bar = self._take_bar(int(count), final, bool(partial))
            bar.set_postfix({k: f"{float(v):.4g}" for k, v in shown.items()}, refresh=False)
            bar.update(max(0, int(count) - bar.n))
            if final:
                bar.close()
            else:
                _open.append((self, bar))

    def _send(self, when: Flag, count: Index, carry: Any, final: bool) -> None:
        """Stages a callback to `_show`, which runs only if `when` is true."""
        shown = {} if self.report is None else self.report(carry)
        shown = {k: across_lanes(lax.stop_gradient(v)) for k, v in shown.items()}

        partial = in_group(count)

        def send() -> None:
            jax.debug.callback(
                functools.partial(self._show, final=final), count, shown, partial=partial
            )

        lax.cond(when, send, lambda: None)

    def update(self, count: Index, carry: Any) -> None:
        """Reports that `count` steps are done, if an update is due.

        Callbacks are slow, so the device skips most of them. The interval grows with the count, and
        is not just a share of `max_steps`, because a loop may stop far below its limit.
        """
        count = across_lanes(count)
        # `31 - clz(count)` is the base-2 logarithm of the count, rounded down.
        interval = 1 << jnp.maximum(31 - lax.clz(count) - _PER_DOUBLING_LOG2, 0)
        if self.total is not None:
            interval = jnp.minimum(interval, max(1, min(self.total, 2**30) // _PER_TOTAL))
        self._send(count % interval == 0, count, carry, final=False)

    def close(self, count: Index, carry: Any) -> None:
        """Reports the final count, and closes the bar."""
        count = across_lanes(count)
        self._send(count >= 0, count, carry, final=True)


def progress_bar(enabled: bool, label: str, max_steps: Size | None) -> Progress | None:
    """Returns the `Progress` for a public function's `progress` argument, or `None` for no bar."""
    return Progress(label, max_steps if isinstance(max_steps, int) else None) if enabled else None
