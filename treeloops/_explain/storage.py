"""Describes what one backward pass stores, and which steps it runs again.

A backward pass needs some values from inside each step, the step's *residuals*. The *tape* holds
the residuals of consecutive steps. If the tape cannot hold every step, the forward pass stores
*checkpoints*, which are copies of the carry. The backward pass then *replays* the steps from those,
one *block* of steps at a time, to fill the tape again.
"""

from typing import NamedTuple

from .._engine.backward_needs import BackwardNeeds
from .._engine.inversion.tangents import TangentStep
from .._ir.structure import Trips
from .._ir.variables import Flow, Role
from .._jax import avals_of
from .._memory.plans import Limit, RevolvePlan
from .._memory.sizes import num_bytes
from .loops import DIFFRAX, BackwardPass, group_widths
from .wording import Finding, counted, exact_bytes, rounded_bytes, sentences

# The `Origin.function` of a `lax.scan` in a body, once an in-place pass has made it a loop of ours.
_LAX_SCAN = "lax.scan"
# The loops for which the user can choose no adjoint.
_WITHOUT_ADJOINT = (_LAX_SCAN, "sliding_window_map")

_FROM_THE_TAPE = "replayed: no, since the forward pass fills the tape."


class Storage(NamedTuple):
    """The description of one backward pass."""

    findings: tuple[Finding, ...]
    device_bytes: int
    host_bytes: int
    # The cotangents of the carry and of the closed-over arrays, which no adjoint can avoid.
    cotangent_bytes: int


def _step_bytes(needs: BackwardNeeds) -> int:
    """Returns the size of the residuals of one step, for all lanes."""
    return num_bytes(avals_of(needs.residuals))


def _filled_tape_bytes(needs: BackwardNeeds) -> int:
    """Returns the size of the tapes on which the forward pass has stored every step."""
    program = needs.program
    return num_bytes(program.avals[i] for i in program.where(lambda x: x.role is Role.TAPE))


def _without_checkpoints(needs: BackwardNeeds) -> list[Finding]:
    """Describes a backward pass that needs no carry, since a tape has all that it reads."""
    program, origin = needs.program, needs.program.origin
    if not program.where(lambda variable: variable.role is Role.TAPE):
        return [Finding("replayed: no, since no step of the gradient needs the carry.")]
    why = ""
    if origin.budget.direct:
        why = (
            ", as `lax.scan` does" if origin.function == _LAX_SCAN else ", as `DirectAdjoint` asks"
        )
    steps = f"all {program.max_steps} steps" if program.max_steps != 1 else "the one step"
    tape = f"tape: {exact_bytes(needs.tape_bytes)} hold what the gradient needs from {steps}{why}."
    return [Finding(tape), Finding(_FROM_THE_TAPE)]


def _set_by(limit: Limit, needs: BackwardNeeds) -> str:
    """Returns "`checkpoints=4`", for example, if the user's setting is that limit; or else ""."""
    budget = needs.program.origin.budget
    name, value = {
        Limit.CHECKPOINTS: ("checkpoints", budget.checkpoints),
        Limit.MAX_BYTES: ("max_bytes", budget.max_bytes),
        Limit.TAPE_BYTES: ("tape_bytes", budget.tape_bytes),
    }.get(limit, ("", None))
    # The planner itself sets the number of checkpoints of a loop that logs its reads.
    if value is None or (limit is Limit.CHECKPOINTS and _logs_reads(needs)):
        return ""
    return f"`{name}={value}`"


def _logs_reads(needs: BackwardNeeds) -> bool:
    """Whether a checkpoint holds an array that is needed only if a log of its reads runs out."""
    return any(needs.program.variables[i].read_log for i in needs.saved)


def _checkpoints(needs: BackwardNeeds) -> Finding:
    plan, program = needs.plan, needs.program
    one = counted(num_bytes(program.avals[i] for i in needs.saved), "byte")
    copies = f"{counted(plan.checkpoints, 'copy', 'copies')} of the carry, of {one} each"
    where = ", in host memory" * program.origin.budget.offload
    if not isinstance(plan, RevolvePlan):
        why = "One is the last state, and the others limit the drift of `inverse`."
    elif setting := _set_by(plan.slots_limit, needs):
        why = f"{setting} allows no more."
    elif plan.slots_limit is Limit.STEPS:
        why = "More would not save a replay."
    elif _logs_reads(needs):
        why = "They are few, since they serve only if the log of reads runs out."
    else:
        why = "That number is the default."
    return Finding(
        f"checkpoints: {exact_bytes(needs.checkpoint_bytes)} hold {copies}{where}. {why}"
    )


