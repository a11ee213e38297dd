"""Converts the state of L-BFGS in formats 1 and 2 to the current one.

The input is the flat list of a stored state's arrays. The new state has the same iterate, gradient,
best point, scaling, counts and outcome. Its history of pairs starts again, as it does after a
failed line search, which costs a solve that goes on a few evaluations.

With `p` arrays of parameters, the old arrays came in this order. A *point* is `p` arrays, its loss,
its gradient norm, two more scalars, and the arrays of `aux`.

| In a solution from Optimistix | In `sol.state` of `minimise` |
|---|---|
| The current point, the gradient, the best point | The same |
| The direction, or in format 2 the scales | |
| The line search: 15 scalars | The same |
| The history: `4 p` arrays, the slopes, a matrix in 1 or 2 blocks, a count, `gamma` | The same |
| The monitor: 8 scalars | The same |
| | The scales, 2 scalars, a gradient if there are at most 1,024 parameters, 3 scalars |
| The evaluations, the iterations, whether it is done, and the reason | The same |
"""

import functools
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu

from .._frontend.vectors import Vector, choose
from .._jax import Array
from ..solvers._saved import VERSION, SavedState
from ..solvers.lbfgs.line_search import Search
from ..solvers.lbfgs.state import Point, State, default_history_length, joined

# The kinds of the dtypes of the line search's scalars, by which an old state is recognised.
_SEARCH = "f" * 11 + "bbib"
_MOST_SURVEYED = 1024


def find_search(arrays: Sequence[Array]) -> int | None:
    """Returns the position of the first old line search among `arrays`, if there is one."""
    position = "".join(x.dtype.kind for x in arrays).find(_SEARCH)
    return None if position < 0 else position


def _point(arrays: Sequence[Array], p: int) -> Point:
    return Point(joined(list(arrays[:p])), arrays[p], arrays[p + 1], list(arrays[p + 4 :]))


def _unbatched(
    points: list[Array],
    gamma: Array,
    monitor: list[Array],
    review: list[Array],
    end: list[Array],
    *,
    p: int,
    length: int,
) -> State:
    """Builds the state of one solve, from the parts of the old state that are still needed."""
    size = (len(points) - p) // 2
    current, best = _point(points[:size], p), _point(points[size + p :], p)
    state = State.start(current.y, current.aux, length)
    gradient: Vector = points[size : size + p]
    scales = joined(review[:p]) if review else state.scales
    if len(review) > p + 5:
        # While the old solver probed for a valley, it kept the true gradient here.
        gradient = choose(review[-2] > 0, review[p + 2 : 2 * p + 2], gradient)
    evaluations, iterations, done, reason = end
    loss, steepness, _, start_size, loss_size, gradient_size, _, noise = monitor
    sizes = {"start_size": start_size, "loss_size": loss_size, "gradient_size": gradient_size}
    return state.replace(
        evaluations=evaluations,
        iterations=iterations,
        done=done,
        reason=jtu.tree_map(lambda _: reason, state.reason),
        current=current,
        gradient=joined(gradient),
        best=best,
        scales=scales,
        history=state.history.replace(gamma=gamma),
        search=Search.start((evaluations > 0).astype(gamma.dtype)),
        monitor=state.monitor.replace(loss=loss, gradient=steepness, noise=noise, **sizes),
    )


def converted(
    arrays: Sequence[Array], p: int, in_optimistix: bool, length: int | None = None
) -> tuple[State, int]:
    """Converts the old state with which `arrays` begin. Returns it, and how many arrays it took.

    `length` is that of the new history, which by default is the old one.
    """
    search = find_search(arrays)
    if search is None:
        raise ValueError("The stored data do not hold a state of `LBFGS` where one is expected.")
    # Each of `slopes`, `count`, `review` and `end` is the position of that part of the old state.
    batch_rank, slopes = arrays[search].ndim, search + len(_SEARCH) + 4 * p
    count = slopes + (3 if arrays[slopes + 2].ndim > batch_rank else 2)
    review = end = count + 10
    if not in_optimistix:
        entries = sum(x.size for x in arrays[:p]) // max(arrays[search].size, 1)
        end += p + 5 + p * (entries <= _MOST_SURVEYED)
    build = functools.partial(_unbatched, p=p, length=length or arrays[slopes].shape[-1])
    for _ in range(batch_rank):
        build = jax.vmap(build)
    values = list(map(jnp.asarray, arrays[: end + 4]))
    points, gamma = values[: search - p * in_optimistix], values[count + 1]
    return build(
        points, gamma, values[count + 2 : review], values[review:end], values[end:]
    ), end + 4


def saved_arrays(old: SavedState, arrays: Sequence[Array]) -> tuple[list[Array], int] | None:
    """Converts the solver's arrays of a `SavedState` of version 1, with which `arrays` begin.

    Returns the new arrays and the number of old ones, or `None` if no L-BFGS state is among them.
    """
    p, search = len(old.points[0]), find_search(arrays)
    # Only `LBFGS` has three tolerances.
    if old.tolerances.shape[-1] == 3:
        state, used = converted(arrays, p, in_optimistix=False)
        return jtu.tree_leaves(state), used
    if search is None:
        return None
    # Optimistix's `BestSoFarMinimiser` is around `LBFGS`. Before the state are two vectors, `aux`
    # and a loss, and after it are `aux` and three scalars. The state's own `aux` has the loss too.
    aux = (search - 6 * p - 11) // 3
    start, rank = 2 * p + aux + 1, arrays[search].ndim
    length = arrays[search + len(_SEARCH)].shape[rank]
    if length == 10:
        length = default_history_length([x[(0,) * rank] for x in old.points[0]])
    state, used = converted(arrays[start:], p, in_optimistix=True, length=length)
    end = start + used + aux + 3
    return [*arrays[:start], *jtu.tree_leaves(state), *arrays[start + used : end]], end


def with_arrays(old: SavedState, arrays: list[Array]) -> SavedState:
    """Returns `old` at the current version, with these arrays for its solver."""
    return eqx.tree_at(
        lambda x: (x.version, x.arrays), old, (jnp.full_like(old.version, VERSION), arrays)
    )
