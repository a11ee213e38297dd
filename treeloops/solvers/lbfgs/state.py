"""The state of L-BFGS, and the layout of its vectors.

A saved solve holds the leaves of `State`, and so does a solution from Optimistix. So a change to
any record in it needs a new version in `_saved.py`, and a migration.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Int

from ..._arguments.records import Record
from ..._frontend.vectors import Real, Vector, choose, dtype_of, entries, max_norm, ravel, unravel
from ..._jax import Array, Flag
from .._reasons import StopReason
from .curvature_check import Check
from .inverse_hessian import History
from .line_search import Search
from .stagnation import Monitor

# The leaves of a problem with up to this many parameters are joined in one array. Each operation of
# a step is then one kernel, and not one for each leaf.
_MOST_JOINED = 4096
# The default history has this many pairs...
_USUAL_HISTORY = 10
# ...or one for each parameter, if there are no more than this. Nearly collinear parameters need a
# pair each, and past this size such a history costs more than the steps that it saves.
_MOST_WITH_FULL_HISTORY = 64


def _is_joined(like: Vector) -> bool:
    size = entries(like)
    small = isinstance(size, int) and size <= _MOST_JOINED
    return small and len(like) > 1 and len({x.dtype for x in like}) == 1


def joined(vector: Vector) -> Vector:
    """Returns a vector of the user's leaves in the layout of the state."""
    return [ravel(vector)] if _is_joined(vector) else vector


def parted(like: Vector, vector: Vector) -> Vector:
    """Undoes `joined`, for a vector of the leaves `like`."""
    return unravel(like, vector[0]) if _is_joined(like) else vector


def default_history_length(y: Vector) -> int:
    size = entries(y)
    is_full = isinstance(size, int) and _USUAL_HISTORY < size <= _MOST_WITH_FULL_HISTORY
    return size if is_full else _USUAL_HISTORY


class Point(Record):
    y: Vector
    loss: Real
    # The max-norm of the projected gradient.
    grad_norm: Real
    aux: list[Array]


class State(Record):
    evaluations: Int[Array, ""]
    iterations: Int[Array, ""]
    done: Bool[Array, ""]
    # Until the solve is done, this is `max_steps_reached`.
    reason: StopReason
    # The iterate, and the gradient there.
    current: Point
    gradient: Vector
    # The finite point of lowest loss among all that were evaluated.
    best: Point
    # The diagonal scaling: a power of two for each parameter.
    scales: Vector
    history: History
    search: Search
    monitor: Monitor
    check: Check

    @staticmethod
    def start(y: Vector, aux: list[Array], history_length: int) -> "State":
        """Returns the state whose first step evaluates `y`."""
        zero = jnp.zeros((), dtype_of(y))
        point = Point(y, zero + jnp.inf, zero + jnp.inf, aux)
        return State(
            evaluations=jnp.int32(0),
            iterations=jnp.int32(0),
            done=jnp.array(False),
            reason=StopReason.max_steps_reached,
            current=point,
            gradient=[jnp.zeros_like(x) for x in y],
            best=point,
            scales=[jnp.ones_like(x) for x in y],
            history=History.empty(y, history_length),
            search=Search.start(zero),
            monitor=Monitor.start(lax.stop_gradient(max_norm(y))),
            check=Check.start(y),
        )

    @property
    def is_first(self) -> Flag:
        """Whether the next evaluation is that of the start."""
        return self.evaluations == 0

    def solution(self) -> Point:
        return choose(self.reason == StopReason.converged, self.current, self.best)

    def ended(self, ends: list[tuple[Flag, StopReason]]) -> "State":
        """Ends the solve for the last of these reasons that holds, if any does."""
        done, reason = self.done, self.reason
        for holds, why in ends:
            done, reason = done | holds, StopReason.where(~self.done & holds, why, reason)
        return self.replace(done=done, reason=reason)
