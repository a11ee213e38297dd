"""`fori_loop`, against Python's `range` and against `lax.fori_loop`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treeloops as tl

from ..helpers import DIRECT, assert_close, compilations, each_lane, rotate, slow, tight

X = np.array([1.0, 0.5])


def by_range(lower, upper, body, x):
    for i in range(lower, upper):
        x = body(jnp.asarray(i), x)
    return x


def total(run, a, lower, upper):
    return run(lower, upper, lambda i, x: rotate(x, a * (1 + i.astype(float))), X)[0]


def ours(**options):
    return lambda *args: tl.fori_loop(*args, **options)


@pytest.mark.parametrize(
    "transform", [jax.grad, slow(jax.jacfwd), slow(jax.hessian)], ids=["grad", "jvp", "hessian"]
)
def test_traced_bounds(transform):
    fn = jax.jit(transform(total, 1), static_argnums=0)
    run = ours(adjoint=tight())
    for bounds in (-2, 5), (3, 3), (4, 1):
        assert_close(fn(run, 0.3, *bounds), transform(total, 1)(by_range, 0.3, *bounds))


def test_static_bounds_need_no_limit_to_be_stored():
    got = jax.grad(total, 1)(ours(adjoint=DIRECT), 0.3, -2, np.int64(3))
    assert_close(got, jax.grad(total, 1)(by_range, 0.3, -2, 3))


@pytest.mark.slow
def test_lanes_have_their_own_bounds():
    args = jnp.array([0.3, 0.4, 0.5]), jnp.array([0, 3, -2]), jnp.array([5, 1, 1])
    got = jax.grad(lambda a: jax.vmap(lambda *x: total(ours(), *x))(a, *args[1:]).sum())(args[0])
    assert_close(got, each_lane(lambda *x: jax.grad(total, 1)(by_range, *x), *args))


@pytest.mark.parametrize(
    "lower, upper, dtype",
    [
        (0, 3, int),
        (0, np.int8(3), "int8"),
        (np.uint16(1), 3, "uint16"),
        (-99, np.int8(99), "int8"),
    ],
)
def test_a_weak_bound_takes_the_others_dtype(lower, upper, dtype):
    def run(*bounds):
        types = []
        body = lambda i, total: (types.append(i.dtype), total + i.astype(float))[1]
        return tl.fori_loop(*bounds, body, 0.0).item(), types[-1]

    expected = sum(range(lower, upper)), np.dtype(dtype)
    assert run(lower, upper) == run(jnp.asarray(lower), jnp.asarray(upper)) == expected


@pytest.mark.parametrize("upper", [5, jnp.array(5)], ids=["static", "traced"])
def test_a_range_that_is_cut_short(upper):
    count = lambda **options: tl.fori_loop(1, upper, lambda i, n: n + 1, 0, **options)
    assert count(max_steps=4) == 4 and count(max_steps=3, throw=False) == 3
    with pytest.raises(RuntimeError, match="`max_steps=3` before `upper`"):
        count(max_steps=3)


def test_new_bounds_compile_nothing():
    body, bounds = (lambda i, n: n + i), [jnp.array(n) for n in (3, 5)]
    assert tl.fori_loop(0, bounds[0], body, 0).item() == 3
    with compilations() as events:
        assert tl.fori_loop(1, bounds[1], body, 0).item() == 10
    assert not events


def test_a_module_and_a_buffer_in_the_carry():
    def body(i, carry):
        return carry[0], carry[1].append(carry[0](i - 1.0))

    init = eqx.nn.Lambda(jax.nn.relu), tl.Buffer.empty(0.0, 4)
    assert tl.fori_loop(0, jnp.array(4), body, init)[1].data.tolist() == [0, 0, 1, 2]
    with pytest.raises(RuntimeError, match="overflowed"):
        tl.fori_loop(0, jnp.array(5), body, init)


@pytest.mark.slow
def test_a_symbolic_bound():
    fn = lambda xs: tl.fori_loop(1, xs.shape[0], lambda i, x: x * xs[i], 1.0)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), float)
    exported = jax.export.export(jax.jit(jax.grad(fn)))(spec)
    assert exported.call(jnp.array([2.0, 3.0, 4.0])).tolist() == [0, 4, 3]


@pytest.mark.parametrize(
    "lower, upper, error, match",
    [
        (0, 3.0, TypeError, "`upper` must be an integer scalar"),
        (True, 3, TypeError, "`lower` must be an integer scalar"),
        (0, np.arange(2), TypeError, "`upper` must be an integer scalar"),
        (np.int8(0), np.int16(3), TypeError, "one dtype"),
        (-1, np.uint8(3), ValueError, "uint8, which cannot hold `lower=-1`"),
        (0, 2**40, RuntimeError, "Nest two loops"),
        (0, 3, TypeError, r"changed `carry\['x'\]` from"),
    ],
)
def test_bad_arguments(lower, upper, error, match):
    with pytest.raises(error, match=match):
        tl.fori_loop(lower, upper, lambda i, c: {"x": jnp.ones(2)}, {"x": 0.0})
