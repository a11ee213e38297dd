"""Finding the matrix products that a step only adds to a weight's cotangent.

Adding such a product reads and writes the whole cotangent, which for a small batch costs more than
the arithmetic. If nothing reads the sum before the loop ends, the operands of several steps can
wait in a queue, and then be multiplied in one product. The input here is a backward pass, whose
cotangents are its *backward variables*. The output is one `Term` for each product that can wait.
`_engine/queue.py` does the queueing.
"""

import collections
import math
from typing import NamedTuple

import jax.numpy as jnp

from .. import _jax
from .._ir.program import Program
from .._jax import Atom, Eqn, avals_of, ops
from .._jax.graph import Graph, is_in, vars_in
from .._jax.products import product_axes, source_axes
from .._memory.sizes import num_bytes

# The search gives up on a product inside more nested selects than this. Each `vmap` adds one
# select, which keeps the old sum in the lanes (batch elements) that have finished.
_MOST_SELECTIONS = 4


class Mask(NamedTuple):
    """A condition under `vmap`: a term counts only in the lanes where `flags == value`."""

    flags: Atom
    value: bool
    # The axis of `flags` for each batch axis of the product. `flags` is constant along its other
    # axes.
    axes: tuple[int, ...]


class Term(NamedTuple):
    """A matrix product that each step adds to a backward variable."""

    # The position of the backward variable.
    variable: int
    product: Eqn
    # The reshapes, transposes and negations that the product goes through before it is added, in
    # order.
    views: tuple[Eqn, ...]
    # The conditions that must all hold for the product to be added.
    masks: tuple[Mask, ...]

    @property
    def operand_bytes(self) -> int:
        return num_bytes(avals_of(self.product.invars))

    @property
    def rows(self) -> int:
        """The number of outer products that the product sums at each step."""
        shape = _jax.aval_of(self.product.invars[0]).shape
        return math.prod(shape[axis] for axis in product_axes(self.product)[0].summed)


def _varying_axes(graph: Graph, atom: Atom) -> set[int]:
    """Returns the axes along which the entries of `atom` may differ, looking through broadcasts."""
    eqn = graph.producer[atom] if is_in(atom, graph.producer) else None
    if eqn is None or not ops.is_broadcast(eqn):
        return {axis for axis, size in enumerate(_jax.aval_of(atom).shape) if size != 1}
    inner = _varying_axes(graph, eqn.invars[0])
    return {axis for axis, source in source_axes(eqn).items() if source in inner}


def _chooses_entries(eqn: Eqn) -> bool:
    """Whether `eqn` selects between two arrays, with one boolean flag for each entry."""
    if not ops.is_select(eqn):
        return False
    flags, *cases = avals_of(eqn.invars)
    return flags.dtype == jnp.bool_ and len(cases) == 2 and flags.shape == cases[0].shape


class _Accumulation:
    """Splits the new value of backward variable `i` into its old value and the terms added to it.

    `terms` is empty unless the new value holds the old value exactly once, and the step has no
    other use for the old value. Otherwise, putting off an addition would change a result. `uses`
    counts how often the step reads each value.
    """

    def __init__(self, program: Program, i: int, uses: collections.Counter) -> None:
        self.graph, self.i, self.uses = program.step, i, uses
        self.old_value = program.step.invars[i]
        self.terms: list[Term] = []
        # The number of uses of the old value that the search has met.
        self.reads = 0
        if self._visit(program.outs[i], ()) != 1 or self.reads != uses[self.old_value]:
            self.terms = []

    def _exclusive_producer(self, atom: Atom) -> Eqn | None:
        """Returns the equation that computes `atom`, provided that `atom` has only one use."""
        producer = self.graph.producer
        return producer[atom] if is_in(atom, producer) and self.uses[atom] == 1 else None

    def _visit(self, total: Atom, selections: tuple[tuple[Atom, bool], ...]) -> float:
        """Collects the terms of the sum `total`, and returns how many times it holds the old value.

        The result is NaN if that number depends on the data. `selections` has a pair for each
        select that `total` is a case of: the select's flags, and the value at which they choose
        `total`.
        """
        multiple, pending, shape = 0.0, [total], _jax.aval_of(total).shape
        # Each round replaces a value by the operands of its producer, which come earlier in the
        # step, or drops the value. So the loop ends.
        while pending:
            atom = pending.pop()
            eqn = self._exclusive_producer(atom)
            if atom is self.old_value:
                self.reads, multiple = self.reads + 1, multiple + 1
            elif eqn is None:
                continue
            elif ops.is_sum(eqn) and all(x.shape == shape for x in avals_of(eqn.invars)):
                pending += eqn.invars
            elif _chooses_entries(eqn) and len(selections) < _MOST_SELECTIONS:
                flags, *cases = eqn.invars
                a, b = (self._visit(cases[v], (*selections, (flags, v))) for v in (False, True))
                multiple += a if a == b else math.nan
            else:
                self._add_term(eqn, selections)
        return multiple

    def _add_term(self, eqn: Eqn | None, selections: tuple[tuple[Atom, bool], ...]) -> None:
        """Records a term if `eqn` is a product, or rearranges one, that can wait in a queue."""
        views: list[Eqn] = []
        while eqn is not None and ops.rearranges(eqn):
            views.insert(0, eqn)
            eqn = self._exclusive_producer(eqn.invars[0])
        if eqn is None or not ops.is_product(eqn):
            return
        # A mask has to be moved onto the product's operands, and its axes are followed only through
        # transposes.
        if selections and not all(map(ops.is_transpose, views)):
            return
        masks = []
        for flags, value in selections:
            # `order` gives the axis of the product that each axis of `flags` corresponds to.
            order = list(range(len(_jax.aval_of(flags).shape)))
            for view in views:
                order = [order[axis] for axis in source_axes(view).values()]
            axes = tuple(map(order.index, range(len(product_axes(eqn)[0].batch))))
            # Only flags that vary along batch axes alone can be applied to the operands.
            if not _varying_axes(self.graph, flags) <= set(axes):
                return
            masks.append(Mask(flags, value, axes))
        self.terms.append(Term(self.i, eqn, tuple(views), tuple(masks)))


def is_ordinary(product: Eqn) -> bool:
    """Whether `product` is on one device, has a known size, and has a dtype fit for long sums."""
    avals = avals_of([*product.invars, *product.outvars])
    return all(
        jnp.issubdtype(aval.dtype, jnp.inexact)
        and aval.dtype.itemsize >= 4
        and all(isinstance(size, int) and size > 0 for size in aval.shape)
        and not (any(_jax.spec(aval)) or _jax.varying(aval))
        for aval in avals
    )


def weight_terms(program: Program) -> list[Term]:
    """Returns each product that the step adds to a backward variable which nothing else reads.

    There are none if the devices of a `shard_map` may take different numbers of steps.
    """
    graph = program.step
    if _jax.varying(program.avals[program.go]):
        return []
    reads = [atom for eqn in graph.eqns for atom in eqn.invars]
    uses = collections.Counter(vars_in([*reads, *graph.outvars]))
    terms = (term for i in program.backward for term in _Accumulation(program, i, uses).terms)
    return [term for term in terms if is_ordinary(term.product)]
