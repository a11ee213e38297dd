"""Proving that once a scan skips a step, it skips all later steps.

`lax.while_loop` has no reverse mode, so people write a scan that skips its work with `lax.cond` or
`jnp.where` once a flag is set. `find_skipping` takes the body of a scan and looks for such a flag,
which must depend only on the carry and the constants. It evaluates two steps symbolically, on the
assumption that the flag is set. The flag stays set for good in either of two cases:

- The flag cannot move back in one step. What it reads is unchanged, or moves one way only, as
  `done | converged` and a step counter do.
- The flag after two skipped steps equals the flag after one. That is so for `done = converged(x)`,
  where a skipped step keeps `x`. The scan may then stop once both of those flags are set.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from .._analysis.collectives import collective_axes
from .._analysis.opaque import rule_may_communicate
from .._jax import Array, Atom, Constant, Eqn, Flag, Size, Var, aval_of, avals_of, ops, varying
from .._jax.graph import Graph, anywhere_in, is_in, vars_in
from .._jax.terms import Number, Terms, assuming, is_folded, joins_flags

# Each flag that is tried costs a few passes over the body, so only the likeliest are tried.
_MOST_FLAGS = 4


class Body(NamedTuple):
    """The body of a scan. Its inputs are the constants, the carry and a row of each `xs`."""

    graph: Graph
    num_consts: int
    num_carry: int

    @property
    def carry(self) -> list[Var]:
        return self.graph.invars[self.num_consts :][: self.num_carry]

    @property
    def rows(self) -> list[Var]:
        return self.graph.invars[self.num_consts + self.num_carry :]


@dataclasses.dataclass(frozen=True)
class Skipping:
    """A proof that a scan skips all its remaining steps whenever `has_stopped` holds."""

    # The body for the steps before that point, and the body for the skipped steps.
    working: Graph
    skipped: Terms
    # The positions of the leaves of the carry that only the first skipped step changes.
    settled: frozenset[int]
    # The symbolic steps, and their flags that must all have `value`.
    steps: Terms
    flags: Sequence[Atom]
    value: bool
    # The integers that must not overflow for the proof to hold, with their increments.
    counters: dict[Var, Number]

    def has_stopped(self, consts: Sequence[Constant], carry: Sequence[Array], length: Size) -> Flag:
        """Whether every step from `carry` on is skipped, in a scan of `length` steps."""
        env = dict(zip(self.steps.invars, [*consts, *carry]))
        tests = [jnp.equal(flag, self.value) for flag in self.steps.compute(env, self.flags)]
        for x, step in zip(self.steps.compute(env, list(self.counters)), self.counters.values()):
            limits, travel = np.iinfo(step.dtype), length * int(step)
            last_safe = (limits.max if travel > 0 else limits.min) - travel
            if limits.min <= last_safe <= limits.max:
                bound = step.dtype.type(last_safe)
                tests.append(x <= bound if travel > 0 else x >= bound)
            else:
                tests.append(jnp.array(False))
        return jnp.stack(list(map(jnp.all, tests))).all()


def is_harmless(eqns: Sequence[Eqn]) -> bool:
    """Whether `eqns` can run where the scan would not have: they end, and have no effects."""
    acts = lambda eqn: (
        ops.has_effects(eqn)
        or ops.has_hidden_state(eqn)
        or ops.is_callback(eqn)
        or ops.is_while(eqn)
        or ops.is_ours(eqn)
    )
    return not any(anywhere_in(eqn, acts) for eqn in eqns)


def _flags_behind(graph: Graph, atom: Atom, depth: int = 3) -> Iterator[Var]:
    """Yields the flag that `atom` is a cast or a negation of, and then the flags joined in that."""
    flag = None
    while isinstance(atom, Var):
        flag = atom if aval_of(atom).dtype == bool else flag
        eqn = graph.producer.get(atom)
        if eqn is None or not is_folded(eqn) or len(sources := vars_in(eqn.invars)) != 1:
            break
        atom = sources[0]
    if flag is not None:
        yield flag
        if depth and (eqn := graph.producer.get(flag)) is not None and joins_flags(eqn):
            for operand in eqn.invars:
                yield from _flags_behind(graph, operand, depth - 1)


def _likeliest_flags(body: Body) -> list[Var]:
    """Returns the flags that may skip a step, led by those that choose the most of the carry."""
    graph, votes = body.graph, collections.Counter[Var]()
    allowed = graph.dependents(body.carry) - graph.dependents(body.rows)
    new_carry = set(vars_in(graph.outvars[: body.num_carry]))
    # The choice that skips a step tends to come last, and the earlier of equal counts is preferred.
    for eqn in reversed(graph.eqns):
        if ops.is_cond(eqn) or ops.is_select(eqn):
            for flag in _flags_behind(graph, eqn.invars[0]):
                if flag in allowed:
                    votes[flag] += sum(is_in(var, new_carry) for var in eqn.outvars)
    return [flag for flag, _ in votes.most_common(_MOST_FLAGS)]


def _proof(body: Body, flag: Var, value: bool) -> Skipping | None:
    """Returns the proof that `flag` keeps `value` once it has that value, if there is one."""
    graph, steps, counters = body.graph, Terms(body.graph.invars), {}
    consts, other_rows = graph.invars[: body.num_consts], [Var(var.aval) for var in body.rows]
    flag_at = lambda carry: steps.apply(graph, [*consts, *carry, *body.rows], [flag])[0]

    def skip(carry: Sequence[Atom], rows: Sequence[Var]) -> list[Atom]:
        steps.assume(flag_at(carry), value)
        return steps.apply(graph, [*consts, *carry, *rows])[: body.num_carry]

    first = flag_at(body.carry)
    second = flag_at(after_one := skip(body.carry, body.rows))
    if steps.value(second) == (not value):
        return None
    stays = steps.never_falls(first, second, 1 if value else -1, counters)
    after_two = skip(after_one, other_rows)
    if not (stays or steps.same(second, flag_at(after_two))):
        return None
    tested, counters = ([first], counters) if stays else ([first, second], {})
    eqns, read = steps.needed([*tested, *counters])
    if not (is_harmless(eqns) and read.isdisjoint(body.rows)):
        return None
    settled = frozenset(i for i, pair in enumerate(zip(after_one, after_two)) if steps.same(*pair))
    # The flag is known in a working step only if the scan stops as soon as the flag is set.
    is_known = stays and not counters and not aval_of(flag).shape
    working = assuming(graph, flag, not value) if is_known else graph
    return Skipping(working, assuming(graph, flag, value), settled, steps, tested, value, counters)


def _without_checkpoints(graph: Graph) -> Graph:
    """Returns `graph`, with the same inputs, and with each `jax.checkpoint` of a choice opened."""
    chooses = lambda eqn: ops.is_cond(eqn) or ops.is_select(eqn)
    hides_choice = lambda eqn: ops.is_checkpoint(eqn) and anywhere_in(eqn, chooses)
    if not any(map(hides_choice, graph.eqns)):
        return graph
    terms = Terms(graph.invars, opens=hides_choice)
    terms.outvars = terms.apply(graph, graph.invars)
    return terms


def find_skipping(body: Body) -> Iterator[Skipping]:
    """Yields a proof for each flag of `body` that stays set once it is set."""
    eqns = body.graph.eqns
    # A lane or device that has stopped would no longer send the others what a skipped step sends.
    if collective_axes(eqns) or (ops.axes_in_scope() and any(map(rule_may_communicate, eqns))):
        return
    opened = body._replace(graph=_without_checkpoints(body.graph))
    changing = avals_of([*body.carry, *body.rows, *body.graph.outvars])
    for flag, value in itertools.product(_likeliest_flags(opened), (True, False)):
        # If devices stop at different steps, all that a step changes comes to differ between them.
        keeps_types = all(varying(aval_of(flag)) <= varying(aval) for aval in changing)
        if keeps_types and (proof := _proof(opened, flag, value)):
            is_same = opened.graph is body.graph
            yield proof if is_same else dataclasses.replace(proof, working=body.graph)
