"""What revolve and inversion share: a first pass that stores checkpoints at regular positions.

The *first pass* is the run of a loop that gives its value. It may store a copy of the state, a
*checkpoint*, at each multiple of the plan's *interval*, in one of a fixed number of *slots*. The
*schedule* records which step each slot holds.

The linear part keeps the recurrence for the state, and gets the checkpoints as operands. A subclass
decides which checkpoints survive when the slots run out, and how the backward pass uses them.
"""

import abc
import functools
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arguments.checks import MAX_COUNT
from ..._in_place.conditional_writes import freeze
from ..._ir.program import Program
from ..._ir.signature import Checkpointed, Checkpoints, Operands
from ..._jax import Array, Flag, Index
from ..._memory.plans import AbstractCheckpointPlan
from ..._memory.schedule import OnlineSchedule, Schedule
from ..._rewrites.effects import without_effects
from ..forward import Forward, GoingOn, State, scalar, static_steps
from ..repeat import repeat
from ..store import Saved, Store
from .base import AbstractStrategy
from .derivative import Derivative, Parts, retracing

_Plan = TypeVar("_Plan", bound=AbstractCheckpointPlan)


class Staged(NamedTuple):
    """The two programs of a derivative, before the first of them is bound."""

    # The program whose known part is the first pass.
    recording: Program
    # The first values of the variables of `recording`.
    values: list[Array]
    # The variables that were added to `recording`, whose final values `replay` reads.
    handed_on: range
    # The program that becomes the linear part.
    replay: Program
    # The values of the constants that `replay` has after the variables `handed_on`.
    replay_consts: list[Array]


class AbstractCheckpointing(AbstractStrategy, Generic[_Plan]):
    """A strategy whose first pass stores checkpoints, as `plan` lays them out."""

    def __init__(self, plan: _Plan) -> None:
        self.plan = plan

    @abc.abstractmethod
    def online_schedule(self, zero: Index) -> OnlineSchedule:
        """Starts the schedule that places checkpoints while the number of steps is unknown.

        `zero` is a zero with the type of the engine's counters.
        """

    @abc.abstractmethod
    def ending_at(self, saved: Saved, state: Sequence[Array], when: Flag | None = None) -> Saved:
        """Returns `saved`, with whatever the strategy keeps of the loop's last `state`.

        With `when`, the checkpoints change only if that flag holds.
        """

    @abc.abstractmethod
    def is_dense(self, program: Program) -> bool:
        """Whether the backward pass finds the checkpoint of interval `i` in slot `i`."""

    def stage(self, derivative: Derivative) -> Staged:
        """Returns the programs for the first pass and for the linear part."""
        replay = derivative.program.transform("its derivative", retracing)[0]
        return Staged(derivative.program, derivative.values, range(0), replay, [])

    def advance(self, loop: Forward, state: State, end: Index) -> State:
        """Runs from one checkpoint's position to step `end`, or until the loop stops."""
        return loop.until(state, end, self.plan.interval)

    def first_pass(self, derivative: Derivative) -> Parts:
        recording, values, handed_on, replay, replay_consts = self.stage(derivative)
        # The first pass runs the effects, and the linear part reads each append-only table at its
        # final value.
        replay, consts = freeze(without_effects(replay), derivative.tables)
        # In the derivative of a first pass, the checkpoints that it already saves are results too.
        already_saved = recording.saves.variables if recording.saves else ()
        saved = tuple(sorted({*derivative.state, *already_saved}))
        saves = Checkpointed(self.plan, saved) if saved or recording.saves else None
        results = derivative.run_known(recording.replace(saves=saves), values, handed_on)

        linear, values = derivative.linear_part(replay, results)
        restores = Checkpointed(self.plan, tuple(derivative.state)) if derivative.state else None
        values += [results.finals[i] for i in handed_on] + replay_consts + consts
        return Parts(
            results, linear.replace(restores=restores), Operands(values, results.checkpoints)
        )

    def restore(
        self, program: Program, variables: tuple[int, ...], given: Checkpoints[Array]
    ) -> Saved:
        """Unpacks the checkpoints of `variables` that are among the operands of `program`."""
        stacks = [given.stacks[i] for i in variables]
        store = Store.of_checkpoints(program, variables, self.plan.rows, stacks)
        return Saved(
            store, Schedule.unpack(given.schedule), self.plan, variables, self.is_dense(program)
        )

    def forward(
        self,
        program: Program,
        values: Sequence[Array],
        roots: Sequence[int],
        saved: tuple[int, ...],
        going_on: GoingOn | None = None,
        *,
        first: Index | None = None,
        store: Store | None = None,
    ) -> tuple[list[Array], Saved]:
        """Runs the loop like `run_plain`, and stores checkpoints of the variables `saved`.

        `roots`, `going_on` and `first` are as for `Forward`. The checkpoints go in `store` if one
        is given. Returns a value for each variable, and the checkpoints.
        """
        plan, zero = self.plan, scalar(program, 0)
        loop = Forward(program, values, [*roots, *saved], going_on, first)
        store = store or Store.of_checkpoints(program, saved, plan.rows)

        def every_interval(carry: tuple[State, Store, Index]) -> tuple[State, Store, Index]:
            """Stores a checkpoint in the next slot, and runs one interval."""
            state, store, depth = carry
            store = store.write(depth, [state[i] for i in saved])
            return self.advance(loop, state, (depth + 1) * plan.interval), store, depth + 1

        def by_schedule(
            carry: tuple[State, Store, OnlineSchedule],
        ) -> tuple[State, Store, OnlineSchedule]:
            """Offers the state to the schedule, and runs to the next position that it may want."""
            state, store, online = carry
            online, keep = online.offer(lax.div(loop.taken(state), np.int32(plan.interval)))
            store = store.write_if(keep, online.schedule.top()[1], [state[i] for i in saved])
            position = online.next_offer()
            # The step number saturates, so that it cannot overflow `int32`.
            end = jnp.where(
                position > MAX_COUNT // plan.interval, MAX_COUNT, position * plan.interval
            )
            return self.advance(loop, state, end), store, online

        def visit(steps: int, slot: Index, carry: tuple[State, Store]) -> tuple[State, Store]:
            """Stores a checkpoint in `slot`, and takes a static number of `steps`."""
            state, store = carry
            return loop.steps(steps, state), store.write(slot, [state[i] for i in saved])

        going = lambda carry: loop.going(carry[0])
        if (known := static_steps(program)) and plan.holds_all(known):
            # Every interval has a slot and a static length. A short last interval is compiled
            # apart.
            whole, rest = divmod(known, plan.interval)
            carry = repeat(whole, functools.partial(visit, plan.interval), (loop.start, store))
            state, store = visit(rest, zero + whole, carry) if rest else carry
            schedule = Schedule.regular(plan.slots, zero + (whole + bool(rest)))
        elif plan.holds_all(program.max_steps):
            # Every interval has a slot, but the steps are counted at run time.
            state, store, depth = lax.while_loop(going, every_interval, (loop.start, store, zero))
            schedule = Schedule.regular(plan.slots, depth)
        else:
            # The slots may run out, so the schedule decides which checkpoints to keep.
            carry = loop.start, store, self.online_schedule(zero)
            state, store, online = lax.while_loop(going, by_schedule, carry)
            schedule = online.schedule
        return loop.finals(state), Saved(store, schedule, plan, saved, self.is_dense(program))
