"""Scanning over a stack of tables, such as a cache for each layer, without copying any of them.

A *table* is a large array that a step reads or writes a few rows at a time. In the pattern that
this pass recognises, each step of an inner scan takes one table from `xs`, touches a few rows, and
puts the table in `ys`. That *round trip* copies the whole stack at each step of the outer loop. In
the rewritten scan, `ys` starts as `xs`, and the step touches those rows in the stack itself.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from .. import _jax
from .._analysis.chains import chain
from .._ir.access import as_windows, is_read, is_write
from .._ir.program import Program
from .._ir.rows import Access, put_p, take_p
from .._ir.slices import read, write
from .._ir.structure import Trips
from .._ir.variables import Kind
from .._jax import Array, Eqn, Index, Var, avals_of
from .._jax.graph import Env, is_in, operands, vars_in
from .._jax.indexing import Layout


def takes_a_table(eqn: Eqn) -> bool:
    """Whether `eqn` takes one row of a stack of arrays, as a scan does from its `xs`."""
    if eqn.primitive is not take_p or Access.of(eqn) != Access(0, None):
        return False
    (stack, index), limit = avals_of(eqn.invars[:2]), eqn.invars[2]
    # A limit below the size of the stack would turn some rows into zeros.
    whole = isinstance(limit, _jax.Literal) and limit.val == stack.shape[0]
    return bool(whole) and not index.ndim and stack.ndim > 1


def _round_trips(program: Program) -> dict[int, tuple[int, Eqn]]:
    """Finds each of the `ys` that is one of the `xs` with some rows written.

    The result maps the variable of such a `ys` to the variable of its `xs`, and to the equation
    that takes a table from that `xs`. Only an `xs` that an outer loop rewrites is considered.
    """
    graph, trips = program.step, {}
    outer_rewrites = {
        graph.invars[i]: i for i in program.fixed if program.variables[i].outer_rewrites
    }
    for i in program.where(lambda x: x.kind is Kind.APPEND_ONLY and x.role is None):
        put_back = graph.producer[out] if is_in(out := program.outs[i], graph.producer) else None
        if (
            put_back is None
            or put_back.primitive is not put_p
            or put_back.invars[0] is not graph.invars[i]
        ):
            continue
        *versions, first = chain(graph, put_back.invars[2])
        take = graph.producer[first] if is_in(first, graph.producer) else None
        if not (take and takes_a_table(take) and is_in(stack := take.invars[0], outer_rewrites)):
            continue
        # The `ys` can start as the `xs` only if the scan visits every row, and puts each table back
        # in the row that it came from. The table must change by plain writes, and go to just one
        # `ys`.
        every_row = program.trips is Trips.FIXED and program.avals[i].shape[0] == program.max_steps
        same_row = (
            Access.of(put_back) == Access(0, None, "fill") and put_back.invars[1] is take.invars[1]
        )
        only_writes = all(is_write(graph.producer[var]) for var in vars_in(versions))
        first_use = not any(other is take for _, other in trips.values())
        if every_row and same_row and only_writes and first_use and i in program.outputs:
            if program.avals[i] == program.avals[outer_rewrites[stack]]:
                trips[i] = outer_rewrites[stack], take
    return trips


def _access_in_stack(eqn: Eqn, args: Sequence[Array], stack: Array, row: Index) -> Array:
    """Evaluates a read or a write of the table `stack[row]` on the stack itself.

    The result is the rows that were read, or the new stack.
    """
    windows = as_windows(eqn, args)
    starts, layout = windows.starts, windows.layout.behind(1, indexed=True)
    at = starts.ndim - 1
    starts = jnp.concatenate([jnp.broadcast_to(row, (*starts.shape[:-1], 1)), starts], axis=at)
    if windows.values is None:
        return windows.result(read(stack, starts, layout).squeeze(at))
    return write(stack, starts, jnp.expand_dims(windows.values, at), layout, windows.mode)


def in_the_stack(program: Program) -> tuple[Program, dict[int, int]]:
    """Rewrites a scan so that each round trip of a table accesses the stack itself.

    Returns the new program, and a map from the variable of each rewritten `ys` to the variable of
    its `xs`. The caller must pass the value of that `xs` as the first value of the `ys`.
    """
    trips, graph = _round_trips(program), program.step
    if not trips:
        return program, {}
    # `starts` maps each table that is taken from an `xs` to the `ys` that now holds the table.
    # `ends` are the results of putting the tables back, and `versions_written` are the versions in
    # between.
    starts = {taken.outvars[0]: graph.invars[i] for i, (_, taken) in trips.items()}
    ends = set(vars_in(program.outs[i] for i in trips))
    versions_written = {
        v for var in ends for v in vars_in(chain(graph, graph.producer[var].invars[2]))
    }

    def step(values: list[Array]) -> list[Array]:
        # Maps each version of a table to the stack that holds it, and to its row there.
        views: dict[Var, tuple[Array, Index]] = {}

        def view(var: Var, stack: Array, row: Index) -> list[Array]:
            """Records that `var` is `stack[row]`, and reads that whole table as its value.

            The read is dropped as dead code unless some operation needs the whole table.
            """
            views[var] = stack, row
            return [read(stack, row[None], Layout((1, *stack.shape[1:]), (0,))).squeeze(0)]

        def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
            if not (is_read(eqn) or is_write(eqn)):
                return None
            out, table, args = eqn.outvars[0], eqn.invars[0], operands(eqn, env)
            if out in starts:
                return view(out, env[starts[out]], args[1])
            # The stack already holds the table's last version, so nothing has to be put back.
            if out in ends:
                return [views[vars_in(eqn.invars[2:])[0]][0]]
            # A write that does not lead to the `ys` must not change the stack, so it works on a
            # copy.
            if not is_in(table, views) or (is_write(eqn) and out not in versions_written):
                return None
            result = _access_in_stack(eqn, args, *views[table])
            return view(out, result, views[table][1]) if is_write(eqn) else [result]

        return program.apply(values, rule)

    variables = [
        dataclasses.replace(x, kind=Kind.STATE, outer=True, outer_rewrites=True)
        if i in trips
        else x
        for i, x in enumerate(program.variables)
    ]
    variant = program.without_variants("it updates a stack of arrays in place")
    return variant.rewrite(step, variables), {i: stack for i, (stack, _) in trips.items()}
