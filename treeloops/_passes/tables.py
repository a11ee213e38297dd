"""Rewrites of a step that keep access to a table O(1).

A table is written along a *chain*: each write consumes the previous version. A link of
the chain is a write, or a `cond` or a nested loop with a chain inside it.
"""

import copy
import functools
import weakref
from collections.abc import Collection, Iterable, Sequence

import jax
from jax import lax

from .. import _jax
from .._ir.access import is_read, is_write, tapped, write_if
from .._ir.primitive import bind, loop_p, program_of
from .._ir.program import Derived, Program
from .._ir.signature import Results
from .._jax import Array, Atom, Eqn, Flag, Index, Var, aval_of, avals_of, ops
from .._jax.calls import branches, rebuild_cond
from .._jax.graph import Env, Graph, Rule, is_in, operands, retrace, vars_in

_links: "weakref.WeakKeyDictionary[Graph, dict[Var, Atom]]" = weakref.WeakKeyDictionary()


def written_by(eqn: Eqn) -> dict[int, int]:
    """From each result that is an updated table to the operand that it updates."""
    if is_write(eqn):
        return {0: 0}
    if ops.is_cond(eqn):
        sources = []
        for graph in branches(eqn):
            operand = {var: i + 1 for i, var in enumerate(graph.invars)}
            roots = (chain(graph, out)[-1] for out in graph.outvars)
            sources.append([operand[root] if is_in(root, operand) else None for root in roots])
        agreed = ((out, set(roots)) for out, roots in enumerate(zip(*sources)))
        return {out: min(roots) for out, roots in agreed if len(roots) == 1 and None not in roots}
    if eqn.primitive is loop_p:
        program = program_of(eqn)
        intact = set(chained(program))
        return {out: i for out, i in enumerate(program.outputs) if i in intact}
    return {}


def _previous(graph: Graph) -> dict[Var, Atom]:
    """From each version of a table to the one before."""
    if graph not in _links:
        _links[graph] = {
            eqn.outvars[out]: eqn.invars[operand]
            for eqn in graph.eqns
            for out, operand in written_by(eqn).items()
        }
    return _links[graph]


def chain(graph: Graph, last: Atom) -> list[Atom]:
    """The versions of a table, from `last` back to the first."""
    versions, previous = [last], _previous(graph)
    while is_in(version := versions[-1], previous):
        versions.append(previous[version])
    return versions


def sources_of(graph: Graph, tables: Collection[int]) -> dict[int, int]:
    """From each output that is a version of one of `tables`, to that input."""
    inputs = {graph.invars[i]: i for i in tables}
    firsts = (chain(graph, out)[-1] for out in graph.outvars)
    return {out: inputs[first] for out, first in enumerate(firsts) if is_in(first, inputs)}


def chained(program: Program) -> list[int]:
    """The variables that the step changes by writes to rows alone."""
    graph = program.step
    return [i for i in program.moving if chain(graph, program.outs[i])[-1] is graph.invars[i]]


def reads_first(graph: Graph) -> Graph:
    """`graph`, with each write put off until all else that can has used the version before."""
    eqns, users = list(graph.eqns), graph.users()
    place = {id(eqn): i for i, eqn in enumerate(eqns)}
    for new, old in _previous(graph).items():
        write, held, late, early = graph.producer[new], set(), [], []
        readers = users[old] if isinstance(old, Var) else [write]
        start, stop = place[id(write)], max(place[id(eqn)] for eqn in readers) + 1
        for eqn in eqns[start:stop]:
            waits = eqn is write or not held.isdisjoint(vars_in(eqn.invars))
            waits = waits or (ops.has_effects(eqn) and any(map(ops.has_effects, late)))
            (late if waits else early).append(eqn)
            held.update(eqn.outvars if waits else ())
        eqns[start:stop] = early + late
        place.update((id(eqn), i) for i, eqn in enumerate(early + late, start))
    if all(a is b for a, b in zip(eqns, graph.eqns)):
        return graph
    reordered = copy.copy(graph)
    reordered.eqns = eqns
    return retrace(graph, reordered)


def divert_writes(graph: Graph, lasts: Iterable[Atom], when: Flag | None) -> Rule:
    """Makes the writes that lead to `lasts` happen only `when`; never, if it is `None`."""
    written = {var for last in lasts for var in vars_in(chain(graph, last)[:-1])}

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        outs = [i for i, var in enumerate(eqn.outvars) if var in written]
        if not outs:
            return None
        args = operands(eqn, env)
        if is_write(eqn):
            return [args[0] if when is None else write_if(eqn, args, when)]
        if eqn.primitive is loop_p:
            return _divert_in_loop(program_of(eqn), args, outs, when)

        def branch(inner: Graph, *xs: Array) -> list[Array]:
            lasts = [inner.outvars[i] for i in outs]
            return inner(*xs, rule=divert_writes(inner, lasts, when))

        return rebuild_cond(eqn, args, branch)

    return rule


def _divert_in_loop(
    program: Program, args: Sequence[Array], outs: Sequence[int], when: Flag | None
) -> list[Array]:
    tables = [program.outputs[i] for i in outs]
    if when is None:
        new, consts = freeze(program, tables)
    else:
        rule = divert_writes(program.step, [program.outs[i] for i in tables], when)
        new, consts = program.retrace(lambda values: program.apply(values, rule))
    results = bind(new, program.operands(args).extended(consts))
    if when is None:
        results = results.updated(Results({i: args[i] for i in tables}))
    return program.flat_results(results)


def freeze(program: Program, tables: Collection[int]) -> Derived:
    """Turns append-only tables into constants, for a replay that is given their final values."""
    if not tables:
        return program, []
    return program.at_every_width(functools.partial(_frozen, set(tables)))


