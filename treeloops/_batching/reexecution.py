"""Masked re-execution: valid inputs for a finished lane, in a loop that overwrites rows of a table.

A *lane* is one element of a `vmap`'s batch, and a *table* is a large array that a step accesses a
few rows at a time. A finished lane usually repeats its first step, but here that would need a copy
of the table as it first was. So the lane repeats its last step: it undoes that step's writes, takes
the step, and puts back the rows that it found.

To allow that, the program gains variables that hold an *undo log*: the rows that the latest step
overwrote.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._analysis.chains import is_only_written
from .._in_place.undo_log import WithUndoLog, exchange, rewritten, with_step_undo_log
from .._ir.program import Program
from .._ir.rows import select
from .._ir.variables import Flow
from .._jax import Array, Flag


class Reexecution(NamedTuple):
    """The tables of one program that a finished lane has to take back by a step."""

    # The variables that hold those tables.
    tables: list[int]
    # The program, with further variables for the undo log of its latest step.
    with_log: WithUndoLog

    @staticmethod
    def of(program: Program) -> "Reexecution | None":
        """Returns the masked re-execution for `program`, or `None` if it is to have none."""
        primal = program.where(lambda x: x.flow is Flow.PRIMAL)
        candidates = (i for i in rewritten(program, swaps=True) if i in primal)
        tables = [i for i in candidates if not is_only_written(program, i)]
        # A program with a user's inverse gets none. The inverse could not take the undo log back,
        # and goes through the whole table anyway.
        if not tables or program.earlier:
            return None
        return Reexecution(tables, with_step_undo_log(program, {i: i for i in tables}))

    @property
    def variables(self) -> set[int]:
        """The tables and their log, which `around` keeps unchanged in a finished lane."""
        return {*self.tables, *self.with_log.places}

    def around(
        self,
        step: Callable[[list[Array]], list[Array]],
        active: Flag,
        repeats: Flag,
        values: Sequence[Array],
    ) -> list[Array]:
        """Returns `step(values)`, but changes the tables and their undo log only if `active`.

        A lane that is not `active` either `repeats` its last step, or never started. In the second
        case, `step` itself must mask the lane's writes.
        """
        origin, undo_log, inputs = (
            self.with_log.program.origin,
            self.with_log.undo_log,
            list(values),
        )
        tables = {i: values[i] for i in self.tables}
        # Each `exchange` acts only in a lane that `repeats`. The first undoes the lane's last step,
        # and returns the rows that the table held.
        tables, final_rows = exchange(origin, tables, undo_log(values), repeats, undo=True)
        outs = step([tables.get(i, x) for i, x in enumerate(inputs)])
        tables = {i: outs[i] for i in self.tables}
        # The repeated step is undone too, and the lane's final rows are put back.
        tables, _ = exchange(origin, tables, undo_log(outs), repeats, undo=True)
        tables, _ = exchange(origin, tables, final_rows, repeats, undo=False)
        new_log = {i: select(active, outs[i], values[i]) for i in self.with_log.places}
        return [(tables | new_log).get(i, x) for i, x in enumerate(outs)]
