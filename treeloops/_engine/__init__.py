"""Running a program as `lax` loops, forward and backward, once every transformation is done.

A *program* is a traced step that is repeated over a flat list of arrays, the loop variables. Start
reading at `execute.py`. `strategies/` has the ways to give a backward pass the states of the
forward pass, and `groups/` runs a batch a few lanes at a time.
"""
