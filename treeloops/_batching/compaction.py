"""Batch compaction: giving a batched program a recipe for smaller batches, and choosing their size.

A *lane* is one element of a `vmap`'s batch. A batched program runs all its lanes at every step,
even if most have finished. `with_compaction` takes such a program and attaches a `Compaction`,
which builds the same program for any number of lanes, its *width*. Such a program is a *compacted
variant*, and the engine uses one to run the last few lanes in *groups*.

Under nested `vmap`s, the lanes of every `vmap` that can be regrouped form one list. Where lanes
cannot be regrouped, the program records the reason, which `explain` prints.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import cast

import jax

from .. import _jax
from .._analysis.chains import chained, tables_read
from .._analysis.opaque import rule_may_communicate
from .._analysis.step_time import seconds
from .._ir.compaction import Compaction
from .._ir.primitive import loop_p, program_of
from .._ir.program import Derived, Program, aligned, derived_compaction, scalar_types
from .._ir.residual_marker import residual_marker_p, without_marker
from .._ir.structure import Trips
from .._ir.variables import Flow, LoopVar
from .._jax import Aval, Axis, Eqn, ops
from .._jax.graph import anywhere_in, vars_in
from .._jax.permutations import permuted_axes
from .._memory.sizes import num_bytes
from .._memory.widths import Load, Widths, choose_widths
from .batched_step import Batch
from .donor_reads import is_donor_read
from .mixing import UNBATCHED, mixing_reason, together_if_mixed

# The name of the `vmap` axis of a group. The loops inside a group keep the group's width.
_GROUP = object()


def obstacle(axis: Axis, program: Program) -> str:
    """Returns why the lanes of this `vmap` have to stay together, or "" if they need not."""
    if ops.named_axes(program.step.jaxpr) or permuted_axes(program.step.eqns):
        return "the step uses a named axis"
    if ops.is_named(axis) and any(map(rule_may_communicate, program.step.eqns)):
        return "a custom derivative may use the named axis"
    if axis.explicit_mesh_axis or axis.spmd_name or any(map(_jax.is_sharded, program.avals)):
        return "they are sharded"
    if not all(isinstance(n, int) for a in program.avals for n in (axis.size, *a.shape)):
        return "a size is symbolic"
    if any(aval.memory_space != jax.memory.Space.Device for aval in program.avals):
        return "an array is in host memory"
    if program.origin.budget.offload:
        return "the checkpoints are in host memory"
    if any(anywhere_in(eqn, ops.draws_for_the_batch) for eqn in program.step.eqns):
        return "the numbers of an `rbg` key depend on the batch"
    return mixing_reason(program.step.eqns)


def _is_uneven(eqn: Eqn) -> bool:
    """Whether `eqn` is a loop whose lanes may stop at different steps, and could be regrouped."""
    return eqn.primitive is loop_p and program_of(eqn).compaction is not None


def _uneven_inner(eqns: Iterable[Eqn]) -> float | None:
    """Returns `Load.uneven_inner` for a batched step with the equations `eqns`."""

    def of(eqn: Eqn) -> float | None:
        if _is_uneven(eqn):
            return cast(Compaction, program_of(eqn).compaction).alone
        return _uneven_inner(e for jaxpr in ops.inner_jaxprs(eqn) for e in jaxpr.eqns)

    return max((x for x in map(of, eqns) if x is not None), default=None)


def splits(axis: Axis, lane: Program, new: Program, batched: Collection[int]) -> bool:
    """Whether lanes that all take the same steps are to run in groups.

    They are if `batch_size` asks for that, or if they have uneven inner loops. `new` is the batched
    `lane`, with an axis in the variables `batched`.

    Groups give a batch axis to every changing value that the lanes share. That would turn a `cond`
    on such a value into a `select`, and run a callback, an effect or a user's backward rule once
    for each lane, so a step with any of those is not split.
    """
    size, costs, lanes = lane.origin.batch_size, lane.origin.model.widths, axis.size
    is_nest = costs.may_start_in_groups and _uneven_inner(new.step.eqns) is not None
    if not (size or (is_nest and axis.name is not _GROUP)) or obstacle(axis, lane):
        return False
    if lane.num_lanes * lanes < (size + 1 if size else costs.fewest_lanes):
        return False
    graph = new.step
    changing = graph.dependents(new.ins(set(new.moving).difference(batched)))
    changing -= graph.dependents(new.ins(batched))
    has_rule = lambda eqn: ops.has_users_transpose(eqn) or not ops.is_known(eqn)

    def sees_batching(eqn: Eqn) -> bool:
        if ops.has_effects(eqn) or (anywhere_in(eqn, has_rule) and not _is_uneven(eqn)):
            return True
        gains_an_axis = not changing.isdisjoint(vars_in(eqn.invars))
        return gains_an_axis and anywhere_in(
            eqn, lambda e: ops.is_cond(e) or ops.calls_foreign_code(e)
        )

    return not any(map(sees_batching, graph.eqns))


def _why_not_split(axis: Axis, program: Program) -> str:
    """Returns why lanes stay together that share one number of steps and have no `obstacle`."""
    why, size = "they share one number of steps", program.origin.batch_size
    if size and size < program.num_lanes * axis.size:
        return f"{why}, and groups would give a batch axis to a `cond`, an effect or a custom rule"
    return why


def _calls_out(program: Program) -> bool:
    """Whether the step calls foreign code, by a callback or through the FFI."""
    return any(anywhere_in(eqn, ops.calls_foreign_code) for eqn in program.step.eqns)


def _with_lane_axes(program: Program, batch: Batch, levels: int, uneven: bool) -> Program:
    """Records, in each variable of a program that `batch` has just batched, where its lanes are.

    `levels` is the number of earlier `vmap`s that can be regrouped. Their axes move up by one in a
    variable that has gained a leading axis. If `uneven`, this `vmap` can be regrouped too, and its
    axis is recorded after theirs.
    """

    def mark(i: int, variable: LoopVar) -> LoopVar:
        mapped = i in batch.batched
        axes = (*variable.lanes, *[None] * levels)[:levels]
        axes = tuple(None if axis is None else axis + mapped for axis in axes)
        return dataclasses.replace(variable, lanes=axes + (0 if mapped else None,) * uneven)

    return program.replace(variables=tuple(map(mark, range(len(program.avals)), program.variables)))


def _batched(program: Program, batch: Batch) -> Derived | None:
    """Applies `batch` to `program`, and returns the result with the values of its new constants.

    Returns `None` if the step gives a batch axis to a variable that has none in `batch`.
    """
    avals = [*program.avals, *(program.avals[i] for i in batch.spare)]
    wider = lambda aval: _jax.reshaped(aval, (batch.size, *aval.shape), (None, *_jax.spec(aval)))
    avals = [wider(aval) if i in batch.batched else aval for i, aval in enumerate(avals)]
    (new, consts), reached = batch.over_lanes(program, avals)
    return (new, consts) if reached <= batch.batched else None


def _without_markers(program: Program) -> Program:
    """Drops the residual markers, as `vmap` does, so that one lane needs no more than the batch.

    A marker points to the taped prefix, the residuals that the first pass stored for its first
    steps.
    """
    if not any(eqn.primitive is residual_marker_p for eqn in program.step.eqns):
        return program
    change = lambda x: (x.rewrite(functools.partial(x.apply, rule=without_marker)), [])
    return program.transform("the taped prefix", change)[0]


def _for_groups(
    lane: Callable[[int], Program | str],
    batch: Batch,
    variables: Sequence[LoopVar],
    avals: list[Aval],
) -> Callable[[int], Program | str]:
    """Returns a function that builds the compacted variant of a width, or says why there is none.

    Args:
        lane: Returns the program of one lane, when called with 1 or with `UNBATCHED`.
        batch: How the `vmap` applies to the whole batch.
        variables: The variables of the program for the whole batch, which every variant must match.
        avals: The types for the placeholders of those variables that a variant does not use.
    """

    def build(one_lane: Program, width: int) -> Program | None:
        if width == UNBATCHED or (width == 1 and not _calls_out(one_lane)):
            # A lane alone takes no step once it has finished, and so needs no batch axis and no
            # masks.
            one_lane = _without_markers(one_lane)
            alone = tuple(dataclasses.replace(x, lanes=()) for x in one_lane.variables)
            return aligned(one_lane.replace(variables=alone), [], variables, avals)
        if batch.reexecution and one_lane.lanes != batch.reexecution.with_log.program.lanes:
            # The undo log of masked re-execution was laid out for other inner lanes.
            return None
        one_lane = batch.reexecution.with_log.program if batch.reexecution else one_lane
        # A group has one batch axis, in each variable that has an axis for any of the `vmap`s.
        mapped = (i for i, x in enumerate(variables) if any(a is not None for a in x.lanes))
        changes = {"name": _GROUP, "size": width, "batched": frozenset(mapped), "idle": False}
        group = dataclasses.replace(batch, **changes)
        if (derived := _batched(one_lane.replace(saves=None, restores=None), group)) is None:
            return None
        return aligned(_with_lane_axes(derived[0], group, 0, True), derived[1], variables, avals)

    @functools.cache
    def at(width: int) -> Program | str:
        if isinstance(one_lane := lane(min(width, 1)), str):
            return one_lane
        return build(one_lane, width) or "a smaller batch would need other variables"

    return at


def _load(program: Program, sizes: tuple[int, ...], alone: float, num_own: int) -> Load:
    """Estimates the time and the memory of one step of the batched `program`.

    Args:
        program: The program for the whole batch.
        sizes: The sizes of the `vmap`s that can be regrouped, innermost first.
        alone: The estimated seconds for one step of a single lane.
        num_own: The number of variables that a lane had before batching. The later ones, which
            batching added, do not count towards a lane's size.
    """

    def size(i: int) -> int:
        """Returns the bytes of variable `i` for one lane, or zero if all lanes share it."""
        lanes = [n for n, axis in zip(sizes, program.variables[i].lanes) if axis is not None]
        return num_bytes([program.avals[i]]) // math.prod(lanes) if lanes else 0

    program = program.unmasked()
    tables = {*chained(program), *tables_read(program.step)}
    active = sum(size(i) for i in range(num_own) if i not in tables)
    together = seconds(program.step.eqns, program.origin.model)
    shared = num_bytes(program.avals[i] for i in program.fixed if not size(i))
    own_bytes = sum(map(size, range(num_own)))
    kind = program.origin.idles, program.saves is not None, _calls_out(program)
    step = program.is_small, _uneven_inner(program.step.eqns)
    return Load(math.prod(sizes), alone, together, own_bytes, active, shared, *kind, *step)


def _widths(program: Program, sizes: tuple[int, ...], alone: float, num_own: int) -> Widths | None:
    """Chooses how many lanes to run at a time, or returns `None` if they are to stay together.

    The arguments are those of `_load`. The choice is remembered in the program's origin.
    """
    origin, lanes = program.origin, math.prod(sizes)
    if program.trips is Trips.COUNTED and sizes in origin.widths:
        # A backward pass takes the widths of its forward pass, since another width may round a step
        # differently.
        return origin.widths[sizes]
    widths, batch_size = None, origin.batch_size
    if lanes > 1 and (batch_size or lanes >= origin.model.widths.fewest_lanes):
        # `batch_size` also counts the lanes of the `vmap`s that cannot be regrouped, and every
        # group has all of those.
        batch_size = batch_size and max(1, batch_size * lanes // program.num_lanes)
        widths = choose_widths(_load(program, sizes, alone, num_own), batch_size, origin.model)
    origin.widths[sizes] = widths
    return widths


def with_compaction(axis: Axis, lane: Program, batch: Batch, new: Program) -> Program:
    """Returns `new` with its compaction, or with the reason why it has none.

    `new` is the program that `batch` made of `lane`, the program of one lane of this `vmap`. An
    inner `vmap` may have given `lane` a compaction already.
    """
    inner, why = lane.compaction, obstacle(axis, lane)
    if batch.donor_read or any(anywhere_in(eqn, is_donor_read) for eqn in lane.step.eqns):
        why = why or "groups would copy an array that an outer loop updates in place"
    if why or not new.num_lanes:
        # The obstacle may be absent from a backward pass that is batched later. That pass must run
        # at the same width as this one, so the decision is remembered.
        lane.origin.widths.update(dict.fromkeys([(axis.size,), *lane.origin.widths]))
        return new.replace(why_together=why or "there are none")
    if lane.go not in batch.batched:
        # The lanes of this `vmap` stop together, so only an inner `vmap` can be regrouped. Each of
        # its compacted variants is then batched by the whole of this `vmap`.
        if inner is None:
            return new.replace(why_together=lane.why_together or _why_not_split(axis, lane))

        def batch_variant(compacted: Program) -> Derived | None:
            derived = _batched(compacted, batch)
            return derived and (
                _with_lane_axes(derived[0], batch, levels(compacted), False),
                derived[1],
            )

        levels = lambda compacted: len(compacted.variables[compacted.go].lanes)
        new = _with_lane_axes(new, batch, len(inner.sizes), False)
        batched = cast(Compaction, derived_compaction(lane, new, "a further `vmap`", batch_variant))
        unbatched = cast(
            Compaction, derived_compaction(lane, new, "a further `vmap`", lambda x: (x, []))
        )
        # The width `UNBATCHED` asks for a step with no batch axis at all, not even this one.
        at = lambda width: (unbatched if width == UNBATCHED else batched).at(width)
        return new.replace(compaction=dataclasses.replace(batched, at=at))

    # The lanes of this `vmap` may stop at different steps. They join those of any inner `vmap`, and
    # a variant of any width is built from the program of a single lane.
    sizes = (*(inner.sizes if inner else ()), cast(int, axis.size))
    new = _with_lane_axes(new, batch, len(sizes) - 1, True).replace(why_together="")
    alone = inner.alone if inner else seconds(lane.unmasked().step.eqns, lane.origin.model)
    without_checkpoints = lane.replace(saves=None, restores=None)
    one_lane = without_checkpoints.compacted if inner else lambda _: without_checkpoints
    is_in_group = axis.name is _GROUP and not lane.origin.batch_size
    widths = None if is_in_group else _widths(new, sizes, alone, len(lane.variables))
    if widths and inner and batch.reexecution:
        # The undo log of masked re-execution is laid out for all the inner lanes, and so fits no
        # group. Only a lane alone needs no such log.
        widths = dataclasses.replace(widths, group=1, refill_at=0)
    at = _for_groups(one_lane, batch, new.variables, scalar_types(new))
    new = new.replace(compaction=Compaction(sizes, widths, alone, at))
    # While the inner lanes were too few to regroup, their derivatives were not searched for
    # batching rules that mix lanes.
    unchecked = (
        inner and not inner.widths and any(x.flow is not Flow.PRIMAL for x in lane.variables)
    )
    return together_if_mixed(new) if unchecked else new
