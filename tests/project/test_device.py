"""`python -m benchmarks.device`, on a CPU."""

import os
import subprocess
import sys
import threading

import pytest

from benchmarks.device.supervisor import ROOT, Kind, Row, Section, run

ABSENT = "beartype diffrax flax matplotlib optax pandas sklearn statsmodels".split()


@pytest.mark.heavy
def test_the_command_passes_with_only_our_dependencies(tmp_path):
    for name in ABSENT:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('{name} is blocked')")
    env = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    env |= {"PYTHONPATH": str(tmp_path), "JAX_PLATFORMS": "cpu"}

    def python(*args):
        command = [sys.executable, *args]
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)

    assert "optax is blocked" in python("-c", "import optax").stderr
    result = python("-m", "benchmarks.device", "--small", "--seconds=3000", f"--out={tmp_path}")
    assert result.returncode == 0, result.stdout + result.stderr
    page = (tmp_path / "device.md").read_text(encoding="utf-8")
    assert "Measured on" in page and "skipped" not in page
    assert page.count("| right |") >= 20 and page.count("| timing | passed |") >= 7


def mock(small, behaviour, *paths):
    yield Row("Mocks", ["behaviour"], [behaviour], "It is wrong." if behaviour == "wrong" else "")
    print("This must not be taken for a reply.")
    if behaviour == "raises":
        raise ValueError("a | b")
    if behaviour == "crashes":
        os._exit(3)
    if behaviour == "hangs":
        threading.Event().wait()
    for path in paths:
        with open(path, encoding="utf-8") as page:
            yield Row("Mocks", ["behaviour"], [f"saw {page.read().count('FAILED')}"])


def section(kind, *args):
    return Section(args[0], kind, f"{__name__}:mock", args)


def test_a_failure_loses_no_other_section(tmp_path):
    path = tmp_path / "device.md"
    failing = [section(Kind.TIMING, name) for name in ("wrong", "raises", "crashes")]
    assert not run([*failing, section(Kind.CHECK, "reads", str(path))], path, 1000, True)
    page = path.read_text(encoding="utf-8")
    assert "| wrong |\n| raises |\n| crashes |\n| reads |\n| saw 3 |" in page
    for note in ("It is wrong.", r"ValueError: a \| b", "The worker ended with status 3."):
        assert f"| FAILED | {note} |" in page
    assert "| reads | check | passed |" in page


@pytest.mark.parametrize("kind", [Kind.CHECK, Kind.TIMING])
def test_only_a_timing_may_be_skipped(kind, tmp_path):
    path = tmp_path / "device.md"
    for seconds, note in [(2, "It ran out of time."), (0, "It was not reached.")]:
        assert run([section(kind, "hangs")], path, seconds, True) == (kind is Kind.TIMING)
        assert f"| hangs | {kind.value} | skipped | {note} |" in path.read_text(encoding="utf-8")
