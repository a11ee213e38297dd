"""Making the transpose of a table read update one cotangent in place.

A *table* is a large array that a step reads a few rows at a time. The plain transpose of reading a
row builds a full array of zeros. Before a step is transposed, the rule here *threads* each table
that the step is linear in: every read also returns the table, and the next read takes the table
from there. The transposed reads then all add to the same array.
"""

from collections.abc import Collection, Sequence

from .. import _jax
from .._analysis.chains import operands_read
from .._ir.access import is_read, tapped
from .._ir.primitive import bind, loop_p, program_of
from .._ir.program import Program
from .._jax import Array, Eqn, Var, aval_of, avals_of
from .._jax.calls import rebuild_cond
from .._jax.graph import Env, Graph, Rule, is_in, operands


def thread_reads(graph: Graph, linear: Collection[Var]) -> Rule:
    """Returns a rule that passes each table in `linear` through its reads, one after another.

    The rule rebinds the table in the environment after each read, so the caller finds the fully
    threaded table there. A table in the environment may have a wider dtype than it has in `graph`,
    so that its cotangent accumulates in `float32`.
    """

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        args = operands(eqn, env)
        if is_read(eqn) and is_in(table := eqn.invars[0], linear):
            env[table], rows = tapped(eqn, args)
            return [_jax.conform(rows, aval_of(eqn.outvars[0]))]
        avals = avals_of(eqn.invars)
        widened = [
            is_in(v, linear) and x.dtype != a.dtype for v, x, a in zip(eqn.invars, args, avals)
        ]
        # Any operation but a read gets a widened table in its original dtype.
        if any(widened):
            args = [_jax.conform(x, a) if w else x for x, a, w in zip(args, avals, widened)]
            return _jax.rebind(eqn, args)
        tables = {var: i for i in operands_read(eqn) if is_in(var := eqn.invars[i], linear)}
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
    """Runs an inner loop so that it also returns the constant `tables` that it reads.

    Returns the loop's usual results, and the threaded tables.
    """
    results = bind(program.returning([*program.outputs, *tables]), program.operands(args))
    return program.flat_results(results), [results.finals[i] for i in tables]


def _thread_cond(
    eqn: Eqn, env: Env, linear: Collection[Var], tables: Sequence[int]
) -> tuple[list[Array], list[Array]]:
    """Evaluates a `cond` so that each branch threads, and returns, the operands at `tables`.

    Returns the usual results of the `cond`, and the threaded tables.
    """

    def branch(graph: Graph, *args: Array) -> list[Array]:
        sources = [v for v, x in zip(graph.invars, eqn.invars[1:]) if is_in(x, linear)]
        rule = thread_reads(graph, graph.dependents(sources))
        inner = dict(zip(graph.invars, args))
        outs = graph.compute(inner, graph.outvars, rule)
        # The positions in `tables` count the branch index, which is no input of a branch.
        return outs + [inner[graph.invars[i - 1]] for i in tables]

    outs = rebuild_cond(eqn, operands(eqn, env), branch)
    return outs[: len(eqn.outvars)], outs[len(eqn.outvars) :]
