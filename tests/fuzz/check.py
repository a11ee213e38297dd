import contextlib

import jax
import numpy as np

import treeloops as tl
from benchmarks.harness import with_costs

from ..helpers import widths
from . import chaos
from .oracle import Python
from .programs import draw
from .subject import Jax

POINT = [0.7, 0.9]


def check(program, room=0, subject=Jax):
    """Compares the two worlds. With no spare `room`, Buffers may provoke a false overflow."""
    oracle = Python()
    expected = program.run(oracle, POINT, program.steps)
    dictated = isinstance(program.grouping, tuple)
    world = subject(oracle.longest + room, None if dictated else program.grouping)
    run = jax.jit(lambda point, steps: program.run(world, point, steps))
    with widths(*program.grouping) if dictated else contextlib.nullcontext():
        got = run(POINT, np.int32(program.steps))
    np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-10, err_msg=str(program))


def check_seed(seed, subject=Jax):
    if seed % 8 == 7 and subject is Jax:
        with tl.tuned_for("cpu"):
            return chaos.check(chaos.draw(seed))
    # The generator's arrays are far too small for the cost model to log their reads.
    with tl.tuned_for("cpu" if seed % 4 else "gpu"), with_costs("in_place", read_log_bytes=0):
        # Only a Buffer with many rows is worth an undo log.
        check(draw(seed), room=2048 * (seed % 3 > 0), subject=subject)
