"""Random programs. `make fuzz` runs any range of seeds."""

import os

import pytest

from .check import check_seed

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:36").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow_after(4)
@pytest.mark.heavy
def test_a_random_program(seed):
    check_seed(seed)
