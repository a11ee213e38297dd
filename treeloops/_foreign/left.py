"""The loops that `rewrite_loops` leaves as they are, and how `explain` learns of them.

Such a loop is put in a `named_scope` that holds its place and the reason. A scope changes nothing
in the program, and stays with its equation through every transformation and every cache of traces.
"""

import contextlib
import re
from collections.abc import Iterator

import jax
import jax.ref

from .. import _jax
from .._jax import Eqn, Jaxpr, avals_of, ops
from .._jax.graph import anywhere_in
from .._jax.partial_sums import is_lost_in_loops
from .._jax.refs import hides_a_ref
from .._jax.source import scopes
from .options import Options

_SCOPE = _jax.PREFIX + "left"


def reason_to_leave(loop: Eqn, place: str, options: Options) -> str:
    """Returns why a `while` or a `scan` is not to be rewritten, or "" if it is."""
    if options.only is not None and not options.only(place):
        return "`only` rejects it"
    avals, bodies = avals_of([*loop.invars, *loop.outvars]), ops.inner_jaxprs(loop)
    is_ref = lambda aval: isinstance(aval, jax.ref.AbstractRef)
    if any(map(ops.writes_to_inputs, bodies)):
        return "it writes to a `jax.Ref`, which a replayed step would do again"
    if ops.is_scan(loop) and any(map(is_ref, avals[ops.scan_layout(loop)[0] :])):
        return "it scans over a `jax.Ref`"
    if ops.uses_refs([loop]) and anywhere_in(loop, hides_a_ref):
        return "it uses a `jax.Ref` inside a custom derivative"
    if not all(is_ref(x) or (hasattr(x, "dtype") and not is_lost_in_loops(x)) for x in avals):
        return "it uses a value that is not an ordinary array"
    return ""


def marked_as_left(place: str, reason: str) -> contextlib.AbstractContextManager:
    """Returns a context that marks the loop which is traced inside it."""
    return jax.named_scope(f"{_SCOPE}{{{place}|{reason}}}")


def _left(jaxpr: Jaxpr, seen: set[Jaxpr]) -> Iterator[str]:
    seen.add(jaxpr)
    for eqn in jaxpr.eqns:
        if ops.is_while(eqn) or ops.is_scan(eqn):
            name = "lax.scan" if ops.is_scan(eqn) else "lax.while_loop"
            for place, reason in re.findall(rf"{_SCOPE}{{(.*?)\|(.*?)}}", scopes(eqn))[-1:]:
                yield f"{name} at {place}\n  not rewritten: {reason}."
        for inner in ops.inner_jaxprs(eqn):
            if inner not in seen:
                yield from _left(inner, seen)


def describe_left(jaxpr: Jaxpr) -> list[str]:
    """Returns a section of the report of `explain` for each marked loop in `jaxpr`."""
    return list(dict.fromkeys(_left(jaxpr, set())))
