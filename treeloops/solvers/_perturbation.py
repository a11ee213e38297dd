"""Evaluating a traced function with an error like that of rounding in each operation.

The errors are pseudo-random, and can be scaled up. They reach into scans, conditionals and calls,
since the result of those may be far smaller than the values whose rounding it carries.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from .. import _jax
from .._frontend.vectors import Real
from .._ir.primitive import bind, loop_p, program_of
from .._ir.program import Derived, Variant
from .._ir.signature import Operands
from .._ir.structure import Trips
from .._jax import Array, Eqn, Index, ops
from .._jax.calls import can_reopen, reopen
from .._jax.graph import Env, Graph, anywhere_in, operands
from .._jax.layouts import is_elementwise
from ..adjoints.implicit.linear_methods import probe

# The error of an unknown, or of an operation on single entries, in units in the last place.
_ULPS = 4
# An operation whose workings are unknown has this power of `eps` as its error.
OPAQUE_POWER = 2 / 3
# The operations take so many pseudo-random factors in turn.
_FACTORS = 251


def simple_error(x: Array, terms: float = 1.0) -> float:
    """Returns the relative error of an `x` whose entries each combine so many `terms`."""
    eps = float(jnp.finfo(x.dtype).eps)
    return min(_ULPS * math.sqrt(terms) * eps, eps**OPAQUE_POWER)


def _terms(eqn: Eqn) -> float:
    """Returns how many rounded terms an entry of a result has, or infinity if that is unknown."""
    if ops.moves_entries(eqn) and not ops.is_conversion(eqn):
        return 0.0
    if is_elementwise(eqn):
        return math.inf if ops.is_approximate(eqn) else 1.0
    taken, made = ([x.size for x in _jax.avals_of(xs)] for xs in (eqn.invars, eqn.outvars))
    if ops.inner_jaxprs(eqn) or not all(isinstance(n, int) for n in taken + made):
        return math.inf
    # An operation with a smaller result than its operands, such as a sum, combines their entries.
    most = max(taken, default=0)
    return float(most) if most > max(made, default=0) else math.inf


def _may_never_end(eqn: Eqn) -> bool:
    """Whether `eqn` may belong to a loop that tests its own values, which errors could prolong."""
    if eqn.primitive is loop_p:
        return program_of(eqn).trips is not Trips.FIXED
    return ops.is_while(eqn) or ops.is_unvmap(eqn) or ops.calls_foreign_code(eqn)


@dataclasses.dataclass(frozen=True)
class Perturbation:
    """Errors of `size` times those of rounding. Each `sample` has other signs."""

    size: Real
    sample: Index
    factors: Float[Array, " factors"]
    operations: Iterator[int]
    in_loop: bool = False

    @staticmethod
    def of(size: Real, sample: Index) -> "Perturbation":
        factors = lax.optimization_barrier(probe(jnp.zeros(_FACTORS, size.dtype), sample))
        return Perturbation(size, sample, factors, itertools.count(1))

    def rule(self, eqn: Eqn, env: Env) -> list[Array]:
        """Evaluates `eqn` with the errors."""
        args = operands(eqn, env)
        if not anywhere_in(eqn, _may_never_end):
            # The errors of many steps add up, and so need less of a margin each.
            is_loop = eqn.primitive is loop_p or ops.is_scan(eqn)
            inner = dataclasses.replace(self, size=self.size / 2, in_loop=True) if is_loop else self
            if eqn.primitive is loop_p:
                return inner._in_our_loop(eqn, args)
            if can_reopen(eqn):
                return reopen(eqn, args, lambda graph, xs: (graph(*xs, rule=inner.rule), None))[0]
            if ops.has_own_derivative(eqn):
                return Graph(ops.callee(eqn))(*args, rule=self.rule)
            if _terms(eqn) == math.inf and not ops.inner_jaxprs(eqn):
                # Terms may cancel inside, as in a polynomial, so the operands get errors too.
                args = [self._rounded(x, 1.0) for x in args]
        return [self._rounded(x, _terms(eqn)) for x in _jax.rebind(eqn, args)]

    def _rounded(self, x: Array, terms: float) -> Array:
        if not terms or _jax.is_ref(x) or not _jax.is_inexact(jax.typeof(x)):
            return x
        x = jnp.asarray(x)
        # A factor from a table compiles far more quickly than a hash for each operation.
        factor = self.factors[next(self.operations) % _FACTORS] * self.size * simple_error(x, terms)
        pattern = self.sample
        if self.in_loop:
            # As in real rounding, two steps share an error only if they share the value.
            bits = lax.bitcast_convert_type(jnp.real(x).astype(jnp.float32), jnp.int32)
            pattern += (bits >> 16) * _FACTORS
        signs = jnp.sign(probe(x, pattern)) if self.in_loop or jnp.ndim(x) else 1
        return x * (1 + signs * factor.astype(x.dtype))

    def _in_our_loop(self, eqn: Eqn, args: Sequence[Array]) -> list[Array]:
        def change(variant: Variant) -> Derived:
            return variant.retrace(lambda values: variant.apply(values, self.rule))

        program = program_of(eqn)
        new, consts = program.transform("the test for a root", change)
        given = program.operands(args)
        return program.flat_results(bind(new, Operands(given.initial + consts, given.checkpoints)))
