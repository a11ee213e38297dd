"""One step of Anderson's method, with the guards that make it as safe as plain iteration.

The *image* of `y` is `fn(y)`, its *residual* is `fn(y) - y`, and a *plain step* goes to the image.
A *mixed step* goes to the combination of the last few images whose residuals combine to the least.
It is refused if it points against the residual, as it does towards a fixed point that repels, and
undone if the residual grows. If the solve fails all the same, it starts again with plain steps
alone.

A step makes exactly one evaluation, and one after the end changes nothing.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float, Int

from ... import _jax
from ..._arguments.records import Record
from ..._frontend.across import across_lanes
from ..._frontend.vectors import (
    Real,
    Vector,
    choose,
    divide,
    dot,
    dtype_of,
    finite_part,
    largest,
    magnitudes,
    max_norm,
    scale,
    subtract,
)
from ..._ir.rows import put
from ..._jax import Array, Flag
from .._reasons import StopReason
from .._rows import combine, products
from ..problems.fixed_point import FixedPoint
from .safeguard import Safeguard
from .stagnation import Residual, Stagnation

# The diagonal of the normal equations is raised by this many units in its last place.
_RIDGE = 10
# A mixed step stands if its residual is at most this multiple of that at the start of its stretch.
_GROWTH = 2
# A mixed step is at most this long, in multiples of the residual over the root of the precision.
_REACH = 0.3


class Point(Record):
    y: Vector
    image: Vector
    residual_norm: Real
    aux: list[Array]


class Mixer(Record):
    # The differences of successive residuals, and of successive images. An empty row is zero.
    residuals: Vector
    images: Vector
    stored: Int[Array, ""]
    safeguard: Safeguard
    # The last step was undone, so the next is plain.
    undone: Bool[Array, ""]
    # Whether any mixed step has stood, and whether the solve has since started again.
    used: Bool[Array, ""]
    abandoned: Bool[Array, ""]
    start: Vector

    @property
    def length(self) -> int:
        return len(self.residuals[0])


class State(Record):
    current: Point
    # The largest that each entry has been.
    peak: Vector
    mixer: Mixer | None
    stagnation: Stagnation
    # Whether the next evaluation is of `current.y` itself.
    fresh: Bool[Array, ""]
    evaluations: Int[Array, ""]
    iterations: Int[Array, ""]
    done: Bool[Array, ""]
    reason: StopReason


def start(problem: FixedPoint, y: Vector, history_length: int) -> State:
    no, none, never = jnp.array(False), jnp.int32(0), jnp.full((), jnp.inf, dtype_of(y))
    rows = [_jax.stacked_zeros(jax.typeof(x), history_length) for x in y]
    return State(
        current=Point(y, y, never, problem.blank_aux()),
        peak=[jnp.zeros_like(x) for x in y],
        mixer=Mixer(rows, rows, none, Safeguard.start(never), no, no, no, y)
        if history_length
        else None,
        stagnation=Stagnation.start(lax.stop_gradient(max_norm(y))),
        fresh=~no,
        evaluations=none,
        iterations=none,
        done=no,
        reason=StopReason.max_steps_reached,
    )


def _solve(gram: Float[Array, "m m"], rhs: Float[Array, " m"]) -> Float[Array, " m"]:
    """Solves the normal equations by elimination, which costs less than a library call."""
    size, diagonal = len(rhs), jnp.diagonal(gram)
    ridge = jnp.where(diagonal > 0, _RIDGE * jnp.finfo(rhs.dtype).eps * diagonal, 1)

    def eliminate(k: Int[Array, ""], table: Array) -> Array:
        row = divide(table[k], table[k, k])[None, :]
        return jnp.where((jnp.arange(size) == k)[:, None], row, table - table[:, k, None] * row)

    table = jnp.concatenate([gram + jnp.diag(ridge), rhs[:, None]], axis=1)
    return lax.fori_loop(0, size, eliminate, table)[:, -1]


def _next_point(state: State, mixer: Mixer, residual: Vector, plain: Vector) -> tuple[Vector, Flag]:
    """Returns the mixed point and true, or else the `plain` point and false."""
    at = state.current
    wanted = mixer.safeguard.mixing & (mixer.stored > 0) & ~mixer.undone & ~state.done

    def mix() -> tuple[Vector, Flag]:
        # The residual is scaled to size one, so that no square overflows.
        norm = jnp.where(state.fresh, 1, at.residual_norm)
        rows, unit = mixer.residuals, scale(divide(jnp.ones_like(norm), norm), residual)
        leap = combine(_solve(products(rows, rows), products(rows, unit)), mixer.images)
        # After a longer leap, a residual that has not changed would pass for rounding.
        reach = _REACH * jnp.finfo(norm.dtype).eps ** -0.5
        mixed = subtract(at.image, scale(norm * reach / jnp.maximum(max_norm(leap), reach), leap))
        ahead = dot(subtract(mixed, at.y), unit)
        goes = wanted & (ahead > 0) & (ahead < jnp.inf)
        return choose(goes, mixed, plain), goes

    # Under `shard_map`, both branches must give values that vary over the same axes.
    axes = _jax.varying(jax.typeof(at.residual_norm + max_norm(plain)))
    unmixed = lambda: (plain, _jax.vary(jnp.zeros_like(wanted), axes))
    return lax.cond(across_lanes(wanted), mix, unmixed)


def _remember(mixer: Mixer, old: Point, new: Point, mixed: Flag, accept: Flag) -> Mixer:
    """Stores the differences from `old` to `new`, if mixing is on and the step was accepted."""
    store = accept & mixer.safeguard.mixing
    slot = jnp.where(store, lax.rem(mixer.stored, jnp.int32(mixer.length)), -1)
    factor = divide(jnp.ones_like(old.residual_norm), old.residual_norm)

    def stored(rows: Vector, row: Vector) -> Vector:
        return [put(table, slot, x, "set") for table, x in zip(rows, scale(factor, row))]

    change = subtract(subtract(new.image, new.y), subtract(old.image, old.y))
    return mixer.replace(
        residuals=stored(mixer.residuals, change),
        images=stored(mixer.images, subtract(new.image, old.image)),
        stored=mixer.stored + store.astype(jnp.int32),
        undone=mixed & ~accept,
        used=mixer.used | (mixed & accept),
    )


def _measure(y: Vector, image: Vector, before: Vector, peak: Vector) -> tuple[Residual, Vector]:
    """Returns the residual's norms at `y`, and the new `peak`. `before` is the last residual."""
    y, image, before, peak = lax.stop_gradient((y, image, before, peak))
    residual, sizes = subtract(image, y), list(map(jnp.maximum, magnitudes(y), magnitudes(image)))
    peak = list(map(jnp.maximum, peak, sizes))

    def over(sizes: Vector) -> Real:
        return largest([jnp.where(x > 0, jnp.abs(r) / x, 0) for r, x in zip(residual, sizes)])

    norms = max_norm(residual), over(sizes), over(peak), max_norm(subtract(residual, before))
    return Residual(*norms, max_norm(y)), peak


