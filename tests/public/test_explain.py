"""`explain` gives a summary first, cites the user's own lines, and gives advice that works."""

import functools
import inspect
import re
import subprocess
import sys

import diffrax
import equinox as eqx
import equinox.internal as eqxi
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from jax import lax

import treeloops as tl

from ..helpers import DEFAULT, DIRECT, loop, repeat, scratch_bytes, widths
from ..snippets import ROOT

pytestmark = pytest.mark.usefixtures("on_a_cpu", "relaxed")

X = np.ones(2048)
STEPS, LANES = np.arange(64), np.ones((64, 3))
UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20}
Adjoint = tl.RecursiveCheckpointAdjoint


def sines(x, adjoint=DEFAULT, length=1000):
    return tl.scan(lambda x, _: (jnp.sin(x), None), x, length=length, adjoint=adjoint)[0]


def of_gradient(fn, *args):
    return tl.explain(jax.grad(lambda *args: jnp.sum(fn(*args))), *args)


def summary(report):
    return report.split("\n\n")[0]


def kept(report):
    number, unit = re.search(r"keeps? about ([\d.]+) (\w+)", summary(report)).groups()
    return float(number) * UNITS[unit]


def cited(report):
    """Returns every place that a report cites, whether it is a line or not."""
    return set(re.findall(r"(?:^\w+|- \w+|because of .*?) at (.+?)(?:[, ]|\.\s|\.$)", report, re.M))


def line(fn, offset=0):
    return f"test_explain.py:{inspect.getsourcelines(fn)[1] + offset}"


def leaf_lines(report):
    return dict(re.findall(r"^  (carry\S*), \S+: (.*)", report, re.M))


def test_the_summary_counts_the_loops_and_adds_up_their_memory():
    report = of_gradient(lambda x: sines(sines(x), DIRECT, 10), X)
    assert report.startswith("This function has 2 loops. Their gradients keep about ")
    parts = map(int, re.findall(r"(?:checkpoints|tape): (\d+) bytes", report))
    assert kept(report) == pytest.approx(sum(parts), rel=0.05)


def test_the_summary_of_a_function_with_no_gradient():
    assert summary(tl.explain(sines, X)).splitlines() == [
        "This function has 1 loop. No backward pass runs through it, so nothing is kept.",
        "Nothing was found that costs extra time.",
    ]


def test_the_summary_sets_host_memory_apart():
    report = of_gradient(sines, X, Adjoint(4, tape_bytes=0, offload=True))
    assert "about 64.0 KiB in host memory, and 0 bytes on the device" in summary(report)


def test_the_summary_counts_each_run_inside_a_lax_scan():
    def outer(wrap):
        step = wrap(lambda x, _: (sines(x, length=20), None))
        return lambda x: lax.scan(step, x, length=30)[0].sum()

    for wrap, is_multiplied in ((lambda f: f, True), (jax.checkpoint, False)):
        report = of_gradient(outer(wrap), X)
        assert ("each of the 30 steps of a `lax.scan`" in summary(report)) == is_multiplied
        assert kept(report) <= scratch_bytes(jax.grad(outer(wrap)), X) <= 3 * kept(report)


def test_the_advice_on_the_replays_of_a_scan_works():
    (advice,) = summary(of_gradient(sines, X)).splitlines()[2:]
    assert advice.startswith(f"  - scan at {line(sines, 1)} replays")
    assert "`adjoint=tl.DirectAdjoint()`, which keeps about 15.6 MiB" in advice
    followed = of_gradient(sines, X, DIRECT)
    assert "about 15.6 MiB.\nNothing was found" in followed and "replayed: no" in followed


def test_the_advice_on_the_replays_of_a_while_loop_works():
    fn = lambda x, adjoint: repeat(loop(adjoint, None), 5, jnp.sin, x)
    step = re.search(r"tape_bytes=\.\.\.\)` with (\d+) bytes", summary(of_gradient(fn, X, DEFAULT)))
    followed = of_gradient(fn, X, Adjoint(tape_bytes=500 * int(step[1])))
    assert "replayed: no, if the loop ends within 500 steps" in followed


def test_the_summary_names_a_write_that_is_not_in_place():
    def fill(a, detach):
        step = lambda i, c: (detach(c[0].at[i].set(c[1])), c[1] * c[0][i + 1])
        return tl.fori_loop(0, 9, step, (X, a))[1]

    cost = f"cannot update carry[0] in place, because of `stop_gradient` at {line(fill, 1)}. Apply"
    assert cost in summary(of_gradient(fill, np.float64(1), lax.stop_gradient))
    assert "carry[0]" not in of_gradient(fill, np.float64(1), lambda x: x)


