"""vLLM in the replica: its OpenAI app, the wrapper around `generate`, and the held tokens."""
