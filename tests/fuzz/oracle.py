"""The world in which a program runs on Python's own floats, lists and loops."""

from . import scalars
from .programs import LAST_STEPS


class List:
    """A Buffer's interface. It is never full, but tells its world how long it got."""

    def __init__(self, world, items=()):
        self.world, self.items, self.length = world, items, len(items)
        world.longest = max(world.longest, len(items))

    def __getitem__(self, i):
        return self.items[i]

    def get(self, i, default=0.0):
        return self.items[i] if -self.length <= i < self.length else default

    def append(self, x, where=True):
        return self.extend([x]) if where else self

    def extend(self, xs, length=None):
        return List(self.world, (*self.items, *xs[:length]))

    def set(self, i, x, where=True):
        return List(self.world, tuple(Python.put(self.items, i, x))) if where else self

    def pop(self):
        return List(self.world, self.items[:-1]), self[-1]

    def truncate(self, n):
        return List(self.world, self.items[:n])

    def last(self, k):
        return [self.get(i) for i in range(-k, 0)]

    def map(self, f):
        return List(self.world, tuple(map(f, self.items)))

    @property
    def data(self):
        return list(self.items)


class Sparse:
    """A long array that is mostly zeros."""

    def __init__(self, size, entries):
        self.size, self.entries = size, entries

    def __getitem__(self, i):
        return self.entries.get(i % self.size, 0.0)

    def set(self, i, x):
        return Sparse(self.size, self.entries | {i % self.size: x})

    def pair(self, i):
        """The start of a dynamic slice of two entries."""
        return min(i % self.size, self.size - 2)


class Python:
    sin, power = staticmethod(scalars.sin), staticmethod(scalars.power)
    custom_vjp, custom_jvp = staticmethod(scalars.custom_vjp), staticmethod(scalars.custom_jvp)
    grad, jvp = staticmethod(scalars.grad), staticmethod(scalars.jvp)
    linearize = jvp
    stack = list

    def __init__(self):
        self.longest = 0

    def empty(self):
        return List(self)

    def zeros(self, size):
        return Sparse(size, {})

    def write(self, how, xs, i, x):
        return {
            "set": lambda: xs.set(i, x),
            "add": lambda: xs.set(i, xs[i] + x),
            "slice": lambda: xs.set(xs.pair(i), x).set(xs.pair(i) + 1, x * x),
            "several": lambda: xs.set(i, xs[i] + x + 3.0 * x).set(i + 1, xs[i + 1] + 2.0 * x),
            "twice": lambda: xs.set(i, x).set(i + 1, 2.0 * x).set(i, 3.0 * x),
            "multiply": lambda: xs.set(i, xs[i] * x),
            "max": lambda: xs.set(i, x).set(i + 1, x),
            "outside": lambda: xs.set(i, x) if i % 2 else xs,
        }[how]()

    def read(self, how, xs, i):
        return {
            "index": lambda: xs[i],
            "slice": lambda: self.weigh([xs[xs.pair(i)], xs[xs.pair(i) + 1]]),
            "static": lambda: self.weigh([xs[1], xs[2]]),
            "several": lambda: self.weigh([xs[i], xs[i + 1], xs[i]]),
            "fill": lambda: xs[i] if i % 2 else 0.4,
            "whole": lambda: sum(x * (1 / (2 + j % 7)) for j, x in xs.entries.items()),
        }[how]()

    def stack_of(self, buffers):
        return buffers

    def layers(self, how, layer, x, stack):
        if how == "vmap":
            xs, stack = zip(*(layer(x, cache) for cache in stack))
            return self.weigh(xs), stack
        stack = list(stack)
        for j in range(len(stack))[:: -1 if "back" in how else 1]:
            x, stack[j] = layer(x, stack[j])
        return x, stack

    def from_arrays(self, xs, length):
        return List(Python(), tuple(xs[:length]))

    def scan_entries(self, step, x, buf, reverse):
        ys = {}
        for i in range(buf.length)[:: -1 if reverse else 1]:
            x, ys[i] = step(x, buf[i])
        return x, List(self, tuple(ys[i] for i in sorted(ys)))

    def scan_windows(self, step, x, buf, mode):
        """Windows of 3 entries and a stride of 2, with one entry of padding at each end."""
        n = buf.length
        entry = lambda i: buf[i % n] if mode == "wrap" or 0 <= i < n else 0.0
        windows = [[entry(i - 1), entry(i), entry(i + 1)] for i in range(0, n, 2)]
        return self.scan_entries(step, x, List(self, windows), False)

    def table(self, buf):
        return buf.data

    def stop_gradient(self, x):
        if isinstance(x, list | tuple):
            return list(map(self.stop_gradient, x))
        if isinstance(x, Sparse):
            return Sparse(x.size, {i: scalars.stop_gradient(y) for i, y in x.entries.items()})
        return x.map(scalars.stop_gradient) if isinstance(x, List) else scalars.stop_gradient(x)

    def weigh(self, xs):
        return sum(x * (1 / (2 + j)) for j, x in enumerate(xs))

    @staticmethod
    def put(xs, i, x):
        xs = list(xs)
        xs[i] = x
        return xs

    def through_a_ref(self, xs, i, x):
        return xs[0] + xs[i] * x if i else 2.0 * xs[0] * x

    def cond(self, holds, yes, no, state):
        return yes(state) if holds else no(state)

    def select(self, holds, yes, no):
        return yes if holds else no

    def wrap(self, kind, fn):
        return fn

    def vmap(self, fn, *lanes):
        return [fn(*lane) for lane in zip(*lanes)]

    def loop(self, kind, storage, steps, step, state, xs):
        ys = []
        for i in range(steps):
            state, y = step(state, i, xs[i])
            if storage == "truncated" and "lax" not in kind and i < steps - LAST_STEPS:
                state, y = type(state)(*map(self.stop_gradient, state)), self.stop_gradient(y)
            ys.append(y)
        return state, ys if "scan" in kind else []
