"""The undo log: the rows that a step overwrites, stored in place of a copy of the whole table.

A *table* is a large array that a step writes a few rows at a time. Writing an undo log's values
back, from the last entry to the first, takes the table back to an earlier step. This module has two
jobs.

`step_bytes`, `rewritten` and `undo_logged` measure undo logs, and choose the tables for which a
backward pass uses one in place of checkpoints. `_engine/undo.py` builds that log.

`with_step_undo_log` makes a program keep the undo log of its latest step, and `exchange` applies
such a log. With those, a lane of a `vmap` that has finished can repeat its last step on valid
inputs; see `_batching/reexecution.py`.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
from jax import lax

from .. import _jax
from .._analysis.chains import chained, versions_written
from .._analysis.planning import checkpoint_plan
from .._arguments.records import Record
from .._ir.access import as_windows, is_write
from .._ir.origin import Origin
from .._ir.primitive import bind, loop_p, program_of
from .._ir.program import Program
from .._ir.rows import put, select
from .._ir.scan import scan
from .._ir.slices import read, write
from .._ir.variables import Flow, Kind, LoopVar
from .._jax import Array, Eqn, Flag, Index, PyTreeDef, Var, avals_of, types_of
from .._jax.graph import Env, operands, trace
from .._jax.indexing import Layout
from .._memory.budget import Budget
from .._memory.sizes import num_bytes
from .access_log import is_swap


class Entry(Record):
    """The values that one write replaced, and where they were."""

    # The starts of the write's windows plus one, so that an entry of zeros stands for no write.
    places: Index
    values: Array
    # The key of the table that was written, which is its position in the outermost loop.
    table: int = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)


class InnerUndoLog(Record):
    """The undo log of an inner loop. Every array in `entries` has a row for each inner step."""

    entries: list


# The undo log of one step, in the order of its writes.
StepUndoLog = list[Entry | InnerUndoLog]


def overwritten(eqn: Eqn, args: Sequence[Array], table: int, disjoint: bool = False) -> Entry:
    """Returns the entry for what the write `eqn` is about to replace, given its operands `args`.

    `table` is the key to record in the entry. A write that adds may have windows that overlap. With
    `disjoint`, those are split up so that the entry covers no element twice.
    """
    starts, layout, *_, mode = as_windows(eqn, args)
    if disjoint and mode == "add" and math.prod(starts.shape[len(layout.paired) : -1]) != 1:
        starts, layout = layout.disjoint(args[0], starts)
    old = lax.stop_gradient(read(args[0], starts, layout))
    places = select(layout.fits(args[0], starts), starts + 1, jnp.zeros_like(starts))
    return Entry(places, old, table, layout)


def step_bytes(program: Program, i: int, swaps: bool) -> int | None:
    """Returns the size of one step's undo log for table `i`, or `None` if it can have none.

    The step must change the table by writes alone. There is no undo log if a write is inside a
    `cond`, or inside an inner loop that has backward variables or no static step limit. `swaps`
    says whether to count the writes that are reverted before the step ends.
    """
    total = 0
    for var in versions_written(program, i):
        eqn = program.step.producer[var]
        if is_write(eqn):
            total += num_bytes(avals_of(eqn.invars[1:])) if swaps or not is_swap(eqn) else 0
            continue
        inner = program_of(eqn) if eqn.primitive is loop_p else None
        if inner is None or inner.has_backward or not isinstance(inner.max_steps, int):
            return None
        size = step_bytes(inner, inner.outputs[eqn.outvars.index(var)], swaps)
        if size is None:
            return None
        total += size * inner.max_steps
    return total


def rewritten(program: Program, swaps: bool) -> dict[int, int]:
    """Maps each forward variable of which a step overwrites a small part to its `step_bytes`.

    Append-only tables, arrays of keys and arrays in host memory are left out.
    """
    sizes = {}
    for i in chained(program):
        variable, aval = program.variables[i], program.avals[i]
        extended = jnp.issubdtype(aval.dtype, jax.dtypes.extended)
        ordinary = not extended and aval.memory_space == jax.memory.Space.Device
        if variable.kind is Kind.STATE and not variable.backward and ordinary:
            size = step_bytes(program, i, swaps)
            if size and program.origin.model.in_place.is_table(num_bytes([aval]), size):
                sizes[i] = size
    return sizes


def undo_logged(
    program: Program, state: Collection[int], residuals: Sequence[Var]
) -> dict[int, int]:
    """Chooses the tables in `state` whose undo log is no larger than their checkpoints would be.

    The result maps each such table to the size of its undo log for all steps. The log of the
    table's writes takes as many bytes again. `residuals` are the values that a tape would store for
    each step, which affect how many checkpoints the budget allows.
    """
    if not isinstance(program.max_steps, int) or program.can_invert(state):
        return {}
    sizes = {i: x * program.max_steps for i, x in rewritten(program, False).items() if i in state}
    copies = checkpoint_plan(program, state, residuals).checkpoints if sizes else 0
    sizes = {i: x for i, x in sizes.items() if x <= max(copies, 2) * num_bytes([program.avals[i]])}
    max_bytes = program.origin.budget.max_bytes
    # The undo logs and the logs of writes together may take two thirds of an explicit budget.
    return (
        sizes
        if max_bytes is None or 3 * sum(sizes.values()) <= max_bytes * program.num_lanes
        else {}
    )


class WithUndoLog(NamedTuple):
    """A program whose variables at `places` are the leaves of a `StepUndoLog`."""

    program: Program
    places: range
    treedef: PyTreeDef

    def blank(self) -> list[Array]:
        """Returns the first values of the log's variables, which stand for no writes."""
        return [_jax.zeros(self.program.avals[i]) for i in self.places]

    def undo_log(self, values: Sequence[Array] | Mapping[int, Array]) -> StepUndoLog:
        """Assembles the undo log from the values of the program's variables."""
        return self.treedef.unflatten(values[i] for i in self.places)


