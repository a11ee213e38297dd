"""A derivative rule that communicates, among devices or lanes that stop at different steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from ..helpers import DEFAULT, DIRECT, assert_close, loop, repeat, slow, tight

pytestmark = pytest.mark.timeout(120)
STEPS = np.array([1, 3])


def on_devices(member, check_vma=True, kind=jax.sharding.AxisType.Auto):
    return jax.shard_map(
        lambda w, x, n: member(w, x[0], n[0])[None],
        mesh=jax.make_mesh((2,), ("i",), (kind,)),
        in_specs=(P(), P("i"), P("i")),
        out_specs=P("i"),
        check_vma=check_vma,
    )


def product_with(rule):
    """`w * x`, with the cotangents `rule(w, x, g)`."""
    op = jax.custom_vjp(lambda w, x: w * x)
    op.defvjp(lambda w, x: (w * x, (w, x)), lambda residuals, g: rule(*residuals, g))
    return op


total = lambda x: lax.psum(x, "i")
total_with_a_rule = jax.custom_jvp(total)
total_with_a_rule.defjvps(lambda t, *_: total(t))

# Each sums over the devices.
SUMS = {
    "psum": total,
    "pmean": lambda x: 2 * lax.pmean(x, "i"),
    "in a jit": jax.jit(total),
    "in a scan": lambda x: lax.scan(lambda _, x: (None, total(x)), None, x[None])[1][0],
    "in a while": lambda x: repeat(lax.while_loop, 1, lambda _: total(x), 0.0),
    "in a loop": lambda x: repeat(loop(), 1, lambda _: total(x), 0.0),
    "in a rule": total_with_a_rule,
}


@pytest.mark.parametrize("adjoint", [DEFAULT, slow(tight()), slow(DIRECT)])
@pytest.mark.parametrize("name", [name if i < 2 else slow(name) for i, name in enumerate(SUMS)])
def test_a_finished_device_adds_nothing_to_the_sum_in_a_rule(name, adjoint):
    times = product_with(lambda w, x, g: (SUMS[name](g * x + 1), g * w))
    ours = on_devices(lambda w, x, n: repeat(loop(adjoint), n, lambda x: times(w, x), x))
    # Each of the four steps that are taken gives 1 + 1.
    assert jax.jit(jax.grad(lambda w: ours(w, jnp.ones(2), STEPS).sum()))(1.0) == 8


@pytest.mark.parametrize(
    "call", [jax.checkpoint, slow(lambda f: lambda w, x: repeat(loop(), 1, lambda x: f(w, x), x))]
)
def test_a_rule_is_found_inside_a_call(call):
    times = call(product_with(lambda w, x, g: (total(g * x + 1), g * w)))
    ours = on_devices(lambda w, x, n: repeat(loop(), n, lambda x: times(w, x), x))
    assert jax.jit(jax.grad(lambda w: ours(w, jnp.ones(2), STEPS).sum()))(1.0) == 8


@pytest.mark.heavy
def test_an_ordinary_rule_keeps_its_derivatives_of_both_orders():
    times = product_with(lambda w, x, g: (total(g * x), g * w))
    ours = on_devices(lambda w, x, n: repeat(loop(tight()), n, lambda x: times(w, x), x))
    slope = jax.grad(lambda w: ours(w, jnp.array([2.0, 5.0]), STEPS).sum())
    # The derivatives of 2 w + 5 w ** 3.
    assert_close(jax.jit(jax.value_and_grad(slope))(0.7), (2 + 15 * 0.7**2, 30 * 0.7))


@pytest.mark.parametrize("members", ["devices", "named lanes", slow("no check_vma")])
def test_a_rule_whose_function_does_not_communicate_puts_members_in_lockstep(members):
    times = product_with(lambda w, x, g: (None, g * total(1 + 0 * g) * lax.pmax(-x, "i")))
    member = lambda w, x, n: repeat(loop(), n, lambda x: times(2.0, x), x)
    ours = on_devices(member, check_vma=members == "devices")
    if members == "named lanes":
        ours = jax.vmap(member, (None, 0, 0), axis_name="i")
    slopes = jax.jit(jax.grad(lambda x: ours(1.0, x, STEPS).sum()))(jnp.array([1.0, 3.0]))
    # Both take the first step, from 1 and 3. The second goes on alone, from 6 and then 12.
    assert_close(slopes, np.array([2 * -1, 2 * -1 * -6 * -12.0]))


@pytest.mark.heavy
def test_a_finished_device_adds_nothing_to_an_unreduced_cotangent():
    times = product_with(lambda w, x, g: (lax.pcast(g * x + 1, "i", to="unreduced"), g * w))

    def member(w, x, n):
        w, everyone = lax.pcast(w, "i", to="reduced"), lambda x: 0 * total(lax.stop_gradient(x))
        return repeat(loop(), n, lambda x: times(w, x) + everyone(x), x)

    with jax.set_mesh(jax.make_mesh((2,), ("i",))):
        ours = on_devices(member, kind=jax.sharding.AxisType.Explicit)
        x, steps = jax.device_put((np.ones(2), STEPS), P("i"))
        assert jax.jit(jax.grad(lambda w: ours(w, x, steps).sum()))(1.0) == 8


def test_a_collective_that_cannot_be_masked_raises():
    solved = lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: b + 0 * total(b))
    times = product_with(lambda w, x, g: (total(solved(g * x)), g * w))
    ours = on_devices(lambda w, x, n: repeat(loop(), n, lambda x: times(w, x), x))
    with pytest.raises(ValueError, match="communicates inside `custom_linear_solve`.*pcast"):
        jax.jit(jax.grad(lambda w: ours(w, jnp.ones(2), STEPS).sum()))(1.0)
