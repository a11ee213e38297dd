"""`rewrite_loops` reaches every loop, and changes nothing but how the loop runs."""

import functools
import inspect
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import treeloops as tl
from treeloops._foreign import rewrite
from treeloops._ir.primitive import loop_p
from treeloops._jax import ops, unclose

from ..helpers import DIRECT, assert_close, compilations, python_loop, slow


def sqrt(a, while_loop=lax.while_loop):
    return while_loop(lambda x: jnp.abs(x * x - a) > 1e-12, lambda x: (x + a / x) / 2, a)


SQRT_LINE = f"test_rewrite.py:{inspect.getsourcelines(sqrt)[1] + 1}"


def equations(jaxpr):
    for eqn in unclose(jaxpr)[0].eqns:
        yield eqn
        for inner in ops.inner_jaxprs(eqn):
            yield from equations(inner)


def count_loops(fn, *args):
    """The numbers of our loops and of `lax`'s."""
    eqns = list(equations(jax.make_jaxpr(fn)(*args)))
    theirs = sum(ops.is_while(eqn) or ops.is_scan(eqn) for eqn in eqns)
    return sum(eqn.primitive is loop_p for eqn in eqns), theirs


def already_compiled(a, jitted=jax.jit(sqrt)):  # noqa: B008
    jitted(np.float64(2))
    return jitted(a)


def in_shard_map(a):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    mean = lambda x: lax.pmean(sqrt(x[0]), "i")
    return jax.shard_map(mean, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())(jnp.stack([a, a]))


@jax.custom_jvp
def with_jvp(a):
    return sqrt(a)


@jax.custom_vjp
def with_vjp(a):
    return sqrt(a)


with_jvp.defjvp(lambda a, t: (sqrt(*a), t[0] / (2 * sqrt(*a))))
with_vjp.defvjp(lambda a: (sqrt(a), a), lambda a, g: (g / (2 * sqrt(a)),))


def by_linear_solve(a):
    solve = lambda _, b: b / sqrt(a)
    return lax.custom_linear_solve(lambda x: sqrt(a) * x, a, solve, symmetric=True)


def by_root(a):
    solve = lambda _, guess: sqrt(a)
    return lax.custom_root(lambda x: x - sqrt(a), a, solve, lambda g, y: y / g(1.0))


PLACES = {
    "plain": sqrt,
    "jit": already_compiled,
    "jit with a constant": jax.jit(lambda a: sqrt(a) * jnp.sum(np.array([0.25, 0.75]))),
    "cond": lambda a: lax.cond(a > 0, sqrt, jnp.negative, a),
    "map": lambda a: lax.map(sqrt, jnp.stack([a, a])).mean(),
    "fori": lambda a: lax.fori_loop(0, (a > 0).astype(int), lambda _, x: sqrt(x), a),
    "our scan": lambda a: tl.scan(lambda x, _: (sqrt(x), None), a * a, length=2)[0],
    "checkpoint": jax.checkpoint(sqrt),
    "shard_map": in_shard_map,
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "custom_linear_solve": by_linear_solve,
    "custom_root": by_root,
    "vmap": lambda a: jax.vmap(sqrt)(jnp.stack([a, 9 * a])).sum() / 4,
    "twice": tl.rewrite_loops(sqrt),
}


