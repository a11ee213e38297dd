"""The solvers, the problems that they solve, and the one driver that runs them."""

from ._fixed_point import fixed_point as fixed_point
from ._minimise import minimise as minimise
from ._reasons import StopReason as StopReason
from .anderson.solver import Anderson as Anderson
from .lbfgs.solver import LBFGS as LBFGS
