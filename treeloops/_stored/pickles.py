"""Lets `pickle.load` open what any release wrote.

A pickle names each class by its module, and holds the fields that the class had at the time. This
module gives stored classes names that do not depend on their files, resolves the module paths that
older pickles name, and converts older fields.
"""

import importlib
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax.tree_util as jtu
import numpy as np

from .._arguments.trees import is_array
from .._jax import Array
from .._window_view import Windows
from ..adjoints import RecursiveCheckpointAdjoint
from ..solvers import LBFGS
from ..solvers._saved import SavedState
from ..solvers.anderson import mixing
from ..solvers.lbfgs.roots import Norm, NoTolerance, given, unwrapped
from ..solvers.lbfgs.state import State
from . import old_lbfgs

_Fields = dict[str, Any]

# Maps each module that pickles name, but that no longer exists, to the module that now has its
# classes. Both paths are within the package.
_MOVED_MODULES = {
    "adjoints._implicit": "adjoints.implicit.adjoint",
    "adjoints._diffrax_loop": "_interop.diffrax_loop",
    "solvers._anderson": "solvers.anderson.solver",
    "solvers._mixing": "solvers.anderson.mixing",
    "solvers._pacing": "solvers.anderson.safeguard",
    "solvers._settling": "solvers.anderson.stagnation",
    "solvers._lbfgs": "solvers.lbfgs.solver",
    "solvers._stop": "solvers._reasons",
    "solvers._inverse_hessian": "solvers.lbfgs.inverse_hessian",
    "solvers._iteration": "solvers.lbfgs.state",
    "solvers._line_search": "solvers.lbfgs.line_search",
}
_RENAMED_CLASSES = {"Pace": "Safeguard", "Settling": "Stagnation"}


class _OldRecord:
    """Stands in for a record within the old state of L-BFGS, and keeps its values in order.

    Format 1 stored named tuples, whose values are passed to `__new__`. Format 2 stored Modules,
    whose fields are passed to `__setstate__`.
    """

    values: list

    def __new__(cls, *values: object) -> "_OldRecord":
        record = super().__new__(cls)
        record.values = list(values)
        return record

    def __setstate__(self, fields: _Fields) -> None:
        self.values = list(fields.values())


def _arrays_in(values: list) -> list[Array]:
    """Returns the arrays of old records, in the order in which they were leaves."""
    leaves = jtu.tree_leaves(values)
    parts = (_arrays_in(x.values) if isinstance(x, _OldRecord) else [x] for x in leaves)
    return [x for part in parts for x in part if is_array(x)]


def _from_old_values(values: list) -> State:
    """Converts the fields of the old state, of which the second is the gradient."""
    return old_lbfgs.converted(_arrays_in(values), len(values[1]), in_optimistix=True)[0]


class _OldState:
    """Stands in for the old state of L-BFGS. Unpickling one gives a current `State`."""

    def __new__(cls, *values: object) -> Any:
        return _from_old_values(list(values)) if values else State.__new__(State)


_STAND_INS = {
    "solvers._iteration": {"State": _OldState, "Point": _OldRecord},
    "solvers._line_search": {"Search": _OldRecord, "Sample": _OldRecord},
    "solvers._inverse_hessian": {"Memory": _OldRecord},
    "solvers._stop": {"Monitor": _OldRecord},
}


class _MovedModule(types.ModuleType):
    """Stands in `sys.modules` for a module that has moved, and imports the new module on demand."""

    def __getattr__(self, name: str) -> type:
        # Tools such as `inspect` probe every module for names like `__file__`.
        if not name[0].isupper():
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        path = self.__name__.removeprefix("treeloops.")
        if name in _STAND_INS.get(path, ()):
            return _STAND_INS[path][name]
        module = importlib.import_module(f"treeloops.{_MOVED_MODULES[path]}")
        return getattr(module, _RENAMED_CLASSES.get(name, name))


def _on_load(cls: type, migrate: Callable[[_Fields], _Fields]) -> None:
    """Makes unpickling pass the stored fields of each `cls` through `migrate`."""
    cls.__setstate__ = lambda self, fields: vars(self).update(migrate(fields))


def _renaming(old: str, new: str) -> Callable[[_Fields], _Fields]:
    return lambda fields: {new if name == old else name: x for name, x in fields.items()}


def _lbfgs_arguments(solver: LBFGS) -> _Fields:
    """Returns the constructor's arguments, which are what a pickle holds in every format."""
    return vars(solver) | {"atol": given(solver.atol), "norm": unwrapped(solver.norm)}


def _lbfgs_fields(arguments: _Fields) -> _Fields:
    atol = NoTolerance() if arguments["atol"] is None else arguments["atol"]
    return arguments | {"atol": atol, "norm": Norm(arguments["norm"])}


def _state_fields(fields: _Fields) -> _Fields:
    return vars(_from_old_values(list(fields.values()))) if "direction" in fields else fields


def _saved_fields(fields: _Fields) -> _Fields:
    if not np.all(fields["version"] == 1):
        return fields
    old = SavedState(**fields)
    found = old_lbfgs.saved_arrays(old, old.arrays)
    return vars(old_lbfgs.with_arrays(old, old.arrays if found is None else found[0]))


def _windows_fields(fields: _Fields) -> _Fields:
    """Formats 1 and 2 had windows along one axis, with a field for each part of the geometry."""
    if "geometry" in fields:
        return fields
    slide = tuple(fields[name] for name in ("window", "stride", "dilation", "pad", "axis"))
    return vars(Windows(fields["xs"], fields["fill_value"], (slide,)))


def register(public: Iterable[object]) -> None:
    """Installs the stable names and the migrations. `public` is all that the package exports."""
    for cls in (x for x in public if isinstance(x, type)):
        cls.__module__ = "treeloops"
    Windows.__module__ = SavedState.__module__ = "treeloops._stored"
    moved = [f"treeloops.{path}" for path in _MOVED_MODULES]
    sys.modules.update({name: _MovedModule(name) for name in moved})

    # Format 1 had neither of these fields.
    _on_load(RecursiveCheckpointAdjoint, lambda old: {"tape_bytes": None, "offload": False} | old)
    _on_load(Windows, _windows_fields)
    _on_load(LBFGS, _lbfgs_fields)
    setattr(LBFGS, "__getstate__", _lbfgs_arguments)  # noqa: B010
    _on_load(SavedState, _saved_fields)
    # A solution from Optimistix holds the state of our solver.
    _on_load(State, _state_fields)
    _on_load(mixing.State, _renaming("settling", "stagnation"))
    _on_load(mixing.Mixer, _renaming("pace", "safeguard"))
