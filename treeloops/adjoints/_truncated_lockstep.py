"""Cuts the derivative of the early steps, in a truncated loop that runs in lockstep.

In *lockstep*, devices or the lanes of a named `vmap` communicate, so all these *members* take steps
until the last one is done. `TruncatedAdjoint` differentiates only each member's last steps, and the
steps before those are *early*. Members finish at different times, so their last steps do not
coincide and cannot be run as a loop of their own. `run_in_lockstep` therefore takes all steps
again, and *cuts* the early ones: it applies `stop_gradient` under a run-time flag.

A cut on the results of a step is not enough. The step's partial derivatives still multiply a zero
cotangent, and an infinite one gives NaN. So the operands of each operation are cut too, which
discards that NaN. The values that a member sends to the others are the exception: they keep their
derivative while any member is in its last steps.
"""

from collections.abc import Hashable, Mapping, Sequence

import jax
from jax import lax

from .. import _jax
from .._analysis.collectives import anywhere
from .._analysis.opaque import rule_may_communicate
from .._frontend.keys import on_key_data
from .._ir.access import is_read, is_write
from .._ir.program import Program
from .._ir.rows import select
from .._jax import Array, Eqn, Flag, Index, Var, aval_of, ops
from .._jax.graph import Env, Graph, Rule, is_in, operands, vars_in
from .._jax.permutations import permuted_axes
from .._rewrites.effects import without_effects


def cut_if(flag: Flag, x: Array) -> Array:
    """Returns `x`, with no derivative if `flag` is true."""
    if not _jax.is_inexact(x):
        return x
    cut = select(flag, lax.stop_gradient(x), x)
    return _jax.conform(cut, jax.typeof(x))


def _inexact(atoms: Sequence) -> list[Var]:
    """Returns the variables among `atoms` that can have a derivative."""
    return [var for var in vars_in(atoms) if _jax.is_inexact(aval_of(var))]


def _can_cut(flag: Flag, var: Var) -> bool:
    """Whether cutting `var` by `flag` keeps its type. What devices share must stay shared."""
    return _jax.varying(jax.typeof(flag)) <= _jax.varying(aval_of(var))


def _sending(graph: Graph) -> tuple[set[Var], set[Var]]:
    """Finds the values of a step that take part in communication.

    Returns two sets. The first has the results of collectives, and of custom rules that may hold
    one. The second has those results, and every value whose derivative flows into them.
    """
    received, sent = set(), set()
    for eqn in reversed(graph.eqns):
        outs = _inexact(eqn.outvars)
        if outs and (ops.named_axes(eqn) or permuted_axes([eqn]) or rule_may_communicate(eqn)):
            received.update(outs)
            sent.update(outs)
        if not (ops.is_stop_gradient(eqn) or sent.isdisjoint(outs)):
            sent.update(_inexact(eqn.invars))
    return received, sent


def _cutting(program: Program, is_early: Flag, all_early: Flag, carry_is_cut: Flag) -> Rule:
    """Returns a rule that evaluates the step of `program` with the operands of each equation cut.

    Args:
        program: The loop.
        is_early: Whether this member is in an early step. It cuts the values that stay in the
            member.
        all_early: Whether no member is in its last steps. It cuts the values that are sent, and
            those that devices share.
        carry_is_cut: Whether this member's carry came out of an early step.
    """
    graph = program.step
    received, sent = _sending(graph)
    # The values that depend on a constant of the loop or on something received, and so may have a
    # derivative even if the carry has none.
    not_only_carry = graph.dependents([*_inexact(program.ins(program.fixed)), *received])
    # The values whose sources have all been cut already, by `is_early` and by `all_early`. They
    # need no second cut by the same flag.
    cut_by_own, cut_by_all = set[Var](), set[Var]()

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        ins, outs = _inexact(eqn.invars), _inexact(eqn.outvars)
        # Reading or writing rows has finite derivatives, and a cut would copy the whole array.
        if not (ins and outs) or is_read(eqn) or is_write(eqn):
            return None
        is_sent = not sent.isdisjoint(outs)
        uses_own_flag = not is_sent and all(_can_cut(is_early, var) for var in ins)
        flag, already_cut = (is_early, cut_by_own) if uses_own_flag else (all_early, cut_by_all)
        to_cut = {var for var in ins if var not in already_cut and _can_cut(flag, var)}
        pairs = zip(eqn.invars, operands(eqn, env))
        args = [
            cut_if(flag, x) if is_in(atom, to_cut) and _jax.is_traced(x) else x for atom, x in pairs
        ]
        results = _jax.rebind(eqn, args)
        already_cut.update(outs)
        if is_sent and not_only_carry.isdisjoint(outs):
            # In forward mode, an infinite derivative would turn the zero tangent of a cut carry
            # into NaN, which must not be sent to the other members.
            pairs = zip(eqn.outvars, results)
            return [cut_if(carry_is_cut, x) if _can_cut(carry_is_cut, v) else x for v, x in pairs]
        return results

    return rule


def run_in_lockstep(
    early: Index,
    member_count_index: int,
    axes: Sequence[Hashable],
    program: Program,
    values: list[Array],
) -> Mapping[int, Array]:
    """Runs `program` from `values`, with no derivative through this member's early steps.

    Args:
        early: The number of early steps in this member.
        own_count: The index of the variable that counts this member's steps. The variable before it
            says whether the member is active.
        axes: The named axes along which the members lie.
        program: The loop. It has already run once for its value, so its effects are dropped here.
        values: The first value of each variable.

    Returns:
        The final value of each output, by variable index.
    """
    silent = without_effects(program).unmasked()

    def step(xs: list[Array]) -> list[Array]:
        active, taken = xs[member_count_index - 1], xs[member_count_index]
        is_early = active & (taken < early)
        all_early = ~anywhere(active & ~is_early, axes)
        rule = _cutting(silent, is_early, all_early, (0 < taken) & (taken <= early))
        outs = silent.apply(xs, rule)
        return [cut_if(is_early, x) if i in silent.moving else x for i, x in enumerate(outs)]

    new, consts = silent.retrace(step)
    return on_key_data(new, values + consts)
