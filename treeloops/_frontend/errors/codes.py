"""Numbers the run-time errors of a loop, and finds the Buffer that each error is about.

A loop carries one `int32` code, however many errors its step can raise. Zero stands for no error.
`ErrorCodes` hands out the codes while the step is traced, and afterwards turns the final code back
into errors.

A Buffer does not know its own *path* in the carry, such as `carry.history`, but an error message
should name it. `Paths` recovers the path by following the Buffer's length through the step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._arguments.checks import MAX_COUNT
from ..._ir.buffer_errors import OVERFLOW, BufferFault, fault
from ..._ir.errors import Error, Failure, gate_p
from ..._ir.primitive import loop_p, program_of
from ..._ir.reserve import reserve_rows_p
from ..._jax import Atom, Eqn, Flag, Index, Size, Var, ops
from ..._jax.calls import can_reopen, passed_on
from ..._jax.graph import Graph, is_in


class BufferPath(NamedTuple):
    """Where a Buffer is in the carry. The capacity guards against naming the wrong Buffer."""

    path: str
    capacity: Size


class ErrorCodes:
    """Gives each error a code when it is first met. An earlier error has a larger code.

    The largest code in a step is therefore that of its first error, which may have caused the
    others.
    """

    def __init__(self) -> None:
        self._codes: dict[Error, np.int32] = {}

    def code(self, error: Error, buffer: BufferPath | None, happened: Flag) -> Index:
        """Returns the code of `error` wherever `happened` is true, and zero elsewhere.

        A Buffer's error that has no path yet gets the path of `buffer`, if the capacities agree.
        """
        if isinstance(error, BufferFault) and buffer and not error.path:
            fits = buffer.capacity == error.capacity
            error = fault(error.template, error.capacity, buffer.path) if fits else error
        code = self._codes.setdefault(error, np.int32(MAX_COUNT - len(self._codes)))
        return jnp.where(happened, code, np.int32(0))

    def failures(self, code: Index) -> tuple[Failure, ...]:
        """Returns a `Failure` for each known error, which happened if `code` is that error's."""
        return tuple(Failure(code == its_code, error) for error, its_code in self._codes.items())

    @property
    def has_buffer_error(self) -> bool:
        """Whether any error that has a code is a Buffer's error."""
        return any(isinstance(error, BufferFault) for error in self._codes)

    @property
    def include_an_overflow(self) -> bool:
        """Whether any error that has a code is the overflow of a Buffer."""
        return any(isinstance(x, BufferFault) and x.template == OVERFLOW for x in self._codes)


def first_error(old: Index, new: Index) -> Index:
    """Returns `old`, the code so far, unless that is zero, and otherwise the latest code `new`."""
    return jnp.where(old == 0, new, old)


class Paths:
    """Finds which Buffer of the carry each length in a graph belongs to.

    A flag that is computed from a length belongs to the same Buffer. `inputs` gives the path, or
    `None`, for each input of the graph. The search is a heuristic, and affects only the wording of
    messages.
    """

    def __init__(self, graph: Graph, inputs: Sequence[BufferPath | None]) -> None:
        self._paths: dict[Var, BufferPath] = {v: x for v, x in zip(graph.invars, inputs) if x}
        for eqn in graph.eqns:
            if any(is_in(atom, self._paths) for atom in eqn.invars):
                self._paths.update((v, x) for v, x in zip(eqn.outvars, self._results(eqn)) if x)

    def of(self, atom: Atom) -> BufferPath | None:
        """Returns the path of the Buffer that `atom` belongs to, if that is known."""
        return self._paths[atom] if is_in(atom, self._paths) else None

    def _results(self, eqn: Eqn) -> Sequence[BufferPath | None]:
        """Returns the paths of the results of `eqn`, in order. Trailing results may be left out."""
        operand_paths = list(map(self.of, eqn.invars))
        if eqn.primitive is reserve_rows_p:
            # An append maps the old length to the rows to write, the new length and an overflow
            # flag.
            return [None, operand_paths[0], operand_paths[0]]
        if eqn.primitive is gate_p:
            return operand_paths[1:]
        if eqn.primitive is loop_p:
            return [operand_paths[i] for i in program_of(eqn).outputs]
        if ops.is_while(eqn):
            return operand_paths[len(operand_paths) - len(eqn.outvars) :]
        if can_reopen(eqn):
            graph = Graph(ops.branches(eqn)[0] if ops.is_cond(eqn) else ops.callee(eqn))
            return list(map(Paths(graph, passed_on(eqn, operand_paths)).of, graph.outvars))
        dtype = getattr(eqn.outvars[0].aval, "dtype", None) if len(eqn.outvars) == 1 else None
        if dtype == np.bool_:
            # A bounds test may involve two Buffers, because the index may come from another one. So
            # a Buffer always puts its own length last among the operands.
            return operand_paths[-1:]
        # A sum gets no path. A Buffer that is made in the body gets its first length from a sum,
        # and is a new Buffer even if that sum involves another Buffer's length.
        if dtype == np.int32 and not ops.is_sum(eqn):
            # The result belongs to the first operand with a path, not counting a select's
            # predicate.
            return [next(filter(None, operand_paths[ops.is_select(eqn) :]), None)]
        return []
