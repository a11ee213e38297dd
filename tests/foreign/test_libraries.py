"""`rewrite_loops` on JAX's, Optax's and Equinox's own iterative code."""

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.scipy.sparse import linalg

import treeloops as tl
from benchmarks.clients import by_bfgs

from ..helpers import assert_close, slow

pytestmark = [pytest.mark.usefixtures("relaxed"), pytest.mark.heavy]


@pytest.mark.parametrize("solve", [linalg.cg, slow(linalg.bicgstab), slow(linalg.gmres)])
def test_an_iterative_linear_solve(solve):
    matrix = lambda shift: shift * jnp.eye(5) + 1 / (1 + jnp.add.outer(*[jnp.arange(5.0)] * 2))
    ours = tl.rewrite_loops(lambda shift: solve(matrix(shift), jnp.ones(5), tol=1e-12)[0].sum())
    exact = lambda shift: jnp.linalg.solve(matrix(shift), jnp.ones(5)).sum()
    run = lambda fn: jax.jit(jax.vmap(jax.value_and_grad(fn)))(jnp.array([0.1, 9.0]))
    assert_close(run(ours), run(exact), 1e-8)


def by_optax(a):
    loss, solver = lambda x: (a - x[0]) ** 2 + 10 * (x[1] - x[0] ** 2) ** 2, optax.lbfgs()

    def step(_, carry):
        x, state = carry
        value, slope = jax.value_and_grad(loss)(x)
        update, state = solver.update(slope, state, x, value=value, grad=slope, value_fn=loss)
        return x + update, state

    return lax.fori_loop(0, 4, step, (jnp.zeros(2), solver.init(jnp.zeros(2))))[0]


@pytest.mark.slow
@pytest.mark.parametrize("fn", [by_bfgs, by_optax])
def test_a_line_search(fn):
    a = jnp.array(1.5)
    assert_close(jax.jit(jax.jacrev(tl.rewrite_loops(fn)))(a), jax.jit(jax.jacfwd(fn))(a), 1e-7)


@pytest.mark.parametrize("kind", ["lax", slow("bounded"), slow("checkpointed")])
def test_the_loops_of_equinox(kind):
    def sqrt(a):
        going, step = lambda x: jnp.abs(x * x - a) > 1e-12, lambda x: (x + a / x) / 2
        return eqxi.while_loop(going, step, a, max_steps=32, kind=kind)

    a = jnp.array([4.0, 90.0])
    got = jax.jit(jax.vmap(jax.value_and_grad(tl.rewrite_loops(sqrt))))(a)
    assert_close(got, (a**0.5, 0.5 / a**0.5))
