"""How rows pass from vLLM's worker process to the replica. Each of the two runs one end."""
