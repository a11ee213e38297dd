"""The single steps of a backward pass: replaying one step, and reversing one step.

A `Sweep` holds what stays fixed during a backward pass. A strategy decides in which order to call
its methods, and so where the state of each step comes from.

The *state* is the forward variables that the backward pass needs, in the order of `needs.state`. To
*replay* a step is to take the state forward again. To *reverse* a step is to take the backward
variables, called `ys`, from after the step to before it. A *table* is a large array that a step
accesses a few rows at a time, and its *undo log* holds the rows that its writes replaced.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import jax.numpy as jnp

from .._in_place.access_log import AccessLog
from .._in_place.read_order import order_reads
from .._ir.residual_marker import without_marker
from .._ir.structure import Trips
from .._jax import Array, Flag, Index, Size, Var
from .._jax.graph import Env, first_of
from .backward_needs import BackwardNeeds
from .forward import longest, scalar
from .repeat import repeat
from .store import Saved, Store
from .undo import undo

T = TypeVar("T")


class BackwardCarry(NamedTuple):
    """What a backward pass carries from one reversed step to the next."""

    # The backward variables.
    ys: list[Array]
    # The operands that wait to be multiplied for a weight's cotangent; see `queue.py`.
    queue: Store
    # The residuals of the steps that are about to be reversed.
    tape: Store
    # The tables that have an undo log, as they were before the earliest step reversed so far. While
    # a replay holds the tables in its state, this is empty, so that only one copy is live.
    tables: dict[int, Array]


class Sweep:
    """One backward pass: the values that stay fixed during it, and its single steps.

    Args:
        needs: What the backward pass needs.
        finals: A value for each variable. The constants and the tables' final values are read.
        counts: The number of steps that each lane took.
        undo_logs: The filled undo logs of the tables in `needs.undo_logs`.
        first: The step at which the pass stops, if that is not step 0. Every step number that a
            method takes then counts from this step.
    """

    def __init__(
        self,
        needs: BackwardNeeds,
        finals: Sequence[Array],
        counts: Index,
        undo_logs: Sequence[AccessLog],
        first: Index | None = None,
    ) -> None:
        self.needs, self.counts, self.undo_logs = needs, counts, undo_logs
        self.first = first
        self.tables = {i: finals[i] for i in needs.undo_logs}
        program = self.program = needs.program
        values = [*finals, *needs.consts]
        # The values that are the same at every step.
        self.env = dict(zip(program.ins(program.fixed), (values[i] for i in program.fixed)))
        hoisted = program.step.compute(dict(self.env), needs.hoisted)
        self.env.update(zip(needs.hoisted, hoisted))
        # `steps` is the number of steps to reverse, which is that of the longest lane.
        fixed = program.trips is Trips.FIXED
        self.steps = scalar(program, cast(Size, program.max_steps) if fixed else longest(counts))
        if first is not None:
            self.steps -= first

    def last_state(self, saved: Saved, wanted: Flag) -> list[Array]:
        """Returns the state after the last step, by a replay from the latest checkpoint.

        If the state is not `wanted`, no step is replayed, and the checkpoint itself is returned. No
        table may have an undo log.
        """
        interval = saved.plan.interval
        position = slot = jnp.maximum(self.steps - 1, 0) // interval
        if not saved.dense:
            position, slot = saved.schedule.before(position + 1).top()
        steps = jnp.where(wanted, self.steps - position * interval, 0)
        return self.skip(position * interval, steps, saved.store.read(slot))

    def start(self, seeds: list[Array], tape: Store) -> BackwardCarry:
        """Returns what the backward pass carries before it has reversed any step."""
        return BackwardCarry(seeds, self.needs.queue.allocate(), tape, self.tables)

    def repeat(self, times: Index | int, body: Callable[[Index, T], T], init: T, most: int) -> T:
        """Runs `repeat` for a `body` that is one step, unrolled as the program asks.

        `most` is a static bound on `times`. Nothing is unrolled beyond that bound.
        """
        origin = self.program.origin
        chunk = origin.model.engine.chunk_steps if origin.model.engine.chunk_steps <= most else 1
        return repeat(times, body, init, min(origin.unroll, most), chunk)

    def _absolute(self, k: Index) -> Index:
        """Returns the number of this pass's step `k`, counted from the start of the loop."""
        return k if self.first is None else self.first + k

    def at(self, k: Index, known: Env) -> Env:
        """Returns the values at hand at step `k`: the fixed ones, the counters, and `known`.

        The counters follow from `k`, and so are in no checkpoint.
        """
        program, k = self.program, self._absolute(k)
        go, count = k < self.counts, jnp.minimum(k, self.counts)
        if not self.counts.ndim:
            # Without lanes, every step that the pass visits was taken.
            go, count = jnp.ones_like(go), k
        counters = zip(program.ins([program.go, program.count]), (go, count))
        return {**self.env, **dict(counters), **known}

    def named(self, state: Sequence[Array]) -> Env:
        """Returns `state` as an environment for the inputs of the step."""
        return dict(zip(self.program.ins(self.needs.state), state))

    def undo(self, tables: dict[int, Array], end: Index, steps: Index | int) -> dict[int, Array]:
        """Takes `tables` back so many `steps`, from their values just before step `end`."""
        return undo(
            tables, self.undo_logs, end, steps, self.program.origin.model.engine.chunk_steps
        )

    def replay(self, k: Index, state: Sequence[Array], extra: Sequence[Var]) -> list[Array]:
        """Takes step `k` from `state`, and returns the next state and then the values `extra`."""
        graph = self.program.step
        # A residual marker reads the taped prefix, the tape that the first pass filled. A replay
        # overwrites that tape, and XLA would copy it if a marker held on to the old one.
        env, rule = self.at(k, self.named(state)), first_of(without_marker, order_reads(graph, k))
        return graph.compute(env, [*self.needs.state_outs, *extra], rule)

    def skip(self, first: Index, steps: Index | int, state: list[Array]) -> list[Array]:
        """Replays so many `steps` from `state` at step `first`, and returns the new state."""
        return repeat(steps, lambda i, x: self.replay(first + i, x, ()), state)

    def back(
        self, k: Index, known: Env, back: BackwardCarry, writes: bool = False
    ) -> BackwardCarry:
        """Reverses step `k`, and returns the new carry.

        `known` holds the state before the step or the step's residuals, if the step needs either.
        With `writes`, the step's writes to the tables that have an undo log are made too, and the
        carry holds those tables as they are after the step. Otherwise the carry holds no tables.
        """
        program, queue, ys = self.program, self.needs.queue, back.ys
        env = self.at(k, known | queue.blanks() | dict(zip(program.ins(program.backward), ys)))
        written = {i: program.outs[i] for i in self.tables if writes}
        wanted = [*(program.outs[i] for i in program.backward), *queue.reads]
        rule = order_reads(program.step, k)
        outs = program.step.compute(env, [*wanted, *written.values()], rule, effects=True)
        outs, tables = outs[: len(wanted)], dict(zip(written, outs[len(wanted) :]))
        queued, new_ys = queue.push(
            back.queue, k, outs[len(ys) :], dict(zip(program.backward, outs))
        )
        return BackwardCarry([new_ys[i] for i in program.backward], queued, back.tape, tables)
