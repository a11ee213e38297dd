"""Choosing the residuals of a step: the values to store for its derivative.

A differentiated step has an *early* part, which runs going forward, and a *late* part, which is
linear in the tangents or cotangents and runs afterwards. A *residual* is a value that the early
part stores for the late part, on a *tape* with one row for each step. The input here is the graph
of the whole step. The output is a small set of residuals, from which the late part can cheaply
compute whatever else it reads.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._ir.access import is_read
from .._jax import Atom, Var, avals_of, ops
from .._jax.graph import Graph, is_movable, is_unrepeatable, vars_in
from .._memory.sizes import num_bytes


class Cut(NamedTuple):
    """The values that the late part of a step takes from outside itself."""

    # The values that are stored for each step.
    residuals: list[Var]
    # The values that are the same at every step, and are worth computing once before the loop.
    hoisted: list[Var]


def cut(
    graph: Graph,
    *,
    early_outs: Sequence[Atom],
    late_outs: Sequence[Atom],
    late_ins: Collection[Var],
    fixed: Collection[Var],
    given: Collection[Var],
    effects: bool,
) -> Cut:
    """Splits a step in two, and chooses the values that pass from the early part to the late one.

    Args:
        graph: The whole step.
        early_outs: The outputs that the early part computes.
        late_outs: The outputs that the late part computes.
        late_ins: The inputs that exist only in the late part.
        fixed: The values that both parts have, and that are the same at every step.
        given: The values that both parts have, and that differ from step to step.
        effects: Whether the step's side effects run in the late part.
    """
    # Find the values that only the late part can compute, and those that never change.
    invariant = {*fixed, *graph.consts}
    late = set(late_ins)
    late_reads = vars_in(late_outs)
    for eqn in graph.eqns:
        reads = vars_in(eqn.invars)
        if not late.isdisjoint(reads) or (effects and ops.has_effects(eqn)):
            late.update(eqn.outvars)
        elif invariant.issuperset(reads) and not is_unrepeatable(eqn):
            invariant.update(eqn.outvars)
    early_eqns = {id(eqn) for eqn in graph.needed(early_outs)[0]}
    # The late part has these values without storing them.
    free = invariant | set(given)

    def cheap_sources(var: Var) -> list[Var] | None:
        """Returns the values from which `var` can be recomputed cheaply, or `None` if it cannot."""
        eqn = graph.producer.get(var)
        if eqn is None:
            return None
        # If the early part has no use for an equation, moving it to the late part adds no work.
        only_for_late_part = id(eqn) not in early_eqns and is_movable(eqn)
        cheap = ops.is_view(eqn) or ops.is_cheap(eqn) or is_read(eqn) or only_for_late_part
        return vars_in(eqn.invars) if cheap else None

    # `cost` is the fewest stored bytes from which each value can be had. A source that two values
    # share is counted for both. `order` lists each value after its sources.
    order = [*graph.invars, *graph.producer]
    cost = dict.fromkeys(free, 0)
    for var in order:
        if var not in cost and var not in late:
            size, inputs = num_bytes(avals_of([var])), cheap_sources(var)
            cost[var] = size if inputs is None else min(size, sum(cost[v] for v in inputs))

    # Start from what the late part reads of the early part. Going backwards, replace each such
    # value by its sources if those take fewer bytes, and otherwise choose to store it.
    not_late = {var for var in order if var not in late}
    wanted = graph.needed(late_reads, not_late, effects)[1] - late
    chosen = set()
    for var in reversed(order):
        if var in wanted and var not in free:
            inputs = cheap_sources(var)
            if inputs is not None and cost[var] < num_bytes(avals_of([var])):
                wanted.update(inputs)
            else:
                chosen.add(var)

    # A chosen value need not be stored if it follows cheaply from the residuals before it.
    residuals, available = [], set(free)
    for var in order:
        inputs = None if var in available or var in late else cheap_sources(var)
        if inputs is not None and available.issuperset(inputs):
            available.add(var)
        elif var in chosen:
            residuals.append(var)
            available.add(var)

    # Hoist the equations that read only constants, and are safe to run even if no step does. A view
    # such as a broadcast is free inside the loop, so its result is not worth holding.
    hoistable = {*fixed, *graph.consts}
    hoisted = []
    for eqn in graph.needed([*early_outs, *late_outs], fixed, effects)[0]:
        if is_movable(eqn) and hoistable.issuperset(vars_in(eqn.invars)):
            hoistable.update(eqn.outvars)
            if not ops.is_view(eqn):
                hoisted.extend(eqn.outvars)
    return Cut(residuals, hoisted)
