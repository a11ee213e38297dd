"""`make test-package`: installs outside the checkout, and runs the README's example.

The wheel is installed with every dependency at its lower bound, and the git URL (so the
last commit) with the newest that this Python allows.
"""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from .snippets import ROOT, python_blocks

CHECKS = """
import importlib.resources, importlib.util, sys
assert tl.__file__.startswith(sys.prefix), tl.__file__
assert (importlib.resources.files("treeloops") / "py.typed").is_file()
assert importlib.util.find_spec("beartype") is None
tl.scan(lambda c, _: (c, None), 0, length=3, progress=True)
"""


def check(directory, *requirements):
    subprocess.run([sys.executable, "-m", "venv", directory], check=True)
    python = directory / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
    example = "\n".join(python_blocks((ROOT / "README.md").read_text()))
    subprocess.run([python, "-I", "-c", example + CHECKS], check=True, cwd=directory)
    print(f"The README's example runs from the {directory.name} install.")


def main():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest = [requirement.replace(">=", "==") for requirement in project["dependencies"]]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        subprocess.run([sys.executable, "-m", "build", "--outdir", directory, ROOT], check=True)
        check(directory / "wheel", *directory.glob("*.whl"), *oldest)
        check(directory / "git", f"git+{ROOT.resolve().as_uri()}")


if __name__ == "__main__":
    main()
