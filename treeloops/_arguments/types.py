"""The types of public arguments that treeloops validates itself.

Static checkers see the real types. At run time they are `object`, so that under beartype a bad
argument still gets our message, which names the fix.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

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
    Padding = str | Sequence[SupportsIndex]
    LinearSolver = lx.AbstractLinearSolver
    Minimiser = optx.AbstractMinimiser
    FixedPointSolver = optx.AbstractFixedPointSolver | optx.AbstractRootFinder
    Scalar = Shaped[jax.Array, ""]
else:
    StaticInt = Function = BoolScalar = RealScalar = IntScalar = Indices = Scalar = object
    Switch = StaticFloat = object
    Padding = SolverAdjoint = LinearSolver = Minimiser = FixedPointSolver = object
