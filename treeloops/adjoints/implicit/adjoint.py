"""Differentiates a solution by the implicit function theorem.

If `F(z, p) = 0` defines `z(p)`, then `dz = -(dF/dz)^-1 (dF/dp) dp`. So the derivative of a solution
needs one linear solve, and none of the solver's iterations.

`implicit_root` takes a solution that has been found with no derivative, and returns it with that
formula as its JVP rule. treeloops' own solvers call it directly, and Optimistix's functions reach
it through `ImplicitAdjoint.apply`. In this module a *residual* is the value of `F`, and a *probe*
is a fixed pseudo-random vector, whose product with a matrix shows which rows are zero.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import lineax as lx
import optimistix as optx
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ... import _jax
from ..._arguments.checks import describe
from ..._arguments.trees import split_arrays, stop_gradient
from ..._arguments.types import LinearSolver
from ..._frontend.vectors import (
    Vector,
    from_vector,
    is_parameter,
    precision,
    ravel,
    to_vector,
    unravel,
)
from ..._ir.attached import needing_its_rule
from ..._jax import Array, Flag, Tangent, ad, batching, ops
from ..._jax.graph import anywhere_in, trace
from ..._rewrites.precision import precisely
from .._base import PrimalFunction, RewriteFunction, WhileLoop
from .._checkpoint import RecursiveCheckpointAdjoint
from .checked_solve import checked_solve
from .linear_methods import SPARSITY_TAGS, Flat, Linear, operator_of, probe, takes
from .linear_solve import LARGEST_DENSE, Structure

# A complex system is solved in its real and imaginary parts, where these tags do not hold.
_REAL_TAGS = SPARSITY_TAGS | {lx.symmetric_tag}
# The number of changes of the parameters that must all leave a direction of a Hessian free.
_SAMPLES = 8


@runtime_checkable
class _Solve(Protocol):
    """`checked_solve`, with the settings of the adjoint already given."""

    def __call__(
        self,
        matvec: Linear,
        rhs: Flat,
        remainder: Linear,
        *,
        structure: Structure,
        singular: Flag,
        samples: Array | None,
    ) -> Flat: ...


def perturbed_part(
    fn: Callable[[list], Any], primals: list, tangents: list
) -> tuple[Callable[..., Any], list, list]:
    """Restricts `fn`, a function of the list `primals`, to the arguments that are perturbed.

    An argument is perturbed if its tangent is not a symbolic zero. Returns a function of only those
    arguments, their primals and their tangents, ready to be passed to `jax.jvp`.
    """
    perturbed = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

    def partial(*args: Array) -> object:
        changed = dict(zip(perturbed, args))
        return fn([changed.get(i, x) for i, x in enumerate(primals)])

    return partial, [primals[i] for i in perturbed], [tangents[i] for i in perturbed]


@contextlib.contextmanager
def _naming_the_cure() -> Iterator[None]:
    """Turns JAX's failure to differentiate the user's function into an error that names the fix."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            "JAX cannot take a derivative of `fn` that the implicit derivative needs: the first "
            "for an equation, and the second for a minimum. If `fn` calls Diffrax, give "
            "`diffeqsolve` the argument `adjoint=treeloops.diffrax_adjoint()` or "
            "`diffrax.DirectAdjoint()`. Replace a "
            "`lax.while_loop` by `bounded_while_loop`, and a `custom_vjp` by a `custom_jvp`. "
            f"JAX said: {error}"
        ) from error


def _runs_forwards(linear: Callable[..., Array], *args: Array) -> bool:
    """Whether the linearised function `linear` can be evaluated on arguments like `args`.

    It cannot if it holds the tangent of a `custom_vjp`, which can only be transposed.
    """
    graph, _ = trace(lambda *xs: [linear(*xs)], _jax.types_of(args))
    return not any(anywhere_in(eqn, ops.is_only_transposable) for eqn in graph.eqns)


