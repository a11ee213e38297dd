"""The base of the adjoints that differentiate through a loop's steps, and the calls around it.

An *adjoint* takes a `Loop`, which holds the user's functions and first carry, and returns a
`LoopResult` that has the derivative which the adjoint stands for. A public function calls its
adjoint through `run_loop`, and a built-in adjoint reaches the front end through `run_within`. A
user's adjoint may stand between the two, so both check what they are given. `WhileLoop` wraps the
same path as the `while_loop` function that Optimistix and Diffrax expect.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar, runtime_checkable

import jax.tree_util as jtu
import optimistix as optx

from .._arguments.checks import describe, optional_int, structure_difference
from .._arguments.types import BoolScalar
from .._frontend.buffers import overflows
from .._frontend.driver import Runner, drive
from .._frontend.errors.failures import raise_failures
from .._frontend.loop import Loop, LoopResult, Settings
from .._ir.errors import Failure
from .._jax import Size
from .._jax.source import Site
from .._memory.budget import Budget

_Carry = TypeVar("_Carry")

# Optimistix gives an adjoint two functions. The first runs a solve: it maps a tuple of inputs,
# which ends with a `WhileLoopFunction`, to the solution and the solve's other results.
PrimalFunction = Callable[[Any], tuple[Any, Any]]
# The second maps the solution, the other results and the inputs to a value that is zero there.
RewriteFunction = Callable[[Any, Any, Any], Any]


@runtime_checkable
class WhileLoopFunction(Protocol):
    """A `while` loop with a step limit, as Optimistix and Diffrax call one."""

    def __call__(
        self,
        cond_fun: Callable[[_Carry], BoolScalar],
        body_fun: Callable[[_Carry], _Carry],
        init: _Carry,
        /,
        *,
        max_steps: Size | None,
    ) -> _Carry: ...


class AbstractAdjoint(optx.AbstractAdjoint):
    """The base of the loops' adjoints. Subclass it to decide how a loop is differentiated.

    Every loop, scan and solve hands itself to its adjoint's `run`. Most adjoints change the
    loop, and pass it on to a built-in one. An adjoint is an `eqx.Module`, so its arrays are
    traced, and it also works as the `adjoint` of Optimistix's own functions.

    Example:
        ```python
        import equinox as eqx

        class Rematerialised(tl.AbstractAdjoint):
            # Stores each step's carry, and nothing from inside a step.
            def run(self, loop):
                step = eqx.filter_checkpoint(loop.step)
                return tl.DirectAdjoint().run(loop.replace(step=step))

        def power(a):
            return tl.scan(lambda x, _: (a * x, None), 1.0, length=6, adjoint=Rematerialised())[0]

        assert jax.grad(power)(1.5) == 45.5625
        ```
    """

    @abc.abstractmethod
    def run(self, loop: Loop[_Carry]) -> LoopResult[_Carry]:
        """Runs `loop`, in a way that has the derivative that this adjoint stands for."""

    def apply(
        self, primal_fn: PrimalFunction, rewrite_fn: RewriteFunction, inputs: Any, tags: frozenset
    ) -> Any:
        """Runs one of Optimistix's solves, by appending a loop under this adjoint to `inputs`."""
        return primal_fn((*inputs, WhileLoop(self)))

    def loop(self, **_: object) -> NoReturn:
        """Raises an error. `diffrax.diffeqsolve` calls this if given our adjoint by mistake."""
        raise TypeError(
            f"`diffeqsolve` takes an adjoint of Diffrax's, but this `{type(self).__name__}` is "
            "one of treeloops'. Pass `adjoint=treeloops.diffrax_adjoint(adjoint)`."
        )


if TYPE_CHECKING:
    LoopAdjoint = AbstractAdjoint
else:
    # At run time the annotation accepts anything, so that under beartype a wrong adjoint still gets
    # the message of `check_adjoint`.
    LoopAdjoint = object


