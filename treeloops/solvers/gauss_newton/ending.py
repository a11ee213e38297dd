"""Deciding when a solve ends or restarts, and whether it has converged. See `step.py`."""

from typing import NamedTuple

import jax.numpy as jnp

from ..._frontend.vectors import choose, unravel
from ..._jax import Flag
from ...adjoints.implicit.linear_methods import max_norm
from .._reasons import StopReason
from .._rounding import confirmed_root
from .model import Model
from .proposal import NEGLIGIBLE, Findings
from .state import Goal, Outcome, State, least_damping

# The restarts in a row that may gain nothing.
_FIT_RESTARTS, _ROOT_RESTARTS = 2, 3
# A search for a root asks whether it has arrived at least once in so many evaluations.
_PATIENCE = 256


class End(NamedTuple):
    """Whether the steps from the last start have come to an end, and how."""

    reached: Flag
    converged: Flag
    # Whether no restart could do better.
    is_final: Flag


def end_of_fit(goal: Goal, before: State, now: State, outcome: Outcome, found: Findings) -> End:
    least, last, new = least_damping(now.point.y), before.proposal, now.proposal
    is_whole = lambda state: (state.damping == least) & ~state.proposal.is_partial
    was_undamped = is_whole(before) & ~last.is_start
    # While the loss shows nothing, undamped steps go on for as long as they converge quickly.
    is_slow = was_undamped & last.is_flat & (new.gain > last.gain / 2)
    settled = is_whole(now) & (found.is_exact | new.is_flat & is_slow)
    # The rounding of the loss is only an estimate, so a step that fails may expect a little more.
    is_slight = (last.gain <= jnp.minimum(NEGLIGIBLE, 1e3 * last.noise)) | last.is_flat
    settled |= was_undamped & ~outcome.progress & (is_slight & ~(outcome.accepted & last.is_flat))
    is_enough = (last.gain <= jnp.maximum(goal.rtol, goal.atol)) | ~outcome.progress
    settled |= was_undamped & last.is_close & (is_enough | (found.here.residual_norm <= goal.atol))
    converged = settled | found.is_zero | found.is_level | now.is_near
    stalled = now.swept & new.is_flat & ~new.is_partial & (now.damping > least)
    reached = settled | found.is_zero | stalled
    is_sure = settled & found.is_regular | stalled & now.is_slight
    is_sure = found.is_zero | is_sure & ~found.is_remote
    return End(reached, reached & (converged & ~found.is_remote | is_sure), is_sure)


def end_of_root(
    model: Model, goal: Goal, before: State, now: State, outcome: Outcome, found: Findings
) -> End:
    y, last, new, eps = now.point.y, before.proposal, now.proposal, model.problem.eps
    was_undamped = (before.damping == least_damping(y)) & ~last.is_start
    stalled = now.swept & new.is_flat & ~new.is_partial & ~outcome.progress & ~last.is_start
    is_small = found.here.residual_norm <= goal.atol
    # A short step is near a root only if it also removes nearly all of the residuals.
    is_simple = (goal.atol == 0) & (outcome.gain > 0.99)
    converged = found.is_zero | is_small & stalled
    converged |= was_undamped & last.is_close & ~last.is_partial & (is_small | is_simple)
    # `is_zero` knows only the terms that hold an unknown, and so may miss most of the rounding.
    is_stuck = was_undamped & ~outcome.progress & (found.length <= eps ** (1 / 3))
    size = jnp.maximum(max_norm(y), max_norm(now.y0))
    # At a singular root, rounding may also allow a trickle of progress.
    is_due = now.evaluations % _PATIENCE == _PATIENCE - 1
    wanted = (stalled | is_stuck | is_due) & ~converged & ~before.done
    converged |= confirmed_root(wanted, model.problem, unravel(model.like, y), size)
    return End(converged | stalled, converged, converged)


def concluded(
    goal: Goal, before: State, now: State, outcome: Outcome, found: Findings, end: End
) -> State:
    """Updates the best point, and ends or restarts a solve that has reached an `end`."""
    here, best, reasons = found.here, before.current, StopReason
    is_first, is_lost = before.evaluations == 0, before.proposal.is_start & ~outcome.is_finite
    margin = jnp.maximum(NEGLIGIBLE, 4 * now.proposal.noise) * best.norm
    is_better = here.norm < best.norm - margin
    if goal.is_root:
        takes, restarts = (here.norm <= best.norm) | end.converged, before.restarts
    else:
        # A solve that has left a saddle may meet another. One that stalls again earns no further
        # restarts, or the jolts alone could lead it downhill for ever.
        had_converged = before.verdict == reasons.converged
        restarts = jnp.where(is_better & had_converged, 0, before.restarts)
        is_as_good = here.norm <= best.norm + jnp.where(end.converged, margin, 0)
        takes = (restarts == 0) | ~had_converged & is_as_good
    takes &= ~is_lost
    found_now = reasons.where(end.converged, reasons.converged, reasons.stalled)
    verdict = reasons.where(
        end.reached & (takes | goal.is_root) & ~is_lost, found_now, before.verdict
    )
    verdict = reasons.where(is_first & is_lost, reasons.nonfinite, verdict)
    is_last = restarts >= (_ROOT_RESTARTS if goal.is_root else _FIT_RESTARTS)
    done = is_lost | end.reached & (end.is_final & takes | is_last)
    if goal.is_root:
        # Residuals that underflow while the steps stay long have their root at infinity.
        info, size = jnp.finfo(here.y.dtype), jnp.maximum(max_norm(here.y), max_norm(now.y0))
        escapes = max_norm(now.proposal.y - here.y) > info.eps**0.5 * size
        escapes &= (here.residual_norm < info.tiny / info.eps) & (before.iterations > 2)
        done, verdict = done | escapes, reasons.where(escapes, reasons.unbounded, verdict)
    again, proposal = end.reached & ~done, now.proposal
    y, pinned = jnp.where(again, found.jolted, proposal.y), proposal.pinned & ~again
    return now.replace(
        current=choose(takes, here, best),
        proposal=proposal.replace(y=y, pinned=pinned, is_start=again),
        restarts=restarts + again.astype(jnp.int32),
        evaluations=before.evaluations + 1,
        iterations=before.iterations + (takes & outcome.accepted & ~is_first).astype(jnp.int32),
        done=done,
        reason=reasons.where(done, verdict, before.reason),
        verdict=verdict,
    )
