"""Runs a `while` equation on the loop of treeloops.

A `while` that `vmap` has already batched has a condition with one flag for each *lane*, or element
of the batch. JAX runs its body on all lanes until the last has finished, and discards the results
of the finished ones. A discarded result still sends back zero times its slope, which is NaN if the
body is undefined there. So a finished lane is given inputs on which the body is known to work.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._frontend.errors.failures import raise_failures
from .._frontend.loop import LoopResult, Settings
from .._ir.errors import Error, Failure
from .._ir.rows import any_sharding, select
from .._jax import Array, Constant, Eqn, Flag, ops
from .._jax.axes import Axes, input_axes, mixes_lanes
from .._jax.graph import Graph, anywhere_in
from .._jax.source import came_from_collective, is_unvmap_of_users
from .options import Options, as_arrays
from .skipping import is_harmless


class _Lanes(NamedTuple):
    """The carry of a batched `while`."""

    active: Flag
    carry: list[Array]
    # What the body was last given in each lane, without a derivative. `None` if lanes may mix.
    inputs: list[Array] | None


def _may_mix_lanes(eqn: Eqn) -> bool:
    """Whether the result of a batched equation in one lane may depend on the other lanes."""
    is_users_unvmap = ops.is_unvmap(eqn) and is_unvmap_of_users(eqn)
    return is_users_unvmap or ops.draws_for_the_batch(eqn) or came_from_collective(eqn)


def _with_donor(active: Flag, x: Constant, axes: Axes) -> Constant:
    """Returns `x`, with a copy of the first active lane in each lane that is not `active`.

    `axes` has the axis of `x` for each axis of `active`, or `None`. The copies have no derivative.
    """
    known = [axis for axis in axes if axis is not None]
    if not known or _jax.is_ref(x):
        return x

    def replaced(active: Flag, x: Array) -> Array:
        active = jnp.any(active, [i for i, axis in enumerate(axes) if axis is None])
        lanes = jnp.moveaxis(x, known, range(len(known)))
        donor = lax.stop_gradient(lanes)[jnp.unravel_index(jnp.argmax(active), active.shape)]
        lanes = select(active, lanes, jnp.broadcast_to(donor, lanes.shape))
        return jnp.moveaxis(lanes, range(len(known)), known)

    # A constant that the devices of a `shard_map` share has to stay shared.
    is_alike = _jax.varying(jax.typeof(active)) <= _jax.varying(jax.typeof(x))
    return any_sharding(replaced, jax.typeof(x), active, jnp.asarray(x)) if is_alike else x


def _stand_ins(
    eqn: Eqn, active: Flag, consts: list[Constant], init: list[Array]
) -> tuple[list[Constant], list[Array] | None]:
    """Returns the constants and the carry to give the body in the lanes that take no step.

    Those are another lane's. The carry is `None` if the lanes may mix, and so must keep their own.
    """
    body, lane_axes = Graph(ops.While.of(eqn).body_jaxpr), range(active.ndim)
    found = [input_axes(body, [axis] * len(init))[: len(consts)] for axis in lane_axes]
    seen_to_mix = (mixes_lanes(body, [*found[axis], *[axis] * len(init)]) for axis in lane_axes)
    if not active.size or anywhere_in(eqn, _may_mix_lanes) or any(seen_to_mix):
        return consts, None
    # A constant may have a lane axis that was not found. One lane's carry with another's constants
    # could then keep an inner loop from ending, or fail a check.
    is_sure = all(
        axis is not None or size not in jax.typeof(x).shape
        for size, axes in zip(active.shape, found)
        for x, axis in zip(consts, axes)
    )
    if not ((is_sure and active.ndim == 1) or is_harmless(body.eqns)):
        return consts, lax.stop_gradient(init)
    carry = [lax.stop_gradient(_with_donor(active, x, lane_axes)) for x in init]
    return [_with_donor(active, x, axes) for x, *axes in zip(consts, *found)], carry


def _run_batched(
    original: Eqn,
    holds: Callable[[list[Array]], Flag],
    body: Graph,
    consts: list[Constant],
    init: list[Array],
    run: Callable[..., LoopResult],
) -> LoopResult:
    """Runs a loop whose condition `holds` has a flag for each lane.

    A finished lane repeats its own last step. If the lanes may mix, the others could see that, so a
    finished lane is then given its final carry, as in JAX.
    """
    active = holds(init)
    consts, inputs = _stand_ins(original, active, consts, init)

    def step(old: _Lanes, _: object) -> tuple[_Lanes, None]:
        if_active = functools.partial(select, old.active)
        given = old.carry if old.inputs is None else list(map(if_active, old.carry, old.inputs))
        carry = list(map(if_active, as_arrays(body(*consts, *given)), old.carry))
        return _Lanes(holds(carry), carry, old.inputs and lax.stop_gradient(given)), None

    result = run(lambda lanes: jnp.any(lanes.active), step, _Lanes(active, init, inputs))
    return result.replace(carry=result.carry.carry)


def run_while(
    eqn: Eqn, original: Eqn, args: list[Constant], place: str, options: Options
) -> list[Array]:
    """Returns the results of the `while` equation `eqn`, which is at `place` in the source.

    `original` is the same equation, before the loops inside it were rewritten.
    """
    loop = ops.While.of(eqn)
    cond, body = Graph(loop.cond_jaxpr), Graph(loop.body_jaxpr)
    start = loop.cond_nconsts + loop.body_nconsts
    cond_consts, consts = args[: loop.cond_nconsts], args[loop.cond_nconsts : start]
    init, is_batched = as_arrays(args[start:]), bool(cond.out_avals[0].shape)

    def holds(carry: list[Array]) -> Flag:
        return jnp.asarray(cond(*cond_consts, *lax.stop_gradient(carry))[0])

    note = "The loop runs on treeloops."
    if is_batched:
        note += " It was batched first, so all lanes run until the last has finished."
    settings = Settings("lax.while_loop", options.max_steps, place=place, rewritten=note)
    run = functools.partial(options.run, settings=settings)
    if is_batched:
        result = _run_batched(original, holds, body, consts, init, run)
    else:
        result = run(holds, lambda carry, _: (body(*consts, *carry), None), init)
    if options.max_steps is None:
        return result.carry
    error = Error(
        f"The `while_loop` at {place} reached `max_steps={options.max_steps}` while its condition "
        "still held. Give `rewrite_loops` a larger `max_steps`, or `None`."
    )
    return raise_failures(result.carry, [Failure(result.max_steps_reached, error)], init)
