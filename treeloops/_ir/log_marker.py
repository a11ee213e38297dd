"""The log marker, which pairs a value in a loop's step with the same value read back from a log.

A *log* holds the rows that the first pass of a gradient wrote to a large array, or read from one. A
replay of a step may then use the logged value in place of computing it. The marker takes both
values and returns the computed one, so any rule may drop the marker. `_lowering/logs.py` and
`_in_place/read_log.py` switch to the logged value where that is safe.
"""

from collections.abc import Sequence

from .. import _jax
from .._jax import Array, Axis, Dim, Eqn, Flag, Tangent, ad, batching
from .rows import to_front

log_marker_p = _jax.new_primitive("logged")


def mark_logged(x: Array, from_log: Array, full: Flag | None = None, log: object = None) -> Array:
    """Returns `x`, marked as being equal to `from_log`.

    If the log may run out of rows, `log` is an object that identifies the log, and `full` says
    whether it ran out. The flag is an operand so that it reaches every program that has the marker.
    """
    return log_marker_p.bind(
        *_jax.vary_alike(x, from_log, *([] if full is None else [full])), log=log
    )


def log_of(marker: Eqn) -> object:
    """Returns the object that identifies a marker's log, or `None` if the log cannot run out."""
    return marker.params["log"]


def _jvp(primals: Sequence[Array], tangents: Sequence[Tangent], *, log: object) -> tuple:
    return log_marker_p.bind(*primals, log=log), tangents[0]


def _batch(axis: Axis, args: Sequence[Array], dims: Sequence[Dim], *, log: object) -> tuple:
    if all(dim is None for dim in dims):
        return log_marker_p.bind(*args, log=log), None
    return log_marker_p.bind(*(to_front(axis, x, d, args) for x, d in zip(args, dims)), log=log), 0


log_marker_p.def_abstract_eval(lambda x, *_, log: x)
_jax.lower_with(log_marker_p, lambda x, *_, log: x)
ad.primitive_jvps[log_marker_p] = _jvp
batching.fancy_primitive_batchers[log_marker_p] = _batch
