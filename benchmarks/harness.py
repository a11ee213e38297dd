"""Timing rivals side by side in one process, and checking that they agree."""

import contextlib
import dataclasses
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from treeloops._memory import cost_model


class Measurement(NamedTuple):
    seconds: float
    # Tracing, lowering and compiling.
    compile_seconds: float
    scratch_bytes: int


def hardware(*packages: str) -> str:
    """The default device and the software, with the versions of these further `packages`."""
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        name = f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"
    versions = ", ".join(f"{p} {version(p)}" for p in ("jax", "equinox", "optimistix", *packages))
    return f"Measured on {name}, with Python {platform.python_version()}, {versions}."


def fastest(calls: Mapping[str, Callable[[], Any]], budget: float) -> dict[str, float]:
    """The least time of each call, over rounds in which every one takes a turn."""
    best, repeats = {}, {}
    for name, call in calls.items():
        jax.block_until_ready(call())
        start = time.perf_counter()
        jax.block_until_ready(call())
        best[name] = time.perf_counter() - start
        repeats[name] = max(1, int(2e-3 / best[name]))
    deadline, rounds = time.perf_counter() + budget, 0
    while rounds < 3 or time.perf_counter() < deadline:
        rounds += 1
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(repeats[name]):
                jax.block_until_ready(call())
            best[name] = min(best[name], (time.perf_counter() - start) / repeats[name])
    return best


def relative_error(got: Any, expected: Any) -> float:
    """The largest over the leaves, each relative to its own largest entry. NaN if any is."""
    pairs = zip(*(map(np.asarray, jax.tree.leaves(x)) for x in (got, expected)), strict=True)
    errors = [np.max(np.abs(a - b)) / max(np.max(np.abs(b)), 1e-30) for a, b in pairs]
    return float(np.max(errors))


def check_close(name: str, got: Any, expected: Any, tolerance: float) -> None:
    if not (error := relative_error(got, expected)) <= tolerance:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.2g}.")


def compare(
    functions: Mapping[str, Callable],
    *args: Any,
    check: Callable[[str, Any], None] | None = None,
    budget: float = 4,
    tolerance: float = 2e-3,
) -> dict[str, Measurement]:
    """Compiles and times each function. By default all must agree with the last."""
    compiled, compile_seconds = {}, {}
    for name, fn in functions.items():
        start = time.perf_counter()
        compiled[name] = jax.jit(fn).lower(*args).compile()
        compile_seconds[name] = time.perf_counter() - start
    results = {name: fn(*args) for name, fn in compiled.items()}
    for name, result in results.items():
        if check is None:
            check_close(name, result, list(results.values())[-1], tolerance)
        else:
            check(name, result)
    seconds = fastest({name: lambda fn=fn: fn(*args) for name, fn in compiled.items()}, budget)
    return {
        name: Measurement(seconds[name], compile_seconds[name], scratch(fn))
        for name, fn in compiled.items()
    }


def scratch(compiled: Any) -> int:
    return compiled.memory_analysis().temp_size_in_bytes


def geometric_mean(values: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(values)))))


def duration(seconds: float) -> str:
    value, unit = (
        (seconds, "s")
        if seconds >= 1
        else (seconds * 1e3, "ms")
        if seconds >= 1e-3
        else (seconds * 1e6, "µs")
    )
    return f"{value:.3g} {unit}"


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.2f}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def with_costs(group: str, **fields: object) -> contextlib.AbstractContextManager:
    """Changes these numbers in one group of every platform's cost model, within the context."""
    models = {
        name: dataclasses.replace(
            model, **{group: dataclasses.replace(getattr(model, group), **fields)}
        )
        for name, model in cost_model._MODELS.items()
    }
    return mock.patch.dict(cost_model._MODELS, models)
