"""Proving that a loop only appends to a Buffer, so that it need not be checkpointed.

The proof follows one of the Buffer's tables, and its length, through the step. Each
append makes a new *version* of both. It holds if the versions form a single line, every
write goes to rows claimed at the current length, and every read is limited by a length no
later than its table. Anything else makes the Buffer ordinary state, which is always right.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ._alarm import alarm_p
from ._buffer import CLAIM
from ._core._program import Kind, loop_p
from ._graph import Atom, Graph, avals_of, branches, is_cond
from ._jax import Eqn, Var, inner_jaxprs
from ._rows import put_p, take_p


class _Version(NamedTuple):
    is_table: bool
    number: int


class _Unproven(Exception):
    pass


class _Walk:
    def __init__(self, graph: Graph, inputs: Sequence[_Version | None], head: int) -> None:
        self.versions = {var: v for var, v in zip(graph.invars, inputs) if v is not None}
        self.head = head
        # From claimed rows to the length before and after.
        self.claims: dict[Any, tuple[_Version | None, Var]] = {}
        # The graph's equations, with each read moved to the newest table, since XLA would
        # have to copy the table to keep an older one.
        self.eqns: list[Eqn] = []
        self.newest: Var | None = None
        for eqn in graph.eqns:
            self._visit(eqn)
        self.outs = [self._of(atom) for atom in graph.outvars]

    def _of(self, atom: Atom) -> _Version | None:
        return self.versions.get(atom) if isinstance(atom, Var) else None

    def _visit(self, eqn: Eqn) -> None:
        ins = [self._of(atom) for atom in eqn.invars]
        name, head = eqn.primitive.name, self.head
        outs: Sequence[_Version | None] = ()
        if name in ("pvary", "stop_gradient"):
            outs = ins
            if isinstance(eqn.invars[0], Var) and eqn.invars[0] in self.claims:
                self.claims[eqn.outvars[0]] = self.claims[eqn.invars[0]]
        elif eqn.primitive is alarm_p:
            outs = ins[1:]
        elif name == "jit" and eqn.params["name"] == CLAIM:
            self.claims[eqn.outvars[0]] = ins[0], eqn.outvars[1]
        elif any(v is not None and v.is_table for v in ins):
            outs = self._access(eqn, ins)
            if eqn.primitive is take_p and self.newest is not None and ins[0] != (True, head):
                eqn = eqn.replace(invars=[self.newest, *eqn.invars[1:]])
        self.versions.update((var, v) for var, v in zip(eqn.outvars, outs) if v is not None)
        if self.head != head:
            self.newest = eqn.outvars[list(outs).index(_Version(True, self.head))]
        self.eqns.append(eqn)

    def _access(self, eqn: Eqn, ins: list[_Version | None]) -> Sequence[_Version | None]:
        if eqn.primitive is take_p:
            table, _, limit = ins
            if table is None or limit is None or limit.number > table.number:
                raise _Unproven
            return ()
        if eqn.primitive is put_p:
            index = eqn.invars[1]
            before, after = self.claims.get(index if isinstance(index, Var) else None, (None, None))
            if (
                ins[0] != (True, self.head)
                or before != (False, self.head)
                or ins[2]
                or after is None
            ):
                raise _Unproven
            self.head += 1
            self.versions[after] = _Version(False, self.head)
            return [_Version(True, self.head)]
        if is_cond(eqn):
            return self._join([_Walk(graph, ins[1:], self.head) for graph in branches(eqn)])
        if eqn.primitive is loop_p:
            return self._nested_loop(eqn, ins)
        if eqn.primitive.name in ("scan", "checkpoint", "remat", "remat2"):
            graph = Graph(inner_jaxprs(eqn)[0])
            inner = _Walk(graph, ins, self.head)
            types = zip(ins, avals_of(eqn.invars), graph.in_avals)
            whole = all(v is None or outside.shape == inside.shape for v, outside, inside in types)
            if whole and inner.head == self.head and self._only_reads(eqn, ins, inner):
                return ()
        raise _Unproven

    def _only_reads(self, eqn: Eqn, ins: list[_Version | None], inner: "_Walk") -> bool:
        if any(v is not None and v.is_table for v in inner.outs):
            return False
        # A length that starts a scan's carry is a length no more after one iteration.
        num_consts = eqn.params.get("num_consts", len(ins))
        return eqn.primitive.name != "scan" or (
            "num_consts" in eqn.params and not any(ins[num_consts:])
        )

    def _join(self, walks: Sequence["_Walk"]) -> list[_Version | None]:
        """The versions that come out of one of several alternatives."""
        start = self.head
        self.head += any(walk.head != start for walk in walks)
        outs: list[_Version | None] = []
        for versions in zip(*(walk.outs for walk in walks)):
            first = versions[0]
            if first and all(v == (first.is_table, w.head) for v, w in zip(versions, walks)):
                outs.append(_Version(first.is_table, self.head))
            elif any(v is not None and v.is_table for v in versions):
                raise _Unproven
            else:
                outs.append(None)
        if self.head != start and (True, self.head) not in outs:
            raise _Unproven
        return outs

    def _nested_loop(self, eqn: Eqn, ins: list[_Version | None]) -> list[_Version | None]:
        program = eqn.params["program"]
        ins = [
            v if v is None or v.is_table or leaf.fixed or leaf.counts else None
            for v, leaf in zip(ins, program.leaves)
        ]
        inner = _Walk(program.step, ins, self.head)
        inner.outs = program.merge(ins, inner.outs)
        for before, after, leaf in zip(ins, inner.outs, program.leaves):
            if before is not None and not leaf.fixed:
                carried = before.number == self.head and after == (before.is_table, inner.head)
                if not carried or (before.is_table and leaf.kind is not Kind.LOG):
                    raise _Unproven
        # A leaf that is not carried may be the initial value, if no step is taken.
        inner.outs = [
            after if before is not None and not leaf.fixed else None
            for before, after, leaf in zip(ins, inner.outs, program.leaves)
        ]
        outs = self._join([inner])
        return [outs[i] for i in program.where(lambda leaf: leaf.wanted)]


def _walk(graph: Graph, table: int, length: int) -> _Walk:
    inputs: list[_Version | None] = [None] * len(graph.invars)
    inputs[table], inputs[length] = _Version(True, 0), _Version(False, 0)
    return _Walk(graph, inputs, 0)


def prove_append_only(body: Graph, cond: Graph | None, table: int, length: int) -> bool:
    """`table` and `length` are positions among both graphs' inputs and the body's outputs.

    On success, the body's reads of older versions are moved to the newest.
    """
    try:
        walk = _walk(body, table, length)
        if cond is not None and _walk(cond, table, length).head != 0:
            return False
    except _Unproven:
        return False
    tables = [i for i, v in enumerate(walk.outs) if v is not None and v.is_table]
    ends = walk.outs[table], walk.outs[length]
    if tables != [table] or ends != ((True, walk.head), (False, walk.head)):
        return False
    body.replace_eqns(walk.eqns)
    return True
