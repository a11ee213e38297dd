"""Buffers and sliding windows beside what one would write by hand."""

from collections.abc import Callable

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax

import treeloops as tl
from examples.decode import attend

from .bodies import normal
from .harness import check_close, compare, duration, mebibytes, table

WIDTH, WINDOW, LANES = 64, 100, 4


def _next(x: jax.Array, weights: jax.Array, earlier: jax.Array) -> jax.Array:
    return jnp.tanh(0.5 * x @ weights + 0.3 * earlier)


def with_buffer(size: int) -> Callable:
    def total(weights: jax.Array, x: jax.Array, steps: jax.Array) -> jax.Array:
        def body(carry: tuple) -> tuple:
            i, x, buf = carry
            y = _next(x, weights, buf[i // 2])
            return i + 1, y, buf.append(y)

        init = jnp.int32(0), x, tl.Buffer.empty(x, size).append(x)
        _, _, buf = tl.bounded_while_loop(lambda c: c[0] < steps, body, init, max_steps=size)
        return jnp.sum(buf.data**2)

    return total


def _with_array(size: int) -> Callable:
    def total(weights: jax.Array, x: jax.Array, _: jax.Array) -> jax.Array:
        def step(carry: tuple, i: jax.Array) -> tuple:
            y = _next(carry[0], weights, carry[1][i // 2])
            return (y, carry[1].at[i + 1].set(y)), None

        rows = jnp.zeros((size, WIDTH), x.dtype).at[0].set(x)
        return jnp.sum(lax.scan(step, (x, rows), jnp.arange(size - 1))[0][1] ** 2)

    return total


def _with_equinox(size: int) -> Callable:
    def total(weights: jax.Array, x: jax.Array, steps: jax.Array) -> jax.Array:
        def body(carry: tuple) -> tuple:
            i, x, rows = carry
            y = _next(x, weights, rows[i // 2])
            return i + 1, y, rows.at[i + 1].set(y)

        init = jnp.int32(0), x, jnp.zeros((size, WIDTH), x.dtype).at[0].set(x)
        options = {"max_steps": size, "buffers": lambda c: c[2], "kind": "checkpointed"}
        return jnp.sum(eqxi.while_loop(lambda c: c[0] < steps, body, init, **options)[2] ** 2)

    return total


FILLS = {"ours": with_buffer, "Equinox": _with_equinox, "scan": _with_array}


def _at_size(fn: Callable, size: int, lanes: int | slice) -> Callable:
    return lambda weights, x, shares: fn(weights, x[lanes], (size - 1) * shares[lanes] // LANES)


def buffers() -> str:
    weights, x = normal(0, WIDTH, WIDTH, scale=WIDTH**-0.5), normal(1, LANES, WIDTH)
    shares = jnp.arange(1, LANES + 1, dtype=jnp.int32)
    sizes, functions, expected = (400, 4000, 40_000), {}, {}
    for size in sizes:
        gradient = jax.grad(with_buffer(size))
        functions[f"vmap {size}"] = _at_size(jax.vmap(gradient, (None, 0, 0)), size, slice(None))
        for name in FILLS if size <= 4000 else ["ours"]:
            functions[f"{name} {size}"] = _at_size(jax.grad(FILLS[name](size)), size, -1)

    def check(key: str, gradient: jax.Array) -> None:
        # The last lane is the problem that the others solve alone.
        name, size = key.split()
        gradient = gradient[-1] if name == "vmap" else gradient
        check_close(key, gradient, expected.setdefault(size, gradient), 2e-3)

    # All sizes take turns, so that a noisy moment does not pass for growth.
    results = compare(functions, weights, x, shares, check=check, budget=30)
    lines = []
    for size in sizes:
        line, ours = [size], results[f"ours {size}"]
        for name in ("ours", "vmap"):
            now, before = results[f"{name} {size}"], results.get(f"{name} {size // 10}")
            growth = f" (×{now.seconds / before.seconds:.1f})" if before else ""
            line.append(duration(now.seconds) + growth)
        for name in ("scan", "Equinox"):
            rival = results.get(f"{name} {size}")
            line.append(f"{rival.seconds / ours.seconds:.1f}" if rival else "not run")
        per_lane = results[f"vmap {size}"].scratch_bytes // LANES
        lines.append([*line, *map(mebibytes, [size * WIDTH * 4, ours.scratch_bytes, per_lane])])
    header = [
        "steps",
        "time",
        "under `vmap`",
        "`lax.scan` / ours",
        "Equinox / ours",
        "Buffer, MiB",
        "scratch, MiB",
        "per lane, MiB",
    ]
    return table(header, lines)


def _attend_to_all_rows(query: jax.Array, cache: tl.Buffer) -> jax.Array:
    keys, values = cache.data[0].swapaxes(0, 1)
    scores = jnp.einsum("hd,thd->ht", query, keys) * query.shape[-1] ** -0.5
    return jnp.einsum("ht,thd->hd", jax.nn.softmax(scores, where=cache.mask[None]), values)


def _decoder(attention: Callable, capacity: int) -> Callable:
    def total(weights: jax.Array, x: jax.Array, tokens: jax.Array) -> jax.Array:
        def step(carry: tuple) -> tuple:
            x, cache = carry
            projected = (x @ weights).reshape(3, 4, -1)
            cache = cache.append((projected[1:], True))
            return jnp.tanh(x + attention(projected[0], cache).ravel()), cache

        start = x, tl.Buffer.empty((jnp.zeros((2, 4, len(x) // 4)), True), capacity)
        more = lambda carry: carry[1].length < tokens
        return tl.bounded_while_loop(more, step, start, max_steps=capacity)[0].sum()

    return total


def attention() -> str:
    weights, x = normal(0, WIDTH, 3 * WIDTH, scale=WIDTH**-0.5), normal(1, WIDTH)
    ways, lines = {"windows": attend, "`buf.data`": _attend_to_all_rows}, []
    for what, transform in {"value": lambda fn: fn, "gradient": jax.grad}.items():
        functions = {
            f"{name} {capacity}": transform(_decoder(way, capacity))
            for name, way in ways.items()
            for capacity in (64, 2048)
        }
        row = compare(functions, weights, x, jnp.int32(40))
        for name in ways:
            small, large = row[f"{name} 64"].seconds, row[f"{name} 2048"].seconds
            lines.append([name, what, duration(small), duration(large), f"{large / small:.2f}"])
    return table(["reads by", "computes", "capacity 64", "capacity 2,048", "growth"], lines)


def _cell(weights: jax.Array) -> Callable:
    return lambda c, window: (jnp.tanh(0.5 * c + jnp.sum(window * weights)), c)


def _materialised(data: jax.Array) -> jax.Array:
    return data[jnp.arange(len(data) - WINDOW + 1)[:, None] + jnp.arange(WINDOW)]


def _by_hand(data: jax.Array, weights: jax.Array) -> jax.Array:
    @jax.checkpoint
    def step(c: jax.Array, i: jax.Array) -> tuple:
        return _cell(weights)(c, lax.dynamic_slice_in_dim(data, i, WINDOW))

    return lax.scan(step, jnp.float32(0), jnp.arange(len(data) - WINDOW + 1))[1].sum()


def _by_hand_in_place(data: jax.Array, weights: jax.Array) -> jax.Array:
    @jax.checkpoint
    def step(c: jax.Array, i: jax.Array) -> tuple:
        return _cell(weights)(c, data[i + jnp.arange(WINDOW)])

    return lax.scan(step, jnp.float32(0), jnp.arange(len(data) - WINDOW + 1))[1].sum()


def window_functions() -> tuple[dict[str, Callable], dict[str, Callable]]:
    """The ways to scan and to map over windows, as functions of the data and the weights."""
    scans = {
        "`sliding_window_scan`": lambda data, weights: tl.sliding_window_scan(
            _cell(weights), jnp.float32(0), data, window=WINDOW
        )[1].sum(),
        "checkpointed scan, slicing": _by_hand,
        "checkpointed scan, gathering": _by_hand_in_place,
        "scan over materialised windows": lambda data, weights: lax.scan(
            _cell(weights), jnp.float32(0), _materialised(data)
        )[1].sum(),
    }
    statistic = lambda weights: lambda window: jnp.tanh(jnp.sum(window * weights))
    maps = {
        "`sliding_window_map`": lambda data, weights: tl.sliding_window_map(
            statistic(weights), data, window=WINDOW
        ),
        "`vmap` over materialised windows": lambda data, weights: jax.vmap(statistic(weights))(
            _materialised(data)
        ),
    }
    return scans, maps


def windows() -> str:
    scans, maps = window_functions()
    weights, lines = normal(0, WINDOW, 16, scale=0.02), []
    gradients = {name: jax.grad(fn, (0, 1)) for name, fn in scans.items()}
    map_gradients = {
        name: jax.grad(lambda *a, fn=fn: fn(*a).sum(), (0, 1)) for name, fn in maps.items()
    }
    first = dict([next(iter(gradients.items()))])
    for what, functions, rows in [
        ("gradient", gradients, 20_000),
        ("gradient", first, 200_000),
        ("value", maps, 20_000),
        ("gradient", map_gradients, 20_000),
    ]:
        row = compare(functions, normal(1, rows, 16), weights)
        lines += [
            [name, what, f"{rows:,}", duration(m.seconds), mebibytes(m.scratch_bytes)]
            for name, m in row.items()
        ]
    return table(["method", "computes", "rows", "time", "scratch, MiB"], lines)
