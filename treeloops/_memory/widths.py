"""How many lanes of a `vmap` to run at a time, given what a step costs for one and for all."""

import dataclasses
import math

from .cost_model import CostModel


@dataclasses.dataclass(frozen=True)
class Widths:
    """All lanes step together until `patience` steps after at most `few` are left.

    Those go on in groups of `group`. If `few` is all of them, only groups run.
    """

    group: int
    few: int
    patience: int = 0
    # A group takes in new lanes once only this many of its own are still going.
    refill_at: int = 0


@dataclasses.dataclass(frozen=True)
class Load:
    """What one step of a batch is estimated to cost."""

    lanes: int
    # Seconds, for a lane alone and for all together.
    alone: float
    together: float
    # The bytes of one lane's variables: all, and those that every step goes through.
    lane_bytes: int
    active_bytes: int
    # Those of the constants that all lanes read.
    shared_bytes: int
    is_solve: bool
    # Whether a backward pass follows in which each lane has a tape and cotangents of its own.
    own_gradients: bool
    # Whether it calls foreign code, whose cost the estimates leave out.
    calls_out: bool

    def seconds(self, width: int) -> float:
        each = max(0.0, self.together - self.alone) / (self.lanes - 1)
        return self.alone + each * (width - 1)


def _refill_at(load: Load, group: int, model: CostModel) -> int:
    """A refill copies all of a group's lanes out and in, so large ones wait for each other."""
    copying = 2 * group * load.lane_bytes * model.byte_seconds
    share = max(model.refill_share, copying / (model.nominal_steps * load.seconds(group)))
    return max(0, group - math.ceil(share * group))


def choose_widths(load: Load, batch_size: int | None, model: CostModel) -> Widths | None:
    """`None` if the lanes are to stay together."""
    lanes = load.lanes
    if batch_size is not None:
        fewer = batch_size < lanes
        return Widths(batch_size, lanes, 0, _refill_at(load, batch_size, model)) if fewer else None
    if lanes < model.fewest_regrouped_lanes:
        return None
    if load.calls_out:
        # That may cost the same at any width, so a few groups finish the last few lanes.
        group = max(1, lanes // model.foreign_group_divisor)
        return Widths(group, model.foreign_groups * group, 0, _refill_at(load, group, model))
    # A solve alone skips the branches that it does not take, and its history stays in the cache.
    in_cache = load.active_bytes < model.lone_solve_bytes
    if load.is_solve and in_cache and load.shared_bytes <= model.lone_shared_bytes:
        return Widths(1, lanes)
    whole = load.seconds(lanes)
    seconds = lambda width: load.seconds(width) * (model.group_overhead if width > 1 else 1)
    # How many times as long a lane's step takes in a group as in the whole batch.
    loss = lambda width: seconds(width) / width * lanes / whole
    # The time over the best possible, if all lanes are uneven or if one straggles.
    worst = lambda width: max(loss(width), 1 + model.straggler * seconds(width) / whole)
    group = min((2**power for power in range((lanes // 2).bit_length())), key=worst)
    if whole < model.least_regrouping_gain * seconds(group):
        return None
    if load.own_gradients and model.gradients_in_groups:
        return Widths(group, lanes, 0, _refill_at(load, group, model))
    few = max(1, int(lanes * min(model.largest_rest, 1 / loss(group))))
    # As in ski rental: regroup once waiting has wasted as much as regrouping costs.
    copying = 4 * few * load.lane_bytes * model.byte_seconds
    return Widths(group, few, int(copying / whole), _refill_at(load, group, model))
