"""The `vmap` rule: running many lanes of a loop together, each as if it ran alone.

A *lane* is one element of the batch. The rule takes a loop's program and its batched operands, and
binds one program whose step serves all lanes. That step runs until the last lane stops, so it also
runs in lanes that have finished, and those need inputs that are known to be valid:

- A finished lane repeats its first step, from *spare* variables that hold its first state
  (`batched_step.py`).
- If the step overwrites rows of a *table*, a large array that is accessed a few rows at a time, a
  finished lane repeats its last step instead (`reexecution.py`).
- A lane that never starts has no valid step of its own. It *borrows* the operands of a *donor*, the
  first lane that does start. Tables that are too costly to copy are read from the donor at each
  step (`donor_reads.py`).

`compaction.py` then adds the recipe for smaller batches, with which the engine can leave finished
lanes out.
"""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._analysis.liveness import reach
from .._analysis.small_steps import stays_small
from .._ir.primitive import bind, loop_p
from .._ir.program import Program
from .._ir.rows import select, take, to_front
from .._ir.signature import Checkpoints, Operands, Results
from .._ir.structure import Trips
from .._ir.variables import Flow
from .._jax import Array, Axis, Dim, Flag, Index, ops, types_of
from .._jax.graph import is_plain
from .._memory.cost_model import CostModel
from .._memory.sizes import num_bytes
from .._rewrites.taped_prefix import without_prefix
from .batched_step import Batch, fed, idles, write_only_tables
from .compaction import splits, with_compaction
from .donor_reads import donor_read_tables
from .reexecution import Reexecution


def _lane(x: Array, index: Index, model: CostModel) -> Array:
    """Returns lane `index` of `x`, whose batch axis comes first."""
    row = take(x, index)
    if num_bytes(types_of([x])) < model.in_place.least_batch_bytes:
        return row
    # The condition always holds. The conditional keeps XLA from fusing this read, so that `x` can
    # be overwritten in place.
    return lax.cond(index >= 0, take, lambda *_: _jax.zeros(jax.typeof(row)), x, index)


def _borrow(
    program: Program, values: list[Array], borrowed: Collection[int], started: Flag
) -> list[Array]:
    """Returns `values`, with the donor's values in each lane that has not `started`.

    Only the variables `borrowed` change. No derivative flows back to the donor.
    """
    donor = lax.argmax(started, 0, jnp.int32)
    values = list(values)
    for i in borrowed:
        donated = _lane(lax.stop_gradient(values[i]), donor, program.origin.model)
        values[i] = select(started, values[i], donated[None])
    return values


