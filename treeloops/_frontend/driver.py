"""The one loop behind every public function: it is traced into a program, or run in Python."""

import dataclasses
from collections.abc import Callable
from typing import Any

from .. import _jax
from .._arguments.checks import predicate
from .._ir.program import Origin
from .._jax import Flag
from .._jax.source import Site
from .._memory.cost_model import cost_model
from .._memory.plan import Budget
from .buffers import overflows
from .build import Builder
from .carry import TracedLoop
from .eager import run_in_python
from .keys import check_key_reuse
from .loop import Loop, LoopResult


def _stopping_on_overflow(cond_fun: Callable) -> Callable:
    """A loop that waits for a full Buffer to grow would otherwise never get to raise."""

    def cond(carry: Any) -> Flag:
        holds = predicate(cond_fun(carry))
        for failure in overflows(carry):
            holds &= ~failure.happened
        return holds

    return cond


def drive(loop: Loop, budget: Budget) -> LoopResult:
    """Runs a loop, whose gradient keeps within `budget`. Its errors are left to the caller."""
    budget.check(loop.max_steps)
    if loop.max_steps is None and loop.cond_fun is not None:
        loop = loop.replace(cond_fun=_stopping_on_overflow(loop.cond_fun))
    result, before = None, overflows(loop.init)
    if _jax.flag("jax_disable_jit") and not _jax.is_staging():
        result = run_in_python(loop)
    if result is None:
        traced = TracedLoop(loop.cond_fun, loop.step, loop.init)
        check_key_reuse(loop.cond_fun, loop.step, traced.carry)
        settings, site = loop._settings, loop._site or Site.here()
        options = settings.unroll, settings.batch_size, settings.idles
        origin = Origin(settings.function, site, budget, cost_model(), *options)
        result = Builder(traced, settings, loop._chunk, origin).run()
    if loop._settings.progress is not None and loop._chunk is None:
        loop._settings.progress.close(result.num_steps, result.carry)
    return dataclasses.replace(result, _failures=(*result._failures, *before))
