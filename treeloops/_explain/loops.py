"""Finds the loops in a traced function, each with the user's line that called it.

One call of a public loop can become several programs: a gradient has a first pass and a backward
pass, for example. Those programs share an `Origin`, by which this module gathers them into one
`ReportedLoop`.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import _jax
from .._ir.origin import Origin
from .._ir.primitive import loop_p, program_of
from .._ir.program import Program
from .._jax import Eqn, Jaxpr, ops
from .._jax.source import Site, users_line
from .._memory.widths import Widths

# The `Origin.function` of a loop that a solver runs. The user never sees the carry of such a loop.
SOLVER = "solver"
DIFFRAX = "diffeqsolve"


class _Occurrence(NamedTuple):
    """One equation that runs a program."""

    program: Program
    # That equation, and then the equations that contain it, innermost first.
    path: tuple[Eqn, ...]

    @property
    def sites(self) -> list[Site]:
        """The call stacks in which to look for the user's line, innermost first."""
        sites = []
        for eqn in self.path:
            if eqn.primitive is loop_p:
                sites.append(program_of(eqn).origin.site)
            sites.append(Site(eqn.source_info))
        return sites

    @property
    def outer_loops(self) -> list["_Occurrence"]:
        """The loops of ours that contain this one, innermost first."""
        starts = (i for i, eqn in enumerate(self.path) if i and eqn.primitive is loop_p)
        return [_Occurrence(program_of(self.path[i]), self.path[i:]) for i in starts]


class BackwardPass(NamedTuple):
    """A program that carries cotangents from the last step to the first."""

    program: Program
    # How many runs of the loop keep their storage at once. It is above 1 inside a `lax.scan` that
    # is itself differentiated, since that scan finishes all its first passes before it turns back.
    runs_kept: int


@dataclasses.dataclass(frozen=True)
class ReportedLoop:
    """One call of a loop, with all that the transformations made of it."""

    origin: Origin
    # The user's line, as "file:line".
    line: str
    # The call stacks in which that line was looked for, innermost first.
    sites: list[Site]
    # All its programs, including those that turn out to be dead code.
    programs: list[Program]
    # The backward passes that really run.
    backward_passes: list[BackwardPass]
    # Whether an outer loop of ours runs its lanes in groups, and so hands this loop only some.
    is_in_groups: bool
    # Whether those groups start at the first step, so that this loop never has all the lanes.
    is_only_in_groups: bool

    @property
    def name(self) -> str:
        """The public function and its line, such as "scan at model.py:12"."""
        place = self.origin.place or self.line
        caller = "" if place.endswith(self.line) else f" (called at {self.line})"
        return f"{self.origin.function} at {place}{caller}"


def group_widths(program: Program) -> Widths | None:
    """Returns how the engine will divide the lanes of `program`, if it runs them in groups."""
    widths = program.compaction and program.compaction.widths
    return widths if widths and not isinstance(program.compacted(widths.group), str) else None


def _occurrences(jaxpr: Jaxpr, around: tuple[Eqn, ...] = ()) -> Iterator[_Occurrence]:
    """Yields every program in `jaxpr`, at any depth. `around` are the equations that contain it."""
    for eqn in jaxpr.eqns:
        path = (eqn, *around)
        if eqn.primitive is loop_p:
            yield _Occurrence(program_of(eqn), path)
            yield from _occurrences(program_of(eqn).unmasked().step.jaxpr, path)
        else:
            for inner in ops.inner_jaxprs(eqn):
                yield from _occurrences(inner, path)


def _is_part_of_a_solve(loop: _Occurrence) -> bool:
    """Whether a solver or Diffrax runs this loop within a step, as a detail of its own method.

    A solve that the user nests in another is told apart by having a line of its own.
    """
    function, outer_loops = loop.program.origin.function, loop.outer_loops
    if function not in (SOLVER, DIFFRAX) or not outer_loops:
        return False
    outer = outer_loops[0]
    same_line = users_line(outer.sites) == users_line(loop.sites)
    return outer.program.origin.function == function and same_line


def _runs_kept(backward: _Occurrence, all_passes: Sequence[_Occurrence]) -> int:
    """Returns `BackwardPass.runs_kept`, given all the programs of the same loop."""
    first_passes = (x for x in all_passes if not x.program.has_backward)
    forward_scans = {id(eqn) for x in first_passes for eqn in x.path if ops.is_scan(eqn)}
    if not forward_scans:
        return 1
    # A scan that holds both passes, as under `jax.checkpoint`, frees the storage at each step.
    scans = (eqn for eqn in backward.path if ops.is_scan(eqn) and id(eqn) not in forward_scans)
    lengths = (ops.scan_like(eqn).keywords["length"] for eqn in scans)
    return math.prod(length for length in lengths if isinstance(length, int))


def _calls(
    occurrences: Sequence[_Occurrence], lines: Sequence[str | None]
) -> list[list[_Occurrence]]:
    """Divides the programs of one origin between the user's `lines` that start that loop.

    A jitted library function is traced once, so all its calls share an origin. A backward pass that
    has lost its line counts towards the first call.
    """
    calls: dict[str | None, list[_Occurrence]] = {line: [] for line in lines}
    for occurrence in occurrences:
        calls.get(users_line(occurrence.sites), calls[lines[0]]).append(occurrence)
    return list(calls.values())


def find_loops(jaxpr: Jaxpr, caller: Site) -> list[ReportedLoop]:
    """Returns the loops in `jaxpr` that the user asked for, in the order in which they start.

    `caller` is the call of `explain`, whose line serves if `jaxpr` has no line of the user's.
    """
    by_origin: dict[Origin, list[_Occurrence]] = {}
    for occurrence in _occurrences(jaxpr):
        by_origin.setdefault(occurrence.program.origin, []).append(occurrence)
    all_live = list(_occurrences(_jax.prune(jaxpr, True, [True] * len(jaxpr.invars))[0]))

    loops = []
    for origin, occurrences in by_origin.items():
        # The loops that our own passes build have no name.
        if not origin.function or any(map(_is_part_of_a_solve, occurrences)):
            continue
        starts = [x for x in occurrences if not x.program.has_backward] or occurrences
        lines = list(dict.fromkeys(users_line(x.sites) for x in starts))
        live_calls = _calls([x for x in all_live if x.program.origin is origin], lines)
        for line, traced, live in zip(lines, _calls(occurrences, lines), live_calls):
            backward = [x for x in live if x.program.has_backward]
            around = [outer.program for x in live for outer in x.outer_loops]
            grouped = [x.compaction for x in around if x.compaction and group_widths(x)]
            loop = ReportedLoop(
                origin,
                line or users_line([caller]) or "the call of `explain`",
                traced[0].sites,
                [x.program for x in traced],
                [BackwardPass(x.program, _runs_kept(x, live)) for x in backward],
                bool(grouped),
                any(x.starts_in_groups for x in grouped),
            )
            loops.append(loop)
    return loops
