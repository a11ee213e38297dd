"""Puts a user's inverse into a loop's step, for `ReversibleAdjoint`.

A *program* is a loop as one traced step over a flat list of arrays, its variables. The inverse has
to follow the program through `vmap` and every other transformation. It does so by being part of the
step, so that no rule needs to know about it.

For each changing leaf of the carry, the program gains a variable with `Role.EARLIER`, which nothing
reads. If the step is given the state *after* some step, its result for that variable is the leaf
*before* that step. Only a backward pass asks for these results, so the forward pass does not
compute them.
"""

from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import jax.tree_util as jtu

from .. import _jax
from .._analysis.chains import chained, is_only_written
from .._arguments.checks import describe, promote, structure_difference
from .._arguments.trees import SCALARS, is_array, stop_gradient
from .._frontend.build import Builder
from .._frontend.carry import Carry
from .._frontend.errors.codes import ErrorCodes
from .._frontend.errors.gather import can_fail, gathered
from .._frontend.keys import on_key_data
from .._frontend.loop import Loop, LoopResult
from .._ir.program import Variant
from .._ir.variables import Kind, LoopVar, Role
from .._jax import Array, Index, Size, types_of
from .._jax.graph import Graph, is_unrepeatable, retrace
from .._jax.manual_axes import with_axes
from .._jax.refs import trace_purely
from .._rewrites.effects import jaxpr_without_effects


def _arrays_of(old: Any, carry: Carry) -> list[Array]:
    """Returns the arrays of `old`, the inverse's result, after checking them against `carry`."""
    leaves, treedef = jtu.tree_flatten(old)
    if treedef != carry.treedef:
        difference = structure_difference("carry", carry.build(carry.arrays), old)
        raise TypeError(
            "`inverse` must return the old carry alone, with the structure of the new one:\n"
            f"{difference}"
        )
    arrays = []
    for i in carry.dynamic:
        leaf, aval = leaves[i], jax.typeof(carry.leaves[i])
        got = jax.typeof(leaf) if is_array(leaf) or isinstance(leaf, SCALARS) else None
        fits = got is not None and got.shape == aval.shape
        if got is not None and got.dtype != aval.dtype:
            # Only a weakly typed value, such as a Python number, may have another dtype.
            fits = (
                fits
                and got.weak_type
                and not _jax.is_key(aval)
                and promote(got, aval) == aval.dtype
            )
        if not fits:
            raise TypeError(
                f"`inverse` changed {carry.names[i]} from {describe(aval)} to "
                f"{describe(got or leaf)}. It must keep the shape and the dtype of every leaf."
            )
        arrays.append(jnp.asarray(leaf))
    return arrays


def _traced(inverse: Callable[[Any, Index], Any], builder: Builder) -> tuple[Graph, list[Array]]:
    """Traces `inverse` at the types of the loop's carry, without its effects and its checks.

    Returns a graph and the constants that it closes over, which have no derivative. The graph maps
    the carry's arrays, the step's index and those constants to the earlier carry's arrays.
    """
    carry = builder.loop.carry
    index = _jax.vary(jnp.int32(0), builder.loop.axes)
    undo = lambda *xs: _arrays_of(inverse(carry.build(xs[:-1]), xs[-1]), carry)
    graph, consts = trace_purely(undo, types_of([*carry.arrays, index]))
    graph = Graph(jaxpr_without_effects(graph.jaxpr))
    if can_fail(graph):
        # Under `vmap`, a finished lane undoes a carry that no step made, such as one with an empty
        # Buffer, and discards the result. So the inverse must not raise. A real failure of the
        # inverse shows in the accuracy checks of the backward pass.
        unchecked = gathered(graph, ErrorCodes(), {})
        graph = retrace(graph, lambda *args: unchecked(*args)[:-1])
    if any(map(is_unrepeatable, graph.eqns)):
        raise ValueError("`inverse` cannot use the result of an `io_callback`.")
    return graph, stop_gradient(consts)


def run_reversible(
    inverse: Callable[[Any, Index], Any], loop: Loop, build: Callable[[Any], Builder]
) -> LoopResult:
    """Runs `loop` as a program whose step also computes `inverse`.

    `inverse` maps the carry after step `i`, and `i`, to the carry before that step. `build` traces
    the loop from a given first carry.
    """
    builder = build(loop.init)
    graph, consts = _traced(inverse, builder)

    def run(program: Variant, values: list[Array]) -> Mapping[int, Array]:
        """Adds the variables for the earlier carry to `program`, and binds the new program."""
        n, leaves = len(values), program.where(lambda x: x.source is not None)
        # No derivative needs an array that the step only writes rows of, so it is not recovered.
        write_only = {i for i in chained(program) if is_only_written(program, i)}
        undone = [
            i for i in leaves if program.variables[i].kind is Kind.STATE and i not in write_only
        ]

        def step(xs: list[Array]) -> list[Array]:
            count = xs[program.count]
            index = cast(Size, loop.max_steps) - 1 - count if loop.reverse else count
            old = dict(zip(leaves, graph(*stop_gradient([xs[i] for i in leaves]), index, *consts)))
            # If the inverse is right, devices that agree on a leaf also agree on its old value.
            earlier_leaves = [with_axes(old[i], _jax.varying(program.avals[i])) for i in undone]
            return program.apply(xs[:n]) + earlier_leaves

        def earlier(i: int) -> LoopVar:
            return LoopVar(Kind.STATE, role=Role.EARLIER, source=program.variables[i].source)

        variables = [*program.variables, *map(earlier, undone)]
        new, new_consts = program.retrace(
            step, variables, program.avals + [program.avals[i] for i in undone]
        )
        return on_key_data(new, values + stop_gradient([values[i] for i in undone]) + new_consts)

    # In lockstep, a finished device or lane stands still while the others step, and the inverse
    # knows nothing of that. Such a loop gets no inverse, and so falls back on checkpoints.
    return builder.run() if builder.lockstep else builder.run(run)
