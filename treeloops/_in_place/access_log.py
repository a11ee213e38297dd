"""Giving a program further variables that store a row for each access to its tables.

A *table* is a large array that a step reads or writes a few rows at a time. An *access log* stores
something about each of a chosen set of accesses, at every step. The log of writes, the log of reads
and the undo log of overwritten values all have this form, and differ only in the `AccessLogger`
that says what to store. The input is a program and the accesses to log, called *sites*. The output
is the same program, with the arrays of the log appended to its variables.

Each loop of a nest has its own rows and a cursor, which goes on from one run of that loop to the
next. So the rows that an inner loop uses follow the steps that it takes, and not its step limit.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np

from .. import _jax
from .._analysis.chains import versions_written
from .._arguments.records import Record
from .._ir.access import is_write, mode_of
from .._ir.primitive import bind, program_of
from .._ir.program import Program, Variant
from .._ir.rows import put, take
from .._ir.structure import Trips
from .._ir.variables import Kind, LoopVar, Role
from .._jax import Array, Aval, Eqn, Flag, Index, PyTreeDef, avals_of
from .._jax.graph import Env, operands, trace


class AccessLog(Record):
    """The log of one loop of a nest, with one row for each step of that loop."""

    # The next row to fill: the number of steps logged so far, over all runs of the loop.
    cursor: Index
    # A step past the last row stores nothing, and sets `full[0]`. The flag is an array of one row
    # so that it can be append-only like the rest of the log, and a replay sees its final value.
    full: Flag
    # One entry for each site, in the order of the step: the stacked rows of an access, or a
    # `Nested` for an inner loop.
    entries: list


class Nested(Record):
    """The entry of an inner loop in the log of the loop around it."""

    access_log: AccessLog
    # For each step of the outer loop, the inner loop's cursor before and after that step.
    cursors: Index


class LoggedEqn(NamedTuple):
    """A site: an access or an inner loop that gets an entry in an access log."""

    eqn: Eqn
    # For a write, the position of its table among the variables of the outermost loop.
    table: int = -1
    # For an inner loop, the sites in its step. For an access, `None`.
    inner: "Sequence[LoggedEqn] | None" = None


# Stores a PyTree in the current step's row. It returns that row as read back from the log, and
# whether the log has run out of rows.
StoreRow = Callable[[Any], tuple[Any, Flag]]
# Takes a site and its operands, and must call the `StoreRow` exactly once. It returns the results
# of the access, or `None` to have the access evaluated unchanged.
AccessLogger = Callable[[LoggedEqn, Sequence[Array], StoreRow], Sequence[Array] | None]


class WithAccessLog(NamedTuple):
    """A program whose variables at `places` are the leaves of an `AccessLog`."""

    program: Variant
    places: range
    treedef: PyTreeDef

    def blank(self) -> list[Array]:
        """Returns the first values of the log's variables, which make an empty log."""
        return [_jax.zeros(self.program.avals[i]) for i in self.places]

    def access_log(self, values: Sequence[Array] | Mapping[int, Array]) -> AccessLog:
        """Assembles the log from the values of the program's variables."""
        return self.treedef.unflatten(values[i] for i in self.places)


def is_swap(eqn: Eqn) -> bool:
    """Whether `eqn` is a write that is reverted before the step ends, and so needs no log."""
    return is_write(eqn) and mode_of(eqn) == "swap"


def writes(program: Program, tables: Mapping[int, int]) -> list[LoggedEqn]:
    """Returns the sites that write to `tables`, including the inner loops that do so.

    `tables` maps each table's position in `program` to its position in the outermost loop. Each new
    version of a table must come from a write or from an inner loop, and not from a `cond`.
    """
    table_of, sites = (
        {var: table for i, table in tables.items() for var in versions_written(program, i)},
        [],
    )
    for eqn in (e for e in program.step.eqns if any(var in table_of for var in e.outvars)):
        if not is_write(eqn):
            loop = program_of(eqn)
            inner_tables = {
                i: table_of[var] for i, var in zip(loop.outputs, eqn.outvars) if var in table_of
            }
            sites.append(LoggedEqn(eqn, inner=writes(loop, inner_tables)))
        elif not is_swap(eqn):
            sites.append(LoggedEqn(eqn, table_of[eqn.outvars[0]]))
    return sites


def steps_allowed(inner: Program, inner_steps: int | None) -> int:
    """Returns the number of log rows to provide for each run of the loop `inner`.

    That number is the loop's step limit. If `inner_steps` is given, it caps the number for a loop
    that may stop early.
    """
    limit = inner.max_steps if isinstance(inner.max_steps, int) else None
    if inner_steps is None or (inner.trips is Trips.FIXED and limit is not None):
        return cast(int, limit)
    return min(limit or inner_steps, inner_steps)


def _blank_rows(site: LoggedEqn, logger: AccessLogger, rows: int) -> Any:
    """Returns zeroed stacks with room for `rows` rows of whatever `logger` stores for `site`."""
    row_types = []

    def record_types(row: Any) -> tuple[Any, Flag]:
        row_types.append(jtu.tree_map(lambda x: _jax.types_of([x])[0], row))
        return row, jnp.array(False)

    # The logger is traced only to learn the types of what it stores.
    trace(lambda *args: logger(site, args, record_types) or [], avals_of(site.eqn.invars))
    return jtu.tree_map(lambda aval: _jax.stacked_zeros(cast(Aval, aval), rows), row_types[0])


