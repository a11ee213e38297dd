"""Adjoints that users write. The one that clips is the one in docs/extending.md."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
import pytest
from jax import lax

import treeloops as tl

from ..helpers import DEFAULT, assert_close, compilations, each_lane, loop, repeat, tight
from ..snippets import ROOT, python_blocks

page = {"__name__": __name__}
exec(python_blocks((ROOT / "docs" / "extending.md").read_text())[0], page)
ClippedAdjoint = page["ClippedAdjoint"]


def clipped_slopes(a, steps, limit):
    """Of `x = a * x` from 1, in the start and in `a`, by hand."""
    cotangent, in_a = 1.0, 0.0
    for k in reversed(range(steps)):
        in_a += cotangent * a**k
        cotangent = min(a * cotangent, limit)
    return cotangent, in_a


@pytest.mark.parametrize("inner", [DEFAULT, tight()], ids=["default", "tight"])
def test_clipping_in_a_scan(inner):
    def final(x, a):
        step = lambda c, _: ((a * c[0], c[1] + 1, c[2]), None)
        return tl.scan(step, (x, 0, "static"), length=5, adjoint=ClippedAdjoint(3.0, inner))[0][0]

    assert final(1.0, 2.0) == 32
    assert_close(jax.grad(final, (0, 1))(1.0, 2.0), clipped_slopes(2.0, 5, 3.0))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("outside", ["grad", "vmap"])
def test_clipping_in_uneven_lanes_each_with_its_own_limit(outside):
    final = lambda a, n, limit: repeat(loop(ClippedAdjoint(limit)), n, lambda x: a * x, 1.0)
    a, steps, limits = jnp.array([2.0, 1.5, 3.0]), jnp.array([5, 2, 0]), jnp.array([3.0, 1.0, 1.0])
    if outside == "grad":
        got = jax.grad(lambda a: jax.vmap(final)(a, steps, limits).sum())(a)
    else:
        got = jax.vmap(jax.grad(final))(a, steps, limits)
    by_hand = lambda a, n, limit: clipped_slopes(float(a), int(n), float(limit))[1]
    assert_close(got, each_lane(by_hand, a, steps, limits))


class Descent(optx.AbstractMinimiser):
    """`y - gradient`, for ever."""

    rtol: float = 0.0
    atol: float = 0.0
    norm: object = optx.max_norm

    init = lambda self, *_: None
    terminate = lambda self, *_: (jnp.array(False), optx.RESULTS.successful)
    postprocess = lambda self, fn, y, aux, *_: (y, aux, {})

    def step(self, fn, y, args, options, state, tags):
        gradient, aux = jax.grad(fn, has_aux=True)(y, args)
        return y - gradient, None, aux


@pytest.mark.parametrize("minimise", [tl.minimise, optx.minimise])
def test_clipping_in_a_solve(minimise):
    def final(y0, a):
        fn, options = lambda y, a: (1 - a) * y**2 / 2, {"max_steps": 5, "throw": False}
        return minimise(fn, Descent(), y0, a, adjoint=ClippedAdjoint(3.0), **options).value

    assert_close(jax.grad(final, (0, 1))(1.0, jnp.array(2.0)), clipped_slopes(2.0, 5, 3.0))


@pytest.mark.slow
def test_clipping_the_iterations_of_lbfgs():
    def minimiser(a, limit):
        fn = lambda y, a: (y - 1) ** 2 + a * y**2
        return tl.minimise(fn, tl.LBFGS(), 0.0, a, adjoint=ClippedAdjoint(limit)).value

    slope = jax.jit(jax.grad(minimiser))
    assert_close(slope(1.0, 1e9), -0.25)
    assert abs(slope(1.0, 1e-9)) < 1e-6


def test_its_arrays_are_traced():
    step = lambda x, _: (2 * x, None)
    run = lambda limit: tl.scan(step, 1.0, length=3, adjoint=ClippedAdjoint(limit))
    first, second = jnp.array([1.0, 2.0])
    run(first)
    with compilations() as events:
        run(second)
    assert not events


class Custom(tl.AbstractAdjoint):
    fn: object = eqx.field(static=True)

    def run(self, loop):
        return self.fn(loop)


def on_lax(loop):
    indices = jnp.arange(loop.max_steps, dtype=jnp.int32)
    carry, ys = lax.scan(loop.step, loop.init, indices, reverse=loop.reverse)
    return tl.LoopResult(carry, ys, jnp.int32(loop.max_steps), jnp.array(True))


@pytest.mark.parametrize("reverse", [False, True])
def test_it_may_run_the_loop_itself(reverse):
    f, xs = lambda c, x: (c * x + 1, c), jnp.array([2.0, 3.0, 5.0])
    got = tl.scan(f, jnp.ones(()), xs, reverse=reverse, adjoint=Custom(on_lax))
    assert_close(got, lax.scan(f, 1.0, xs, reverse=reverse))


def test_it_may_change_the_condition_and_the_result():
    def stop_and_double(loop):
        result = DEFAULT.run(loop.replace(cond_fun=lambda x: x < 3))
        return result.replace(carry=2 * result.carry)

    x, info = loop(Custom(stop_and_double), with_info=True)(lambda x: x < 9, lambda x: x + 1, 0)
    assert (x, info.num_steps, info.max_steps_reached) == (6, 3, False)


def test_the_errors_of_a_run_that_it_does_not_return_are_raised():
    def body(x):
        return x + tl.Buffer.empty(0.0, 1).append(x).append(x, where=x == 0)[0] + 1

    twice = Custom(lambda loop: DEFAULT.run(loop.replace(init=DEFAULT.run(loop).carry)))
    assert loop(twice, 1)(lambda x: True, body, 1.0) == 7
    with pytest.raises(Exception, match="Buffer overflowed"):
        loop(twice, 1)(lambda x: True, body, 0.0).block_until_ready()


@pytest.mark.parametrize(
    "fn, message",
    [
        (lambda loop: loop.init, "`Custom.run` must return a `LoopResult`"),
        (lambda loop: DEFAULT.run(loop).replace(carry=(1, 2)), "the structure of `init`"),
        (lambda loop: DEFAULT.run(loop.replace(step=lambda c, i: c)), "`step` must return a pair"),
        (lambda loop: loop.replace(cond_fun=3), "`cond_fun` must be callable"),
    ],
)
def test_bad_adjoints(fn, message):
    with pytest.raises(TypeError, match=message):
        tl.scan(lambda c, _: (c, None), jnp.ones(2), length=2, adjoint=Custom(fn))


def test_explain_names_the_call_and_not_the_adjoint():
    adjoint = Custom(lambda loop: DEFAULT.run(loop))
    fn = lambda x: tl.scan(lambda x, _: (2 * x, None), x, length=3, adjoint=adjoint)[0]
    line = fn.__code__.co_firstlineno
    _, section = tl.explain(fn, jnp.ones(2)).split("\n\n")
    assert section.startswith(f"scan at test_extending.py:{line},")
