"""Learn a throw by gradients through MuJoCo's MJX, contacts included.

MJX solves for its contact forces in a `lax.while_loop`, which has no reverse mode, so users are
told to allow that solver one iteration. `rewrite_loops` lets it keep twenty. The ball has to be at
a given height early in its flight, and then to land and roll to a target. The reference for the
gradient is MJX's own forward mode.
"""

from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from matplotlib.figure import Figure
from mujoco import mjx

import treeloops as tl

from .plotting import OUTPUT, save

SCENE = """
<mujoco>
  <option timestep="0.01" iterations="20" ls_iterations="10"/>
  <default><geom solref="0.06 1"/></default>
  <worldbody>
    <geom type="plane" size="5 5 0.1"/>
    <body pos="0 0 1"><freejoint/><geom type="sphere" size="0.1"/></body>
  </worldbody>
</mujoco>
"""
# At step `EARLY` the ball has to be at `HEIGHT`, and at the last step at `DISTANCE`, in metres.
EARLY, HEIGHT, STEPS, DISTANCE = 30, 1.5, 150, 4.0
# The velocity forward and upward, in metres per second.
FIRST_THROW = np.array([1.0, 0.0])


def flight_function() -> Callable[[jax.Array], jax.Array]:
    """Returns the map from a throw to the ball's distance and height at every step."""
    scene = mujoco.MjModel.from_xml_string(SCENE)
    model, at_rest = mjx.put_model(scene), mjx.make_data(scene)

    def step(data: mjx.Data, _: None) -> tuple[mjx.Data, jax.Array]:
        data = mjx.step(model, data)
        return data, data.qpos[:3:2]

    def flight(throw: jax.Array) -> jax.Array:
        thrown = at_rest.replace(qvel=at_rest.qvel.at[:3:2].set(throw))
        return jax.lax.scan(step, thrown, length=STEPS)[1]

    return flight


def squared_miss(path: jax.Array) -> jax.Array:
    # The height responds to the throw about four times less than the distance does.
    return (4 * (path[EARLY, 1] - HEIGHT)) ** 2 + (path[-1, 0] - DISTANCE) ** 2


def draw(flights: list[np.ndarray], output: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for path in flights[1:-1]:
        axes.plot(*path.T, color="C0", alpha=0.15)
    axes.plot(*flights[0].T, "C1--", label="first throw")
    axes.plot(*flights[-1].T, "C0", label=f"after {len(flights) - 1} gradient steps")
    axes.axhline(HEIGHT, color="k", ls=":", lw=1, label=f"height to have at step {EARLY}")
    axes.plot(DISTANCE, 0.1, "k*", ms=12, label="target")
    axes.axhline(0, color="k", lw=1)
    axes.set(xlabel="distance, m", ylabel="height, m", aspect="equal")
    axes.legend(loc="upper right", fontsize=8)
    axes.set_ylim(-0.05, 2.3)
    save(figure, output, "robot.png")


def main(output: Path = OUTPUT, steps: int = 20) -> tuple[float, float]:
    flight = flight_function()

    def miss(throw: jax.Array) -> tuple[jax.Array, jax.Array]:
        path = tl.rewrite_loops(flight)(throw)
        return squared_miss(path), path

    slope_and_path, throw = jax.jit(jax.grad(miss, has_aux=True)), jnp.asarray(FIRST_THROW)
    reference = jax.jit(jax.jacfwd(lambda throw: squared_miss(flight(throw))))(throw)
    disagreement = float(abs(slope_and_path(throw)[0] - reference).max() / abs(reference).max())
    print(f"Reverse mode agrees with MJX's forward mode to {disagreement:.0e}.")

    flights = []
    for _ in range(steps + 1):
        slope, path = slope_and_path(throw)
        flights.append(np.asarray(path))
        throw -= 0.1 * slope
    first, last = (abs(float(path[-1, 0]) - DISTANCE) for path in (flights[0], flights[-1]))
    print(f"The first throw misses by {first:.3f} m, and the last by {last:.3f} m.")
    draw(flights, output)
    return disagreement, last


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
