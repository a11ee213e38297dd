"""An equation that a loop rebuilds or inlines keeps every parameter that it had."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import treeloops as tl
from treeloops._analysis.chains import chained
from treeloops._jax import ops

from ..helpers import loop, programs, repeat


def lowered(body, x):
    return jax.jit(lambda x: tl.fori_loop(1, 9, body, x)).lower(x).as_text()


@pytest.mark.skipif(jax.config.jax_remat3, reason="Its gradient has no checkpoint left to rebuild.")
def test_a_differentiated_checkpoint_stays_so():
    def body(i, table):
        slope = jax.grad(
            jax.checkpoint(lambda x: jnp.sin(x * lax.dynamic_slice(table, (i,), (1,))[0]))
        )
        return table.at[i].set(slope(1.0))

    fill = lambda table: tl.fori_loop(1, 9, body, table)
    (program,) = programs(fill, jnp.ones(2**16))
    checkpoints = list(filter(ops.is_checkpoint, program.step.eqns))
    assert checkpoints and all(eqn.params["differentiated"] for eqn in checkpoints)
    (carry,) = program.where(lambda x: x.source is not None and x.source.path == "carry")
    assert carry in chained(program), "The table is not updated in place."


def test_a_checkpoint_keeps_the_flag_of_each_operand():
    def appending(x, y):
        return tl.Buffer.empty(x, 1).append(x * y)[0]

    inner = jax.checkpoint(appending, prevent_cse=(False, True))
    (program,) = programs(lambda x: repeat(loop(), 3, lambda x: inner(x, 2 * x), x), 1.0)
    (checkpoint,) = filter(ops.is_checkpoint, program.step.eqns)
    assert checkpoint.params["prevent_cse"] == (False, True)


@pytest.mark.skipif(not hasattr(jax, "Inline"), reason="This JAX leaves inlining to XLA.")
def test_a_call_keeps_its_inlining_option():
    call = jax.jit(lambda x: jnp.sin(x), inline=jax.Inline.XLA_LATE)
    assert 'inlineable = "xla_late"' in lowered(lambda _, x: call(x), 1.0)


def test_a_call_keeps_the_metadata_that_is_about_the_call():
    def body(_, x):
        with set_xla_metadata(inlineable="false"):
            return jax.jit(lambda x: jnp.sin(x))(x)

    calls = [line for line in lowered(body, 1.0).splitlines() if "call @" in line]
    assert any('inlineable = "false"' in line for line in calls)


def test_a_rewritten_access_keeps_its_metadata():
    def body(i, table):
        row = jnp.sin(table[i - 1])[None]
        with set_xla_metadata(tag="write"):
            return lax.dynamic_update_slice(table, row, (i,), allow_negative_indices=False)

    lines = lowered(body, jnp.ones(2**16)).splitlines()
    assert any("dynamic_update_slice" in line and 'tag = "write"' in line for line in lines)
