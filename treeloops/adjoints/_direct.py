"""The adjoint that stores the residuals of every step, and so replays nothing.

A *residual* is a value from a step that the step's derivative needs. The class only asks for this
by its `Budget`, and `_engine/` does the storing.
"""

from .._frontend.loop import Loop, LoopResult
from .._memory.budget import Budget
from ._base import AbstractAdjoint, run_within


class DirectAdjoint(AbstractAdjoint):
    """Differentiates through a loop by storing every step, as `lax.scan` does.

    Nothing is recomputed. It allocates and zero-fills room for `max_steps` steps however
    few are taken, so `max_steps` cannot be `None`.

    Example:
        ```python
        def power(a):
            adjoint = tl.DirectAdjoint()
            return tl.scan(lambda x, _: (a * x, None), 1.0, length=6, adjoint=adjoint)[0]

        assert jax.grad(power)(1.5) == 45.5625
        ```
    """

    def run(self, loop: Loop) -> LoopResult:
        return run_within(Budget(direct=True), self, loop)
