"""Transposition: each linear variable becomes a cotangent that runs the other way.

The input is the linear part of a derivative, and the cotangents of its results. The rule binds one
loop that has the same *known* variables, those which depend on no linear operand, and a cotangent
in place of each linear variable. That loop's results are the cotangents of the operands.

Here `y` stands for *backward* variables, which run from the last step to the first. A linear
forward variable becomes a backward one, and a linear backward variable becomes a forward one. The
input has backward variables only in reverse mode over reverse mode. The cotangent of a linear
constant is a backward variable that only accumulates.
"""

import functools
from collections.abc import Collection, Sequence
from typing import cast

import jax.numpy as jnp

from .. import _jax
from .._analysis.liveness import reach
from .._analysis.opaque import is_transposed_rule
from .._arguments.checks import MAX_COUNT
from .._batching.mixing import checked_for_mixing
from .._engine.forward import longest
from .._engine.store import Store
from .._in_place.threaded_reads import thread_reads
from .._ir.primitive import bind
from .._ir.program import AgreeingPass, Derived, Program, Variant
from .._ir.signature import Operands
from .._ir.variables import Flow, Kind, LoopVar, Role
from .._jax import Array, Aval, MaybeLinear, Tangent, ad, types_of
from .._jax.graph import Env, anywhere_in, is_plain, trace
from .._rewrites.effects import without_effects
from .._rewrites.prune import pruned
from .._rewrites.separate import separate
from .rule_marks import with_rules_marked


def _cotangent_type(program: Program, i: int) -> Aval:
    """Returns the type in which the loop carries the cotangent of variable `i`."""
    aval = program.avals[i].to_ct_aval()
    if program.variables[i].fixed and jnp.finfo(aval.dtype).bits < 32:
        # A constant's cotangent is a sum over all steps, and such a sum stalls in low precision: in
        # bfloat16, at 256 equal terms.
        return aval.update(dtype=jnp.dtype(jnp.float32))
    return aval


def _pull_back(
    program: Program, env: Env, linear: Collection[int], cotangents: dict[int, Array]
) -> dict[int, Array]:
    """Transposes one step, and returns the cotangent of each variable in `linear` before the step.

    `env` holds the step's known values. `cotangents` holds the cotangents after the step, by
    variable, and leaves out those that are zero.
    """
    graph = program.step
    inputs = program.ins(linear)
    # The transposed reads of a large array then add to one cotangent in place.
    rule = thread_reads(graph, graph.dependents(inputs))

    def step(*args: Array) -> list[Array]:
        inner = {**env, **dict(zip(inputs, args))}
        graph.compute(inner, [program.outs[i] for i in cotangents], rule)
        # The rule may have replaced a table in `inner` after it was computed, so the results are
        # looked up again.
        return graph.compute(inner, [program.outs[i] for i in cotangents])

    primals = [
        _jax.zeros(program.avals[i].update(dtype=_cotangent_type(program, i).dtype)) for i in linear
    ]
    pulled = _jax.transposed(step, primals, list(cotangents.values()))
    return dict(zip(linear, pulled))


