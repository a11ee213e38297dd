"""Traces a function, and writes the report on its loops: a summary, then a section for each."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax

from .. import _jax
from .._arguments.checks import check_callable
from .._arguments.trees import is_array
from .._arguments.types import Function
from .._engine.backward_needs import BackwardNeeds
from .._foreign.left import describe_left
from .._ir.structure import Trips
from .._jax import Jaxpr, avals_of
from .._jax.source import Site
from .._jax.tracebacks import ShortTraceback
from .lanes import describe_lanes
from .leaves import describe_leaves
from .loops import ReportedLoop, find_loops
from .storage import Storage, describe_storage
from .wording import Finding, counted, rounded_bytes


class _Section(NamedTuple):
    """The part of the report on one loop, and what the summary takes from that loop."""

    text: str
    # The entries for the summary's list of what costs extra.
    costs: list[str]
    # One for each backward pass.
    storage: list[Storage]


def _steps(loop: ReportedLoop) -> Finding:
    program = loop.programs[0]
    if program.max_steps is None:
        return Finding("steps: The loop has no step limit.")
    bound = "exactly" if program.trips is Trips.FIXED else "at most"
    is_chunked = loop.origin.function == "sliding_window_map"
    chunks = " Each step maps one chunk of the windows." * is_chunked
    return Finding(f"steps: The loop takes {bound} {counted(program.max_steps, 'step')}.{chunks}")


def _backward_passes(storage: Sequence[Storage]) -> list[Finding]:
    """Returns the findings of all backward passes, under a heading for each if they are several."""
    if len(storage) == 1:
        return list(storage[0].findings)
    findings = []
    for number, (described, times) in enumerate(collections.Counter(storage).items(), 1):
        findings.append(Finding(f"backward pass {number}{f' (run {times} times)' * (times > 1)}:"))
        findings += [x._replace(line=f"  {x.line}") for x in described.findings]
    return findings or [Finding("gradient: No backward pass runs through its steps.")]


def _section(loop: ReportedLoop) -> _Section:
    needs = [BackwardNeeds(backward.program.unmasked()) for backward in loop.backward_passes]
    storage = list(map(describe_storage, needs, loop.backward_passes))
    findings = [
        *([Finding(f"rewritten: {loop.origin.rewritten}")] if loop.origin.place else []),
        _steps(loop),
        *describe_lanes(loop),
        *([Finding(loop.origin.note)] if loop.origin.note else []),
        *_backward_passes(storage),
        *describe_leaves(loop, needs),
    ]
    title = f"{loop.name}, tuned for {loop.origin.model.platform}"
    text = "\n  ".join([title, *(finding.line for finding in findings)])
    return _Section(text, [f"{loop.name} {x.cost}" for x in findings if x.cost], storage)


def _summary(sections: Sequence[_Section]) -> str:
    storage = [x for section in sections for x in section.storage]
    on_device, on_host = sum(x.device_bytes for x in storage), sum(x.host_bytes for x in storage)
    is_one = len(sections) == 1
    keep = "Its gradient keeps" if is_one else "Their gradients keep"
    if not storage:
        memory = f"No backward pass runs through {'it' if is_one else 'them'}, so nothing is kept."
    elif on_host:
        memory = f"{keep} about {rounded_bytes(on_host)} in host memory, and "
        memory += f"{rounded_bytes(on_device)} on the device."
    elif on_device:
        memory = f"{keep} about {rounded_bytes(on_device)}."
    else:
        memory = f"{keep} no checkpoints and no tape."
    # An inner loop shares cotangents with the loop around it, so a sum would count those twice.
    cotangents = max((x.cotangent_bytes for x in storage), default=0)
    if 4 * cotangents > on_device:
        memory += f" The cotangents take at least {rounded_bytes(cotangents)} more."
    lines = [f"This function has {counted(len(sections), 'loop')}. {memory}"]
    costs = dict.fromkeys(cost for section in sections for cost in section.costs)
    if not costs:
        return f"{lines[0]}\nNothing was found that costs extra time."
    return "\n".join(
        [*lines, "What costs extra, and what to do about it:", *(f"  - {cost}" for cost in costs)]
    )


def _traced(fn: Function, args: tuple) -> Jaxpr:
    """Returns the jaxpr of `fn(*args)`, in which every loop is an equation of its own."""
    arrays, rest = eqx.partition(args, lambda x: is_array(x) or isinstance(x, jax.ShapeDtypeStruct))

    def of_arrays(arrays: tuple) -> object:
        return eqx.filter(fn(*eqx.combine(arrays, rest)), is_array)

    jaxpr, consts = _jax.unclose(jax.make_jaxpr(of_arrays)(arrays))
    # An operation such as `custom_root` may hide a loop until JAX expands the operation.
    call = lambda *xs: _jax.evaluate(jaxpr, *xs, consts=consts)
    return _jax.unclose(_jax.expand(call, avals_of(jaxpr.invars)))[0]


def explain(fn: Function, *args: Any) -> str:
    """Says what each loop in `fn(*args)` stores, and what costs time. It only traces `fn`.

    The report opens with a summary: the number of loops, the memory that their gradients keep,
    and whatever costs extra time, with what to do about it. Then, for each loop, it gives your
    line, how the lanes of a `vmap` run, the bytes of checkpoints and tape, and whether steps are
    replayed. A large leaf of the carry gets a line if it is copied or logged, which names the
    operation that causes a copy. Every loop that [`rewrite_loops`][treeloops.rewrite_loops] found
    is listed, with the reason if it was left as it was. The wording is for people, and may change.

    Args:
        fn: Any function. Pass `jax.grad(f)` to see a gradient.
        *args: Its arguments. Arrays are traced, and a `jax.ShapeDtypeStruct` can stand in for
            one. Everything else is passed as it is.

    Example:
        ```python
        def final(x):
            return tl.scan(lambda x, _: (jnp.sin(x), None), x, length=1000)[0].sum()

        print(tl.explain(jax.grad(final), jnp.ones(1000)))
        ```
    """
    check_callable(fn=fn)
    with ShortTraceback():
        jaxpr = _traced(fn, args)
    sections = [_section(loop) for loop in find_loops(jaxpr, Site.here())]
    summary = _summary(sections) if sections else "There is no treeloops loop in this function."
    return "\n\n".join([summary, *(section.text for section in sections), *describe_left(jaxpr)])
