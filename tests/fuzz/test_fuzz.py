"""Random programs. `make fuzz` runs any range of seeds."""

import os

import pytest

from .check import check_seed
from .subject import Rewritten

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:36").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow_after(4)
@pytest.mark.heavy
def test_a_random_program(seed):
    check_seed(seed)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow_after(1)
@pytest.mark.heavy
def test_a_random_program_written_in_lax(seed):
    check_seed(seed, Rewritten)
