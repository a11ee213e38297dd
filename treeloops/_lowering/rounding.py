"""Making a step round the same way wherever it is compiled, so that a replay repeats it exactly.

A gradient compiles a step at least twice: for the first pass, which gives the loop's value, and for
the *replays* that recover each step's values going back. On a CPU, the compiler merges a product
with the sum that uses it, which skips one rounding. Whether it does so depends on what else is
computed nearby, and that differs between the first pass and a replay. On a chaotic body, one such
bit soon changes the whole path.

So this pass rounds each product before it is added, by adding a zero whose value the compiler
cannot see. That addition is the one that gets merged, and it gives the rounded product either way.
A reduction is left alone. XLA nearly always fuses a product into a reduction in the same way, and
the barrier that would make sure of it can slow a body by three quarters.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import lax

from .. import _jax
from .._ir.program import Variant
from .._ir.variables import Flow
from .._jax import Array, Atom, Aval, Eqn, Var, aval_of, ops, written_out
from .._jax.calls import can_reopen, rebuild_while, reopen, solving
from .._jax.graph import Env, Graph, Rule, anywhere_in, is_in, operands

_DTYPES = np.dtype(np.float32), np.dtype(np.float64)


def _products(graph: Graph) -> set[Var]:
    """Returns the values whose last instruction may be a multiplication, once XLA has fused."""
    products: set[Var] = set()
    for eqn in graph.eqns:
        moved = ops.moves_entries(eqn) and any(is_in(atom, products) for atom in eqn.invars)
        # The result of a call counts too, since the call may end in a multiplication.
        if moved or ops.may_multiply_last(eqn) or ops.inner_jaxprs(eqn):
            products.update(eqn.outvars)
    return products


def _is_plain_float(aval: Aval) -> bool:
    """Whether `aval` is a `float32` or `float64` array to which a scalar zero can be added.

    Partial sums over devices, and arrays in host memory, take no scalar operand.
    """
    if getattr(aval, "dtype", None) not in _DTYPES:
        return False
    parts = aval.sharding.spec, aval.manual_axis_type
    special = any(part.unreduced or part.reduced for part in parts)
    return not special and aval.memory_space == jax.memory.Space.Device


def _rounding_rule(graph: Graph, outs: Sequence[Atom], zeros: Mapping[np.dtype, Array]) -> Rule:
    """Returns a rule that rounds the products which are added up on the way to `outs`.

    The rule also rewrites the insides of control flow and calls. `zeros` holds, for each dtype, the
    zero that the compiler cannot see.
    """
    products, wanted = _products(graph), set(map(id, graph.needed(outs)[0]))

    def rounded(atom: Atom, x: Array) -> Array:
        aval = aval_of(atom)
        if not (is_in(atom, products) and _is_plain_float(aval)):
            return x
        return _jax.conform(x + zeros[aval.dtype], aval)

    def evaluate_rounded(inner: Graph, xs: Sequence[Array]) -> list[Array]:
        return inner(*xs, rule=_rounding_rule(inner, inner.outvars, zeros))

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        if id(eqn) not in wanted or not anywhere_in(eqn, ops.adds):
            return None
        args = operands(eqn, env)
        if ops.adds(eqn):
            return _jax.rebind(eqn, list(map(rounded, eqn.invars, args)))
        if can_reopen(eqn):
            return reopen(eqn, args, lambda *given: (evaluate_rounded(*given), None))[0]
        if written_out.is_written_out(eqn):
            return written_out.call(lambda *xs: evaluate_rounded(Graph(ops.callee(eqn)), xs), *args)
        if ops.is_while(eqn):
            return rebuild_while(eqn, args, evaluate_rounded)
        # No derivative follows, so a call that holds custom rules can be replaced by the plain
        # function that it computes.
        if ops.is_linear_solve(eqn):
            return evaluate_rounded(solving(eqn), args)
        if ops.has_own_derivative(eqn) or ops.is_custom_vmap(eqn):
            return evaluate_rounded(Graph(ops.callee(eqn)), args)
        return None

    return rule


def with_fixed_rounding(program: Variant) -> tuple[Variant, list[Array]]:
    """Fixes the rounding of a program that is about to run, if the cost model asks for that.

    Returns the new program, and the hidden zeros, which become further constants of the program.
    """
    # A solver's path leads to the same solution however it is rounded.
    if not program.origin.model.lowering.fixes_rounding or program.origin.function == "solver":
        return program, []
    adds = lambda dtype: lambda e: ops.adds(e) and aval_of(e.outvars[0]).dtype == dtype
    dtypes = [x for x in _DTYPES if any(anywhere_in(e, adds(x)) for e in program.step.eqns)]
    if not dtypes:
        return program, []
    # Adding a negative zero changes no number, not even the sign of a zero. The barrier hides the
    # value from the compiler.
    zeros = {dtype: lax.optimization_barrier(np.array(-0.0, dtype)) for dtype in dtypes}
    # Only primal values decide the loop's path, so tangents and cotangents are not rounded.
    outs = [program.outs[i] for i in program.where(lambda x: x.flow is Flow.PRIMAL)]
    rule = _rounding_rule(program.step, outs, zeros)
    return program.retrace(functools.partial(program.apply, rule=rule))
