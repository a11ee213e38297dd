"""Removing prints and callbacks from a step that is only being replayed.

A gradient *replays* steps: it runs them again to recover the values that their derivatives need.
Side effects should happen only the first time. The functions here take a program or a jaxpr, and
return one without the effects whose results are unused. An effect whose result is used cannot be
removed, and `check_replayable` rejects a step that has one.
"""

from .._ir.primitive import loop_p, parameters, program_of
from .._ir.program import Program
from .._jax import Eqn, Jaxpr, ops
from .._jax.calls import map_jaxprs
from .._jax.graph import Graph, is_unrepeatable, vars_in


def _eqn_without_effects(eqn: Eqn) -> Eqn:
    """Removes the unused effects from the jaxprs inside a call, a `cond` or a loop."""
    if eqn.primitive is loop_p:
        with eqn.ctx.manager:
            eqn = eqn.replace(params=parameters(without_effects(program_of(eqn))))
    else:
        eqn = map_jaxprs(eqn, jaxpr_without_effects)
    # The equation must declare only the effects that are still inside it.
    inside = {e for jaxpr in ops.inner_jaxprs(eqn) for e in jaxpr.effects}
    return eqn.replace(effects=set(eqn.effects) & inside)


def jaxpr_without_effects(jaxpr: Jaxpr) -> Jaxpr:
    """Returns `jaxpr` without the equations whose results are unused, even if they have effects."""
    used = set(vars_in(jaxpr.outvars))
    eqns = []
    for eqn in reversed(jaxpr.eqns):
        # Operations on Refs stay. Writing to a Ref is how a Pallas kernel, for example, delivers
        # its results.
        if ops.uses_refs([eqn]) or not used.isdisjoint(eqn.outvars):
            eqns.append(
                _eqn_without_effects(eqn) if ops.has_effects(eqn) and ops.inner_jaxprs(eqn) else eqn
            )
            used.update(vars_in(eqn.invars))
    return jaxpr.replace(eqns=eqns[::-1], effects={e for eqn in eqns for e in eqn.effects})


def without_effects(program: Program) -> Program:
    """Drops every print, check and callback in the step whose result is not used."""
    if not ops.has_effects(program.step.jaxpr):
        return program
    silent = lambda x: (x.with_step(Graph(jaxpr_without_effects(x.step.jaxpr))), [])
    return program.transform("dropping effects", silent)[0]


def check_replayable(program: Program) -> None:
    """Raises if running the step again, on the same inputs, might give other results."""
    for eqn in program.step.eqns:
        if is_unrepeatable(eqn):
            raise ValueError(
                "Cannot differentiate a loop whose body uses the result of an `io_callback`, "
                f"or of another operation with a side effect (in `{ops.name(eqn)}`): going "
                "backwards replays steps, and it could answer differently. Use "
                "`DirectAdjoint`, which replays nothing, or `jax.pure_callback`, or fetch the "
                "values before the loop."
            )
