"""Storing a small step's arrays with the lane axis last, so that its operations are vectorised.

A *lane* is one element of a `vmap`'s batch. JAX puts the lane axis first, and XLA's vector
instructions run along the last axis, which in a small step has only a few entries. This pass takes
a batched program, and returns one whose variables and intermediate values have the lane axis last.
`stored` and `as_given` convert the operands and the results.

The order of an array's axes never changes a value. So the pass need not know which axis really
holds the lanes, and takes the first one of that size.

A *table* is a large array that a step accesses a few rows at a time. A user's table keeps its
layout, since a transpose would copy it. A tape is transposed, because XLA cancels the transpose
that ends the first pass against the one that starts the backward pass.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import jax.ref

from .. import _jax
from .._analysis.chains import chained, tables_read, written_by
from .._ir.program import Program, Variant
from .._ir.residual_marker import mark_residual, residual_marker_p
from .._ir.rows import Access, put, put_p, take, take_p
from .._ir.variables import LoopVar, Role
from .._jax import Array, Aval, Eqn, avals_of, layouts, ops, small_matrices, written_out
from .._jax.calls import rebuild_cond, solving
from .._jax.graph import Graph, anywhere_in
from .._jax.layouts import Laid, Order, permuted
from .._jax.products import in_two_sums, multiplications, product_axes
from .._memory.cost_model import LayoutCosts


def _is_plain(aval: Aval) -> bool:
    """Whether `aval` is an unsharded array of a fixed shape, in the device's own memory."""
    if aval.is_high or not hasattr(aval, "memory_space") or isinstance(aval, jax.ref.AbstractRef):
        return False
    fixed = all(isinstance(size, int) for size in aval.shape)
    return fixed and aval.memory_space == jax.memory.Space.Device and not _jax.is_sharded(aval)


def _last(axis: int | None, rank: int) -> Order:
    """Returns the order that moves `axis`, if there is one, to the end."""
    return tuple(sorted(range(rank), key=lambda other: other == axis))


