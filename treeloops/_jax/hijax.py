"""Reading and changing the hijax operations in a jaxpr.

*Hijax* is JAX's way to define an operation or a type in Python, which JAX expands to ordinary
primitives and arrays before it compiles. Every hijax operation appears in a jaxpr as the one
primitive `call_hi_primitive`, whose parameter is an object that holds the operation's rules. The
functions here take such an equation, and read or replace that object.

With the flags `jax_custom_jvp3`, `jax_custom_vjp3` and `jax_remat3`, custom derivatives and
checkpoints are hijax operations too. The object then holds their jaxpr, where JAX's own
`jaxprs_in_params` does not look.
"""

import copy
from collections.abc import Callable, Collection
from typing import Any

import jax

from .jaxprs import close, unclose
from .types import ClosedJaxpr, Eqn, Jaxpr, Var

WRAPPER = "call_hi_primitive"


def operation(eqn: Eqn) -> Any:
    """Returns the hijax object that `eqn` applies, or `None` for an ordinary primitive."""
    return eqn.params["_prim"] if eqn.primitive.name == WRAPPER else None


def with_operation(eqn: Eqn, new: object) -> Eqn:
    return eqn.replace(params={**eqn.params, "_prim": new})


def is_from_jax(definition: object) -> bool:
    """Whether `definition`, which is a class or a function, is defined by JAX itself."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] == "jax"


def kind(eqn: Eqn) -> str:
    """Returns the name by which `ops` recognises `eqn`.

    For a hijax operation that JAX defines, that is the name of its class. For any other equation it
    is the name of the primitive, so a user's class cannot be mistaken for one of JAX's.
    """
    wrapped = operation(eqn)
    if wrapped is None or not is_from_jax(type(wrapped)):
        return eqn.primitive.name
    return type(wrapped).__name__


def body(eqn: Eqn) -> Jaxpr | ClosedJaxpr | None:
    """Returns the jaxpr inside a hijax checkpoint or custom derivative, or else `None`."""
    if (name := kind(eqn)) == "RematTraced":
        return operation(eqn).jaxpr
    return operation(eqn).traced.jaxpr if name in ("CustomJVPTraced", "CustomVJPTraced") else None


def body_on_operands(eqn: Eqn, function: Jaxpr | ClosedJaxpr) -> Jaxpr | ClosedJaxpr:
    """Returns `function`, which is the body of `eqn`, with one input for each operand of `eqn`.

    The second argument of a hijax `custom_vjp` holds operands that only its rule reads. The body
    has no inputs for those operands, so unused inputs are inserted.
    """
    jaxpr, consts = unclose(function)
    if not (num_missing := len(eqn.invars) - len(jaxpr.invars)):
        return function
    position = len(jax.tree.leaves(operation(eqn).in_avals[0]))
    write_only_tables = [Var(atom.aval) for atom in eqn.invars[position : position + num_missing]]
    inputs = [*jaxpr.invars[:position], *write_only_tables, *jaxpr.invars[position:]]
    info = jaxpr.debug_info.with_unknown_names()
    return close(jaxpr.replace(invars=inputs, debug_info=info), consts)


def with_body(eqn: Eqn, function: Jaxpr | ClosedJaxpr) -> Eqn:
    """Returns `eqn` with the same rules, but with `function` in place of the jaxpr inside."""
    new = copy.copy(operation(eqn))
    if kind(eqn) == "RematTraced":
        changes = {"jaxpr": function}
    else:
        # JAX's `Traced` has no public way to replace its jaxpr. It also caches two values that are
        # derived from the jaxpr, which must be cleared.
        traced = copy.copy(new.traced)
        traced._params = {**traced._params, "jaxpr": function}
        for cache in ("_lojax", "_closure_converted"):
            if hasattr(traced, cache):
                setattr(traced, cache, None)
        changes = {"traced": traced}
    vars(new).update(changes, params=new.params | changes)
    # The operation keeps only the effects that the new body still has. An effect on a Ref names the
    # Ref by its position, which may differ between the two, so only the classes are compared.
    kinds = set(map(type, function.effects))
    new.effects = frozenset(effect for effect in new.effects if type(effect) in kinds)
    return with_operation(eqn, new)


def with_functions(eqn: Eqn, names: Collection[str], wrap: Callable[[Any], Any]) -> Eqn:
    """Returns `eqn` with `wrap` applied to each parameter of its operation that is in `names`."""
    new = copy.copy(operation(eqn))
    changes = {name: wrap(function) for name, function in new.params.items() if name in names}
    vars(new).update(changes, params=new.params | changes)
    return with_operation(eqn, new)
