"""Working out what a backward pass needs from the forward variables, and what it stores.

The input is a program with backward variables. `BackwardNeeds` sorts its forward variables by how
the backward pass gets them, and finds the plan for the checkpoints. It runs nothing, so `explain`
reports from the same object that the engine follows.

A *residual* is a value of a step that the step's derivative reads, and a *tape* holds the residuals
of consecutive steps. The *taped prefix* is a tape of the first steps, which the first pass filled.
A *table* is a large array that a step accesses a few rows at a time, and its *undo log* holds the
rows that its writes replaced.
"""

import functools

from .._analysis.liveness import live
from .._analysis.planning import checkpoint_plan
from .._analysis.residuals import cut
from .._in_place.conditional_writes import freeze
from .._in_place.undo_log import undo_logged
from .._ir.program import Program
from .._ir.variables import Kind, Role
from .._jax import avals_of
from .._memory.plans import AbstractCheckpointPlan, InversionPlan, RevolvePlan
from .._memory.sizes import num_bytes
from .._rewrites.taped_prefix import find_prefix
from .queue import Queue


class BackwardNeeds:
    """What the backward pass of a program needs. Making one runs nothing.

    Attributes:
        program_as_given: The program that any forward pass runs.
        tables: The append-only tables, which the backward pass reads at their final values.
        program: The program that the backward pass runs, in which `tables` are constants.
        consts: The values of the variables that `program` has beyond `program_as_given`.
        state: The forward variables that the backward pass needs again at each step.
        state_outs: What one step makes of each variable in `state`.
        residuals: The values that a tape holds for each step.
        hoisted: The values that are the same at every step, and so are computed once.
        roots: The variables whose final values only a further forward pass can supply.
        prefix: The taped prefix, if the backward pass can use one.
        undo_logs: Maps each table in `state` that is restored by an undo log, and so is in no
            checkpoint, to the bytes of that log.
        saved: The rest of `state`, which each checkpoint holds.
    """

    def __init__(self, program: Program) -> None:
        self.program_as_given = program
        needed = live(program, program.backward, True, program.counters, inverse=True)
        self.tables = [i for i in needed if program.variables[i].kind is Kind.APPEND_ONLY]
        self.program, self.consts = freeze(program, self.tables)
        program = self.program
        # Freezing the tables removed their writes, so fewer variables may be live than before.
        self.state = live(program, program.backward, True, program.counters, inverse=True)
        assert all(program.variables[i].kind is Kind.STATE for i in self.state)
        self.state_outs = [program.outs[i] for i in self.state]
        self.residuals, self.hoisted = cut(
            program.step,
            early_outs=self.state_outs,
            late_outs=[program.outs[i] for i in program.backward],
            late_ins=program.ins(program.backward),
            fixed=program.ins(program.fixed),
            given=program.ins([program.go, program.count]),
            effects=True,
        )
        changing = set(program.moving).difference(program.backward)
        self.roots = self.tables + [i for i in program.outputs if i in changing]
        self.prefix = find_prefix(program) if self.state and self.restores else None
        if self.prefix is not None:
            self.residuals = self.prefix.residuals
        # A table that the given checkpoints already hold needs no undo log.
        stored = program.restores.variables if program.restores else ()
        missing = [i for i in self.state if i not in stored]
        self.undo_logs = undo_logged(program, missing, self.residuals)
        self.saved = [i for i in self.state if i not in self.undo_logs]

    @property
    def restores(self) -> bool:
        """Whether the checkpoints among the operands are enough, with none to be added."""
        given = self.program.restores
        if given is None or (
            isinstance(given.plan, InversionPlan) and not self.program.can_invert(self.state)
        ):
            return False
        return not self.roots and set(self.state) <= set(given.variables)

    @property
    def only_redoes_writes(self) -> bool:
        """Whether the given checkpoints lack nothing but the tables that have an undo log."""
        stored = self.program.restores.variables if self.program.restores else ()
        return bool(self.undo_logs) and not self.roots and set(self.saved) <= set(stored)

    @functools.cached_property
    def _own_plan(self) -> AbstractCheckpointPlan:
        """The plan that a forward pass would follow if no checkpoints were given."""
        # Each undo log counts twice, since the log of the values written is as large.
        return checkpoint_plan(
            self.program, self.saved, self.residuals, 2 * sum(self.undo_logs.values())
        )

    @functools.cached_property
    def restarts_from_given(self) -> bool:
        """Whether a forward pass restarts from the given checkpoints, and adds what they lack.

        Such a pass keeps the plan of the first pass. Otherwise it makes its own checkpoints.
        """
        program, given = self.program, self.program.restores
        if given is None or self.restores:
            return False
        if not (isinstance(given.plan, RevolvePlan) and isinstance(self._own_plan, RevolvePlan)):
            return False
        size = lambda variables: num_bytes(program.avals[i] for i in variables)
        # A plan that was made for a small state may have too many slots for a large one. It is kept
        # if it has no more slots than a new plan would, if the state is at most four times as
        # large, or if all the checkpoints together are no larger than a tape.
        has_few_slots = given.plan.checkpoints <= self._own_plan.checkpoints
        small_bytes = (
            program.origin.model.plan.tape_bytes * program.num_lanes // given.plan.checkpoints
        )
        return has_few_slots or size(self.saved) <= max(4 * size(given.variables), small_bytes)

    @property
    def plan(self) -> AbstractCheckpointPlan:
        """The plan of the checkpoints that the backward pass reads."""
        given = self.program.restores
        return (
            given.plan if given and (self.restores or self.restarts_from_given) else self._own_plan
        )

    @property
    def checkpoint_bytes(self) -> int:
        """The most bytes that the checkpoints take at once."""
        return self.plan.checkpoints * num_bytes(self.program.avals[i] for i in self.saved)

    def tape_rows(self, plan: AbstractCheckpointPlan) -> int:
        """Returns the rows of the tape for replays, which is the taped prefix if there is one."""
        if not (self.state and isinstance(plan, RevolvePlan)):
            return 0
        if self.prefix is not None:
            return plan.prefix
        return plan.block if plan.block > 1 else 0

    @property
    def tape_bytes(self) -> int:
        """The bytes of all tapes: any that the first pass filled, and the one for replays."""
        program = self.program
        filled = num_bytes(program.avals[i] for i in program.where(lambda x: x.role is Role.TAPE))
        return filled + self.tape_rows(self.plan) * num_bytes(avals_of(self.residuals))

    @functools.cached_property
    def queue(self) -> Queue:
        """The queue that defers products for weights' cotangents, in the memory that is left."""
        stored = self.checkpoint_bytes + 2 * sum(self.undo_logs.values())
        origin, taken = self.program.origin, (self.tape_bytes, stored)
        room = origin.budget.queue_room(origin.model, self.program.num_lanes, *taken)
        return Queue.of(self.program, room)
