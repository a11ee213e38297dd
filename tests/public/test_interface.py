"""What users' programs rely on: names, signatures, static types and messages."""

import inspect
import re
import subprocess
import sys

import pytest

import treeloops as tl

from ..snippets import ROOT

WINDOW = "stride=1, dilation=1, padding='valid', fill_value=0, axis=0, "
WINDOW += "mode='constant', times=None, duration=None"
ADJOINT = "adjoint=RecursiveCheckpointAdjoint()"
ENDING = "throw=False, with_info=False, progress=False"
SIGNATURES = {
    "bounded_while_loop": f"cond_fun, body_fun, init, *, max_steps, {ADJOINT}, {ENDING}, "
    "batch_size=None",
    "scan": f"f, init, xs=None, *, length=None, reverse=False, unroll=1, {ADJOINT}, "
    "progress=False, batch_size=None",
    "scan_while": f"cond_fun, f, init, xs=None, *, length=None, {ADJOINT}, with_info=False, "
    "progress=False, batch_size=None",
    "fori_loop": f"lower, upper, body_fun, init, *, max_steps=None, {ADJOINT}, throw=True, "
    "progress=False, batch_size=None",
    "diffrax_adjoint": f"{ADJOINT}, *, batch_size=None",
    "rewrite_loops": f"fn=..., *, max_steps=None, {ADJOINT}, batch_size=None, only=None",
    "collect_while": f"cond_fun, f, init, *, max_steps=None, {ENDING}",
    "sliding_windows": f"xs, window, *, {WINDOW}",
    "sliding_window_scan": f"f, init, xs, *, window, {WINDOW}, reverse=False, {ADJOINT}",
    "sliding_window_map": f"f, xs, *, window, {WINDOW}, batch_size=None",
    "minimise": "fn, solver, y0, args=None, options=None, *, bounds=None, has_aux=False, "
    "max_steps=10000, adjoint=ImplicitAdjoint(), throw=True, history=False, progress=False, "
    "state=None, keep_state=False, batch_size=None",
    "fixed_point": "fn, solver, y0, args=None, options=None, *, has_aux=False, max_steps=10000, "
    "adjoint=ImplicitAdjoint(), throw=True, history=False, progress=False, batch_size=None",
    **dict.fromkeys(
        ("least_squares", "root_find"),
        "fn, solver, y0, args=None, options=None, *, bounds=None, has_aux=False, max_steps=10000, "
        "adjoint=ImplicitAdjoint(), throw=True, history=False, progress=False, state=None, "
        "keep_state=False, batch_size=None",
    ),
    "covariance": "fn, y, args=None",
    "LevenbergMarquardt.__init__": "self, rtol=None, atol=None",
    "Newton.__init__": "self, rtol=None, atol=None",
    "Brent.__init__": "self, rtol=None, atol=None",
    "Anderson.__init__": "self, rtol=None, atol=None, *, history_length=5, norm=max_norm",
    "LBFGS.__init__": "self, rtol=None, atol=None, *, gtol=None, history_length=None, "
    "norm=max_norm",
    "RecursiveCheckpointAdjoint.__init__": "self, checkpoints=None, max_bytes=None, *, "
    "tape_bytes=None, offload=False",
    "ReversibleAdjoint.__init__": "self, inverse, *, checkpoints=1, rtol=None",
    "TruncatedAdjoint.__init__": "self, steps",
    "AbstractAdjoint.run": "self, loop",
    "Loop.replace": "self, *, cond_fun=None, step=None, init=...",
    "LoopResult.replace": "self, *, carry=..., ys=...",
    "load": "file, like",
    "explain": "fn, *args",
    "tuned_for": "platform",
    "DirectAdjoint.__init__": "self",
    "ImplicitAdjoint.__init__": "self, linear_solver=None",
    "LoopInfo.__init__": "self, num_steps, max_steps_reached",
    "Buffer.empty": "like, capacity, *, on_overflow='raise'",
    "Buffer.from_arrays": "xs, length=None, *, on_overflow='raise'",
    "Buffer.truncate": "self, n",
    "Buffer.append": "self, x, where=True",
    "Buffer.extend": "self, xs, length=None",
    "Buffer.get": "self, i, default=0",
    "Buffer.set": "self, i, x, where=True",
    "Buffer.map": "self, f",
    "Buffer.grow": "self, capacity",
    "Buffer.pop": "self",
    "Buffer.last": "self, k",
    "Buffer.to_arrays": "self",
}
REASONS = "converged max_steps_reached stalled unbounded nonfinite invalid_bounds".split()


