"""Measuring how far the states that an inverse recovers are from the real ones."""

from collections.abc import Sequence
from typing import Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .. import _jax
from .._arguments.records import Record
from .._ir.errors import check_figures
from .._ir.program import Program
from .._ir.variables import Source
from .._jax import Array, Flag


def _numbers(x: Array) -> Array:
    x = _jax.on_device(x)
    return jax.random.key_data(x) if _jax.is_key(x) else x


def _size(x: Array) -> Array:
    """Zero wherever `x` has no digits to lose, so that there it has to be exact."""
    if not _jax.is_inexact(x):
        return jnp.zeros_like(x, jnp.float32)
    size = jnp.abs(x)
    size = size.astype(jnp.float32) if size.dtype.itemsize < 4 else size
    return jnp.where(jnp.isfinite(size), size, 0)


def _distance(a: Array, b: Array) -> Array:
    if not _jax.is_inexact(a):
        return (a != b).astype(jnp.float32)
    apart = jnp.abs(a - b).astype(_size(a).dtype)
    same = (a == b) | (jnp.isnan(a) & jnp.isnan(b))
    return jnp.where(same, 0, jnp.where(jnp.isnan(apart), jnp.inf, apart))


def _largest(x: Array, lanes: int) -> Array:
    return jnp.max(x, axis=tuple(range(lanes, x.ndim)), initial=0)


class Drift(Record):
    """The largest errors so far in one leaf, and its largest size, for each lane.

    Each is there twice: as it is, and times the size of the leaf's cotangent at that step. The
    second keeps a state that has grown from hiding the errors of the steps at which it was small.
    """

    # Between a recovered state, stepped forward again, and the state that it came from.
    stepped: Float[Array, "2 ..."]
    # Between a recovered state and the checkpoint that it should be.
    stored: Float[Array, "2 ..."]
    size: Float[Array, "2 ..."]


class Gauge:
    def __init__(self, program: Program, state: Sequence[int]) -> None:
        self.program = program
        self.sources = [cast(Source, program.variables[i].source) for i in state]
        self.avals = [program.avals[i] for i in state]
        # The axes that `vmap` has added come first.
        self.lanes = [len(a.shape) - x.ndim for a, x in zip(self.avals, self.sources)]
        places = {program.variables[i].derived_from: j for j, i in enumerate(program.backward)}
        self.cotangents = [places.get(x.position) for x in self.sources]

    def _weighed(self, leaf: int, x: Array, ys: Sequence[Array]) -> Array:
        """The largest entry of `x` in each lane, as a field of a `Drift`."""
        lanes, place = self.lanes[leaf], self.cotangents[leaf]
        largest = _largest(x, lanes)
        weight = jnp.zeros_like(largest)
        if place is not None:
            y = _size(_numbers(ys[place]))
            weight = _largest(y, lanes if y.shape == x.shape else 0).astype(largest.dtype)
        return jnp.stack(_jax.vary_alike(largest, jnp.where(weight > 0, largest * weight, 0)))

    def start(self, state: Sequence[Array], ys: Sequence[Array]) -> list[Drift]:
        sizes = [self._weighed(leaf, _size(_numbers(x)), ys) for leaf, x in enumerate(state)]
        return [Drift(jnp.zeros_like(x), jnp.zeros_like(x), x) for x in sizes]

    def compared(
        self,
        drifts: list[Drift],
        field: Literal["stepped", "stored"],
        found: Sequence[Array],
        expected: Sequence[Array],
        ys: Sequence[Array],
    ) -> list[Drift]:
        """`ys` are the backward variables at the step that both states are of."""

        def one(leaf: int, old: Drift, a: Array, b: Array) -> Drift:
            error = jnp.maximum(getattr(old, field), self._weighed(leaf, _distance(a, b), ys))
            size = jnp.maximum(old.size, self._weighed(leaf, _size(b), ys))
            return old.replace(size=size, **{field: error})

        states = map(_numbers, found), map(_numbers, expected)
        return list(map(one, range(len(drifts)), drifts, *states))

    def check(self, drifts: Sequence[Drift]) -> Flag:
        """Raises if a leaf is too far off. The result is for a `gate`."""
        inverse = self.program.origin.budget.inverse
        assert inverse is not None
        allowed = [
            (inverse.rtol or float(jnp.finfo(a.dtype).eps) ** 0.5) if _jax.is_inexact(a) else 0.0
            for a in self.avals
        ]
        errors = [
            jnp.nanmax(jnp.where(error > 0, error / drift.size, 0), initial=0).astype(jnp.float32)
            for drift in drifts
            for error in (drift.stepped, drift.stored)
        ]
        figures = jnp.stack(_jax.vary_alike(*errors)).reshape(-1, 2)
        limits, paths = np.asarray(allowed, np.float32), [x.path for x in self.sources]
        message = lambda figures: _message(figures, limits, paths, inverse.checkpoints)
        return check_figures(jnp.any(figures > limits[:, None]), figures, message)


def _message(errors: np.ndarray, limits: np.ndarray, paths: list[str], checkpoints: int) -> str:
    # A state that has drifted far also has large rounding errors, which no step can undo.
    wrong = (errors[:, 0] > limits) & ((errors[:, 0] > 1e-3 * errors[:, 1]) | (limits == 0))
    wrong &= np.isfinite(errors[:, 1]) | (limits == 0)
    column = 0 if wrong.any() else 1
    over = wrong if wrong.any() else (errors > limits[:, None]).any(axis=1)
    leaf = int(np.argmax(np.where(over, errors[:, column], -1)))
    off = f"is off by {errors[leaf, column]:.2g} of its size, where `rtol` is {limits[leaf]:.2g}"
    off = off if limits[leaf] else "differs, though it has to be exact"
    if wrong.any():
        return (
            "The `inverse` of a `ReversibleAdjoint` does not undo the step: taken back and forward "
            f"again, `{paths[leaf]}` {off}. Correct the inverse. If it is only approximate, raise "
            "`rtol`, and `checkpoints` to keep it from drifting; or use "
            "`RecursiveCheckpointAdjoint`."
        )
    return (
        "The states that the `inverse` of a `ReversibleAdjoint` recovered have drifted: at a "
        f"checkpoint, `{paths[leaf]}` {off}. If the inverse is right, and restores all that a step "
        "overwrites, then rounding errors grew on the way back, as they do with damping: raise "
        f"`checkpoints` from {checkpoints}, or use `RecursiveCheckpointAdjoint`."
    )
