"""Asking a program's memory budget for a plan.

A *plan* says what a gradient stores: *checkpoints*, which are copies of the loop's state from which
steps can be replayed, or a *tape*, which holds the *residuals* that the derivative of each step
needs. A budget knows nothing of programs. This module measures what the backward pass of a program
would have to store, and hands those sizes to the budget.
"""

import dataclasses
from collections.abc import Collection, Iterable

from .._ir.program import Program
from .._ir.structure import Trips
from .._ir.variables import Role
from .._jax import Var, avals_of, ops
from .._memory.budget import Budget, Demand, few_copies
from .._memory.plans import AbstractCheckpointPlan, Plan
from .._memory.sizes import num_bytes


def _demand(program: Program, state: Collection[int], residuals: Iterable[Var]) -> Demand:
    """Returns the sizes of one checkpoint of `state` and of one step's `residuals`."""
    is_heavy = lambda eqn: (
        ops.is_product(eqn) or ops.is_convolution(eqn) or ops.is_library_call(eqn)
    )
    return Demand(
        program.max_steps,
        full=program.trips is Trips.FIXED,
        checkpoint=num_bytes(program.avals[i] for i in state),
        step=num_bytes(avals_of(residuals)),
        lanes=program.num_lanes,
        fuses=not any(is_heavy(eqn) or ops.inner_jaxprs(eqn) for eqn in program.step.eqns),
    )


def _budget(program: Program, state: Collection[int], taken: int) -> Budget:
    """Returns the budget for checkpoints of `state`, once `taken` bytes have gone to undo logs."""
    # A budget is for one lane of a `vmap`, whereas `taken` is for all the lanes.
    budget = program.origin.budget.less(taken // max(1, program.num_lanes))
    if any(program.variables[i].read_log for i in state):
        # A table whose reads are logged is copied only if the log runs out, but the memory for the
        # copies is always set aside. So the table gets as few checkpoints as possible. Only the
        # loop that owns the log has its flags.
        outermost = bool(program.where(lambda x: x.role is Role.LOG_FULL))
        copies = few_copies(program.max_steps if outermost else None, program.origin.model)
        return dataclasses.replace(budget, checkpoints=copies)
    return budget


def checkpoint_plan(
    program: Program, state: Collection[int], residuals: Iterable[Var], taken: int = 0
) -> AbstractCheckpointPlan:
    """Plans a backward pass that cannot have a tape from the first pass.

    A checkpoint holds the variables `state`, and each row of a tape for replays holds the
    `residuals`. `taken` is the number of bytes of the budget that undo logs already use.
    """
    demand, inverse = _demand(program, state, residuals), program.origin.budget.inverse
    if inverse and program.can_invert(state):
        return inverse.plan(demand)
    return _budget(program, state, taken).revolve(demand, program.origin.model)


def first_pass_plan(program: Program, state: Collection[int], residuals: Iterable[Var]) -> Plan:
    """Plans a gradient whose first pass is still to be built, and so may tape every step.

    The arguments are those of `checkpoint_plan`.
    """
    if program.origin.budget.inverse and program.can_invert(state):
        return checkpoint_plan(program, state, residuals)
    return _budget(program, state, 0).plan(_demand(program, state, residuals), program.origin.model)
