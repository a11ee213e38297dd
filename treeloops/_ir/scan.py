"""A scan over flat lists of arrays, for the passes that need a treeloops loop of their own.

Such a pass cannot call the public `scan`, which belongs to a later layer. It cannot use `lax.scan`
either, since the passes that update large arrays in place do not look inside one. So this module
builds the program directly, and binds it.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import jax.tree_util as jtu

from .. import _jax
from .._jax import Array, Aval, types_of
from .origin import Origin
from .primitive import bind
from .program import Variant, trace_step
from .rows import put, take
from .signature import Operands
from .structure import Trips
from .variables import Kind, LoopVar, Role


def scan(
    origin: Origin,
    step: Callable[[list[Array], list[Array]], Sequence[Array]],
    carry: Sequence[Array],
    xs: Sequence[Array],
    ys: Sequence[Aval],
    length: int,
    reverse: bool = False,
) -> list[Array]:
    """Runs `step` for `length` steps, and returns the final carry followed by the stacked outputs.

    Args:
        origin: The settings of the new loop, such as its memory budget.
        step: Takes the carry and one row of each of `xs`. It returns one flat list: the new carry,
            and then one row of each output.
        carry: The initial carry.
        xs: The arrays to read one row of at each step.
        ys: The types of the stacked outputs, including their leading axis.
        length: The number of steps.
        reverse: Whether to go from the last row to the first.
    """
    # Every program starts with three variables: whether to go on, the steps taken, and the limit.
    counters = [jnp.array(True), jnp.int32(0), jnp.int32(length)]
    values = [*counters, *carry, *map(_jax.zeros, ys)]
    variables = [
        LoopVar(Kind.STATE, role=Role.GO),
        LoopVar(Kind.STATE, role=Role.COUNT),
        LoopVar(Kind.CONST, role=Role.LIMIT),
        *[LoopVar(Kind.STATE)] * len(carry),
        *[LoopVar(Kind.APPEND_ONLY)] * len(ys),
    ]

    def advance(values: list[Array]) -> list[Array]:
        (_, count, limit), rest, n = values[:3], values[3:], len(carry)
        index = length - 1 - count if reverse else count
        outs = step(rest[:n], jtu.tree_map(lambda x: take(x, index), list(xs)))
        # Each row is written once, into zeros, which the mode "fill" declares.
        tables = [put(table, index, y, "fill") for table, y in zip(rest[n:], outs[n:], strict=True)]
        return [count + 1 < limit, count + 1, limit, *outs[:n], *tables]

    graph, variables, consts = trace_step(advance, variables, types_of(values))
    outputs = tuple(range(len(counters), len(values)))
    program = Variant(graph, variables, outputs, length, Trips.FIXED, origin)
    return list(bind(program, Operands(values + consts)).finals.values())
