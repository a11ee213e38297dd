"""Rewriting the hijax operations of a jaxpr into a form that a loop can differentiate.

A hijax operation is one that is defined in Python, and that JAX expands before it compiles. A loop
takes its gradient by transposing the `jvp` of its step, which for two kinds of hijax operation is
not what JAX's own reverse mode does. So `normalised` takes a jaxpr and returns an equivalent one,
in which at every depth:

- a hijax checkpoint is the ordinary `checkpoint` primitive;
- the `jvp` of a user's hijax operation transposes to the operation's own reverse-mode rule.
"""

import weakref

from jax.extend.core import primitives

from . import hijax, ops
from .jaxprs import is_high, unclose
from .reverse_rules import following_reverse_rule
from .types import Eqn, Jaxpr


def _as_primitive(eqn: Eqn) -> Eqn:
    """Rewrites a hijax `checkpoint` or `checkpoint_name` as JAX spells it without `jax_remat3`.

    A loop differentiates its step by `jvp`, which would drop a hijax checkpoint and its policy. Any
    other equation is returned unchanged.
    """
    operation, kind = hijax.operation(eqn), hijax.kind(eqn)
    if kind == "CheckpointName":
        return eqn.replace(primitive=primitives.name_p, params={"name": operation.name})
    if kind != "RematTraced":
        return eqn
    jaxpr, consts = unclose(operation.jaxpr)
    options = {"prevent_cse": getattr(operation, "prevent_cse", True), "policy": operation.policy}
    params = {"jaxpr": jaxpr, "differentiated": False, **options}
    # The ordinary primitive cannot hold constants, so a checkpoint that has some stays as it is.
    return eqn if consts else eqn.replace(primitive=primitives.remat_p, params=params)


def _normalised_eqn(eqn: Eqn) -> Eqn:
    """Returns `eqn` in normal form, which is the same object if nothing has to change."""
    if ops.is_ours(eqn):
        # The step of an inner loop is a `Graph`, and so has this form already.
        return eqn
    eqn = following_reverse_rule(_as_primitive(eqn))
    if all(normalised(inner) is inner for inner in ops.inner_jaxprs(eqn)):
        return eqn
    return ops.map_jaxprs(eqn, normalised)


# Maps each jaxpr that has been seen to its normal form, or to `None` if it is in that form already.
_normal_forms: "weakref.WeakKeyDictionary[Jaxpr, Jaxpr | None]" = weakref.WeakKeyDictionary()


def normalised(jaxpr: Jaxpr) -> Jaxpr:
    """Returns `jaxpr` in normal form.

    JAX caches by the identity of a jaxpr. So the result is `jaxpr` itself if nothing has to change,
    and is otherwise the same object at every call.
    """
    if not is_high(jaxpr):
        return jaxpr
    if jaxpr not in _normal_forms:
        eqns = list(map(_normalised_eqn, jaxpr.eqns))
        same = all(new is old for new, old in zip(eqns, jaxpr.eqns))
        # An entry whose value was its own key would keep that key alive for good.
        _normal_forms[jaxpr] = None if same else jaxpr.replace(eqns=eqns)
    return _normal_forms[jaxpr] or jaxpr
