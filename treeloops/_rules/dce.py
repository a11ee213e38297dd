"""Dead code elimination: a loop drops its unused results, and the variables that fed only those.

The input is a loop's equation and a flag for each result. The output is the equation of a smaller
program. A result is the final value of a variable, a stack of one variable's checkpoints, or the
schedule that says which step each checkpoint holds.
"""

from collections.abc import Sequence

from .._ir.primitive import parameters, program_of
from .._ir.program import Program
from .._ir.signature import Checkpointed
from .._jax import Eqn, ops
from .._rewrites.prune import pruned


def with_program(eqn: Eqn, new: Program, kept: Sequence[int]) -> Eqn:
    """Returns the loop equation `eqn` with `new` as its program.

    `kept` gives, for each variable of `new`, its index in the old program. The results of `new`
    must be among those of the old program.
    """
    old = program_of(eqn)
    with eqn.ctx.manager:
        params = parameters(new)
    return eqn.replace(
        invars=new.flat_operands(old.operands(eqn.invars).pick(kept)),
        outvars=new.flat_results(old.results(eqn.outvars).pick(kept)),
        params=params,
        effects=new.step.jaxpr.effects,
    )


def dce_rule(used: Sequence[bool], eqn: Eqn) -> tuple[list[bool], Eqn | None]:
    """Returns which operands are still read, and the smaller equation if one is still needed."""
    program = program_of(eqn)
    if not any(used) and not ops.has_effects(eqn):
        return [False] * len(eqn.invars), None
    if all(used):
        return [True] * len(eqn.invars), eqn
    is_used = program.results(used)
    outputs = tuple(i for i in program.outputs if is_used.finals[i])
    saves, saved = None, ()
    if program.saves and is_used.checkpoints:
        saved = tuple(i for i in program.saves.variables if is_used.checkpoints.stacks[i])
        if saved or is_used.checkpoints.schedule:
            saves = Checkpointed(program.saves.plan, saved)
    with eqn.ctx.manager:
        new, kept = pruned(program.replace(outputs=outputs, saves=saves), outputs + saved)
    # Passing the operands' positions through the same selection shows which operands survive.
    read = set(new.flat_operands(program.operands(range(len(eqn.invars))).pick(kept)))
    return [i in read for i in range(len(eqn.invars))], with_program(eqn, new, kept)
