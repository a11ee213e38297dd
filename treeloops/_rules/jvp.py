"""Forward mode: the derivative of a program is a program on its variables and their tangents.

The rule takes a loop's operands and their tangents, and binds one loop whose step is the `jvp` of
the old step. A variable is *perturbed* if a nonzero tangent can reach it. Only perturbed variables
get a tangent, so a constant costs nothing, and an unused infinite derivative is never multiplied by
zero.
"""

from collections.abc import Mapping, Sequence
from typing import cast

import jax

from .. import _jax
from .._analysis.liveness import reach
from .._batching.mixing import checked_for_mixing
from .._ir.primitive import bind
from .._ir.program import AgreeingPass, Derived, Program, Variant
from .._ir.signature import Operands, Results
from .._jax import Array, Eqn, Tangent, aval_of, ops
from .._jax.graph import is_plain
from .._rewrites.prune import pruned
from .._rewrites.taped_prefix import without_prefix


def _passes_tangents(eqn: Eqn) -> bool:
    """Whether a nonzero tangent of any operand of `eqn` is sure to give its result one."""
    return is_plain(eqn) and _jax.is_inexact(aval_of(eqn.outvars[0])) and not ops.is_flat(eqn)


def _with_tangents(program: Variant, perturbed: list[int]) -> tuple[Derived, set[int]]:
    """Differentiates the step once, with tangents for the variables `perturbed`.

    Returns:
        The new program with the values of its new constants, and the variables whose tangents may
        be nonzero after a step. The program's variables are the old ones, the tangents and the
        constants, in that order. It is usable only if the step reached no variable outside
        `perturbed`.
    """
    n = len(program.variables)
    inexact = [i for i in program.moving if _jax.is_inexact(program.avals[i])]
    # The output tangents of the other inexact variables are traced too, to see whether they are
    # zero.
    probed = sorted(set(inexact).difference(perturbed))
    order = perturbed + probed

    def step(values: list[Array]) -> list[Array]:
        def primal(*inputs: Array) -> tuple[list[Array], list[Array]]:
            args = values[:n]
            for i, x in zip(perturbed, inputs):
                args[i] = x
            outs = program.apply(args)
            return [outs[i] for i in order], outs

        inputs = [values[i] for i in perturbed]
        tangents = values[n : n + len(perturbed)]
        _, tangents, outs = jax.jvp(primal, inputs, tangents, has_aux=True)
        return [*outs, *tangents]

    new, consts = program.replace(separated=False).retrace(
        step,
        [*program.variables, *(program.variables[i].tangent() for i in order)],
        [*program.avals, *(program.avals[i].to_tangent_aval() for i in order)],
        **program.following([*range(n), *order]),
    )
    # The test is "is not the constant zero", and not "depends on a tangent", since a user's rule
    # may return a nonzero tangent that depends on no other.
    reached = {i for j, i in enumerate(order) if not new.step.is_zero(new.outs[n + j])}
    if reached.isdisjoint(probed):
        zero_tangents = range(n + len(perturbed), n + len(order))
        new, _ = pruned(new, (i for i in range(len(new.variables)) if i not in zero_tangents))
    return (new, consts), reached


def _differentiated(program: Variant, perturbed: frozenset[int]) -> tuple[Derived, frozenset[int]]:
    """Adds tangents for `perturbed`, and for every variable that those tangents reach.

    Returns the new program with the values of its new constants, and all the perturbed variables.
    """
    # A variable that starts with no tangent may get one from another variable, a step later. Every
    # variable in `perturbed` needs a tangent, and each round but the last adds to that finite set,
    # so this loop ends. `reach` adds at once what plain operations pass on, which saves a trace for
    # each link of a chain of variables.
    while True:
        derived, reached = _with_tangents(program, sorted(perturbed))
        if reached <= perturbed:
            return derived, perturbed
        perturbed = frozenset(reach(program, reached | perturbed, _passes_tangents))


def jvp_rule(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, program: Program, **_: object
) -> tuple[list[Array], list[Tangent]]:
    """Returns the results of the loop and their tangents, both from one differentiated loop."""
    # The taped prefix (the first steps' residuals) was sized without tangents, so it is dropped.
    program = without_prefix(program)
    operands, operand_tangents = program.operands(primals), program.operands(tangents)
    seeds = (i for i, tangent in enumerate(operand_tangents.initial) if not _jax.is_zero(tangent))
    differentiate = AgreeingPass(_differentiated, seeds)
    new, consts = program.transform("its derivative", differentiate, differentiates=True)
    new, perturbed = checked_for_mixing(new, program), sorted(differentiate.found)
    # Maps each perturbed variable to the index of its tangent in the new program.
    tangent_index = {i: j for j, i in enumerate(perturbed, len(program.variables))}

    checkpoints = operands.checkpoints
    if checkpoints and operand_tangents.checkpoints:
        stacks = operand_tangents.checkpoints.renumbered(tangent_index).stacks
        if any(map(_jax.is_zero, stacks.values())):
            # The pass that made the checkpoints did not see some tangent, so only the checkpoints
            # of the primal variables can be used.
            new = new.replace(
                restores=new.restores and new.restores.without(tangent_index.values())
            )
        else:
            checkpoints = checkpoints.updated(cast(Mapping[int, Array], stacks))
    initial = [
        *operands.initial,
        *(_jax.instantiate(operand_tangents.initial[i]) for i in perturbed),
        *consts,
    ]
    results = bind(new, Operands(initial, checkpoints))

    # The old variables keep their indices. A result that is not perturbed gets a symbolic zero.
    outs = program.flat_results(results)
    zeros: Results[Tangent] = program.results(map(_jax.zero_tangent, outs))
    nonzero = cast(Results[Tangent], results.renumbered({j: i for i, j in tangent_index.items()}))
    return outs, program.flat_results(zeros.updated(nonzero))
