"""A rough estimate of the time that a step takes, which decides only how lanes are grouped."""

import math
from collections.abc import Iterable

from .._ir.access import is_read, is_write
from .._ir.primitive import loop_p, program_of
from .._ir.program import Trips
from .._jax import Eqn, avals_of, ops
from .._jax.products import multiplications
from .._memory.cost_model import CostModel
from .._memory.plan import num_bytes


def _rounds(eqn: Eqn, model: CostModel) -> int:
    """How often it runs the jaxprs inside it."""
    length = None
    if eqn.primitive is loop_p and program_of(eqn).trips is Trips.FIXED:
        length = program_of(eqn).max_steps
    elif ops.is_scan(eqn):
        length = ops.scan_like(eqn).keywords["length"]
    elif not (ops.is_while(eqn) or eqn.primitive is loop_p):
        return 1
    return length if isinstance(length, int) else model.nominal_steps


def _seconds(eqn: Eqn, model: CostModel) -> float:
    if inner := ops.inner_jaxprs(eqn):
        parts = [seconds(jaxpr.eqns, model) for jaxpr in inner]
        return _rounds(eqn, model) * (max if ops.is_cond(eqn) else math.fsum)(parts)
    if ops.is_view(eqn) or not all(hasattr(a, "dtype") for a in avals_of(eqn.outvars)):
        return 0.0
    inputs, outputs = (
        [a for a in avals_of(x) if hasattr(a, "dtype")] for x in (eqn.invars, eqn.outvars)
    )
    if ops.is_product(eqn) or ops.is_convolution(eqn):
        arithmetic = multiplications(eqn) * outputs[0].dtype.itemsize * model.product_seconds
        return model.kernel_seconds + arithmetic + num_bytes(inputs + outputs) * model.byte_seconds
    if is_write(eqn) or is_read(eqn) or ops.is_indexing(eqn):
        # It touches only a part of its first operand.
        whole = inputs[0].shape == outputs[0].shape
        touched = num_bytes(inputs[1:] if whole else outputs)
        return model.kernel_seconds / model.fused_operations + 2 * touched * model.byte_seconds
    size = max(num_bytes([aval]) for aval in inputs + outputs) if inputs + outputs else 0
    start = model.kernel_seconds * (4 if ops.is_library_call(eqn) else 1 / model.fused_operations)
    costly = ops.is_costly(eqn) or ops.is_library_call(eqn)
    return start + size * (model.costly_seconds if costly else model.byte_seconds)


def seconds(eqns: Iterable[Eqn], model: CostModel) -> float:
    return math.fsum(_seconds(eqn, model) for eqn in eqns)
