"""The types of the public arguments that treeloops validates itself.

Static checkers see the real types. At run time each name is `object`, so that beartype lets a bad
argument through to the package's own check, whose message names the fix.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, SupportsIndex

import jax
import lineax as lx
import optimistix as optx
from jaxtyping import ArrayLike, Bool, Int, Real, Shaped

if TYPE_CHECKING:
    StaticInt = SupportsIndex
    Function = Callable[..., Any]
    Switch = bool
    StaticFloat = float
    BoolScalar = Bool[ArrayLike, ""]
    RealScalar = Real[ArrayLike, ""]
    IntScalar = Int[ArrayLike, ""]
    Indices = Int[ArrayLike, "..."]
    SolverAdjoint = optx.AbstractAdjoint
    PerAxis = SupportsIndex | Sequence[SupportsIndex]
    Padding = str | Sequence[SupportsIndex | str | Sequence[SupportsIndex]]
    LinearSolver = lx.AbstractLinearSolver
    Minimiser = optx.AbstractMinimiser
    FixedPointSolver = optx.AbstractFixedPointSolver | optx.AbstractRootFinder
    LeastSquaresSolver = optx.AbstractLeastSquaresSolver
    RootFinder = optx.AbstractRootFinder
    OpenFile = BinaryIO
    File = str | Path | BinaryIO
    Scalar = Shaped[jax.Array, ""]
else:
    StaticInt = Function = BoolScalar = RealScalar = IntScalar = Indices = Scalar = object
    Switch = StaticFloat = File = OpenFile = LeastSquaresSolver = RootFinder = object
    PerAxis = Padding = SolverAdjoint = LinearSolver = Minimiser = FixedPointSolver = object