def batch_rule(
    axis: Axis, args: Sequence[Array], dims: Sequence[Dim], *, program: Program, **params: object
) -> tuple[list[Array], list[Dim]]:
    """Binds the batched loop, and returns its results and the batch axis of each."""
    # Every lane runs the same loop if no operand is batched and the step does not name the axis.
    if all(dim is None for dim in dims) and axis.name not in ops.named_axes(program.step.jaxpr):
        outs = loop_p.bind(*args, program=program, **params)
        return outs, [None] * len(outs)

    # Stage 1: sort the operands by variable, and move each batch axis to the front. The taped
    # prefix (the first steps' residuals) was sized without these lanes, so it is dropped.
    program = without_prefix(program)
    operands, operand_dims, go = program.operands(args), program.operands(dims), program.go
    stack_dims = operand_dims.checkpoints.stacks if operand_dims.checkpoints else {}
    if operand_dims.checkpoints and operand_dims.checkpoints.schedule is not None:
        # The lanes step together, so they cannot each follow a checkpoint schedule of their own.
        # The checkpoints only spare a forward pass, and so can be dropped.
        program, stack_dims = program.replace(restores=None), {}
    mapped = {i for i, dim in enumerate(operand_dims.initial) if dim is not None}
    own_values = [
        x if d is None else to_front(axis, x, d, args)
        for x, d in zip(operands.initial, operand_dims.initial)
    ]

    # Stage 2: give valid operands to the lanes that never start. There can be such lanes only if
    # the first value of the `GO` counter has a batch axis.
    starts, started, borrowed, donor_read = own_values, None, set(), set()
    reexecution = None if go not in mapped or idles(program) else Reexecution.of(program)
    if go in mapped and axis.size != 0:
        # Any further axes of `GO` are those of inner `vmap`s.
        started = jnp.any(own_values[go], axis=tuple(range(1, own_values[go].ndim)))
        # Any value is valid for a tangent, a cotangent, or a table that the step never reads.
        borrowed = mapped.intersection(program.where(lambda x: x.flow is Flow.PRIMAL))
        borrowed -= write_only_tables(program)
        donor_read = donor_read_tables(program, borrowed, fed(program, reexecution), axis.size)
        borrowed -= donor_read
        starts = _borrow(program, own_values, sorted(borrowed), started)
    # A lane that never starts keeps its own counters, and so counts as finished.
    initial = [own_values[i] if i in program.counters else x for i, x in enumerate(starts)]

    # Stage 3: find the variables that need a batch axis, and batch the step. A variable needs the
    # axis if a step gives it one. Each round traces the step with the axis on the variables
    # `batched`. Every round but the last adds to that finite set, so this loop ends.
    batched = mapped | {i for i, dim in stack_dims.items() if dim is not None}
    if axis.explicit_mesh_axis and idles(program):
        # Some of JAX's rules lose the sharding of the axis if only some operands have that axis. A
        # solver's state ends up with it anyway.
        batched = reach(program, batched, lambda _: True)
    # `lane_program` stays as it is, whereas `program` may gain an undo log. `shared` will hold the
    # variables that get the axis although all lanes agree on their values.
    lane_program, n, shared = program, len(program.variables), set()
    with_batch_axis = lambda i, x: x if i in mapped else to_front(axis, x, None, args)
    while True:
        spare = {}
        # A variable, and the variable in which a user's inverse recovers it, must have one type.
        batched.update(*(pair for pair in program.earlier.items() if batched.intersection(pair)))
        if batched.intersection(program.earlier) and batched.intersection(program.backward):
            # The gradient that an inverse gives is checked lane by lane, so each lane needs its own
            # cotangents.
            batched.update(program.backward)
        if go in batched:
            # The lanes may stop at different steps. So every variable that changes needs the axis,
            # and finished lanes need spare variables. Masked re-execution also needs an undo log,
            # whose variables are added only once.
            if go not in mapped and program is lane_program and not idles(program):
                reexecution = Reexecution.of(program)
            if reexecution and program is lane_program:
                program = reexecution.with_log.program
                initial, n = initial + reexecution.with_log.blank(), len(program.variables)
            batched |= {program.limit, *program.moving}
            spare = {i: lax.stop_gradient(starts[i]) for i in fed(program, reexecution)}
        # The operands are the program's variables, and then the spare ones. Under masked
        # re-execution a spare variable follows its lane, and so always has the axis.
        values = [with_batch_axis(i, x) if i in batched else x for i, x in enumerate(initial)]
        values += [with_batch_axis(i, x) if reexecution else x for i, x in spare.items()]
        with_axis = batched.union(j for j, i in enumerate(spare, n) if reexecution or i in mapped)
        settings = (
            frozenset(with_axis),
            tuple(spare),
            reexecution,
            idles(program),
            frozenset(donor_read),
        )
        batch = Batch(axis.name, axis.size, axis.spmd_name, *settings)
        (new, consts), reached = batch.over_lanes(program, types_of(values))
        if not reached <= batched:
            # `reach` adds at once what plain operations pass on, which saves traces.
            batched = reach(program, batched | reached, is_plain)
        elif go not in batched and splits(axis, program, new, batched):
            # To run in groups, each lane needs its own copy even of what the lanes agree on.
            shared, batched = set(program.moving) - batched, batched | {go}
        else:
            break

    # Stage 4: bind the batched program, with its recipe for smaller batches. In a stack of
    # checkpoints, the batch axis comes second, after the slots.
    checkpoints = operands.checkpoints and operands.checkpoints.updated(
        {
            i: jnp.moveaxis(to_front(axis, operands.checkpoints.stacks[i], dim, args), 0, 1)
            for i, dim in stack_dims.items()
            if i in batched and (dim != 1 or axis.explicit_mesh_axis)
        }
    )
    # `FIXED` promises `max_steps` steps in every lane, which is not sure once `GO` is batched.
    trips = Trips.COUNTED if program.trips is Trips.FIXED and go in batched else program.trips
    new = new.replace(trips=trips)
    if new.primal_lanes != program.primal_lanes:
        new = new.replace(is_small=stays_small(new))
    results = bind(
        with_compaction(axis, lane_program, batch, new), Operands(values + consts, checkpoints)
    )
    # All lanes agree on the `shared` variables, so the first lane's values serve for all.
    results = results.updated(Results({i: x[0] for i, x in results.finals.items() if i in shared}))

    # Stage 5: a lane that never started returns its own operands, in place of what it borrowed.
    if started is not None:
        # The tables of masked re-execution are put back too. An undo log has no derivative, so
        # re-execution restores a row's derivative only in a lane that has taken a real step.
        put_back = borrowed.union(reexecution.tables if reexecution else ()) - donor_read
        changed = ((i, x) for i, x in results.finals.items() if i in put_back)
        finals = {i: select(started, x, with_batch_axis(i, own_values[i])) for i, x in changed}
        results = results.updated(Results(finals))

    # Stage 6: report where each result has its batch axis. The schedule has none.
    dims_of = lambda dim, which: {i: dim if i in which else None for i in range(n)}
    out_dims: Results[Dim] = Results(
        dims_of(0, batched - shared), Checkpoints(dims_of(1, batched), None)
    )
    return program.flat_results(results), program.flat_results(out_dims)
