"""The public class `Brent`: a root of one unknown, between points where the signs differ.

The method is that of Brent (1973, chapter 4). It interpolates where that shrinks the bracket
quickly enough, and otherwise bisects. A sign also changes at a pole or a jump, so a narrow bracket
counts as a root only if the residuals at its ends have shrunk with it, or if rounding explains
them.
"""

from typing import Any

import jax.numpy as jnp
import optimistix as optx
from jax import lax
from jaxtyping import Float

from .._arguments.records import Record
from .._frontend.vectors import (
    Real,
    choose,
    divide,
    entries,
    from_vector,
    ravel,
    to_vector,
    unravel,
)
from .._jax import Array, Flag, Index
from .._rewrites.precision import precise
from ._base import Outcome, Status
from ._in_optimistix import AbstractPlainSolver, solution_of
from ._kernels import computed_once
from ._reasons import StopReason
from ._rounding import confirmed_root
from .problems.base import FunctionWithAux
from .problems.box import Box
from .problems.residuals import Roots

# The final bracket is compared with the last one that was this many times as wide.
_WIDER = 256
# At a root, the slope over the final bracket is at most so many times that over the wide one. The
# second number applies once rounding adds to the slope, in a dtype with the digits to spare.
_STEEPER, _STEEPER_BY_ROUNDING = 4, 32


class _Point(Record):
    y: Real
    residual: Real
    aux: list[Array]


class State(Record):
    # The end of the bracket with the smaller residual, the other end, and the iterate before.
    current: _Point
    opposite: _Point
    previous: _Point
    trial: Real
    # The last step, and the one before it.
    step: Real
    step_before: Real
    # The residuals at the two bounds.
    at_lower: Real
    at_upper: Real
    # The width of the last bracket that was much wider than the tolerance, and the change over it.
    wide_width: Real
    wide_change: Real
    evaluations: Index
    iterations: Index
    done: Flag
    reason: StopReason


def _interpolated(a: _Point, b: _Point, c: _Point) -> Real:
    """Returns the step from `b` by inverse quadratic interpolation, or by the secant through `a`.

    The step is infinite where neither is defined. Only ratios of residuals appear, so nothing
    overflows.
    """
    s, q, r = (divide(u.residual, v.residual) for u, v in ((b, a), (a, c), (b, c)))
    secant = divide(s * (b.y - a.y), 1 - s, jnp.inf)
    numerator = s * ((c.y - b.y) * q * (q - r) - (b.y - a.y) * (r - 1))
    quadratic = divide(-numerator, (q - 1) * (r - 1) * (s - 1), jnp.inf)
    is_finite = jnp.isfinite(a.residual) & jnp.isfinite(c.residual)
    return jnp.where(is_finite, jnp.where(a.y == c.y, secant, quadratic), jnp.inf)


def _with_point(state: State, new: _Point) -> State:
    """Returns the state with the bracket narrowed to `new`. The first two points are its ends."""
    old, is_end = state.current, state.evaluations < 2
    crossed = is_end | ((new.residual > 0) != (old.residual > 0))
    opposite = choose(crossed, choose(state.evaluations == 0, new, old), state.opposite)
    steps = choose(crossed, [new.y - old.y] * 2, [state.step, state.step_before])
    swaps = jnp.abs(opposite.residual) < jnp.abs(new.residual)
    return state.replace(
        current=choose(swaps, opposite, new),
        opposite=choose(swaps, new, opposite),
        previous=choose(swaps, new, old),
        step=steps[0],
        step_before=steps[1],
        at_lower=jnp.where(state.evaluations == 0, new.residual, state.at_lower),
        at_upper=jnp.where(state.evaluations == 1, new.residual, state.at_upper),
    )


