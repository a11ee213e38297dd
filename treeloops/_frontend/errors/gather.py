"""Rewrites a step to return the code of its first run-time error, in place of raising it.

The loop carries that code and raises once at its end, which spares it a conditional at each step.
`gathered` takes the graph of a body or a condition, and returns a graph with one more result. Two
kinds of error are gathered, also from inside `lax` control flow:

- A *check* is the primitive that raises an error, such as an inner loop's. Its result goes to
  *gates*, identities that make other values depend on it. Both are removed.
- A *loss* is an append that did not fit in its Buffer. An append is visible as its *reservation*,
  the primitive that finds the rows to write.

A Buffer's `overflowed` flag shows only the losses of Buffers that reach the final carry. So here a
loss travels with the Buffer's length, and counts as an error as soon as that length is used for
anything, such as a read. An append that is discarded unread, as by a `where` that picks the old
Buffer, is therefore no error.

A *lane* is one element of the batch of a `vmap` inside the step. Such a `vmap` makes every lane run
all branches of a `cond` and all steps of a `while`, and an error counts only in the lanes that
really take the branch or the step.
"""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._ir.errors import check_p, errors_of, gate_p
from ..._ir.primitive import loop_p
from ..._ir.reserve import is_left_to_the_loop, overflow_of, reporting_itself
from ..._ir.rows import select
from ..._jax import Array, Atom, ClosedJaxpr, Eqn, Flag, Index, Var, aval_of, avals_of, ops
from ..._jax.calls import can_reopen, map_jaxprs, passed_on, reopen
from ..._jax.graph import Env, Graph, is_in, is_unrepeatable, operands, retrace, vars_in
from ..._rewrites.effects import jaxpr_without_effects
from .codes import BufferPath, ErrorCodes, Paths, first_error


def _is_expandable(eqn: Eqn) -> bool:
    """Whether JAX hides the equations inside `eqn` until it compiles, as for `custom_root`."""
    return not ops.inner_jaxprs(eqn) and _jax.is_high_eqn(eqn)


def _expanded(eqn: Eqn) -> ClosedJaxpr:
    """Returns the hidden equations of an expandable `eqn`, as a jaxpr."""
    with eqn.ctx.manager:
        return _jax.expand(lambda *args: _jax.rebind(eqn, args), avals_of(eqn.invars))


def _can_fail(eqns: Sequence[Eqn], checks: bool = True) -> bool:
    """Whether `eqns` hold an append that the loop must report or, if `checks` is true, a check."""

    def test(eqn: Eqn) -> bool:
        if is_left_to_the_loop(eqn) or (checks and eqn.primitive is check_p):
            return True
        if eqn.primitive is loop_p:
            # An inner loop has gathered its own errors, and checks them in an equation after it.
            return False
        if _is_expandable(eqn):
            return _can_fail(_expanded(eqn).eqns, checks=False)
        # A check inside a call that cannot be rewritten is left to raise where it is.
        is_open = can_reopen(eqn) or ops.is_while(eqn) or ops.is_inlined(eqn)
        return any(_can_fail(jaxpr.eqns, checks and is_open) for jaxpr in ops.inner_jaxprs(eqn))

    return any(map(test, eqns))


def can_fail(graph: Graph) -> bool:
    """Whether `graph` has any error for `gathered` to collect."""
    return _can_fail(graph.eqns)


def _raising_on_the_spot(eqn: Eqn) -> Eqn:
    """Returns `eqn`, with each append inside it changed to raise its own overflow at once."""
    if is_left_to_the_loop(eqn):
        return reporting_itself(eqn)
    if not _can_fail([eqn], checks=False):
        return eqn
    return map_jaxprs(eqn, lambda j: j.replace(eqns=list(map(_raising_on_the_spot, j.eqns))))


def _hides_a_reservation(eqn: Eqn) -> bool:
    """Whether an append inside `eqn` is out of a `_Gatherer`'s reach."""
    if not (
        can_reopen(eqn) or ops.is_while(eqn) or ops.has_own_derivative(eqn) or ops.is_inlined(eqn)
    ):
        return not is_left_to_the_loop(eqn) and _can_fail([eqn], checks=False)
    return any(_hides_a_reservation(e) for jaxpr in ops.inner_jaxprs(eqn) for e in jaxpr.eqns)


def _is_length(atom: Atom) -> bool:
    """Whether `atom` could be the length of a Buffer, which only means that it is an `int32`."""
    return getattr(atom.aval, "dtype", None) == np.int32