def _transposed(
    program: Variant, linear: list[int], nonzero: frozenset[int]
) -> tuple[Derived, set[int]]:
    """Transposes the step once, assuming that only the variables `nonzero` have cotangents.

    Returns:
        The new program with the values of its new constants, and the linear variables to which a
        step may give a nonzero cotangent. The program's variables are the known ones, the
        cotangents of `linear` and the constants, in that order.
    """
    graph = program.step
    known = sorted(set(range(len(program.variables))).difference(linear))
    linear_vars = graph.dependents(program.ins(linear))
    known_y = [i for i in known if program.variables[i].backward]
    from_known_y = graph.dependents(program.ins(known_y))
    linear_y = [i for i in linear if program.variables[i].backward]

    def step(values: list[Array]) -> list[Array]:
        env = dict(zip(program.ins(known), values))
        known_vars = [var for var in graph.producer if var not in linear_vars]
        # The values that depend on the known `y` are left until later, so that the first
        # `_pull_back` computes its own from zeros.
        graph.compute(env, [var for var in known_vars if var not in from_known_y])
        cotangents = dict(zip(linear, values[len(known) :]))
        seeds = {i: cotangents[i] for i in linear if i in nonzero}
        forward = {}
        if seeds.keys() & linear_y:
            # The cotangents of `linear_y` run forward, where the known `y` is not available. Their
            # update does not depend on it: either the step is linear in all of `y`, or
            # `_with_known_y` has run. So zeros can stand for the known `y`.
            blank = {graph.invars[i]: _jax.zeros(program.avals[i]) for i in known_y}
            seeds_y = {i: x for i, x in seeds.items() if program.variables[i].backward}
            forward = _pull_back(program, {**env, **blank}, linear, seeds_y)
        outs = graph.compute(env, [*(program.outs[i] for i in known), *known_vars])
        if len(linear) > len(linear_y):
            # The other cotangents run backward, and so may depend on every variable.
            pulled = _pull_back(program, env, linear, seeds)
            cotangents.update((i, pulled[i]) for i in linear if not program.variables[i].backward)
        cotangents.update((i, forward[i]) for i in linear_y if forward)
        return [*outs[: len(known)], *cotangents.values()]

    variables = [program.variables[i] for i in known]
    variables += [program.variables[i].transposed() for i in linear]
    avals = [program.avals[i] for i in known]
    avals += [_cotangent_type(program, i) for i in linear]
    restores = program.restores and program.restores.following(known)
    new, consts = program.retrace(
        step, variables, avals, outputs=(), saves=None, restores=restores, separated=False
    )
    cotangent_index = {i: j for j, i in enumerate(linear, len(known))}
    # A cotangent is reached if the step changes it to anything but the constant zero. The test is
    # not "depends on a cotangent", since a user's rule may return a nonzero cotangent that depends
    # on no other.
    outs = {
        i: new.outs[j] for i, j in cotangent_index.items() if new.outs[j] is not new.step.invars[j]
    }
    reached = {i for i, out in outs.items() if not new.step.is_zero(out)}
    return (new, consts), reached


def _with_cotangents(
    linear: list[int], program: Variant, nonzero: frozenset[int]
) -> tuple[Derived, frozenset[int]]:
    """Transposes the step for the cotangents `nonzero`, and for all that those reach.

    Returns the new program with the values of its new constants, and all the variables whose
    cotangents may be nonzero.
    """
    # A cotangent that starts as zero may be fed by another cotangent, a step later. Every cotangent
    # in `nonzero` has to be traced, and each round but the last adds to that finite set, so this
    # loop ends. `reach` adds at once what plain operations pass on, which saves traces.
    while True:
        derived, reached = _transposed(program, linear, nonzero)
        if reached <= nonzero:
            return derived, nonzero
        nonzero = frozenset(linear) & reach(program, nonzero | reached, is_plain, upstream=True)


def _nonlinear_in(program: Program, linear: list[int]) -> list[int]:
    """Returns the known backward variables that the cotangents of the linear ones depend on.

    There are none unless a user's rule is not linear in its cotangent, as when the rule clips it.
    """
    known = sorted(set(range(len(program.variables))).difference(linear))
    linear_y = [i for i in linear if program.variables[i].backward]
    if not (linear_y and any(anywhere_in(e, is_transposed_rule) for e in program.step.eqns)):
        return []

    def recurrence(*values: Array) -> list[Array]:
        env = dict(zip(program.ins(known), values))
        pulled = _pull_back(program, env, linear, dict(zip(linear_y, values[len(known) :])))
        return [pulled[i] for i in linear_y]

    avals = [program.avals[i] for i in known] + [_cotangent_type(program, i) for i in linear_y]
    graph = trace(recurrence, avals)[0]
    used = graph.needed(graph.outvars)[1]
    return [
        i for i, var in zip(known, graph.invars) if program.variables[i].backward and var in used
    ]


