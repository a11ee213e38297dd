"""Why a solve ends, in our own terms and in Optimistix's."""

import equinox as eqx
import optimistix as optx


class StopReason(eqx.Enumeration):
    """Why one of treeloops' solvers stopped: `sol.stats["stop_reason"]`.

    Compare it with `==`. `tl.StopReason[reason]` is a message that says what to do. The error
    that `throw=True` raises says more, since it knows the call.

    | Reason | Meaning | `sol.result` |
    |---|---|---|
    | `converged` | The stopping test was met. | `successful` |
    | `max_steps_reached` | The evaluations ran out. | `nonlinear_max_steps_reached` |
    | `stalled` | No step makes progress, short of a solution. | `nonlinear_divergence` |
    | `unbounded` | The loss, `y` or a residual runs off without limit. | `nonlinear_divergence` |
    | `nonfinite` | NaN or infinity at the start, or after a plain fixed-point step. | `nonfinite` |
    | `invalid_bounds` | Traced bounds are crossed or NaN, or bracket no root. | `nonfinite` |

    Example:
        ```python
        sol = tl.minimise(lambda y, _: -y, tl.LBFGS(), 0.0, throw=False)
        assert sol.stats["stop_reason"] == tl.StopReason.unbounded
        ```
    """

    converged = "The solve converged."
    max_steps_reached = (
        "The solve used all `max_steps` evaluations without converging. Increase `max_steps`, or "
        "ask for less accuracy, as with `rtol=1e-4`."
    )
    stalled = (
        "The solve stalled before it converged: no step makes progress. Ask for no more accuracy "
        "than `fn` has, as with `rtol=1e-4`; or check that `fn` is smooth here, and that a "
        "hand-written gradient matches it."
    )
    unbounded = (
        "The objective appears to be unbounded below, or the iteration to diverge. Check the signs "
        "in `fn`."
    )
    nonfinite = (
        "`fn` or its gradient is not finite (NaN or infinite) at a point that the solve cannot "
        "avoid. Check `y0` and the data in `args`."
    )
    invalid_bounds = (
        "The bounds are crossed or NaN: every lower bound must be at most its upper bound. "
        "`Brent` also needs finite bounds, at which `fn` has opposite signs."
    )


_FAILURES = {
    "max_steps_reached": optx.RESULTS.nonlinear_max_steps_reached,
    "stalled": optx.RESULTS.nonlinear_divergence,
    "unbounded": optx.RESULTS.nonlinear_divergence,
    "nonfinite": optx.RESULTS.nonfinite,
    "invalid_bounds": optx.RESULTS.nonfinite,
}


def as_result(reason: StopReason) -> optx.RESULTS:
    """Returns the nearest of Optimistix's results, for `sol.result`."""
    result = optx.RESULTS.successful
    for name, failure in _FAILURES.items():
        result = optx.RESULTS.where(reason == getattr(StopReason, name), failure, result)
    return result
