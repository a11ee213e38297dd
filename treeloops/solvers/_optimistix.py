"""One of Optimistix's own solvers, as the driver wants it."""

import warnings
from typing import Any

import jax.numpy as jnp
import jax.tree_util as jtu
import optimistix as optx
from jax import lax
from jaxtyping import ArrayLike, Bool, Int

from .._arguments.records import Record
from .._frontend.vectors import to_vector
from .._jax import Array, Flag
from ..adjoints._base import AbstractAdjoint
from ..adjoints.implicit.adjoint import ImplicitAdjoint
from ._base import AbstractSolver, Request, Status
from ._problem import AbstractProblem, FunctionWithAux
from ._roots import given


class _State(Record):
    y: Any
    inner: Any
    aux: list[Array]
    steps: Int[Array, ""]
    done: Bool[Array, ""]
    result: optx.RESULTS


class OptimistixSolver(AbstractSolver[AbstractProblem, _State]):
    """It stops, and reports, just as it would in Optimistix's own functions."""

    inner: optx.AbstractIterativeSolver

    def _idles(self) -> bool:
        return False

    def _check(
        self, request: Request, options: dict | None, bounded: bool, adjoint: object
    ) -> None:
        ours = "`LBFGS`" if request.name == "minimise" else "`Anderson`"
        if bounded or request.history:
            raise ValueError(
                f"`{'history' if request.history else 'bounds'}` needs treeloops' {ours}, but "
                f"the solver is Optimistix's `{type(self.inner).__name__}`."
            )
        if request.progress and not isinstance(adjoint, AbstractAdjoint | ImplicitAdjoint):
            raise ValueError(f"`progress` needs treeloops' {ours}, or one of its adjoints.")

    def _ending(
        self, fn: FunctionWithAux, y: Any, args: None, options: dict, inner: object, tags: frozenset
    ) -> tuple[Flag, optx.RESULTS]:
        done, result = self.inner.terminate(fn, y, args, options, inner, tags)
        finite = jnp.all(jnp.stack([jnp.all(jnp.isfinite(x)) for x in jtu.tree_leaves(y)]))
        return jnp.asarray(done), optx.RESULTS.where(finite, result, optx.RESULTS.nonfinite)

    def init(
        self,
        fn: FunctionWithAux,
        y: Any,
        args: None,
        options: dict,
        f_struct: object,
        aux_struct: list,
        tags: frozenset,
    ) -> _State:
        if any(map(jnp.iscomplexobj, jtu.tree_leaves(y))):
            warnings.warn(
                "Optimistix does not vouch for its solvers on complex numbers. Use treeloops' "
                "own, or split `y0` into real and imaginary parts.",
                stacklevel=1,
            )
        inner = self.inner.init(fn, y, args, options, f_struct, aux_struct, tags)
        aux = [jnp.zeros(x.shape, x.dtype) for x in aux_struct]
        return _State(y, inner, aux, jnp.array(0), *self._ending(fn, y, args, options, inner, tags))

    def step(
        self, fn: FunctionWithAux, y: Any, args: None, options: dict, state: _State, tags: frozenset
    ) -> tuple[Any, _State, list[Array]]:
        y, inner, aux = self.inner.step(fn, state.y, args, options, state.inner, tags)
        # Optimistix asks about the new state at the point before the step.
        ending = self._ending(fn, state.y, args, options, inner, tags)
        return y, _State(y, inner, aux, state.steps + 1, *ending), aux

    def terminate(
        self, fn: FunctionWithAux, y: Any, args: None, options: dict, state: _State, tags: frozenset
    ) -> tuple[Flag, optx.RESULTS]:
        return state.done | (state.result != optx.RESULTS.successful), state.result

    def _status(self, state: _State) -> Status:
        return Status(state.steps.astype(jnp.int32), state.steps.astype(jnp.int32), {})

    def _solution(
        self, problem: AbstractProblem, y0: Any, options: dict, state: _State, request: Request
    ) -> optx.Solution:
        cut_short = ~state.done & (state.result == optx.RESULTS.successful)
        result = optx.RESULTS.where(
            cut_short, optx.RESULTS.nonlinear_max_steps_reached, state.result
        )
        y, aux, stats = self.inner.postprocess(
            problem, state.y, state.aux, None, options, state.inner, frozenset(), result
        )
        # Its last `aux` may come from a step that it rejected. The derivative is the solution's.
        aux = problem.function.differentiable_aux(to_vector(y), lax.stop_gradient(aux))
        stats = {"num_steps": state.steps, "max_steps": request.max_steps, **stats}
        sol = optx.Solution(y, result, aux, stats, state.inner)
        return result.error_if(sol, result != optx.RESULTS.successful) if request.throw else sol

    def _tolerances(self) -> dict[str, ArrayLike | None]:
        return {"rtol": self.inner.rtol, "atol": given(self.inner.atol)}

    def _reopened(self, problem: AbstractProblem, state: _State) -> _State:
        return state.replace(done=jnp.zeros_like(state.done))
