"""One interface to every read and write of a table, for the passes that handle them all alike.

A *table* is a large array that a loop accesses a small part at a time. There are two families of
primitives for that: `rows.py` accesses rows, and `slices.py` accesses rectangular windows. The
functions here take an equation of either family, and classify, repeat or convert it.

In both families, the first two operands are the table and the index. The third operand of a write
holds the values.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .. import _jax
from .._jax import Array, Eqn, Flag, Index, Size, avals_of, ops
from .._jax.indexing import Layout
from .rows import Access, each_row, put_p, take, take_p, tap_p, zero_outside
from .slices import Mode, peek_p, read_p, write_p

_TRIM = _jax.PREFIX + "trim"


def is_read(eqn: Eqn) -> bool:
    """Whether `eqn` is a plain read. A `tapped` read also returns its table, so it is not one."""
    return eqn.primitive in (take_p, read_p)


def is_write(eqn: Eqn) -> bool:
    return eqn.primitive in (put_p, write_p)


def mode_of(write: Eqn) -> str:
    """Returns the mode of a write, which is a `rows.Mode` or a `slices.Mode`."""
    return write.params["mode"]


def tapped(read: Eqn, args: Sequence[Array]) -> list[Array]:
    """Evaluates `read` on `args`, and returns the unchanged table and the values that were read.

    If later reads use the returned table, then their transposes all add to one cotangent in place.
    """
    return (tap_p if read.primitive is take_p else peek_p).bind(*args, **read.params)


def write_if(write: Eqn, args: Sequence[Array], when: Flag) -> Array:
    """Evaluates `write` on `args` if `when` is set, and otherwise returns the table unchanged.

    This needs no conditional, since a write at index -1 does nothing.
    """
    table, index, values = args
    if write.primitive is write_p and write.params["layout"].drops:
        # With `drops`, this write is the transpose of one of JAX's gathers. Its own transpose is
        # that gather, which reads a clamped window even at index -1. Masking the values also masks
        # the cotangent that they would get from that read.
        values = jnp.where(when, values, _jax.zeros(jax.typeof(values)))
    operands = _jax.vary_alike(table, jnp.where(when, index, -1), values)
    return write.primitive.bind(*operands, **write.params)


class Windows(NamedTuple):
    """A read or a write, described as the operands and parameters that `slices.py` takes."""

    starts: Index
    layout: Layout
    # Computes a read's result from the values of the windows.
    result: Callable[[Array], Array] = lambda values: values
    # The values that a write puts in the windows, and how it writes them.
    values: Array | None = None
    mode: Mode = "set"


def as_windows(eqn: Eqn, args: Sequence[Array]) -> Windows:
    """Describes a read or a write of either family, with the operands `args`, as windows.

    Windows are the more general family, so a pass such as the undo log needs to handle only them.
    """
    if eqn.primitive is read_p:
        return Windows(args[1], eqn.params["layout"])
    if eqn.primitive is write_p:
        return Windows(args[1], eqn.params["layout"], values=args[2], mode=eqn.params["mode"])
    # The third operand holds the rows of a `put`, or the length from which a `take` gives zeros.
    # The table has `batch` leading batch axes, and an index stands for `width` consecutive rows.
    (table, index, third), access = args, Access.of(eqn)
    batch, width = access.batch, access.width
    # A `put` of several consecutive rows still writes those that fit, but a window is written whole
    # or not at all. So each row of a write is a window of its own.
    rows = each_row(index, width) if is_write(eqn) else index
    window_rows: Size = 1 if is_write(eqn) or width is None else width
    starts = jnp.broadcast_to(rows, (*table.shape[:batch], *jnp.shape(rows)[batch:]))[..., None]
    layout = Layout(
        (*[1] * batch, window_rows, *table.shape[batch + 1 :]), (batch,), tuple(range(batch))
    )
    if is_write(eqn):
        # The remaining mode, "fill", writes into zeros, and so is an addition.
        values = jnp.reshape(third, (*starts.shape[:-1], *layout.shape))
        return Windows(starts, layout, values=values, mode="set" if access.mode == "set" else "add")
    shape = avals_of(eqn.outvars)[0].shape
    return Windows(starts, layout, lambda x: zero_outside(x.reshape(shape), index, third, width))


def _trim(table: Array, length: Index) -> Array:
    return take(table, jnp.int32(0), length, width=table.shape[0])


_trim.__name__ = _TRIM
# `trim(table, length)` zeroes the rows of a Buffer's table from `length` on. That goes through the
# whole table, so it is a named call, which a loop can find and postpone until its last step is
# done.
trim = jax.jit(_trim)


def is_trim(eqn: Eqn) -> bool:
    """Whether `eqn` is a call of `trim` that no transformation has changed."""
    if ops.call_name(eqn) != _TRIM or (len(eqn.invars), len(eqn.outvars)) != (2, 1):
        return False
    return [e.primitive for e in _jax.unclose(ops.callee(eqn))[0].eqns] == [take_p]