def _frozen(tables: set[int], program: Program) -> Derived:
    # One whose chain was lost, as in a batched `cond`, is written again to no effect.
    intact = [program.outs[i] for i in chained(program) if i in tables]
    rule = divert_writes(program.step, intact, None)
    variables = [x.as_const() if i in tables else x for i, x in enumerate(program.variables)]
    return program.retrace(lambda values: program.apply(values, rule), variables)


def _read_by(eqn: Eqn) -> set[int]:
    """The operands of which `eqn` reads rows."""
    if is_read(eqn):
        return {0}
    if ops.is_cond(eqn):
        return {i + 1 for graph in branches(eqn) for i in tables_read(graph)}
    if eqn.primitive is loop_p:
        program = program_of(eqn)
        return {i for i in tables_read(program.step) if program.variables[i].fixed}
    return set()


def tables_read(graph: Graph) -> set[int]:
    """The inputs of which a graph reads rows."""
    atoms = [eqn.invars[i] for eqn in graph.eqns for i in _read_by(eqn)]
    read = {atom for atom in atoms if isinstance(atom, Var)}
    return {i for i, var in enumerate(graph.invars) if var in read}


def thread_reads(graph: Graph, linear: Collection[Var]) -> Rule:
    """Passes each linear table through its reads, one after another.

    Transposed, that is one cotangent which each read updates in place. A table in the
    environment may be wider than its type in `graph`, to accumulate in float32.
    """

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        args = operands(eqn, env)
        if is_read(eqn) and is_in(table := eqn.invars[0], linear):
            env[table], rows = tapped(eqn, args)
            return [_jax.conform(rows, aval_of(eqn.outvars[0]))]
        avals = avals_of(eqn.invars)
        wide = [is_in(v, linear) and x.dtype != a.dtype for v, x, a in zip(eqn.invars, args, avals)]
        if any(wide):
            args = [_jax.conform(x, a) if w else x for x, a, w in zip(args, avals, wide)]
            return _jax.rebind(eqn, args)
        tables = {var: i for i in _read_by(eqn) if is_in(var := eqn.invars[i], linear)}
        if not tables:
            return None
        if eqn.primitive is loop_p:
            outs, threaded = _thread_loop(program_of(eqn), args, list(tables.values()))
        else:
            outs, threaded = _thread_cond(eqn, env, linear, list(tables.values()))
        env.update(zip(tables, threaded))
        return outs

    return rule


def _thread_loop(
    program: Program, args: Sequence[Array], tables: Sequence[int]
) -> tuple[list[Array], list[Array]]:
    results = bind(program.returning([*program.outputs, *tables]), program.operands(args))
    return program.flat_results(results), [results.finals[i] for i in tables]


def _thread_cond(
    eqn: Eqn, env: Env, linear: Collection[Var], tables: Sequence[int]
) -> tuple[list[Array], list[Array]]:
    def branch(graph: Graph, *args: Array) -> list[Array]:
        sources = [v for v, x in zip(graph.invars, eqn.invars[1:]) if is_in(x, linear)]
        rule = thread_reads(graph, graph.dependents(sources))
        inner = dict(zip(graph.invars, args))
        outs = graph.compute(inner, graph.outvars, rule)
        return outs + [inner[graph.invars[i - 1]] for i in tables]

    outs = rebuild_cond(eqn, operands(eqn, env), branch)
    return outs[: len(eqn.outvars)], outs[len(eqn.outvars) :]


def _fence(tables: list[Array], rows: list[Array], count: Index) -> tuple[list[Array], list[Array]]:
    def barrier(*args: list[Array]) -> tuple:
        return lax.optimization_barrier(args)

    def conditional(*args: list[Array]) -> tuple:
        # XLA's CPU compiler in JAX 0.10 removes a barrier before it fuses, but it cannot
        # see through a conditional. `count` is never negative.
        blank = [_jax.zeros(jax.typeof(x)) for x in rows]
        return lax.cond(count != -1, barrier, lambda xs, _: barrier(xs, blank), *args)

    return lax.platform_dependent(tables, rows, cpu=conditional, default=barrier)


def _cond_in_place(
    eqn: Eqn, args: Sequence[Array], tables: dict[int, int], count: Index
) -> list[Array]:
    """A `cond` that writes to tables, as one loop of zero or one steps for each branch.

    XLA updates the state of a loop in place, but may copy the result of a conditional.
    """
    outs = [
        args[tables[i]] if i in tables else _jax.zeros(aval_of(var))
        for i, var in enumerate(eqn.outvars)
    ]
    for j, graph in enumerate(branches(eqn)):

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
    """Finishes each read of a table before the write that follows it.

    Otherwise XLA fuses the read into its consumers, can no longer tell that they run
    first, and copies the whole table at every step to be safe. A read between two writes
    also waits for the first, or XLA would repeat that write inside the read's kernel.
    """
    written = {var for var in _previous(graph) if is_write(graph.producer[var])}
    writer = {
        old: graph.producer[new] for new, old in _previous(graph).items() if isinstance(old, Var)
    }

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        read = [var for i in _read_by(eqn) if is_in(var := eqn.invars[i], writer)]
        if is_read(eqn) and (fresh := [var for var in read if var in written]):
            env.update(zip(fresh, _fence([env[var] for var in fresh], [], count)[0]))
        if ops.is_cond(eqn) and (tables := written_by(eqn)):
            outs = _cond_in_place(eqn, operands(eqn, env), tables, count)
        elif not read:
            return None
        else:
            outs = _jax.rebind(eqn, operands(eqn, env))
        later = [var for var in read if writer[var] is not eqn]
        if later:
            tables, outs = _fence([env[var] for var in later], outs, count)
            env.update(zip(later, tables))
        return outs

    return rule
