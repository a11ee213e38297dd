"""Each thing that we assume of JAX's primitives holds in the JAX that is installed."""

import gc
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import hijax, io_callback
from jax.extend.core import Primitive

from treeloops import _jax
from treeloops._jax import ops
from treeloops._jax.graph import Graph, anywhere_in

X = jnp.ones(2)
GROUPS = {name: group for name, group in vars(ops).items() if isinstance(group, ops.Named)}


def eqns_of(fn, *args):
    return jax.make_jaxpr(fn)(*args).eqns


def only(test, fn, *args):
    (eqn,) = filter(test, eqns_of(fn, *(args or [X])))
    return eqn


def test_every_name_is_that_of_a_primitive():
    importlib.import_module("lineax")
    existing = {x.name for x in gc.get_objects() if issubclass(type(x), Primitive)}
    base = getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive
    existing |= {cls.__name__ for cls in base.__subclasses__()}
    newest = jax.__version_info__ >= (0, 12, 2)
    missing = {
        name: group.names - existing - group.older - (set() if newest else group.newer)
        for name, group in GROUPS.items()
    }
    assert len(GROUPS) > 20 and not any(missing.values()), missing


with_jvp = jax.custom_jvp(lambda x: x)
with_jvp.defjvps(lambda t, *_: t)
with_vjp = jax.custom_vjp(lambda x: x)
with_vjp.defvjp(lambda x: (x, None), lambda _, g: (g,))


def on_devices(fn):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("i"))


SPELLINGS = [
    (ops.is_axis_index, on_devices(lambda x: lax.axis_index("i")[None])),
    (ops.is_cast_to_varying, on_devices(lambda x: lax.pcast(x, "i", to="varying"))),
    (ops.is_checkpoint, jax.checkpoint(jnp.sin)),
    (ops.is_cond, lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x)),
    (ops.is_custom_jvp, with_jvp),
    (ops.is_equality, lambda x: x == 0),
    (ops.is_io_callback, lambda x: io_callback(print, None, x)),
    (ops.is_callback, lambda x: jax.pure_callback(np.sin, x, x)),
    (ops.is_pure_callback, lambda x: jax.pure_callback(np.sin, x, x)),
    (ops.is_inlined, jax.jit(lambda x: 2 * x)),
    (ops.is_linear_solve, lambda x: jnp.linalg.solve(jnp.diag(x), x)),
    (ops.is_scan, lambda x: lax.scan(lambda c, x: (c, x), 0, x)),
    (ops.is_select, lambda x: jnp.where(x > 0, x, 0)),
    (ops.is_stop_gradient, lax.stop_gradient),
    (ops.is_while, lambda x: lax.while_loop(lambda x: x[0] > 0, jnp.sin, x)),
    (ops.has_own_derivative, with_jvp),
    (ops.has_own_derivative, with_vjp),
    (ops.has_users_transpose, with_vjp),
    (ops.has_users_transpose, lambda x: jax.linearize(with_vjp, x)[1](x)),
    (ops.has_hidden_state, lambda x: lax.rng_uniform(0.0, 1.0, (2,))),
    (ops.has_effects, lambda x: jax.debug.print("{}", x)),
    (lambda eqn: ops.uses_refs([eqn]), jax.jit(lambda x: jax.new_ref(x)[0])),
]


@pytest.mark.parametrize("test, fn", SPELLINGS)
def test_the_usual_spelling_is_recognised(test, fn):
    found = lambda fn: any(anywhere_in(eqn, test) for eqn in eqns_of(fn, X))
    assert found(fn) and not found(lambda x: lax.exp(x))


def test_scan():
    scan = lambda x: lax.scan(lambda c, y: ((c[1], c[0] * x), y), (x, x), x, reverse=True)
    eqn = only(ops.is_scan, scan)
    assert ops.scan_layout(eqn) == (1, 2) and len(Graph(ops.callee(eqn)).invars) == 4
    assert ops.scan_like(eqn).keywords == {"length": 2, "reverse": True, "unroll": 1}


def test_while():
    fn = lambda x, a, b: lax.while_loop(lambda x: x < a, lambda x: x * a * b, x)
    loop = ops.While.of(only(ops.is_while, fn, 1.0, 2.0, 3.0))
    assert (loop.cond_nconsts, loop.body_nconsts, len(Graph(loop.body_jaxpr).eqns)) == (1, 2, 2)


def test_cond():
    switch = lambda x: lax.switch(x[0].astype(int), [jnp.sin, jnp.cos, jnp.exp], x)
    assert len(ops.branches(only(ops.is_cond, switch))) == 3
    by_platform = lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)
    assert not any(map(ops.is_cond, eqns_of(by_platform, X)))


def test_calls():
    policy = jax.checkpoint_policies.dots_saveable
    eqn = only(ops.is_checkpoint, jax.checkpoint(jnp.sin, policy=policy, prevent_cse=False))
    (eqn,) = Graph(jax.make_jaxpr(lambda x: _jax.rebind(eqn, [x]))(X)).eqns
    (again,) = eqns_of(ops.checkpoint_like(eqn)(jnp.cos), X)
    assert again.params["policy"] is policy and again.params["prevent_cse"] is False
    assert ops.call_name(only(ops.is_jit, jax.jit(lambda x: 2 * x))) == "<lambda>"
    assert len(Graph(ops.callee(only(ops.has_own_derivative, with_vjp))).invars) == 1


def test_linear_solve():
    fn = lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: lax.exp(b), lambda _, b: -b)
    solvers = ops.solvers(only(ops.is_linear_solve, fn))
    assert [ops.name(jaxpr.eqns[0]) for jaxpr in solvers] == ["exp", "neg"]


def test_effects():
    (eqn,) = jax.make_jaxpr(lambda x: lax.psum(x, "i"), axis_env=[("i", 2)])(X).eqns
    assert ops.named_axes(eqn) == {"i"} and not ops.has_effects(eqn)
    ref = jax.new_ref(X)
    writes = lambda use: ops.writes_to_inputs(_jax.to_jaxpr(lambda: [use(), 0][1:], [], True)[0])
    assert writes(lambda: jax.ref.set(ref, 0, 1.0)) and not writes(lambda: ref[0])
    assert writes(lambda: jax.ref.addupdate(ref, 0, 1.0))


def test_staging_is_told_from_running():
    seen = []
    fn = lambda x: (seen.append(_jax.is_staging()), x)[1]
    fn(1.0), jax.grad(fn)(1.0), jax.jit(fn)(1.0), jax.jit(jax.vmap(jax.grad(fn)))(X)
    assert seen == [False, False, True, True]


def test_a_named_vmap_is_told_from_another():
    seen, probe = [], _jax.new_primitive("test")
    record = lambda axis, args, dims: (seen.append(ops.is_named(axis)), (args[0], dims[0]))[1]
    _jax.batching.fancy_primitive_batchers[probe] = record
    for name in (None, "i", 0):
        jax.vmap(probe.bind, axis_name=name)(X)
    assert seen == [False, True, True]


def test_keys_whose_numbers_depend_on_the_batch():
    def depends(impl):
        eqns = eqns_of(jax.random.normal, jax.random.key(0, impl=impl))
        return any(anywhere_in(eqn, ops.draws_for_the_batch) for eqn in eqns)

    assert depends("rbg") and depends("unsafe_rbg") and not depends("threefry2x32")
