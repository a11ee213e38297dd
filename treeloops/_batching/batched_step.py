"""One step of many lanes, of which some may have finished.

A *lane* is one element of a `vmap`'s batch. `Batch.over_lanes` takes the program of one lane and
returns the program of them all, in which a finished lane's variables stay as they are.

Discarding what a finished lane computes is not enough. Its state may trip a check, hang an inner
loop, or have an infinite Jacobian that turns a zero cotangent into NaN. So the lane repeats its
first step, which is known to be valid. *Spare* variables, which follow the program's own, hold the
inputs of that step.

A *table* is a large array that a step accesses a few rows at a time. Selecting between two versions
of a table would copy it, so a finished lane's writes are masked instead. `reexecution.py` deals
with tables whose rows are overwritten, and `masking.py` with users' rules that turn a zero
cotangent into something else.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._analysis.chains import chained, is_only_written
from .._analysis.opaque import is_opaque
from .._in_place.conditional_writes import divert_writes
from .._ir.program import Derived, Program, Variant, with_unmasked_step
from .._ir.rows import select
from .._ir.variables import Flow, Kind, LoopVar, Role
from .._jax import Array, Aval, Axis, Dim, Flag, Size, batching
from .donor_reads import from_donor, with_donor_reads
from .masking import masked
from .reexecution import Reexecution

# Tells the function that `vmap` is tracing which of its values have a batch axis. It has no
# results, and leaves no equation behind.
_probe_p = _jax.new_primitive("probe", multiple_results=True)


def _probe_batch(
    _: Axis, args: Sequence[Array], dims: Sequence[Dim], *, report: Callable[[list[bool]], None]
) -> tuple:
    report([dim is not None for dim in dims])
    return [], []


batching.fancy_primitive_batchers[_probe_p] = _probe_batch


def write_only_tables(program: Program) -> set[int]:
    """Returns the tables that the step only writes to, for which any value is therefore valid."""
    written = (i for i in chained(program) if program.outs[i] is not program.step.invars[i])
    return {i for i in written if is_only_written(program, i)}


def idles(program: Program) -> bool:
    """Whether a finished lane can step from its own state, because the step then changes nothing.

    A solver may promise that of its loop. The promise does not extend to a reverse-mode derivative.
    """
    return program.origin.idles and program.is_plain


def fed(program: Program, reexecution: Reexecution | None) -> list[int]:
    """Returns the variables that need a spare, which a finished lane uses in place of its own.

    These are the primal state, without the tables that are never read and the variables that
    `reexecution` takes back by itself.
    """
    if idles(program):
        return []
    primal = program.where(lambda x: x.kind is Kind.STATE and x.flow is Flow.PRIMAL)
    undone = reexecution.variables if reexecution else ()
    return sorted(set(primal).difference(write_only_tables(program), undone))


def _step_if(
    program: Program,
    active: Flag,
    repeats: Flag,
    given: Sequence[Array],
    old: Sequence[Array],
    with_spares: Collection[int],
    reexecution: Reexecution | None,
) -> list[Array]:
    """Takes one lane's step, and returns every variable: new if `active`, and otherwise old.

    Args:
        program: The program of one lane.
        active: Whether the lane is still running.
        repeats: Whether the lane is repeating its last step. Only `reexecution` reads this flag.
        given: The inputs of the step, which in a finished lane include the spare values.
        old: The lane's own values before the step.
        with_spares: The variables that have a spare. Their values in `given` may not be the lane's
            own, so masking their writes would not keep them as they were.
        reexecution: The masked re-execution of the loop, if it needs one.
    """
    # These variables are neither masked nor selected here. Masked re-execution restores its own. In
    # an access log, a lane that repeats a step logs the same row again, and a lane that never
    # starts needs that row to be written.
    exempt = {
        *program.where(lambda x: x.role is Role.LOG),
        *(reexecution.variables if reexecution else ()),
    }
    tables = set(chained(program)).difference(with_spares, exempt)
    rule = divert_writes(program.step, [program.outs[i] for i in tables], active)
    step = lambda values: program.apply(values, rule)
    outs = reexecution.around(step, active, repeats, given) if reexecution else step(given)
    for i in program.moving:
        if i not in tables and i not in exempt:
            outs[i] = select(active, outs[i], old[i])
    return outs


@dataclasses.dataclass(frozen=True)
class Batch:
    """How one `vmap` applies to a program.

    It holds no arrays, so that it can outlive the trace and batch the program again at another
    size.
    """

    # The `axis_name`, `axis_size` and `spmd_axis_name` of the `vmap`.
    name: Hashable
    size: Size
    spmd_name: tuple[Hashable, ...] | None
    # The variables that have a batch axis. Spare variables are numbered after the program's own.
    batched: frozenset[int]
    # The variable that each spare variable stands in for, in a finished lane.
    spare: tuple[int, ...]
    # The masked re-execution, if the loop needs one. The spare variables then hold the inputs of
    # the lane's last step, and not those of its first.
    reexecution: Reexecution | None
    # Whether a finished lane's step changes nothing but its counters.
    idle: bool
    # The tables that a lane which never starts reads from another lane; see `donor_reads.py`.
    donor_read: frozenset[int]

    def _step(
        self, program: Variant, avals: Sequence[Aval], masks: bool
    ) -> tuple[Derived, set[int]]:
        """Batches one variant of the step, whose inputs then have the types `avals`.

        With `masks`, no derivative passes through a user's rule in a finished lane.

        Returns:
            The new program with the values of its new constants, and the variables that come out of
            a step with a batch axis. The program is usable only if those are all in `self.batched`.
        """
        n, reached, moving = len(program.variables), set(), program.moving
        batched, spare, reexecution = self.batched, self.spare, self.reexecution

        def masked_lane(args: Sequence[Array]) -> tuple[list[Array], list[Array]]:
            """Returns the variables after a step that may be masked, and the new spares."""
            # Under an inner `vmap`, this lane is active as long as any of its inner lanes is.
            active, given = jnp.any(args[program.go]), list(args[:n])
            if self.idle:
                outs = program.apply(given)
                for i in (program.go, program.count):
                    outs[i] = select(active, outs[i], args[i])
                return outs, []
            for i, start in zip(spare, args[n:]):
                given[i] = select(active, args[i], start)
            guarded, consts, repeats = program, [], ~active
            if self.donor_read:
                started = active | jnp.any(args[program.count] > 0)
                # A lane that never starts follows the donor's state, to match the rows that it
                # reads from the donor.
                given = [from_donor(x, started) if i in spare else x for i, x in enumerate(given)]
                guarded, consts = with_donor_reads(program, self.donor_read, started)
                repeats &= started
            if masks:
                guarded, more = masked(guarded, active)
                consts = consts + more
            outs = _step_if(guarded, active, repeats, given + consts, args, spare, reexecution)[:n]
            return outs, [lax.stop_gradient(given[i]) for i in spare if reexecution]

        def lane(*args: Array) -> tuple[list, list]:
            """Returns the results that have a batch axis, and then those that the lanes share."""
            outs, new_spares = (
                masked_lane(args) if program.go in batched else (program.apply(args), [])
            )
            report = lambda flags: reached.update(i for i in moving if flags[i])
            _probe_p.bind(*outs, report=report)
            # `vmap` would reject a shared result that has gained the axis, so its input stands in.
            # The caller sees that variable in `reached`, and discards this trace.
            return [outs[i] for i in moving if i in batched] + new_spares, [
                args[i] if i in reached else outs[i] for i in moving if i not in batched
            ]

        def step(args: list[Array]) -> list[Array]:
            mapped, shared = jax.vmap(
                lane,
                in_axes=tuple(0 if i in batched else None for i in range(len(args))),
                out_axes=(0, None),
                axis_name=self.name,
                axis_size=self.size,
                spmd_axis_name=self.spmd_name,
            )(*args)
            mapped, shared = iter(mapped), iter(shared)
            outs = [next(mapped if i in batched else shared) for i in moving]
            return program.merge(args[:n], outs) + (list(mapped) if reexecution else args[n:])

        kind = Kind.STATE if reexecution else Kind.CONST
        originals = (program.variables[i] for i in spare)
        variables = [
            *program.variables,
            *(LoopVar(kind, lanes=x.lanes, absent=x.absent) for x in originals),
        ]
        return program.retrace(step, variables, avals), reached

    def needs_masks(self, program: Program) -> bool:
        """Whether lanes may finish early in a step that may hold a user's derivative rule."""
        uneven = program.go in self.batched and not self.idle
        return uneven and any(map(is_opaque, program.step.eqns))

    def over_lanes(self, program: Program, avals: Sequence[Aval]) -> tuple[Derived, set[int]]:
        """Batches the step of `program`, for inputs of the types `avals`, the spare ones included.

        Returns:
            The new program with the values of its new constants, and the variables that come out of
            a step with a batch axis. The program has no compaction, which the batching rule derives
            afterwards.
        """
        masks = self.needs_masks(program)
        variant = program.without_variants(program.why_together)
        (new, consts), reached = self._step(variant, avals, masks)
        if reached <= self.batched and (masks or program.unmasked_step):
            # Only a derivative needs the masks, so the program also keeps a step without them.
            new = with_unmasked_step(new, self._step(program.unmasked(), avals, False)[0])
        new = new.replace(lanes=(*program.lanes, self.size))
        if self.batched.intersection(program.where(lambda x: x.flow is Flow.PRIMAL)):
            new = new.replace(primal_lanes=(*program.primal_lanes, self.size))
        return (new, consts), reached
