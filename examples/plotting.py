"""Where the examples put their plots."""

from pathlib import Path

from matplotlib.figure import Figure

OUTPUT = Path(__file__).parent / "output"


def save(figure: Figure, directory: Path, name: str) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(directory / name, dpi=120)
    print(f"Saved {name} in {directory}")
