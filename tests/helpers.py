import contextlib
import dataclasses
import re
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treeloops as tl
from treeloops._batching import compaction
from treeloops._ir.variables import Kind
from treeloops._memory.budget import Budget
from treeloops._memory.plans import RevolvePlan
from treeloops._memory.widths import Widths
from treeloops.adjoints._base import run_within

DEFAULT = tl.RecursiveCheckpointAdjoint()
DIRECT = tl.DirectAdjoint()


@dataclasses.dataclass(frozen=True)
class _TightBudget(Budget):
    block: int = 1
    prefix: int = 0
    branching: tuple = ()

    def plan(self, demand, model):
        return self.revolve(demand, model, may_tape_prefix=True)

    def revolve(self, demand, model, may_tape_prefix=False):
        branching = self.branching
        if model.platform != "cpu" and not branching:
            # With these, a scan of up to 2 * 6 steps has only static loops.
            branching = (2, 3)[self.block > 1 :]
        return RevolvePlan(self.checkpoints, self.block, self.prefix * may_tape_prefix, branching)


class _TightAdjoint(tl.AbstractAdjoint):
    budget: Budget = eqx.field(static=True)

    def run(self, loop):
        return run_within(self.budget, self, loop)


def tight(checkpoints=2, block=2, prefix=0, branching=(), offload=False):
    """Dictates the plan, so that a few steps of any size are replayed across blocks."""
    return _TightAdjoint(
        _TightBudget(checkpoints, offload=offload, block=block, prefix=prefix, branching=branching)
    )


def widths(*fields):
    """Dictates how batches of 16 lanes or more that are traced in this context are regrouped."""
    return mock.patch.object(compaction, "choose_widths", lambda *_: Widths(*fields))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


ADJOINTS = {"tight": tight(), "default": DEFAULT, "direct": DIRECT}
every_adjoint = pytest.mark.parametrize("adjoint", ADJOINTS.values(), ids=ADJOINTS)
both_adjoints = pytest.mark.parametrize(
    "adjoint", [tight(), DIRECT], ids=["checkpointed", "direct"]
)

# Above the longest tape, so that the default adjoint does not just store everything.
BOUND = 300


def loop(adjoint=DEFAULT, max_steps=BOUND, **options):
    return lambda cond, body, init: tl.bounded_while_loop(
        cond, body, init, max_steps=max_steps, adjoint=adjoint, **options
    )


def python_loop(cond, body, carry):
    while cond(carry):
        carry = body(carry)
    return carry


def python_scan(f, carry, xs, reverse=False):
    n = len(jax.tree.leaves(xs)[0])
    ys = [None] * n
    for i in reversed(range(n)) if reverse else range(n):
        carry, ys[i] = f(carry, jax.tree.map(lambda x: x[i], xs))
    return carry, stack(ys)


def repeat(while_loop, steps, body, x):
    step = lambda c: (c[0] + 1, body(c[1]))
    return while_loop(lambda c: c[0] < steps, step, (0, x))[1]


def stack(trees):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


def each_lane(fn, *args):
    return stack([fn(*lane) for lane in zip(*args)])


def rotate(x, angle):
    """A step whose gradient neither vanishes nor explodes."""
    angle = angle + 0.1 * jnp.sin(x[0])
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.stack([cos * x[0] - sin * x[1], sin * x[0] + cos * x[1]])


def assert_close(got, expected, tol=1e-9):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=tol, atol=tol, equal_nan=False)


def programs(fn, *args):
    """The program of each outermost loop in `fn`."""
    eqns = jax.make_jaxpr(fn)(*args).eqns
    return [eqn.params["program"] for eqn in eqns if "program" in eqn.params]


def is_append_only(fn, *args):
    (program,) = programs(fn, *args)
    return any(variable.kind is Kind.APPEND_ONLY for variable in program.variables)


def scratch_bytes(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def large_ops_in_loops(fn, *args, size):
    """The instructions inside compiled loops that cost `size` elements or more.

    In-place updates, and instructions that only pass a buffer along, are free.
    """
    text = jax.jit(fn).lower(*args).compile().as_text()
    pattern = r"^(?:ENTRY )?%?([\w.\-]+) \([^\n]*\{\n(.*?)^\}"
    computations = dict(re.findall(pattern, text, re.M | re.S))
    pending = re.findall(r"body=%?([\w.\-]+)", text)
    assert pending, "the program has no loop"
    free = "parameter get-tuple-element tuple bitcast while conditional call fusion"
    free = [*free.split(), "opt-barrier", "dynamic-update-slice", "scatter"]
    seen, found = set(), []
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        for line in computations[name].splitlines():
            line = line.split(", metadata=")[0]
            pending += [n for n in re.findall(r"%([\w.\-]+)", line) if n in computations]
            match = re.search(r"= \w+\[([\d,]+)\]\S* ([\w\-]+)\(", line)
            if match and match[2] not in free:
                if np.prod([int(n) for n in match[1].split(",")]) >= size:
                    found.append(line.strip())
    return found


class Counter:
    """Counts evaluations through a callback whose result is used, so it is replayed."""

    def __init__(self):
        self.count = 0

    def _tick(self, x):
        self.count += 1
        return np.ones((), x.dtype)

    def __call__(self, x):
        first = jax.lax.stop_gradient(x).ravel()[0]
        return x * jax.pure_callback(self._tick, jax.typeof(first), first)


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an entry for each compilation."""
    events = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
