"""A backward pass that gets each state from the next one, by the user's inverse."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from .._ir.errors import gate
from .._ir.signature import replaced
from .._jax import Array, Index
from .._memory.schedule import Schedule
from .backward import Back, Sweep
from .drift import Drift, Gauge
from .forward import static_steps
from .repeat import repeat
from .store import Saved, Store


class _Undoing(NamedTuple):
    state: list[Array]
    back: Back
    drifts: list[Drift]


class _Inversion:
    def __init__(self, sweep: Sweep, saved: Saved) -> None:
        self.sweep, self.saved, self.program = sweep, saved, sweep.program
        self.gauge = Gauge(sweep.program, sweep.reversal.state)

    def _step(self, k: Index, old: _Undoing, checked: bool = False) -> _Undoing:
        sweep, program, drifts = self.sweep, self.program, old.drifts
        earlier = [program.earlier[i] for i in sweep.reversal.state]
        # In a lane that had finished, a variable keeps its value, which for these is the state.
        env = sweep.at(k, sweep.named(old.state) | dict(zip(program.ins(earlier), old.state)))
        state = program.step.compute(env, [program.outs[i] for i in earlier])
        if checked:
            again = sweep.replay(k, state, ())
            drifts = self.gauge.compared(drifts, "stepped", again, old.state, old.back.ys)
        return _Undoing(state, sweep.back(k, sweep.named(state), old.back), drifts)

    def _run(self, end: Index, steps: Index | int, old: _Undoing) -> _Undoing:
        """Goes back so many steps from `end`, and checks the first of them."""
        new = self._step(end - 1, old, checked=True)
        plain = lambda i, carry: self._step(end - 2 - i, carry)
        return repeat(steps - 1, plain, new._replace(drifts=[]))._replace(drifts=new.drifts)

    def _segment(self, first: Index, steps: Index | int, slot: Index, old: _Undoing) -> _Undoing:
        """Goes back so many steps to the checkpoint at `first`, and restarts from that."""
        model, end = self.program.origin.model, first + steps
        most, total = model.longest_unchecked_run, static_steps(self.program)
        if isinstance(steps, int) and total:
            gap = min(max(total // model.fewest_checks, 1), most)
            runs, rest = divmod(steps, gap)
            new = repeat(runs, lambda i, carry: self._run(end - i * gap, gap, carry), old)
            new = self._run(first + rest, rest, new) if rest else new
        else:
            gap = jnp.clip(self.sweep.steps // model.fewest_checks, 1, most)
            run = lambda i, x: self._run(end - i * gap, jnp.minimum(gap, steps - i * gap), x)
            new = repeat((steps - 1) // gap + 1, run, old)
        stored = self.saved.store.read(slot)
        drifts = self.gauge.compared(new.drifts, "stored", new.state, stored, new.back.ys)
        return _Undoing(stored, new.back, drifts)

    def run(self, seeds: list[Array]) -> list[Array]:
        sweep, saved, stride = self.sweep, self.saved, self.saved.plan.stride
        assert saved.last is not None
        back = Back(seeds, sweep.reversal.queue.allocate(), Store([]), {})
        carry = _Undoing(saved.last, back, self.gauge.start(saved.last, seeds))

        def latest(loop: tuple[Index, Schedule, _Undoing]) -> tuple[Index, Schedule, _Undoing]:
            end, schedule, carry = loop
            schedule = schedule.before((end - 1) // stride + 1)
            at, slot = schedule.top()
            return at * stride, schedule, self._segment(at * stride, end - at * stride, slot, carry)

        if known := static_steps(self.program):
            (whole, rest), zero = divmod(known, stride), jnp.zeros_like(sweep.steps)
            if rest:
                carry = self._segment(zero + whole * stride, rest, zero + whole, carry)
            each = lambda i, x: self._segment((whole - 1 - i) * stride, stride, whole - 1 - i, x)
            carry = repeat(whole, each, carry)
        else:
            carry = lax.while_loop(
                lambda x: x[0] > 0, latest, (sweep.steps, saved.schedule, carry)
            )[2]
        tripped = self.gauge.check(carry.drifts)
        return [gate(tripped, y) for y in carry.back.ys]


def sweep_back(sweep: Sweep, saved: Saved | None, values: list[Array]) -> list[Array]:
    """`values`, with the backward variables taken to the first step, by an inverse if planned."""
    backward = sweep.program.backward
    seeds = [values[i] for i in backward]
    if saved is not None and saved.plan.inverts:
        ys = _Inversion(sweep, saved).run(seeds)
    else:
        ys = sweep.run(saved, seeds)
    return replaced(values, dict(zip(backward, ys)))
