"""Taking the accesses to tables out of a `cond` or a `checkpoint`.

A *table* is a large array that a step reads or writes a few rows at a time. JAX transforms a `cond`
or a `checkpoint` as a whole: `vmap` selects between whole tables, and the derivative of a
checkpoint holds on to a whole table. So the functions here *lift* the accesses. Reads, writes and
inner loops that take a table are evaluated outside, and each *stretch* of other equations between
them gets a `cond` or `checkpoint` of its own. A lifted write happens only if its branch is taken.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import jax
from jax import lax

from .. import _jax
from .._analysis.chains import sources_of, written_by
from .._ir.access import is_read, is_write, write_if
from .._ir.primitive import bind, loop_p, program_of
from .._ir.reserve import is_silent_reservation
from .._ir.structure import Trips
from .._jax import Array, Aval, Eqn, Flag, Var, aval_of, avals_of, ops
from .._jax.calls import branches
from .._jax.graph import Env, Graph, is_in, operands, vars_in

# Evaluates a stretch of equations, from the values that it reads to those that it provides.
_Stretch = Callable[..., list[Array]]
# Calls a stretch on some arrays, inside a `cond` or `checkpoint`. The last argument gives the types
# of the stretch's results.
_Wrap = Callable[[_Stretch, list[Array], Sequence[Aval]], Sequence[Array]]


def _is_bookkeeping(eqn: Eqn) -> bool:
    """Whether `eqn` is cheap index arithmetic, which is safe even in a branch that is not taken."""
    exact = not any(map(_jax.is_inexact, avals_of([*eqn.invars, *eqn.outvars])))
    return exact and (ops.is_cheap(eqn) or ops.is_view(eqn) or is_silent_reservation(eqn))


def _accesses(graph: Graph, tables: Collection[int]) -> dict[int, list[int]]:
    """Finds the equations to lift: those that access a version of one of the inputs `tables`.

    The result maps the `id` of each such equation to the positions of its operands that are tables.
    For a `cond`, the positions are among the inputs of its branches, which lack the branch index.
    """
    versions, accesses = {graph.invars[i] for i in tables}, {}
    for eqn in graph.eqns:
        table_operands = [i for i, atom in enumerate(eqn.invars) if is_in(atom, versions)]
        inputs = [i - ops.is_cond(eqn) for i in table_operands]
        if not table_operands:
            continue
        if ops.is_cond(eqn):
            graphs = branches(eqn)
            written = written_in_cond(graphs, aval_of(eqn.invars[0]), inputs)
            # A nested `cond` is lifted if it can be, and if it returns or accesses a table.
            lifted = written is not None and (written or any(_accesses(x, inputs) for x in graphs))
        else:
            lifted = eqn.primitive is loop_p or (
                table_operands[0] == 0 and (is_read(eqn) or is_write(eqn))
            )
        if lifted:
            accesses[id(eqn)] = inputs
            versions.update(
                eqn.outvars[i] for i, j in written_by(eqn).items() if j in table_operands
            )
    return accesses


def _if_wanted(eqn: Eqn, args: list[Array], when: Flag) -> Sequence[Array]:
    """Evaluates a lifted equation so that it changes no table unless `when` is true."""
    if is_write(eqn):
        return [write_if(eqn, args, when)]
    if eqn.primitive is not loop_p:
        return _jax.rebind(eqn, args)
    program = program_of(eqn)
    given = program.operands(args)
    # Unless `when` is true, the inner loop takes no step. So its number of steps is no longer
    # fixed.
    given.initial[program.go] &= when
    return program.flat_results(bind(program.replace(trips=Trips.EARLY_EXIT), given))


def _evaluate_lifted(
    graph: Graph, args: Sequence[Array], tables: Collection[int], wrap: _Wrap, when: Flag | None
) -> list[Array]:
    """Evaluates `graph` on `args`, with its accesses to the inputs `tables` lifted.

    Each stretch of other equations is evaluated through `wrap`. `when` says whether the branch that
    `graph` stands for is taken, and is `None` for the body of a `checkpoint`.
    """
    env: Env = {**graph.consts, **dict(zip(graph.invars, args, strict=True))}
    lifted = _accesses(graph, tables)
    # Maps each value to the `id`s of the equations that read it. Zero stands for the graph's
    # outputs.
    readers: dict[Var, set[int]] = {var: {0} for var in vars_in(graph.outvars)}
    for eqn in graph.eqns:
        for var in vars_in(eqn.invars):
            readers.setdefault(var, set()).add(id(eqn))
    waiting: list[Eqn] = []

    def flush() -> None:
        """Evaluates the waiting equations as one stretch, and stores the results used later."""
        eqns, inside = list(waiting), set(map(id, waiting))
        ins = list(dict.fromkeys(v for eqn in eqns for v in vars_in(eqn.invars) if v in env))
        outs = [v for eqn in eqns for v in eqn.outvars if readers.get(v, set()) - inside]

        def run(*values: Array) -> list[Array]:
            local: Env = dict(zip(ins, values))
            for eqn in eqns:
                local.update(zip(eqn.outvars, _jax.rebind(eqn, operands(eqn, local))))
            return list(map(_jax.conform, (local[var] for var in outs), avals_of(outs)))

        if eqns:
            env.update(zip(outs, wrap(run, [env[var] for var in ins], avals_of(outs))))
        waiting.clear()

    for eqn in graph.eqns:
        # An equation waits for the next stretch, unless it is lifted, or is bookkeeping whose
        # operands are all computed.
        ready = all(var in env for var in vars_in(eqn.invars))
        if id(eqn) not in lifted and not (ready and _is_bookkeeping(eqn)):
            waiting.append(eqn)
            continue
        # A lifted equation may overtake the waiting ones, unless it needs a result of theirs or has
        # a side effect.
        if not ready or ops.has_effects(eqn):
            flush()
        values = operands(eqn, env)
        if ops.is_cond(eqn):
            outs = out_of_cond(branches(eqn), values, lifted[id(eqn)], when)
        else:
            outs = _jax.rebind(eqn, values) if when is None else _if_wanted(eqn, values, when)
        env.update(zip(eqn.outvars, outs))
    flush()
    return graph.compute(env, graph.outvars)


def out_of_checkpoint(
    eqn: Eqn, graph: Graph, args: Sequence[Array], tables: Collection[int]
) -> list[Array]:
    """Evaluates the `checkpoint` equation `eqn` on `args`, with its accesses to tables lifted.

    `graph` is the body to use, and `tables` are the positions of the tables among its inputs.
    """
    checkpoint = ops.checkpoint_like(eqn, args)
    return _evaluate_lifted(graph, args, tables, lambda run, xs, _: checkpoint(run)(*xs), None)


def _can_be_skipped(eqn: Eqn) -> bool:
    """Whether `eqn` allows its branch to be lifted.

    An inner loop is skipped by clearing its flag to go on. That is done only for a loop that is no
    part of a reverse-mode derivative, and whose steps are the same on all devices.
    """
    if eqn.primitive is not loop_p:
        return True
    program = program_of(eqn)
    return program.is_plain and not _jax.varying(program.avals[program.go])


def written_in_cond(
    graphs: Sequence[Graph], index: Aval, tables: Collection[int]
) -> dict[int, int] | None:
    """Maps each result of a `cond` that is a table to the input that it updates.

    `graphs` are the branches, `index` is the type of the branch index, and `tables` are positions
    among the branches' inputs. The result is `None` if the `cond` cannot be lifted: if two results
    come from one table, if devices may take different branches, or if an inner loop cannot be
    skipped.
    """
    first, *others = [sources_of(graph, tables) for graph in graphs]
    written = {out: i for out, i in first.items() if all(x.get(out) == i for x in others)}
    eqns = (eqn for graph in graphs for eqn in graph.eqns)
    forks = len(set(written.values())) < len(written)
    return None if forks or _jax.varying(index) or not all(map(_can_be_skipped, eqns)) else written


def out_of_cond(
    graphs: Sequence[Graph], args: Sequence[Array], tables: Collection[int], wanted: Flag | None
) -> list[Array]:
    """Evaluates a `cond` with the branches `graphs`, and with its accesses to `tables` lifted.

    `args` starts with the branch index. `written_in_cond` must have accepted the `cond`.

    The branches are evaluated in turn on the same table, and each makes its writes only if it is
    the branch that is taken. A `cond` inside a branch is lifted along with it, and `wanted` then
    says whether that outer branch is taken. For the outermost `cond`, `wanted` is `None`. Each
    equation ends up in just one `cond`, however deeply it was nested.
    """
    index, *inputs = args
    written = written_in_cond(graphs, jax.typeof(index), tables)
    assert written is not None

    def wrap(when: Flag, run: _Stretch, xs: list[Array], avals: Sequence[Aval]) -> Sequence[Array]:
        return lax.cond(when, run, lambda *_: list(map(_jax.zeros, avals)), *xs)

    results = []
    for j, graph in enumerate(graphs):
        when = index == j if wanted is None else wanted & (index == j)
        results.append(_evaluate_lifted(graph, inputs, tables, functools.partial(wrap, when), when))
        for out, i in written.items():
            # The next branch continues from this branch's version of the table.
            inputs[i] = results[-1][out]

    def chosen(out: int, cases: Sequence[Array]) -> Array:
        """Selects the taken branch's value for the result `out`, which is not a table."""
        aval = graphs[0].out_avals[out]
        if all(case is cases[0] for case in cases):
            return cases[0]
        return lax.select_n(index, *(_jax.conform(case, aval) for case in cases))

    joined = enumerate(zip(*results))
    return [inputs[written[i]] if i in written else chosen(i, xs) for i, xs in joined]
