"""Revolve: the backward pass replays steps from checkpoints, by the binomial schedule.

The first pass, which gives the loop's value, stores checkpoints. It may also fill the *taped
prefix*: a tape of the first steps' *residuals*, the values that their derivatives read. Those steps
then need no replay. In the linear part, a *residual marker* ties each residual to its stack in the
prefix. A marker is the identity, so any later rule may drop it, and the steps are then replayed.

`revolve_sweep.py` has the backward pass, and docs/internals.md derives the schedule.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from ... import _jax
from ..._arguments.checks import MAX_COUNT
from ..._ir.program import Program
from ..._ir.residual_marker import mark_residual
from ..._ir.rows import select
from ..._ir.signature import replaced
from ..._ir.variables import Kind, LoopVar, Role
from ..._jax import Array, Flag, Index, types_of
from ..._memory.plans import RevolvePlan
from ..._memory.schedule import BinomialSchedule, OnlineSchedule, Schedule
from ..._rewrites.taped_prefix import prefix_variables
from ..backward import Sweep
from ..forward import Forward, State, longest, scalar, static_steps
from ..repeat import repeat
from ..store import Saved, Store
from .checkpointing import AbstractCheckpointing, Staged
from .derivative import Derivative, retracing
from .revolve_sweep import RevolveSweep


class Revolve(AbstractCheckpointing[RevolvePlan]):
    """The strategy that trades replays for memory, within the slots of `plan`."""

    def online_schedule(self, zero: Index) -> OnlineSchedule:
        return BinomialSchedule.start(self.plan.slots, zero)

    def ending_at(self, saved: Saved, state: Sequence[Array], when: Flag | None = None) -> Saved:
        # A replay only ever starts from an earlier state, so the last state is not kept.
        return saved

    def is_dense(self, program: Program) -> bool:
        return self.plan.holds_all(program.max_steps)

    def stage(self, derivative: Derivative) -> Staged:
        # A program that already saves checkpoints is the derivative of a first pass. The prefix in
        # its plan was sized for that first pass, without the tangents.
        needs_steps = derivative.state and derivative.residuals
        if self.plan.prefix and needs_steps and derivative.program.saves is None:
            return _with_taped_prefix(derivative, self.plan.prefix)
        return super().stage(derivative)

    def advance(self, loop: Forward, state: State, end: Index) -> State:
        """Runs to step `end` in two loops, so that steps past the prefix do not pay for taping."""
        prefix = {i for i in prefix_variables(loop.program) if i in state}
        if prefix:
            state = super().advance(loop, state, jnp.minimum(end, self.plan.prefix))
        rest = {i: x for i, x in state.items() if i not in prefix}
        return state | super().advance(loop, rest, end)

    def only_the_start(
        self, program: Program, variables: Sequence[int], state: Sequence[Array], zero: Index
    ) -> Saved:
        """Returns one checkpoint, of the first `state`. The backward pass places all the others."""
        store = Store.of_checkpoints(program, variables, self.plan.slots).write(zero, state)
        schedule = Schedule.regular(self.plan.slots, zero + 1)
        return Saved(store, schedule, self.plan, tuple(variables), dense=False)

    def forward_from(
        self,
        program: Program,
        values: Sequence[Array],
        roots: Sequence[int],
        saved: Sequence[int],
        given: Saved,
        first: Index | None,
    ) -> tuple[list[Array], Saved]:
        """Adds the variables that the `given` checkpoints lack, so that they hold all of `saved`.

        The loop restarts from each given checkpoint, which keeps it on the path of the first pass.
        `roots` and `first` are as for `Forward`. Returns a value for each variable, and the new
        checkpoints, which have the schedule of the given ones.
        """
        plan, missing = given.plan, [i for i in saved if i not in given.variables]
        loop, zero = Forward(program, values, [*roots, *missing], first=first), scalar(program, 0)
        schedule = given.schedule

        def restart(slot: Index, state: State, store: Store) -> tuple[State, Store]:
            """Overlays the given checkpoint in `slot` on `state`, and stores the result there."""
            stored = dict(zip(given.variables, given.store.read(slot)))
            if given.running is not None:
                # A lane of a group that has finished has no checkpoint here, and keeps its state.
                step, carried = longest(state[program.count]), stored.keys() & state.keys()
                stored |= {i: select(given.running(i, step), stored[i], state[i]) for i in carried}
            merged = state | stored
            return {i: merged[i] for i in state}, store.write(slot, [merged[i] for i in saved])

        def visit(steps: int, slot: Index, carry: tuple[State, Store]) -> tuple[State, Store]:
            """Restarts from the checkpoint in `slot`, and takes a static number of `steps`."""
            state, store = restart(slot, *carry)
            return loop.steps(steps, state), store

        def to_the_next(carry: tuple[Index, State, Store]) -> tuple[Index, State, Store]:
            """Restarts from checkpoint `j`, and runs to the next one or to the loop's end."""
            j, state, store = carry
            if given.dense:
                slot, end = j, given.start_of(j + 1)
            else:
                slot, position = (
                    _jax.get_row(schedule.slots, j),
                    _jax.get_row(schedule.positions, j + 1),
                )
                end = jnp.where(j + 1 < schedule.depth, given.start_of(position), MAX_COUNT)
            state, store = restart(slot, state, store)
            return j + 1, self.advance(loop, state, end), store

        carry = loop.start, Store.of_checkpoints(program, saved, plan.slots)
        if (known := static_steps(program)) and given.dense:
            whole, rest = divmod(known, plan.interval)
            carry = repeat(whole, functools.partial(visit, plan.interval), carry)
            state, store = visit(rest, zero + whole, carry) if rest else carry
        else:
            _, state, store = lax.while_loop(
                lambda c: loop.going(c[1]), to_the_next, (zero, *carry)
            )
        return loop.finals(state), dataclasses.replace(given, store=store, variables=tuple(saved))

    def backward(self, sweep: Sweep, saved: Saved | None, seeds: list[Array]) -> list[Array]:
        assert saved is not None
        return RevolveSweep(sweep, self.plan).run(saved, seeds)


