"""The state of Levenberg-Marquardt and of Newton. `step.py` explains the method."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Int

from ..._arguments.records import Record
from ..._frontend.vectors import Real
from ..._jax import Array, Flag, Index
from .._reasons import StopReason
from .jacobian import Flat
from .model import Model, Point


class Goal(NamedTuple):
    """What the solve is to reach."""

    is_root: bool
    # Whether a step from the first array to the second is within the user's tolerances.
    is_close: Callable[[Flat, Flat], Flag]
    # The user's tolerances, or zero.
    rtol: Real
    atol: Real


class Best(Record):
    """The point that the solve would return now."""

    y: Flat
    aux: list[Array]
    # The Euclidean norm and the max-norm of the residuals, and the max-norm of the free gradient.
    norm: Real
    residual_norm: Real
    grad_norm: Real
    # -1 or 1 for each entry that a lower or an upper bound holds, and otherwise 0.
    held: Int[Array, " n"]


class Proposal(Record):
    """The next trial, and what the linear model expects of it as shares of the loss."""

    y: Flat
    # The gain of the damped problem, and the gain of the step once it is cut back to the bounds.
    gain: Real
    predicted: Real
    # The rounding of the loss.
    noise: Real
    # The curvature of the damped problem along the step.
    curvature: Real
    # The entries on a bound that this step would have taken outside. The next step holds them.
    pinned: Bool[Array, " n"]
    # Whether the step is within the user's tolerances, and whether it has so little to gain that it
    # shows nothing about the damping.
    is_close: Flag
    is_flat: Flag
    # Whether the step held pinned entries or is a correction, and so says nothing of convergence.
    is_partial: Flag
    # Whether the trial is a start, which is accepted if it is finite.
    is_start: Flag


class State(Record):
    current: Best
    # The point from which steps are taken. After a restart it may be worse than `current`.
    point: Point
    proposal: Proposal
    # The factors for the residuals, which only a root may change. `unit` brings them to size one.
    weights: Flat | None
    unit: Real
    # The largest size that each column has had: since the last sweep, and ever.
    scales: Flat
    steepest: Flat
    y0: Flat
    damping: Real
    # How much the next failure multiplies the damping by, along the step.
    growth: Real
    # Whether the damping has been zero since the last progress.
    swept: Flag
    # Whether the last undamped step was within the square root of the rounding of `y`.
    is_near: Flag
    # Whether that step had independent columns, and expected a negligible gain.
    is_slight: Flag
    restarts: Index
    evaluations: Index
    iterations: Index
    done: Flag
    reason: StopReason
    # What the solve reports if the restarts gain nothing.
    verdict: StopReason


def start(model: Model, y: Flat, is_root: bool, valid: Flag) -> State:
    """Returns the state before the first evaluation. `valid` says that the box holds a point."""
    point, zero, none, no = model.blank(y), jnp.zeros((), y.dtype), jnp.int32(0), jnp.array(False)
    unknown, zeros = zero + jnp.inf, jnp.zeros_like(y)
    best = Best(y, point.aux, unknown, unknown, unknown, zeros.astype(jnp.int32))
    proposal = Proposal(y, unknown, zero, zero, zero, zeros != 0, no, no, no, ~no)
    weights = jnp.ones_like(point.r) if is_root else None
    reason = StopReason.where(valid, StopReason.max_steps_reached, StopReason.invalid_bounds)
    scaling = weights, zero + 1, zeros, zeros, lax.stop_gradient(y)
    control = zero, zero + 2, no, no, no, none
    return State(best, point, proposal, *scaling, *control, none, none, ~valid, reason, reason)


def least_damping(y: Flat) -> float:
    """Returns the damping that stands for none, and only keeps a singular problem solvable."""
    return float(4 * jnp.finfo(y.dtype).eps) ** 2


class Outcome(NamedTuple):
    """How a trial turned out."""

    is_finite: Flag
    accepted: Flag
    # Whether the trial was accepted, and gained more than rounding.
    progress: Flag
    # The gain, as a share of the loss.
    gain: Real
