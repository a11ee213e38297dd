"""Compiles for an H100, with no GPU, and reads what XLA made. `make test-gpu-build` runs it."""

import collections
import os
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import nvidia.cuda_nvcc
import pytest
from jax import lax
from jax.experimental import topologies

import treeloops as tl

KIB, MIB = 2**10, 2**20

_DEVICE = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * KIB,
    "shared_memory_per_block_optin": 227 * KIB,
    "shared_memory_per_core": 228 * KIB,
    "l2_cache_size": 50 * MIB,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    **{f"block_dim_limit_{x}": n for x, n in zip("xyz", (2**31 - 1, 2**16 - 1, 2**16 - 1))},
    **{f"thread_dim_limit_{x}": n for x, n in zip("xyz", (1024, 1024, 64))},
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"12.8.0"',
    "compile_time_toolkit_version": '"12.8.0"',
    "dnn_version": '"9.10.0"',
}
_TARGET = (
    f"gpu_device_info {{ {' '.join(f'{key}: {value}' for key, value in _DEVICE.items())} }} "
    f'platform_name: "CUDA" device_description_str: {_DEVICE["name"]} '
    "dnn_version_info { major: 9 minor: 10 }"
)
os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={nvidia.cuda_nvcc.__path__[0]}"
jax.config.update("jax_platforms", "cpu")
jax.devices()
(H100,) = topologies.get_topology_desc("", "cuda", target_config=_TARGET, topology="1x1x1").devices


def build(fn, *shapes, **options):
    sharding = jax.sharding.make_single_device_sharding(H100)
    args = [jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding) for shape in shapes]
    with tl.tuned_for("gpu"):
        return jax.jit(fn).lower(*args).compile(options)


def waits(compiled):
    """The instructions at which the device waits for the host, unless a CUDA graph holds them."""
    lines = compiled.as_text().splitlines()
    loops = [line for line in lines if " while(" in line]
    assert loops
    unknown = [line for line in loops if "known_trip_count" not in line]
    return len(unknown) + sum(" conditional(" in line for line in lines)


def thunks(fn, *shapes, **options):
    """Counts of the operations that XLA's runtime runs, by kind: outside CUDA graphs, and inside.

    A graph is itself of the kind `CommandBuffer`.
    """
    with tempfile.TemporaryDirectory() as folder:
        build(fn, *shapes, xla_dump_to=folder, **options)
        # The second is written only if it differs.
        names = "*.thunk_sequence.txt", "*.thunk_sequence_after_thunk_passes.txt"
        text = [path for name in names for path in Path(folder).glob(name)][-1].read_text()
    outside, inside, graph_depth = collections.Counter(), collections.Counter(), None
    for indent, kind in re.findall(r"^( *)\d+: k(\w+)", text, re.M):
        if graph_depth is not None and len(indent) > graph_depth:
            inside[kind] += 1
        else:
            outside[kind] += 1
            graph_depth = len(indent) if kind == "CommandBuffer" else None
    return outside, inside


# As an option of one compilation, the set has to be written out, and cannot be added to.
WITH_LOOPS = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CONDITIONAL,WHILE"}


def library_calls(compiled):
    targets = set(re.findall(r'custom_call_target="([^"]+)"', compiled.as_text()))
    # A CUDA graph can hold a matrix product, and an uninitialised array is no call at all.
    return {name for name in targets if not name.startswith(("__cublas", "AllocateBuffer"))}


