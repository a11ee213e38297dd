"""Tracing functions to jaxprs, and evaluating, pruning and splitting those jaxprs.

These are thin wrappers around JAX's tracing machinery, whose signatures change between releases.
Every function that is traced here takes and returns flat lists of arrays.

A *high* operation or type is one of JAX's hijax ones, which JAX *expands* to ordinary primitives
and arrays before it compiles. Examples are `searchsorted` and, in newer versions, unreduced arrays.
"""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
import jax.api_util
import jax.core
import jax.extend.core as jex
import jax.extend.linear_util as lu
import jax.extend.source_info_util
from jax.experimental import pallas
from jax.interpreters import partial_eval as pe

from .arrays import conform, zeros
from .types import Array, Atom, Aval, ClosedJaxpr, Constant, Eqn, FlatFunction, Jaxpr, Literal

set_current_trace = jex.set_current_trace


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, rather than run."""
    trace = jex.find_top_trace(())
    # The trace of a `vmap` or a derivative may sit on top of the trace that records.
    while trace is not None and type(trace).__name__ != "DynamicJaxprTrace":
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def aval_of(atom: Atom) -> Aval:
    return cast(Aval, atom.aval)


def avals_of(atoms: Iterable[Atom]) -> list[Aval]:
    return cast(list[Aval], [atom.aval for atom in atoms])


def _wrap(fn: FlatFunction, num_args: int) -> lu.WrappedFun:
    """Wraps `fn` in the object that JAX's tracing functions take."""
    info = jax.api_util.debug_info("treeloops", fn, (0,) * num_args, {})
    return lu.wrap_init(fn, debug_info=info.with_unknown_names())


def to_jaxpr(
    fn: FlatFunction, avals: Sequence[Aval], keep_dead: bool = False, expand: bool = False
) -> tuple[Jaxpr, list[Constant]]:
    """Traces `fn` on arguments of the types `avals`.

    Equations and closed-over values that nothing needs are dropped, unless `keep_dead` is set. With
    `expand`, high operations are expanded as they are traced.

    Returns:
        The jaxpr, and the values that `fn` closes over. The jaxpr takes those values as further
            inputs, after the arguments of `fn`.
    """
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(_wrap(fn, len(avals)), list(avals), lower=expand)
    inputs, num_consts = [*jaxpr.constvars, *jaxpr.invars], len(consts)
    jaxpr = jaxpr.replace(constvars=[], invars=inputs[num_consts:] + inputs[:num_consts])
    if keep_dead:
        return jaxpr, list(consts)
    jaxpr, used = prune(jaxpr, True, [True] * len(avals) + [False] * num_consts)
    return jaxpr, [c for c, keep in zip(consts, used[len(avals) :]) if keep]


def evaluate(jaxpr: Jaxpr, *args: Constant, consts: Sequence[Constant] = ()) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, consts, *args)


