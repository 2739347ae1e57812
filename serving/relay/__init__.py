"""Takes each sequence's rows to an analyzer, its findings to the policy actor, and verdicts back.

It runs in the replica, on the event loop.
"""
