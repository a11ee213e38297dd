"""Inversion: the backward pass recovers each state from the next state, by the user's inverse.

The first pass stores the last state, and evenly spaced checkpoints. Those limit the *drift*, the
growth of rounding errors as the inverse takes a state back. `_engine/inversion/` has the backward
pass, and the checks that its gradient is accurate.

The main check needs the *tangent step*, which is the transpose of the backward step. A user's rule
that is not linear in its cotangent has no transpose. The backward pass then ignores the inverse,
and replays the steps from the first state.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from ..._ir.program import Program
from ..._ir.rows import select
from ..._jax import Array, Flag, Index
from ..._memory.plans import InversionPlan, RevolvePlan
from ..._memory.schedule import OnlineSchedule, UniformSchedule
from ..backward import Sweep
from ..inversion.sweep import InversionSweep
from ..inversion.tangents import TangentStep
from ..store import Saved
from .checkpointing import AbstractCheckpointing
from .revolve import Revolve

# The checkpoints for a backward pass that replays its steps, because its inverse cannot be checked.
# The plan's own slots are often only one or two, with which a replay would take quadratic time.
_REPLAY_SLOTS = 8


class Invert(AbstractCheckpointing[InversionPlan]):
    """The strategy of a `ReversibleAdjoint`."""

    def online_schedule(self, zero: Index) -> OnlineSchedule:
        """Spaces the checkpoints evenly, since drift grows with the distance between them."""
        return UniformSchedule.start(self.plan.slots, zero)

    def ending_at(self, saved: Saved, state: Sequence[Array], when: Flag | None = None) -> Saved:
        """Stores the last state in the extra row that follows the slots of the checkpoints.

        If the flag `when` is given and is false, the row keeps the state that it has.
        """
        last_row = jnp.int32(self.plan.slots)
        if when is not None:
            state = [select(when, new, old) for new, old in zip(state, saved.store.read(last_row))]
        return dataclasses.replace(saved, store=saved.store.write(last_row, state))

    def is_dense(self, program: Program) -> bool:
        """False, since checkpoint `i` need not be in slot `i`. The schedule says where it is."""
        return False

    def backward(self, sweep: Sweep, saved: Saved | None, seeds: list[Array]) -> list[Array]:
        program, inverse = sweep.program, sweep.program.origin.budget.inverse
        assert saved is not None and inverse is not None
        tangent = TangentStep.of(sweep.needs)
        if tangent is not None or inverse.rtol is not None:
            # The tangent step measures the gradient's error. Without one, a user's explicit `rtol`
            # accepts the checks on the states alone.
            return InversionSweep(sweep, saved, tangent).run(seeds)
        # Without a tangent step the gradient cannot be checked, so replay from the first state.
        most, zero = program.max_steps, jnp.zeros_like(sweep.steps)
        slots = max(min(_REPLAY_SLOTS, most - 1), 1) if isinstance(most, int) else _REPLAY_SLOTS
        revolve = Revolve(RevolvePlan(slots, block=1))
        start = revolve.only_the_start(program, sweep.needs.state, saved.store.read(zero), zero)
        return revolve.backward(sweep, start, seeds)
