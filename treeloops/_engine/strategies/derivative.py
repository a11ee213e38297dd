"""A derivative that partial evaluation is splitting into its first pass and its linear part.

The input is a *separated* program, in which no equation has both known and unknown results, and the
set of its unknown variables, which are the tangents. The *first pass* runs the known variables, and
the *linear part* runs the tangents. `Derivative` finds what the linear part needs from the first
pass, and has the building blocks from which each strategy assembles the two parts.

A *residual* is a known value of a step that the linear part reads, and a *tape* has a row of
residuals for each step. A *table* is a large array that a step accesses a few rows at a time. It is
*append-only* if its rows never change once they can be read.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

from ... import _jax
from ..._analysis.chains import chain, chained
from ..._analysis.liveness import live
from ..._analysis.planning import first_pass_plan
from ..._analysis.residuals import cut
from ..._in_place.undo_log import undo_logged
from ..._ir.primitive import bind
from ..._ir.program import Derived, Program, Variant
from ..._ir.signature import Checkpointed, Operands, Results
from ..._ir.structure import Trips
from ..._ir.variables import Kind
from ..._jax import Array, Index, Size, Var, avals_of, ops
from ..._jax.graph import anywhere_in, is_in, vars_in
from ..._memory.plans import TapePlan
from ..._memory.sizes import num_bytes
from ..._rewrites.effects import without_effects
from ..._rewrites.separate import known_part
from ..store import Store


@dataclasses.dataclass(frozen=True)
class Parts:
    """A derivative, once its known part has run."""

    # The results of the known part.
    known: Results[Array]
    # The linear part, which has not been bound yet, and its operands.
    linear: Program
    operands: Operands[Array]


def _counted(program: Program, values: Sequence[Array], outs: Sequence[Array]) -> list[Array]:
    """Returns the step's results `outs`, with counters that stop the loop exactly at its `LIMIT`.

    `values` are the step's inputs. The linear part has the first pass's count as its limit, so it
    takes the same steps even if rounding would now change the loop's condition.
    """
    outs = list(outs)
    outs[program.count] = values[program.count] + values[program.go].astype(jnp.int32)
    outs[program.go] = outs[program.count] < values[program.limit]
    return outs


def retracing(program: Variant) -> Derived:
    """Rewrites a loop that may stop early, so that it takes as many steps as its first pass did."""
    if program.trips is not Trips.EARLY_EXIT:
        return program, []
    return program.rewrite(lambda xs: _counted(program, xs, program.apply(xs))), []


def _checked(program: Program) -> list[int]:
    """Returns the variables whose updates pass through a check such as `equinox.error_if`."""
    checks = [e for e in program.step.eqns if anywhere_in(e, ops.is_pure_callback)]
    checked = program.step.dependents(var for eqn in checks for var in eqn.outvars)
    return [i for i in program.moving if is_in(program.outs[i], checked)]


def _after(count: Index, checked: Sequence[Array]) -> Index:
    """Returns `count`, with a false dependency on `checked`.

    A check like `error_if` runs only if the value that passes through it is used. A gradient alone
    may use none of the first pass but its step count, and the compiler would then delete the check.
    A count is never negative, so this changes nothing; but the compiler cannot know that, and so
    must compute `checked`, with its checks, before the backward pass can start.
    """
    for x in checked:
        usable = not jnp.issubdtype(x.dtype, jax.dtypes.extended) and 0 not in x.shape
        if usable and _jax.varying(jax.typeof(x)) <= _jax.varying(jax.typeof(count)):
            count = jnp.where((count < 0) & jnp.any(x.astype(bool)), 0, count)
    return count


class Derivative:
    """A separated program, with its variables sorted by their part in the derivative.

    Attributes:
        program: The separated program.
        values: The first value of each variable. Those of the unknown variables are tracers.
        unknown: The variables of the linear part.
        linear: The same variables, in order.
        known: All the other variables.
        fixed: The known variables that are the same at every step.
        checked: The known variables that pass through a run-time check.
        tables: The append-only tables, which the linear part reads at their final values.
        state: The other known variables that the linear part needs again at each step.
        versions: Maps each value that one of `tables` has during a step to the table's variable.
        residuals: The values that a tape would hold for each step.
    """

    def __init__(self, program: Program, unknown: set[int], values: list[Array]) -> None:
        self.program, self.unknown, self.values = program, unknown, values
        self.linear = sorted(unknown)
        self.known = [i for i in range(len(program.variables)) if i not in unknown]
        self.fixed = [i for i in program.fixed if i not in unknown]
        self.checked = [i for i in _checked(program) if not (i in unknown or i in program.counters)]

        roots = unknown.intersection(program.moving)
        needed = live(without_effects(program), roots, given=program.counters, inverse=True)
        needed = [i for i in needed if i not in unknown]
        self.tables = [i for i in needed if program.variables[i].kind is Kind.APPEND_ONLY]
        self.state = [i for i in needed if program.variables[i].kind is not Kind.APPEND_ONLY]
        # The final value of an append-only table can stand for every version, so none is a
        # residual.
        self.versions = {
            var: i
            for i in set(chained(program)).intersection(self.tables)
            for var in vars_in(chain(program.step, program.outs[i]))
        }
        self.residuals = self._cut([*program.ins(self.fixed), *self.versions])

    def _cut(self, fixed: Sequence[Var]) -> list[Var]:
        """Returns the residuals of a step, if the linear part has the values `fixed` at no cost."""
        program = self.program
        return cut(
            program.step,
            early_outs=[program.outs[i] for i in self.known],
            late_outs=[program.outs[i] for i in self.linear],
            late_ins=program.ins(self.linear),
            fixed=fixed,
            given=program.ins([program.go, program.count]),
            effects=False,
        ).residuals

    def residuals_without_outer_tables(self) -> list[Var] | None:
        """Returns residuals with which the linear part needs no table that an outer loop rewrites.

        The outer loop would have to copy such a table for the linear part to keep it. Returns
        `None` if the linear part needs no such table, if the table has a read log, or if a tape of
        these residuals has no static size or would cost more than the copy.
        """
        program, steps = self.program, self.program.max_steps
        outer = {i for i in self.known if program.variables[i].outer_rewrites}
        if not (outer and isinstance(steps, int)) or any(
            program.variables[i].read_log for i in outer
        ):
            return None
        outs = [program.outs[i] for i in (*self.linear, *self.state)]
        used = program.step.needed(outs)[1]
        table_bytes = num_bytes(program.avals[i] for i in outer if program.step.invars[i] in used)
        versions = [var for var, i in self.versions.items() if i not in outer]
        residuals = self._cut([*program.ins(i for i in self.fixed if i not in outer), *versions])
        tape_bytes = steps * num_bytes(avals_of(residuals))
        if isinstance(first_pass_plan(program, self.state, self.residuals), TapePlan):
            # The loop would be taped anyway, so only the growth of the tape counts.
            tape_bytes -= steps * num_bytes(avals_of(self.residuals))
        return residuals if table_bytes and tape_bytes <= table_bytes else None

    def leave_out_tables(self) -> int | None:
        """Removes from `state` the tables that need no checkpoints.

        Such a table has a log of the rows that were read from it, or an undo log of the rows that
        were overwritten. Returns the bytes of the undo logs, or `None` if no table was removed.
        """
        state = [i for i in self.state if not self.program.variables[i].read_log]
        undo_logs = undo_logged(self.program, state, self.residuals)
        before, self.state = self.state, [i for i in state if i not in undo_logs]
        return None if self.state == before else sum(undo_logs.values())

    def run_known(
        self, program: Program, values: list[Array], more: Iterable[int]
    ) -> Results[Array]:
        """Binds the known part of `program` on `values`, and returns its results.

        `program` is `self.program`, perhaps with further variables. The results include the final
        values that `linear_part` reads, and those of the variables `more`.
        """
        outputs = [*program.outputs, program.count, *self.tables, *self.checked, *more]
        known, kept = known_part(program.returning(outputs).replace(restores=None), self.unknown)
        return bind(known, Operands(values).pick(kept)).spread(kept)

    def linear_part(self, program: Program, results: Results[Array]) -> tuple[Program, list[Array]]:
        """Makes `program` the linear part of a first pass that gave `results`.

        Returns that program, and the first values of the variables that it shares with
        `self.program`.
        """
        values = list(self.values)
        for i in self.tables:
            values[i] = results.finals[i]
        # The linear part takes its number of steps from the first pass. A loop of fixed length does
        # so only if it has checks, which that dependency keeps alive.
        trips = Trips.FIXED if program.trips is Trips.FIXED and not self.checked else Trips.COUNTED
        if trips is Trips.COUNTED:
            checked = [results.finals[i] for i in self.checked]
            values[program.limit] = _after(results.finals[program.count], checked)
        outputs = tuple(i for i in self.program.outputs if i in self.unknown)
        # In the derivative of a first pass, the linear part saves the checkpoints of the tangents.
        saves = self.program.saves
        saved = tuple(i for i in saves.variables if i in self.unknown) if saves else ()
        saves = Checkpointed(saves.plan, saved) if saves and saved else None
        return program.replace(outputs=outputs, saves=saves, trips=trips, separated=True), values

    def blank_tape(self, rows: Size) -> list[Array]:
        """Returns a stack of so many `rows` of zeros for each residual."""
        axes = _jax.varying(self.program.avals[self.program.count])
        return Store.allocate(avals_of(self.residuals), rows, axes).stacks

    def slot(self, values: Sequence[Array]) -> Index:
        """Returns the row of the tape for the step whose inputs are `values`.

        All lanes step together, so the row is the count of the longest lane.
        """
        return jnp.max(values[self.program.count], initial=jnp.int32(0))

    def record(self, values: list[Array]) -> list[Array]:
        """Takes a step, and writes its residuals to the tape.

        `values` and the result both hold the program's variables, and then the stacks of the tape.
        """
        program, n = self.program, len(self.program.variables)
        env = dict(zip(program.step.invars, values))
        outs = program.step.compute(env, [*program.outs, *self.residuals], effects=True)
        tape = Store(values[n:], transformable=True)
        return outs[:n] + tape.write(self.slot(values), outs[n:]).stacks

    def play(self, values: list[Array], residuals: list[Array], outs: list[Array]) -> list[Array]:
        """Takes the linear part of a step, from the inputs `values` and the step's `residuals`.

        Returns a copy of `outs`, a list of all variables, with new tangents and counters.
        """
        program, graph, outs = self.program, self.program.step, list(outs)
        at_hand = [program.go, program.count, *self.fixed, *self.linear]
        env = {graph.invars[i]: values[i] for i in at_hand}
        env.update((var, values[i]) for var, i in self.versions.items())
        env.update(zip(self.residuals, residuals))
        for i, out in zip(self.linear, graph.compute(env, [program.outs[i] for i in self.linear])):
            outs[i] = out
        return _counted(program, values, outs)
