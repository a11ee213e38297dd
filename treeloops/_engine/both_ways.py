"""Running a program that has backward variables: any forward pass that it needs, then the sweep.

The input is a program with the first values of its variables, and any checkpoints that the *first
pass*, the run that gave the loop's value, stored. The output is the final value of each variable.
The *sweep* takes the backward variables from the last step to the first, and gets the state of each
step from the checkpoints.

Every replay starts from a state that the first pass stored, since on a chaotic body one bit of
difference grows into another path. If the first pass did not store all that the sweep needs, a
forward pass adds the rest, and restarts from each stored state in turn.
"""

from typing import NamedTuple, cast

import jax.numpy as jnp

from .._in_place.access_log import AccessLog
from .._ir.primitive import loop_p
from .._ir.program import Program
from .._ir.structure import Trips
from .._jax import Array, Index
from .._rewrites.prune import computing_only
from .backward import Sweep
from .backward_needs import BackwardNeeds
from .forward import run_plain
from .store import Saved
from .strategies.choose import checkpointing, sweep_back
from .strategies.revolve import Revolve
from .undo import with_undo_logs


class Prepared(NamedTuple):
    """What a sweep starts from."""

    # A value for each variable. Those that a forward pass had to compute are at their last step.
    finals: list[Array]
    # The checkpoints, or `None` if the sweep needs no state.
    saved: Saved | None
    # The overwritten rows of the large arrays that are left out of the checkpoints.
    undo_logs: list[AccessLog]


def before_sweep(
    needs: BackwardNeeds,
    values: list[Array],
    given: Saved | None,
    first: Index | None = None,
    whole_state: bool = False,
) -> Prepared:
    """Runs whatever forward pass the sweep needs, and returns what the sweep starts from.

    Args:
        needs: What the backward pass needs.
        values: The first value of each variable.
        given: The checkpoints of the first pass, if there are any.
        first: The step that `values` belong to, for a group of lanes that starts partway.
        whole_state: Whether a forward pass must also bring to its last step the state that the
            `given` checkpoints hold. Otherwise it runs only what they lack.
    """
    program, n = needs.program_as_given, len(values)
    if not needs.state or (needs.restores and given):
        # The sweep needs no further checkpoints. A plain forward pass supplies any final values
        # that are wanted, and the number of steps if that is not known.
        if needs.roots or program.trips is Trips.EARLY_EXIT:
            values = run_plain(program, values, needs.roots)
        return Prepared(list(values), given.only(needs.state) if given else None, [])
    strategy = checkpointing(needs.plan)
    needs_forward_pass = first is None or given or needs.roots or needs.undo_logs
    if isinstance(strategy, Revolve) and not needs_forward_pass:
        # A group of lanes knows its number of steps, so the sweep can place the checkpoints as it
        # goes.
        start, zero = [values[i] for i in needs.state], jnp.zeros_like(cast(Index, first))
        return Prepared(
            list(values), strategy.only_the_start(program, needs.state, start, zero), []
        )

    # A forward pass takes the checkpoints, and fills the undo logs.
    program, logs = with_undo_logs(program.unmasked(), needs.undo_logs)
    values = values + [x for undo_log in logs for x in undo_log.blank()]
    roots = [*needs.roots, *needs.undo_logs, *range(n, len(values))]
    if isinstance(strategy, Revolve) and needs.restarts_from_given and given:
        # A finished lane of a group has no checkpoint to restart from, so if there may be one
        # (`given.running`), the pass has to carry that lane's state.
        roots += needs.saved if whole_state or given.running else ()
        if needs.only_redoes_writes and any(e.primitive is loop_p for e in program.step.eqns):
            # The writes take their values from a log, so inner loops need not compute those again.
            program = computing_only(program, roots)
        finals, saved = strategy.forward_from(program, values, roots, needs.saved, given, first)
    else:
        finals, saved = strategy.forward(program, values, roots, tuple(needs.saved), first=first)
        saved = strategy.ending_at(saved, [finals[i] for i in needs.saved])
    return Prepared(finals[:n], saved, [undo_log.access_log(finals) for undo_log in logs])


def run_both_ways(
    program: Program,
    values: list[Array],
    given: Saved | None,
    first: Index | None = None,
) -> list[Array]:
    """Runs a program that has backward variables, and returns the final value of each variable.

    `given` are the checkpoints of the first pass, if any. With `first`, the forward variables start
    at that step, and the backward variables end there.
    """
    needs = BackwardNeeds(program)
    finals, saved, undo_logs = before_sweep(needs, values, given, first)
    counts = finals[program.count if program.trips is Trips.EARLY_EXIT else program.limit]
    return sweep_back(Sweep(needs, finals, counts, undo_logs, first), saved, finals)
