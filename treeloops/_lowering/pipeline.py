"""The ordered list of passes that run once no transformation can follow.

The input is one *variant* of a program: its step for the whole batch of a `vmap`, or for a smaller
group of that batch's lanes. The output computes the same values, in the form that XLA runs best. A
derivative or a `vmap` would undo these rewrites, which is why they come last. To add a lowering
pass, add it to `PASSES`.
"""

from collections.abc import Callable

from .._ir.program import Variant
from .._jax import Array
from .convolutions import with_fast_convolutions
from .lanes_last import with_lanes_last
from .logs import with_logs_resolved
from .rounding import with_fixed_rounding

# Each pass returns the new program, and the values of the constants that it appended.
PASSES: tuple[Callable[[Variant], tuple[Variant, list[Array]]], ...] = (
    with_logs_resolved,
    with_fast_convolutions,
    with_lanes_last,
    with_fixed_rounding,
)


def lowered(program: Variant, runs: bool = True) -> tuple[Variant, list[Array]]:
    """Applies every lowering pass. Also returns the constants that the passes appended.

    Unless the program `runs`, it gets only the first pass, which decides what its variables need.
    """
    consts = []
    for lowering_pass in PASSES if runs else PASSES[:1]:
        program, more = lowering_pass(program)
        consts += more
    return program, consts
