"""The default adjoint, which stores a few carries and replays the steps between them.

The class only validates its arguments and states them as a `Budget`. `_memory/` makes a plan of the
budget, and `_engine/` follows the plan.
"""

import equinox as eqx
import numpy as np

from .._arguments.checks import describe, optional_int
from .._arguments.types import StaticInt, Switch
from .._frontend.loop import Loop, LoopResult
from .._memory.budget import Budget
from ._base import AbstractAdjoint, run_within


class RecursiveCheckpointAdjoint(AbstractAdjoint):
    """Differentiates through a loop in little memory, by replaying steps.

    The time of a gradient follows the number of steps taken, not `max_steps`. Beside the
    checkpoints, memory holds a few working copies of the carry, the cotangents of what
    the body closes over, one step's temporaries, and a tape of the residuals of some steps.

    Args:
        checkpoints: The most carries to store. The default grows as the logarithm of
            `max_steps`: 52 at 4,096 and 68 at a million. With no limit it is 64. A small
            carry may get more, which together take no more room than the tape.
        max_bytes: The most bytes for checkpoints and tape together, per lane and device.
            Less than one carry is an error.
        tape_bytes: The most bytes for the tape, per lane and device; 0 for none. A loop whose
            steps all fit is not replayed. The default is at most 8 MiB on a CPU, 64 MiB on an
            accelerator, and 1 MiB where `checkpoints` is given. A second derivative doubles it.
        offload: Whether to keep the checkpoints in host memory, where `max_bytes` does not count
            them. On a CPU that saves nothing.

    Example:
        ```python
        def power(a):
            adjoint = tl.RecursiveCheckpointAdjoint(checkpoints=4)
            return tl.scan(lambda x, _: (a * x, None), 1.0, length=6, adjoint=adjoint)[0]

        assert jax.grad(power)(1.5) == 45.5625
        ```
    """

    checkpoints: int | None = eqx.field(static=True)
    max_bytes: int | None = eqx.field(static=True)
    tape_bytes: int | None = eqx.field(static=True)
    offload: bool = eqx.field(static=True)

    def __init__(
        self,
        checkpoints: StaticInt | None = None,
        max_bytes: StaticInt | None = None,
        *,
        tape_bytes: StaticInt | None = None,
        offload: Switch = False,
    ) -> None:
        if not isinstance(offload, bool | np.bool_):
            raise TypeError(f"`offload` must be `True` or `False`, not {describe(offload)}.")
        self.offload = bool(offload)
        self.checkpoints = optional_int("checkpoints", checkpoints, 1)
        self.max_bytes = optional_int("max_bytes", max_bytes, 1)
        self.tape_bytes = optional_int("tape_bytes", tape_bytes, 0)

    def run(self, loop: Loop) -> LoopResult:
        budget = Budget(self.checkpoints, self.max_bytes, self.tape_bytes, offload=self.offload)
        return run_within(budget, self, loop)
