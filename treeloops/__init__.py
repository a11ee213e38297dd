"""Differentiable loops that stop early, for JAX and Equinox."""

from ._buffer import Buffer
from ._loop import LoopInfo, bounded_while_loop, collect_while
from ._scan import scan, scan_while, sliding_window_map, sliding_window_scan
from ._windows import sliding_windows
from .adjoints import DirectAdjoint, ImplicitAdjoint, RecursiveCheckpointAdjoint
from .solvers import LBFGS, StopReason, minimise

__all__ = [
    "LBFGS",
    "Buffer",
    "DirectAdjoint",
    "ImplicitAdjoint",
    "LoopInfo",
    "RecursiveCheckpointAdjoint",
    "StopReason",
    "bounded_while_loop",
    "collect_while",
    "minimise",
    "scan",
    "scan_while",
    "sliding_window_map",
    "sliding_window_scan",
    "sliding_windows",
]
