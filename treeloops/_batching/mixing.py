"""Finding the batching rules that may mix lanes, and so must be given the whole batch.

A *lane* is one element of a `vmap`'s batch. JAX's own rules treat each lane apart. A `custom_vmap`
rule, or the rule of a primitive that we do not know, may do anything with the batch: subtract its
mean, say. Running a few lanes at a time would change what such a rule sees.

So the functions here search a step for such rules, and drop the *compaction*, the recipe for
smaller batches, from a program that has one.
"""

from collections.abc import Iterable

from .._ir.program import Program
from .._jax import Eqn, ops
from .._jax.calls import hidden_eqns
from .._jax.graph import anywhere_in
from .._jax.source import is_unvmap_of_users

# A compaction gives, at this width, one lane with no batch axis. That program is only analysed, and
# never run.
UNBATCHED = 0


def _reason(eqn: Eqn) -> str:
    """Returns why batching `eqn` may mix lanes, or "" if it cannot."""
    if ops.is_custom_vmap(eqn) and not ops.has_lanewise_rule(eqn):
        return "a `custom_vmap` rule may mix them"
    if ops.is_unvmap(eqn) and is_unvmap_of_users(eqn):
        return f"`{ops.name(eqn)}` mixes them"
    if ops.calls_kernel(eqn) or ops.is_unvmap(eqn) or ops.is_equinox_marker(eqn):
        return ""
    if ops.is_only_transposable(eqn):
        # The equation stands for a user's backward function, which is searched after transposition.
        return ""
    if ops.is_known(eqn) or (ops.inner_jaxprs(eqn) and ops.batches_its_function(eqn)):
        return mixing_reason(e for jaxpr in ops.inner_jaxprs(eqn) for e in jaxpr.eqns)
    if ops.batches_its_function(eqn) and (inner := hidden_eqns(eqn)) is not None:
        return mixing_reason(inner)
    return f"the batching rule of `{ops.name(eqn)}` may mix them"


def mixing_reason(eqns: Iterable[Eqn]) -> str:
    """Returns why a `vmap` of `eqns` may make one lane depend on the others, or "" if it cannot.

    Derivative rules are not searched. `checked_for_mixing` searches those once they have run.
    """
    return next(filter(None, map(_reason, eqns)), "")


def together_if_mixed(program: Program) -> Program:
    """Drops the compaction of `program` if batching the step of one lane may mix the lanes."""
    if program.compaction is None or program.compaction.widths is None:
        return program
    # A program that is to run one lane at a time needs that variant anyway, so using it saves a
    # trace. It serves only if no batch axis is left in it.
    lane = program.compacted(1) if program.compaction.widths.group == 1 else ""
    if isinstance(lane, str) or lane.lanes:
        lane = program.compacted(UNBATCHED)
    why = lane if isinstance(lane, str) else mixing_reason(lane.step.eqns)
    return program.replace(compaction=None, why_together=why) if why else program


def checked_for_mixing(derivative: Program, source: Program) -> Program:
    """Returns `derivative`, without its compaction if a derivative rule may mix the lanes.

    `derivative` is what differentiating or transposing `source` gave. A user's derivative rule may
    use a `custom_vmap` that its function does not. In the batched step that `custom_vmap` has left
    no trace, but in the step of one lane it is still an equation.
    """
    has_rules = (anywhere_in(eqn, ops.may_have_users_rule) for eqn in source.step.eqns)
    if source.compaction and any(has_rules):
        return together_if_mixed(derivative)
    return derivative