def _is_shared_row(eqn: Eqn) -> bool:
    """Whether `eqn` reads or writes the same row of a table in all lanes."""
    if eqn.primitive not in (take_p, put_p):
        return False
    return avals_of(eqn.invars)[1].shape == (1,) * Access.of(eqn).batch


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Evaluates graphs on `Laid` values, with an axis of `width` entries last."""

    # With too few lanes to fill a vector, this is `None`, and only products are written out.
    width: int | None
    # The number of lanes that the primal variables have, and that their derivatives may have.
    lanes: int
    all_lanes: int
    costs: LayoutCosts

    def axis(self, shape: Sequence[int], besides: int | None = None) -> int | None:
        return next((i for i, n in enumerate(shape) if n == self.width and i != besides), None)

    def prefer(self, shape: Sequence[int]) -> Order:
        """Returns the order for an array. A large one, such as a table, keeps the jaxpr's."""
        is_small = math.prod(shape) <= self.all_lanes * self.costs.most_entries
        return _last(self.axis(shape) if is_small else None, len(shape))

    def evaluate(self, graph: Graph, args: Sequence[Laid]) -> list[Laid]:
        return layouts.evaluate(graph, args, self._rule)

    def _rule(self, eqn: Eqn, args: list[Laid]) -> list[Laid] | None:
        if eqn.primitive is residual_marker_p:
            order = tuple(axis - 1 for axis in args[1].order[1:])
            return [Laid(mark_residual(args[0].to(order), args[1].array, args[2].to()), order)]
        if not all(map(_is_plain, avals_of([*eqn.invars, *eqn.outvars]))):
            return None
        outs = self._written_out(eqn, args) or self._row(eqn, args) or self._call(eqn, args)
        return outs or layouts.apply(eqn, args, self.prefer)

    def is_matrix_product(self, eqn: Eqn) -> bool:
        """Whether `eqn` multiplies two matrices that are written out even for a lone lane.

        XLA has inline code of its own for a product with a vector.
        """
        if not (ops.is_product(eqn) and all(map(_is_plain, avals_of(eqn.invars)))):
            return False
        are_matrices = all(side.free and side.summed for side in product_axes(eqn))
        return are_matrices and multiplications(eqn) <= self.lanes * self.costs.most_lone_products

    def _written_out(self, eqn: Eqn, args: list[Laid]) -> list[Laid] | None:
        """Writes out a small product, reduction or factorisation."""
        if (rows := small_matrices.rows(eqn)) and rows <= self.costs.most_rows:
            batch = args[0].shape[:-2]
            if self.axis(batch) is not None:
                return small_matrices.evaluate(eqn, args, self.prefer(batch))
        if (terms := written_out.terms(eqn)) is None:
            return None
        shape, few = avals_of(eqn.outvars)[0].shape, terms <= self.costs.most_terms
        if self.axis(shape) is not None:
            # A library multiplies by a shared matrix well, but is called for each lane's own
            # matrix.
            are_own = len(args) == 2 and all(self.axis(x.shape) is not None for x in args)
            wanted = few or are_own
        else:
            summed = permuted(args[0].shape, product_axes(eqn)[0].summed) if len(args) == 2 else ()
            # The cotangent of a shared matrix sums over the lanes. A library would need transposes
            # to sum over another axis as well.
            if (pair := self.axis(summed)) is not None and terms > summed[pair]:
                return self.evaluate(Graph(in_two_sums(eqn, pair)), args)
            wanted = few and self.is_matrix_product(eqn)
        return [written_out.evaluate(eqn, args, self.prefer(shape), not few)] if wanted else None

    def _row(self, eqn: Eqn, args: list[Laid]) -> list[Laid] | None:
        """Reads or writes a row of a table that has its lane axis last."""
        if not _is_shared_row(eqn):
            return None
        (table, index, third), access = args, Access.of(eqn)
        moved = table.order[-1]
        if moved == access.batch or table.order != _last(moved, len(table.order)):
            return None
        # The rows have no axis in place of the table's axis of rows, unless they have a width.
        gone = access.width is None
        order = _last(moved - (gone and moved > access.batch), len(table.order) - gone)
        batch = access.batch - (moved < access.batch)
        at, how = index.to().reshape((1,) * batch), {"batch": batch, "width": access.width}
        if access.mode is None:
            return [Laid(take(table.array, at, third.to(), **how), order)]
        return [Laid(put(table.array, at, third.to(order), access.mode, **how), table.order)]

    def _stored(self, values: Sequence[Laid], avals: Sequence[Aval]) -> list[Array]:
        """Returns the arrays of `values` in their preferred orders, with the dtypes of `avals`."""
        orders = [self.prefer(aval.shape) for aval in avals]
        return list(map(_jax.conform, map(Laid.to, values, orders), map(_type, avals, orders)))

    def _named(self, arrays: Sequence[Array], avals: Sequence[Aval]) -> list[Laid]:
        """Undoes `_stored`."""
        return [Laid(x, self.prefer(aval.shape)) for x, aval in zip(arrays, avals)]

    def _call(self, eqn: Eqn, args: list[Laid]) -> list[Laid] | None:
        """Evaluates control flow or a call, with the same layout inside."""
        # No derivative follows, so a call with custom rules is the plain function that it computes.
        if ops.is_linear_solve(eqn):
            return self.evaluate(solving(eqn), args)
        if ops.has_own_derivative(eqn) or ops.is_custom_vmap(eqn):
            return self.evaluate(Graph(ops.callee(eqn)), args)
        inner = [aval for jaxpr in ops.inner_jaxprs(eqn) for aval in avals_of(jaxpr.outvars)]
        if not (inner and all(map(_is_plain, inner))) or ops.uses_refs([eqn]):
            return None
        types = avals_of(eqn.outvars)

        def run(graph: Graph, *arrays: Array) -> list[Array]:
            given = args[len(args) - len(arrays) :]
            laid = [Laid(array, x.order) for array, x in zip(arrays, given)]
            return self._stored(self.evaluate(graph, laid), types)

        arrays = [x.array for x in args]
        if ops.is_cond(eqn) and not written_by(eqn):
            return self._named(rebuild_cond(eqn, arrays, run), types)
        if ops.is_checkpoint(eqn):
            body = lambda *xs: run(Graph(ops.callee(eqn)), *xs)
            return self._named(ops.checkpoint_like(eqn, arrays)(body)(*arrays), types)
        return self._scan(eqn, args) if ops.is_scan(eqn) else None

    def _scan(self, eqn: Eqn, args: list[Laid]) -> list[Laid]:
        graph, (num_consts, num_carry) = Graph(ops.callee(eqn)), ops.scan_layout(eqn)
        consts, given = args[:num_consts], graph.in_avals[num_consts:]
        stacked = lambda aval: (0, *(axis + 1 for axis in self.prefer(aval.shape)))

        def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            outs = self.evaluate(graph, consts + self._named(carry + xs, given))
            arrays = self._stored(outs, graph.out_avals)
            return arrays[:num_carry], arrays[num_carry:]

        init = self._stored(args[num_consts:], given[:num_carry])
        xs = [x.to(stacked(a)) for x, a in list(zip(args[num_consts:], given))[num_carry:]]
        carry, ys = ops.scan_like(eqn)(step, init, xs)
        rows = graph.out_avals[num_carry:]
        return self._named(carry, given) + [Laid(y, stacked(aval)) for y, aval in zip(ys, rows)]


