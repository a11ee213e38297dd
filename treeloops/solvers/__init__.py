"""The solvers, the problems that they solve, and the one driver that runs them."""

from ._covariance import covariance as covariance
from ._fixed_point import fixed_point as fixed_point
from ._least_squares import least_squares as least_squares
from ._minimise import minimise as minimise
from ._reasons import StopReason as StopReason
from ._root_find import root_find as root_find
from .anderson.solver import Anderson as Anderson
from .brent import Brent as Brent
from .gauss_newton.solvers import LevenbergMarquardt as LevenbergMarquardt, Newton as Newton
from .lbfgs.solver import LBFGS as LBFGS
