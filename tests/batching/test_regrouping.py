"""A batch pays for the steps that its lanes take, and each lane gets what it would get alone."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from jax import lax

import treeloops as tl

from ..fuzz.check import check
from ..fuzz.programs import Program
from ..helpers import DEFAULT, DIRECT, assert_close, loop, repeat, scratch_bytes, tight, widths

pytestmark = pytest.mark.usefixtures("on_a_cpu")

RNG = np.random.default_rng(0)
STEPS = np.minimum(RNG.lognormal(1.2, 1.1, 19), 30).astype(np.int32)
STEPS[:2] = 0, 30
X, W = RNG.normal(size=(19, 3)), RNG.normal(size=(3, 3))
# A group's width; the lanes left when they part; the steps after that; when a group is refilled.
PLANS = {"alone": (1, 9), "groups": (4, 7, 2, 2), "only groups": (3, 99, 0, 1)}
every_plan = pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)


def step(w, x, earlier):
    return x + 0.1 * jnp.sin(x @ w + earlier)


def ours(w, x, steps, **options):
    def body(carry):
        x, rows = carry
        x = step(w, x, rows.get(rows.length // 2))
        return x, rows.append(x)

    init = x, tl.Buffer.empty(x, 30)
    options = {"max_steps": 300} | options
    x, rows = tl.bounded_while_loop(lambda c: c[1].length < steps, body, init, **options)
    return x.sum() + jnp.sum(rows.data**2)


def stored(w, x, steps):
    """The oracle, which has no loop of ours."""

    def body(carry, i):
        x, rows = carry
        new = step(w, x, rows[i // 2])
        return (jnp.where(i < steps, new, x), rows.at[i].set(jnp.where(i < steps, new, 0))), None

    x, rows = lax.scan(body, (x, jnp.zeros((30, 3))), jnp.arange(30, dtype=jnp.int32))[0]
    return x.sum() + jnp.sum(rows**2)


def lanes(fn):
    return jax.vmap(fn, (None, 0, 0))


def total(fn):
    return lambda *args: jnp.sum(fn(*args))


def rows(fn):
    """A second `vmap`, over the weights and the steps but not the starts."""
    both = lambda w, x, n: (jnp.stack([w, 2 * w]), x, jnp.stack([n, n[::-1] // 2]))
    return lambda *args: jax.vmap(fn, (0, None, 0))(*both(*args))


TRANSFORMS = {
    "grad of vmap": lambda f: jax.value_and_grad(total(lanes(f)), (0, 1)),
    "vmap of grad": lambda f: lanes(jax.value_and_grad(f, (0, 1))),
    "grad of nested": lambda f: jax.grad(total(rows(lanes(f))), (0, 1)),
    "grad between": lambda f: rows(jax.grad(total(lanes(f)), (0, 1))),
    "hessian": lambda f: jax.hessian(total(lanes(f))),
    "grad of grad": lambda f: jax.grad(total(jax.grad(total(lanes(f)))), (0, 1)),
    "jacrev": lambda f: jax.jacrev(lanes(f)),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(lanes(f)))),
}


@pytest.mark.parametrize("adjoint", [tight(), DEFAULT], ids=["scheduled", "default"])
@every_plan
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.slow_after(4)
@pytest.mark.heavy
def test_each_lane_gets_its_own_derivatives(transform, plan, adjoint):
    with widths(*plan):
        got = jax.jit(transform(lambda *a: ours(*a, adjoint=adjoint)))(W, X, STEPS)
    assert_close(got, jax.jit(transform(stored))(W, X, STEPS))


class Work:
    """Counts the lanes' steps, those of finished lanes included."""

    def __init__(self):
        self.count, self.widest = 0, 0

    def _tick(self, x):
        self.count, self.widest = self.count + x.size, max(self.widest, x.size)
        return np.ones_like(x)

    def __call__(self, x):
        one = lax.stop_gradient(x).ravel()[0]
        return x * jax.pure_callback(self._tick, jax.typeof(one), one, vmap_method="broadcast_all")


MANY = np.where(np.arange(64) == 5, 100, 4).astype(np.int32)
STARTS = RNG.normal(size=(64, 64))
BIG = RNG.normal(size=(64, 64)) / 8