def _root_tangent(
    residual: Callable[[Array, list], Array],
    z: Array,
    arrays: list,
    dots: list,
    structure: Structure,
    solve: _Solve,
    linear_solver: lx.AbstractLinearSolver | None,
) -> Array:
    """Returns the tangent `dz` that solves `(dF/dz) dz = -(dF/dp) dp`.

    Args:
        residual: `F`, as a function of the flat unknowns and the list of parameter arrays.
        z: The solution, as one flat array.
        arrays: The parameters `p`.
        dots: Their tangents `dp`, which may be symbolic zeros.
        structure: What is known of the matrix `dF/dz`.
        solve: Solves a square system, and checks the answer.
        linear_solver: The user's solver, which gets a system that is not square if it accepts one.
    """
    all_arrays, inputs, dots = perturbed_part(lambda xs: xs, arrays, dots)
    with _naming_the_cure():
        value, parameter_jvp = jax.linearize(lambda *xs: residual(z, all_arrays(*xs)), *inputs)
        jacobian = jax.linearize(lambda z: residual(z, arrays), z)[1]

    def transposed(v: Array) -> Array:
        with _naming_the_cure():
            return jax.linear_transpose(jacobian, z)(v)[0]

    matvec, rhs, symmetric = jacobian, -parameter_jvp(*dots), structure is Structure.HESSIAN
    if not _runs_forwards(jacobian, z):
        if symmetric:
            # The Jacobian cannot be applied, but its transpose can, and is the same matrix.
            matvec = transposed
        else:
            # Reverse mode applies only the transpose of `matvec`. Written this way, that transpose
            # is `transposed`, which can be evaluated.
            matvec = lambda v: jax.linear_transpose(transposed, value)(v)[0]
    # A system that is not square is solved by its normal equations, `J.T J dz = J.T rhs`. `normal`
    # is the factor on the left of both sides: `J.T` then, and otherwise the identity.
    normal = lambda v: v
    if value.shape != z.shape:
        if linear_solver and matvec is jacobian and takes(linear_solver, value, z, frozenset()):
            # The user chose this solver to avoid the normal equations, which lose digits.
            return lx.linear_solve(operator_of(jacobian, z, frozenset()), rhs, linear_solver).value
        normal, structure = transposed, Structure.HESSIAN
        matvec, rhs = lambda v: transposed(jacobian(v)), transposed(rhs)

    # An unknown whose row and column are both zero is `unused`: the equation neither depends on it
    # nor constrains it, so its tangent is zero. It would make the system singular, so it gets a
    # diagonal entry of the same size as the rest of the matrix.
    image = lax.stop_gradient(matvec(probe(z)))
    unused = image == 0
    if structure is not Structure.HESSIAN:
        unused &= transposed(probe(z)) == 0
    size = jnp.max(jnp.abs(image))
    filler = -1.0 if structure is Structure.ITERATION else jnp.where(size > 0, size, 1)
    diagonal = jnp.where(unused, filler, jnp.zeros_like(z))
    # If a parameter changes an equation whose row is zero, no tangent can make up for that, and the
    # system really is singular.
    probes, samples = [probe(jnp.asarray(x)) for x in inputs], None
    if _runs_forwards(parameter_jvp, *probes):
        sample = lambda k: normal(parameter_jvp(*(probe(jnp.asarray(x), k) for x in inputs)))
        is_small = isinstance(z.size, int) and z.size <= LARGEST_DENSE
        count = _SAMPLES if is_small and z.dtype == jnp.float32 else 1
        samples = lax.stop_gradient(lax.map(sample, jnp.arange(count)))
        singular = jnp.any(unused & (samples[0] != 0))
    else:
        pulled = jax.linear_transpose(parameter_jvp, *probes)(jnp.where(unused, probe(z), 0))
        singular = jnp.any(jnp.stack([jnp.any(x != 0) for x in pulled]))

    @functools.cache
    def joint() -> Linear:
        """Returns the function `matvec(v) - rhs`, as one derivative in `z` and `p` if possible.

        In one derivative, the terms of the two sides cancel before they are summed, which keeps
        more digits. Only some solves need this function, so it is built on demand.
        """
        in_both = jax.linearize(lambda z, *xs: residual(z, all_arrays(*xs)), z, *inputs)[1]
        if _runs_forwards(in_both, z, *probes):
            return lambda v: normal(in_both(v, *dots))
        return lambda v: matvec(v) - rhs

    tangent = solve(
        lambda v: matvec(v) + diagonal * v,
        rhs,
        lambda v: -joint()(v) - diagonal * v,
        structure=structure,
        singular=singular,
        samples=samples,
    )
    # This is a product and not a `where`, so that the NaN of a failed solve reaches every entry.
    return tangent * (~unused).astype(tangent.dtype)


