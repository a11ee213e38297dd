"""Making every matrix product and convolution in a traced function exact to its dtype.

By default an accelerator may round the operands of a product, for example to TF32. The solvers
cannot afford that, since a rounded product is not linear. `jax.default_matmul_precision` is read
when a product is traced, so it comes too late for a function that has been traced already. The
functions here take such a function, and set the precision on each equation.
"""

from collections.abc import Callable, Sequence

import jax
from jax import lax

from .. import _jax
from .._ir.primitive import loop_p, parameters, program_of
from .._jax import Array, Aval, Eqn, Jaxpr
from .._jax.calls import map_jaxprs, with_precision
from .._jax.graph import Graph, trace
from .._memory.cost_model import cost_model


def exact(*arrays: Array | Aval) -> lax.PrecisionLike:
    """Returns the fastest precision setting that does not round a product's operands.

    `arrays` are the operands and the result of the product.
    """
    dtypes = {x.dtype.name for x in arrays}
    if dtypes == {"float64"}:
        return None
    if dtypes == {"float32"} and cost_model().solver.names_algorithm:
        return lax.DotAlgorithmPreset.F32_F32_F32
    return lax.Precision.HIGHEST


def _precise_eqn(eqn: Eqn) -> Eqn:
    """Returns `eqn` with exact precision on itself and on every product inside it."""
    if eqn.primitive is not loop_p:
        return map_jaxprs(with_precision(eqn, exact), _precise_jaxpr)
    with eqn.ctx.manager:
        change = lambda variant: (variant.with_step(precise(variant.step)), [])
        return eqn.replace(params=parameters(program_of(eqn).transform("precision", change)[0]))


def _precise_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr.replace(eqns=[_precise_eqn(eqn) for eqn in jaxpr.eqns])


def precise(graph: Graph) -> Graph:
    """Returns `graph` with exact precision on every product, at any depth."""
    return Graph(_precise_jaxpr(graph.jaxpr))


def precisely(fn: Callable[..., list[Array]], args: Sequence[Array]) -> Callable[..., list[Array]]:
    """Returns `fn` with every product exact, for arguments that have the types of `args`."""
    with jax.default_matmul_precision("highest"):
        graph, consts = trace(fn, _jax.types_of(args))
    graph = precise(graph)
    return lambda *args: graph(*args, *consts)
