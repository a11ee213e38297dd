"""Estimating roughly how long a step takes.

The input is the step's equations and the platform's cost model, and the output is a time in
seconds. The estimate decides only how many lanes of a `vmap` run together once others have
finished, so a poor estimate costs speed and not correctness.
"""

import math
from collections.abc import Iterable

from .._ir.access import is_read, is_write
from .._ir.primitive import loop_p, program_of
from .._ir.structure import Trips
from .._jax import Eqn, avals_of, ops
from .._jax.products import multiplications
from .._memory.cost_model import CostModel
from .._memory.sizes import num_bytes


def _rounds(eqn: Eqn, model: CostModel) -> int:
    """Returns how many times `eqn` runs the jaxprs inside it, or a guess if that is unknown."""
    length = None
    if eqn.primitive is loop_p and program_of(eqn).trips is Trips.FIXED:
        length = program_of(eqn).max_steps
    elif ops.is_scan(eqn):
        length = ops.scan_like(eqn).keywords["length"]
    elif not (ops.is_while(eqn) or eqn.primitive is loop_p):
        return 1
    return length if isinstance(length, int) else model.step.nominal_steps


def _eqn_seconds(eqn: Eqn, model: CostModel) -> float:
    """Estimates the time of one equation: starting its kernel, moving bytes, and arithmetic."""
    if inner := ops.inner_jaxprs(eqn):
        parts = [seconds(jaxpr.eqns, model) for jaxpr in inner]
        return _rounds(eqn, model) * (max if ops.is_cond(eqn) else math.fsum)(parts)
    if ops.is_view(eqn) or not all(hasattr(a, "dtype") for a in avals_of(eqn.outvars)):
        return 0.0
    inputs, outputs = (
        [a for a in avals_of(x) if hasattr(a, "dtype")] for x in (eqn.invars, eqn.outvars)
    )
    if ops.is_product(eqn) or ops.is_convolution(eqn):
        arithmetic = multiplications(eqn) * outputs[0].dtype.itemsize * model.step.product_seconds
        return (
            model.step.kernel_seconds
            + arithmetic
            + num_bytes(inputs + outputs) * model.step.byte_seconds
        )
    if is_write(eqn) or is_read(eqn) or ops.is_indexing(eqn):
        # An access touches only a part of its first operand. A write returns that whole operand, so
        # its other operands measure the work. The result of a read measures the read.
        is_update = inputs[0].shape == outputs[0].shape
        touched = num_bytes(inputs[1:] if is_update else outputs)
        return (
            model.step.kernel_seconds / model.step.fused_operations
            + 2 * touched * model.step.byte_seconds
        )
    size = max(num_bytes([aval]) for aval in inputs + outputs) if inputs + outputs else 0
    # A library call counts as several kernels. Any other operation shares one kernel with the
    # operations that it is fused with.
    start = model.step.kernel_seconds * (
        4 if ops.is_library_call(eqn) else 1 / model.step.fused_operations
    )
    costly = ops.is_costly(eqn) or ops.is_library_call(eqn)
    return start + size * (model.step.costly_seconds if costly else model.step.byte_seconds)


def seconds(eqns: Iterable[Eqn], model: CostModel) -> float:
    """Estimates the time to run `eqns` once."""
    return math.fsum(_eqn_seconds(eqn, model) for eqn in eqns)
