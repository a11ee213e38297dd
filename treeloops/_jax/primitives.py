"""Defining the primitives of treeloops, and registering their rules with JAX.

Each function here takes a primitive and a rule in one fixed form, and enters the rule in JAX's
tables. Those tables, and the signatures of their rules, differ between versions of JAX.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import checkify
from jax.extend.core import primitives
from jax.interpreters import ad as ad, batching as batching, mlir, partial_eval as pe

from .arrays import zero_tangent
from .types import Array, Eqn, Primitive

# The start of the name of every treeloops primitive, and of each `jit` call that a pass looks for.
PREFIX = "treeloops_"

PartialTracer = pe.JaxprTracer


def new_primitive(name: str, *, multiple_results: bool = False) -> Primitive:
    primitive = Primitive(PREFIX + name)
    primitive.multiple_results = multiple_results
    return primitive


def _num_devices(context: Any) -> int | None:
    """Returns the number of devices over which the compiler may shard an array, if that is known.

    `context` is the axis context of a lowering. The mesh axes that a `shard_map` has made manual do
    not count.
    """
    if hasattr(context, "manual_axes"):
        return math.prod(
            n for axis, n in context.mesh.shape.items() if axis not in context.manual_axes
        )
    return getattr(context, "num_devices", None)


def lower_with(
    primitive: Primitive, fn: Callable[..., Any], on_one_device: Callable[..., Any] | None = None
) -> None:
    """Implements `primitive` by the JAX function `fn(*operands, **params)`.

    If `on_one_device` is given, it is compiled in place of `fn` wherever the compiler has only one
    device, and so cannot shard anything.
    """

    def rule(context: mlir.LoweringRuleContext, *args: object, **params: object) -> Any:
        axes = context.module_context.axis_context
        chosen = on_one_device if on_one_device and _num_devices(axes) == 1 else fn
        return mlir.lower_fun(chosen, primitive.multiple_results)(context, *args, **params)

    primitive.def_impl(fn)
    mlir.register_lowering(primitive, rule)
    # A subclass of `Primitive` defines `is_high` and `to_lojax` for itself.
    if type(primitive) is Primitive:
        # JAX expands an unreduced array to a plain one before it compiles. A primitive with such an
        # operand must be expanded at that stage too, by running `fn`.
        is_high = lambda *avals, **_: any(aval.is_high for aval in avals)
        vars(primitive).update(is_high=is_high, to_lojax=fn)


def define_no_derivative(primitive: Primitive) -> None:
    """Gives zero tangents to a primitive that works on integers and booleans alone.

    JAX asks for the `jvp` of even such a primitive, wherever it has turned the symbolic zero
    tangents of the operands into arrays.
    """

    def rule(primals: Sequence[Array], _: object, **params: object) -> tuple:
        outs = primitive.bind(*primals, **params)
        return outs, jax.tree.map(zero_tangent, outs)

    ad.primitive_jvps[primitive] = rule


def define_dce(
    primitive: Primitive, rule: Callable[[Sequence[bool], Eqn], tuple[list[bool], Eqn | None]]
) -> None:
    """Registers the rule for dead code elimination.

    `rule(used, eqn)` gets one flag for each result. It returns one flag for each operand that says
    whether the operand is still read, and the new equation, or `None` to drop the equation.
    """
    # Newer versions of JAX pass a mask of live inputs between these two arguments.
    pe.dce_rules[primitive] = lambda *args: rule(args[0], args[-1])


def define_checkify(
    primitive: Primitive,
    stand_in: Callable[..., tuple[Any, list[Array]] | None],
    unchecked: Callable[..., list[Array]],
) -> None:
    """Lets `checkify` see into `primitive`, by way of a `while` that does the same work.

    `stand_in(*operands, **params)` returns that loop as an `ops.While` with its operands, or `None`
    if nothing is to be checked. JAX's own rule for a `while` finds the errors, and
    `unchecked(*operands, **params)` then computes the results.

    `checkify` has no public table of rules, and since JAX 0.12.2 no other way to add one. So this
    function uses its private table. Should that table move, only these checks are lost.
    """
    rules = getattr(inspect.getmodule(checkify.checkify), "error_checks", {})

    def rule(*args: Any, **params: object) -> tuple[checkify.Error, list[Array]]:
        # The arguments are the errors so far, the kinds of error to look for, and then the
        # operands. Newer versions of JAX put a context before all of these.
        error_position = next(i for i, x in enumerate(args) if isinstance(x, checkify.Error))
        error, context, operands = (
            args[error_position],
            args[: error_position + 2],
            args[error_position + 2 :],
        )
        if replacement := stand_in(*operands, **params):
            loop, inputs = replacement
            error, _ = rules[primitives.while_p](*context, *inputs, **vars(loop))
        return error, unchecked(*operands, **params)

    rules[primitive] = rule


def define_partial_eval(
    primitive: Primitive,
    rule: Callable[..., list[Array]],
    remat: Callable[[object, Sequence[bool], Sequence[bool], Eqn], tuple],
) -> None:
    """Registers the two rules that split `primitive` into a known part and an unknown part.

    JAX calls `rule(trace, *tracers, **params)` while it traces. Under `jax.checkpoint`, it calls
    `remat(policy, unknown, instantiated, eqn)` on an equation, with two flags for each operand.
    """
    pe.custom_partial_eval_rules[primitive] = rule
    pe.partial_eval_jaxpr_custom_rules[primitive] = remat
