"""Following a table through a step, from one version to the next.

A *table* is an array that a loop's step reads or writes a few rows at a time. Each write consumes
one *version* of the table and produces the next, so the writes form a *chain*. A link of the chain
is a write, or a `cond` or an inner loop with a chain inside. The functions here take a step and
report its chains. The passes that update tables in place rely on those reports.
"""

import weakref
from collections.abc import Collection

from .._ir.access import is_read, is_write
from .._ir.primitive import loop_p, program_of
from .._ir.program import Program
from .._jax import Atom, Eqn, Var, ops
from .._jax.calls import branches
from .._jax.graph import Graph, is_in, vars_in

# Caches `previous_versions`, which would otherwise open every `cond` for each chain that is
# followed.
_previous_cache: "weakref.WeakKeyDictionary[Graph, dict[Var, Atom]]" = weakref.WeakKeyDictionary()


def written_by(eqn: Eqn) -> dict[int, int]:
    """Maps each result of `eqn` that is a table's next version to the operand that it updates.

    Both are given by position. A `cond` or an inner loop that passes an operand through unchanged
    counts as updating it.
    """
    if is_write(eqn):
        return {0: 0}
    if ops.is_cond(eqn):
        roots_by_branch = []
        for graph in branches(eqn):
            # The first operand of a `cond` is the branch index, which no branch receives.
            operand_of = {var: i + 1 for i, var in enumerate(graph.invars)}
            roots = (chain(graph, out)[-1] for out in graph.outvars)
            roots_by_branch.append(
                [operand_of[root] if is_in(root, operand_of) else None for root in roots]
            )
        # A result continues a chain only if every branch derives it from the same operand.
        roots_by_result = ((out, set(roots)) for out, roots in enumerate(zip(*roots_by_branch)))
        return {
            out: min(roots)
            for out, roots in roots_by_result
            if len(roots) == 1 and None not in roots
        }
    if eqn.primitive is loop_p:
        program = program_of(eqn)
        intact = set(chained(program))
        return {out: i for out, i in enumerate(program.outputs) if i in intact}
    return {}


def previous_versions(graph: Graph) -> dict[Var, Atom]:
    """Maps each version of a table that `graph` produces to the version before."""
    if graph not in _previous_cache:
        _previous_cache[graph] = {
            eqn.outvars[out]: eqn.invars[operand]
            for eqn in graph.eqns
            for out, operand in written_by(eqn).items()
        }
    return _previous_cache[graph]


def chain(graph: Graph, last: Atom) -> list[Atom]:
    """Returns the versions of a table, from `last` back to the first.

    If no link of a chain produces `last`, the list holds only `last`.
    """
    versions, previous = [last], previous_versions(graph)
    while is_in(version := versions[-1], previous):
        versions.append(previous[version])
    return versions


def sources_of(graph: Graph, tables: Collection[int]) -> dict[int, int]:
    """Maps each output that is a version of one of the inputs `tables` to that input.

    Outputs and inputs are given by their positions in `graph`.
    """
    inputs = {graph.invars[i]: i for i in tables}
    firsts = (chain(graph, out)[-1] for out in graph.outvars)
    return {out: inputs[first] for out, first in enumerate(firsts) if is_in(first, inputs)}


def chained(program: Program) -> list[int]:
    """Returns the loop variables that are not fixed, and that the step changes only by writes.

    These are the variables whose chain is *intact*: it leads from the step's input to its output.
    """
    graph = program.step
    return [i for i in program.moving if chain(graph, program.outs[i])[-1] is graph.invars[i]]


def operands_read(eqn: Eqn) -> set[int]:
    """Returns the positions of the operands from which `eqn` reads rows.

    Reads inside a `cond` count, and so do an inner loop's reads of its constants.
    """
    if is_read(eqn):
        return {0}
    if ops.is_cond(eqn):
        return {i + 1 for graph in branches(eqn) for i in tables_read(graph)}
    if eqn.primitive is loop_p:
        program = program_of(eqn)
        return {i for i in tables_read(program.step) if program.variables[i].fixed}
    return set()


def tables_read(graph: Graph) -> set[int]:
    """Returns the positions of the inputs from which `graph` reads rows.

    A read of a later version of an input does not count.
    """
    atoms = [eqn.invars[i] for eqn in graph.eqns for i in operands_read(eqn)]
    read = {atom for atom in atoms if isinstance(atom, Var)}
    return {i for i, var in enumerate(graph.invars) if var in read}


def versions_written(program: Program, i: int) -> list[Var]:
    """Returns the versions that one step makes of variable `i`, newest first, without the input."""
    return vars_in(chain(program.step, program.outs[i])[:-1])


def is_only_written(program: Program, i: int) -> bool:
    """Whether the step never reads variable `i`, which must be one of the `chained` variables."""
    versions = set(vars_in(chain(program.step, program.outs[i])))
    for eqn in program.step.eqns:
        for j in (j for j, atom in enumerate(eqn.invars) if is_in(atom, versions)):
            inner = program_of(eqn) if eqn.primitive is loop_p else None
            if inner is None:
                only_writes = is_write(eqn) and j == 0
            else:
                only_writes = j in chained(inner) and not inner.saves and is_only_written(inner, j)
            # A write whose result is off the chain makes a copy, which something else may read.
            if not only_writes or versions.isdisjoint(eqn.outvars):
                return False
    # If another variable also received a version of the table, the next step could read that.
    return sum(is_in(out, versions) for out in program.outs) == 1
