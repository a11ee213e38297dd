"""A body's own derivative rules, which need not be linear or map zero to zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import treeloops as tl

from ..helpers import (
    DEFAULT,
    DIRECT,
    assert_close,
    each_lane,
    loop,
    python_loop,
    repeat,
    scratch_bytes,
    slow,
    tight,
)


def identity_with(rule):
    op = jax.custom_vjp(lambda x: x)
    op.defvjp(lambda x: (x, x), lambda x, g: (rule(x, g),))
    return op


affine = identity_with(lambda x, g: g + 0.1 * x)
normalising = identity_with(lambda x, g: g + g / jnp.abs(g))
squashing = identity_with(lambda x, g: jnp.tanh(g * x))
STEPS = jnp.array([1, 3, 0])


def test_a_finished_lane_sends_nothing_to_its_closure():
    lane = lambda a, n: repeat(loop(max_steps=1000), n, lambda x: affine(x * a) + 3, 1.0)
    slopes = jax.grad(lambda a: jax.vmap(lane)(a, STEPS).sum())(jnp.full(3, 2.0))
    assert_close(slopes, jnp.array([1.2, 104.4, 0]))


@jax.custom_jvp
def solved_by_a_rule(x):
    return x


@solved_by_a_rule.defjvp
def _(primals, tangents):
    # Linear, but NaN at zero, like a conjugate gradient method with a fixed number of steps.
    solve = lambda _, b: b * (b * b) / (b * b)
    return primals[0], lax.custom_linear_solve(lambda v: v, tangents[0], solve, solve)


# Each maps (loop, x, a) to x.
BODIES = {
    "affine": lambda run, x, a: affine(x * a),
    "normalising": lambda run, x, a: normalising(x * a),
    "on the closure alone": lambda run, x, a: x * affine(a),
    "in scan": lambda run, x, a: lax.scan(lambda y, _: (affine(y * a), None), x, length=2)[0],
    "in cond": lambda run, x, a: lax.cond(a > 0, lambda: normalising(x * a), lambda: x),
    "in checkpoint": lambda run, x, a: jax.checkpoint(affine)(x * a),
    "in a loop": lambda run, x, a: repeat(run, 2, lambda y: affine(y * a), x),
    "in another rule": lambda run, x, a: solved_by_a_rule(x * a),
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.slow_after(3)
def test_a_finished_lane_sends_nothing_to_what_all_share(name):
    def total(over, run, x, a):
        lane = lambda x, n: repeat(run, n, lambda x: jnp.sin(BODIES[name](run, x, a)), x)
        return sum(over(lane, x, STEPS))

    x, vmap = jnp.array([0.3, 0.5, 0.7]), lambda fn, *args: jax.vmap(fn)(*args)
    ours = jax.jit(jax.grad(lambda *args: total(vmap, loop(tight()), *args), (0, 1)))
    assert_close(ours(x, 0.9), jax.grad(total, (2, 3))(each_lane, python_loop, x, 0.9))


def test_a_finished_lane_sends_nothing_to_xs_or_a_buffer():
    def step(c, row):
        i, x, buf = c
        return (i + 1, jnp.sin(affine(x * row * buf[-1])), buf.append(x)), None

    def ours(n, xs):
        init = 0, 1.0, tl.Buffer.empty(0.0, 5).append(xs[0])
        return tl.scan_while(lambda c: c[0] < n, step, init, xs, adjoint=tight())[0][1]

    def alone(n, xs):
        x, last = 1.0, xs[0]
        for row in xs[:n]:
            x, last = jnp.sin(affine(x * row * last)), x
        return x

    xs = jnp.linspace(1, 2, 4)
    got = jax.jit(jax.grad(lambda xs: jax.vmap(ours, (0, None))(STEPS, xs).sum()))(xs)
    assert_close(got, jax.grad(lambda xs: sum(alone(int(n), xs) for n in STEPS))(xs))


@pytest.mark.parametrize("order", ["grad of grad of vmap", "grad of vmap of grad"])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_second_order_where_the_cotangent_of_a_finished_lane_is_zero(order):
    def step(a, x):
        y = normalising(x * a)
        return jnp.sin(y), y

    def ours(a, n):
        f = lambda c, _: (lambda x, y: ((c[0] + 1, x), y))(*step(a, c[1]))
        return tl.scan_while(lambda c: c[0] < n, f, (0, a), length=4, adjoint=tight())[1].data.sum()

    def alone(a, n):
        x, total = a, 0.0 * a
        for _ in range(n):
            x, y = step(a, x)
            total += y
        return total

    over = lambda fn: lambda a: jax.vmap(fn, (None, 0))(a, STEPS).sum()
    first = jax.grad(over(ours)) if order == "grad of grad of vmap" else over(jax.grad(ours))
    expected = jax.grad(jax.grad(lambda a: sum(alone(a, int(n)) for n in STEPS)))(0.8)
    assert_close(jax.jit(jax.grad(first))(0.8), expected)


@pytest.mark.parametrize("kind", ["vmap", "check_vma", slow("no check_vma")])
def test_a_finished_member_in_lockstep_sends_back_only_what_it_sent_out(kind):
    steps, x = jnp.array([1, 0, 3, 2]), jnp.array([0.1, 0.2, 0.3, 0.4])

    def member(n, x, a):
        return repeat(loop(tight()), n, lambda x: affine(jnp.sin(a * lax.psum(x, "i")) + x), x)

    def together(x, a):
        xs = list(x)
        for k in range(3):
            total = sum(xs)
            xs = [affine(jnp.sin(a * total) + x) if k < n else x for x, n in zip(xs, steps)]
        return sum(xs)

    members = jax.vmap(member, (0, 0, None), axis_name="i")
    if kind != "vmap":
        members = jax.shard_map(
            lambda n, x, a: member(n[0], x[0], a)[None],
            mesh=jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Auto,)),
            in_specs=(P("i"), P("i"), P()),
            out_specs=P("i"),
            check_vma=kind == "check_vma",
        )
    got = jax.jit(jax.grad(lambda x, a: members(steps, x, a).sum(), (0, 1)))(x, 0.7)
    assert_close(got, jax.grad(together, (0, 1))(x, 0.7))


@pytest.mark.parametrize(
    "call",
    [jax.checkpoint, lambda f: lambda a, x: lax.scan(lambda x, _: (f(a, x), None), x, length=1)[0]],
    ids=["checkpoint", "scan"],
)
def test_a_finished_device_sends_nothing_to_a_replicated_weight(call):
    steps, x = jnp.array([1, 0, 3, 2]), jnp.array([0.1, 0.2, 0.3, 0.4])
    body = lambda a, x: normalising(affine(a * x))
    device = lambda n, x, a: repeat(loop(), n[0], lambda x: call(body)(a, x), x)
    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    ours = jax.shard_map(device, mesh=mesh, in_specs=(P("i"), P("i"), P()), out_specs=P("i"))
    alone = lambda a: sum(repeat(python_loop, n, lambda x: body(a, x), y) for n, y in zip(steps, x))
    assert_close(jax.jit(jax.grad(lambda a: ours(steps, x, a).sum()))(0.7), jax.grad(alone)(0.7))


def test_a_collective_with_no_derivative_unmasks_nothing():
    def lane(a, n):
        step = lambda c: (lambda y: (y, lax.pmax(lax.stop_gradient(y), "i")))(affine(c[0] * a) + 3)
        return repeat(loop(), n, step, (1.0, a))[0]

    slopes = jax.grad(lambda a: jax.vmap(lane, axis_name="i")(a, STEPS).sum())(jnp.full(3, 2.0))
    assert_close(slopes, jnp.array([1.2, 104.4, 0]))


def test_a_rule_on_a_replicated_weight_runs_at_each_step():
    def device(x, a):
        return repeat(loop(), 3, lambda x: jnp.sin(x * affine(a)), x)

    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    ours = jax.shard_map(device, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
    x = jnp.linspace(0.1, 0.4, 4)
    whole = lambda a: repeat(python_loop, 3, lambda x: jnp.sin(x * affine(a)), x).sum()
    assert_close(jax.jit(jax.grad(lambda a: ours(x, a).sum()))(0.7), jax.grad(whole)(0.7))


def test_the_last_chunk_of_a_window_map_sends_nothing_extra():
    total = lambda x: tl.sliding_window_map(
        lambda w: affine(w.sum()), x, window=1, batch_size=2
    ).sum()
    assert_close(jax.grad(total)(jnp.arange(3.0)), jnp.array([1.0, 1.1, 1.2]))


def test_only_a_derivative_pays_for_masks():
    layer = jax.custom_vjp(lambda w, x: x @ w)
    layer.defvjp(lambda w, x: (layer(w, x), w), lambda w, g: (None, w @ g))
    w, x, steps = jnp.ones((512, 512)), jnp.ones((32, 512)), jnp.arange(32)
    lane = lambda w, x, n: repeat(loop(tight()), n, lambda x: jax.nn.relu(layer(w, x)), x).sum()
    for fn in (lane, jax.grad(lane, 1)):
        assert scratch_bytes(jax.vmap(fn, (None, 0, 0)), w, x, steps) < 4 * w.nbytes


def test_a_harmless_rule_is_not_masked():
    lane = lambda w, x, n: repeat(loop(tight()), n, lambda x: x @ jax.nn.softplus(w), x).sum()
    total = lambda *args: jax.vmap(lane, (None, 0, 0))(*args).sum()
    w = jnp.ones((512, 512))
    assert scratch_bytes(jax.grad(total), w, w[:32], jnp.arange(32)) < 12 * w.nbytes


@pytest.mark.parametrize("adjoint", [tight(), DEFAULT, DIRECT], ids=["tight", "default", "direct"])
@pytest.mark.slow_after(1)
def test_reverse_over_reverse_of_a_rule_that_is_not_linear(adjoint):
    run = lambda while_loop, a: repeat(while_loop, 5, lambda x: a * jnp.sin(squashing(x)) + x, a)
    second = lambda while_loop: jax.jit(jax.grad(jax.grad(lambda a: run(while_loop, a))))(0.7)
    assert_close(second(loop(adjoint)), second(python_loop))


def test_that_needs_a_bound_and_a_linear_rule_does_not():
    second = lambda op: jax.grad(jax.grad(lambda a: repeat(loop(max_steps=None), 2, op, a) ** 2))
    with pytest.raises(ValueError, match="not linear in its cotangent.*`max_steps`"):
        second(squashing)(0.7)
    assert second(identity_with(lambda x, g: 3 * g))(0.7) == 18


def test_a_derivative_that_depends_on_no_other():
    inject = jax.custom_vjp(lambda x, y: x)
    inject.defvjp(lambda x, y: (x, y), lambda y, g: (g, y))
    unit = jax.custom_jvp(lambda x: x)
    unit.defjvp(lambda primals, _: (primals[0], np.float64(1)))

    def run(while_loop, op, a):
        return repeat(while_loop, 3, lambda c: (op(c), 2 * c[1]), (1.0, a))[0]

    for mode, op in [(jax.grad, lambda c: inject(*c)), (jax.jacfwd, lambda c: c[0] + unit(c[1]))]:
        expected = mode(lambda a: run(python_loop, op, a))(0.5)
        assert expected != 0 and mode(lambda a: run(loop(), op, a))(0.5) == expected
