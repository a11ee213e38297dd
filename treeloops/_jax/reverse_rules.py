"""Making a user's hijax operation follow its own reverse-mode rule inside a loop.

A hijax operation is a Python class with a method for each of its rules. A loop takes a gradient by
transposing the `jvp` of its step. But such a class may have a reverse-mode rule that is not the
transpose of its `jvp`, or may have no `jvp` at all.

So `following_reverse_rule` takes an equation and replaces the operation's `jvp` by one that binds
`tangent_p`. That primitive defers the choice of mode: evaluating it runs the user's forward-mode
rule, and transposing it runs the user's reverse-mode rule.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from . import hijax
from .arrays import instantiate, is_zero
from .jaxprs import avals_of, evaluate, to_jaxpr
from .primitives import PREFIX, ad, batching
from .types import Array, Aval, Axis, Dim, Eqn, Primitive, Tangent


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative:
    """The parameter of `tangent_p`, which computes the tangents of the results of `fn`.

    Like the primitive, it takes all the arguments of `fn`, and then one tangent for each position
    in `perturbed`. `out_avals` are the types of the tangents that it returns.
    """

    fn: Callable[..., list[Array]]
    perturbed: tuple[int, ...]
    out_avals: tuple[Aval, ...]

    def at(self, primals: Sequence[Array]) -> tuple[Callable[..., list[Array]], list[Array]]:
        """Returns `fn` as a function of only its perturbed arguments, and their current values."""

        def partial(*xs: Array) -> list[Array]:
            given = dict(zip(self.perturbed, xs))
            return self.fn(*(given.get(i, x) for i, x in enumerate(primals)))

        return partial, [primals[i] for i in self.perturbed]

    def __call__(self, *args: Array) -> list[Array]:
        num_primals = len(args) - len(self.perturbed)
        return jax.jvp(*self.at(args[:num_primals]), list(args[num_primals:]))[1]


class _TangentPrimitive(Primitive):
    """A primitive that JAX expands, by `to_lojax`, once all transformations are done."""

    multiple_results = True

    def is_high(self, *_: object, **__: object) -> bool:
        return True

    def to_lojax(self, *args: Array, derivative: _Derivative) -> list[Array]:
        # The user's `jvp` may not exist. So it is asked for only here, once it is certain that no
        # transposition will follow.
        jaxpr, consts = to_jaxpr(derivative, [jax.typeof(x) for x in args])
        return evaluate(jaxpr, *args, *consts)


tangent_p = _TangentPrimitive(PREFIX + "tangent")


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, derivative: Callable[..., list[Array]]
) -> tuple:
    """Differentiates `tangent_p` through the user's forward-mode rule, which must then exist."""
    return jax.jvp(derivative, list(primals), list(map(instantiate, tangents)))


def _transpose(cotangents: Sequence[Tangent], *args: Any, derivative: _Derivative) -> list:
    """Transposes `tangent_p` by `jax.vjp`, which runs the user's reverse-mode rule."""
    num_primals = len(args) - len(derivative.perturbed)
    partial, inputs = derivative.at(args[:num_primals])
    pulled = jax.vjp(partial, *inputs)[1](list(map(instantiate, cotangents)))
    return [None] * num_primals + [
        x if ad.is_undefined_primal(t) else None for x, t in zip(pulled, args[num_primals:])
    ]