def _logged_step(
    program: Program, tables: Mapping[int, int], values: Sequence[Array]
) -> tuple[list[Array], StepUndoLog]:
    """Takes one step from `values`, and returns the new variables and the step's undo log.

    `tables` maps the position of each table to log to the key that its entries get.
    """
    key_of = {var: key for i, key in tables.items() for var in versions_written(program, i)}
    undo_log: StepUndoLog = []

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        result_keys = {j: key_of[var] for j, var in enumerate(eqn.outvars) if var in key_of}
        if not result_keys:
            return None
        args = operands(eqn, env)
        if is_write(eqn):
            # `exchange` will set these windows to values that have a derivative, and the derivative
            # of such a write is right only if its windows do not overlap.
            undo_log.append(overwritten(eqn, args, result_keys[0], disjoint=True))
            return None
        inner = program_of(eqn)
        with_log = _with_whole_undo_log(
            inner, {inner.outputs[j]: x for j, x in result_keys.items()}
        )
        results = bind(with_log.program, inner.operands(args).extended(with_log.blank()))
        if with_log.places:
            undo_log.append(InnerUndoLog(with_log.undo_log(results.finals)))
        return inner.flat_results(results)

    return program.apply(values, rule), undo_log


def with_step_undo_log(program: Program, tables: Mapping[int, int]) -> WithUndoLog:
    """Returns `program` with further variables that hold the undo log of its latest step.

    `tables` maps the position of each table to log to the key that its entries get.
    """
    n, treedefs = len(program.variables), []

    def step(*values: Array) -> list[Array]:
        outs, undo_log = _logged_step(program, tables, values)
        leaves, treedef = jtu.tree_flatten(undo_log)
        treedefs.append(treedef)
        return outs + leaves

    graph, consts = trace(step, program.avals)
    # If devices may take different numbers of steps, the log differs between them too.
    axes = _jax.varying(program.avals[program.go])
    blank = lambda: [_jax.vary(_jax.zeros(aval), axes) for aval in graph.out_avals[n:]]
    avals = trace(blank, [])[0].out_avals
    variables = [*program.variables, *[LoopVar(Kind.STATE, Flow.PRIMAL)] * len(avals)]
    variant = program.without_variants("finished lanes undo their writes to an array")
    new = variant.rewrite(lambda xs: graph(*xs[:n], *consts), variables, program.avals + avals)
    return WithUndoLog(new, range(n, len(variables)), treedefs[0])


