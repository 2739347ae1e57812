"""vLLM's frontend: its OpenAI app, the wrapper around `generate`, and the tokens that are held.

It runs in the replica.
"""
