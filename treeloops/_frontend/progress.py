"""Progress bars, driven by callbacks from compiled code."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from tqdm.auto import tqdm

from .._ir.errors import NO
from .._ir.narrowing import in_group
from .._jax import Array, Flag, Index, Size
from .across import across_lanes

_lock = threading.Lock()
# The bars of the loops that are running, with the most recently advanced last.
_open: list[tuple["Progress", tqdm]] = []

# The most updates for each doubling of the count; and the fewest over all of `max_steps`.
_PER_DOUBLING_LOG2 = 3
_PER_TOTAL = 100


@dataclasses.dataclass(frozen=True)
class Progress:
    label: str
    total: int | None
    # Scalars to show beside the bar, from the carry.
    report: Callable[[Any], dict[str, Array]] | None = None

    def _claim(self, count: int, final: bool, partial: bool) -> tqdm:
        """Takes the bar of the run that has got to `count`, or makes one if that is new.

        Compiled code that is nested, or run by several threads or devices, has no name for a
        run. But all runs report at the same counts, so one's bar is the nearest behind it.
        A `partial` run, of some lanes of a `vmap`, may also be behind its bar.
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
        with _lock:
            bar = self._claim(int(count), final, bool(partial))
            bar.set_postfix({k: f"{float(v):.4g}" for k, v in shown.items()}, refresh=False)
            bar.update(max(0, int(count) - bar.n))
            if final:
                bar.close()
            else:
                _open.append((self, bar))

    def _send(self, when: Flag, count: Index, carry: Any, final: bool) -> None:
        shown = {} if self.report is None else self.report(carry)
        shown = {k: across_lanes(lax.stop_gradient(v)) for k, v in shown.items()}

        partial = in_group(count)

        def send() -> None:
            jax.debug.callback(
                functools.partial(self._show, final=final), count, shown, partial=partial
            )

        lax.cond(when, send, lambda: None)

    def update(self, count: Index, carry: Any) -> None:
        """Throttled on the device, ever more sparsely, since K may be far below `max_steps`."""
        count = across_lanes(count)
        stride = 1 << jnp.maximum(31 - lax.clz(count) - _PER_DOUBLING_LOG2, 0)
        if self.total is not None:
            stride = jnp.minimum(stride, max(1, min(self.total, 2**30) // _PER_TOTAL))
        self._send(count % stride == 0, count, carry, final=False)

    def close(self, count: Index, carry: Any) -> None:
        count = across_lanes(count)
        self._send(count >= 0, count, carry, final=True)


def progress_bar(enabled: bool, label: str, max_steps: Size | None) -> Progress | None:
    return Progress(label, max_steps if isinstance(max_steps, int) else None) if enabled else None
