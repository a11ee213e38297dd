"""Wraps one of Optimistix's solvers, so that our driver can run it.

The wrapped solver stops, and reports, just as it would in Optimistix's own functions.
"""

import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import optimistix as optx
from jax import lax
from jaxtyping import Bool, Int

from .._arguments.records import Record
from .._frontend.vectors import to_vector
from .._jax import Array, Flag
from ._base import AbstractSolver, Outcome, Request, Status
from .problems.base import AbstractProblem

_NO_TAGS = frozenset()


class _State(Record):
    y: Any
    inner: Any
    aux: list[Array]
    steps: Int[Array, ""]
    done: Bool[Array, ""]
    result: optx.RESULTS


class OptimistixSolver(AbstractSolver[AbstractProblem, _State]):
    inner: optx.AbstractIterativeSolver
    request: Request = eqx.field(static=True)

    _IDLES = False

    @property
    def rtol(self) -> Any:
        return self.inner.rtol

    @property
    def atol(self) -> Any:
        return self.inner.atol

    def _ending(
        self, problem: AbstractProblem, y: Any, options: dict, inner: object
    ) -> tuple[Flag, optx.RESULTS]:
        """Returns whether the wrapped solver has converged, and its result so far."""
        done, result = self.inner.terminate(problem, y, None, options, inner, _NO_TAGS)
        finite = jnp.all(jnp.stack([jnp.all(jnp.isfinite(x)) for x in jtu.tree_leaves(y)]))
        return jnp.asarray(done), optx.RESULTS.where(finite, result, optx.RESULTS.nonfinite)

    def _start(self, problem: AbstractProblem, y0: Any, options: dict) -> _State:
        if any(map(jnp.iscomplexobj, jtu.tree_leaves(y0))):
            warnings.warn(
                "Optimistix does not vouch for its solvers on complex numbers. Use treeloops' "
                "own, or split `y0` into real and imaginary parts.",
                stacklevel=1,
            )
        plain = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype)
        value, aux = jtu.tree_map(plain, jax.eval_shape(lambda: problem.silent()(y0, None)))
        inner = self.inner.init(problem, y0, None, options, value, aux, _NO_TAGS)
        aux = [jnp.zeros(x.shape, x.dtype) for x in aux]
        return _State(y0, inner, aux, jnp.array(0), *self._ending(problem, y0, options, inner))

    def _step(self, problem: AbstractProblem, y0: Any, options: dict, state: _State) -> _State:
        y, inner, aux = self.inner.step(problem, state.y, None, options, state.inner, _NO_TAGS)
        # Optimistix asks about the new state at the point before the step.
        ending = self._ending(problem, state.y, options, inner)
        return _State(y, inner, aux, state.steps + 1, *ending)

    def _status(self, state: _State) -> Status:
        steps = state.steps.astype(jnp.int32)
        return Status(state.done | (state.result != optx.RESULTS.successful), steps, steps, {})

    def _finish(self, problem: AbstractProblem, y0: Any, options: dict, state: _State) -> Outcome:
        cut_short = ~state.done & (state.result == optx.RESULTS.successful)
        result = optx.RESULTS.where(
            cut_short, optx.RESULTS.nonlinear_max_steps_reached, state.result
        )
        y, aux, stats = self.inner.postprocess(
            problem, state.y, state.aux, None, options, state.inner, _NO_TAGS, result
        )
        # The last `aux` may come from a rejected step, but its derivative must be the solution's.
        aux = problem.differentiable_aux(to_vector(y), lax.stop_gradient(aux))
        stats = {"num_steps": state.steps, "max_steps": self.request.max_steps, **stats}
        sol = optx.Solution(y, result, aux, stats, state.inner)
        failed = result != optx.RESULTS.successful
        return Outcome(result.error_if(sol, failed) if self.request.throw else sol)

    def _reopen(self, state: _State) -> _State:
        return state.replace(done=jnp.zeros_like(state.done))
