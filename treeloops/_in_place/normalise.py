"""Bringing every access to a table into one form, however the user's body spelt it.

A *table* is a large array that a step reads or writes a few rows at a time. The input is a program
whose step may do so by slices, gathers and scatters, also inside `cond`, `scan` and `checkpoint`.
In the output, a table meets only our own reads and writes, loops of ours that do the same, and
operations that need the whole table. Every later pass and rule works on that *normal form*.

Each write makes a new *version* of a table. A table stays in place if its versions form a *chain*
from the step's input to its output. Each rewrite here keeps the step's values and derivatives, so
whatever is not recognised is just left as it is.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeGuard, cast

import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._analysis.chains import chain, sources_of, written_by
from .._analysis.copy_diagnostics import broken_by, with_copy_cause
from .._ir.access import is_read, is_trim, is_write, mode_of, write_if
from .._ir.origin import Origin
from .._ir.primitive import bind, loop_p, program_of
from .._ir.program import Program, Variant
from .._ir.rows import put_p, select, take_p
from .._ir.scan import scan
from .._ir.slices import read, write
from .._jax import Array, Atom, Aval, Eqn, Flag, Index, Var, aval_of, avals_of, ops
from .._jax.calls import branches
from .._jax.graph import Env, Graph, is_in, operands, retrace, trace, vars_in
from .._jax.indexing import Indexing, Layout, indexing
from .._jax.source import Site
from .._memory.budget import Budget
from .._memory.cost_model import CostModel
from .._memory.sizes import num_bytes
from .lifting import out_of_checkpoint, out_of_cond, written_in_cond
from .read_order import reads_first
from .stacked_tables import in_the_stack, takes_a_table

# Repeats a write on the table that it is given, if the flag is true, and returns the new table.
_ConditionalWrite = Callable[[Array, Flag], Array]


class Table(NamedTuple):
    """What the outermost loop does with an array that may be a table."""

    # Whether the array changes from step to step.
    changes: bool
    # Whether the array changes by more than appends, so that no later value can stand in for it.
    rewritten: bool = False
    # Whether the array holds a Buffer's entries, and `truncate` may leave the old rows where they
    # are. The front end then zeroes the rows past the length once, after the loop.
    untrimmed: bool = False


def may_be_a_table(aval: Aval) -> bool:
    """Whether our reads and writes suit an array of this type.

    The array must be unsharded, in device memory and of an ordinary dtype, with a static shape that
    is neither scalar nor empty.
    """
    plain = not (any(_jax.spec(aval)) or jnp.issubdtype(aval.dtype, jax.dtypes.extended))
    sized = bool(aval.shape) and all(isinstance(n, int) and n for n in aval.shape)
    return plain and sized and aval.memory_space == jax.memory.Space.Device


def few_rows(eqn: Eqn, model: CostModel) -> Indexing | None:
    """Describes `eqn` if it is a slice, gather or scatter of a small part of a large array.

    The result is `None` for any other equation, and for one that our reads and writes cannot
    express.
    """
    access, avals = indexing(eqn), avals_of(eqn.invars)
    if access is None or not access.layout.axes or any(any(_jax.spec(aval)) for aval in avals):
        return None
    table, layout = avals[0], access.layout
    if access.repeats and access.combine is not lax.add:
        # The windows that our write sets must not overlap, so duplicates have to be removed. That
        # is cheap only if windows are either equal or disjoint, and if there are few enough to
        # compare every pair.
        single = all(layout.sizes[axis] == 1 for axis in layout.axes)
        if access.combine or not single or access.windows**2 > math.prod(table.shape):
            return None
    return (
        access
        if model.in_place.is_table(num_bytes([table]), access.entries * table.dtype.itemsize)
        else None
    )


def _last_of_each(starts: Index, layout: Layout) -> Index:
    """Returns `starts`, with -1 for each start that comes again later, so the last write wins."""
    flat = starts.reshape(*starts.shape[: len(layout.paired)], -1, starts.shape[-1])
    same = jnp.all(flat[..., :, None, :] == flat[..., None, :, :], axis=-1)
    return jnp.where(jnp.any(jnp.triu(same, 1), axis=-1)[..., None], -1, flat).reshape(starts.shape)


def _as_read_or_write(access: Indexing, args: Sequence[Array]) -> Array:
    """Evaluates one of JAX's indexing operations on `args`, by our own reads and writes."""
    table, layout, starts = args[0], access.layout, access.starts(args)
    if access.result is not None:
        return access.result(read(table, starts, layout), layout.fits(table, starts))
    values = cast(Callable[[Sequence[Array]], Array], access.values)(args)
    starts = layout.clamped(table, starts) if access.clamps else starts
    if access.combine is lax.add:
        return write(table, starts, values, layout, "add")
    if access.combine is not None:
        # A window that does not fit is not written, but reading it gives another window's entries.
        # Those may be infinite, which would put NaN in the derivative, so ones replace them.
        old = select(layout.fits(table, starts), read(table, starts, layout), jnp.ones_like(values))
        values = access.combine(old, values)
    starts = _last_of_each(starts, layout) if access.repeats else starts
    return write(table, starts, values, layout, "set")


