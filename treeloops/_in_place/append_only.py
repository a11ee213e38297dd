"""Proving that a loop only appends to a Buffer, so that the Buffer need not be checkpointed.

A Buffer is a *table*, which is the array of its entries, and a length. If entries never change once
they can be read, the final table can stand in for the table at every earlier step. The input here
is a traced loop body, and the output says which tables have that property.

The proof follows the tables and lengths through the step, and records a *fact* about each value
that it recognises. Each append makes a new *version* of a length, and of the tables written at the
rows that the append reserved. A table passes if its versions form a single *line*, with no forks,
and every read of it is limited by a length on that line, no later than the version that is read.

The proof is sound by default. A table that meets any operation not named here fails, and is then
ordinary state, which is always right. A length that meets such an operation is no longer known to
be a length.
"""

import copy
import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeGuard

from jax import lax

from .. import _jax
from .._ir.errors import gate_p
from .._ir.primitive import loop_p, program_of
from .._ir.program import Variant
from .._ir.reserve import reserve_rows_p
from .._ir.rows import Access, put_p, take_p
from .._ir.variables import Kind, Role
from .._jax import Array, Atom, Eqn, Var, avals_of, ops
from .._jax.calls import branches
from .._jax.graph import Env, Graph, Rule, operands


class _Length(NamedTuple):
    """The fact that a value is a Buffer's length, at some version."""

    version: Hashable


class _Rows(NamedTuple):
    """The fact that a value holds the indices of the rows that one append reserved."""

    # The versions of the length before and after the append.
    before: Hashable
    after: Hashable
    # The number of axes of the length, which has one for each `vmap` over the Buffer.
    lanes: int


class _Table(NamedTuple):
    """The fact that a value is a Buffer's table, at some version."""

    # The table's position in the loop's carry, which identifies the table throughout the proof.
    leaf: int
    version: Hashable
    # Whether the value has passed through `stop_gradient`. It then has the table's rows but not
    # their derivatives, so it may be read but not written or carried on.
    stopped: bool = False


# What the proof knows about a value. `None` means that it knows nothing.
_Fact = _Length | _Rows | _Table | None

# Maps each version of a table so far to its place in the line, oldest first. A version is any token
# that can be compared for equality.
_Line = dict[Hashable, int]


def _newest(line: _Line) -> Hashable:
    return next(reversed(line))


def _table_facts(facts: Sequence[_Fact]) -> list[_Table]:
    return [fact for fact in facts if isinstance(fact, _Table)]


