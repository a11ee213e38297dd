"""Putting each convolution of a step in the one layout that XLA's CPU back end runs fast.

That layout has the channels last. XLA converts to it by itself only outside a loop. Inside a loop,
XLA runs any other layout by a plain nest of loops, and the gradient of a kernel always has another
layout. This pass takes a program, and returns one with transposes around each convolution.
"""

from .. import _jax
from .._ir.program import Variant
from .._jax import Array, Eqn, Jaxpr, avals_of, ops
from .._jax.calls import map_jaxprs
from .._jax.graph import Graph, anywhere_in
from .._jax.products import channels_last


def _converted_eqn(eqn: Eqn) -> Eqn:
    """Returns `eqn` with every convolution in it converted, except for explicitly sharded ones."""
    # An inner loop of ours is converted when that loop is lowered. The body of a `shard_map` is
    # left alone, since a replacement could be traced only inside that `shard_map`.
    if ops.is_ours(eqn) or ops.is_shard_map(eqn) or not anywhere_in(eqn, ops.is_convolution):
        return eqn
    if not ops.is_convolution(eqn):
        return map_jaxprs(eqn, _converted_jaxpr)
    sharded = any(any(_jax.spec(aval)) for aval in avals_of([*eqn.invars, *eqn.outvars]))
    return eqn if sharded else channels_last(eqn)


def _converted_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr.replace(eqns=[_converted_eqn(eqn) for eqn in jaxpr.eqns])


def with_fast_convolutions(program: Variant) -> tuple[Variant, list[Array]]:
    """Converts the step's convolutions, if the platform's cost model asks for that.

    The program must be about to run, since a derivative would change the layouts again. The pass
    appends no constants, so the list that it returns is empty.
    """
    has_convolution = any(anywhere_in(eqn, ops.is_convolution) for eqn in program.step.eqns)
    if not (has_convolution and program.origin.model.lowering.channels_last):
        return program, []
    return program.with_step(Graph(_converted_jaxpr(program.step.jaxpr))), []
