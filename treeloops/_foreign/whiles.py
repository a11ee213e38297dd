"""Runs a `while` equation on the loop of treeloops.

A `while` that `vmap` has already batched has a condition with one flag for each *lane*, or element
of the batch. JAX runs its body on all lanes until the last has finished, and discards the results
of the finished ones. A discarded result still sends back zero times its slope, which is NaN if the
body is undefined there. So a finished lane is given inputs on which the body is known to work.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from .._frontend.errors.failures import raise_failures
from .._frontend.loop import LoopResult, Settings
from .._ir.errors import Error, Failure
from .._ir.rows import select
from .._jax import Array, Constant, Eqn, Flag, ops
from .._jax.axes import input_axes
from .._jax.graph import Graph, anywhere_in
from .._jax.source import came_from_collective, is_unvmap_of_users
from .options import Options, as_arrays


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


def _with_donor(active: Flag, x: Array, axes: Sequence[int]) -> Array:
    """Returns `x`, with a copy of the first active lane in each lane that is not `active`.

    `axes` are the lane axes of `x`. The copies have no derivative.
    """
    front = range(active.ndim)
    lanes = jnp.moveaxis(x, axes, front)
    donor = lax.stop_gradient(lanes)[jnp.unravel_index(jnp.argmax(active), active.shape)]
    return jnp.moveaxis(select(active, lanes, jnp.broadcast_to(donor, lanes.shape)), front, axes)


def _run_batched(
    holds: Callable[[list[Array]], Flag],
    body: Graph,
    consts: list[Constant],
    init: list[Array],
    mixes: bool,
    run: Callable[..., LoopResult],
) -> LoopResult:
    """Runs a loop whose condition `holds` has a flag for each lane.

    A finished lane repeats its own last step. A lane that takes no step at all repeats the first
    step of another lane, with the constants of that lane. If the lanes may mix, the others could
    see such inputs, so a finished lane is then given its final carry, as in JAX.
    """
    active, inputs = holds(init), None
    if not mixes and active.size:
        lane_axes = range(active.ndim)
        inputs = [lax.stop_gradient(_with_donor(active, x, lane_axes)) for x in init]
        consts = [
            x if None in axes else _with_donor(active, x, axes)
            for x, *axes in zip(consts, *(input_axes(body, axis) for axis in lane_axes))
        ]

    def step(old: _Lanes, _: object) -> tuple[_Lanes, None]:
        if_active = functools.partial(select, old.active)
        given = old.carry if old.inputs is None else list(map(if_active, old.carry, old.inputs))
        carry = list(map(if_active, as_arrays(body(*consts, *given)), old.carry))
        return _Lanes(holds(carry), carry, old.inputs and lax.stop_gradient(given)), None

    result = run(lambda lanes: jnp.any(lanes.active), step, _Lanes(active, init, inputs))
    return result.replace(carry=result.carry.carry)


def run_while(eqn: Eqn, args: list[Constant], place: str, options: Options) -> list[Array]:
    """Returns the results of the `while` equation `eqn`, which is at `place` in the source."""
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
        result = _run_batched(holds, body, consts, init, anywhere_in(eqn, _may_mix_lanes), run)
    else:
        result = run(holds, lambda carry, _: (body(*consts, *carry), None), init)
    if options.max_steps is None:
        return result.carry
    error = Error(
        f"The `while_loop` at {place} reached `max_steps={options.max_steps}` while its condition "
        "still held. Give `rewrite_loops` a larger `max_steps`, or `None`."
    )
    return raise_failures(result.carry, [Failure(result.max_steps_reached, error)], init)