def _with_whole_undo_log(program: Program, tables: Mapping[int, int]) -> WithUndoLog:
    """Returns `program` with further outputs that hold its undo log, with a row for each step."""
    (step_program, places, treedef), n = with_step_undo_log(program, tables), len(program.variables)

    def step(values: list[Array]) -> list[Array]:
        outs = step_program.apply(values[:n] + [_jax.zeros(step_program.avals[i]) for i in places])
        # Under `vmap` each lane has a count. The largest is the number of the current step.
        row = jnp.max(values[program.count], initial=jnp.int32(0))
        return outs[:n] + [put(values[i], row, outs[i], "fill") for i in places]

    rows = cast(int, program.max_steps)
    stacks = trace(lambda: [_jax.stacked_zeros(step_program.avals[i], rows) for i in places], [])[0]
    variables = [*program.variables, *[LoopVar(Kind.APPEND_ONLY)] * len(places)]
    new = program.without_variants(step_program.why_together).rewrite(
        step, variables, program.avals + stacks.out_avals
    )
    return WithUndoLog(new.returning([*program.outputs, *places]), places, treedef)


def exchange(
    origin: Origin, tables: Mapping[int, Array], undo_log: StepUndoLog, when: Flag, undo: bool
) -> tuple[dict[int, Array], StepUndoLog]:
    """Writes the values of an undo log to `tables`, if `when` is true.

    With `undo`, the entries are applied from the last to the first, which undoes the logged writes.
    To redo them, pass the log that this call returned, with `undo` false. `origin` has the settings
    for the loops that apply the entries of inner loops.

    Returns:
        The new tables, and a log of the values that were there before.
    """
    tables, displaced = dict(tables), []
    for entry in undo_log[:: -1 if undo else 1]:
        if isinstance(entry, InnerUndoLog):
            tables, entry = _exchange_rounds(origin, tables, entry, when, undo)
        else:
            # A start of -1 writes nothing. A blank entry has that start too.
            table, starts = tables[entry.table], jnp.where(when, entry.places - 1, -1)
            current = read(table, starts, entry.layout)
            tables[entry.table] = write(table, starts, entry.values, entry.layout, "swap")
            entry = entry.replace(values=current)
        displaced.append(entry)
    return tables, displaced[:: -1 if undo else 1]


def _exchange_rounds(
    origin: Origin, tables: dict[int, Array], rounds: InnerUndoLog, when: Flag, undo: bool
) -> tuple[dict[int, Array], InnerUndoLog]:
    """Applies `exchange` to each row of an inner loop's log, by a scan that runs back if `undo`."""
    leaves, treedef = jtu.tree_flatten(rounds.entries)

    def step(carry: list[Array], row: list[Array]) -> list[Array]:
        new, displaced = exchange(
            origin, dict(zip(tables, carry)), treedef.unflatten(row), when, undo
        )
        return [*new.values(), *jtu.tree_leaves(displaced)]

    scan_origin = dataclasses.replace(origin, function="", budget=Budget(direct=True), unroll=1)
    outs = scan(
        scan_origin, step, [*tables.values()], leaves, types_of(leaves), len(leaves[0]), undo
    )
    return dict(zip(tables, outs)), InnerUndoLog(treedef.unflatten(outs[len(tables) :]))
