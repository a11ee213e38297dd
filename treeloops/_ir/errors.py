"""Run-time errors that `jit` cannot drop, and that an enclosing loop can postpone.

An error takes two calls. `check` takes a flag and an `Error`, and returns a flag that is called
`tripped` here. `gate(tripped, x)` then makes a result `x` depend on the check, which would
otherwise be dead code.

The errors follow Equinox's `EQX_ON_ERROR`. By default they raise. With `nan`, and after the
debugger with `breakpoint`, the program goes on and each gated result becomes NaN. With `off`,
nothing is checked.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._jax import Array, Axis, Dim, Eqn, Flag, Tangent, ad, batching
from .rows import select, to_front

# Equinox also reads this variable only once, at import.
_ON_ERROR = os.environ.get("EQX_ON_ERROR", "raise")
SUBSTITUTES_NAN = _ON_ERROR in ("nan", "breakpoint")
IGNORES_ERRORS = _ON_ERROR == "off"

# A flag that is known not to be set, and so adds nothing to a program.
NO = cast(Flag, np.False_)

# Checks and gates are primitives so that a loop can find them in its body, and raise once at the
# end instead of checking at each step. The parameter `tangent` of a gate is true if the gated
# value is a derivative, and false if it is a primal value.
check_p = _jax.new_primitive("check")
gate_p = _jax.new_primitive("gate")


@dataclasses.dataclass(frozen=True)
class Error:
    """Something that can go wrong at run time."""

    message: str


class Failure(eqx.Module):
    """An error that has yet to be checked, with the flag that says whether it happened."""

    happened: Flag
    error: Error = eqx.field(static=True)


def errors_of(check: Eqn) -> tuple[Error, ...]:
    """Returns the error that each operand of a `check_p` equation stands for."""
    return check.params["errors"]


def check(flag: Flag, error: Error) -> Flag:
    """Raises `error` if any entry of `flag` is set.

    A concrete flag is checked at once. A traced flag is checked at run time, provided that the
    returned flag goes through a `gate`. If errors are set not to raise, the returned flag says
    whether to substitute NaN.
    """
    return check_all([Failure(flag, error)])


def check_all(failures: Sequence[Failure]) -> Flag:
    """Checks `failures` like `check`, in one conditional.

    A concrete flag that is set raises at once. Among traced flags, the first that is set raises.
    """
    flags: dict[Error, Flag] = {}
    for flag, error in ((x.happened, x.error) for x in failures):
        if _jax.is_traced(flag):
            flags[error] = flags[error] | jnp.any(flag) if error in flags else jnp.any(flag)
        elif is_set(flag):
            with jax.ensure_compile_time_eval():
                # `error_if` raises here, or returns true if NaN is to be substituted.
                if eqx.error_if(jnp.array(False), flag, error.message):
                    return cast(Flag, np.asarray(True))
    return check_p.bind(*_jax.vary_alike(*flags.values()), errors=tuple(flags)) if flags else NO


def gate(tripped: Flag, x: Array) -> Array:
    """Returns `x`, tied to a check so that neither `x` nor its derivatives can skip that check.

    `tripped` is the flag that `check` returned.
    """
    if not (_jax.is_traced(tripped) or tripped.any()):
        return x
    bind = functools.partial(gate_p.bind, tripped, tangent=False)
    return _jax.through_key_data(bind, x) if _jax.is_key(jax.typeof(x)) else bind(x)


def is_set(flag: Flag) -> bool:
    """Whether any entry of a concrete `flag` is set, even if the flag is spread over processes."""
    if getattr(flag, "is_fully_addressable", True):
        return bool(np.asarray(flag).any())
    return bool(jnp.any(flag))


def _raise_if(*flags: Flag, errors: tuple[Error, ...]) -> Flag:
    """Implements `check_p`: raises the error of the first flag that is set.

    If errors are set not to raise, the result says where to substitute NaN.
    """

    def fail(index: Array) -> None:
        raise RuntimeError(errors[int(index)].message)

    no, flag = jnp.array(False), functools.reduce(jnp.logical_or, flags)
    # One reduction over the lanes finds the first error, and compiles quicker than one for each.
    first = last = np.int32(len(flags) - 1)
    for i in reversed(range(last)):
        first = jnp.where(flags[i], np.int32(i), first)
    first = jnp.min(first, initial=last) if last else 0
    if _ON_ERROR == "raise" and _jax.flag("jax_check_tracer_leaks"):
        # `error_if` reads the locals of its callers. Before Python 3.13 that keeps their tracers
        # alive, which the leak checker would report.
        failing = lambda: jax.pure_callback(fail, no, first)
        return flag & jax.lax.cond(jnp.any(flag), failing, lambda: no)
    # If errors do not raise, `error_if` turns `no` into true once any lane has failed. The `&` then
    # picks out the lanes that did.
    return flag & eqx.branched_error_if(no, jnp.any(flag), first, [x.message for x in errors])


def check_figures(
    flag: Flag, figures: Callable[[], Array], message: Callable[[np.ndarray | None], str]
) -> Flag:
    """Raises like `check`, with a message that quotes numbers which are computed only on failure.

    `figures()` computes the numbers, and `message` turns them into the text. Where the numbers
    cannot be shown, `message` gets `None`. Only the engine calls this, after every transformation,
    so it has no derivative or batching rules.
    """

    def fail(figures: Array) -> None:
        raise RuntimeError(message(np.asarray(figures)))

    def failing() -> Flag:
        returned = no | jax.pure_callback(fail, jax.ShapeDtypeStruct((), bool), figures())
        # A TPU swallows the callback's error and returns an arbitrary value, but Equinox's check
        # stops a TPU too. That check reads the callback's result so that it runs second.
        return _raise_if(flag | returned, errors=(Error(message(None)),))

    if _ON_ERROR != "raise":
        return _raise_if(flag, errors=(Error(message(None)),))
    no = _jax.vary(jnp.array(False), _jax.varying(jax.typeof(flag)))
    return jax.lax.cond(flag, failing, lambda: no)


def _substitute(tripped: Flag, x: Array, *, tangent: bool) -> Array:
    """Implements `gate_p`: replaces `x` by NaN where `tripped` is set.

    An integer becomes the largest value of its dtype, and a boolean becomes true.
    """
    aval = jax.typeof(x)
    if jnp.issubdtype(aval.dtype, jnp.integer):
        poison = jnp.iinfo(aval.dtype).max
    else:
        poison = np.nan if _jax.is_inexact(aval) else True
    return _jax.conform(
        select(~tripped, x, cast(Array, np.asarray(poison).astype(aval.dtype))), aval
    )


def _check_batch(
    axis: Axis, args: Sequence[Flag], dims: Sequence[Dim], *, errors: tuple[Error, ...]
) -> tuple:
    if all(dim is None for dim in dims):
        return check_p.bind(*args, errors=errors), None
    return check_p.bind(*(to_front(axis, x, d, args) for x, d in zip(args, dims)), errors=errors), 0


def _gate_batch(axis: Axis, args: Sequence[Array], dims: Sequence[Dim], *, tangent: bool) -> tuple:
    """Batches a gate, and avoids giving a batch axis to a value that has none."""
    (tripped, x), (tripped_dim, dim) = args, dims
    bind = functools.partial(gate_p.bind, tangent=tangent)
    if tripped_dim is None and (dim is None or not tripped.ndim):
        return bind(tripped, x), dim
    if dim is None and not (tangent and SUBSTITUTES_NAN):
        # A result that all lanes of the batch share stays shared, and is gated if any lane failed.
        return bind(jnp.any(tripped, axis=tripped_dim), x), None
    # A shared tangent or cotangent gets a batch axis here, so that only failed lanes get NaN.
    return bind(*(to_front(axis, y, d, args) for y, d in zip(args, dims))), 0


def _gate_jvp(dot: Array, tripped: Flag, x: Array, *, tangent: bool) -> Array:
    return gate_p.bind(tripped, dot, tangent=True) if _jax.is_inexact(x) else dot


def _gate_transpose(cotangent: Tangent, tripped: Flag, _: object, *, tangent: bool) -> list:
    return [
        None,
        None if _jax.is_zero(cotangent) else gate_p.bind(tripped, cotangent, tangent=True),
    ]


check_p.def_abstract_eval(lambda flag, *_, errors: flag)
gate_p.def_abstract_eval(lambda _, x, tangent: x)
_jax.lower_with(check_p, _raise_if)
_jax.lower_with(gate_p, _substitute)
_jax.define_no_derivative(check_p)
ad.defjvp(gate_p, None, _gate_jvp)
ad.primitive_transposes[gate_p] = _gate_transpose
batching.fancy_primitive_batchers[check_p] = _check_batch
batching.fancy_primitive_batchers[gate_p] = _gate_batch
