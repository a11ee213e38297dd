"""Runs a loop in Python under `jax.disable_jit`, so that its body sees concrete values.

A `Loop` goes in, and the `LoopResult` that comes out matches the compiled loop's: the carry is
checked and promoted in the same way, the outputs are padded to `max_steps` rows, and the errors of
Buffers wait until the end.
"""

from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp

from .. import _jax
from .._arguments.checks import predicate
from .._ir.errors import Failure
from .._jax import types_of
from .buffers import as_if_traced, overflows
from .carry import Carry, split_output
from .loop import Loop, LoopResult


def run_in_python(loop: Loop) -> LoopResult | None:
    """Runs `loop` step by step, or returns `None` if the loop has to be traced after all.

    That happens if the condition's result is a tracer, as under `vmap`, or if a loop that collects
    outputs takes no step.
    """
    with as_if_traced() as failures:
        return _run(loop, failures)


def _run(loop: Loop, failures: Sequence[Failure]) -> LoopResult | None:
    """Does the work of `run_in_python`. Buffers append their errors to `failures` as it runs."""
    settings, chunk = loop._settings, loop._chunk
    limit = loop.max_steps if chunk is None else int(chunk.limit)
    carry, rows, output = Carry(loop.init), [], None
    while True:
        tree = carry.build(carry.arrays)
        holds = jnp.array(True) if loop.cond_fun is None else predicate(loop.cond_fun(tree))
        if _jax.is_traced(holds):
            return None
        # An error stops a loop that has no step limit, which might otherwise wait for ever on a
        # failed Buffer.
        if not holds or len(rows) == limit or (failures and limit is None):
            break
        index = cast(int, limit) - 1 - len(rows) if loop.reverse else len(rows)
        new, y = loop.step(tree, jnp.int32(index))
        # Tracing would make changed scalars dynamic and promote weak types. Do the same here.
        carry.make_dynamic(carry.flatten(new)[1])
        arrays = carry.flatten(new)[0]
        carry.settle(types_of(arrays))
        carry = Carry(carry.build(list(map(_jax.conform, arrays, types_of(carry.arrays)))))
        row, output = split_output(y)
        rows.append(row)
        if settings.progress is not None and chunk is None:
            settings.progress.update(jnp.int32(len(rows)), new)

    ys = None
    if settings.collects:
        if output is None:
            # Only tracing can tell the shapes of what no step has made.
            return None
        blanks = [list(map(_jax.zeros, types_of(rows[0])))] * (
            cast(int, loop.max_steps) - len(rows)
        )
        ys = output.fill(map(jnp.stack, zip(*(rows + blanks)[:: -1 if loop.reverse else 1])))
    # Only the carry knows the path of a Buffer that overflowed, so its errors come first.
    failures = (*overflows("carry", tree), *failures)
    return LoopResult(tree, ys, jnp.int32(len(rows)), holds, failures)
