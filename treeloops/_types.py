"""The types of public arguments that treeloops validates itself.

Static checkers see the real types. At run time they are `Any`, so that under beartype a bad
argument still gets our message, which names the fix.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex

import optimistix as optx
from jaxtyping import ArrayLike, Bool, Int, Real

if TYPE_CHECKING:
    StaticInt = SupportsIndex
    # One that has been validated. Under `jax.export` it may be symbolic.
    Size = int
    Function = Callable[..., Any]
    BoolScalar = Bool[ArrayLike, ""]
    RealScalar = Real[ArrayLike, ""]
    Indices = Int[ArrayLike, "..."]
    Adjoint = optx.AbstractAdjoint
    Minimiser = optx.AbstractMinimiser
else:
    StaticInt = Size = Function = BoolScalar = RealScalar = Indices = Adjoint = Minimiser = Any
