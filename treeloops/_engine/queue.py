"""Deferring the products that make a weight's cotangent, to multiply several steps' at once.

Each backward step adds a product such as `x.T @ g` to the cotangent of a weight, which reads and
writes the whole weight. Such a product is a *term*. If nothing else reads the cotangent, the term's
operands can wait in a *queue*, and one larger product then serves several steps.

`Queue.of` chooses the terms of a program to defer. The backward pass evaluates each step with zeros
in place of those products, and hands their operands to `Queue.push`.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._analysis.weight_products import Mask, Term, weight_terms
from .._ir.program import Program
from .._jax import Array, Atom, Index, avals_of
from .._jax.graph import Env
from .._jax.products import merge_axes, product_axes, product_like
from .._memory.sizes import num_bytes
from .store import Store


@dataclasses.dataclass(frozen=True)
class Queue:
    """The terms that a backward pass defers, and for how many steps.

    Step `k` leaves its operands in slot `k % steps`, and the step with slot 0 multiplies them all.
    A backward pass ends at step 0, so nothing is left over. Only its first round can be short, and
    then the other slots are still zero.
    """

    terms: tuple[Term, ...]
    steps: int

    @staticmethod
    def of(program: Program, room: int) -> "Queue":
        """Returns a queue that saves time and fits in `room` bytes. The queue may have no terms."""
        model = program.origin.model

        def gain(term: Term) -> float:
            """Returns how many times as large the weight is as the operands of one step."""
            return num_bytes(avals_of(term.product.outvars)) / term.operand_bytes

        large = lambda term: (
            num_bytes(avals_of(term.product.outvars)) >= model.queue.least_weight_bytes
        )
        terms = [
            x for x in weight_terms(program) if large(x) and gain(x) >= model.queue.least_ratio
        ]
        terms.sort(key=gain, reverse=True)
        # Each round tries the terms that are left, and drops the one that gains least if they
        # cannot wait for enough steps. The list shrinks, so this loop ends.
        while terms:
            steps = min(
                model.queue.most_steps,
                max(model.queue.fewest_steps, model.queue.rows // min(term.rows for term in terms)),
                room // sum(term.operand_bytes for term in terms),
            )
            if isinstance(program.max_steps, int) and steps > 0 < program.max_steps:
                # Keep the number of rounds, but even out their lengths, so that the fewest slots
                # are multiplied while empty.
                steps = -(-program.max_steps // -(-program.max_steps // steps))
            enough = all(steps * term.rows >= model.queue.fewest_rows for term in terms)
            if enough and steps >= model.queue.fewest_steps:
                return Queue(tuple(terms), steps)
            terms.pop()
        return Queue((), 1)

    @property
    def size(self) -> int:
        """The bytes that the queue takes."""
        return self.steps * sum(term.operand_bytes for term in self.terms)

    @property
    def reads(self) -> list[Atom]:
        """The values of a step that `push` takes: each term's operands, and then its masks."""
        return [x for t in self.terms for x in (*t.product.invars, *(m.flags for m in t.masks))]

    def allocate(self) -> Store:
        """Returns an empty queue, with two stacks of zeros for each term."""
        blanks = lambda term: list(map(_jax.zeros, avals_of(term.product.invars)))
        rows = [x for term in self.terms for x in _as_rows(term, blanks(term))]
        return Store.allocate(_jax.types_of(rows), self.steps)

    def blanks(self) -> Env:
        """Returns the zeros that stand for the deferred products in a step.

        XLA drops the addition of a zero, so the step no longer touches the weight's cotangent.
        """
        products = [term.product.outvars[0] for term in self.terms]
        return {var: _jax.zeros(_jax.aval_of(var)) for var in products}

    def push(
        self, store: Store, k: Index, reads: Sequence[Array], ys: dict[int, Array]
    ) -> tuple[Store, dict[int, Array]]:
        """Queues the operands of step `k`, and multiplies the whole queue if the step has slot 0.

        `reads` are the step's values of `self.reads`, and `ys` are the backward variables after the
        step, by index. Returns the new store and the new `ys`.
        """
        if not self.terms:
            return store, ys
        values, row = iter(reads), []
        for term in self.terms:
            operands = [jnp.asarray(next(values)) for _ in term.product.invars]
            operands = _as_rows(
                term, list(map(_jax.conform, operands, avals_of(term.product.invars)))
            )
            for mask, flags in zip(term.masks, values):
                operands = [_masked(x, mask, jnp.asarray(flags)) for x in operands]
            row += operands
        slot = lax.rem(k, np.int32(self.steps))
        store = store.write(slot, row)

        def flush(carry: tuple[Array, dict[int, Array]]) -> tuple[Array, dict[int, Array]]:
            # The barrier ties the stacks to the carry. Otherwise XLA would hoist the products out
            # of the loop, and so take them at every step.
            _, stacks = lax.optimization_barrier((carry[0], store.stacks))
            sums = dict(carry[1])
            for term, lhs, rhs in zip(self.terms, stacks[::2], stacks[1::2]):
                sums[term.variable] += _total(term, lhs, rhs)
            return ~carry[0], sums

        # The loop has at most one round. Unlike a conditional, it is sure to work in place.
        sums = {term.variable: ys[term.variable] for term in self.terms}
        return store, ys | lax.while_loop(lambda carry: carry[0], flush, (slot == 0, sums))[1]


def _as_rows(term: Term, operands: Sequence[Array]) -> list[Array]:
    """Reshapes each operand to `(rows, *batch, entries)`, where the product sums over `rows`.

    The rows of several steps can then follow one another in one product.
    """
    pairs = zip(operands, product_axes(term.product))
    return [merge_axes(x, axes.summed, *([i] for i in axes.batch), axes.free) for x, axes in pairs]


def _masked(rows: Array, mask: Mask, flags: Array) -> Array:
    """Zeroes the lanes of `rows` in which the term does not count, given the mask's `flags`."""
    is_counted = jnp.moveaxis(flags == mask.value, mask.axes, range(len(mask.axes)))
    # The flags are constant along their other axes, so the first entry of each serves.
    is_counted = is_counted[(..., *[0] * (is_counted.ndim - len(mask.axes)))]
    return jnp.where(is_counted[None, ..., None], rows, 0)


def _total(term: Term, lhs: Array, rhs: Array) -> Array:
    """Returns the sum of `term` over all the steps in the stacks `lhs` and `rhs`.

    Each stack is `(steps, rows, *batch, entries)`. The result has the shape of the weight.
    """
    batch = lhs.ndim - 3
    lhs, rhs = (
        merge_axes(x, *([2 + i] for i in range(batch)), [0, 1], [2 + batch]) for x in (lhs, rhs)
    )
    total = product_like(term.product, lhs, rhs, (batch, batch), batch)
    total = total.reshape(_jax.aval_of(term.product.outvars[0]).shape)
    for view in term.views:
        (total,) = _jax.rebind(view, [total])
    return total
