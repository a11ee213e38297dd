"""The public `while` loops."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jaxtyping import Bool, Int

from . import _jax
from ._arguments.checks import MAX_COUNT, check_callable, checked_batch_size, optional_int
from ._arguments.trees import is_array, trace_scalars
from ._arguments.types import BoolScalar, Function, StaticInt
from ._frontend.cache import compiled
from ._frontend.failures import raise_failures
from ._frontend.loop import Chunk, Loop, LoopResult, Settings, checked_pair
from ._frontend.progress import progress_bar
from ._ir.errors import Error, Failure
from ._jax import Array, Index, Size
from .adjoints._base import AbstractAdjoint, LoopAdjoint, check_adjoint, run_loop
from .adjoints._checkpoint import RecursiveCheckpointAdjoint

_Carry = TypeVar("_Carry")
Y = TypeVar("Y")

# The sizes of `collect_while`'s chunks. Each compiles once; the last one repeats.
_CHUNKS = (64, 1024, 16384)


class LoopInfo(eqx.Module):
    """How a loop ended, as returned with `with_info=True`.

    Attributes:
        num_steps: The number of steps taken, an `int32` scalar.
        max_steps_reached: Whether `max_steps` stopped the loop while `cond_fun` still held.

    Example:
        ```python
        _, info = tl.bounded_while_loop(
            lambda x: x < 100, lambda x: 2 * x, 1, max_steps=3, with_info=True
        )
        assert info.num_steps == 3 and info.max_steps_reached
        ```
    """

    num_steps: Int[Array, "..."]
    max_steps_reached: Bool[Array, "..."]


def _out_of_steps(max_steps: Size | None) -> Error:
    if max_steps is None or (isinstance(max_steps, int) and max_steps > MAX_COUNT):
        return Error(
            f"The loop took {MAX_COUNT} steps, the most that any loop can whatever its "
            "`max_steps`, and `cond_fun` still held. Check that it can become false, or nest "
            "two loops."
        )
    return Error(
        f"The loop reached `max_steps={max_steps}` while `cond_fun` still held. Increase "
        "`max_steps`, or pass `throw=False` and read `with_info=True`."
    )


def _while_loop(
    cond_fun: Callable,
    body_fun: Callable,
    init: _Carry,
    adjoint: AbstractAdjoint,
    settings: Settings,
    with_info: bool,
) -> tuple[_Carry, LoopInfo | None, list[Failure]]:
    step, undoing = lambda carry, _: (body_fun(carry), None), lambda undo, carry, _: undo(carry)
    loop = Loop(cond_fun, step, init, settings, _undoing=undoing)
    result, failures = run_loop(adjoint, loop)
    info = LoopInfo(result.num_steps, result.max_steps_reached) if with_info else None
    return result.carry, info, failures


@overload
def bounded_while_loop(
    cond_fun: Callable[[_Carry], BoolScalar],
    body_fun: Callable[[_Carry], Any],
    init: _Carry,
    *,
    max_steps: StaticInt | None,
    adjoint: LoopAdjoint = ...,
    throw: bool = ...,
    with_info: Literal[False] = ...,
    progress: bool = ...,
    batch_size: StaticInt | None = ...,
) -> _Carry: ...
@overload
def bounded_while_loop(
    cond_fun: Callable[[_Carry], BoolScalar],
    body_fun: Callable[[_Carry], Any],
    init: _Carry,
    *,
    max_steps: StaticInt | None,
    adjoint: LoopAdjoint = ...,
    throw: bool = ...,
    with_info: Literal[True],
    progress: bool = ...,
    batch_size: StaticInt | None = ...,
) -> tuple[_Carry, LoopInfo]: ...
def bounded_while_loop(
    cond_fun: Function,
    body_fun: Function,
    init: Any,
    *,
    max_steps: StaticInt | None,
    adjoint: LoopAdjoint = RecursiveCheckpointAdjoint(),
    throw: bool = False,
    with_info: bool = False,
    progress: bool = False,
    batch_size: StaticInt | None = None,
) -> Any:
    """`lax.while_loop` with a step limit, and with every derivative.

    Args:
        cond_fun: Maps the carry to a boolean scalar. It may close over traced values, or
            be a PyTree such as an `eqx.Module`, whose arrays are then traced.
        body_fun: Maps the carry to a new one of the same structure, shapes and dtypes.
            It may be a closure or a PyTree too.
        init: Any PyTree. Arrays and Python scalars are traced, except for a scalar in an
            `eqx.Module` that the body leaves unchanged. Other leaves must not change.
        max_steps: The most steps to take, or `None` for no limit.
        adjoint: How to differentiate in reverse mode: a
            [`RecursiveCheckpointAdjoint`][treeloops.RecursiveCheckpointAdjoint], a
            [`DirectAdjoint`][treeloops.DirectAdjoint], or an
            [`AbstractAdjoint`][treeloops.AbstractAdjoint] of your own.
        throw: Whether to raise if `max_steps` is reached while `cond_fun` still holds.
        with_info: Whether to return a [`LoopInfo`][treeloops.LoopInfo] as well.
        progress: Whether to show a progress bar.
        batch_size: How many lanes of an enclosing `vmap` run at a time. By default the cost
            model chooses. It never changes a result beyond rounding.

    Returns:
        The final carry, or `(carry, info)`.

    Example:
        ```python
        def newton_sqrt(a):
            return tl.bounded_while_loop(
                lambda x: jnp.abs(x * x - a) > 1e-5,
                lambda x: (x + a / x) / 2,
                a,
                max_steps=1000,
            )

        assert jnp.isclose(jax.grad(newton_sqrt)(4.0), 0.25, atol=1e-4)
        ```
    """
    check_callable(cond_fun=cond_fun, body_fun=body_fun)
    check_adjoint(adjoint)
    most = optional_int("max_steps", max_steps, 0)
    bar, size = progress_bar(progress, "loop", most), checked_batch_size(batch_size)
    settings = Settings("bounded_while_loop", most, bar, batch_size=size)
    args = cond_fun, body_fun, trace_scalars(init), adjoint, settings, bool(throw or with_info)
    carry, info, failures = compiled(_while_loop, *args)
    if throw:
        failures = [*failures, Failure(info.max_steps_reached, _out_of_steps(most))]
    return raise_failures((carry, info) if with_info else carry, failures, init, info)


def _chunk(
    cond_fun: Callable, f: Callable, init: Any, settings: Settings, chunk: Chunk
) -> tuple[LoopResult, list[Failure]]:
    loop = Loop(cond_fun, lambda carry, _: checked_pair(f(carry)), init, settings, chunk)
    result, failures = run_loop(RecursiveCheckpointAdjoint(), loop)
    return dataclasses.replace(result, _failures=()), failures


def _join(counts: list[int], *chunks: Any) -> Any:
    if not is_array(chunks[0]):
        return chunks[0]
    first = chunks[0]
    on_host = not any(map(_jax.is_traced, chunks)) and len(first.devices()) == 1
    if on_host and not jnp.issubdtype(first.dtype, jax.dtypes.extended):
        # Slicing on the device would compile again for every new length.
        rows = [np.asarray(chunk)[:count] for chunk, count in zip(chunks, counts)]
        device = first.device if first.committed else None
        return jax.device_put(np.concatenate(rows), device)
    return jnp.concatenate([chunk[:count] for chunk, count in zip(chunks, counts)])


@overload
def collect_while(
    cond_fun: Callable[[_Carry], BoolScalar],
    f: Callable[[_Carry], tuple[Any, Y]],
    init: _Carry,
    *,
    max_steps: StaticInt | None = ...,
    throw: bool = ...,
    with_info: Literal[False] = ...,
    progress: bool = ...,
) -> tuple[_Carry, Y]: ...
@overload
def collect_while(
    cond_fun: Callable[[_Carry], BoolScalar],
    f: Callable[[_Carry], tuple[Any, Y]],
    init: _Carry,
    *,
    max_steps: StaticInt | None = ...,
    throw: bool = ...,
    with_info: Literal[True],
    progress: bool = ...,
) -> tuple[tuple[_Carry, Y], LoopInfo]: ...
def collect_while(
    cond_fun: Function,
    f: Function,
    init: Any,
    *,
    max_steps: StaticInt | None = None,
    throw: bool = False,
    with_info: bool = False,
    progress: bool = False,
) -> Any:
    """Loops while `cond_fun` holds, and returns exactly one row for each step.

    It runs compiled chunks of steps, so it needs no capacity. The shape of its result
    depends on the data, so it cannot run under `jit`, or under `vmap` with uneven lanes;
    there, use [`scan_while`][treeloops.scan_while]. It can be differentiated.

    Args:
        cond_fun: Maps the carry to a boolean scalar.
        f: Maps the carry to `(carry, y)`.
        init: The first carry.
        max_steps: The most steps to take, or `None` for no limit.
        throw: Whether to raise if `max_steps` is reached while `cond_fun` still holds.
        with_info: Whether to return a [`LoopInfo`][treeloops.LoopInfo] as well.
        progress: Whether to show a progress bar.

    Returns:
        `(carry, ys)`, where each leaf of `ys` is `(steps, *y)`; or `((carry, ys), info)`.

    Example:
        ```python
        _, ys = tl.collect_while(lambda n: n < 20, lambda n: (2 * n, n), 1)
        assert ys.tolist() == [1, 2, 4, 8, 16]
        ```
    """
    check_callable(cond_fun=cond_fun, f=f)
    allowed = optional_int("max_steps", max_steps, 0)
    problem = (
        "`collect_while` returns as many rows as there were steps, so it cannot run under "
        "`jit`, or under `vmap` where that number may differ. Use `scan_while`, which "
        "returns a Buffer."
    )
    if _jax.is_staging():
        raise TypeError(problem)
    shown = progress_bar(progress, "collect", allowed)
    most = MAX_COUNT if allowed is None else min(allowed, MAX_COUNT)
    carry, chunks, counts = init, [], []
    while True:
        size, total = _CHUNKS[min(len(chunks), len(_CHUNKS) - 1)], sum(counts)
        limit = min(size, most - total)
        settings = Settings("collect_while", size, shown, collects=True)
        chunk = Chunk(*cast(list[Index], [np.int32(limit), np.int32(total)]))
        result, failures = compiled(_chunk, cond_fun, f, trace_scalars(carry), settings, chunk)
        carry, ys, steps = result.carry, result.ys, result.num_steps
        unfinished = result.max_steps_reached
        if _jax.is_traced(steps):
            raise TypeError(problem)
        chunks.append(ys)
        counts.append(int(steps))
        carry, chunks = raise_failures((carry, chunks), failures)
        # Where an error does not raise, a loop that waits for a full Buffer would never end.
        failed = any(not _jax.is_traced(f.happened) and f.happened for f in failures)
        if not unfinished or sum(counts) == most or (failed and allowed is None):
            break
    steps = jax.device_put(np.int32(sum(counts)))
    if shown is not None:
        shown.close(steps, carry)
    ys = jtu.tree_map(lambda *xs: _join(counts, *xs), *chunks)
    if throw:
        carry, ys = raise_failures((carry, ys), [Failure(unfinished, _out_of_steps(allowed))])
    return ((carry, ys), LoopInfo(steps, unfinished)) if with_info else (carry, ys)
