"""Runs Diffrax's solve on treeloops' loop.

`diffrax.diffeqsolve` lets its adjoint supply two `while` loops: an outer one over the solver's
steps, and an inner one over the times that a step saves. `DiffraxAdjoint` supplies ours for both.
It also changes the solver's own loop over its stages, so that every mode of differentiation works.
Diffrax is optional, so this module is imported only when it is needed.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import diffrax
import equinox as eqx
import jax.tree_util as jtu

from .._arguments.types import BoolScalar
from .._memory.cost_model import cost_model
from ..adjoints._base import AbstractAdjoint, WhileLoop, WhileLoopFunction
from ..adjoints._checkpoint import RecursiveCheckpointAdjoint
from ..adjoints._direct import DirectAdjoint
from .diffrax_solver import MarkedSolver
from .diffrax_stages import is_explicit, with_fixed_stages
from .rejected_steps import without_rejected_steps

_Carry = TypeVar("_Carry")


def _for_every_mode(solver: diffrax.AbstractSolver) -> diffrax.AbstractSolver:
    """Returns `solver`, with each loop over Runge-Kutta stages changed to have forward mode too.

    By default that loop has a `custom_vjp`, and so only reverse mode. A `scan_kind` that the user
    has chosen is left alone.
    """
    # `isinstance` would also accept a solver that only wraps one of these classes.
    has_stages = lambda x: issubclass(type(x), (diffrax.AbstractRungeKutta, diffrax.AbstractSRK))

    def with_scan(x: Any) -> Any:
        if not has_stages(x) or x.scan_kind is not None:
            return x
        # The two classes have different names for a `lax.scan` over the stages.
        kind = "lax" if isinstance(x, diffrax.AbstractSRK) else "bounded"
        return eqx.tree_at(lambda x: x.scan_kind, x, kind, is_leaf=lambda x: x is None)

    return jtu.tree_map(with_scan, solver, is_leaf=has_stages)


def _as_diffrax_calls_it(
    adjoint: AbstractAdjoint, may_reject: bool = False, batch_size: int | None = None
) -> WhileLoopFunction:
    """Returns a `while` loop under `adjoint`, which ignores the options for Equinox's loop.

    `may_reject` says that the body is a step of the solver which the controller may reject.
    """

    def while_loop(
        cond_fun: Callable[[_Carry], BoolScalar],
        body_fun: Callable[[_Carry], _Carry],
        init: _Carry,
        *,
        max_steps: int | None,
        **_: object,
    ) -> _Carry:
        body_fun = without_rejected_steps(body_fun) if may_reject else body_fun
        loop = WhileLoop(adjoint, "diffeqsolve", batch_size)
        return loop(cond_fun, body_fun, init, max_steps=max_steps)

    return while_loop


def _saving_loop(
    cond_fun: Callable[[_Carry], BoolScalar],
    body_fun: Callable[[_Carry], _Carry],
    init: _Carry,
    **options: Any,
) -> _Carry:
    """Runs the loop over the times that one step of the solver saves.

    This loop's tape, its store of values for the backward pass, is kept for every step of the outer
    loop, and so has to be small. The body is rematerialised, which leaves only indices on the tape.
    """
    adjoint = RecursiveCheckpointAdjoint(tape_bytes=cost_model().diffrax.saving_tape_bytes)
    body_fun = eqx.filter_checkpoint(body_fun, prevent_cse=False)
    return _as_diffrax_calls_it(adjoint)(cond_fun, body_fun, init, **options)


class DiffraxAdjoint(diffrax.AbstractAdjoint):
    """What [`diffrax_adjoint`][treeloops.diffrax_adjoint] returns."""

    # Pickles record this module name. `_stored.py` finds the class, wherever its file moves.
    __module__ = "treeloops._stored"

    adjoint: AbstractAdjoint
    batch_size: int | None = eqx.field(static=True, default=None)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # Format 2 had no `batch_size`.
        vars(self).update({"batch_size": None} | fields)

    def loop(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        *,
        terms: Any,
        solver: diffrax.AbstractSolver,
        throw: bool,
        passed_solver_state: bool,
        passed_controller_state: bool,
        **arguments: Any,
    ) -> Any:
        """Runs the solve. `diffeqsolve` calls this, with the arguments of Diffrax's own loop."""
        is_unsafe = lambda x: isinstance(x, diffrax.UnsafeBrownianPath)
        replays = not isinstance(self.adjoint, DirectAdjoint)
        if replays and any(map(is_unsafe, jtu.tree_leaves(terms, is_leaf=is_unsafe))):
            raise ValueError(
                "A replayed step may draw other noise from an `UnsafeBrownianPath`. Use a "
                "`VirtualBrownianTree`, or `diffrax_adjoint(treeloops.DirectAdjoint())`, which "
                "replays nothing."
            )
        if is_explicit(solver):
            start = arguments["args"], arguments["init_state"], arguments["t1"]
            solver, arguments["init_state"] = with_fixed_stages(solver, terms, *start)
        else:
            solver = MarkedSolver(_for_every_mode(solver))
        controller = arguments["stepsize_controller"]
        may_reject = type(controller) not in (diffrax.ConstantStepSize, diffrax.StepTo)
        # `_loop` is what Diffrax gives its adjoints to call.
        return self._loop(
            terms=terms,
            solver=solver,
            outer_while_loop=_as_diffrax_calls_it(self.adjoint, may_reject, self.batch_size),
            inner_while_loop=_saving_loop,
            **arguments,
        )
