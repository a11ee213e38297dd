"""`TruncatedAdjoint` is a Python loop with `stop_gradient` on all but its last steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import treeloops as tl

from ..fuzz.check import check
from ..fuzz.programs import Program
from ..helpers import Counter, assert_close, each_lane, loop, repeat, rotate, scratch_bytes, widths

LAST, MOST = 3, 9
ADJOINT = tl.TruncatedAdjoint(LAST)
X, XS = np.array([0.3, 0.8]), np.linspace(0.1, 0.9, MOST)


def step(a, carry, row):
    x, gain, rows = carry
    x = gain * rotate(x, a * row + 0.1 * rows[rows.length // 2])
    return (x, gain, rows.append(x[0])), x[1] * row


def start(a, x):
    return x, 1 + 0.1 * a, tl.Buffer.empty(0.0, MOST + 1).append(a * x[0])


def score(carry, ys):
    return carry[0][0] + carry[1] + jnp.sum(carry[2].data ** 2) + jnp.sum(ys)


def in_python(a, x, xs, steps, reverse=False, collects=True):
    carry, ys = start(a, x), []
    for i in range(steps):
        results = step(a, carry, xs[steps - 1 - i if reverse else i])
        carry, y = lax.stop_gradient(results) if i < steps - LAST else results
        ys.append(y * float(collects))
    return score(carry, jnp.array(ys))


def ours(kind, a, x, xs, steps):
    f, init, xs = lambda carry, row: step(a, carry, row), start(a, x), jnp.asarray(xs)
    going, alone = lambda c: c[2].length <= steps, lambda c: f(c, xs[c[2].length - 1])[0]
    if kind in ("while", "unbounded"):
        return score(loop(ADJOINT, MOST if kind == "while" else None)(going, alone, init), 0.0)
    if kind == "fori":
        return score(
            tl.fori_loop(0, steps, lambda i, c: f(c, xs[i])[0], init, adjoint=ADJOINT), 0.0
        )
    if kind == "scan_while":
        carry, ys = tl.scan_while(going, f, init, xs, adjoint=ADJOINT)
        return score(carry, ys.data)
    rows = tl.Buffer.from_arrays(xs, steps) if "buffer" in kind else xs[:steps]
    carry, ys = tl.scan(f, init, rows, reverse="back" in kind, adjoint=ADJOINT)
    return score(carry, ys.data if "buffer" in kind else ys)


def oracle(kind, *args):
    return in_python(*args, "back" in kind, kind not in ("while", "unbounded", "fori"))


def sum_of(fn):
    return lambda *args: sum(jnp.sum(x) for x in jax.tree.leaves(fn(*args)))


MODES = {
    "grad": lambda f: jax.value_and_grad(f, (0, 1, 2)),
    "jvp": lambda f: jax.jacfwd(f, (0, 1)),
    "hessian": lambda f: jax.hessian(f, (0, 1)),
    "grad of grad": lambda f: jax.grad(sum_of(jax.grad(f, (0, 1))), (0, 1)),
}
KINDS = ["scan_while", "unbounded", "while", "fori", "buffer", "buffer back"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.slow_after(2)
@pytest.mark.heavy
def test_a_loop_that_stops_early(mode, kind):
    run = jax.jit(mode(lambda *args: ours(kind, *args)))
    for steps in (0, 2, LAST, LAST + 1, 2 * LAST, 2 * LAST + 1, MOST):
        expected = mode(lambda *args: oracle(kind, *args, steps))(0.7, X, XS)
        assert_close(run(0.7, X, XS, np.int32(steps)), expected)


@pytest.mark.parametrize("kind", ["scan", "scan back", "fori"])
@pytest.mark.parametrize("steps", [7, LAST])
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.slow_after(2)
def test_a_fixed_number_of_steps(mode, steps, kind):
    got, expected = (mode(lambda *args: f(kind, *args, steps))(0.7, X, XS) for f in (ours, oracle))
    assert_close(got, expected)


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("copies", [1, 4])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_each_lane_keeps_its_own_last_steps(kind, copies):
    steps = np.int32([0, 2, 4, 9, 6])
    expected = each_lane(lambda n: jax.grad(oracle, (1, 2))(kind, 0.7, X, XS, n), steps)
    steps, expected = jax.tree.map(lambda x: jnp.concatenate([x] * copies), (steps, expected))
    lane = lambda a, x, n: ours(kind, a, x, XS, n)
    with widths(3, 9, 0, 1):
        inside = jax.jit(jax.vmap(jax.grad(lane, (0, 1)), (None, None, 0)))(0.7, X, steps)
        outside = jax.jit(jax.grad(sum_of(jax.vmap(lane, (None, None, 0))), (0, 1)))(0.7, X, steps)
    assert_close((inside, outside), (expected, jax.tree.map(lambda x: x.sum(axis=0), expected)))


def test_a_shared_leaf_is_cut_lane_by_lane():
    lane = lambda a, n: tl.fori_loop(0, n, lambda _, c: c, a, adjoint=ADJOINT) / jnp.ones(2)
    batch = jax.jit(jax.vmap(lane, (None, 0)))
    assert jax.grad(sum_of(batch))(jnp.ones(2), jnp.array([1, 3, 4])).tolist() == [2, 2]


def test_a_leaf_that_is_also_closed_over_is_cut_only_in_the_carry():
    def run(a, n):
        return tl.fori_loop(
            0, n, lambda _, c: (c[0] + a + 10 * c[1], c[1]), (0.0, a), adjoint=ADJOINT
        )[0]

    assert [jax.grad(run)(1.0, jnp.int32(n)) for n in (2, 3, 4)] == [22, 33, 3]


@pytest.mark.parametrize("steps", [40, 403])
@pytest.mark.parametrize("fixed", [True, False])
def test_only_the_last_steps_are_taken_again(steps, fixed):
    counter = Counter()
    body, upper = lambda _, x: jnp.sin(counter(x)), steps if fixed else jnp.int32(steps)
    run = lambda x: tl.fori_loop(0, upper, body, x, adjoint=tl.TruncatedAdjoint(5))
    jax.block_until_ready(jax.jit(run)(1.0))
    assert counter.count == steps
    jax.block_until_ready(jax.jit(jax.value_and_grad(run))(1.0))
    assert counter.count - 2 * steps <= (0 if fixed else 2 * 5)


def test_memory_does_not_follow_the_limit():
    x = jnp.ones(2**18)
    run = lambda most: lambda x, n: repeat(loop(ADJOINT, most), n, jnp.sin, x).sum()
    sizes = [scratch_bytes(jax.grad(run(most)), x, 50) for most in (100, 10**6)]
    assert sizes[0] == sizes[1] < 12 * x.nbytes


def test_prints_fire_once_and_errors_still_raise():
    seen = []

    def run(x, n):
        body = lambda i, c: (jax.debug.callback(seen.append, i), (2 * c[0], c[1].append(c[0])))[1]
        return tl.fori_loop(0, n, body, (x, tl.Buffer.empty(x, 8)), adjoint=ADJOINT)[0]

    assert jax.jit(jax.value_and_grad(run))(1.0, 8) == (256, 0)
    jax.effects_barrier()
    assert sorted(map(int, seen)) == list(range(8))
    with pytest.raises(Exception, match="overflowed"):
        jax.block_until_ready(jax.jit(jax.value_and_grad(run))(1.0, 9))


@pytest.mark.heavy
def test_it_holds_with_jit_disabled():
    with jax.disable_jit():
        got = jax.grad(lambda a: ours("fori", a, X, XS, jnp.int32(5)))(0.7)
    assert_close(got, jax.grad(lambda a: oracle("fori", a, X, XS, 5))(0.7))


def test_lanes_in_lockstep_keep_their_own_last_steps():
    steps, x = jnp.array([1, 0, 7, 5]), jnp.array([0.1, 0.2, 0.3, 0.4])
    lane = lambda n, x, a: repeat(loop(ADJOINT), n, lambda x: jnp.sin(x + a * lax.psum(x, "i")), x)

    def together(x, a):
        for k in range(7):
            x = jnp.where(k < steps, jnp.sin(x + a * x.sum()), x)
            x = jnp.where(k < steps - LAST, lax.stop_gradient(x), x)
        return x

    batched = lambda x, a: jax.vmap(lane, (0, 0, None), axis_name="i")(steps, x, a)
    assert_close(*(jax.grad(sum_of(f), (0, 1))(x, 0.3) for f in (batched, together)))


# Each has an infinite slope at its first step, where `x` is zero.
STEEP = {
    "beside the collective": lambda x, a: jnp.sqrt(a * x) + 0.1 * a * lax.psum(x, "i") + 1,
    "after it": lambda x, a: jnp.sqrt(lax.psum(a * x, "i")) + 1,
    "before it": lambda x, a: lax.psum(jnp.sqrt(a * x), "i") + 1,
}


@pytest.mark.parametrize(
    "name, steps, mapping",
    [
        ("beside the collective", [2, 7, 5, 0], "vmap"),
        ("before it", [5, 7, 6, 5], "shard_map"),
        ("beside the collective", [2, 7, 5, 0], "shard_map"),
        ("before it", [5, 7, 6, 5], "vmap"),
        ("after it", [5, 7, 6, 5], "vmap"),
        ("after it", [5, 7, 6, 5], "shard_map"),
    ],
)
@pytest.mark.slow_after(1)
def test_an_infinite_slope_before_the_last_steps_in_lockstep(name, steps, mapping):
    body, steps = STEEP[name], np.int32(steps)
    x = np.where(steps > LAST, 0.0, 0.5)
    lane = lambda n, x, a: repeat(loop(ADJOINT), n, lambda x: body(x, a), x)

    def mapped(x, a):
        if mapping == "vmap":
            return jax.vmap(lane, (0, 0, None), axis_name="i")(steps, x, a).sum()
        mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
        specs = {"in_specs": (jax.P("i"), jax.P("i"), jax.P()), "out_specs": jax.P("i")}
        device = lambda n, x, a: lane(n[0], x[0], a)[None]
        return jax.shard_map(device, mesh=mesh, **specs)(steps, x, a).sum()

    def total(new_x, new_a):
        """A member's earlier steps keep the values that they had at `x` and 0.3."""
        step, old, new = jax.vmap(body, (0, None), axis_name="i"), x, new_x
        for k in range(steps.max()):
            old = np.where(k < steps, step(old, 0.3), old)
            new = np.where(k < steps - LAST, old, np.where(k < steps, step(new, new_a), new))
        return new.sum()

    # The differences are one-sided, since `x` cannot be negative.
    slope = lambda dx, da: (total(x + 1e-7 * dx, 0.3 + 1e-7 * da) - total(x, 0.3)) / 1e-7
    expected = np.array([slope(dx, 0) for dx in np.eye(4)]), slope(0, 1)
    for mode in (jax.grad, jax.jacfwd):
        assert_close(jax.jit(mode(mapped, (0, 1)))(x, 0.3), expected, 1e-5)


