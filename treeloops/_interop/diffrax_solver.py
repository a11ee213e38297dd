"""A wrapper around one of Diffrax's solvers, which marks the operations of each step.

`rejected_steps.py` finds a step's operations by that mark, and `diffrax_stages.py` subclasses the
wrapper to take the step in its own way.
"""

from typing import Any

import diffrax
import jax

from .._jax import PREFIX

# The `named_scope` in which the solver takes its step.
TRIAL_SCOPE = PREFIX + "trial"


class MarkedSolver(diffrax.AbstractWrappedSolver):
    """Behaves like `solver`, and takes each step inside `TRIAL_SCOPE`."""

    solver: diffrax.AbstractSolver  # pyright: ignore[reportIncompatibleVariableOverride]

    def __getattr__(self, name: str) -> Any:
        """Forwards to `solver`. An event's condition gets this object, and may read anything."""
        if name == "solver" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.solver, name)

    @property
    def term_structure(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.solver.term_structure

    @property
    def interpolation_cls(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.solver.interpolation_cls

    def order(self, terms: Any) -> Any:
        return self.solver.order(terms)

    def strong_order(self, terms: Any) -> Any:
        return self.solver.strong_order(terms)

    def error_order(self, terms: Any) -> Any:
        return self.solver.error_order(terms)

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return self.solver.func(terms, t0, y0, args)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        return self.solver.init(terms, t0, t1, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        with jax.named_scope(TRIAL_SCOPE):
            return self._step(terms, t0, t1, y0, args, solver_state, made_jump)

    def _step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        return self.solver.step(terms, t0, t1, y0, args, solver_state, made_jump)
