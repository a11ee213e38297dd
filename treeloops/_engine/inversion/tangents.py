"""The transpose of a backward step, which takes tangents forward along the true states.

`probe.py` checks a gradient against the transpose of its backward pass. By the time the engine
runs, the step that forward mode made is gone. So this module takes the backward program, and
transposes its step again to get a `TangentStep`.

A *residual* is a value of the step that depends on no backward variable, but that their updates
read.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ... import _jax
from ..._analysis.opaque import is_transposed_rule
from ..._in_place.read_order import order_reads
from ..._in_place.threaded_reads import thread_reads
from ..._ir.program import Program
from ..._ir.signature import replaced
from ..._ir.variables import Kind
from ..._jax import Array, Constant, Eqn, Index, Var, aval_of, avals_of
from ..._jax.graph import Env, Graph, Rule, anywhere_in, first_of, is_in, operands, trace, vars_in
from ..._rewrites.effects import without_effects
from ..backward import Sweep
from ..backward_needs import BackwardNeeds


class Tangents(NamedTuple):
    """What a probe carries forward from step to step."""

    # One tangent for each backward variable.
    values: list[Array]
    # A user's rule may add a term that does not depend on its cotangent. These are the products of
    # such terms with the tangents, summed over the steps so far. Without a rule, the list is empty.
    offsets: list[Array]


def accumulators(program: Program) -> list[int]:
    """Returns the places, among the backward variables, of those that a step only adds to."""
    return [j for j, i in enumerate(program.backward) if program.variables[i].kind is Kind.CONST]


def _with_constant_terms(linear_vars: set[Var], weights: dict[int, Array]) -> Rule:
    """Returns a rule that lets transposition keep the constant terms of users' rules.

    Transposition drops a constant term. So the rule adds that term again, times a weight. The
    product is linear in the weight, whose cotangent is then the term's product with the tangent.

    `linear_vars` are the values that depend on the backward variables. `weights` maps the `id` of
    each equation that holds a user's backward function to its weight.
    """

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        if id(eqn) not in weights:
            return None
        args = operands(eqn, env)
        blank = [
            _jax.zeros(aval_of(atom)) if is_in(atom, linear_vars) else x
            for atom, x in zip(eqn.invars, args)
        ]
        weight = weights[id(eqn)]
        return [
            x + weight.astype(x.dtype) * term if _jax.is_inexact(x) else x
            for x, term in zip(_jax.rebind(eqn, args), _jax.rebind(eqn, blank))
        ]

    return rule


def _finite(x: Constant) -> Array:
    """Returns `x`, with zero in place of each infinity or NaN."""
    moved = _jax.on_device(jnp.asarray(x))
    return _jax.conform(jnp.where(jnp.isfinite(moved), moved, 0), jax.typeof(x))


def _traced(program: Program, state: Sequence[int], hoisted: list[Var]) -> "TangentStep":
    """Traces the tangent step of a backward program, and raises if JAX cannot transpose its step.

    `state` are the forward variables to replay. `hoisted` are the values that are the same at every
    step, which the tangent step takes as further inputs.
    """
    graph, backward = program.step, program.backward
    inputs, outs = program.ins(backward), [program.outs[i] for i in backward]
    linear_vars, eqns = graph.dependents(inputs), graph.needed(outs, hoisted)[0]
    known_vars = [var for eqn in eqns for var in eqn.outvars if var not in linear_vars]
    linear_eqns = [eqn for eqn in eqns if not linear_vars.isdisjoint(eqn.outvars)]
    read = {var for eqn in linear_eqns for var in vars_in(eqn.invars)}
    residuals = [var for var in known_vars if var in read and _jax.is_inexact(aval_of(var))]
    rules = [eqn for eqn in linear_eqns if anywhere_in(eqn, is_transposed_rule)]

    def step(*values: Array) -> list[Array]:
        env = {
            var: x for var, x in zip([*graph.invars, *hoisted], values) if var not in linear_vars
        }
        new = graph.compute(env, [*(program.outs[i] for i in state), *known_vars])[: len(state)]
        # A state that is not differentiated may start where a slope is infinite, as a norm's is at
        # zero. The backward pass drops the resulting NaN, but here it would spread from a zero
        # tangent.
        env.update((var, _finite(env[var])) for var in residuals)

        def back(ys: list[Array], weights: list[Array]) -> list[Array]:
            inner = env | dict(zip(inputs, ys))
            terms = _with_constant_terms(linear_vars, dict(zip(map(id, rules), weights)))
            graph.compute(inner, outs, first_of(terms, thread_reads(graph, linear_vars)))
            # The rule may have replaced a large array in `inner` after it was computed, so the
            # results are looked up again.
            results = graph.compute(inner, outs)
            return [_jax.conform(jnp.asarray(x), aval_of(var)) for x, var in zip(results, inputs)]

        def weight(eqn: Eqn) -> Array:
            axes = [_jax.varying(aval_of(var)) for var in eqn.outvars]
            return _jax.vary(jnp.zeros((), float), frozenset.intersection(*axes))

        tangents = [values[i] for i in backward]
        tangents, offsets = jax.linear_transpose(back, tangents, list(map(weight, rules)))(tangents)
        return [*new, *tangents, *offsets]

    new, consts = trace(step, program.avals + avals_of(hoisted))
    return TangentStep(new, hoisted, consts)


class TangentStep(NamedTuple):
    """One step forward of the true state, and of a tangent for each backward variable."""

    # The graph takes the program's variables, with tangents in the places of the backward ones, and
    # then the values of `hoisted` and `consts`. It returns the next state, the next tangents and
    # the step's offsets.
    graph: Graph
    # The values of the backward step that are the same at every step.
    hoisted: list[Var]
    # The arrays that the trace closed over.
    consts: list[Constant]

    @staticmethod
    def of(needs: BackwardNeeds) -> "TangentStep | None":
        """Returns the tangent step for a backward pass, or `None` if its step has no transpose.

        That happens if a user's rule is not linear in its cotangent, or JAX cannot transpose it.
        """
        program = without_effects(needs.program)
        hoisted = [var for var in needs.hoisted if var in program.step.producer]
        try:
            return _traced(program, needs.state, hoisted)
        except Exception:  # JAX refuses with many types of error, bare assertions among them.
            return None

    def start(self, sweep: Sweep, values: list[Array]) -> Tangents:
        """Returns the tangents `values` at the first step, with offsets of zero."""
        offsets = self.graph.out_avals[len(sweep.needs.state) + len(values) :]
        return Tangents(values, list(map(_jax.zeros, offsets)))

    def take(
        self, sweep: Sweep, k: Index, state: list[Array], old: Tangents
    ) -> tuple[list[Array], Tangents]:
        """Takes step `k`, and returns the state and the tangents after it."""
        program, graph = sweep.program, self.graph
        known = sweep.named(state) | dict(zip(program.ins(program.backward), old.values))
        at_hand, inputs = sweep.at(k, known), [*program.step.invars, *self.hoisted]
        # An input that is not at hand is one that no result depends on, so it can be left out.
        env = {invar: at_hand[var] for invar, var in zip(graph.invars, inputs) if var in at_hand}
        env.update(zip(graph.invars[len(inputs) :], self.consts))
        outs = graph.compute(env, graph.outvars, order_reads(graph, k))
        state, outs = outs[: len(state)], outs[len(state) :]
        values = list(map(_jax.conform, map(jnp.asarray, outs), _jax.types_of(old.values)))
        # The tangent of a variable that only accumulates does not change, and so needs no copy.
        values = replaced(values, {j: old.values[j] for j in accumulators(program)})
        return state, Tangents(values, list(map(jnp.add, old.offsets, outs[len(values) :])))
