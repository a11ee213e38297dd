"""Raises a loop's run-time errors, by making the loop's results depend on a check.

A `Failure` is an error with a flag that says whether it happened. A concrete flag raises at once. A
traced flag needs a check in the compiled program, which the compiler would drop if nothing used it.
So each result passes through a *gate*: an identity that also takes the check's result.
"""

from collections.abc import Sequence
from typing import Any

import jax.tree_util as jtu

from ..._arguments.trees import is_array
from ..._ir.errors import NO, SUBSTITUTES_NAN, Failure, check_all, gate
from ..buffers import buffers_in


def raise_failures(
    result: Any, failures: Sequence[Failure], untouched: Any = (), reports: Any = ()
) -> Any:
    """Returns `result`, with its arrays made to depend on a check of `failures`.

    Args:
        result: The PyTree that a public function is about to return.
        failures: The errors to check. The first one that has happened is raised.
        untouched: The caller's inputs. An array of `result` that is one of these very objects needs
            no gate, because the loop did not compute it.
        reports: The parts of `result` that say what went wrong. With `EQX_ON_ERROR=nan` a gate
            replaces its array by NaN instead of raising, and these parts must stay readable.
    """
    tripped = check_all(failures)
    if tripped is NO:
        return result
    buffers = buffers_in(result)
    if SUBSTITUTES_NAN:
        spared = reports, [(b.length, b.overflowed) for b in buffers]
    else:
        # Every read of a Buffer depends on its length, so its data needs no gate, which would copy
        # it.
        spared = [b._data for b in buffers]
    ids = lambda tree: set(map(id, jtu.tree_leaves(tree)))
    # If the loop wrote to a Buffer's data and left its length alone, the length needs a gate all
    # the same, because the data gets none.
    unchanged = ids(untouched)
    skip = unchanged - ids([b.length for b in buffers if not ids(b._data) <= unchanged]) | ids(
        spared
    )
    return jtu.tree_map(
        lambda x: gate(tripped, x) if is_array(x) and id(x) not in skip else x, result
    )
