"""The adjoints: the objects that decide how a loop or a solve is differentiated.

A public function hands its loop to an adjoint's `run`, and gets the result back. `_base.py` has
that interface, and each adjoint for loops has a file of its own. `implicit/` has the adjoint for
solvers, which differentiates the solution and not the steps.
"""

from ._base import AbstractAdjoint as AbstractAdjoint
from ._checkpoint import RecursiveCheckpointAdjoint as RecursiveCheckpointAdjoint
from ._direct import DirectAdjoint as DirectAdjoint
from ._reversible import ReversibleAdjoint as ReversibleAdjoint
from ._truncated import TruncatedAdjoint as TruncatedAdjoint
from .implicit.adjoint import ImplicitAdjoint as ImplicitAdjoint
