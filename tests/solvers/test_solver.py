"""L-BFGS: where it ends, what it reports, and what it accepts."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
import scipy.optimize
import scipy.sparse.linalg
from jax import P

import treeloops as tl

from ..helpers import Counter, assert_close, compilations, each_lane, scratch_bytes, slow

Why = tl.StopReason
START = np.array([-1.2, 1.0])


def rosenbrock(y, args=None):
    factor, offset = args or (1.0, 0.0)
    return factor * (100 * (y[1] - y[0] ** 2) ** 2 + (1 - y[0]) ** 2) + offset


def distance(y, target):
    return jnp.sum((y - target) ** 2)


@pytest.mark.parametrize("dtype, tol", [("float64", 1e-9), ("float32", 1e-3)])
@pytest.mark.heavy
def test_default_tolerances_ignore_scale_and_offset(dtype, tol):
    for args in [(1.0, 0.0), (1e-10, 0.0), (1e10, 0.0), (1.0, -1000.0), (1e-20, 1e-17)]:
        sol = tl.minimise(rosenbrock, tl.LBFGS(), START.astype(dtype), args)
        assert sol.value.dtype == dtype and sol.stats["num_evaluations"] <= 75
        assert_close(sol.value, np.ones(2), tol)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    "fn, expected, power",
    [
        (lambda y, _: jnp.sum(y**2), 0, 1),
        (lambda y, _: jnp.sum(y**4), 0, 0.5),
        (lambda y, _: jnp.sum(y * y - 2.2 * y + 1.21), 1.1, 0.9),
        (lambda y, _: jnp.sum(100 * y - jnp.log(y)), 0.01, 0.9),
        (lambda y, _: jnp.sum(jnp.cosh(y / 1e6 - 3)), 3e6, 0.8),
    ],
)
@pytest.mark.slow_after(2)
@pytest.mark.heavy
def test_it_converges_as_far_as_the_dtype_allows(fn, expected, power, dtype):
    sol = tl.minimise(fn, tl.LBFGS(), jnp.array([1.0, 0.7, 2.3], dtype))
    assert_close(sol.value, np.full(3, expected), 4 * np.finfo(dtype).eps ** power)
    assert sol.stats["num_evaluations"] < 500
    again = tl.minimise(fn, tl.LBFGS(), sol.value)
    assert again.result == optx.RESULTS.successful


@pytest.mark.slow
def test_a_plateau_is_not_a_minimum():
    t = jnp.arange(11.0)
    fn = lambda y, _: jnp.sum((jnp.exp(y[0] + y[1] * t) - jnp.exp(0.5 + 0.3 * t)) ** 2)
    for solver in (tl.LBFGS(), tl.LBFGS(gtol=1e-8), tl.LBFGS(1e-8, 1e-8)):
        assert_close(tl.minimise(fn, solver, jnp.ones(2)).value, np.array([0.5, 0.3]), 1e-7)


@pytest.mark.heavy
def test_tolerances_and_statistics():
    counter = Counter()
    fn = lambda y, _: (rosenbrock(counter(y)), {"y": y, "name": "aux"})
    sol = tl.minimise(fn, tl.LBFGS(gtol=1e-3), START, has_aux=True, history=True)
    stats, history = sol.stats, sol.stats["history"].to_arrays()
    assert stats["num_steps"] == stats["num_evaluations"] == counter.count < 55
    assert_close(stats["grad_norm"], jnp.abs(jax.grad(rosenbrock)(sol.value)).max())
    assert 0 < stats["grad_norm"] <= 1e-3 and stats["stop_reason"] == Why.converged
    assert (sol.aux["y"] == sol.value).all() and sol.aux["name"] == "aux"
    assert len(history["loss"]) == stats["num_iterations"]
    assert (np.diff(history["loss"]) < 0).all() and history["grad_norm"][-1] == stats["grad_norm"]
    loose, tight = (tl.minimise(rosenbrock, tl.LBFGS(t, t), START) for t in (1e-4, 1e-10))
    assert loose.stats["num_steps"] < tight.stats["num_steps"]
    assert_close(tight.value, np.ones(2))


@pytest.mark.heavy
def test_an_optimal_start_that_meets_the_tolerance_takes_one_evaluation():
    counter = Counter()
    fn = lambda y, _: (distance(counter(y), 1.0), 2 * y)
    sol = tl.minimise(fn, tl.LBFGS(gtol=0), jnp.ones(2), has_aux=True)
    assert sol.aux.tolist() == [2, 2] and sol.stats["num_evaluations"] == counter.count == 1


@jax.custom_jvp
def wrong_gradient(y):
    return distance(y, 1.0)


wrong_gradient.defjvp(lambda y, t: (wrong_gradient(*y), jnp.sum((y[0] + 3) * t[0])))


@pytest.mark.parametrize(
    "fn, solver, reason, most",
    [
        (lambda y: distance(y, jnp.nan), tl.LBFGS(), "nonfinite", 1),
        (lambda y: jnp.sum(jnp.sqrt(y + 1.2)), tl.LBFGS(), "nonfinite", 1),
        (jnp.sum, tl.LBFGS(), "unbounded", 30),
        (lambda y: -jnp.sum(y**2), tl.LBFGS(gtol=1e-8), "unbounded", 30),
        (lambda y: -jnp.sum(jnp.exp(y)), tl.LBFGS(), "unbounded", 30),
        (lambda y: y[0] ** 2 - y[1], tl.LBFGS(), "unbounded", 400),
        (lambda y: jnp.sum((y * y - 2) ** 2), tl.LBFGS(gtol=1e-30), "stalled", 80),
        (wrong_gradient, tl.LBFGS(), "stalled", 100),
        (lambda y: jnp.where(y[0] < 0, distance(y, 1.0), jnp.nan), tl.LBFGS(), "stalled", 200),
        (lambda y: jnp.abs(y[1] - y[0] ** 2) * 100 + jnp.abs(1 - y[0]), tl.LBFGS(), "stalled", 500),
        (rosenbrock, tl.LBFGS(), "max_steps_reached", 9),
    ],
)
@pytest.mark.slow_after(3)
@pytest.mark.heavy
def test_honest_ends(fn, solver, reason, most):
    seen = []

    def objective(y, _):
        jax.debug.callback(lambda *xs: seen.append(xs), fn(y), y)
        return fn(y), y

    options = {"has_aux": True, "max_steps": 9 if reason == "max_steps_reached" else 10_000}
    sol = tl.minimise(objective, solver, START, throw=False, **options)
    jax.effects_barrier()
    assert sol.stats["stop_reason"] == getattr(Why, reason)
    assert sol.result != optx.RESULTS.successful and len(seen) == sol.stats["num_steps"] <= most
    losses = [float(loss) for loss, _ in seen if np.isfinite(loss)]
    if reason == "nonfinite":
        assert (sol.value == START).all()
    else:
        assert_close(fn(sol.value), jnp.array(min(losses)), 1e-12)
    assert (sol.aux == sol.value).all()


@pytest.mark.slow
def test_a_failure_raises_with_its_reason():
    solve = lambda target: tl.minimise(distance, tl.LBFGS(), START, target).value.sum()
    for fn in (solve, eqx.filter_jit(solve), eqx.filter_jit(jax.grad(solve))):
        with pytest.raises(Exception, match="not finite"):
            fn(jnp.array(jnp.nan))


@pytest.mark.parametrize("bounds", [None, (-2, 0.5)])
@pytest.mark.slow
def test_each_lane_has_its_own_result(bounds):
    def solve(y0, factor):
        sol = tl.minimise(
            rosenbrock,
            tl.LBFGS(gtol=1e-8),
            y0,
            (factor, 0.0),
            bounds=bounds,
            max_steps=99,
            throw=False,
            history=True,
        )
        stats = sol.stats
        return (
            sol.value,
            sol.result,
            stats["stop_reason"],
            stats["num_steps"],
            stats["history"].length,
        )

    starts = jnp.array([START, START, [1, 1], [0, 0]])
    factors = jnp.array([1, jnp.nan, 1, 3])
    assert_close(jax.vmap(solve)(starts, factors), each_lane(solve, starts, factors), 1e-7)


@pytest.mark.heavy
def test_it_never_evaluates_outside_the_box():
    seen = []

    def fn(y, _):
        jax.debug.callback(seen.append, y)
        return distance(y, jnp.array([3.0, -3.0]))

    for y0 in ([0.5, 0.5], [-7.0, 9.0]):
        sol = tl.minimise(fn, tl.LBFGS(), jnp.array(y0), bounds=(0, 1))
        assert sol.value.tolist() == [1, 0] and sol.stats["grad_norm"] == 0
    jax.effects_barrier()
    assert 0 <= np.min(seen) and np.max(seen) <= 1


@pytest.mark.slow
def test_bounds_as_a_prefix():
    y0 = {"a": jnp.zeros(3), "b": (0.0, jnp.zeros((2, 2), "float32")), "name": "x"}
    fn = lambda y, _: sum(distance(x, 2.0).astype(float) for x in (y["a"], *y["b"]))
    lower = {"a": np.array([-np.inf, 3, 0.5]), "b": None, "name": None}
    upper = {"a": np.array([np.inf, 4, 0.5]), "b": (1, np.array([0, 9])), "name": None}
    y = tl.minimise(fn, tl.LBFGS(), y0, bounds=(lower, upper)).value
    assert_close((y["a"], y["b"]), (np.array([2, 3, 0.5]), (1.0, np.array([[0, 2], [0, 2]]))), 1e-6)


@pytest.mark.slow
def test_random_box_constrained_least_squares():
    fn = lambda y, args: jnp.sum((args[0] @ y - args[1]) ** 2)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        a, b = (rng.normal(size=(60, 40)) * np.exp(rng.normal(size=40)), 5 * rng.normal(size=60))
        bounds = -rng.random(40), np.where(rng.random(40) < 0.3, np.inf, rng.random(40))
        sol = tl.minimise(fn, tl.LBFGS(), rng.normal(size=40), (a, b), bounds=bounds)
        assert_close(sol.value, scipy.optimize.lsq_linear(a, b, bounds, "bvls", tol=1e-14).x, 1e-7)


@pytest.mark.slow
def test_traced_crossed_bounds():
    solve = lambda upper, throw: tl.minimise(
        distance, tl.LBFGS(), START, 0.0, bounds=(1.0, upper), throw=throw
    )
    reasons = jax.vmap(lambda u: solve(u, False).stats["stop_reason"] == Why.invalid_bounds)
    assert reasons(jnp.array([0.0, 2.0])).tolist() == [True, False]
    with pytest.raises(Exception, match="crossed"):
        eqx.filter_jit(solve)(jnp.array(0.0), True)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_new_values_compile_nothing(wrap):
    def weighted(weights, y, args):
        return args["scale"] * jnp.sum(weights * (y - args["target"]) ** 2)

    @wrap
    def solve(weights, y0, target, scale, gtol, upper):
        args = {"target": target, "scale": scale, "mode": "a"}
        fn, solver = eqx.Partial(weighted, weights), tl.LBFGS(gtol=gtol)
        return tl.minimise(fn, solver, y0, args, bounds=(None, upper)).value

    a, b = jnp.ones(2), jnp.arange(1.0, 3)
    with compilations() as first:
        solve(a, START, np.ones(2), 1.0, 1e-6, 5.0)
    with compilations() as second:
        y = solve(b, 2 * START, np.full(2, 3.0), 2.5, 1e-9, 2.0)
    assert len(first) == 1 and not second and y.tolist() == [2, 2]


class _Counts(eqx.Module):
    n: int
    i: jax.Array


@pytest.mark.slow
def test_leaves_keep_their_dtypes():
    y0 = {"a": jnp.zeros(2, "float32"), "b": jnp.zeros(()), "half": jnp.zeros(2, "bfloat16")}
    y0 |= {
        "z": jnp.zeros(2, "complex64"),
        "empty": jnp.zeros((0, 2)),
        "x": 0.0,
        "fixed": _Counts(3, jnp.arange(2)),
    }

    def fn(y, _):
        errors = y["a"] - 1, y["b"] - 2, y["half"] - 3, y["z"] - (1 + 2j), y["x"] - y["fixed"].n
        return sum(jnp.sum((e * jnp.conj(e)).real.astype(float)) for e in errors)

    y = tl.minimise(fn, tl.LBFGS(), y0).value
    assert all(y[k].dtype == y0[k].dtype for k in ("a", "b", "half", "z", "empty"))
    assert eqx.tree_equal(y["fixed"], y0["fixed"]) and isinstance(y["fixed"].n, int)
    got = [np.asarray(y[k]).astype(complex).ravel()[0] for k in ("a", "b", "half", "z", "x")]
    assert_close(got, [1, 2, 3, 1 + 2j, 3], 1e-2)


@pytest.mark.slow
def test_a_raw_module():
    x = jnp.linspace(-1, 1, 5)[:, None]
    fn = lambda mlp, x: distance(jax.vmap(mlp)(x), x**2)
    mlp = eqx.nn.MLP(1, 1, 8, 1, jnp.tanh, key=jax.random.key(0))
    fitted = tl.minimise(fn, tl.LBFGS(gtol=1e-7), mlp, x).value
    assert fitted.activation is jnp.tanh and fn(fitted, x) < 1e-10


# Beside the history, the curvature check keeps two vectors, and needs four more while it runs.
@pytest.mark.parametrize("solver, others", [(tl.LBFGS(), 21), slow(tl.LBFGS(gtol=1e-8), 15)])
@pytest.mark.heavy
def test_memory_for_a_million_parameters(solver, others):
    y = jnp.ones(10**6)
    solve = lambda y, target: tl.minimise(distance, solver, y, target, throw=False).value
    assert scratch_bytes(solve, y, y) <= (2 * 10 + others) * y.nbytes


@pytest.mark.slow
def test_in_optimistix():
    fn = lambda y, a: (rosenbrock(y) + a * y[0], y)
    solve = lambda a, **k: optx.minimise(
        fn, tl.LBFGS(gtol=1e-9), jnp.array(START), a, has_aux=True, **k
    )
    sol = solve(jnp.zeros(()))
    assert_close((sol.value, sol.aux), (np.ones(2),) * 2, 1e-7)
    assert sol.stats["num_steps"] == sol.stats["num_evaluations"] < 60
    assert_close(jax.grad(lambda a: solve(a).value[0])(0.0), -0.5, 1e-6)
    short = solve(jnp.zeros(()), max_steps=2, throw=False)
    assert short.result == optx.RESULTS.nonlinear_max_steps_reached
    with pytest.raises(ValueError, match="bounds=.*wrong gradient"):
        solve(0.0, options={"lower": 0})


@pytest.mark.parametrize("adjoint", [tl.ImplicitAdjoint(), tl.RecursiveCheckpointAdjoint()])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_optimistix_minimisers(adjoint, relaxed):
    def solve(a):
        fn = lambda y, a: ((y["x"] - 1) ** 2 + a * y["x"] ** 2, a * y["x"])
        y0 = {"x": 0.0, "name": "kept"}
        sol = tl.minimise(fn, optx.BFGS(1e-10, 1e-10), y0, a, has_aux=True, adjoint=adjoint)
        assert sol.value["name"] == "kept" and sol.stats["max_steps"] == 10_000
        return jnp.stack([sol.value["x"], sol.aux])

    assert_close(jax.jacrev(solve)(1.0), np.array([-0.25, 0.25]), 1e-7)


@pytest.mark.parametrize("bounds", [None, slow((-0.2, 0.2))])
@pytest.mark.slow
def test_sharded_parameters_and_data(bounds):
    rng = np.random.default_rng(0)
    data, y0 = rng.normal(size=(8, 5)), {"w": np.zeros(8), "b": np.zeros(())}
    fn = lambda y, data: jnp.sum(jnp.cosh(y["w"][:, None] + y["b"] - data)) + y["b"] ** 2

    def total(data, y0):
        y = tl.minimise(fn, tl.LBFGS(), y0, data, bounds=bounds).value
        return jnp.sum(y["w"] ** 2), y["w"]

    run = jax.jit(jax.grad(total, has_aux=True))
    expected = run(data, y0)
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(kind,))):
            got = run(jax.device_put(data, P("d")), jax.device_put(y0, {"w": P("d"), "b": P()}))
        assert_close(got, expected, 1e-7)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.slow
def test_inside_shard_map(shared):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    total = lambda x: jax.lax.psum(x, "d") if shared else x
    fn = lambda y, args: total(distance(y, args[0])) + args[1] * y[0] ** 2
    solve = lambda *args: tl.minimise(fn, tl.LBFGS(), jnp.zeros(1), args).value
    mapped = jax.shard_map(
        solve, mesh=mesh, in_specs=(P("d"), P()), out_specs=P() if shared else P("d")
    )
    groups = 1 if shared else 4
    exact = lambda data, penalty: data.reshape(groups, -1).sum(1) / (8 / groups + penalty)
    got, expected = (
        jax.jit(jax.value_and_grad(lambda *a: (f(*a) ** 2).sum(), (0, 1)))(jnp.arange(8.0), 0.5)
        for f in (mapped, exact)
    )
    assert_close(got, expected)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"fn": lambda y, _: y}, ValueError, r"scalar, not float64\[2\]"),
        ({"fn": lambda y, _: (y[0], y)}, ValueError, "has_aux=True"),
        ({"has_aux": True}, TypeError, r"must return `\(loss, aux\)`"),
        ({"y0": (1, "a", jnp.zeros(0))}, ValueError, "nothing to optimise"),
        ({"bounds": (1, 0)}, ValueError, "crossed"),
        ({"bounds": (np.nan, None)}, ValueError, "crossed or NaN"),
        ({"bounds": (np.zeros(3), None)}, ValueError, "does not broadcast"),
        ({"bounds": ({"a": 0}, None)}, ValueError, "not a PyTree prefix"),
        ({"bounds": ([0, "a"], None)}, TypeError, "list of real numbers"),
        ({"bounds": [(0, 1), (0, 2)]}, TypeError, "SciPy"),
        ({"options": {"autodiff_mode": "both"}}, ValueError, "'bwd' or 'fwd'"),
        ({"state": {}}, TypeError, "`keep_state=True`"),
        ({"bounds": 1}, TypeError, "must be a pair"),
        ({"bounds": (0, 1), "y0": 1j}, TypeError, "complex"),
        ({"options": {"upper": 1}}, ValueError, "Pass `bounds="),
        ({"options": {"speed": 1}}, ValueError, "`speed`"),
        ({"max_steps": -1}, ValueError, "`max_steps`"),
        ({"max_steps": None, "history": True}, ValueError, "finite `max_steps`"),
        ({"solver": tl.LBFGS}, TypeError, "must be an instance"),
        ({"adjoint": "implicit"}, TypeError, "`adjoint`"),
        ({"solver": optx.BFGS(1, 1), "bounds": (0, 1)}, ValueError, "`bounds` needs"),
        ({"solver": optx.BFGS(1, 1), "history": True}, ValueError, "`history` needs"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        tl.minimise(**{"fn": rosenbrock, "solver": tl.LBFGS(), "y0": START} | changes)


@pytest.mark.parametrize(
    "settings", [{"gtol": -1}, {"rtol": np.nan}, {"atol": "a"}, {"history_length": 0}, {"norm": 2}]
)
def test_bad_settings(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        tl.LBFGS(**settings)


@pytest.mark.parametrize("history_length", [1, 2, 5])
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_a_quadratic_takes_about_as_many_steps_as_conjugate_gradients(history_length):
    scales, steps = np.geomspace(1, 1000, 300), []
    scipy.sparse.linalg.cg(np.diag(scales), scales, rtol=0, atol=1e-7, callback=steps.append)
    fn = lambda y, _: jnp.sum(scales * (y - 1) ** 2) / 2
    sol = tl.minimise(fn, tl.LBFGS(gtol=1e-7, history_length=history_length), np.zeros(300))
    assert_close(sol.value, np.ones(300), 1e-6)
    most = 1.1 * len(steps)
    if history_length == 1:
        # One pair has no other to be made conjugate to, so the peer is plain L-BFGS.
        both = lambda y: (np.sum(scales * (y - 1) ** 2) / 2, scales * (y - 1))
        options = {"maxcor": 1, "gtol": 1e-7, "ftol": 0}
        peer = scipy.optimize.minimize(
            both, np.zeros(300), jac=True, method="L-BFGS-B", options=options
        )
        most = 1.25 * peer.nfev
    assert int(sol.stats["num_evaluations"]) <= most
