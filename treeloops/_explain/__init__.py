"""`explain`, which reports what each loop in a function stores and what costs it time.

`loops` finds the loops in a traced function. `lanes`, `storage` and `leaves` each describe one side
of a loop, and `report` puts their sentences together under a summary.
"""

from .report import explain as explain
