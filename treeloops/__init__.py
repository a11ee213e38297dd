"""Differentiable loops that stop early, for JAX and Equinox."""

from ._buffer import Buffer as Buffer
from ._loop import (
    LoopInfo as LoopInfo,
    bounded_while_loop as bounded_while_loop,
    collect_while as collect_while,
)
from ._scan import (
    scan as scan,
    scan_while as scan_while,
    sliding_window_map as sliding_window_map,
    sliding_window_scan as sliding_window_scan,
)
from ._windows import sliding_windows as sliding_windows
from .adjoints import (
    DirectAdjoint as DirectAdjoint,
    ImplicitAdjoint as ImplicitAdjoint,
    RecursiveCheckpointAdjoint as RecursiveCheckpointAdjoint,
)
from .solvers import LBFGS as LBFGS, StopReason as StopReason, minimise as minimise