def test_a_member_sends_no_derivative_of_a_carry_that_was_cut():
    """The first member's carry is zero after one step, while the second is in its last steps."""
    steps, x = jnp.array([7, 3]), jnp.array([1.0, 5.0])
    body = lambda c: (jnp.abs(c[0] - 1), c[1] + lax.psum(jnp.sqrt(c[0]), "i"))
    lane = lambda n, x: repeat(loop(ADJOINT), n, body, (x, 0 * x))[1]
    second = lambda shift: jax.vmap(lane, axis_name="i")(steps, x + shift * jnp.array([1, 0.0]))[1]
    assert_close(jax.jacfwd(second)(0.0), 0.5)


@pytest.mark.heavy
def test_devices_keep_their_own_last_steps():
    mesh, steps = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,)), np.int32([0, 2, 4, 9])
    device = lambda a, n: ours("scan_while", a, X, XS, n[0])[None]
    run = jax.shard_map(device, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
    expected = jax.grad(lambda a: sum(oracle("scan_while", a, X, XS, n) for n in steps))(0.7)
    assert_close(jax.jit(jax.grad(sum_of(run)))(0.7, steps), expected)


@pytest.mark.heavy
def test_a_fixed_point_through_its_last_iterations():
    solver = tl.Anderson(1e-12, 1e-12, history_length=0)
    solve = lambda a: tl.fixed_point(lambda y, a: y / 2 + a, solver, 0.0, a, adjoint=ADJOINT).value
    # The last evaluation only confirms the point, so two steps of the series remain.
    assert_close(jax.grad(solve)(1.0), 1 + 1 / 2)


@pytest.mark.heavy
def test_explain_tells_of_it():
    report = tl.explain(jax.grad(lambda a: ours("while", a, X, XS, jnp.int32(5))), 0.7)
    assert report.startswith("This function has 1 loop.")
    assert report.count("\nbounded_while_loop at") == 1
    assert "only through the last 3 steps" in report


@pytest.mark.parametrize("steps, error", [(0, ValueError), (2.0, TypeError), (None, TypeError)])
def test_bad_steps(steps, error):
    with pytest.raises(error, match="`steps` must be"):
        tl.TruncatedAdjoint(steps)


def test_bad_body():
    body = lambda x: x + io_callback(lambda: np.float64(1), jax.typeof(x))
    with pytest.raises(ValueError, match="io_callback"):
        loop(ADJOINT)(lambda x: x < 9, body, jnp.float64(0))


@pytest.mark.slow
def test_two_traces_with_different_constants_share_their_logs():
    body = [("read other",), ("nested", "scan_while", "reversible", [("ring twice",)])]
    check(Program("scan_while", "truncated", [*body, ("read old",)], [("grad",), ("grad",)], 3))
