"""Runs the one loop behind every public function, as a program or else in Python.

A built-in adjoint calls `drive` with a `Loop`, which holds the user's functions and first carry,
and with the memory budget for the gradient. The loop is traced (`carry.py`) and bound as a program
(`build.py`), or under `jax.disable_jit` is run step by step (`eager.py`). A `LoopResult` comes out.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.tree_util as jtu

from .. import _jax
from .._arguments.checks import predicate
from .._ir.origin import Origin
from .._jax import Flag
from .._jax.source import Site
from .._memory.budget import Budget
from .._memory.cost_model import cost_model
from .buffers import overflows
from .build import Builder
from .carry import TracedLoop
from .eager import run_in_python
from .keys import check_key_reuse
from .loop import Condition, Loop, LoopResult


def _stopping_on_overflow(cond_fun: Condition) -> Condition:
    """Returns `cond_fun`, changed to be false once a Buffer in the carry has overflowed.

    A loop raises its errors at its end. With no step limit, a loop that waits for a full Buffer to
    grow would never get there.
    """

    def cond(carry: Any) -> Flag:
        holds = predicate(cond_fun(carry))
        for failure in overflows("carry", carry):
            holds &= ~failure.happened
        return holds

    return cond


# An adjoint's own way to run a loop. Its second argument traces the loop from any first carry, and
# returns the `Builder` for that trace.
Runner = Callable[[Loop, Callable[[Any], Builder]], LoopResult]


def drive(loop: Loop, budget: Budget, runner: Runner | None = None) -> LoopResult:
    """Runs a loop whose gradient keeps within `budget`, by `runner` if one is given.

    The run-time errors are returned in the result, and the caller has to raise them.
    """
    budget.check(loop.max_steps)
    if loop.max_steps is None and loop.cond_fun is not None:
        loop = loop.replace(cond_fun=_stopping_on_overflow(loop.cond_fun))
    settings, site = loop._settings, loop._site or Site.here()

    def builder(init: Any) -> Builder:
        traced = TracedLoop(loop.cond_fun, loop.step, init)
        # A runner may trace the loop again from another carry, but one check is enough.
        if init is loop.init:
            check_key_reuse(loop.cond_fun, loop.step, traced.carry)
        options = settings.unroll, settings.batch_size, settings.idles
        report: dict[str, Any] = {"place": settings.place, "rewritten": settings.rewritten}
        origin = Origin(settings.function, site, budget, cost_model(), *options, **report)
        return Builder(traced, settings, loop._chunk, origin)

    result, earlier_overflows = None, overflows("carry", loop.init)
    if _jax.flag("jax_disable_jit") and not _jax.is_staging():
        result = run_in_python(loop)
    # A Python loop has only the plain derivative. A runner may define another one, so the loop is
    # traced after all if the result holds a tracer, and so may be under differentiation.
    if result is None or (runner and any(map(_jax.is_traced, jtu.tree_leaves(result)))):
        result = runner(loop, builder) if runner else builder(loop.init).run()
    if settings.progress is not None and loop._chunk is None:
        settings.progress.close(result.num_steps, result.carry)
    return dataclasses.replace(result, _failures=(*earlier_overflows, *result._failures))
