"""`checkify`: the errors come from one run of the loop, and the results from another.

The first is a plain `while`, which JAX knows how to check but cannot differentiate in reverse.
So it gets no derivatives, and the real loop runs beside it. A backward pass is not checked.
"""

import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._ir.primitive import bind
from .._ir.program import Program
from .._jax import Array, ops
from .._passes.effects import without_effects


def as_while(*args: Array, program: Program, **_: object) -> tuple[ops.While, list[Array]] | None:
    if program.has_backward:
        return None
    if idle := set(program.earlier.values()):
        # A forward pass never runs an inverse.
        whole = program
        kept = lambda xs: [xs[i] if i in idle else x for i, x in enumerate(whole.apply(xs))]
        program = whole.rewrite(kept)
    order, go = program.fixed + program.moving, program.moving.index(program.go)
    body = program.step.jaxpr.replace(invars=program.ins(order))
    moving = [program.avals[i] for i in program.moving]
    cond, _consts = _jax.to_jaxpr(lambda *values: [jnp.any(values[go])], moving)
    loop = ops.While(_jax.close(cond), 0, _jax.close(body), len(program.fixed))
    return loop, [_jax.conform(lax.stop_gradient(args[i]), program.avals[i]) for i in order]


def unchecked(*args: Array, program: Program, **_: object) -> list[Array]:
    """Less the checks and prints of a forward pass, which the stand-in has run."""
    rest = program if program.has_backward else without_effects(program)
    return program.flat_results(bind(rest, program.operands(args)))
