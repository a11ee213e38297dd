"""The derivative of a solution by the implicit function theorem, and its linear solve.

Each module builds on those after it. `adjoint.py` derives a linear system from the equation.
`checked_solve.py` makes its solution differentiable, and raises on failure. `linear_solve.py` and
`whitening.py` solve one system and judge the answer. `linear_methods.py` has the numerical parts.
"""
