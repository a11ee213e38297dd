"""Keeping what users stored with an earlier release loadable. Every migration is in this module.

A pickle names each class by its module, and holds the fields that the class had at the time. This
module gives stored classes names that do not depend on their files, resolves the module paths that
older pickles name, and converts older fields. docs/stored-data.md lists the formats.

`eqx.tree_serialise_leaves` stores only the leaves of an object, in order. No release has changed
the leaves of a public object, so those files need no migration.
"""

import importlib
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx

from ._windows import Windows as Windows
from .adjoints import RecursiveCheckpointAdjoint
from .solvers import LBFGS, _inverse_hessian, _iteration, _line_search, _stop
from .solvers._roots import Norm, NoTolerance, given, unwrapped
from .solvers._saved import SavedState as SavedState

_Fields = dict[str, Any]

# Maps each module that pickles name, but that no longer exists, to the module that now has its
# classes.
_MOVED_MODULES = {
    "treeloops.adjoints._implicit": "treeloops.adjoints.implicit.adjoint",
    "treeloops.adjoints._diffrax_loop": "treeloops._interop.diffrax_loop",
}


def __getattr__(name: str) -> type:
    """Finds the class that `diffrax_adjoint` returns. Diffrax is optional, so import it late."""
    if name != "DiffraxAdjoint":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._interop.diffrax_loop import DiffraxAdjoint

    return DiffraxAdjoint


class _MovedModule(types.ModuleType):
    """Stands in `sys.modules` for a module that has moved, and imports the new module on demand."""

    def __getattr__(self, name: str) -> type:
        # Tools such as `inspect` probe every module for names like `__file__`.
        if not name[0].isupper():
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MOVED_MODULES[self.__name__]), name)


def _on_load(cls: type, migrate: Callable[[_Fields], _Fields]) -> None:
    """Makes unpickling pass the stored fields of each `cls` through `migrate`."""
    cls.__setstate__ = lambda self, fields: vars(self).update(migrate(fields))


def _lbfgs_arguments(solver: LBFGS) -> _Fields:
    """Returns the constructor's arguments, which are what a pickle holds in every format."""
    return vars(solver) | {"atol": given(solver.atol), "norm": unwrapped(solver.norm)}


def _lbfgs_fields(arguments: _Fields) -> _Fields:
    atol = NoTolerance() if arguments["atol"] is None else arguments["atol"]
    return arguments | {"atol": atol, "norm": Norm(arguments["norm"])}


def _from_named_tuple(cls: Any, *values: object, **_: object) -> object:
    """A `__new__` for a record that format 1 stored as a named tuple.

    Unpickling a named tuple passes its values to `__new__`, and calls nothing else.
    """
    record = eqx.Module.__new__(cls)
    vars(record).update(zip(cls.__dataclass_fields__, values))
    return record


def register(public: Iterable[object]) -> None:
    """Installs the stable names and the migrations. `public` is all that the package exports."""
    for cls in (x for x in public if isinstance(x, type)):
        cls.__module__ = "treeloops"
    # Users get instances of these classes, although the package does not export them.
    Windows.__module__ = SavedState.__module__ = __name__
    sys.modules.update({name: _MovedModule(name) for name in _MOVED_MODULES})

    # Format 1 had neither of these fields.
    _on_load(RecursiveCheckpointAdjoint, lambda old: {"tape_bytes": None, "offload": False} | old)
    _on_load(LBFGS, _lbfgs_fields)
    setattr(LBFGS, "__getstate__", _lbfgs_arguments)  # noqa: B010
    # A solution from Optimistix holds these records, as the state of our solver.
    for record in (
        _inverse_hessian.Memory,
        _iteration.Point,
        _iteration.State,
        _line_search.Sample,
        _line_search.Search,
        _stop.Monitor,
    ):
        setattr(record, "__new__", staticmethod(_from_named_tuple))  # noqa: B010