def _tape(needs: BackwardNeeds, plan: RevolvePlan) -> Finding:
    step, setting = rounded_bytes(_step_bytes(needs)), _set_by(plan.block_limit, needs)
    if setting and plan.block_limit is Limit.CHECKPOINTS:
        why = f"The tape is kept small, since {setting} asks for little memory."
    elif setting:
        why = f"{setting} allows no more."
    elif plan.block_limit is Limit.STEPS:
        why = ""
    else:
        why = "The tape has its default size."
    if not needs.tape_bytes:
        what = f"tape: There is none, so steps are replayed one at a time. A step needs {step}."
        return Finding(sentences(what, why if setting else ""))
    steps = f"{counted(plan.block, 'replayed step')} at a time"
    if needs.prefix is not None and plan.prefix == needs.program.max_steps:
        steps, why = f"all {plan.prefix} steps", ""
    elif needs.prefix is not None:
        steps = f"the first {plan.prefix} steps, and later from {steps}"
    what = f"tape: {exact_bytes(needs.tape_bytes)} hold what the gradient needs from {steps}."
    return Finding(sentences(what, f"A step needs {step}.", why))


def _how_to_avoid_replays(needs: BackwardNeeds) -> str:
    """Returns the advice that is sure to apply to this loop, if there is any."""
    program, origin = needs.program, needs.program.origin
    # Another adjoint would change the derivative of a truncated loop, which has a `note`.
    if origin.function in _WITHOUT_ADJOINT or origin.note:
        return ""

    def argument(adjoint: str) -> str:
        wrapped = f"tl.diffrax_adjoint({adjoint})" if origin.function == DIFFRAX else adjoint
        return f"`adjoint={wrapped}`"

    steps, step, direct = program.max_steps, _step_bytes(needs), argument("tl.DirectAdjoint()")
    # A longer tape is filled by the forward pass only in a first derivative without `vmap`.
    is_movable = needs.restores and not program.lanes and not origin.budget.inverse
    if program.trips is not Trips.FIXED and is_movable:
        longer = argument("tl.RecursiveCheckpointAdjoint(tape_bytes=...)")
        return f"To trade memory for that time, pass {longer} with {step} bytes for each step."
    if not isinstance(steps, int):
        return f"To trade memory for that time, give it a finite step limit and {direct}."
    whole = rounded_bytes(steps * step)
    return f"To trade memory for that time, pass {direct}, which keeps about {whole}."


def _by_inverse(needs: BackwardNeeds) -> Finding:
    """Describes the replays of a backward pass that was planned to use the user's inverse."""
    inverse = needs.program.origin.budget.inverse
    if inverse and inverse.rtol is None and TangentStep.of(needs) is None:
        why = "a custom derivative rule keeps the gradient by `inverse` from being checked"
        advice = "To use `inverse` and check only the states, give `ReversibleAdjoint` an `rtol`."
        return Finding(f"replayed: yes, since {why}.", f"replays its steps, since {why}. {advice}")
    again = "" if needs.restores else "The loop first runs forward once more."
    check = "One further pass over the steps checks the gradient."
    return Finding(sentences("replayed: no, since `inverse` recovers each state.", again, check))


