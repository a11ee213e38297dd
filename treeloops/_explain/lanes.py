"""Describes how a loop runs the lanes of a `vmap`: all together, or in smaller groups.

A lane is one element of the batch. Lanes that run together all take as many steps as the slowest,
so the engine may move the lanes that are still going into small groups.
"""

import math

from .._ir.compaction import Compaction
from .._ir.program import Program
from .._memory.widths import Widths
from .loops import ReportedLoop, group_widths
from .wording import Finding, counted, sentences


def _lanes(program: Program) -> str:
    """Returns "64 lanes", or "64 lanes (4 by 16)" under nested `vmap`s, outermost first."""
    sizes = program.lanes[::-1]
    shape = f" ({' by '.join(map(str, sizes))})" if len(sizes) > 1 else ""
    return counted(math.prod(sizes), "lane") + shape


def _together(program: Program) -> Finding:
    """Describes lanes that all run together, for a program that has no `group_widths`.

    The finding has a cost if the lanes could not be regrouped.
    """
    compaction, batch_size = program.compaction, program.origin.batch_size
    if compaction is None:
        why, is_forced = program.why_together, True
    elif compaction.widths:
        # Groups were wanted and are not used, so `compacted` returns a reason and not a program.
        why, is_forced = str(program.compacted(compaction.widths.group)), True
    elif batch_size:
        why, is_forced = f"`batch_size={batch_size}` covers them all", False
    else:
        why, is_forced = "smaller groups would gain too little", False

    # The flag that ends the loop has a batch axis only if lanes can stop at different steps.
    is_uneven = program.avals[program.go].ndim > 0
    how = f"together{' until the slowest is done' * is_uneven}{f', since {why}' * bool(why)}."
    cost = ""
    if is_forced and is_uneven and program.num_lanes >= program.origin.model.widths.fewest_lanes:
        advice = (
            "If some lanes take far more steps than others, remove that cause, or put lanes of "
            "similar length in one batch."
        )
        cost = f"runs all {_lanes(program)} {how} {advice}"
    return Finding(f"lanes: All {_lanes(program)} run {how}", cost)


def _in_groups(program: Program, compaction: Compaction, widths: Widths) -> Finding:
    """Describes lanes that run in groups, from the start or once few are left."""
    # Under nested `vmap`s, `widths` may count the lanes of only some of the `vmap`s. Each such lane
    # stands for `factor` lanes in all.
    factor = program.num_lanes // compaction.lanes
    in_groups, batch_size = f"{widths.group * factor} at a time", program.origin.batch_size
    if compaction.starts_in_groups:
        why = f"`batch_size={batch_size}` asks for that"
        why = why if batch_size else "a wider step would not be quicker"
        how = f"{_lanes(program)} run {in_groups}, since {why}."
    else:
        left = counted(widths.few * factor, "is", "are")
        wait = f", then for {counted(widths.patience, 'more step')}" * bool(widths.patience)
        how = f"{_lanes(program)} run together until {left} left{wait}. The rest run {in_groups}."
    return Finding(sentences(f"lanes: {how}", "On several devices, all of them run together."))


def describe_lanes(loop: ReportedLoop) -> list[Finding]:
    """Returns one finding if the loop has several lanes, and otherwise none."""
    # A differentiated loop has several programs, such as a forward and a backward pass, and the
    # `vmap` of `jacrev` reaches only the second. Describe the one under the most `vmap`s, and
    # among those one that runs in groups.
    program = max(loop.programs, key=lambda x: (len(x.lanes), bool(group_widths(x))))
    if all(size == 1 for size in program.lanes):
        return []
    if program.compaction and (widths := group_widths(program)) and not loop.is_only_in_groups:
        return [_in_groups(program, program.compaction, widths)]
    # The loop is inside another, which runs its lanes in groups.
    if loop.is_in_groups:
        return [Finding(f"lanes: The loop around it decides which of the {_lanes(program)} run.")]
    return [_together(program)]
