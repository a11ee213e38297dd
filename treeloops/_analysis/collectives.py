"""Finding where devices, or the lanes of a named `vmap`, communicate inside a loop.

A *member* of a named axis is one device of a `shard_map`, or one *lane* (batch element) of a
`vmap`. A collective such as `psum` needs every member. If one member left the loop early, the
others would wait for ever, so members that communicate must run in *lockstep*: all take every step
until the last has finished. The functions here take a traced step and report the axes that need
lockstep.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._jax import Eqn, Flag, Var, aval_of, ops
from .._jax.graph import Env, Graph, is_movable, vars_in
from .._jax.permutations import permuted_axes


def collective_axes(eqns: Iterable[Eqn]) -> set[Hashable]:
    """Returns the named axes over which `eqns` communicate, at any depth."""
    eqns = list(eqns)
    # Every collective but `ppermute` declares its axis as an effect.
    axes = permuted_axes(eqns)
    for eqn in eqns:
        # `axis_index` declares its axis too, although it sends nothing.
        if eqn.effects and not ops.is_axis_index(eqn):
            inner = [e for jaxpr in ops.inner_jaxprs(eqn) for e in jaxpr.eqns]
            # A call inherits the effects of any `axis_index` inside it, so an axis of a call counts
            # only if an inner equation communicates over that axis.
            axes |= ops.named_axes(eqn) & collective_axes(inner) if inner else ops.named_axes(eqn)
    return axes


def communicated(graph: Graph, axes: Collection[Hashable]) -> set[Var]:
    """Returns the values from which a derivative flows into a collective over `axes`.

    The inexact results of those collectives are included.
    """
    sent: set[Var] = set()
    for eqn in reversed(graph.eqns):
        outs = [var for var in eqn.outvars if _jax.is_inexact(aval_of(var))]
        if collective_axes([eqn]).intersection(axes):
            sent.update(outs)
        if not ops.is_stop_gradient(eqn) and not sent.isdisjoint(outs):
            sent.update(vars_in(eqn.invars))
    return sent


def risky_axes(axes: Iterable[Hashable], uneven: frozenset) -> set:
    """Returns the subset of `axes` along which members may stop at different steps.

    `uneven` holds the axes that the type of the loop's condition varies over. Only a `shard_map`
    with `check_vma` records that in types, so any other axis has to be taken as risky. Such an axis
    is recognised by its `axis_index`, whose type then varies over nothing.
    """
    return {
        axis
        for axis in axes
        if axis in uneven or not _jax.varying(jax.typeof(lax.axis_index(axis)))
    }


def hoisted_casts(graph: Graph, env: Env) -> Env:
    """Evaluates, before the loop, the step's casts of loop-invariant values to "varying".

    Inside a `shard_map`, JAX casts a value that the devices share before combining it with one that
    differs between them. The transpose of that cast is a `psum`, which must not land inside the
    loop. `env` holds the inputs of `graph` that are the same at every step. The result maps the
    output of each cast that can carry a derivative to its value.
    """
    invariant = {*env, *graph.consts}
    differentiable = graph.dependents(v for v in env if _jax.is_inexact(aval_of(v)))
    casts = []
    for eqn in graph.eqns:
        # Calls are not hoisted. A user's derivative rule, taken out of the loop, would see the sum
        # of all the steps' cotangents, and not each step's own.
        if (is_movable(eqn) or ops.is_cast_to_varying(eqn)) and invariant.issuperset(
            vars_in(eqn.invars)
        ):
            invariant.update(eqn.outvars)
            if ops.is_cast_to_varying(eqn):
                casts += [var for var in eqn.outvars if var in differentiable]
    return dict(zip(casts, graph.compute(dict(env), casts)))


def replicated_axes(graph: Graph, env: Env, uneven: frozenset) -> set:
    """Returns the `uneven` axes over which a gradient would still be summed inside the loop.

    `env` holds the step's loop-invariant values, including the `hoisted_casts`. If the step uses
    one that does not vary over an axis, the transposed step sums its cotangent over that axis, and
    that sum is a collective.
    """
    used = graph.needed(graph.outvars, env)[1]
    inputs = [var for var in env if var in used and _jax.is_inexact(aval_of(var))]
    types = (aval_of(var).manual_axis_type for var in inputs)
    # The cotangent of a `reduced` input is left unsummed.
    return {axis for t in types for axis in uneven - t.varying - t.reduced - t.unreduced}


def anywhere(flag: Flag, axes: Sequence[Hashable]) -> Flag:
    """Whether `flag` is set in any member along the named `axes`."""
    return lax.pmax(flag.astype(jnp.int32), tuple(axes)) > 0
