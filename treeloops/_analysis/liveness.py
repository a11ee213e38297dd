"""Finding which loop variables depend on which, over any number of steps.

A program repeats one traced step over a flat list of arrays, its *loop variables*, which are named
here by their positions. A dependency may take several steps to show, since `a` may feed `b` in one
step and `b` feed `c` in the next. Rules use the answers to decide which variables need a tangent or
a batch axis, and the engine to decide which variables it must carry and checkpoint.
"""

from collections.abc import Callable, Collection, Hashable, Iterable

from .._ir.program import Program
from .._jax import Eqn, Literal


def reach(
    program: Program,
    start: Iterable[int],
    through: Callable[[Eqn], bool],
    *,
    upstream: bool = False,
    cut: Collection[int] = (),
    inverse: bool = False,
) -> set[int]:
    """Returns the variables `start`, and all the variables that depend on them.

    A rule that finds such a set by tracing until nothing changes starts from this estimate.
    Otherwise a sequence of variables that feed one another would cost the rule one trace for each.

    Args:
        program: The program whose step is searched.
        start: The variables to start from.
        through: Says which equations to follow. Each result of such an equation is taken to depend
            on all its operands.
        upstream: Whether to search the other way, for the variables that `start` depends on.
        cut: Variables whose updates are ignored, so that they depend on nothing.
        inverse: Whether a variable also depends on the inverse that takes it back a step, if the
            program has one.
    """
    step = program.step
    # Each pair is an edge from a source to a target. The nodes are the step's values, and its
    # equations by their `id`. The first edges lead from a variable's new value to its input in the
    # next step.
    pairs: list[tuple] = [(program.outs[i], step.invars[i]) for i in program.moving if i not in cut]
    if inverse:
        pairs += [(program.outs[j], step.invars[i]) for i, j in program.earlier.items()]
    for eqn in filter(through, step.eqns):
        pairs += [(atom, id(eqn)) for atom in eqn.invars]
        pairs += [(id(eqn), var) for var in eqn.outvars]
    edges: dict[Hashable, list] = {}
    for source, target in pairs:
        if not isinstance(source, Literal):
            tail, head = (target, source) if upstream else (source, target)
            edges.setdefault(tail, []).append(head)
    pending = program.ins(start)
    visited = set(pending)
    # Every node that has been reached is either pending, or has had its edges removed and followed.
    # Each round removes a node's edges or finds none to follow, so the search ends.
    while pending:
        new = [node for node in edges.pop(pending.pop(), ()) if node not in visited]
        visited.update(new)
        pending += new
    return {i for i, var in enumerate(step.invars) if var in visited}


def live(
    program: Program,
    roots: Iterable[int],
    effects: bool = False,
    given: Collection[int] = (),
    inverse: bool = False,
) -> list[int]:
    """Returns the changing forward variables that a loop must carry to compute `roots`.

    Constants, backward variables and the variables that hold an inverse's results are left out.

    Args:
        program: The program whose step is searched.
        roots: The variables whose values are wanted.
        effects: Whether the step's side effects must run too.
        given: Variables that are supplied at every step, so that neither they nor the values that
            they are computed from have to be carried.
        inverse: Whether a variable also needs whatever takes it back a step.
    """
    used = program.step.needed((), effects=effects)[1]
    read_by_effects = (i for i, var in enumerate(program.step.invars) if var in used)
    needed = reach(
        program,
        [*roots, *read_by_effects],
        lambda _: True,
        upstream=True,
        cut=given,
        inverse=inverse,
    )
    return sorted(
        needed.difference(given, program.fixed, program.backward, program.earlier.values())
    )
