"""Builds the program of a traced loop, binds it, and turns its results back into PyTrees.

The input is a `TracedLoop`, which holds the user's condition and body as graphs. The output is a
`LoopResult`. A *program* repeats one step over a flat list of arrays, its *loop variables*, and has
no separate condition. So this module composes the step from the user's body, the writes of the
body's outputs, the user's condition, the counters and the progress bar.

Terms used here:

- A *table* is an array that is read or written a few rows at a time, such as a Buffer's data. It is
  *append-only* if rows are added to it and never changed, so that no checkpoint needs a copy.
- A loop runs in *lockstep* if devices, or the lanes of a named `vmap`, communicate in it. Each of
  them is a *member*, and all members take steps until the last one is done. See `lockstep.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
from jax import lax

from .. import _jax
from .._analysis.collectives import hoisted_casts
from .._analysis.copy_diagnostics import broken_by, with_copy_cause
from .._analysis.small_steps import is_small
from .._arguments.checks import MAX_COUNT
from .._in_place.append_only import prove_append_only
from .._in_place.normalise import Table, may_be_a_table
from .._in_place.pipeline import PreparedTables, prepare_tables
from .._ir.access import is_trim, trim
from .._ir.origin import Origin
from .._ir.program import Program, Variant, trace_step
from .._ir.rows import put, select
from .._ir.structure import Trips
from .._ir.variables import Kind, LoopVar, Role, Source
from .._jax import Array, Eqn, Flag, Index, Size, ops, types_of
from .._jax.graph import Env, anywhere_in, first_of, is_in, operands
from .._memory.sizes import num_bytes
from .._rewrites.discarded import without_discarded
from .carry import TracedLoop
from .errors.codes import first_error
from .keys import on_key_data
from .lockstep import Lockstep, Member
from .loop import Chunk, LoopResult, Settings


class _Variables(NamedTuple):
    """A loop's variables, grouped by purpose. They flatten to a program's list in this order."""

    # Whether to take another step. In lockstep, `go` and `steps` describe all members together.
    go: Flag
    steps: Index
    limit: Index
    # This member's own counters, if the loop runs in lockstep.
    member: Member | None
    # The last result of the user's condition. At the step limit it may be true while `go` is false.
    holds: Flag
    carry: list[Array]
    # The tables that collect the body's outputs, with a row for each step.
    ys: list[Array]
    # The code of the first error so far, if the loop can fail at all.
    error: Index | None


# Runs a program from the given first values of its variables, and returns the final value of each
# output by variable index. An adjoint supplies its own `Bind` in order to change the program.
Bind = Callable[[Variant, list[Array]], Mapping[int, Array]]


class Builder:
    """Makes one program from a traced loop, and runs it.

    The constructor analyses the loop, so that an adjoint can inspect the outcome before it calls
    `run`. `chunk` is given if the loop is one part of a longer one.
    """

    def __init__(
        self, loop: TracedLoop, settings: Settings, chunk: Chunk | None, origin: Origin
    ) -> None:
        self.loop, self.settings, self.chunk, self.origin = loop, settings, chunk, origin
        # The arrays of the first carry, and the positions of those that the body returns as it got
        # them.
        self.start, self.unchanged = loop.carry.arrays, loop.unchanged
        body, n = loop.body, len(self.start)
        # The values in the body that are the same at every step. The body's inputs are the carry,
        # the step's index, and then the constants.
        closure: Env = dict(zip(body.invars[n + 1 :], loop.body_consts))
        closure.update((body.invars[i], self.start[i]) for i in self.unchanged)
        self.closure = closure | hoisted_casts(body, closure)
        self.lockstep = Lockstep.of(loop, self.closure)
        # Maps each table of a Buffer to the Buffer's length. Both are positions in the carry.
        self.lengths = loop.carry.tables()
        # In lockstep a finished member's appends are undone, so nothing is append-only.
        self.proof = prove_append_only(body, loop.cond, {} if self.lockstep else self.lengths)

    @property
    def is_fixed(self) -> bool:
        """Whether the program is declared to take exactly `max_steps` steps."""
        # If XLA knew the count, it could close a progress bar before running the loop.
        return self.loop.cond is None and self.chunk is None and self.settings.progress is None

    @property
    def member_count_index(self) -> int:
        """The index of the variable that counts this member's steps, in a flat `_Variables`."""
        return 4 if self.lockstep else 1

    def _source(self, i: int) -> Source:
        """Describes carry array `i` for `explain`, with the reason if it has to be checkpointed."""
        carry, body = self.loop.carry, self.loop.body
        path, in_buffer = carry.names[carry.dynamic[i]].strip("`"), i in self.lengths
        source = Source(i, path, in_buffer, jnp.ndim(self.start[i]))
        if i in self.unchanged or i in self.proof.tables:
            return source
        if self.lockstep and in_buffer:
            return dataclasses.replace(source, rewritten_by="running in lockstep for a collective")
        made_by = body.producer[out] if is_in(out := body.outvars[i], body.producer) else None
        cause = self.proof.failed.get(i) or broken_by(body, out) or made_by
        return with_copy_cause(source, cause)

    def _carry_variables(self) -> list[LoopVar]:
        """Returns a `LoopVar` for each carry array. Raises if no checkpoint fits the budget."""
        kinds = dict.fromkeys(self.proof.tables, Kind.APPEND_ONLY)
        kinds |= dict.fromkeys(self.unchanged, Kind.CONST)
        lengths = {self.lengths[table] for table in self.proof.tables} - self.unchanged
        variables = [
            LoopVar(
                kinds.get(i, Kind.STATE),
                role=Role.LENGTH if i in lengths else None,
                source=self._source(i),
            )
            for i in range(len(self.start))
        ]
        max_bytes = self.origin.budget.max_bytes
        size = num_bytes(types_of(x for i, x in enumerate(self.start) if i not in kinds))
        if max_bytes is not None and max_bytes < size and not self.origin.budget.offload:
            raise ValueError(
                f"`max_bytes={max_bytes}` is less than one carry, which takes {size} "
                "bytes. At least one checkpoint has to fit."
            )
        return variables

    def _cond(self, carry: Sequence[Array], error: Index | None) -> tuple[Flag, Index | None]:
        """Evaluates the user's condition on `carry`.

        Returns whether the loop may go on, and the code of the first error so far. That code is
        `error`, or else the code of an error in the condition itself.
        """
        loop = self.loop
        if loop.cond is None:
            return jnp.array(True), error
        holds, *raised = loop.cond(*map(lax.stop_gradient, (*carry, *loop.cond_consts)))
        if error is None:
            return holds, None
        error = first_error(error, raised[0])
        # A Buffer's error stops a loop that has no step limit, which might otherwise wait for ever
        # on that Buffer. The error must not make the condition vary over new `shard_map` axes.
        stops = self.settings.max_steps is None and loop.errors.has_buffer_error
        if stops and _jax.varying(jax.typeof(error)) <= loop.axes:
            holds &= error == 0
        return holds, error

    def _body(self, old: _Variables) -> tuple[Index, list[Array]]:
        """Evaluates the user's body, and returns the step's index and the body's results.

        The results are the new carry, then the step's outputs, and then an error code if the loop
        can fail.
        """
        body, index, carry, rule = self.loop.body, old.steps, old.carry, self.proof.rule
        if self.lockstep and old.member:
            start = {i: x for i, x in enumerate(self.start) if i not in self.unchanged}
            index, carry = self.lockstep.feed(old.member, carry, start)
            rule = self.lockstep.rule(body, old.member)
        if self.settings.in_place:
            # A solver's step, which sets no `in_place`, guards its own divisions.
            rule = first_of(rule, without_discarded(body))
        if self.settings.reverse:
            index = cast(Size, self.settings.max_steps) - 1 - index
        env = {**dict(zip(body.invars, [*carry, index])), **self.closure}
        return index, body.compute(env, body.outvars, first_of(_without_derivative, rule), True)

    def _step(self, old: _Variables) -> _Variables:
        """Takes one step: runs the body, stores its outputs, and then asks the condition."""
        n, member = len(self.start), old.member
        index, outs = self._body(old)
        carry = list(map(_jax.conform, outs[:n], types_of(old.carry)))
        error = None if old.error is None else first_error(old.error, outs[-1])
        if member:
            # A finished member keeps its carry and its error, and a write to row -1 does nothing.
            index = jnp.where(member.active, index, -1)
            if_active = functools.partial(select, member.active)
            carry, error = jtu.tree_map(if_active, (carry, error), (old.carry, old.error))
        for i in self.unchanged:
            carry[i] = self.start[i]
        ys = [put(table, index, y, "fill") for table, y in zip(old.ys, outs[n:])]

        holds, error = self._cond(carry, error)
        count = old.steps + 1
        go = holds & (count < old.limit)
        if self.lockstep and member:
            holds = jnp.where(member.active, holds, old.holds)
            member = Member(go & member.active, member.steps + member.active.astype(jnp.int32))
            go = self.lockstep.going(member)
        if self.settings.progress is not None:
            shown = count if self.chunk is None else count + self.chunk.offset
            self.settings.progress.update(shown, self.loop.carry.build(carry))
        return _Variables(go, count, old.limit, member, holds, carry, ys, error)

    def _initial(self) -> _Variables:
        """Returns the variables before the first step, for which the condition is asked once."""
        loop, max_steps = self.loop, self.settings.max_steps
        most_steps = MAX_COUNT if max_steps is None else max_steps
        most_steps = min(most_steps, MAX_COUNT) if isinstance(most_steps, int) else most_steps
        limit = jnp.asarray(most_steps if self.chunk is None else self.chunk.limit, jnp.int32)
        count = jnp.zeros((), jnp.int32)
        outputs = loop.body.out_avals[len(self.start) :]
        # If the loop can fail, the body's last result is an error code and not an output.
        num_ys = len(outputs) - loop.can_fail
        error = _jax.vary(_jax.zeros(outputs[-1]), loop.axes) if loop.can_fail else None
        holds, error = self._cond(self.start, error)
        holds = _jax.vary(holds, loop.axes)
        go, member = holds & (count < limit), None
        if self.lockstep:
            member = Member(go, _jax.vary(count, loop.axes))
            go = self.lockstep.going(member)
        go, count, limit = _jax.vary_alike(go, count, limit)
        ys = [_jax.vary(_jax.stacked_zeros(y, most_steps), loop.axes) for y in outputs[:num_ys]]
        return _Variables(go, count, limit, member, holds, self.start, ys, error)

    def _tables(self, program: Program, carry_offset: int) -> dict[int, Table]:
        """Returns the variables that may be updated in place, with what the loop does to each.

        The candidates are the tables of Buffers and all large arrays. `carry_offset` is the index
        of the carry's first variable.
        """
        tables, truncates = {}, any(anywhere_in(eqn, is_trim) for eqn in program.step.eqns)
        # `Buffer.truncate` zeroes the rows past the new length, which touches the whole table. The
        # loop can leave that until its end, except under `ReversibleAdjoint`, where the stale rows
        # would count as errors of the inverse.
        truncates = truncates and self.origin.budget.inverse is None
        for i, (variable, aval) in enumerate(zip(program.variables, program.avals)):
            length = self.lengths.get(i - carry_offset)
            large = num_bytes([aval]) >= self.origin.model.in_place.least_table_bytes
            if may_be_a_table(aval) and (large or length is not None):
                rewritten = variable.kind is Kind.STATE
                # The table belongs to one Buffer, not a batch of them, and that Buffer's length
                # changes.
                has_moving_length = (
                    length not in (None, *self.unchanged) and not self.start[length].ndim
                )
                tables[i] = Table(
                    not variable.fixed, rewritten, truncates and rewritten and has_moving_length
                )
        return tables

    def _bind(self, initial: _Variables, carry: list[LoopVar], bind: Bind) -> _Variables:
        """Traces the step into a program, runs that with `bind`, and returns the final variables.

        `carry` describes the carry's variables, as `_carry_variables` returns them.
        """
        values, treedef = jtu.tree_flatten(initial)
        described = jtu.tree_map(lambda _: LoopVar(Kind.STATE), initial)._replace(
            go=LoopVar(Kind.STATE, role=Role.GO),
            steps=LoopVar(Kind.STATE, role=Role.COUNT),
            limit=LoopVar(Kind.CONST, role=Role.LIMIT),
            carry=carry,
            ys=[LoopVar(Kind.APPEND_ONLY)] * len(initial.ys),
        )
        step, variables, consts = trace_step(
            lambda xs: jtu.tree_leaves(self._step(treedef.unflatten(xs))),
            jtu.tree_leaves(described),
            types_of(values),
        )
        program = Variant(
            step,
            variables,
            outputs=tuple(i for i, variable in enumerate(variables) if not variable.fixed),
            max_steps=self.settings.max_steps,
            trips=Trips.FIXED if self.is_fixed else Trips.EARLY_EXIT,
            origin=self.origin,
            is_small=is_small(step.eqns, self.origin.model.layout),
        )
        carry_offset = len(jtu.tree_leaves(initial._replace(carry=[], ys=[], error=None)))
        lengths = {
            carry_offset + table: carry_offset + length for table, length in self.lengths.items()
        }
        prepared = PreparedTables(program, values + consts, {}, lengths)
        if self.settings.in_place:
            tables = {} if self.lockstep else self._tables(program, carry_offset)
            prepared = prepare_tables(prepared._replace(tables=tables))
        finals, tables = dict(bind(prepared.program, prepared.values)), prepared.tables
        for i in (i for i, table in tables.items() if table.untrimmed):
            # The loop postponed the zeroing that `truncate` does, so it is done once here.
            finals[i] = trim(finals[i], finals[lengths[i]])
        return treedef.unflatten(
            _jax.conform(finals[i], jax.typeof(x)) if i in finals else x
            for i, x in enumerate(values)
        )

    def run(self, bind: Bind = on_key_data) -> LoopResult:
        """Runs the loop. Its run-time errors are returned in the result, and are not yet raised."""
        loop, described = self.loop, self._carry_variables()
        final = self._initial()
        if self.settings.max_steps != 0:
            final = self._bind(final, described, bind)
        steps = final.member.steps if final.member else final.steps
        failures = () if final.error is None else loop.errors.failures(final.error)
        carry, ys = loop.carry.build(final.carry), loop.output.fill(final.ys)
        return LoopResult(carry, ys, steps, final.holds, failures)


def _without_derivative(eqn: Eqn, env: Env) -> Sequence[Array] | None:
    """Evaluates an `io_callback` that has no result, on operands that have no derivative.

    JAX refuses to differentiate any `io_callback`, although one with no result needs no derivative.
    For any other equation this rule returns `None`, which leaves the equation as it is.
    """
    if ops.is_io_callback(eqn) and not eqn.outvars:
        return _jax.rebind(eqn, [lax.stop_gradient(x) for x in operands(eqn, env)])
    return None
