"""The interface of a strategy: one way to give a backward pass the states of the forward pass.

A strategy acts at two times. Partial evaluation calls `first_pass`, which runs the loop for its
value and stores a tape or checkpoints. Once the linear part has been transposed and is being
lowered, the engine calls `backward`, which reads what was stored.
"""

import abc

from ..._jax import Array
from ..backward import Sweep
from ..store import Saved
from .derivative import Derivative, Parts


class AbstractStrategy(abc.ABC):
    """Owns what the first pass of a gradient stores, and how the backward pass uses that."""

    @abc.abstractmethod
    def first_pass(self, derivative: Derivative) -> Parts:
        """Binds the first pass, and returns its results with the linear part that reads them."""

    @abc.abstractmethod
    def backward(self, sweep: Sweep, saved: Saved | None, seeds: list[Array]) -> list[Array]:
        """Returns the backward variables at step 0, given their `seeds` at the last step.

        `saved` are the checkpoints, or `None` if the backward pass needs no state.
        """
