"""Reduces a value over the lanes of a `vmap`, so that all take one branch or stop together.

A *lane* is one element of a `vmap`'s batch. If the predicate of a `cond` or a `while_loop` differs
between lanes, JAX runs both branches, or masks every step. A predicate that comes from
`across_lanes` has no batch axis, so the control flow stays real.

Batch compaction runs the unfinished lanes in smaller groups, and the reduction then covers only one
group. Every caller must be correct for any grouping of the lanes. That is why this batching
rule, unlike a user's, does not prevent compaction.
"""

import jax
import jax.numpy as jnp

from .._jax import Array, Size


@jax.custom_batching.custom_vmap
def across_lanes(x: Array) -> Array:
    """Returns the maximum of `x` over the lanes of every enclosing `vmap`, with no batch axis."""
    return x


@across_lanes.def_vmap
def _(size: Size, _: object, x: Array) -> tuple[Array, bool]:
    nothing = jnp.zeros(x.shape[1:], x.dtype)
    # The rule calls the function again, to reduce over any `vmap` that is further out.
    return across_lanes(nothing if size == 0 else jnp.max(x, axis=0)), False
