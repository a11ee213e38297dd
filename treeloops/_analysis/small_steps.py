"""Deciding whether a loop's step is small, and so runs best with the lanes of a `vmap` last.

The question is asked of the user's own step, and again of each batch of it. Every derivative
inherits the answer, so a replay has the arithmetic of the first pass.
"""

import math
from collections.abc import Iterable

from .._ir.access import is_read, is_write
from .._ir.program import Program
from .._jax import Aval, Eqn, avals_of, ops
from .._jax.graph import anywhere_in
from .._jax.products import product_axes
from .._memory.cost_model import LayoutCosts


def _entries(avals: Iterable[Aval]) -> int | float:
    """Returns the size of the largest of `avals`, which is infinite if it is symbolic."""
    sizes = (math.prod(getattr(aval, "shape", ())) for aval in avals)
    return max((size if isinstance(size, int) else math.inf for size in sizes), default=0)


def is_small(eqns: Iterable[Eqn], costs: LayoutCosts) -> bool:
    """Whether `eqns` compute only on small arrays. They may read and write rows of large ones."""

    def is_large(eqn: Eqn) -> bool:
        if ops.inner_jaxprs(eqn) or is_write(eqn) or ops.is_indexing(eqn):
            return False
        touched = eqn.outvars if is_read(eqn) else [*eqn.invars, *eqn.outvars]
        return ops.is_convolution(eqn) or _entries(avals_of(touched)) > costs.most_entries

    return costs.most_entries > 0 and not any(anywhere_in(eqn, is_large) for eqn in eqns)


def stays_small(batched: Program) -> bool:
    """Whether a small step that has just been batched is still best run with its lanes last.

    It is not if each lane multiplies by a matrix of its own that is too long to write out. XLA's
    loop over such products is the quicker.
    """
    origin, key = batched.origin, batched.primal_lanes

    def is_long(eqn: Eqn) -> bool:
        if not ops.is_product(eqn):
            return False
        left, right = product_axes(eqn)
        terms = math.prod(avals_of(eqn.invars)[0].shape[axis] for axis in left.summed)
        return (
            bool(left.batch and left.free + right.free) and terms > origin.model.layout.most_terms
        )

    if not batched.is_small:
        return False
    if not (batched.has_backward and key in origin.small_batches):
        origin.small_batches[key] = not any(anywhere_in(e, is_long) for e in batched.step.eqns)
    return origin.small_batches[key]
