"""Finding the operations whose derivative may run a user's rule.

JAX's own derivative rules are linear, and map a zero cotangent to zero. A user's rule need not do
either. An equation that may hold such a rule is *opaque*: batching has to mask it in the lanes
(batch elements) that have finished, and transposition cannot assume that it is linear. The
functions here take one equation, and search it at any depth. When in doubt, they call it opaque.
"""

import functools
from collections.abc import Sequence

import jax

from .. import _jax
from .._ir.primitive import loop_p
from .._jax import Array, Eqn, avals_of, ops
from .._jax.graph import anywhere_in

# How many derivatives deep to look for a user's rule inside the rule of a `custom_jvp`.
_DEPTH = 2


# The name of the `jit` call in which `_rules/rule_marks.py` wraps an opaque equation before
# transposition. Without the call, a transposed rule would look like ordinary equations.
TRANSPOSED_RULE = _jax.PREFIX + "rule"


def is_transposed_rule(eqn: Eqn) -> bool:
    """Whether `eqn` is a call that marks a user's rule, so that transposition cannot hide it."""
    return ops.call_name(eqn) == TRANSPOSED_RULE


def _jvp_eqns(eqn: Eqn) -> Sequence[Eqn]:
    """Returns the equations of the `jvp` of `eqn` in all its inexact operands."""

    def jvp(*args: Array) -> list[Array]:
        inexact = [i for i, x in enumerate(args) if _jax.is_inexact(x)]

        def apply(*xs: Array) -> list[Array]:
            changed = dict(zip(inexact, xs))
            return _jax.rebind(eqn, [changed.get(i, x) for i, x in enumerate(args)])

        inputs = [args[i] for i in inexact]
        # Only the types of the tangents matter, so the inputs serve as their own tangents.
        outs, tangents = jax.jvp(apply, inputs, inputs)
        return [x for x in (*outs, *tangents) if _jax.is_inexact(x)]

    with eqn.ctx.manager:
        return _jax.to_jaxpr(jvp, avals_of(eqn.invars))[0].eqns


def _has_own_rule(depth: int, eqn: Eqn) -> bool:
    """Whether `eqn` is opaque in itself, whatever the equations of its body are."""
    # A type that a user has defined has no dtype, and may hold inexact arrays.
    may_be_inexact = lambda aval: _jax.is_inexact(aval) or not hasattr(aval, "dtype")
    inexact = lambda atoms: any(map(may_be_inexact, avals_of(atoms)))
    if is_transposed_rule(eqn):
        return True
    if not (inexact(eqn.invars) and inexact(eqn.outvars)):
        return False
    # A `custom_jvp` must be linear for JAX to transpose it, but its rule may call a `custom_vjp`.
    if ops.is_custom_jvp(eqn) and depth:
        try:
            inner = _jvp_eqns(eqn)
        except Exception:  # The rule raises, at least for these operands, so nothing is known.
            return True
        return any(is_opaque(e, depth - 1) for e in inner)
    # The derivative of a linear solve runs the user's solver. A solver that iterates or divides
    # need not be linear, and may turn a zero right-hand side into NaN.
    if ops.is_linear_solve(eqn):
        solving = (e for jaxpr in ops.solvers(eqn) for e in jaxpr.eqns)
        nonlinear = lambda e: ops.iterates_or_divides(e) or e.primitive is loop_p
        return any(anywhere_in(e, nonlinear) for e in solving)
    return ops.has_users_transpose(eqn) or not ops.is_known(eqn)


def is_opaque(eqn: Eqn, depth: int = _DEPTH) -> bool:
    """Whether a derivative of `eqn` may run code that does not map zero to zero.

    `depth` is the number of derivatives through which to follow the rule of a `custom_jvp`.
    """
    return anywhere_in(eqn, functools.partial(_has_own_rule, depth))


def rule_may_communicate(eqn: Eqn, depth: int = _DEPTH) -> bool:
    """Whether a derivative rule in `eqn` may use a named axis, even if its function uses none."""

    def test(eqn: Eqn) -> bool:
        if not (ops.is_custom_jvp(eqn) and depth):
            return ops.has_users_transpose(eqn) or not ops.is_known(eqn)
        try:
            inner = _jvp_eqns(eqn)
        except Exception:  # The rule raises, at least for these operands, so nothing is known.
            return True
        return any(ops.named_axes(e) or rule_may_communicate(e, depth - 1) for e in inner)

    return anywhere_in(eqn, test)
