"""Finding, or switching off, the taped prefix of a loop.

The *first pass* of a gradient runs the loop forward and takes checkpoints, from which the backward
pass replays steps to recover their *residuals*, the values that their derivatives need. The first
pass may also store the residuals of its first few steps, the *taped prefix*, so that those steps
need no replay. In the backward pass, a *residual marker* on each residual says where the prefix
holds it. The prefix is only a shortcut, so a transformation may drop it.
"""

from typing import NamedTuple

from .._ir.program import Program
from .._ir.residual_marker import residual_marker_p
from .._ir.variables import Role
from .._jax import Var
from .._jax.graph import vars_in


def prefix_variables(program: Program) -> list[int]:
    """Returns the variables in which a first pass stores the taped prefix and its length."""
    return program.where(lambda x: x.role is Role.PREFIX and not x.fixed)


def without_prefix(program: Program) -> Program:
    """Returns a first pass that leaves its taped prefix empty, so that every step is replayed.

    The prefix was sized for the program as it was. The lanes of a `vmap`, or the tangents of a
    `jvp`, would multiply that size.
    """
    prefix = prefix_variables(program)
    if not prefix:
        return program
    # As constants, the variables keep their first values, which say that no row is filled.
    variables = [x.as_const() if i in prefix else x for i, x in enumerate(program.variables)]
    emptied = lambda variant: (variant.rewrite(variant.apply, variables), [])
    # The variants for smaller batches never fill a prefix, so they need no change.
    return program.transform("the taped prefix", emptied, compacted=lambda x: (x, []))[0]


class TapedPrefix(NamedTuple):
    """Where the step of a backward pass finds the taped prefix."""

    # The marked residuals that the backward variables need.
    residuals: list[Var]
    # For each residual, the input of the step that holds its values, with one row for each step.
    stacks: list[Var]
    # The input of the step that holds the number of rows that the first pass filled.
    filled: Var


def find_prefix(program: Program) -> TapedPrefix | None:
    """Returns the taped prefix of a backward pass, or `None` if there is no usable prefix.

    The prefix is usable only if a step can be reversed from the marked residuals, the constants and
    the counters alone. If a rule has dropped a marker that is needed, the step has to be replayed.
    """
    graph = program.step
    # Maps each marked residual to the marker's other operands: its stack, and the rows filled.
    markers = {
        eqn.outvars[0]: eqn.invars[1:] for eqn in graph.eqns if eqn.primitive is residual_marker_p
    }
    available = program.ins([*program.fixed, program.go, program.count, *program.backward])
    outs = [program.outs[i] for i in program.backward]
    used = graph.needed(outs, markers, effects=True)[1]
    residuals = [var for var in markers if var in used]
    if not residuals or used.intersection(graph.invars).difference(available):
        return None
    stacks = vars_in(markers[var][0] for var in residuals)
    (filled,) = vars_in(markers[residuals[0]][1:])
    return TapedPrefix(residuals, stacks, filled)
