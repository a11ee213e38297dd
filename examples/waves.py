"""Find a hidden anomaly in the speed of sound, from the traces of waves that crossed it.

Sources and receivers stand in a ring around the unknown field. The leapfrog step runs backwards as
well as forwards, so the gradient needs no stored wave fields. The reference is the field that made
the traces, and each adjoint's gradient is checked against the others'.
"""

import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import treeloops as tl

from .plotting import OUTPUT, save

SIZE, STEPS, EVALUATIONS = 96, 450, 60
# In cells for each step. The scheme is stable below the root of a half.
BACKGROUND, SLOWEST, FASTEST = 0.5, 0.4, 0.6

ROWS, COLUMNS = np.mgrid[:SIZE, :SIZE] - (SIZE - 1) / 2
RADIUS = 0.42 * SIZE
UNKNOWN = np.hypot(ROWS, COLUMNS) < RADIUS - 4


def ring(count: int, turn: float) -> np.ndarray:
    angles = 2 * np.pi * (np.arange(count) + turn) / count
    return np.round((SIZE - 1) / 2 + RADIUS * np.stack([np.sin(angles), np.cos(angles)])).astype(
        int
    )


def blob(row: float, column: float, width: float) -> np.ndarray:
    return np.exp(-(((ROWS - row) ** 2 + (COLUMNS - column) ** 2) ** 2) / width**4)


SOURCES, RECEIVERS = ring(8, 0.125), ring(32, 0)
TRUTH = np.float32(BACKGROUND + 0.04 * blob(-10, -9, 10) - 0.04 * blob(12, 12, 7))
# A Ricker wavelet, about twelve cells long.
PHASE = (np.pi * (np.arange(STEPS, dtype=np.float32) - 30) / 24) ** 2
WAVELET = (1 - 2 * PHASE) * np.exp(-PHASE)


def traces(speed: jax.Array, source: jax.Array, adjoint: str) -> jax.Array:
    """What the receivers record of one shot, inside walls that reflect."""

    def leapfrog(old: jax.Array, u: jax.Array, push: jax.Array) -> jax.Array:
        wide = jnp.pad(u, 1)
        bend = wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2] - 4 * u
        return 2 * u - old + speed**2 * bend + push * source

    def step(state: tuple, push: jax.Array) -> tuple:
        old, u = state
        return (u, leapfrog(old, u, push)), u[*RECEIVERS]

    def inverse(state: tuple, push: jax.Array) -> tuple:
        u, new = state
        return leapfrog(new, u, push), u

    adjoints = {
        "stored": tl.DirectAdjoint(),
        "checkpoints": tl.RecursiveCheckpointAdjoint(),
        "on the host": tl.RecursiveCheckpointAdjoint(offload=True),
        "reversible": tl.ReversibleAdjoint(inverse),
    }
    rest = jnp.zeros_like(speed)
    return tl.scan(step, (rest, rest), WAVELET, adjoint=adjoints[adjoint])[1]


def survey(speed: jax.Array, adjoint: str) -> jax.Array:
    sources = jnp.zeros((SOURCES.shape[1], SIZE, SIZE), speed.dtype)
    sources = sources.at[np.arange(len(sources)), *SOURCES].set(1)
    return jax.vmap(lambda source: traces(speed, source, adjoint))(sources)


def misfit(speed: jax.Array, args: tuple) -> jax.Array:
    observed, adjoint = args
    return jnp.sum((survey(speed, adjoint) - observed) ** 2) / jnp.sum(observed**2)


def compare_adjoints(start: jax.Array, observed: jax.Array) -> float:
    """The largest difference between their gradients. A truncated one would be another gradient."""
    print(f"{'adjoint':>12} {'scratch':>10} {'gradient':>10}")
    gradients = []
    for adjoint in ("stored", "checkpoints", "on the host", "reversible"):
        slope = jax.grad(lambda speed, adjoint=adjoint: misfit(speed, (observed, adjoint)))
        compiled = jax.jit(slope).lower(start).compile()
        gradients.append(jax.block_until_ready(compiled(start)))
        begun = time.perf_counter()
        jax.block_until_ready(compiled(start))
        seconds, scratch = (
            time.perf_counter() - begun,
            compiled.memory_analysis().temp_size_in_bytes,
        )
        print(f"{adjoint:>12} {scratch / 2**20:6.1f} MiB {seconds * 1e3:7.0f} ms")
    if jax.default_backend() == "cpu":
        print("A CPU has no other memory than the host's, so offloading saves nothing here.")
    return max(float(abs(x - gradients[0]).max() / abs(gradients[0]).max()) for x in gradients)


def draw(found: np.ndarray, output: Path) -> None:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    for axes, speed, title in zip(figure.subplots(1, 2), (TRUTH, found), ("true", "recovered")):
        image = axes.imshow(speed, cmap="RdBu_r", vmin=BACKGROUND - 0.05, vmax=BACKGROUND + 0.05)
        axes.plot(*RECEIVERS[::-1], "kv", ms=3, label="receivers")
        axes.plot(*SOURCES[::-1], "C2*", ms=9, label="sources")
        axes.set(title=title, xticks=[], yticks=[])
    figure.axes[0].legend(loc="lower left", fontsize=7)
    figure.colorbar(image, ax=figure.axes, label="wave speed, in cells for each step")
    save(figure, output, "waves.png")


def main(output: Path = OUTPUT, evaluations: int = EVALUATIONS) -> tuple[float, float]:
    start = jnp.full((SIZE, SIZE), BACKGROUND, jnp.float32)
    observed = survey(jnp.asarray(TRUTH), "checkpoints")
    disagreement = compare_adjoints(start, observed)
    print(f"Their gradients agree to {disagreement:.0e}.")

    # Equal bounds hold the speed where it is known.
    bounds = tuple(np.float32(np.where(UNKNOWN, x, BACKGROUND)) for x in (SLOWEST, FASTEST))
    options = {"bounds": bounds, "max_steps": evaluations, "throw": False, "progress": True}
    found = tl.minimise(misfit, tl.LBFGS(), start, (observed, "reversible"), **options).value
    error = float(np.linalg.norm(found - TRUTH) / np.linalg.norm(start - TRUTH))
    jax.effects_barrier()
    print(f"The recovered anomaly is off by {error:.1%} of its size.")
    draw(np.asarray(found), output)
    return disagreement, error


if __name__ == "__main__":
    main()