def _with_known_y(
    program: Program, given: Operands[Array], linear: list[int], needed: list[int]
) -> tuple[Program, Operands[Array]]:
    """Tapes the known backward variables `needed`, so that they can be read going forward.

    One extra loop runs those variables and stores their values at every step.

    Returns:
        A program whose step reads them from that tape, and its operands: `given`, and then the
        tape.
    """
    if program.max_steps is None or (
        isinstance(program.max_steps, int) and program.max_steps > MAX_COUNT
    ):
        raise ValueError(
            "Reverse mode over reverse mode, through a `custom_vjp` that is not linear in its "
            "cotangent, stores the cotangent of every step, so it needs a finite `max_steps`. "
            "Give one, or take the outer derivative in forward mode, as `jax.hessian` does."
        )
    n, axes = len(program.variables), _jax.varying(program.avals[program.count])
    blank = Store.allocate((program.avals[i] for i in needed), program.max_steps, axes).stacks
    avals, places = program.avals + types_of(blank), range(n, n + len(needed))

    def record(values: list[Array]) -> list[Array]:
        tape, slot = Store(values[n:], transformable=True), longest(values[program.count])
        written = tape.write(slot, [values[i] for i in needed])
        return program.apply(values[:n]) + written.stacks

    def play(values: list[Array]) -> list[Array]:
        tape, slot = Store(values[n:], transformable=True), longest(values[program.count])
        inputs = values[:n]
        for i, x in zip(needed, tape.read(slot)):
            inputs[i] = x
        return program.apply(inputs) + values[n:]

    written = [LoopVar(Kind.APPEND_ONLY, Flow.COTANGENT, Role.TAPE)] * len(needed)
    variant = program.without_variants("a tape holds the cotangents of every step")
    recording, consts = variant.retrace(record, [*program.variables, *written], avals)
    recording, kept = pruned(recording.returning(places), places)
    finals = bind(recording, given.extended(blank + consts).pick(kept)).spread(kept).finals

    read = [LoopVar(Kind.CONST, role=Role.TAPE)] * len(needed)
    playing, consts = variant.retrace(play, [*program.variables, *read], avals)
    return playing, given.extended([finals[i] for i in places] + consts)


def transpose_rule(
    cotangents: Sequence[Tangent], *args: MaybeLinear, program: Program, **_: object
) -> list[Array | None]:
    """Returns the cotangent of each linear operand, and `None` for each zero or other operand."""
    n = len(program.variables)
    undefined = [i for i, x in enumerate(args[:n]) if ad.is_undefined_primal(x)]
    # The cast is safe, since only the operands that are defined are read from here on.
    given = program.operands(cast(Sequence[Array], args))
    finals = program.results(cotangents).finals
    program, linear = separate(without_effects(program), undefined)
    linear = sorted(linear)
    if program.restores and (stored := given.checkpoints):
        # A checkpoint of a linear variable has no value here. Checkpoints only spare a forward
        # pass, so those are dropped and get no cotangent.
        undefined_stacks = [
            i for i, stack in stored.stacks.items() if ad.is_undefined_primal(stack)
        ]
        program = program.replace(restores=program.restores.without(undefined_stacks))

    # Only the cotangents that can be nonzero are traced, since zero times infinity is NaN.
    seeds = {i: x for i in linear if not isinstance(x := finals.get(i), ad.Zero | None)}
    if not seeds:
        return [None] * len(args)
    program = with_rules_marked(program, linear)
    if needed := _nonlinear_in(program, linear):
        program, given = _with_known_y(program, given, linear, needed)
    # A constant's cotangent is a running sum, which each step has to pass on.
    sums = (i for i in linear if program.variables[i].fixed)
    transpose = AgreeingPass(functools.partial(_with_cotangents, linear), [*seeds, *sums])
    new, consts = program.transform("its derivative", transpose, differentiates=True)
    new, nonzero = checked_for_mixing(new, program), transpose.found
    known = sorted(set(range(len(program.variables))).difference(linear))
    cotangent_index = {i: j for j, i in enumerate(linear, len(known))}
    starts = [
        _jax.conform(seeds[i], new.avals[j]) if i in seeds else _jax.zeros(new.avals[j])
        for i, j in cotangent_index.items()
    ]
    operands = given.pick(known).extended(starts + consts)

    wanted = {i: cotangent_index[i] for i in undefined if i in nonzero}
    new, kept = pruned(new.returning(wanted.values()), wanted.values())
    results = bind(new, operands.pick(kept)).spread(kept).finals
    outs: list[Array | None] = [None] * len(args)
    for i, j in wanted.items():
        outs[i] = _jax.conform(results[j], program.avals[i].to_ct_aval())
    return outs
