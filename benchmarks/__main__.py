"""Runs the suite, or the sections named, and rewrites their part of docs/performance.md."""

import sys
from collections.abc import Callable
from pathlib import Path

import jax

from . import (
    ablation,
    adjoints,
    clients,
    differential_equations,
    ensembles,
    equations,
    fits,
    fixed_points,
    lanes,
    loops,
    many_equations,
    overview,
    plots,
    replays,
    sequences,
    solver,
    solver_costs,
    writes,
)
from .harness import hardware

DOCS = Path(__file__).parent.parent / "docs"


def figures() -> str:
    for draw in (plots.against_the_bound, plots.against_the_budget, plots.schedule):
        draw(DOCS / "images")
    return (
        "![Time and memory against the step limit](images/bound.png)\n\n"
        "![Evaluations against the checkpoint budget](images/budget.png)"
    )


def uneven_lanes() -> str:
    lanes.against_the_spread(DOCS / "images")
    return lanes.uneven_lanes()


# Each with whether it needs float64.
SECTIONS: dict[str, tuple[Callable[[], str], bool]] = {
    "hardware": (lambda: hardware("optax", "scipy"), False),
    "jobs": (overview.jobs, False),
    "gradients": (loops.gradients, False),
    "figures": (figures, False),
    "forward": (loops.forward_modes, False),
    "modes": (loops.other_gradients, False),
    "rounding": (replays.rounding, False),
    "ablation": (ablation.switched_off, False),
    "ensembles": (ensembles.small_steps, False),
    "samplers": (ensembles.whole_programs, False),
    "lanes": (uneven_lanes, False),
    "straggler": (lanes.one_slow_equation, False),
    "adjoints": (lambda: adjoints.time_and_memory(DOCS / "images"), False),
    "buffers": (sequences.buffers, False),
    "attention": (sequences.attention, False),
    "spellings": (writes.spellings, False),
    "nests": (replays.nests, False),
    "windows": (sequences.windows, False),
    "diffrax": (differential_equations.gradients, False),
    "clients": (clients.before_and_after, True),
    "costs": (solver_costs.costs, False),
    "many": (solver.many_problems, True),
    "shared": (solver.sharing_data, True),
    "large": (solver.one_large_problem, True),
    "robustness": (solver.solved, True),
    "units": (solver.in_own_units, True),
    "fits": (fits.successes, False),
    "classic": (equations.classic, True),
    "generated": (equations.generated, False),
    "thousands": (many_equations.by_the_thousand, False),
    "free": (many_equations.large, True),
    "fixed": (fixed_points.gradients, False),
    "plain": (fixed_points.plain_iteration, False),
}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(SECTIONS):
        sys.exit(f"Unknown sections {sorted(unknown)}; choose from {list(SECTIONS)}.")
    page = DOCS / "performance.md"
    for name in names or SECTIONS:
        run, x64 = SECTIONS[name]
        jax.config.update("jax_enable_x64", x64)
        text = run()
        jax.clear_caches()
        print(f"\n{name}\n\n{text}", flush=True)
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, rest = page.read_text().split(start)
        page.write_text(f"{before}{start}\n\n{text}\n\n{end}{rest.split(end)[1]}")


if __name__ == "__main__":
    main(sys.argv[1:])
