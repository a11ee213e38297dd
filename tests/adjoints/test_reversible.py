"""`ReversibleAdjoint` gives the true derivative, or raises."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import treeloops as tl
from treeloops._memory.schedule import UniformSchedule

from ..helpers import DIRECT, Counter, assert_close, each_lane, scratch_bytes, widths

MOST = 9
X, XS = np.array([0.3, 0.8]), np.linspace(0.1, 0.9, MOST)


def kick(a, q, row, rows):
    return 0.3 * jnp.sin(a * q[::-1] + row + rows[rows.length // 2])


def step(a, carry, row):
    q, p, rows = carry
    p = p - kick(a, q, row, rows)
    return (q + 0.3 * p, p, rows.append(q[0])), p[1] * row


def undo(a, carry, row):
    q, p, rows = carry
    q, rows = q - 0.3 * p, rows.pop()[0]
    return q, p + kick(a, q, row, rows), rows


def start(a, x):
    return x, a * x[::-1], tl.Buffer.empty(0.0, MOST + 1).append(a * x[0])


def score(carry, ys):
    return carry[0][0] * carry[1][1] + jnp.sum(carry[2].data ** 2) + jnp.sum(ys)


def oracle(kind, a, x, xs, steps):
    carry, ys = start(a, x), []
    for i in range(steps):
        carry, y = step(a, carry, xs[steps - 1 - i if "back" in kind else i])
        ys.append(y * float(kind not in ("while", "fori")))
    return score(carry, jnp.array(ys))


def ours(kind, a, x, xs, steps, checkpoints=1):
    init, xs = start(a, x), jnp.asarray(xs)
    f, inverse = eqx.Partial(step, a), eqx.Partial(undo, a)
    adjoint = lambda inverse: {"adjoint": tl.ReversibleAdjoint(inverse, checkpoints=checkpoints)}
    going = lambda c: c[2].length <= steps
    if kind == "while":
        body, back = (
            lambda c: f(c, xs[c[2].length - 1])[0],
            lambda c: inverse(c, xs[c[2].length - 2]),
        )
        return score(tl.bounded_while_loop(going, body, init, max_steps=None, **adjoint(back)), 0.0)
    if kind == "fori":
        body, back = lambda i, c: f(c, xs[i - 2])[0], lambda i, c: inverse(c, xs[i - 2])
        return score(tl.fori_loop(2, steps + 2, body, init, **adjoint(back)), 0.0)
    if kind == "scan_while":
        carry, ys = tl.scan_while(going, f, init, xs, **adjoint(inverse))
        return score(carry, ys.data)
    rows = tl.Buffer.from_arrays(xs, steps) if "buffer" in kind else xs[:steps]
    carry, ys = tl.scan(f, init, rows, reverse="back" in kind, **adjoint(inverse))
    return score(carry, ys.data if "buffer" in kind else ys)


def sum_of(fn):
    return lambda *args: sum(jnp.sum(x) for x in jax.tree.leaves(fn(*args)))


MODES = {
    "grad": lambda f: jax.value_and_grad(f, (0, 1, 2)),
    "hessian": lambda f: jax.hessian(f, (0, 1)),
    "grad of grad": lambda f: jax.grad(sum_of(jax.grad(f, (0, 1))), (0, 1)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f), (0, 1)),
    "jvp": lambda f: jax.jacfwd(f, (0, 1)),
}


@pytest.mark.parametrize(
    "kind, checkpoints",
    [("scan_while", 3), ("while", 1), ("fori", 20), ("buffer", 2), ("buffer back", 4)],
)
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.slow_after(2)
@pytest.mark.heavy
def test_a_loop_that_stops_early(mode, kind, checkpoints):
    run = jax.jit(mode(lambda *args: ours(kind, *args, checkpoints)))
    for steps in (0, 1, 4, MOST):
        expected = mode(lambda *args: oracle(kind, *args, steps))(0.7, X, XS)
        assert_close(run(0.7, X, XS, np.int32(steps)), expected)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("kind", ["scan back", "scan", "fori"])
@pytest.mark.parametrize("checkpoints", [3, 1, 20])
@pytest.mark.slow_after(2)
@pytest.mark.heavy
def test_a_fixed_number_of_steps(kind, checkpoints, platform):
    with tl.tuned_for(platform):
        run = MODES["grad"](lambda *args: ours(kind, *args, 8, checkpoints))
        assert "`inverse` recovers each state" in tl.explain(run, *map(jnp.asarray, (0.7, X, XS)))
        got = run(0.7, X, XS)
    assert_close(got, MODES["grad"](lambda *args: oracle(kind, *args, 8))(0.7, X, XS))


@pytest.mark.parametrize("kind", ["scan_while", "while"])
@pytest.mark.parametrize("plan", [None, (1, 9), (3, 9, 0, 1), (2, 99)])
@pytest.mark.parametrize("checkpoints", [2, 20])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_uneven_lanes(kind, plan, checkpoints):
    steps = np.int32([0, 2, 4, 9, 6])
    expected = each_lane(lambda n: jax.grad(oracle, (1, 2))(kind, 0.7, X, XS, n), steps)
    steps, expected = jax.tree.map(
        lambda x: jnp.concatenate([x] * (4 if plan else 1)), (steps, expected)
    )
    lane = lambda a, x, n: ours(kind, a, x, XS, n, checkpoints)
    inside = jax.vmap(jax.grad(lane, (0, 1)), (None, None, 0))
    outside = jax.grad(sum_of(jax.vmap(lane, (None, None, 0))), (0, 1))
    with widths(*plan or (1, 1)):
        assert all("`inverse` recovers" in tl.explain(f, 0.7, X, steps) for f in (inside, outside))
        got = jax.jit(inside)(0.7, X, steps), jax.jit(outside)(0.7, X, steps)
    assert_close(got, (expected, jax.tree.map(lambda x: x.sum(axis=0), expected)))


def wave(speed, state, damping=0.0):
    old, u = state
    bend = jnp.roll(u, 1) + jnp.roll(u, -1) - 2 * u
    return u, (2 * u - (1 - damping) * old + speed**2 * bend) / (1 + damping)


def unwave(speed, state, damping=0.0):
    return wave(speed, state[::-1], -damping)[::-1]


def energy(speed, u, steps, adjoint=None, damping=0.0, **options):
    inverse = lambda _, state: unwave(speed, state, damping)
    adjoint = adjoint or tl.ReversibleAdjoint(inverse, **options)
    body = lambda _, state: wave(speed, state, damping)
    return jnp.sum(tl.fori_loop(0, steps, body, (u, u), adjoint=adjoint)[1] ** 2)


U = np.random.default_rng(0).normal(size=200)
SPEED = np.linspace(0.3, 0.7, 200)


@pytest.mark.parametrize("steps", [10, 10**6, "traced", "lanes"])
@pytest.mark.heavy
def test_memory_is_a_few_carries_however_long_the_loop(steps):
    u, run = jnp.ones(2**16), jax.grad(energy, (0, 1))
    if steps == "lanes":
        u, run, more = jnp.ones((3, 2**16)), jax.vmap(run), [jnp.arange(3)]
    elif steps == "traced":
        more = [7]
    else:
        run, more = functools.partial(run, steps=steps), []
    assert scratch_bytes(run, u, u, *more) <= 12 * 2 * u.nbytes


@pytest.mark.heavy
def test_no_step_is_replayed_more_than_once():
    counter = Counter()
    body = lambda _, state: wave(SPEED, (state[0], counter(state[1])))
    adjoint = tl.ReversibleAdjoint(lambda _, state: unwave(SPEED, state))
    run = lambda u: jnp.sum(tl.fori_loop(0, 300, body, (u, u), adjoint=adjoint)[1] ** 2)
    jax.block_until_ready(jax.jit(jax.grad(run))(U))
    assert 600 <= counter.count <= 900


@pytest.mark.parametrize("steps", [1000, jnp.int32(1000)], ids=["fixed", "traced"])
@pytest.mark.heavy
def test_drift_raises_and_more_checkpoints_cure_it(steps):
    gradient = lambda **options: jax.block_until_ready(
        jax.grad(energy)(SPEED, U + 1, steps, damping=0.02, **options)
    )
    with pytest.raises(Exception, match=r"drifted.*off by [\d.e+]+ .*raise `checkpoints` from 1"):
        gradient()
    got, expected = gradient(checkpoints=16), gradient(adjoint=tl.RecursiveCheckpointAdjoint())
    assert_close(got / abs(expected).max(), expected / abs(expected).max(), 1e-8)


WRONG = {
    "the step": lambda _, s: wave(SPEED, s),
    "slightly": lambda _, s: unwave(SPEED * 1.0001, s),
    "nothing": lambda _, s: s,
    "the start": lambda _, s: (jnp.asarray(U), jnp.asarray(U)),
    "NaN": lambda _, s: (s[0] * jnp.nan, s[1]),
}


@pytest.mark.parametrize("inverse", WRONG.values(), ids=WRONG)
@pytest.mark.heavy
def test_a_wrong_inverse_raises(inverse):
    adjoint = tl.ReversibleAdjoint(inverse)
    assert_close(energy(SPEED, U, 20, adjoint), energy(SPEED, U, 20))
    with pytest.raises(Exception, match=r"does not undo the step.*carry\[\d\]` is off by"):
        jax.block_until_ready(jax.grad(energy)(SPEED, U, 20, adjoint))


def test_errors_that_cancel_before_the_checkpoint_raise():
    xs = jnp.array([1.0, 2.0, 6.0])
    adjoint = tl.ReversibleAdjoint(lambda x, _: x - xs.mean())
    run = lambda x: tl.scan(lambda x, a: (x + a, jnp.sin(x)), x, xs, adjoint=adjoint)[1].sum()
    with pytest.raises(Exception, match="does not undo the step"):
        jax.block_until_ready(jax.grad(run)(0.5))


@pytest.mark.heavy
def test_each_lane_and_leaf_is_held_to_its_own_size():
    def run(x, error):
        adjoint = tl.ReversibleAdjoint(lambda c, _: (c[0] / 2, c[1] / 2 + error))
        f = lambda c, _: ((2 * c[0], 2 * c[1]), c[0] * c[1])
        return tl.scan(f, (1e9 * x, x), length=3, adjoint=adjoint)[1].sum()

    slopes = lambda *args: jax.block_until_ready(jax.vmap(jax.grad(run))(*map(jnp.array, args)))
    assert_close(slopes([1e-9, 1e9], [0.0, 0.0]) / jnp.array([1, 1e18]), jnp.array([42.0, 42.0]))
    with pytest.raises(Exception, match=r"carry\[1\]"):
        slopes([1e-9, 1e9], [1e-11, 0.0])


@pytest.mark.heavy
def test_a_pulse_from_rest_is_no_false_alarm():
    source = jnp.zeros(400).at[:20].set(jnp.sin(jnp.linspace(0, 2 * np.pi, 20))).astype("f4")
    hit = lambda u, size: u.at[100].add(size)

    def misfit(speed, adjoint):
        def f(state, size):
            old, u = wave(speed, state)
            return (old, hit(u, size)), u[50]

        return jnp.sum(tl.scan(f, (0 * speed, 0 * speed), source, adjoint=adjoint)[1] ** 2)

    speed = jnp.float32(SPEED)
    inverse = lambda state, size: unwave(speed, (state[0], hit(state[1], -size)))
    got, expected = (
        jax.grad(misfit)(speed, a) for a in (tl.ReversibleAdjoint(inverse), tl.DirectAdjoint())
    )
    assert abs(got - expected).max() < 1e-3 * abs(expected).max()


@pytest.mark.heavy
def test_growth_hides_no_drift():
    def final(a, checkpoints):
        f = lambda c, _: ((c[0] + 0.1 * (c[1] + 0.1 * a * c[0]), c[1] + 0.1 * a * c[0]), None)
        undo = lambda c, _: (q := c[0] - 0.1 * c[1], c[1] - 0.1 * a * q)
        adjoint = tl.ReversibleAdjoint(undo, checkpoints=checkpoints) if checkpoints else DIRECT
        return jnp.log(tl.scan(f, (a, 0 * a), length=200, adjoint=adjoint)[0][0])

    with pytest.raises(Exception, match="drifted"):
        jax.block_until_ready(jax.grad(final)(1.0, 1))
    assert_close(jax.grad(final)(1.0, 4), jax.grad(final)(1.0, 0))


@pytest.mark.heavy
def test_one_entry_that_rises_and_returns_to_zero():
    pushes = jnp.sin(jnp.linspace(0, 2 * np.pi, 40, endpoint=False))

    def total(a, undone):
        f = lambda u, push: (u.at[777].add(a * push), jnp.sum(u**2))
        adjoint = tl.ReversibleAdjoint(lambda u, push: u.at[777].add(-undone * a * push))
        xs = jnp.pad(pushes, 400)
        return tl.scan(f, jnp.zeros(2000), xs, adjoint=adjoint)[1].sum()

    assert_close(jax.grad(total)(1.0, 1.0), 2 * jnp.sum(jnp.cumsum(pushes) ** 2))
    with pytest.raises(Exception, match="does not undo"):
        jax.block_until_ready(jax.grad(total)(1.0, 0.0))


def test_the_inverse_of_a_shared_leaf_may_pass_through_a_mapped_one():
    def run(x):
        f = lambda c, _: ((c[0] + 1, c[1] + c[0]), jnp.sin(c[0] * c[1]))
        undo = lambda c, _: tuple(jnp.stack([c[0] - 1, c[1] - c[0] + 1]))
        return tl.scan(f, (0.0, x), length=3, adjoint=tl.ReversibleAdjoint(undo))[1].sum()

    expected = jnp.cos(X) + 2 * jnp.cos(2 * (X + 1))
    assert_close(jax.vmap(jax.grad(run))(X), expected)
    assert_close(jax.grad(sum_of(jax.vmap(run)))(X), expected)


def test_checkify_does_not_run_the_inverse():
    adjoint = tl.ReversibleAdjoint(lambda _, x: jnp.log(x))
    run = lambda x: tl.fori_loop(0, 2, lambda _, x: jnp.exp(x), x, adjoint=adjoint)
    assert checkify.checkify(run, checkify.nan_checks)(-0.7)[0].get() is None


@pytest.mark.heavy
def test_an_approximate_inverse_is_accepted_within_rtol():
    adjoint = tl.ReversibleAdjoint(WRONG["slightly"], rtol=0.1)
    got, expected = (jax.grad(energy)(SPEED, U, 20, a) for a in (adjoint, None))
    assert 0 < abs(got - expected).max() < 0.1 * abs(expected).max()


@pytest.mark.heavy
def test_integers_have_to_be_exact():
    def run(x, back):
        noise = lambda n: jax.random.normal(jax.random.fold_in(jax.random.key(0), n))
        f = lambda c, _: ((c[0] + 1, c[1] + noise(c[0])), jnp.sin(c[1]) * noise(c[0]))
        adjoint = tl.ReversibleAdjoint(lambda c, _: (c[0] - back, c[1] - noise(c[0] - 1)))
        return tl.scan(f, (10**9, x), length=5, adjoint=adjoint if back else tl.DirectAdjoint())[
            1
        ].sum()

    assert_close(jax.grad(run)(0.5, 1), jax.grad(run)(0.5, 0))
    with pytest.raises(Exception, match="inverse"):
        jax.block_until_ready(jax.grad(run)(0.5, 2))


@pytest.mark.parametrize("size", [1, 2, 5, 8])
def test_checkpoints_stay_evenly_spaced(size):
    spacer, stored, position = UniformSchedule.start(size, jnp.int32(0)), {}, 0
    while position < 500:
        spacer, keep = spacer.offer(jnp.int32(position))
        if keep:
            stored[int(spacer.schedule.top()[1])] = position
        schedule, position = spacer.schedule, int(spacer.next_offer())
        places = schedule.positions[: schedule.depth].tolist()
        assert [stored[slot] for slot in schedule.slots[: schedule.depth].tolist()] == places
        assert places[0] == 0 and (
            size == 1
            or np.diff([*places, position]).max() <= 2 * position / size + 1
            or position < size
        )


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.heavy
def test_a_sharded_carry(kind):
    mesh = jax.make_mesh((4,), ("d",), (getattr(jax.sharding.AxisType, kind),))

    def run(x, adjoint):
        f = lambda c, _: ((c[1], c[0] + jnp.sin(c[1])), None)
        return jnp.sum(tl.scan(f, (x, x), length=9, adjoint=adjoint)[0][1] ** 2)

    adjoint = tl.ReversibleAdjoint(lambda c, _: (c[1] - jnp.sin(c[0]), c[0]), checkpoints=2)
    with jax.set_mesh(mesh):
        got = jax.jit(lambda x: jax.grad(run)(x, adjoint))(jax.device_put(U, jax.P("d")))
    assert got.sharding.shard_shape(U.shape) == (50,)
    assert_close(np.asarray(got), np.asarray(jax.grad(run)(U, tl.DirectAdjoint())))


@pytest.mark.heavy
def test_devices_that_take_different_numbers_of_steps():
    mesh, steps = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,)), np.int32([0, 2, 4, 9])
    device = lambda a, n: ours("scan_while", a, X, XS, n[0], 2)[None]
    run = jax.shard_map(device, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
    expected = jax.grad(lambda a: sum(oracle("scan_while", a, X, XS, n) for n in steps))(0.7)
    assert_close(jax.jit(jax.grad(sum_of(run)))(0.7, steps), expected)


def test_a_second_derivative_says_that_it_falls_back():
    report = tl.explain(jax.hessian(lambda s: energy(s, U, 300)), jnp.float64(0.5))
    assert "`inverse` cannot recover a derivative" in report


def test_it_can_be_pickled():
    adjoint = pickle.loads(pickle.dumps(tl.ReversibleAdjoint(lax.neg, checkpoints=3, rtol=0.5)))
    assert (adjoint.inverse, adjoint.checkpoints, adjoint.rtol) == (lax.neg, 3, 0.5)


@pytest.mark.parametrize(
    "options, error",
    [
        ({"inverse": 3}, TypeError),
        ({"checkpoints": 0}, ValueError),
        ({"checkpoints": 1.5}, TypeError),
        ({"rtol": -1.0}, ValueError),
        ({"rtol": np.nan}, ValueError),
        ({"rtol": "small"}, TypeError),
    ],
)
def test_bad_settings(options, error):
    with pytest.raises(error, match=f"`{next(iter(options))}` must be"):
        tl.ReversibleAdjoint(**{"inverse": jnp.sin} | options)


@pytest.mark.parametrize(
    "inverse, message",
    [
        (lambda _, s: (s, None), "old carry alone"),
        (
            lambda _, s: (s[0], s[1][:5]),
            r"changed `carry\[1\]` from float64\[200\] to float64\[5\]",
        ),
        (lambda _, s: (s[0].astype("f4"), s[1]), r"changed `carry\[0\]` .* to float32"),
    ],
)
def test_bad_inverse(inverse, message):
    with pytest.raises(TypeError, match=f"`inverse` .*{message}"):
        energy(SPEED, U, 3, tl.ReversibleAdjoint(inverse))


def test_bad_use_in_a_solver():
    with pytest.raises(TypeError, match="for loops and scans"):
        tl.minimise(lambda y, _: y**2, tl.LBFGS(), 1.0, adjoint=tl.ReversibleAdjoint(jnp.sin))
