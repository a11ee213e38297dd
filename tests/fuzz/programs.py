"""Drawing a program from a seed, and running it in either world.

A program is a loop under a stack of transformations. Its body is a list of statements,
each of which maps a `State` to a `State`. Every statement keeps `x` dependent on the last
`x`, so that no rule's cotangent is a symbolic zero: whether a rule is called on one is
left open by JAX itself.
"""

import random
from typing import Any, NamedTuple

MOST_STEPS = 6
# Those that a truncated loop differentiates.
LAST_STEPS = 2
RING, LAYERS = 2048, 2


class State(NamedTuple):
    x: Any
    buf: Any
    # A second Buffer, which is often an alias or an old version of the first.
    other: Any
    array: Any
    # A plain array that is large enough to be updated in place, and a Buffer for each layer.
    ring: Any
    stack: Any


class Scope(NamedTuple):
    """What a statement closes over."""

    world: Any
    a: Any
    i: Any
    row: Any
    # The first Buffer, as it was when the enclosing block began.
    old: Any


def mix(c, s, value):
    return s._replace(x=0.8 * s.x + 0.5 * c.world.sin(value + c.a * s.x))


def append(c, s, buf=None, **options):
    return s._replace(buf=(s.buf if buf is None else buf).append(c.a * s.x, **options))


def pop(c, s):
    buf, last = c.world.cond(s.buf.length > 0, lambda b: b.pop(), lambda b: (b, 0.0), s.buf)
    return mix(c, s._replace(buf=buf), last)


def set_if_there(buf, i, x):
    return buf.set(i, x, where=i < buf.length)


def read_if_there(c, s):
    there = c.i < s.buf.length
    return mix(c, s, c.world.cond(there, lambda b: b[c.i], lambda b: 0.5, s.buf))


def adopt(c, s):
    """An inner loop takes the Buffer from its closure and makes it its own carry."""
    step = lambda *_: (s.buf, 0.0)
    copy, _ = c.world.loop("while", "default", 1, step, c.world.empty(), s.array)
    return mix(c, s, c.world.weigh(c.world.table(copy)))


def scan_entries(c, s, reverse):
    step = lambda x, entry: (0.7 * x + 0.3 * c.world.sin(c.a * entry), x * entry)
    x, ys = c.world.scan_entries(step, s.x, s.buf, reverse)
    return mix(c, s._replace(x=x), c.world.weigh(ys.data))


def scan_windows(c, s, mode):
    step = lambda x, window: (0.7 * x + 0.3 * c.world.sin(c.a * c.world.weigh(window)), x)
    x, ys = c.world.scan_windows(step, s.x, s.buf, mode)
    return mix(c, s._replace(x=x), ys.get(-1))


def extend_some(c, s):
    rows = c.world.stack([s.x, c.row * s.x])
    return s._replace(buf=s.buf.extend(rows, length=(c.i + 1) % 3))


def read_stopped(c, s):
    stopped = c.world.stop_gradient(s.buf)
    return mix(c, append(c, s), stopped.get(-1))


