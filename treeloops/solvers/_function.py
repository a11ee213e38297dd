"""A user's function, traced once, as a function of a vector."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from .. import _jax
from .._arguments.checks import describe
from .._arguments.trees import Skeleton, split_arrays, trace_scalars
from .._frontend.vectors import Vector, choose, from_vector, is_parameter, precision, to_vector
from .._ir.attached import needing_its_rule
from .._jax import Array, Constant
from .._jax.graph import Graph, trace
from .._rewrites.effects import jaxpr_without_effects
from ..adjoints.implicit.adjoint import perturbed_part

T = TypeVar("T")
_Self = TypeVar("_Self", bound="AbstractFunction")


class AbstractFunction(eqx.Module):
    """Its leaves are all that the function depends on: `args` and its closure."""

    consts: list[Constant]
    # It gives the arrays of the value, and then those of `aux`.
    graph: Graph = eqx.field(static=True)
    width: int = eqx.field(static=True)
    aux: Skeleton = eqx.field(static=True)
    # The precision of the coarsest parameter, or of the value.
    eps: float = eqx.field(static=True)

    # What errors call the value.
    _VALUE: ClassVar[str]

    @staticmethod
    @abc.abstractmethod
    def _arrays(value: Any, y: Any) -> list[Array]:
        """Those of what `fn` returned at `y`, once that has been checked."""

    @abc.abstractmethod
    def equation(self, y: Vector) -> Vector:
        """What is zero at a solution."""

    @classmethod
    def of(
        cls: type[_Self], fn: Callable[[Any, Any], Any], y: Any, args: Any, has_aux: bool
    ) -> _Self:
        seen = []

        def flat(*vector: Array) -> list[Array]:
            point = from_vector(y, vector)
            out = fn(point, args)
            if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
                raise TypeError(
                    f"With `has_aux=True`, `fn` must return `({cls._VALUE}, aux)`, not "
                    f"{describe(out)}."
                )
            value, aux = out if has_aux else (out, None)
            value, (arrays, skeleton) = cls._arrays(value, point), split_arrays(trace_scalars(aux))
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

    def outputs(self, y: Vector) -> tuple[list[Array], list[Array]]:
        outs = list(map(jnp.asarray, self.graph(*y, *self.consts)))
        return outs[: self.width], outs[self.width :]

    def silent(self: _Self) -> _Self:
        """Without its prints and callbacks, for an evaluation that is not one of the solve's."""
        return self.replace(graph=Graph(jaxpr_without_effects(self.graph.jaxpr)))

    def lift(self, y: Any) -> Any:
        """`y`, with the types at which the function was traced."""
        return from_vector(y, list(map(_jax.conform, to_vector(y), self.graph.in_avals)))

    def blank_aux(self) -> list[Array]:
        return [_jax.zeros(aval) for aval in self.graph.out_avals[self.width :]]

    def aux_structure(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.graph.out_avals[self.width :]]

    def guarded(
        self: _Self,
        compute: Callable[[_Self, Vector], tuple[T, list[Array]]],
        y: Vector,
        safe: Vector,
    ) -> tuple[T, list[Array]]:
        """`compute` at `y`. If its first result is not finite, the derivatives are `safe`'s.

        The solver discards such a trial, but zero times its derivative would be NaN.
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
        """`aux`, known to be that of `y`, with its derivatives and no new evaluation."""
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
