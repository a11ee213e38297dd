"""The loop primitive, on flat lists of arrays. docs/internals.md explains it."""

from . import _rules

_rules.register()
