"""`Graph`: a flat view of a jaxpr, which can be queried and evaluated in part.

Compiler passes need to follow a value from the equation that makes it to the equations that read
it. A `Graph` takes a jaxpr, inlines its `jit` calls so that they hide nothing, and indexes the
equations. A pass does not edit those equations. It evaluates the graph under a new trace, and gives
a `Rule` that replaces the equations which the pass cares about.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeGuard

import jax
import numpy as np

from . import ops
from .jaxprs import avals_of, rebind, to_jaxpr, unclose
from .normal_form import normalised
from .source import inlined_source, standing_for
from .types import Array, Atom, Aval, ClosedJaxpr, Constant, Eqn, FlatFunction, Jaxpr, Literal, Var

# The values of the variables that are known so far, while a graph is evaluated.
Env = dict[Var, Constant]

# A rule returns the results to use for an equation, or `None` to have the equation evaluated as
# usual. A rule may also give the equation's operands new values in the environment, which later
# equations then read.
Rule = Callable[[Eqn, Env], Sequence[Array] | None]


def first_of(*rules: Rule) -> Rule:
    """Returns a rule that tries `rules` in order, and gives the first result that is not `None`."""

    def rule(eqn: Eqn, env: Env) -> Sequence[Array] | None:
        return next((outs for rule in rules if (outs := rule(eqn, env)) is not None), None)

    return rule


def operands(eqn: Eqn, env: Env) -> list[Constant]:
    """Returns the values of the operands of `eqn`."""
    return [atom.val if isinstance(atom, Literal) else env[atom] for atom in eqn.invars]


def vars_in(atoms: Iterable[Atom]) -> list[Var]:
    """Returns the variables among `atoms`, without the literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def is_in(atom: Atom, collection: Collection[Var]) -> TypeGuard[Var]:
    """Whether `atom` is a variable in `collection`. A literal cannot be hashed, so `in` fails."""
    return isinstance(atom, Var) and atom in collection


def is_movable(eqn: Eqn) -> bool:
    """Whether it is safe to move `eqn` out of its step, or to run it when no step would have.

    That requires a known primitive with no effect or hidden state, which calls no other code.
    """
    calls = ops.inner_jaxprs(eqn) or ops.is_callback(eqn) or ops.has_users_transpose(eqn)
    return ops.is_known(eqn) and not (eqn.effects or calls or ops.has_hidden_state(eqn))


def is_plain(eqn: Eqn) -> bool:
    """Whether `eqn` is one of JAX's array operations, whose one result depends on every operand."""
    return is_movable(eqn) and len(eqn.outvars) == 1 and ops.is_public(eqn)


def anywhere_in(eqn: Eqn, test: Callable[[Eqn], bool]) -> bool:
    """Whether `test` holds of `eqn`, or of any equation inside it."""
    inner = (e for jaxpr in ops.inner_jaxprs(eqn) for e in jaxpr.eqns)
    return test(eqn) or any(anywhere_in(e, test) for e in inner)


def is_unrepeatable(eqn: Eqn) -> bool:
    """Whether `eqn`, given the same operands again, might give other results.

    An `io_callback` with a result is an example. A step with such an equation cannot be replayed.
    """

    def test(eqn: Eqn) -> bool:
        # A call only inherits the effects of the equations inside it, and `anywhere_in` visits
        # those. An operation on a Ref has effects, but is repeatable.
        innermost = bool(eqn.outvars) and not (ops.inner_jaxprs(eqn) or ops.uses_refs([eqn]))
        return innermost and (ops.has_effects(eqn) or ops.has_hidden_state(eqn))

    return anywhere_in(eqn, test)