def _is_alias(eqn: Eqn) -> bool:
    """Whether `eqn` changes only the weak type, as JAX does to an array before indexing it."""
    if not ops.is_conversion(eqn):
        return False
    old, new = avals_of([eqn.invars[0], eqn.outvars[0]])
    return old.strip_weak_type() == new.strip_weak_type()


def _inner_graphs(eqn: Eqn) -> tuple[list[Graph], int]:
    """Returns the graphs in `eqn` that can be rewritten, and how many operands they do not get.

    The only such operand is the leading branch index of a `cond`.
    """
    if eqn.primitive is loop_p:
        program = program_of(eqn)
        # A loop that is part of a reverse-mode derivative is not opened.
        return [program.step] * program.is_plain, 0
    if ops.is_cond(eqn):
        return branches(eqn), 1
    length = ops.scan_like(eqn).keywords["length"] if ops.is_scan(eqn) else None
    is_openable_scan = (
        isinstance(length, int) and length > 0 and not _jax.flag("jax_debug_key_reuse")
    )
    return [Graph(ops.callee(eqn))] if is_openable_scan or ops.is_checkpoint(eqn) else [], 0


class _Rewriter:
    """Evaluates one graph in the normal form, given the positions of its inputs that are tables.

    `rule` is applied to the equations in order, and records each new version of a table as it goes.
    `in_cond` says that the graph is a branch of a `cond` that is being rewritten too.
    """

    def __init__(
        self, graph: Graph, tables: Mapping[int, Table], origin: Origin, in_cond: bool = False
    ) -> None:
        self.graph, self.origin, self.in_cond = graph, origin, in_cond
        # Every value so far that is a version of a table.
        self.tables = {graph.invars[i]: table for i, table in tables.items()}
        # Maps each table that has passed through `stop_gradient` to the table itself.
        self.stopped: dict[Var, Var] = {}
        # Maps a version of a table to the version before, and to a function that repeats the write
        # between the two on a condition.
        self.writes: dict[Var, tuple[Atom, _ConditionalWrite]] = {}
        self.users = graph.users()

    def _worth_rewriting(self, eqn: Eqn, table: Table) -> Indexing | None:
        """Describes `eqn` if it is one of JAX's accesses to `table` that is worth rewriting.

        A constant table gains only in its derivative. So there only reads are rewritten, and only
        if the table is inexact and the index may vary.
        """
        if not table.changes:
            varies = bool(vars_in(eqn.invars[1:])) and _jax.is_inexact(aval_of(eqn.invars[0]))
            access = few_rows(eqn, self.origin.model) if varies else None
            return access if access and access.result else None
        return few_rows(eqn, self.origin.model)

    def _accessed_in(self, eqn: Eqn, tables: Mapping[Var, Table]) -> dict[int, Table]:
        """Returns the tables of which graphs inside `eqn` touch a few rows, by input position."""
        if not any(is_in(atom, tables) for atom in eqn.invars):
            return {}
        graphs, skipped = _inner_graphs(eqn)
        # A scan's body gets only a row of each operand after the carry. Such an operand counts only
        # if the outermost loop rewrites it, as it does a stack of caches (see `views.py`).
        num_whole = sum(ops.scan_layout(eqn)) if ops.is_scan(eqn) else len(eqn.invars)
        inner = [_Rewriter(graph, {}, self.origin) for graph in graphs]
        return {
            i: tables[atom]
            for i, atom in enumerate(eqn.invars[skipped:])
            if is_in(atom, tables) and (i < num_whole or tables[atom].rewritten)
            if any(x._is_accessed(x.graph.invars[i], tables[atom]) for x in inner)
        }

    def _is_accessed(self, var: Var, table: Table) -> bool:
        """Whether the graph touches a few rows of `var`, at any depth.

        A table that changes also counts if the graph returns it as it is, since its chain then has
        to be followed through the graph.
        """
        for eqn in self.users.get(var, ()):
            if _is_alias(eqn) or ops.is_stop_gradient(eqn):
                accessed = self._is_accessed(eqn.outvars[0], table)
            elif is_read(eqn) or is_write(eqn) or is_trim(eqn) or self._worth_rewriting(eqn, table):
                accessed = eqn.invars[0] is var
            else:
                accessed = bool(self._accessed_in(eqn, {var: table}))
            if accessed:
                return True
        return table.changes and any(out is var for out in self.graph.outvars)

    def has_work(self) -> bool:
        """Whether rewriting may change the graph. If not, the graph need not be traced again."""
        tables = dict(self.tables)
        for eqn in self.graph.eqns:
            if not any(is_in(atom, tables) for atom in eqn.invars):
                continue
            first = tables[atom] if is_in(atom := eqn.invars[0], tables) else None
            if first and (is_write(eqn) or _is_alias(eqn) or ops.is_stop_gradient(eqn)):
                tables[eqn.outvars[0]] = first
            elif first and first.rewritten or self._accessed_in(eqn, tables):
                return True
            elif first and self._worth_rewriting(eqn, first):
                return True
        # Even our own writes may need work: a select may choose between two versions of a table, or
        # a write may come before a use of the version that it replaces.
        return any(table.rewritten for table in tables.values()) and len(tables) > len(self.tables)

    def rule(self, eqn: Eqn, env: Env) -> Sequence[Array] | None:
        """Evaluates `eqn` in the normal form, or returns `None` to leave it as it is."""
        if not any(is_in(x, self.tables) or is_in(x, self.stopped) for x in eqn.invars):
            return None
        if is_in(first := eqn.invars[0], self.stopped) and not _inner_graphs(eqn)[0]:
            return self._on_stopped_table(eqn, env, self.stopped[first])
        if is_in(first, self.tables) and not _inner_graphs(eqn)[0]:
            return self._on_a_table(eqn, operands(eqn, env), first)
        if ops.is_select(eqn):
            return self._select_as_write(eqn, env)
        return self._rewrite_inside(eqn, operands(eqn, env))

    def _on_stopped_table(self, eqn: Eqn, env: Env, table: Var) -> Sequence[Array] | None:
        """Turns a read of `stop_gradient(table)` into `stop_gradient` of a read of the table.

        This case is common, since a loop's condition sees its whole carry behind `stop_gradient`.
        """
        args, access = (
            [env[table], *operands(eqn, env)[1:]],
            self._worth_rewriting(eqn, self.tables[table]),
        )
        if _is_alias(eqn) or ops.is_stop_gradient(eqn):
            self.stopped[eqn.outvars[0]] = table
        elif is_read(eqn) or (access and access.result):
            rows = _as_read_or_write(access, args) if access else _jax.rebind(eqn, args)[0]
            return [_jax.conform(lax.stop_gradient(rows), aval_of(eqn.outvars[0]))]
        return None

    def _on_a_table(self, eqn: Eqn, args: list[Array], var: Var) -> Sequence[Array] | None:
        """Rewrites an equation with no graph to open, whose first operand is a table, `var`."""
        table, out = self.tables[var], next(iter(eqn.outvars), var)
        if ops.is_stop_gradient(eqn):
            self.stopped[out] = var
            return None
        if _is_alias(eqn) or (is_trim(eqn) and table.untrimmed):
            self.tables[out] = table
            if _is_alias(eqn):
                self.writes[out] = var, lambda x, _: x
            return args[:1]
        if is_write(eqn) and table.changes:
            self.tables[out] = table
            self.writes[out] = var, lambda x, when: write_if(eqn, [x, *args[1:]], when)
        elif takes_a_table(eqn) and table.rewritten and self._is_accessed(out, table):
            # One row of a stack is being used as a table in its own right.
            self.tables[out] = table._replace(untrimmed=False)
        elif access := self._worth_rewriting(eqn, table):
            if access.result is not None:
                return [_jax.conform(_as_read_or_write(access, args), aval_of(out))]
            self.tables[out] = table
            self.writes[out] = var, functools.partial(_write_when, access, args)
            return [_as_read_or_write(access, args)]
        return None

    def _writes_between(self, old: Atom, new: Atom) -> list[_ConditionalWrite] | None:
        """Returns the writes that lead from version `old` to `new`, in order, or else `None`."""
        writes = []
        while new is not old and is_in(new, self.writes):
            new, repeat = self.writes[new]
            writes.append(repeat)
        return writes[::-1] if new is old else None

    def _select_as_write(self, eqn: Eqn, env: Env) -> Sequence[Array] | None:
        """Rewrites `jnp.where(flag, table.at[i].set(x), table)` as a write on that condition."""
        flag, *cases = eqn.invars
        while is_in(flag, self.graph.producer) and ops.is_broadcast(self.graph.producer[flag]):
            flag = self.graph.producer[flag].invars[0]
        if not (len(cases) == 2 and _is_a_flag(flag)):
            return None
        # Either case of the select may be the newer version.
        for (old, new), when in ((cases, env[flag]), (cases[::-1], ~env[flag])):
            if is_in(old, self.tables) and (writes := self._writes_between(old, new)):

                def repeat(
                    x: Array,
                    also: Flag,
                    writes: list[_ConditionalWrite] = writes,
                    when: Flag = when,
                ) -> Array:
                    return functools.reduce(lambda x, write: write(x, when & also), writes, x)

                self.tables[eqn.outvars[0]] = self.tables[old]
                self.writes[eqn.outvars[0]] = old, repeat
                return [repeat(env[old], when)]
        return None

    def _rewrite_inside(self, eqn: Eqn, args: list[Array]) -> Sequence[Array] | None:
        """Rewrites a loop, `scan`, `cond` or `checkpoint` whose graphs touch rows of a table.

        The method for each kind of equation returns a pair: the equation's results, and a map from
        the position of each result that is a table to the input that it updates.
        """
        if not (tables := self._accessed_in(eqn, self.tables)):
            return None
        with eqn.ctx.manager:
            if eqn.primitive is loop_p:
                opened = self._rewrite_loop(program_of(eqn), args, tables)
            elif ops.is_scan(eqn):
                opened = self._rewrite_scan(eqn, args, tables)
            elif ops.is_cond(eqn):
                opened = self._rewrite_cond(eqn, args, tables)
            else:
                graph = _normalised(Graph(ops.callee(eqn)), tables, self.origin)
                opened = out_of_checkpoint(eqn, graph, args, tables), sources_of(graph, tables)
        if opened is None:
            return None
        outs, sources = opened
        self.tables.update((eqn.outvars[out], tables[i]) for out, i in sources.items())
        avals = avals_of(eqn.outvars)
        # Tables are not converted back to their old types, since a conversion would break a chain.
        return [x if i in sources else _jax.conform(x, avals[i]) for i, x in enumerate(outs)]

    def _rewrite_cond(
        self, eqn: Eqn, args: list[Array], tables: Mapping[int, Table]
    ) -> tuple[list[Array], dict[int, int]] | None:
        """Rewrites the branches of a `cond`, or returns `None` if its accesses cannot be lifted."""
        graphs = [_normalised(graph, tables, self.origin, in_cond=True) for graph in branches(eqn)]
        if (written := written_in_cond(graphs, aval_of(eqn.invars[0]), tables)) is None:
            return None
        # A nested `cond` stays for now. The outermost one lifts the accesses out of them all.
        if self.in_cond:
            return lax.switch(args[0], [x.__call__ for x in graphs], *args[1:]), written
        return out_of_cond(graphs, args, tables, None), written

    def _rewrite_scan(
        self, eqn: Eqn, args: list[Array], tables: Mapping[int, Table]
    ) -> tuple[list[Array], dict[int, int]]:
        """Turns a `lax.scan` into a loop of ours, and rewrites that loop.

        The new loop stores the residuals of every step for its gradient, as `lax.scan` does.
        """
        (consts, carried), options = ops.scan_layout(eqn), ops.scan_like(eqn).keywords
        body, length = Graph(ops.callee(eqn)), options["length"]
        unroll = min(int(options["unroll"]) or length, length)
        site, budget = Site(eqn.source_info), Budget(direct=True)
        origin = Origin("lax.scan", site, budget, self.origin.model, unroll)

        def as_our_loop(*args: Array) -> list[Array]:
            step = lambda carry, x: body(*args[:consts], *carry, *x)
            carry, xs = args[consts : consts + carried], args[consts + carried :]
            ys = avals_of(eqn.outvars[carried:])
            return scan(origin, step, carry, xs, ys, length, options["reverse"])

        graph, closure = trace(as_our_loop, avals_of(eqn.invars))
        graph = _normalised(graph, tables, self.origin)
        return graph(*args, *closure), sources_of(graph, tables)

    def _rewrite_loop(
        self, program: Program, args: list[Array], tables: Mapping[int, Table]
    ) -> tuple[list[Array], dict[int, int]]:
        """Rewrites the step of an inner loop of ours, and runs that loop on `args`."""
        # The inner loop's derivative and batching rules need to know which tables an outer loop
        # carries, since they must avoid copying those.
        variables = [
            dataclasses.replace(
                x, outer=tables[i].changes, outer_rewrites=x.outer_rewrites or tables[i].rewritten
            )
            if i in tables
            else x
            for i, x in enumerate(program.variables)
        ]
        origin = self.origin
        if any(table.rewritten for table in tables.values()):
            program = program.without_variants("a loop around it overwrites one of its arrays")
        rewrite = lambda x: (x.with_step(_normalised(x.step, tables, origin)), [])
        new = program.transform("updating an array in place", rewrite)[0]
        new, stacks = in_the_stack(new.replace(variables=tuple(variables)))
        # An output stack that is now updated in place starts as the input stack that it replaces.
        given = new.operands(args[stacks.get(i, i)] for i in range(len(args)))
        intact = lambda i: chain(new.step, new.outs[i])[-1] is new.step.invars[i]
        sources = {out: stacks.get(i, i) for out, i in enumerate(new.outputs) if intact(i)}
        outs = new.flat_results(bind(new, given))
        return outs, {out: i for out, i in sources.items() if i in tables}


