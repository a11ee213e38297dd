"""The public `rewrite_loops`, and the walk that finds every loop of a function.

The function is traced to a jaxpr, which is then evaluated with each `while` and `scan` replaced.
The jaxprs inside other equations are rewritten from the inside out, each of them once. A derivative
rule is still a Python function at that time, so it is wrapped, and is rewritten when JAX calls it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from .. import _jax
from .._arguments.checks import check_callable, checked_batch_size, optional_int
from .._arguments.trees import Skeleton, split_arrays
from .._arguments.types import Function, StaticInt
from .._frontend.cache import compiled
from .._ir.primitive import bind, loop_p, program_of
from .._ir.program import Derived, Variant
from .._jax import Array, Constant, Eqn, Jaxpr, ops
from .._jax.graph import operands
from .._jax.rewriting import has_rules, interpret, rebind_changed, replaced
from .._jax.source import in_scope_of, place_of, with_own_call_stacks
from .._jax.tracebacks import ShortTraceback
from ..adjoints._base import LoopAdjoint, check_adjoint
from ..adjoints._checkpoint import RecursiveCheckpointAdjoint
from .left import marked_as_left, reason_to_leave
from .options import Options, as_arrays
from .scans import run_scan
from .whiles import run_while

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _is_loop(eqn: Eqn) -> bool:
    return ops.is_while(eqn) or ops.is_scan(eqn)


class _Rewriter:
    """Rewrites the loops of one call of a function, and later those of its derivative rules."""

    def __init__(self, options: Options) -> None:
        self.options = options
        # A jitted function that is called many times has one jaxpr, which is then visited once.
        self._rewritten = functools.cache(self._rewrite)
        self._has_work = functools.cache(lambda jaxpr: any(map(self._concerns, jaxpr.eqns)))

    def _concerns(self, eqn: Eqn) -> bool:
        """Whether `eqn` is a loop, or may hold one."""
        if _is_loop(eqn) or has_rules(eqn):
            return True
        # The jaxpr of an unknown primitive, such as a Pallas kernel, may not allow our loop.
        is_open = ops.is_known(eqn) or ops.batches_its_function(eqn)
        return is_open and any(map(self._has_work, ops.inner_jaxprs(eqn)))

    def _rewrite(self, jaxpr: Jaxpr) -> Jaxpr:
        return replaced(jaxpr, self._replace) if self._has_work(jaxpr) else jaxpr

    def _in_our_loop(self, eqn: Eqn, args: Sequence[Array]) -> list[Array]:
        """Evaluates a loop of treeloops, with the `lax` loops in its step rewritten."""
        rule = lambda inner, env: self._replace(inner, operands(inner, env))

        def change(variant: Variant) -> Derived:
            return variant.rewrite(lambda values: variant.apply(values, rule)), []

        program = program_of(eqn)
        new, _ = program.transform("`rewrite_loops`", change)
        return program.flat_results(bind(new, program.operands(args)))

    def _replace(self, eqn: Eqn, args: list[Constant]) -> Sequence[Constant] | None:
        if not self._concerns(eqn):
            return None
        if eqn.primitive is loop_p:
            with in_scope_of(eqn):
                return self._in_our_loop(eqn, as_arrays(args))
        inside = functools.partial(rebind_changed, eqn, args, self._rewritten, self.call)
        if not _is_loop(eqn) or (place := place_of(eqn)) is None:
            return inside()
        if reason := reason_to_leave(eqn, place, self.options):
            with marked_as_left(place, reason):
                return inside()
        with in_scope_of(eqn):
            new = ops.map_jaxprs(eqn, self._rewritten)
            if ops.is_while(eqn):
                outs = run_while(new, eqn, args, place, self.options)
            else:
                outs = run_scan(new, args, place, self.options)
            return list(map(_jax.conform, outs, _jax.avals_of(eqn.outvars)))

    def call(self, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Returns `fn(*args, **kwargs)`, computed with its loops rewritten."""
        skeletons: list[Skeleton] = []

        def flat() -> list[Array]:
            arrays, skeleton = split_arrays(fn(*args, **kwargs))
            skeletons.append(skeleton)
            return arrays

        with with_own_call_stacks():
            jaxpr, consts = _jax.to_jaxpr(flat, [])
        return skeletons[0].fill(as_arrays(interpret(jaxpr, consts, self._replace)))


def _rewritten(fn: Function, options: Options, args: tuple, names: tuple, values: tuple) -> Any:
    return _Rewriter(options).call(fn, *args, **dict(zip(names, values)))


@overload
def rewrite_loops(
    fn: _Function,
    *,
    max_steps: StaticInt | None = ...,
    adjoint: LoopAdjoint = ...,
    batch_size: StaticInt | None = ...,
    only: Callable[[str], object] | None = ...,
) -> _Function: ...
@overload
def rewrite_loops(
    *,
    max_steps: StaticInt | None = ...,
    adjoint: LoopAdjoint = ...,
    batch_size: StaticInt | None = ...,
    only: Callable[[str], object] | None = ...,
) -> Callable[[_Function], _Function]: ...
def rewrite_loops(
    fn: Any = ...,
    *,
    max_steps: StaticInt | None = None,
    adjoint: LoopAdjoint = RecursiveCheckpointAdjoint(),
    batch_size: StaticInt | None = None,
    only: Any = None,
) -> Any:
    """Returns `fn`, with every `lax.while_loop`, `fori_loop`, `scan` and `map` run on our loop.

    The values stay the same, up to rounding. A `while_loop` gains reverse mode, a gradient needs
    little memory, lanes of a `vmap` that finish early stop costing time, and a `scan` that skips
    its last steps stops. The loops may be in any package. Apply `grad` and `vmap` to the result.

    Args:
        fn: Any function that `jit` can trace. As with `eqx.filter_jit`, the arrays among its
            arguments are traced, and other arguments and results pass through. Leave `fn` out to
            get a decorator.
        max_steps: The most steps that each `while_loop` may take, or `None` for no limit. Reaching
            the limit raises an error. A tight limit can make a gradient quicker.
        adjoint: How to differentiate each loop in reverse mode.
        batch_size: How many lanes of an enclosing `vmap` run at a time. By default the cost
            model chooses. It never changes a result beyond rounding.
        only: Maps a loop's place, such as `"ott/math/fixed_point_loop.py:110"`, to whether to
            rewrite the loop. [`explain`][treeloops.explain] prints the places.

    Example:
        ```python
        def sqrt(a):
            return jax.lax.while_loop(
                lambda x: jnp.abs(x * x - a) > 1e-5, lambda x: (x + a / x) / 2, a
            )

        assert jnp.isclose(jax.grad(tl.rewrite_loops(sqrt))(4.0), 0.25, atol=1e-4)
        ```
    """
    check_adjoint(adjoint)
    if only is not None:
        check_callable(only=only)
    limit = optional_int("max_steps", max_steps, 0)
    options = Options(limit, adjoint, id(adjoint), checked_batch_size(batch_size), only)

    def decorate(fn: Function) -> Function:
        check_callable(fn=fn)

        @functools.wraps(fn, updated=())
        def rewritten(*args: Any, **kwargs: Any) -> Any:
            if _jax.flag("jax_disable_jit"):
                # `lax`'s loops then run in Python, where they have every derivative already.
                return fn(*args, **kwargs)
            with ShortTraceback():
                # Flattening a dictionary would sort the keywords.
                return compiled(_rewritten, fn, options, args, tuple(kwargs), (*kwargs.values(),))

        return rewritten

    return decorate if fn is ... else decorate(fn)