def _replays(needs: BackwardNeeds, plan: RevolvePlan, backward: BackwardPass) -> Finding:
    """Describes which steps are replayed from the checkpoints of `plan`, and how often."""
    program, compaction = needs.program, backward.program.compaction
    widths = group_widths(backward.program)
    # The forward pass tapes only the steps that all lanes take together.
    never_together = widths and compaction and widths.few >= compaction.lanes
    taped = plan.prefix if needs.prefix is not None and not never_together else 0
    in_groups = "Steps that lanes take in groups are replayed." * bool(taped and widths)
    if taped and taped == program.max_steps:
        return Finding(sentences(_FROM_THE_TAPE, in_groups))

    steps = "each later step" if taped else "each step"
    # The loops of an accelerator's plan replay a step once at each level of their nesting.
    often = f"up to {len(plan.branching) + 1} more times" if plan.branching else "once more"
    runs = f"the backward pass runs {steps} {often}."
    details, more_checkpoints = [in_groups], ""
    if not plan.holds_all(program.max_steps):
        most = counted(plan.slots * plan.interval, "step")
        if program.trips is Trips.FIXED:
            details.append(f"Some steps run more often, since the checkpoints cover only {most}.")
        else:
            details.append(f"Some steps run more often if the loop takes over {most}.")
        if setting := _set_by(plan.slots_limit, needs):
            more_checkpoints = f"More than {setting} would mean fewer replays."
    if not needs.restores:
        only_writes = ", only to repeat its writes" * needs.only_redoes_writes
        details.append(f"The loop first runs forward once more{only_writes}.")
    if program.origin.budget.inverse:
        details.append("`inverse` cannot recover a derivative, or a loop whose lanes communicate.")

    line, cost = f"yes, {runs}", "replays its steps for the gradient."
    if taped and program.trips is Trips.FIXED:
        line = f"yes, but for the first {taped} steps: {runs}"
        cost = f"replays all but its first {taped} steps for the gradient."
    elif taped:
        line = f"no, if the loop ends within {taped} steps. Otherwise {runs}"
        cost = f"replays any steps after its first {taped} for the gradient."
    advice = sentences(more_checkpoints, _how_to_avoid_replays(needs))
    return Finding(sentences(f"replayed: {line}", *details), sentences(cost, advice))


def _queue(needs: BackwardNeeds) -> Finding:
    queue = needs.queue
    products = counted(len(queue.terms), "matrix product")
    return Finding(
        f"queue: {exact_bytes(queue.size)} let the gradient of the weights take {products} for "
        f"{queue.steps} steps at a time."
    )


def _in_a_scan(runs: int, size: int) -> Finding:
    """Describes a loop of which a `lax.scan` keeps so many `runs`, each of `size` bytes."""
    keeps = f"keeps {rounded_bytes(size)} for each of the {runs} steps of a `lax.scan` around it."
    advice = "To keep less, make that a `tl.scan`, or wrap its body in `jax.checkpoint`."
    return Finding(f"runs: The loop {keeps}", f"{keeps} {advice}")


def describe_storage(needs: BackwardNeeds, backward: BackwardPass) -> Storage:
    """Describes the backward pass whose requirements are `needs`."""
    program = needs.program
    checkpoints = needs.checkpoint_bytes if needs.state else 0
    if not needs.state:
        findings = _without_checkpoints(needs)
    elif isinstance(plan := needs.plan, RevolvePlan):
        findings = [_checkpoints(needs), _tape(needs, plan), _replays(needs, plan, backward)]
    else:
        findings = [_checkpoints(needs), _by_inverse(needs)]
    if needs.queue.terms:
        findings.append(_queue(needs))

    # Each undo log comes with a log of the values written, which is as large.
    logs = 2 * sum(needs.undo_logs.values())
    # What the forward pass hands to the backward pass is kept for every run of the loop. The rest
    # is allocated by the backward pass, for one run at a time.
    kept_checkpoints = checkpoints if program.restores else 0
    kept_tape = needs.tape_bytes if needs.prefix is not None else _filled_tape_bytes(needs)
    kept_others = kept_tape + logs // 2
    further_runs = backward.runs_kept - 1
    if further_runs > 0 and kept_checkpoints + kept_others:
        findings.append(_in_a_scan(backward.runs_kept, kept_checkpoints + kept_others))
    checkpoints += further_runs * kept_checkpoints
    others = needs.tape_bytes + needs.queue.size + logs + further_runs * kept_others
    is_cotangent = lambda x: x.flow is Flow.COTANGENT and x.role is not Role.TAPE
    cotangents = num_bytes(program.avals[i] for i in program.where(is_cotangent))
    if program.origin.budget.offload:
        return Storage(tuple(findings), others, checkpoints, cotangents)
    return Storage(tuple(findings), others + checkpoints, 0, cotangents)
