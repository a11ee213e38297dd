"""Keeps a small value that `jnp.where` discards from sending NaN back through a gradient.

Line searches and step size controllers compute several candidates, such as `1 / x` and `sqrt(x)`,
and choose one by a scalar flag. A discarded candidate gets a zero cotangent, but zero times an
infinite slope is NaN. `without_discarded` takes the graph of a step, and returns a rule that
computes such a candidate again once its flag is known, from inputs that have a derivative only if
the candidate is chosen. XLA merges the two computations, since their values are the same.

Only operations on a few numbers are treated so. Under `vmap`, a flag differs between the elements
of the batch, and each would need its own copy of the cotangent of any array that the flag masks.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._jax import Array, Eqn, Flag, Var, aval_of, avals_of, ops
from .._jax.calls import branches, reopen
from .._jax.graph import Env, Graph, Rule, anywhere_in, is_in, is_movable, operands, vars_in
from .._memory.cost_model import DISCARDED_BYTES
from .._memory.sizes import num_bytes


class _Choice(NamedTuple):
    """One side of a `select`, which is named by its result. `side` counts from 0."""

    result: Var
    side: int


def _is_choice(eqn: Eqn) -> bool:
    flag = aval_of(eqn.invars[0]) if ops.is_select(eqn) else None
    return flag is not None and flag.dtype == bool and not flag.shape


def _owners(graph: Graph) -> dict[Var, _Choice]:
    """Maps each small value whose derivative matters only to one side of a choice, to that side."""
    uses: dict[Var, set[_Choice | None]] = {var: {None} for var in vars_in(graph.outvars)}
    owners = {}
    for eqn in reversed(graph.eqns):
        if ops.is_flat(eqn) or not any(map(_jax.is_inexact, avals_of(eqn.outvars))):
            continue
        owner, sides = None, {use for var in eqn.outvars for use in uses.get(var, ())}
        sizes = (num_bytes([aval]) for aval in avals_of([*eqn.invars, *eqn.outvars]))
        # A cast between a `shard_map`'s types may have been hoisted, and must stay out of the loop.
        is_free = is_movable(eqn) and not (ops.is_ours(eqn) or ops.is_cast_to_varying(eqn))
        if len(sides) == 1 and is_free and max(sizes) <= DISCARDED_BYTES:
            (owner,) = sides
        if owner is not None:
            owners.update(dict.fromkeys(eqn.outvars, owner))
        for i, atom in enumerate(eqn.invars):
            if isinstance(atom, Var):
                use = _Choice(eqn.outvars[0], i - 1) if _is_choice(eqn) else owner
                uses.setdefault(atom, set()).add(use)
    return owners


def _candidates(graph: Graph) -> tuple[dict[Var, list[Eqn]], dict[Var, _Choice]]:
    """Finds the equations whose results a singular operation may make infinite or NaN.

    Returns those that a choice may discard, by the result of the outermost such choice, and the
    `_owners` of the graph.
    """
    owners = _owners(graph) if any(map(ops.is_singular, graph.eqns)) else {}

    @functools.cache
    def outermost(var: Var) -> Var:
        return outermost(owners[var].result) if var in owners else var

    suspect: set[Var] = set()
    candidates: dict[Var, list[Eqn]] = {}
    for eqn in (eqn for eqn in graph.eqns if eqn.outvars and eqn.outvars[0] in owners):
        if ops.is_singular(eqn) or any(is_in(atom, suspect) for atom in eqn.invars):
            suspect.update(eqn.outvars)
            candidates.setdefault(outermost(eqn.outvars[0]), []).append(eqn)
    return candidates, owners


def _hides_candidates(eqn: Eqn) -> bool:
    """Whether `eqn` is a `cond` in which, at any depth, a choice may discard a singular value."""
    graphs = branches(eqn) if ops.is_cond(eqn) and anywhere_in(eqn, ops.is_singular) else ()
    return any(_candidates(x)[0] or any(map(_hides_candidates, x.eqns)) for x in graphs)


def without_discarded(graph: Graph) -> Rule:
    """Returns a rule that evaluates the choices of `graph`, as the module's docstring describes."""
    candidates, owners = _candidates(graph)

    def rule(root: Eqn, env: Env) -> Sequence[Array] | None:
        if _hides_candidates(root):
            branch = lambda inner, xs: (inner(*xs, rule=without_discarded(inner)), None)
            return reopen(root, operands(root, env), branch)[0]
        if not (root.outvars and root.outvars[0] in candidates):
            return None

        @functools.cache
        def is_chosen(choice: _Choice) -> Flag:
            flag = operands(graph.producer[choice.result], env)[0]
            flag = jnp.asarray(flag) if choice.side else jnp.logical_not(flag)
            return flag & is_chosen(owners[choice.result]) if choice.result in owners else flag

        def masked(flag: Flag, x: Array) -> Array:
            # A value that the devices of a `shard_map` share cannot take a flag that they do not.
            is_alike = _jax.varying(jax.typeof(flag)) <= _jax.varying(jax.typeof(x))
            if not (_jax.is_traced(x) and _jax.is_inexact(x) and is_alike):
                return x
            return _jax.conform(jnp.where(flag, x, lax.stop_gradient(x)), jax.typeof(x))

        again: Env = {}
        for eqn in candidates[root.outvars[0]]:
            flag = is_chosen(owners[eqn.outvars[0]])
            args = [
                again[atom] if is_in(atom, again) else masked(flag, x)
                for atom, x in zip(eqn.invars, operands(eqn, env))
            ]
            again.update(zip(eqn.outvars, _jax.rebind(eqn, args)))
        pairs = zip(root.invars, operands(root, env))
        return _jax.rebind(root, [again[atom] if is_in(atom, again) else x for atom, x in pairs])

    return rule
