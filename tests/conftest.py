# treeloops must not be imported here, or the type-checking import hook would miss it.
import collections
import contextlib
import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
os.environ.setdefault("MPLBACKEND", "Agg")


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="compile as users do, and slowly")
    parser.addoption("--tuned-for", help="plan every loop for this platform")
    parser.addoption("--one-in", type=int, default=1, help="keep one in so many slow tests")
    parser.addoption("--turn", type=int, default=0, help="which of those samples to keep")


def pytest_configure(config):
    if not config.option.optimised:
        flags = ["--xla_backend_optimization_level=0", os.environ.get("XLA_FLAGS", "")]
        if jax.__version_info__ < (0, 11):
            # This halves the time to compile, and changes only rounding. JAX 0.12 has no such flag.
            flags.insert(0, "--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join(flags)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    seen = collections.Counter()
    for item in items:
        seen[item.function] += 1
        marker = item.get_closest_marker("slow_after")
        if marker and seen[item.function] > marker.args[0]:
            item.add_marker(pytest.mark.slow)
    # Over `--one-in` consecutive turns, every slow test runs once.
    slow, one_in = [item for item in items if item.get_closest_marker("slow")], config.option.one_in
    skipped = set(slow) - set(slow[config.option.turn % one_in :: one_in])
    items[:] = [item for item in items if item not in skipped]


@pytest.fixture(autouse=True)
def _release_executables():
    # Each one holds memory mappings, of which Linux allows a process 65,530.
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def _tuned(request):
    import treeloops as tl

    platform = request.config.option.tuned_for
    with tl.tuned_for(platform) if platform else contextlib.nullcontext():
        yield


@pytest.fixture
def on_a_cpu(_tuned):
    """For a test of the CPU's own plan."""
    import treeloops as tl

    with tl.tuned_for("cpu"):
        yield


@pytest.fixture
def relaxed():
    """JAX's default promotion rules, for code that is not ours or mixes dtypes."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def single():
    with jax.enable_x64(False):
        yield
