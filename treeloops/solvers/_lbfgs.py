"""The solver's settings, and its side of Optimistix's interface."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import optimistix as optx
from jax import lax
from jaxtyping import ArrayLike

from .._arguments.checks import check_callable, optional_int
from .._arguments.trees import stop_gradient
from .._arguments.types import Function, RealScalar, StaticInt
from .._frontend.across import across_lanes
from .._frontend.vectors import Vector, choose, from_vector, to_vector
from .._jax import Array, Flag
from . import _iteration, _review, _step
from ._base import AbstractSplitSolver, Request, Status, with_arrays
from ._iteration import Need, Point, Run, State, unstowed
from ._objective import is_forward
from ._problem import FunctionWithAux, Problem
from ._roots import Norm, NoTolerance, RootProblem, given, unwrapped
from ._short_history import SHORT, ShortHistory, default_length
from ._step import Test
from ._stop import StopReason, as_result
from ._tolerances import checked_tolerance, is_close, relative_change
from ._wrappers import has_reported, is_wrapped

# The memory holds a square matrix of this size: a gigabyte, in `float32`.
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


def _posed(
    fn: FunctionWithAux, y: Any, args: Any, options: dict
) -> tuple[Problem, RootProblem | None]:
    """What to minimise, and the equation if `optimistix.root_find` has made `fn` of one."""
    problem = Problem.of(fn, y, args, options)
    root = None if problem is fn else RootProblem.of(problem.objective)
    return problem if root is None else Problem(None, root.squares()), root


class LBFGS(AbstractSplitSolver[Problem, Any], optx.AbstractMinimiser):
    """Limited-memory BFGS with a strong-Wolfe line search, and L-BFGS-B under bounds.

    It runs in [`minimise`][treeloops.minimise], and in each of Optimistix's functions that
    takes a minimiser. With no tolerance it converges as far as the dtype allows, whatever the
    parameters' units and the objective's scale or offset, and reports success there.
    Tolerances are traced.

    Args:
        rtol: With `atol`, stop when an accepted step changes both `y` and the loss by less
            than `atol + rtol * |value|`, as in Optimistix. If only one is given, the other
            is zero.
        atol: See `rtol`. In `optimistix.root_find`, success also needs a residual whose norm is
            below this, or without it, one that rounding explains.
        gtol: Stop when the max-norm of the projected gradient is at most this. Nothing
            else then counts as success, `rtol` and `atol` included.
        history_length: The number of curvature pairs to keep. The default is 10, but in
            `minimise`, a problem of up to 64 parameters that is not solved in 100
            evaluations then gets one for each.
        norm: The norm, from a PyTree to a scalar, for the `rtol` and `atol` test.

    Example:
        ```python
        sol = tl.minimise(lambda y, _: jnp.cosh(y - 3), tl.LBFGS(gtol=1e-5), 0.0)
        assert abs(sol.value - 3) <= 1e-5
        ```
    """

    # As `gtol`, but Optimistix declares these two to be floats.
    rtol: Any
    atol: Any
    gtol: ArrayLike | None
    history_length: int | None = eqx.field(static=True)
    norm: Callable[[Any], Array]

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

    def init(
        self,
        fn: FunctionWithAux,
        y: Any,
        args: Any,
        options: dict,
        f_struct: object,
        aux_struct: object,
        tags: frozenset,
    ) -> State | Run:
        _check_options(options)
        problem, vector = _posed(fn, y, args, options)[0], to_vector(y)
        if problem is not fn:
            # Optimistix's solution holds the state, whose shapes are part of a stored format.
            length = self.history_length or SHORT
            return _iteration.stowed(_iteration.start(problem, vector, length))
        return _iteration.start(problem, vector, self.history_length or default_length(vector))

    def step(
        self,
        fn: FunctionWithAux,
        y: Any,
        args: Any,
        options: dict,
        state: State | Run,
        tags: frozenset,
    ) -> tuple[Any, State | Run, Any]:
        (problem, root), before = _posed(fn, y, args, options), unstowed(state)
        if root is None:
            run = self._attend(problem, self._advance(problem, y, before))
        else:
            run = self._towards_root(problem, root, y, before)
        aux = run.current.aux
        if is_wrapped(fn):
            aux = choose(before.is_first, aux, before.current.aux)
        state = run if isinstance(state, Run) else _iteration.stowed(run)
        return from_vector(y, run.current.y), state, problem.objective.aux.fill(aux)

    def terminate(
        self,
        fn: FunctionWithAux,
        y: Any,
        args: Any,
        options: dict,
        state: State | Run,
        tags: frozenset,
    ) -> tuple[Flag, optx.RESULTS]:
        done = state.done & has_reported(fn, y, state.current.y)
        return done, optx.RESULTS.where(done, as_result(state.reason), optx.RESULTS.successful)

    def postprocess(
        self,
        fn: FunctionWithAux,
        y: Any,
        aux: Any,
        args: Any,
        options: dict,
        state: State | Run,
        tags: frozenset,
        result: optx.RESULTS,
    ) -> tuple[Any, Any, dict]:
        point = unstowed(state).solution()
        stats = {
            "num_evaluations": state.evaluations,
            "num_iterations": state.iterations,
            "grad_norm": point.grad_norm,
            "stop_reason": state.reason,
        }
        return from_vector(y, point.y), with_arrays(aux, point.aux), stats

    def _idles(self) -> bool:
        return True

    def _check(
        self, request: Request, options: dict | None, bounded: bool, adjoint: object
    ) -> None:
        _check_options(options)

    def _status(self, state: State | Run) -> Status:
        figures = {"loss": state.current.loss, "grad_norm": state.current.grad_norm}
        return Status(state.evaluations, state.iterations, figures)

    def _solution(
        self, problem: Problem, y0: Any, options: dict, state: State | Run, request: Request
    ) -> optx.Solution:
        result = as_result(state.reason)
        y, aux, stats = self.postprocess(
            problem, y0, state.current.aux, None, options, state, frozenset(), result
        )
        return optx.Solution(y, result, aux, {"num_steps": state.evaluations, **stats}, None)

    def _waits(self, state: Run) -> Flag:
        return state.need != Need.NOTHING

    def _advance(self, problem: Problem, y0: Any, state: Run) -> Run:
        test = Test(functools.partial(self._meets, y0), accepts_rounding=self.gtol is None)
        return _step.step(problem, test, state)

    def _attend(self, problem: Problem, state: Run) -> Run:
        return _review.reviewed(problem, state, accepts_rounding=self.gtol is None)

    def _towards_root(self, problem: Problem, root: RootProblem, y0: Any, before: Run) -> Run:
        """A step on the squares of a residual, whose end is a success only at a root."""
        atol = given(self.atol)
        near_zero = lambda point: point.aux[-1] < jnp.asarray(atol).astype(point.aux[-1].dtype)

        def meets(new: Point, old: Point, accepted: Flag) -> Flag:
            if atol is None:
                return new.grad_norm == 0
            return (new.grad_norm == 0) | (near_zero(new) & self._meets(y0, new, old, accepted))

        run = _step.step(problem, Test(meets, accepts_rounding=True), before)
        run = _review.reviewed(problem, run, accepts_rounding=True)
        ended = (run.reason == StopReason.converged) | (run.reason == StopReason.stalled)
        ended &= run.done & ~before.done
        if atol is None:
            scale = jnp.maximum(run.current.size, run.monitor.start_size)
            root, y, scale = stop_gradient((root, run.current.y, scale))
            test = lambda: ended & root.is_root(y, scale)
            found = lax.cond(across_lanes(ended), test, lambda: ended)
        else:
            found = near_zero(run.current)
        if self.gtol is not None:
            found &= self._meets(y0, run.current, run.current, ended)
        verdict = StopReason.where(found, StopReason.converged, StopReason.stalled)
        return run.replace(reason=StopReason.where(ended, verdict, run.reason))

    def _prelude(self, state: Run) -> ShortHistory | None:
        return ShortHistory() if not self.history_length and state.memory.length > SHORT else None

    def _held(self, problem: Problem, state: Run) -> tuple[Vector, Vector]:
        if problem.box is None:
            return [], []
        margin = 0.0 if self.gtol is None else self.gtol
        gradient = state.true_gradient()
        return problem.box.blocked(state.solution().y, gradient, margin), [-g for g in gradient]

    def _tolerances(self) -> dict[str, ArrayLike | None]:
        return {"rtol": self.rtol, "atol": given(self.atol), "gtol": self.gtol}

    def _reopened(self, problem: Problem, state: Run) -> Run:
        never_began = state.is_first | (state.reason == StopReason.nonfinite)
        going = _review.resumed(state, ~never_began)
        reason = StopReason.where(never_began, state.reason, StopReason.max_steps_reached)
        return going.replace(done=state.done & never_began, reason=reason)

    def _meets(self, like: Any, new: Point, old: Point, accepted: Flag) -> Flag:
        if self.gtol is not None:
            return new.grad_norm <= jnp.asarray(self.gtol).astype(new.grad_norm.dtype)
        met = new.grad_norm == 0
        if self.rtol is not None or given(self.atol) is not None:
            met |= accepted & self._is_small_step(like, *lax.stop_gradient((new, old)))
        return met

    def _is_small_step(self, like: Any, new: Point, old: Point) -> Flag:
        atol, norm = given(self.atol), unwrapped(self.norm)
        settled = norm(relative_change(new.loss, old.loss, self.rtol, atol)) < 1
        return settled & is_close(like, new.y, old.y, self.rtol, atol, norm)
