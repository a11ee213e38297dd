"""What treeloops assumes of JAX's own primitives: their names, parameters and effects.

Compiler passes ask about an equation through the predicates and accessors here, so that a change in
JAX has to be followed in one place only. A name that JAX changes would stop matching without any
error, so tests/jax/test_jax_names.py looks for each name in the JAX that is installed.

A *lane* is one element of a `vmap`'s batch. A batching rule *mixes lanes* if one lane's result can
depend on another lane, and a loop may then not run its lanes in smaller groups. A *hijax* operation
is one that is defined by a Python class, and that JAX expands before it compiles.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import jax
import jax.extend.core as jex
import jax.ref
from jax import lax
from jax.extend.core import primitives

from . import hijax
from .jaxprs import close, to_jaxpr, unclose
from .primitives import PREFIX
from .reverse_rules import has_reverse_rule as has_reverse_rule, tangent_p
from .types import Array, Axis, ClosedJaxpr, Eqn, Jaxpr, Literal, Primitive


class Named:
    """A predicate that tests whether an equation has one of some names.

    Each argument lists names of primitives, or of JAX's hijax classes, separated by spaces. The
    names in `newer` are missing from some older versions of JAX, and the names in `older` are
    missing from the newest. All three lists match alike, and only the tests tell them apart.
    """

    def __init__(self, names: str, newer: str = "", older: str = "") -> None:
        self.newer, self.older = frozenset(newer.split()), frozenset(older.split())
        self.names = frozenset(names.split()) | self.newer | self.older

    def __call__(self, eqn: Eqn) -> bool:
        return hijax.kind(eqn) in self.names


is_axis_index = Named("axis_index")
is_broadcast = Named("broadcast_in_dim")
is_cast_to_unreduced = Named("", newer="vary_unreduced_cast", older="vary_unreduced_cast_p")
is_cast_to_varying = Named("pvary", newer="reduced_vary_cast", older="reduced_vary_cast_p")
# Calls to code that JAX cannot see. Such code may rely on getting the batch axes of a `vmap`.
calls_foreign_code = Named("pure_callback ffi_call")
is_checkpoint = Named(f"{primitives.remat_p.name} RematTraced")
is_conversion = Named("convert_element_type")
is_convolution = Named("conv_general_dilated")
is_custom_jvp = Named("custom_jvp_call", newer="CustomJVPTraced")
is_custom_vjp = Named("custom_vjp_call CustomVJPTraced")
is_custom_vmap = Named("custom_vmap_call")
is_equality = Named("eq")
is_indexing = Named(
    """dynamic_slice dynamic_update_slice gather scatter scatter-add scatter-max scatter-min
    scatter-mul slice"""
)
is_io_callback = Named("io_callback")
is_jit = Named(primitives.jit_p.name)
is_linear_solve = Named("custom_linear_solve")
is_max_over_axis = Named("pmax")
is_min_over_axis = Named("pmin")
is_product = Named("dot_general")
is_pure_callback = Named("pure_callback")
is_scan = Named("scan")
is_select = Named("select_n")
is_shard_map = Named("shard_map")
is_stop_gradient = Named("stop_gradient")
is_sum = Named("add add_any")
is_transpose = Named("transpose")
is_while = Named("while")
# A call that only evaluates its jaxpr, and has no options.
_is_bare_call = Named("", newer="eval_jaxpr")

# Functions with a `custom_jvp` or a `custom_vjp`.
has_own_derivative = Named(
    "custom_jvp_call custom_vjp_call CustomVJPTraced", newer="CustomJVPTraced"
)
# Operations whose transpose is a function that the user wrote.
has_users_transpose = Named(
    "custom_vjp_call custom_lin linear_call CustomVJPTraced call_hi_primitive_linearized"
)
# Linear operations that can be transposed, but cannot be evaluated.
is_only_transposable = Named("custom_lin call_hi_primitive_linearized")
# Operations with a state for which JAX declares no effect.
has_hidden_state = Named("rng_uniform")
# The operations with which JAX builds an array of zeros. Each returns zeros if its operand is zero.
keeps_zero = Named(
    "broadcast_in_dim convert_element_type device_put pvary reshard sharding_constraint"
)
# Operations whose result has no tangent, even where its dtype is inexact.
is_flat = Named("bitcast_convert_type ceil floor round sign stop_gradient")
# Operations that `vmap` and `shard_map` may apply to a value, and that keep each lane's value.
only_moves = Named("broadcast_in_dim pvary reshard stop_gradient transpose")
# Operations that are linear in their one operand, and keep its dtype and its number of entries.
rearranges = Named("neg reshape squeeze transpose")
# Operations that put several arrays side by side.
joins = Named("concatenate")
# Operations that XLA fuses into their consumers at no cost.
is_view = Named("broadcast_in_dim copy iota pvary reshape squeeze stop_gradient transpose")
# Operations that cost about as much to run again as their result costs to read from memory.
is_cheap = Named(
    """add and convert_element_type dynamic_slice eq gather ge gt integer_pow le lt max min
    mul ne neg not or rev select_n slice square sub"""
)
# Operations that take many instructions for each entry.
is_costly = Named(
    """atan2 cos erf erf_inv exp expm1 lgamma log log1p logistic pow random_bits sin tan tanh
    threefry2x32"""
)
# Elementwise operations that XLA computes by a series, whose error can be many roundings.
is_approximate = Named("bessel_i0e bessel_i1e digamma erf_inv lgamma")
# Operations that add or subtract their two operands.
adds = Named("add add_any sub")
# Operations whose last instruction may be a multiplication, which XLA may merge with an addition
# that follows. XLA divides by a constant by multiplying.
may_multiply_last = Named("div exp exp2 integer_pow mul square")
# Operations in which each entry of the result is an entry of an operand, apart from the sign.
moves_entries = Named(
    """broadcast_in_dim concatenate convert_element_type copy dynamic_slice dynamic_update_slice
    gather neg pad pvary reshape rev select_n slice split squeeze stack stop_gradient tile
    transpose unstack"""
)
# Operations for which XLA calls a library, and which it therefore cannot fuse with anything.
is_library_call = Named("cholesky eigh fft lu qr sort svd triangular_solve")
# Operations that, under `vmap`, draw the random bits of every lane from the key of the first lane.
_draws_for_the_batch = Named("rng_bit_generator rng_uniform")
# Operations that suggest an iterative solver. A linear solver with none of them is a fixed linear
# map, as the solver in `jnp.linalg.solve` is.
iterates_or_divides = Named("while scan div rsqrt pow integer_pow log")
# Operations that are known to have only JAX's own rules, although JAX does not export them.
is_built_in = Named(
    """add_any addupdate all_gather_invariant all_gather_reduced check cholesky_update
    custom_vmap_call debug_callback debug_print dim_as_value empty freeze from_edtype geqp3 geqrf
    io_callback iota_2x32_shape layout_constraint lu_pivots_to_permutation new_ref
    optimization_barrier ormqr pbroadcast platform_index preduced psum_invariant pure_callback
    pvary ragged_dot_general random_clone random_unwrap random_wrap reduce_scatter reshard
    shard_map stack stage symmetric_product tile to_edtype unreduced_psum unreduced_reduce_scatter
    unstack CheckpointName Nonzero RematTraced SearchSorted""",
    newer="""dot_general_ext random_gamma_grad random_poisson reduced_vary_cast relayout
    vary_unreduced_cast xla_metadata_call xla_metadata_value CustomJVPTraced Einsum Frexp Ldexp""",
    older="reduced_vary_cast_p vary_unreduced_cast_p",
)
# Calls to a kernel or to foreign code, whose batching is documented to treat each lane apart.
calls_kernel = Named("ffi_call pallas_call")
# Equinox's reductions over all the lanes of a `vmap`.
is_unvmap = Named("unvmap_all unvmap_any unvmap_max")
# Equinox's other primitives. Each returns one of its operands, and its rules do not mix lanes.
is_equinox_marker = Named(
    "announce_jaxpr maybe_set nonbatchable nondifferentiable_backward nontraceable select_if_vmap"
)
# Operations whose batching rule is the `vmap` of a function that they hold. `linear_solve` and
# `vprim` are the two forms of Lineax's solve.
_vmaps_a_function = Named("composite linear_call remat_opt run_state linear_solve vprim")
_may_be_singular = Named("acos acosh asin atan2 atanh cbrt log log1p pow rsqrt sqrt")

_PUBLIC = frozenset(
    x for module in (primitives, lax) for x in vars(module).values() if isinstance(x, Primitive)
)


def is_public(eqn: Eqn) -> bool:
    """Whether `jax.lax` or `jax.extend.core.primitives` exports the primitive of `eqn`."""
    return eqn.primitive in _PUBLIC


def is_ours(eqn: Eqn) -> bool:
    """Whether treeloops defines the primitive of `eqn`."""
    return eqn.primitive.name.startswith(PREFIX)


def is_known(eqn: Eqn) -> bool:
    """Whether the rules of `eqn` are known. An unknown primitive may hide a rule, call or loop."""
    if eqn.primitive is tangent_p:
        # This primitive is one of ours, but it runs a user's rules.
        return False
    return is_public(eqn) or is_built_in(eqn) or is_ours(eqn)


def may_have_users_rule(eqn: Eqn) -> bool:
    """Whether the derivative rule of `eqn` may be a user's. Inner equations are not searched."""
    return has_own_derivative(eqn) or has_users_transpose(eqn) or not is_known(eqn)


