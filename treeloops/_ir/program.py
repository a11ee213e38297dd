"""Programs, and the one way to change the step of a program.

A *program* repeats one traced step over a flat list of loop variables; `structure.py` has the
details. A *pass* is a function that rewrites the step. A *lane* is one element of a `vmap`'s batch.

A batched program may also have further *variants* of its step, which compute the same values more
cheaply. The step itself is the *main variant*. It masks the operands of lanes that have finished,
so that no NaN from such a lane enters a derivative. The *unmasked step* lacks those masks, and a
*compacted variant* runs a smaller batch. `Program.transform` applies a pass to all of them. A pass
receives one `Variant` at a time, and only a `Variant` has methods that replace the main step, so a
pass cannot overlook a variant.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict, TypeVar, Unpack, cast

import jax

from .. import _jax
from .._jax import Array, Aval, Size
from .._jax.graph import Graph, trace
from .compaction import Compaction
from .origin import Origin
from .signature import Checkpointed, positions
from .structure import AbstractProgram, Trips
from .variables import Kind, LoopVar

_Program = TypeVar("_Program", bound="Program")

# Maps the list of all loop variables to their values after one step.
StepFunction = Callable[[list[Array]], Sequence[Array]]


class _Changes(TypedDict, total=False):
    """The fields of a `Program` that can change while its step stays the same.

    `AbstractProgram` and `Program` say what each field means.
    """

    variables: tuple[LoopVar, ...]
    outputs: tuple[int, ...]
    max_steps: Size | None
    trips: Trips
    origin: Origin
    lanes: tuple[Size, ...]
    primal_lanes: tuple[Size, ...]
    saves: Checkpointed | None
    restores: Checkpointed | None
    separated: bool
    is_small: bool
    compaction: Compaction | None
    why_together: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program(AbstractProgram):
    """A loop, with every variant of its step."""

    # The variant of `step` without the masks that only a derivative needs. Those masks copy shared
    # operands for each lane, so the engine runs this variant if there is one.
    unmasked_step: Graph | None = None
    # Builds the variants for smaller batches, which let the engine leave finished lanes out.
    compaction: "Compaction[Program] | None" = None
    # Why a batched program has no `compaction`. `explain` prints the reason.
    why_together: str = ""

    def replace(self: _Program, **changes: Unpack[_Changes]) -> _Program:
        """Changes fields other than the step. To change the step, use `transform`."""
        assert "step" not in changes
        return dataclasses.replace(self, **changes)

    def following(self, sources: Sequence[int]) -> _Changes:
        """Renumbers `outputs`, `saves` and `restores`, for a pass that rearranges the variables.

        New variable `j` is an output, or is checkpointed, exactly if old variable `sources[j]` is.
        Several new variables may have one source, as a value and its tangent do.
        """
        return {
            "outputs": positions(self.outputs, sources),
            "saves": self.saves and self.saves.following(sources),
            "restores": self.restores and self.restores.following(sources),
        }

    def transform(
        self,
        name: str,
        change: "Pass",
        *,
        differentiates: bool = False,
        compacted: "Pass | None" = None,
    ) -> "Derived":
        """Applies a pass to every variant of the step.

        The pass runs at once on the step and on the unmasked step. It runs on a compacted variant
        only when the engine asks for that variant, so the pass must not close over a traced array.
        The pass may return `None` for any variant but the main one. That variant is then dropped,
        which costs time and changes no result.

        Args:
            name: A noun phrase for the pass. `explain` prints it if lanes stay together because the
                pass could not be applied to a compacted variant.
            change: The pass.
            differentiates: Whether the pass takes or prepares a derivative. The unmasked step has
                wrong derivatives, so such a pass drops the unmasked step.
            compacted: The pass for the compacted variants, if it differs from `change`.

        Returns:
            The new program, and the values of the constants that the pass appended to the
            variables.
        """
        derived = _with_unmasked(self, change, differentiates)
        assert derived is not None, f"{name} refused the main variant of a step"
        new, consts = derived
        compacted_change = compacted or change
        same_pass = lambda program: _with_unmasked(program, compacted_change, differentiates)
        return new.replace(compaction=derived_compaction(self, new, name, same_pass)), consts

    def without_variants(self, why: str) -> "Variant":
        """Drops the other variants, for a pass that cannot be given to `transform`.

        `why` finishes the sentence "All lanes run together, since ...", which `explain` prints.
        """
        return _variant(self, self.step).replace(
            why_together=why if self.compaction else self.why_together
        )

    def unmasked(self) -> "Variant":
        """Returns the variant that runs all lanes when no further derivative is taken."""
        return _variant(self, self.unmasked_step or self.step)

    def compacted(self, width: int) -> "Program | str":
        """Returns the variant for a batch of `width` lanes, or the reason why there is none."""
        variant = self.compaction.at(width) if self.compaction else self.why_together
        return variant if isinstance(variant, str) else variant.replace(**_shared_by_variants(self))

    def returning(self: _Program, outputs: Iterable[int]) -> _Program:
        """Returns the same program, with the final values of `outputs` as its results."""
        return self.replace(outputs=tuple(sorted(set(outputs))))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Variant(Program):
    """A program with a single step, which a pass may therefore replace."""

    def with_step(self, step: Graph, **changes: Unpack[_Changes]) -> "Variant":
        """Returns this variant with a new step, and with any other fields that change with it."""
        assert self.compaction is None and self.unmasked_step is None
        return dataclasses.replace(self, step=step, **changes)

    def retrace(
        self,
        fn: StepFunction,
        new_variables: Sequence[LoopVar] | None = None,
        avals: Sequence[Aval] | None = None,
        **changes: Unpack[_Changes],
    ) -> tuple["Variant", list[Array]]:
        """Traces `fn` as the new step, on `new_variables` and `avals` if those are given.

        Returns:
            The new variant, and the arrays that `fn` closes over. Those arrays become further
                constant variables, so the caller must append them to the operands.
        """
        step, variables, consts = trace_step(
            fn, new_variables or self.variables, avals or self.avals
        )
        return self.with_step(step, **changes | {"variables": variables}), consts

    def rewrite(
        self,
        fn: StepFunction,
        variables: Sequence[LoopVar] | None = None,
        avals: Sequence[Aval] | None = None,
    ) -> "Variant":
        """Traces `fn` like `retrace`, but keeps the arrays that it closes over inside the step.

        Those arrays must be concrete. Use `retrace` if `fn` may close over a traced array.
        """
        new, consts = self.retrace(fn, variables, avals)
        if consts:
            # A `jit` call keeps concrete arrays as its own constants, so they add no variable.
            closed = jax.jit(lambda values: new.apply(values + consts)[: len(values)])
            return self.retrace(closed, variables, avals)[0]
        return new


# A new program, and the values of the constants that were appended to its variables.
Derived = tuple[Program, list[Array]]
# Rewrites one variant. It returns `None` if the rewrite does not suit that variant.
Pass = Callable[[Variant], Derived | None]


class AgreeingPass:
    """Makes all variants agree on a set of variables, such as the set of those with tangents.

    All variants of a program have the same variables. So the main variant, which `transform` visits
    first, decides the set. Every other variant starts from that set, and is refused if it needs a
    larger one.

    `change(variant, indices)` grows the set until it is stable, and returns the rewritten variant
    and the grown set. `start` is the set to begin with. An instance serves one call of `transform`,
    after which the attribute `found` holds the final set.
    """

    def __init__(
        self,
        change: Callable[[Variant, frozenset[int]], tuple[Derived, Iterable[int]]],
        start: Iterable[int],
    ) -> None:
        self.change, self.found, self.is_decided = change, frozenset(start), False

    def __call__(self, variant: Variant) -> Derived | None:
        derived, grown = self.change(variant, self.found)
        if self.is_decided:
            return derived if self.found == frozenset(grown) else None
        self.found, self.is_decided = frozenset(grown), True
        return derived


def _copied(cls: type[_Program], program: Program, **changes: object) -> _Program:
    """Copies `program` like `dataclasses.replace`, but as an instance of `cls`."""
    fields: dict[str, Any] = {x.name: getattr(program, x.name) for x in dataclasses.fields(program)}
    fields.update(changes)
    return cls(**fields)


def _variant(program: Program, step: Graph) -> Variant:
    """Returns `program` with `step` as its only variant."""
    return _copied(Variant, program, step=step, unmasked_step=None, compaction=None)


def _shared_by_variants(program: Program) -> _Changes:
    """Returns the fields that a compacted variant takes from `program` when it is built.

    `replace` changes only the main variant, and these fields decide which results a variant
    computes, in what layout, and when it stops. A variant keeps its own value of every other field:
    its variables and checkpoints describe its smaller batch.
    """
    stops = _Changes(outputs=program.outputs, trips=program.trips)
    return stops | _Changes(separated=program.separated, is_small=program.is_small)


def with_unmasked_step(program: Program, unmasked: Derived | None) -> Program:
    """Returns `program`, with the step of `unmasked` as its unmasked step.

    The result has no unmasked step if `unmasked` is `None`, or cannot be `aligned` with `program`.
    """
    fitted = unmasked and aligned(
        unmasked[0].unmasked(), unmasked[1], program.variables, program.avals
    )
    return _copied(Program, program, unmasked_step=fitted and fitted.step)


def _with_unmasked(program: Program, change: Pass, differentiates: bool) -> Derived | None:
    """Applies a pass to the step of `program`, and to its unmasked step."""
    if (derived := change(_variant(program, program.step))) is None:
        return None
    keeps_unmasked = program.unmasked_step is not None and not differentiates
    return with_unmasked_step(
        derived[0], change(program.unmasked()) if keeps_unmasked else None
    ), derived[1]


def scalar_types(program: Program) -> list[Aval]:
    """Returns the types of the unused variables that `aligned` gives to a compacted variant.

    They are unsharded scalars, so that a group of lanes has nothing to gather for them.
    """
    return [_jax.reshaped(aval, (), ()) for aval in program.avals]


def derived_compaction(
    old: Program, new: Program, name: str, change: Callable[[Program], Derived | None]
) -> Compaction | None:
    """Returns the compaction of `new`, given that `change` is the pass that made `new` of `old`.

    `name` is a noun phrase for the pass, which `explain` prints if the pass refuses a variant.
    """
    shared, variables, avals = _shared_by_variants(old), new.variables, scalar_types(new)

    def derive(compacted: Program) -> Program | str:
        derived = change(compacted.replace(**shared))
        return (derived and aligned(*derived, variables, avals)) or f"{name} needs the whole batch"

    return old.compaction and old.compaction.then(derive)


def aligned(
    other: Program, consts: list[Array], variables: Sequence[LoopVar], avals: Sequence[Aval]
) -> Program | None:
    """Gives the variant `other` as many variables as the main variant has.

    A pass may append different constants to each variant. The `consts` that it appended to `other`
    therefore move inside the step of `other`, which gains an unused variable for each variable that
    only the main variant has. `variables` are those of the main variant, and `avals` has the types
    for the unused variables, at the same positions.

    Returns `None` if one of `consts` is traced, since a step can hold only concrete arrays.
    """
    if any(map(_jax.is_traced, consts)):
        return None
    num_common = len(other.variables) - len(consts)
    if not consts and num_common == len(variables):
        return other
    unused = [
        dataclasses.replace(x.as_const(), lanes=(), absent=True) for x in variables[num_common:]
    ]
    types = other.avals[:num_common] + list(avals[num_common:])

    def close(variant: Variant) -> Derived:
        step = lambda xs: variant.apply(xs[:num_common] + consts)[:num_common] + xs[num_common:]
        return variant.replace(outputs=()).rewrite(
            step, [*other.variables[:num_common], *unused], types
        ), []

    # `close` refuses no variant, so it needs no name for `explain` to print.
    return other.transform("", close)[0]


def trace_step(
    fn: StepFunction,
    variables: Sequence[LoopVar],
    avals: Sequence[Aval],
) -> tuple[Graph, tuple[LoopVar, ...], list[Array]]:
    """Traces `fn`, which maps a list of all variables to a list of all variables.

    Returns:
        The step, which outputs only the variables that are not fixed; `variables`, followed by one
            constant for each array that `fn` closes over; and those arrays.
    """
    # A variable has one type at every step, so none may be weak, and each result is conformed to
    # it.
    avals = [cast(Aval, aval.strip_weak_type()) for aval in avals]

    def step(*values: Array) -> list[Array]:
        outs = zip(fn(list(values)), variables, avals, strict=True)
        return [_jax.conform(x, aval) for x, variable, aval in outs if not variable.fixed]

    graph, consts = trace(step, avals)
    return graph, (*variables, *[LoopVar(Kind.CONST)] * len(consts)), consts
