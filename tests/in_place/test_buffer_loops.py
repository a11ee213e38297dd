"""Buffers in loops: the derivatives of the same program on a Python list, in linear time."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import treeloops as tl

from ..helpers import (
    DEFAULT,
    DIRECT,
    assert_close,
    both_adjoints,
    each_lane,
    large_ops_in_loops,
    loop,
    python_loop,
    repeat,
    scratch_bytes,
    tight,
)

CAPACITY = 24


@dataclasses.dataclass(frozen=True)
class List:
    """The oracle: a Buffer's interface on a tuple of scalars."""

    items: tuple = ()

    length = property(lambda self: jnp.int32(len(self.items)))
    data = property(lambda self: jnp.stack([self.get(i) for i in range(CAPACITY)]))

    def __getitem__(self, i):
        return self.items[int(i)]

    def get(self, i):
        inside = -len(self.items) <= int(i) < len(self.items)
        return self.items[int(i)] if inside else jnp.zeros(())

    def append(self, x, where=True):
        return List((*self.items, x)) if where else self

    def extend(self, xs):
        return List((*self.items, *xs))

    def set(self, i, x):
        items = list(self.items)
        items[int(i)] = x
        return List(tuple(items))

    def pop(self):
        return List(self.items[:-1]), self[-1]

    def last(self, k):
        return jnp.stack([self.get(i) for i in range(-k, 0)])


@dataclasses.dataclass
class World:
    loop: object
    cond: object
    empty: object


PYTHON = World(python_loop, lambda p, a, b, x: a(x) if p else b(x), List)


def ours(adjoint):
    return World(loop(adjoint), lax.cond, lambda: tl.Buffer.empty(0.0, CAPACITY))


