"""Taking tables back to an earlier step, by an undo log of the rows that their writes replaced.

A *table* is a large array that a step accesses a few rows at a time, so a copy in each checkpoint
would cost far more than the steps do. `with_undo_logs` makes a forward pass record what each write
overwrites. The backward pass then keeps one copy of the table, and calls `undo` to take that copy
back to the step of a checkpoint.
"""

from collections.abc import Iterable, Sequence

import jax.tree_util as jtu

from .. import _jax
from .._in_place.access_log import (
    AccessLog,
    LoggedEqn,
    Nested,
    StoreRow,
    WithAccessLog,
    with_logs_of_writes,
)
from .._in_place.undo_log import overwritten
from .._ir.program import Variant
from .._ir.slices import write
from .._jax import Array, Index
from .repeat import repeat


def _log_overwritten(site: LoggedEqn, args: Sequence[Array], store_row: StoreRow) -> None:
    """Stores the rows that a write with the operands `args` is about to replace."""
    store_row(overwritten(site.eqn, args, site.table))


def with_undo_logs(program: Variant, tables: Iterable[int]) -> tuple[Variant, list[WithAccessLog]]:
    """Adds to `program` the variables that hold the undo logs of `tables`.

    Returns the new program, and for each log a record of which variables hold it. Tables that vary
    over the same `shard_map` axes share one log.
    """
    return with_logs_of_writes(program, tables, _log_overwritten)


def undo(
    tables: dict[int, Array],
    undo_logs: Sequence[AccessLog],
    end: Index,
    steps: Index | int,
    chunk: int,
) -> dict[int, Array]:
    """Returns `tables` as they were so many `steps` earlier.

    Args:
        tables: The value of each table, by variable, after `end` steps.
        undo_logs: The logs of those tables, which have a row for each step.
        end: The number of rows of the logs that have been applied to `tables`.
        steps: How many steps to undo.
        chunk: The steps to undo in one unrolled chunk, as for `repeat`.
    """

    def undo_step(i: Index, tables: dict[int, Array]) -> dict[int, Array]:
        tables = dict(tables)
        for entry in (x for undo_log in undo_logs for x in undo_log.entries[::-1]):
            if isinstance(entry, Nested):
                # An inner loop has a log of its own, of which this step filled these rows.
                start, stop = _jax.get_row(entry.cursors, end - 1 - i)
                tables = undo(tables, [entry.access_log], stop, stop - start, 1)
            else:
                entry = jtu.tree_map(lambda x: _jax.get_row(x, end - 1 - i), entry)
                # `places` are one more than the starts, so a blank entry is out of range and writes
                # nothing.
                args = tables[entry.table], entry.places - 1, entry.values
                tables[entry.table] = write(*args, entry.layout, "set")
        return tables

    return repeat(steps, undo_step, tables, chunk=chunk) if tables else tables