def test_only_a_leaf_with_a_cost_has_a_line():
    def fn(x):
        def step(i, c):
            x, written = jnp.sin(c["copied"]), c["written"].at[i].set(c["copied"][0])
            return c | {"copied": x, "written": written, "appended": c["appended"].append(x[0])}

        init = dict.fromkeys(["copied", "unchanged", "written"], x)
        final = tl.fori_loop(0, 1000, step, init | {"appended": tl.Buffer.empty(x[0], 1000)})
        return final["written"][5] + final["appended"][-1] + final["unchanged"][0]

    assert list(leaf_lines(of_gradient(fn, X))) == ["carry['copied']"]
    assert not leaf_lines(tl.explain(fn, X))


def minimised(x, adjoint):
    return tl.minimise(lambda y, x: jnp.sum((y - x) ** 4), tl.LBFGS(), X, x, adjoint=adjoint).value


def settled(x, adjoint):
    return tl.fixed_point(lambda y, x: jnp.cos(y) * x, tl.Anderson(), X, x, adjoint=adjoint).value


ITERATION, contraction = optx.FixedPointIteration(1e-3, 1e-3), lambda y, x: jnp.cos(y) * x


def by_optimistix(x, adjoint):
    return optx.fixed_point(contraction, ITERATION, X, x, adjoint=adjoint).value


def windowed(x, _):
    return tl.sliding_window_map(jnp.prod, x, window=3)


@pytest.mark.parametrize(
    "fn, adjoint",
    [
        (minimised, tl.ImplicitAdjoint()),
        (settled, DEFAULT),
        (by_optimistix, DEFAULT),
        (windowed, None),
    ],
)
def test_a_call_through_a_library_is_one_loop_at_the_users_line(fn, adjoint):
    report = of_gradient(fn, X, adjoint)
    assert report.startswith("This function has 1 loop.") and cited(report) == {line(fn, 1)}


def test_each_call_of_a_jitted_library_function_has_its_own_line():
    def twice(x):
        x = optx.fixed_point(contraction, ITERATION, X, x, adjoint=DEFAULT).value
        return optx.fixed_point(contraction, ITERATION, X, x, adjoint=DEFAULT).value

    report = of_gradient(twice, X)
    assert cited(report) == {line(twice, 1), line(twice, 2)}
    assert report.count("replayed:") == 2


def test_a_diffrax_solve_cites_no_line_and_no_setting_but_the_users():
    term, saveat = diffrax.ODETerm(lambda t, y, _: -jnp.sin(y)), diffrax.SaveAt(ts=[0.5, 1])
    options = {"saveat": saveat, "adjoint": tl.diffrax_adjoint()}
    solve = lambda y: diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.1, y, **options).ys
    report = of_gradient(solve, X)
    assert report.startswith("This function has 1 loop.") and "carry.y" in leaf_lines(report)
    assert cited(report) == {line(solve)}
    assert "`adjoint=tl.diffrax_adjoint(" in summary(report) and "`tape_bytes" not in report


def test_a_copy_inside_a_library_has_the_line_that_calls_the_library():
    linear, norm = eqx.nn.Linear(128, 128, key=jax.random.key(0)), flax.linen.RMSNorm(1, None)
    weights = norm.init(jax.random.key(0), X[:128])

    @eqx.filter_jit
    def jitted(x):
        return jnp.cos(x)

    def step(carry, _):
        a, b, c, d = map(jnp.sin, carry)
        a = jnp.where(a > 0, a, b)
        b = linear(b)
        c = norm.apply(weights, c)
        return (a, b, c, jitted(d)), None

    report = of_gradient(lambda x: sum(tl.scan(step, (x,) * 4, length=10_000)[0]), X[:128])
    places = [text.removesuffix(".").split(" at ")[1] for text in leaf_lines(report).values()]
    assert places == [line(step, 2), line(step, 3), line(step, 4), line(jitted.__wrapped__, 2)]


def test_an_operation_with_no_line_of_the_users_has_that_of_its_loop():
    fn = lambda x: tl.bounded_while_loop(jnp.any, jnp.sin, x, max_steps=None)
    assert leaf_lines(of_gradient(fn, X))["carry"].endswith(f"`sin` at {line(fn)}.")


def test_a_loop_with_no_line_of_the_users_has_that_of_explain():
    fn = functools.partial(tl.bounded_while_loop, jnp.any, jnp.sin, max_steps=3)
    explained = lambda: tl.explain(fn, X)
    assert cited(explained()) == {line(explained)}


PROGRAM = """import jax, jax.numpy as jnp, treeloops as tl
step = lambda x, _: (jnp.sin(x), None)
total = lambda x: tl.scan(step, x, length=5000)[0].sum()
report = tl.explain(jax.grad(total), jnp.ones(2048))
"""


def test_code_that_is_run_by_exec():
    exec(PROGRAM, names := {})
    assert cited(names["report"]) == {"<string>:2", "<string>:3"}


