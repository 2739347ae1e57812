"""How a replica reads the rows that vLLM's worker process has written. Both run this code."""
