"""Makes loops work under `jax.debug_key_reuse`, JAX's check that no random key is used twice.

The checker knows `lax`'s loops, and cannot be taught ours. It would take our primitive to use up
every key that goes in or comes out. So `check_key_reuse` shows the checker an equivalent
`lax.scan`, and `on_key_data` hides the keys from it when the real program is bound. With the flag
off, the first does nothing and the second only binds the program.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._ir.primitive import bind
from .._ir.program import Variant
from .._ir.signature import Operands
from .._jax import Array, types_of
from .carry import Carry
from .loop import Condition, Step


def check_key_reuse(cond_fun: Condition | None, step: Step, carry: Carry) -> None:
    """Shows the checker a `lax.scan` of no steps, which uses keys just as the loop does."""
    if not _jax.flag("jax_debug_key_reuse"):
        return

    def one_step(*arrays: Array) -> list[Array]:
        if cond_fun is not None:
            cond_fun(carry.build(arrays))
        new = carry.flatten(step(carry.build(arrays), jnp.int32(0))[0])[0]
        return list(map(_jax.conform, new, types_of(arrays)))

    # A use of a key counts even if its result is unused, as the condition's result is here.
    jaxpr, consts = _jax.to_jaxpr(one_step, types_of(carry.arrays), keep_dead=True)
    if not any(map(_jax.is_key, types_of([*carry.arrays, *consts]))):
        return

    @jax.jit
    def stand_in(arrays: list[Array], consts: list[Array]) -> None:
        lax.scan(lambda xs, _: (_jax.evaluate(jaxpr, *xs, *consts), None), arrays, length=0)

    detach = lambda x: lax.stop_gradient(x) if _jax.is_inexact(jax.typeof(x)) else x
    stand_in(*jax.tree.map(detach, (carry.arrays, consts)))


def on_key_data(program: Variant, values: list[Array]) -> Mapping[int, Array]:
    """Binds `program` on `values`, and returns the final value of each output by variable index.

    Each key that the checker tracks enters and leaves the primitive as raw integer data, and is a
    key only inside the step.
    """
    impls = {i: jax.random.key_impl(x) for i, x in enumerate(values) if _jax.is_checked_key(x)}
    if not impls:
        return bind(program, Operands(values)).finals

    def unwrap(xs: Sequence[Array]) -> list[Array]:
        return [jax.random.key_data(x) if i in impls else x for i, x in enumerate(xs)]

    def wrap(i: int, x: Array) -> Array:
        return jax.random.wrap_key_data(x, impl=impls[i]) if i in impls else x

    def step(xs: list[Array]) -> list[Array]:
        return unwrap(program.apply([wrap(i, x) for i, x in enumerate(xs)]))

    data = unwrap(values)
    plain, consts = program.retrace(step, None, types_of(data))
    return {i: wrap(i, x) for i, x in bind(plain, Operands(data + consts)).finals.items()}
