"""How rows pass from vLLM's workers to their replica: shared memory, and messages about it.

The workers and the replica each run one end.
"""
