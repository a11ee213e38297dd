"""The world in which a program runs on JAX and treeloops."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import treeloops as tl

from ..helpers import DEFAULT, DIRECT, stack, tight
from .programs import LAST_STEPS


class _Checkpointing(tl.AbstractAdjoint):
    """A user's adjoint, which changes the step and so hides the Buffers from the proof."""

    def run(self, loop):
        inner = tl.RecursiveCheckpointAdjoint(2, tape_bytes=100)
        return inner.run(loop.replace(step=jax.checkpoint(loop.step)))


ADJOINTS = {
    "user's": _Checkpointing(),
    "no tape": tight(checkpoints=2, block=1),
    "one checkpoint": tight(checkpoints=1, block=2),
    "blocks": tight(checkpoints=2, block=2),
    "prefix": tight(checkpoints=2, block=1, prefix=3),
    "nested": tight(checkpoints=2, block=2, prefix=2, branching=(2,)),
    "offload": tight(checkpoints=2, block=2, branching=(2,), offload=True),
    "truncated": tl.TruncatedAdjoint(LAST_STEPS),
    "default": DEFAULT,
    "direct": DIRECT,
}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _custom_vjp(rule, x, w):
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _custom_jvp(rule, x):
    return x


_custom_vjp.defvjp(lambda _, x, w: (x, x), lambda rule, x, g: rule(x, g))
_custom_jvp.defjvp(lambda rule, x, t: (x[0], rule(x[0], t[0])))


