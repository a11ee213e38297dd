"""The stages of Diffrax's explicit Runge-Kutta methods, in a form that is quick to differentiate.

Many methods reuse the last slope of one step as the first slope of the next ("first same as last"),
so the first step of a solve has one stage more than the others. Diffrax therefore runs the stages
in a loop whose start is traced, and every way to differentiate that loop has a conditional at each
stage.

`with_fixed_stages` takes a solver and the first state of a solve. It evaluates that extra stage
before the solve, and returns a `FixedStages` solver whose steps all have the same number of stages.
Here a *slope* is a value of the vector field, and `k` is a slope times the step's control, which
for an ODE is the step size.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax import lax

from .._jax import Array, Jaxpr, ops, types_of
from .._memory.cost_model import cost_model
from .._memory.sizes import num_bytes
from .diffrax_solver import MarkedSolver

# Maps a stage's time, as a share of the step, and its `y` to the slope and the `k` there. The slope
# is `None` for a method that does not reuse it.
_Evaluate = Callable[[Any, Any], tuple[Any, Any]]


def is_explicit(solver: diffrax.AbstractSolver) -> TypeGuard[diffrax.AbstractERK]:
    """Whether `solver` is an explicit Runge-Kutta method whose step `FixedStages` can reproduce.

    The solver must have Diffrax's own methods, no `scan_kind` from the user, and a single real
    tableau whose first stage is at the start of the step.
    """
    # `isinstance` alone would also accept a solver that only wraps such a method.
    if not isinstance(solver, diffrax.AbstractERK) or not issubclass(
        type(solver), diffrax.AbstractERK
    ):
        return False
    stock = all(
        getattr(type(solver), name) is getattr(diffrax.AbstractERK, name)
        for name in ("init", "step", "func")
    )
    if not (stock and solver.scan_kind is None):
        return False
    tableau = solver.tableau
    if not isinstance(tableau, diffrax.ButcherTableau) or tableau.c1:
        return False
    return not any(
        map(np.iscomplexobj, (*tableau.a_lower, tableau.b_sol, tableau.b_error, tableau.c))
    )


def _weighted(weights: np.ndarray, ks: Sequence[Any]) -> Any:
    """Returns the weighted sum of the PyTrees `ks`, leaving out the terms whose weight is zero."""

    def total(*leaves: Array) -> Array:
        terms = [float(w) * k for w, k in zip(weights, leaves) if w]
        return functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(leaves[0])

    return jtu.tree_map(total, *ks)


def _unrolled(tableau: diffrax.ButcherTableau, evaluate: _Evaluate, y0: Any, k0: Any) -> tuple:
    """Evaluates the stages after the first in a Python loop, given the first stage's `k0`.

    Returns the last stage's `y`, its slope, and the list of the `k` of every stage.
    """
    y, slope, ks = y0, None, [k0]
    for row, share in zip(tableau.a_lower, tableau.c):
        y = jtu.tree_map(jnp.add, y0, _weighted(row, ks))
        slope, k = evaluate(float(share), y)
        ks.append(k)
    return y, slope, ks


def _rolled(tableau: diffrax.ButcherTableau, evaluate: _Evaluate, y0: Any, k0: Any) -> tuple:
    """Computes the results of `_unrolled` in a `lax.scan`, which compiles the field only once."""
    n = tableau.num_stages
    rows = np.stack([np.pad(row, (0, n - len(row))) for row in tableau.a_lower])

    def stage(carry: tuple, x: tuple) -> tuple:
        (_, _, stack), (i, row, share) = carry, x
        add = lambda y, ks: y + jnp.tensordot(row.astype(ks.dtype), ks, 1, precision="highest")
        slope, k = evaluate(share, y := jtu.tree_map(add, y0, stack))
        return (y, slope, jtu.tree_map(lambda ks, k: ks.at[i].set(k), stack, k)), None

    slope = jtu.tree_map(jnp.zeros_like, jax.eval_shape(evaluate, 1.0, y0)[0])
    stack = jtu.tree_map(lambda k: jnp.zeros((n, *k.shape), k.dtype).at[0].set(k), k0)
    (y, slope, stack), _ = lax.scan(stage, (y0, slope, stack), (np.arange(1, n), rows, tableau.c))
    return y, slope, [jtu.tree_map(lambda ks, i=i: ks[i], stack) for i in range(n)]


def _operations(jaxpr: Jaxpr) -> int:
    """Counts the primitive operations in `jaxpr`, at any depth."""
    return sum(sum(map(_operations, ops.inner_jaxprs(eqn))) or 1 for eqn in jaxpr.eqns)


class FixedStages(MarkedSolver):
    """Wraps `solver`, and takes its steps with a fixed number of stages.

    The first state of the solve must come from `with_fixed_stages`.
    """

    solver: diffrax.AbstractERK  # pyright: ignore[reportIncompatibleVariableOverride]
    # The stages are unrolled if that makes no more operations than this.
    most_unrolled: int = eqx.field(static=True)

    def _step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        """Takes one step, and returns what Diffrax's own `step` would.

        `solver_state` is `None` for a method that reuses no slope. Otherwise it is a pair: whether
        this is the first step, and the slope at `t0`.
        """
        tableau, control = self.solver.tableau, terms.contr(t0, t1)
        assert isinstance(tableau, diffrax.ButcherTableau)

        def like_y(k: Any) -> Any:
            """Gives `k` the shapes and dtypes of `y0`, as Diffrax does when it stores a stage."""
            return jtu.tree_map(lambda y, k: jnp.full_like(y, k), y0, k)

        @jax.jit
        def at(t: Array, y: Any) -> tuple:
            if solver_state is None:
                return None, like_y(terms.vf_prod(t, y, args, control))
            return (slope := terms.vf(t, y, args)), like_y(terms.prod(slope, control))

        reused = lambda: like_y(terms.prod(solver_state[1], control))

        def evaluate(share: Any, y: Any) -> tuple:
            t = t0 + jnp.asarray(share, jnp.result_type(t0, t1)) * (t1 - t0)
            # A stage at the end of the step is at exactly `t1`, which rounding might miss.
            return at(jnp.where(share == 1, t1, t), y)

        if solver_state is None:
            k0 = at(t0, y0)[1]
        elif made_jump is False:
            k0 = reused()
        else:
            # After a jump in the vector field, the slope from the last step is no longer valid.
            k0 = lax.cond(made_jump, lambda: at(t0, y0)[1], reused)
        size = _operations(jax.make_jaxpr(at)(t0, y0).jaxpr) * (tableau.num_stages - 1)
        stages = _unrolled if size <= self.most_unrolled else _rolled
        y1, slope, ks = stages(tableau, evaluate, y0, k0)
        # `ssal`, "solution same as last", says that the last stage's `y` is already the solution.
        if not tableau.ssal:
            y1 = jtu.tree_map(jnp.add, y0, _weighted(tableau.b_sol, ks))
        dense = {"y0": y0, "y1": y1, "k": jtu.tree_map(lambda *k: jnp.stack(k), *ks)}
        state = None if solver_state is None else (False, slope)
        return y1, _weighted(tableau.b_error, ks), dense, state, diffrax.RESULTS.successful


def with_fixed_stages(
    solver: diffrax.AbstractERK, terms: Any, args: Any, state: Any, end: Array
) -> tuple[FixedStages, Any]:
    """Returns the wrapped solver, and the first state of the solve prepared for it.

    If the method reuses slopes, the state gains the slope at the start. That slope is not evaluated
    if the user's state already has one, or if the solve starts at its `end` time.
    """
    if state.solver_state is not None:
        first, slope = state.solver_state
        fresh = lambda: terms.vf(state.tprev, state.y, args)
        started = lax.cond(first & (state.tprev < end), fresh, lambda: slope)
        state = eqx.tree_at(lambda state: state.solver_state, state, (first, started))
    costs, arrays = cost_model().diffrax, filter(eqx.is_array, jtu.tree_leaves(state.y))
    tiny = num_bytes(types_of(arrays)) < costs.least_unrolled_state_bytes
    # The stages of a tiny state stay in a loop, which XLA compiles to one kernel.
    return FixedStages(solver, 0 if tiny else costs.most_unrolled_operations), state
