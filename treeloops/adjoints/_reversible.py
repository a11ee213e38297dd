"""The adjoint that recovers earlier carries with a user's inverse, in place of storing them.

The class validates its arguments. `_inverse_step.py` puts the inverse into the loop's step, and
`_engine/inversion/` runs the backward pass and checks its accuracy.
"""

import functools
import math
import numbers

import equinox as eqx

from .._arguments.checks import check_callable, describe, fixed_int
from .._arguments.types import Function, StaticFloat, StaticInt
from .._frontend.loop import Loop, LoopResult
from .._memory.budget import MOST_CHECKPOINTS, Budget, Inverse
from ._base import AbstractAdjoint, run_within
from ._inverse_step import run_reversible


class ReversibleAdjoint(AbstractAdjoint):
    """Differentiates through a loop by running it backwards, in memory that does not grow with it.

    The backward pass gets each carry from the next by `inverse`. At each stored carry it compares
    what it has recovered, and restarts. One more forward pass, with tangents, then measures the
    error of the gradient itself. By default the gradient is within 1% of the default adjoint's, or
    it raises. A second derivative, or a loop in lockstep, falls back on the default checkpoints.

    Args:
        inverse: Takes the body's arguments, with the new carry, and returns the old carry alone:
            `inverse(carry)` in a `while` loop, `inverse(i, carry)` in `fori_loop`, and
            `inverse(carry, x)` in a scan. It is never differentiated.
        checkpoints: How many carries to store, the first among them. More of them cure drift.
        rtol: The largest error allowed in a leaf, as a share of its largest entry. By default it
            is the square root of the dtype's `eps`. Integers have to be exact. If it is over
            0.005, it is also the largest estimated error allowed in the gradient.

    Example:
        ```python
        def swing(k):
            def leapfrog(_, state):
                old, new = state
                return new, 2 * new - old - k * jnp.sin(new)

            undo = lambda i, state: leapfrog(i, state[::-1])[::-1]
            return tl.fori_loop(0, 2, leapfrog, (0.0, 1.0), adjoint=tl.ReversibleAdjoint(undo))[0]

        assert jnp.isclose(jax.grad(swing)(0.1), -jnp.sin(1.0))
        ```
    """

    inverse: Function
    checkpoints: int = eqx.field(static=True)
    rtol: float | None = eqx.field(static=True)

    def __init__(
        self, inverse: Function, *, checkpoints: StaticInt = 1, rtol: StaticFloat | None = None
    ) -> None:
        check_callable(inverse=inverse)
        if isinstance(rtol, bool) or not isinstance(rtol, numbers.Real | None):
            raise TypeError(f"`rtol` must be a Python or NumPy number, not {describe(rtol)}.")
        if rtol is not None and not 0 < float(rtol) < math.inf:
            raise ValueError(f"`rtol` must be positive and finite, not {rtol}.")
        self.inverse, self.rtol = inverse, None if rtol is None else float(rtol)
        self.checkpoints = fixed_int("checkpoints", checkpoints, 1, MOST_CHECKPOINTS)

    def run(self, loop: Loop) -> LoopResult:
        if isinstance(loop, Loop) and loop._undoing is None:
            raise TypeError(
                "`ReversibleAdjoint` is for loops and scans. A solver's steps have no inverse that "
                "could be written outside it: use `RecursiveCheckpointAdjoint`."
            )

        def runner(loop: Loop, *args: Function) -> LoopResult:
            assert loop._undoing is not None
            return run_reversible(functools.partial(loop._undoing, self.inverse), loop, *args)

        return run_within(Budget(inverse=Inverse(self.checkpoints, self.rtol)), self, loop, runner)
