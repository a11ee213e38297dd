"""Giving valid inputs to a lane that never starts, without copying a table for it.

A *lane* is one element of a `vmap`'s batch, and a *table* is a large array that a step accesses a
few rows at a time. A lane that never starts is usually made a copy of the *donor*, the first lane
that does start. For a table that an outer loop updates in place, that would be a copy at each outer
step. So the lane uses *donor reads* instead: at every step it is given the donor's state, and
whatever rows the donor reads from the table. It writes nothing.

`donor_read_tables` chooses the tables to treat so, and `with_donor_reads` rewrites the step.
"""

from collections.abc import Collection, Sequence

import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._analysis.chains import chain, chained, versions_written
from .._ir.access import is_read, is_write, write_if
from .._ir.primitive import bind, loop_p, program_of
from .._ir.program import Derived, Program
from .._ir.rows import select, take, to_front
from .._ir.variables import Flow, Kind
from .._jax import Array, Axis, Dim, Eqn, Flag, Size, Var, batching
from .._jax.graph import Env, is_in, operands, vars_in
from .._memory.sizes import num_bytes

# This primitive has only a batching rule. It exists only until the `vmap` that is being applied
# reaches it.
_from_donor_p = _jax.new_primitive("from_donor")


def from_donor(x: Array, started: Flag) -> Array:
    """Returns `x` if this lane `started`, and otherwise the `x` of the first lane that did."""
    return _from_donor_p.bind(*_jax.vary_alike(x, started))


def is_donor_read(eqn: Eqn) -> bool:
    return eqn.primitive is _from_donor_p


def _batch(axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
    if None in dims:
        # Either all lanes have the same `x`, or they agree on `started`, so there is nothing to
        # replace.
        return args[0], dims[0]
    x, started = (to_front(axis, y, dim, args) for y, dim in zip(args, dims))
    first = take(lax.stop_gradient(x), lax.argmax(started, 0, jnp.int32))
    return select(started, x, first[None]), 0


_from_donor_p.def_abstract_eval(lambda x, _: x)
batching.fancy_primitive_batchers[_from_donor_p] = _batch


def _only_writes(program: Program, i: int) -> bool:
    """Whether each version of table `i` comes from a write, or from an inner loop of such writes.

    `with_donor_reads` can mask only those. It cannot mask a write in a `cond` or in a backward
    pass.
    """

    def is_written(var: Var) -> bool:
        eqn = program.step.producer[var]
        if eqn.primitive is not loop_p or (inner := program_of(eqn)).has_backward:
            return is_write(eqn)
        return _only_writes(inner, inner.outputs[eqn.outvars.index(var)])

    return all(map(is_written, versions_written(program, i)))


def donor_read_tables(
    program: Program, borrowed: Collection[int], fed: Collection[int], lanes: Size
) -> set[int]:
    """Returns the tables that a lane which never starts should read from the donor.

    The set is empty unless the lane would otherwise copy a table that an outer loop carries.

    Args:
        program: The program of one lane.
        borrowed: The variables that the lane would otherwise copy from the donor.
        fed: The variables that a finished lane is given whole at each step. Donor reads would save
            no copy of those.
        lanes: The size of the `vmap`.
    """
    model, written_by_rows = program.origin.model, set(chained(program))
    primal = program.where(lambda x: x.flow is Flow.PRIMAL)
    moving = {i for i in program.moving if i in primal and i not in fed}
    tables = {
        i for i in moving if program.variables[i].kind is Kind.APPEND_ONLY or i in written_by_rows
    }
    outer = {i for i in borrowed if program.variables[i].outer and i not in fed}
    # A batch with donor reads cannot be compacted. So if there are enough lanes for compaction,
    # small tables are better copied.
    few = isinstance(lanes, int) and lanes * program.num_lanes < model.widths.fewest_lanes
    size = num_bytes(program.avals[i] for i in outer) // max(1, program.num_lanes)
    if (
        not outer
        or program.origin.batch_size
        or not (few or size >= model.in_place.least_batch_bytes)
    ):
        return set()
    # The lane takes the donor's state at each step, so it must read every changing table from the
    # donor, and not only those of the outer loop.
    only_writes = all(_only_writes(program, i) for i in tables & written_by_rows)
    return outer | tables if only_writes else set()


def with_donor_reads(program: Program, tables: Collection[int], started: Flag) -> Derived:
    """Rewrites the step so that a lane which never `started` reads `tables` from the donor.

    Such a lane's writes to `tables` are masked. Returns the new program, and the values of its new
    constants.
    """
    graph, written_by_rows = program.step, set(chained(program))
    ends = (program.outs[i] if i in written_by_rows else graph.invars[i] for i in tables)
    # Each write makes a new version of a table. These are all the versions in one step.
    versions = {var for end in ends for var in vars_in(chain(graph, end))}

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        table_operands = [i for i, atom in enumerate(eqn.invars) if is_in(atom, versions)]
        if not (table_operands or is_donor_read(eqn)):
            return None
        args = operands(eqn, env)
        if is_read(eqn) or is_donor_read(eqn):
            # A donor read that is already there was made for an enclosing loop, and is one more
            # read.
            return [from_donor(_jax.rebind(eqn, args)[0], started)]
        if is_write(eqn) and eqn.outvars[0] in versions:
            return [write_if(eqn, args, started)]
        # An inner loop gets donor reads of its own, for the tables that it only reads or updates in
        # place. Any other use of a table gets the donor's whole table.
        loop, inner_tables = program_of(eqn) if eqn.primitive is loop_p else None, []
        if loop and not loop.has_backward:
            written = (i for i, var in zip(loop.outputs, eqn.outvars) if var in versions)
            inner_tables = [i for i in {*loop.fixed, *written} if i in table_operands]
        for i in set(table_operands).difference(inner_tables):
            args[i] = from_donor(args[i], started)
        if loop is None or not inner_tables:
            return _jax.rebind(eqn, args)
        new, consts = with_donor_reads(loop, inner_tables, started)
        return loop.flat_results(bind(new, loop.operands(args).extended(consts)))

    variant = program.without_variants("a loop around it has lanes that may never start")
    return variant.retrace(lambda values: program.apply(values, rule))
