"""Logging what a loop writes to the tables that get an undo log in place of checkpoints.

A *table* is a large array that a step writes a few rows at a time. With an *undo log*, which holds
the values that the writes replaced, no checkpoint has a copy of the table, so the backward pass
rebuilds the table from its first value. If it computed the written values again, rounding errors
could grow over all the steps.

So this pass takes a user's program and adds a log of the writes, which every rule then transforms
along with the rest. The log is filled only if a backward pass needs the table, and every replay of
a step then writes the logged values.
"""

from collections.abc import Sequence

from jax import lax

from .. import _jax
from .._ir.log_marker import mark_logged
from .._ir.program import Variant
from .._ir.variables import Kind
from .._jax import Array, Var
from .access_log import LoggedEqn, StoreRow, with_logs_of_writes
from .undo_log import undo_logged


def _logged_write(site: LoggedEqn, args: Sequence[Array], store_row: StoreRow) -> Sequence[Array]:
    """Evaluates a write, after logging its index and its values and marking both as logged."""
    table, *rest = args
    # A literal operand is the same in every replay, so it is not logged.
    varies = (isinstance(atom, Var) for atom in site.eqn.invars[1:])
    from_log, _ = store_row(
        [lax.stop_gradient(x) if is_logged else None for x, is_logged in zip(rest, varies)]
    )
    marked = (x if logged is None else mark_logged(x, logged) for x, logged in zip(rest, from_log))
    return _jax.rebind(site.eqn, _jax.vary_alike(table, *marked))


def with_write_log(program: Variant) -> tuple[Variant, list[Array]]:
    """Adds a log of writes to a user's program, for each table that may get an undo log.

    Returns the new program, and the first values of the variables that were added.
    """
    state = program.where(lambda x: x.kind is Kind.STATE and x.read_log is None)
    # No derivative has been taken yet, so the state stands in for a step's residuals.
    tables = undo_logged(program, state, program.ins(state))
    program, logs = with_logs_of_writes(program, tables, _logged_write)
    return program, [x for log in logs for x in log.blank()]