@pytest.mark.heavy
@pytest.mark.parametrize("place", PLACES)
def test_a_loop_is_found_anywhere(place):
    fn, a = tl.rewrite_loops(PLACES[place]), jnp.array(4.0)
    ours, theirs = count_loops(jax.value_and_grad(fn), a)
    assert ours and not theirs
    assert_close(jax.jit(jax.value_and_grad(fn))(a), (2.0, 0.25))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "place", ["custom_jvp", "custom_vjp", *map(slow, [*PLACES][:9] + ["vmap"])]
)
def test_second_derivatives_under_vmap(place):
    a, second = jnp.array([4.0, 90.0]), jax.grad(jax.grad(tl.rewrite_loops(PLACES[place])))
    assert_close(jax.jit(jax.vmap(second))(a), -0.25 * a**-1.5, 1e-7)


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_custom_rule_is_kept(kind):
    fn = (jax.custom_jvp if kind == "jvp" else jax.custom_vjp)(lambda a: sqrt(a))
    if kind == "jvp":
        fn.defjvp(lambda a, t: (fn(*a), 7 * t[0]), symbolic_zeros=True)
    else:
        fn.defvjp(lambda a: (fn(a), None), lambda _, g: (7 * g,))
    assert jax.grad(tl.rewrite_loops(fn))(4.0) == 7


@pytest.mark.parametrize("reverse, unroll", [(False, 1), (True, 2), slow(False, True)])
def test_a_scan_keeps_its_values_and_derivatives(reverse, unroll):
    def fn(w, xs):
        step = lambda c, x: (jnp.sin(w * c + x), {"y": c * x, "one": 1})
        return lax.scan(step, 0.5, xs, reverse=reverse, unroll=unroll)

    loss = lambda fn: lambda *args: (lambda c, ys: c + ys["y"] @ jnp.arange(5.0))(*fn(*args))
    args = jnp.array(0.8), jnp.linspace(0, 1, 5)
    assert_close(tl.rewrite_loops(fn)(*args), fn(*args))
    gradient = lambda fn: jax.jit(jax.grad(loss(fn), (0, 1)))(*args)
    assert_close(gradient(tl.rewrite_loops(fn)), gradient(fn))


def test_a_linear_scan_can_be_transposed():
    fn = lambda xs: lax.scan(lambda c, x: (0.5 * c + x, c), xs[0], xs)[1]
    xs = jnp.arange(4.0)
    assert_close(*(jax.linear_transpose(f, xs)(xs) for f in (tl.rewrite_loops(fn), fn)))


def test_types_survive():
    def fn(key, x):
        step = lambda c: (c[0] + 1, jax.random.split(c[1])[0], c[2] * 2, c[3])
        carry = lax.while_loop(lambda c: c[0] < 3, step, (0, key, x, 1.5))
        return carry, lax.scan(lambda c, _: (c + 1.0, 2.0), 0.0, length=2), lax.map(abs, x[:0])

    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))
    key, x = jax.random.key(0), jnp.ones(4, jnp.bfloat16)
    got, expected = tl.rewrite_loops(fn)(key, x), jax.jit(fn)(key, x)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a == b).all(), got, expected)))
    with jax.set_mesh(mesh):
        double = lambda x: lax.while_loop(lambda x: x.sum() < 20, lambda x: 2 * x, x)
        sharded = jax.device_put(jnp.ones(4), jax.P("i"))
        assert jax.typeof(tl.rewrite_loops(double)(sharded)) == jax.typeof(sharded)
        assert_close(tl.rewrite_loops(jax.vmap(double))(sharded), 32 * sharded)


def test_names_survive():
    def fn(x):
        def body(x):
            with jax.named_scope("inner"):
                return jnp.sin(x) + x

        with jax.named_scope("outer"):
            return lax.while_loop(lambda x: x < 3, body, x)

    text = jax.jit(tl.rewrite_loops(fn)).lower(1.0).compile().as_text()
    assert re.search(r'op_name="[^"]*outer[^"]*inner[^"]*sin', text)
    assert tl.rewrite_loops(fn).__name__ == "fn"


def test_effects_keep_their_order():
    seen = []
    say = lambda name, x: jax.debug.callback(lambda x: seen.append((name, int(x))), x, ordered=True)

    def fn(n):
        say("before", n)
        test = lambda i: (say("cond", i), i < n)[1]
        i = lax.while_loop(test, lambda i: (say("body", i), i + 1)[1], 0)
        lax.scan(lambda c, x: (c, say("scan", x)), None, jnp.arange(2), reverse=True)
        say("after", i)

    records = []
    for f in jax.jit(fn), tl.rewrite_loops(fn):
        f(jnp.array(2))
        jax.effects_barrier()
        records.append(seen.copy())
        seen.clear()
    assert records[0] == records[1] and len(records[0]) == 9


