"""Differentiable loops that stop early, for JAX and Equinox."""

from . import _stored
from ._buffer import Buffer
from ._explain import explain
from ._foreign.rewrite import rewrite_loops
from ._fori import fori_loop
from ._frontend.loop import Loop, LoopResult
from ._interop.diffrax_adjoint import diffrax_adjoint
from ._loop import LoopInfo, bounded_while_loop, collect_while
from ._memory.cost_model import tuned_for
from ._scan import scan, scan_while
from ._stored import load
from ._window_scans import sliding_window_map, sliding_window_scan
from ._windows import sliding_windows
from .adjoints import (
    AbstractAdjoint,
    DirectAdjoint,
    ImplicitAdjoint,
    RecursiveCheckpointAdjoint,
    ReversibleAdjoint,
    TruncatedAdjoint,
)
from .solvers import (
    LBFGS,
    Anderson,
    Brent,
    LevenbergMarquardt,
    Newton,
    StopReason,
    covariance,
    fixed_point,
    least_squares,
    minimise,
    root_find,
)

__all__ = [
    "LBFGS",
    "AbstractAdjoint",
    "Anderson",
    "Brent",
    "Buffer",
    "DirectAdjoint",
    "ImplicitAdjoint",
    "LevenbergMarquardt",
    "Loop",
    "LoopInfo",
    "LoopResult",
    "Newton",
    "RecursiveCheckpointAdjoint",
    "ReversibleAdjoint",
    "StopReason",
    "TruncatedAdjoint",
    "bounded_while_loop",
    "collect_while",
    "covariance",
    "diffrax_adjoint",
    "explain",
    "fixed_point",
    "fori_loop",
    "least_squares",
    "load",
    "minimise",
    "rewrite_loops",
    "root_find",
    "scan",
    "scan_while",
    "sliding_window_map",
    "sliding_window_scan",
    "sliding_windows",
    "tuned_for",
]


_stored.register(globals()[name] for name in __all__)
