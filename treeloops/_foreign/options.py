"""The arguments of `rewrite_loops`, and the call that runs one rewritten loop under them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._frontend.errors.failures import raise_failures
from .._frontend.loop import Condition, Loop, LoopResult, Settings, Step
from .._jax import Array, Constant, Size
from ..adjoints._base import AbstractAdjoint, run_loop


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked arguments of `rewrite_loops`."""

    max_steps: Size | None
    # The cache of compiled functions compares options, and may do so while Python exits, when
    # Modules can no longer be compared. So the adjoint counts by its `id`.
    adjoint: AbstractAdjoint = dataclasses.field(compare=False)
    adjoint_id: int
    batch_size: int | None
    only: Callable[[str], object] | None

    def run(self, cond: Condition | None, step: Step, init: Any, settings: Settings) -> LoopResult:
        """Runs a loop under the adjoint, and raises the errors that its steps found."""
        settings = dataclasses.replace(settings, batch_size=self.batch_size)
        result, failures = run_loop(self.adjoint, Loop(cond, step, init, settings))
        return raise_failures(dataclasses.replace(result, _failures=()), failures, init)


def as_arrays(operands: Sequence[Constant]) -> list[Array]:
    """Returns `operands` as JAX arrays. The literals of a jaxpr are Python or NumPy values."""
    # The tangent of an integer has a dtype that only a NumPy array can have.
    return [x if jax.typeof(x).dtype == jax.dtypes.float0 else jnp.asarray(x) for x in operands]