class _Walk:
    """One pass over a graph, which derives facts about its values from facts about its inputs.

    The constructor does the whole pass. `lines` has the versions that each table had before the
    graph, and is copied, not changed. Afterwards `outs` holds the facts about the graph's outputs.
    """

    def __init__(self, graph: Graph, inputs: Sequence[_Fact], lines: Mapping[int, _Line]) -> None:
        self.facts = dict(zip(graph.invars, inputs))
        self.lines = {table.leaf: dict(lines[table.leaf]) for table in _table_facts(inputs)}
        # Maps each table that fails to the first equation at which it failed.
        self.failed: dict[int, Eqn] = {}
        # Maps the result of each read to the version that was read, and to the variable that held
        # the table's newest version at that point.
        self.reads: dict[Var, tuple[_Table, Var]] = {}
        # Maps each table to the variable that holds its newest version so far.
        self.holders = {x.leaf: var for var, x in self.facts.items() if self._is_newest(x)}
        # The current equation is an attribute so that a failure can be attributed to it.
        for self.eqn in graph.eqns:
            for var, fact in zip(self.eqn.outvars, self._visit(self.eqn)):
                self.facts[var] = fact
                # A cast has another type than the table, so it cannot take over the table's reads.
                if self._is_newest(fact) and not ops.is_cast_to_varying(self.eqn):
                    self.holders[fact.leaf] = var
        self.outs = self._facts_of(graph.outvars)

    def _walk_inner(self, graph: Graph, inputs: Sequence[_Fact]) -> "_Walk":
        """Walks a graph inside the current equation, and adopts the failures found there."""
        inner = _Walk(graph, inputs, self.lines)
        self.failed = inner.failed | self.failed
        return inner

    def _written_in(self, inner: "_Walk") -> set[int]:
        """Returns the tables that gained a version during the walk `inner`."""
        return {table for table, line in inner.lines.items() if line != self.lines[table]}

    def _facts_of(self, atoms: Sequence[Atom]) -> list[_Fact]:
        return [self.facts.get(atom) if isinstance(atom, Var) else None for atom in atoms]

    def _is_newest(self, fact: _Fact) -> TypeGuard[_Table]:
        return isinstance(fact, _Table) and fact == self.newest(fact.leaf)

    def newest(self, leaf: int) -> _Table:
        """Returns the fact for the newest version of the table `leaf`."""
        return _Table(leaf, _newest(self.lines[leaf]))

    def _fail(self, facts: Sequence[_Fact]) -> Sequence[_Fact]:
        """Fails every table among `facts`. Returns no facts, for a visit that knows no result."""
        self._fail_leaves(table.leaf for table in _table_facts(facts))
        return ()

    def _fail_leaves(self, leaves: Iterable[int]) -> None:
        for leaf in leaves:
            self.failed.setdefault(leaf, self.eqn)

    def _advance(self, leaf: int, version: Hashable) -> _Table:
        """Adds `version` to the line of the table `leaf`, if it is new, and returns its fact."""
        self.lines[leaf].setdefault(version, len(self.lines[leaf]))
        return _Table(leaf, version)

    def _visit(self, eqn: Eqn) -> Sequence[_Fact]:
        """Returns the facts about the leading results of `eqn`, and fails any table it misuses."""
        ins = self._facts_of(eqn.invars)
        if ops.is_cast_to_varying(eqn):
            return ins
        if ops.is_stop_gradient(eqn):
            return [x._replace(stopped=True) if isinstance(x, _Table) else x for x in ins]
        if eqn.primitive is gate_p and isinstance(ins[1], _Length):
            # A gate on a length changes it only if the program raises.
            return ins[1:]
        if eqn.primitive is reserve_rows_p and isinstance(ins[0], _Length):
            after = object()
            return [_Rows(ins[0].version, after, avals_of(eqn.outvars)[1].ndim), _Length(after)]
        if not _table_facts(ins):
            return ()
        if eqn.primitive is take_p:
            return self._read(eqn, ins)
        if eqn.primitive is put_p:
            return self._write(eqn, ins)
        if ops.is_cond(eqn):
            walks = [self._walk_inner(graph, ins[1:]) for graph in branches(eqn)]
            self._fail(ins[:1])
            return self._join(walks)
        if eqn.primitive is loop_p:
            return self._nested_loop(eqn, ins)
        if ops.is_scan(eqn):
            return self._only_reads(eqn, ins, ops.scan_layout(eqn)[0])
        if ops.is_checkpoint(eqn):
            return self._only_reads(eqn, ins, len(ins))
        return self._fail(ins)

    def _read(self, eqn: Eqn, ins: list[_Fact]) -> Sequence[_Fact]:
        """Checks that a read is limited by a length no later than the version that it reads.

        Such a read sees only rows that are already final, so any later version gives the same
        result.
        """
        table, _, limit = ins
        if not (isinstance(table, _Table) and isinstance(limit, _Length)):
            return self._fail(ins)
        line = self.lines[table.leaf]
        # A length that is not on the table's line counts as later than every version.
        if Access.of(eqn).batch or line.get(limit.version, len(line)) > line[table.version]:
            return self._fail(ins)
        if table.leaf in self.holders:
            self.reads[eqn.outvars[0]] = table, self.holders[table.leaf]
        return self._fail(ins[1:])

    def _write(self, eqn: Eqn, ins: list[_Fact]) -> Sequence[_Fact]:
        """Checks that a write appends to the newest version, at the rows reserved just after it."""
        table, rows, _ = ins
        if not (isinstance(table, _Table) and isinstance(rows, _Rows)):
            return self._fail(ins)
        sets_single_rows = Access.of(eqn) == Access(rows.lanes, None, "set")
        if not (sets_single_rows and self._is_newest(table) and rows.before == table.version):
            return self._fail(ins)
        self._fail(ins[1:])
        return [self._advance(table.leaf, rows.after)]

    def _only_reads(self, eqn: Eqn, ins: list[_Fact], num_whole: int) -> Sequence[_Fact]:
        """Checks that a `checkpoint` or a `scan` reads tables, and neither writes nor returns one.

        The body receives the first `num_whole` operands as they are. A scan carries or slices its
        other operands, so any table among those fails.
        """
        self._fail(ins[num_whole:])
        inner = self._walk_inner(Graph(ops.callee(eqn)), ins[:num_whole])
        self._fail_leaves(self._written_in(inner))
        return self._fail(inner.outs)

    def _join(self, walks: Sequence["_Walk"]) -> list[_Fact]:
        """Returns the facts about the results of a `cond`, given the walk of each branch."""
        written = {table for walk in walks for table in self._written_in(walk)}

        # If the branches disagree, the result is a new version. A table and a length get the same
        # new version exactly if they agree in every branch. `walks[0]` keeps it apart from the
        # versions that other `cond`s make.
        def joined(versions: tuple) -> Hashable:
            return versions[0] if len(set(versions)) == 1 else (walks[0], versions)

        outs: list[_Fact] = []
        for facts in zip(*(walk.outs for walk in walks)):
            first = facts[0]
            if all(isinstance(fact, _Length) for fact in facts):
                outs.append(_Length(joined(tuple(fact.version for fact in facts))))
            elif isinstance(first, _Table) and all(
                fact == walk.newest(first.leaf) for fact, walk in zip(facts, walks)
            ):
                outs.append(self._advance(first.leaf, joined(tuple(x.version for x in facts))))
            else:
                self._fail(facts)
                outs.append(None)
        # Rows that a branch wrote and then dropped would be seen by a replay.
        self._fail_leaves(written - {table.leaf for table in _table_facts(outs)})
        return outs

    def _nested_loop(self, eqn: Eqn, ins: list[_Fact]) -> Sequence[_Fact]:
        """Returns the facts about the results of an inner loop, which may append to tables too."""
        program = program_of(eqn)
        n = len(program.variables)
        # The operands after the loop's variables are checkpoints.
        self._fail(ins[n:])
        # The proof is by induction over the inner steps. Suppose that at the start of a step, a
        # carried table and its length share one version, later than any version that the loop
        # closes over. `lengths_at` finds the carried lengths that enter the loop at each version.
        lengths_at: dict[Hashable, list[int]] = {}
        for i, (fact, variable) in enumerate(zip(ins, program.variables)):
            if isinstance(fact, _Length) and variable.role is Role.LENGTH and not variable.fixed:
                lengths_at.setdefault(fact.version, []).append(i)
        inputs = [fact if x.fixed else None for fact, x in zip(ins, program.variables)]
        # Maps each variable that carries a table to that table's leaf, and to its length's
        # variable.
        carried: dict[int, tuple[int, int]] = {}
        token, outputs = object(), set(program.outputs)
        for i in program.moving:
            table, variable = ins[i], program.variables[i]
            if not isinstance(table, _Table):
                continue
            lengths = lengths_at.get(table.version, [])
            appends = variable.kind is Kind.APPEND_ONLY and i in outputs and not variable.backward
            if appends and len(lengths) == 1 and self._is_newest(table):
                carried[i] = table.leaf, lengths[0]
                inputs[i] = self._advance(table.leaf, (token, lengths[0]))
                inputs[lengths[0]] = _Length((token, lengths[0]))
            else:
                self._fail([table])

        # The step must then return each table in its own place, at the newest version, and with a
        # length of that version. That restores the supposition for the next step.
        inner = self._walk_inner(program.step, inputs)
        ends = program.merge(list[_Fact]([None] * n), inner.outs)
        self._fail([fact for i, fact in enumerate(ends) if i not in carried])
        outs: list[_Fact] = [None] * n
        for i, (leaf, length) in carried.items():
            newest = inner.newest(leaf)
            if (ends[i], ends[length]) != (newest, _Length(newest.version)):
                self._fail([newest, ends[i]])
            outs[i], outs[length] = inputs[i], inputs[length]
        carried_leaves = {leaf for leaf, _ in carried.values()}
        self._fail_leaves(self._written_in(inner) - carried_leaves)
        return [outs[i] for i in program.outputs]