def spellings(body, x, n, **options):
    going, counted = lambda c: c[0] < n, lambda c, _: ((c[0] + 1, body(c[1])), c[1][0])
    entries = tl.Buffer.from_arrays(jnp.ones(100), n)
    return {
        "while": lambda: repeat(loop(max_steps=None, **options), n, body, x),
        "fori": lambda: tl.fori_loop(0, n, lambda _, x: body(x), x, **options),
        "scan_while": lambda: tl.scan_while(going, counted, (0, x), length=100, **options)[0][1],
        "buffer": lambda: tl.scan(lambda x, a: (body(a * x), None), x, entries)[0],
    }


@pytest.mark.parametrize("spelling", ["while", "fori", "scan_while", "buffer"])
@pytest.mark.parametrize("transform", [None, *TRANSFORMS][:5])
@pytest.mark.slow_after(6)
def test_work_follows_the_sum_of_the_steps(spelling, transform):
    work = Work()
    lane = lambda w, x, n: spellings(lambda x: jnp.sin(work(x) @ w), x, n)[spelling]().sum()
    jax.block_until_ready(jax.jit(TRANSFORMS.get(transform, lanes)(lane))(BIG, STARTS, MANY))
    nested = transform in ("grad of nested", "grad between")
    useful = MANY.sum() + nested * (MANY // 2).sum()
    # In lockstep, each pass would take 18 times the useful steps.
    assert useful <= work.count <= (4.5 if transform else 1.5) * useful


@pytest.mark.parametrize("spelling", ["while", "fori", "scan_while"])
@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.slow_after(2)
@pytest.mark.heavy
def test_batch_size_is_how_many_lanes_run_at_a_time(spelling, mapped):
    def run(work, **options):
        lane = lambda w, x, n: spellings(lambda x: jnp.sin(work(x) @ w), x, n, **options)[
            spelling
        ]()
        steps, axes = (STEPS[:7], (None, 0, 0)) if mapped else (jnp.int32(5), (None, 0, None))
        return jax.value_and_grad(total(jax.vmap(lane, axes)), (0, 1))(W, X[:7], steps)

    few, every = Work(), Work()
    assert_close(run(few, batch_size=3), run(every))
    assert (few.widest, every.widest) == (3, 7)


@pytest.mark.heavy
def test_batch_size_leaves_what_the_lanes_share_unmapped():
    def run(x, y):
        return tl.fori_loop(0, 3, lambda _, c: (c[0] + c[1], c[1] * y), (x, y), batch_size=2)

    both = lambda y: jax.vmap(run, (0, None), (0, None))(jnp.arange(5.0), y)
    (x, y), (dx, dy) = both(2.0), jax.jacrev(both)(2.0)
    assert x.tolist() == [14, 15, 16, 17, 18] and y == 16 and dx.tolist() == [17] * 5 and dy == 32


@pytest.mark.parametrize(
    "size, error", [(0, ValueError), (-1, ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_bad_batch_size(size, error):
    calls = [*spellings(jnp.sin, jnp.ones(2), 2, batch_size=size).values()][:3]
    calls.append(lambda: tl.minimise(lambda y, _: y**2, tl.LBFGS(), 1.0, batch_size=size))
    calls.append(lambda: tl.fixed_point(lambda y, _: y / 2, tl.Anderson(), 1.0, batch_size=size))
    for call in calls:
        with pytest.raises(error, match="batch_size"):
            call()


def test_batch_size_is_refused_with_a_loop_that_is_not_ours():
    adjoint = optx.RecursiveCheckpointAdjoint()
    with pytest.raises(ValueError, match="`batch_size` needs one of treeloops' adjoints"):
        tl.minimise(lambda y, _: y**2, tl.LBFGS(), 1.0, adjoint=adjoint, batch_size=2)


@every_plan
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_finished_lanes_stay_harmless_in_groups(plan):
    def run(x):
        body = lambda x: jnp.sqrt(eqx.error_if(x, x <= 0, "a rejected state")) - 2
        return loop()(lambda x: x > 0, body, x)

    x = jnp.tile(jnp.array([1.0, 25.0, 900.0, -4.0, 1.0]), 4)
    expected = jnp.tile(jnp.array([0.5, 0.0288675, 0.000434023, 1.0, 0.5]), 4)
    with widths(*plan):
        assert_close(jax.vmap(jax.grad(run))(x), expected, 1e-7)
        assert_close(jax.grad(total(jax.vmap(run)))(x), expected, 1e-7)


@pytest.mark.parametrize("adjoint", [tight(3, 2), tight(200, 2)], ids=["scheduled", "regular"])
@pytest.mark.parametrize("plan", [(1, 0), *PLANS.values()])
@pytest.mark.slow_after(4)
@pytest.mark.heavy
def test_one_lane_of_a_batch_of_pullbacks_works_alone(plan, adjoint):
    pullback = lambda x, n: jax.vjp(lambda x: ours(W, x, n, adjoint=adjoint), x)[1]
    with widths(*plan):
        pullbacks = jax.vmap(pullback)(X, STEPS)
    call = jax.jit(lambda i: jax.tree.map(lambda x: jnp.asarray(x)[i], pullbacks)(1.0)[0])
    expected = lanes(jax.grad(stored, 1))(W, X, STEPS)
    assert_close(jnp.stack([call(i) for i in range(len(X))]), expected)


@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
def test_a_step_is_replayed_at_the_width_at_which_it_ran(order):
    seen = {}

    def note(lane, i):
        for key in zip(lane.ravel().tolist(), i.ravel().tolist()):
            seen.setdefault(key, set()).add(lane.size)
        return np.ones(lane.shape)

    def run(w, x, n):
        def body(i, x):
            one = jax.pure_callback(note, jax.typeof(x[0]), n, i, vmap_method="broadcast_all")
            return jnp.sin(one * x @ w)

        return tl.fori_loop(0, n, body, x, adjoint=tight(4, 2)).sum()

    with widths(1, 7, 1):
        jax.block_until_ready(TRANSFORMS[order](run)(W, X, np.arange(19, dtype=np.int32)))
    assert all(len(sizes) == 1 for sizes in seen.values())
    assert seen[18, 11] == {19} and seen[18, 12] == {1}


def lanes_line(fn, *args):
    return re.search(r"lanes: (.*)", tl.explain(fn, *args))[1]


def layers(w, x, n, change=lambda x: x, **options):
    return repeat(loop(**options), n, lambda x: jnp.tanh(change(x) @ w), x).sum()


def test_explain_says_how_the_lanes_run():
    line = lambda transform, **options: lanes_line(
        transform(lambda *a: layers(*a, **options)), BIG, STARTS, MANY
    )
    assert re.match(
        r"64 lanes run together until \d+ are left\. The rest run 1 at a time", line(lanes)
    )
    assert line(lanes, batch_size=8).startswith("64 lanes run 8 at a time, since `batch_size=8`")
    assert "since the tape holds" in line(TRANSFORMS["grad of vmap"], adjoint=DIRECT)
    named = lambda fn: jax.vmap(fn, (None, 0, 0), axis_name="i")
    assert "named axis" in line(named, change=lambda x: x + lax.axis_index("i").astype(float))
    with tl.tuned_for("gpu"):
        assert "gain too little" in line(lanes)


def test_a_small_batch_compiles_one_width():
    text = lambda size: jax.jit(lanes(layers)).lower(BIG, STARTS[:size], MANY[:size]).as_text()
    assert text(8).count("stablehlo.while") == 1 < text(64).count("stablehlo.while")


def test_lanes_that_communicate_stay_in_lockstep():
    def together(x):
        for k in range(30):
            x = jnp.where(
                (k < STEPS)[:, None], jnp.tanh((x + x.mean(axis=0, keepdims=True)) @ W), x
            )
        return x.sum(axis=1)

    lane = lambda x, n: layers(W, x, n, lambda x: x + lax.pmean(x, "i"), batch_size=2)
    assert_close(jax.vmap(lane, axis_name="i")(X, STEPS), together(X))


def test_numbers_that_depend_on_the_batch_are_not_changed():
    def walk(key, n, **options):
        body = lambda i, x: x + jax.random.normal(jax.random.fold_in(key, i))
        return tl.fori_loop(0, n, body, 0.0, **options)

    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(STEPS))
    run = lambda size: jax.vmap(lambda *a: walk(*a, batch_size=size))(keys, STEPS)
    assert run(2).tolist() == run(100).tolist()


def test_a_sharded_batch_gains_no_communication():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    args = jax.device_put((STARTS, MANY), jax.NamedSharding(mesh, jax.P("data")))

    def collectives(size):
        fn = TRANSFORMS["grad of vmap"](lambda *a: layers(*a, batch_size=size))
        text = jax.jit(fn).lower(BIG, *args).compile().as_text()
        return sorted(re.findall(r"(\S+) (all-\w+|collective-permute)(?:-start)?\(", text))

    assert collectives(None) == collectives(64) != []


@pytest.mark.parametrize("plan", [(1, 9), (3, 7, 1, 1)])
@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_each_device_of_a_shard_map_regroups_its_own_lanes(order, plan):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    x, steps = np.concatenate([X, -X]), np.concatenate([STEPS, STEPS // 3])
    specs = {"in_specs": (jax.P(), jax.P("data"), jax.P("data")), "out_specs": jax.P("data")}
    sharded = lambda fn: jax.shard_map(fn, mesh=mesh, **specs)
    run = {
        "grad of vmap": lambda fn, split: jax.grad(total(split(lanes(fn))), (0, 1)),
        "vmap of grad": lambda fn, split: split(lanes(jax.grad(fn, 1))),
    }[order]
    with widths(*plan):
        assert_close(
            jax.jit(run(ours, sharded))(W, x, steps), run(stored, lambda f: f)(W, x, steps)
        )
        counted = sharded(lanes(layers))
        assert jax.jit(counted).lower(W, x, steps).as_text().count("stablehlo.while") > 1


@pytest.mark.heavy
def test_memory_stays_that_of_the_whole_batch():
    args = BIG, np.tile(STARTS, (8, 1)), np.tile(MANY, 8)
    size = lambda order, size: scratch_bytes(
        TRANSFORMS[order](lambda *a: layers(*a, batch_size=size)), *args
    )
    assert size("grad of vmap", None) <= 1.1 * size("grad of vmap", 512)
    assert size("vmap of grad", None) <= 0.5 * size("vmap of grad", 512)


def test_groups_share_one_progress_bar(capsys):
    run = lambda x, n: tl.fori_loop(0, n, lambda _, x: jnp.sin(x), x, progress=True, batch_size=2)
    jax.block_until_ready(jax.vmap(run)(X, STEPS))
    jax.effects_barrier()
    shown = capsys.readouterr().err
    assert shown.count("loop: 0step") == 1 and "30step" in shown


def rosenbrock(y, a):
    return 100 * (y[1] - y[0] ** 2) ** 2 + (a - y[0]) ** 2


def wide_rosenbrock(y, a):
    return jnp.sum(20 * (y[1:] - y[:-1] ** 2) ** 2 + (a - y[:-1]) ** 2)


# With no tolerance a solve ends where rounding does, which differs from one width to another.
LBFGS = tl.LBFGS(gtol=1e-7)
SOLVES = {
    "minimise": lambda a, **k: tl.minimise(rosenbrock, LBFGS, -jnp.ones(2), a, **k),
    "long": lambda a, **k: tl.minimise(wide_rosenbrock, LBFGS, jnp.zeros(80), a / 2, **k),
    "fixed_point": lambda a, **k: tl.fixed_point(
        lambda y, a: jnp.tanh(a * y[::-1] + 0.1), tl.Anderson(1e-9, 1e-9), jnp.arange(3.0), a, **k
    ),
    "bounds": lambda a, **k: tl.minimise(rosenbrock, LBFGS, -jnp.ones(2), a, bounds=(-2, 1.2), **k),
}


@pytest.mark.parametrize("max_steps", [10_000, 37])
@every_plan
@pytest.mark.parametrize("solve", SOLVES.values(), ids=SOLVES)
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_each_solve_is_the_one_that_it_would_be_alone(solve, plan, max_steps):
    def run(a):
        sol = solve(a, max_steps=max_steps, throw=False, history=True)
        return sol.value, sol.stats["num_steps"], sol.stats["history"].length

    a = jnp.linspace(-1.9, 1.9, 19)
    with widths(*plan):
        value, steps, iterations = jax.jit(jax.vmap(run))(a)
    expected = lax.map(run, a)
    # Another width rounds differently, which changes the last few steps of a long solve.
    assert_close(value, expected[0], 1e-5)
    assert steps.max() <= max_steps
    for got, alone in zip((steps, iterations), expected[1:]):
        assert np.median(abs(got - alone) / np.maximum(alone, 1)) < 0.02


@pytest.mark.parametrize("adjoint", [tl.ImplicitAdjoint(), DEFAULT], ids=["implicit", "steps"])
@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_derivatives_of_many_solves(adjoint, size):
    def least(a):
        fn = lambda y, a: jnp.sum(jnp.cosh(y - jnp.stack([a, a**2])))
        solver = tl.LBFGS(gtol=1e-12)
        return tl.minimise(
            fn, solver, jnp.zeros(2), a, adjoint=adjoint, batch_size=size
        ).value.sum()

    a = jnp.linspace(0.1, 1.9, 19)
    assert_close(jax.vmap(jax.grad(least))(a), 1 + 2 * a, 1e-4)
    assert_close(jax.grad(total(jax.vmap(least)))(a), 1 + 2 * a, 1e-4)


@pytest.mark.heavy
def test_solves_run_alone_unless_they_share_a_large_matrix():
    def line(rows):
        data = jnp.ones((rows, 100))
        fn = lambda y, a: jnp.sum((data @ y - a) ** 2)
        solve = lambda a: tl.minimise(fn, tl.LBFGS(), jnp.zeros(100), a).value
        return lanes_line(jax.vmap(solve), jnp.ones(256))

    assert line(2).startswith("256 lanes run 1 at a time")
    assert line(5000).startswith("256 lanes run together until")


def test_a_rule_that_communicates_keeps_the_lanes_together():
    shared = jax.custom_jvp(lambda x: x)
    shared.defjvps(lambda t, *_: lax.pmean(t, "i"))
    over = lambda lane: jax.grad(lambda x: jax.vmap(lane, axis_name="i")(x).sum())(X[:, 0])
    body = lambda _, x: jnp.sin(shared(x))
    got = over(lambda x: tl.fori_loop(0, 4 + (x > 9).astype(int), body, x, batch_size=3))
    assert_close(got, over(lambda x: lax.fori_loop(0, 4, body, x)))


def test_batch_size_does_not_change_what_a_shared_value_meets():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    add = lambda w: lambda x: tl.fori_loop(0, 3, lambda _, x: x + clip(w), x, batch_size=2)
    assert jax.grad(lambda w: jax.vmap(add(w))(X[:, 0]).sum())(1.0) == 3

    never = lambda x: eqx.error_if(x, x < 99, "a branch that no lane takes")
    body = lambda i, x: lax.cond(i > 5, never, jnp.negative, x)
    assert_close(jax.vmap(lambda x: tl.fori_loop(0, 3, body, x, batch_size=2))(X[:, 0]), -X[:, 0])


def test_a_callback_keeps_its_batch_axis():
    def halve(x):
        assert x.ndim == 2
        return np.asarray(x) / 2

    body = lambda _, x: jax.pure_callback(halve, x, x, vmap_method="broadcast_all")
    got = jax.vmap(lambda x, n: tl.fori_loop(0, n, body, x))(X, STEPS)
    assert_close(got, X / 2.0 ** STEPS[:, None])


def test_an_empty_batch_inside_another():
    run = lambda n: tl.fori_loop(0, n, lambda _, x: x + 1, 0, batch_size=1)
    assert jax.vmap(jax.vmap(run))(jnp.zeros((2, 0), int)).shape == (2, 0)


@pytest.mark.slow
def test_a_lane_that_is_in_two_groups_keeps_its_gradient():
    body, lanes = [("ring add",), ("read old ring",)], ("vmap", True, [3, 0, 1])
    check(Program("while", "default", body, [lanes, ("grad",)], steps=5, grouping=2))
