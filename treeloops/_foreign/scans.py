"""Runs a `scan` equation on the loop of treeloops, and stops it early where that is proved safe.

A scan that stops after K of its N steps still owes the results of the N - K skipped steps, which
are its *tail*. Mostly a skipped step only counts, and copies the carry into `ys`. The tail then has
a closed form. Any other tail, such as one that splits a random key, runs as a second loop, whose
body is the skipped step alone.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._analysis.opaque import is_opaque
from .._analysis.step_time import seconds
from .._frontend.counted import Counted
from .._frontend.loop import LoopResult, Settings
from .._ir.rows import select, take
from .._jax import Array, Constant, Eqn, Flag, Index, Size, avals_of, ops
from .._jax.graph import Graph, anywhere_in
from .._jax.terms import Number
from .._memory.cost_model import cost_model
from .._memory.sizes import num_bytes
from .options import Options, as_arrays
from .skipping import Body, Skipping, find_skipping, is_harmless

# The final carry, and the stacked outputs.
_Results = tuple[list[Array], list[Array]]


@dataclasses.dataclass(frozen=True)
class _Scan:
    """A scan's body, its operands apart from the carry, and how to run it."""

    body: Body
    consts: list[Constant]
    xs: list[Array]
    settings: Settings
    length: Size

    def row(self, step: Index) -> Index:
        """Maps the number of a step to its row of `xs` and `ys`, and a row to its step."""
        return self.length - 1 - step if self.settings.reverse else step

    def step(self, graph: Graph, carry: Sequence[Array], row: Index) -> _Results:
        """Takes the step at `row`, with `graph` as the body."""
        outs = graph(*self.consts, *carry, *(take(x, row) for x in self.xs))
        outs = list(map(_jax.conform, as_arrays(outs), self.body.graph.out_avals))
        return outs[: len(carry)], outs[len(carry) :]


def _increments(body: Body, proof: Skipping) -> dict[int, Number]:
    """Maps the position of each integer of the carry that a skipped step adds to, to the amount."""
    steps = map(proof.skipped.increment, body.carry, proof.skipped.outvars)
    return {i: step for i, step in enumerate(steps) if step is not None and step.dtype.kind in "iu"}


def _may_differ_under_vmap(eqn: Eqn) -> bool:
    is_ordinary = ops.is_public(eqn) or ops.moves_entries(eqn)
    return not is_ordinary or ops.draws_for_the_batch(eqn)


def _has_closed_form(body: Body, proof: Skipping) -> bool:
    """Whether the tail needs no loop, and computing all its rows at once needs little memory."""
    skipped = proof.skipped
    if len(proof.settled | _increments(body, proof).keys()) < body.num_carry:
        return False
    eqns = skipped.needed(skipped.outvars, effects=True)[0]
    # A user's derivative rule has to see the cotangent of each step, and not their sum.
    if not is_harmless(eqns) or any(map(is_opaque, eqns)):
        return False
    ys = skipped.outvars[body.num_carry :]
    moving = (var for var, new in zip(body.carry, skipped.outvars) if new is not var)
    by_row = skipped.dependents([*moving, *body.rows]) & skipped.needed(ys)[1]
    room = num_bytes(avals_of([*body.rows, *ys])) + cost_model().skipping.spare_row_bytes
    mapped = (skipped.producer[var] for var in by_row if var in skipped.producer)
    fits = all(num_bytes(avals_of([var])) <= room for var in by_row)
    return fits and not any(anywhere_in(eqn, _may_differ_under_vmap) for eqn in mapped)


def _is_worthwhile(body: Body, proof: Skipping) -> bool:
    """Whether a skipped step saves enough time to pay for a second loop."""
    model = cost_model()
    cost = lambda graph: seconds(graph.needed(graph.outvars, effects=True)[0], model)
    return cost(proof.skipped) <= model.skipping.most_skipped_share * cost(body.graph)


def _detached_unless(used: Flag, x: Constant) -> Constant:
    """Returns `x`, without its derivative where it is not `used`. That derivative may be NaN."""
    is_plain = _jax.is_traced(x) and not _jax.is_ref(x) and _jax.is_inexact(x)
    return select(used, x, lax.stop_gradient(x)) if is_plain else x