def implicit_root(
    equation: Callable[[Vector, Any], Vector],
    root: Vector,
    parameters: Any,
    *,
    linear_solver: lx.AbstractLinearSolver | None,
    structure: Structure,
    eps: float,
    throw: bool,
    tags: frozenset = frozenset(),
) -> Vector:
    """Returns `root`, with the derivative in `parameters` that keeps `equation` at zero.

    Args:
        equation: Maps the unknowns and `parameters` to the residual.
        root: The solution. Any derivative that it already has is discarded.
        parameters: A PyTree with every array that `equation` depends on.
        linear_solver: The user's Lineax solver, or `None` for the default methods.
        structure: What is known of the equation's Jacobian.
        eps: The machine epsilon of the problem's coarsest dtype.
        throw: Whether a failed linear solve raises. Otherwise it gives NaN.
        tags: Lineax's tags for the equation's Jacobian.
    """
    arrays, skeleton = split_arrays(parameters)
    # The solver may hold traced arrays, such as tolerances. The JVP rule may run after their trace
    # has ended, so it takes them as arguments and does not close over them.
    solver_arrays, solver_skeleton = split_arrays(stop_gradient(linear_solver))

    @jax.custom_jvp
    def attach(root: Vector, arrays: list, solver_arrays: list) -> Vector:
        return needing_its_rule(root, arrays)

    def rule(primals: tuple, tangents: tuple) -> tuple[Vector, Vector]:
        root, arrays = attach(*primals), list(map(jnp.asarray, primals[1]))
        z = ravel(root)

        def flat(z: Array, *arrays: Array) -> list[Array]:
            return [ravel(equation(unravel(root, z), skeleton.fill(arrays))).astype(z.dtype)]

        # A product that is rounded to TF32 is not linear, and no linear solve converges on it.
        exact = precisely(flat, [z, *arrays])
        solver = solver_skeleton.fill(primals[2])
        options = {"linear_solver": solver, "tags": tags, "eps": eps, "throw": throw}
        solve = functools.partial(checked_solve, **options)
        with jax.default_matmul_precision("highest"):
            residual = lambda z, arrays: exact(z, *arrays)[0]
            tangent = _root_tangent(residual, z, arrays, tangents[1], structure, solve, solver)
        return root, unravel(root, tangent)

    attach.defjvp(rule, symbolic_zeros=True)
    return attach(stop_gradient(root), arrays, solver_arrays)


# A linear primitive whose value is zero, and which raises if it is transposed with a cotangent that
# is not a symbolic zero.
_refuse_p = _jax.new_primitive("no_gradient")


def _refuse_transpose(cotangent: Tangent, *_: object) -> list:
    if not _jax.is_zero(cotangent):
        raise ValueError(
            "With `ImplicitAdjoint`, only the `value` of an Optimistix solution can be "
            "differentiated, not its `aux` or `state`. Compute what you need from "
            "`value`, or use `RecursiveCheckpointAdjoint`."
        )
    return [None]


_refuse_p.def_abstract_eval(lambda x: x)
_jax.lower_with(_refuse_p, jnp.zeros_like)
ad.deflinear2(_refuse_p, _refuse_transpose)
batching.defvectorized(_refuse_p)


@jax.custom_jvp
def _without_gradient(x: Array, root: Array) -> Array:
    """Returns `x`, with a tangent that is zero in forward mode and raises in reverse mode.

    The tangent is made from that of `root`, so it exists whenever the solution is differentiated.
    """
    return x


@_without_gradient.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x = _without_gradient(*primals)
    zero = _refuse_p.bind(jnp.sum(tangents[1]))
    return x, jnp.zeros_like(x) + zero.astype(x.dtype)


def _structure(rewrite_fn: RewriteFunction, tags: frozenset) -> Structure:
    """Returns what is known of the Jacobian of the equation that Optimistix has supplied."""
    # Optimistix does not tag a Hessian as one. But the equations from these two modules are
    # gradients, so their Jacobians are Hessians.
    minimum = rewrite_fn.__module__ in ("optimistix._minimise", "optimistix._least_squares")
    hessian = minimum or lx.positive_semidefinite_tag in tags
    return Structure.HESSIAN if hessian else Structure.GENERAL


def _residual_in_aux(root: Any, _: object, inputs: tuple) -> Any:
    """Returns the residual of a root-finding problem that Optimistix poses as a minimisation."""
    fn, _, _, args, *_ = inputs
    return fn(root, args)[1][0]


