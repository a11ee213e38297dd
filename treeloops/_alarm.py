"""Run-time errors that `jit` cannot drop, and that an enclosing loop can postpone."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from . import _jax
from ._jax import Value, batching

# Returns its integer operands unless its first operand is set. It is a primitive so that
# a loop can find it in its body, and raise once at the end instead of checking each step.
alarm_p = _jax.Primitive("treeloops_alarm")
alarm_p.multiple_results = True


def _sound(flag: Value, *values: Value, message: str) -> list[Value]:
    def fail() -> None:
        raise RuntimeError(message)

    quiet = jnp.array(True)
    if _jax.flag("jax_check_tracer_leaks"):
        # `error_if` reads its callers' locals, which before Python 3.13 keeps them alive.
        quiet = jax.lax.cond(flag, lambda: jax.pure_callback(fail, quiet), lambda: quiet)
    else:
        quiet = eqx.error_if(quiet, flag, message)
    return [jnp.where(quiet, x, jnp.zeros_like(x)) for x in values]


def _batch(_: Any, args: Sequence, dims: Sequence, *, message: str) -> tuple:
    return alarm_p.bind(jnp.any(args[0]), *args[1:], message=message), dims[1:]


alarm_p.def_abstract_eval(lambda _, *values, message: values)
_jax.lower_with(alarm_p, _sound)
batching.fancy_primitive_batchers[alarm_p] = _batch


def alarm(flag: Value, message: str, *values: Value) -> Sequence[Value]:
    """Raises if `flag` is set anywhere, when any of the integer `values` is used."""
    if _jax.is_traced(flag):
        return alarm_p.bind(jnp.any(flag), *values, message=message)
    if _is_set(flag):
        # `error_if` honours the `EQX_ON_ERROR` setting.
        with jax.ensure_compile_time_eval():
            eqx.error_if(jnp.array(True), flag, message)
    return values


def _is_set(flag: Value) -> bool:
    if getattr(flag, "is_fully_addressable", True):
        return bool(flag.__array__().any())
    return bool(jnp.any(flag))


def gate(passed: Value, x: Value) -> Value:
    """`x`, such that neither it nor its derivatives can be had without `passed`."""
    aval = jax.typeof(x)
    return _jax.conform(jnp.where(passed, x, _jax.zeros(aval)), aval)
