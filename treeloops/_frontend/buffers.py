"""The fields of a Buffer, the checks on its accesses, and the search for Buffers in a PyTree.

The public `Buffer`, in `treeloops/_buffer.py`, is a list of fixed capacity. The front end has to
recognise Buffers in a carry but lies in a lower layer, so the fields are declared here. A Buffer
keeps its entries in *tables*: one array for each leaf of an entry, with a row for each entry.

A `Failure` is an error together with a flag that says whether it happened. `check_all` turns
failures into one run-time check, and `gate` makes an array depend on that check, so that the
compiler cannot drop it.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jaxtyping import ArrayLike, Bool, Int

from .. import _jax
from .._arguments.checks import describe, leaf_name
from .._ir.buffer_errors import OVERFLOW, fault
from .._ir.errors import IGNORES_ERRORS, NO, SUBSTITUTES_NAN, Failure, check_all, gate, is_set
from .._jax import Flag, Index, Size

_Self = TypeVar("_Self", bound="AbstractBuffer")


class AbstractBuffer(eqx.Module):
    """The fields of a `Buffer`. `_data` is a PyTree of tables, with a row for each entry."""

    # The leaves, in this order, are the stored format.
    _data: Any
    length: Int[ArrayLike, "..."]
    overflowed: Bool[ArrayLike, "..."]
    capacity: Size = eqx.field(static=True)
    on_overflow: str = eqx.field(static=True)

    def _check_intact(self) -> None:
        """Raises unless `length` and `overflowed` still have the dtypes of a count and a flag."""
        length, flag = (getattr(x, "dtype", None) for x in (self.length, self.overflowed))
        is_count = type(self.length) is int or length in (np.int32, np.int64)
        if not (is_count and (type(self.overflowed) is bool or flag == np.bool_)):
            raise TypeError(
                f"This Buffer's `length` is {describe(self.length)} and its `overflowed` is "
                f"{describe(self.overflowed)}, not an int32 and a boolean. `jax.tree.map` "
                "changes those too: to change the entries alone, use `buf.map`."
            )

    def _check(self, outside: Failure | None = None, reads: bool = True) -> Flag:
        """Checks an access. The caller must pass its results through a `gate` on the returned flag.

        `outside` is the failure for an index that may be out of range. `reads` says that the access
        reads entries, in which case an earlier overflow is an error too.
        """
        if self.on_overflow == "drop" or IGNORES_ERRORS:
            return NO
        failures = [] if outside is None else [outside]
        if reads:
            lost = cast(Flag, self.overflowed)
            if _jax.is_staging() and not _jax.is_traced(lost) and is_set(lost):
                # A concrete flag would raise while tracing, although the read may be in a branch
                # that is never taken. This operation makes the flag a tracer, which raises only at
                # run time.
                lost = jnp.any(lost)
            failures.insert(0, Failure(lost, fault(OVERFLOW, self.capacity)))
        return check_all(left_to_python_loop(failures))

    def _gated(self: _Self, tripped: Flag) -> _Self:
        """Returns this Buffer, made to depend on the check whose result is `tripped`."""
        if tripped is NO:
            return self
        if SUBSTITUTES_NAN:
            # Errors do not raise in this mode, so the NaN has to show in the entries.
            return dataclasses.replace(self, _data=gated_rows(tripped, self._data))
        # Every read depends on the length, so the tables need no gate, which would copy them.
        return dataclasses.replace(self, length=gate(tripped, cast(Index, self.length)))


def _is_buffer(x: object) -> bool:
    return isinstance(x, AbstractBuffer)


def buffers_in(tree: Any) -> list[AbstractBuffer]:
    """Returns the outermost Buffers in `tree`."""
    return list(filter(_is_buffer, jtu.tree_leaves(tree, is_leaf=_is_buffer)))


def named_buffers(root: str, tree: Any) -> list[tuple[str, AbstractBuffer]]:
    """Returns the outermost Buffers in `tree`, each after its path, which starts with `root`."""
    leaves = jtu.tree_leaves_with_path(tree, is_leaf=_is_buffer)
    return [(leaf_name(root, path), x) for path, x in leaves if _is_buffer(x)]


def overflows(root: str, tree: Any) -> list[Failure]:
    """Returns a failure for the `overflowed` flag of each Buffer in `tree` that is to raise.

    Buffers that are entries of other Buffers count too. `root` is the name of `tree` in messages.
    """
    failures = []
    for path, buffer in named_buffers(root, tree):
        if buffer.length is None or getattr(buffer.length, "dtype", None) == jax.dtypes.float0:
            # A gradient, or one half of an `eqx.partition`, has only the structure of a Buffer.
            continue
        buffer._check_intact()
        if buffer.on_overflow == "raise":
            error = fault(OVERFLOW, buffer.capacity, path)
            failures.append(Failure(jnp.any(buffer.overflowed), error))
        failures += overflows(path.strip("`") + ".data", buffer._data)
    return failures


# While a loop runs in Python under `jax.disable_jit`, this holds the Buffer errors that have
# happened in it so far. At all other times it holds `None`.
python_loop: contextvars.ContextVar[list[Failure] | None] = contextvars.ContextVar(
    "python_loop", default=None
)


@contextlib.contextmanager
def as_if_traced() -> Iterator[list[Failure]]:
    """Makes Buffers behave under `disable_jit` as they do in a compiled loop.

    Inside the context a full Buffer does not grow, and a bad access does not raise. The errors are
    appended to the list that is yielded, for the loop to raise at its end.
    """
    failures: list[Failure] = []
    token = python_loop.set(failures)
    try:
        yield failures
    finally:
        python_loop.reset(token)


def gated_rows(tripped: Flag, rows: Any) -> Any:
    """Makes every array in the PyTree `rows` depend on the check whose result is `tripped`."""
    return jtu.tree_map(functools.partial(gate, tripped), rows)


def left_to_python_loop(failures: list[Failure]) -> list[Failure]:
    """Hands the concrete failures to the loop that is running in Python, if there is one.

    Returns the failures that the caller must still check itself.
    """
    if (pending := python_loop.get()) is None:
        return failures
    pending += [x for x in failures if not _jax.is_traced(x.happened) and is_set(x.happened)]
    return [x for x in failures if _jax.is_traced(x.happened)]