def scratch(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def test_these_checks_see_what_they_look_for():
    assert waits(build(lambda x: lax.while_loop(lambda x: x[0] > 0, jnp.sin, x), (4,))) == 1
    branch = lambda x, _: (lax.cond(x[0] > 0, jnp.sort, jnp.cumsum, x), None)
    assert waits(build(lambda x: lax.scan(branch, x, length=9)[0], (4096,))) >= 1
    assert library_calls(build(jnp.linalg.inv, (20, 20)))


def scan_loss(x, xs):
    x, ys = tl.scan(lambda x, a: (jnp.sin(a * x), x[0]), x, xs)
    return x.sum() + ys.sum()


@pytest.mark.parametrize(
    "size, length", [(4 * KIB, 1000), (512 * KIB, 1009), (8 * MIB, 100_003), (128 * MIB, 97)]
)
def test_the_gradient_of_a_scan_never_waits(size, length):
    compiled = build(jax.grad(scan_loss, (0, 1)), (size // 4,), (length,))
    assert waits(compiled) == 0
    assert scratch(compiled) <= 128 * MIB + (4 * length.bit_length() + 8) * size


def test_nor_does_that_of_a_window_scan():
    def loss(x, xs):
        step = lambda x, window: (jnp.sin(x * window.sum()), x[0])
        x, ys = tl.sliding_window_scan(step, x, xs, window=64)
        return x.sum() + ys.sum() + tl.sliding_window_map(jnp.var, xs, window=4096).sum()

    compiled = build(jax.grad(loss, (0, 1)), (MIB // 4,), (100_000,))
    assert waits(compiled) == 0 and scratch(compiled) <= 256 * MIB


@pytest.mark.parametrize("size", [4 * KIB, 8 * MIB])
def test_a_loop_with_a_buffer_keeps_to_its_memory(size):
    def loss(x):
        step = lambda c: (jnp.sin(c[0]), c[1].append(c[0][:1000]))
        init = x, tl.Buffer.empty(x[:1000], 4096, on_overflow="drop")
        x, rows = tl.bounded_while_loop(lambda c: c[0][0] > 0.1, step, init, max_steps=4096)
        return x.sum() + rows[-1].sum()

    buffer = 4096 * 1000 * 4
    assert scratch(build(jax.grad(loss), (size // 4,))) <= 128 * MIB + 60 * size + 3 * buffer


@pytest.mark.parametrize("bounds", [None, (0.0, 1.0)])
def test_a_solve_calls_no_library(bounds):
    def solve(y, a):
        fn = lambda y, a: jnp.sum((a @ y - 1) ** 2)
        return tl.minimise(fn, tl.LBFGS(), y, a, bounds=bounds, throw=False).value

    assert not library_calls(build(solve, (500,), (800, 500)))


CARRY = 64 * MIB


def smooth(x):
    return jnp.sin(x) + 0.1 * jnp.roll(x, 1, axis=-1)


def early_exit(adjoint):
    going = lambda x: x.ravel()[0] > 0.1
    return lambda x: tl.bounded_while_loop(going, smooth, x, max_steps=4096, adjoint=adjoint).sum()


def scanned(adjoint):
    return lambda x: tl.scan(lambda x, _: (smooth(x), None), x, length=4096, adjoint=adjoint)[
        0
    ].sum()


def counted(adjoint):
    return lambda x: tl.fori_loop(
        0, x[0].astype(int), lambda _, x: smooth(x), x, adjoint=adjoint, throw=False
    ).sum()


def mixed(adjoint):
    def step(carry, a):
        (old, u), time, n, flag, key = carry
        key, now = jax.random.split(key)
        new = 2 * u - old + a * smooth(u) * time + flag * n * jax.random.uniform(now) * u
        return ((u, new), time + u[0], n + 1, ~flag, key), u[:9]

    def loss(x):
        init = (x, x), x[0], 0, True, jax.random.key(0)
        going = lambda carry: carry[1] < 5
        return tl.scan_while(going, step, init, x[:4096], adjoint=adjoint)[1].data.sum()

    return loss


def test_by_default_a_graph_holds_a_solves_conditionals_and_no_loop():
    def solve(y, a):
        fn = lambda y, a: jnp.sum((a @ y - 1) ** 2)
        return tl.minimise(fn, tl.LBFGS(), y, a, throw=False).value

    outside, inside = thunks(solve, (500,), (800, 500))
    assert inside["Conditional"] and not outside["Conditional"]
    assert outside["While"] and not inside["While"]


def test_by_default_no_graph_holds_a_conditional_around_a_loop():
    looping = lambda x: lax.fori_loop(0, 9, lambda _, x: smooth(x), x)
    outside, _ = thunks(lambda x: lax.cond(x[0] > 0, looping, jnp.cos, x), (4096,))
    assert outside["Conditional"] == 1


def test_with_the_flag_a_loop_that_stops_early_is_one_graph():
    gradient = jax.grad(early_exit(tl.RecursiveCheckpointAdjoint()))
    assert thunks(gradient, (512 * KIB // 4,), **WITH_LOOPS)[0] == {"CommandBuffer": 1}


def test_with_the_flag_slices_keep_a_large_scans_loops_out_of_graphs():
    outside, inside = thunks(jax.grad(scan_loss, (0, 1)), (512 * KIB // 4,), (1009,), **WITH_LOOPS)
    assert outside["DynamicSliceFusion"] and outside["While"] > inside["While"]


def second_order(loss):
    return lambda x: jax.jvp(jax.grad(loss), (x,), (x,))[1]


@pytest.mark.parametrize(
    "loss, transform, shape",
    [
        (early_exit, jax.grad, (CARRY // 4,)),
        (scanned, jax.grad, (CARRY // 4,)),
        (mixed, jax.grad, (CARRY // 8,)),
        (early_exit, second_order, (CARRY // 8,)),
        (scanned, lambda f: jax.grad(lambda x: jax.grad(f)(x).sum()), (CARRY // 8,)),
        (counted, jax.grad, (CARRY // 4,)),
        (early_exit, lambda f: jax.vmap(jax.grad(f)), (4, CARRY // 16)),
        (early_exit, lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()), (4, CARRY // 16)),
    ],
)
def test_offloaded_checkpoints_leave_the_device(loss, transform, shape):
    def memory(offload):
        adjoint = tl.RecursiveCheckpointAdjoint(52, offload=offload)
        return build(transform(loss(adjoint)), shape).memory_analysis()

    kept, moved = memory(False), memory(True)
    arguments = moved.argument_size_in_bytes + moved.output_size_in_bytes
    assert moved.temp_size_in_bytes + arguments <= 10 * CARRY < 40 * CARRY < kept.temp_size_in_bytes
    assert moved.host_temp_size_in_bytes >= kept.temp_size_in_bytes - 10 * CARRY


def test_a_reversible_scan_holds_a_few_carries_and_waits_only_for_its_check(monkeypatch):
    # But for raising its error, which is a callback, and so compiles only beside a real device.
    monkeypatch.setattr("treeloops._engine.inversion.drift.check_figures", lambda flag, *_: flag)

    def loss(x):
        adjoint = tl.ReversibleAdjoint(lambda c, _: (c[1] - smooth(c[0]), c[0]), checkpoints=2)
        f = lambda c, _: ((c[1], c[0] + smooth(c[1])), None)
        return tl.scan(f, (x, x), length=5001, adjoint=adjoint)[0][1].sum()

    compiled = build(jax.grad(loss), (CARRY // 8,))
    assert waits(compiled) <= 3 and scratch(compiled) <= 12 * CARRY


def test_a_truncated_scan_never_waits():
    assert waits(build(jax.value_and_grad(scanned(tl.TruncatedAdjoint(100))), (MIB,))) == 0
