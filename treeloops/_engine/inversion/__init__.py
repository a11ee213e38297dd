"""The backward pass that recovers states by a user's inverse, and the checks on its accuracy.

`sweep.py` has the pass. `drift.py` compares the recovered states with the true ones, and `probe.py`
estimates the error of the gradient itself, by the forward step that `tangents.py` builds.
"""
