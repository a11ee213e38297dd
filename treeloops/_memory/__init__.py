"""Deciding what a loop's gradient stores.

`cost_model` has the tuned numbers for each platform. `budget` turns those numbers and the user's
limits into one of the `plans`, and `schedule` places a plan's checkpoints at run time. `widths`
decides how many elements of a `vmap`'s batch run at a time.
"""
