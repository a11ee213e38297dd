"""The public class `Anderson`: its settings, and the five methods by which it is driven."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import optimistix as optx

from ..._arguments.checks import check_callable, static_int
from ..._arguments.types import Function, RealScalar, StaticInt
from ..._frontend.vectors import from_vector, to_vector
from ..._jax import Array
from ..._rewrites.precision import precise
from .._base import Outcome, Status
from .._in_optimistix import AbstractOwnSolver, solution_of
from .._tolerances import checked_tolerance, is_close
from ..problems.base import FunctionWithAux
from ..problems.fixed_point import FixedPoint
from .mixing import State, start, step

# Each step solves a dense system of this size.
_LONGEST_HISTORY = 2**10


class Anderson(AbstractOwnSolver[FixedPoint, State], optx.AbstractFixedPointSolver):
    """Fixed-point iteration, accelerated by mixing the last few steps.

    It runs in [`fixed_point`][treeloops.fixed_point] and in `optimistix.fixed_point`. Where mixing
    does not help it takes plain steps, so it converges wherever plain iteration
    does. With no tolerance it converges as far as the dtype allows, and reports success there;
    for that, it computes the products in `fn` at full precision. Tolerances are traced.

    Args:
        rtol: With `atol`, stop when `fn` changes `y` by less than `atol + rtol * |fn(y)|`, as in
            Optimistix, or when rounding prevents more progress. If only one is given, the
            other is zero.
        atol: See `rtol`.
        history_length: The number of steps to mix. With 0, it is plain iteration.
        norm: The norm, from a PyTree to a scalar, for the `rtol` and `atol` test.

    Example:
        ```python
        sol = tl.fixed_point(lambda y, _: jnp.cos(y), tl.Anderson(atol=1e-5), 1.0)
        assert abs(jnp.cos(sol.value) - sol.value) < 1e-5
        ```
    """

    # These are arrays or `None`, but Optimistix declares them to be floats.
    rtol: Any
    atol: Any
    history_length: int = eqx.field(static=True)
    norm: Callable[[Any], Array]

    def __init__(
        self,
        rtol: RealScalar | None = None,
        atol: RealScalar | None = None,
        *,
        history_length: StaticInt = 5,
        norm: Function = optx.max_norm,
    ) -> None:
        check_callable(norm=norm)
        self.rtol = checked_tolerance("rtol", rtol)
        self.atol = checked_tolerance("atol", atol)
        self.history_length = static_int("history_length", history_length, 0, _LONGEST_HISTORY)
        self.norm = norm

    def _start(self, problem: FixedPoint, y0: Any, options: dict) -> State:
        for name in options or ():
            raise ValueError(f"`Anderson` takes no options, but got `{name}`.")
        return start(problem, to_vector(y0), self.history_length)

    def _step(self, problem: FixedPoint, y0: Any, options: dict, state: State) -> State:
        if self.rtol is None and self.atol is None:
            exact = problem.replace(graph=precise(problem.graph))
            return step(exact, lambda *_: jnp.array(False), state)
        meets = lambda y, image: is_close(y0, y, image, self.rtol, self.atol, self.norm)
        return step(problem, meets, state)

    def _status(self, state: State) -> Status:
        figures = {"residual_norm": state.current.residual_norm}
        return Status(state.done, state.evaluations, state.iterations, figures)

    def _finish(self, problem: FixedPoint, y0: Any, options: dict, state: State) -> Outcome:
        figures = self._status(state).figures
        return Outcome(solution_of(self._iterate(y0, state), state.current.aux, state, figures))

    def _reopen(self, state: State) -> State:
        return state.replace(done=jnp.zeros_like(state.done))

    def _pose(self, fn: FunctionWithAux, y: Any, args: Any, options: dict) -> FixedPoint:
        return FixedPoint.of(fn, y, args, True)

    def _iterate(self, like: Any, state: State) -> Any:
        return from_vector(like, state.current.y)
