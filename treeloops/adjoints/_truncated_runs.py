"""Runs a loop so that its derivative goes through only its last steps, for `TruncatedAdjoint`.

The front end traces the loop into a *program*: one step over a flat list of arrays, its variables.
This module binds several ordinary programs in its place, so no transformation rule needs to know
about truncation.

If the number of steps is fixed, there are two programs, and the first has no derivative. Otherwise
it is not known where the last steps begin until the loop has ended, and there are three:

- The first gives the value, with no derivative, and keeps two recent states.
- The second runs from the older of those states to where the last steps began.
- The third takes the last steps again, for their derivative alone.

The compiler drops the second and the third unless a derivative is taken. A loop whose devices or
lanes communicate needs another method, which is in `_truncated_lockstep.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import jax.tree_util as jtu

from .. import _jax
from .._arguments.checks import MAX_COUNT
from .._arguments.trees import stop_gradient
from .._frontend.build import Builder
from .._frontend.keys import on_key_data
from .._frontend.loop import Loop, LoopResult
from .._ir.attached import with_tangent_of
from .._ir.origin import Origin
from .._ir.program import Variant
from .._ir.signature import replaced
from .._ir.structure import Trips
from .._ir.variables import Kind, LoopVar, Role
from .._jax import Array, Flag, Index, types_of
from .._jax.graph import is_unrepeatable
from .._rewrites.effects import without_effects
from ._truncated_lockstep import cut_if, run_in_lockstep

_COUNTERS = (
    LoopVar(Kind.STATE, role=Role.GO),
    LoopVar(Kind.STATE, role=Role.COUNT),
    LoopVar(Kind.CONST, role=Role.LIMIT),
)


def _with_derivative_of(source: Any, value: Any) -> Any:
    """Returns the leaf `value`, with the derivative of `source` if it is an inexact array."""
    if not (isinstance(value, jax.Array) and _jax.is_inexact(value)):
        return value
    value = _jax.vary(value, _jax.varying(jax.typeof(source)))
    return with_tangent_of(value, _jax.conform(source, jax.typeof(value)))


def _around(
    program: Variant,
    step: Callable[[list[Array]], list[Array]],
    values: Sequence[Array],
    go: Flag,
    limit: Index | int,
    *,
    early_exit: bool = False,
    max_steps: int | None,
    origin: Origin,
    trips: Trips = Trips.EARLY_EXIT,
) -> list[Array]:
    """Runs `step` up to `limit` times, in a new loop over the variables of `program`.

    The new loop has counters of its own. The counters of `program` become plain variables, so they
    go on counting from wherever `values` has them.

    Args:
        program: The loop that supplies the variables.
        step: Maps all of `values` to their next values.
        values: The first value of each variable of `program`, and then of any extra state.
        go: Whether to take a first step.
        limit: The most steps to take, which may be traced.
        early_exit: Whether to stop also where `program` would.
        max_steps: The new program's static bound on `limit`, or `None` for no bound.
        origin: The new program's settings.
        trips: Whether the new program's number of steps is fixed.

    Returns:
        The final value of each item of `values`.
    """
    n, old = len(values), program.variables
    plain = [
        dataclasses.replace(x, role=None) if i in program.counters else x for i, x in enumerate(old)
    ]
    variables = [*plain, *[LoopVar(Kind.STATE)] * (n - len(old)), *_COUNTERS]

    def advance(xs: list[Array]) -> list[Array]:
        outs, (_, count, limit) = step(xs[:n]), xs[n:]
        more = count + 1 < limit
        return [*outs, more & outs[program.go] if early_exit else more, count + 1, limit]

    axes = _jax.varying(program.avals[program.count])
    counters = [go, jnp.int32(0), jnp.asarray(limit, jnp.int32)]
    values = [*values, *(_jax.vary(jnp.asarray(x), axes) for x in counters)]
    outputs = tuple(i for i in range(n) if not variables[i].fixed)
    avals = program.avals + types_of(values[len(old) :])
    new, consts = program.retrace(
        advance, variables, avals, outputs=outputs, trips=trips, max_steps=max_steps, origin=origin
    )
    finals = on_key_data(new, values + consts)
    return replaced(values[:n], finals)


class _Truncation:
    """The ways to bind a program whose derivative goes through only its last `steps` steps.

    `fixed`, `value` and `derivative` are each a `Bind` for `Builder.run`: they take a program and
    the first values of its variables, and return its outputs by variable index. `value` has to be
    called before `derivative`.
    """

    def __init__(self, steps: int) -> None:
        self.steps = steps
        # `value` sets these two: the number of steps that the loop took, and the value of each
        # moving variable where the last steps begin.
        self.taken: Index
        self.at_last_steps: list[Array]

    def _run(self, program: Variant, values: list[Array], steps: Index | int, last: bool) -> list:
        """Takes exactly `steps` steps from `values`, and returns every variable.

        A traced `steps` must be at most `self.steps`. `last` says that these are the differentiated
        steps, which `explain` reports. It leaves out a loop whose `function` is empty.
        """
        fixed = isinstance(steps, int)
        note = f"derivative: only through the last {self.steps} steps, which are reported here"
        labels = {"note": note} if last else {"function": ""}
        origin = dataclasses.replace(program.origin, idles=False, widths={}, **labels)
        trips, bound = (Trips.FIXED, steps) if fixed else (Trips.EARLY_EXIT, self.steps)
        go = jnp.asarray(steps > 0)
        return _around(
            program, program.apply, values, go, steps, trips=trips, max_steps=bound, origin=origin
        )

    def fixed(self, program: Variant, values: list[Array]) -> Mapping[int, Array]:
        """Runs a loop of fixed length: its early steps with no derivative, and then the rest."""
        early = cast(int, program.max_steps) - self.steps
        at_last_steps = self._run(program, stop_gradient(values), early, last=False)
        # The constants get their derivatives back for the last steps.
        start = [
            values[i] if x.fixed else at_last_steps[i] for i, x in enumerate(program.variables)
        ]
        finals = self._run(program, start, self.steps, last=True)
        return {i: finals[i] for i in program.outputs}

    def value(self, program: Variant, values: list[Array]) -> Mapping[int, Array]:
        """Runs the whole loop with no derivative, and finds the state where its last steps began.

        The loop runs in chunks of `self.steps` steps, and keeps the states at the starts of the
        last two chunks. The last steps begin between those two states, so at most `self.steps`
        steps have to be taken again from the older one.
        """
        if any(map(is_unrepeatable, without_effects(program).step.eqns)):
            raise ValueError(
                "`TruncatedAdjoint` replays the last steps of a loop that may stop early, so its "
                "body cannot use the result of an `io_callback`. Use `jax.pure_callback`."
            )
        values, n = stop_gradient(values), len(values)
        state = program.where(lambda x: x.kind is Kind.STATE)
        origin = dataclasses.replace(program.origin, function="", idles=False, widths={})

        def chunk(xs: list[Array]) -> list[Array]:
            inner = dataclasses.replace(origin, widths={})
            args = program, program.apply, xs[:n], xs[program.go], self.steps
            outs = _around(*args, early_exit=True, max_steps=self.steps, origin=inner)
            # The extra variables are the older saved state and then the newer. The newer becomes
            # the older, and the start of this chunk becomes the newer.
            return [*outs, *xs[n + len(state) :], *(xs[i] for i in state)]

        start = values + [values[i] for i in state] * 2
        args = program, chunk, start, values[program.go], MAX_COUNT
        finals = _around(*args, early_exit=True, max_steps=None, origin=origin)
        # Only `state` was saved. The final value of an append-only array can stand in for an
        # earlier one, because its rows never change.
        older = replaced(finals[:n], dict(zip(state, finals[n:])))
        self.taken = finals[program.count]
        missing = jnp.maximum(self.taken - self.steps - older[program.count], 0)
        at_last_steps = self._run(without_effects(program).unmasked(), older, missing, last=False)
        self.at_last_steps = [(at_last_steps if i in state else older)[i] for i in program.moving]
        return {i: finals[i] for i in program.outputs}

    def derivative(self, program: Variant, values: list[Array]) -> Mapping[int, Array]:
        """Takes the last steps again, from the state that `value` found.

        That state gets the derivative of `values`, the loop's start. The caller has cut that
        derivative in each lane that took more than `self.steps` steps.
        """
        start = list(values)
        # This program was traced anew. It may have other constants than the first, which shifts the
        # indices of the variables after them.
        for i, x in zip(program.moving, self.at_last_steps, strict=True):
            start[i] = _with_derivative_of(values[i], x)
        steps = jnp.minimum(self.taken, self.steps)
        finals = self._run(without_effects(program).unmasked(), start, steps, last=True)
        return {i: finals[i] for i in program.outputs}


def run_truncated(steps: int, loop: Loop, builder: Callable[[Any], Builder]) -> LoopResult:
    """Runs `loop`, with a derivative through only its last `steps` steps.

    `builder` traces the loop from a given first carry.
    """
    first, truncation = builder(loop.init), _Truncation(steps)
    carry, max_steps = first.loop.carry, loop.max_steps
    if isinstance(max_steps, int) and max_steps <= steps:
        return first.run()
    if isinstance(max_steps, int) and first.is_fixed:
        return builder(carry.build(stop_gradient(carry.arrays))).run(truncation.fixed)
    without_derivative = lambda program, values: on_key_data(program, stop_gradient(values))
    value = first.run(without_derivative if first.lockstep else truncation.value)
    # The first carry has a derivative only in a lane that took no early steps. In lockstep, the
    # first step may send the carry to a member that does differentiate that step. So there, only
    # the leaves that no step replaces are cut here, and `run_in_lockstep` cuts the rest.
    cut = first.unchanged if first.lockstep else range(len(carry.arrays))
    has_early_steps = value.num_steps > steps
    start = [cut_if(has_early_steps, x) if i in cut else x for i, x in enumerate(carry.arrays)]
    second = builder(carry.build(start))
    bind_again = truncation.derivative
    if first.lockstep:
        early, axes = value.num_steps - steps, first.lockstep.axes
        bind_again = functools.partial(run_in_lockstep, early, second.member_count_index, axes)
    last = second.run(bind_again)
    parts = jtu.tree_map(_with_derivative_of, (last.carry, last.ys), (value.carry, value.ys))
    return value.replace(carry=parts[0], ys=parts[1])
