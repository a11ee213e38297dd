"""Running a batch so that it pays only for the steps that its lanes take.

A *lane* is one element of a `vmap`'s batch. `Regrouped` takes a batched program and its *compacted*
variant, which runs a *group* of a few lanes, and gives the results that the batched program would
give alone.

All lanes step together until few are left, and at that step they *part*. Going forward, the rest
then run in one group, whose finished lanes are replaced by waiting ones. Going back their step
counts are known, so they run in groups of like length down to the step at which they parted, and
from there all go together again. Each step of a lane is thus replayed in a batch of the size in
which it first ran, from a checkpoint of that lane.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._analysis.liveness import live
from ..._arguments.checks import MAX_COUNT
from ..._ir.compaction import in_group_p
from ..._ir.program import Program, Variant
from ..._ir.signature import replaced
from ..._ir.structure import Trips
from ..._jax import Array, Eqn, Flag, Index
from ..._jax.graph import Env
from ..._lowering.pipeline import lowered
from ..._memory.plans import RevolvePlan
from ..._memory.schedule import Schedule
from ..._memory.widths import Widths
from ..backward import Sweep
from ..backward_needs import BackwardNeeds
from ..both_ways import before_sweep, run_both_ways
from ..forward import Forward, longest, run_plain, scalar
from ..store import Saved, Store
from ..strategies.choose import checkpointing, sweep_back
from .checkpoints import GroupSlots
from .lanes import Group, by_lane, lane_axes


def _descending(keys: Index) -> Index:
    """Returns the lanes in order of their `keys`, largest first. If all are equal, no sort runs."""
    lanes = _jax.vary_alike(lax.iota(np.int32, len(keys)), keys)[0]
    ranked = lambda: lax.sort((-keys, lanes), num_keys=1, is_stable=True)[1]
    return lax.cond(jnp.any(keys != keys[0]), ranked, lambda: lanes)


def _at(x: Array, index: Index) -> Array:
    """Returns `x[index]`, with any index that is out of range clipped."""
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def _marked_as_group(program: Variant) -> Variant:
    """Rewrites the step so that `in_group`, which a progress bar asks, is true in it."""

    def rule(eqn: Eqn, _: Env) -> list[Array] | None:
        return [~_jax.zeros(_jax.aval_of(eqn.outvars[0]))] if eqn.primitive is in_group_p else None

    asks = any(eqn.primitive is in_group_p for eqn in program.step.eqns)
    return program.rewrite(lambda values: program.apply(values, rule)) if asks else program


class _Round(NamedTuple):
    """What the loop over groups carries, going forward."""

    # The lanes that are in the group.
    ids: Index
    # How many lanes have had a place in the group so far.
    admitted: Index
    # Whether any lane in the group still has steps to take.
    going: Flag
    # The changing variables of the whole batch, by index.
    state: dict[int, Array]
    # The checkpoints of the whole batch, if the groups take any.
    stacks: list[Array]


@dataclasses.dataclass(frozen=True)
class Regrouped:
    """A batched program with its variant for one group, both after the lowering passes."""

    whole_batch: Program
    compacted: Program
    # The constants that the lowering passes appended to the variables of `compacted`.
    consts: list[Array]
    # The sizes of the `vmap`s that can be regrouped, innermost first.
    sizes: tuple[int, ...]
    # When the lanes part, and how many make a group.
    widths: Widths

    @staticmethod
    def of(program: Program) -> "tuple[Regrouped, list[Array]] | None":
        """Prepares to run `program` in groups, or returns `None` if its lanes are to stay together.

        Also returns the constants that the lowering passes appended to `whole_batch`.
        """
        compaction = program.compaction
        # A backward pass forms its groups by the lanes' counts, and so must be given those.
        uncounted = program.has_backward and program.trips is not Trips.COUNTED
        if compaction is None or compaction.widths is None or uncounted:
            return None
        if isinstance(compacted := program.compacted(compaction.widths.group), str):
            return None
        compacted, consts = lowered(_marked_as_group(compacted.unmasked()))
        whole_batch, appended = lowered(program.unmasked(), not compaction.starts_in_groups)
        # Groups start from where the whole batch left off, and the whole batch keeps up to date
        # only the variables that it needs itself.
        needed = lambda x: set(live(x, [*x.outputs, *x.backward], True, x.counters, x.has_backward))
        if not needed(compacted) <= needed(whole_batch):
            return None
        return Regrouped(
            whole_batch, compacted, consts, compaction.sizes, compaction.widths
        ), appended

    @property
    def _only_groups(self) -> bool:
        """Whether the lanes run in groups from the first step."""
        return self.widths.few >= math.prod(self.sizes)

    def _group(self, ids: Index) -> Group:
        return Group(self.whole_batch, self.compacted, self.sizes, ids)

    def _start_of(self, group: Group, values: Sequence[Array]) -> list[Array]:
        """Returns the operands of `compacted` for `group`, from the whole batch's `values`."""
        return group.take(values[: len(self.compacted.variables) - len(self.consts)]) + self.consts

    def _crowded(self, go: Flag, count: Index) -> Flag:
        """Whether all lanes are to take another step together, given their `GO` and `COUNT`."""
        whole_batch, widths = self.whole_batch, self.widths
        go, count = by_lane(whole_batch, go), by_lane(whole_batch, count)
        # A lane counts as running for `patience` steps after it has finished.
        recent = go | (count > jnp.max(count) - widths.patience) if widths.patience else go
        crowded = jnp.sum(jnp.any(recent, axis=1), dtype=jnp.int32) > widths.few
        return crowded & jnp.any(go) if widths.patience else crowded

    def forward(self, values: list[Array]) -> tuple[list[Array], Saved | None]:
        """Runs a program that has no backward variables: all lanes together, and then in groups.

        Returns a value for each variable, and the checkpoints if the program saves any.
        """
        whole_batch, layout = self.whole_batch, self.whole_batch.saves
        roots = [whole_batch.go, *whole_batch.outputs, *(layout.variables if layout else ())]
        if layout is None:
            at_parting = (
                values
                if self._only_groups
                else run_plain(whole_batch, values, roots, self._crowded)
            )
            return self._in_groups(at_parting, roots, None, [])[0], None
        plan, zero, slots = (
            layout.plan,
            scalar(whole_batch, 0),
            GroupSlots.of(whole_batch, layout.plan),
        )
        store = Store.of_checkpoints(whole_batch, layout.variables, plan.rows)
        # The first state is always stored, since the lanes may take no step together.
        store = store.write(zero, [values[i] for i in layout.variables])
        at_parting, schedule = values, Schedule.regular(slots.shared, zero)
        if not self._only_groups:
            # The steps that all lanes take together use only their share of the slots.
            together = checkpointing(dataclasses.replace(plan, slots=slots.shared))
            at_parting, saved = together.forward(
                whole_batch, values, roots, layout.variables, self._crowded, store=store
            )
            store, schedule = saved.store, saved.schedule
        origin, stacks = slots.origin(longest(at_parting[whole_batch.count])), store.stacks
        if not slots.dense:
            schedule = slots.marked(schedule, origin, jnp.any(at_parting[whole_batch.go]))
        if slots.size > 1:
            due = functools.partial(slots.due, origin)
            finals, stacks = self._in_groups(at_parting, roots, due, stacks)
        else:
            finals = self._in_groups(at_parting, roots, None, [])[0]
        store = store.replace(stacks=stacks)
        return finals, Saved(store, schedule, plan, layout.variables, slots.dense)

    def _in_groups(
        self,
        values: list[Array],
        roots: list[int],
        due: Callable[[Index], tuple[Index, Index]] | None,
        stacks: list[Array],
    ) -> tuple[list[Array], list[Array]]:
        """Runs every unfinished lane to its end, in one group that waiting lanes refill.

        Args:
            values: The variables of the whole batch at the step where the lanes part.
            roots: The variables whose final values are wanted.
            due: Maps the lanes' counts to the slot that each writes now, or -1, and the steps to
                its next checkpoint. It is `None` if groups take no checkpoints.
            stacks: The checkpoints of the whole batch, to which each lane adds its own.

        Returns:
            A value for each variable of the whole batch, and the new `stacks`.
        """
        whole_batch, compacted, width = self.whole_batch, self.compacted, self.widths.group
        running = lambda program, go: jnp.any(by_lane(program, go), axis=1)
        unfinished = running(whole_batch, values[whole_batch.go]).astype(jnp.int32)
        # `order` lists the `total` unfinished lanes first.
        order, total = _descending(unfinished), jnp.sum(unfinished, dtype=jnp.int32)

        def one_round(old: _Round) -> _Round:
            """Runs the group until it is due a refill, and replaces its finished lanes."""
            group = self._group(old.ids)
            loop = Forward(compacted, self._start_of(group, replaced(values, old.state)), roots)
            # Once no lane is waiting, the group runs until all its lanes have finished.
            refill_at = jnp.where(old.admitted < total, np.int32(self.widths.refill_at), 0)
            busy = lambda x: (
                jnp.sum(running(compacted, x[compacted.go]), dtype=jnp.int32) > refill_at
            )

            def to_a_checkpoint(carry: tuple) -> tuple:
                """Writes the checkpoints that are due, and steps until any lane is due another."""
                assert due is not None and whole_batch.saves is not None
                state, stacks = carry
                active = running(compacted, state[compacted.go])
                slots, steps = due(jnp.max(by_lane(compacted, state[compacted.count]), axis=1))
                slots, pairs = (
                    jnp.where(active, slots, -1),
                    zip(whole_batch.saves.variables, stacks),
                )
                stacks = [group.put_one(i, x, state.get(i, x), slots) for i, x in pairs]
                steps = jnp.min(jnp.where(active, steps, MAX_COUNT))
                going = lambda carry: (carry[0] > 0) & busy(carry[1])
                step = lambda carry: (carry[0] - 1, loop.step(carry[1]))
                return lax.while_loop(going, step, (steps, state))[1], stacks

            if due is None:
                state, stacks = lax.while_loop(busy, loop.step, loop.start), old.stacks
            else:
                carry = loop.start, old.stacks
                state, stacks = lax.while_loop(lambda c: busy(c[0]), to_a_checkpoint, carry)
            active = running(compacted, state[compacted.go])
            # Each finished lane gives its place to the next lane in `order`, while any is waiting.
            places = old.admitted + jnp.cumsum(~active, dtype=jnp.int32) - 1
            enters = ~active & (places < total)
            ids = jnp.where(enters, _at(order, places), old.ids)
            admitted = old.admitted + jnp.sum(enters, dtype=jnp.int32)
            return _Round(
                ids, admitted, jnp.any(active | enters), group.put(old.state, state), stacks
            )

        moving = live(compacted, [compacted.count, *roots], effects=True)
        if width == 1:
            # A lone lane runs to its end in one round, so only its results are put back.
            moving = [i for i in moving if i in (*compacted.counters, *roots)]
        first = _Round(
            order[:width],
            scalar(whole_batch, width),
            total > 0,
            {i: values[i] for i in moving},
            stacks,
        )
        # The first `admitted` lanes of `order` have finished or are in the group. Each round either
        # admits another lane or finishes all that are left, so this loop ends.
        last = lax.while_loop(lambda x: x.going, one_round, first)
        return replaced(values, last.state), last.stacks

    def both_ways(self, values: list[Array], given: Saved | None) -> list[Array]:
        """Runs a program that has backward variables: back in groups, and then all lanes together.

        `given` are the checkpoints of the first pass, if any. Returns the final value of each
        variable.
        """
        whole_batch, widths = self.whole_batch, self.widths
        counts = values[whole_batch.limit]
        lengths = jnp.max(by_lane(whole_batch, counts), axis=1)
        order = _descending(lengths)
        if self._only_groups:
            return self._back_in_groups(values, given, lengths, order, scalar(whole_batch, 0))
        # The lanes' counts give the step at which `_crowded` turned false in the first pass.
        parted = jnp.minimum(_at(lengths, order[widths.few]) + widths.patience, jnp.max(lengths))

        # Prepare the sweep over the steps that all lanes took together, as a loop that ends at
        # `parted`.
        stop_at_parting = {
            whole_batch.limit: jnp.minimum(counts, parted),
            whole_batch.go: values[whole_batch.go] & (parted > 0),
        }
        shorter, needs = replaced(values, stop_at_parting), BackwardNeeds(whole_batch)
        # A negative depth only marks that groups ran, and its size counts the shared checkpoints.
        shared = given and given.at_depth(jnp.maximum(jnp.abs(given.schedule.depth), 1))
        at_parting, saved, undo_logs = before_sweep(needs, shorter, shared, whole_state=True)
        sweep = Sweep(needs, at_parting, shorter[whole_batch.limit], undo_logs)
        if needs.restores and saved is not None:
            # No forward pass has run, so the state from which the groups start is replayed from the
            # latest checkpoint.
            some_go_on = jnp.any(lengths > parted)
            state = sweep.last_state(saved, some_go_on)
            at_parting = replaced(at_parting, dict(zip(needs.state, state)))
            saved = checkpointing(saved.plan).ending_at(saved, state, some_go_on)
        # The groups take the backward variables to step `parted`, and the sweep goes on from there.
        at_parting[whole_batch.limit] = counts
        return sweep_back(
            sweep, saved, self._back_in_groups(at_parting, given, lengths, order, parted)
        )

    def _back_in_groups(
        self, values: list[Array], given: Saved | None, lengths: Index, order: Index, parted: Index
    ) -> list[Array]:
        """Takes each lane from step `parted` to its end, and its backward variables back there.

        Args:
            values: The variables of the whole batch. The forward ones are at step `parted`, and the
                backward ones are at each lane's last step.
            given: The checkpoints of the first pass, if any.
            lengths: The number of steps that each lane took.
            order: The lanes from the longest to the shortest, which is the order of the groups.
            parted: The step at which the lanes parted.

        Returns:
            A value for each variable, with the backward variables at step `parted` and the forward
            outputs at their ends.
        """
        whole_batch, compacted, width = self.whole_batch, self.compacted, self.widths.group
        total = jnp.sum(lengths > parted, dtype=jnp.int32)
        changed = [
            i for i in whole_batch.moving if i in whole_batch.backward or i in whole_batch.outputs
        ]
        changed = [i for i in changed if i not in whole_batch.counters]
        # If the lanes took no checkpoints in groups, each group runs forward again from `parted`.
        slots = None
        if given and whole_batch.restores and isinstance(given.plan, RevolvePlan):
            slots = GroupSlots.of(whole_batch, given.plan)
            slots = slots if slots.size > 1 else None
        if slots and whole_batch.restores:
            compacted = compacted.replace(
                restores=slots.layout_for(compacted, whole_batch.restores)
            )

        def one_group(carry: tuple[Index, dict[int, Array]]) -> tuple[Index, dict[int, Array]]:
            done, state = carry
            # The last group may overlap the one before. The lanes that are there `again` get
            # `parted` as their limit, and so take no step.
            first = jnp.minimum(done, len(order) - width)
            ids = lax.dynamic_slice(order, [first], [width], allow_negative_indices=False)
            group = Group(whole_batch, compacted, self.sizes, ids)
            start = self._start_of(group, replaced(values, state))
            again = first + lax.iota(np.int32, width) < done
            limit = jnp.where(group.spread(compacted.limit, again), parted, start[compacted.limit])
            start[compacted.limit], start[compacted.go] = limit, parted < limit
            start[compacted.count] = jnp.minimum(limit, parted)
            ends = jnp.where(again, parted, _at(lengths, ids))
            saved = slots and given and slots.for_group(group, given, start, parted, ends)
            finals = run_both_ways(compacted, start, saved, parted)
            if len(order) % width:
                # Masked steps change the cotangent of a table that they overwrite, and only the
                # real steps that follow make up for that. So those lanes keep what they had.
                for i in (i for i in changed if lane_axes(compacted, i)):
                    if not compacted.variables[i].absent:
                        finals[i] = jnp.where(group.spread(i, again), start[i], finals[i])
            return done + width, group.put(state, finals)

        start = scalar(whole_batch, 0), {i: values[i] for i in changed}
        state = lax.while_loop(lambda carry: carry[0] < total, one_group, start)[1]
        state |= {
            whole_batch.count: values[whole_batch.limit],
            whole_batch.go: jnp.zeros_like(values[whole_batch.go]),
        }
        return replaced(values, state)