class Graph:
    """The equations of a jaxpr, with nested `jit` calls inlined.

    Attributes:
        jaxpr: The jaxpr in the form that `normal_form.py` gives, before any inlining.
        consts: The value of each constant of the jaxpr, and of each constant of an inlined call.
        eqns: The equations in order. Their results are new variables, which `jaxpr` does not have.
        invars: The inputs, which are the same variables as the inputs of `jaxpr`.
        outvars: The outputs, each of which is a variable or a literal.
        producer: Maps each result of an equation to that equation.
    """

    def __init__(self, jaxpr: Jaxpr | ClosedJaxpr) -> None:
        jaxpr, consts = unclose(jaxpr)
        self.jaxpr = normalised(jaxpr)
        self.consts: Env = {}
        self.eqns: list[Eqn] = []
        self.invars: list[Var] = list(self.jaxpr.invars)
        self.outvars = self._inline(self.jaxpr, consts, self.invars)
        self.producer = {var: eqn for eqn in self.eqns for var in eqn.outvars}

    def _inline(
        self,
        jaxpr: Jaxpr,
        consts: Sequence[Constant],
        args: Sequence[Atom],
        call: Eqn | None = None,
    ) -> list[Atom]:
        """Appends the equations of `jaxpr`, applied to `args`, and returns the atoms it outputs.

        Every result gets a new variable, because one jaxpr may be inlined at several places. `call`
        is the equation that holds `jaxpr`, or `None` for the outermost jaxpr.
        """
        names: dict[Var, Atom] = dict(zip(jaxpr.invars, args))
        for var, const in zip(jaxpr.constvars, consts):
            names[var] = fresh = Var(var.aval)
            self.consts[fresh] = const

        rename = lambda atoms: [a if isinstance(a, Literal) else names[a] for a in atoms]
        for eqn in jaxpr.eqns:
            if call is not None:
                eqn = eqn.replace(source_info=inlined_source(eqn, call))
            if ops.is_inlined(eqn):
                inner, inner_consts = unclose(ops.callee(eqn))
                outs = self._inline(inner, inner_consts, rename(eqn.invars), eqn)
            else:
                outs = [Var(var.aval) for var in eqn.outvars]
                self.eqns.append(eqn.replace(invars=rename(eqn.invars), outvars=outs))
            names.update(zip(eqn.outvars, outs))
        return rename(jaxpr.outvars)

    @property
    def in_avals(self) -> list[Aval]:
        return avals_of(self.invars)

    @property
    def out_avals(self) -> list[Aval]:
        return avals_of(self.outvars)

    def users(self) -> dict[Var, list[Eqn]]:
        """Maps each variable that is read to the equations that read it, in order."""
        readers: dict[Var, list[Eqn]] = {}
        for eqn in self.eqns:
            for var in dict.fromkeys(vars_in(eqn.invars)):
                readers.setdefault(var, []).append(eqn)
        return readers

    def dependents(self, sources: Iterable[Var]) -> set[Var]:
        """Returns `sources`, and every variable that is computed from any of them."""
        reached = set(sources)
        for eqn in self.eqns:
            if any(isinstance(atom, Var) and atom in reached for atom in eqn.invars):
                reached.update(eqn.outvars)
        return reached

    def is_zero(self, atom: Atom) -> bool:
        """Whether `atom` is a literal zero, perhaps after broadcasts, casts or moves."""
        while is_in(atom, self.producer):
            eqn = self.producer[atom]
            if not ops.keeps_zero(eqn) or len(eqn.invars) != 1:
                return False
            atom = eqn.invars[0]
        return isinstance(atom, Literal) and not np.any(atom.val)

    def needed(
        self, outs: Iterable[Atom], known: Collection[Var] = (), effects: bool = False
    ) -> tuple[list[Eqn], set[Var]]:
        """Finds the equations that compute `outs`, if the variables `known` already have values.

        With `effects`, every equation that has an effect is needed as well.

        Returns:
            The needed equations in order, and the variables that they read or that are in `outs`.
        """
        used = set(vars_in(outs))
        eqns = []
        for eqn in reversed(self.eqns):
            wanted = any(var in used and var not in known for var in eqn.outvars)
            if wanted or (effects and ops.has_effects(eqn)):
                eqns.append(eqn)
                used.update(atom for atom in eqn.invars if isinstance(atom, Var))
        return eqns[::-1], used

    def compute(
        self, env: Env, outs: Sequence[Atom], rule: Rule | None = None, effects: bool = False
    ) -> list[Array]:
        """Returns the values of `outs`, evaluating only what `env` does not yet hold.

        Every new value is added to `env`, so a later call can reuse it. `rule` is offered each
        equation first. With `effects`, the equations that have effects run even if `outs` do not
        need them.
        """
        for var, const in self.consts.items():
            env.setdefault(var, const)
        for eqn in self.needed(outs, env, effects)[0]:
            results = None
            if rule is not None:
                with standing_for(eqn), eqn.ctx.manager:
                    results = rule(eqn, env)
            if results is None:
                results = rebind(eqn, operands(eqn, env))
            env.update(zip(eqn.outvars, results))
        return [atom.val if isinstance(atom, Literal) else env[atom] for atom in outs]

    def __call__(self, *args: Constant, rule: Rule | None = None) -> list[Array]:
        """Evaluates the whole graph on `args`, effects included."""
        env = dict(zip(self.invars, args, strict=True))
        return self.compute(env, self.outvars, rule, effects=True)


def trace(fn: FlatFunction, avals: Sequence[Aval]) -> tuple[Graph, list[Constant]]:
    """Traces `fn`, which takes arrays of the types `avals` and returns a flat sequence of arrays.

    Returns:
        The graph, and the values that `fn` closes over. The graph takes those values as further
            inputs, after the arguments of `fn`.
    """
    jaxpr, consts = to_jaxpr(fn, avals)
    return Graph(jaxpr), consts


def retrace(graph: Graph, fn: FlatFunction) -> Graph:
    """Traces `fn` to a graph with the same inputs as `graph`.

    The concrete arrays that `fn` closes over become constants of the new graph, and not inputs.
    """
    new, consts = trace(fn, graph.in_avals)
    # A `jit` call keeps concrete arrays as its own constants, and inlining it moves them to
    # `consts`.
    return trace(jax.jit(lambda *xs: new(*xs, *consts)), graph.in_avals)[0] if consts else new