def _with_trial(state: State, least: Real) -> State:
    """Chooses the next point, which is at least `least` from the current one."""
    a, b, c = state.previous, state.current, state.opposite
    half, step = c.y / 2 - b.y / 2, _interpolated(a, b, c)
    helps = (jnp.abs(state.step_before) >= least) & (jnp.abs(a.residual) > jnp.abs(b.residual))
    longest = jnp.minimum(1.5 * jnp.abs(half) - least / 2, jnp.abs(state.step_before) / 2)
    helps &= ((step > 0) == (half > 0)) & (jnp.abs(step) < longest) | (step == 0)
    step, before = choose(helps, [step, state.step], [half, half])
    move = jnp.where(
        jnp.abs(step) > least, step, jnp.sign(half) * jnp.minimum(least, jnp.abs(half))
    )
    return state.replace(trial=b.y + move, step=step, step_before=before)


def _ends(problem: Roots) -> tuple[Real, Real]:
    assert problem.box is not None
    return problem.box.lower[0].reshape(()), problem.box.upper[0].reshape(())


class Brent(AbstractPlainSolver[Roots, State], optx.AbstractRootFinder):
    """Brent's method for one unknown, which needs no derivative and always converges.

    In [`root_find`][treeloops.root_find], `bounds` is the bracket, at whose two ends `fn` must have
    opposite signs, and `y0` gives only the structure and the dtype. In `optimistix.root_find`, the
    options `lower` and `upper` are the bracket. A pole or a jump is reported as a failure. With no
    tolerance it converges as far as the dtype allows. Tolerances are traced.

    Args:
        rtol: With `atol`, stop when the bracket is narrower than `atol + rtol * |y|`. If only one
            is given, the other is zero.
        atol: See `rtol`.

    Example:
        ```python
        sol = tl.root_find(lambda y, a: y**2 - a, tl.Brent(), 1.0, 2.0, bounds=(0, 2))
        assert jnp.isclose(sol.value, jnp.sqrt(2))
        ```
    """

    def _start(self, problem: Roots, y0: Any, options: dict) -> State:
        y, values = to_vector(y0), problem.graph.out_avals[: problem.width]
        sizes = entries(y), sum(x.size * (1 + jnp.iscomplexobj(x)) for x in values)
        if sizes != (1, 1) or len(y) != 1:
            raise ValueError(
                f"`Brent` needs one real unknown and one residual, but got {sizes[0]} and "
                f"{sizes[1]}. Use `jax.vmap` for many such equations, or `Newton` for a system."
            )
        if problem.box is None:
            raise ValueError("`Brent` needs a bracket: pass `bounds=(lower, upper)`.")
        for name in options.keys() - {"lower", "upper"}:
            raise ValueError(f"`Brent` has no option `{name}`.")
        (lower, upper), none = _ends(problem), jnp.int32(0)
        valid = problem.box.is_valid() & jnp.isfinite(lower) & jnp.isfinite(upper)
        first = jnp.where(valid, lower, 0) + jnp.zeros_like(y[0]).reshape(())
        unknown, zero = jnp.full_like(first, jnp.nan), jnp.zeros_like(first)
        point = _Point(first, zero + jnp.inf, problem.blank_aux())
        reason = StopReason.where(valid, StopReason.max_steps_reached, StopReason.invalid_bounds)
        numbers = first, zero, zero, unknown, unknown, zero, zero
        return State(point, point, point, *numbers, none, none, ~valid, reason)

    def _evaluate(self, problem: Roots, like: list[Array], state: State) -> _Point:
        if self.rtol is None and self.atol is None:
            problem = problem.replace(graph=precise(problem.graph))
        trial, safe = (unravel(like, y[None]) for y in (state.trial, state.current.y))
        residuals, aux = problem.guarded(Roots.residuals, trial, safe)
        return _Point(state.trial, ravel(residuals)[0].astype(state.trial.dtype), aux)

    def _step(self, problem: Roots, y0: Any, options: dict, state: State) -> State:
        like, count = to_vector(y0), state.evaluations
        # Without the barrier, XLA would evaluate `fn` again for each part of the new state.
        point = lax.optimization_barrier(self._evaluate(problem, like, state))
        is_nan = jnp.isnan(point.residual)
        new = computed_once(choose(is_nan, state, _with_point(state, point)))
        b, c = lax.stop_gradient((new.current, new.opposite))
        rtol, atol = (jnp.asarray(0 if x is None else x, b.y.dtype) for x in (self.rtol, self.atol))
        finest = 4 * problem.eps * jnp.abs(b.y) + 4 * jnp.finfo(b.y.dtype).tiny
        asked = jnp.maximum(atol + rtol * jnp.abs(b.y), finest)
        width, change = jnp.abs(c.y - b.y), jnp.abs(c.residual - b.residual)
        is_wide = (width > _WIDER * asked) | (count < 2)
        wide_width, wide_change = choose(
            is_wide, [width, change], [new.wide_width, new.wide_change]
        )
        # A bracket that is narrow enough for the user goes on shrinking until it shows a root.
        by_rounding = min(_STEEPER_BY_ROUNDING, problem.eps**-0.25)
        share = jnp.where(width <= finest, by_rounding * width, _STEEPER * width) / wide_width
        has_shrunk = (change < jnp.minimum(share, 0.5) * wide_change) & jnp.isfinite(wide_change)
        converged = (b.residual == 0) | (width <= asked) & has_shrunk & (count > 1)
        unbracketed = (count == 1) & ((b.residual > 0) == (c.residual > 0)) & ~converged
        is_finest = (width <= finest) & (count > 0) & ~unbracketed
        doubtful = is_finest & ~converged & ~state.done & ~is_nan
        converged |= confirmed_root(doubtful, problem, unravel(like, b.y[None]), 0 * b.y)

        new = _with_trial(new, jnp.where(width <= asked, finest, asked) / 2)
        reason = StopReason.where(
            change > 2 * wide_change, StopReason.unbounded, StopReason.stalled
        )
        reason = StopReason.where(jnp.isinf(change), StopReason.unbounded, reason)
        reason = StopReason.where(unbracketed, StopReason.invalid_bounds, reason)
        reason = StopReason.where(converged, StopReason.converged, reason)
        reason = StopReason.where(is_nan, StopReason.nonfinite, reason)
        done = converged | unbracketed | is_finest | is_nan
        new = new.replace(
            trial=jnp.where(done, b.y, jnp.where(count == 0, _ends(problem)[1], new.trial)),
            wide_width=wide_width,
            wide_change=wide_change,
            evaluations=count + 1,
            iterations=state.iterations + (count > 1).astype(jnp.int32),
            done=done,
            reason=StopReason.where(done, reason, state.reason),
        )
        return choose(state.done, state, new)

    def _status(self, state: State) -> Status:
        figures = {"residual_norm": jnp.abs(state.current.residual)}
        return Status(state.done, state.evaluations, state.iterations, figures)

    def _finish(self, problem: Roots, y0: Any, options: dict, state: State) -> Outcome:
        at_bounds: Float[Array, "2"] = jnp.stack([state.at_lower, state.at_upper])
        figures = self._status(state).figures | {"at_bounds": at_bounds}
        return Outcome(solution_of(self._iterate(y0, state), state.current.aux, state, figures))

    def _reopen(self, state: State) -> State:
        goes_on = (state.reason == StopReason.converged) & (state.current.residual != 0)
        reason = StopReason.where(goes_on, StopReason.max_steps_reached, state.reason)
        middle = state.current.y / 2 + state.opposite.y / 2
        trial = jnp.where(goes_on, middle, state.trial)
        return state.replace(done=state.done & ~goes_on, reason=reason, trial=trial)

    def _pose(self, fn: FunctionWithAux, y: Any, args: Any, options: dict) -> Roots:
        if not options.keys() >= {"lower", "upper"}:
            raise ValueError("In Optimistix, `Brent` needs the options `lower` and `upper`.")
        sides = ([jnp.asarray(options[name])] for name in ("lower", "upper"))
        return Roots.of(fn, y, args, True).replace(box=Box.around(y, *sides))

    def _iterate(self, like: Any, state: State) -> Any:
        return from_vector(like, unravel(to_vector(like), state.current.y[None]))
