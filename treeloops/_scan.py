"""The public scans, `scan` and `scan_while`.

A scan checks its arguments, describes its step as a `Loop`, and hands that to an adjoint inside
`compiled`, which caches the compiled program. The step reads its `x` by index: a row of each array
in `xs`, or an entry if `xs` is one Buffer. Run-time errors come back as *failures*, each a flag
with a message, and are raised outside `compiled`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np

from ._arguments.checks import (
    check_callable,
    checked_batch_size,
    describe,
    leaf_name,
    predicate,
    static_int,
)
from ._arguments.trees import is_array, trace_scalars, without_pandas
from ._arguments.types import BoolScalar, StaticInt
from ._buffer import Buffer
from ._frontend.buffers import overflows
from ._frontend.cache import compiled
from ._frontend.counted import Counted
from ._frontend.errors.failures import raise_failures
from ._frontend.loop import Loop, LoopResult, Settings, checked_pair
from ._frontend.progress import progress_bar
from ._ir.errors import Failure
from ._ir.rows import take
from ._jax import Flag, Index, Size
from ._jax.tracebacks import ShortTraceback
from ._loop import LoopInfo
from ._xs import buffer_of, entries_of, most_steps, reader
from .adjoints._base import AbstractAdjoint, LoopAdjoint, check_adjoint, run_loop
from .adjoints._checkpoint import RecursiveCheckpointAdjoint

_Carry = TypeVar("_Carry")
Y = TypeVar("Y")

# The user's functions. What they return is checked when they are traced.
_Condition = Callable[[Any], Any]
_Body = Callable[[Any, Any], Any]


def _unroll(unroll: object, length: Size) -> int:
    """Returns the steps to compile into each round of a scan. `True` and 0 ask for all of them."""
    if isinstance(unroll, bool | np.bool_):
        unroll = 0 if unroll else 1
    steps = static_int("unroll", unroll, 0) or length
    if not isinstance(steps, int):
        raise ValueError(f"`unroll` must come to a fixed number of steps, not {steps}.")
    return max(1, min(steps, length)) if isinstance(length, int) else steps


def _over_rows(
    cond_fun: _Condition | None,
    f: _Body,
    init: Any,
    xs: Any,
    adjoint: AbstractAdjoint,
    settings: Settings,
) -> tuple[LoopResult, list[Failure]]:
    """Runs a scan whose steps read the rows of the arrays and windows in `xs`."""
    read = reader(xs)
    step = lambda carry, index: checked_pair(f(carry, read(index)))
    # The inverse of a `ReversibleAdjoint` takes the same `x` as the step that it undoes.
    undoing = lambda inverse, carry, index: inverse(carry, read(index))
    return run_loop(adjoint, Loop(cond_fun, step, init, settings, _undoing=undoing))


def _over_entries(
    cond_fun: _Condition | None,
    f: _Body,
    init: Any,
    xs: Any,
    adjoint: AbstractAdjoint,
    settings: Settings,
) -> tuple[LoopResult, list[Failure]]:
    """Runs a scan with one step for each entry, or each window, of a Buffer.

    The Buffer's length is traced, so the loop counts its steps in the carry. For the same reason
    the loop always runs forward: a reverse scan maps each step to its row, counting from the end.
    """
    length, read = entries_of(xs)
    row = lambda index: length - 1 - index if settings.reverse else index

    def cond(state: Counted) -> Flag:
        more = state.count < length
        return more if cond_fun is None else more & predicate(cond_fun(state.carry))

    def step(state: Counted, index: Index) -> tuple[Counted, Any]:
        carry, y = checked_pair(f(state.carry, read(row(index))))
        return Counted(state.count + 1, carry), y

    forward = dataclasses.replace(settings, reverse=False)
    undoing = lambda inverse, state, i: state.undone(lambda _, c: inverse(c, read(row(i))))
    loop = Loop(cond, step, Counted(jnp.int32(0), init), forward, _undoing=undoing)
    result, failures = run_loop(adjoint, loop)
    ys = result.ys
    if settings.reverse:
        # The outputs are in the order of the steps. Put each in the row of its entry of `xs`.
        rows = row(jnp.arange(settings.max_steps, dtype=jnp.int32))
        ys = jtu.tree_map(lambda y: take(y, rows) if is_array(y) else y, ys)
    return result.replace(carry=result.carry.carry, ys=ys), failures


def _scan(
    cond_fun: _Condition | None,
    f: _Body,
    init: _Carry,
    xs: Any,
    adjoint: AbstractAdjoint,
    settings: Settings,
    with_info: bool,
) -> tuple[_Carry, Any, Index | None, Flag | None, list[Failure]]:
    """Runs the part of `scan` and `scan_while` that is compiled. `scan` has no `cond_fun`.

    Returns:
        The final carry; the stacked outputs; the number of steps taken, or `None` if the scan
        always takes all its steps; whether `cond_fun` still holds at the end, or `None` without
        `with_info`; and the failures to raise.
    """
    over_buffer = buffer_of(xs) is not None
    run = _over_entries if over_buffer else _over_rows
    result, failures = run(cond_fun, f, init, xs, adjoint, settings)
    holds = result.max_steps_reached if with_info else None
    if with_info and over_buffer:
        # The condition of that loop was also false if the entries ran out. A loop of no steps
        # evaluates `cond_fun` alone, and without a derivative.
        asking = Loop(cond_fun, lambda c, _: (c, None), result.carry, Settings("scan_while", 0))
        holds = RecursiveCheckpointAdjoint().run(asking).max_steps_reached
    steps = result.num_steps if over_buffer or cond_fun is not None else None
    return result.carry, result.ys, steps, holds, overflows("xs", xs) + failures


def _collected(ys: Any, steps: Index, capacity: Size, xs: Any) -> Buffer:
    """Returns a Buffer whose entries are the first `steps` rows of the stacked outputs `ys`."""
    for path, y in jtu.tree_leaves_with_path(ys):
        if not is_array(y):
            raise TypeError(f"A Buffer holds arrays, but {leaf_name('y', path)} is {describe(y)}.")
    if (source := buffer_of(xs)) is not None:
        # If `xs` has lost entries by overflowing, then `ys` lacks their outputs.
        return Buffer(ys, steps, source.overflowed, capacity, source.on_overflow)
    # The overflow flag is concrete, so that reading `data` adds no check to a compiled program.
    with jax.ensure_compile_time_eval():
        return Buffer(ys, steps, jnp.asarray(np.False_), capacity, "raise")


@overload
def scan(
    f: Callable[[_Carry, Any], tuple[Any, Y]],
    init: _Carry,
    xs: Buffer,
    *,
    length: StaticInt | None = ...,
    reverse: bool = ...,
    unroll: StaticInt | bool = ...,
    adjoint: LoopAdjoint = ...,
    progress: bool = ...,
    batch_size: StaticInt | None = ...,
) -> tuple[_Carry, Buffer[Y]]: ...
@overload
def scan(
    f: Callable[[_Carry, Any], tuple[Any, Y]],
    init: _Carry,
    xs: Any = ...,
    *,
    length: StaticInt | None = ...,
    reverse: bool = ...,
    unroll: StaticInt | bool = ...,
    adjoint: LoopAdjoint = ...,
    progress: bool = ...,
    batch_size: StaticInt | None = ...,
) -> tuple[_Carry, Y]: ...
def scan(
    f: Callable[[_Carry, Any], tuple[Any, Y]],
    init: _Carry,
    xs: Any = None,
    *,
    length: StaticInt | None = None,
    reverse: bool = False,
    unroll: StaticInt | bool = 1,
    adjoint: LoopAdjoint = RecursiveCheckpointAdjoint(),
    progress: bool = False,
    batch_size: StaticInt | None = None,
) -> tuple[_Carry, Any]:
    """`lax.scan`, with a gradient that needs little memory.

    Args:
        f: Maps `(carry, x)` to `(carry, y)`. It may be a closure or a PyTree.
        init: The first carry, as for [`bounded_while_loop`][treeloops.bounded_while_loop].
        xs: A PyTree of `(length, *x)` arrays and of
            [`sliding_windows`][treeloops.sliding_windows]. Other leaves, such as the
            functions in a stacked Module, are passed to every step as they are. Or one
            [`Buffer`][treeloops.Buffer], for a step on each of its entries.
        length: The number of steps; needed only if `xs` has no arrays.
        reverse: Whether to go from the last `x` to the first.
        unroll: How many steps to compile into each round of the loop, as in `lax.scan`: `True`
            or 0 for all of them. A backward pass is unrolled within each block of its tape.
        adjoint: How to differentiate in reverse mode.
        progress: Whether to show a progress bar.
        batch_size: How many lanes of an enclosing `vmap` run at a time. By default the cost
            model chooses. It never changes a result beyond rounding.

    Returns:
        `(carry, ys)`, where each leaf of `ys` is `(length, *y)`. If `xs` is a Buffer then so is
        `ys`, and its entry `i` belongs to entry `i` of `xs`, also in reverse.

    Example:
        ```python
        total, sums = tl.scan(lambda s, x: (s + x, s + x), 0, jnp.array([1, 2, 3]))
        assert total == 6 and sums.tolist() == [1, 3, 6]
        ```
    """
    check_callable(f=f)
    xs = without_pandas(xs)
    length = most_steps(xs, length)
    check_adjoint(adjoint)
    bar = progress_bar(progress, "scan", length)
    unroll, size = _unroll(unroll, length), checked_batch_size(batch_size)
    settings = Settings("scan", length, bar, bool(reverse), True, unroll, batch_size=size)
    args = None, f, trace_scalars(init), xs, adjoint, settings, False
    with ShortTraceback():
        carry, ys, steps, _, failures = compiled(_scan, *args)
    if steps is None:
        return raise_failures((carry, ys), failures, init)
    ys = _collected(ys, steps, length, xs)
    return raise_failures((carry, ys), failures, (init, ys.overflowed))


@overload
def scan_while(
    cond_fun: Callable[[_Carry], BoolScalar],
    f: Callable[[_Carry, Any], tuple[Any, Y]],
    init: _Carry,
    xs: Any = ...,
    *,
    length: StaticInt | None = ...,
    adjoint: LoopAdjoint = ...,
    with_info: Literal[False] = ...,
    progress: bool = ...,
    batch_size: StaticInt | None = ...,
) -> tuple[_Carry, Buffer[Y]]: ...
@overload
def scan_while(
    cond_fun: Callable[[_Carry], BoolScalar],
    f: Callable[[_Carry, Any], tuple[Any, Y]],
    init: _Carry,
    xs: Any = ...,
    *,
    length: StaticInt | None = ...,
    adjoint: LoopAdjoint = ...,
    with_info: Literal[True],
    progress: bool = ...,
    batch_size: StaticInt | None = ...,
) -> tuple[tuple[_Carry, Buffer[Y]], LoopInfo]: ...
def scan_while(
    cond_fun: Callable[[_Carry], BoolScalar],
    f: Callable[[_Carry, Any], tuple[Any, Y]],
    init: _Carry,
    xs: Any = None,
    *,
    length: StaticInt | None = None,
    adjoint: LoopAdjoint = RecursiveCheckpointAdjoint(),
    with_info: bool = False,
    progress: bool = False,
    batch_size: StaticInt | None = None,
) -> Any:
    """A [`scan`][treeloops.scan] that stops as soon as `cond_fun(carry)` is false.

    Args:
        cond_fun: Maps the carry to a boolean scalar. It is asked before each step.
        f: Maps `(carry, x)` to `(carry, y)`.
        init: The first carry.
        xs: What to scan over, as for `scan`.
        length: The most steps; needed only if `xs` has no arrays.
        adjoint: How to differentiate in reverse mode.
        with_info: Whether to return a [`LoopInfo`][treeloops.LoopInfo] as well. Its
            `max_steps_reached` says that `xs` ran out while `cond_fun` still held.
        progress: Whether to show a progress bar.
        batch_size: How many lanes of an enclosing `vmap` run at a time. By default the cost
            model chooses. It never changes a result beyond rounding.

    Returns:
        `(carry, ys)`, where `ys` is a [`Buffer`][treeloops.Buffer] with room for all of `xs`
        and an entry for each step taken; or `((carry, ys), info)`.

    Example:
        ```python
        _, sums = tl.scan_while(
            lambda s: s < 5, lambda s, x: (s + x, s + x), 0, jnp.arange(100)
        )
        assert sums.to_arrays().tolist() == [0, 1, 3, 6]
        ```
    """
    check_callable(cond_fun=cond_fun, f=f)
    xs = without_pandas(xs)
    length = most_steps(xs, length)
    check_adjoint(adjoint)
    bar, size = progress_bar(progress, "scan", length), checked_batch_size(batch_size)
    settings = Settings("scan_while", length, bar, collects=True, batch_size=size)
    args = cond_fun, f, trace_scalars(init), xs, adjoint, settings, bool(with_info)
    with ShortTraceback():
        carry, ys, steps, holds, failures = compiled(_scan, *args)
    ys = _collected(ys, steps, length, xs)
    info = LoopInfo(steps, holds) if with_info else None
    result = ((carry, ys), info) if with_info else (carry, ys)
    return raise_failures(result, failures, (init, ys.overflowed), info)
