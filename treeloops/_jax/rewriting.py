"""Replacing equations of a jaxpr while keeping its calls, and reaching into derivative rules.

A `Graph` inlines every `jit` call, which suits the step of one loop but not a whole program: a
function that is called a thousand times would be visited a thousand times. The functions here leave
the structure of a jaxpr as it is. They take a `Replacement`, which decides what to do with each
equation, and with the jaxprs inside that equation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.linear_util as lu

from . import hijax, ops
from .jaxprs import avals_of, bound_like, rebind, to_jaxpr, unclose
from .source import standing_for
from .types import Constant, Eqn, Jaxpr, Literal, Var

# Maps an equation and its operands to the results to use, or to `None` to evaluate it as usual.
Replacement = Callable[[Eqn, list[Constant]], Sequence[Constant] | None]
# Calls a derivative rule, which is the first argument, on the remaining arguments.
RuleCaller = Callable[..., Any]

# The hijax operations that hold Python functions, and the parameters that hold those functions.
_holds_functions = ops.Named("CustomVJPTraced", newer="CustomJVPTraced CustomRoot")
_FUNCTIONS = frozenset("fwd bwd jvp_fun jvp_rule f solve tangent_solve".split())


def interpret(jaxpr: Jaxpr, args: Sequence[Constant], replacement: Replacement) -> list[Constant]:
    """Evaluates `jaxpr` with `replacement`. `args` has its constants, and then its inputs."""
    env: dict[Var, Constant] = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))
    read = lambda atoms: [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]
    for eqn in jaxpr.eqns:
        operands = read(eqn.invars)
        with standing_for(eqn), eqn.ctx.manager:
            results = replacement(eqn, operands)
        env.update(zip(eqn.outvars, rebind(eqn, operands) if results is None else results))
    return read(jaxpr.outvars)


def replaced(jaxpr: Jaxpr, replacement: Replacement) -> Jaxpr:
    """Returns a jaxpr with the constants, inputs and outputs of `jaxpr`, under `replacement`."""
    avals, num_consts = avals_of([*jaxpr.constvars, *jaxpr.invars]), len(jaxpr.constvars)
    new, arrays = to_jaxpr(lambda *xs: interpret(jaxpr, xs, replacement), avals, keep_dead=True)
    if arrays:
        # A `jit` call keeps concrete arrays as its own constants, so they add no input.
        closed = functools.partial(interpret, new, replacement=lambda *_: None)
        new, _ = to_jaxpr(jax.jit(lambda *xs: closed([*xs, *arrays])), avals, keep_dead=True)
    constvars, invars = new.invars[:num_consts], new.invars[num_consts:]
    # In newer versions of JAX, every jaxpr holds the values of its constants.
    values = {"consts": consts} if (consts := unclose(jaxpr)[1]) else {}
    return new.replace(constvars=constvars, invars=invars, debug_info=jaxpr.debug_info, **values)


def has_rules(eqn: Eqn) -> bool:
    """Whether `eqn` holds Python functions that JAX traces only when a derivative needs them."""
    return ops.has_own_derivative(eqn) or _holds_functions(eqn)


@lu.transformation2
def _called_by(rule: Callable[..., Any], caller: RuleCaller, *args: object) -> Any:
    return caller(rule, *args)


def rebind_changed(
    eqn: Eqn, args: Sequence[Constant], change: Callable[[Jaxpr], Jaxpr], caller: RuleCaller
) -> list[Constant]:
    """Evaluates `eqn` with `change` applied to its jaxprs, and with `caller` calling its rules."""
    bind_params = lambda: eqn.primitive.get_bind_params(ops.map_jaxprs(eqn, change).params)
    if ops.is_shard_map(eqn):
        # The body can be traced only inside the `shard_map`, where its axis names exist.
        params = eqn.primitive.get_bind_params(eqn.params)
        params["subfuns"] = (lambda *xs: bind_params()["subfuns"][0](*xs),)
        return bound_like(eqn, args, params)
    if _holds_functions(eqn):
        wrap = lambda rule: functools.wraps(rule, updated=())(functools.partial(caller, rule))
        return rebind(hijax.with_functions(ops.map_jaxprs(eqn, change), _FUNCTIONS, wrap), args)
    params = bind_params()
    if ops.has_own_derivative(eqn):
        function, *rules = params["subfuns"]
        params["subfuns"] = (function, *(_called_by(rule, caller) for rule in rules))
    return bound_like(eqn, args, params)