def is_high(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` has an operation or a type that JAX expands before compiling."""
    return jaxpr.is_high


def is_high_eqn(eqn: Eqn) -> bool:
    """Whether JAX expands `eqn` before compiling."""
    return eqn.primitive.is_high(*avals_of(eqn.invars), **eqn.params)


def lowered_types(aval: Aval) -> list[Aval]:
    """Returns the types of the ordinary arrays to which JAX expands a value of type `aval`.

    An unreduced array expands to one array, which has a leading axis for each unreduced mesh axis.
    """
    return cast(list[Aval], aval.lo_ty()) if aval.is_high else [aval]


def lowered(aval: Aval, x: Constant) -> list[Array]:
    """Returns the ordinary arrays that make up `x`. This works only while JAX is expanding."""
    return cast(Any, aval).lower_val(x) if aval.is_high else [x]


def raised(aval: Aval, arrays: Sequence[Array]) -> Constant:
    """Rebuilds a value of type `aval` from its `lowered` arrays, while JAX is expanding."""
    return cast(Any, aval).raise_val(*arrays) if aval.is_high else arrays[0]


def expand(fn: FlatFunction, avals: Sequence[Aval]) -> ClosedJaxpr:
    """Traces `fn` with every high operation expanded.

    The inputs and outputs of the jaxpr are the `lowered` arrays of the arguments and results.
    """
    types = list(map(lowered_types, avals))

    def on_arrays(*arrays: Array) -> list[Array]:
        rest = iter(arrays)
        outs = fn(
            *(
                raised(aval, [next(rest) for _ in part_types])
                for aval, part_types in zip(avals, types)
            )
        )
        return [array for x in outs for array in lowered(jax.typeof(x), x)]

    flat = [aval for part_types in types for aval in part_types]
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(_wrap(on_arrays, len(flat)), flat, lower=True)
    return close(jaxpr, consts)


def prune(
    jaxpr: Jaxpr, outputs: Sequence[bool] | bool, inputs: Sequence[bool]
) -> tuple[Jaxpr, list[bool]]:
    """Removes the equations that neither the flagged `outputs` nor any effect needs.

    Returns:
        The new jaxpr, and one flag for each old input that says whether the input remains. The
            inputs that are flagged in `inputs` remain even if nothing reads them.
    """
    return pe.dce_jaxpr(jaxpr, outputs, instantiate=inputs)


def close(jaxpr: Jaxpr, consts: Sequence[Constant] = ()) -> ClosedJaxpr:
    return ClosedJaxpr(jaxpr, list(consts))


def unclose(jaxpr: Jaxpr | ClosedJaxpr) -> tuple[Jaxpr, list[Constant]]:
    """Returns the open jaxpr and its constants, whether `jaxpr` is closed or not."""
    return cast(Jaxpr, getattr(jaxpr, "jaxpr", jaxpr)), list(getattr(jaxpr, "consts", ()))


def rebind(eqn: Eqn, args: Sequence[Constant]) -> list[Constant]:
    """Applies the primitive of `eqn` to new operands, and returns a list of the results.

    The new operation keeps the parameters, the context and the source location of `eqn`.
    """
    return bound_like(eqn, args, eqn.primitive.get_bind_params(eqn.params))


def bound_like(eqn: Eqn, args: Sequence[Constant], params: dict[str, Any]) -> list[Constant]:
    """Does the same as `rebind`, with `params` as the keyword arguments of the primitive."""
    stack = jax.extend.source_info_util.current_name_stack()
    source = jax.extend.source_info_util.user_context(
        eqn.source_info.traceback, name_stack=stack + eqn.source_info.name_stack
    )
    with source, eqn.ctx.manager:
        out = eqn.primitive.bind(*args, **params)
    return list(out) if eqn.primitive.multiple_results else [out]


def without_refs(fn: FlatFunction, args: Sequence[Array], results: Sequence[Aval]) -> list[Array]:
    """Returns `fn(*args)`, computed with plain arrays in place of the Refs that `fn` creates.

    `results` are the types of the results. JAX calls this rewrite *discharging*, and the only
    public way to it is the implementation of `pallas.run_state`. So `fn` is wrapped in a
    `run_state` that writes each result to a Ref, and that implementation is called directly.
    """

    def fill(refs: list) -> None:
        for ref, x in zip(refs, fn(*args), strict=True):
            ref[...] = x

    def run_state(*blanks: Array) -> list[Array]:
        return pallas.run_state(fill)(list(blanks))

    jaxpr, consts = to_jaxpr(run_state, results)
    (eqn,) = jaxpr.eqns
    values = dict(zip(jaxpr.invars, [*map(zeros, results), *consts]))
    operands = [x.val if isinstance(x, Literal) else values[x] for x in eqn.invars]
    outs = eqn.primitive.impl(*operands, **eqn.params)
    # `run_state` returns a value for each operand, and the operands that `fn` closes over come
    # first.
    return list(map(conform, outs[len(outs) - len(results) :], results))


def call_separated(fn: FlatFunction, args: Sequence[Array], unknown: Sequence[bool]) -> list[Array]:
    """Returns `fn(*args)`, computed so that no equation has both known and unknown results.

    A result is unknown if it depends on an argument that is flagged in `unknown`. JAX's partial
    evaluation runs the known part first, and splits each call and loop in two. The unknown part is
    evaluated afterwards.
    """
    partial_values = [
        pe.PartialVal.unknown(jax.typeof(x)) if is_unknown else pe.PartialVal.known(x)
        for x, is_unknown in zip(args, unknown)
    ]
    jaxpr, outs, residuals = pe.trace_to_jaxpr_nounits(_wrap(fn, len(args)), partial_values)
    unknown_args = [x for x, is_unknown in zip(args, unknown) if is_unknown]
    results = iter(jax.core.eval_jaxpr(jaxpr, residuals, *unknown_args))
    return cast(list, [out.get_known() if out.is_known() else next(results) for out in outs])
