"""What an adjoint is given, and what it gives back."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax.tree_util as jtu

from .._arguments.checks import check_callable, describe
from .._arguments.types import BoolScalar, Function, Scalar
from .._jax import Index, Size
from .._jax.source import Site
from .progress import Progress

_Carry = TypeVar("_Carry")

# Maps the carry and the step's index to the new carry and the step's output.
Step = Callable[[Any, Index], tuple[Any, Any]]


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static arguments of a public loop."""

    function: str
    max_steps: Size | None
    progress: Progress | None = None
    reverse: bool = False
    # Whether the step has outputs, which even a loop of no steps must know the shapes of.
    collects: bool = False
    unroll: int = 1
    # Whether to look for arrays that are updated a few rows at a time. A solver's history is
    # read whole at every step, so that would gain it nothing.
    in_place: bool = True
    batch_size: int | None = None
    # Whether a step after the last changes nothing.
    idles: bool = False


class Chunk(NamedTuple):
    """One part of a loop that is run in several. Whoever runs those closes the progress bar."""

    # The most steps to take, which is no more than `max_steps`.
    limit: Index
    # The steps taken before it.
    offset: Index


def checked_pair(result: object, name: str = "f") -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"`{name}` must return a pair `(carry, y)`, not {describe(result)}.")
    return result[0], result[1]


@dataclasses.dataclass(frozen=True)
class Loop(Generic[_Carry]):
    """Any loop, scan or solve, as an [`AbstractAdjoint`][treeloops.AbstractAdjoint] receives it.

    Attributes:
        cond_fun: Maps the carry to whether to take another step. It is `None` for a scan,
            which takes all `max_steps`.
        step: Maps `(carry, i)` to `(carry, y)`. The `int32` scalar `i` is the row of a scan's
            `xs` to read. In a loop that collects nothing, `y` is `None`.
        init: The first carry. It may have leaves that are not arrays.
        max_steps: The most steps to take, or `None` for no limit.
        reverse: Whether `i` counts down from `max_steps - 1`, in place of up from 0.

    Example:
        ```python
        import equinox as eqx

        class Detached(tl.AbstractAdjoint):
            def run(self, loop):
                arrays, rest = eqx.partition(loop.init, eqx.is_array)
                init = eqx.combine(jax.lax.stop_gradient(arrays), rest)
                return tl.RecursiveCheckpointAdjoint().run(loop.replace(init=init))

        def cube(a):
            return tl.scan(lambda x, _: (a * x, None), a, length=2, adjoint=Detached())[0]

        assert jax.grad(cube)(2.0) == 8  # and not 12
        ```
    """

    cond_fun: Callable[[_Carry], BoolScalar] | None
    step: Callable[[_Carry, Index], tuple[_Carry, Any]]
    init: _Carry
    _settings: Settings
    _chunk: Chunk | None = None
    # The adjoint that the public function handed it to, and where that function was called.
    _owner: object = None
    _site: Site | None = None
    # Calls a user's inverse as the body is called, given that, the new carry and `i`.
    _undoing: Callable[[Callable, Any, Index], Any] | None = None

    @property
    def max_steps(self) -> Size | None:
        return self._settings.max_steps

    @property
    def reverse(self) -> bool:
        return self._settings.reverse

    def replace(
        self, *, cond_fun: Function | None = None, step: Function | None = None, init: Any = ...
    ) -> "Loop":
        """The same loop, with whichever of these are given."""
        given = {"cond_fun": cond_fun, "step": step}
        changes = {name: fn for name, fn in given.items() if fn is not None}
        check_callable(**changes)
        if step is not None:
            changes["step"] = lambda carry, i: checked_pair(step(carry, i), "step")
        return dataclasses.replace(self, **changes, init=self.init if init is ... else init)


@jtu.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoopResult(Generic[_Carry]):
    """What an [`AbstractAdjoint`][treeloops.AbstractAdjoint] returns. It is a PyTree.

    Attributes:
        carry: The final carry.
        ys: Each `y`, in row `i` of arrays that have `max_steps` rows and are zero elsewhere.
        num_steps: The number of steps taken, an `int32` scalar.
        max_steps_reached: Whether the loop would have gone on, but for `max_steps`.

    Example:
        ```python
        class Unrolled(tl.AbstractAdjoint):
            def run(self, loop):  # for a forward scan that collects nothing
                carry = loop.init
                for i in range(loop.max_steps):
                    carry, _ = loop.step(carry, jnp.int32(i))
                return tl.LoopResult(carry, None, jnp.int32(loop.max_steps), jnp.array(True))

        assert tl.scan(lambda x, _: (2 * x, None), 1, length=3, adjoint=Unrolled())[0] == 8
        ```
    """

    carry: _Carry
    ys: Any
    # Not checked at run time, since a PyTree is also built with other leaves than arrays.
    num_steps: Scalar
    max_steps_reached: Scalar
    # The run-time errors that the public function is still to raise.
    _failures: tuple = ()

    def replace(self, *, carry: Any = ..., ys: Any = ...) -> "LoopResult":
        """The same result, with whichever of these are given."""
        given = {name: x for name, x in {"carry": carry, "ys": ys}.items() if x is not ...}
        return dataclasses.replace(self, **given)