def _is_a_flag(atom: Atom) -> TypeGuard[Var]:
    """Whether `atom` is a boolean scalar, and not a literal."""
    return isinstance(atom, Var) and (aval_of(atom).shape, aval_of(atom).dtype) == ((), bool)


def _write_when(access: Indexing, args: Sequence[Array], table: Array, when: Flag) -> Array:
    """Repeats one of JAX's writes on `table`, if `when` is true. `args` are its old operands."""
    starts = access.starts(args)
    # A start of -1 writes nothing. Clamping has to come first, or it would move that start to 0.
    starts = jnp.where(when, access.layout.clamped(table, starts) if access.clamps else starts, -1)
    return _as_read_or_write(
        access._replace(starts=lambda _: starts, clamps=False), [table, *args[1:]]
    )


def _normalised(
    graph: Graph, tables: Mapping[int, Table], origin: Origin, in_cond: bool = False
) -> Graph:
    """Returns `graph` in the normal form, or the same object if there is nothing to rewrite."""
    rewriter = _Rewriter(graph, tables, origin, in_cond)
    if not rewriter.has_work():
        return graph

    def run(*args: Array) -> list[Array]:
        outs = zip(graph(*args, rule=rewriter.rule), graph.outvars)
        return [x if is_in(v, rewriter.tables) else _jax.conform(x, aval_of(v)) for x, v in outs]

    return reads_first(retrace(graph, run))


