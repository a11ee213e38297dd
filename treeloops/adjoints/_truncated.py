"""The adjoint that differentiates only the last few steps of a loop.

The class validates its argument, and `_truncated_runs.py` splits the loop.
"""

import functools

import equinox as eqx

from .._arguments.checks import MAX_COUNT, fixed_int
from .._arguments.types import StaticInt
from .._frontend.loop import Loop, LoopResult
from .._memory.budget import Budget
from ._base import AbstractAdjoint, run_within
from ._truncated_runs import run_truncated


class TruncatedAdjoint(AbstractAdjoint):
    """Changes the derivative: it goes through only the last `steps` steps of a loop.

    It is that of the loop with `stop_gradient` on the carry and the output of every earlier step,
    in forward mode and at higher orders too. Under `vmap`, each lane has its own last steps. The
    value is unchanged, and the backward pass takes a time that follows `steps`, however long the
    loop was.

    Args:
        steps: How many steps to differentiate, at least 1.

    Example:
        ```python
        def power(a):
            adjoint = tl.TruncatedAdjoint(2)
            return tl.scan(lambda x, _: (a * x, None), 1.0, length=6, adjoint=adjoint)[0]

        assert power(2.0) == 64 and jax.grad(power)(2.0) == 64  # and not 192
        ```
    """

    steps: int = eqx.field(static=True)

    def __init__(self, steps: StaticInt) -> None:
        self.steps = fixed_int("steps", steps, 1)

    def run(self, loop: Loop) -> LoopResult:
        runner = functools.partial(run_truncated, min(self.steps, MAX_COUNT))
        return run_within(Budget(), self, loop, runner)
