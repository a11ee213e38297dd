"""Combining the figures of an accuracy check over the devices of a `shard_map`.

The checks on the inverse of a `ReversibleAdjoint` measure errors, and decide by those figures
whether to repeat the backward pass. Devices that communicate in a step
would wait for each other for ever if they decided differently, so they combine their figures first.
Outside a `shard_map`, there is nothing to combine.
"""

from collections.abc import Callable, Hashable, Iterable

import jax
import jax.numpy as jnp
from jax import lax

from ... import _jax
from ..._analysis.collectives import anywhere, collective_axes, risky_axes
from ..._ir.program import Program
from ..._jax import Array, Aval, Flag
from ..._jax.graph import Graph
from ..._jax.permutations import permuted_axes


class Devices:
    """The mesh axes over which the `steps` of a program communicate.

    Devices that communicate in a step hold parts of one state, and must decide alike. Along any
    other axis they may take different numbers of steps, so each decides alone.

    Attributes:
        varying: The axes over which any variable of the program differs between devices.
        axes: The axes over which devices must decide alike.
    """

    def __init__(self, program: Program, steps: Iterable[Graph]) -> None:
        self.varying = frozenset().union(*map(_jax.varying, program.avals))
        # An axis counts if a step has a collective or a permutation over it.
        per_step = (
            risky_axes(collective_axes(x.eqns), self.varying) | permuted_axes(x.eqns) for x in steps
        )
        self.axes = sorted(set().union(*per_step), key=str)

    def split_over(self, aval: Aval) -> tuple[Hashable, ...]:
        """Returns the `axes` along which each device has its own part of such an array."""
        # Without `check_vma`, types do not say what varies, so any array may.
        untyped = lambda axis: not _jax.varying(jax.typeof(lax.axis_index(axis)))
        return tuple(axis for axis in self.axes if axis in _jax.varying(aval) or untyped(axis))

    def combined(self, collective: Callable[[Array, tuple], Array], x: Array) -> Array:
        """Reduces `x` over the devices that hold its parts, by a `collective` such as `psum`."""
        return collective(x, axes) if (axes := self.split_over(jax.typeof(x))) else x

    def vary(self, x: Array) -> Array:
        """Types `x` as varying wherever any variable does, so that a carry keeps one type."""
        return _jax.vary(x, self.varying)

    def anywhere(self, flags: Flag) -> Flag:
        """Whether any of `flags` is set, on this device or on one that it communicates with."""
        flag = self.vary(jnp.any(flags))
        return self.vary(anywhere(flag, self.axes)) if self.axes else flag