@pytest.mark.slow
def test_code_that_is_run_from_the_command_line():
    command = [sys.executable, "-c", f"{PROGRAM}print(report)"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert cited(report) == {"<string>:2", "<string>:3"}


def installed(source):
    """Returns the function `fn` of `source`, as if it were in an unknown installed library."""
    names = {"tl": tl, "jnp": jnp, "eqxi": eqxi}
    exec(compile(source, "/venv/site-packages/library/layers.py", "exec"), names)
    return names["fn"]


def test_an_installed_package_is_cited_only_if_the_user_has_no_line():
    fn = installed("fn = lambda x: tl.fori_loop(0, 3, lambda _, x: jnp.sin(x), x)")
    calls_it = lambda x: jax.jit(fn)(x)
    assert cited(tl.explain(calls_it, X)) == {line(calls_it)}
    assert cited(tl.explain(fn, X)) == {"layers.py:1"}


def uneven(body=jnp.sin, **options):
    return jax.vmap(lambda x, n: repeat(loop(**options), n, body, x))


def lanes_line(fn):
    return re.search(r"lanes: (.*)", tl.explain(fn, LANES, STEPS))[1]


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, eqx.filter_jit], ids=["plain", "jit", "filter_jit"]
)
def test_an_unknown_library_may_mix_lanes(wrap):
    body = installed("fn = lambda x: x * eqxi.unvmap_max(x[0].astype(int))")
    assert lanes_line(uneven(wrap(body), batch_size=8)).endswith("since `unvmap_max` mixes them.")


def test_lanes_that_cannot_be_regrouped_are_in_the_summary_with_the_reason():
    fn = jax.grad(lambda x, n: uneven(adjoint=DIRECT, batch_size=8)(x, n).sum())
    how = "lanes together until the slowest is done, since the tape holds every step of them all."
    assert f"runs all 64 {how}" in summary(tl.explain(fn, LANES, STEPS))


def test_lanes_that_take_the_same_steps_cost_nothing():
    report = tl.explain(jax.vmap(sines), LANES)
    assert "Nothing was found" in summary(report)
    assert "lanes: All 64 lanes run together, since they share one number of steps." in report


def test_regrouping_is_told_in_whole_sentences():
    with widths(4, 22, 12):
        assert lanes_line(uneven()).startswith(
            "64 lanes run together until 22 are left, then for 12 more steps. "
            "The rest run 4 at a time."
        )


def test_steps_that_run_in_groups_are_said_to_be_replayed():
    fn = jax.grad(lambda x, n: uneven(max_steps=64, batch_size=8)(x, n).sum())
    assert "replayed: yes" in tl.explain(fn, LANES, STEPS)


def settings_in(report):
    """Returns the settings that the sections mention. The summary may also recommend others."""
    sections = report.partition("\n\n")[2]
    return set(re.findall(r"`((?:checkpoints|\w+_bytes|batch_size|\w+Adjoint)[^`]*)`", sections))


@pytest.mark.parametrize(
    "adjoint, expected",
    [
        (DEFAULT, set()),
        (tl.ReversibleAdjoint(lambda x, _: jnp.arcsin(x)), set()),
        (Adjoint(checkpoints=4), {"checkpoints=4"}),
        (Adjoint(tape_bytes=2**16), {"tape_bytes=65536"}),
        (Adjoint(max_bytes=2**17), {"max_bytes=131072"}),
        (DIRECT, {"DirectAdjoint"}),
    ],
)
def test_only_the_settings_that_were_given_are_mentioned(adjoint, expected):
    assert settings_in(of_gradient(sines, X, adjoint)) == expected


def test_our_own_settings_for_inner_loops_are_not_mentioned():
    def write(i, table):
        return table.at[i].set(jnp.sin(table[i - 1]))

    def with_a_lax_scan(x):
        return tl.fori_loop(0, 9, lambda i, x: lax.fori_loop(1, 4, write, x), x)

    def with_a_log_of_reads(x, n):
        return tl.fori_loop(0, 300, lambda i, x: tl.fori_loop(i, i + n, write, x), x)

    report = of_gradient(with_a_lax_scan, X)
    assert "lax.scan at" in report and not settings_in(report)
    report = of_gradient(with_a_log_of_reads, np.ones(2**16), np.int64(2))
    assert "its reads are logged" in report and not settings_in(report)


def test_the_summary_counts_a_large_buffers_cotangent():
    def last(x):
        step = lambda c: (jnp.sin(c[0]), c[1].append(c[0]))
        init = x, tl.Buffer.empty(x, 4096)
        return tl.bounded_while_loop(lambda c: c[0][0] > 0.1, step, init, max_steps=4096)[1][-1]

    report = tl.explain(jax.grad(lambda x: last(x).sum()), jnp.ones(256, jnp.float32))
    assert "cotangents take at least 4.0 MiB more" in report.splitlines()[0]
