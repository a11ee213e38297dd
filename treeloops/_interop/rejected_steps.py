"""Keeps a step that Diffrax's controller rejects out of every derivative.

Diffrax discards a rejected step with `jnp.where`. The step then gets a zero cotangent, but zero
times a slope of NaN is NaN, and an implicit solver's linear solve raises on such a slope.

The *trial* is the solver's step, together with the test that accepts or rejects it. This module
takes the body of Diffrax's loop, and gives its trial a `custom_jvp`. The rule linearises the trial,
and applies the linear map only if the step is accepted. The values that the linear map needs, its
*residuals*, come from a trial of the same kind, so derivatives of every order are covered.

Under `vmap` the map is applied if any *lane*, or element of the batch, accepts its step. A lane
that rejects its step borrows the residuals of an accepting lane, and discards the result.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from .. import _jax
from .._analysis.residuals import cut
from .._arguments.trees import Skeleton, split_arrays
from .._frontend.across import across_lanes
from .._ir.rows import select, to_front
from .._jax import Array, Atom, Axis, Constant, Dim, Eqn, Var, ad, batching, types_of
from .._jax.graph import Env, Graph, is_in, operands, trace, vars_in
from .._jax.refs import trace_purely
from .._jax.source import scopes
from .diffrax_solver import TRIAL_SCOPE

# `borrowed_p.bind(accepted, x)` is `x`. Under `vmap`, a lane that is not `accepted` gets the `x` of
# one that is.
_borrowed_p = _jax.new_primitive("borrowed")


def _borrowed_batch(axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple:
    accepted, x = args
    if dims[0] is not None and dims[1] is not None and axis.size != 0:
        x = to_front(axis, x, dims[1], args)
        x, dims = select(accepted, x, jnp.broadcast_to(x[jnp.argmax(accepted)], x.shape)), (0, 0)
    # A `vmap` that is further out has to serve the lanes of this one if none of them accepts.
    return _borrowed_p.bind(jnp.any(accepted), x), dims[1]


_borrowed_p.def_abstract_eval(lambda _, x: x)
_jax.lower_with(_borrowed_p, lambda _, x: x)
# The result of a lane that borrows is discarded, so its tangent need not be borrowed too.
ad.primitive_jvps[_borrowed_p] = lambda primals, dots: (_borrowed_p.bind(*primals), dots[1])
batching.fancy_primitive_batchers[_borrowed_p] = _borrowed_batch


def _linearised(
    trial: Callable[..., list[Array]], primals: Sequence[Array], dots: Mapping[int, Array]
) -> tuple[Graph, list[Constant]]:
    """Traces the `jvp` of `trial`, in a form in which no equation has results of both kinds.

    The graph takes the primals and then `dots`, which maps positions to tangents. It returns the
    results of `trial`, and then the tangents of the inexact results.
    """

    def jvp(*args: Array) -> list[Array]:
        def partial(*xs: Array) -> tuple[list[Array], list[Array]]:
            given = dict(zip(dots, xs))
            outs = trial(*(given.get(i, x) for i, x in enumerate(args[: len(primals)])))
            return list(filter(_jax.is_inexact, outs)), outs

        _, linear_map, outs = jax.linearize(partial, *(args[i] for i in dots), has_aux=True)
        return [*outs, *linear_map(*args[len(primals) :])]

    return trace(jvp, types_of([*primals, *dots.values()]))


def _trial_jvp(
    trial: Callable[..., list[Array]],
    num_outs: int,
    moving: Sequence[bool],
    primals: Sequence[Array],
    tangents: Sequence[Any],
) -> tuple[list[Array], list[Any]]:
    """Returns the results of `trial`, and tangents that are zero unless its first result is true.

    `moving` says which arguments change from step to step.
    """
    dots = {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}
    graph, consts = _linearised(trial, primals, dots)
    env: Env = dict(zip(graph.invars, [*primals, *dots.values(), *consts]))
    late_ins, carried = graph.invars[len(primals) :][: len(dots)], compress(graph.invars, moving)
    early_outs, all_dots = graph.outvars[:num_outs], graph.outvars[num_outs:]
    late_outs = [atom for atom in all_dots if not graph.is_zero(atom)]
    fixed = set(graph.invars).difference(late_ins, carried)
    outs = {"early_outs": early_outs, "late_outs": late_outs}
    residuals, hoisted = cut(graph, **outs, late_ins=late_ins, fixed=fixed, given=(), effects=False)

    def early(*args: Array) -> list[Array]:
        late = graph.dependents(late_ins)
        is_late = lambda eqn: not late.isdisjoint(vars_in(eqn.invars))
        skip: Any = lambda eqn, _: [None] * len(eqn.outvars) if is_late(eqn) else None
        given = env | dict(zip(graph.invars, args))
        return graph.compute(given, [*early_outs, *residuals, *hoisted], skip, effects=True)

    known, consts = trace(early, types_of(primals))
    changing = known.dependents(compress(known.invars, moving))
    values = _with_trial(known, [*primals, *consts], changing, changing, known.outvars[0])
    accepted, stored = values[0], iter(values[num_outs:])
    env.update((var, _borrowed_p.bind(accepted, next(stored))) for var in residuals)
    env.update(zip(hoisted, stored))

    zeros = lambda: list(map(_jax.zeros, _jax.avals_of(late_outs)))
    # Without the checkpoint, JAX would store all that the branch computes from the residuals.
    apply = jax.checkpoint(lambda: graph.compute(dict(env), late_outs), prevent_cse=False)
    results = lax.cond(across_lanes(accepted), apply, zeros)
    results, inexact = map(functools.partial(select, accepted), results, zeros()), iter(all_dots)
    return values[:num_outs], [
        next(results)
        if _jax.is_inexact(x) and not graph.is_zero(next(inexact))
        else SymbolicZero(jax.typeof(x).to_tangent_aval())
        for x in values[:num_outs]
    ]


def _with_trial(
    graph: Graph,
    args: Sequence[Constant],
    inside: Collection[Var],
    changing: Collection[Var],
    accepted: Atom,
) -> list[Array]:
    """Evaluates `graph`, with the equations that make the values `inside` as one trial.

    `changing` are the values that depend on the carry, and `accepted` is the flag of the trial.
    """
    is_inside = lambda eqn: any(var in inside for var in eqn.outvars)
    eqns, others = list(filter(is_inside, graph.eqns)), (x for x in graph.eqns if not is_inside(x))
    made = {var for eqn in eqns for var in eqn.outvars}
    read = lambda eqns: vars_in(atom for eqn in eqns for atom in eqn.invars)
    inputs = [var for var in dict.fromkeys(read(eqns)) if var not in made]
    wanted = dict.fromkeys([*vars_in([accepted, *graph.outvars]), *read(others)])
    outputs = [var for var in wanted if var in made]

    def trial(*xs: Array) -> list[Array]:
        env: Env = dict(zip(inputs, xs))
        for eqn in eqns:
            env.update(zip(eqn.outvars, _jax.rebind(eqn, operands(eqn, env))))
        return [env[var] for var in outputs]

    env: Env = dict(zip(graph.invars, args, strict=True))
    if is_in(accepted, made):
        guarded, moving = jax.custom_jvp(trial), [var in changing for var in inputs]
        rule = functools.partial(_trial_jvp, trial, len(outputs), moving)
        guarded.defjvp(rule, symbolic_zeros=True)
        env.update(zip(outputs, guarded(*graph.compute(env, inputs))))
    else:
        made = set()

    def once(eqn: Eqn, env: Env) -> list | None:
        """Keeps an equation with an effect from running again."""
        has_run = any(var in made or var in env for var in eqn.outvars)
        return [env.get(var) for var in eqn.outvars] if has_run else None

    return graph.compute(env, graph.outvars, once, effects=True)


def without_rejected_steps(body: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Returns the `body` of Diffrax's loop, with no derivative through a rejected step."""

    def step(state: Any) -> Any:
        arrays, skeleton = split_arrays(state)
        skeletons: list[Skeleton] = []

        def flat(*xs: Array) -> list[Array]:
            new = body(old := skeleton.fill(xs))
            outs, new_skeleton = split_arrays(new)
            skeletons.append(new_skeleton)
            return [new.num_accepted_steps > old.num_accepted_steps, *outs]

        graph, consts = trace_purely(flat, types_of(arrays))
        changing, accepted = graph.dependents(graph.invars[: len(arrays)]), graph.outvars[0]
        solver = changing & {x for e in graph.eqns if TRIAL_SCOPE in scopes(e) for x in e.outvars}
        inside = solver | (graph.dependents(solver) & graph.needed([accepted])[1])
        outs = _with_trial(graph, [*arrays, *consts], inside, changing, accepted)
        return skeletons[0].fill(outs[1:])

    return step
