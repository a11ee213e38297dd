"""What a backward pass needs, and what it stores."""

import functools

from .._ir.program import Program
from .._ir.variables import Kind, Role
from .._jax import avals_of
from .._memory.plan import Plan, num_bytes
from .._passes.head import find_head
from .._passes.journal import journalled
from .._passes.liveness import live
from .._passes.residuals import cut
from .._passes.tables import freeze
from .queue import Queue


class Reversal:
    """What the backward pass of a program needs. Making one runs nothing."""

    def __init__(self, program: Program) -> None:
        self.program_as_given = program
        needed = live(program, program.backward, True, program.counters, inverse=True)
        # It reads these at their final values...
        self.tables = [i for i in needed if program.variables[i].kind is Kind.APPEND_ONLY]
        self.program, self.consts = freeze(program, self.tables)
        program = self.program
        # ...and has these again at each step, from checkpoints.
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
        # What only a forward pass of its own can supply.
        changing = set(program.moving).difference(program.backward)
        self.roots = self.tables + [i for i in program.outputs if i in changing]
        self.head = find_head(program) if self.state and self.restores else None
        if self.head is not None:
            self.residuals = self.head.residuals
        # The part of the state that is undone by a journal, with its size, and is in no checkpoint.
        self.journals = {} if self.restores else journalled(program, self.state, self.residuals)
        self.saved = [i for i in self.state if i not in self.journals]

    @property
    def restores(self) -> bool:
        """Whether the checkpoints among the operands are enough."""
        given = self.program.restores
        if given is None or (given.plan.inverts and not self.program.can_invert(self.state)):
            return False
        return not self.roots and set(self.state) <= set(given.variables)

    @property
    def plan(self) -> Plan:
        if self.restores and self.program.restores:
            return self.program.restores.plan
        return self.program.plan(self.saved, self.residuals, False, sum(self.journals.values()))

    @property
    def checkpoint_bytes(self) -> int:
        return self.plan.checkpoints * num_bytes(self.program.avals[i] for i in self.saved)

    @property
    def rows(self) -> int:
        """Those of the tape for replays. If there is a head, that is the same tape."""
        if self.head is not None:
            return self.plan.head
        return (
            self.plan.block if self.state and self.plan.block > 1 and not self.plan.inverts else 0
        )

    @property
    def tape_bytes(self) -> int:
        """Both of any tape that the first pass filled, and of the one for replays."""
        program = self.program
        filled = num_bytes(program.avals[i] for i in program.where(lambda x: x.role is Role.TAPE))
        return filled + self.rows * num_bytes(avals_of(self.residuals))

    @functools.cached_property
    def queue(self) -> Queue:
        stored = self.checkpoint_bytes + sum(self.journals.values())
        origin, taken = self.program.origin, (self.tape_bytes, stored)
        room = origin.budget.queue_room(origin.model, self.program.num_lanes, *taken)
        return Queue.of(self.program, room)
