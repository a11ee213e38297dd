"""Strategies for differentiating a loop or a solve."""

from ._checkpoint import RecursiveCheckpointAdjoint as RecursiveCheckpointAdjoint
from ._direct import DirectAdjoint as DirectAdjoint
from ._implicit import ImplicitAdjoint as ImplicitAdjoint