def _with_taped_prefix(derivative: Derivative, rows: int) -> Staged:
    """Adds a tape of `rows` steps to the first pass, and marks each residual in the replay."""
    program, n = derivative.program, len(derivative.program.variables)
    # The prefix has one stack for each residual, and then the number of rows that are filled.
    blank = [*derivative.blank_tape(rows), scalar(program, 0)]
    avals = program.avals + types_of(blank)
    added = [LoopVar(Kind.APPEND_ONLY, role=Role.PREFIX)] * (len(blank) - 1)
    added.append(LoopVar(Kind.STATE, role=Role.PREFIX))

    def record(values: list[Array]) -> list[Array]:
        """Takes a step and tapes its residuals. A write past the last row does nothing."""
        return [*derivative.record(values[:-1]), jnp.minimum(derivative.slot(values) + 1, rows)]

    def replay(values: list[Array]) -> list[Array]:
        """Repeats the known part of a step, and feeds marked residuals to its linear part."""
        wanted = [program.outs[i] for i in derivative.known] + derivative.residuals
        results = program.step.compute(dict(zip(program.step.invars, values)), wanted)
        outs = replaced(values, dict(zip(derivative.known, results)))
        pairs = zip(results[len(derivative.known) :], values[n:-1], strict=True)
        return derivative.play(
            values, [mark_residual(x, stack, values[-1]) for x, stack in pairs], outs
        )

    # Only the steps that all lanes take together are taped. So a compacted variant, which runs a
    # group of lanes, has no prefix.
    recording, consts = program.transform(
        "the taped prefix",
        lambda main: main.retrace(record, [*program.variables, *added], avals),
        differentiates=True,
        compacted=lambda variant: (variant, []),
    )
    variables = [*program.variables, *(x.as_const() for x in added)]
    replaying = program.transform(
        "the taped prefix",
        lambda main: main.retrace(replay, variables, avals),
        differentiates=True,
        compacted=retracing,
    )
    return Staged(
        recording, derivative.values + blank + consts, range(n, len(variables)), *replaying
    )
