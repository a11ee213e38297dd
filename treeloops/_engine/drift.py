"""Measuring how far the states that an inverse recovers are from the real ones."""

import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._arguments.records import Record
from .._ir.errors import check_figures
from .._ir.program import Program
from .._ir.rows import any_sharding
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


def _sample(x: Array, lanes: int, most: int) -> Array:
    """About `most` entries of each lane, spread evenly."""
    sizes = x.shape[lanes:]
    if not all(isinstance(n, int) for n in x.shape) or math.prod(sizes) <= most:
        return x
    strides, left = [1] * x.ndim, most
    for done, axis in enumerate(sorted(range(lanes, x.ndim), key=x.shape.__getitem__)):
        count = min(x.shape[axis], max(1, round(left ** (1 / (len(sizes) - done)))))
        strides[axis], left = x.shape[axis] // count, left // count
    starts = [stride // 2 for stride in strides]
    shape = tuple(len(range(*bounds)) for bounds in zip(starts, x.shape, strides))
    aval = jax.typeof(x)
    out = _jax.reshaped(aval, shape, (*_jax.spec(aval)[:lanes], *[None] * len(sizes)))
    return any_sharding(lambda x: lax.slice(x, starts, x.shape, strides), out, x)


class Drift(Record):
    """The largest errors so far in one leaf, and its size. Each has an entry for each lane."""

    # Between a recovered state and the checkpoint that it should be.
    stored: Array
    size: Array
    # Between a recovered state, stepped forward again, and the state that it came from. That is
    # looked at after every step, so only on a sample, which these have a further entry for.
    stepped: Array
    sampled_size: Array


class Gauge:
    def __init__(self, program: Program, state: Sequence[int]) -> None:
        self.program = program
        self.sources = [cast(Source, program.variables[i].source) for i in state]
        self.avals = [program.avals[i] for i in state]
        # The axes that `vmap` has added come first.
        self.lanes = [len(a.shape) - x.ndim for a, x in zip(self.avals, self.sources)]

    def _samples(self, state: Sequence[Array]) -> list[Array]:
        most = self.program.origin.model.sampled_entries
        return [_sample(_numbers(x), n, most) for x, n in zip(state, self.lanes)]

    @staticmethod
    def _largest(x: Array, lanes: int) -> Array:
        return jnp.max(x, axis=tuple(range(lanes, x.ndim)), initial=0)

    def start(self, state: Sequence[Array]) -> list[Drift]:
        sizes = [self._largest(_size(_numbers(x)), n) for x, n in zip(state, self.lanes)]
        samples = map(_size, self._samples(state))
        return [Drift(jnp.zeros_like(x), x, jnp.zeros_like(y), y) for x, y in zip(sizes, samples)]

    def after_step(
        self, drifts: list[Drift], again: Sequence[Array], state: Sequence[Array]
    ) -> list[Drift]:
        return [
            drift.replace(
                stepped=jnp.maximum(drift.stepped, _distance(a, b)),
                sampled_size=jnp.maximum(drift.sampled_size, _size(b)),
            )
            for drift, a, b in zip(drifts, self._samples(again), self._samples(state))
        ]

    def at_checkpoint(
        self, drifts: list[Drift], recovered: Sequence[Array], stored: Sequence[Array]
    ) -> list[Drift]:
        return [
            drift.replace(
                stored=jnp.maximum(drift.stored, self._largest(_distance(a, b), n)),
                size=jnp.maximum(drift.size, self._largest(_size(b), n)),
            )
            for drift, a, b, n in zip(
                drifts, map(_numbers, recovered), map(_numbers, stored), self.lanes
            )
        ]

    def check(self, drifts: Sequence[Drift]) -> Flag:
        """Raises if a leaf is too far off. The result is for a `gate`."""
        inverse = self.program.origin.budget.inverse
        assert inverse is not None
        allowed = [
            (inverse.rtol or float(jnp.finfo(a.dtype).eps) ** 0.5) if _jax.is_inexact(a) else 0.0
            for a in self.avals
        ]
        errors = []
        for drift, lanes in zip(drifts, self.lanes):
            size = jnp.maximum(drift.size, self._largest(drift.sampled_size, lanes))
            for error in (self._largest(drift.stepped, lanes), drift.stored):
                relative = jnp.where(error > 0, error / size, 0)
                errors.append(jnp.max(relative, initial=0).astype(jnp.float32))
        figures = jnp.stack(_jax.vary_alike(*errors)).reshape(-1, 2)
        limits, paths = np.asarray(allowed, np.float32)[:, None], [x.path for x in self.sources]

        def message(figures: np.ndarray) -> str:
            return _message(figures, limits[:, 0], paths, inverse.checkpoints)

        return check_figures(jnp.any(figures > limits), figures, message)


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
        f"checkpoint, `{paths[leaf]}` {off}. If the inverse is right, rounding errors grew on the "
        f"way back, as they do with damping: raise `checkpoints` from {checkpoints}, or use "
        "`RecursiveCheckpointAdjoint`."
    )
