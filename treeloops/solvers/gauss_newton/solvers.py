"""The public classes `LevenbergMarquardt` and `Newton`, which share one step."""

from typing import Any, ClassVar

import jax.numpy as jnp
import optimistix as optx

from ..._frontend.vectors import choose, dtype_of, from_vector, ravel, to_vector, unravel
from ..._jax import Flag
from ..._rewrites.precision import precise
from .._base import Outcome, Status
from .._in_optimistix import AbstractPlainSolver, solution_of
from .._reasons import StopReason
from .._tolerances import is_close
from ..problems.base import FunctionWithAux
from ..problems.residuals import AbstractResiduals, LeastSquares, Roots
from .jacobian import Flat
from .model import Model
from .state import Goal, State, start
from .step import step


class _AbstractDamped(AbstractPlainSolver[AbstractResiduals, State]):
    _IS_ROOT: ClassVar[bool]

    def _start(self, problem: AbstractResiduals, y0: Any, options: dict) -> State:
        for name in options or ():
            raise ValueError(
                f"`{type(self).__name__}` takes no options, but got `{name}`. It chooses the mode "
                "of its Jacobian itself, and treeloops' functions take `bounds=(lower, upper)`."
            )
        y, box = to_vector(y0), problem.box
        valid = jnp.array(True) if box is None else box.is_valid()
        inside = y if box is None else choose(valid, box.project(y), y)
        return start(Model(problem, y), ravel(inside), self._IS_ROOT, valid)

    def _step(self, problem: AbstractResiduals, y0: Any, options: dict, state: State) -> State:
        like, tolerances = to_vector(y0), (self.rtol, self.atol)
        is_exact = self.rtol is None and self.atol is None

        def meets(before: Flat, after: Flat) -> Flag:
            if is_exact:
                return jnp.array(False)
            return is_close(y0, unravel(like, after), unravel(like, before), *tolerances, self.norm)

        given = (jnp.asarray(0 if x is None else x).astype(dtype_of(like)) for x in tolerances)
        problem = problem.replace(graph=precise(problem.graph)) if is_exact else problem
        return step(Model(problem, like), Goal(self._IS_ROOT, meets, *given), state)

    def _status(self, state: State) -> Status:
        best = state.current
        figures = {"loss": best.norm**2 / 2, "grad_norm": best.grad_norm}
        figures = {"residual_norm": best.residual_norm} if self._IS_ROOT else figures
        return Status(state.done, state.evaluations, state.iterations, figures)

    def _finish(self, problem: AbstractResiduals, y0: Any, options: dict, state: State) -> Outcome:
        figures, held = self._status(state).figures, None
        # A root on a bound is still a root, and moves as one.
        if problem.box is not None and not self._IS_ROOT:
            held = unravel(to_vector(y0), state.current.held.astype(state.current.y.dtype))
        return Outcome(
            solution_of(self._iterate(y0, state), state.current.aux, state, figures), held
        )

    def _reopen(self, state: State) -> State:
        has_begun = jnp.isfinite(state.current.norm)
        again = state.proposal.replace(y=state.current.y, is_start=jnp.ones_like(state.done))
        reason = StopReason.max_steps_reached
        new = {"done": ~has_begun, "restarts": 0 * state.restarts, "reason": reason}
        return choose(has_begun, state.replace(proposal=again, verdict=reason, **new), state)

    def _pose(self, fn: FunctionWithAux, y: Any, args: Any, options: dict) -> AbstractResiduals:
        return (Roots if self._IS_ROOT else LeastSquares).of(fn, y, args, True)

    def _iterate(self, like: Any, state: State) -> Any:
        return from_vector(like, unravel(to_vector(like), state.current.y))


class LevenbergMarquardt(_AbstractDamped, optx.AbstractLeastSquaresSolver):
    """Gauss-Newton steps, damped where the residuals are far from linear, within any bounds.

    It runs in [`least_squares`][treeloops.least_squares] and in `optimistix.least_squares`. It
    scales the Jacobian's columns, so the parameters may have any units, and factorises the Jacobian
    by QR. With about a thousand parameters or more, it uses products with the Jacobian instead.
    With no tolerance it converges as far as the dtype allows. Tolerances are traced.

    Args:
        rtol: With `atol`, stop when an undamped step changes `y` by less than
            `atol + rtol * |y|`, and the loss by a share below the larger of the two. If only one is
            given, the other is zero.
        atol: See `rtol`. Residuals that are all below `atol` also meet the test on the loss.

    Example:
        ```python
        t = jnp.arange(4.0)
        misfit = lambda rate, seen: jnp.exp(-rate * t) - seen
        sol = tl.least_squares(misfit, tl.LevenbergMarquardt(), 1.0, 0.5**t)
        assert jnp.isclose(sol.value, jnp.log(2))
        ```
    """

    _IS_ROOT = False


class Newton(_AbstractDamped, optx.AbstractRootFinder):
    """Newton's method, damped as in Levenberg-Marquardt wherever a full step would not help.

    It runs in [`root_find`][treeloops.root_find] and in `optimistix.root_find`. It scales both the
    equations and the unknowns, and with about a thousand unknowns or more it forms no matrix. With
    no tolerance it succeeds only where rounding explains every residual. Tolerances are traced.

    Args:
        rtol: With `atol`, also stop when a full step changes `y` by less than `atol + rtol * |y|`,
            and leaves every residual below `atol`. Without `atol`, that step must instead remove
            nine tenths of the residuals.
        atol: See `rtol`. Give it if `fn` is less accurate than its dtype.

    Example:
        ```python
        sol = tl.root_find(lambda y, a: jnp.arctan(y - a), tl.Newton(), 30.0, 2.0)
        assert jnp.isclose(sol.value, 2)
        ```
    """

    _IS_ROOT = True