def _type(aval: Aval, order: Order) -> Aval:
    return _jax.reshaped(aval, permuted(aval.shape, order), permuted(_jax.spec(aval), order))


def _variables(program: Program, layout: _Layout) -> list[LoopVar]:
    """Returns the variables of `program`, each with the order in which it is to be stored."""
    users, tables = program.step.users(), {*chained(program), *tables_read(program.step)}

    def lane_axis(i: int, variable: LoopVar) -> int | None:
        shape, uses = program.avals[i].shape, users.get(program.step.invars[i], [])
        if variable.role in (Role.TAPE, Role.PREFIX):
            accesses = [eqn for eqn in uses if eqn.primitive is not residual_marker_p]
            rows = Access.of(accesses[0]).batch if accesses and _is_shared_row(accesses[0]) else 0
            axis = layout.axis(shape, rows) if all(map(_is_shared_row, accesses)) else None
        else:
            stays = i in tables or i in program.counters or not shape
            axis = None if stays else layout.prefer(shape)[-1]
        # Groups of lanes are cut from a variable, and rely on the order of all its other axes.
        may_be_cut = program.variables[program.go].lanes and variable.role is not Role.PREFIX
        return None if may_be_cut and axis not in variable.lanes else axis

    def moved(i: int, variable: LoopVar) -> LoopVar:
        order = _last(lane_axis(i, variable), len(program.avals[i].shape))
        lanes = tuple(axis if axis is None else order.index(axis) for axis in variable.lanes)
        return dataclasses.replace(variable, order=order, lanes=lanes)

    return [moved(i, variable) for i, variable in enumerate(program.variables)]


def with_lanes_last(program: Variant) -> tuple[Variant, list[Array]]:
    """Changes the layout of a program whose step is small, and writes out its small products.

    The pass appends no constants, so the list that it returns is empty.
    """
    # The check of an inverse measures each lane along the leading axes of the variables.
    suits = program.is_small and not program.origin.budget.inverse
    if not (suits and all(map(_is_plain, program.avals))):
        return program, []
    # A replay has to repeat the first pass's arithmetic, so the layout depends only on the lanes
    # that both passes have.
    costs, sizes = program.origin.model.layout, cast(tuple[int, ...], program.primal_lanes)
    width = max(sizes, default=1)
    layout = _Layout(
        width if width >= costs.fewest_lanes else None, math.prod(sizes), program.num_lanes, costs
    )
    has_product = lambda eqn: anywhere_in(eqn, layout.is_matrix_product)
    if layout.width is None and not any(map(has_product, program.step.eqns)):
        return program, []
    variables = _variables(program, layout)

    def step(values: list[Array]) -> list[Array]:
        outs = layout.evaluate(program.step, [Laid(x, v.order) for x, v in zip(values, variables)])
        return program.merge(
            values, [x.to(variables[i].order) for i, x in zip(program.moving, outs)]
        )

    avals = [_type(aval, variable.order) for aval, variable in zip(program.avals, variables)]
    return program.rewrite(step, variables, avals), []


def _order(program: Program, i: int, x: Array) -> Order:
    """Returns the stored order of `x`, which is variable `i` or a stack of its checkpoints."""
    order = program.variables[i].order
    leading = jnp.ndim(x) - len(order)
    return (*range(leading), *(axis + leading for axis in order))


def stored(program: Program, i: int, x: Array) -> Array:
    """Converts a value of variable `i`, or a stack of those, to the layout of `program`."""
    return Laid.plain(x).to(_order(program, i, x))


def as_given(program: Program, i: int, x: Array) -> Array:
    """Undoes `stored`."""
    return Laid(x, _order(program, i, x)).to()
