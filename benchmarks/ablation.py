"""What each optional optimisation gains, found by switching it off.

An optimisation stays in the package only if it gains 20% on some realistic workload, and loses no
more than 5% on any. The mechanisms that keep a promise, such as in-place updates, regrouping and
fixed rounding, are not optional, and have benchmarks of their own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp

import treeloops as tl
from treeloops._frontend import cache

from . import bodies, differential_equations, rivals
from .harness import check_close, fastest, table, with_costs

# Returns a context in which one optimisation is off.
Switch = Callable[[], contextlib.AbstractContextManager]

_LOOP_SWITCHES: dict[str, Switch] = {
    "The taped prefix": lambda: with_costs("plan", prefix_bytes=0),
    "Spare checkpoints for a small carry": lambda: with_costs("plan", most_spare_checkpoints=0),
    "The queue of weight products": lambda: with_costs("queue", most_bytes=0),
    "Channels-last convolutions": lambda: with_costs("lowering", channels_last=False),
    "Written-out products in one lane": lambda: with_costs("layout", most_entries=0),
}
_DIFFRAX_SWITCHES: dict[str, Switch] = {
    "Unrolled Runge-Kutta stages": lambda: with_costs("diffrax", most_unrolled_operations=0),
    "Rolled stages for a tiny state": lambda: with_costs("diffrax", least_unrolled_state_bytes=0),
}


class Ratio(NamedTuple):
    """The time of one workload with one optimisation off, over its time with the defaults."""

    value: float
    optimisation: str
    workload: str


def _compiled_ratios(
    fn: Callable[..., Any], workloads: Mapping[str, tuple], switches: Mapping[str, Switch]
) -> Iterable[Ratio]:
    """Times `fn` under each of the `switches` that changes its program.

    `workloads` maps a name to the arguments of `fn`, which have the same shapes in every workload.
    """

    def lowered(switch: Switch) -> jax.stages.Lowered:
        # JAX's caches do not know the cost model.
        jax.clear_caches()
        with switch():
            return jax.jit(fn).lower(*next(iter(workloads.values())))

    default = lowered(contextlib.nullcontext)
    changed = {k: x for k in switches if (x := lowered(switches[k])).as_text() != default.as_text()}
    if not changed:
        return
    compiled = {k: x.compile() for k, x in {"": default, **changed}.items()}
    for workload, args in workloads.items():
        calls = {k: functools.partial(x, *args) for k, x in compiled.items()}
        for name in changed:
            check_close(f"{name}, on {workload},", calls[name](), calls[""](), 2e-3)
        seconds = fastest(calls, budget=3)
        yield from (Ratio(seconds[name] / seconds[""], name, workload) for name in changed)


def _loops() -> Iterable[Ratio]:
    for body in (*bodies.TUNED, *bodies.CHECKED, bodies.gated_block, bodies.predator_and_prey):
        load = body()
        gradient = jax.grad(rivals.loss(rivals.treeloops, load.step, 4096), (0, 1))
        workloads = {
            f"{body.__name__}, K = {steps}": (load.parameters, load.start, jnp.int32(steps))
            for steps in load.lengths
        }
        yield from _compiled_ratios(gradient, workloads, _LOOP_SWITCHES)


def _equations() -> Iterable[Ratio]:
    for name, (field, y0, args, saveat) in differential_equations.problems().items():
        gradient = differential_equations.gradient(field, saveat, tl.diffrax_adjoint())
        yield from _compiled_ratios(gradient, {f"Diffrax, {name}": (args, y0)}, _DIFFRAX_SWITCHES)


class _Smoother:
    """A loop body that is an ordinary object, whose attributes may change between calls."""

    def __init__(self, rate: float) -> None:
        self.rate = rate

    def __call__(self, mean: jax.Array, x: jax.Array) -> tuple[jax.Array, None]:
        return mean + self.rate * (x - mean), None


def _repeated_calls() -> Iterable[Ratio]:
    """Times scans outside `jit`. Without snapshots, an ordinary object is never cached."""
    snapshot = cache._Key._state

    def only_equal_by_value(key: Any, x: object) -> Any:
        if isinstance(x, _Smoother):
            raise cache._TooLarge
        return snapshot(key, x)

    def scan(body: Callable[..., Any], snapshots: bool) -> jax.Array:
        with mock.patch.object(
            cache._Key, "_state", snapshot if snapshots else only_equal_by_value
        ):
            return tl.scan(body, xs[0], xs)[0]

    xs = bodies.normal(0, 1000, 16)
    cell = eqx.nn.GRUCell(16, 16, dtype=jnp.float32, key=jax.random.key(0))
    module = eqx.Partial(lambda cell, hidden, x: (cell(x, hidden), None), cell)
    for name, body in {"an object": _Smoother(0.1), "a Module": module}.items():
        seconds = fastest({str(on): functools.partial(scan, body, on) for on in (True, False)}, 3)
        ratio = seconds["False"] / seconds["True"]
        yield Ratio(ratio, "Object snapshots in the compile cache", f"a scan of {name}, no `jit`")


def switched_off() -> str:
    ratios, rows = [*_loops(), *_equations(), *_repeated_calls()], []
    for name in dict.fromkeys(ratio.optimisation for ratio in ratios):
        own = [ratio for ratio in ratios if ratio.optimisation == name]
        most, least = max(own), min(own)
        rows.append(
            [
                name,
                len(own),
                f"{most.value:.2f}",
                most.workload,
                f"{least.value:.2f}",
                least.workload,
            ]
        )
    return table(["Switched off", "workloads", "greatest", "on", "least", "on"], rows)
