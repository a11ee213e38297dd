"""The rules that tell JAX how to transform a loop, with one file for each transformation.

Every loop is one primitive, `loop_p`, whose parameter is a *program*: a traced step that is
repeated over a flat list of arrays, the loop variables. Each rule turns a program into other
programs and binds the primitive again, so transformations compose in any order. The `vmap` rule is
in `_batching/`, and `_engine/` runs the programs that are left at the end.
"""

import jax

from .. import _jax
from .._batching.rule import batch_rule
from .._engine.execute import execute
from .._ir.primitive import loop_p, result_types
from .._ir.program import Program
from .._jax import Array
from .checkify import as_while, unchecked
from .dce import dce_rule
from .jvp import jvp_rule
from .partial_eval import partial_eval_rule, remat_rule
from .transpose import transpose_rule


def _run_now(*args: Array, program: Program, **_: object) -> list[Array]:
    """Runs a program outside any trace, by compiling it even under `jax.disable_jit`."""
    one_device = all(len(x.sharding.device_set) == 1 for x in args if isinstance(x, jax.Array))
    with jax.disable_jit(False):
        return jax.jit(lambda *xs: execute(program, xs, one_device))(*args)


def register() -> None:
    """Attaches the abstract evaluation, the lowering and every rule to the loop primitive."""
    loop_p.def_effectful_abstract_eval(
        lambda *_, program, **__: (result_types(program), program.step.jaxpr.effects)
    )
    lowering = lambda one_device: lambda *args, program, **_: execute(program, args, one_device)
    _jax.lower_with(loop_p, lowering(False), on_one_device=lowering(True))
    loop_p.def_impl(_run_now)
    _jax.ad.primitive_jvps[loop_p] = jvp_rule
    _jax.ad.primitive_transposes[loop_p] = transpose_rule
    _jax.batching.fancy_primitive_batchers[loop_p] = batch_rule
    _jax.define_partial_eval(loop_p, partial_eval_rule, remat_rule)
    _jax.define_checkify(loop_p, as_while, unchecked)
    _jax.define_dce(loop_p, dce_rule)
