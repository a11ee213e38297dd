"""The records that pass between a public function and its adjoint.

Every public loop, scan and solve describes itself as a `Loop`, and hands that to the `run` method
of its *adjoint*, the object that decides how the loop is differentiated. The adjoint returns a
`LoopResult`. Both classes are public, so that users can write adjoints. Their underscored fields
carry what only the built-in adjoints need.
"""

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

# Maps the carry to whether to take another step.
Condition = Callable[[Any], BoolScalar]
# Maps the carry and the step's index to the new carry and the step's output.
Step = Callable[[Any, Index], tuple[Any, Any]]


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static arguments of a public loop."""

    # The name of the public function, which `explain` prints.
    function: str
    max_steps: Size | None
    progress: Progress | None = None
    reverse: bool = False
    # Whether the step has outputs. Even a loop that takes no steps must then find their shapes.
    collects: bool = False
    # As in `lax.scan`.
    unroll: int = 1
    # Whether to look for arrays that are updated a few rows at a time, and to update those in
    # place. Solvers turn this off: their history is read whole at every step, so they would gain
    # nothing.
    in_place: bool = True
    # How many lanes of an enclosing `vmap` run at a time, or `None` to let the cost model choose.
    batch_size: int | None = None
    # The caller's promise that a step after the last changes nothing. Under `vmap`, the carry of a
    # finished element of the batch then needs no `select` to keep it.
    idles: bool = False
    # For a loop that `rewrite_loops` found, its "file:line", and what was done with the loop.
    place: str = ""
    rewritten: str = ""


class Chunk(NamedTuple):
    """One part of a loop that is run in several parts, as `collect_while` runs its loop.

    The parts share a progress bar, which the caller closes after the last part.
    """

    # The most steps to take in this part, which is no more than `max_steps`.
    limit: Index
    # The number of steps that the earlier parts took.
    offset: Index


def checked_pair(result: object, name: str = "f") -> tuple[Any, Any]:
    """Returns `result` as `(carry, y)`, or raises an error about the user's function `name`."""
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
    # The adjoint that the public function handed this loop to. A built-in adjoint that is not the
    # owner knows that a user's adjoint has called it.
    _owner: object = None
    # The place in the user's code where the public function was called, which `explain` prints.
    _site: Site | None = None
    # Maps a user's inverse, the carry after step `i`, and `i` to the carry before that step. It
    # calls the inverse with the arguments that the public function gives its body. It is `None` for
    # a loop that cannot be reversed, such as a solver's.
    _undoing: Callable[[Callable[..., Any], Any, Index], Any] | None = None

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
    # `Scalar` is not checked at run time, because JAX also builds PyTrees with leaves that are not
    # arrays.
    num_steps: Scalar
    max_steps_reached: Scalar
    # The run-time errors that the public function has yet to raise.
    _failures: tuple = ()

    def replace(self, *, carry: Any = ..., ys: Any = ...) -> "LoopResult":
        """The same result, with whichever of these are given."""
        given = {name: x for name, x in {"carry": carry, "ys": ys}.items() if x is not ...}
        return dataclasses.replace(self, **given)
