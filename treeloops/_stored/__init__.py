"""Keeps what users stored with an earlier release loadable. Every migration is in this package.

`pickles.py` serves `pickle.load`, and `leaves.py` reads the files of `eqx.tree_serialise_leaves`.
Both use `old_lbfgs.py` for the one layout that has changed. docs/stored-data.md lists the formats.

Pickles name this package as the module of the classes that users get, but that are not exported.
"""

from .._window_view import Windows as Windows
from ..solvers._saved import SavedState as SavedState
from .leaves import load as load
from .pickles import register as register


def __getattr__(name: str) -> type:
    """Finds the class that `diffrax_adjoint` returns. Diffrax is optional, so import it late."""
    if name != "DiffraxAdjoint":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .._interop.diffrax_loop import DiffraxAdjoint

    return DiffraxAdjoint
