"""The head of a loop: its first steps, which the first pass tapes beside taking checkpoints."""

from typing import NamedTuple

from .._ir.program import Program
from .._ir.taped import taped_p
from .._ir.variables import Role
from .._jax import Var
from .._jax.graph import vars_in


def head_variables(program: Program) -> list[int]:
    """Those that a first pass fills."""
    return program.where(lambda x: x.role is Role.HEAD and not x.fixed)


def without_head(program: Program) -> Program:
    """A first pass that leaves its head empty, and so has every step replayed.

    The head was sized for the program as it was. Lanes or tangents would multiply it.
    """
    heads = head_variables(program)
    if not heads:
        return program
    variables = [x.as_const() if i in heads else x for i, x in enumerate(program.variables)]
    # The program for a few lanes never fills a head.
    return program.rewrite(program.apply, variables).replace(narrowing=program.narrowing)


class Head(NamedTuple):
    """As a backward pass finds it."""

    residuals: list[Var]
    # The inputs of the step that hold the rows of each, and the number of rows that are filled.
    stacks: list[Var]
    filled: Var


def find_head(program: Program) -> Head | None:
    """`None` unless the backward variables need nothing of a step but what is on the head."""
    graph = program.step
    notes = {eqn.outvars[0]: eqn.invars[1:] for eqn in graph.eqns if eqn.primitive is taped_p}
    at_hand = program.ins([*program.fixed, program.go, program.count, *program.backward])
    outs = [program.outs[i] for i in program.backward]
    used = graph.needed(outs, notes, effects=True)[1]
    residuals = [var for var in notes if var in used]
    if not residuals or used.intersection(graph.invars).difference(at_hand):
        return None
    stacks = vars_in(notes[var][0] for var in residuals)
    (filled,) = vars_in(notes[residuals[0]][1:])
    return Head(residuals, stacks, filled)
