"""Every snippet runs, with JAX's default settings."""

import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import treeloops as tl

from ..snippets import ROOT, python_blocks

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# Its snippet must run before treeloops is first imported.
HOOK = ROOT / "docs" / "types.md"
# The second is run by test_flax.py.
APART = HOOK, ROOT / "docs" / "flax.md"


def run(blocks, namespace):
    with jax.enable_x64(False):
        for block in blocks:
            exec(compile(block, "<snippet>", "exec"), namespace)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p not in APART and python_blocks(p.read_text())],
    ids=lambda p: p.name,
)
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_page(page, relaxed):
    run(python_blocks(page.read_text()), {"__name__": "snippet"})


@pytest.mark.parametrize("name", tl.__all__)
def test_every_public_name_has_an_example_and_a_place_in_the_reference(name, relaxed):
    blocks = python_blocks(inspect.getdoc(getattr(tl, name)))
    assert blocks and f"::: treeloops.{name}\n" in (ROOT / "docs" / "api.md").read_text()
    run(blocks, {"jax": jax, "jnp": jnp, "tl": tl})


@pytest.mark.slow
def test_the_import_hook():
    code = "\n".join(python_blocks(HOOK.read_text()))
    code += "\ntl.minimise(lambda y, _: y, tl.LBFGS(), 0.0, has_aux='yes')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "TypeCheckError" in result.stderr and "has_aux" in result.stderr
