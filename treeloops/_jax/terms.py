"""Symbolic evaluation of a graph, under the assumption that a flag has a given value.

`Terms` takes graphs and collects their equations in simplified form. A `cond` or a `select` whose
choice is known becomes the chosen side, logic on known flags is folded, and an equation that has
been seen before is not added again. So two values are certainly equal if they are the same
variable, which is how a caller proves that a step leaves part of a loop's carry unchanged.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from . import hijax, ops
from .graph import Graph, anywhere_in, is_unrepeatable, vars_in
from .jaxprs import aval_of
from .types import Atom, Eqn, Literal, Var

# A NumPy scalar, whose dtype is that of the variable which it describes.
Number = Any

# How to compute the one value that fills an equation's result, from those that fill its operands.
_FOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        "broadcast_in_dim convert_element_type copy pvary reshape squeeze stop_gradient".split(),
        lambda x: x,
    ),
    **{name: getattr(operator, name) for name in "add eq ge gt le lt mul ne sub".split()},
    "and": operator.and_,
    "or": operator.or_,
    "not": np.invert,
    "clamp": lambda low, x, high: np.clip(x, low, high),
}
is_folded = ops.Named(" ".join(_FOLDS))
joins_flags = ops.Named("and or")

# For each operation whose result moves with its operands, whether it moves with (1) or against (-1)
# each of them. `False` counts as less than `True`.
_SLOPES = {
    "and": (1, 1),
    "or": (1, 1),
    "not": (-1,),
    "ge": (1, -1),
    "gt": (1, -1),
    "le": (-1, 1),
    "lt": (-1, 1),
    "broadcast_in_dim": (1,),
    "pvary": (1,),
    "reduce_and": (1,),
    "reduce_or": (1,),
}


def _is_numeric(atom: Atom) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _is_tame(value: Number | None) -> bool:
    """Whether `value` is known, and is not a float that NumPy and XLA would cast differently."""
    return value is not None and bool(
        value.dtype.kind != "f" or 0 <= value <= np.iinfo(np.int8).max
    )


def _same_type(a: Atom, b: Atom) -> bool:
    return aval_of(a).strip_weak_type() == aval_of(b).strip_weak_type()


class Terms(Graph):
    """A graph that grows as other graphs are applied to its variables. It holds no jaxpr.

    A call of which `opens` holds is replaced by the equations inside it.
    """

    def __init__(
        self, invars: Sequence[Var], opens: Callable[[Eqn], bool] = lambda _: False
    ) -> None:
        self._opens = opens
        self.invars, self.outvars, self.eqns = list(invars), [], []
        self.consts, self.producer = {}, {}
        # The value that fills each variable, where that is known.
        self._values: dict[Var, Number] = {}
        # The results of each equation so far, by its primitive, parameters and operands.
        self._seen: dict[Hashable, Sequence[Var]] = {}

    def value(self, atom: Atom) -> Number | None:
        """Returns the value of every entry of `atom`, or `None` if that is not known."""
        if isinstance(atom, Var):
            return self._values.get(atom)
        is_number = _is_numeric(atom) and not aval_of(atom).shape
        return aval_of(atom).dtype.type(atom.val) if is_number else None

    def assume(self, flag: Atom, value: bool) -> None:
        """Takes every entry of `flag` to be `value`, in the equations that are added later."""
        if isinstance(flag, Var):
            self._values[flag] = np.bool_(value)

    def _key(self, atom: Atom) -> Hashable:
        if (value := self.value(atom)) is not None:
            return aval_of(atom).strip_weak_type(), value.tobytes()
        return atom if isinstance(atom, Var) else id(atom)

    def same(self, a: Atom, b: Atom) -> bool:
        """Whether `a` and `b` are certainly equal."""
        return self._key(a) == self._key(b)

    def _operand_returned(self, eqn: Eqn) -> Atom | None:
        """Returns an operand that the result of `eqn` is sure to equal, after broadcasting."""
        kind, atoms = hijax.kind(eqn), eqn.invars
        values = list(map(self.value, atoms))
        if ops.is_select(eqn) and values[0] is not None:
            return atoms[1 + int(values[0])]
        if ops.is_conversion(eqn) and _same_type(atoms[0], eqn.outvars[0]):
            return atoms[0]
        if joins_flags(eqn) and aval_of(atoms[0]).dtype == bool:
            for i in (i for i in (0, 1) if values[i] is not None):
                return atoms[i] if values[i] == (kind == "or") else atoms[1 - i]
        for i in {"add": (0, 1), "sub": (1,)}.get(kind, ()):
            if values[i] == 0:
                return atoms[1 - i]
        return None

    def _add(self, eqn: Eqn) -> Sequence[Atom]:
        """Adds `eqn`, whose operands belong to this graph, and returns its results."""
        if ops.is_cond(eqn) and (index := self.value(eqn.invars[0])) is not None:
            return self.apply(Graph(ops.branches(eqn)[int(index)]), eqn.invars[1:])
        if self._opens(eqn):
            return self.apply(Graph(ops.callee(eqn)), eqn.invars)
        returned = self._operand_returned(eqn)
        if returned is not None and _same_type(returned, eqn.outvars[0]):
            return [returned]
        # Two calls of a user's derivative rule stay apart, since the rule need not be linear.
        has_rule = anywhere_in(eqn, ops.may_have_users_rule)
        key = (
            eqn.primitive,
            tuple(eqn.outvars if has_rule else eqn.params.items()),
            *map(self._key, eqn.invars),
        )
        is_pure = not (eqn.effects or is_unrepeatable(eqn))
        if is_pure and key in self._seen:
            return self._seen[key]
        outs = self._seen[key] = [Var(var.aval) for var in eqn.outvars]
        self.eqns.append(eqn.replace(outvars=outs))
        self.producer.update(dict.fromkeys(outs, self.eqns[-1]))
        value, values = None, list(map(self.value, eqn.invars))
        if returned is not None:
            value = self.value(returned)
        elif is_folded(eqn) and _is_numeric(outs[0]) and all(map(_is_tame, values)):
            with np.errstate(all="ignore"):
                folded = _FOLDS[hijax.kind(eqn)](*values)
                value = np.asarray(folded).astype(aval_of(outs[0]).dtype)[()]
        if value is not None:
            self._values[outs[0]] = value
        return outs

    def apply(
        self, graph: Graph, args: Sequence[Atom], outs: Sequence[Atom] | None = None
    ) -> list[Atom]:
        """Adds the equations of `graph` on `args`, and returns its outputs.

        If `outs` is given, only those values of `graph` are computed and returned, without effects.
        """
        self.consts.update(graph.consts)
        names: dict[Var, Atom] = {var: var for var in graph.consts}
        names.update(zip(graph.invars, args, strict=True))
        rename = lambda atoms: [a if isinstance(a, Literal) else names[a] for a in atoms]
        for eqn in graph.eqns if outs is None else graph.needed(outs)[0]:
            names.update(zip(eqn.outvars, self._add(eqn.replace(invars=rename(eqn.invars)))))
        return rename(graph.outvars if outs is None else outs)

    def increment(self, before: Atom, after: Atom) -> Number | None:
        """Returns the known number `d` for which `after` is `before + d`, if there is one."""
        eqn = self.producer.get(after) if isinstance(after, Var) else None
        if eqn is None or (kind := hijax.kind(eqn)) not in ("add", "sub"):
            return None
        for i in (0, 1) if kind == "add" else (0,):
            if eqn.invars[i] is before and (step := self.value(eqn.invars[1 - i])) is not None:
                is_unsigned = step.dtype.kind == "u"
                return step if kind == "add" else None if is_unsigned else np.negative(step)
        return None

    def never_falls(
        self, before: Atom, after: Atom, sign: int, counters: dict[Var, Number], depth: int = 8
    ) -> bool:
        """Whether `sign * after >= sign * before` is certain, in every entry.

        The proof may rely on integers that do not overflow. Each of those is added to `counters`,
        with its increment. The proof gives up after following `depth` operations.
        """
        if self.same(before, after):
            return True
        is_flag = aval_of(after).dtype == bool
        if is_flag and (value := self.value(after)) is not None:
            return bool(value) == (sign > 0)
        if (step := self.increment(before, after)) is not None:
            if step.dtype.kind != "f":
                counters.update(dict.fromkeys(vars_in([before]), step))
            return bool(sign * float(step) >= 0)
        old, new = (self.producer.get(x) if isinstance(x, Var) else None for x in (before, after))
        if new is None or not depth:
            return False
        kind = hijax.kind(new)
        holds = lambda a, b, slope: self.never_falls(a, b, sign * slope, counters, depth - 1)
        if is_flag and kind == ("or" if sign > 0 else "and"):
            if any(atom is before for atom in new.invars):
                return True
        if old is None or (old.primitive, old.params) != (new.primitive, new.params):
            return False
        slopes = _SLOPES.get(kind) if is_flag else None
        if ops.is_conversion(new) and aval_of(after).dtype.kind == "f":
            slopes = (1,)
        return slopes is not None and all(map(holds, old.invars, new.invars, slopes))


def assuming(graph: Graph, flag: Var, value: bool) -> Terms:
    """Returns `graph`, simplified for the inputs at which every entry of `flag` is `value`."""
    terms = Terms(graph.invars)
    terms.assume(terms.apply(graph, graph.invars, [flag])[0], value)
    terms.outvars = terms.apply(graph, graph.invars)
    return terms
