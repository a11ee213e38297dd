"""With its defaults, `ReversibleAdjoint` is within 1% of `lax.scan`'s gradient, or it raises."""

import functools
import os
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import treeloops as tl
from treeloops._ir.errors import check_figures

from ..helpers import assert_close, scratch_bytes
from ..snippets import ROOT

F32 = np.float32


def scan(f, inverse, init, xs, **options):
    """Without an `inverse`, it is the oracle."""
    if inverse is None:
        return lax.scan(f, init, xs)
    return tl.scan(f, init, xs, adjoint=tl.ReversibleAdjoint(inverse, **options))


def gradients(loss):
    """Ours and the oracle's. The last argument of `loss` says which."""
    return [jax.jit(jax.grad(functools.partial(loss, ours=x))) for x in (True, False)]


def error_of(ours, oracle, *args):
    """The largest error as a share of the largest entry, in any leaf. `None` if it raised."""
    try:
        got = jax.block_until_ready(ours(*args))
    except Exception as error:
        assert "ReversibleAdjoint" in str(error)
        return None
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(oracle(*args)))
    return np.max([abs(a - b).max() / abs(b).max() for a, b in pairs])


def is_right_or_raises(*args):
    error = error_of(*args)
    return error is None or error < 0.01


def relaxation(a, offset, pushes, ours):
    f = lambda x, push: (offset + a * (x - offset) + push, x - offset)
    inverse = lambda x, push: offset + (x - push - offset) / a
    return jnp.sum(scan(f, inverse if ours else None, offset, pushes)[1] ** 2)


@pytest.mark.parametrize("steps", [60, 80])
@pytest.mark.slow_after(1)
def test_an_offset_hides_no_drift(steps):
    args = F32(0.9), F32(101325), np.sin(np.arange(steps, dtype=F32))
    with pytest.raises(Exception, match=r"drifted: the gradient is off by .*`carry`.*checkpoints"):
        jax.block_until_ready(gradients(relaxation)[0](*args))
    assert error_of(*gradients(relaxation), *map(np.float64, args)) < 1e-5


def test_a_small_entry_is_held_to_its_own_size():
    def loss(a, ours):
        f = lambda x, push: (a * x + push, x**2)
        inverse = lambda x, push: (x - push) / a
        pushes = np.sin(np.arange(50, dtype=F32))[:, None] * F32([[1e4, 1e-4]])
        return scan(f, inverse if ours else None, jnp.zeros(2, F32), pushes)[1].sum()

    ours, oracle = gradients(loss)
    np.testing.assert_allclose(ours(F32([0.99, 0.95])), oracle(F32([0.99, 0.95])), 1e-3)
    with pytest.raises(Exception, match="drifted"):
        jax.block_until_ready(ours(F32([0.99, 0.7])))


def test_an_error_that_cancels_between_two_checks_raises():
    def loss(x, slip, ours):
        f = lambda x, k: (x + F32(0.01), jnp.where(k == 503, jnp.sin(x), 0))
        inverse = lambda x, k: x - F32(0.01) + jnp.select([k == 503, k == 502], [slip, -slip])
        return scan(f, inverse if ours else None, x, jnp.arange(1000))[1].sum()

    pair = gradients(loss)
    assert error_of(*pair, F32(1), F32(0)) < 1e-3
    with pytest.raises(Exception, match="does not undo the step"):
        jax.block_until_ready(pair[0](F32(1), F32(1)))


def test_a_gradient_that_is_only_rounding_is_no_false_alarm():
    """The normalisation removes `shift`, whose gradient is therefore zero."""
    rng = np.random.default_rng(0)
    x, weights = F32(rng.normal(size=(5, 12))), F32(rng.normal(size=(8, 12, 12)) / 8)

    def loss(parameters, ours):
        weights, shift = parameters
        block = lambda x, w: jnp.tanh(jax.nn.standardize(x + shift) @ w)
        f = lambda c, w: ((c[1], c[0] + block(c[1], w)), None)
        inverse = lambda c, w: (c[1] - block(c[0], w), c[0])
        return jnp.sum(jnp.sin(scan(f, inverse if ours else None, (x, x), weights)[0][1]))

    pair = gradients(loss)
    for shift in F32(rng.normal(size=100)):
        assert_close(*(run((weights, shift)) for run in pair), 1e-4)


def test_an_infinite_slope_at_a_constant_start_is_no_false_alarm():
    def loss(a, ours):
        force = lambda q: a + 0.01 * a * jnp.sqrt(jnp.sum(q**2))
        f = lambda c, _: ((c[1], c[0] + force(c[1])), None)
        inverse = lambda c, _: (c[1] - force(c[0]), c[0])
        rest = jnp.zeros(2), jnp.zeros(2)
        return scan(f, inverse if ours else None, rest, jnp.arange(10))[0][1].sum()

    assert error_of(*gradients(loss), 1.0) < 1e-9


