"""A backward pass that gets each state from the next one, by the user's inverse, and its checks.

The input is the last state, evenly spaced checkpoints, and the *seeds*: the backward variables at
the last step. The output is the backward variables at the first step, or a run-time error if they
are not accurate. A *segment* is the steps from one checkpoint to the next. There are three checks:

- At the start of each segment, the recovered state is compared with the checkpoint, which then
  replaces it. The difference is the *drift* (`drift.py`).
- *Probes* estimate the error of the gradient itself, each by a forward pass with tangents
  (`probe.py`).
- Each true state is taken forward and back by one step, which tells a wrong inverse from drift. If
  there are probes, this check runs only to explain a failure.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ... import _jax
from ..._ir.errors import gate
from ..._ir.signature import replaced
from ..._jax import Array, Flag, Index, ops
from ..._jax.manual_axes import with_axes
from ..backward import BackwardCarry, Sweep
from ..forward import static_steps
from ..repeat import repeat
from ..store import Saved, Store
from .devices import Devices
from .drift import Drift, Gauge
from .probe import Probes
from .tangents import Tangents, TangentStep, accumulators

T = TypeVar("T")

# Repeating the pass shows how much of a gradient is rounding. Two passes can round a single number
# alike by chance, so a gradient fails only after this many.
_MOST_ATTEMPTS = 5


def _tied(index: Index, count: Index) -> Index:
    """Returns `index`, with a false dependency on `count`, which is never negative.

    XLA then cannot compute an array from `index` ahead of the loop that `count` belongs to, and
    hold that array in memory throughout.
    """
    return index + with_axes(jnp.minimum(count, 0), _jax.varying(jax.typeof(index)))


class _Inverting(NamedTuple):
    """What the backward pass carries as it inverts steps."""

    # The recovered state. It is empty between segments.
    state: list[Array]
    back: BackwardCarry
    drifts: list[Drift]
    # The largest sizes so far of the small backward variables; see `Probes.peaks`.
    peaks: list[Array]


class _Attempt(NamedTuple):
    """The result of one backward pass, and the estimate of its error."""

    # The number of attempts made so far.
    number: Index
    # The backward variables that are probed, by their place among all backward variables.
    ys: dict[int, Array]
    drifts: list[Drift]
    # The fingerprints of the first attempt's result, with which later attempts are compared.
    fingerprints: list[Array]
    # What the error of each probed variable is relative to.
    scales: list[Array]
    # The estimated relative error in each lane.
    error: Array
    # Whether another attempt is to follow.
    is_repeated: Flag


class InversionSweep:
    """Runs one `Sweep` by the inverse, from the checkpoints `saved`.

    `tangent` is the step that the probes take, or `None` if the gradient cannot be probed.
    """

    def __init__(self, sweep: Sweep, saved: Saved, tangent: TangentStep | None) -> None:
        # The state after the last step is in the row that follows the checkpoints.
        self.last_slot = jnp.int32(saved.plan.slots)
        self.sweep, self.saved, self.program = sweep, saved, sweep.program
        steps = [self.program.step, *([tangent.graph] if tangent else [])]
        self.tangent, self.devices = tangent, Devices(self.program, steps)
        self.gauge = Gauge(self.program, sweep.needs.state, self.devices)
        self.probes = Probes(self.program, self.devices, is_partial=sweep.first is not None)

    def _earlier(self, k: Index, state: list[Array]) -> list[Array]:
        """Returns the state before step `k`, given the `state` after it."""
        sweep, program = self.sweep, self.program
        earlier = [program.earlier[i] for i in sweep.needs.state]
        # The variables `earlier` receive the inverse's results. In a lane that had finished by step
        # `k` they keep their inputs, so those inputs must be the state too.
        env = sweep.at(k, sweep.named(state) | dict(zip(program.ins(earlier), state)))
        return program.step.compute(env, [program.outs[i] for i in earlier])

    def _invert_steps(self, end: Index, steps: Index | int, old: _Inverting) -> _Inverting:
        """Samples the sizes of the variables at step `end`, and then reverses so many `steps`."""

        def step(
            i: Index, carry: tuple[list[Array], BackwardCarry]
        ) -> tuple[list[Array], BackwardCarry]:
            state = self._earlier(end - 1 - i, carry[0])
            return state, self.sweep.back(end - 1 - i, self.sweep.named(state), carry[1])

        drifts = self.gauge.sized(old.drifts, old.state, old.back.ys)
        peaks = self.probes.peaks(old.back.ys, old.peaks)
        return _Inverting(*repeat(steps, step, (old.state, old.back)), drifts, peaks)

    def _read(self, slot: Index, loop_count: Index | None) -> list[Array]:
        """Returns the state in `slot`. Given a loop's counter, the read stays inside that loop."""
        return self.saved.store.read(slot if loop_count is None else _tied(slot, loop_count))

    def _segment(
        self,
        attempt: Index | None,
        first: Index,
        steps: Index | int,
        slot: Index,
        carry: tuple[Index, _Inverting],
    ) -> tuple[Index, _Inverting]:
        """Reverses one segment, and compares the recovered state with the segment's checkpoint.

        Between segments, the slot of a state stands for that state, which spares a copy.

        Args:
            attempt: The counter of the loop over attempts, if there is such a loop.
            first: The first step of the segment.
            steps: The length of the segment.
            slot: The slot of the checkpoint at step `first`.
            carry: The slot of the state at the segment's end, and the rest of what the pass
                carries.

        Returns:
            The `carry` for the segment before this one.
        """
        old = carry[1]._replace(state=self._read(carry[0], attempt))
        model, end = self.program.origin.model, first + steps
        # Sizes are sampled every `gap` steps. On an accelerator, `gap` is static where it can be.
        most, total = model.engine.most_steps_between_checks, static_steps(self.program)
        if isinstance(steps, int) and total and model.engine.waits_for_host:
            gap = min(max(total // model.engine.fewest_checks, 1), most)
            whole_gaps, rest = divmod(steps, gap)
            new = repeat(
                whole_gaps, lambda i, carry: self._invert_steps(end - i * gap, gap, carry), old
            )
            new = self._invert_steps(first + rest, rest, new) if rest else new
        else:
            gap = jnp.clip(self.sweep.steps // model.engine.fewest_checks, 1, most)
            one_gap = lambda i, x: self._invert_steps(
                end - i * gap, jnp.minimum(gap, steps - i * gap), x
            )
            new = repeat((steps - 1) // gap + 1, one_gap, old)
        stored = self._read(slot, attempt)
        drifts = self.gauge.compared(new.drifts, new.state, stored, new.back.ys)
        return slot, new._replace(state=[], drifts=drifts)

    def _over_segments(
        self, body: Callable[[Index, Index | int, Index, T], T], carry: T, backward: bool
    ) -> T:
        """Applies `carry = body(first, length, slot, carry)` for each segment in turn.

        `first` is the segment's first step, and `slot` holds its checkpoint. With `backward`, the
        segments are taken from the last to the first.
        """
        sweep, interval, known = self.sweep, self.saved.plan.interval, static_steps(self.program)
        order = lambda i, count: count - 1 - i if backward else i
        if known and self.program.origin.model.engine.waits_for_host:
            # Segment `j` has slot `j` and a static length. A short last segment is compiled apart.
            (whole, rest), zero = divmod(known, interval), jnp.zeros_like(sweep.steps)
            at = lambda steps, j, x: body(zero + j * interval, steps, zero + j, x)
            carry = at(rest, whole, carry) if rest and backward else carry
            carry = repeat(whole, lambda i, x: at(interval, order(i, whole), x), carry)
            return at(rest, whole, carry) if rest and not backward else carry
        schedule = self.saved.schedule.before((sweep.steps - 1) // interval + 1)
        count = jnp.where(sweep.steps > 0, schedule.depth, 0)

        def segment(i: Index, carry: T) -> T:
            j = order(i, count)
            first, following = (_jax.get_row(schedule.positions, x) * interval for x in (j, j + 1))
            end = jnp.where(j + 1 < count, following, sweep.steps)
            return body(first, end - first, _tied(_jax.get_row(schedule.slots, j), i), carry)

        return repeat(count, segment, carry)

    def _backward(
        self, seeds: list[Array], attempt: Index | None = None
    ) -> tuple[Index, _Inverting]:
        """Runs the whole backward pass once, from `seeds`.

        `attempt` is as for `_segment`. Returns the slot of the checkpoint at which the pass ends,
        and what the pass carries there.
        """
        last = self._read(self.last_slot, attempt)
        back = self.sweep.start(seeds, Store([]))
        start = _Inverting([], back, self.gauge.start(last, seeds), self.probes.peaks(seeds))
        slot = _jax.vary_alike(self.last_slot, self.sweep.steps, self.saved.schedule.depth)[0]
        segment = functools.partial(self._segment, attempt)
        return self._over_segments(segment, (slot, start), backward=True)

    def _forward(
        self,
        step: Callable[[Index, list[Array], T], tuple[list[Array], T]],
        x: T,
        loop_count: Index | None = None,
    ) -> T:
        """Takes `x` along the true states, which are replayed from each checkpoint, and returns it.

        `step(k, state, x)` returns the state and `x` after step `k`. `loop_count` is as for
        `_read`.
        """

        def segment(first: Index, steps: Index | int, slot: Index, x: T) -> T:
            start = self._read(slot, loop_count), x
            return repeat(steps, lambda i, carry: step(first + i, *carry), start)[1]

        return self._over_segments(segment, x, backward=False)

    def _single_steps(self, drifts: list[Drift], wanted: Flag | None = None) -> list[Drift]:
        """Measures how far the inverse of each true state is from the true state before it.

        The result starts from the sizes in `drifts`, with no error. If `wanted` is given and is
        false, no step runs, and the errors stay zero.
        """

        def step(k: Index, state: list[Array], old: list[Drift]) -> tuple[list[Array], list[Drift]]:
            new = self.sweep.replay(k, state, ())
            return new, self.gauge.compared(old, self._earlier(k, new), state, ())

        sizes = [Drift(jnp.zeros_like(x.error), x.size) for x in drifts]
        if wanted is None:
            return self._forward(step, sizes)
        # The loop has at most one round. Unlike a conditional, it shares the values that XLA
        # hoists.
        once = lambda i, sizes: self._forward(step, sizes, i)
        return repeat(wanted.astype(jnp.int32), once, sizes)

    def _probed(self, tangent: TangentStep, seeds: list[Array]) -> _Attempt:
        """Runs the backward pass and estimates its error. Returns the last attempt.

        If the error is too large, the pass runs again from slightly larger seeds, which shows how
        much of the gradient is only its own rounding. The attempts form a loop, so that each pass
        is compiled once.
        """
        probes, vary = self.probes, functools.partial(jax.tree.map, self.devices.vary)
        # A variable that only accumulates starts from zero, so that its seed need not be kept
        # through the pass. The seed is added at the end.
        sums = accumulators(self.program)
        probed_seeds = {j: seed for j, seed in enumerate(seeds) if j not in sums}
        # A print in a user's rule must fire only once for each step, so such a pass is not
        # repeated.
        attempts = 1 if ops.has_effects(self.program.step.jaxpr) else _MOST_ATTEMPTS
        axes = lambda x: _jax.varying(jax.typeof(x))

        def rescaled(operation: Callable[[Array, Array], Array], number: Index, x: Array) -> Array:
            """Multiplies or divides `x` by the factor of attempt `number`, which is 1 at first."""
            factor = 1 + with_axes(number, axes(x)).astype(x.dtype) * (0.23 * probes.eps**0.5)
            return _jax.conform(operation(_jax.on_device(x), factor), jax.typeof(x))

        def attempt(old: _Attempt) -> _Attempt:
            def push(directions: list[Array], probe: Index) -> Tangents:
                step = functools.partial(tangent.take, self.sweep)
                # The probe compares with the scaled seeds. Scaling its direction instead gives the
                # same product, so the scaled seeds need not be kept.
                scaled = [rescaled(jnp.multiply, old.number, v) for v in directions]
                start = tangent.start(self.sweep, scaled)
                return self._forward(step, start, old.number + probe)

            blank = replaced(seeds, {j: _jax.zeros(probes.avals[j]) for j in sums})
            scaled = [rescaled(jnp.multiply, old.number, y) for y in blank]
            slot, new = self._backward(scaled, old.number)
            ys = {j: new.back.ys[j] for j in probes.probed}
            prints = probes.fingerprints(ys, _tied(jnp.int32(0), old.number + slot))
            prints = [rescaled(jnp.divide, old.number, x) for x in prints]
            first_prints = [
                jnp.where(old.number == 0, *pair) for pair in zip(prints, old.fingerprints)
            ]
            scales = probes.allowing_for_noise(probes.scales(ys, new.peaks), first_prints, prints)
            scales = list(map(jnp.maximum, old.scales, scales))
            error = probes.error(ys, probed_seeds, scales, push)
            again = self.devices.anywhere(error > probes.limit) & (old.number + 1 < attempts)
            return vary(
                _Attempt(old.number + 1, ys, new.drifts, first_prints, scales, error, again)
            )

        # The loop starts from zeros, which only give its carry the right types.
        ys = {j: _jax.zeros(probes.avals[j]) for j in probes.probed}
        drifts = self.gauge.start(self.saved.store.read(self.last_slot), seeds)
        figures = (
            drifts,
            probes.fingerprints(ys, jnp.int32(0)),
            probes.scales(ys, probes.peaks(seeds)),
        )
        drifts, prints, scales = jax.tree.map(jnp.zeros_like, figures)
        start = _Attempt(
            jnp.int32(0), ys, drifts, prints, scales, probes.no_error(), jnp.array(True)
        )
        # Each attempt adds one to `number`, and none is repeated once that reaches `attempts`.
        last = lax.while_loop(lambda x: x.is_repeated, attempt, vary(start))
        # The carry was typed as varying over every axis, so each result gets its own type back.
        retyped = lambda x, like: with_axes(x, axes(like))
        ys, drifts = jax.tree.map(retyped, (last.ys, last.drifts), (ys, drifts))
        ys = {j: rescaled(jnp.divide, last.number - 1, y) for j, y in ys.items()}
        ys |= {j: ys[j] + seeds[j] for j in sums if j in ys}
        return last._replace(ys=ys, drifts=drifts)

    def run(self, seeds: list[Array]) -> list[Array]:
        """Returns the backward variables at the first step, gated on the accuracy checks."""
        probes, gauge = self.probes, self.gauge
        if self.tangent is not None and probes.probed:
            last = self._probed(self.tangent, seeds)
            ys, drifts, error = replaced(seeds, last.ys), last.drifts, last.error
            failed = (error > probes.limit) | gauge.exceeded(drifts, probes.shape)
            stepped = self._single_steps(drifts, self.devices.anywhere(failed))
        else:
            # There are no probes, so the check on single steps always runs.
            _, (ys, *_), drifts, _ = self._backward(seeds)[1]
            stepped, error = self._single_steps(drifts), probes.no_error()
            failed = gauge.exceeded(stepped, probes.shape) | gauge.exceeded(drifts, probes.shape)
        tripped = gauge.check(self.devices.anywhere(failed), drifts, stepped, (error, probes.limit))
        # Where Equinox is set to give NaN in place of an error, only the lanes that failed get NaN.
        in_lanes = lambda y: probes.lanes and y.shape[: probes.lanes] == probes.shape
        return [gate(tripped & failed if in_lanes(y) else tripped, y) for y in ys]