def test_public_names():
    names = {name.split(".")[0] for name in SIGNATURES} | {"StopReason"}
    assert set(tl.__all__) == names
    assert {n for n, x in vars(tl).items() if not (n[0] == "_" or inspect.ismodule(x))} == names
    members = {name for name in dir(tl.Buffer.empty(0, 1)) if not name.startswith("_")}
    methods = {name.split(".")[1] for name in SIGNATURES if name.startswith("Buffer.")}
    assert members == methods | set("capacity data length mask on_overflow overflowed".split())
    assert len(tl.StopReason) == len(REASONS)
    assert all(tl.StopReason[getattr(tl.StopReason, name)] for name in REASONS)


def test_signatures():
    for name, expected in SIGNATURES.items():
        parameters = inspect.signature(eval(f"tl.{name}")).parameters.values()
        plain = [p.replace(annotation=p.empty) for p in parameters]
        reference = inspect.signature(
            eval(f"lambda {expected}: 0", vars(tl) | {"max_norm": tl.LBFGS().norm})
        )
        assert plain == list(reference.parameters.values()), name


USER_PROGRAM = """
from typing import NamedTuple, assert_type

import equinox as eqx
import jax
import optimistix as optx

import treeloops as tl

class Mine(tl.AbstractAdjoint):
    def run(self, loop: tl.Loop) -> tl.LoopResult:
        return tl.DirectAdjoint().run(loop.replace(step=loop.step))

class State(NamedTuple):
    x: jax.Array

def cond(s: State) -> jax.Array: ...
def body(s: State) -> State: ...
def step(s: State, x: jax.Array) -> tuple[State, jax.Array]: ...
def emit(s: State) -> tuple[State, jax.Array]: ...
def loss(model: eqx.nn.MLP, args: None) -> jax.Array: ...

def use(s: State, model: eqx.nn.MLP, xs: jax.Array) -> None:
    assert_type(tl.bounded_while_loop(cond, body, s, max_steps=3), State)
    assert_type(tl.bounded_while_loop(lambda s: s.x < 1, lambda s: s, s, max_steps=3), State)
    with_info = tl.bounded_while_loop(cond, body, s, max_steps=None, with_info=True)
    assert_type(with_info, tuple[State, tl.LoopInfo])
    assert_type(tl.scan(step, s, xs), tuple[State, jax.Array])
    assert_type(tl.scan_while(cond, step, s, xs), tuple[State, tl.Buffer[jax.Array]])
    assert_type(tl.scan(step, s, tl.Buffer.from_arrays(xs)), tuple[State, tl.Buffer[jax.Array]])
    assert_type(tl.fori_loop(0, xs[0], lambda i, s: s, s), State)
    assert_type(tl.collect_while(cond, emit, s), tuple[State, jax.Array])
    assert_type(tl.sliding_window_scan(step, s, xs, window=2), tuple[State, jax.Array])
    assert_type(tl.Buffer.empty(s, 3).append(s)[0], State)
    assert_type(tl.minimise(loss, tl.LBFGS(), model).value, eqx.nn.MLP)
    assert_type(tl.fixed_point(lambda s, _: s, tl.Anderson(), s).value, State)
    tl.scan(step, s, xs, adjoint=Mine())
    tl.minimise(loss, tl.LBFGS(), model, adjoint=Mine())
    tl.minimise(loss, tl.LBFGS(), model, adjoint=optx.RecursiveCheckpointAdjoint())
    assert_type(tl.scan(step, s, xs)[0], int)  # Error.
    tl.scan(step, s, xs, adjoint=tl.ImplicitAdjoint())  # Error. Error. (No overload fits, and why.)
    tl.scan_while(cond, step, s, xs, adjoint=optx.RecursiveCheckpointAdjoint())  # Error.
""".replace(": ...", ": raise NotImplementedError")


@pytest.mark.slow
def test_a_users_types_come_back_out(tmp_path):
    (tmp_path / "user.py").write_text(USER_PROGRAM)
    (tmp_path / "pyrightconfig.json").write_text(f'{{"extraPaths": ["{ROOT}"]}}')
    command = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = enumerate(USER_PROGRAM.splitlines(), 1)
    expected = [str(number) for number, line in lines for _ in range(line.count("Error."))]
    assert re.findall(r"user.py:(\d+):\d+ - error", output) == expected, output
    assert 'expected "int" but received "State"' in output


@pytest.mark.heavy
def test_messages_without_the_import_hook():
    names = "loop", "buffer", "scans", "fori", "sequences", "solver", "fixed_point", "plans"
    files = [next(ROOT.glob(f"tests/*/test_{name}.py")) for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=", "-k", "bad", *files]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
