"""Checks and casts the entries of a Buffer, and maps a function over them.

These are the helpers of the public `Buffer`. An *entry* is a PyTree of arrays. A Buffer stores each
leaf of its entries in a *table*, an array with a row for each entry. A value that is written to a
table must have the row's shape, and must survive the cast to the table's dtype. Where only run time
can tell whether it does, the helpers return a `Failure`: an error with a traced flag.
"""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax import lax
from jaxtyping import Bool

from .. import _jax
from .._arguments.casts import is_mangled
from .._arguments.checks import common_length, describe, named_leaves, promote, structure_difference
from .._arguments.trees import SCALARS, is_array
from .._batching.masking import masking
from .._ir.errors import NO, Error, Failure, check_all, gate
from .._ir.rows import select, take
from .._jax import Array, Aval, Flag, Index, Size
from .._jax.graph import trace


def _check_numeric(x: object, name: str) -> None:
    if not (is_array(x) or isinstance(x, SCALARS)):
        raise TypeError(f"A Buffer holds arrays and numbers, but {name} is {describe(x)}.")


def as_array(x: object, name: str) -> Array:
    """Returns an array with the shape and dtype of `x`, or raises if `x` is not numeric.

    A Python number gives a zero, because its value might not fit JAX's default dtype.
    """
    _check_numeric(x, name)
    return jnp.asarray(type(x)() if type(x) in SCALARS else x)


def row_types(xs: Any) -> tuple[Any, Size]:
    """Returns a sample row of the arrays in `xs`, to serve as a type, and their number of rows."""
    names, leaves, treedef = named_leaves("xs", xs)
    for name, x in zip(names, leaves):
        if not (is_array(x) and x.ndim):
            raise TypeError(
                f"`xs` must hold arrays with a row for each entry, but {name} is {describe(x)}."
            )
    if not leaves:
        raise ValueError("`xs` has no arrays to take entries from.")
    rows = common_length({name: x.shape[0] for name, x in zip(names, leaves)}, "axis 0")
    return treedef.unflatten(take(jnp.asarray(x), jnp.int32(0)) for x in leaves), rows


def fit(x: Any, table: Array, name: str, leading: int, rows: Any) -> tuple[Array, list[Failure]]:
    """Checks the shape of one leaf of an entry, and casts the leaf to the dtype of `table`.

    `leading` is 0 for a single entry, and 1 for entries stacked along axis 0, of which only the
    first `rows` need fit, if that is not `None`. Returns what `_cast` does.
    """
    array = as_array(x, name)
    if array.ndim < leading or array.shape[leading:] != table.shape[1:]:
        raise ValueError(
            f"The entries of this Buffer have shape {table.shape[1:]}, but {name} has "
            f"shape {array.shape}" + (", with entries along axis 0." if leading else ".")
        )
    return _cast(x, array, jax.typeof(table), name, rows)


def _cast(
    x: Any, array: Array, want: Aval, name: str, rows: Any = None
) -> tuple[Array, list[Failure]]:
    """Casts `x` to the dtype of `want`. `array` is `as_array(x)`, and `name` is for messages.

    Returns the cast array, and a list that holds a failure if the cast may have changed the value.
    A dtype that could lose information is an error at once, unless `x` is weakly typed.
    """
    have = jax.typeof(array)
    problem = f"The entries of this Buffer have dtype {want.dtype}, which cannot hold"
    is_key = any(jnp.issubdtype(t.dtype, jax.dtypes.extended) for t in (have, want))
    if have.dtype != want.dtype:
        if is_key or not (
            promote(have, want) == want.dtype
            if have.weak_type
            else np.can_cast(have.dtype, want.dtype)
        ):
            raise TypeError(
                f"{problem} {name} of dtype {have.dtype} without loss. Cast it with `astype`."
            )
    mangled = NO if is_key else is_mangled(x, want.dtype, rows)
    if _jax.is_traced(mangled) or mangled:
        message = f"{problem} the value of {name}. Widen that dtype, or cast it with `astype`."
        return array.astype(want.dtype), [Failure(mangled, Error(message))]
    # A Python integer may fit a float dtype although it is too large for any integer dtype.
    exact = float(x) if type(x) is int and _jax.is_inexact(want) else x
    return jnp.asarray(exact, want.dtype), []


def or_default(rows: Any, present: Flag, default: Any) -> Any:
    """Returns `rows`, with `default` wherever they are not `present`.

    The rows must already be zero in those places, so the usual default of 0 costs nothing.
    """

    def filled(name: str, x: Array, value: Any) -> Array:
        if type(value) is int and value == 0:
            return x
        array, shape = as_array(value, name), x.shape[present.ndim :]
        pairs = zip(array.shape[::-1], shape[::-1])
        if array.ndim > len(shape) or any(n not in (1, size) for n, size in pairs):
            raise ValueError(
                f"{name} has shape {array.shape}, which does not broadcast to the shape {shape} "
                "of this Buffer's entries."
            )
        value, failures = _cast(value, array, jax.typeof(x), name)
        if failures and not _jax.is_traced(failures[0].happened):
            raise ValueError(failures[0].error.message)
        chosen = select(present, x, jnp.broadcast_to(value, x.shape))
        return gate(check_all(failures), chosen)

    try:
        defaults = jtu.tree_leaves(jax.tree.broadcast(default, rows))
    except ValueError:
        raise TypeError(
            "`default` must be an entry, or a prefix of one such as a single number:\n"
            + structure_difference("default", rows, default)
        ) from None
    names, leaves, treedef = named_leaves("default", rows)
    if len(defaults) != len(leaves):
        raise TypeError("`default` must hold arrays and numbers, and not `None`.")
    return treedef.unflatten(map(filled, names, leaves, defaults))


def map_entries(f: Callable[[Any], Any], data: Any, mask: Bool[Array, " capacity"]) -> Any:
    """Returns tables with `f` of each row of `data` that `mask` picks, and zeros elsewhere."""
    tables, treedef = jtu.tree_flatten(data)
    structures = []

    def flat(*leaves: Array) -> list[Array]:
        names, outs, structure = named_leaves("f(x)", f(treedef.unflatten(leaves)))
        structures.append(structure)
        for x, name in zip(outs, names):
            _check_numeric(x, name)
        return [jnp.asarray(x) for x in outs]

    graph, consts = trace(flat, [jax.typeof(take(x, jnp.int32(0))) for x in tables])

    def one_row(i: Index, is_entry: Flag) -> list[Array]:
        # An unused row borrows the first entry, since `f` may not be safe at zero. No derivative
        # may flow back from that row, not even through a custom rule in `f`.
        rows = [take(x, jnp.where(is_entry, i, 0)) for x in tables]
        rows = [select(is_entry, x, lax.stop_gradient(x)) for x in rows]
        outs = graph(*rows, *consts, rule=masking(graph, is_entry))
        return [select(is_entry, x, _jax.zeros(jax.typeof(x))) for x in outs]

    def every_row() -> list[Array]:
        return jax.vmap(one_row)(jnp.arange(mask.shape[0], dtype=jnp.int32), mask)

    def no_rows() -> list[Array]:
        return [_jax.zeros(cast(Aval, aval)) for aval in jax.make_jaxpr(every_row)().out_avals]

    # An empty Buffer has no first entry to borrow, so `f` is not run at all.
    outs = lax.cond(jnp.any(mask), every_row, no_rows)
    return structures[0].unflatten(_jax.conform(x, jax.typeof(x).strip_weak_type()) for x in outs)
