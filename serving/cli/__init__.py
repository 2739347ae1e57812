"""The `headwatch` commands.

They run in the command's own process. Each imports torch, Ray and vLLM only after its quick checks,
so that help and mistakes are answered at once.
"""
