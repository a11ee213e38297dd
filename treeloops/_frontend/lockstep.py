"""Keeps devices, or the lanes of a named `vmap`, in step where a loop makes them communicate.

A collective such as `psum` needs every participant, or *member*. If members could leave the loop at
different steps, the others would wait for ever. So the loop runs in *lockstep*: all members take
steps until the last one is done. A finished member goes on running the body, and keeps its state
whatever the body returns.

`Lockstep.of` decides whether a traced loop needs this, and `build.py` uses the other methods to
compose the step.
"""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from .._analysis.collectives import (
    anywhere,
    collective_axes,
    communicated,
    replicated_axes,
    risky_axes,
)
from .._batching.masking import masking
from .._batching.rule_collectives import rule_axes
from .._ir.rows import select
from .._jax import Array, Flag, Index, ops
from .._jax.graph import Env, Graph, Rule
from .carry import TracedLoop


class Member(NamedTuple):
    """One member's own counters. The program's counters describe all members together."""

    # Whether this member has not yet finished, and how many steps it has really taken.
    active: Flag
    steps: Index


@dataclasses.dataclass(frozen=True)
class Lockstep:
    """How the members of a loop communicate."""

    # The named axes along which members have to keep in step.
    axes: tuple[Hashable, ...]
    # Whether the body itself has a collective. If not, the collective is in the condition or in the
    # gradient.
    communicates: bool
    # The axes over which a custom derivative rule in the body communicates.
    rule_axes: frozenset

    @staticmethod
    def of(loop: TracedLoop, closure: Env) -> "Lockstep | None":
        """Returns the lockstep that `loop` needs, or `None` if its members can stop independently.

        `closure` holds the values in the body that are the same at every step.
        """
        if loop.cond is None:
            # A scan takes the same number of steps in every member.
            return None
        risky = lambda axes: risky_axes(axes, loop.axes)
        in_body, in_rules = risky(collective_axes(loop.body.eqns)), set()
        if ops.axes_in_scope():
            in_rules = risky(set().union(*map(rule_axes, loop.body.eqns)))
        others = risky(collective_axes(loop.cond.eqns))
        # The gradient of a value that devices share is summed over them, by a collective at each
        # step.
        others |= replicated_axes(loop.body, closure, loop.axes)
        axes = tuple(sorted(in_body | in_rules | others, key=str))
        return Lockstep(axes, bool(in_body), frozenset(in_rules)) if axes else None

    def feed(
        self, member: Member, carry: list[Array], start: Mapping[int, Array]
    ) -> tuple[Index, list[Array]]:
        """Returns the step index and the carry that the body gets in this member.

        An active member gets its own. If the body communicates, a finished member gets its last
        index and its final carry, which is what the others expect to receive. Otherwise it repeats
        its first step, which is known to be safe. `start` maps the position of each carry array
        that changes to its first value.
        """
        active, count = member
        if self.communicates:
            return jnp.where(active, count, jnp.maximum(count - 1, 0)), carry
        index = jnp.where(active, count, 0)
        return index, [
            select(active, x, lax.stop_gradient(start[i])) if i in start else x
            for i, x in enumerate(carry)
        ]

    def rule(self, body: Graph, member: Member) -> Rule:
        """Returns a rule for evaluating `body` that cuts derivatives in a finished member.

        The values that the member sends to the others keep their derivatives.
        """
        spared = communicated(body, self.axes)
        return masking(body, member.active, spared=spared, axes=self.rule_axes)

    def going(self, member: Member) -> Flag:
        """Whether any member is still active."""
        return anywhere(member.active, self.axes)
