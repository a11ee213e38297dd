"""The public `diffrax_adjoint`, which wraps one of our adjoints as an adjoint for Diffrax.

Diffrax is optional. So this module does not import it, and `diffrax_loop.py`, which does, is
imported only when the function is called.
"""

from typing import TYPE_CHECKING

from .._arguments.checks import checked_batch_size
from .._arguments.types import StaticInt
from ..adjoints._base import LoopAdjoint, check_adjoint
from ..adjoints._checkpoint import RecursiveCheckpointAdjoint

if TYPE_CHECKING:
    from diffrax import AbstractAdjoint as AdjointOfDiffrax
else:
    AdjointOfDiffrax = object


def diffrax_adjoint(
    adjoint: LoopAdjoint = RecursiveCheckpointAdjoint(), *, batch_size: StaticInt | None = None
) -> AdjointOfDiffrax:
    """An `adjoint` for `diffrax.diffeqsolve`, which then runs on treeloops' loop.

    It has forward mode, reverse mode and higher derivatives, also with `max_steps=None`.
    Diffrax is imported when this is called.

    Args:
        adjoint: How to differentiate the loop over the solver's steps in reverse mode.
        batch_size: How many solves of an enclosing `vmap` run at a time. By default the cost
            model chooses. It never changes a result beyond rounding.

    Example:
        ```python
        import diffrax

        def decayed(rate):
            term = diffrax.ODETerm(lambda t, y, _: -rate * y)
            return diffrax.diffeqsolve(
                term, diffrax.Heun(), 0, 1, 0.01, 1.0, adjoint=tl.diffrax_adjoint()
            ).ys[0]

        assert jnp.isclose(jax.jacfwd(decayed)(1.0), -jnp.exp(-1), atol=1e-4)
        ```
    """
    check_adjoint(adjoint)
    from .diffrax_loop import DiffraxAdjoint

    return DiffraxAdjoint(adjoint, checked_batch_size(batch_size))
