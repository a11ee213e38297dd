"""Names for the objects that JAX hands to a rule or keeps in a jaxpr.

The rest of the package annotates with these names, so it need not know where JAX exports each
class. The tests check every annotation at run time. So some names have a precise meaning for static
checkers, and a wider one at run time.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import jax.core
import jax.extend.core as jex
import jax.tree_util as jtu
from jax.interpreters import ad
from jaxtyping import ArrayLike, Bool, Int

Primitive = jex.Primitive
Literal = jex.Literal
Var = jex.Var
Atom = Var | Literal
Eqn = jex.JaxprEqn
Jaxpr = jex.Jaxpr
ClosedJaxpr = jex.ClosedJaxpr  # pyright: ignore[reportPrivateImportUsage]

if TYPE_CHECKING:
    Array = jax.Array
    Aval = jax.core.ShapedArray
    Size = int
    Constant = jax.Array
    # jaxlib has no type stub for `PyTreeDef`.
    PyTreeDef = Any
else:
    # A rule also meets NumPy arrays and Python numbers, where JAX has kept a literal.
    Array = ArrayLike
    Aval = jax.core.AbstractValue
    # Under `jax.export` a size may be symbolic, and JAX does not export the class of such sizes.
    Size = object
    # A value that a function closes over may also be a Ref, or have a type that a library defines.
    Constant = object
    PyTreeDef = jtu.PyTreeDef

# A function that can be traced as it is: it takes any number of arrays, and returns a sequence.
FlatFunction = Callable[..., Sequence[Array]]

# A boolean and an integer. Each is usually a scalar, apart from the axes that `vmap` has added.
Flag = Bool[Array, "..."]
Index = Int[Array, "..."]

# A tangent or a cotangent, either of which may be a symbolic zero.
Tangent = Array | ad.Zero
# An operand of a transpose rule. An operand in which the operation is linear has no value there.
MaybeLinear = Array | ad.UndefinedPrimal
# The position of the batch axis in an operand of a batching rule, or `None` if it has none.
Dim = int | None


@runtime_checkable
class Axis(Protocol):
    """The description of a `vmap`'s axis that JAX passes to a batching rule."""

    name: Hashable
    size: Size
    spmd_name: tuple[Hashable, ...] | None
    explicit_mesh_axis: tuple[Hashable, ...] | None
