"""Choosing the strategy of a gradient, and finding the strategy that runs a given plan.

A *plan* is plain data from the memory budget, which says whether to tape every step, replay from
checkpoints or use an inverse. A *strategy* is the class that carries out one kind of plan.
`first_pass` serves partial evaluation, and `sweep_back` serves the engine.

A *table* is a large array that a step accesses a few rows at a time, and a *residual* is a value of
a step that the step's derivative reads.
"""

from typing import cast

from ..._analysis.planning import checkpoint_plan, first_pass_plan
from ..._ir.program import Program
from ..._ir.signature import Operands, replaced
from ..._jax import Array, Size
from ..._jax.graph import is_unrepeatable
from ..._memory.plans import AbstractCheckpointPlan, InversionPlan, Limit, RevolvePlan, TapePlan
from ..backward import Sweep
from ..store import Saved
from .checkpointing import AbstractCheckpointing
from .derivative import Derivative, Parts
from .invert import Invert
from .revolve import Revolve
from .tape import Tape


def checkpointing(plan: AbstractCheckpointPlan) -> AbstractCheckpointing:
    """Returns the strategy that stores and reads the checkpoints of `plan`."""
    return Revolve(plan) if isinstance(plan, RevolvePlan) else Invert(cast(InversionPlan, plan))


def _may_regroup(program: Program) -> bool:
    """Whether the lanes of `program` are to run in groups, whose steps must then be replayed."""
    wanted = program.compaction and program.compaction.widths and not program.origin.budget.direct
    return bool(wanted) and not any(map(is_unrepeatable, program.step.eqns))


def first_pass(program: Program, unknown: set[int], given: Operands[Array]) -> Parts:
    """Chooses a strategy, runs the known part of a derivative, and builds its linear part.

    `program` has no backward variables, and no equation of its step mixes known results with
    unknown ones. `unknown` are its tangents, and `given` are its operands.
    """
    derivative = Derivative(program, unknown, given.initial)
    if program.saves is not None:
        # This is the derivative of a first pass, so the plan for the checkpoints is already fixed.
        derivative.leave_out_tables()
        return checkpointing(program.saves.plan).first_pass(derivative)
    if (residuals := derivative.residuals_without_outer_tables()) is not None:
        # Taping every step takes less memory than keeping a table that an outer loop rewrites.
        derivative.residuals = residuals
        return Tape(TapePlan(cast(int, program.max_steps))).first_pass(derivative)
    plan = first_pass_plan(program, derivative.state, derivative.residuals)
    if isinstance(plan, TapePlan):
        if not _may_regroup(program):
            return Tape(plan).first_pass(derivative)
        # Steps that run in groups of lanes cannot be taped. So the same tape serves as a taped
        # prefix, which holds the steps that all lanes take together, and the rest are replayed.
        plan = RevolvePlan(1, plan.steps, prefix=plan.steps, slots_limit=Limit.STEPS)
    if (log_bytes := derivative.leave_out_tables()) is not None:
        # The checkpoints are now smaller, so the plan is made again. Each undo log counts twice,
        # since the log of the values written is as large.
        plan = checkpoint_plan(program, derivative.state, derivative.residuals, 2 * log_bytes)
    return checkpointing(plan).first_pass(derivative)


def sweep_back(sweep: Sweep, saved: Saved | None, values: list[Array]) -> list[Array]:
    """Returns `values`, with the backward variables taken from the last step to the first."""
    program = sweep.program
    # A backward pass without checkpoints reads all that it needs from its fixed variables.
    strategy = checkpointing(saved.plan) if saved else Tape(TapePlan(cast(Size, program.max_steps)))
    ys = strategy.backward(sweep, saved, [values[i] for i in program.backward])
    return replaced(values, dict(zip(program.backward, ys)))
