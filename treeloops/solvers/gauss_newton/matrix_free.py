"""A Jacobian that is too large to store, and is known only by its products with vectors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ..._frontend.vectors import Real, choose, divide
from ..._jax import Array, Flag
from ...adjoints._base import WhileLoop
from ...adjoints._checkpoint import RecursiveCheckpointAdjoint
from ...adjoints.implicit.linear_methods import probe
from .jacobian import AbstractJacobian, Damped, Flat

# The products from which the sizes of rows or columns are estimated.
_PROBES = 4
# Estimated sizes within this factor of their mean count as equal, since uneven scaling would only
# slow conjugate gradients down.
_EVEN = 8
# Far from a solution, conjugate gradients reduce the gradient to this share.
_ROUGH = 1e-4
# A step that leaves this share of the residuals is as good as an exact one.
_SOLVED = 1e-2
# The steps of conjugate gradients after which a square system gets another method.
_FIRST_STEPS = 200
# Our own loop, so that the iterations of a solve can be differentiated.
_LOOP = WhileLoop(RecursiveCheckpointAdjoint())


def _square(x: Flat) -> Real:
    return jnp.sum(x * x)


class _Search(NamedTuple):
    """The state of conjugate gradients on the damped problem."""

    step: Flat
    residual: Flat
    direction: Flat
    # The squared length of the gradient.
    slope: Real
    gain: Real


@dataclasses.dataclass(frozen=True)
class MatrixFree(AbstractJacobian):
    """A Jacobian that is known by its products. The two arrays only give the types."""

    forward: Callable[[Flat], Flat]
    backward: Callable[[Flat], Flat]
    unknowns: Flat
    residuals: Flat

    def times(self, v: Flat) -> Flat:
        return self.forward(v)

    def transposed(self, u: Flat) -> Flat:
        return self.backward(u)

    def scaled(self, rows: Flat | None, columns: Flat | None) -> "MatrixFree":
        by = lambda factors, x: x if factors is None else factors * x
        return dataclasses.replace(
            self,
            forward=lambda v: by(rows, self.forward(by(columns, v))),
            backward=lambda u: by(columns, self.backward(by(rows, u))),
        )

    def _sampled(self, product: Callable[[Flat], Flat], v: Flat, like: Flat) -> Flat:
        """Returns the largest of a few products with `v`, each with pseudo-random signs."""
        sample = lambda k, most: jnp.maximum(most, jnp.abs(product(v * probe(v, k))))
        return lax.fori_loop(0, _PROBES, sample, jnp.zeros_like(like))

    def terms(self, v: Flat) -> Flat:
        return self._sampled(self.forward, v, self.residuals)

    def column_sizes(self) -> Flat:
        ones = jnp.ones_like(self.residuals)
        return self.evened(self._sampled(self.backward, ones, self.unknowns))

    def evened(self, sizes: Flat) -> Flat:
        usual = jnp.exp(jnp.mean(jnp.log(jnp.where(sizes > 0, sizes, 1)), where=sizes > 0))
        return jnp.where((sizes > usual / _EVEN) & (sizes < usual * _EVEN), usual, sizes)

    def _downhill(self, step: Flat, residual: Flat, damping: Real) -> Flat:
        return -self.backward(residual) - damping * step

    def _search_from(self, step: Flat, r: Flat, damping: Real) -> _Search:
        residual = r + self.forward(step)
        direction = self._downhill(step, residual, damping)
        gain = _square(r) - _square(residual) - damping * _square(step)
        return _Search(step, residual, direction, _square(direction), gain)

    def _advanced(self, damping: Real, old: _Search) -> _Search:
        """Takes a step of CGLS, the conjugate gradients that update the residuals themselves."""
        image = self.forward(old.direction)
        length = divide(old.slope, _square(image) + damping * _square(old.direction))
        step, residual = old.step + length * old.direction, old.residual + length * image
        slope = _square(downhill := self._downhill(step, residual, damping))
        direction = downhill + divide(slope, old.slope) * old.direction
        return _Search(step, residual, direction, slope, old.gain + length * old.slope)

    def _as_a_system(self, r: Flat, wanted: Flag) -> Flat:
        """Solves the square system `J s = -r` by van der Vorst's BiCGStab, if that is `wanted`."""
        shadow = r + jnp.sqrt(_square(r) / r.size) * probe(r) / 8

        def advance(state: tuple[Flat, Flat, Flat, Real]) -> tuple[Flat, Flat, Flat, Real]:
            step, left, direction, overlap = state
            image = self.forward(direction)
            alpha = divide(overlap, jnp.sum(shadow * image))
            half = left - alpha * image
            second = self.forward(half)
            omega = divide(jnp.sum(second * half), _square(second))
            step, left = step + alpha * direction + omega * half, half - omega * second
            beta = divide(new := jnp.sum(shadow * left), overlap) * divide(alpha, omega)
            return step, left, left + beta * (direction - omega * image), new

        going = lambda x: wanted & (_square(x[1]) > _ROUGH**2 * _square(r)) & (x[3] != 0)
        start = jnp.zeros_like(r), -r, -r, -jnp.sum(shadow * r)
        return _LOOP(going, advance, start, max_steps=2 * len(r))[0]

    def solve(self, r: Flat, damping: Real, free: Array, exactly: Flag, eps: float) -> Damped:
        zero, advance = jnp.zeros_like(self.unknowns), functools.partial(self._advanced, damping)
        search = self._search_from(zero, r, damping)
        share = jnp.where(exactly, min(_ROUGH, eps**0.5), _ROUGH).astype(r.dtype)
        # Below the rounding of its own product, the gradient would lead the iteration astray.
        least = lambda x, first=search.slope: (
            share**2 * first + (4 * eps) ** 2 * _square(x.residual)
        )
        going = lambda x: (x.slope > least(x)) & (_square(x.residual) > _SOLVED**2 * _square(r))
        if len(zero) == len(r):
            # CGLS needs about as many steps as the condition number, and BiCGStab its square root.
            search = _LOOP(going, advance, search, max_steps=_FIRST_STEPS)
            step = self._as_a_system(r, going(search) & exactly & jnp.all(free))
            other = self._search_from(step, r, damping)
            search = choose(other.gain > search.gain, other, search)
        last = _LOOP(going, advance, search, max_steps=4 * len(zero) + 100)
        return Damped(last.step, last.gain, jnp.array(False))
