"""Looking inside, and rewriting, an equation that holds other equations.

A pass that rewrites a loop's step must also reach into the step's `cond`s, `scan`s, `while`s and
`checkpoint`s. Most functions here take such an equation, its operands and a replacement for its
body. They evaluate the same control flow around the new body, and return the results. The old body
is handed to the replacement as a `Graph`, which is a jaxpr with its `jit` calls inlined.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from . import ops
from .arrays import conform
from .graph import Graph
from .jaxprs import avals_of, close, expand, is_high_eqn, rebind, to_jaxpr
from .ops import map_jaxprs as map_jaxprs
from .types import Array, Eqn

T = TypeVar("T")


def branches(cond: Eqn) -> list[Graph]:
    return [Graph(branch) for branch in ops.branches(cond)]


def hidden_eqns(eqn: Eqn) -> Sequence[Eqn] | None:
    """Returns the equations that implement a primitive which holds no jaxpr of its own.

    They come from tracing the primitive's expansion or its `impl`. If tracing fails, the result is
    `None`.
    """
    primitive = eqn.primitive
    run = primitive.to_lojax if is_high_eqn(eqn) else primitive.impl

    def call(*args: Array) -> list[Array]:
        outs = run(*args, **eqn.params)
        return list(outs) if primitive.multiple_results else [outs]

    try:
        with eqn.ctx.manager:
            return to_jaxpr(call, avals_of(eqn.invars))[0].eqns
    except Exception:
        # The primitive may need a context that exists only at its own place in the jaxpr.
        return None


def rebuild_cond(eqn: Eqn, args: Sequence[Array], branch: Callable[..., T]) -> T:
    """Evaluates a `cond`, with `branch(graph, *operands)` in place of each branch."""
    options = [functools.partial(branch, graph) for graph in branches(eqn)]
    with eqn.ctx.manager:
        return lax.switch(args[0], options, *args[1:])


def can_reopen(eqn: Eqn) -> bool:
    """Whether `reopen` can replace the body of `eqn`."""
    return ops.is_cond(eqn) or ops.is_scan(eqn) or ops.is_checkpoint(eqn)


def passed_on(eqn: Eqn, items: Sequence[T]) -> Sequence[T]:
    """Given one item for each operand of `eqn`, returns the items for the inputs of its body.

    The two lists differ only for a `cond`, whose first operand picks the branch.
    """
    return items[1:] if ops.is_cond(eqn) else items


def reopen(
    eqn: Eqn, args: Sequence[Array], body: Callable[[Graph, Sequence[Array]], tuple[list[Array], T]]
) -> tuple[list[Array], T]:
    """Evaluates a `cond`, `scan` or `checkpoint`, with `body` in place of the graph inside.

    `body(graph, inputs)` returns the outputs of `graph`, and a PyTree of non-negative codes, such
    as error codes. It may return `None` for the codes.

    Returns:
        The results of `eqn`, and the codes. Over the steps of a `scan`, each code is the maximum.
    """

    def run(graph: Graph, *xs: Array) -> tuple[list[Array], T]:
        outs, codes = body(graph, xs)
        return list(map(conform, outs, graph.out_avals)), codes

    if ops.is_cond(eqn):
        return rebuild_cond(eqn, args, run)
    graph = Graph(ops.callee(eqn))
    with eqn.ctx.manager:
        if ops.is_checkpoint(eqn):
            return ops.checkpoint_like(eqn, args)(lambda *xs: run(graph, *xs))(*args)
        num_consts, num_carry = ops.scan_layout(eqn)

        def step(carry: list[Array], xs: list[Array]) -> tuple:
            outs, codes = run(graph, *args[:num_consts], *carry, *xs)
            return outs[:num_carry], (outs[num_carry:], codes)

        init, xs = (
            list(args[num_consts : num_consts + num_carry]),
            list(args[num_consts + num_carry :]),
        )
        carry, (ys, codes) = ops.scan_like(eqn)(step, init, xs)
        return carry + ys, jax.tree.map(lambda code: jnp.max(code, axis=0, initial=0), codes)


def rebuild_while(
    eqn: Eqn, args: Sequence[Array], body: Callable[[Graph, Sequence[Array]], list[Array]]
) -> list[Array]:
    """Evaluates a `while`, with `body(graph, inputs)` in place of the graph of its body."""
    loop = ops.While.of(eqn)
    graph, num_cond_consts = Graph(loop.body_jaxpr), loop.cond_nconsts
    run = lambda *xs: list(map(conform, body(graph, xs), graph.out_avals))
    with eqn.ctx.manager:
        jaxpr, consts = to_jaxpr(run, graph.in_avals)
    num_inputs = len(graph.invars)
    # The arrays that `body` closes over trail the traced inputs, but a `while` takes its body's
    # constants first.
    jaxpr = close(jaxpr.replace(invars=[*jaxpr.invars[num_inputs:], *jaxpr.invars[:num_inputs]]))
    params = {**eqn.params, "body_jaxpr": jaxpr, "body_nconsts": loop.body_nconsts + len(consts)}
    return rebind(
        eqn.replace(params=params), [*args[:num_cond_consts], *consts, *args[num_cond_consts:]]
    )


def solving(linear_solve: Eqn) -> Graph:
    """Returns a graph that computes a `custom_linear_solve` from all the operands of that call."""
    run = lambda *args: linear_solve.primitive.impl(*args, **linear_solve.params)
    return Graph(expand(run, avals_of(linear_solve.invars)))


def with_precision(eqn: Eqn, choose: Callable[..., lax.PrecisionLike]) -> Eqn:
    """Returns `eqn` with a new precision if it is a product or a convolution, or else unchanged.

    A matrix product gets the precision that `choose` returns for the types of its operands and its
    result. A convolution always gets the highest precision.
    """
    if ops.is_convolution(eqn):
        return eqn.replace(params={**eqn.params, "precision": (lax.Precision.HIGHEST,) * 2})
    if not ops.is_product(eqn):
        return eqn
    precision = choose(*avals_of([*eqn.invars, *eqn.outvars]))
    pair = (precision,) * 2 if isinstance(precision, lax.Precision) else precision
    return eqn.replace(params={**eqn.params, "precision": pair})