def _joins_branches(eqn: Eqn) -> bool:
    """Whether `eqn` is the select that merges the branches of a `cond` under `vmap`.

    That select chooses by an integer, whereas `jnp.where` chooses by a boolean.
    """
    return ops.is_select(eqn) and _is_length(eqn.invars[0])


def _only_if(taken: Flag | None, x: Array) -> Array:
    """Returns `x`, a flag or an error code, made zero in the lanes where `taken` is false.

    Both arrays have the lanes as their leading axes, and either may have further axes. If `taken`
    is `None`, or the leading axes do not match, every lane counts.
    """
    shared = 0 if taken is None else min(taken.ndim, x.ndim)
    if taken is None or not shared or taken.shape[:shared] != x.shape[:shared]:
        return x
    return select(jnp.any(taken, axis=tuple(range(shared, taken.ndim))), x, jnp.zeros_like(x))


class _Gatherer:
    """Evaluates one graph without its checks, and accumulates the code of its first error.

    `self.code` has the shape `lanes`. A graph inside an equation gets a `_Gatherer` of its own.
    """

    def __init__(
        self,
        graph: Graph,
        errors: ErrorCodes,
        paths: Sequence[BufferPath | None] = (),
        lanes: tuple = (),
    ) -> None:
        """Starts with no error. `paths` gives the Buffer, if any, that each input belongs to."""
        self.graph, self.errors, self.lanes = graph, errors, lanes
        self.paths = Paths(graph, paths)
        self.code: Index = jnp.zeros(lanes, jnp.int32)
        # Maps a length to the code of a loss in the appends that produced it. Such a loss is
        # pending, and is not yet part of `self.code`.
        self.lost: dict[Var, Index] = {}
        # Maps each value in a branch of a batched `cond` to a flag for the lanes that take the
        # branch.
        self.taken: dict[Var, Flag] = {}
        joins = filter(_joins_branches, graph.eqns)
        # The variables by which batched `cond`s choose their branches.
        self.indices = set(vars_in(self._unmoved(eqn.invars[0]) for eqn in joins))
        # The results of the checks that were removed. The gates on these results are removed too.
        self.silenced: set[Var] = set()

    def run(self, *args: Array) -> list[Array]:
        """Returns the graph's results. The caller must report or pass on their pending losses."""
        return self.graph(*args, rule=self._rule)

    def finish(self, *args: Array) -> tuple[list[Array], Index]:
        """Returns the graph's results and its error code, which includes the results' losses."""
        outs = self.run(*args)
        self._report(self.graph.outvars)
        return outs, self.code

    def _record(self, code: Index) -> None:
        """Merges `code` into `self.code`, reducing over every axis that is not one of the lanes."""
        lane_axes = len(self.lanes) if code.shape[: len(self.lanes)] == self.lanes else 0
        code = jnp.max(code, axis=tuple(range(lane_axes, code.ndim)), initial=0)
        self.code = jnp.maximum(self.code, code)

    def _report(self, atoms: Sequence[Atom]) -> None:
        """Counts the pending losses of `atoms` as errors, because those lengths are being used."""
        for var in dict.fromkeys(atom for atom in atoms if is_in(atom, self.lost)):
            self._record(self.lost[var])

    def _lost(self, atom: Atom) -> Index:
        """Returns the code of the pending loss of `atom`, which is zero if there is none."""
        if is_in(atom, self.lost):
            return self.lost[atom]
        return jnp.zeros(aval_of(atom).shape, jnp.int32)

    def _unmoved(self, atom: Atom) -> Atom:
        """Returns the value that `atom` comes from by operations that only move data."""
        while is_in(atom, self.graph.producer):
            eqn = self.graph.producer[atom]
            if not ops.only_moves(eqn):
                break
            atom = eqn.invars[0]
        return atom

    def _branch_of(self, eqn: Eqn, env: Env) -> Array | None:
        """Returns a flag for the lanes that take the branch which `eqn` is in, or else `None`.

        `vmap` leaves no `cond` behind, so a branch is recognised by its pattern. Branch `i` gets
        each operand as `select_n(index == i, stop_gradient(x), x)`, and the results meet in
        `select_n(index, *results)`. Whatever is computed in between is in the branch.
        """
        # The select that merges the branches is outside them, at the level of its index.
        sources = eqn.invars[:1] if _joins_branches(eqn) else eqn.invars
        enclosing = next((self.taken[x] for x in sources if is_in(x, self.taken)), None)
        if not ops.is_select(eqn) or len(eqn.invars) != 3:
            return enclosing
        which, stopped, _ = eqn.invars
        root, producer = self._unmoved(which), self.graph.producer
        if not (is_in(which, producer) and is_in(root, producer) and is_in(stopped, producer)):
            return enclosing
        test = producer[root]
        enters_branch = ops.is_equality(test) and ops.is_stop_gradient(producer[stopped])
        if not (enters_branch and is_in(self._unmoved(test.invars[0]), self.indices)):
            return enclosing
        # The loss of a length has that length's shape, which may have more axes than the index.
        # `which` has been broadcast to that shape, and `root` has not.
        taken = env[which] if _is_length(stopped) else env[root]
        return _only_if(enclosing, taken)

    def _rule(self, eqn: Eqn, env: Env) -> Sequence[Array] | None:
        """Tracks the errors of `eqn`. Returns its results, or `None` to evaluate it as it is."""
        args = operands(eqn, env)
        taken = self._branch_of(eqn, env)
        if taken is not None:
            self.taken.update(dict.fromkeys(eqn.outvars, taken))

        if is_left_to_the_loop(eqn):
            # A reservation returns the rows, the new length and an overflow flag. The new length
            # carries this loss, along with any that the old length carried.
            outs, length = _jax.rebind(eqn, args), eqn.invars[0]
            code = self.errors.code(overflow_of(eqn), self.paths.of(length), outs[2])
            self.lost[eqn.outvars[1]] = jnp.maximum(self._lost(length), _only_if(taken, code))
            return outs
        if eqn.primitive is gate_p and is_in(eqn.invars[0], self.silenced):
            # The gate's check is gone, so the gate becomes the identity.
            if is_in(eqn.invars[1], self.lost):
                self.lost[eqn.outvars[0]] = self.lost[eqn.invars[1]]
            return args[1:]
        # Selecting or moving a length does not use it: the same operation is applied to its loss.
        # Only the predicate of a select, its first operand, counts as used.
        chooses = ops.is_select(eqn)
        if chooses or (ops.only_moves(eqn) and len(args) == 1):
            sources = eqn.invars[chooses:]
            self._report(eqn.invars[:chooses])
            if any(is_in(atom, self.lost) for atom in sources):
                losses = [*args[:chooses], *map(self._lost, sources)]
                (self.lost[eqn.outvars[0]],) = _jax.rebind(eqn, _jax.vary_alike(*losses))
            return None
        has_losses = any(is_in(atom, self.lost) for atom in eqn.invars)
        if can_reopen(eqn) and (has_losses or _can_fail([eqn])):
            outs, code = self._reopen(eqn, args, taken)
        elif not _can_fail([eqn]):
            # Any other operation on a length uses that length, so a pending loss now counts.
            self._report(eqn.invars)
            return None
        elif eqn.primitive is check_p:
            for error, atom, flag in zip(errors_of(eqn), eqn.invars, args):
                self._record(_only_if(taken, self.errors.code(error, self.paths.of(atom), flag)))
            self.silenced.update(eqn.outvars)
            return [_jax.zeros(aval_of(eqn.outvars[0]))]
        else:
            self._report(eqn.invars)
            with eqn.ctx.manager:
                descend = self._while if ops.is_while(eqn) else self._closed_call
                outs, code = descend(eqn, args, self.lanes if taken is None else taken.shape)
        self._record(_only_if(taken, code))
        return outs

    def _inner(self, graph: Graph, inputs: Sequence[Atom], lanes: tuple) -> "_Gatherer":
        """Returns a gatherer for a graph inside an equation, which gets the operands `inputs`."""
        return _Gatherer(graph, self.errors, list(map(self.paths.of, inputs)), lanes)

    def _reopen(self, eqn: Eqn, args: list[Array], taken: Flag | None) -> tuple[list, Index]:
        """Evaluates a `cond`, `scan` or `checkpoint`, and returns its results and error code."""
        lanes, axes = self.lanes if taken is None else taken.shape, _axes(eqn)
        # A pending loss passes into a `checkpoint` or a branch, and comes out again still pending.
        # A loss that enters a `scan`, or reaches the end of one of its steps, counts as an error.
        passes_losses = not ops.is_scan(eqn)
        lengths = [i for i, var in enumerate(eqn.outvars) if passes_losses and _is_length(var)]
        # The operands that count as used are a `cond`'s index, none of a `checkpoint`'s, and all of
        # a `scan`'s.
        self._report(eqn.invars[: ops.is_cond(eqn) if passes_losses else None])

        def body(graph: Graph, xs: Sequence[Array]) -> tuple[list, list]:
            inner = self._inner(graph, passed_on(eqn, eqn.invars), lanes)
            for var, atom in zip(graph.invars, passed_on(eqn, eqn.invars)):
                if passes_losses and is_in(atom, self.lost):
                    inner.lost[var] = self.lost[atom]
            outs = inner.run(*xs) if passes_losses else inner.finish(*xs)[0]
            losses = [inner._lost(graph.outvars[i]) for i in lengths]
            return outs, [_jax.vary(x, axes) for x in (inner.code, *losses)]

        outs, (code, *losses) = reopen(eqn, args, body)
        if self.errors.include_an_overflow:
            for i, lost in zip(lengths, losses):
                self.lost[eqn.outvars[i]] = _only_if(taken, lost)
        return outs, code

    def _while(self, eqn: Eqn, args: list[Array], lanes: tuple) -> tuple[list, Index]:
        """Evaluates a `lax.while_loop` with an error code added to its carry.

        Returns the loop's results and that code. The condition may fail too, so it is evaluated at
        the end of the body, and its result is carried.
        """
        loop = ops.While.of(eqn)
        cond, body = Graph(loop.cond_jaxpr), Graph(loop.body_jaxpr)
        cond_end, consts_end = loop.cond_nconsts, loop.cond_nconsts + loop.body_nconsts
        # Under `vmap` the condition has a batch shape. A finished lane still runs the body, but its
        # results and its errors are discarded.
        batch_shape, axes = cond.out_avals[0].shape, _axes(eqn)

        def run(graph: Graph, consts: slice, carry: Sequence[Array]) -> tuple[list, Index]:
            inner = self._inner(
                graph, [*eqn.invars[consts], *eqn.invars[consts_end:]], batch_shape or lanes
            )
            outs, code = inner.finish(*args[consts], *carry)
            return outs, _jax.vary(code, axes)

        def step(state: tuple) -> tuple:
            carry, code, going = state
            outs, body_code = run(body, slice(cond_end, consts_end), carry)
            outs = [select(going, x, y) for x, y in zip(outs, carry)] if batch_shape else outs
            outs = list(map(_jax.conform, outs, body.out_avals))
            (holds,), cond_code = run(cond, slice(cond_end), outs)
            return (
                outs,
                first_error(code, _only_if(going, jnp.maximum(body_code, cond_code))),
                holds,
            )

        (holds,), code = run(cond, slice(cond_end), args[consts_end:])
        start = args[consts_end:], code, holds
        return lax.while_loop(lambda state: jnp.any(state[2]), step, start)[:2]

    def _closed_call(self, eqn: Eqn, args: list[Array], lanes: tuple) -> tuple[list, Index]:
        """Evaluates a call that cannot be given another result, and returns its results and code.

        Such a call has derivative rules, or a layout of operands and results, of its own. If a
        second copy of the call cannot be run to find its errors, its appends raise at once.
        """
        if not (ops.has_own_derivative(eqn) or _is_expandable(eqn)) or is_unrepeatable(eqn):
            return _jax.rebind(_raising_on_the_spot(eqn), args), jnp.zeros(lanes, jnp.int32)
        # A derivative replaces the function by its rule, so the call has to stay as it is. A second
        # copy, with no derivative and no effects, finds the overflows. The compiler keeps only the
        # part of that copy which computes the code.
        jaxpr, consts = _jax.unclose(_expanded(eqn) if _is_expandable(eqn) else ops.callee(eqn))
        copy = Graph(_jax.close(jaxpr_without_effects(jaxpr), consts))
        _, code = self._inner(copy, eqn.invars, lanes).finish(*map(lax.stop_gradient, args))
        return _jax.rebind(
            _raising_on_the_spot(eqn) if _hides_a_reservation(eqn) else eqn, args
        ), code


def _axes(eqn: Eqn) -> frozenset:
    """Returns the `shard_map` axes over which any operand of `eqn` varies."""
    return frozenset().union(*(map(_jax.varying, avals_of(eqn.invars))))


def gathered(graph: Graph, errors: ErrorCodes, paths: Mapping[int, BufferPath]) -> Graph:
    """Returns `graph` without its checks, and with one more result: the code of its first error.

    `errors` hands out the codes. `paths` maps the position of an input to the Buffer that it
    belongs to.
    """

    def run(*args: Array) -> list[Array]:
        outs, code = _Gatherer(graph, errors, list(map(paths.get, range(len(args))))).finish(*args)
        return [*outs, code]

    return retrace(graph, run)
