"""The `vmap` rule of a loop, and the passes that keep finished lanes harmless and cheap.

A *lane* is one element of a `vmap`'s batch. Lanes may stop at different steps, but the batched loop
runs them all until the last has stopped. Start reading at `rule.py`.
"""
