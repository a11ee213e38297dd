"""Diffrax's solve on our loop. Only `diffrax_adjoint` imports this, since Diffrax is optional."""

from collections.abc import Callable
from typing import Any, TypeVar

import diffrax
import equinox as eqx
import jax.tree_util as jtu

from .._memory.cost_model import cost_model
from ._base import AbstractAdjoint, WhileLoop
from ._checkpoint import RecursiveCheckpointAdjoint
from ._diffrax_stages import is_explicit, with_fixed_stages
from ._direct import DirectAdjoint

_Carry = TypeVar("_Carry")


def _for_every_mode(solver: diffrax.AbstractSolver) -> diffrax.AbstractSolver:
    """By default the loop over a step's stages has a `custom_vjp`, and so no forward mode."""
    # To `isinstance`, a solver that wraps another is of that one's class too.
    has_stages = lambda x: issubclass(type(x), (diffrax.AbstractRungeKutta, diffrax.AbstractSRK))

    def opened(x: Any) -> Any:
        if not has_stages(x) or x.scan_kind is not None:
            return x
        # Either is a `lax.scan` over the stages.
        kind = "lax" if isinstance(x, diffrax.AbstractSRK) else "bounded"
        return eqx.tree_at(lambda x: x.scan_kind, x, kind, is_leaf=lambda x: x is None)

    return jtu.tree_map(opened, solver, is_leaf=has_stages)


def _as_diffrax_calls_it(adjoint: AbstractAdjoint) -> Callable:
    def while_loop(
        cond_fun: Callable, body_fun: Callable, init: _Carry, *, max_steps: int | None, **_: object
    ) -> _Carry:
        return WhileLoop(adjoint, "diffeqsolve")(cond_fun, body_fun, init, max_steps=max_steps)

    return while_loop


def _saving_loop(cond_fun: Callable, body_fun: Callable, init: _Carry, **options: Any) -> _Carry:
    """The loop over the times that one step saves. Its tape is stored for every step, so it is
    small, and holds only indices."""
    adjoint = RecursiveCheckpointAdjoint(tape_bytes=cost_model().serial_bytes or None)
    body_fun = eqx.filter_checkpoint(body_fun, prevent_cse=False)
    return _as_diffrax_calls_it(adjoint)(cond_fun, body_fun, init, **options)


class DiffraxAdjoint(diffrax.AbstractAdjoint):
    """What [`diffrax_adjoint`][treeloops.diffrax_adjoint] returns."""

    adjoint: AbstractAdjoint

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
            solver = _for_every_mode(solver)
        # `_loop` is what Diffrax gives its adjoints to call.
        return self._loop(
            terms=terms,
            solver=solver,
            outer_while_loop=_as_diffrax_calls_it(self.adjoint),
            inner_while_loop=_saving_loop,
            **arguments,
        )
