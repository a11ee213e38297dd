"""Strategies for differentiating a loop or a solve."""

from ._base import AbstractAdjoint as AbstractAdjoint
from ._checkpoint import RecursiveCheckpointAdjoint as RecursiveCheckpointAdjoint
from ._diffrax import diffrax_adjoint as diffrax_adjoint
from ._direct import DirectAdjoint as DirectAdjoint
from ._implicit import ImplicitAdjoint as ImplicitAdjoint
from ._reversible import ReversibleAdjoint as ReversibleAdjoint
from ._truncated import TruncatedAdjoint as TruncatedAdjoint