def batches_its_function(eqn: Eqn) -> bool:
    """Whether batching `eqn` mixes lanes only if batching the operations inside it does."""
    if _vmaps_a_function(eqn):
        return True
    return hijax.is_from_jax(type(hijax.operation(eqn)))


def has_lanewise_rule(custom_vmap: Eqn) -> bool:
    """Whether the rule of a `custom_vmap` is safe to apply to a few lanes at a time.

    The rule of a `sequential_vmap` is safe. So are the rules that treeloops defines: their results
    may depend on which lanes run together, but their callers allow for that.
    """
    file = unclose(custom_vmap.params["call"])[0].debug_info.func_filename
    if file and Path(file).is_relative_to(Path(__file__).parents[1]):
        return True
    rule = custom_vmap.params["rule"]
    return hijax.is_from_jax(rule) and rule.__qualname__.startswith("sequential_vmap.")


def draws_for_the_batch(eqn: Eqn) -> bool:
    """Whether the random numbers of `eqn` depend on the other lanes, as with an `rbg` key."""
    dtypes = (str(getattr(atom.aval, "dtype", "")) for atom in eqn.invars)
    return _draws_for_the_batch(eqn) or any(x in ("key<rbg>", "key<urbg>") for x in dtypes)


def is_singular(eqn: Eqn) -> bool:
    """Whether `eqn` can have an infinite or undefined slope at finite operands."""
    if eqn.primitive is primitives.integer_pow_p:
        return eqn.params["y"] < 0
    if eqn.primitive is primitives.div_p:
        return not isinstance(eqn.invars[1], Literal)
    return _may_be_singular(eqn)


