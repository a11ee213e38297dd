"""The description of a *loop variable*: one array that a program's step reads, and may replace.

A *program* is a traced loop, or a derivative or a batch of one. Its variables are the leaves of the
user's carry, closed-over arrays, counters, derivatives, and whatever passes add. A `LoopVar` holds
no value. It records what passes know about the variable, which the step's jaxpr does not show.

A *table* is a large array that a step reads or writes a few rows at a time. A *residual* is a value
of a step that the step's derivative needs. A *lane* is one element of a `vmap`'s batch.
"""

import dataclasses
import enum

from .._jax.source import Site


class Kind(enum.Enum):
    """How a variable changes from step to step."""

    # The step may replace the variable by any value.
    STATE = enum.auto()
    # The variable never changes. The cotangent of a constant has this kind too: it changes, but
    # only by accumulating.
    CONST = enum.auto()
    # The variable is a table whose rows never change once they can be read. Its final value can
    # stand in for every earlier value, so it is never checkpointed.
    APPEND_ONLY = enum.auto()


class Flow(enum.Enum):
    """The part that a variable plays in a derivative.

    The step is linear in its tangents and cotangents.
    """

    PRIMAL = enum.auto()
    TANGENT = enum.auto()
    # Only cotangents run backward, from the last step to the first.
    COTANGENT = enum.auto()


class Role(enum.Enum):
    """The special purpose of a variable, by which a pass or the engine finds that variable."""

    # Every program has these three counters: whether to take another step, the number taken,
    # and the most to take. Under `vmap` they have one entry for each lane.
    GO = enum.auto()
    COUNT = enum.auto()
    LIMIT = enum.auto()
    # The length of a Buffer whose data are append-only.
    LENGTH = enum.auto()
    # A stack with a residual for every step, or a derivative of such a stack.
    TAPE = enum.auto()
    # A part of the taped prefix: either a stack with a residual for each of the first few steps, or
    # the number of steps for which those stacks are filled.
    PREFIX = enum.auto()
    # The value before a step, as the user's inverse computes it, of the leaf that has the same
    # `source`. See `adjoints/_inverse_step.py`.
    EARLIER = enum.auto()
    # The rows of an access log, which records a table's reads or writes. See
    # `_in_place/access_log.py`.
    LOG = enum.auto()
    # Whether a log of reads ran out of rows. See `_in_place/read_log.py`.
    LOG_FULL = enum.auto()


@dataclasses.dataclass(frozen=True)
class Source:
    """The leaf of the user's carry that a variable holds."""

    # The leaf's position among the arrays of the carry.
    position: int
    # The leaf's name in messages, such as `carry.x`.
    path: str
    # Whether the leaf is part of a Buffer's data.
    in_buffer: bool
    # The leaf's number of dimensions, before any `vmap`.
    ndim: int
    # If the leaf changes and is not append-only: the operation at fault, and its place in the
    # user's code. `explain` prints both, to say why checkpoints copy the leaf.
    rewritten_by: str | None = None
    site: Site | None = None


@dataclasses.dataclass(frozen=True)
class LoopVar:
    """Everything that passes know about one loop variable, apart from its type."""

    kind: Kind
    flow: Flow = Flow.PRIMAL
    role: Role | None = None
    source: Source | None = None
    # The `position` of the leaf of which this variable is a tangent or a cotangent, if any.
    derived_from: int | None = None
    # Whether the variable is a table that an outer loop changes. One copy of the table in this loop
    # would then be a copy at every step of the outer loop.
    outer: bool = False
    # Whether the variable is a table that an outer loop rewrites, and not only appends to. If this
    # loop kept the table for its backward pass, the outer loop would have to copy it.
    outer_rewrites: bool = False
    # An object that identifies a log of reads. The logged table and the log's flags both have it.
    read_log: object = None
    # The variable's batch axis for each `vmap` whose lanes can be regrouped, innermost first. An
    # entry is `None` if the lanes of that `vmap` share the variable.
    lanes: tuple[int | None, ...] = ()
    # Whether the variable is an unused placeholder. A variant of the step, such as the one for a
    # few lanes, has one for each variable that only the main variant needs.
    absent: bool = False
    # The order in which a lowered program stores the variable's axes, if it has changed them. See
    # `_lowering/lanes_last.py`.
    order: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        assert self.flow is Flow.PRIMAL or self.role in (None, Role.TAPE), self

    @property
    def backward(self) -> bool:
        """Whether the variable runs from the last step to the first."""
        return self.flow is Flow.COTANGENT

    @property
    def fixed(self) -> bool:
        """Whether the variable has the same value at every step."""
        return self.kind is Kind.CONST and not self.backward

    def as_const(self) -> "LoopVar":
        return dataclasses.replace(self, kind=Kind.CONST)

    def tangent(self) -> "LoopVar":
        """Returns the variable for this one's forward-mode derivative, which runs the same way."""
        return self._derived(Flow.COTANGENT if self.backward else Flow.TANGENT)

    def transposed(self) -> "LoopVar":
        """Returns the transpose of this linear variable, which runs the other way."""
        return self._derived(Flow.TANGENT if self.backward else Flow.COTANGENT)

    def _derived(self, flow: Flow) -> "LoopVar":
        """Returns a derivative of this variable. Of all the roles, only `TAPE` passes on to it."""
        role = self.role if self.role is Role.TAPE else None
        leaf = self.source.position if self.source else self.derived_from
        cleared = {"source": None, "read_log": None}
        return dataclasses.replace(self, flow=flow, role=role, derived_from=leaf, **cleared)
