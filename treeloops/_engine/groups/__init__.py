"""Running a batch in groups of lanes, so that finished lanes cost nothing.

A *lane* is one element of a `vmap`'s batch, and a *group* is a few lanes that run without the rest.
`run.py` has the forward and backward passes, `lanes.py` moves lanes into and out of a group, and
`checkpoints.py` lays out the checkpoints that groups take.
"""
