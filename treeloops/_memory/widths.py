"""Choosing how many lanes of a `vmap` to run at a time.

A *lane* is one element of the batch, and a *width* is a number of lanes that step together. A
batched loop runs until its slowest lane is done, so finished lanes waste work. The engine can
instead run the unfinished lanes in narrower *groups*, but a lane's step costs more in a group.
`choose_widths` takes the estimated costs as a `Load`, and returns the `Widths` that say how wide a
group is and when groups take over.
"""

import dataclasses
import math

from .cost_model import CostModel


@dataclasses.dataclass(frozen=True)
class Widths:
    """Says when a batch splits into groups, and how wide the groups are.

    All lanes step together until at most `few` are unfinished, and then for `patience` more steps.
    The unfinished lanes then go on in groups of `group` lanes. If `few` is the whole batch, groups
    run from the first step.
    """

    group: int
    few: int
    patience: int = 0
    # A group takes in waiting lanes once only this many of its own lanes are unfinished.
    refill_at: int = 0


@dataclasses.dataclass(frozen=True)
class Load:
    """The estimated cost of one step of a batch of `lanes` lanes."""

    lanes: int
    # The seconds for a step of one lane alone.
    alone: float
    # The seconds for a step of all lanes together.
    together: float
    # The size of all the variables of one lane.
    lane_bytes: int
    # The part of `lane_bytes` that every step goes through. It leaves out the arrays of which a
    # step touches only a few rows.
    active_bytes: int
    # The size of the constants that all lanes share.
    shared_bytes: int
    # Whether the loop is that of a solver.
    is_solve: bool
    # Whether a backward pass follows in which each lane has a tape and cotangents of its own.
    own_gradients: bool
    # Whether the step calls foreign code, whose cost the estimates leave out.
    calls_out: bool
    # Whether the step computes only on small arrays, and so runs with its lane axis last.
    is_small: bool = False
    # If inner loops stop at different steps in different lanes, the most seconds that a step of one
    # of those takes for one lane alone.
    uneven_inner: float | None = None

    def seconds(self, width: int) -> float:
        """Returns the time for a step of `width` lanes, interpolated between one lane and all."""
        each = max(0.0, self.together - self.alone) / (self.lanes - 1)
        return self.alone + each * (width - 1)


def _refill_at(load: Load, group: int, model: CostModel) -> int:
    """Returns the number of unfinished lanes at which a group of `group` lanes is refilled.

    A refill copies all the lanes of the group out and in. So the larger the lanes are, the more of
    them must finish before a refill pays.
    """
    copying = 2 * group * load.lane_bytes * model.step.byte_seconds
    share = max(
        model.widths.refill_share, copying / (model.step.nominal_steps * load.seconds(group))
    )
    return max(0, group - math.ceil(share * group))


def choose_widths(load: Load, batch_size: int | None, model: CostModel) -> Widths | None:
    """Returns the widths for a batch, or `None` if all its lanes are to stay together.

    `batch_size` is the width that the user asked for, if any. It overrides the estimates.
    """
    lanes = load.lanes
    if batch_size is not None:
        fewer = batch_size < lanes
        return Widths(batch_size, lanes, 0, _refill_at(load, batch_size, model)) if fewer else None
    if lanes < model.widths.fewest_lanes:
        return None
    if load.calls_out:
        # Foreign code may cost the same at any width, so groups take over only for the last few
        # lanes.
        group = max(1, lanes // model.widths.foreign_group_divisor)
        return Widths(group, model.widths.foreign_groups * group, 0, _refill_at(load, group, model))
    costs = model.widths
    from_the_start = lambda group: Widths(group, lanes, 0, _refill_at(load, group, model))
    if load.is_solve and load.is_small and load.active_bytes <= costs.scalar_solve_bytes:
        return from_the_start(costs.scalar_group) if lanes > 2 * costs.scalar_group else None
    # A solve alone skips the branches that it does not take, and its history stays in the cache.
    in_cache = load.active_bytes < model.widths.lone_solve_bytes
    if load.is_solve and in_cache and load.shared_bytes <= model.widths.lone_shared_bytes:
        return Widths(1, lanes)
    batch_seconds = load.seconds(lanes)
    seconds = lambda width: load.seconds(width) * (model.widths.group_overhead if width > 1 else 1)
    # How many times as long a lane's step takes in a group as in the whole batch.
    loss = lambda width: seconds(width) / width * lanes / batch_seconds
    # The time as a multiple of the best possible, in the worse of two cases: the lanes are uneven
    # throughout, so that all the work is done in groups; or one lane straggles, and holds up a
    # group.
    worst = lambda width: max(
        loss(width), 1 + model.widths.straggler * seconds(width) / batch_seconds
    )
    group = min((2**power for power in range((lanes // 2).bit_length())), key=worst)
    if costs.may_start_in_groups and load.uneven_inner is not None:
        # A wide outer loop would wait for the slowest lane at each of its steps.
        if load.uneven_inner >= costs.lone_inner_seconds:
            return from_the_start(1)
        return from_the_start(min(costs.nest_group, lanes // 2) if load.is_small else group)
    if costs.may_start_in_groups and load.is_small and lanes >= costs.vector_lanes:
        return from_the_start(costs.vector_group)
    if batch_seconds < costs.least_gain * seconds(group):
        return None
    # Steps of the whole batch would gain too little to be compiled as well.
    one_width = load.own_gradients or (not load.is_small and loss(group) <= costs.one_width_loss)
    if one_width and costs.may_start_in_groups:
        return from_the_start(group)
    # Groups are quicker than the whole batch once the share of unfinished lanes is below
    # `1 / loss`.
    few = max(1, int(lanes * min(model.widths.largest_rest, 1 / loss(group))))
    # As in ski rental: regroup once waiting has wasted as much as regrouping costs.
    copying = 4 * few * load.lane_bytes * model.step.byte_seconds
    return Widths(group, few, int(copying / batch_seconds), _refill_at(load, group, model))
