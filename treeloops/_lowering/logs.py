"""Resolving the log markers of a step, once no transformation can follow.

The first pass of a gradient may *log* the rows that it writes to a large array or reads from one,
so that a replay of a step can use exactly the same values. A *log marker* pairs a computed value
with the same value read from a log. This pass takes a program, and replaces each marker by the
logged value if the first pass has finished the log, and by the computed value otherwise.
"""

from collections.abc import Sequence

from .._ir.log_marker import log_marker_p, log_of
from .._ir.primitive import bind, loop_p, program_of
from .._ir.program import Variant
from .._ir.variables import Kind
from .._jax import Array, Eqn
from .._jax.graph import Env, anywhere_in, is_in, operands
from .._rewrites.prune import computing_only


def with_logs_resolved(program: Variant) -> tuple[Variant, list[Array]]:
    """Removes the log markers. A write takes its operands from its log if that log is finished.

    The pass appends no constants, so the list that it returns is empty.
    """
    has_markers = lambda eqn: anywhere_in(eqn, lambda inner: inner.primitive is log_marker_p)
    if not any(map(has_markers, program.step.eqns)):
        return program, []
    # A log is an append-only variable while it is being filled, and a constant once it is finished.
    filling = program.where(lambda x: x.kind is Kind.APPEND_ONLY)
    unfinished = program.step.dependents(program.ins(filling))

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        if eqn.primitive is loop_p and has_markers(eqn) and program_of(eqn).compaction is None:
            # An inner loop is resolved now, and not when it is lowered, so that the outer loop sees
            # which values are no longer needed.
            inner = with_logs_resolved(program_of(eqn).unmasked())[0]
            return inner.flat_results(bind(inner, inner.operands(operands(eqn, env))))
        if eqn.primitive is not log_marker_p:
            return None
        # Only a log of reads has an identity. Such a log may have run out of rows, so it is used
        # only in the backward pass that `_in_place/read_log.py` builds for when it has not.
        usable = log_of(eqn) is None and not is_in(eqn.invars[1], unfinished)
        # The marker's first operand is the computed value, and its second is the logged value.
        return [operands(eqn, env)[usable]]

    resolved = program.rewrite(lambda xs: program.apply(xs, rule))
    if not program.has_backward and any(eqn.primitive is loop_p for eqn in program.step.eqns):
        # Without pruning, an inner loop would go on filling a log that nothing reads.
        saved = program.saves.variables if program.saves else ()
        resolved = computing_only(resolved, [*program.outputs, *saved])
    return resolved, []