class Jax:
    sin, power = staticmethod(jnp.sin), staticmethod(jnp.power)
    custom_vjp, custom_jvp = staticmethod(_custom_vjp), staticmethod(_custom_jvp)
    stop_gradient, cond = staticmethod(lax.stop_gradient), staticmethod(lax.cond)
    stack, from_arrays = staticmethod(jnp.stack), staticmethod(tl.Buffer.from_arrays)

    def __init__(self, capacity, batch_size):
        self.capacity, self.batch_size = capacity, batch_size

    def grad(self, fn, point):
        return jax.grad(fn)(list(point))

    def jvp(self, fn, point, direction):
        return jax.jvp(fn, (list(point),), (list(direction),))[1]

    def linearize(self, fn, point, direction):
        return jax.linearize(fn, list(point))[1](list(direction))

    def empty(self):
        return tl.Buffer.empty(0.0, self.capacity)

    def zeros(self, size):
        return jnp.zeros(size)

    def write(self, how, xs, i, x):
        i = jnp.asarray(i, jnp.int32)
        three, thrice = jnp.stack([i, i + 1, i]), x * jnp.array([1.0, 2, 3])
        return {
            "set": lambda: xs.at[i].set(x),
            "add": lambda: xs.at[i].add(x),
            "slice": lambda: lax.dynamic_update_slice(xs, jnp.stack([x, x * x]), [i]),
            "several": lambda: xs.at[three].add(thrice),
            "twice": lambda: xs.at[three].set(thrice),
            "multiply": lambda: xs.at[i].multiply(x),
            "max": lambda: xs.at[i].set(x - 1).at[i].max(x).at[i + 1].set(x).at[i + 1].min(x + 1),
            "outside": lambda: xs.at[jnp.where(i % 2, i, len(xs))].set(x),
        }[how]()

    def read(self, how, xs, i):
        i = jnp.asarray(i, jnp.int32)
        return {
            "index": lambda: xs[i],
            "slice": lambda: self.weigh(lax.dynamic_slice(xs, [i], [2])),
            "static": lambda: self.weigh(xs[1:3]),
            "several": lambda: self.weigh(xs[jnp.stack([i, i + 1, i])]),
            "fill": lambda: xs.at[jnp.where(i % 2, i, len(xs))].get(mode="fill", fill_value=0.4),
            "whole": lambda: jnp.sum(xs / (2 + jnp.arange(len(xs), dtype=float) % 7)),
        }[how]()

    def stack_of(self, buffers):
        return stack(buffers)

    def layers(self, how, layer, x, stack):
        if how == "vmap":
            xs, stack = jax.vmap(layer, (None, 0))(x, stack)
            return self.weigh(xs), stack
        return (tl.scan if "tl" in how else lax.scan)(layer, x, stack, reverse="back" in how)

    def scan_entries(self, step, x, buf, reverse):
        return tl.scan(step, x, buf, reverse=reverse, adjoint=ADJOINTS["blocks"])

    def scan_windows(self, step, x, buf, mode):
        return tl.sliding_window_scan(step, x, buf, window=3, stride=2, padding="same", mode=mode)

    def table(self, buf):
        """The rows as a plain array, by a route that knows nothing of the length."""
        return jax.tree.leaves(buf)[0]

    def weigh(self, xs):
        return jnp.sum(xs / (2.0 + jnp.arange(len(xs), dtype=float))) if len(xs) else 0.0

    def put(self, xs, i, x):
        return xs.at[i].set(x)

    def through_a_ref(self, xs, i, x):
        ref = jax.new_ref(xs)
        ref[i] *= x
        return ref[0] + ref[i]

    def select(self, holds, yes, no):
        return jax.tree.map(lambda a, b: jnp.where(holds, a, b), yes, no)

    def wrap(self, kind, fn):
        return {"jit": jax.jit, "checkpoint": jax.checkpoint}[kind](fn)

    def vmap(self, fn, *lanes):
        return jax.vmap(fn)(*map(jnp.stack, lanes))

    def loop(self, kind, storage, steps, step, state, xs):
        """`steps` is static for the kinds whose name starts with "fixed"."""
        init = jnp.int32(0), state
        going = lambda carry: carry[0] < steps

        def f(carry, x):
            state, y = step(carry[1], carry[0], x)
            return (carry[0] + 1, state), y

        def inverse(*args):
            """Any step has one, if only by starting again."""
            carry = args[kind == "fori"]
            return tl.fori_loop(0, carry[0] - 1, lambda i, c: f(c, xs[i])[0], init, throw=False)

        adjoint = {**ADJOINTS, "reversible": tl.ReversibleAdjoint(inverse, checkpoints=2)}[storage]
        options = {"adjoint": adjoint, "batch_size": self.batch_size}
        if kind == "fixed lax.scan":
            carry, ys = lax.scan(f, init, xs[:steps])
        elif kind == "fixed scan":
            carry, ys = tl.scan(f, init, xs[:steps], adjoint=adjoint)
        elif kind == "scan_while":
            carry, ys = tl.scan_while(going, f, init, xs, **options)
            ys = ys.data
        elif kind == "fori":
            body = lambda i, carry: f(carry, xs[i - 2])[0]
            carry = tl.fori_loop(2, steps + 2, body, init, max_steps=len(xs), **options)
            ys = []
        else:
            bound = len(xs) if storage == "direct" else {"while": 300, "unbounded": None}[kind]
            body = lambda carry: f(carry, xs[carry[0]])[0]
            carry = tl.bounded_while_loop(going, body, init, max_steps=bound, **options)
            ys = []
        return carry[1], ys


class Rewritten(Jax):
    """The same world, but with loops that are written in `lax` and then rewritten."""

    def loop(self, kind, storage, steps, step, state, xs):
        if storage in ("truncated", "reversible"):
            return super().loop(kind, storage, steps, step, state, xs)
        init = jnp.int32(0), state

        def f(carry, x):
            state, y = step(carry[1], carry[0], x)
            return (carry[0] + 1, state), y

        def skipping(carry, x):
            idle = lambda: (carry, jnp.zeros(()))
            return lax.cond(carry[0] < steps, lambda: f(carry, x), idle)

        def run():
            if "fixed" in kind:
                return lax.scan(f, init, xs[:steps])
            if kind == "scan_while":
                return lax.scan(skipping, init, xs)
            if kind == "fori":
                return lax.fori_loop(2, steps + 2, lambda i, c: f(c, xs[i - 2])[0], init), []
            return lax.while_loop(lambda c: c[0] < steps, lambda c: f(c, xs[c[0]])[0], init), []

        # A limit applies to the inner loops too, which take no more steps than this one may.
        limit = None if kind == "unbounded" and storage != "direct" else 20
        options = {"adjoint": ADJOINTS[storage], "batch_size": self.batch_size}
        carry, ys = tl.rewrite_loops(run, max_steps=limit, **options)()
        return carry[1], ys
