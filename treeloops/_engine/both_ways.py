"""Running a program that has backward variables: any forward pass that it needs, then the sweep."""

import dataclasses

import jax.numpy as jnp

from .._ir.program import Program, Trips
from .._ir.signature import Checkpointed, Checkpoints
from .._jax import Array, Index
from .._memory.schedule import Schedule
from .._passes.journal import Journal, noting_every_step
from .backward import Sweep
from .forward import run_plain, run_saving
from .inversion import sweep_back
from .reversal import Reversal
from .store import Saved, Store


def before_sweep(
    reversal: Reversal,
    values: list[Array],
    given: Checkpoints[Array] | None,
    first: Index | None = None,
    regrouped: bool = False,
) -> tuple[list[Array], Saved | None, Journal]:
    """The final variables, the checkpoints and the journal, for the steps from `first` on.

    If `regrouped`, the sweep covers only the steps that all lanes took together.
    """
    program, plan, journal = reversal.program_as_given, reversal.plan, []
    layout = Checkpointed(plan, tuple(reversal.saved))
    if reversal.journals:
        noting = noting_every_step(program, {i: i for i in reversal.journals}, swaps=False)
        roots = [*reversal.roots, *reversal.journals, *noting.places]
        start = values + noting.blank()
        finals, saved = run_saving(noting.program, start, roots, layout, first=first)
        return finals[: len(values)], saved, noting.journal(finals)
    if reversal.state and first is not None and not (reversal.roots or plan.inverts):
        # A group knows its length, so the sweep can place the checkpoints as it goes.
        store = Store.of_checkpoints(program, reversal.state, plan.slots)
        store = store.write(jnp.zeros_like(first), [values[i] for i in reversal.state])
        schedule = Schedule.regular(plan.slots, jnp.ones_like(first))
        return list(values), Saved(store, schedule, plan, only_first=True), journal
    if reversal.state and not reversal.restores:
        finals, saved = run_saving(program, values, reversal.roots, layout, first=first)
        return finals, dataclasses.replace(saved, last=[finals[i] for i in reversal.state]), journal
    finals, saved = list(values), None
    if reversal.roots or program.trips is Trips.EARLY_EXIT:
        finals = run_plain(program, values, reversal.roots)
    if reversal.state and given is not None:
        schedule = Schedule.unpack(given.schedule)
        depth = jnp.abs(schedule.depth) if regrouped else jnp.maximum(schedule.depth, 1)
        stacks = [given.stacks[i] for i in reversal.state]
        store = Store.of_checkpoints(program, reversal.state, plan.rows, stacks)
        last = store.read(jnp.int32(plan.slots)) if plan.inverts else None
        saved = Saved(store, schedule.replace(depth=depth), plan, last=last)
    return finals, saved, journal


def run_both_ways(
    program: Program,
    values: list[Array],
    given: Checkpoints[Array] | None,
    first: Index | None = None,
) -> list[Array]:
    """With `first`, the forward variables start at that step, and the backward ones end there."""
    reversal = Reversal(program)
    finals, saved, journal = before_sweep(reversal, values, given, first)
    counts = finals[program.count if program.trips is Trips.EARLY_EXIT else program.limit]
    return sweep_back(Sweep(reversal, finals, counts, journal, first), saved, finals)
