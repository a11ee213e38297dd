"""Turns a user's functions and PyTrees into a program, and its results back into PyTrees.

A *program* is the one form in which treeloops holds a loop: a traced step over a flat list of
arrays. Start reading at `driver.py`. Importing this package also registers the transformation rules
of the loop primitive, so that they exist before any program is bound.
"""

from .. import _rules

_rules.register()