def _only_by_length(graph: Graph, table: Var, out: Atom | None) -> bool:
    """Whether `graph` can never see the rows of a Buffer's `table` that lie past its length.

    If so, `truncate` need not zero those rows. Every use of the table must be a read with a
    computed limit, a write that sets rows, or an inner loop of such uses. `out` must be the only
    version of the table that leaves the graph. If `out` is `None`, no version may leave.
    """
    versions = {table}
    for eqn in graph.eqns:
        for i in (i for i, atom in enumerate(eqn.invars) if is_in(atom, versions)):
            if eqn.primitive is loop_p and (program := program_of(eqn)).is_plain:
                last = None if program.variables[i].fixed else program.outs[i]
                safe = _only_by_length(program.step, program.step.invars[i], last)
            else:
                limited = eqn.primitive is take_p and isinstance(eqn.invars[2], Var)
                sets = eqn.primitive is put_p and mode_of(eqn) == "set"
                safe = i == 0 and (limited or sets)
            if not safe:
                return False
            versions.update(eqn.outvars[j] for j, source in written_by(eqn).items() if source == i)
    leaving = [atom for atom in graph.outvars if is_in(atom, versions)]
    return [id(atom) for atom in leaving] == [id(out)] * (out is not None)


def _with_copy_cause(program: Variant, i: int, eqn: Eqn | None) -> Variant:
    """Records, for `explain`, that `eqn` keeps variable `i` from being updated in place."""
    variables = list(program.variables)
    if source := variables[i].source:
        variables[i] = dataclasses.replace(variables[i], source=with_copy_cause(source, eqn))
    return program.replace(variables=tuple(variables))


def in_place(program: Variant, tables: Mapping[int, Table]) -> tuple[Variant, dict[int, Table]]:
    """Brings the accesses to `tables` into the normal form, for each that can stay in place.

    Returns the new program, and the tables that it was rewritten for. If the step needs no
    rewriting, the results are `program` itself and no tables.
    """
    step = _normalised(program.step, tables, program.origin)
    if step is program.step:
        return program, {}
    new, kept = program.with_step(step), {}
    for i, table in tables.items():
        if table.untrimmed and not _only_by_length(step, step.invars[i], new.outs[i]):
            kept[i] = table._replace(untrimmed=False)
        elif chain(step, new.outs[i])[-1] is step.invars[i]:
            kept[i] = table
        else:
            cause = broken_by(program.step, program.outs[i]) or broken_by(step, new.outs[i])
            program = _with_copy_cause(program, i, cause)
    # If a table did not work out as assumed, start again from the original step. Each retry drops a
    # table or clears an `untrimmed`, so the recursion ends.
    return (new, kept) if kept == tables else in_place(program, kept)
