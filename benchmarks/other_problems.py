"""Problems outside the Moré-Garbow-Hillstrom set, to check that the method is not tuned to it.

Classic functions of the CUTE and Andrei collections, and some statistical fits. They have
no published minima here: a solver is judged against the best value that any solver finds.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .mgh import Problem

PROBLEMS: list[Problem] = []

_N = 50
_I = np.arange(1.0, _N + 1)
_rng = np.random.default_rng(0)
_FEATURES = _rng.normal(size=(200, 20)) * np.exp(_rng.normal(size=20))
_NOISE = _rng.normal(size=200)
_SIGNAL = _FEATURES @ _rng.normal(size=20) / 6
_COUNTS = _rng.poisson(np.exp(np.clip(_SIGNAL, -3, 3))).astype(float)
_LOW_RANK = _rng.normal(size=(8, 2)) @ _rng.normal(size=(2, 8)) + 0.1 * _rng.normal(size=(8, 8))


def _add(name: str, start: object, terms: Callable[[jax.Array], jax.Array]) -> None:
    y0 = np.full(_N, start, float) if np.ndim(start) == 0 else np.array(start, float)
    PROBLEMS.append(Problem(name, lambda y, _: jnp.sum(terms(y)), y0, ()))


def _network(y: jax.Array) -> jax.Array:
    hidden = jnp.tanh(_FEATURES[:, :4] @ y[:20].reshape(4, 5) + y[None, 20:25])
    return jnp.mean((hidden @ y[25:] - np.sin(_FEATURES[:, 0])) ** 2) + 1e-2 * y @ y


_add("arwhead", 1, lambda y: (y[:-1] ** 2 + y[-1] ** 2) ** 2 - 4 * y[:-1] + 3)
_add(
    "bdqrtic",
    1,
    lambda y: (
        (3 - 4 * y[:-4]) ** 2
        + (y[:-4] ** 2 + 2 * y[1:-3] ** 2 + 3 * y[2:-2] ** 2 + 4 * y[3:-1] ** 2 + 5 * y[-1] ** 2)
        ** 2
    ),
)
_add("chained_rosenbrock", -1.2, lambda y: 100 * (y[1:] - y[:-1] ** 2) ** 2 + (1 - y[:-1]) ** 2)
_add("cosine", 1, lambda y: jnp.cos(y[:-1] ** 2 - y[1:] / 2))
_add("cube", [-1.2, 1], lambda y: 100 * (y[1] - y[0] ** 3) ** 2 + (1 - y[0]) ** 2)
_add("dixon_price", 1, lambda y: (y[0] - 1) ** 2 / _N + _I[1:] * (2 * y[1:] ** 2 - y[:-1]) ** 2)
_add("edensch", 0, lambda y: (y[:-1] - 2) ** 4 + (y[1:] * (y[:-1] - 2)) ** 2 + (y[1:] + 1) ** 2)
_add("engval1", 2, lambda y: (y[:-1] ** 2 + y[1:] ** 2) ** 2 - 4 * y[:-1] + 3)
_add("fletchcr", 0, lambda y: 100 * (y[1:] - y[:-1] + 1 - y[:-1] ** 2) ** 2)
_add("hager", 1, lambda y: jnp.exp(y) - np.sqrt(_I) * y)
_add("himmelblau", [1, 1], lambda y: (y[0] ** 2 + y[1] - 11) ** 2 + (y[0] + y[1] ** 2 - 7) ** 2)
_add("liarwhd", 4, lambda y: 4 * (y**2 - y[0]) ** 2 + (y - 1) ** 2)
_add("maratos", [1.1, 0.1], lambda y: y[0] + 100 * (y @ y - 1) ** 2)
_add("nondia", -1, lambda y: (y[0] - 1) ** 2 / _N + 100 * (y[0] - y[:-1] ** 2) ** 2)
_add("power", 1, lambda y: (_I * y) ** 2)
_add("quartc", 2, lambda y: (y - _I) ** 4)
_add("raydan", 1, lambda y: _I / 10 * (jnp.exp(y) - y))
_add("tridia", 1, lambda y: (y[0] - 1) ** 2 / _N + _I[1:] * (2 * y[1:] - y[:-1]) ** 2)
_add("zakharov", np.ones(10), lambda y: y @ y + (_I[:10] @ y / 2) ** 2 + (_I[:10] @ y / 2) ** 4)
_add(
    "logistic",
    np.zeros(20),
    lambda y: jnp.logaddexp(0, -np.sign(_SIGNAL + _NOISE) * (_FEATURES @ y)),
)
_add("poisson", np.zeros(20), lambda y: jnp.exp(_FEATURES @ y) - _COUNTS * (_FEATURES @ y))
_add("robust", np.zeros(20), lambda y: jnp.sqrt(1 + (_FEATURES @ y - _SIGNAL - _NOISE**3) ** 2))
_add(
    "factorisation",
    _rng.normal(size=32),
    lambda y: (y[:16].reshape(8, 2) @ y[16:].reshape(2, 8) - _LOW_RANK) ** 2,
)
_add("network", _rng.normal(size=30), _network)
