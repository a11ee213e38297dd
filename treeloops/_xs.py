"""Interprets the `xs` of a scan: how many steps it allows, and what each step reads.

`xs` is one Buffer, with a step for each entry, a view of the windows of one, or a PyTree. In a
PyTree, an array or a Ref gives each step a row, a `Windows` view gives each step a window, and any
other leaf goes to every step as it is.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeGuard

import jax.numpy as jnp
import jax.tree_util as jtu

from . import _jax
from ._arguments.checks import (
    MAX_COUNT,
    check_limit,
    common_length,
    describe,
    leaf_name,
    optional_int,
)
from ._arguments.trees import SCALARS, is_array, is_module
from ._buffer import Buffer
from ._ir.rows import take
from ._jax import Index, Size
from ._window_view import Windows, count, padded, window_at, windows_in_buffer


def _is_view(x: object) -> bool:
    return isinstance(x, Windows)


def is_one_buffer(xs: object) -> TypeGuard[Buffer]:
    """Whether `xs` is a single Buffer, whose entries a scan runs over.

    A batch of Buffers is a PyTree of arrays like any other, with a step for each Buffer.
    """
    return isinstance(xs, Buffer) and xs.length is not None and not jnp.ndim(xs.length)


def buffer_of(xs: object) -> Buffer | None:
    """Returns the Buffer whose length decides the steps: `xs`, or the Buffer that `xs` views."""
    inner = xs.xs if isinstance(xs, Windows) else xs
    return inner if is_one_buffer(inner) else None


def entries_of(xs: Buffer | Windows) -> tuple[Index, Callable[[Index], Any]]:
    """Returns the traced number of steps for an `xs` with a `buffer_of`, and each step's `x`."""
    if isinstance(xs, Windows):
        return windows_in_buffer(xs), functools.partial(window_at, xs)
    return jnp.asarray(xs.length, jnp.int32), xs.get


def most_steps(xs: Any, length: object) -> Size:
    """Checks `xs` against the user's `length`, and returns the most steps that the scan can take.

    For a Buffer that is the capacity, since the number of entries may be traced.
    """
    if (buffer := buffer_of(xs)) is not None:
        buffer._check_intact()
        if length is not None:
            raise ValueError(
                "A Buffer as `xs` has its own length, so `length` cannot be given. To take fewer "
                "steps, scan over `xs.truncate(n)`."
            )
        return count(xs) if _is_view(xs) else buffer.capacity
    for path, x in jtu.tree_leaves_with_path(xs, is_leaf=is_one_buffer):
        if is_one_buffer(x):
            raise ValueError(
                f"{leaf_name('xs', path)} is a Buffer, which has no axis to scan unless it is the "
                "whole of `xs`. Make one Buffer of all the sequences, as with "
                "`Buffer.from_arrays((a.data, b), a.length)`."
            )
    length = optional_int("length", length, 0, MAX_COUNT)
    lengths = {} if length is None else {"the argument `length`": length}
    # A Python scalar in `xs` is a mistake, except inside a Module: a Module that is stacked along
    # axis 0 still has its activation functions and settings.
    for path, x in jtu.tree_leaves_with_path(xs, is_leaf=is_module):
        if isinstance(x, SCALARS):
            raise ValueError(
                f"{leaf_name('xs', path)} is {describe(x)}, which has no axis to scan."
            )
    for path, x in jtu.tree_leaves_with_path(xs, is_leaf=_is_view):
        name = leaf_name("xs", path)
        if _is_view(x):
            lengths[name] = count(x)
        elif is_array(x) or _jax.is_ref(x):
            if not x.ndim:
                raise ValueError(f"{name} is {describe(x)}, which has no axis to scan.")
            lengths[name] = x.shape[0]
    if not lengths:
        raise ValueError("`xs` has no arrays to scan over, so `length` must be given.")
    length = common_length(lengths, "the scanned axis")
    check_limit("The length of `xs`", length, MAX_COUNT)
    return length


def reader(xs: Any) -> Callable[[Index], Any]:
    """Returns a function from a step's index to that step's `x`. Windows are padded here, once."""
    xs = jtu.tree_map(lambda x: padded(x) if _is_view(x) else x, xs, is_leaf=_is_view)

    def row(x: Any, index: Index) -> Any:
        if _jax.is_ref(x):
            return _jax.ref_row(x, index)
        return window_at(x, index) if _is_view(x) else take(x, index) if is_array(x) else x

    return lambda index: jtu.tree_map(lambda x: row(x, index), xs, is_leaf=_is_view)
