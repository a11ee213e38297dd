import equinox as eqx

from .._checks import optional_int
from .._core._storage import Storage
from .._types import StaticInt
from ._base import AbstractLoopAdjoint


class RecursiveCheckpointAdjoint(AbstractLoopAdjoint):
    """Differentiates through a loop in little memory, by replaying steps.

    The time of a gradient follows the number of steps taken, not the bound. Beside the
    checkpoints, memory holds a few working copies of the carry, the cotangents of what
    the body closes over, one step's temporaries, and a tape of at most 2 MiB.

    Args:
        checkpoints: The most carries to store. The default grows as the logarithm of
            the bound: 52 at 4,096 and 68 at a million. With no bound it is 64. A small
            carry may get more, within 512 KiB.
        max_bytes: The most bytes for checkpoints and tape together, per lane and device.
            Less than one carry is an error.

    Example:
        ```python
        def power(a):
            adjoint = tl.RecursiveCheckpointAdjoint(checkpoints=4)
            return tl.scan(lambda x, _: (a * x, None), 1.0, length=6, adjoint=adjoint)[0]

        assert jax.grad(power)(1.5) == 45.5625
        ```
    """

    checkpoints: int | None = eqx.field(static=True)
    max_bytes: int | None = eqx.field(static=True)

    def __init__(
        self, checkpoints: StaticInt | None = None, max_bytes: StaticInt | None = None
    ) -> None:
        self.checkpoints = optional_int("checkpoints", checkpoints, 1)
        self.max_bytes = optional_int("max_bytes", max_bytes, 1)

    def _storage(self) -> Storage:
        return Storage(self.checkpoints, self.max_bytes)
