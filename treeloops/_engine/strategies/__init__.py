"""The ways to give a backward pass the states of the forward pass.

`tape.py` stores what every step's derivative needs, `revolve.py` replays steps from checkpoints,
and `invert.py` runs a user's inverse. `base.py` has their interface, and `choose.py` picks one.
"""
