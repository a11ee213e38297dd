"""`fori_loop`, the public loop over a range of integers.

If both bounds are known while tracing, the loop has a fixed number of steps, as a scan has.
Otherwise it is a `while` loop whose condition compares the index with `upper`. A bound may also be
a symbolic size, from `jax.export`. Run-time errors are collected as *failures*, each a flag with a
message, and are raised at the end.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from . import _jax
from ._arguments.casts import is_mangled
from ._arguments.checks import MAX_COUNT, check_callable, checked_batch_size, describe, optional_int
from ._arguments.trees import Traced, is_array, trace_scalars
from ._arguments.types import IntScalar, StaticInt
from ._frontend.cache import compiled
from ._frontend.counted import Counted
from ._frontend.errors.failures import raise_failures
from ._frontend.loop import Loop, Settings
from ._frontend.progress import progress_bar
from ._ir.errors import NO, Error, Failure
from ._jax import Array, Aval, Flag, Size
from ._jax.tracebacks import ShortTraceback
from .adjoints._base import AbstractAdjoint, LoopAdjoint, check_adjoint, run_loop
from .adjoints._checkpoint import RecursiveCheckpointAdjoint

_Carry = TypeVar("_Carry")


def _is_symbolic(x: Any) -> bool:
    return jax.export.is_symbolic_dim(x)


def _type_of(name: str, bound: Any) -> Aval:
    """Returns the type of the bound called `name`, which must be an integer scalar."""
    if _is_symbolic(bound) or (isinstance(bound, int) and not isinstance(bound, bool)):
        return jax.typeof(0)
    if not (is_array(bound) and jnp.issubdtype(bound.dtype, jnp.integer) and not bound.ndim):
        raise TypeError(f"`{name}` must be an integer scalar, not {describe(bound)}.")
    return jax.typeof(bound)


def _index_type(lower: Any, upper: Any) -> Aval:
    """Returns the type of the loop's index.

    As in `lax.fori_loop`, a weakly typed bound takes the dtype of the other bound.
    """
    first, last = _type_of("lower", lower), _type_of("upper", upper)
    if first.dtype == last.dtype or (last.weak_type and not first.weak_type):
        return first
    if first.weak_type and not last.weak_type:
        return last
    raise TypeError(
        f"`lower` and `upper` must have one dtype, but they are {describe(first)} and "
        f"{describe(last)}. Cast one with `astype`."
    )


def _too_wide(name: str, bound: Any, dtype: np.dtype) -> list[Failure]:
    """Checks that the index's `dtype` can hold the bound called `name`.

    A concrete bound raises at once. For a traced bound, this returns the failure to raise later.
    """
    mangled = NO if _is_symbolic(bound) else is_mangled(bound, dtype)
    problem = f"The loop's index has dtype {dtype}, which cannot hold"
    if _jax.is_traced(mangled):
        return [Failure(mangled, Error(f"{problem} `{name}`. Give both bounds a wider dtype."))]
    if mangled:
        raise ValueError(f"{problem} `{name}={bound}`. Give both bounds a wider dtype.")
    return []


def _static_steps(lower: Any, upper: Any) -> Size | None:
    """Returns the length of the range, or `None` if a bound is a JAX array.

    Even a concrete JAX array counts as unknown, so that a new value of it compiles nothing.
    """
    if isinstance(lower, jax.Array) or isinstance(upper, jax.Array):
        return None
    first, last = (x if _is_symbolic(x) else int(x) for x in (lower, upper))
    return _jax.max_dim(last - first, 0)


def _cut_short(max_steps: Size | None) -> Error:
    """Returns the error for a loop that was stopped before its index reached `upper`."""
    if max_steps is None or (isinstance(max_steps, int) and max_steps > MAX_COUNT):
        return Error(
            f"The range of `fori_loop` is longer than {MAX_COUNT} steps, the most that any loop "
            "can take whatever its `max_steps`. Nest two loops."
        )
    return Error(
        f"The loop reached `max_steps={max_steps}` before `upper`. Increase `max_steps`, or pass "
        "`throw=False` to stop there."
    )


def _fori_loop(
    lower: Array,
    upper: Array,
    body_fun: Callable[[Array, Any], Any],
    init: _Carry,
    adjoint: AbstractAdjoint,
    settings: Settings,
    fixed: bool,
) -> tuple[_Carry, Flag, list[Failure]]:
    """Runs the part of `fori_loop` that is compiled.

    If `fixed` is true, the loop takes exactly `settings.max_steps` steps and needs no condition.
    Returns the final carry, whether the step limit stopped the loop, and the failures to raise.
    """
    index = _index_type(lower, upper)
    lower, upper = (x if x.dtype == index.dtype else x.astype(index.dtype) for x in (lower, upper))

    def step(state: Counted, _: object) -> tuple[Counted, None]:
        return Counted(state.count + 1, body_fun(state.count, state.carry)), None

    cond = None if fixed else lambda state: state.count < upper
    # The inverse of a `ReversibleAdjoint` takes the same index as the step that it undoes.
    undoing = lambda inverse, state, _: state.undone(inverse)
    loop = Loop(cond, step, Counted(lower, init), settings, _undoing=undoing)
    result, failures = run_loop(adjoint, loop)
    return result.carry.carry, result.max_steps_reached, failures


def fori_loop(
    lower: IntScalar,
    upper: IntScalar,
    body_fun: Callable[[Int[Array, ""], _Carry], Any],
    init: _Carry,
    *,
    max_steps: StaticInt | None = None,
    adjoint: LoopAdjoint = RecursiveCheckpointAdjoint(),
    throw: bool = True,
    progress: bool = False,
    batch_size: StaticInt | None = None,
) -> _Carry:
    """`lax.fori_loop` with every derivative, for traced bounds too.

    Args:
        lower: The first index, an integer scalar.
        upper: One past the last index. If it is not above `lower`, no step is taken.
        body_fun: Maps `(i, carry)` to a new carry. It may be a closure or a PyTree.
        init: The first carry, as for [`bounded_while_loop`][treeloops.bounded_while_loop].
        max_steps: The most steps to take, or `None` for no limit. `DirectAdjoint` needs one
            if a bound is a JAX array.
        adjoint: How to differentiate in reverse mode.
        throw: Whether to raise if `max_steps` cuts the range short.
        progress: Whether to show a progress bar.
        batch_size: How many lanes of an enclosing `vmap` run at a time. By default the cost
            model chooses. It never changes a result beyond rounding.

    Returns:
        The final carry.

    Example:
        ```python
        def power(a, n):
            return tl.fori_loop(0, n, lambda i, x: a * x, 1.0)

        assert jax.jit(jax.grad(power))(2.0, 5) == 80
        ```
    """
    check_callable(body_fun=body_fun)
    check_adjoint(adjoint)
    allowed, size = optional_int("max_steps", max_steps, 0), checked_batch_size(batch_size)
    dtype = _index_type(lower, upper).dtype
    failures = _too_wide("lower", lower, dtype) + _too_wide("upper", upper, dtype)
    # `allowed` is the user's limit, and `most` is the limit that the loop gets. The loop is `fixed`
    # if it is sure to take `most` steps. A symbolic size cannot be compared with another limit, so
    # a loop that has both needs its condition.
    steps, most = _static_steps(lower, upper), allowed
    fixed = steps is not None and allowed is None
    if isinstance(steps, int) and not _is_symbolic(allowed):
        fixed, most = True, min(steps, MAX_COUNT, MAX_COUNT if allowed is None else allowed)
        if throw and most < steps:
            failures.append(Failure(cast(Flag, np.True_), _cut_short(allowed)))
            # Raise now, before the loop runs. This returns only if errors are set to give NaN.
            raise_failures((), failures)
    elif fixed:
        most = steps

    settings = Settings("fori_loop", most, progress_bar(progress, "loop", most), batch_size=size)
    bounds = (_as_argument(x, dtype) for x in (lower, upper))
    args = *bounds, body_fun, trace_scalars(init), adjoint, settings, fixed
    with ShortTraceback():
        carry, unfinished, loop_failures = compiled(_fori_loop, *args)
    if throw and not fixed:
        failures.append(Failure(unfinished, _cut_short(allowed)))
    return raise_failures(carry, failures + loop_failures, init)


def _as_argument(bound: Any, dtype: np.dtype) -> Any:
    """Returns `bound` in a form that `compiled` traces, so that a new value compiles nothing."""
    if _is_symbolic(bound):
        return jnp.asarray(bound)
    if not isinstance(bound, int):
        return bound
    # `Traced` keeps a Python integer weakly typed, but gives it the default integer dtype.
    return Traced(int(bound)) if dtype == jax.typeof(0).dtype else np.asarray(bound, dtype)
