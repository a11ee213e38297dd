"""Primitives that a user defines, and those in which JAX's next defaults wrap users' rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import hijax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import treeloops as tl
from treeloops._analysis.chains import chained

from ..helpers import Counter, assert_close, loop, programs, repeat, slow, tight

FLAGS = ["jax_custom_vjp3", "jax_custom_jvp3", "jax_remat3"]
newest = pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="hijax is incomplete")


@pytest.fixture(params=[FLAGS, *(slow([flag]) for flag in FLAGS)], ids=["all", *FLAGS])
def next_defaults(request):
    if jax.__version_info__ < (0, 12, 2):
        pytest.skip("This JAX does not have all the flags.")
    old = {flag: getattr(jax.config, flag) for flag in request.param}
    for flag in old:
        jax.config.update(flag, True)
    yield
    for flag, value in old.items():
        jax.config.update(flag, value)


def slope_on_devices(scan, op):
    device = lambda a, x: scan(lambda x, _: (jnp.sin(x * op(a)), None), x, length=3)[0]
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    run = jax.shard_map(device, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i"))
    return jax.jit(jax.grad(lambda a: run(a, jnp.linspace(0.1, 0.4, 4)).sum()))(0.7)


clipped = lambda g: jnp.clip(g, -0.1, 0.1)


def test_a_wrapped_rule_runs_at_each_step(next_defaults):
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (clipped(g),))
    assert_close(slope_on_devices(tl.scan, clip), 0.3)
    assert_close(slope_on_devices(tl.scan, jax.checkpoint(clip)), 0.3)


def test_a_print_in_a_wrapped_call_is_not_replayed(next_defaults):
    seen = []

    def noisy(x):
        jax.debug.callback(lambda: seen.append(1))
        return jnp.sin(x)

    with_rule = jax.custom_jvp(noisy)
    with_rule.defjvp(lambda xs, ts: (with_rule(*xs), ts[0] * jnp.cos(xs[0])))
    slope = jax.grad(lambda x: repeat(loop(tight()), 7, with_rule, x))(1.0)
    jax.effects_barrier()
    assert len(seen) == 7
    assert_close(slope, jax.grad(lambda x: lax.fori_loop(0, 7, lambda _, x: jnp.sin(x), x))(1.0))


@pytest.mark.parametrize("names, evaluations", [((), 8), (("kept",), 4)])
def test_a_wrapped_checkpoint_keeps_its_policy(next_defaults, names, evaluations):
    count, policy = Counter(), jax.checkpoint_policies.save_only_these_names(*names)
    body = lambda x: x * checkpoint_name(count(lax.stop_gradient(x)), "kept")
    step = lambda x, _: (jax.checkpoint(body, policy=policy)(x), None)
    run = lambda x: tl.scan(step, x, length=4, adjoint=tl.DirectAdjoint())[0]
    jax.block_until_ready(jax.grad(run)(jnp.ones(())))
    assert count.count == evaluations


def test_a_table_in_a_wrapped_checkpoint_stays_in_place(next_defaults):
    write = jax.checkpoint(lambda i, table: table.at[i].set(jnp.sin(table[i - 1])))
    fill = lambda table: tl.fori_loop(1, 9, write, table)[8]
    table = jnp.ones(2**16)
    expected = jax.grad(lambda table: lax.fori_loop(1, 9, write, table)[8])(table)
    assert_close(jax.grad(fill)(table), expected)
    (program,) = programs(fill, table)
    (carry,) = program.where(lambda x: x.source is not None and x.source.path == "carry")
    assert carry in chained(program), "The table is not updated in place."
    assert "carry," not in tl.explain(jax.grad(fill), table), "The table is reported as a cost."


class Clip(getattr(hijax, "HiPrim", object)):
    """The identity, with a rule for reverse mode alone."""

    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, x):
        return x

    def vjp_fwd(self, nonzero, x):
        return self(x), None

    def vjp_bwd_retval(self, _, g):
        return (clipped(g) + 0.01,)

    def batch(self, axis, args, dims):
        return type(self)(jax.typeof(args[0]))(*args), dims[0]


class ClipOrDouble(Clip):
    def jvp(self, primals, tangents):
        return self(*primals), 2 * tangents[0]


@newest
@pytest.mark.parametrize("kind", [Clip, ClipOrDouble])
def test_a_hijax_operation_follows_its_reverse_rule(kind):
    op = lambda x: kind(jax.typeof(x))(x)
    assert_close(slope_on_devices(tl.scan, op), slope_on_devices(lax.scan, op))

    body, steps, xs = lambda x: jnp.sin(3 * op(x)), np.array([1, 3, 0]), jnp.array([0.3, 0.5, 0.7])
    ours = jax.vmap(lambda n, x: repeat(loop(tight()), n, jax.jit(body), x))
    alone = lambda xs: sum(
        lax.fori_loop(0, int(n), lambda _, x: body(x), x) for n, x in zip(steps, xs)
    )
    assert_close(jax.grad(lambda xs: ours(steps, xs).sum())(xs), jax.jit(jax.grad(alone))(xs))


@newest
def test_a_hijax_operation_follows_its_forward_rule():
    step = lambda x, _: (jnp.sin(ClipOrDouble(jax.typeof(x))(x)), None)
    slopes = lambda scan: jax.jacfwd(lambda x: scan(step, x, length=3)[0])(jnp.ones(2))
    assert_close(slopes(tl.scan), slopes(lax.scan))


def test_a_plain_primitive_runs_its_rule_at_each_step():
    clip_p = Primitive("clip_cotangent")
    clip_p.def_abstract_eval(lambda x: x)
    mlir.register_lowering(clip_p, lambda _, x: [x])
    ad.deflinear2(clip_p, lambda g, _: [clipped(g)])
    assert_close(slope_on_devices(tl.scan, clip_p.bind), 0.3)