WRITES = {
    "append": append,
    "append where": lambda c, s: append(c, s, where=c.i % 3 != 1),
    "extend": lambda c, s: s._replace(buf=s.buf.extend(c.world.stack([s.x, c.row * s.x]))),
    "extend some": extend_some,
}
READS = {
    "read last": lambda c, s: mix(c, s, s.buf.get(-1)),
    "read back": lambda c, s: mix(c, s, s.buf.get(c.i // 2) * s.buf.get(c.i + 2, c.a)),
    "read several": lambda c, s: mix(c, s, c.world.weigh(s.buf.last(3))),
    "read data": lambda c, s: mix(c, s, c.world.weigh(s.buf.data)),
    "read old": lambda c, s: mix(c, s, c.old.get(-1) + c.old.get(c.old.length)),
    "read stopped": read_stopped,
    "read if there": read_if_there,
    "scan entries": lambda c, s: scan_entries(c, s, False),
    "scan entries back": lambda c, s: scan_entries(c, s, True),
    "scan windows": lambda c, s: scan_windows(c, s, "constant"),
    "scan wrapped windows": lambda c, s: scan_windows(c, s, "wrap"),
    "read row": lambda c, s: mix(c, s, c.row),
}
ODDITIES = {
    "append to stopped": lambda c, s: append(c, s, c.world.stop_gradient(s.buf)),
    "append to old": lambda c, s: append(c, s, c.old),
    "stop": lambda c, s: s._replace(buf=c.world.stop_gradient(s.buf)),
    "read table": lambda c, s: mix(c, s, c.world.weigh(c.world.table(s.buf))),
    "fork": lambda c, s: mix(c, s, s.buf.append(s.x * s.x)[-1]),
    "roll back": lambda c, s: s._replace(buf=c.world.select(c.i % 2 == 0, append(c, s).buf, s.buf)),
    "reset": lambda c, s: s._replace(buf=c.world.select(c.i % 3 == 2, c.world.empty(), s.buf)),
    "set": lambda c, s: s._replace(buf=set_if_there(s.buf, c.i % 2, s.x * s.buf.get(0))),
    "pop": pop,
    "truncate": lambda c, s: s._replace(buf=s.buf.truncate(c.i % 4 - 1)),
    "from arrays": lambda c, s: mix(c, s, c.world.from_arrays(s.array, c.i % 4).get(-1)),
    "map": lambda c, s: s._replace(buf=s.buf.map(lambda y: c.world.sin(y * c.a) + 0.1)),
    "adopt": adopt,
    "alias": lambda c, s: s._replace(other=s.buf),
    "swap": lambda c, s: s._replace(buf=s.other, other=s.buf),
    "append to other": lambda c, s: s._replace(other=s.other.append(s.x + s.other.get(-1))),
    "read other": lambda c, s: mix(c, s, s.other.get(-1) + s.other.get(0)),
    "write array": lambda c, s: s._replace(array=c.world.put(s.array, c.i % 3, s.x * s.array[1])),
    "read array": lambda c, s: mix(c, s, s.array[(c.i + 1) % 3]),
    "ref": lambda c, s: mix(c, s, c.world.through_a_ref(s.array, c.i % 3, s.x)),
    "stop x": lambda c, s: mix(c, s, c.world.stop_gradient(s.x * c.a)),
}


def write_ring(c, s, how, index):
    return s._replace(ring=c.world.write(how, s.ring, index, 1.5 + c.world.sin(c.a * s.x)))


def read_ring(c, s, how, index, ring=None):
    return mix(c, s, c.world.read(how, s.ring if ring is None else ring, index))


def unsafe_read(c, s):
    """Finite only for what the step has just written, so a finished lane must not be sloppy."""
    ring = c.world.write("set", s.ring, c.i + 8, 2.0 + c.world.sin(s.x))
    value = c.world.power(c.a * c.world.read("index", ring, c.i + 8), 0.5)
    return mix(c, s._replace(ring=c.world.write("set", ring, c.i + 8, 0.0 * s.x)), value)


def unsafe_old(c, s):
    """Finite only for what the last step left."""
    old = c.world.read("index", s.ring, 20)
    value = c.world.power(c.a * c.a * (1.0 + old + -1.0 * c.world.read("index", s.ring, 21)), 0.5)
    ring = c.world.write("add", c.world.write("add", s.ring, 20, s.x), 21, s.x)
    return mix(c, s._replace(ring=ring), value)


def over_layers(c, s, how):
    def layer(x, cache):
        x = 0.7 * x + 0.3 * c.world.sin(c.a * cache.get(c.i // 2) + x)
        cache = cache.append(x * c.a, where=c.i % 4 != 2).set(0, x * cache[-1])
        return x + 0.1 * cache[-1] + (
            0.1 * c.world.weigh(cache.data) if "data" in how else 0
        ), cache

    x, stack = c.world.layers(how, layer, s.x, s.stack)
    return s._replace(x=x, stack=stack)


TABLES = {
    **{
        f"ring {how}": lambda c, s, how=how: write_ring(c, s, how, (c.i * 3 + len(how)) % 5 - 1)
        for how in ("set", "add", "slice", "several", "twice", "multiply", "max", "outside")
    },
    **{
        f"read ring {how}": lambda c, s, how=how: read_ring(c, s, how, (c.i + len(how)) % 5 - 1)
        for how in ("index", "slice", "static", "several", "fill", "whole")
    },
    "read old ring": lambda c, s: read_ring(
        c, write_ring(c, s, "set", c.i % 2), "index", c.i % 3, s.ring
    ),
    "read stopped ring": lambda c, s: read_ring(c, s, "index", 1, c.world.stop_gradient(s.ring)),
    "fork ring": lambda c, s: read_ring(c, s, "slice", 0, write_ring(c, s, "add", c.i % 3).ring),
    "keep ring": lambda c, s: s._replace(
        ring=c.world.select(c.i % 3 != 1, write_ring(c, s, "twice", c.i % 2).ring, s.ring)
    ),
    "unsafe read": unsafe_read,
    "unsafe old": unsafe_old,
    **{
        f"layers {how}": lambda c, s, how=how: over_layers(c, s, how)
        for how in ("tl.scan", "lax.scan back", "vmap", "tl.scan data")
    },
}

# None of these maps zero to zero. The first ignores `g` for `w`, the second is NaN at zero, and
# the last two are not even linear.
VJP_RULES = {
    "affine": lambda w, x, g: (g + 0.1 * x, 0.2 * x),
    "normalising": lambda w, x, g: (g + 0.1 * g * w.power(g * g, -0.5), 0.2 * g * x),
    "squashing": lambda w, x, g: (g + 0.3 * w.sin(g + x), 0.2 * g * g),
}
OPERANDS = {
    "a": lambda c, s: c.a,
    "row": lambda c, s: c.row,
    "entry": lambda c, s: s.buf.get(-1),
    "element": lambda c, s: s.array[c.i % 3],
}


def with_vjp(c, s, rule, operand):
    backward = lambda x, g: VJP_RULES[rule](c.world, x, g)
    return s._replace(x=c.world.custom_vjp(backward, s.x, OPERANDS[operand](c, s)))


def with_jvp(c, s):
    return s._replace(x=c.world.custom_jvp(lambda x, t: 0.9 * t + 0.1 * x, s.x))


def branch(c, s, period, yes, no):
    return c.world.cond(c.i % period == 0, lambda s: block(c, s, yes), lambda s: block(c, s, no), s)


def call(c, s, kind, body):
    return c.world.wrap(kind, lambda s: block(c, s, body))(s)


def lanes(c, s, body):
    def lane(x, i):
        out = block(c._replace(i=i), s._replace(x=x), body)
        return out.x + 0.1 * out.buf.get(-1)

    return s._replace(x=c.world.weigh(c.world.vmap(lane, [s.x, 1.3 * s.x], [c.i, c.i + 1])))


def nested(c, s, kind, storage, body):
    return repeat(c, s, kind, storage, 2 if "fixed" in kind else (c.i + 1) % 3, body)


def repeat(c, s, kind, storage, steps, body):
    def step(state, i, row):
        state = block(c._replace(i=i + c.i, row=row), state, body, keep_old=c.old is not None)
        return state, state.x * row

    xs = c.world.stack([c.world.sin(c.a * (j + 1.0)) for j in range(MOST_STEPS)])
    state, ys = c.world.loop(kind, storage, steps, step, s, xs)
    return state._replace(x=state.x + 0.3 * c.world.weigh(ys))


STATEMENTS = WRITES | READS | ODDITIES | TABLES
STATEMENTS |= {fn.__name__: fn for fn in (with_vjp, with_jvp, branch, call, lanes, nested)}


def block(c, s, body, keep_old=False):
    c = c if keep_old else c._replace(old=s.buf)
    for name, *options in body:
        s = STATEMENTS[name](c, s, *options)
    return s


class Program(NamedTuple):
    kind: str
    storage: str
    body: list
    # Innermost first.
    transforms: list
    steps: int
    # A `batch_size`, the fields of `Widths`, or `None` to leave the lanes to the cost model.
    grouping: int | tuple | None = None

    def mentions(self, *names):
        return any(repr(name) in str(self.body) for name in names)

    def run(self, world, point, steps):
        """The result at `point`, which is the start `x` and the parameter `a`."""

        def fn(point, steps):
            x, a = point
            buf = world.empty().append(a)
            ring = world.write("slice", world.zeros(RING), 1, x * a)
            stack = world.stack_of([world.empty().append(a * (j + 1.0)) for j in range(LAYERS)])
            state = State(x, buf, buf, world.stack([x, a, x * a]), ring, stack)
            steps = self.steps if "fixed" in self.kind else steps
            scope = Scope(world, a, 0, None, None)
            out = repeat(scope, state, self.kind, self.storage, steps, self.body)
            last = world.layers("vmap", lambda x, b: (x * b[-1] + b[0], b), out.x, out.stack)[0]
            tables = world.read("whole", out.ring, 0) + world.weigh(world.table(out.buf)) + last
            return out.x + 0.3 * out.buf.get(-1) + 0.1 * (world.weigh(out.array) + tables)

        for name, *options in self.transforms:
            fn = transformed(world, fn, name, *options)
        return fn(point, steps)


def transformed(world, fn, name, shares_a=None, shifts=None):
    def over_lanes(point, steps):
        x, a = point
        lane = lambda x, own, n: fn([x, a if shares_a else own], n if any(shifts) else steps)
        counts = [(steps + shift) % (MOST_STEPS + 1) for shift in shifts]
        xs = [(1.0, 1.2, 0.7)[j % 3] * x + 0.01 * (j // 3) for j in range(len(shifts))]
        own = [(1.0, 0.9, 1.1)[j % 3] * a + 0.01 * (j // 3) for j in range(len(shifts))]
        return world.weigh(world.vmap(lane, xs, own, counts))

    def derivative(point, steps):
        at = lambda point: fn(point, steps)
        if name == "grad":
            dx, da = world.grad(at, point)
            return 0.6 * dx + point[0] * da
        return getattr(world, name)(at, point, [0.6, 1.1])

    if name in ("jit", "checkpoint"):
        return world.wrap(name, fn)
    return over_lanes if name == "vmap" else derivative


def _draw_loop(rng, *more):
    kinds = ["while", "fori", "unbounded", "scan_while", "scan_while", "fixed scan", *more]
    storages = ["no tape", "blocks", "prefix", "nested", "truncated", "reversible"] * 2
    storages += ["one checkpoint", "default", "direct", "user's", "offload"]
    return rng.choice(kinds), rng.choice(storages)


def _draw_block(rng, size, depth, rule):
    body = []
    for _ in range(size):
        inner = lambda least=1: _draw_block(rng, rng.randint(least, 2), depth - 1, rule)
        weights = {"write": 3, "read": 4, "odd": 3, "table": 7, "rule": 2, "block": 5 * depth}
        group = rng.choices(list(weights), weights.values())[0]
        if group == "rule" and rule == "with_vjp":
            body.append((rule, rng.choice(list(VJP_RULES)), rng.choice(list(OPERANDS))))
        elif group == "rule" and rule:
            body.append((rule,))
        elif group == "block":
            choices = [
                lambda: ("branch", rng.randint(2, 3), inner(), inner(0)),
                lambda: ("call", rng.choice(["jit", "checkpoint", "checkpoint"]), inner()),
                lambda: ("lanes", inner()),
                lambda: ("nested", *_draw_loop(rng, *["fixed lax.scan"] * 3), inner()),
            ]
            body.append(rng.choices(choices, [2, 2, 1, 3])[0]())
        else:
            names = {"write": WRITES, "odd": ODDITIES, "table": TABLES}.get(group, READS)
            body.append((rng.choice(list(names)),))
    return body


def _replaced(tree, old, new):
    if isinstance(tree, list | tuple):
        return type(tree)(_replaced(x, old, new) for x in tree)
    return new if tree == old else tree


def _with_many_lanes(rng, program):
    """One of its `vmap`s, or a new one, gets enough lanes for them to be regrouped."""
    transforms = list(program.transforms)
    shifts = rng.choices(range(MOST_STEPS + 1), k=rng.randint(16, 19))
    batches = [i for i, (name, *_) in enumerate(transforms) if name == "vmap"]
    if len(batches) == 2 or (batches and rng.random() < 0.6):
        at = rng.choice(batches)
        del transforms[at]
    else:
        at = rng.randint(0, len(transforms))
    transforms.insert(at, ("vmap", rng.random() < 0.6, shifts))
    group = rng.choice([1, 8, 2, 3, 5])
    widths = group, rng.randint(3, 14), rng.choice([0, 0, 1]), rng.randrange(group)
    return program._replace(
        transforms=transforms, grouping=rng.choice([None, group, *[widths] * 3])
    )


def draw(seed):
    rng = random.Random(seed)
    orders = rng.choices(["grad", "jvp", "linearize"], [6, 2, 1], k=rng.choice([1, 1, 2]))
    transforms = [(name,) for name in orders]
    for name in rng.choices(["vmap", "jit", "checkpoint"], [5, 1, 1], k=rng.choice([0, 1, 1, 2])):
        shifts = [0, 0, 0] if rng.random() < 0.15 else rng.sample(range(MOST_STEPS + 1), 3)
        options = (rng.random() < 0.6, shifts) if name == "vmap" else ()
        transforms.insert(rng.randint(0, len(transforms)), (name, *options))
    rule = {"grad": "with_vjp", "jvp": "with_jvp"}.get(orders[0])
    body = _draw_block(rng, rng.randint(2, 4), rng.choice([0, 1, 1, 2]), rule)
    program = Program(*_draw_loop(rng), body, transforms, rng.randint(3, MOST_STEPS))
    if rng.random() < 0.4:
        program = _with_many_lanes(rng, program)
    if orders == ["grad", "grad"] and program.mentions("normalising", "squashing"):
        # With no bound, that is refused.
        program = Program(*_replaced(list(program), "unbounded", "while"))
    if program.mentions("with_jvp", "with_vjp"):
        # Whether a rule is called on a derivative that a cut has made zero is left open too.
        program = Program(*_replaced(list(program), "truncated", "default"))
    return program
