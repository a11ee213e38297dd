"""The public class `LBFGS`: its settings, and the five methods by which it is driven."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import optimistix as optx
from jax import lax
from jaxtyping import ArrayLike

from ..._arguments.checks import check_callable, optional_int
from ..._arguments.trees import stop_gradient
from ..._arguments.types import Function, RealScalar, StaticInt
from ..._frontend.across import across_lanes
from ..._frontend.vectors import Real, Vector, choose, from_vector, max_norm, to_vector
from ..._jax import Array, Flag
from .._base import Outcome, Status
from .._in_optimistix import AbstractOwnSolver, solution_of
from .._reasons import StopReason
from .._tolerances import checked_tolerance, is_close, relative_change
from ..problems.base import FunctionWithAux
from ..problems.box import Box
from ..problems.minimisation import Minimisation, is_forward
from .curvature_check import Check
from .roots import Norm, NoTolerance, RootProblem, given, unwrapped
from .state import Point, State, default_history_length, joined, parted
from .step import Criteria, step
from .trial import Objective

# The history holds a square matrix of this size: a gigabyte, in `float32`.
_LONGEST_HISTORY = 2**14


def _check_options(options: dict | None) -> None:
    for name in options or ():
        if name in ("lower", "upper"):
            raise ValueError(
                f"`{name}` is not an option of `LBFGS`. Pass `bounds=(lower, upper)` to "
                "`treeloops.minimise`: Optimistix's adjoints would give a wrong gradient "
                "at an active bound."
            )
        if name != "autodiff_mode":
            raise ValueError(f"The one option of `LBFGS` is `autodiff_mode`, but it got `{name}`.")
    is_forward(options)


def _objective(problem: Minimisation, like: Vector) -> Objective:
    """Returns `problem`, whose leaves are `like` these, in the layout of the state."""

    def evaluate(y: Vector, safe: Vector) -> tuple[Real, Vector, list[Array]]:
        (loss, gradient), aux = problem.evaluate(parted(like, y), parted(like, safe))
        return loss, joined(gradient), aux

    box = problem.box
    if box is not None and len(joined(like)) < len(like):
        box = Box(*(joined([b + jnp.zeros_like(x) for b, x in zip(side, like)]) for side in box))
    return Objective(evaluate, box, problem.eps)


class _SumOfSquares(Minimisation):
    """The problem that stands in for `optimistix.root_find`'s norm of a residual."""

    root: RootProblem | None = None