class Proof(NamedTuple):
    """The outcome of the proof for one loop."""

    # The positions of the tables that are append-only.
    tables: set[int]
    # Maps each other table to the equation at which the proof gave up, or to `None` if no single
    # equation is the cause.
    failed: Mapping[int, Eqn | None]
    # Evaluates the body with each read of an append-only table moved to the table's newest version,
    # since XLA would have to copy a table to keep an older version.
    rule: Rule


def prove_append_only(body: Graph, cond: Graph | None, lengths: Mapping[int, int]) -> Proof:
    """Finds the tables to which a loop with this `body` and condition `cond` only appends.

    `lengths` maps each table to its length. Both are positions among the inputs of the two graphs,
    and among the body's outputs.
    """
    # The first version is named by the length's position, so tables that share a length agree.
    inputs: list[_Fact] = [None] * (1 + max([*lengths, *lengths.values()], default=-1))
    for table, length in lengths.items():
        inputs[table], inputs[length] = _Table(table, length), _Length(length)
    start: dict[int, _Line] = {table: {length: 0} for table, length in lengths.items()}
    walk = _Walk(body, inputs, start)
    # A table must come out in its own place alone, at its newest version, and with its length.
    misplaced = {x.leaf for i, x in enumerate(walk.outs) if isinstance(x, _Table) and x.leaf != i}
    for table, length in lengths.items():
        newest = walk.newest(table)
        if (walk.outs[table], walk.outs[length]) != (newest, _Length(newest.version)):
            misplaced.add(table)
    failed: dict[int, Eqn | None] = {**dict.fromkeys(misplaced), **walk.failed}
    # The condition may read a table, but must not write to one.
    if cond is not None:
        cond_walk = _Walk(cond, inputs, start)
        written = (table for table in lengths if cond_walk.lines[table] != start[table])
        failed = {**dict.fromkeys(written), **cond_walk.failed, **failed}

    moved_reads = {
        out: (table.stopped, holder)
        for out, (table, holder) in walk.reads.items()
        if table.leaf not in failed
    }

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        if eqn.primitive is not take_p or eqn.outvars[0] not in moved_reads:
            return None
        stopped, holder = moved_reads[eqn.outvars[0]]
        # The read stays as it is if the newest version has not been computed, or has another type.
        if holder not in env or avals_of([holder]) != avals_of(eqn.invars[:1]):
            return None
        (rows,) = _jax.rebind(eqn, [env[holder], *operands(eqn, env)[1:]])
        return [lax.stop_gradient(rows) if stopped else rows]

    return Proof(set(lengths).difference(failed), failed, rule)


def with_append_only_marked(program: Variant, lengths: Mapping[int, int]) -> Variant:
    """Runs the proof on a program's step, and marks the tables that pass as append-only.

    The front end has already tried the proof on the user's body. Normalising the accesses may let
    further tables pass. `lengths` maps the variable of each table to the variable of its length.
    """
    lengths = {i: n for i, n in lengths.items() if program.variables[i].kind is Kind.STATE}
    # The proof needs inputs and outputs at the same positions, but a step returns no constants.
    step = copy.copy(program.step)
    step.outvars = program.outs
    proof = prove_append_only(step, None, lengths)
    if not proof.tables:
        return program
    variables = list(program.variables)
    for table in proof.tables:
        variables[table] = dataclasses.replace(variables[table], kind=Kind.APPEND_ONLY)
        if not (length := variables[lengths[table]]).fixed:
            variables[lengths[table]] = dataclasses.replace(length, role=Role.LENGTH)
    return program.rewrite(lambda values: program.apply(values, proof.rule), variables)
