"""A second derivative keeps our rules, although the `scan` of JAX 0.10.2 drops `custom_jvp`s."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import treeloops as tl

from ..helpers import assert_close, loop, slow


def curvature(scan, inner):
    return jax.jit(
        jax.grad(jax.grad(lambda a: scan(lambda x, _: (a * inner(x) ** 2, None), a, length=2)[0]))
    )(0.9)


def test_a_truncated_loop_in_a_scan():
    def twice(x):
        step = lambda c: (c[0] + 1, jnp.sin(c[1]))
        return loop(tl.TruncatedAdjoint(2), 6)(lambda c: c[0] < 2, step, (0, x))[1]

    assert_close(curvature(lax.scan, twice), curvature(lax.scan, lambda x: jnp.sin(jnp.sin(x))))


@pytest.mark.parametrize("scan", [slow(lax.scan), slow(tl.scan)])
def test_a_solve_in_a_scan_is_right_or_refused(scan):
    solver = tl.Anderson(history_length=0)
    root = lambda x: tl.fixed_point(lambda y, x: (y + jnp.sin(x)) / 2, solver, 0.0, x).value
    try:
        got = curvature(scan, root)
    except NotImplementedError as error:
        assert (
            scan is lax.scan and jax.__version_info__ < (0, 12) and "treeloops.scan" in str(error)
        )
    else:
        assert_close(got, curvature(lax.scan, jnp.sin))
