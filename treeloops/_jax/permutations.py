"""Finding the named axes over which some equations call `ppermute`.

Every other collective declares its axis as an effect, which `ops.named_axes` reads. `ppermute` does
not, so a pass that must know whether a step communicates also has to search for it here.
"""

from collections.abc import Hashable, Iterable

from jax import lax

from . import ops
from .types import Eqn


def _is_bound(axis: Hashable) -> bool:
    """Whether an enclosing `vmap` or `shard_map` defines the name `axis`."""
    try:
        lax.axis_size(axis)
    except NameError:
        return False
    return True


def permuted_axes(eqns: Iterable[Eqn]) -> set[Hashable]:
    """Returns the axes of every `ppermute` at any depth, except those bound inside `eqns`."""
    axes = set()
    for eqn in eqns:
        if eqn.primitive is lax.ppermute_p:
            name = eqn.params["axis_name"]
            axes.update(filter(_is_bound, name if isinstance(name, tuple) else (name,)))
        axes |= permuted_axes(e for jaxpr in ops.inner_jaxprs(eqn) for e in jaxpr.eqns)
    return axes
