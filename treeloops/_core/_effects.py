"""Removing prints and callbacks from a step that is only being replayed."""

from typing import Any

from .. import _jax
from .._graph import Graph, contains, has_effects, variables
from .._jax import Eqn
from ._program import Program, loop_p, parameters

_NOISY = frozenset({"debug_callback", "debug_print", "io_callback", "check"})


def _quiet_parameter(value: Any) -> Any:
    if isinstance(value, tuple) and value and all(map(_jax.is_jaxpr, value)):
        return tuple(map(_quiet_parameter, value))
    if not _jax.is_jaxpr(value):
        return value
    jaxpr, consts = _jax.unclose(value)
    quiet_jaxpr = _quiet_jaxpr(jaxpr)
    return quiet_jaxpr if jaxpr is value else _jax.close(quiet_jaxpr, consts)


def _quiet_eqn(eqn: Eqn) -> Eqn:
    if eqn.primitive is loop_p:
        with eqn.ctx.manager:
            params = parameters(quiet(eqn.params["program"]))
    else:
        params = {name: _quiet_parameter(x) for name, x in eqn.params.items()}
    eqn = eqn.replace(params=params)
    inside = {e for jaxpr in _jax.inner_jaxprs(eqn) for e in jaxpr.effects}
    return eqn.replace(effects=set(eqn.effects) & inside)


def _quiet_jaxpr(jaxpr: Any) -> Any:
    used = set(variables(jaxpr.outvars))
    eqns = []
    for eqn in reversed(jaxpr.eqns):
        if has_effects(eqn) and eqn.primitive.name not in _NOISY:
            eqn = _quiet_eqn(eqn)
        essential = has_effects(eqn) and eqn.primitive.name not in _NOISY
        if essential or not used.isdisjoint(eqn.outvars):
            eqns.append(eqn)
            used.update(variables(eqn.invars))
    effects = {effect for eqn in eqns for effect in eqn.effects}
    return jaxpr.replace(eqns=eqns[::-1], effects=effects)


def quiet(program: Program) -> Program:
    """Drops every print, check and callback whose result is not used."""
    if not has_effects(program.step.jaxpr):
        return program
    return program.but(step=Graph(_quiet_jaxpr(program.step.jaxpr)))


def check_replayable(program: Program) -> None:
    if any(contains(eqn, {"io_callback"}) for eqn in program.step.eqns):
        raise ValueError(
            "Cannot differentiate a loop whose body uses the result of an "
            "`io_callback`: going backwards replays steps, and the callback could "
            "answer differently. Use `jax.pure_callback`, or fetch the values before "
            "the loop."
        )
