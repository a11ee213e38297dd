"""Limited-memory BFGS. `step.py` has the algorithm, and the other files its parts."""