def _batch(axis: Axis, args: Sequence[Array], dims: Sequence[Dim], *, derivative: Any) -> tuple:
    """Batches `tangent_p`, as the derivative of the `vmap` of its function."""
    if all(dim is None for dim in dims):
        outs = tangent_p.bind(*args, derivative=derivative)
        return outs, [None] * len(outs)
    num_primals = len(args) - len(derivative.perturbed)
    over_lanes = functools.partial(
        jax.vmap, axis_name=axis.name, axis_size=axis.size, spmd_axis_name=axis.spmd_name
    )
    # An argument and its tangent need one shape, so both get a batch axis if either has one.
    in_axes = [None if dim is None else 0 for dim in dims]
    for tangent_position, i in enumerate(derivative.perturbed, num_primals):
        in_axes[i] = in_axes[tangent_position] = (
            None if dims[i] is None and dims[tangent_position] is None else 0
        )
    # A `vmap` of the identity moves or adds each batch axis as `in_axes` says.
    args = over_lanes(lambda *xs: list(xs), tuple(dims), in_axes)(*args)
    fn = over_lanes(derivative.fn, tuple(in_axes[:num_primals]))
    outs = _tangents(fn, args[:num_primals], dict(zip(derivative.perturbed, args[num_primals:])))
    return outs, [0] * len(outs)


def _tangents(
    fn: Callable[..., list[Array]], primals: Sequence[Array], tangents: dict[int, Array]
) -> list[Array]:
    """Returns the tangents of `fn(*primals)`, as the results of `tangent_p`.

    `tangents` maps the position of each perturbed argument to its tangent.
    """
    outs = to_jaxpr(fn, [jax.typeof(x) for x in primals])[0].outvars
    avals = tuple(aval.to_tangent_aval() for aval in avals_of(outs))
    derivative = _Derivative(fn, tuple(tangents), avals)
    return tangent_p.bind(*primals, *tangents.values(), derivative=derivative)


tangent_p.def_abstract_eval(lambda *_, derivative: list(derivative.out_avals))
tangent_p.def_impl(lambda *args, derivative: derivative(*args))
ad.primitive_jvps[tangent_p] = _jvp
ad.primitive_transposes[tangent_p] = _transpose
batching.fancy_primitive_batchers[tangent_p] = _batch


def _deferred_jvp(self: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Computes a hijax operation's results and tangents, in place of the user's `jvp` method."""
    # The derivative must reach the user's rules, so it is taken of a copy with the user's own
    # class.
    original = copy.copy(self)
    original.__class__ = type(self).__base__
    in_tree, out_tree = self.in_tree, self.out_tree
    fn = lambda *xs: out_tree.flatten_up_to(original(*in_tree.unflatten(xs)))
    primals, dots = in_tree.flatten_up_to(primals), in_tree.flatten_up_to(tangents)
    dots = _tangents(fn, primals, {i: dot for i, dot in enumerate(dots) if not is_zero(dot)})
    return out_tree.unflatten(fn(*primals)), out_tree.unflatten(dots)


@functools.cache
def _with_deferred_jvp(cls: type) -> type:
    """Returns the subclass of `cls` that has `_deferred_jvp` as its `jvp`, under the same name."""
    return type(cls.__name__, (cls,), {"jvp": _deferred_jvp, "__module__": __name__})


def has_reverse_rule(eqn: Eqn) -> bool:
    """Whether `following_reverse_rule` has rewritten `eqn`, for its user's reverse-mode rule."""
    return getattr(type(hijax.operation(eqn)), "jvp", None) is _deferred_jvp


def following_reverse_rule(eqn: Eqn) -> Eqn:
    """Returns `eqn`, changed so that the transpose of its `jvp` is its reverse-mode rule.

    Only a hijax operation for which a user wrote such a rule has to change.
    """
    operation = hijax.operation(eqn)
    if operation is None or hijax.is_from_jax(cls := type(operation)) or has_reverse_rule(eqn):
        return eqn
    # A user gives a reverse-mode rule as the method `vjp_fwd`, or as the linearisation `lin`, which
    # not every JAX has. A method that the class inherits from JAX is no rule of the user's.
    methods = [cls.vjp_fwd, *([cls.lin] if hasattr(cls, "lin") else [])]
    if all(map(hijax.is_from_jax, methods)):
        return eqn
    new = copy.copy(operation)
    new.__class__ = _with_deferred_jvp(cls)
    return hijax.with_operation(eqn, new)
