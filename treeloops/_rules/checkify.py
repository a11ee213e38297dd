"""The `checkify` rule: the errors come from one run of the loop, and the results from another.

JAX knows how to check a plain `while`, but cannot differentiate one in reverse. So `as_while` turns
a program into a `while` that only finds the errors and gets no derivatives, and `unchecked` runs
the real loop beside it for the results. `_jax.define_checkify` joins the two into one rule. A
backward pass has no `while`, so `checkify` adds no checks to it.
"""

import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._ir.primitive import bind
from .._ir.program import Program
from .._jax import Array, ops
from .._rewrites.effects import without_effects


def as_while(*args: Array, program: Program, **_: object) -> tuple[ops.While, list[Array]] | None:
    """Returns a `while` that repeats the step of `program`, and the operands of that `while`.

    Returns `None` for a backward pass. `args` are the operands of the loop primitive.
    """
    if program.has_backward:
        return None
    if inverse_results := set(program.earlier.values()):
        # With a `ReversibleAdjoint`, these variables hold the earlier state that the user's inverse
        # computes. A forward pass never runs the inverse, so they keep their values here, and the
        # inverse is not checked. Only a single variant can be rewritten, so take the cheapest.
        variant = program.unmasked()
        without_inverse = lambda xs: [
            xs[i] if i in inverse_results else x for i, x in enumerate(variant.apply(xs))
        ]
        program = variant.rewrite(without_inverse)
    # The body of a `while` takes its constants first, and then its carry.
    order, go = program.fixed + program.moving, program.moving.index(program.go)
    body = program.step.jaxpr.replace(invars=program.ins(order))
    moving = [program.avals[i] for i in program.moving]
    cond, _consts = _jax.to_jaxpr(lambda *values: [jnp.any(values[go])], moving)
    loop = ops.While(_jax.close(cond), 0, _jax.close(body), len(program.fixed))
    return loop, [_jax.conform(lax.stop_gradient(args[i]), program.avals[i]) for i in order]


def unchecked(*args: Array, program: Program, **_: object) -> list[Array]:
    """Runs the real loop, without the checks and prints that the `while` has already run.

    A backward pass has no such `while`, and so keeps its effects.
    """
    silent = program if program.has_backward else without_effects(program)
    return program.flat_results(bind(silent, program.operands(args)))
