"""Running the forward variables of a program, from the first step towards the last.

The input is a program, the first value of each variable, and the *roots*: the variables whose final
values are wanted. Only the variables that the roots need are carried. `run_plain` runs the whole
loop. `Forward` offers it in pieces, so that a strategy can take checkpoints in between.

The *forward variables* are those that step `k` computes from step `k - 1`. A gradient's program
also has *backward variables*, the cotangents, which this module leaves alone. Two variables control
every
program: the flag `GO` says whether to take another step, and `COUNT` is the number of steps taken.
Under `vmap` they have an entry for each lane.
"""

from collections.abc import Callable, Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._analysis.liveness import live
from .._arguments.checks import MAX_COUNT
from .._in_place.read_order import order_reads
from .._ir.program import Program
from .._ir.signature import replaced
from .._ir.structure import Trips
from .._jax import Array, Flag, Index, Size, Var
from .._jax.graph import Env, is_movable
from .repeat import repeat

# The forward variables that are carried, by their index in the program.
State = dict[int, Array]
# Decides from `GO` and `COUNT` whether to take another step. It replaces the usual test, which is
# whether any lane is still running.
GoingOn = Callable[[Flag, Index], Flag]


def scalar(program: Program, value: Size | Index) -> Index:
    """Returns `value` as an `int32` for the engine's own counting.

    Under `shard_map`, the result is typed as varying wherever devices may take different numbers of
    steps.
    """
    return _jax.vary(jnp.asarray(value, jnp.int32), _jax.varying(program.avals[program.go]))


def static_steps(program: Program) -> int | None:
    """Returns the number of steps, if it is static and every loop should have a static length.

    Otherwise returns `None`, and the engine counts steps at run time.
    """
    # Static lengths spare an accelerator a wait for the host at each step. But the last checkpoint
    # interval is shorter than the rest, so with static lengths the step is compiled once more. On a
    # CPU a static length gains little, and repays that only over an inverse's long intervals.
    origin = program.origin
    wanted = program.trips is Trips.FIXED and (
        origin.model.engine.waits_for_host or origin.budget.inverse
    )
    return program.max_steps if wanted and isinstance(program.max_steps, int) else None


def longest(count: Index) -> Index:
    """Returns the largest of the lanes' counts, or zero if there are no lanes."""
    return jnp.max(count, initial=np.int32(0)) if count.ndim else count


class Forward:
    """A forward loop that the caller runs piece by piece, beginning with the state `start`.

    Args:
        program: The program to run.
        values: The first value of each variable.
        roots: The variables whose final values are wanted.
        going_on: A test that replaces the loop's own, to stop the loop sooner. It reads `GO`, which
            must then be among `roots`.
        first: The step that `values` belong to, if that is not step 0. `taken` and `until` then
            count from this step. Only a group of lanes in a backward pass starts partway, and
            its program never has a fixed number of steps.
    """

    def __init__(
        self,
        program: Program,
        values: Sequence[Array],
        roots: Sequence[int],
        going_on: GoingOn | None = None,
        first: Index | None = None,
    ) -> None:
        self.program, self.values, self.going_on, self.first = program, values, going_on, first
        # With backward variables, the effects run in the backward pass, and must not run twice.
        self.effects = not program.has_backward
        carried = live(program, [program.go, program.count, *roots], self.effects)
        self.start = {i: values[i] for i in carried}
        if program.go not in roots and self._go_follows_from_the_rest():
            # The condition is then computed from the carry, so the loop has just the form of a
            # `lax.while_loop`, and its speed.
            del self.start[program.go]

    def _after_step(self, state: State) -> Env:
        """Returns an environment with the constants, in which `state` is the result of a step."""
        program = self.program
        env = {program.step.invars[i]: self.values[i] for i in program.fixed}
        outs = ((program.outs[i], x) for i, x in state.items() if i != program.go)
        return env | {var: x for var, x in outs if isinstance(var, Var)}

    def _go_follows_from_the_rest(self) -> bool:
        """Whether `GO` need not be carried, because the rest of a step's results determine it.

        `GO` must also be a scalar that is safe to compute at any time, and that the step does not
        read.
        """
        program, graph, go = self.program, self.program.step, self.program.go
        known = self._after_step(self.start)
        eqns, used = graph.needed([program.outs[go]], known)
        others = [program.outs[i] for i in self.start if i != go]
        return (
            not program.avals[go].ndim
            and all(map(is_movable, eqns))
            and all(var in known for var in graph.invars if var in used)
            and graph.invars[go] not in graph.needed(others, effects=self.effects)[1]
        )

    def taken(self, state: State) -> Index:
        """Returns the number of steps that the longest lane has taken in this loop."""
        count = longest(state[self.program.count])
        return count if self.first is None else count - self.first

    def going(self, state: State) -> Flag:
        """Whether the loop takes another step from `state`."""
        program, count, go = self.program, state[self.program.count], self.program.go
        if self.going_on is not None:
            return self.going_on(state[go], count)
        if program.trips is Trips.FIXED:
            # In this form, XLA knows the number of iterations.
            return count < cast(Size, program.max_steps)
        if go not in state:
            # `again` is what the last step made of `GO`. Before any step, the first value decides.
            (again,) = program.step.compute(self._after_step(state), [program.outs[go]])
            return self.values[go] & ((count == 0) | again)
        return jnp.any(state[go]) if state[go].ndim else state[go]

    def step(self, state: State) -> State:
        """Takes one step, and returns the new state."""
        program = self.program
        env = dict(zip(program.step.invars, self.values))
        env.update(zip(program.ins(state), state.values()))
        # Ordering each read of a large array before the next write lets XLA update it in place.
        # The rule ties the two together through a number that XLA cannot know, such as the count.
        rule = order_reads(program.step, self.taken(state))
        outs = [program.outs[i] for i in state]
        return dict(zip(state, program.step.compute(env, outs, rule, self.effects)))

    def steps(self, times: Index | int, state: State, most: int = MAX_COUNT) -> State:
        """Takes `times` steps with no test of the condition, so the loop must have that many.

        `most` is a static bound on `times`, which limits the unrolling.
        """
        unroll = min(self.program.origin.unroll, most)
        return repeat(times, lambda _, state: self.step(state), state, unroll)

    def until(self, state: State, end: Index, most: int) -> State:
        """Runs until `taken` reaches `end`, or the loop stops.

        `most` is a static bound on the steps of this call, which limits the unrolling.
        """
        program = self.program
        if program.origin.unroll > 1 and program.trips is Trips.FIXED:
            end = jnp.minimum(end, scalar(program, cast(Size, program.max_steps)))
            return self.steps(end - self.taken(state), state, most)
        return lax.while_loop(lambda x: self.going(x) & (self.taken(x) < end), self.step, state)

    def finals(self, state: State) -> list[Array]:
        """Returns every variable: from `state` if it is carried, and else its first value."""
        return replaced(self.values, state)


def run_plain(
    program: Program, values: Sequence[Array], roots: Sequence[int], going_on: GoingOn | None = None
) -> list[Array]:
    """Runs the whole loop with no checkpoints, and returns a value for each variable.

    Only `roots` and the count are sure to be at their final values. `going_on` is as for `Forward`.
    """
    loop = Forward(program, values, roots, going_on)
    unrolled = program.origin.unroll > 1 and program.trips is Trips.FIXED
    if isinstance(program.max_steps, int) and (unrolled or static_steps(program)):
        return loop.finals(loop.steps(program.max_steps, loop.start))
    return loop.finals(lax.while_loop(loop.going, loop.step, loop.start))
