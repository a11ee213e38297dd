"""Each analysis of a step, asked directly. The proof about Buffers has its own file."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive

import treeloops as tl
from treeloops._analysis.chains import chain
from treeloops._analysis.liveness import live, reach
from treeloops._analysis.opaque import is_opaque
from treeloops._analysis.residuals import cut
from treeloops._arguments.casts import is_mangled
from treeloops._ir.rows import put
from treeloops._ir.signature import Checkpointed
from treeloops._jax.graph import Graph, anywhere_in, is_movable, is_plain, is_unrepeatable, trace
from treeloops._memory.plans import RevolvePlan
from treeloops._rewrites.effects import jaxpr_without_effects

from ..helpers import programs

X = jnp.ones(2)


def graph_of(fn, *args):
    return trace(lambda *xs: jax.tree.leaves(fn(*xs)), [jax.typeof(x) for x in args])[0]


unknown_p = Primitive("unknown")
unknown_p.def_abstract_eval(lambda x: x)
with_vjp = jax.custom_vjp(lambda x: x)
with_vjp.defvjp(lambda x: (x, None), lambda _, g: (g,))


def with_jvp(rule):
    fn = jax.custom_jvp(lambda x: x)
    fn.defjvp(lambda primals, tangents: rule(*primals, *tangents))
    return fn


def refuse(*_):
    raise NotImplementedError


OPAQUE = {
    "custom_vjp": with_vjp,
    "unknown primitive": unknown_p.bind,
    "nested": lambda x: lax.scan(lambda x, _: (jax.checkpoint(with_vjp)(x), None), x, length=2),
    "in a rule": with_jvp(lambda x, t: (x, t * with_vjp(x))),
    "in a rule's rule": with_jvp(lambda x, t: (with_jvp(lambda x, t: (with_vjp(x), t))(x), t)),
    "a rule that refuses": with_jvp(refuse),
    "iterative solve": lambda x: jax.scipy.sparse.linalg.cg(lambda v: 2 * v, x)[0],
    "lineax": lambda x: lx.linear_solve(lx.DiagonalLinearOperator(x), x).value,
}
TRANSPARENT = {
    "arithmetic": lambda x: jnp.stack([jnp.sin(x), jnp.tile(x, 2)[1:3]]).at[0].set(x @ x),
    "activations": lambda x: jax.nn.softmax(jax.nn.relu(x) + jax.nn.softplus(x) + jax.nn.gelu(x)),
    "direct solve": lambda x: jnp.linalg.solve(jnp.diag(x), x) + jnp.linalg.qr(jnp.diag(x))[0][0],
    "random": lambda x: x * jax.random.normal(jax.random.key(0), (2,)),
    "our loop": lambda x: tl.scan(lambda c, x: (c * x, c), 1.0, x),
}


@pytest.mark.parametrize("name", [*OPAQUE, *TRANSPARENT])
def test_whatever_may_hold_a_users_rule_is_opaque(name, relaxed):
    graph = graph_of((OPAQUE | TRANSPARENT)[name], X)
    assert any(map(is_opaque, graph.eqns)) == (name in OPAQUE)


fetch = lambda: io_callback(lambda: np.ones(2), X)
noisy_ffi = jax.ffi.ffi_call("anything", X, has_side_effect=True)


@pytest.mark.parametrize(
    "fn, unrepeatable",
    [
        (lambda x: fetch(), True),
        (noisy_ffi, True),
        (lambda x: lax.cond(x[0] > 0, fetch, lambda: x), True),
        (lambda x: lax.rng_uniform(0.0, 1.0, (2,)), True),
        (lambda x: jax.pure_callback(np.sin, x, x), False),
        (lambda x: jax.debug.print("{}", x), False),
    ],
)
def test_what_cannot_be_run_again(fn, unrepeatable):
    last = graph_of(fn, X).eqns[-1]
    assert is_unrepeatable(last) == unrepeatable and not is_movable(last)


def test_a_replay_drops_every_effect_whose_result_is_unused():
    def step(x):
        noisy_ffi(x)
        lax.cond(x[0] > 0, lambda: jax.debug.print("{}", fetch()), lambda: None)
        return lax.cond(x[0] > 0, lambda: (fetch(), jax.debug.print("x"))[0], lambda: x)

    graph = Graph(jaxpr_without_effects(graph_of(step, X).jaxpr))
    has = lambda *names: sum(
        anywhere_in(eqn, lambda e: e.primitive.name in names) for eqn in graph.eqns
    )
    assert (has("ffi_call"), has("debug_print", "debug_callback"), has("io_callback")) == (0, 0, 1)


def test_the_tape_holds_what_could_come_out_differently():
    def taped(source):
        graph = graph_of(lambda w, dx: source(w) * dx, X, X)
        w, dx = graph.invars
        options = {"late_ins": [dx], "fixed": [w], "given": [], "effects": False}
        return cut(graph, early_outs=[], late_outs=graph.outvars, **options).residuals

    assert not taped(jnp.sin) and len(taped(lambda w: w + fetch())) == 1


@pytest.mark.parametrize(
    "other, intact",
    [
        (lambda a, b, write: write(write(a)), True),
        (lambda a, b, write: a, True),
        (lambda a, b, write: write(b), False),
        (lambda a, b, write: write(2 * a), False),
        (lambda a, b, write: lax.stop_gradient(a), False),
    ],
)
def test_a_chain_of_writes_passes_through_a_cond_only_if_every_branch_agrees(other, intact):
    write = lambda table: put(table, jnp.int32(0), jnp.ones(()), "set")
    fn = lambda a, b: write(lax.cond(b[0] > 0, lambda: write(a), lambda: other(a, b, write)))
    graph = graph_of(fn, X, X)
    assert (chain(graph, graph.outvars[0])[-1] is graph.invars[0]) == intact


def test_only_a_constant_zero_is_zero():
    graph = graph_of(lambda x: [jnp.zeros(2), jnp.ones(2), 0 * x, jnp.cos(jnp.zeros(2)), x], X)
    assert list(map(graph.is_zero, graph.outvars)) == [True, False, False, False, False]


def test_what_a_leaf_reaches_over_many_steps():
    def step(c, _):
        a, b, c, d = c
        return (a + 1, jnp.sin(a), b, lax.cond(d > 0, lambda: c, lambda: d)), None

    (program,) = programs(lambda x: tl.scan(step, (x,) * 4, length=3), 1.0)
    a, b, c, d = [i for i, aval in enumerate(program.avals) if aval.dtype == float]
    assert reach(program, [a], is_plain) == {a, b, c}
    assert reach(program, [b], lambda _: True) == {b, c, d}
    assert live(program, [c]) == [a, b, c] and live(program, [c], given=[b]) == [c]


def test_an_inconsistent_program_cannot_be_made():
    (program,) = programs(lambda x: tl.scan(lambda x, _: (2 * x, None), x, length=3), 1.0)
    n, variables = len(program.variables), program.variables
    for changes in [
        {"outputs": (n,)},
        {"outputs": (1, 0)},
        {"max_steps": None},
        {"variables": variables[:-1]},
        {"variables": (*variables[:-1], variables[program.count])},
        {"saves": Checkpointed(RevolvePlan(2, 2), (n,))},
    ]:
        with pytest.raises((AssertionError, ValueError)):
            program.replace(**changes)


@pytest.mark.parametrize("seed", range(3))
def test_a_cast_is_mangled_where_python_says_so(seed):
    rng = np.random.default_rng(seed)
    edges = [2**n + d for n in (0, 7, 8, 15, 16, 31, 32) for d in (-1, 0, 1)]
    for source in ("int64", "float64"):
        values = (rng.choice(edges, 12) * rng.choice([-1, 1], 12)).astype(source)
        for dtype in map(np.dtype, ("int8", "uint16", "int32", "uint32")):
            info = np.iinfo(dtype)
            expected = [not info.min <= int(x) <= info.max for x in values]
            assert [bool(is_mangled(x, dtype)) for x in values] == expected
            assert [bool(is_mangled(x.item(), dtype)) for x in values] == expected
            if seed == 0:
                traced = jax.jit(jax.vmap(lambda x: is_mangled(x, dtype)))(values)
                assert traced.tolist() == expected
