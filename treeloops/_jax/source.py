"""Tells a user's code from the libraries', and finds the user's line that an operation came from.

JAX records a call stack with each equation. That stack reaches back only to the start of the trace
that the equation belongs to. So an operation in a jitted library function has no frame of the
user's, and the user's line must be read from the equation that calls the function. `users_line`
searches such a sequence of stacks, for `explain`. The other functions here keep the stacks intact
as passes rebuild equations, or ask who called an operation.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import jax.extend.source_info_util as sources

from . import ops
from .jaxprs import unclose
from .types import Eqn


def _folders(*packages: str) -> tuple[str, ...]:
    """Returns the folders of the packages that are installed, each with a trailing separator."""
    return tuple(
        os.path.join(folder, "")
        for package in packages
        for folder in getattr(find_spec(package), "submodule_search_locations", None) or ()
    )


_OURS = _folders("treeloops")
_JAX = _folders("jax")
_KNOWN_LIBRARIES = _OURS + _JAX + _folders(*"jaxtyping equinox lineax optimistix diffrax".split())
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# The parts of JAX that use its loops, and do not implement or transform them.
_JAX_ALGORITHMS = tuple(
    os.path.join(folder, *part.split("/"))
    for folder in _JAX
    for part in "_src/numpy _src/random _src/scipy _src/third_party experimental".split()
)
_OUR_ALGORITHMS = tuple(
    os.path.join(folder, part) for folder in _OURS for part in ("solvers", "adjoints", "_interop")
)
_WRAPPERS = (*_folders("jaxtyping"), "<@beartype", functools.__file__, contextlib.__file__)
_INSTALLED = re.compile("/(?:site|dist)-packages/")
_MIXING_FILES = (
    os.path.join("_src", "lax", "parallel.py"),
    os.path.join("_src", "custom_batching.py"),
)
_UNVMAP = os.path.join("equinox", "_unvmap.py")


def is_ours(file: str) -> bool:
    """Whether `file` is a source file of this package."""
    return file.startswith(_OURS)


@functools.cache
def may_be_users(file: str) -> bool:
    """Whether `file` is neither Python's nor that of a library whose behaviour we know.

    An unknown library counts as the user's code. It may do whatever a user may do, and the user
    may have installed their own code as a package.
    """
    is_generated = file.startswith(("<@beartype", "<frozen"))
    is_standard = os.path.dirname(file) == _STANDARD_LIBRARY
    return not (is_generated or is_standard or file.startswith(_KNOWN_LIBRARIES))


@functools.cache
def _is_surely_users(file: str) -> bool:
    """Whether `file` is outside every installed package, as a script or a notebook's cell is."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    is_standard = file.startswith(os.path.join(_STANDARD_LIBRARY, ""))
    return may_be_users(file) and not (is_installed or is_standard)


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """The call stack of an operation, back to the start of the trace that the operation is in."""

    source: sources.SourceInfo

    @staticmethod
    def here() -> "Site":
        """Returns the site that JAX would record for an operation at the caller's position."""
        return Site(sources.current())

    def innermost_line(self, accepts: Callable[[str], bool]) -> str | None:
        """Returns "file:line" for the innermost frame whose file name `accepts` holds of."""
        for frame in self.source.traceback.frames if self.source.traceback else ():
            # A dataclass's `__init__` is generated, under the file name that `exec` also uses.
            if accepts(frame.file_name) and not frame.function_name.startswith("__create_fn__"):
                return f"{Path(frame.file_name).name}:{frame.line_num}"
        return None


def users_line(sites: Sequence[Site]) -> str | None:
    """Returns "file:line" for the user's line that is nearest to an operation, if there is one.

    `sites` has the site of the operation, and then those of the calls around it, innermost first.
    A line in an unknown installed package is returned only if no site has a line outside one.
    """
    tests = _is_surely_users, may_be_users
    return next(filter(None, (site.innermost_line(test) for test in tests for site in sites)), None)


def _frames(eqn: Eqn) -> list:
    return list(eqn.source_info.traceback.frames) if eqn.source_info.traceback else []


