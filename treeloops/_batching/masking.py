"""Keeping a lane that has finished from sending anything back through a derivative.

A *lane* is one element of a `vmap`'s batch. A finished lane's results are discarded, so its
cotangents are zero, and JAX's own rules map zero to zero. A user's rule need not: it may add a
term, or normalise zero into NaN.

An equation that may hold such a rule is *opaque*. The functions here take a step and the flag that
says whether the lane is active. They evaluate the step with `stop_gradient`, in a finished lane, on
the operands and results of each opaque equation. The front end does the same for a finished device,
and for the unused rows of a Buffer.
"""

import itertools
from collections.abc import Callable, Collection, Sequence

import jax
from jax import lax

from .. import _jax
from .._analysis.opaque import is_opaque, is_transposed_rule
from .._ir.primitive import bind, loop_p, program_of
from .._ir.program import Derived, Program, Variant
from .._ir.rows import select
from .._ir.variables import Kind, LoopVar
from .._jax import Array, Eqn, Flag, Var
from .._jax.calls import can_reopen, passed_on, reopen
from .._jax.graph import Env, Graph, Rule, is_in, operands
from .rule_collectives import needs_silencing, silenced


def _guard(
    active: Flag, x: Array, otherwise: Callable[[Array], Array] = lax.stop_gradient
) -> Array:
    """Returns `x` if `active`, and `otherwise(x)` if not. An integer `x` is returned as it is."""
    aval = jax.typeof(x)
    # A value that the devices of a `shard_map` share has to stay shared, since its cotangent is
    # their sum. So it is not masked by a flag that differs between those devices.
    if not (_jax.is_inexact(aval) and _jax.varying(jax.typeof(active)) <= _jax.varying(aval)):
        return x
    return _jax.conform(select(active, x, otherwise(x)), aval)


def masking(
    graph: Graph,
    active: Flag,
    cotangents: Collection[Var] = (),
    spared: Collection[Var] = (),
    axes: frozenset = frozenset(),
) -> Rule:
    """Returns a rule that lets derivatives through `graph`'s opaque equations only if `active`.

    Args:
        graph: The graph that the rule will evaluate.
        active: Whether this lane or device is still running.
        cotangents: The inputs of `graph` that are cotangents.
        spared: The values whose equations are left alone.
        axes: The named axes over which a user's rule may communicate. A lane or device that is not
            `active` adds nothing to such a collective.
    """
    from_cotangents = graph.dependents(cotangents)

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        if any(var in spared for var in eqn.outvars) or not is_opaque(eqn):
            return None
        args, is_cotangent = (
            operands(eqn, env),
            [is_in(atom, from_cotangents) for atom in eqn.invars],
        )
        # Control flow and inner loops are masked inside, so that a table or a weight that only
        # passes through them is not masked.
        if can_reopen(eqn):

            def body(inner: Graph, xs: Sequence[Array]) -> tuple[list[Array], None]:
                inputs = list(itertools.compress(inner.invars, passed_on(eqn, is_cotangent)))
                return inner(*xs, rule=masking(inner, active, inputs, axes=axes)), None

            return reopen(eqn, args, body)[0]
        if eqn.primitive is loop_p:
            program = program_of(eqn)
            new, consts = masked(program, active, any(is_cotangent), axes)
            return program.flat_results(bind(new, program.operands(args).extended(consts)))
        args = [_guard(active, x) if _jax.is_traced(x) else x for x in args]
        if axes and needs_silencing(eqn, axes):
            outs = silenced(eqn, args, active, axes)
        else:
            outs = _jax.rebind(eqn, args)
        if is_transposed_rule(eqn) and any(is_cotangent):
            # A user's backward function may have made NaN of a zero cotangent. A further derivative
            # would multiply that NaN by zero, so the results themselves are zeroed.
            return [_guard(active, x, lambda x: _jax.zeros(jax.typeof(x))) for x in outs]
        return [_guard(active, x) for x in outs]

    return rule


def masked(
    program: Program, active: Flag, backward: bool = True, axes: frozenset = frozenset()
) -> Derived:
    """Applies `masking` to the step of `program`.

    `backward` says whether the program's backward variables count as cotangents, and `axes` is as
    for `masking`. Returns the new program and the values of the variables that it gains, of which
    the first is `active`.
    """
    aval = jax.typeof(active)

    # `active` becomes a variable, since the pass is kept for the compacted variants and so must not
    # close over an array.
    def change(program: Variant) -> Derived:
        cotangents = program.ins(program.backward if backward else ())

        def step(values: list[Array]) -> list[Array]:
            rule = masking(program.step, values[-1], cotangents, axes=axes)
            return [*program.apply(values[:-1], rule), values[-1]]

        variables = [*program.variables, LoopVar(Kind.CONST)]
        return program.retrace(step, variables, [*program.avals, aval])

    new, consts = program.transform("masking a custom rule", change, differentiates=True)
    return new, [active, *consts]
