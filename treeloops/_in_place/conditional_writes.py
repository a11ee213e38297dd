"""Making the writes to a table conditional, or removing them, without copying the table.

A *table* is a large array that a step writes a few rows at a time. The writes form a *chain*, in
which each write consumes the previous version. A link of the chain is a write, or a `cond` or an
inner loop with a chain inside it.

A lane of a `vmap` that has finished must leave its tables unchanged, and selecting between the old
and the new table would cost the whole table. So `divert_writes` puts the condition on each write.
`freeze` removes the writes from a step that is replayed with its tables already complete.
"""

import functools
from collections.abc import Collection, Iterable, Sequence

from .._analysis.chains import chain, chained
from .._ir.access import is_write, write_if
from .._ir.primitive import bind, loop_p, program_of
from .._ir.program import Derived, Program, Variant
from .._ir.signature import Results
from .._jax import Array, Atom, Eqn, Flag
from .._jax.calls import rebuild_cond
from .._jax.graph import Env, Graph, Rule, operands, vars_in


def divert_writes(graph: Graph, lasts: Iterable[Atom], when: Flag | None) -> Rule:
    """Returns a rule that evaluates `graph` with some writes happening only if `when` is true.

    Those writes are the links of the chains that end at `lasts`. If `when` is `None`, the writes
    are removed.
    """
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

        # The only other kind of link is a `cond`.
        def branch(inner: Graph, *xs: Array) -> list[Array]:
            lasts = [inner.outvars[i] for i in outs]
            return inner(*xs, rule=divert_writes(inner, lasts, when))

        return rebuild_cond(eqn, args, branch)

    return rule


def _divert_in_loop(
    program: Program, args: Sequence[Array], outs: Sequence[int], when: Flag | None
) -> list[Array]:
    """Runs an inner loop on `args`, with the writes to its results at `outs` diverted."""
    tables = [program.outputs[i] for i in outs]
    if when is None:
        new, consts = freeze(program, tables)
    else:
        rule = divert_writes(program.step, [program.outs[i] for i in tables], when)
        variant = program.without_variants("a loop around it decides whether its writes happen")
        new, consts = variant.retrace(lambda values: program.apply(values, rule))
    results = bind(new, program.operands(args).extended(consts))
    if when is None:
        # The frozen tables come out as they went in.
        results = results.updated(Results({i: args[i] for i in tables}))
    return program.flat_results(results)


def freeze(program: Program, tables: Collection[int]) -> Derived:
    """Turns append-only tables into constants, for a replay that is given their final values.

    Returns the new program, and the values of any constants that were appended to its variables.
    """
    if not tables:
        return program, []
    return program.transform("replaying appends", functools.partial(_frozen, set(tables)))


def _frozen(tables: set[int], program: Variant) -> Derived:
    """Freezes `tables` in one variant of the step."""
    # A table's chain may have been lost, as when `vmap` turns a `cond` into a select. Its writes
    # then stay, and store the values that the table already holds.
    intact = [program.outs[i] for i in chained(program) if i in tables]
    rule = divert_writes(program.step, intact, None)
    variables = [x.as_const() if i in tables else x for i, x in enumerate(program.variables)]
    return program.retrace(lambda values: program.apply(values, rule), variables)
