"""L-BFGS, and the driver that runs it."""

from ._lbfgs import LBFGS as LBFGS
from ._minimise import minimise as minimise
from ._stop import StopReason as StopReason