def test_a_loop_that_writes_to_a_ref_stays():
    def fn(a):
        total = jax.new_ref(jnp.zeros(()))

        def body(i, _):
            total[...] += sqrt(a)

        lax.fori_loop(0, 3, body, None)
        return total[...]

    a = jnp.array(4.0)
    assert_close(jax.value_and_grad(tl.rewrite_loops(fn))(a), (6.0, 0.75))
    report = tl.explain(tl.rewrite_loops(fn), a)
    assert re.search(r"lax.scan at test_rewrite.py:\d+\n  not rewritten: it writes to a", report)
    assert f"lax.while_loop at {SQRT_LINE}" in report


def test_only_chooses_by_the_place_that_explain_prints():
    def fn(a):
        return sqrt(a) + jax.scipy.sparse.linalg.cg(lambda x: a * x, a)[0]

    places, a = [], jnp.array(4.0)
    chosen = tl.rewrite_loops(fn, only=lambda place: places.append(place) or place == SQRT_LINE)
    report = tl.explain(jax.jit(jax.grad(chosen)), a)
    (other,) = set(places) - {SQRT_LINE}
    assert re.fullmatch(r"jax/_src/scipy/sparse/linalg.py:\d+", other)
    assert f"lax.while_loop at {other}\n  not rewritten: `only` rejects it." in report
    assert re.search(f"lax.while_loop at {SQRT_LINE}.*\n  rewritten: ", report)
    assert count_loops(tl.rewrite_loops(sqrt, only=lambda _: False), a) == (0, 1)


def test_reaching_max_steps_raises():
    count = lambda n: lax.while_loop(lambda i: i < n, lambda i: i + 1, 0)
    limited = tl.rewrite_loops(count, max_steps=5)
    assert limited(jnp.array(5)) == 5
    with pytest.raises(Exception, match=r"at test_rewrite.py:\d+ reached `max_steps=5`"):
        jax.block_until_ready(limited(jnp.array(6)))
    direct = tl.rewrite_loops(sqrt, max_steps=10, adjoint=DIRECT)
    assert_close(jax.grad(direct)(4.0), 0.25)


def test_other_arguments_and_results_pass_through():
    class Model(eqx.Module):
        a: jax.Array

        @tl.rewrite_loops(batch_size=2)
        def __call__(self, times, *, name, fn=jnp.negative):
            return {"value": fn(sqrt(self.a)) * len(range(times)), "name": name, "times": times}

    model = Model(jnp.array(4.0))
    result = model(3, name="x")
    assert_close(result.pop("value"), -6.0)
    assert result == {"name": "x", "times": 3}
    assert_close(eqx.filter_grad(lambda m: m(3, name="x")["value"])(model).a, -0.75)
    with jax.disable_jit():
        assert_close(jax.grad(tl.rewrite_loops(sqrt))(4.0), 0.25)


def test_calling_again_compiles_nothing():
    fn, a, b = tl.rewrite_loops(sqrt), jnp.array(4.0), jnp.array(9.0)
    for call in fn, jax.grad(fn), lambda a: tl.rewrite_loops(sqrt)(a):
        call(a)
        with compilations() as compiled:
            call(b)
        assert not compiled