def with_rule(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return identity


RULES = {
    "clips": lambda g: jnp.clip(g, -3, 3),
    "adds": lambda g: g + 1,
    "scales": lambda g: g / 2,
}


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
@pytest.mark.slow_after(2)
def test_a_custom_rule_hides_no_drift(rule):
    pushes, identity = np.sin(np.arange(60, dtype=F32)), with_rule(rule)

    def loss(a, offset, ours):
        f = lambda x, push: (offset + a * identity(x - offset) + push, (x - offset) ** 2)
        inverse = lambda x, push: offset + (x - push - offset) / a
        return scan(f, inverse if ours else None, offset, pushes)[1].sum()

    pair = gradients(loss)
    assert error_of(*pair, F32(0.99), F32(0)) < 1e-3
    assert is_right_or_raises(*pair, F32(0.9), F32(101325))


def test_with_rtol_a_rule_that_is_not_linear_still_uses_the_inverse():
    identity, x = with_rule(RULES["clips"]), jnp.linspace(0, 1, 2**12)

    def loss(x, slip, ours=True, rtol=1e-6):
        f = lambda c, _: ((c[1], c[0] + 0.1 * jnp.sin(identity(c[1]))), None)
        inverse = lambda c, _: (c[1] - 0.1 * jnp.sin(c[0]) + slip, c[0])
        return scan(f, inverse if ours else None, (x, x), jnp.arange(30), rtol=rtol)[0][1].sum()

    pair = gradients(loss)
    assert error_of(*pair, x, 0.0) < 1e-9 and error_of(*pair, x, 1e-3) is None
    assert scratch_bytes(pair[0], x, 0.0) <= 10 * 2 * x.nbytes


STEPS, ENTRIES = 96, 3


class Oscillators(NamedTuple):
    """Coupled pendulums, each with its own unit, offset and trend."""

    unit: np.ndarray
    offset: np.ndarray
    trend: np.ndarray
    # The factor on the velocities at each step.
    damping: np.ndarray
    pushes: np.ndarray
    # Each step's weight in the loss.
    weights: np.ndarray
    steps: np.ndarray


def draw(rng, healthy):
    powers = lambda low, high: 10 ** rng.uniform(low, high, ENTRIES)
    sometimes = lambda x: x * (rng.random() < 0.4 and not healthy)
    unit, steps, k = powers(-4, 4), rng.integers(20, STEPS + 1), np.arange(STEPS)
    rate = rng.uniform(0, 0.01) + sometimes(rng.uniform(0, 0.5))
    # Growth and then damping: going back, errors grow and then shrink before the checkpoint.
    damping = np.exp(-rate * np.where((k < steps / 2) & sometimes(True), -1, 1))
    offset, trend = unit * (1 + sometimes(powers(1, 6))), unit * sometimes(powers(-1, 4))
    weights = rng.uniform(0.5, 1, STEPS) * (k >= sometimes(steps - 1))
    fields = unit, offset, trend, damping, rng.normal(size=STEPS) / 50, weights
    return Oscillators(*map(F32, fields), np.int32(steps))


def swing(parameters, case, ours, stops_early=False, checkpoints=1):
    stiffness, start = parameters
    angle = lambda x, k: (x - case.offset - k.astype(F32) * case.trend) / case.unit

    def force(x, k):
        own = angle(x, k)
        return case.pushes[k] - stiffness * jnp.sin(own) + 0.02 * (jnp.roll(own, 1) - own)

    def f(state, k):
        x, v = state
        v = case.damping[k] * v + force(x, k)
        return (x + case.unit * v + case.trend, v), case.weights[k] * jnp.sum(angle(x, k) ** 2)

    def inverse(state, k):
        x = state[0] - case.trend - case.unit * state[1]
        return x, (state[1] - force(x, k)) / case.damping[k]

    case = jax.tree.map(jnp.asarray, case)
    init, ks = (
        (case.offset + case.unit * start, jnp.zeros_like(start)),
        jnp.arange(STEPS, dtype="i4"),
    )
    if ours and stops_early:
        rows = tl.Buffer.from_arrays(ks, case.steps)
        return scan(f, inverse, init, rows, checkpoints=checkpoints)[1].data.sum()
    ys = scan(f, inverse if ours else None, init, ks, checkpoints=checkpoints)[1]
    return jnp.sum(ys, where=ks < (case.steps if stops_early else STEPS))


@pytest.mark.parametrize(
    "stops_early, checkpoints, lanes", [(False, 1, 0), (True, 3, 4), (True, 1, 0), (False, 5, 4)]
)
@pytest.mark.slow_after(2)
@pytest.mark.heavy
def test_random_bodies(stops_early, checkpoints, lanes):
    rng = np.random.default_rng(0)
    pair = gradients(functools.partial(swing, stops_early=stops_early, checkpoints=checkpoints))
    ours, oracle = (jax.jit(jax.vmap(x)) for x in pair) if lanes else pair

    def error(healthy):
        """Under `vmap`, that of one lane among healthy ones."""
        parameters = lambda: tuple(F32(rng.uniform(0.05, 0.2, (2, ENTRIES))))
        args = parameters(), draw(rng, healthy)
        if not lanes:
            return error_of(ours, oracle, *args)
        others = [(parameters(), draw(rng, True)) for _ in range(lanes - 1)]
        args = jax.tree.map(lambda *xs: np.stack(xs), args, *others)
        first = lambda run: lambda *args: jax.tree.map(lambda x: np.asarray(x)[0], run(*args))
        return error_of(first(ours), first(oracle), *args)

    assert all(x is not None and x < 0.01 for x in (error(True) for _ in range(40)))
    errors = [error(False) for _ in range(120)]
    returned = [x for x in errors if x is not None]
    assert np.max(returned) < 0.01 and 20 < len(returned) < 110


def test_a_gradient_whose_terms_nearly_cancel():
    pushes = np.sin(np.arange(60, dtype=F32))

    def loss(a, target, ours):
        f = lambda x, push: (10 + a * (x - 10) + push, (x - 10) ** 2 - target * a)
        inverse = lambda x, push: 10 + (x - push - 10) / a
        return scan(f, inverse if ours else None, F32(10), pushes)[1].sum()

    ours, oracle = gradients(loss)
    level = oracle(F32(0.93), F32(0)) / 60
    shares = 1 - np.logspace(0, -4, 9, dtype=F32)
    errors = [error_of(ours, oracle, F32(0.93), share * level) for share in shares]
    assert errors[0] < 1e-3 and all(x is None or x < 0.01 for x in errors)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.slow_after(1)
def test_a_wave_that_has_not_reached_every_device_is_no_false_alarm(check_vma):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    shift = lambda x, by: lax.ppermute(x, "d", [(i, (i + by) % 4) for i in range(4)])

    def device(speed, u, ours):
        def f(state, _):
            old, u = state
            wide = jnp.concatenate([shift(u[-1:], 1), u, shift(u[:1], -1)])
            return (u, 2 * u - old + speed**2 * (wide[2:] + wide[:-2] - 2 * u)), u

        inverse = lambda state, _: f(state[::-1], None)[0][::-1]
        return jnp.sum((scan(f, inverse if ours else None, (u, u), jnp.arange(30))[1] - 1) ** 2, 0)

    def loss(speed, ours):
        specs = {"in_specs": jax.P("d"), "out_specs": jax.P("d"), "check_vma": check_vma}
        run = jax.shard_map(functools.partial(device, ours=ours), mesh=mesh, **specs)
        return run(speed, jnp.zeros(80, F32).at[10].set(1)).sum()

    assert error_of(*gradients(loss), np.linspace(0.4, 0.6, 80, dtype=F32)) < 1e-3


@pytest.mark.filterwarnings("ignore:Implicit conversion of an array to a dtype")  # Equinox's own
def test_an_error_that_the_platform_swallows_is_raised_again(monkeypatch):
    """A TPU goes on after an error in a callback. Equinox's check is made to stop there."""
    real, seen = jax.pure_callback, []

    def swallowing(fn, result, *args):
        def quietly(*args):
            try:
                return fn(*args)
            except RuntimeError as error:
                seen.append(str(error))
                return np.zeros((), bool)

        return real(quietly, result, *args)

    monkeypatch.setattr(jax, "pure_callback", swallowing)
    monkeypatch.setattr("builtins.input", seen.append)
    message = lambda figures: "no figures" if figures is None else f"off by {figures}"
    run = jax.jit(lambda flag: check_figures(flag, lambda: jnp.array(3), message))
    assert not run(False) and not seen
    assert run(True) and seen[0] == "off by 3" and seen[-1].startswith("no figures")


def only_the_failed_lane_is_nan():
    pushes, offsets = np.sin(np.arange(60, dtype=F32)), F32([0, 101325, 0])
    a = F32([0.99, 0.9, 0.5])
    got, expected = (jax.vmap(x, (0, 0, None))(a, offsets, pushes) for x in gradients(relaxation))
    assert abs(got[0] / expected[0] - 1) < 1e-3 and np.isnan(got[1:]).all()


@pytest.mark.heavy
def test_errors_as_nan_spare_the_other_lanes():
    code = f"import {__name__} as tests; tests.only_the_failed_lane_is_nan()"
    environment = os.environ | {"EQX_ON_ERROR": "nan"}
    options = {"cwd": ROOT, "env": environment, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "-c", code], **options)
    assert result.returncode == 0, result.stderr