def place_of(loop: Eqn) -> str | None:
    """Returns "file:line" for the call that made one of `lax`'s loops.

    A file of an installed package is named from the package on, and any other by its name alone.
    The result is `None` for a loop that is a detail of one of our own solvers or adjoints.
    """
    for frame in _frames(loop):
        file = frame.file_name
        if file.startswith(_OUR_ALGORITHMS):
            return None
        if not file.startswith(_JAX + _OURS + _WRAPPERS) or file.startswith(_JAX_ALGORITHMS):
            name = _INSTALLED.split(Path(file).as_posix())
            return f"{name[-1] if name[1:] else Path(file).name}:{frame.line_num}"
    return "an unknown line"


def came_from_collective(eqn: Eqn) -> bool:
    """Whether `vmap` made `eqn` of a collective or of a `custom_vmap`, which may mix lanes."""
    return any(frame.file_name.endswith(_MIXING_FILES) for frame in _frames(eqn))


def in_scope_of(eqn: Eqn) -> contextlib.AbstractContextManager:
    """Returns a context in which every traced operation gets the `named_scope`s of `eqn`."""
    return sources.set_name_stack(sources.current_name_stack() + eqn.source_info.name_stack)


def scopes(eqn: Eqn) -> str:
    """Returns the names of the `named_scope`s around `eqn`, back to the start of its jaxpr."""
    return str(eqn.source_info.name_stack)


def is_unvmap_of_users(unvmap: Eqn) -> bool:
    """Whether code that may be the user's called this `unvmap` function of Equinox's.

    Equinox, Diffrax, Lineax and Optimistix call one to skip work that no lane needs, which leaves
    each lane's result as it is. Any other caller may use it to mix the lanes.
    """
    traceback = unvmap.source_info.traceback
    files = (frame.file_name for frame in (traceback.frames if traceback else ()))
    # The frames run outward, so the caller is the first frame after those of the `unvmap` itself.
    callers = itertools.dropwhile(lambda file: not file.endswith(_UNVMAP), files)
    caller = next((file for file in callers if not file.endswith(_UNVMAP)), None)
    return caller is not None and may_be_users(caller)


def standing_for(eqn: Eqn) -> contextlib.AbstractContextManager:
    """Returns a context in which every traced operation gets the call stack of `eqn`."""
    return sources.user_context(eqn.source_info.traceback)


@contextlib.contextmanager
def with_own_call_stacks() -> Iterator[None]:
    """Undoes `standing_for`, in which JAX runs a derivative rule, to record the rule's lines."""
    # JAX ignores `None` here, but records the live stack in place of an empty one.
    context = sources.user_context(cast(Any, ()))
    context.__enter__()
    try:
        yield
    finally:
        # Given an exception, the context would try to attach the empty stack to it.
        context.__exit__(None, None, None)


def _has_users_frame(eqn: Eqn) -> bool:
    """Whether the call stack of `eqn` has a frame that is surely the user's."""
    traceback = eqn.source_info.traceback
    codes = traceback.raw_frames()[0] if traceback else ()
    return any(_is_surely_users(code.co_filename) for code in codes)


def inlined_source(eqn: Eqn, call: Eqn) -> sources.SourceInfo:
    """Returns the source to give `eqn` when it is moved out of the function that `call` calls.

    An equation has only one call stack, so this picks the more useful one: that of `eqn` if it
    shows the user's line, and otherwise that of `call`.
    """
    names = call.source_info.name_stack
    if ops.is_jit(call):
        names = names.extend(f"jit({ops.call_name(call)})")
    file = unclose(ops.callee(call))[0].debug_info.func_filename or ""
    # A jitted function of JAX's or ours calls no code of the user's. If its equations have a user's
    # frame all the same, they took it from `standing_for` when the function was first traced.
    shows_users_line = not file.startswith(_JAX + _OURS) and _has_users_frame(eqn)
    # `is_unvmap_of_users` needs the frame that called an `unvmap`, whoever's it is.
    source = (eqn if shows_users_line or ops.is_unvmap(eqn) else call).source_info
    return source.replace(name_stack=names + eqn.source_info.name_stack)