def _equation(rewrite_fn: RewriteFunction, inputs: Any) -> RewriteFunction:
    """Returns the function that is zero at the solution, which is usually `rewrite_fn`.

    Given a minimiser, `optimistix.root_find` offers the gradient of the residual's norm, which is
    not zero near a root. The residual itself is in the objective's `aux`, and is used instead.
    """
    solver = inputs[1] if rewrite_fn.__module__ == "optimistix._minimise" else None
    return _residual_in_aux if type(solver).__name__ == "_MinimToRoot" else rewrite_fn


class ImplicitAdjoint(optx.AbstractAdjoint):
    """Differentiates a solver's result by the implicit function theorem.

    The iterations are not differentiated or stored. The cost is one linear solve, with
    products at full precision, which is checked in each parameter's own scale: a failure
    raises, or with `throw=False` in treeloops' functions gives NaN. It is for solvers only,
    since a loop's result satisfies no known equation.

    Args:
        linear_solver: A Lineax solver, which gets the `tags` of Optimistix's functions. By default
            a system of up to 64 unknowns is factorised, as is one that is tagged as diagonal,
            tridiagonal or triangular. Any other is solved with no matrix: by CG at a minimum,
            and otherwise by GMRES.
            [`fixed_point`][treeloops.fixed_point] first tries plain iteration.

    Example:
        ```python
        import optimistix as optx

        def cube_root(a):
            return optx.root_find(
                lambda y, a: y**3 - a,
                optx.Newton(1e-5, 1e-5),
                jnp.array(1.0),
                a,
                adjoint=tl.ImplicitAdjoint(),
            ).value

        assert jnp.isclose(jax.grad(cube_root)(8.0), 1 / 12)
        ```
    """

    linear_solver: lx.AbstractLinearSolver | None

    def __init__(self, linear_solver: LinearSolver | None = None) -> None:
        if not isinstance(linear_solver, lx.AbstractLinearSolver | None):
            raise TypeError(
                "`linear_solver` must be a Lineax solver, such as `lineax.LU()`, not "
                f"{describe(linear_solver)}."
            )
        self.linear_solver = linear_solver

    def loop(self, **_: object) -> NoReturn:
        """Raises an error. `diffrax.diffeqsolve` calls this if given our adjoint by mistake."""
        raise TypeError(
            "`diffeqsolve` takes an adjoint of Diffrax's, but this `ImplicitAdjoint` is "
            "treeloops'. For a steady state, pass `adjoint=diffrax.ImplicitAdjoint()`."
        )

    def apply(
        self, primal_fn: PrimalFunction, rewrite_fn: RewriteFunction, inputs: Any, tags: frozenset
    ) -> Any:
        """Runs one of Optimistix's solves, and gives its solution the implicit derivative."""
        loop = (WhileLoop(RecursiveCheckpointAdjoint()),)
        root, rest = primal_fn(stop_gradient(inputs) + loop)
        rewrite_fn = _equation(rewrite_fn, inputs)
        linear_solver, tags = self.linear_solver, frozenset(tags)
        # The checks handle only positive definite matrices. So an equation with a negative definite
        # Jacobian is negated, which leaves its root the same.
        negated = lx.negative_semidefinite_tag in tags
        if negated:
            tags = tags - {lx.negative_semidefinite_tag} | {lx.positive_semidefinite_tag}
        complex_root = any(is_parameter(x) and jnp.iscomplexobj(x) for x in jtu.tree_leaves(root))
        if complex_root and tags & _REAL_TAGS:
            linear_solver, tags = None, tags - _REAL_TAGS

        def equation(z: Vector, parameters: tuple) -> Vector:
            root, rest, inputs = parameters
            value = to_vector(rewrite_fn(from_vector(root, z), rest, inputs + loop))
            return [-x for x in value] if negated else value

        vector = implicit_root(
            equation,
            to_vector(root),
            (root, rest, inputs),
            linear_solver=linear_solver,
            structure=_structure(rewrite_fn, tags),
            eps=precision(*(x.dtype for x in jtu.tree_leaves(root) if is_parameter(x))),
            throw=True,
            tags=tags,
        )
        rest = jtu.tree_map(
            lambda x: _without_gradient(x, vector[0]) if is_parameter(x) else x, rest
        )
        return from_vector(root, vector), rest
