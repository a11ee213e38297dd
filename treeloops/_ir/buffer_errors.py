"""The run-time errors of a Buffer, which is the public array with a length and a fixed capacity.

`fault` takes one of the message templates below and returns the error. A Buffer knows its capacity,
but not where in a PyTree it is kept. So an error starts without a path, and the loop that carries
the Buffer makes the error again with one, in `_frontend/errors/codes.py`. An error is a record and
not an exception: compiled code raises its message later, if the error's flag is set.
"""

import dataclasses

from .._jax import Size
from .errors import Error

OVERFLOW = (
    "A Buffer overflowed: {buffer} was full, so appended entries were lost. Inside compiled "
    "code it cannot grow. Give it a larger `capacity`, or pass `on_overflow='drop'` and "
    "check `overflowed` yourself."
)
BAD_READ = (
    "An index is out of range: {buffer} was read at an index that is not below its length. For "
    "an entry that may be missing, use `buf.get(i, default)`."
)
BAD_WRITE = (
    "An index is out of range: `set` was given an index that is not below the length of {buffer}. "
    "To add an entry, use `append`. To skip the write, use `buf.set(i, x, where=i < buf.length)`."
)
EMPTY_POP = (
    "Cannot pop from an empty Buffer: {buffer} has no entry to remove. Test `buf.length > 0` "
    "first, in `cond_fun` or `lax.cond`, or use `buf.get(-1)` and `buf.truncate(-1)`."
)


@dataclasses.dataclass(frozen=True)
class BufferFault(Error):
    """An error of a Buffer, which keeps the parts of its message so that a loop can add a path.

    `template` is one of the messages above, and `path` is the Buffer's place in the carry.
    """

    template: str
    capacity: Size
    path: str | None


def fault(template: str, capacity: Size, path: str | None = None) -> BufferFault:
    """Returns the error whose message is `template`, filled in for one Buffer."""
    buffer = f"the Buffer {path + ' ' if path else ''}of capacity {capacity}"
    return BufferFault(template.format(buffer=buffer), template, capacity, path)
