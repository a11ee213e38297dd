"""`rewrite_loops` on other packages. `make test-clients` installs those and runs this file."""

import jax
import jax.numpy as jnp
import pytest

import treeloops as tl
from benchmarks.clients import nuts_chain, transport_cost

from .helpers import assert_close

pytestmark = [pytest.mark.usefixtures("relaxed"), pytest.mark.filterwarnings("ignore")]


@pytest.mark.timeout(900)
def test_mjx_learns_a_throw(tmp_path):
    from examples import robot

    disagreement, miss = robot.main(tmp_path)
    assert disagreement < 1e-9 and miss < 0.05
    assert (tmp_path / "robot.png").read_bytes().startswith(b"\x89PNG")


def test_sinkhorn():
    points, epsilons = jax.random.normal(jax.random.key(0), (3, 6, 2)), jnp.array([0.1, 3, 0.5])
    run = lambda fn: jax.jit(jax.vmap(jax.value_and_grad(fn)))(points, epsilons)
    assert_close(run(tl.rewrite_loops(transport_cost)), run(transport_cost), 1e-7)


def test_nuts():
    keys, starts = jax.random.split(jax.random.key(0), 3), jnp.linspace(-1, 1, 9).reshape(3, 3)
    chain = lambda key, start: nuts_chain(key, start, draws=3)
    run = lambda fn: jax.jit(jax.vmap(fn))(keys, starts)
    assert_close(run(tl.rewrite_loops(chain)), run(chain), 1e-7)
    slopes = jax.jit(jax.jacrev(tl.rewrite_loops(chain), 1))(keys[0], starts[0])
    assert_close(slopes, jax.jit(jax.jacfwd(chain, 1))(keys[0], starts[0]), 1e-7)
