"""A Buffer on its own: its operations, overflow, storage and bad input."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import treeloops as tl

from ..helpers import assert_close, loop, repeat


def filled(*values, capacity=4, **options):
    return tl.Buffer.empty(0.0, capacity, **options).extend(jnp.array(values, float))


def test_operations():
    buf = filled(1, 2).append(3.0).append(9.0, where=False)
    assert (buf.length, buf.capacity, buf.overflowed) == (3, 4, False)
    assert buf.data.tolist() == [1, 2, 3, 0] and buf.mask.tolist() == [1, 1, 1, 0]
    assert (buf[0], buf[-1], buf[np.uint8(1)]) == (1, 3, 2) and list(buf) == [1, 2, 3]
    assert buf[jnp.array([2, -3])].tolist() == [3, 1]
    assert buf.last(2).tolist() == [2, 3] and buf.last(6).tolist() == [0, 0, 0, 1, 2, 3]
    assert buf.set(-2, 7).to_arrays().tolist() == [1, 7, 3]
    shorter, x = buf.pop()
    assert x == 3 and shorter.data.tolist() == [1, 2, 0, 0]
    assert buf.grow(5).data.tolist() == [1, 2, 3, 0, 0]


def test_entries_of_any_type():
    entry = {"key": jax.random.key(3), "flag": True, "x": np.ones((2, 0)), "none": None}
    buf = tl.Buffer.empty(jax.eval_shape(lambda: entry), 2)
    out = jax.jit(lambda buf: repeat(loop(), 2, lambda b: b.append(entry), buf))(buf)
    assert out[1]["key"] == entry["key"] and out.data["flag"].tolist() == [True, True]
    assert out.append(entry).to_arrays()["x"].shape == (3, 2, 0)


def test_out_of_range():
    buf = filled(1, 2)
    for bad in (lambda: buf[2], lambda: buf[-3], lambda: buf.set(2, 0.0), filled().pop):
        with pytest.raises(IndexError):
            bad()

    lenient = tl.Buffer.from_arrays(buf.data, buf.length, on_overflow="drop")

    def total(x, i):
        written = lenient.append(x).set(i, 5 * x)
        return written[i] + written.data.sum()

    for i in (3, -4, 2**40):
        assert jax.jit(jax.value_and_grad(total))(3.0, i) == (6, 1)
    empty, x = jax.jit(lambda b: b.pop())(lenient.truncate(0))
    assert (empty.length, x) == (0, 0)


def append_five(run, **options):
    body = lambda b: b.append(b.length.astype(float) + 1)
    return run(body, tl.Buffer.empty(0.0, 3, **options))


def unrolled(body, buf):
    for _ in range(5):
        buf = body(buf)
    return buf


def test_it_doubles_while_its_length_is_concrete():
    buf = append_five(unrolled)
    assert buf.to_arrays().tolist() == [1, 2, 3, 4, 5] and buf.capacity == 6
    assert filled(1, 2, 3, capacity=0).capacity == 4
    assert jax.grad(lambda x: filled(1, capacity=1).append(x * x)[1])(3.0) == 6


RUNNERS = {
    "unrolled": unrolled,
    "lax": lambda body, buf: lax.fori_loop(0, 5, lambda _, b: body(b), buf),
    "ours": lambda body, buf: repeat(loop(), 5, body, buf),
}


@pytest.mark.parametrize("name", RUNNERS)
def test_overflow_under_jit(name):
    buf = jax.jit(lambda: append_five(RUNNERS[name], on_overflow="drop"))()
    assert buf.to_arrays().tolist() == [1, 2, 3] and buf.overflowed and buf.pop()[0].overflowed
    with pytest.raises(Exception, match="Buffer overflowed"):
        eqx.filter_jit(lambda: append_five(RUNNERS[name]).data)()


def test_overflow_is_tied_to_every_output_and_gradient():
    def run(x):
        body = lambda c: (2 * c[0], c[1].append(c[0]))
        return repeat(loop(), 3, body, (x, tl.Buffer.empty(x, 2)))

    with pytest.raises(RuntimeError, match="Buffer overflowed"):
        run(1.0)
    for part in (lambda x: run(x)[0], lambda x: run(x)[1][0]):
        for fn in (part, jax.grad(part), lambda x: jax.vmap(jax.grad(part))(x[None])):
            with pytest.raises(Exception, match="Buffer overflowed"):
                eqx.filter_jit(fn)(jnp.array(1.0))
    lost = jax.jit(lambda: append_five(unrolled))()
    with pytest.raises(RuntimeError, match="Buffer overflowed"):
        lost.to_arrays()


def test_only_the_outermost_loop_checks():
    def run(x, n):
        def body(x):
            local = repeat(loop(), n, lambda b: b.append(x), tl.Buffer.empty(x, 2))
            return local.data.sum()

        return repeat(loop(), 3, body, x)

    assert jax.jit(run)(1.0, 2) == 8
    with pytest.raises(Exception, match="Buffer overflowed"):
        eqx.filter_jit(run)(1.0, jnp.array(3))
    names = [eqn.primitive.name for eqn in jax.make_jaxpr(run)(1.0, 2).eqns]
    assert str(jax.make_jaxpr(run)(1.0, 2)).count("treeloops_check") == 1
    assert "treeloops_check" in names


def test_an_unbounded_loop_that_overflows_raises():
    with pytest.raises(RuntimeError, match="Buffer overflowed"):
        loop(max_steps=None)(lambda b: b.length < 9, lambda b: b.append(1.0), filled())


def test_a_batch_of_buffers():
    bufs = jax.vmap(lambda n: repeat(loop(), n, lambda b: b.append(2.0), filled(1)))(jnp.arange(2))
    assert bufs.data.tolist() == [[1, 0, 0, 0], [1, 2, 0, 0]]
    assert bufs.mask.sum(axis=1).tolist() == [1, 2]
    with pytest.raises(ValueError, match="batch of Buffers"):
        bufs.to_arrays()


def test_stored_format():
    template = tl.Buffer.empty({"a": jnp.zeros(2), "b": jnp.int32(0)}, 3)
    entry = {"a": jnp.array([1.0, 2.0]), "b": jnp.int32(7)}
    buf = repeat(loop(), 1, lambda b: b.append(entry), template)
    # The format, written out: each table, an int32 length and a boolean flag.
    stored = io.BytesIO()
    np.save(stored, np.array([[1.0, 2], [0, 0], [0, 0]]))
    for leaf in (np.array([7, 0, 0], np.int32), np.int32(1), np.False_):
        np.save(stored, leaf)
    saved = io.BytesIO()
    eqx.tree_serialise_leaves(saved, buf)
    assert saved.getvalue() == stored.getvalue()
    stored.seek(0)
    assert_close(eqx.tree_deserialise_leaves(stored, template).append(entry), buf.append(entry))


def test_repr():
    text = repr(filled(1.5, 2))
    assert "1.5" in text and "length=2" in text and "capacity=4" in text
    seen = []
    jax.jit(lambda b: seen.append(repr(b)))(filled())
    assert "f64[4]" in seen[-1]


@pytest.mark.parametrize(
    "action, error, message",
    [
        (lambda b: b.append((1.0,)), TypeError, r"structure(.|\n)*x\['v'\]` is missing"),
        (lambda b: b.append({"v": 1.0}), ValueError, r"shape \(2,\), but `x\['v'\]`"),
        (lambda b: b.append({"v": jnp.ones(2)}), TypeError, "float32.*float64 without loss"),
        (lambda b: b.append({"v": jnp.ones(2, "int32")}), TypeError, "without loss"),
        (lambda b: b.append({"v": "a"}), TypeError, "arrays and numbers"),
        (lambda b: b.append(b.last(1) | {"v": b.data["v"][0]}, 1), TypeError, "`where`"),
        (lambda b: b.extend({"v": jnp.ones(2, "float32")}), ValueError, "along axis 0"),
        (lambda b: b[0.0], TypeError, "index must be an integer"),
        (lambda b: b[:1], TypeError, "`last` or `data`"),
        (lambda b: b.last(-1), ValueError, "`k` must be at least 0"),
        (lambda b: b.grow(2), ValueError, "`capacity` must be at least 3"),
        (jax.jit(lambda b: b.to_arrays()), TypeError, "cannot run under `jit`"),
        (jax.jit(lambda b: list(b)), TypeError, "length is traced"),
        (lambda _: tl.Buffer.empty(0, 2).append(0.5), TypeError, "without loss"),
        (lambda _: tl.Buffer.empty(0, -1), ValueError, "`capacity` must be at least 0"),
        (lambda _: tl.Buffer.empty(0, 1, on_overflow="wrap"), ValueError, "`on_overflow`"),
        (
            lambda _: tl.Buffer.empty((0, 0), 5).extend((jnp.arange(2), jnp.arange(3))),
            ValueError,
            r"`xs\[0\]` has length 2 and `xs\[1\]` has length 3",
        ),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action(tl.Buffer.empty({"v": jnp.zeros(2, jnp.float32)}, 3))
