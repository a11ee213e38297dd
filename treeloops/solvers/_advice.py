"""Turns the reason why a solve stopped into an error, with advice that fits the call."""

from typing import NamedTuple

import jax.tree_util as jtu
import numpy as np
import optimistix as optx

from .. import _jax
from .._frontend.vectors import is_parameter
from .._ir.errors import Error, Failure
from ._base import AbstractSolver, tolerances_of
from ._reasons import StopReason

# The `going_on` of a function that takes a saved state.
GOING_ON = ", or go on later: pass `throw=False, keep_state=True`, and then `state=sol.state`"


class Advice(NamedTuple):
    """The parts of the messages that depend on the kind of problem."""

    # Completes "Increase `max_steps`".
    going_on: str
    # Completes "Otherwise check that", after a stall.
    stalled: str
    # The whole messages for these two reasons.
    unbounded: str
    nonfinite: str
    # The whole message for a stall, if the problem is to find a root.
    no_root: str = ""


def _less_accuracy(solver: AbstractSolver) -> str:
    """Says how to ask this solver for less accuracy."""
    given = [name for name, value in tolerances_of(solver).items() if value is not None]
    if "gtol" in given:
        return "raise `gtol`, or leave it out to stop where rounding prevents progress"
    if given:
        return "raise " + " or ".join(f"`{name}`" for name in given)
    return "give the solver a tolerance, such as `rtol=1e-4`"


def failures_of(sol: optx.Solution, solver: AbstractSolver, advice: Advice) -> list[Failure]:
    """Returns what `throw=True` is to raise, for a solution from one of our own solvers."""
    reason = sol.stats["stop_reason"]
    (code,), (converged,) = jtu.tree_leaves(reason), jtu.tree_leaves(StopReason.converged)
    if not _jax.is_traced(code) and code.is_fully_addressable:
        # Converting an array that is not yet ready takes a slower path than waiting.
        if np.asarray(code.block_until_ready()) == converged:
            return []
    dtypes = [x.dtype for x in jtu.tree_leaves(sol.value) if is_parameter(x)]
    is_double = all(x in ("float64", "complex128") for x in dtypes)
    wider = "" if is_double else " If more is needed, compute in `float64`."
    messages = {
        "stalled": advice.no_root
        or "The solve stalled before it converged: no step makes progress. If `fn` is only "
        "approximate, as with an adaptive ODE solver inside, or rounding limits it, "
        f"{_less_accuracy(solver)}.{wider} Otherwise check that {advice.stalled}.",
        "max_steps_reached": "The solve used all `max_steps` evaluations without converging. "
        f"Increase `max_steps`{advice.going_on}. If less accuracy will do, "
        f"{_less_accuracy(solver)}.",
        "unbounded": advice.unbounded,
        "nonfinite": advice.nonfinite,
        "invalid_bounds": StopReason[StopReason.invalid_bounds],
    }
    return [Failure(reason == getattr(StopReason, k), Error(v)) for k, v in messages.items()]
