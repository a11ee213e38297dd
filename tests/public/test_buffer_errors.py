"""An access that a list would refuse is an error, and the error says which Buffer it is about."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import treeloops as tl

from ..helpers import assert_close, loop, repeat


def one_entry(capacity=4, **options):
    return tl.Buffer.empty(0.0, capacity, **options).append(1.0)


def raises(match, fn, *args):
    with pytest.raises(Exception, match=match):
        jax.block_until_ready(fn(*args))


READS = {
    "index": lambda buf: buf[-1],
    "last": lambda buf: buf.last(2),
    "pop": lambda buf: buf.pop()[1],
    "loop": lambda buf: tl.fori_loop(0, buf.length, lambda i, total: total + buf[i], 0.0),
    "gradient": lambda buf: jax.grad(lambda a: buf.map(lambda x: a * x)[0])(1.0),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_any_read_after_an_overflow(read):
    run = jax.jit(lambda xs: read(tl.Buffer.empty(0.0, 2).extend(xs)))
    raises("Buffer overflowed: the Buffer of capacity 2", run, jnp.array([1.0, 2, 3]))


ACCESSES = {
    "set": (lambda i, buf, x: (buf.set(i, 7.0), 1 * x), "`set` was given an index"),
    "read": (lambda i, buf, x: (buf, x * buf[i]), "was read at an index"),
    "pop": (lambda i, buf, x: (buf.pop()[0], 1 * x), "Cannot pop"),
    "negative": (lambda i, buf, x: (buf, x * buf[-1 - i]), "was read at an index"),
    "several": (lambda i, buf, x: (buf, x * buf[jnp.stack([i, 0 * i])][1]), "was read at"),
}


@pytest.mark.parametrize("access, message", ACCESSES.values(), ids=ACCESSES)
@pytest.mark.slow_after(3)
def test_an_access_out_of_range(access, message):
    run = lambda x, n: tl.fori_loop(0, n, lambda i, c: access(i, *c), (one_entry(), x))[1]
    slope = jax.jit(jax.grad(run))
    assert slope(2.0, 1) == 1
    raises(message, slope, 2.0, 3)
    raises(r"Buffer `carry\[0\]` of capacity 4", slope, 2.0, 3)
    with jax.disable_jit():
        raises(message, run, 2.0, 3)
    raises(message, jax.jit(access), 1, one_entry().truncate(int(message != "Cannot pop")), 2.0)


def test_a_loop_that_changes_nothing_but_the_entries():
    fill = jax.jit(lambda buf: tl.fori_loop(0, 3, lambda i, b: b.set(i, 5.0), buf).data)
    raises("`set` was given an index", fill, one_entry())


def test_with_drop_nothing_raises():
    def body(i, carry):
        buf, total = carry
        rest, last = buf.set(i + 1, 7.0).pop()
        return rest, total + last + buf[i + 1]

    buf, total = tl.fori_loop(0, 3, body, (one_entry(on_overflow="drop"), 0.0))
    assert (buf.length, total) == (0, 1)


def guarded(i, buf):
    return lax.cond(jnp.int32(i) < buf.length, lambda: buf[i], lambda: 10.0)


def test_a_branch_that_is_not_taken_and_a_finished_lane_are_no_error():
    two = one_entry().append(2.0)
    total = lambda read, n: tl.fori_loop(0, n, lambda i, x: x + read(i), 0.0)
    assert jax.jit(guarded)(5, two) == 10 == guarded(5, two)
    assert jax.vmap(lambda n: total(lambda i: two[i], n))(jnp.arange(3)).tolist() == [0, 1, 3]
    assert jax.vmap(lambda j: total(lambda i: guarded(i + j, two), 2))(jnp.arange(2))[1] == 12
    inside = lambda read: lambda i: jax.vmap(read, (0, None))(i + jnp.arange(3), two).sum()
    assert total(inside(guarded), 2) == 13 + 22
    sloppy = lambda i, buf: lax.cond(jnp.int32(i) <= buf.length, lambda: buf[i], lambda: 10.0)
    raises("out of range", total, inside(sloppy), 2)


def test_a_loop_with_no_limit_ends_at_an_error():
    emptying = lambda: loop(max_steps=None)(
        lambda b: b.length >= 0, lambda b: b.pop()[0], one_entry()
    )
    raises("Cannot pop", emptying)


def test_the_checks_of_a_loop_add_one_conditional_at_its_end():
    def conditionals(on_overflow):
        body = lambda i, c: (c[0].append(c[1][i]), c[1].set(i, c[0][-1]).pop()[0])
        run = lambda a, b: tl.fori_loop(0, 2, body, (a, b))
        buf = one_entry(on_overflow=on_overflow)
        return jax.jit(run).lower(buf, buf).as_text().count("stablehlo.case")

    assert conditionals("raise") == conditionals("drop") + 1


@pytest.mark.parametrize("name", ["left", "right"])
@pytest.mark.parametrize(
    "change",
    [
        lambda buf: buf.append(1.0),
        lambda buf: lax.cond(buf.length > 0, lambda b: b.append(b[3]), lambda b: b, buf),
        lambda buf: buf.append(1.0).append(1.0).truncate(1),
    ],
    ids=["overflow", "read in a cond", "truncated"],
)
@pytest.mark.slow_after(3)
def test_the_error_names_the_buffer(change, name):
    def body(carry):
        return {k: change(x) if k == name else x.set(0, x[0] + 1) for k, x in carry.items()}

    start = {"left": one_entry(2), "right": one_entry(2)}
    with pytest.raises(RuntimeError, match=rf"`carry\[1\]\['{name}'\]` of capacity 2"):
        eqx.filter_jit(repeat)(loop(), 3, body, start)


def test_a_buffer_made_in_the_body_is_not_taken_for_the_carrys():
    body = lambda buf: buf.set(0, tl.Buffer.from_arrays(jnp.ones(4), buf.length - 1)[0])
    raises("the Buffer of capacity 4 was read", repeat, loop(), 1, body, one_entry())


def test_get():
    buf = tl.Buffer.empty({"x": jnp.zeros(2), "n": 0, "key": jax.random.key(0)}, 3)
    buf = buf.append({"x": jnp.ones(2), "n": 5, "key": jax.random.key(1)})
    default = {"x": jnp.array([7.0, 8.0]), "n": -1, "key": 0}
    for get in (buf.get, jax.jit(lambda i, default: buf.get(i, {**default, "key": 0}))):
        got = get(jnp.array([0, 1, -1, -2]), default)
        assert got["n"].tolist() == [5, -1, 5, -1] and got["x"][:, 1].tolist() == [1, 8, 1, 8]
    assert buf.get(2**40)["n"] == 0 and buf.get(-1)["n"] == 5

    either = lambda x, default, i: one_entry().set(0, x).get(i, default)
    assert_close(
        jax.vmap(jax.grad(either, (0, 1)), (None, None, 0))(2.0, 3.0, jnp.arange(2)),
        tuple(jnp.eye(2)),
    )
    lost = jax.jit(lambda: one_entry(1).append(2.0))()
    assert lost.get(0) == 1


@pytest.mark.parametrize(
    "default, error, match",
    [
        (jnp.nan, TypeError, "cannot hold `default`"),
        (300, ValueError, "cannot hold the value of `default`"),
        (jnp.zeros(3, "i1"), ValueError, "does not broadcast"),
        ((1, 2), TypeError, "prefix"),
        ("none", TypeError, "arrays and numbers"),
        (None, TypeError, "`default` must"),
    ],
)
def test_a_default_that_is_no_entry(default, error, match):
    with pytest.raises(error, match=match):
        tl.Buffer.empty(jnp.zeros(2, "i1"), 3).get(0, default)


def test_set_where():
    write = lambda x, i, where: one_entry().set(i, x, where=where).data[0]
    for run in (write, jax.jit(write)):
        assert (run(5.0, 0, True), run(5.0, 0, False), run(5.0, 9, False)) == (5, 1, 1)
        raises("out of range", run, 5.0, 9, True)
    slopes = jax.vmap(jax.grad(write), (None, 0, 0))(
        5.0, jnp.array([0, 9]), jnp.array([True, False])
    )
    assert slopes.tolist() == [1, 0]
    with pytest.raises(TypeError, match="`where` must be a boolean scalar"):
        write(5.0, 0, 1)
