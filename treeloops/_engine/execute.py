"""The entry to the engine: the JAX function that the loop primitive lowers to.

`execute` takes a program and the primitive's flat operands, and returns its flat results. It
applies the lowering passes, and chooses how to run the program: forward only, forward with
checkpoints, or forward and then backward. A batched program may also be *regrouped*, which runs its
last few lanes in small groups so that finished lanes cost nothing.

A *read log* holds the rows that the forward pass read from a large array. It may have run out of
room, which is known only at run time, so a backward pass that has one is compiled twice.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._in_place.read_log import reading_the_log
from .._ir.primitive import result_types
from .._ir.program import Program
from .._ir.signature import Checkpoints, Results
from .._jax import Array, Flag
from .._jax.manual_axes import with_axes
from .._lowering.lanes_last import as_given, stored
from .._lowering.pipeline import lowered
from .both_ways import run_both_ways
from .forward import run_plain
from .groups.run import Regrouped
from .strategies.choose import checkpointing


def execute(program: Program, args: Sequence[Array], one_device: bool) -> list[Array]:
    """Runs `program` on the operands `args`, and returns its results.

    `one_device` says that the compiler shards nothing. Only then are lanes regrouped, since
    regrouping could otherwise move them between devices.
    """
    if (logged := reading_the_log(program)) is None:
        return _execute(program, args, one_device)
    from_log, full_flags = logged
    full = functools.reduce(jnp.logical_or, (jnp.any(args[i]) for i in full_flags))
    # Each device chooses for itself whether to use the read log. Both passes give the same results,
    # of the same types, so the flag need not be typed as varying.
    full = with_axes(full, frozenset())

    def once(chosen: Program, carry: tuple[Flag, list[Array]]) -> tuple[Flag, list[Array]]:
        # The barrier ties the operands to the carry. Otherwise XLA would hoist the work out of the
        # loop, and so do it even for the pass that is not chosen.
        _, operands = lax.optimization_barrier((carry[0], args))
        return ~carry[0], _execute(chosen, operands, one_device)

    # Each pass is a loop of at most one round, and exactly one of the two runs. In a conditional,
    # XLA would copy the large array's cotangent at each step.
    outs = list(map(_jax.zeros, result_types(program)))
    for when, chosen in ((full, program), (~full, from_log)):
        outs = lax.while_loop(lambda x: x[0], functools.partial(once, chosen), (when, outs))[1]
    return outs


def _execute(program: Program, args: Sequence[Array], one_device: bool) -> list[Array]:
    """Runs `program` as it is, with no choice left to make about a read log."""
    operands = program.operands(args)
    values = list(map(_jax.conform, operands.initial, program.avals))
    regrouped, consts = (one_device and Regrouped.of(program)) or (None, [])
    program, consts = (regrouped.whole_batch, consts) if regrouped else lowered(program.unmasked())
    values = [stored(program, i, x) for i, x in enumerate(values)] + consts
    saved = restored = None
    if (layout := program.restores) and operands.checkpoints:
        stacks = {i: stored(program, i, x) for i, x in operands.checkpoints.stacks.items()}
        given = operands.checkpoints.updated(stacks)
        restored = checkpointing(layout.plan).restore(program, layout.variables, given)
    if program.has_backward and regrouped:
        finals = regrouped.both_ways(values, restored)
    elif program.has_backward:
        finals = run_both_ways(program, values, restored and restored.without_groups())
    elif regrouped:
        finals, saved = regrouped.forward(values)
    elif layout := program.saves:
        finals, saved = checkpointing(layout.plan).forward(
            program, values, program.outputs, layout.variables
        )
    else:
        finals = run_plain(program, values, program.outputs)
    checkpoints = None
    if saved:
        # A backward pass by an inverse starts from the last state, which joins the checkpoints.
        saved = checkpointing(saved.plan).ending_at(saved, [finals[i] for i in saved.variables])
        stacks = {i: as_given(program, i, x) for i, x in zip(saved.variables, saved.store.stacks)}
        checkpoints = Checkpoints(stacks, saved.schedule.pack())
    finals = {i: as_given(program, i, finals[i]) for i in program.outputs}
    return program.flat_results(Results(finals, checkpoints))