class LBFGS(AbstractOwnSolver[Minimisation, State], optx.AbstractMinimiser):
    """Limited-memory BFGS with a strong-Wolfe line search, projected on any bounds.

    It runs in [`minimise`][treeloops.minimise], and in each of Optimistix's functions that
    takes a minimiser. With no tolerance it converges as far as the dtype allows, whatever the
    parameters' units and the objective's scale or offset. It reports success only after it has
    measured the curvature there, and found that no step gains more than the loss's rounding.
    Tolerances are traced.

    Args:
        rtol: With `atol`, stop when an accepted step changes both `y` and the loss by less
            than `atol + rtol * |value|`, as in Optimistix. If only one is given, the other
            is zero.
        atol: See `rtol`. In `optimistix.root_find`, success also needs a residual whose norm is
            below this, or without it, one that rounding explains.
        gtol: Stop when the max-norm of the projected gradient is at most this. Nothing
            else then counts as success, `rtol` and `atol` included.
        history_length: The number of curvature pairs to keep. The default is 10, but a problem
            of 11 to 64 parameters gets one pair for each.
        norm: The norm, from a PyTree to a scalar, for the `rtol` and `atol` test.

    Example:
        ```python
        sol = tl.minimise(lambda y, _: jnp.cosh(y - 3), tl.LBFGS(gtol=1e-5), 0.0)
        assert abs(sol.value - 3) <= 1e-5
        ```
    """

    # These two are like `gtol`, but Optimistix declares them to be floats.
    rtol: Any
    atol: Any
    gtol: ArrayLike | None
    history_length: int | None = eqx.field(static=True)
    norm: Callable[[Any], Array]

    _TOLERANCES = "rtol", "atol", "gtol"

    def __init__(
        self,
        rtol: RealScalar | None = None,
        atol: RealScalar | None = None,
        *,
        gtol: RealScalar | None = None,
        history_length: StaticInt | None = None,
        norm: Function = optx.max_norm,
    ) -> None:
        check_callable(norm=norm)
        self.rtol = checked_tolerance("rtol", rtol)
        self.atol = NoTolerance() if given(atol) is None else checked_tolerance("atol", atol)
        self.gtol = checked_tolerance("gtol", gtol)
        self.history_length = optional_int("history_length", history_length, 1, _LONGEST_HISTORY)
        self.norm = Norm(unwrapped(norm))

    def _start(self, problem: Minimisation, y0: Any, options: dict) -> State:
        _check_options(options)
        y = to_vector(y0)
        valid = jnp.array(True) if problem.box is None else problem.box.is_valid()
        if problem.box is not None:
            y = choose(valid, problem.box.project(y), y)
        length = self.history_length or default_history_length(y)
        state = State.start(joined(y), problem.blank_aux(), length)
        return state.ended([(~valid, StopReason.invalid_bounds)])

    def _step(self, problem: Minimisation, y0: Any, options: dict, state: State) -> State:
        objective = _objective(problem, to_vector(y0))
        if isinstance(problem, _SumOfSquares) and problem.root is not None:
            return self._towards_root(objective, problem.root, y0, state)
        criteria = Criteria(functools.partial(self._meets, y0), checks=self.gtol is None)
        return step(objective, criteria, state)

    def _status(self, state: State) -> Status:
        figures = {"loss": state.current.loss, "grad_norm": state.current.grad_norm}
        return Status(state.done, state.evaluations, state.iterations, figures)

    def _finish(self, problem: Minimisation, y0: Any, options: dict, state: State) -> Outcome:
        point, like = state.solution(), to_vector(y0)
        y, held = parted(like, point.y), None
        if problem.box is not None:
            gradient = parted(like, state.gradient)
            blocked = problem.box.blocked(y, gradient, 0.0 if self.gtol is None else self.gtol)
            held = [jnp.where(b, jnp.where(g < 0, 1, -1), 0) for b, g in zip(blocked, gradient)]
        figures = {"grad_norm": point.grad_norm}
        return Outcome(solution_of(from_vector(y0, y), point.aux, state, figures), held)

    def _reopen(self, state: State) -> State:
        never_began = state.is_first | (state.reason == StopReason.nonfinite)
        none = jnp.zeros_like(state.evaluations)
        return state.replace(
            done=state.done & never_began,
            reason=StopReason.where(never_began, state.reason, StopReason.max_steps_reached),
            # A check that was going on is dropped, so the history goes back to the true gradient.
            check=Check.start(state.gradient),
            history=state.history.at(state.gradient),
            monitor=state.monitor.replace(idle=none, stalls=none),
        )

    def _pose(self, fn: FunctionWithAux, y: Any, args: Any, options: dict) -> Minimisation:
        problem = Minimisation.of(fn, y, args, True).replace(forward=is_forward(options))
        root = RootProblem.of(problem)
        return problem if root is None else _SumOfSquares(**vars(root.squares()), root=root)

    def _iterate(self, like: Any, state: State) -> Any:
        return from_vector(like, parted(to_vector(like), state.current.y))

    def _meets(self, like: Any, new: Point, old: Point, accepted: Flag) -> Flag:
        """Whether the trial `new`, and the step to it from `old`, meet the user's tolerances."""
        if self.gtol is not None:
            return new.grad_norm <= jnp.asarray(self.gtol).astype(new.grad_norm.dtype)
        atol, norm = given(self.atol), unwrapped(self.norm)
        if self.rtol is None and atol is None:
            return jnp.zeros_like(accepted)
        new, old = lax.stop_gradient((new, old))
        after, before = (parted(to_vector(like), point.y) for point in (new, old))
        same_loss = norm(relative_change(new.loss, old.loss, self.rtol, atol)) < 1
        return accepted & same_loss & is_close(like, after, before, self.rtol, atol, norm)

    def _towards_root(
        self, objective: Objective, root: RootProblem, y0: Any, before: State
    ) -> State:
        """Takes a step on the squares of a residual. The end is a success only at a root."""
        atol = given(self.atol)
        near_zero = lambda point: point.aux[-1] < jnp.asarray(atol).astype(point.aux[-1].dtype)

        def meets(new: Point, old: Point, accepted: Flag) -> Flag:
            if atol is None:
                return new.aux[-1] == 0
            return (new.aux[-1] == 0) | (near_zero(new) & self._meets(y0, new, old, accepted))

        state = step(objective, Criteria(meets, checks=True), before)
        ended = (state.reason == StopReason.converged) | (state.reason == StopReason.stalled)
        ended &= state.done & ~before.done
        if atol is None:
            y = parted(to_vector(y0), state.current.y)
            size = jnp.maximum(max_norm(y), state.monitor.start_size)
            root, y, size = stop_gradient((root, y, size))
            test = lambda: ended & root.is_root(y, size)
            found = lax.cond(across_lanes(ended), test, lambda: ended)
        else:
            found = near_zero(state.current)
        if self.gtol is not None:
            found &= self._meets(y0, state.current, state.current, ended)
        verdict = StopReason.where(found, StopReason.converged, StopReason.stalled)
        return state.replace(reason=StopReason.where(ended, verdict, state.reason))
