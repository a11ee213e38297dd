"""The JAX primitive that puts a program in a jaxpr.

A *program* is a traced loop, or a derivative or a batch of one; see `structure.py`. `bind` takes a
program and its operands, and returns its results. `_rules/` tells JAX how to transform the
primitive.

The primitive must also take part when JAX *expands* its high-level (hijax) types and operations to
plain ones before compiling. A value of such a type is *lowered* to one or more plain arrays, which
are its parts, and is *raised* from those parts again.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from .. import _jax
from .._jax import Array, Aval, Eqn
from .._jax.graph import Graph
from .program import Derived, Program, Variant
from .signature import Checkpointed, Operands, Results
from .variables import Kind, LoopVar

T = TypeVar("T")


def _in_order(parts: Sequence[Sequence[T]]) -> list[T]:
    """Flattens the parts of all variables: the first part of each, and then the remaining parts.

    Each variable thus keeps its number. Only a constant of a type that a user has defined can have
    several parts.
    """
    return [of_variable[0] for of_variable in parts] + [
        part for of_variable in parts for part in of_variable[1:]
    ]


def _expanded(program: Variant) -> Derived:
    """Replaces each high-level type and operation in the step by plain ones.

    The extra parts of the variables become new constants, in the order of `_in_order`. Returns the
    new program, and the values of the further constants that tracing added after those parts.
    """
    types, n = list(map(_jax.lowered_types, program.avals)), len(program.variables)

    def step(*arrays: Array) -> list[Array]:
        rest = iter(arrays[n:])
        parts = ([x, *(next(rest) for _ in part_types[1:])] for x, part_types in zip(arrays, types))
        outs = program.step(*map(_jax.raised, program.avals, parts))
        return _in_order(list(map(_jax.lowered, program.step.out_avals, outs)))

    jaxpr, consts = _jax.to_jaxpr(step, _in_order(types), expand=True)
    new_constants = [LoopVar(Kind.CONST)] * (len(jaxpr.invars) - n)
    return program.with_step(Graph(jaxpr), variables=(*program.variables, *new_constants)), consts


def _device_axes(aval: Aval) -> int:
    """Returns how many leading axes lowering adds to an array: one for each unreduced mesh axis.

    Along an *unreduced* axis, each device holds a term of a sum that has yet to be taken. JAX gives
    such an array a high-level type, and lowers it to a stack of those terms.
    """
    return len(_jax.lowered_types(aval)[0].shape) - len(aval.shape)


def _lowered_stack(stack: Array) -> Array:
    """Lowers a stack of checkpoints, and keeps its axis of slots ahead of any new axes."""
    aval = jax.typeof(stack)
    (array,) = _jax.lowered(aval, stack)
    return jnp.moveaxis(array, _device_axes(aval), 0) if aval.is_high else array


def _raised_stack(aval: Aval, array: Array) -> Array:
    """Undoes `_lowered_stack`, for a stack of type `aval`. A plain array is left as it is."""
    return _jax.raised(
        aval, [jnp.moveaxis(array, 0, _device_axes(aval)) if aval.is_high else array]
    )


class _LoopPrimitive(_jax.Primitive):
    """The class of `loop_p`, whose methods JAX calls to expand high-level types and operations."""

    multiple_results = True

    def is_high(self, *_: object, **params: Any) -> bool:
        """Whether the loop has a type or an operation that JAX must expand before compiling."""
        program: Program = params["program"]
        return _jax.is_high(program.step.jaxpr) or any(aval.is_high for aval in program.avals)

    def to_lojax(self, *args: Array, **params: Any) -> list[Array]:
        """Runs the same loop, with its high-level types and operations expanded."""
        program: Program = params["program"]
        new, consts = program.transform("a type that a library defines", _expanded)
        given = program.operands(args)
        values = _in_order([_jax.lowered(jax.typeof(x), x) for x in given.initial])
        checkpoints = given.checkpoints and given.checkpoints.updated(
            {i: _lowered_stack(stack) for i, stack in given.checkpoints.stacks.items()}
        )
        outs = new.flat_results(bind(new, Operands(values + consts, checkpoints)))
        types, n = result_types(program), len(program.outputs)
        finals = [_jax.raised(aval, [x]) for aval, x in zip(types[:n], outs)]
        return finals + list(map(_raised_stack, types[n:], outs[n:]))


loop_p = _LoopPrimitive(_jax.PREFIX + "loop")


def bind(program: Program, operands: Operands[Array]) -> Results[Array]:
    """Runs a program, under whatever transformations are active."""
    return program.results(loop_p.bind(*program.flat_operands(operands), **parameters(program)))


def program_of(eqn: Eqn) -> Program:
    """Returns the program of a `loop_p` equation."""
    return eqn.params["program"]


def parameters(program: Program) -> dict[str, object]:
    """Returns the parameters of `loop_p` for `program`.

    The rules read only `program`. JAX searches the jaxprs among an equation's parameters for
    shardings and callbacks, so the step's jaxpr is a parameter too.
    """
    params = {"program": program, "step_jaxpr": _jax.close(program.step.jaxpr)}
    if program.origin.budget.offload:
        # JAX compiles the engine's moves to host memory only if that search finds such a move.
        move = lambda x: [_jax.stored_like(x, _jax.in_host_memory(jax.typeof(x)))]
        params["moves_jaxpr"] = _jax.close(_jax.to_jaxpr(move, [jax.typeof(0)])[0])
    return params


def _checkpoint_types(program: Program, layout: Checkpointed | None) -> list[Aval]:
    """Returns the type of each stack of checkpoints, and then the type of the packed schedule.

    A stack has a row for each slot, and some plans add a row for the last state. `Schedule.pack`
    gives two integers for each slot and one more, of the same type as the count of steps.
    """
    if layout is None:
        return []
    slots, rows = layout.plan.slots, layout.plan.rows
    avals = program.stored_types(layout.variables)
    stacks = [_jax.reshaped(a, (rows, *a.shape), (None, *_jax.spec(a))) for a in avals]
    return [*stacks, _jax.reshaped(program.avals[program.count], (2 * slots + 1,), (None,))]


def result_types(program: Program) -> list[Aval]:
    """Returns the types of the primitive's results: the outputs, and then any checkpoints."""
    return [program.avals[i] for i in program.outputs] + _checkpoint_types(program, program.saves)
