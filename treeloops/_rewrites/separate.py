"""Telling the known part of a step from the part that is linear in some unknown variables.

Reverse mode splits a differentiated loop in two. The *known* variables can be computed at once, and
the *unknown* variables are the tangents and whatever depends on them. One equation, such as a
`cond`, may have results of both kinds. `separate` takes a program and returns a *separated* one, in
which no equation does. `known_part` then extracts the loop over the known variables.
"""

import functools
from collections.abc import Collection, Iterable

from .. import _jax
from .._analysis.liveness import reach
from .._ir.program import AgreeingPass, Derived, Program, Variant
from .._jax import ops
from .._jax.graph import is_in, is_plain, vars_in
from .effects import without_effects
from .prune import pruned


def _separated(program: Variant, seeds: frozenset[int]) -> tuple[Derived, set[int]]:
    """Separates one variant of the step. Also returns the variables that depend on `seeds`."""
    unknown = reach(program, seeds, is_plain)
    # Every variable in `unknown` depends on the seeds. A call mixes its known and unknown results
    # until JAX has split the call, and the split depends on which variables are unknown. The
    # unknown set only grows, so this loop ends.
    while True:
        mask = [i in unknown for i in range(len(program.variables))]
        new = program
        if not program.separated:
            step = lambda *values: program.apply(values)
            new = program.rewrite(functools.partial(_jax.call_separated, step, unknown=mask))
        unknown_values = new.step.dependents(new.ins(unknown))
        reached = {i for i, out in enumerate(new.outs) if is_in(out, unknown_values)}
        if reached <= unknown:
            return (new, []), unknown
        unknown |= reached


def separate(program: Program, unknown: Iterable[int]) -> tuple[Program, set[int]]:
    """Rewrites the step so that no equation has both known and unknown results.

    Returns the new program, and all its unknown variables: those in `unknown`, and those that
    depend on them.
    """
    split = AgreeingPass(_separated, unknown)
    return program.transform("its derivative", split, differentiates=True)[0], set(split.found)


def known_part(program: Program, unknown: Collection[int]) -> tuple[Program, list[int]]:
    """Removes the `unknown` variables from a separated program.

    Returns the new program, and the old position of each of its variables.
    """
    known = [i for i in range(len(program.variables)) if i not in unknown]
    unknown_values = program.step.dependents(program.ins(unknown))
    effects = filter(ops.has_effects, program.step.eqns)
    if any(not unknown_values.isdisjoint(vars_in(eqn.invars)) for eqn in effects):
        # An effect on a tangent cannot run before the tangent is known.
        program = without_effects(program)
    return pruned(program, known)
