"""Describes the leaves of a carry that cost memory or time, and the operations that cause that.

A leaf costs nothing if the step leaves it unchanged, only appends to it, or if no checkpoint needs
it. Such a leaf gets no line. A leaf that a step changes by writes to rows alone is *updated in
place*. An *undo log* of the rows that were overwritten can then replace its copies in checkpoints.
"""

from collections.abc import Sequence

from .._analysis.chains import chained
from .._analysis.copy_diagnostics import (
    CUSTOM_RULE,
    STOP_GRADIENT,
    WHILE_LOOP,
    broken_by,
    with_copy_cause,
)
from .._arguments.checks import describe
from .._engine.backward_needs import BackwardNeeds
from .._in_place.undo_log import rewritten, step_bytes
from .._ir.access import is_write
from .._ir.program import Program
from .._ir.variables import Kind, Source
from .._jax import Eqn, Var, aval_of
from .._jax.graph import anywhere_in, is_in
from .._jax.indexing import indexing
from .._jax.source import users_line
from .._memory.sizes import num_bytes
from .loops import SOLVER, ReportedLoop
from .wording import Finding, exact_bytes, sentences

# Smaller leaves are left out of the report, unless they are a Buffer's data.
_LARGE_BYTES = 1024

# What to do about each operation that hides a write, by its `Source.rewritten_by`.
_REMEDIES = {
    WHILE_LOOP: "Use `tl.bounded_while_loop` or `tl.fori_loop` for that inner loop.",
    STOP_GRADIENT: "Apply `stop_gradient` to the rows that you read or write.",
    CUSTOM_RULE: "Return the row from the function that has the rule, and write it outside.",
}
_GENERAL_REMEDY = "If a step needs to change only a few rows, apply that operation to those rows."


def _because(source: Source, loop: ReportedLoop) -> str:
    """Cites the operation that rewrites a leaf, with its line or else with that of the loop."""
    line = source.site and users_line([source.site, *loop.sites])
    return f"because of {source.rewritten_by} at {line or loop.line}"


def _has_rows_written(program: Program, i: int) -> bool:
    """Whether a write to a few rows is among the operations that make the new value of a variable.

    The user then probably meant the variable to be updated in place.
    """
    graph, shape = program.step, program.avals[i].shape

    def writes_rows(eqn: Eqn) -> bool:
        writes = is_write(eqn) or ((access := indexing(eqn)) is not None and access.result is None)
        return writes and aval_of(eqn.outvars[0]).shape == shape

    # Only arrays of the variable's shape are followed, so a row read from another table is not.
    pending, seen = [program.outs[i]], set[Var]()
    while pending:
        var = pending.pop()
        if is_in(var, graph.producer) and var not in seen and aval_of(var).shape == shape:
            if anywhere_in(graph.producer[var], writes_rows):
                return True
            seen.add(var)
            pending += graph.producer[var].invars
    return False


def _why_no_undo_log(program: Program, i: int) -> str:
    """Returns a sentence on why a variable that is updated in place has no undo log."""
    size, steps = step_bytes(program, i, swaps=False), program.max_steps
    if size is None or not isinstance(steps, int):
        return "An undo log would avoid that, but needs a finite `max_steps`, on inner loops too."
    if i not in rewritten(program, swaps=False):
        return "It is too small, beside what a step writes, for an undo log to pay."
    return (
        f"An undo log of all {steps} steps would take {exact_bytes(size * steps)}, so a lower "
        "step limit may avoid the copies."
    )


def _not_in_place(
    program: Program, i: int, source: Source, loop: ReportedLoop, is_stored: bool
) -> Finding | None:
    """Describes a leaf of which each step makes a new array. `is_stored`: in some checkpoint."""
    because, has_gradient = _because(source, loop), bool(loop.backward_passes)
    meant_in_place = source.in_buffer or (has_gradient and _has_rows_written(program, i))
    if not (is_stored or meant_in_place):
        return None
    fate = "copied into each checkpoint" if is_stored else "not updated in place"
    line = f"It is {fate}, {because}."
    # The causes that are not in backticks are no single operation that the user could move.
    cause = source.rewritten_by or ""
    remedy = _REMEDIES.get(cause, _GENERAL_REMEDY if cause.startswith("`") else "")
    if not meant_in_place or num_bytes([program.avals[i]]) < _LARGE_BYTES:
        return Finding(line)
    # Arithmetic on a whole plain array is often intended, as in a stencil with a boundary row.
    if not (has_gradient and (source.in_buffer or cause in _REMEDIES)):
        return Finding(sentences(line, remedy))
    cost = f"cannot update {source.path} in place, {because}."
    return Finding(sentences(line, remedy), sentences(cost, remedy))


def _leaf(
    program: Program, i: int, source: Source, loop: ReportedLoop, passes: Sequence[BackwardNeeds]
) -> Finding | None:
    """Describes variable `i`, which holds the leaf `source`. The line still lacks its label."""
    variable, is_in_place = program.variables[i], i in chained(program)
    if variable.kind is Kind.CONST or (variable.kind is Kind.APPEND_ONLY and is_in_place):
        return None
    if variable.kind is Kind.APPEND_ONLY:
        # The leaf was in place when the loop was traced, and a transformation has changed that.
        cause = with_copy_cause(source, broken_by(program.step, program.outs[i]))
        because = _because(cause, loop)
        cost = f"copies {source.path} at each step, {because}."
        return Finding(f"It is copied at each step, {because}.", cost)

    # For each backward pass that needs the leaf, the size of its undo log, or `None` for copies.
    undo_logs = [
        needs.undo_logs.get(j)
        for needs in passes
        for j in needs.state
        if needs.program.variables[j].source == source
    ]
    if not is_in_place:
        return _not_in_place(program, i, source, loop, bool(undo_logs))
    if not undo_logs:
        return None
    if None not in undo_logs:
        size = exact_bytes(max(size or 0 for size in undo_logs))
        return Finding(
            f"It is updated in place. An undo log of {size} keeps the rows that were overwritten, "
            "and the rows that were written take as much again."
        )
    if variable.read_log:
        return Finding(
            "It is updated in place, and its reads are logged. It is copied into checkpoints only "
            "if the inner loops take more steps than the log has room for. A tight `max_steps` on "
            "those loops avoids that."
        )
    copied = f"It is updated in place, but copied into each checkpoint, {_because(source, loop)}."
    return Finding(sentences(copied, _why_no_undo_log(program, i)))


def describe_leaves(loop: ReportedLoop, passes: Sequence[BackwardNeeds]) -> list[Finding]:
    """Returns a finding for each large leaf that has a cost, given the loop's backward passes."""
    if loop.origin.function == SOLVER:
        return []
    findings, seen = [], set[Source]()
    for program in map(Program.unmasked, loop.programs):
        for i, (variable, aval) in enumerate(zip(program.variables, program.avals)):
            source, is_large = variable.source, num_bytes([aval]) >= _LARGE_BYTES
            if source and source not in seen and (source.in_buffer or is_large):
                seen.add(source)
                if finding := _leaf(program, i, source, loop, passes):
                    line = f"{source.path}, {describe(aval)}: {finding.line}"
                    findings.append(finding._replace(line=line))
    return findings
