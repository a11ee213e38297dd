"""Estimating the error of a gradient that was taken along states that an inverse recovered.

A backward pass is a linear map `A` from the *seeds*, the backward variables at the last step, to
the gradient. For any direction `v`,

    v · (A seeds) = (Aᵀ v) · seeds

and `Aᵀ` runs from the first step to the last, so it can use the true states. If the left side uses
the recovered ones, the two sides differ by exactly `v · error`, wherever and however the error
arose. A *probe* measures that difference for one pseudo-random `v`, whose entries are divided by
the gradient's scale. The root mean square over probes estimates the relative error.

There is one estimate for each *lane*, or element of a `vmap`'s batch. Throughout, `ys` are the
backward variables, and `j` is a place among them.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._ir.program import Program
from ..._jax import Array, Flag, Index
from ..._jax.manual_axes import with_axes
from .devices import Devices
from .drift import largest_size, magnitude
from .tangents import Tangents

# `ReversibleAdjoint` promises a gradient within 1%. The estimate comes from a few samples, so it is
# held to half of that.
_LIMIT = 0.005
# A gradient passes once the estimate is below this share of the limit, after 1, 2, ... probes.
# Few probes can all be small by chance, so they have to show a wider margin.
_PASS_MARKS = (0.01, 0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 1.0)
# An estimate of so many times the limit needs no further probe.
_HOPELESS = 10
# An array of at most so many entries may mix units, so each entry has a scale of its own. A larger
# one may be a field, whose entries ahead of a wavefront hold only the rounding errors of the rest.
_FEW_ENTRIES = 8


def _mixed(x: Array) -> Array:
    """Hashes 32-bit integers. Unlike `jax.random`, the hash fuses into one small kernel."""
    for factor in (0x9E3779B1, 0x85EBCA6B):
        x = (x ^ (x >> np.uint32(16))) * np.uint32(factor)
    return x ^ (x >> np.uint32(15))


def _pseudo_random(shape: tuple, salt: Array) -> Array:
    """Returns numbers of either sign, between 0.5 and 1.5 in size, which depend only on `salt`.

    None is so small as to miss the error of an entry, and their sizes differ, so that the errors of
    two entries do not cancel.
    """
    total = jnp.broadcast_to(salt, shape)
    for axis, size in enumerate(shape):
        salt = _mixed(salt + np.uint32(1))
        total += lax.broadcast_in_dim(_mixed(salt + lax.iota(np.uint32, size)), shape, (axis,))
    # The top 24 bits of the hash give a number from -1 to 1.
    uniform = (_mixed(total) >> np.uint32(8)).astype(jnp.float32) / 2**23 - 1
    return uniform + jnp.where(uniform < 0, np.float32(-0.5), np.float32(0.5))


def _wide(x: Array) -> Array:
    """Returns `x` in device memory, and in at least 32 bits."""
    x = _jax.on_device(x)
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def _count_lane_axes(program: Program, variables: Sequence[int]) -> int:
    """Returns how many leading axes all the cotangents `variables` have from `vmap`.

    A closed-over array has no recorded rank, so its shape has to tell. The answer is the longest
    leading shape that all the cotangents share, and that the sizes of the `vmap`s could make.
    """
    sources = filter(None, (x.source for x in program.variables))
    ranks: dict[int | None, int] = {source.position: source.ndim for source in sources}
    shapes = [program.avals[i].shape for i in variables]
    own_ranks = [ranks.get(program.variables[i].derived_from, 0) for i in variables]
    for count in range(min(len(shape) - rank for shape, rank in zip(shapes, own_ranks)), 0, -1):
        leading = {shape[:count] for shape in shapes}
        if len(leading) == 1 and leading <= set(itertools.combinations(program.lanes[::-1], count)):
            return count
    return 0


class Probes:
    """The probes of one backward pass.

    A pass `is_partial` if another pass goes on from its results, as after a group of lanes. All its
    backward variables then matter, and not only the program's outputs.

    Attributes:
        avals: The type of each backward variable.
        probed: The places of the backward variables whose error matters.
        lanes: The number of leading axes that all the probed variables have from `vmap`.
        shape: The sizes of those axes, which is the shape of an estimate.
        separable: Whether every backward variable has those axes, so that an inner product can be
            taken for each lane.
        eps: The precision of the least precise backward variable.
        limit: The largest estimated error that passes.
        small: The probed variables with so few entries that each entry gets a scale of its own.
    """

    def __init__(self, program: Program, devices: Devices, is_partial: bool) -> None:
        inverse, backward = program.origin.budget.inverse, program.backward
        assert inverse is not None
        self.devices, self.avals = devices, [program.avals[i] for i in backward]
        matters = lambda i: is_partial or i in program.outputs
        self.probed = [j for j, i in enumerate(backward) if matters(i) and self.avals[j].size]
        variables = [backward[j] for j in self.probed]
        self.lanes = _count_lane_axes(program, variables) if variables else 0
        self.shape = self.avals[self.probed[0]].shape[: self.lanes] if variables else ()
        self.separable = _count_lane_axes(program, backward) >= self.lanes
        self.eps = max(float(jnp.finfo(aval.dtype).eps) for aval in self.avals)
        # Sixteen bits have too few digits for the usual limit.
        self.limit = max(_LIMIT, inverse.rtol or 0, self.eps**0.5)
        few = lambda j: math.prod(self.avals[j].shape[self.lanes :]) <= _FEW_ENTRIES
        self.small = [j for j in self.probed if few(j) and not devices.axes]

    def _sum(self, x: Array, lanes: int) -> Array:
        """Sums `x` over all but its first `lanes` axes, and over the devices that split it."""
        return self.devices.combined(lax.psum, jnp.sum(x, axis=tuple(range(lanes, x.ndim))))

    def _spread(self, each: Array, j: int) -> Array:
        """Adds axes to `each`, a figure for each lane, to broadcast against variable `j`."""
        return lax.expand_dims(each, range(each.ndim, self.avals[j].ndim))

    def _size(self, x: Array, j: int) -> Array:
        """Returns each lane's largest entry of `x` or, if that is more, a quarter of its norm.

        A probe measures the Euclidean norm of the error, which grows with the number of entries.
        """
        largest = self._spread(self.devices.combined(lax.pmax, largest_size(x, self.lanes)), j)
        # Dividing by the largest entry keeps the squares from overflowing.
        shares = magnitude(x) / jnp.where(largest > 0, largest, 1)
        norm = self._spread(jnp.sqrt(self._sum(shares**2, self.lanes)), j)
        return largest * jnp.maximum(norm / 4, 1)

    def peaks(self, ys: Sequence[Array], old: Sequence[Array] | None = None) -> list[Array]:
        """Returns the largest size so far of each entry of the `small` variables.

        That size tells the entry's unit. `old` is the result of the previous call, if there was
        one.
        """
        new = [magnitude(ys[j]) for j in self.small]
        return new if old is None else list(map(jnp.maximum, old, new))

    def scales(self, ys: Mapping[int, Array], peaks: Sequence[Array]) -> list[Array]:
        """Returns what the error of each probed variable is relative to.

        Each scale broadcasts against its variable.
        """
        scales = {j: self._size(ys[j], j) for j in self.probed}
        for j, peak in zip(self.small, peaks):
            # An entry that happens to end near zero gets a tenth of its peak as its scale.
            entry_scale = jnp.minimum(jnp.maximum(magnitude(ys[j]), peak / 10), scales[j])
            scales[j] = jnp.where(entry_scale > 0, entry_scale, scales[j])
        return list(scales.values())

    def fingerprints(self, ys: Mapping[int, Array], number: Index) -> list[Array]:
        """Returns enough of each probed variable to tell how much it changes between two passes.

        A small variable gives its entries. Any other gives its projection on the pseudo-random
        direction that `number` chooses.
        """

        def one(j: int) -> Array:
            y = _wide(ys[j])
            if j in self.small:
                return y
            v = self._direction(j, jnp.ones((), magnitude(y).dtype), number)
            return self._spread(self._sum(_wide(v) * y, self.lanes), j) / 4

        return list(map(one, self.probed))

    def allowing_for_noise(
        self, scales: Sequence[Array], first: Sequence[Array], again: Sequence[Array]
    ) -> list[Array]:
        """Returns `scales`, enlarged where two passes show that no digit is correct.

        `first` and `again` are the fingerprints of the two passes. The gradient of a bias before a
        normalisation, say, is zero but for rounding. No two adjoints agree on such a gradient, and
        the inverse is not at fault.
        """

        def one(j: int, scale: Array, a: Array, b: Array) -> Array:
            noise, size = magnitude(a - b), magnitude(a) if j in self.small else scale
            return jnp.where(noise > size / 10, jnp.maximum(scale, 64 * noise / self.limit), scale)

        return list(map(one, self.probed, scales, first, again))

    def _direction(self, j: int, scale: Array, number: Index) -> Array:
        """Returns the direction of probe `number` for variable `j`, divided by `scale`."""
        aval = self.avals[j]
        salt = _mixed(number.astype(jnp.uint32) + np.uint32(1)) + np.uint32(j << 8)
        salt = with_axes(salt, _jax.varying(aval))
        # Devices that hold different parts of the variable draw different numbers.
        for axis in self.devices.split_over(aval):
            salt = _mixed(salt) + lax.axis_index(axis).astype(jnp.uint32)
        draw = lambda salt: _pseudo_random(aval.shape, salt).astype(scale.dtype)
        v = draw(salt)
        if jnp.issubdtype(aval.dtype, jnp.complexfloating):
            v = lax.complex(v, draw(_mixed(salt)))
        # A gradient of zero has no scale, so its error is absolute. The floor prevents overflow.
        floor = float(jnp.finfo(aval.dtype).tiny) ** 0.75
        scale = jnp.where(scale > 0, jnp.maximum(scale, floor), 1)
        return _jax.conform(v / with_axes(scale, _jax.varying(aval)).astype(v.dtype), aval)

    def _product(self, tangent: Array, y: Array) -> Array:
        """Returns the inner product of `tangent` and `y`, lane by lane if `separable`."""
        terms = jnp.real(_wide(tangent) * _wide(y))
        # A tangent may overflow where the cotangent is zero, and such a term counts as zero.
        terms = jnp.where(jnp.isnan(terms) & (_wide(y) == 0), 0, terms)
        return self._sum(terms, self.lanes * self.separable).astype(float)

    def _difference(
        self, v: list[Array], ys: Mapping[int, Array], pushed: Tangents, seeds: Mapping[int, Array]
    ) -> Array:
        """Returns how far apart the two sides of the module's identity are, for each lane.

        `v` is the probe's direction, `ys` is the gradient, and `pushed` holds `Aᵀ v`.
        """
        left = sum(self._product(v[j], ys[j]) for j in self.probed)
        right = sum(self._product(pushed.values[j], seed) for j, seed in seeds.items())
        # A gradient that is not finite along the true states either is no error of the inverse.
        apart = jnp.where(jnp.isfinite(left) | jnp.isfinite(right), left - right, 0)
        # The offsets account for the constant terms of users' rules, which `Aᵀ` leaves out.
        total = jnp.sum(apart) - sum(self._sum(x, 0) for x in pushed.offsets)
        # The identity holds for each lane alone only if lanes do not communicate, but it always
        # holds for their sum. An error in one lane shows in both, so the smaller of the two counts.
        size = lambda x: jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)).astype(jnp.float32)
        total = jnp.where(jnp.all(apart == 0) & ~jnp.isfinite(total), 0, total)
        return jnp.broadcast_to(jnp.minimum(size(apart), size(total)), self.shape)

    def no_error(self) -> Array:
        """Returns an estimate of zero for each lane."""
        return self.devices.vary(jnp.zeros(self.shape, jnp.float32))

    def error(
        self,
        ys: Mapping[int, Array],
        seeds: Mapping[int, Array],
        scales: Sequence[Array],
        push: Callable[[list[Array], Index], Tangents],
    ) -> Array:
        """Returns the estimated relative error of the gradient `ys` in each lane.

        Probes are added until every lane has clearly passed or failed, or `_PASS_MARKS` runs out.
        `push` applies `Aᵀ` to a direction, and is also given the number of the probe. Seeds that
        are zero may be left out of `seeds`.
        """
        marks = jnp.asarray([self.limit * share for share in _PASS_MARKS], jnp.float32)
        estimate = lambda count, squares: jnp.sqrt(squares / count.astype(jnp.float32))

        def probe(carry: tuple[Index, Array, Flag]) -> tuple[Index, Array, Flag]:
            count, squares, _ = carry
            v = list(map(_jax.zeros, self.avals))
            for j, scale in zip(self.probed, scales):
                v[j] = self._direction(j, scale, count)
            difference = self._difference(v, ys, push(v, count), seeds)
            count, squares = count + 1, squares + difference**2
            error, mark = estimate(count, squares), _jax.get_row(marks, count - 1)
            undecided = (error > mark) & (error < _HOPELESS * self.limit)
            return count, squares, self.devices.anywhere(undecided) & (count < len(_PASS_MARKS))

        vary = self.devices.vary
        start = vary(jnp.int32(0)), self.no_error(), vary(jnp.array(True))
        return estimate(*lax.while_loop(lambda carry: carry[2], probe, start)[:2])
