"""Removing the loop variables that no result needs.

A program repeats one step over a list of arrays, its *loop variables*, which are named here by
their positions. Derivative rules create variables and outputs that often turn out to be unused.
These passes take a program and the variables that are wanted, the *roots*, and return a program
that computes only those and what they depend on.
"""

from collections.abc import Iterable

from .. import _jax
from .._analysis.liveness import reach
from .._ir.program import AgreeingPass, Derived, Program, Variant
from .._jax.graph import Graph, is_plain


def computing_only(program: Variant, roots: Iterable[int]) -> Variant:
    """Returns a program in which the variables that `roots` do not need keep their first values.

    No variable is removed, so the positions stay the same. Unlike `_analysis.liveness.live`, this
    pass sees which operands each result of an inner loop needs.
    """
    kept = set(pruned(program, roots)[1])
    step = lambda xs: [x if i in kept else xs[i] for i, x in enumerate(program.apply(xs))]
    return program.rewrite(step)


def _pruned_variant(program: Variant, roots: frozenset[int]) -> tuple[Derived, list[int]]:
    """Prunes one variant of the step. Also returns the old positions of the variables that stay."""
    kept = reach(program, [*program.counters, *roots], is_plain, upstream=True)
    # `kept` holds only variables that are needed. Only JAX knows which operands each result of a
    # call needs. Each of its answers may add variables, whose updates then need more. The set only
    # grows, so this loop ends.
    while True:
        # A variable that stays keeps the variable in which an inverse takes it back a step.
        kept.update(j for i, j in program.earlier.items() if i in kept)
        inputs = [i in kept for i in range(len(program.variables))]
        outputs = [inputs[i] for i in program.moving]
        jaxpr, used = _jax.prune(program.step.jaxpr, outputs, inputs)
        if used == inputs:
            break
        kept = {i for i, is_used in enumerate(used) if is_used}
    indices = sorted(kept)
    changes = program.following(indices)
    changes["variables"] = tuple(program.variables[i] for i in indices)
    return (program.with_step(Graph(jaxpr), **changes), []), indices


def pruned(program: Program, roots: Iterable[int]) -> tuple[Program, list[int]]:
    """Drops the variables that neither `roots` nor a side effect needs.

    Returns the new program, and the old position of each of its variables.
    """
    prune = AgreeingPass(_pruned_variant, roots)
    return program.transform("dropping unused variables", prune)[0], sorted(prune.found)
