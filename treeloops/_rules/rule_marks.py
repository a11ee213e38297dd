"""Marking users' rules in a linear step, so that they can be found after transposition.

Once a `custom_vjp` has been transposed, its backward function is plain equations, although they may
be nonlinear. Wrapping the rule in a named call first keeps those equations together and findable.

The input is a program that is about to be transposed, and the output computes the same values. An
equation is *opaque* if its derivative may run a user's rule.
"""

from collections.abc import Collection, Sequence

import jax

from .. import _jax
from .._analysis.opaque import TRANSPOSED_RULE, is_opaque, is_transposed_rule
from .._ir.primitive import loop_p
from .._ir.program import Derived, Program, Variant
from .._jax import Array, Eqn, Var, ops
from .._jax.calls import rebuild_cond
from .._jax.graph import Env, Graph, Rule, is_in, operands, vars_in


def with_rules_marked(program: Program, linear: Collection[int]) -> Program:
    """Wraps each opaque equation that depends on the variables `linear` in a named call.

    Transposition keeps the name, so `is_transposed_rule` finds the call afterwards.
    """

    def marking(graph: Graph, inputs: Collection[Var]) -> Rule:
        """Returns the rule that marks the equations of `graph`, whose linear inputs are given."""
        linear_vars = graph.dependents(inputs)

        def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
            is_linear = [is_in(atom, linear_vars) for atom in eqn.invars]
            # A marked call needs no second mark, and an inner loop marks its step when it is
            # transposed.
            is_handled = is_transposed_rule(eqn) or eqn.primitive is loop_p
            if is_handled or not (any(is_linear) and is_opaque(eqn)):
                return None

            def branch(inner: Graph, *xs: Array) -> list[Array]:
                inputs = [var for var, flag in zip(inner.invars, is_linear[1:]) if flag]
                return inner(*xs, rule=marking(inner, inputs))

            def call(values: list[Array]) -> list[Array]:
                # Literals stay literal: a rule may branch on a residual that is one.
                return _jax.rebind(eqn, operands(eqn, dict(zip(vars_in(eqn.invars), values))))

            if ops.is_cond(eqn):
                # The marks go inside the branches. The first operand only chooses the branch.
                return rebuild_cond(eqn, operands(eqn, env), branch)
            call.__name__ = TRANSPOSED_RULE
            return jax.jit(call)([env[var] for var in vars_in(eqn.invars)])

        return rule

    def mark(variant: Variant) -> Derived:
        linear_vars = variant.step.dependents(variant.ins(linear))
        if not any(
            is_opaque(e) for e in variant.step.eqns if not linear_vars.isdisjoint(e.outvars)
        ):
            return variant, []
        rule = marking(variant.step, variant.ins(linear))
        return variant.rewrite(lambda values: variant.apply(values, rule)), []

    return program.transform("its derivative", mark, differentiates=True)[0]
