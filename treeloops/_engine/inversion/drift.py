"""Measuring how far the states that an inverse recovers are from the true ones.

*Drift* is the growth of rounding errors as a user's inverse takes a state back. The backward pass
hands a `Gauge` the recovered states, and the true states to compare them with. The gauge keeps a
`Drift` for each leaf of the state, and at the end raises an error that names the worst leaf.

Every figure is kept for each *lane*, or element of a `vmap`'s batch. Throughout, `ys` are the
backward variables, and a parameter `lanes` is the number of leading axes that `vmap` has added.
"""

import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ... import _jax
from ..._arguments.records import Record
from ..._ir.errors import check_figures
from ..._ir.program import Program
from ..._ir.variables import Source
from ..._jax import Array, Flag
from .devices import Devices


def _numbers(x: Array) -> Array:
    """Returns `x` as plain numbers in device memory. A key gives its data."""
    x = _jax.on_device(x)
    return jax.random.key_data(x) if _jax.is_key(x) else x


def magnitude(x: Array) -> Array:
    """Returns `abs(x)` in at least 32 bits, with zero for each entry that has no digits to lose.

    Those are integers, keys and values that are not finite, all of which have to be recovered
    exactly.
    """
    x = _numbers(x)
    if not _jax.is_inexact(x):
        return jnp.zeros_like(x, jnp.float32)
    size = jnp.abs(x)
    size = size.astype(jnp.float32) if size.dtype.itemsize < 4 else size
    return jnp.where(jnp.isfinite(size), size, 0)


def _distance(a: Array, b: Array) -> Array:
    """Returns `abs(a - b)`, or for an exact dtype 1 where the two differ.

    Two NaNs, or two equal infinities, are no distance apart. Any other NaN is infinitely far.
    """
    a, b = _numbers(a), _numbers(b)
    if not _jax.is_inexact(a):
        return (a != b).astype(jnp.float32)
    apart = jnp.abs(a - b).astype(magnitude(a).dtype)
    same = (a == b) | (jnp.isnan(a) & jnp.isnan(b))
    return jnp.where(same, 0, jnp.where(jnp.isnan(apart), jnp.inf, apart))


def _largest(x: Array, lanes: int) -> Array:
    """Returns the largest entry of each lane, or zero if that is more."""
    return jnp.max(x, axis=tuple(range(lanes, x.ndim)), initial=0)


