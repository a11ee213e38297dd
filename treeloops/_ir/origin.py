"""The settings that all programs derived from one call of a public loop share.

A *program* is a traced loop, or a derivative or a batch of one. The front end makes one `Origin`
for each call. Rules pass the same object on to every program that they derive, so `explain` can
group a loop's programs by their origin.
"""

import dataclasses

from .._jax.source import Site
from .._memory.budget import Budget
from .._memory.cost_model import CostModel
from .._memory.widths import Widths


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """The user's call that a program, and every program derived from it, came from."""

    # The name that `explain` gives the call. It is empty for an internal loop that is not reported.
    function: str
    # The place of the call in the user's code.
    site: Site
    budget: Budget
    model: CostModel
    # The number of steps to compile into each round of a loop, wherever the loop's length is known.
    unroll: int = 1
    # The most lanes (elements of a `vmap`'s batch) that the user wants to run at a time.
    batch_size: int | None = None
    # Whether a step after the last changes nothing, so that a finished lane needs no mask.
    idles: bool = False
    # For a loop that `rewrite_loops` found, its "file:line", and what was done with the loop.
    place: str = ""
    rewritten: str = ""
    # An extra line for `explain` to print about this loop.
    note: str = ""
    # The group widths that were chosen for a forward pass, keyed by the sizes of its `vmap`s. A
    # backward pass that is batched separately takes the same widths, since a step may round
    # differently at another width.
    widths: dict[tuple, Widths | None] = dataclasses.field(default_factory=dict)
    # Whether the step of a forward pass stayed small, in the same way and for the same reason.
    small_batches: dict[tuple, bool] = dataclasses.field(default_factory=dict)
