"""Transposing a linear function, also if a result's cotangent has another type than the result.

A *reduced* array is the same on all the devices along a mesh axis. Its cotangent is *unreduced*:
each device holds one term of a sum. The reverse holds too. Before JAX 0.12.2,
`jax.linear_transpose` rejects such a cotangent for a result. So `transposed` replaces that result
by a scalar, through a primitive whose transpose supplies the real cotangent.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from .arrays import has_reduction
from .primitives import ad, new_primitive
from .types import Array

_SCALAR = np.float32(0)

# A linear map to a scalar, whose transpose ignores its cotangent and returns `seed()`. The
# primitive exists only to be transposed.
_seeded_p = new_primitive("seeded")
_seeded_p.def_abstract_eval(lambda _, seed: jax.typeof(_SCALAR))
_seeded_p.def_impl(lambda _, seed: _SCALAR)
ad.primitive_transposes[_seeded_p] = lambda _, __, seed: [seed()]


def transposed(
    fn: Callable[..., list[Array]], primals: Sequence[Array], cotangents: Sequence[Array]
) -> list[Array]:
    """Returns the cotangents of the arguments of the linear `fn`, given those of its results.

    Only the types of `primals` matter.
    """
    need_stand_ins = [has_reduction(jax.typeof(x)) for x in cotangents]

    def with_stand_ins(*args: Array) -> list[Array]:
        outs = zip(fn(*args), cotangents, need_stand_ins, strict=True)
        return [
            _seeded_p.bind(y, seed=lambda x=x: x) if needs_stand_in else y
            for y, x, needs_stand_in in outs
        ]

    seeds = [
        _SCALAR if needs_stand_in else x for x, needs_stand_in in zip(cotangents, need_stand_ins)
    ]
    return list(jax.linear_transpose(with_stand_ins, *primals)(seeds))
