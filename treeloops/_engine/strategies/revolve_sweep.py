"""The backward pass of revolve: replay each block of steps onto the tape, and reverse the block.

The input is the checkpoints of a forward pass, and the backward variables at the last step. The
output is the backward variables at the first step. Steps are grouped in three ways:

- A *block* is the steps whose residuals, the values that their derivatives read, fit on the tape.
- An *interval* is the steps between two positions at which the schedule may take a checkpoint. The
  schedule says from which checkpoint to reach the last interval that is not yet reversed.
- An interval is divided into *segments*, level by level, down to blocks. Each segment gets a
  temporary checkpoint. On a CPU an interval is one block, so there are no levels.

The *taped prefix* is a tape of the first steps that the first pass filled, and replays reuse its
last rows. A *table* is a large array that a step accesses a few rows at a time. One that has an
*undo log* is in no checkpoint: its single copy passes between the replayed state and the
`BackwardCarry`, and is taken back by undoing writes.
"""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ... import _jax
from ..._jax import Array, Flag, Index, avals_of
from ..._memory.plans import RevolvePlan
from ..._memory.schedule import Schedule, advance
from ..backward import BackwardCarry, Sweep
from ..forward import static_steps
from ..repeat import repeat
from ..store import Saved, Store


class RevolveSweep:
    """Orders the replays and the reversed steps of one `Sweep`, as `plan` says."""

    def __init__(self, sweep: Sweep, plan: RevolvePlan) -> None:
        self.sweep, self.needs, self.plan = sweep, sweep.needs, plan
        # The rows of the tape. With none, each step is reversed straight from its state.
        self.rows = sweep.needs.tape_rows(plan)

    def run(self, saved: Saved, seeds: list[Array]) -> list[Array]:
        """Returns the backward variables at the first step, given their values at the last."""
        sweep, program = self.sweep, self.sweep.program
        if self.needs.prefix is not None:
            tape = Store([sweep.env[var] for var in self.needs.prefix.stacks])
        else:
            residuals = avals_of(self.needs.residuals) if self.rows else []
            tape = Store.allocate(residuals, self.rows, _jax.varying(program.avals[program.go]))
        back, known = sweep.start(seeds, tape), static_steps(program)
        if not (known and saved.dense):
            return self._by_schedule(saved, back).ys
        # Every interval has a checkpoint and a known length, so no loop has to ask the schedule.
        parts, rest = divmod(known, self.plan.interval)
        zero = jnp.zeros_like(sweep.steps)
        if rest:
            # The last interval is short, and so is compiled apart.
            last, back = self._resume(saved.store.read(zero + parts), zero + known, rest, back)
            back = self._segment(zero + (known - rest), rest, last, back, 0)
        return self._parts(zero, parts, saved.store, back, 0).ys

    def _resume(
        self, checkpoint: Sequence[Array], end: Index, steps: Index | int, back: BackwardCarry
    ) -> tuple[list[Array], BackwardCarry]:
        """Rebuilds the whole state at a `checkpoint`, which lies so many `steps` before step `end`.

        The tables in `back` are at step `end`, and are undone to the checkpoint. Returns the state,
        and `back` without its tables, which the state now holds.
        """
        values = self.sweep.undo(back.tables, end, steps) | dict(zip(self.needs.saved, checkpoint))
        return [values[i] for i in self.needs.state], back._replace(tables={})

    def _part(self, state: Sequence[Array], variables: Collection[int]) -> dict[int, Array]:
        """Returns the entries of `state` that belong to `variables`, by variable."""
        return {i: x for i, x in zip(self.needs.state, state) if i in variables}

    def _saved(self, state: Sequence[Array]) -> list[Array]:
        """Returns the entries of `state` that a checkpoint holds."""
        return list(self._part(state, self.needs.saved).values())

    def _block(
        self,
        first: Index,
        length: Index | int,
        state: list[Array],
        back: BackwardCarry,
        taped: Flag | None,
    ) -> BackwardCarry:
        """Reverses the `length` steps from step `first`, given the `state` at that step.

        The steps are at most one block, which is replayed onto the tape. If `taped` holds, they are
        instead any number of steps from step 0, and are read from the taped prefix with no replay.
        `taped` is `None` where the prefix cannot be used.
        """
        residuals, rows, block = (
            self.needs.residuals,
            self.rows,
            self.plan.block,
        )
        if not rows:
            # The block is one step, which needs no tape. Its writes to the tables are made as it is
            # reversed, and then undone.
            back = self.sweep.back(first, self.sweep.named(state), back, writes=True)
            return back._replace(tables=self.sweep.undo(back.tables, first + 1, 1))
        # A replay takes the last rows of the tape, to leave as much of the prefix as it can.
        first_row, to_replay = rows - block, length
        if taped is not None:
            first_row, to_replay = (
                jnp.where(taped, 0, jnp.int32(first_row)),
                jnp.where(taped, 0, length),
            )

        def record(i: Index, carry: tuple[list[Array], Store]) -> tuple[list[Array], Store]:
            state, tape = carry
            outs = self.sweep.replay(first + i, state, residuals)
            # After a block of one step, nothing needs the state. But if XLA saw the state
            # unchanged, it would hoist the replay out of this loop, and so run it even when the
            # loop takes no round.
            new = outs[: len(state)] if block > 1 else lax.optimization_barrier(state)
            return new, tape.write(first_row + i, outs[len(state) :])

        def unwind(i: Index, back: BackwardCarry) -> BackwardCarry:
            row = length - 1 - i
            return self.sweep.back(
                first + row, dict(zip(residuals, tape.read(first_row + row))), back
            )

        state, tape = self.sweep.repeat(to_replay, record, (state, back.tape), block)
        tables = self.sweep.undo(self._part(state, self.sweep.tables), first + length, length)
        # This loop only reads the tape, so the tape is taken out of its carry.
        back = self.sweep.repeat(length, unwind, back._replace(tape=Store([])), rows)
        return back._replace(tape=tape, tables=tables)

    def _segment(
        self,
        first: Index,
        length: Index | int,
        state: list[Array],
        back: BackwardCarry,
        level: int,
        taped: Flag | None = None,
    ) -> BackwardCarry:
        """Reverses the `length` steps from step `first`, given the `state` at that step.

        The steps are at most one segment of this `level`, and a segment of level 0 is an interval.
        They are replayed with a checkpoint at the start of each part, and the parts are then
        reversed from the last. `taped` is as for `_block`.
        """
        plan = self.plan
        if level == len(plan.branching):
            return self._block(first, length, state, back, taped)
        size = plan.segment(level + 1)
        # Taped steps need no checkpoints, so they all go to `rest`, the steps after the whole
        # parts.
        parts = length // size if taped is None else jnp.where(taped, 0, length // size)
        rest = length - parts * size

        def visit(i: Index, carry: tuple[list[Array], Store]) -> tuple[list[Array], Store]:
            state, store = carry
            return self.sweep.skip(first + i * size, size, state), store.write(
                i, self._saved(state)
            )

        axes, exact = _jax.varying(jax.typeof(self.sweep.steps)), isinstance(rest, int) and not rest
        store = Store.of_checkpoints(
            self.sweep.program, self.needs.saved, plan.branching[level], None, axes
        )
        if exact and not self.sweep.tables:
            # Nothing needs the state after the last part, so that part is not replayed here.
            state, store = repeat(parts - 1, visit, (state, store))
            store = store.write(jnp.zeros_like(first) + (parts - 1), state)
        else:
            state, store = repeat(parts, visit, (state, store))
            if not exact and (size > 1 or taped is not None):
                back = self._segment(first + parts * size, rest, state, back, level + 1, taped)
            else:
                # No step is left over, so the tables go straight back to the carry.
                back = back._replace(tables=self._part(state, self.sweep.tables))
        return self._parts(first, parts, store, back, level + 1)

    def _parts(
        self, first: Index, parts: Index | int, starts: Store, back: BackwardCarry, level: int
    ) -> BackwardCarry:
        """Reverses so many whole segments of this `level`, the earliest at step `first`.

        Slot `i` of `starts` holds the checkpoint at the start of segment `i`.
        """
        size = self.plan.segment(level)

        def reverse(i: Index, back: BackwardCarry) -> BackwardCarry:
            part = parts - 1 - i
            state, back = self._resume(starts.read(part), first + (part + 1) * size, size, back)
            return self._segment(first + part * size, size, state, back, level)

        return repeat(parts, reverse, back)

    def _is_taped(self, end: Index) -> Flag | None:
        """Whether the prefix holds all steps before `end`, and no replay has overwritten any."""
        prefix, plan = self.needs.prefix, self.plan
        if prefix is None:
            return None
        # Either nothing has been replayed yet, or the steps lie before the rows that replays use.
        untouched = (end == self.sweep.steps) | (end <= plan.prefix - plan.block)
        return (end <= self.sweep.env[prefix.filled]) & untouched

    def _by_schedule(self, saved: Saved, back: BackwardCarry) -> BackwardCarry:
        """Reverses all steps, an interval at a time, with checkpoints by the binomial rule.

        Here `at` and `end` count intervals. Before each round, the intervals from `end` on have
        been reversed, and the schedule holds only checkpoints before `end`. A round reverses the
        interval just before `end`, so the loop ends when `end` reaches zero.
        """
        plan, interval, start_of = saved.plan, saved.plan.interval, saved.start_of

        def descend(carry: tuple) -> tuple:
            """Replays part of the way from interval `at` to `end`, and takes a checkpoint there.

            It advances by at least one interval, and never as far as `end`.
            """
            state, at, end, store, schedule = carry
            intervals = advance(end - at, plan.slots - schedule.depth + 1)
            if last_is_apart:
                skip = lambda i, state: self.sweep.skip((at + i) * interval, interval, state)
                state = repeat(intervals, skip, state)
            else:
                state = self.sweep.skip(
                    start_of(at), start_of(at + intervals) - start_of(at), state
                )
            at = at + intervals
            # The interval just before `end` is about to be reversed, and so needs no checkpoint.
            keep = end - at > 1
            schedule = schedule.push(at, keep)
            store = store.write_if(keep, schedule.top()[1], self._saved(state))
            return state, at, end, store, schedule

        def reverse_last(
            carry: tuple[Index, Store, Schedule, BackwardCarry], whole: bool = False
        ) -> tuple:
            """Reverses the interval just before `end`. `whole` says that it has its full length."""
            end, store, schedule, back = carry
            first, length, taped = start_of(jnp.maximum(end - 1, 0)), interval, None
            if not whole:
                # The last interval may be short, and so may the first interval of a group of lanes.
                most = (
                    interval
                    if saved.lead is None
                    else jnp.where(end > 1, interval, interval - saved.lead)
                )
                length = jnp.minimum(most, self.sweep.steps - first)
                if (taped := self._is_taped(first + length)) is not None:
                    # All the steps that are left are in the prefix, so this round reverses them
                    # all, and needs no checkpoint.
                    first, length = jnp.where(taped, 0, first), length + jnp.where(taped, first, 0)
                    end = jnp.where(taped, 1, end)
            if saved.dense:
                state, back = self._resume(store.read(end - 1), first + length, length, back)
            else:
                # Replay from the latest checkpoint to the start of the interval.
                (at, slot), last = schedule.top(), first + length
                state, back = self._resume(store.read(slot), last, last - start_of(at), back)
                inner = state, at, end, store, schedule
                inner = lax.while_loop(lambda c: c[2] - c[1] > 1, descend, inner)
                state, _, _, store, schedule = inner
                schedule = schedule.pop(end - 1)
            return end - 1, store, schedule, self._segment(first, length, state, back, 0, taped)

        end = saved.intervals_in(self.sweep.steps)
        # The checkpoints may be those of a batch in which another lane went on for longer, so any
        # from `end` on are dropped.
        carry = end, saved.store, saved.schedule.before(end), back
        # Outside a group, only the last interval can be short. Reversing it apart leaves the others
        # a static length, which spares an accelerator its waits for the host.
        last_is_apart = (
            self.sweep.program.origin.model.engine.waits_for_host
            and interval > 1
            and saved.lead is None
        )
        carry = reverse_last(carry) if last_is_apart else carry
        return lax.while_loop(lambda c: c[0] > 0, lambda c: reverse_last(c, last_is_apart), carry)[
            -1
        ]
