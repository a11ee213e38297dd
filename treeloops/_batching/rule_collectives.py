"""Collectives that only a derivative rule has, such as the `psum` for a replicated operand.

A *member* is one device of a `shard_map`, or one lane of a named `vmap`. The backward pass runs
such a collective at each step, so the members of its axis have to be in *lockstep*: all of them
keep stepping until the last has finished. A member that has finished then takes part, and must add
nothing to the result, whatever the rule makes of that member's zero cotangent.

`rule_axes` finds the axes over which the rules in an equation communicate. `silenced` evaluates an
equation so that, in its rule, a finished member sends a neutral value to each collective.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._analysis.collectives import anywhere, collective_axes
from .._ir.primitive import bind, loop_p, program_of
from .._ir.rows import select
from .._jax import Array, Eqn, Flag, avals_of, ops
from .._jax.calls import can_reopen, reopen
from .._jax.graph import Env, Graph, Rule, anywhere_in, operands

# How many derivatives deep to look for a collective.
_DEPTH = 2


def _as_function_of(
    eqn: Eqn, args: Sequence[Array], live: Sequence[int]
) -> Callable[..., list[Array]]:
    """Returns `eqn` as a function of the operands at the positions `live`. `args` give the rest."""

    def apply(*xs: Array) -> list[Array]:
        given = dict(zip(live, xs))
        return _jax.rebind(eqn, [given.get(i, x) for i, x in enumerate(args)])

    return apply


def _gradients(eqn: Eqn, live: Sequence[int]) -> list[Eqn]:
    """Returns the equations of the gradient of `eqn` in the operands at the positions `live`.

    If a rule refuses, each half of `live` is tried apart, so only the operands that have no
    gradient are left out.
    """

    def gradient(*args: Array) -> list[Array]:
        inexact = lambda *xs: [
            x for x in _as_function_of(eqn, args, live)(*xs) if _jax.is_inexact(x)
        ]
        outs, pull_back = jax.vjp(inexact, *(args[i] for i in live))
        return [*outs, *pull_back([_jax.zeros(jax.typeof(x).to_ct_aval()) for x in outs])]

    try:
        with eqn.ctx.manager:
            return list(_jax.to_jaxpr(gradient, avals_of(eqn.invars))[0].eqns) if live else []
    except Exception:  # A rule may refuse to differentiate some of its operands.
        halves = (live[: len(live) // 2], live[len(live) // 2 :]) if len(live) > 1 else ()
        return [e for half in halves for e in _gradients(eqn, half)]


def _sent_over(eqns: Sequence[Eqn]) -> set[Hashable]:
    """Returns the named axes over which `eqns` communicate.

    A sum that the equations leave for later, by marking a value as `unreduced`, counts too.
    """
    axes = collective_axes(eqns)
    for eqn in eqns:
        if ops.is_cast_to_unreduced(eqn):
            axes |= avals_of(eqn.outvars)[0].manual_axis_type.unreduced
        for inner in () if ops.is_shard_map(eqn) else ops.inner_jaxprs(eqn):
            axes |= _sent_over(inner.eqns)
    return axes


def rule_axes(eqn: Eqn, depth: int = _DEPTH) -> set[Hashable]:
    """Returns the axes over which the derivative rules in `eqn` communicate.

    A rule may call another function with a rule, so the search goes `depth` derivatives deep.
    """
    if ops.is_shard_map(eqn):
        # The axes of an inner `shard_map` do not exist out here, so its rules cannot be traced.
        return set()
    if not ops.may_have_users_rule(eqn):
        inner = (e for jaxpr in ops.inner_jaxprs(eqn) for e in jaxpr.eqns)
        return set().union(*(rule_axes(e, depth) for e in inner))
    if not depth:
        return set()
    eqns = _gradients(eqn, [i for i, a in enumerate(avals_of(eqn.invars)) if _jax.is_inexact(a)])
    return _sent_over(eqns).union(*(rule_axes(e, depth - 1) for e in eqns))


def _neutral(eqn: Eqn, x: Array) -> Array:
    """Returns the value like `x` that a member can send to the collective `eqn` to no effect."""
    aval = jax.typeof(x)
    if not (ops.is_max_over_axis(eqn) or ops.is_min_over_axis(eqn)):
        return _jax.zeros(aval)
    if jnp.issubdtype(aval.dtype, jnp.integer):
        least, most = jnp.iinfo(aval.dtype).min, jnp.iinfo(aval.dtype).max
    else:
        least, most = (-np.inf, np.inf) if _jax.is_inexact(aval) else (False, True)
    return jnp.full_like(x, least if ops.is_max_over_axis(eqn) else most)


def _contribution(eqn: Eqn, active: Flag, x: Array) -> Array:
    """Returns `x` if the member is `active`, and otherwise the neutral value for `eqn`."""
    aval = jax.typeof(x)
    # Members that share `x` count as one member, which has finished once they all have.
    sharing = _jax.varying(jax.typeof(active)) - _jax.varying(aval)
    if sharing := sharing - aval.manual_axis_type.unreduced:
        active = anywhere(active, sorted(sharing, key=str))
    return _jax.conform(select(active, x, _neutral(eqn, x)), aval)


def _silencing(active: Flag, axes: frozenset) -> Rule:
    """Returns a rule under which a member adds to a collective over `axes` only if `active`.

    The rule goes inside control flow, calls and inner loops. It raises an error at any other
    equation that holds such a collective.
    """

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        if not _sent_over([eqn]) & axes:
            return None
        args = operands(eqn, env)
        if ops.is_known(eqn) and not ops.inner_jaxprs(eqn):
            return _jax.rebind(eqn, [_contribution(eqn, active, x) for x in args])
        if can_reopen(eqn):
            return reopen(eqn, args, lambda inner, xs: (inner(*xs, rule=rule), None))[0]
        if ops.is_while(eqn):
            return _while(ops.While.of(eqn), args, rule)
        if eqn.primitive is loop_p:
            program = program_of(eqn)
            variant = program.without_variants("a custom derivative communicates")
            new, consts = variant.retrace(lambda values: program.apply(values, rule))
            return program.flat_results(bind(new, program.operands(args).extended(consts)))
        if ops.has_own_derivative(eqn):
            return _with_own_derivative(eqn, active, axes, args)
        if ops.is_jit(eqn):
            return Graph(ops.callee(eqn))(*args, rule=rule)
        raise ValueError(
            f"A derivative rule in the loop's body communicates inside `{ops.name(eqn)}`, where a "
            "device or a lane that has finished cannot be kept from contributing. Call the "
            "collective from the rule itself. Or, if it sums the cotangent of a replicated "
            'operand, cast that operand with `lax.pcast(w, axis, to="varying")` before the call, '
            "and leave the sum to JAX."
        )

    return rule


def _while(loop: ops.While, args: list[Array], rule: Rule) -> list[Array]:
    """Evaluates a `while` on `args`, with `rule` applied to its condition and its body."""
    cond_end, body_end = loop.cond_nconsts, loop.cond_nconsts + loop.body_nconsts
    cond, body = Graph(loop.cond_jaxpr), Graph(loop.body_jaxpr)

    def step(carry: list[Array]) -> list[Array]:
        outs = body(*args[cond_end:body_end], *carry, rule=rule)
        return list(map(_jax.conform, outs, body.out_avals))

    return lax.while_loop(
        lambda xs: cond(*args[:cond_end], *xs, rule=rule)[0], step, args[body_end:]
    )


def _with_own_derivative(eqn: Eqn, active: Flag, axes: frozenset, args: list[Array]) -> list[Array]:
    """Evaluates a call that has a custom derivative, with its function under `_silencing`.

    Evaluating the function alone would lose the custom derivative, so a `custom_jvp` restores it. A
    member that is not `active` gives that derivative zero tangents.
    """

    @jax.custom_jvp
    def call(active: Flag, *args: Array) -> list[Array]:
        return Graph(ops.callee(eqn))(*args, rule=_silencing(active, axes))

    @call.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple:
        args, dots = primals[1:], tangents[1:]
        live = [i for i, x in enumerate(args) if _jax.is_inexact(x)]
        inputs, dots = (
            [args[i] for i in live],
            [_contribution(eqn, primals[0], dots[i]) for i in live],
        )
        return call(*primals), jax.jvp(_as_function_of(eqn, args, live), inputs, dots)[1]

    return call(active, *args)


def needs_silencing(eqn: Eqn, axes: frozenset) -> bool:
    """Whether `eqn` has a rule for reverse mode alone, which communicates over `axes`."""
    if not rule_axes(eqn) & axes:
        return False
    if ops.is_custom_vjp(eqn) or ops.has_reverse_rule(eqn):
        return True
    # Any other derivative is linear, and so maps zero to zero, unless it calls a `custom_vjp`.
    live = [i for i, aval in enumerate(avals_of(eqn.invars)) if _jax.is_inexact(aval)]

    def push(*args: Array) -> list[Array]:
        inputs = [args[i] for i in live]
        return [
            x
            for x in jax.jvp(_as_function_of(eqn, args, live), inputs, inputs)[1]
            if _jax.is_inexact(x)
        ]

    try:
        eqns = _jax.to_jaxpr(push, avals_of(eqn.invars))[0].eqns
    except Exception:  # The equation has no forward mode, at least for some operand.
        return True
    return any(anywhere_in(e, ops.is_only_transposable) for e in eqns)


def silenced(eqn: Eqn, args: Sequence[Array], active: Flag, axes: frozenset) -> list[Array]:
    """Evaluates `eqn`, whose reverse-mode rule then adds nothing over `axes` unless `active`.

    A `custom_vjp` wraps the equation. Its backward function traces the original rule, and evaluates
    that trace under `_silencing`.
    """
    sizes = [(axis, lax.axis_size(axis)) for axis in ops.axes_in_scope()]

    @jax.custom_vjp
    def call(_: Flag, *args: Array) -> list[Array]:
        return _jax.rebind(eqn, args)

    def forward(active: Any, *given: Any) -> tuple:
        args, live = [x.value for x in given], [i for i, x in enumerate(given) if x.perturbed]
        outs, pull_back = jax.vjp(_as_function_of(eqn, args, live), *(args[i] for i in live))
        # The positions `live` become the keys of a dictionary, and so stay static among the
        # residuals.
        return outs, (active.value, pull_back, dict.fromkeys(live))

    def backward(residuals: tuple, cotangents: Sequence[Any]) -> tuple:
        active, pull_back, live = residuals
        is_zero = lambda x: isinstance(x, jax.custom_derivatives.SymbolicZero)
        blank = lambda x: _jax.zeros(x.aval) if _jax.is_inexact(x) else np.zeros(x.shape, x.dtype)
        seeds = [blank(x) if is_zero(x) else x for x in cotangents]
        # A `vmap` runs a batched rule without its axis's name in scope, so the axes that were in
        # scope at the call are supplied again.
        graph = Graph(jax.make_jaxpr(lambda: pull_back(seeds), axis_env=sizes)())
        pulled = dict(zip(live, graph(rule=_silencing(active, axes))))
        return None, *(pulled.get(i) for i in range(len(eqn.invars)))

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(active, *args)
