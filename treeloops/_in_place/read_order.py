"""Ordering the reads of a table before the write that replaces the table.

A *table* is a large array that a step reads or writes a few rows at a time, and each write makes a
new *version* of it. XLA copies an array unless it can prove that every read finishes before the
array is overwritten. `reads_first` reorders the equations of a step, and `order_reads` adds
barriers as the engine evaluates the step, so that XLA finds that proof.
"""

import copy
from collections.abc import Sequence

import jax
from jax import lax

from .. import _jax
from .._analysis.chains import operands_read, previous_versions, written_by
from .._ir.access import is_read, is_write
from .._jax import Array, Eqn, Index, Var, aval_of, ops
from .._jax.calls import branches
from .._jax.graph import Env, Graph, Rule, is_in, operands, retrace, vars_in


def reads_first(graph: Graph) -> Graph:
    """Returns `graph` with each write put off until the other uses of the old version have run.

    A use that depends on the write has to stay after it. If nothing moves, the result is `graph`
    itself.
    """
    eqns, users = list(graph.eqns), graph.users()
    place = {id(eqn): i for i, eqn in enumerate(eqns)}
    for new, old in previous_versions(graph).items():
        write, delayed_values, delayed, early = graph.producer[new], set(), [], []
        readers = users[old] if isinstance(old, Var) else [write]
        start, stop = place[id(write)], max(place[id(eqn)] for eqn in readers) + 1
        # Between the write and the last use of the old version, delay the write and whatever
        # depends on it. Side effects keep their order.
        for eqn in eqns[start:stop]:
            waits = eqn is write or not delayed_values.isdisjoint(vars_in(eqn.invars))
            waits = waits or (ops.has_effects(eqn) and any(map(ops.has_effects, delayed)))
            (delayed if waits else early).append(eqn)
            delayed_values.update(eqn.outvars if waits else ())
        eqns[start:stop] = early + delayed
        place.update((id(eqn), i) for i, eqn in enumerate(early + delayed, start))
    if all(a is b for a, b in zip(eqns, graph.eqns)):
        return graph
    reordered = copy.copy(graph)
    reordered.eqns = eqns
    return retrace(graph, reordered)


def _fence(tables: list[Array], rows: list[Array], count: Index) -> tuple[list[Array], list[Array]]:
    """Returns `tables` and `rows` unchanged, but only once all of them have been computed.

    `count` is a step count whose value the compiler does not know.
    """

    def barrier(*args: list[Array]) -> tuple:
        return lax.optimization_barrier(args)

    def conditional(*args: list[Array]) -> tuple:
        # XLA's CPU compiler in JAX 0.10 removes a barrier before it fuses, but it cannot see
        # through a conditional. `count` is never negative, so the first branch is always taken.
        blank = [_jax.zeros(jax.typeof(x)) for x in rows]
        return lax.cond(count != -1, barrier, lambda xs, _: barrier(xs, blank), *args)

    return lax.platform_dependent(tables, rows, cpu=conditional, default=barrier)


def _cond_in_place(
    eqn: Eqn, args: Sequence[Array], tables: dict[int, int], count: Index
) -> list[Array]:
    """Evaluates a `cond` that writes to tables, as one loop of zero or one steps for each branch.

    XLA updates the state of a loop in place, but may copy the result of a conditional. `tables`
    maps each result that is a table to the operand that it updates.
    """
    outs = [
        args[tables[i]] if i in tables else _jax.zeros(aval_of(var))
        for i, var in enumerate(eqn.outvars)
    ]
    for j, graph in enumerate(branches(eqn)):
        # The state is whether the branch has still to run, and the results of the `cond` so far.
        def run(state: tuple, graph: Graph = graph) -> tuple:
            inputs = list(args)
            for out, operand in tables.items():
                inputs[operand] = state[1][out]
            results = graph(*inputs[1:], rule=order_reads(graph, count))
            return ~state[0], [
                _jax.conform(x, jax.typeof(old)) for x, old in zip(results, state[1])
            ]

        outs = lax.while_loop(lambda state: state[0], run, (args[0] == j, outs))[1]
    return outs


def order_reads(graph: Graph, count: Index) -> Rule:
    """Returns a rule that finishes each read of a table before the write that follows the read.

    Otherwise XLA fuses the read into its consumers, can no longer tell that they run first, and
    copies the whole table at every step to be safe. A read between two writes also waits for the
    first write, or XLA would repeat that write inside the read's kernel. `count` is any traced
    integer that is never negative, such as the number of the step.
    """
    # The versions that a plain write produces, as opposed to a `cond` or an inner loop.
    written = {var for var in previous_versions(graph) if is_write(graph.producer[var])}
    # Maps each version that is overwritten to the equation that overwrites it.
    writer = {
        old: graph.producer[new]
        for new, old in previous_versions(graph).items()
        if isinstance(old, Var)
    }

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        read = [var for i in operands_read(eqn) if is_in(var := eqn.invars[i], writer)]
        if is_read(eqn) and (just_written := [var for var in read if var in written]):
            env.update(zip(just_written, _fence([env[var] for var in just_written], [], count)[0]))
        if ops.is_cond(eqn) and (tables := written_by(eqn)):
            outs = _cond_in_place(eqn, operands(eqn, env), tables, count)
        elif not read:
            return None
        else:
            outs = _jax.rebind(eqn, operands(eqn, env))
        overwritten_later = [var for var in read if writer[var] is not eqn]
        if overwritten_later:
            # The write will take the table from the fence, and so has to wait for the rows read.
            tables, outs = _fence([env[var] for var in overwritten_later], outs, count)
            env.update(zip(overwritten_later, tables))
        return outs

    return rule
