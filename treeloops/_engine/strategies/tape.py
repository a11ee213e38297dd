"""Taping: the first pass stores the residuals of every step, so no step is replayed.

A *residual* is a value of a step that the step's derivative reads. The tape is a set of ordinary
loop variables, one for each residual, which a later `vmap` or derivative transforms like any
others. The backward pass reads one row of those variables at each step, and so needs no
checkpoints.
"""

from ..._arguments.checks import MAX_COUNT
from ..._ir.signature import Operands
from ..._ir.variables import Kind, LoopVar, Role
from ..._jax import Array, types_of
from ..._memory.plans import TapePlan
from ..._rewrites.effects import without_effects
from ..backward import Sweep
from ..forward import static_steps
from ..store import Saved, Store
from .base import AbstractStrategy
from .derivative import Derivative, Parts


class Tape(AbstractStrategy):
    """The strategy whose first pass writes a tape of `plan.steps` rows."""

    def __init__(self, plan: TapePlan) -> None:
        self.plan = plan

    def first_pass(self, derivative: Derivative) -> Parts:
        """Splits a loop's forward-mode derivative in two, as JAX's partial evaluation asks.

        The *known* part computes the primal values and writes the tape, and runs here. The *linear*
        part computes the tangents from the tape, and is returned for JAX to transpose.
        """
        # The tape has a row for all lanes at each step, so no smaller batch can run. `explain`
        # prints this reason.
        program = derivative.program.without_variants("the tape holds every step of them all")
        n, blank = len(program.variables), derivative.blank_tape(self.plan.steps)
        avals = program.avals + types_of(blank)

        def play(values: list[Array]) -> list[Array]:
            """Takes the linear part of a step, with its residuals read from the tape."""
            tape = Store(values[n:], transformable=True)
            return derivative.play(values, tape.read(derivative.slot(values)), values)

        variables = [*program.variables, *[LoopVar(Kind.APPEND_ONLY, role=Role.TAPE)] * len(blank)]
        recording, consts = program.retrace(derivative.record, variables, avals)
        on_tape = range(n, len(variables))
        results = derivative.run_known(recording, derivative.values + blank + consts, on_tape)

        # The tape holds all that the linear part needs, so no known variable has to be updated,
        # and no checkpoint has to be restored.
        moving = program.counters | derivative.unknown
        variables = [x if i in moving else x.as_const() for i, x in enumerate(variables)]
        playing, consts = program.retrace(play, variables, avals, restores=None)
        linear, values = derivative.linear_part(without_effects(playing), results)
        return Parts(
            results, linear, Operands(values + [results.finals[i] for i in on_tape] + consts)
        )

    def backward(self, sweep: Sweep, saved: Saved | None, seeds: list[Array]) -> list[Array]:
        """Runs the transposed steps from the last to the first, and returns the final cotangents.

        Each step reads its own row of the tape, so it gets no replayed state and no checkpoints.
        """
        # A static count lets XLA know the length of the loop. It always equals `sweep.steps`.
        steps = static_steps(sweep.program) or sweep.steps
        step = lambda i, back: sweep.back(sweep.steps - 1 - i, {}, back)
        return sweep.repeat(steps, step, sweep.start(seeds, Store([])), MAX_COUNT).ys
