"""Collects the run-time errors of a loop, to raise the first one at the loop's end.

A check at every step would cost a conditional. So `gather.py` rewrites the step to return an error
code in place of its checks, `codes.py` numbers the errors, and `failures.py` raises them.
"""
