"""The public `while` loops, `bounded_while_loop` and `collect_while`.

Each checks its arguments, describes the user's functions as a `Loop`, and hands that to an adjoint
inside `compiled`, which caches the compiled program. Run-time errors come back as *failures*, each
a flag with a message. They are raised outside `compiled`, so that a call outside `jit` gets a plain
Python exception.
"""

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
from ._frontend.errors.failures import raise_failures
from ._frontend.loop import Chunk, Loop, LoopResult, Settings, checked_pair
from ._frontend.progress import progress_bar
from ._ir.errors import Error, Failure
from ._jax import Array, Index, Size
from ._jax.tracebacks import ShortTraceback
from .adjoints._base import AbstractAdjoint, LoopAdjoint, check_adjoint, run_loop
from .adjoints._checkpoint import RecursiveCheckpointAdjoint

_Carry = TypeVar("_Carry")
Y = TypeVar("Y")

# `collect_while` runs its loop in chunks of this many steps, in this order, and then repeats the
# last size. Each size is compiled once.
_CHUNK_SIZES = (64, 1024, 16384)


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
    """Returns the error for a loop that was stopped while its condition still held."""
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
    cond_fun: Callable[[Any], Any],
    body_fun: Callable[[Any], Any],
    init: _Carry,
    adjoint: AbstractAdjoint,
    settings: Settings,
    with_info: bool,
) -> tuple[_Carry, LoopInfo | None, list[Failure]]:
    """Runs the part of `bounded_while_loop` that is compiled.

    Returns the final carry, the `LoopInfo` if `with_info` asks for one, and the failures to raise.
    """
    step = lambda carry, _: (body_fun(carry), None)
    # The inverse of a `ReversibleAdjoint` takes the same arguments as `body_fun`.
    undoing = lambda inverse, carry, _: inverse(carry)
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
            [`DirectAdjoint`][treeloops.DirectAdjoint], a
            [`ReversibleAdjoint`][treeloops.ReversibleAdjoint], a
            [`TruncatedAdjoint`][treeloops.TruncatedAdjoint], or an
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
    limit = optional_int("max_steps", max_steps, 0)
    bar, size = progress_bar(progress, "loop", limit), checked_batch_size(batch_size)
    settings = Settings("bounded_while_loop", limit, bar, batch_size=size)
    args = cond_fun, body_fun, trace_scalars(init), adjoint, settings, bool(throw or with_info)
    with ShortTraceback():
        carry, info, failures = compiled(_while_loop, *args)
    if throw:
        failures = [*failures, Failure(info.max_steps_reached, _out_of_steps(limit))]
    return raise_failures((carry, info) if with_info else carry, failures, init, info)


def _chunk(
    cond_fun: Callable[[Any], Any],
    f: Callable[[Any], Any],
    init: Any,
    settings: Settings,
    chunk: Chunk,
) -> tuple[LoopResult, list[Failure]]:
    """Runs one chunk of `collect_while`, and returns its result and the failures to raise."""
    loop = Loop(cond_fun, lambda carry, _: checked_pair(f(carry)), init, settings, chunk)
    result, failures = run_loop(RecursiveCheckpointAdjoint(), loop)
    # `failures` already includes those that the result holds, so they need not be returned twice.
    return dataclasses.replace(result, _failures=()), failures


def _join(counts: list[int], *chunks: Any) -> Any:
    """Concatenates the first `counts[i]` rows of each `chunks[i]`, for one leaf of the outputs.

    A leaf that is not an array is the same in every chunk, and is returned as it is.
    """
    if not is_array(chunks[0]):
        return chunks[0]
    first = chunks[0]
    on_host = not any(map(_jax.is_traced, chunks)) and len(first.devices()) == 1
    if on_host and not jnp.issubdtype(first.dtype, jax.dtypes.extended):
        # Slicing on the device would compile again for every new length. NumPy cannot do it for
        # random keys, and would lose the sharding of an array on several devices.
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
    bar = progress_bar(progress, "collect", allowed)
    most = MAX_COUNT if allowed is None else min(allowed, MAX_COUNT)
    carry, chunks, counts = init, [], []
    # `chunks` has the outputs of each chunk so far, and `counts` the steps that each took. A chunk
    # that leaves the loop unfinished has taken a step, so `most` ends it if nothing else does.
    while True:
        size, total = _CHUNK_SIZES[min(len(chunks), len(_CHUNK_SIZES) - 1)], sum(counts)
        limit = min(size, most - total)
        settings = Settings("collect_while", size, bar, collects=True)
        # These are arrays, so that new values compile nothing.
        chunk = Chunk(*cast(list[Index], [np.int32(limit), np.int32(total)]))
        with ShortTraceback():
            result, failures = compiled(_chunk, cond_fun, f, trace_scalars(carry), settings, chunk)
        carry, ys, steps = result.carry, result.ys, result.num_steps
        unfinished = result.max_steps_reached
        if _jax.is_traced(steps):
            raise TypeError(problem)
        chunks.append(ys)
        counts.append(int(steps))
        # If errors give NaN, the outputs of the earlier chunks become NaN too.
        carry, chunks = raise_failures((carry, chunks), failures)
        # Errors may be set to give NaN and not raise. A loop with no limit must then stop here,
        # since its condition may be waiting for the length of a full Buffer to grow, which it never
        # will.
        failed = any(not _jax.is_traced(f.happened) and f.happened for f in failures)
        if not unfinished or sum(counts) == most or (failed and allowed is None):
            break
    steps = jax.device_put(np.int32(sum(counts)))
    if bar is not None:
        bar.close(steps, carry)
    ys = jtu.tree_map(lambda *xs: _join(counts, *xs), *chunks)
    if throw:
        carry, ys = raise_failures((carry, ys), [Failure(unfinished, _out_of_steps(allowed))])
    return ((carry, ys), LoopInfo(steps, unfinished)) if with_info else (carry, ys)
