"""What `lax.scan` accepts or catches, we accept or catch."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import treeloops as tl

from ..helpers import DEFAULT, assert_close, both_adjoints, loop, python_loop, repeat, tight

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
XS = jnp.linspace(0.1, 1, 10).reshape(5, 2)


def beside_lax(fn, adjoint, *args):
    """Compares `fn(scan, *args)` and its gradient, down to where the results are stored."""
    ours = lambda *a, **options: tl.scan(*a, adjoint=adjoint, **options)

    def run(scan):
        def both(*args):
            out, pull = jax.vjp(lambda *a: fn(scan, *a), *args)
            return out, pull(out)

        return jax.jit(both)(*args)

    got, expected = run(ours), run(lax.scan)
    assert_close(got, expected)
    spaces = lambda tree: [jax.typeof(x).memory_space for x in jax.tree.leaves(tree)]
    assert spaces(got) == spaces(expected)


@both_adjoints
def test_a_body_that_offloads_its_residuals(adjoint):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["y"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    step = lambda c, x: (jnp.sin(checkpoint_name(jnp.sin(c * x), "y")), c)
    beside_lax(lambda scan, xs: scan(jax.checkpoint(step, policy=policy), xs[0], xs), adjoint, XS)


def through_the_host(c, x):
    c = jnp.sin(c + jax.device_put(x, DEVICE))
    return c, jax.device_put(c, HOST, src=DEVICE)


@both_adjoints
def test_xs_and_ys_in_host_memory(adjoint):
    fn = lambda scan, xs: scan(through_the_host, jnp.ones(2), xs)
    beside_lax(fn, adjoint, jax.device_put(XS, HOST))


def test_host_memory_in_uneven_lanes():
    def total(xs, n):
        step = lambda c, x: (lambda x, y: ((c[0] + 1, x), y))(*through_the_host(c[1], x))
        _, ys = tl.scan_while(lambda c: c[0] < n, step, (0, jnp.ones(2)), xs, adjoint=tight())
        return jax.device_put(ys.data, DEVICE).sum()

    def alone(xs, n):
        return lax.scan(lambda c, x: (jnp.sin(c + x),) * 2, jnp.ones(2), xs[:n])[1].sum()

    ours = lambda xs: jax.vmap(total, (None, 0))(
        jax.device_put(xs, HOST, src=DEVICE), jnp.array([0, 4])
    ).sum()
    assert_close(jax.jit(jax.grad(ours))(XS), jax.grad(alone)(XS, 4))


class Node:
    def __init__(self, x):
        self.x = x


jax.tree_util.register_pytree_with_keys(
    Node,
    lambda node: ([(jax.tree_util.GetAttrKey("x"), node.x)], "keyed"),
    lambda _, children: Node(*children),
    lambda node: ([node.x], "plain"),
)


def test_a_node_whose_two_flattenings_differ():
    assert repeat(loop(), 3, lambda node: Node(2 * node.x), Node(1.0)).x == 8
    buf = repeat(loop(), 2, lambda b: b.append(Node(1.0)), tl.Buffer.empty(Node(0.0), 2))
    assert buf.data.x.tolist() == [1, 1]


def scratch_pad(x):
    ref = jax.new_ref(x)
    ref[0] += jnp.sin(ref[1])
    lax.cond(x[0] > 0, lambda: jax.ref.set(ref, 1, ref[0] * ref[1]), lambda: None)
    return ref[...]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_ref_within_one_step(wrap):
    def plain(x):
        first = x[0] + jnp.sin(x[1])
        return jnp.stack([first, first * x[1]])

    def run(while_loop, body):
        total = lambda x: repeat(while_loop, 5, body, x).sum()
        return jax.jit(jax.vmap(jax.value_and_grad(total)))(XS[:2])

    assert_close(run(loop(tight()), wrap(scratch_pad)), run(python_loop, plain))


def test_a_ref_that_is_only_read():
    ref = jax.new_ref(jnp.array([2.0, 100.0]))
    going, step = lambda x: x < ref[1], lambda x: x * ref[0]
    assert loop()(going, step, 1.0) == 128
    ref[0] = 3.0
    assert loop()(going, step, 1.0) == 243

    def power(a):
        ref = jax.new_ref(a)
        x = repeat(loop(tight()), 5, lambda x: x * ref[...], 1.0)
        # A replay must not see this.
        ref[...] = 0 * a
        return x

    assert jax.jit(jax.grad(power))(2.0) == 80


@pytest.mark.parametrize("place", ["step", "scan"])
def test_a_ref_costs_no_other_function_its_rule(place):
    reversal = jax.custom_vjp(lambda x: x)
    reversal.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    ref = jax.new_ref(jnp.array(2.0))

    def run(scan, x):
        def step(x, _):
            x = reversal(x) * ref[...] + jax.nn.relu(0 * x)
            return x + jnp.searchsorted(jnp.arange(3.0), x).astype(float), None

        nested = lambda x, _: lax.scan(step, x, length=1)
        return scan(step if place == "step" else nested, x, length=3)[0]

    value, slope = jax.value_and_grad(run, 1)(tl.scan, 1.0)
    assert (value, slope) == (run(lax.scan, 1.0), -8)


def test_a_ref_as_xs():
    def total(a):
        step = lambda c, x: (c + x[0][...] * x[1], None)
        return tl.scan(step, 0.0, (jax.new_ref(a), jnp.arange(3.0)))[0]

    assert_close(jax.jit(jax.value_and_grad(total))(jnp.ones(3)), (3.0, jnp.arange(3.0)))
    with pytest.raises(TypeError, match="writes to a `jax.Ref`"):
        tl.scan(lambda c, x: (c, jax.ref.set(x, ..., c)), 1.0, jax.new_ref(jnp.zeros(3)))


def test_a_weak_leaf_that_must_stay_weak(relaxed):
    step = lambda c, x: ((c[0] + x, c[1] * c[0]), None)
    args = step, (1.0, jnp.ones((), "float16")), jnp.ones(3)
    assert tl.scan(*args)[0] == lax.scan(*args)[0] == (4, 6)


def test_refs_that_cannot_be_replayed():
    ref = jax.new_ref(jnp.zeros(()))

    def count(x):
        ref[...] += 1
        return x

    with pytest.raises(TypeError, match="writes to a `jax.Ref`.*carry"):
        repeat(loop(), 2, count, 0.0)
    ruled = jax.custom_vjp(scratch_pad)
    ruled.defvjp(lambda x: (x, None), lambda _, g: (g,))
    with pytest.raises(TypeError, match="`jax.Ref` inside a `custom_jvp` or `custom_vjp`"):
        repeat(loop(), 2, ruled, jnp.ones(2))


def split_and_draw(c, _):
    key, sub = jax.random.split(c[0])
    return (key, c[1] * jax.random.normal(sub)), None


def used_again(scan, key, x):
    return scan(split_and_draw, (key, x), length=3)[0][1] + jax.random.normal(key)


def carried_on(scan, key, x):
    (key, x), _ = scan(split_and_draw, (key, x), length=3)
    return x + jax.random.normal(key)


def folded_in(scan, key, x):
    step = lambda x, i: (x * jax.random.normal(jax.random.fold_in(key, i)), None)
    return scan(step, x, jnp.arange(3))[0] + jax.random.normal(key)


draw = lambda x, key: (x * jax.random.normal(key), None)
REUSES = {
    "closure": lambda scan, key, x: scan(lambda x, _: draw(x, key), x, length=3)[0],
    "carry": lambda scan, key, x: scan(lambda c, _: (c, draw(x, c)[0]), key, length=3)[1].sum(),
    "nested": lambda scan, key, x: scan(lambda x, _: (carried_on(scan, key, x), None), x, length=2)[
        0
    ],
    "afterwards": used_again,
}
FRESH = {
    "split": carried_on,
    "fold_in": folded_in,
    "xs": lambda scan, key, x: scan(draw, x, jax.random.split(key, 3))[0],
}


@pytest.mark.parametrize("name", [*REUSES, *FRESH])
def test_key_reuse(name):
    fn = (REUSES | FRESH)[name]
    transforms = [lambda f: f, lambda f: jax.jit(jax.grad(f, 1))]
    with jax.debug_key_reuse(True):
        for transform in transforms:
            run = lambda scan: transform(lambda *a: fn(scan, *a))(jax.random.key(0), 1.0)
            if name in FRESH:
                assert_close(run(tl.scan), run(lax.scan))
                continue
            with pytest.raises(jax.errors.KeyReuseError):
                run(tl.scan)


def test_fresh_keys_in_uneven_lanes():
    def lane(key, n):
        return repeat(
            loop(DEFAULT, throw=True), n, lambda c: split_and_draw(c, None)[0], (key, 1.0)
        )

    run = lambda: jax.jit(jax.vmap(lane))(jax.random.split(jax.random.key(0)), jnp.arange(2))[1]
    expected = run()
    with jax.debug_key_reuse(True):
        assert_close(run(), expected)


def test_names_reach_the_profile():
    @jax.jit
    def layer(x):
        with jax.named_scope("inside"):
            return jnp.sin(x)

    def body(x):
        with jax.named_scope("outside"):
            return layer(x)

    run = lambda x: repeat(loop(), 3, body, x)
    for fn, op in ((run, "sin"), (jax.grad(run), "cos")):
        text = jax.jit(fn).lower(1.0).as_text(debug_info=True)
        names = [line for line in text.splitlines() if f'/{op}"' in line]
        assert names and all("outside" in n and "jit(layer)" in n and "inside" in n for n in names)
