"""Reduces a value over the lanes of a `vmap`, so that all take one branch or stop together.

A *lane* is one element of a `vmap`'s batch. If the predicate of a `cond` or a `while_loop` differs
between lanes, JAX runs both branches, or masks every step. A predicate that comes from these
functions has no batch axis, so the control flow stays real.

Batch compaction runs the unfinished lanes in smaller groups, and the reduction then covers only one
group. Every caller must be correct for any grouping of the lanes. That is why these two batching
rules, unlike a user's, do not prevent compaction.
"""

import jax
import jax.numpy as jnp

from .._jax import Array, Flag, Size


@jax.custom_batching.custom_vmap
def across_lanes(x: Array) -> Array:
    """Returns the maximum of `x` over the lanes of every enclosing `vmap`, with no batch axis."""
    return x


@across_lanes.def_vmap
def _(size: Size, _: object, x: Array) -> tuple[Array, bool]:
    nothing = jnp.zeros(x.shape[1:], x.dtype)
    # The rule calls the function again, to reduce over any `vmap` that is further out.
    return across_lanes(nothing if size == 0 else jnp.max(x, axis=0)), False


@jax.custom_batching.custom_vmap
def in_any_lane(flag: Flag) -> Flag:
    """Whether `flag` has a batch axis and is set in some lane. Outside `vmap` this is false."""
    return jnp.zeros_like(flag)


@in_any_lane.def_vmap
def _(_: Size, __: object, flag: Flag) -> tuple[Flag, bool]:
    return across_lanes(jnp.any(flag, axis=0)), False
