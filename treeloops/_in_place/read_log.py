"""Logging what a nest of loops reads from a large table, where an inner step limit is generous.

A *table* is a large array that a step reads or writes a few rows at a time. A backward pass usually
recovers those rows from a tape of residuals, or from an undo log of overwritten values. Both have
room for every step that the limits allow. With a generous inner limit they would be larger than the
table, and the table would be copied into checkpoints.

The log of reads has room for a total number of inner steps instead. If the steps taken fit, the
backward pass reads the log and needs no table at all. Only the first pass finds out whether they
did, so the backward pass is compiled for both outcomes.

`with_read_log` adds the log to a user's program, and gives each read a *log marker*, which pairs
the rows read with their logged copy. `reading_the_log` takes the backward pass that is derived from
that program, and returns the version of it that uses the logged copies.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import jax.tree_util as jtu
from jax import lax

from .. import _jax
from .._analysis.chains import chain, chained
from .._analysis.collectives import collective_axes
from .._ir.access import is_read, is_write
from .._ir.log_marker import log_marker_p, log_of, mark_logged
from .._ir.primitive import bind, loop_p, program_of
from .._ir.program import Derived, Program, Variant
from .._ir.variables import Kind, Role
from .._jax import Array, Eqn, avals_of
from .._jax.graph import Env, anywhere_in, is_in, operands, vars_in
from .._memory.sizes import num_bytes
from .._rewrites.prune import pruned
from .access_log import (
    AccessLog,
    LoggedEqn,
    Nested,
    StoreRow,
    by_axes,
    steps_allowed,
    with_access_log,
)
from .undo_log import step_bytes


def _versions(program: Program, tables: Collection[int]) -> set[_jax.Var]:
    """Returns every version of `tables` in the step: the inputs, and the result of each write."""
    return {var for i in tables for var in vars_in(chain(program.step, program.outs[i]))}


def _reads(program: Program, tables: Collection[int]) -> list[LoggedEqn] | None:
    """Returns the reads of `tables`, and the inner loops that take them, as sites to log.

    The result is `None` if the step uses one of the tables in any other way than to read or write
    rows, since a log of reads could then not replace the table.
    """
    versions, sites = _versions(program, tables), []
    # Each table must be a constant, or change only by one write after another.
    if not set(tables) <= {*program.fixed, *chained(program)}:
        return None
    # No other variable may receive a version of a table.
    if sum(is_in(out, versions) for out in program.outs) != len(tables):
        return None
    for eqn in program.step.eqns:
        table_operands = [i for i, atom in enumerate(eqn.invars) if is_in(atom, versions)]
        if table_operands == [0] and is_read(eqn):
            sites.append(LoggedEqn(eqn))
        elif table_operands and eqn.primitive is loop_p and program_of(eqn).is_plain:
            inner = _reads(program_of(eqn), table_operands)
            results = zip(program_of(eqn).outputs, eqn.outvars)
            # A table that an inner loop returns must be the next version, and not a separate copy.
            if inner is None or any(
                i in table_operands and var not in versions for i, var in results
            ):
                return None
            sites.append(LoggedEqn(eqn, inner=inner))
        elif table_operands and not (
            table_operands == [0] and is_write(eqn) and eqn.outvars[0] in versions
        ):
            return None
    return sites


def _step_bytes(sites: Sequence[LoggedEqn], inner_steps: int) -> int:
    """Returns the bytes that one step logs, if inner loops have room for `inner_steps` steps."""

    def size(site: LoggedEqn) -> int:
        if site.inner is None:
            return num_bytes(avals_of(site.eqn.outvars))
        steps = steps_allowed(program_of(site.eqn), inner_steps)
        return steps * _step_bytes(site.inner, inner_steps)

    return sum(map(size, sites))


def _inner_steps(program: Program, i: int) -> int | None:
    """Returns the average number of inner steps that the log of table `i` should have room for.

    The number is the largest power of two, from 8 to 2**20, at which the log is no larger than the
    table. The result is `None` if the table should have no log of reads.
    """
    model, steps = program.origin.model, program.max_steps
    size, undo_bytes = num_bytes([program.avals[i]]), step_bytes(program, i, swaps=False)
    if not isinstance(steps, int) or size < model.in_place.read_log_bytes:
        return None
    # An undo log that is not much larger than the table is preferred, since it cannot run out.
    if (math.inf if undo_bytes is None else undo_bytes) * steps <= 2 * size:
        return None
    sites = _reads(program, [i])
    # If the size does not depend on the inner steps, no read is in an inner loop that may stop
    # early, so this kind of log saves nothing.
    if not sites or _step_bytes(sites, 1) == _step_bytes(sites, 2):
        return None
    candidates = (2**power for power in range(20, 2, -1))
    return next((n for n in candidates if _step_bytes(sites, n) * steps <= size), None)


def _tagged(program: Program, tables: Collection[int], log: object) -> Variant:
    """Returns `program` with `log` recorded as the `read_log` of `tables`, in inner loops too.

    An inner loop may keep a log of the values that it writes to such a table, whose markers name no
    `log`. The log of reads replaces that log, so those markers are dropped.
    """
    versions = _versions(program, tables)
    writes = (e for e in program.step.eqns if is_write(e) and is_in(e.invars[0], versions))
    written = {var for eqn in writes for var in vars_in(eqn.invars[1:])}

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        if eqn.primitive is log_marker_p and log_of(eqn) is None and eqn.outvars[0] in written:
            # The log of writes has room for the whole inner limit. Without markers, it is pruned.
            return operands(eqn, env)[:1]
        table_operands = [i for i, atom in enumerate(eqn.invars) if is_in(atom, versions)]
        if not table_operands or eqn.primitive is not loop_p:
            return None
        inner = _tagged(program_of(eqn), table_operands, log)
        return inner.flat_results(bind(inner, inner.operands(operands(eqn, env))))

    marks = {i: dataclasses.replace(program.variables[i], read_log=log) for i in tables}
    variables = [marks.get(i, x) for i, x in enumerate(program.variables)]
    variant = program.without_variants("a loop around it keeps a log of its accesses")
    return variant.rewrite(functools.partial(program.apply, rule=rule), variables)


def _logged_read(
    log: object, site: LoggedEqn, args: Sequence[Array], store_row: StoreRow
) -> Sequence[Array]:
    """Evaluates a read, stores its rows in the log, and marks the rows as logged."""
    (rows,) = _jax.rebind(site.eqn, args)
    return [mark_logged(rows, *store_row(lax.stop_gradient(rows)), log)]


def _full_flags(access_log: AccessLog) -> list:
    """Returns the `full` leaves of `access_log` and of all the logs nested in it."""
    inner = (x.access_log for x in access_log.entries if isinstance(x, Nested))
    return [access_log.full, *(flag for inner_log in inner for flag in _full_flags(inner_log))]


def with_read_log(program: Variant) -> tuple[Variant, list[Array]]:
    """Adds a log of reads to a user's program, for each table that should have one.

    Returns the new program, and the first values of the variables that were added. A loop whose
    adjoint was given an explicit number of checkpoints or bytes gets no log, which could exceed
    that budget.
    """
    budget, blanks = program.origin.budget, []
    if budget.checkpoints or budget.max_bytes:
        return program, []
    state = (i for i in chained(program) if program.variables[i].kind is Kind.STATE)
    inner_steps = {i: steps for i in state if (steps := _inner_steps(program, i))}
    # This token identifies the log in markers and variables, through every later transformation.
    log = object()
    for axes, tables in by_axes(program, inner_steps):
        program = _tagged(program, tables, log)
        logger, steps = functools.partial(_logged_read, log), min(inner_steps[i] for i in tables)
        with_log = with_access_log(program, _reads(program, tables) or (), logger, axes, steps)
        variables = list(with_log.program.variables)
        # Rebuild the log's PyTree with each array replaced by the index of its variable. The `full`
        # leaves then say which variables are the flags that tell of a full log.
        for i in _full_flags(jtu.tree_unflatten(with_log.treedef, with_log.places)):
            variables[i] = dataclasses.replace(variables[i], role=Role.LOG_FULL, read_log=log)
        program = with_log.program.replace(variables=tuple(variables))
        blanks += with_log.blank()
    return program, blanks


def _from_log(log: object, program: Variant) -> tuple[Variant, list[Array]]:
    """Replaces each read that is marked with `log` by the logged rows, in inner loops too.

    This is a pass for `Program.transform`, so it also returns its new constants, which are none.
    """
    is_marker = lambda eqn: eqn.primitive is log_marker_p and log_of(eqn) is log

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        if is_marker(eqn):
            return operands(eqn, env)[1:2]
        if eqn.primitive is not loop_p or not anywhere_in(eqn, is_marker):
            return None
        old = program_of(eqn)
        new = old.transform("the log of reads", functools.partial(_from_log, log))[0]
        # Pruning keeps the inner loop from taking a table that it no longer reads.
        new, kept = pruned(new, [*new.outputs, *(new.saves.variables if new.saves else ())])
        return old.flat_results(bind(new, old.operands(operands(eqn, env)).pick(kept)).spread(kept))

    return program.rewrite(functools.partial(program.apply, rule=rule)), []


def _without_tables(log: object, program: Variant) -> Derived | None:
    """Makes one variant of a backward pass read `log`, and turns the logged tables to constants.

    The result is `None` if the step still needs one of those tables, or if there are none.
    """
    program = _from_log(log, program)[0]
    # The log's flags name the log too, but have a role.
    tables = program.where(lambda x: x.read_log is log and x.role is None)
    variables = [x.as_const() if i in tables else x for i, x in enumerate(program.variables)]
    program = program.rewrite(program.apply, variables)
    used = program.step.needed(program.step.outvars, effects=True)[1]
    needed = used.intersection(program.ins(tables)) or set(tables).intersection(program.outputs)
    return None if needed or not tables else (program, [])


def reading_the_log(program: Program) -> tuple[Program, list[int]] | None:
    """Returns the backward pass that reads the log and needs no table, if there is such a pass.

    The second result holds the positions of the variables that say whether the log ran out of rows.
    If any of those flags is set at run time, `program` itself has to be run.
    """
    flags = program.where(lambda x: x.role is Role.LOG_FULL)
    # The flags must be constants here: results of the first pass, known before this loop starts.
    if not (program.has_backward and flags and set(flags) <= set(program.fixed)):
        return None
    if collective_axes(program.step.eqns):
        # Devices that communicate have to run the same pass, whichever of their logs ran out.
        return None
    change = functools.partial(_without_tables, program.variables[flags[0]].read_log)
    # `transform` does not allow a pass to refuse the main variant, so that variant is tried first.
    if change(program.without_variants("")) is None:
        return None
    return program.transform("the log of reads", change)[0], flags