def describe_adjoint(adjoint: object) -> str:
    """Describes `adjoint` for an error, with its library, since others share our class names."""
    bases = {kind.__module__.partition(".")[0] for kind in type(adjoint).__mro__}
    if "diffrax" in bases:
        return f"{describe(adjoint)}, which is for `diffrax.diffeqsolve` alone"
    if "optimistix" in bases and "treeloops" not in bases:
        return f"{describe(adjoint)}, which is from `optimistix`"
    return describe(adjoint)


def check_adjoint(adjoint: object) -> None:
    if not isinstance(adjoint, AbstractAdjoint):
        raise TypeError(
            "A loop's `adjoint` must be an instance of treeloops' `RecursiveCheckpointAdjoint`, "
            f"`DirectAdjoint` or another `AbstractAdjoint`, not {describe_adjoint(adjoint)}. "
            "(`ImplicitAdjoint` is for solvers: it needs an equation that the result "
            "satisfies.)"
        )


def _failures_of(result: LoopResult) -> list[Failure]:
    """Returns the errors that the loop gathered, and the overflows of Buffers in its results."""
    return [*result._failures, *overflows("carry", result.carry), *overflows("ys", result.ys)]


def run_loop(adjoint: AbstractAdjoint, loop: Loop) -> tuple[LoopResult, list[Failure]]:
    """Hands `loop` to `adjoint`, and checks what comes back. Every public function calls this.

    Returns the result, and the run-time errors that the caller has yet to raise.
    """
    result = adjoint.run(dataclasses.replace(loop, _owner=adjoint, _site=Site.here()))
    name = f"`{type(adjoint).__name__}.run`"
    if not isinstance(result, LoopResult):
        raise TypeError(
            f"{name} must return a `LoopResult`, such as another adjoint's `run` does, not "
            f"{describe(result)}."
        )
    if jtu.tree_structure(result.carry) != jtu.tree_structure(loop.init):
        difference = structure_difference("carry", loop.init, result.carry)
        raise TypeError(f"{name} must return a carry with the structure of `init`:\n{difference}")
    return result, _failures_of(result)


def run_within(
    budget: Budget, adjoint: AbstractAdjoint, loop: Loop, runner: Runner | None = None
) -> LoopResult:
    """Implements `run` for the built-in `adjoint`, whose gradient keeps within `budget`.

    `runner` is the adjoint's own way to build and bind the loop's programs, if it has one.
    """
    if not isinstance(loop, Loop):
        raise TypeError(f"`run` takes the `Loop` that an adjoint is given, not {describe(loop)}.")
    result = drive(loop, budget, runner)
    if loop._owner is adjoint:
        # The public function raises the failures. Outside `jit` they are then plain Python errors.
        return result
    # A user's adjoint has called this one, and might use the result without returning it. So the
    # failures are tied to the result here.
    failures = _failures_of(result)
    reports = result.num_steps, result.max_steps_reached
    return raise_failures(dataclasses.replace(result, _failures=()), failures, loop.init, reports)


@dataclasses.dataclass(frozen=True, eq=False)
class WhileLoop:
    """A `while` loop under `adjoint`, with the signature that Optimistix's solvers call.

    `function` is the name that `explain` prints, and `batch_size` is how many lanes of a `vmap` run
    at a time. `idles` promises that a step after the last changes nothing. A solver reads its whole
    history at each step, so its loop skips the search for arrays to update in place.
    """

    adjoint: AbstractAdjoint
    function: str = "solver"
    batch_size: int | None = None
    idles: bool = False

    def __call__(
        self,
        cond_fun: Callable[[_Carry], BoolScalar],
        body_fun: Callable[[_Carry], _Carry],
        init: _Carry,
        *,
        max_steps: object,
    ) -> _Carry:
        limit = optional_int("max_steps", max_steps, 0)
        batching = {"batch_size": self.batch_size, "idles": self.idles}
        settings = Settings(self.function, limit, in_place=self.function != "solver", **batching)
        loop = Loop(cond_fun, lambda carry, _: (body_fun(carry), None), init, settings)
        result, failures = run_loop(self.adjoint, loop)
        return raise_failures(result.carry, failures, init)
