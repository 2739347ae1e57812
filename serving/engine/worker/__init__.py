"""Captures Q and K from the model, keeps them in the shadow cache, and ships them to the replica.

It runs in vLLM's worker process, one for each tensor-parallel rank.
"""
