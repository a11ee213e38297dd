"""The public function `load`, which reads a file of `eqx.tree_serialise_leaves` from any release.

Such a file holds only the arrays of an object, one after another, so Equinox reads it by a
template. Where an earlier release gave an object other arrays than the template has, `load` reads
those and converts them.
"""

import dataclasses
from typing import Any, TypeVar

import equinox as eqx
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np

from .._arguments.types import File, OpenFile
from .._jax import Array
from ..solvers._saved import SavedState, check_version
from ..solvers.lbfgs.state import State
from . import old_lbfgs

T = TypeVar("T")


def _look_ahead(file: OpenFile, most: int) -> tuple[list[Array], list[int]]:
    """Reads up to `most` arrays, and goes back. Returns them, and the position after each."""
    start, arrays, ends = file.tell(), [], []
    while len(arrays) < most:
        position = file.tell()
        if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
            break
        file.seek(position)
        arrays.append(jnp.load(file))
        ends.append(file.tell())
    file.seek(start)
    return arrays, ends


def _most_old_arrays(like: Any, p: int) -> int:
    """Returns a bound on the arrays that `like`, with `p` arrays of parameters, used to have."""
    return len(jtu.tree_leaves(like)) + 9 * p + 20


def _saved_state(file: OpenFile, like: SavedState) -> SavedState:
    head = eqx.tree_deserialise_leaves(file, dataclasses.replace(like, arrays=[]))
    if np.all(head.version == 1):
        arrays, ends = _look_ahead(file, _most_old_arrays(like, len(like.points[0])))
        found = old_lbfgs.saved_arrays(head, arrays)
        # A state that is found further on belongs to another object in the same file.
        if found is not None and len(found[0]) == len(like.arrays):
            file.seek(ends[found[1] - 1])
            return old_lbfgs.with_arrays(head, found[0])
    else:
        check_version(head)
    return old_lbfgs.with_arrays(head, eqx.tree_deserialise_leaves(file, like.arrays))


def _lbfgs_state(file: OpenFile, like: State) -> State:
    # The state now begins with a count, and used to begin with the parameters.
    if _look_ahead(file, 1)[0][0].dtype.kind == "i":
        return eqx.tree_deserialise_leaves(file, like)
    # The template's leaves may be joined, so the old arrays are counted by their sizes.
    size = sum(x.size for x in like.current.y)
    sizes = np.cumsum([x.size for x in _look_ahead(file, len(like.current.y) + min(size, 4096))[0]])
    p = max(int(np.searchsorted(sizes, size)) + 1, len(like.current.y))
    arrays, ends = _look_ahead(file, _most_old_arrays(like, p))
    state, used = old_lbfgs.converted(arrays, p, True, like.history.slopes.shape[-1])
    file.seek(ends[used - 1])
    return state


def load(file: File, like: T) -> T:
    """Reads what `eqx.tree_serialise_leaves` wrote, with this release or any earlier one.

    It is `eqx.tree_deserialise_leaves`, but it also converts the objects whose arrays have changed
    since they were written. [Saving and loading](stored-data.md) lists those.

    Args:
        file: A path, or a binary file that is open for reading.
        like: A template: a PyTree with the structure, shapes and dtypes of the result. For a
            solver's state, a solve with `max_steps=0` gives one.

    Returns:
        A PyTree like `like`, with the values of the file.

    Example:
        ```python
        import io

        import equinox as eqx

        def solve(max_steps, state=None):
            fn, options = lambda y, _: jnp.cosh(y - 3), {"keep_state": True, "throw": False}
            return tl.minimise(fn, tl.LBFGS(), 0.0, max_steps=max_steps, state=state, **options)

        file = io.BytesIO()
        eqx.tree_serialise_leaves(file, solve(3).state)
        file.seek(0)
        state = tl.load(file, solve(0).state)
        assert jnp.isclose(solve(100, state).value, 3)
        ```
    """

    def read(file: OpenFile, template: Any) -> Any:
        if isinstance(template, SavedState):
            return _saved_state(file, template)
        if isinstance(template, State):
            return _lbfgs_state(file, template)
        return eqx.default_deserialise_filter_spec(file, template)

    is_whole = lambda x: isinstance(x, SavedState | State)
    try:
        return eqx.tree_deserialise_leaves(file, like, read, is_whole)
    except RuntimeError as error:
        # Equinox names only the leaf that failed, and leaves the reason to the first exception.
        first: BaseException = error
        while first.__cause__ is not None:
            first = first.__cause__
        raise RuntimeError(f"The file cannot be read with this template. {first}") from error
