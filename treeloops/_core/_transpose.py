"""Transposition: each linear leaf becomes a cotangent that runs the other way."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .. import _jax
from .._graph import Env, is_in
from .._jax import Value, ad
from ._effects import quiet
from ._program import Kind, Leaf, Program, launch
from ._split import separate
from ._tables import thread_reads


def _cotangent_type(program: Program, i: int) -> Any:
    aval = program.avals[i].to_ct_aval()
    if program.leaves[i].fixed and jnp.finfo(aval.dtype).bits < 32:
        # A sum over many steps stalls in low precision: in bfloat16, at 256.
        return aval.update(dtype=jnp.dtype(jnp.float32))
    return aval


def _pull_back(
    program: Program, env: Env, linear: Collection[int], cotangents: dict[int, Value]
) -> dict[int, Value]:
    """Transposes one step, given its other inputs and the nonzero output cotangents."""
    graph = program.step
    inputs = program.ins(linear)
    rule = thread_reads(graph, graph.dependents(inputs))

    def step(*args: Value) -> list[Value]:
        inner = {**env, **dict(zip(inputs, args))}
        graph.compute(inner, [program.outs[i] for i in cotangents], rule)
        # Read again, since the rule may have rebound a table after it was computed.
        return graph.compute(inner, [program.outs[i] for i in cotangents])

    primals = [
        _jax.zeros(program.avals[i].update(dtype=_cotangent_type(program, i).dtype)) for i in linear
    ]
    pulled = jax.linear_transpose(step, *primals)(list(cotangents.values()))
    return dict(zip(linear, pulled))


def _transposed(
    program: Program, linear: list[int], nonzero: set[int]
) -> tuple[Program, list[Value], set[int]]:
    """The known leaves and then the cotangents of `linear`; and which those reach."""
    graph = program.step
    known = [i for i in range(len(program.leaves)) if i not in linear]
    late = graph.dependents(program.ins(linear))
    known_y = [i for i in known if program.leaves[i].backward]
    from_y = graph.dependents(program.ins(known_y))
    linear_y = [i for i in linear if program.leaves[i].backward]

    def step(values: list[Value]) -> list[Value]:
        env = dict(zip(program.ins(known), values))
        early = [var for var in graph.producer if var not in late]
        graph.compute(env, [var for var in early if var not in from_y])
        cotangents = dict(zip(linear, values[len(known) :]))
        seeds = {i: cotangents[i] for i in linear if i in nonzero}
        forward = {}
        if seeds.keys() & linear_y:
            # The step is jointly linear in all of `y`, so how these move does not depend
            # on the known part of it, which is not available going forward.
            blank = {graph.invars[i]: _jax.zeros(program.avals[i]) for i in known_y}
            seeds_y = {i: x for i, x in seeds.items() if i in linear_y}
            forward = _pull_back(program, {**env, **blank}, linear, seeds_y)
        outs = graph.compute(env, [*(program.outs[i] for i in known), *early])
        if len(linear) > len(linear_y):
            pulled = _pull_back(program, env, linear, seeds)
            cotangents.update((i, pulled[i]) for i in linear if i not in linear_y)
        cotangents.update((i, forward[i]) for i in linear_y if forward)
        return [*outs[: len(known)], *cotangents.values()]

    leaves = [program.leaves[i].but(wanted=False, saved=False) for i in known]
    for i in linear:
        leaf = program.leaves[i]
        leaves.append(Leaf(leaf.kind, backward=not leaf.backward, tangent=True))
    avals = [program.avals[i] for i in known]
    avals += [_cotangent_type(program, i) for i in linear]
    new, consts = program.retrace(step, leaves, avals)
    place = {i: j for j, i in enumerate(linear, len(known))}
    flowing = new.step.dependents(new.ins(place[i] for i in nonzero))
    reached = {i for i in linear if is_in(new.outs[place[i]], flowing)}
    return new.but(saving=False, separated=False), consts, reached


def transpose_rule(cotangents: Sequence, *args: Any, program: Program, **_: Any) -> list:
    given = program.operands(args)
    seeds = program.results(cotangents).values
    undefined = [i for i, x in enumerate(given.values) if ad.is_undefined_primal(x)]
    program, linear = separate(quiet(program), undefined)
    linear = sorted(linear)
    if any(map(ad.is_undefined_primal, given.flat()[len(given.values) :])):
        program = program.without_hints()

    # Only cotangents that can be nonzero are traced: zero times infinity is NaN.
    seeded = {i for i in linear if seeds[i] is not None and not _jax.is_zero(seeds[i])}
    if not seeded:
        return [None] * len(args)
    nonzero = seeded | {i for i in linear if program.leaves[i].fixed}
    while True:
        new, consts, reached = _transposed(program, linear, nonzero)
        if reached <= nonzero:
            break
        nonzero |= reached

    known = [i for i in range(len(program.leaves)) if i not in linear]
    values, stacks, schedule = given.pick(known)
    place = {i: j for j, i in enumerate(linear, len(known))}
    for i in linear:
        aval = new.avals[place[i]]
        values.append(_jax.conform(seeds[i], aval) if i in seeded else _jax.zeros(aval))
    values += consts
    stacks += [None] * (len(values) - len(stacks))

    wanted = [i for i in undefined if i in nonzero]
    new = new.marking(wanted=[place[i] for i in wanted])
    new, indices = new.keep(place[i] for i in wanted)
    if any(
        x.tangent and x.kind is not Kind.CONST and not (x.backward or x.hinted) for x in new.leaves
    ):
        new = new.without_hints()
    results = launch(new, [values[i] for i in indices], [stacks[i] for i in indices], schedule)
    outs: list[Any] = [None] * len(args)
    for i in wanted:
        result = results.values[indices.index(place[i])]
        outs[i] = _jax.conform(result, program.avals[i].to_ct_aval())
    return outs
