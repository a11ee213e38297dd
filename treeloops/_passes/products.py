"""Turning each product of a few rows with a weight to the form that a CPU runs fastest.

That is `rows @ weight`, with the weight stored row by row. A batch through an Equinox layer has the
weight transposed, and so has the backward pass of `rows @ weight`: those get a copy, made before
the loop. A single row needs none, and is fastest as `weight @ row`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._ir.program import Derived, Program
from .._jax import Array, Atom, Eqn, ops
from .._jax.graph import Env, is_in, operands
from .._jax.products import product_axes, product_like, regrouped
from .._memory.plan import Budget, num_bytes
from .weights import is_ordinary


class _Turn(NamedTuple):
    # The operand that is the weight.
    side: int
    # That as `(summed, free)`, unless the other operand is a single row.
    copy: Array | None


def _origin(program: Program, atom: Atom) -> Atom:
    """What `atom` is a rearrangement of."""
    producer = program.step.producer
    while is_in(atom, producer) and ops.rearranges(producer[atom]):
        atom = producer[atom].invars[0]
    return atom


def _weight(program: Program, eqn: Eqn, fixed: Env) -> tuple[int, int] | None:
    """Which operand is a weight, and the rows of the other, if it is a product of that kind."""
    if not (ops.is_product(eqn) and is_ordinary(eqn)):
        return None
    model, axes = program.origin.model, product_axes(eqn)
    for side in (0, 1):
        weight, other = (_jax.aval_of(eqn.invars[i]) for i in (side, 1 - side))
        rows = math.prod(other.shape[axis] for axis in axes[1 - side].free)
        large = num_bytes([weight]) >= max(model.turned_weight_bytes, 2 * num_bytes([other]))
        thin = rows <= model.most_turned_rows and not axes[side].batch
        if large and thin and is_in(_origin(program, eqn.invars[side]), fixed):
            return side, rows
    return None


def _turned(eqn: Eqn, turn: _Turn, given: Sequence[Array]) -> Array:
    own, other = (product_axes(eqn)[i] for i in (turn.side, 1 - turn.side))
    weight, x = given[turn.side], regrouped(given[1 - turn.side], other.free, other.summed)
    if turn.copy is not None:
        y = product_like(eqn, x, turn.copy, (1, 0))
        # Or XLA would take in the transpose, by swapping the operands back.
        y = lax.optimization_barrier(y).T if turn.side == 0 else y
    elif own.summed < own.free:
        y = product_like(eqn, regrouped(weight, own.summed, own.free), x.T, (0, 0))
    else:
        y = product_like(eqn, regrouped(weight, own.free, own.summed), x.T, (1, 0))
    return y.reshape(_jax.aval_of(eqn.outvars[0]).shape)


def with_fast_products(program: Program, weights: Mapping[int, Array]) -> Derived:
    """For a program that is about to run, with these among its fixed variables."""
    graph = program.step
    fixed: Env = dict(zip(program.ins(weights), weights.values()))
    # Whoever has set a limit on memory gets no copies.
    room = program.origin.model.copied_weight_bytes * (program.origin.budget == Budget())
    turns: dict[int, _Turn] = {}
    copies: dict[tuple, Array] = {}
    for eqn in graph.eqns:
        if (found := _weight(program, eqn, fixed)) is None:
            continue
        side, rows = found
        atom, axes = eqn.invars[side], product_axes(eqn)[side]
        order, size = [*axes.summed, *axes.free], num_bytes([_jax.aval_of(atom)])
        as_stored = is_in(atom, fixed) and order == sorted(order)
        if rows > 1 and not as_stored and (atom, axes) not in copies and size <= room:
            weight = regrouped(graph.compute(dict(fixed), [atom])[0], axes.summed, axes.free)
            # Or XLA might transpose it at every step.
            copies[atom, axes], room = lax.optimization_barrier(weight), room - size
        if rows > 1 and (atom, axes) in copies:
            turns[id(eqn)] = _Turn(side, copies[atom, axes])
        elif rows == 1 and side == 1:
            turns[id(eqn)] = _Turn(side, None)

    def rule(eqn: Eqn, env: Env) -> list[Array] | None:
        if id(eqn) not in turns:
            return None
        return [_turned(eqn, turns[id(eqn)], list(map(jnp.asarray, operands(eqn, env))))]

    return program.retrace(lambda values: program.apply(values, rule)) if turns else (program, [])
