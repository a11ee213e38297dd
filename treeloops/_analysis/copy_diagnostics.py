"""Finds and names the operation that makes a loop copy an array, so that `explain` can cite it.

A step updates an array in place if the new array comes from the old one by writes to rows alone.
Those writes form a *chain*, which `chains.py` follows. Given a step and the array that it returns,
`broken_by` finds the equation that breaks the chain by making a whole new array. `with_copy_cause`
records that equation in the array's `Source`, or another equation that a caller has found to need
the whole array, such as a read beyond a Buffer's length. No pass makes a decision from these
results.
"""

import dataclasses
import weakref

from .._ir.primitive import loop_p, program_of
from .._ir.rows import put_p, take_p
from .._ir.variables import Source
from .._jax import Atom, Eqn, aval_of, ops
from .._jax.calls import branches
from .._jax.graph import Graph, is_in
from .._jax.indexing import indexing
from .._jax.source import Site
from .chains import chain

# The names of the operations that hide a write from the in-place passes. `explain` has a remedy for
# each of them.
WHILE_LOOP = "a `lax.while_loop`"
STOP_GRADIENT = "`stop_gradient`"
CUSTOM_RULE = "a `custom_jvp` or `custom_vjp`"

# For each graph, the graphs inside each of its equations, by the `id` of the equation.
_inner_graphs: "weakref.WeakKeyDictionary[Graph, dict[int, list[Graph]]]" = (
    weakref.WeakKeyDictionary()
)


def _graphs_in(graph: Graph, eqn: Eqn) -> list[Graph]:
    """Returns the branches or the body of `eqn`, which is one of the equations of `graph`.

    They are cached, since each result of `eqn` is followed separately.
    """
    cache = _inner_graphs.setdefault(graph, {})
    if id(eqn) not in cache:
        cache[id(eqn)] = branches(eqn) if ops.is_cond(eqn) else [Graph(ops.callee(eqn))]
    return cache[id(eqn)]


def _updated_operand(outer: Graph, eqn: Eqn, result: int) -> Eqn | Atom:
    """Returns the operand of `eqn` that its result number `result` is an update of.

    If the result is a new array, returns the equation that makes it: `eqn`, or one inside `eqn`.
    Unlike `chain`, this function also looks through JAX's own writes, `scan` and `checkpoint`,
    which the in-place passes can convert, and which are therefore not to blame.
    """
    if ops.is_conversion(eqn) or ((access := indexing(eqn)) and access.result is None):
        same_dtype = aval_of(eqn.invars[0]).dtype == aval_of(eqn.outvars[0]).dtype
        return eqn.invars[0] if same_dtype else eqn
    # Each graph inside `eqn` that can give the result, with the output that gives it.
    operands, bodies = eqn.invars, []
    if ops.is_cond(eqn):
        operands = operands[1:]
        bodies = [(branch, branch.outvars[result]) for branch in _graphs_in(outer, eqn)]
    elif eqn.primitive is loop_p and result < len((program := program_of(eqn)).outputs):
        bodies = [(program.step, program.outs[program.outputs[result]])]
    elif ops.is_checkpoint(eqn) or (ops.is_scan(eqn) and result < ops.scan_layout(eqn)[1]):
        bodies = [(body, body.outvars[result]) for body in _graphs_in(outer, eqn)]
    positions = set()
    for graph, output in bodies:
        if isinstance(start := _start_of_writes(graph, output), Eqn):
            return start
        positions.add(next((i for i, var in enumerate(graph.invars) if var is start), None))
    # The result is an update only if every branch updates the same operand.
    if len(positions) == 1 and (position := positions.pop()) is not None:
        return operands[position]
    return eqn


def _start_of_writes(graph: Graph, last: Atom) -> Eqn | Atom:
    """Follows the writes that give `last` back, to an input of `graph` or to a new array.

    Returns that input (or constant), or else the equation that makes the new array.
    """
    found: Eqn | Atom = last
    # Each round moves to an operand of an earlier equation, so the loop ends.
    while not isinstance(found, Eqn) and is_in(found := chain(graph, found)[-1], graph.producer):
        eqn = graph.producer[found]
        found = _updated_operand(graph, eqn, eqn.outvars.index(found))
    return found


def broken_by(graph: Graph, last: Atom) -> Eqn | None:
    """Returns the innermost equation that makes the new array from which `last` is written.

    Returns `None` if the writes start from an input of `graph`.
    """
    return start if isinstance(start := _start_of_writes(graph, last), Eqn) else None


def _describe_operation(eqn: Eqn) -> str:
    """Returns a noun phrase for `eqn`, which `explain` prints after "because of"."""
    if eqn.primitive is put_p:
        return "a write other than an append to the latest Buffer (such as `set` or `pop`)"
    if eqn.primitive is take_p:
        return "a read that the Buffer's own length does not limit"
    if ops.is_while(eqn):
        return WHILE_LOOP
    if ops.is_stop_gradient(eqn):
        return STOP_GRADIENT
    if ops.is_custom_jvp(eqn) or ops.is_custom_vjp(eqn):
        return CUSTOM_RULE
    return "an inner loop" if eqn.primitive is loop_p else f"`{ops.name(eqn)}`"


def with_copy_cause(source: Source, eqn: Eqn | None) -> Source:
    """Returns `source`, with `eqn` recorded as the reason why its array is copied.

    `eqn` is `None` if the step returns another of its inputs in the array's place.
    """
    if eqn is None:
        return dataclasses.replace(source, rewritten_by="another array taking its place", site=None)
    cause, site = _describe_operation(eqn), Site(eqn.source_info)
    return dataclasses.replace(source, rewritten_by=cause, site=site)
