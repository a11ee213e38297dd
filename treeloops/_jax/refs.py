"""Tracing a function that uses `jax.Ref` to a graph that uses none.

A gradient replays a loop's steps, so a step must not depend on mutable state. `trace_purely` takes
a user's function and returns a pure graph. It relies on JAX's *discharging* pass, which replaces
each Ref by the successive values of a plain array.
"""

from collections.abc import Iterable, Sequence
from typing import cast

import jax

from . import ops
from .arrays import is_ref
from .calls import map_jaxprs
from .graph import Graph, anywhere_in, trace
from .jaxprs import avals_of, evaluate, is_high_eqn, to_jaxpr, without_refs
from .primitives import new_primitive
from .types import Array, Aval, Constant, Eqn, FlatFunction, Jaxpr

# A placeholder that holds an equation while Refs are discharged. Discharging inlines every
# `custom_jvp` and `custom_vjp` that it meets, which would lose their rules.
_sealed_p = new_primitive("sealed", multiple_results=True)
_sealed_p.def_effectful_abstract_eval(lambda *_, eqn: (avals_of(eqn.outvars), eqn.effects))


def hides_a_ref(eqn: Eqn) -> bool:
    """Whether `eqn` has a custom derivative and uses a Ref, so that discharging loses its rule."""
    return ops.has_own_derivative(eqn) and ops.uses_refs([eqn])


def _seal(jaxpr: Jaxpr) -> Jaxpr:
    """Replaces each call and each hijax operation that uses no Ref by a placeholder.

    A call that does use a Ref has to be discharged, so the equations inside it are sealed instead.
    """

    def seal(eqn: Eqn) -> Eqn:
        if ops.uses_refs([eqn]):
            return map_jaxprs(eqn, _seal)
        if not ops.inner_jaxprs(eqn) and not is_high_eqn(eqn):
            return eqn
        return eqn.replace(primitive=_sealed_p, params={"eqn": eqn})

    return jaxpr.replace(eqns=list(map(seal, jaxpr.eqns)), is_high=False)


def _unseal(jaxpr: Jaxpr) -> Jaxpr:
    """Puts back the equations that `_seal` replaced, at any depth."""

    def unseal(eqn: Eqn) -> Eqn:
        if eqn.primitive is not _sealed_p:
            return map_jaxprs(eqn, _unseal)
        return eqn.replace(primitive=eqn.params["eqn"].primitive, params=eqn.params["eqn"].params)

    eqns = list(map(unseal, jaxpr.eqns))
    return jaxpr.replace(eqns=eqns, is_high=any(map(is_high_eqn, eqns)))


def trace_purely(fn: FlatFunction, avals: Sequence[Aval]) -> tuple[Graph, list[Array]]:
    """Traces `fn` like `graph.trace`, to a graph without Refs and the values that it closes over.

    A Ref that `fn` closes over is read once, now, and `fn` may not write to it. A Ref that `fn`
    creates is discharged.
    """
    graph, consts = trace(fn, avals)
    if not ops.uses_refs(graph.eqns):
        return graph, consts
    if ops.writes_to_inputs(graph.jaxpr):
        raise TypeError(
            "The loop writes to a `jax.Ref` from outside it, which could not be undone when "
            "steps are replayed. Put the array in the carry, and write it back after the loop."
        )
    if any(anywhere_in(eqn, hides_a_ref) for eqn in graph.eqns):
        raise TypeError(
            "The loop uses a `jax.Ref` inside a `custom_jvp` or `custom_vjp` function, where "
            "it cannot be replayed. Use a plain array there."
        )
    are_refs = [is_ref(x) for x in consts]
    values = [x[...] if was_ref else x for x, was_ref in zip(consts, are_refs)]

    sealed = _seal(graph.jaxpr)

    def local(*args: Array) -> list[Array]:
        # Only a Ref that is created inside can be discharged, so each outer Ref gets a local copy.
        closure = (jax.new_ref(x) if was_ref else x for x, was_ref in zip(values, are_refs))
        return evaluate(sealed, *args, *cast(Iterable[Constant], closure))

    pure = lambda *args: without_refs(local, args, graph.out_avals)
    jaxpr, consts = to_jaxpr(pure, avals)
    return Graph(_unseal(jaxpr)), consts