def largest_size(x: Array, lanes: int) -> Array:
    """Returns the `magnitude` of each lane's largest entry, which is zero if that is not finite.

    It takes the maximum and the minimum, since on a CPU reducing `abs(x)` would make a copy of `x`.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return _largest(magnitude(x), lanes)
    x = _jax.on_device(x)
    least = jnp.min(x, axis=tuple(range(lanes, x.ndim)), initial=0)
    return magnitude(jnp.maximum(_largest(x, lanes), -least))


class Drift(Record):
    """The largest error so far in one leaf, and the leaf's largest size, for each lane.

    Each field has two rows: the figure as it is, and the figure times the size of the leaf's
    cotangent at that step. The second keeps a state that has grown from hiding the errors of the
    steps at which it was small.
    """

    # The distance between a recovered state and the true state that it should equal.
    error: Float[Array, "2 ..."]
    size: Float[Array, "2 ..."]


class Gauge:
    """Updates and judges the `Drift` of each variable in `state`, which a `leaf` indexes.

    Attributes:
        sources: For each leaf, where it is in the user's carry.
        lanes: For each leaf, the number of leading axes that `vmap` has added.
        cotangents: For each leaf, the place of its cotangent among the backward variables, if any.
        limits: For each leaf, the largest relative error allowed.
    """

    def __init__(self, program: Program, state: Sequence[int], devices: Devices) -> None:
        self.devices = devices
        self.sources = [cast(Source, program.variables[i].source) for i in state]
        self.avals = [program.avals[i] for i in state]
        self.lanes = [len(a.shape) - x.ndim for a, x in zip(self.avals, self.sources)]
        places = {program.variables[i].derived_from: j for j, i in enumerate(program.backward)}
        self.cotangents = [places.get(x.position) for x in self.sources]
        inverse = program.origin.budget.inverse
        assert inverse is not None
        self.checkpoints = inverse.checkpoints
        self.limits = [
            (inverse.rtol or float(jnp.finfo(a.dtype).eps) ** 0.5) if _jax.is_inexact(a) else 0.0
            for a in self.avals
        ]

    def _weighed(self, leaf: int, largest: Array, ys: Sequence[Array]) -> Array:
        """Stacks `largest`, a figure for each lane, with that figure times the cotangent's size.

        The result is a field of a `Drift`. Its second row is zero if `ys` is empty, or the leaf has
        no cotangent.
        """
        place, weight = self.cotangents[leaf], jnp.zeros_like(largest)
        if place is not None and ys:
            lanes = self.lanes[leaf] if ys[place].shape == self.avals[leaf].shape else 0
            weight = largest_size(ys[place], lanes).astype(largest.dtype)
        return jnp.stack(_jax.vary_alike(largest, jnp.where(weight > 0, largest * weight, 0)))

    def start(self, state: Sequence[Array], ys: Sequence[Array]) -> list[Drift]:
        """Returns a `Drift` for each leaf, with the sizes of `state` and no error."""
        sizes = enumerate(map(largest_size, state, self.lanes))
        sizes = [self._weighed(leaf, size, ys) for leaf, size in sizes]
        return [Drift(jnp.zeros_like(x), x) for x in sizes]

    def sized(
        self, drifts: list[Drift], state: Sequence[Array], ys: Sequence[Array]
    ) -> list[Drift]:
        """Returns `drifts`, with their sizes raised to cover `state`.

        `ys` are the backward variables at the step that `state` belongs to.
        """
        pairs = zip(drifts, self.start(state, ys))
        return [old.replace(size=jnp.maximum(old.size, new.size)) for old, new in pairs]

    def compared(
        self,
        drifts: list[Drift],
        recovered: Sequence[Array],
        expected: Sequence[Array],
        ys: Sequence[Array],
    ) -> list[Drift]:
        """Returns `drifts`, raised to cover the distance of `recovered` from `expected`."""

        def one(leaf: int, old: Drift, a: Array, b: Array) -> Drift:
            figures = (_largest(x, self.lanes[leaf]) for x in (_distance(a, b), magnitude(b)))
            new = Drift(*(self._weighed(leaf, x, ys) for x in figures))
            return jax.tree.map(jnp.maximum, old, new)

        return list(map(one, range(len(drifts)), drifts, recovered, expected))

    def _relative(self, drift: Drift) -> Array:
        """Returns each lane's error as a share of its size, by the worse of the two rows."""
        error, size = (self.devices.combined(lax.pmax, x) for x in (drift.error, drift.size))
        return jnp.nanmax(jnp.where(error > 0, error / size, 0), axis=0)

    def exceeded(self, drifts: Sequence[Drift], shape: tuple) -> Flag:
        """Whether any leaf is over its limit, for each lane of a batch of this `shape`."""

        def one(drift: Drift, limit: float) -> Flag:
            over = self._relative(drift) > limit
            # A leaf whose leading axes are not those of the batch fails in every lane, or in none.
            lanes = len(shape) if over.shape[: len(shape)] == shape else 0
            return jnp.broadcast_to(jnp.any(over, axis=tuple(range(lanes, over.ndim))), shape)

        return functools.reduce(jnp.logical_or, map(one, drifts, self.limits))

    def check(
        self,
        failed: Flag,
        stored: Sequence[Drift],
        stepped: Sequence[Drift],
        gradient: tuple[Array, float],
    ) -> Flag:
        """Raises an error at run time if `failed`, and returns the flag to pass to `gate`.

        Args:
            failed: Whether any check failed. Devices that communicate must agree on it.
            stored: The errors at the checkpoints.
            stepped: The errors of single steps, which tell a wrong inverse from drift.
            gradient: The estimated relative error of the gradient, and the limit on that error.
        """

        def figures() -> Array:
            errors = [*map(self._relative, (*stepped, *stored)), gradient[0]]
            worst = (jnp.max(x, initial=0).astype(jnp.float32) for x in errors)
            return jnp.stack(_jax.vary_alike(*worst))

        return check_figures(failed, figures, functools.partial(self._message, gradient[1]))

    def _message(self, gradient_limit: float, figures: np.ndarray | None) -> str:
        """Returns the error's text, which names the most likely cause and its cure.

        `figures` holds each leaf's error in single steps, then each leaf's error at the
        checkpoints, and last the gradient's error. It is `None` where the figures cannot be shown.
        """
        cure = f"raise `checkpoints` from {self.checkpoints}, or use `RecursiveCheckpointAdjoint`."
        if figures is None:
            return (
                "The `inverse` of a `ReversibleAdjoint` does not undo the step, or the states that "
                f"it recovered have drifted. Correct the inverse, {cure}"
            )

        def worst(errors: np.ndarray) -> str | None:
            """Describes the worst leaf that is over its limit, if there is one."""
            over = errors > np.asarray(self.limits, np.float32)
            leaf = int(np.argmax(np.where(over, errors, -1)))
            limit = self.limits[leaf]
            off = f"is off by {errors[leaf]:.2g} of its size, where `rtol` is {limit:.2g}"
            off = off if limit else "differs, though it has to be exact"
            return f"`{self.sources[leaf].path}` {off}" if over.any() else None

        stepped, stored = map(worst, figures[:-1].reshape(2, -1))
        if stepped:
            return (
                "The `inverse` of a `ReversibleAdjoint` does not undo the step: taken forward and "
                f"back again, {stepped}. Correct the inverse. If it is only approximate, raise "
                "`rtol`, and `checkpoints` to keep it from drifting; or use "
                "`RecursiveCheckpointAdjoint`."
            )
        start = "The states that the `inverse` of a `ReversibleAdjoint` recovered have drifted"
        if stored:
            return (
                f"{start}: at a checkpoint, {stored}. If the inverse is right, and restores all "
                "that a step overwrites, then rounding errors grew on the way back, as they do "
                f"with damping: {cure}"
            )
        leaf = self.sources[int(np.argmax(figures[:-1].reshape(2, -1).max(axis=0)))].path
        return (
            f"{start}: the gradient is off by {figures[-1]:.2g} of its size, where "
            f"{gradient_limit:.2g} is allowed. The leaf that is furthest off is `{leaf}`. If the "
            "inverse is right, then rounding errors grew on the way back, or the gradient is "
            "sensitive to them, as it is if the state has a large offset or the gradient's terms "
            f"nearly cancel. Use `float64`, allow more with `rtol`, {cure}"
        )