def is_callback(eqn: Eqn) -> bool:
    return "callback" in eqn.primitive.name


def is_cond(eqn: Eqn) -> bool:
    """Whether `eqn` is a `cond` or a `switch`, and not the `cond` of `lax.platform_dependent`."""
    return eqn.primitive is primitives.cond_p and not eqn.params.get("branches_platforms")


def _instructs_the_compiler(jit: Eqn) -> bool:
    """Whether a `jit` call has an option, such as a sharding, that inlining the call would lose."""
    params = jit.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return (
        any(isinstance(s, jax.sharding.Sharding) for s in shardings)
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
        or bool(params["compiler_options_kvs"])
        or getattr(params["inline"], "name", "") in ("XLA_EARLY", "XLA_LATE")
        or "inlineable" in (jit.ctx.xla_metadata or {})
    )


def is_inlined(eqn: Eqn) -> bool:
    """Whether `eqn` is a call that a `Graph` replaces by the equations inside it.

    A call stays if it uses Refs, if it has options for the compiler, or if treeloops named it so
    that a later pass can find it.
    """
    if not is_jit(eqn):
        return _is_bare_call(eqn) and not uses_refs([eqn])
    return not (
        call_name(eqn).startswith(PREFIX)
        or _instructs_the_compiler(eqn)
        or uses_refs(callee(eqn).eqns)
    )


def name(eqn: Eqn) -> str:
    """Returns the name of the operation, for use in a message to the user."""
    if is_checkpoint(eqn):
        return "checkpoint"
    wrapped = hijax.operation(eqn)
    return eqn.primitive.name if wrapped is None else type(wrapped).__name__


def call_name(eqn: Eqn) -> str:
    """Returns the name of the function if `eqn` is a `jit` call, and otherwise an empty string."""
    return eqn.params["name"] if is_jit(eqn) else ""


def callee(eqn: Eqn) -> Jaxpr | ClosedJaxpr:
    """Returns the body of a call, a `scan`, a `checkpoint`, or a function with a custom rule."""
    if (body := hijax.body(eqn)) is not None:
        return hijax.body_on_operands(eqn, body)
    return next(eqn.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in eqn.params)


def branches(cond: Eqn) -> Sequence[Jaxpr | ClosedJaxpr]:
    return cond.params["branches"]


def inner_jaxprs(eqn: Eqn) -> list[Jaxpr]:
    """Returns every jaxpr that `eqn` holds directly, also in a hijax operation."""
    body = hijax.body(eqn)
    return list(jex.jaxprs_in_params(eqn.params)) if body is None else [unclose(body)[0]]


def map_jaxprs(eqn: Eqn, fn: Callable[[Jaxpr], Jaxpr]) -> Eqn:
    """Returns `eqn` with `fn` applied to each jaxpr that it holds directly.

    `fn` must keep the types of a jaxpr's inputs and outputs.
    """

    def visit(value: Any) -> Any:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            jaxpr, consts = unclose(value)
            return fn(jaxpr) if jaxpr is value else close(fn(jaxpr), consts)
        if isinstance(value, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in value):
            # `_make` keeps the class of a named tuple.
            return getattr(value, "_make", tuple)(map(visit, value))
        return value

    if (body := hijax.body(eqn)) is not None:
        return hijax.with_body(eqn, visit(body))
    return eqn.replace(params={name: visit(value) for name, value in eqn.params.items()})


