"""Why a solve ends, and telling convergence from a stall."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optimistix as optx

from .._jax import Value
from .._vectors import choose


class StopReason(eqx.Enumeration):
    """Why [`LBFGS`][treeloops.LBFGS] stopped: `sol.stats["stop_reason"]`.

    Compare it with `==`. `tl.StopReason[reason]` is a message that says what to do.

    | Reason | Meaning | `sol.result` |
    |---|---|---|
    | `converged` | The stopping test was met. | `successful` |
    | `max_steps_reached` | The evaluations ran out. | `nonlinear_max_steps_reached` |
    | `stalled` | No more progress could be made. | `nonlinear_divergence` |
    | `unbounded` | The objective falls without limit. | `nonlinear_divergence` |
    | `nonfinite` | The start, its loss or its gradient is NaN or infinite. | `nonfinite` |
    | `invalid_bounds` | Traced bounds are crossed or NaN. | `nonfinite` |

    Example:
        ```python
        sol = tl.minimise(lambda y, _: -y, tl.LBFGS(), 0.0, throw=False)
        assert sol.stats["stop_reason"] == tl.StopReason.unbounded
        ```
    """

    converged = "The solve converged."
    max_steps_reached = (
        "The solve used all `max_steps` evaluations without converging. Increase "
        "`max_steps`, loosen the tolerance, or rescale the parameters."
    )
    stalled = (
        "The solve stalled before it converged: no step makes progress. Loosen the "
        "tolerance or use float64; or check that the objective is smooth here, and that "
        "a hand-written gradient matches it."
    )
    unbounded = (
        "The objective appears to be unbounded below. Check its sign, or add `bounds` or a penalty."
    )
    nonfinite = (
        "The objective or its gradient is not finite (NaN or infinite) at the start. "
        "Check `y0` and the data in `args`."
    )
    invalid_bounds = (
        "The bounds are crossed or NaN: every lower bound must be at most its upper bound."
    )


FAILURES = {
    "max_steps_reached": optx.RESULTS.nonlinear_max_steps_reached,
    "stalled": optx.RESULTS.nonlinear_divergence,
    "unbounded": optx.RESULTS.nonlinear_divergence,
    "nonfinite": optx.RESULTS.nonfinite,
    "invalid_bounds": optx.RESULTS.nonfinite,
}


def as_result(reason: Any) -> Any:
    result = optx.RESULTS.successful
    for name, failure in FAILURES.items():
        result = optx.RESULTS.where(reason == getattr(StopReason, name), failure, result)
    return result


# The evaluations without progress after which to give up: this many, or a quarter of those
# so far, since a badly conditioned problem is slow to show any.
_PATIENCE = 25


class Monitor(NamedTuple):
    """What the solve has seen of the problem's scales, and of its own progress."""

    # The loss and gradient norm that the next progress has to beat.
    loss: Value
    gradient: Value
    idle: Value
    # The largest magnitudes so far.
    start_size: Value
    loss_size: Value
    gradient_size: Value
    # The largest recent curvature.
    stiffness: Value
    # Rounding error seen in the loss, for when its terms cancel.
    noise: Value

    @staticmethod
    def start(size: Value) -> "Monitor":
        zero = jnp.zeros_like(size)
        idle = jnp.zeros_like(size, jnp.int32)
        return Monitor(zero + jnp.inf, zero + jnp.inf, idle, size, zero, zero, zero, zero)

    def tolerance(self, loss: Value, eps: float) -> Value:
        """The smallest change in the loss that means anything."""
        return jnp.maximum(8 * eps * jnp.abs(loss), self.noise)

    def resolution(self, size: Value, eps: float) -> Value:
        """The smallest step that means anything, which stays positive at the origin."""
        floor = (eps * self.start_size).astype(size.dtype)
        return eps * (size + floor) + jnp.finfo(size.dtype).tiny

    def evaluated(self, gradient: Value) -> "Monitor":
        size = jnp.maximum(self.gradient_size, gradient)
        return self._replace(idle=self.idle + 1, gradient_size=size)

    def curved(self, when: Value, curvature: Value, guess: Value) -> "Monitor":
        stiffness = jnp.where(when, jnp.maximum(curvature, 0.9 * self.stiffness), self.stiffness)
        return self._replace(stiffness=jnp.where(stiffness > 0, stiffness, guess))

    def failed(
        self, when: Value, rise: Value, tolerance: Value, eps: float
    ) -> tuple["Monitor", Value]:
        """A `rise` over a step too short to matter is rounding error, unless it is a jump."""
        noise = jnp.minimum(4 * rise, 1e3 * eps * self.loss_size)
        noisier = when & (noise > tolerance)
        return self._replace(noise=jnp.where(noisier, noise, self.noise)), noisier

    def accepted(self, loss: Value, gradient: Value, moved: Value, eps: float) -> "Monitor":
        lower = loss < self.loss - self.tolerance(loss, eps)
        flatter = gradient < 0.9 * self.gradient
        return self._replace(
            loss=jnp.where(lower, loss, self.loss),
            gradient=jnp.where(lower | flatter, gradient, self.gradient),
            idle=choose(
                moved, jnp.where(lower | flatter, 0, self.idle), self.idle + _PATIENCE // 4
            ),
            loss_size=jnp.maximum(self.loss_size, jnp.abs(loss)),
        )

    def exhausted(self, evaluations: Value) -> Value:
        return self.idle >= jnp.maximum(_PATIENCE, evaluations // 4)

    def at_rounding_level(self, loss: Value, gradient: Value, size: Value, eps: float) -> Value:
        """Whether rounding explains a gradient that cannot be reduced.

        It does not explain a kink, a wall of NaN or a wrong gradient.
        """
        in_position = gradient <= 100 * self.stiffness * self.resolution(size, eps)
        floor = jnp.maximum(self.tolerance(loss, eps), jnp.finfo(loss.dtype).tiny / eps)
        in_loss = gradient <= 10 * jnp.sqrt(self.stiffness) * jnp.sqrt(floor)
        return (in_position | in_loss) & (gradient <= self.gradient_size / 30)
