"""The loop beside Equinox's loops and `lax`'s."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from . import bodies, rivals
from .harness import Measurement, compare, duration, geometric_mean, mebibytes, table

BOUND = 4096
OURS, TOLD, COND = "treeloops", "scan told K", "scan + cond"
EQUINOX = {"Equinox checkpointed": rivals.checkpointed, "Equinox bounded": rivals.bounded}

# `lax.scan` with `lax.cond` stores a carry for each of N steps.
_MOST_BYTES = 2**31

Row = dict[str, Measurement]


def _lead(row: Row) -> float:
    return min(row[name].seconds for name in EQUINOX) / row[OURS].seconds


def _gradient(load: bodies.Body, steps: int, bound: int) -> Row:
    loops = {OURS: rivals.treeloops, **EQUINOX}
    if bound * sum(leaf.nbytes for leaf in jax.tree.leaves(load.start)) <= _MOST_BYTES:
        loops[COND] = rivals.scan_with_cond
    loops[TOLD] = rivals.told(steps)
    functions = {k: jax.grad(rivals.loss(r, load.step, bound), (0, 1)) for k, r in loops.items()}
    return compare(functions, load.parameters, load.start, jnp.int32(steps))


def _rows() -> dict[tuple[str, int, int], Row]:
    cases = [(body, k, BOUND) for body in bodies.TUNED + bodies.CHECKED for k in body().lengths]
    cases += [(bodies.pendulum, 1000, 10**6), (bodies.mlp, 50, 10**6)]
    return {(body.__name__, k, n): _gradient(body(), k, n) for body, k, n in cases}


def _summary(rows: dict[tuple[str, int, int], Row]) -> str:
    def line(title: str, group: tuple) -> list[str]:
        names = [body.__name__ for body in group]
        chosen = [row for key, row in rows.items() if key[0] in names]
        rival = "Equinox checkpointed"
        figures = (
            geometric_mean(row[OURS].seconds / row[TOLD].seconds for row in chosen),
            geometric_mean(map(_lead, chosen)),
            min(map(_lead, chosen)),
            geometric_mean(x[OURS].compile_seconds / x[rival].compile_seconds for x in chosen),
        )
        return [title, *(f"{x:.2f}" for x in figures)]

    tuned, checked = bodies.TUNED, bodies.CHECKED
    return table(
        [f"JAX {jax.__version__}", "time", "lead", "least lead", "time to compile"],
        [line("all", tuned + checked), line("tuned on", tuned), line("the others", checked)],
    )


def gradients() -> str:
    rows, names, lines = _rows(), [OURS, *EQUINOX, COND], []
    for key, row in rows.items():
        told, pair = row[TOLD], (row[OURS], row["Equinox checkpointed"])
        times = (f"{row[k].seconds / told.seconds:.2f}" if k in row else "too large" for k in names)
        scratch = " / ".join(mebibytes(x.scratch_bytes) for x in (*pair, told))
        lines.append([*key, *times, duration(told.seconds), f"{_lead(row):.2f}", scratch])
    header = ["workload", "K", "N", *names, TOLD, "lead", "scratch, MiB"]
    caption = (
        "Times are multiples of the scan that is told K. Scratch memory is ours, then that of "
        "Equinox's checkpointed loop, then that scan's."
    )
    return "\n\n".join([_summary(rows), caption, table(header, lines)])


def _jvp(fn: Callable) -> Callable:
    return lambda p, x, steps: jax.jvp(lambda p, x: fn(p, x, steps), (p, x), (p, x))


def forward_modes() -> str:
    lines = []
    for body, steps in [(bodies.pendulum, 4000), (bodies.mlp, 1000), (bodies.field, 200)]:
        load, line = body(), [body.__name__, steps]
        for transform in (lambda fn: fn, _jvp):
            loops = {OURS: rivals.treeloops, "lax": rivals.lax_while}
            functions = {k: transform(rivals.loss(r, load.step, BOUND)) for k, r in loops.items()}
            row = compare(functions, load.parameters, load.start, jnp.int32(steps))
            line.append(f"{row[OURS].seconds / row['lax'].seconds:.2f}")
        lines.append(line)
    header = ["workload", "K", "no derivative", "`jvp`"]
    return "Time, as a multiple of `lax.while_loop`'s.\n\n" + table(header, lines)


def _uneven(repeat: rivals.Repeat, step: Callable) -> Callable:
    def total(p: object, x: jax.Array, steps: jax.Array) -> jax.Array:
        lanes = 64 if x.size < 100 else 8
        counts = steps * jnp.arange(1, lanes + 1, dtype=jnp.int32) // lanes
        starts = jnp.multiply.outer(jnp.linspace(0.5, 1, lanes, dtype=x.dtype), x)
        return jax.vmap(rivals.loss(repeat, step, BOUND), (None, 0, 0))(p, starts, counts).sum()

    return jax.grad(total, (0, 1))


def _hessian_vector(repeat: rivals.Repeat, step: Callable) -> Callable:
    return _jvp(jax.grad(rivals.loss(repeat, step, BOUND), (0, 1)))


def _nested(repeat: rivals.Repeat, step: Callable) -> Callable:
    def total(p: object, x: jax.Array, steps: jax.Array) -> jax.Array:
        inner = lambda p, x: repeat(lambda x: step(p, x), x, steps // 20, 256)
        return rivals.loss(repeat, inner, 256)(p, x, jnp.int32(20))

    return jax.grad(total, (0, 1))


def other_gradients() -> str:
    modes = {
        "`vmap`, uneven lanes": _uneven,
        "Hessian-vector product": _hessian_vector,
        "nested loops": _nested,
    }
    lines = []
    for mode, build in modes.items():
        for body, steps in [(bodies.pendulum, 1000), (bodies.mlp, 200)]:
            load, loops = body(), {OURS: rivals.treeloops, **EQUINOX}
            functions = {k: build(repeat, load.step) for k, repeat in loops.items()}
            row = compare(functions, load.parameters, load.start, jnp.int32(steps))
            lines.append(
                [
                    mode,
                    body.__name__,
                    steps,
                    *(duration(m.seconds) for m in row.values()),
                    f"{_lead(row):.2f}",
                ]
            )
    return table(["mode", "workload", "K", OURS, *EQUINOX, "lead"], lines)
