"""Turns snapshots into findings, and keeps each running sequence's history.

It runs in an analyzer or in a batch job, and knows nothing of Ray.
"""
