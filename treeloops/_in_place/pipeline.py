"""The ordered list of passes that prepare the large arrays of a newly traced loop.

The input is the program that the front end built from a user's body. In the output, each access to
a *table*, a large array that a step reads or writes a few rows at a time, costs only the rows that
it touches, in the loop and in its derivatives. These passes run before any transformation, so the
variables that they add are transformed along with the rest.

An *undo log* holds the values that a loop's writes replaced. It lets a backward pass take a table
back step by step, with no checkpoints of the table.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from .._ir.program import Variant
from .._jax import Array
from .append_only import with_append_only_marked
from .normalise import Table, in_place
from .read_log import with_read_log
from .write_log import with_write_log


class PreparedTables(NamedTuple):
    """A program and what is known of its tables, which each pass takes and returns."""

    program: Variant
    # The first value of each variable.
    values: list[Array]
    # The variables that may be updated in place. `normalise_accesses` keeps only those that are.
    tables: Mapping[int, Table]
    # Maps each variable that holds a Buffer's data to the variable that holds the Buffer's length.
    lengths: Mapping[int, int]


def normalise_accesses(old: PreparedTables) -> PreparedTables:
    """Turns slices, scatters and the control flow around them into our own reads and writes."""
    program, tables = in_place(old.program, old.tables)
    return old._replace(program=program, tables=tables)


def mark_append_only(old: PreparedTables) -> PreparedTables:
    """Marks the Buffers that only the normal form shows to be append-only."""
    lengths = {i: old.lengths[i] for i in old.tables if i in old.lengths}
    return old._replace(program=with_append_only_marked(old.program, lengths))


def _with_logs(
    old: PreparedTables, add_log: Callable[[Variant], tuple[Variant, list[Array]]]
) -> PreparedTables:
    """Applies `add_log`, which returns a program with logs and the first values of those logs."""
    budget = old.program.origin.budget
    if budget.direct or budget.inverse:
        # Only a replay reads a log, and neither a direct nor a reversible adjoint replays steps.
        return old
    program, blank_logs = add_log(old.program)
    return old._replace(program=program, values=old.values + blank_logs)


def log_reads(old: PreparedTables) -> PreparedTables:
    """Logs the reads of each table whose undo log would be larger than the table."""
    return _with_logs(old, with_read_log)


def log_writes(old: PreparedTables) -> PreparedTables:
    """Logs the writes to each table that the backward pass will restore by an undo log."""
    return _with_logs(old, with_write_log)


PASSES = (normalise_accesses, mark_append_only, log_reads, log_writes)


def prepare_tables(prepared: PreparedTables) -> PreparedTables:
    """Applies every pass in `PASSES`, in order."""
    for in_place_pass in PASSES:
        prepared = in_place_pass(prepared)
    return prepared
