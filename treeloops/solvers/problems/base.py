"""The base class of the problems that solvers are given.

A *problem* is the user's `fn`, traced once as a function of a `Vector`, together with its bounds.
Its leaves are all the arrays that it depends on, which are `args`, the closure of `fn` and the
bounds. So a problem can pass through `jit`, and through an adjoint, as an ordinary argument. Each
kind of problem says what `fn` must return, and which equation holds at a solution.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from ... import _jax
from ..._arguments.checks import describe
from ..._arguments.trees import Skeleton, split_arrays, trace_scalars
from ..._frontend.vectors import (
    Real,
    Vector,
    choose,
    from_vector,
    is_parameter,
    precision,
    to_vector,
)
from ..._ir.attached import needing_its_rule
from ..._jax import Array, Constant
from ..._jax.graph import Graph, trace
from ..._rewrites.effects import jaxpr_without_effects
from ...adjoints.implicit.adjoint import perturbed_part
from ...adjoints.implicit.linear_solve import Structure
from .box import Box

T = TypeVar("T")
_Self = TypeVar("_Self", bound="AbstractProblem")

# A solver's `fn`, as Optimistix calls it: maps `(y, args)` to `(value, aux)`.
FunctionWithAux = Callable[[Any, Any], tuple[Any, Any]]


class AbstractProblem(eqx.Module):
    """A user's function and its bounds."""

    consts: list[Constant]
    # Maps the vector and `consts` to the arrays of the value, followed by the arrays of `aux`.
    graph: Graph = eqx.field(static=True)
    # The number of arrays in the value.
    width: int = eqx.field(static=True)
    aux: Skeleton = eqx.field(static=True)
    # The machine epsilon of the coarsest dtype among the parameters and the value.
    eps: float = eqx.field(static=True)
    box: Box | None = None

    # The name of the value in error messages.
    VALUE: ClassVar[str]
    # What is known of the Jacobian of `equation`.
    STRUCTURE: ClassVar[Structure]

    @staticmethod
    @abc.abstractmethod
    def arrays_of(value: Any, y: Any) -> list[Array]:
        """Checks the `value` that `fn` returned at `y`, and returns its arrays."""

    @abc.abstractmethod
    def equation(self, y: Vector) -> Vector:
        """Returns the vector that is zero at a solution, in the entries that no bound holds."""

    @abc.abstractmethod
    def merit(self, y: Vector) -> Real:
        """Returns one number that says how good `y` is. A saved state knows its problem by this."""

    @abc.abstractmethod
    def __call__(self, y: Any, args: None) -> tuple[Any, list[Array]]:
        """Evaluates the problem as Optimistix's solvers expect. The problem has its own `args`."""

    @classmethod
    def of(
        cls: type[_Self], fn: Callable[[Any, Any], Any], y: Any, args: Any, has_aux: bool
    ) -> _Self:
        """Traces `fn` at the types of `y`."""
        seen = []

        def flat(*vector: Array) -> list[Array]:
            point = from_vector(y, vector)
            out = fn(point, args)
            if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
                raise TypeError(
                    f"With `has_aux=True`, `fn` must return `({cls.VALUE}, aux)`, not "
                    f"{describe(out)}."
                )
            value, aux = out if has_aux else (out, None)
            value = cls.arrays_of(value, point)
            arrays, skeleton = split_arrays(trace_scalars(aux))
            seen.append((len(value), skeleton))
            return [*value, *map(jnp.asarray, arrays)]

        vector = to_vector(y)
        graph, consts = trace(flat, _jax.types_of(vector))
        width, skeleton = seen[0]
        values = graph.out_avals[:width]
        axes = frozenset().union(*map(_jax.varying, values))
        if any(axes - _jax.varying(aval) for aval in graph.in_avals[: len(vector)]):
            # Under `shard_map`, each device has its own problem, and so its own solution.
            return cls.of(fn, from_vector(y, [_jax.vary(x, axes) for x in vector]), args, has_aux)
        arrays = [*values, *filter(is_parameter, jax.tree.leaves(y))]
        return cls(consts, graph, width, skeleton, precision(*(x.dtype for x in arrays if x.size)))

    def replace(self: _Self, **changes: object) -> _Self:
        return dataclasses.replace(self, **changes)

    def under(self: _Self, options: dict) -> _Self:
        """Returns the problem as the user's `options` ask for it."""
        return self

    def outputs(self, y: Vector) -> tuple[list[Array], list[Array]]:
        """Evaluates `fn`. Returns the arrays of its value, and the arrays of `aux`."""
        outs = list(map(jnp.asarray, self.graph(*y, *self.consts)))
        return outs[: self.width], outs[self.width :]

    def silent(self: _Self) -> _Self:
        """Drops the prints and callbacks, for an evaluation that is not one of the solve's own."""
        return self.replace(graph=Graph(jaxpr_without_effects(self.graph.jaxpr)))

    def lift(self, y: Any) -> Any:
        """Returns `y` with the types at which the function was traced."""
        return from_vector(y, list(map(_jax.conform, to_vector(y), self.graph.in_avals)))

    def blank_aux(self) -> list[Array]:
        return [_jax.zeros(aval) for aval in self.graph.out_avals[self.width :]]

    def guarded(
        self: _Self,
        compute: Callable[[_Self, Vector], tuple[T, list[Array]]],
        y: Vector,
        safe: Vector,
    ) -> tuple[T, list[Array]]:
        """Returns `compute(self, y)`, with derivatives that are finite even if the value is not.

        A solver discards a trial point whose value is not finite, but zero times the derivative
        there would still be NaN. So for such a point, the derivatives are taken at `safe`.
        """

        def plain(y: Vector, consts: list) -> tuple:
            return compute(self.replace(consts=consts), y)

        @jax.custom_jvp
        def guarded(y: Vector, safe: Vector, consts: list) -> tuple:
            return plain(y, consts)

        def rule(primals: tuple, tangents: tuple) -> tuple:
            (y, safe, consts), n = primals, len(primals[0])
            outs = guarded(*primals)
            finite = jnp.stack([jnp.all(jnp.isfinite(x)) for x in jax.tree.leaves(outs[0])]).all()
            inputs, dots = choose(finite, y, safe) + consts, tangents[0] + tangents[2]
            return outs, jax.jvp(*perturbed_part(lambda xs: plain(xs[:n], xs[n:]), inputs, dots))[1]

        guarded.defjvp(rule, symbolic_zeros=True)
        return guarded(y, safe, self.consts)

    def differentiable_aux(self, y: Vector, aux: list[Array]) -> list[Array]:
        """Gives `aux`, which was computed at `y`, its derivatives without evaluating it again."""
        n = len(y)

        @jax.custom_jvp
        def attach(aux: list, inputs: list) -> list:
            return needing_its_rule(aux, inputs)

        def rule(primals: tuple, tangents: tuple) -> tuple:
            of_inputs = lambda xs: self.replace(consts=xs[n:]).outputs(xs[:n])[1]
            dots = jax.jvp(*perturbed_part(of_inputs, primals[1], tangents[1]))[1]
            return attach(*primals), dots

        attach.defjvp(rule, symbolic_zeros=True)
        return attach(aux, y + self.consts) if any(map(is_parameter, aux)) else aux