def _closed_tail(scan: _Scan, proof: Skipping, head: LoopResult) -> _Results:
    """Returns the carry after the tail and the tail's outputs, without a loop."""
    skipped, increments = proof.skipped, _increments(scan.body, proof)
    num_skipped = scan.length - head.num_steps
    detached = functools.partial(_detached_unless, num_skipped > 0)
    consts, start = list(map(detached, scan.consts)), list(map(detached, head.carry))

    def compute(outs: Sequence[_jax.Atom], carry: Sequence[Array], x: Sequence[Array]) -> list:
        return as_arrays(skipped.compute(dict(zip(skipped.invars, [*consts, *carry, *x])), outs))

    first_x = [detached(take(x, scan.row(head.num_steps))) for x in scan.xs]
    after_one = compute(skipped.outvars[: len(start)], start, first_x)

    def after(count: Index, carry: Sequence[Array]) -> list[Array]:
        """Returns `carry` after `count` skipped steps."""
        new = list(carry)
        for i, (var, out) in enumerate(zip(scan.body.carry, skipped.outvars)):
            if i in increments:
                new[i] = carry[i] + count.astype(increments[i].dtype) * increments[i]
            elif out is not var:
                new[i] = select(count > 0, after_one[i], carry[i])
        return new

    def outputs(count: Index, x: Sequence[Array]) -> list[Array]:
        # The result for a step before the tail is discarded, and must have a finite derivative. So
        # such a step repeats the first step of the tail.
        x = [select(count >= 0, own, lax.stop_gradient(first)) for own, first in zip(x, first_x)]
        return compute(skipped.outvars[len(start) :], after(jnp.maximum(count, 0), start), x)

    counts = scan.row(jnp.arange(scan.length, dtype=jnp.int32)) - head.num_steps
    return after(num_skipped, head.carry), jax.vmap(outputs)(counts, scan.xs)


def _looped_tail(scan: _Scan, proof: Skipping, head: LoopResult, options: Options) -> _Results:
    """Returns the carry after the tail and the tail's outputs, from a loop of skipped steps."""

    def step(state: Counted, _: Index) -> tuple[Counted, list[Array]]:
        carry, y = scan.step(proof.skipped, state.carry, scan.row(state.count))
        return Counted(state.count + 1, carry), y

    note = "This loop takes the scan's skipped steps, which still change something."
    settings = dataclasses.replace(scan.settings, reverse=False, rewritten=note)
    init = Counted(head.num_steps, head.carry)
    tail = options.run(lambda state: state.count < scan.length, step, init, settings)
    counts = scan.row(jnp.arange(scan.length, dtype=jnp.int32)) - head.num_steps
    return tail.carry.carry, [take(y, counts) for y in tail.ys]


def _run_until_skipped(
    scan: _Scan, proof: Skipping, init: list[Array], options: Options
) -> list[Array]:
    note = "The scan stops at its first skipped step, since all later ones are skipped."
    head = options.run(
        lambda carry: ~proof.has_stopped(scan.consts, carry, scan.length),
        functools.partial(scan.step, proof.working),
        init,
        dataclasses.replace(scan.settings, rewritten=note),
    )
    if _has_closed_form(scan.body, proof):
        carry, ys = _closed_tail(scan, proof, head)
    else:
        carry, ys = _looped_tail(scan, proof, head, options)
    worked = scan.row(jnp.arange(scan.length, dtype=jnp.int32)) < head.num_steps
    return [*carry, *map(functools.partial(select, worked), head.ys, ys)]


def run_scan(eqn: Eqn, args: list[Constant], place: str, options: Options) -> list[Array]:
    """Returns the results of the `scan` equation `eqn`, which is at `place` in the source."""
    body, given = Body(Graph(ops.callee(eqn)), *ops.scan_layout(eqn)), ops.scan_like(eqn).keywords
    consts, arrays = args[: body.num_consts], as_arrays(args[body.num_consts :])
    init, xs, length = arrays[: body.num_carry], arrays[body.num_carry :], given["length"]
    is_known = isinstance(length, int) and length > 0
    settings = Settings(
        "lax.scan",
        length,
        reverse=given["reverse"],
        collects=True,
        unroll=min(given["unroll"] or length, length) if is_known else 1,
        place=place,
        rewritten="The scan runs on treeloops. No flag was found that stops it for good.",
    )
    scan = _Scan(body, consts, xs, settings, length)
    for proof in find_skipping(body) if is_known else ():
        if _has_closed_form(body, proof) or _is_worthwhile(body, proof):
            return _run_until_skipped(scan, proof, init, options)
    result = options.run(None, functools.partial(scan.step, body.graph), init, settings)
    return [*result.carry, *result.ys]
