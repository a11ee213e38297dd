"""Anderson acceleration of a fixed-point iteration. `mixing.py` has the algorithm."""