def solvers(linear_solve: Eqn) -> list[Jaxpr]:
    """Returns the jaxprs with which a `custom_linear_solve` solves its system and the transpose."""
    jaxprs = linear_solve.params["jaxprs"]
    return [unclose(jaxpr)[0] for jaxpr in (jaxprs.solve, jaxprs.transpose_solve) if jaxpr]


def scan_layout(scan: Eqn) -> tuple[int, int]:
    """Returns the numbers of constants and of carried arrays, which lead a `scan`'s operands."""
    if "num_consts" in scan.params:
        return scan.params["num_consts"], scan.params["num_carry"]
    consts, carry, _ = scan.params["ft_in"].unpack()
    return len(consts), len(carry)


def scan_like(scan: Eqn) -> functools.partial:
    """Returns `lax.scan`, with the `length`, `reverse` and `unroll` of the equation `scan`."""
    options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    return functools.partial(lax.scan, **options)


def checkpoint_like(
    checkpoint: Eqn, operands: Sequence[object] = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator like `jax.checkpoint`, with all the parameters of the given equation.

    The decorated function takes arrays, and may return any PyTree of arrays.

    The equation's `prevent_cse` may hold one flag for each operand, and `operands` are the values
    of those operands. An argument that is one of `operands` keeps that operand's flag. Any other
    argument is protected from CSE if any operand is.
    """
    cse = checkpoint.params["prevent_cse"]
    flag_by_id = dict(zip(map(id, operands), cse)) if isinstance(cse, tuple) else {}

    def call(fn: Callable[..., Any], *args: Array) -> Any:
        structures = []

        def flat(*xs: Array) -> list[Array]:
            outs, structure = jax.tree.flatten(fn(*xs))
            structures.append(structure)
            return outs

        jaxpr, consts = to_jaxpr(flat, [jax.typeof(x) for x in args])
        params = checkpoint.params | {"jaxpr": jaxpr}
        if isinstance(cse, tuple):
            argument_flags = (flag_by_id.get(id(x), any(cse)) for x in args)
            params["prevent_cse"] = (*argument_flags, *[False] * len(consts))
        return structures[0].unflatten(checkpoint.primitive.bind(*args, *consts, **params))

    return lambda fn: functools.partial(call, fn)


@dataclasses.dataclass(frozen=True)
class While:
    """The parameters of a `while`. Its operands are the two sets of constants, then the carry."""

    cond_jaxpr: ClosedJaxpr
    cond_nconsts: int
    body_jaxpr: ClosedJaxpr
    body_nconsts: int

    @staticmethod
    def of(eqn: Eqn) -> "While":
        return While(*(eqn.params[field.name] for field in dataclasses.fields(While)))


def _is_effect(effect: object, *kinds: str) -> bool:
    """Whether `effect` has one of the classes `kinds`. Most are private, so names are used."""
    return type(effect).__name__ in kinds


def has_effects(x: Eqn | Jaxpr) -> bool:
    """Whether `x` has a side effect other than using a named axis, which JAX counts as one."""
    return not all(_is_effect(effect, "NamedAxisEffect") for effect in x.effects)


def _is_users_name(name: Hashable) -> bool:
    """Whether `name` is an axis name that a user chose, and not a placeholder that JAX made."""
    return type(name) is not object and type(name).__module__.partition(".")[0] != "jax"


def is_named(axis: Axis) -> bool:
    """Whether the user gave this `vmap` an `axis_name`."""
    return _is_users_name(axis.name)


def axes_in_scope() -> list[Hashable]:
    """Returns the axis names that a collective could use here, from any `shard_map` or `vmap`."""
    names = jex.unsafe_get_axis_names_DO_NOT_USE()  # pyright: ignore[reportPrivateImportUsage]
    return list(filter(_is_users_name, names))


def named_axes(x: Eqn | Jaxpr) -> set[Hashable]:
    """Returns the axes of a `vmap` or a `shard_map` that `x` uses by name."""
    names = [cast(Any, e).name for e in x.effects if _is_effect(e, "NamedAxisEffect")]
    return {axis for name in names for axis in (name if isinstance(name, tuple) else (name,))}


def uses_refs(eqns: Iterable[Eqn]) -> bool:
    """Whether any of `eqns` takes a `jax.Ref`, or creates one at any depth."""
    return any(
        any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in eqn.invars)
        or any(_is_effect(effect, "InternalMutableArrayEffect") for effect in eqn.effects)
        for eqn in eqns
    )


def writes_to_inputs(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` writes or adds to a Ref that it did not create."""
    return any(_is_effect(effect, "WriteEffect", "AccumEffect") for effect in jaxpr.effects)
