"""Partial evaluation: splitting a derivative into its known part and its linear part.

Reverse mode first splits the loop that forward mode made. The input is that loop, with its primal
operands known and its tangents unknown. The known part, called the *first pass*, runs at once. The
linear part is staged as a second loop, which reverse mode goes on to transpose. `first_pass`
decides whether the known part stores a tape or checkpoints for the linear part.

A program is *separated* once no equation of its step has both known and unknown results.
"""

from collections.abc import Sequence
from typing import Any, cast

from .. import _jax
from .._engine.strategies.choose import first_pass
from .._engine.strategies.derivative import Parts
from .._ir.primitive import bind, loop_p, parameters, program_of
from .._ir.program import Program
from .._ir.signature import Operands
from .._ir.variables import Flow
from .._jax import Array, Eqn
from .._jax.graph import vars_in
from .._rewrites.effects import check_replayable, without_effects
from .._rewrites.prune import pruned
from .._rewrites.separate import known_part, separate
from .dce import with_program


def _split(program: Program, is_unknown: Operands[bool]) -> tuple[Program, set[int]] | None:
    """Returns the separated program and all its unknown variables.

    Returns `None` if the known part should not run alone: the program is a linear part already, a
    primal operand is unknown, or the loop's condition depends on an unknown.
    """
    seeds = [i for i, flag in enumerate(is_unknown.initial) if flag]
    if program.separated or any(program.variables[i].flow is Flow.PRIMAL for i in seeds):
        return None
    program, unknown = separate(program, seeds)
    if program.go in unknown:
        return None
    if unknown_checkpoints := is_unknown.checkpoints:
        # The known part cannot read checkpoints that are unknown. Checkpoints only spare a forward
        # pass, so they can be dropped.
        if unknown_checkpoints.schedule or any(
            flag for i, flag in unknown_checkpoints.stacks.items() if i not in unknown
        ):
            program = program.replace(restores=None)
    return program, unknown


def _both_ways(program: Program, unknown: set[int], given: Operands[Array]) -> Parts:
    """Runs the known part of a program that has backward variables, and builds its linear part.

    Such a program stores nothing more for its linear part, which computes the known variables again
    from the same operands.
    """
    known, kept = known_part(program, unknown)
    results = bind(known, given.pick(kept)).spread(kept)
    outputs = tuple(i for i in program.outputs if i in unknown)
    restores = program.restores and program.restores.without(unknown)
    linear = without_effects(program).replace(outputs=outputs, restores=restores, separated=True)
    return Parts(results, linear, given)


def partial_eval_rule(
    trace: Any, *tracers: _jax.PartialTracer, program: Program, **params: object
) -> list[Array]:
    """Runs the known part of the loop in the parent trace, and stages the linear part in `trace`.

    A loop that cannot be split is left whole, to JAX's default rule.
    """
    is_unknown = program.operands(not t.is_known() for t in tracers)
    split = _split(program, is_unknown) if any(is_unknown.initial) else None
    if split is None:
        return trace.default_process_primitive(loop_p, tracers, dict(params, program=program))
    values = [t.pval.get_known() if t.is_known() else t for t in tracers]
    given = program.operands(cast(list[Array], values))
    separated, unknown = split

    with _jax.set_current_trace(trace.parent_trace):
        stage = _both_ways if program.has_backward else first_pass
        parts = stage(separated, unknown, given)

    linear = parts.linear
    linear, kept = pruned(linear, linear.outputs + (linear.saves.variables if linear.saves else ()))
    check_replayable(linear)
    args = [trace.to_jaxpr_tracer(x) for x in linear.flat_operands(parts.operands.pick(kept))]
    linear_results = linear.results(
        trace.default_process_primitive(loop_p, args, parameters(linear))
    )
    return program.flat_results(parts.known.updated(linear_results.spread(kept)))


def remat_rule(_: object, unknowns: Sequence[bool], ready: Sequence[bool], eqn: Eqn) -> tuple:
    """Splits a loop under `jax.checkpoint`: the known part runs now, and all of it again later.

    `unknowns` flags the operands that are unknown, and `ready` those that the later part already
    has.

    Returns:
        The equation to run now, if any; the equation to run later; a flag for each result that is
        unknown; a flag for each result that the later part computes; and the operands that must be
        saved for the later part.
    """
    program = program_of(eqn)
    residuals = vars_in(x for x, is_ready in zip(eqn.invars, ready) if not is_ready)
    everything = [True] * len(eqn.outvars)
    if not any(unknowns):
        return eqn, eqn, [False] * len(eqn.outvars), everything, residuals
    with eqn.ctx.manager:
        split = _split(program, program.operands(unknowns))
        if split is None:
            return None, eqn, everything, everything, residuals
        early = with_program(eqn, *known_part(*split))
    is_known = set(early.outvars)
    return early, eqn, [var not in is_known for var in eqn.outvars], everything, residuals
