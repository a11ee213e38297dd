"""The settings of Anderson's method, and its side of Optimistix's interface."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import ArrayLike

from .._arguments.checks import check_callable, static_int
from .._arguments.types import Function, RealScalar, StaticInt
from .._frontend.vectors import choose, from_vector, to_vector
from .._jax import Array, Flag
from .._rewrites.precision import precise
from . import _mixing
from ._base import AbstractSplitSolver, Request, Status, with_arrays
from ._mapping import Mapping
from ._mixing import State
from ._problem import FixedPointProblem, FunctionWithAux
from ._stop import as_result
from ._tolerances import checked_tolerance, is_close
from ._wrappers import has_reported, is_wrapped

# Each step solves a dense system of this size.
_LONGEST_HISTORY = 2**10


def _check_options(options: dict | None) -> None:
    for name in options or ():
        raise ValueError(f"`Anderson` takes no options, but got `{name}`.")


def _mapping(fn: FunctionWithAux, y: Any, args: Any) -> Mapping:
    """In Optimistix's functions, `fn` is still the user's, and returns `aux` as well."""
    return fn.mapping if isinstance(fn, FixedPointProblem) else Mapping.of(fn, y, args, True)


class Anderson(AbstractSplitSolver[FixedPointProblem, State], optx.AbstractFixedPointSolver):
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

    # Arrays or `None`, but Optimistix declares them to be floats.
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

    def init(
        self,
        fn: FunctionWithAux,
        y: Any,
        args: Any,
        options: dict,
        f_struct: object,
        aux_struct: object,
        tags: frozenset,
    ) -> State:
        _check_options(options)
        return _mixing.start(_mapping(fn, y, args), to_vector(y), self.history_length)

    def step(
        self, fn: FunctionWithAux, y: Any, args: Any, options: dict, state: State, tags: frozenset
    ) -> tuple[Any, State, Any]:
        mapping = _mapping(fn, y, args)
        new = self._step(mapping, y, state, may_mix=True)
        aux = new.current.aux
        if is_wrapped(fn):
            aux = choose(state.fresh, aux, state.current.aux)
        return from_vector(y, new.current.y), new, mapping.aux.fill(aux)

    def terminate(
        self, fn: FunctionWithAux, y: Any, args: Any, options: dict, state: State, tags: frozenset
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
        state: State,
        tags: frozenset,
        result: optx.RESULTS,
    ) -> tuple[Any, Any, dict]:
        stats = {
            "num_evaluations": state.evaluations,
            "num_iterations": state.iterations,
            "residual_norm": state.current.residual_norm,
            "stop_reason": state.reason,
        }
        return from_vector(y, state.current.y), with_arrays(aux, state.current.aux), stats

    def _step(self, mapping: Mapping, like: Any, state: State, may_mix: bool) -> State:
        if self.rtol is None and self.atol is None:
            exact = mapping.replace(graph=precise(mapping.graph))
            return _mixing.step(exact, lambda *_: jnp.array(False), state, may_mix)
        meets = lambda y, image: is_close(like, y, image, self.rtol, self.atol, self.norm)
        return _mixing.step(mapping, meets, state, may_mix)

    def _advance(self, problem: FixedPointProblem, y0: Any, state: State) -> State:
        return self._step(problem.mapping, y0, state, may_mix=False)

    def _waits(self, state: State) -> Flag | None:
        return None if state.mixer is None else state.mixer.pace.mixing & ~state.done

    def _idles(self) -> bool:
        return True

    def _check(
        self, request: Request, options: dict | None, bounded: bool, adjoint: object
    ) -> None:
        _check_options(options)

    def _status(self, state: State) -> Status:
        figures = {"residual_norm": state.current.residual_norm}
        return Status(state.evaluations, state.iterations, figures)

    def _solution(
        self, problem: FixedPointProblem, y0: Any, options: dict, state: State, request: Request
    ) -> optx.Solution:
        result = as_result(state.reason)
        y, aux, stats = self.postprocess(
            problem, y0, state.current.aux, None, options, state, frozenset(), result
        )
        return optx.Solution(y, result, aux, {"num_steps": state.evaluations, **stats}, None)

    def _tolerances(self) -> dict[str, ArrayLike | None]:
        return {"rtol": self.rtol, "atol": self.atol}

    def _reopened(self, problem: FixedPointProblem, state: State) -> State:
        return state.replace(done=jnp.zeros_like(state.done))
