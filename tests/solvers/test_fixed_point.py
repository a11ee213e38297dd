"""`fixed_point` and `Anderson`, against closed forms and plain Python iteration."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from jax import P

import treeloops as tl
from benchmarks import fixed_points

from ..helpers import DEFAULT, Counter, assert_close, compilations, each_lane, scratch_bytes

Why = tl.StopReason
PLAIN = tl.Anderson(history_length=0)


def affine(z, args):
    return args[0] @ z + args[1]


def contraction(size, rate, seed=0):
    rng = np.random.default_rng(seed)
    return rate * np.linalg.qr(rng.normal(size=(size, size)))[0], rng.normal(size=size)


@pytest.mark.heavy
def test_a_warm_start_keeps_its_derivative():
    counter = Counter()
    solve = lambda a: tl.fixed_point(lambda z, a: 0.9 * counter(z) + a, tl.Anderson(), 10.0, a)
    assert solve(1.0).stats["num_evaluations"] == counter.count == 1
    assert_close(jax.grad(lambda a: solve(a).value)(1.0), 10.0)


@pytest.mark.parametrize(
    "solver, adjoint",
    [
        (tl.Anderson(), tl.ImplicitAdjoint()),
        (tl.Anderson(), DEFAULT),
        (PLAIN, tl.DirectAdjoint()),
        (optx.FixedPointIteration(1e-13, 1e-13), tl.ImplicitAdjoint()),
        (optx.Newton(1e-13, 1e-13), optx.ImplicitAdjoint()),
    ],
)
@pytest.mark.slow
def test_derivatives_of_the_value_and_aux(solver, adjoint, relaxed):
    matrix, offset = contraction(4, 0.8)

    def ours(a):
        fn = lambda y, a: ({"z": a * matrix @ y["z"] + offset, "name": y["name"]}, a * y["z"][0])
        y0, options = {"z": jnp.zeros(4), "name": "kept"}, {"adjoint": adjoint, "max_steps": 300}
        sol = tl.fixed_point(fn, solver, y0, a, has_aux=True, **options)
        assert sol.value["name"] == "kept"
        return jnp.sin(sol.value["z"]).sum() + sol.aux

    def exact(a):
        z = jnp.linalg.solve(jnp.eye(4) - a * matrix, offset)
        return jnp.sin(z).sum() + a * z[0]

    slopes = jax.grad
    if solver == tl.Anderson() and adjoint is not DEFAULT:
        slopes = lambda f: lambda a: jax.jvp(jax.grad(f), (a,), (1.0,))
    got, expected = (jax.jit(jax.vmap(slopes(f)))(jnp.array([0.3, 1.0])) for f in (ours, exact))
    assert_close(got, expected, 1e-7)


@pytest.mark.parametrize("size", [3, 80])
@pytest.mark.slow
def test_any_rate_and_any_units(size):
    @jax.jit
    def both(matrix, offset):
        solve = lambda c: tl.fixed_point(
            affine, tl.Anderson(), jnp.zeros(size), (matrix, c * offset)
        )
        return jax.jvp(lambda c: solve(c).value, (1.0,), (1.0,))

    # The last is too slow for the tangent to be iterated.
    slowest = np.diag(np.r_[0.9999, np.full(size - 1, 0.5)]), np.ones(size)
    for seed, (matrix, offset) in enumerate(
        [contraction(size, 0.5), contraction(size, 0.98), slowest]
    ):
        unit = 10 ** np.random.default_rng(seed).uniform(-6, 6, size) if seed < 2 else np.ones(size)
        exact = np.linalg.solve(np.eye(size) - matrix, offset)
        got = both(unit[:, None] * matrix / unit, unit * offset)
        assert_close([x / unit for x in got], [exact, exact], 1e-8)


@pytest.mark.parametrize("size", [4, 80])
@pytest.mark.slow
def test_a_ring_of_entries_in_their_own_units(size):
    def total(b, unit, rate, weights):
        ring = lambda y, b: unit * (rate * jnp.roll(y / unit, 1) + b)
        y = tl.fixed_point(ring, tl.Anderson(), jnp.zeros(size), b).value
        return y @ weights, y / unit

    both = jax.jit(jax.grad(total, has_aux=True))
    for seed in range(24):
        rng, rate = np.random.default_rng(seed), (0.9, 0.99)[seed % 2]
        unit, b = 10.0 ** rng.integers(-4, 5, size), rng.uniform(1, 7, size)
        weights = np.ones(size) if seed % 3 else np.eye(size)[0]
        inverse = np.linalg.inv(np.eye(size) - rate * np.roll(np.eye(size), 1, 0))
        with jax.enable_x64(False):
            got = both(b, unit, rate, weights)
        np.testing.assert_allclose(got, [weights * unit @ inverse, inverse @ b], rtol=2e-3)


@pytest.mark.slow
def test_mixing_does_not_turn_a_drift_into_rounding_error():
    fn = lambda y, _: y * jnp.array([1, 0.5], "float32") + 1
    sol = tl.fixed_point(fn, tl.Anderson(), jnp.zeros(2, "float32"), throw=False)
    assert sol.result != optx.RESULTS.successful


@pytest.mark.slow
def test_value_iteration_takes_a_tenth_of_the_evaluations(relaxed):
    fn, shape, args = fixed_points.problems()["value iteration"]
    values, count = np.zeros(shape), 0
    while np.abs((new := np.max(args[1] + 0.99 * args[0] @ values, 1)) - values).max() >= 1e-8:
        values, count = new, count + 1
    plain, mixed = (
        tl.fixed_point(fn, tl.Anderson(atol=1e-8, history_length=m), jnp.zeros(shape), args)
        for m in (0, 5)
    )
    assert plain.stats["num_evaluations"] == count + 1 >= 10 * mixed.stats["num_evaluations"]
    assert_close((plain.value, mixed.value), (values, values), 1e-7)


@pytest.mark.slow
def test_sinkhorn_has_a_gradient_though_its_potentials_are_not_unique(relaxed):
    def sweep(u, cost):
        v = -jax.nn.logsumexp(u[:, None] - cost, axis=0)
        return -jax.nn.logsumexp(v[None, :] - cost, axis=1)

    def transport(u, cost):
        return jnp.sum(cost * jax.nn.softmax(u[:, None] - cost, axis=0))

    ours = lambda c: transport(tl.fixed_point(sweep, tl.Anderson(), jnp.zeros(9), c).value, c)
    unrolled = lambda c: transport(jax.lax.fori_loop(0, 500, lambda _, u: sweep(u, c), c[0] * 0), c)
    cost = 8 * np.random.default_rng(0).random((9, 9))
    assert_close(jax.grad(ours)(cost), jax.grad(unrolled)(cost), 1e-8)


# Each on which mixing alone goes wrong.
TRAPS = [
    # A fixed point that repels is nearer.
    lambda z: jnp.tanh(2 * z),
    # The residual has a minimum that is not zero.
    lambda z: jnp.minimum(z + 0.001 + (z - 0.5) ** 2, 2),
    # The secant leaves the domain, or lands where plain steps then do.
    lambda z: jnp.where(z > 1.5, jnp.nan, jnp.minimum(z + 0.05 - 0.01 * z, 1)),
    lambda z: jnp.where(
        z > 9, jnp.nan, jnp.where(z > 1.5, z + 0.03, jnp.minimum(z + 0.05 - 0.01 * z, 1))
    ),
    # It goes nowhere for a long time.
    lambda z: jnp.minimum(z + 0.01, 5),
]


@pytest.mark.slow
def test_it_converges_wherever_plain_iteration_does():
    fn = lambda z, i: jax.lax.switch(i, TRAPS, z)
    for i, trap in enumerate(TRAPS):
        expected = jax.lax.fori_loop(0, 2000, lambda _, z: trap(z), 0.01)
        assert_close(tl.fixed_point(fn, tl.Anderson(), 0.01, np.int32(i)).value, expected)


@pytest.mark.slow
def test_honest_ends_in_each_lane():
    maps = [jnp.cos, lambda z: z + 1e-9, lambda z: 2 * z + 1, jnp.log, lambda z: z * jnp.nan]
    reasons = Why.converged, Why.stalled, Why.unbounded, Why.nonfinite, Why.nonfinite
    fn = lambda z, i: (jax.lax.switch(i, maps, z), z)

    def solve(i):
        sol = tl.fixed_point(fn, tl.Anderson(), 2.0, i, has_aux=True, throw=False, history=True)
        stats = sol.stats
        return (
            stats["stop_reason"],
            sol.value,
            sol.aux,
            stats["num_iterations"],
            stats["history"].length,
        )

    lanes = jnp.arange(5)
    got = jax.vmap(solve)(lanes)
    assert_close(got, each_lane(solve, lanes))
    assert [bool((got[0] == why)[i]) for i, why in enumerate(reasons)] == [True] * 5
    assert (got[1] == got[2]).all() and (got[3] == got[4]).all() and np.isfinite(got[1]).all()
    with pytest.raises(Exception, match="diverges"):
        tl.fixed_point(fn, tl.Anderson(), 2.0, lanes[2], has_aux=True)
    with pytest.raises(Exception, match="`max_steps`"):
        tl.fixed_point(lambda z, _: jnp.cos(z), PLAIN, 2.0, max_steps=5)


@pytest.mark.slow
def test_leaves_keep_their_dtypes_and_new_values_compile_nothing():
    def fn(y, a):
        return {
            "z": 0.5j * y["z"] + 1,
            "x": 0.9 * y["x"] + a,
            "half": y["half"] / 2 + 1,
            "i": y["i"],
        }

    y0 = {"z": jnp.zeros(2, "complex64"), "x": 0.0, "half": jnp.zeros((), "bfloat16")}
    solve = lambda a, tol: (
        tl.fixed_point(fn, tl.Anderson(tol), y0 | {"i": np.arange(2) > 0}, a).value
    )
    solve(1.0, 1e-2)
    with compilations() as later:
        y = solve(2.0, 1e-3)
    assert not later and y["z"].dtype == "complex64" and y["half"].dtype == "bfloat16"
    got = [np.asarray(y[k]).astype(complex).ravel()[0] for k in ("z", "x", "half")]
    assert_close(got, [1 / (1 - 0.5j), 20, 2], 2e-2)


@pytest.mark.heavy
def test_the_gradient_is_matrix_free_at_large_sizes():
    fn = lambda z, a: 0.5 * jnp.tanh(jnp.roll(z, 1)) + a
    total = lambda a: tl.fixed_point(fn, tl.Anderson(), jnp.zeros_like(a), a).value.sum()
    assert scratch_bytes(jax.grad(total), jnp.ones(20_000)) < 30e6


@pytest.mark.slow
def test_in_optimistix(relaxed):
    matrix, offset = map(jnp.asarray, contraction(5, 0.99))
    solve = lambda b: optx.fixed_point(affine, tl.Anderson(1e-12, 1e-12), b, (matrix, b)).value
    exact = lambda b: jnp.linalg.solve(jnp.eye(5) - matrix, b)
    assert_close(*(jax.jvp(f, (offset,), (offset,)) for f in (solve, exact)), 1e-8)


@pytest.mark.parametrize("how", ["explicit", "shard_map"])
@pytest.mark.slow
def test_sharded(how):
    solve = lambda a: tl.fixed_point(lambda z, a: a * z + 1, tl.Anderson(), a * 0, a).value
    kind = jax.sharding.AxisType.Explicit if how == "explicit" else jax.sharding.AxisType.Auto
    rates = np.linspace(0.1, 0.9, 8)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(kind,))):
        if how == "shard_map":
            solve = jax.shard_map(solve, in_specs=P("d"), out_specs=P("d"))
        got = jax.jit(jax.grad(lambda a: solve(a).sum()))(jax.device_put(rates, P("d")))
    assert_close(got, (1 - rates) ** -2)


class _Layer(eqx.Module):
    weight: jax.Array
    count: int


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"fn": lambda y, _: (y, y)}, TypeError, "structure of `y0`"),
        ({"fn": lambda y, _: y[:1]}, TypeError, r"float32\[2\], but it returned float32\[1\]"),
        ({"fn": lambda y, _: y.astype(float)}, TypeError, r"returned float64\[2\]"),
        (
            {"fn": lambda y, _: _Layer(y.weight, y.count + 1), "y0": _Layer(jnp.ones(2), 0)},
            TypeError,
            "`y0.count`",
        ),
        ({"has_aux": True}, TypeError, r"must return `\(y, aux\)`"),
        ({"y0": "a"}, ValueError, "nothing to optimise or solve for"),
        ({"solver": tl.LBFGS()}, TypeError, "`Anderson`"),
        ({"options": {"damp": 1}}, ValueError, "`damp`"),
        ({"solver": optx.Newton(1, 1), "history": True}, ValueError, "needs treeloops' `Anderson`"),
    ],
)
def test_bad_input(changes, error, message):
    call = {"fn": lambda y, _: y / 2, "solver": tl.Anderson(), "y0": jnp.ones(2, "float32")}
    with pytest.raises(error, match=message):
        tl.fixed_point(**call | changes)


@pytest.mark.parametrize("settings", [{"history_length": -1}, {"rtol": -1}, {"norm": 2}])
def test_bad_settings(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        tl.Anderson(**settings)