def with_access_log(
    program: Program,
    sites: Sequence[LoggedEqn],
    logger: AccessLogger,
    axes: frozenset,
    inner_steps: int | None = None,
    rows: int | None = None,
) -> WithAccessLog:
    """Returns `program` with further variables that log `sites`.

    Args:
        program: The loop whose step holds the sites.
        sites: The accesses and inner loops to log, in the order of the step.
        logger: Chooses what to store for each access.
        axes: The `shard_map` axes that all the logged tables vary over, and so the log too.
        inner_steps: The average number of steps for which an inner loop that may stop early gets
            rows. By default an inner loop gets rows for its whole step limit.
        rows: The number of rows for all runs of `program` together. It is given only in the
            recursive call for an inner loop. The outermost loop has one row for each step that it
            may take.
    """
    is_nested, rows = rows is not None, cast(int, program.max_steps) if rows is None else rows
    inner_logs: dict[int, WithAccessLog] = {}
    for site in (site for site in sites if site.inner is not None):
        loop = program_of(site.eqn)
        inner_rows = rows * steps_allowed(loop, inner_steps)
        inner_logs[id(site.eqn)] = with_access_log(
            loop, site.inner or (), logger, axes, inner_steps, inner_rows
        )
    site_of, treedefs = {id(site.eqn): site for site in sites}, []

    def blank_entry(site: LoggedEqn) -> Any:
        if (inner_log := inner_logs.get(id(site.eqn))) is None:
            return _blank_rows(site, logger, rows)
        return Nested(
            inner_log.treedef.unflatten(inner_log.blank()), jnp.zeros((rows, 2), jnp.int32)
        )

    def blank() -> list[Array]:
        access_log = AccessLog(jnp.int32(0), jnp.zeros(1, bool), list(map(blank_entry, sites)))
        leaves, treedef = jtu.tree_flatten(access_log)
        treedefs.append(treedef)
        return [_jax.vary(x, axes) for x in leaves]

    # Tracing gives the log's types and tree structure without allocating the log.
    avals, n = trace(blank, [])[0].out_avals, len(program.variables)

    def step(values: list[Array]) -> list[Array]:
        old: AccessLog = treedefs[0].unflatten(values[n:])
        entries = dict(zip(site_of, old.entries))
        write_row = lambda stack, x: put(stack, old.cursor, x, "set")
        # While there is room, the index is -1, and a write at that index does nothing.
        full = put(old.full, jnp.where(old.cursor < rows, np.int32(-1), 0), jnp.array(True), "set")

        def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
            if (key := id(eqn)) not in entries:
                return None
            args, entry = operands(eqn, env), entries[key]

            def store_row(row: Any) -> tuple[Any, Flag]:
                entries[key] = jtu.tree_map(write_row, entry, row)
                read = jtu.tree_map(lambda stack: take(stack, old.cursor), entries[key])
                return read, take(full, jnp.int32(0))

            if key not in inner_logs:
                return logger(site_of[key], args, store_row)
            # An inner loop takes its log as further operands, and returns it with more rows filled.
            given = program_of(eqn).operands(args).extended(jtu.tree_leaves(entry.access_log))
            results = bind(inner_logs[key].program, given)
            access_log = inner_logs[key].access_log(results.finals)
            cursors = write_row(
                entry.cursors, jnp.stack([entry.access_log.cursor, access_log.cursor])
            )
            entries[key] = Nested(access_log, cursors)
            return program_of(eqn).flat_results(results)

        outs = program.apply(values[:n], rule)
        cursor = jnp.minimum(old.cursor + 1, rows)
        return outs + jtu.tree_leaves(AccessLog(cursor, full, list(entries.values())))

    # Each loop's `cursor` is a scalar, which checkpoints store. Every other leaf is append-only.
    stack, cursor = LoopVar(Kind.APPEND_ONLY, role=Role.LOG, outer=is_nested), LoopVar(Kind.STATE)
    added = [stack if aval.ndim else cursor for aval in avals]
    variant = program.without_variants("a loop around it keeps a log of its accesses")
    new = variant.rewrite(step, [*program.variables, *added], program.avals + avals)
    places = range(n, len(new.variables))
    # The outer loop carries an inner loop's log from one run to the next.
    if is_nested:
        new = new.returning([*program.outputs, *places])
    return WithAccessLog(new, places, treedefs[0])


def by_axes(program: Program, tables: Iterable[int]) -> list[tuple[frozenset, dict[int, int]]]:
    """Groups `tables` by the `shard_map` axes that they vary over, so each group can share a log.

    Each pair in the result holds the axes, and the group in the form that `writes` takes, with each
    table mapped to itself.
    """
    axes = lambda i: _jax.varying(program.avals[i])
    ordered = sorted(tables, key=lambda i: sorted(map(str, axes(i))))
    return [(key, {i: i for i in group}) for key, group in itertools.groupby(ordered, axes)]


def with_logs_of_writes(
    program: Variant, tables: Iterable[int], logger: AccessLogger
) -> tuple[Variant, list[WithAccessLog]]:
    """Adds logs of the writes to `tables`, one for each group that `by_axes` finds.

    Returns the program that has all the logs, and a description of each log.
    """
    logs = []
    for axes, group in by_axes(program, tables):
        logs.append(with_access_log(program, writes(program, group), logger, axes))
        program = logs[-1].program
    return program, logs