# Each maps (world, i, x, buffer) to (x, buffer).
OPERATIONS = {
    "append": lambda w, i, x, b: (x, b.append(jnp.sin(x))),
    "append where": lambda w, i, x, b: (x, b.append(x * x, where=i % 3 != 1)),
    "extend": lambda w, i, x, b: (x, b.extend(jnp.stack([x, jnp.cos(x)]))),
    "read": lambda w, i, x, b: (jnp.sin(x + b[i // 2] * b[-1] + b.get(i + 1)), b),
    "last": lambda w, i, x, b: (x + jnp.cos(b.last(3)).prod(), b),
    "data": lambda w, i, x, b: (jax.nn.softmax(b.data * x) @ b.data + x, b),
    "old version": lambda w, i, x, b: (lambda new: (x * jnp.cos(b[-1]) + b.get(b.length), new))(
        b.append(x)
    ),
    "fork": lambda w, i, x, b: (x + b.append(x * x)[-1] / 9, b.append(jnp.cos(x))),
    "set": lambda w, i, x, b: (x, b.set(i % 2, jnp.sin(b[0] * x))),
    "pop": lambda w, i, x, b: (lambda rest, y: (x + jnp.sin(y), rest))(*b.pop()),
    "cond": lambda w, i, x, b: (
        x,
        w.cond(i % 2 == 0, lambda b: b.append(x * b[-1]), lambda b: b, b),
    ),
    "cond read": lambda w, i, x, b: (w.cond(i > 1, lambda x: x * b[1], jnp.cos, x), b),
    "nested": lambda w, i, x, b: (
        x,
        repeat(w.loop, i % 3, lambda b: b.append(jnp.sin(x + b[-2])), b),
    ),
    "nested read": lambda w, i, x, b: (repeat(w.loop, 2, lambda y: jnp.sin(y + b[-1]), x), b),
}


def program(world, names, a, steps):
    def body(c):
        i, x, buf, other = c
        for name in names:
            x, buf = OPERATIONS[name](world, i, x * a, buf)
        return i + 1, x + 0.1 * other.get(-2), buf, other.append(x)

    init = jnp.int32(0), a, world.empty().append(a).append(a * a), world.empty()
    _, x, buf, _ = world.loop(lambda c: c[0] < steps, body, init)
    return x + jnp.sin(buf.data) @ jnp.linspace(1, 2, CAPACITY)


def two_orders(fn):
    def run(a, steps):
        first = jax.grad(lambda a: fn(a, steps))
        return fn(a, steps), jax.jvp(first, (a,), (jnp.ones(()),)), jax.grad(first)(a)

    return run


@pytest.mark.parametrize(
    "names",
    [
        ("read", "append where", "last"),
        ("data", "extend", "old version"),
        ("cond read", "cond", "read"),
        ("nested read", "nested", "read"),
        ("fork", "set", "read", "pop"),
    ],
    ids=", ".join,
)
@pytest.mark.slow
def test_second_derivatives(names):
    run = lambda world: two_orders(lambda a, n: program(world, names, a, n))
    a = jnp.array(0.8)
    expected = run(PYTHON)(a, 5)
    for adjoint in (tight(), DIRECT):
        assert_close(jax.jit(run(ours(adjoint)))(a, jnp.int32(5)), expected)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_random_programs_in_uneven_lanes(seed):
    rng = np.random.default_rng(seed)
    names = [*rng.choice(list(OPERATIONS), 3), "append where"]
    rng.shuffle(names)
    adjoint = [tight(1, 1), tight(3, 1), DEFAULT, DIRECT][seed % 4]
    a, steps = rng.uniform(0.5, 1, 3), rng.permutation([0, 2, 3]).astype("int32")
    fn = lambda a, n: program(ours(adjoint), names, a, n)
    alone = jax.value_and_grad(lambda a, n: program(PYTHON, names, a, n))
    expected = each_lane(alone, jnp.array(a), steps)
    if seed % 3:
        assert_close(jax.jit(jax.vmap(jax.value_and_grad(fn)))(a, steps), expected)
    else:
        total = lambda a: jax.vmap(fn)(a, steps).sum()
        assert_close(jax.jit(jax.grad(total))(a), expected[1])


@both_adjoints
def test_overwriting(adjoint):
    def run(a):
        buf = tl.Buffer.empty(a, 1).append(a)
        return repeat(loop(adjoint), 3, lambda b: b.set(0, b[0] * a), buf)[0]

    assert jax.grad(run)(1.5) == 13.5


@pytest.mark.parametrize(
    "tamper",
    [
        lambda b: jax.tree.map(lambda x: x * 0.9 if x.ndim else x, b),
        lambda b: eqx.tree_at(lambda b: b.length, b, jnp.minimum(b.length, 2)),
        lambda b: lax.fori_loop(0, 2, lambda _, b: b.append(b[-1] ** 2), b),
        jax.checkpoint(lambda b: b.append(b[-1] ** 2)),
    ],
)
@pytest.mark.slow_after(1)
def test_handling_a_buffer_as_a_pytree_stays_right(tamper):
    def run(while_loop, a):
        body = lambda b: tamper(b.append(jnp.sin(a * b[-1] + b.last(3)[0]))).append(b[-1] * a)
        return repeat(while_loop, 4, body, tl.Buffer.empty(a, 20).append(a)).data.sum()

    assert_close(jax.grad(run, 1)(loop(tight()), 0.8), jax.grad(run, 1)(python_loop, 0.8))


def half_back(i, x, w, buf):
    y = jnp.tanh(0.5 * x @ w + 0.3 * buf.get(i // 2))
    return y, buf.append(y)


def read_elsewhere(i, x, w, buf):
    return jnp.tanh(x @ w) + buf.last(3).sum(0), buf.append(x, where=i % 2 == 0)


def in_cond(i, x, w, buf):
    return lax.cond(i % 2 == 0, half_back, lambda i, x, w, b: (x + b.get(0), b), i, x, w, buf)


def in_loop(i, x, w, buf):
    return repeat(loop(), i % 2, lambda c: half_back(i, c[0], w, c[1]), (x + buf.get(0), buf))


def with_buffer(step, capacity, adjoint=DEFAULT):
    def total(w, x, steps):
        body = lambda c: (c[0] + 1, *step(c[0], c[1], w, c[2]))
        init = 0, x, tl.Buffer.empty(x, capacity)
        return (loop(adjoint, capacity)(lambda c: c[0] < steps, body, init)[2].data ** 2).sum()

    return total


@pytest.mark.parametrize(
    "step, order",
    [
        *((half_back, order) for order in ("alone", "vmap of grad", "grad of vmap", "hvp")),
        (jax.jit(read_elsewhere), "alone"),
        (read_elsewhere, "vmap of grad"),
        (in_cond, "alone"),
        (in_loop, "alone"),
    ],
)
@pytest.mark.slow_after(3)
@pytest.mark.in_place
@pytest.mark.heavy
def test_steps_do_not_touch_the_whole_buffer(step, order):
    capacity, lanes = 40_000, 3 if "vmap" in order else 1
    total, axes = with_buffer(step, capacity), (None, 0, 0)
    fn = {
        "alone": lambda w, x, n: jax.grad(total)(w, x[0], n[0]),
        "hvp": lambda w, x, n: jax.jvp(lambda w: jax.grad(total)(w, x[0], n[0]), (w,), (w,)),
        "vmap of grad": jax.vmap(jax.grad(total), axes),
        "grad of vmap": jax.grad(lambda *a: jax.vmap(total, axes)(*a).sum()),
    }[order]
    args = (jnp.eye(64, dtype="float32"), jnp.ones((lanes, 64), "float32"), jnp.arange(lanes))
    assert large_ops_in_loops(fn, *args, size=capacity * 64) == []
    copies = 8 if order == "hvp" else 4
    assert scratch_bytes(fn, *args) <= lanes * (copies * capacity * 64 * 4 + 2**21)


@pytest.mark.in_place
def test_the_inspection_sees_a_quadratic_loop():
    def total(x):
        step = lambda a, i: (a.at[i].set(jnp.sin(a[i // 2] + x)), None)
        return lax.scan(step, jnp.zeros((999, 64)), jnp.arange(999))[0].sum()

    assert large_ops_in_loops(jax.grad(total), jnp.ones(64), size=999 * 64)


@pytest.mark.parametrize("adjoint", [DEFAULT, DIRECT])
@pytest.mark.parametrize("lanes", [None, jnp.ones(2)])
@pytest.mark.slow_after(2)
@pytest.mark.in_place
def test_steps_do_not_touch_all_of_xs_or_ys(adjoint, lanes):
    def total(xs, stop):
        step = lambda c, x: (jnp.sin(c + x), c * x)
        _, ys = tl.scan(step, xs[0], xs, adjoint=adjoint)
        return tl.scan_while(lambda c: c[0] < stop, step, xs[0], ys, adjoint=adjoint)[1].data.sum()

    fn = jax.grad(total) if lanes is None else jax.vmap(jax.grad(total), (None, 0))
    args = jnp.ones((50_000, 8)), 1.0 if lanes is None else lanes
    assert large_ops_in_loops(fn, *args, size=50_000 * 8) == []
