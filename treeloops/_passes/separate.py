"""Telling the known part of a step from the part that is linear in some unknown variables."""

import functools
from collections.abc import Collection, Iterable

from .. import _jax
from .._ir.program import Derived, Program
from .._jax import ops
from .._jax.graph import is_in, is_plain, vars_in
from .effects import without_effects
from .liveness import pruned, reach


def separate(program: Program, unknown: Iterable[int]) -> tuple[Program, set[int]]:
    """A step whose equations keep the two apart, and all the variables that `unknown` reach."""
    unknown = reach(program, unknown, is_plain)
    # A call mixes its known and unknown results until JAX has split it, and how it is split
    # depends on what is unknown. So repeat until no further variable turns out to be.
    while True:
        mask = [i in unknown for i in range(len(program.variables))]
        new = program
        if not program.separated:
            step = lambda *values: program.apply(values)
            new = program.rewrite(functools.partial(_jax.call_separated, step, unknown=mask))
        late = new.step.dependents(new.ins(unknown))
        reached = {i for i, out in enumerate(new.outs) if is_in(out, late)}
        if reached <= unknown:
            break
        unknown |= reached

    def alike(narrow: Program) -> Derived | None:
        narrow, own = separate(narrow, unknown)
        return (narrow, []) if own == unknown else None

    return new.also_narrow(program, alike), set(unknown)


def known_part(program: Program, unknown: Collection[int]) -> tuple[Program, list[int]]:
    """A separated program without its unknown variables, and the variables that it keeps."""
    known = [i for i in range(len(program.variables)) if i not in unknown]
    late = program.step.dependents(program.ins(unknown))
    effects = filter(ops.has_effects, program.step.eqns)
    if any(not late.isdisjoint(vars_in(eqn.invars)) for eqn in effects):
        # An effect on a tangent cannot run before the tangent is known.
        program = without_effects(program)
    return pruned(program, known)
