"""The package keeps the shape that CONTRIBUTING.md gives it."""

import ast
import graphlib
import importlib
import re

import pytest

from ..snippets import ROOT

PACKAGE = ROOT / "treeloops"
FILES = sorted(PACKAGE.rglob("*.py"))
INTERNALS = (ROOT / "docs" / "internals.md").read_text()
OUTSIDE_JAX = [path for path in FILES if path.parent.name != "_jax"]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                target = base / alias.name
                if not (target.is_dir() or target.with_suffix(".py").exists()):
                    target = base
                yield target / "__init__.py" if target.is_dir() else target.with_suffix(".py")


def test_each_layer_imports_only_from_those_above_it():
    table = (ROOT / "CONTRIBUTING.md").read_text().split("| In `treeloops/` |")[1].split("\n\n")[0]
    rows = [re.findall(r"`([\w.]+)/?`", line.split("|")[1]) for line in table.splitlines()[2:]]
    layers = {name: number for number, row in enumerate(rows) for name in row}
    layer = lambda path: layers[path.relative_to(PACKAGE).parts[0]]
    assert set(layers) == {path.relative_to(PACKAGE).parts[0] for path in FILES}
    imports = {path: set(imported(path)) for path in FILES}
    assert not [(a, b) for a in FILES for b in imports[a] if layer(b) > layer(a)]
    # Raises on a cycle.
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(FILES)


@pytest.mark.parametrize(
    "files, pattern",
    [
        (FILES, r"jax\._src|equinox\.internal"),
        (OUTSIDE_JAX, r"jax\.(core|extend|interpreters|experimental)"),
        # JAX's primitives, by name or by object, and its effects.
        (OUTSIDE_JAX, r"primitive\.name|lax\.\w+_p\b|Effect\b"),
        # Only our own primitives' parameters are read, and those where they are defined.
        ([path for path in OUTSIDE_JAX if path.parent.name != "_ir"], r"\.params(\[|\.get)"),
    ],
)
def test_what_is_known_of_jax_stays_in_one_place(files, pattern):
    assert files and not [path for path in files if re.search(pattern, path.read_text())]


@pytest.mark.parametrize("stage", ["_in_place", "_lowering"])
def test_the_internals_list_the_passes_of_a_stage_in_order(stage):
    table = INTERNALS.split(f"| `{stage}/pipeline.py` | Does |")[1].split("\n\n")[0]
    passes = importlib.import_module(f"treeloops.{stage}.pipeline").PASSES
    assert re.findall(r"^\| `(\w+)`", table, re.M) == [x.__name__ for x in passes]


def test_every_path_in_the_internals_exists():
    paths = re.findall(r"`(\w[\w/]*(?:\.py|/))`", INTERNALS)
    assert paths and not [path for path in paths if not (PACKAGE / path).exists()]


def test_every_callable_has_a_signature():
    def bare(path):
        tree = ast.parse(path.read_text())
        given = {node.value for node in ast.walk(tree) if isinstance(node, ast.Subscript)}
        return any(getattr(x, "id", "") == "Callable" and x not in given for x in ast.walk(tree))

    assert not list(filter(bare, FILES))


def test_the_makefile_names_test_files_that_exist():
    lists = re.findall(r"call files,([\w ]+)", (ROOT / "Makefile").read_text())
    found = {path.stem.removeprefix("test_") for path in (ROOT / "tests").rglob("test_*.py")}
    assert lists and set(" ".join(lists).split()) <= found
