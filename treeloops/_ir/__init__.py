"""The intermediate representation that the rest of the package builds, transforms and runs.

A *program* is the one form in which treeloops holds any loop, or any derivative of one. Start with
`structure.py`, which defines it. `primitive.py` puts a program in a jaxpr. This package also has
the primitives that treeloops adds to a loop's step: accesses to large arrays, run-time errors, and
markers.
"""
