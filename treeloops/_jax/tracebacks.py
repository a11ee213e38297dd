"""Removes this package's inner frames from the traceback of an error that arises in tracing.

JAX does the same for its own frames, and `jax_traceback_filtering="off"` stops both. JAX has no
public way to add a package to that filter: `jax.extend.source_info_util.register_exclusion` changes
only the sources of equations.
"""

from collections.abc import Iterator
from types import TracebackType

import jax

from .source import is_ours, may_be_users


def _entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    """Yields the entries of a traceback, one for each frame, from the outermost frame inward."""
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def _remove_inner_frames(traceback: TracebackType) -> None:
    """Unlinks our frames from `traceback`, except for the two kinds that tell the user something.

    One kind is a function of ours that the user's code called, such as an inner loop. The other is
    our innermost frame, if no frame of the user's comes after it: that is where we raised.
    """
    entries = list(_entries(traceback))
    # The first entry is the public function that holds the `with` statement.
    called_by_user, hidden, innermost = False, set(), None
    for entry in entries[1:]:
        file = entry.tb_frame.f_code.co_filename
        if is_ours(file):
            if not called_by_user:
                hidden.add(entry)
            called_by_user, innermost = False, entry
        elif may_be_users(file):
            called_by_user, innermost = True, None
    shown = [entry for entry in entries if entry is innermost or entry not in hidden]
    for entry, following in zip(shown, [*shown[1:], None]):
        entry.tb_next = following


class ShortTraceback:
    """A context, for the part of a public function that traces the user's functions.

    An exception that leaves the context loses our inner frames, and is otherwise unchanged. A
    decorator could do the same, but would add a frame between the user and the public function.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if traceback is not None and jax.config.values["jax_traceback_filtering"] != "off":
            _remove_inner_frames(traceback)