def test_a_function_that_is_called_many_times_is_rewritten_once(monkeypatch):
    calls, run_while = [], rewrite.run_while
    monkeypatch.setattr(rewrite, "run_while", lambda *xs: calls.append(1) or run_while(*xs))
    fn = jax.jit(lambda a: sqrt(a))
    for _ in range(20):
        fn = jax.jit(functools.partial(lambda inner, a: inner(inner(a)), fn))
    jax.eval_shape(tl.rewrite_loops(fn), jnp.array(4.0))
    assert len(calls) == 1


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"fn": 3}, TypeError, "`fn`"),
        ({"only": "solver.py"}, TypeError, "`only`"),
        ({"max_steps": -1}, ValueError, "`max_steps`"),
        ({"batch_size": 0}, ValueError, "`batch_size`"),
        ({"adjoint": tl.ImplicitAdjoint()}, TypeError, "`adjoint`"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        tl.rewrite_loops(**{"fn": sqrt, **options})


def shrink(x, c, w, while_loop=lax.while_loop):
    """The body is undefined below 1, where the loop ends, and for a negative `c`."""
    return while_loop(lambda x: x > 1, lambda x: w * jnp.sqrt(x - 1) * jnp.sqrt(c), x)


@pytest.mark.heavy
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_a_batched_loop_has_a_gradient_without_nan(shape):
    x, c, w = jnp.array([0.5, 900, 1.5, 30]), jnp.array([-1, 1.1, 0.9, 1.2]), jnp.array(0.9)
    batched = shrink
    for _ in shape:
        batched = jax.vmap(batched, (0, 0, None))
    total = tl.rewrite_loops(lambda x, c, w: batched(x.reshape(shape), c.reshape(shape), w).sum())
    expected = lambda x, c, w: sum(shrink(*lane, w, python_loop) for lane in zip(x, c))
    got, expected = (jax.value_and_grad(f, (0, 1, 2))(x, c, w) for f in (total, expected))
    assert_close(got, expected)


@pytest.mark.parametrize(
    "route",
    [
        lambda c, i: c[i % 2],
        lambda c, _: lax.fori_loop(0, 2, lambda _, y: y * c[0] * c[1] * c[1], 1.0) * c[0],
        lambda c, _: jax.checkpoint(lambda c: jnp.stack([c, c]).mean())(c),
        lambda c, _: jnp.linalg.solve(jnp.diag(c), jnp.ones(2))[0],
    ],
)
@pytest.mark.heavy
@pytest.mark.slow_after(1)
def test_a_lane_that_takes_no_step_has_no_derivative_in_its_constants(route):
    def lane(x, c):
        step = lambda s: (s[0] * jnp.sqrt(route(c, s[1])) / 4, s[1] + 1)
        return lax.while_loop(lambda s: s[0] > 1, step, (x, 0))[0]

    total = lambda c: jax.vmap(lane)(jnp.array([5.0, 0.5, 9.0]), c).sum()
    c = jnp.array([[1.1, 1.2], [-1, -1], [0.9, 1.3]])
    assert_close(jax.grad(tl.rewrite_loops(total))(c), jax.jacfwd(total)(c))


def test_a_lane_that_takes_no_step_starts_no_endless_loop():
    def lane(x, size):
        inner = lambda x: lax.while_loop(lambda y: y > 1, lambda y: y - size, x)
        return lax.while_loop(lambda x: x > 1, inner, x)

    args = jnp.array([5.0, 0.5]), jnp.array([1.0, 0.0])
    assert_close(tl.rewrite_loops(jax.vmap(lane), max_steps=9)(*args), jax.vmap(lane)(*args))


@pytest.mark.parametrize("mean", [lax.pmean, lambda x, axis: lax.all_gather(x, axis).mean()])
@pytest.mark.heavy
def test_a_batched_loop_whose_lanes_mix_keeps_its_values(mean):
    def lane(x):
        return lax.while_loop(lambda x: x < 10, lambda x: x + 0.3 * mean(x, "i"), x)

    x = jnp.array([1.0, 8.0, 12.0])
    batched = jax.vmap(lane, axis_name="i")
    for fn in tl.rewrite_loops(batched), jax.vmap(tl.rewrite_loops(lane), axis_name="i"):
        assert_close(fn(x), batched(x))
        assert_close(jax.jacrev(fn)(x), jax.jacfwd(batched)(x))
