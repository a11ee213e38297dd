"""Reserving the rows of a Buffer for the entries of an append.

A Buffer is the public array with a length and a fixed capacity. `reserve_rows` takes the length and
says where the new entries go, and a separate write then stores them. The reservation is a primitive
so that a loop can find it in its body. The loop can then prove that the Buffer only grows, and can
report the entries that did not fit once, at its end.
"""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .. import _jax
from .._jax import Array, Aval, Axis, Dim, Eqn, Flag, Index, batching
from .errors import SUBSTITUTES_NAN, Error, check, gate
from .rows import to_front

# Who raises the error for an entry that does not fit: nobody, the enclosing loop, or the
# reservation itself. "nobody" is for a Buffer that drops such entries. A loop switches to "itself"
# for a reservation inside a call that the loop cannot rewrite.
Reporter = Literal["nobody", "loop", "itself"]

reserve_rows_p = _jax.new_primitive("reserve_rows", multiple_results=True)


def reserve_rows(
    length: Index, wanted: Flag, capacity: Index, *, reporter: Reporter, error: Error
) -> list[Array]:
    """Assigns the next free rows to the entries that are flagged in `wanted`.

    `wanted` has the shape of `length`, or one more trailing axis for several entries. If a wanted
    entry does not fit in `capacity`, the `reporter` raises `error`.

    Returns:
        The row of each entry, which is -1 if the entry is not wanted or does not fit; the new
            length; and whether any wanted entry did not fit.
    """
    args = (jnp.asarray(length, jnp.int32), wanted, jnp.asarray(capacity, jnp.int32))
    return reserve_rows_p.bind(*_jax.vary_alike(*args), reporter=reporter, error=error)


def is_left_to_the_loop(eqn: Eqn) -> bool:
    """Whether `eqn` is a reservation whose overflow the enclosing loop has to report."""
    return eqn.primitive is reserve_rows_p and eqn.params["reporter"] == "loop"


def is_silent_reservation(eqn: Eqn) -> bool:
    """Whether `eqn` is a reservation that raises nothing by itself, and so is safe to move."""
    return eqn.primitive is reserve_rows_p and eqn.params["reporter"] != "itself"


def reporting_itself(eqn: Eqn) -> Eqn:
    """Returns the reservation `eqn`, changed so that it raises its own overflow."""
    return eqn.replace(params={**eqn.params, "reporter": "itself"})


def overflow_of(eqn: Eqn) -> Error:
    """Returns the error to raise if the reservation `eqn` overflows."""
    return eqn.params["error"]


def _reserve_rows(
    length: Index, wanted: Flag, capacity: Index, *, reporter: Reporter, error: Error
) -> list[Array]:
    """Implements `reserve_rows_p`."""
    if wanted.ndim == length.ndim:
        fits = wanted & (length < capacity)
        rows, count, lost = length, fits.astype(jnp.int32), wanted & ~fits
    else:
        # Each wanted entry gets the number of wanted entries before it.
        ahead = jnp.cumsum(wanted, axis=-1, dtype=jnp.int32) - 1
        fits = wanted & (ahead < (capacity - length)[..., None])
        rows, count = length[..., None] + ahead, jnp.sum(fits, axis=-1, dtype=jnp.int32)
        lost = jnp.any(wanted & ~fits, axis=-1)
    grown = length + count
    # If errors give NaN, a gate would make the length the largest integer, so it is left out.
    if reporter == "itself" and not SUBSTITUTES_NAN:
        grown = gate(check(lost, error), grown)
    return [jnp.where(fits, rows, -1), grown, lost]


def _types(length: Aval, wanted: Aval, _: Aval, **__: object) -> list[Aval]:
    """Returns the types of the rows, of the new length, and of the overflow flag."""
    # A constant has no mesh, and `vmap` over an explicit axis needs its results to have one.
    mesh = wanted.sharding.mesh if length.sharding.mesh.empty else length.sharding.mesh
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh

    def like(aval: Aval, dtype: DTypeLike) -> Aval:
        sharding = aval.sharding.update(mesh=mesh)
        return aval.update(dtype=np.dtype(dtype), weak_type=False, sharding=sharding)

    return [like(wanted, np.int32), like(length, np.int32), like(length, bool)]


def _batch(axis: Axis, args: Sequence[Array], dims: Sequence[Dim], **params: Any) -> tuple:
    if all(dim is None for dim in dims):
        return reserve_rows_p.bind(*args, **params), [None] * 3
    # The capacity comes from a shape, and so never has a batch axis.
    length, wanted = (to_front(axis, args[i], dims[i], args) for i in (0, 1))
    return reserve_rows(length, wanted, args[2], **params), [0] * 3


reserve_rows_p.def_abstract_eval(_types)
_jax.lower_with(reserve_rows_p, _reserve_rows)
_jax.define_no_derivative(reserve_rows_p)
batching.fancy_primitive_batchers[reserve_rows_p] = _batch
