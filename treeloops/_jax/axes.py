"""Following the batch axis through a graph that `vmap` has already batched.

Once `vmap` has batched a `while`, the equation no longer says which of its constants have a batch
axis, nor whether its body lets the elements of the batch, its *lanes*, see each other. The carry
has the batch axis in front. `input_axes` follows that axis back from the results, and `mixes_lanes`
follows it forward from the inputs. Both lose the axis at an operation that they do not know.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from . import ops
from .calls import branches, solving
from .graph import Graph, is_in, is_movable
from .jaxprs import aval_of, avals_of
from .types import Atom, Eqn, Var

# The number of an axis. The parameters of an equation may hold it as a NumPy integer.
_Axis = Any
# For each value in a list, its batch axis, or `None` if no such axis is known.
Axes = Sequence[_Axis | None]

_reduces = ops.Named(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum squeeze"
)
_is_gather = ops.Named("gather")
_is_reshape = ops.Named("reshape")
_is_solve = ops.Named("triangular_solve")
_is_stack = ops.Named("stack")
# Operations that may move or remove an axis, although their operands have the rank of their result.
_moves_axes = ops.Named(
    "conv_general_dilated scatter scatter-add scatter-max scatter-min scatter-mul"
)


def _others(atom: Atom, axes: Sequence[_Axis]) -> list[_Axis]:
    return [i for i in range(aval_of(atom).ndim) if i not in axes]


def _gather_axes(eqn: Eqn, axis: _Axis) -> Axes:
    dims = eqn.params["dimension_numbers"]
    if axis in dims.offset_dims:
        sliced = _others(eqn.invars[0], (*dims.collapsed_slice_dims, *dims.operand_batching_dims))
        return sliced[dims.offset_dims.index(axis)], None
    of_indices = _others(eqn.outvars[0], dims.offset_dims).index(axis)
    paired = dict(zip(dims.start_indices_batching_dims, dims.operand_batching_dims))
    return paired.get(of_indices), of_indices


def _operand_axes(eqn: Eqn, axis: _Axis) -> Axes | None:
    """Returns the axis of each operand that becomes `axis` of the first result, if known."""
    params, first = eqn.params, eqn.invars[0]
    if ops.is_broadcast(eqn):
        kept = params["broadcast_dimensions"]
        return [kept.index(axis) if axis in kept else None]
    if ops.is_transpose(eqn):
        return [params["permutation"][axis]]
    if _reduces(eqn):
        return [_others(first, params["axes" if "axes" in params else "dimensions"])[axis]]
    if ops.is_product(eqn):
        summed, batch = params["dimension_numbers"]
        left, right = (_others(x, (*summed[i], *batch[i])) for i, x in enumerate(eqn.invars))
        return [*zip(*batch), *((i, None) for i in left), *((None, i) for i in right)][axis]
    if _is_gather(eqn):
        return _gather_axes(eqn, axis)
    if _is_stack(eqn):
        return [None if axis == params["axis"] else axis - (axis > params["axis"])] * len(
            eqn.invars
        )
    if _is_solve(eqn):
        return [axis, axis] if axis < aval_of(first).ndim - 2 else None
    if _is_reshape(eqn):
        return [0] if axis == 0 and 0 not in (params["dimensions"] or ()) else None
    ranks = {getattr(aval, "ndim", -1) for aval in avals_of([*eqn.invars, eqn.outvars[0]])} - {0}
    keeps_axes = is_movable(eqn) and ops.is_public(eqn) and not _moves_axes(eqn) and len(ranks) == 1
    return [axis] * len(eqn.invars) if keeps_axes else None


class _Body(NamedTuple):
    """A graph inside an equation, and the operands that are its inputs."""

    graph: Graph
    operands: Sequence[Atom]


def _moved(axes: Axes, sources: Sequence[Atom], targets: Sequence[Atom]) -> Axes:
    """Maps axes into or out of a body. A `scan` removes or adds a leading axis there."""

    def moved(axis: _Axis | None, source: Atom, target: Atom) -> _Axis | None:
        axis = None if axis is None else axis + aval_of(target).ndim - aval_of(source).ndim
        return None if axis is None or axis < 0 else axis

    return list(map(moved, axes, sources, targets))


def _bodies(eqn: Eqn) -> list[_Body]:
    if ops.is_cond(eqn):
        return [_Body(graph, eqn.invars[1:]) for graph in branches(eqn)]
    if ops.is_while(eqn):
        loop = ops.While.of(eqn)
        return [_Body(Graph(loop.body_jaxpr), eqn.invars[loop.cond_nconsts :])]
    if ops.is_linear_solve(eqn):
        return [_Body(solving(eqn), eqn.invars)]
    calls = ops.is_scan(eqn) or ops.is_checkpoint(eqn) or ops.has_own_derivative(eqn)
    return [_Body(Graph(ops.callee(eqn)), eqn.invars)] if calls or ops.is_jit(eqn) else []


def _known(atoms: Sequence[Atom], axes: Axes) -> dict[Var, _Axis]:
    return {x: axis for x, axis in zip(atoms, axes) if isinstance(x, Var) and axis is not None}


def _look_up(atoms: Sequence[Atom], known: dict[Var, _Axis]) -> list[_Axis | None]:
    return [known[atom] if is_in(atom, known) else None for atom in atoms]


def _linked(eqn: Eqn, axis: _Axis) -> dict[Var, _Axis] | None:
    """Returns `_operand_axes` by operand, without an operand that is broadcast along the axis."""
    if not eqn.invars or (axes := _operand_axes(eqn, axis)) is None:
        return None
    size = aval_of(eqn.outvars[0]).shape[axis]
    return {
        x: i for x, i in _known(eqn.invars, axes).items() if aval_of(x).shape[i:][:1] == (size,)
    }


def input_axes(graph: Graph, of_results: Axes) -> Axes:
    """Returns the batch axes of the inputs of `graph`, given those of its results."""
    known = _known(graph.outvars, of_results)
    for eqn in reversed(graph.eqns):
        outs = _look_up(eqn.outvars, known)
        if all(axis is None for axis in outs):
            continue
        for body in (bodies := _bodies(eqn)):
            inner = input_axes(body.graph, _moved(outs, eqn.outvars, body.graph.outvars))
            outer = _moved(inner, body.graph.invars, body.operands)
            known.update(_known(body.operands, outer))
        if not bodies and outs[0] is not None:
            known.update(_linked(eqn, outs[0]) or {})
    return _look_up(graph.invars, known)


def _result_axes(graph: Graph, of_inputs: Axes) -> Axes | None:
    """Returns the batch axes of the results of `graph`, or `None` if an operation mixes lanes."""
    known = _known(graph.invars, of_inputs)
    for eqn in graph.needed(graph.outvars)[0]:
        given = _known(eqn.invars, _look_up(eqn.invars, known))
        for body in (bodies := _bodies(eqn) if given else []):
            outer = _look_up(body.operands, known)
            inner = _result_axes(body.graph, _moved(outer, body.operands, body.graph.invars))
            if inner is None:
                return None
            known.update(_known(eqn.outvars, _moved(inner, body.graph.outvars, eqn.outvars)))
        if given and not bodies:
            links = [_linked(eqn, axis) for axis in range(getattr(eqn.outvars[0].aval, "ndim", 0))]
            fits = [i for i, link in enumerate(links) if link and given.items() <= link.items()]
            is_known = None not in links if links else _reduces(eqn) or ops.is_product(eqn)
            if fits:
                known[eqn.outvars[0]] = fits[0]
            elif is_known and not _is_reshape(eqn):
                return None
    return _look_up(graph.outvars, known)


def mixes_lanes(graph: Graph, of_inputs: Axes) -> bool:
    """Whether `graph` is seen to sum, index or pair the entries along the inputs' batch axes."""
    return _result_axes(graph, of_inputs) is None