def _started_again(state: State, when: Flag) -> State:
    """Goes back to the start `when` that is set, and from then on takes only plain steps."""
    assert state.mixer is not None
    at, safeguard = state.current, state.mixer.safeguard
    return state.replace(
        current=at.replace(y=choose(when, state.mixer.start, at.y)),
        peak=choose(when, [jnp.zeros_like(x) for x in state.peak], state.peak),
        mixer=state.mixer.replace(
            abandoned=state.mixer.abandoned | when,
            safeguard=safeguard.replace(mixing=safeguard.mixing & ~when),
        ),
        stagnation=choose(when, Stagnation.start(state.stagnation.start_size), state.stagnation),
        fresh=state.fresh | when,
    )


def step(problem: FixedPoint, meets: Callable[[Vector, Vector], Flag], state: State) -> State:
    """Returns the state after one more evaluation. `meets` tests a point against its image."""
    at, eps, running, mixer = state.current, problem.eps, ~state.done, state.mixer
    before = subtract(at.image, at.y)
    y, mixed, most = choose(state.fresh | state.done, at.y, at.image), jnp.array(False), jnp.inf
    if mixer is not None:
        y, mixed = _next_point(state, mixer, before, y)
        most = jnp.where(mixed, _GROWTH * mixer.safeguard.mark, most)
    image, aux = problem.evaluate(y, at.y)

    seen, sizes = _measure(y, image, before, state.peak)
    finite = jnp.isfinite(seen.norm)
    new = Point(y, finite_part(image), seen.norm, aux)
    accept = running & finite & (seen.norm <= most)
    stagnation = choose(accept, state.stagnation.after(seen, mixed, eps), state.stagnation)
    converged = meets(*lax.stop_gradient((y, image))) | stagnation.at_rounding_level(seen, eps)

    if mixer is not None:
        mixer = _remember(mixer, at, new, mixed, accept)
        allowed = ~mixer.abandoned & ~(accept & stagnation.is_negligible(seen, eps))
        safeguard = mixer.safeguard.after(jnp.where(accept, seen.norm, at.residual_norm), allowed)
        mixer = mixer.replace(safeguard=lax.stop_gradient(safeguard))
    after = state.replace(
        current=choose(accept | (running & state.fresh), new, at),
        peak=choose(accept, sizes, state.peak),
        mixer=mixer,
        stagnation=stagnation,
        fresh=state.fresh & ~running,
        evaluations=state.evaluations + running.astype(jnp.int32),
        iterations=state.iterations + (accept & ~state.fresh).astype(jnp.int32),
    )

    broke = running & ~finite & ~mixed
    stalled = accept & ~converged & stagnation.exhausted(after.evaluations)
    if mixer is not None:
        again = (broke | stalled) & mixer.used & ~mixer.abandoned
        after, broke, stalled = _started_again(after, again), broke & ~again, stalled & ~again
    grown = ~state.fresh & (at.residual_norm * eps > state.stagnation.norm)
    reason = StopReason.where(stalled, StopReason.stalled, state.reason)
    reason = StopReason.where(broke, StopReason.nonfinite, reason)
    reason = StopReason.where((broke | stalled) & grown, StopReason.unbounded, reason)
    reason = StopReason.where(accept & converged, StopReason.converged, reason)
    return after.replace(done=state.done | broke | stalled | (accept & converged), reason=reason)
