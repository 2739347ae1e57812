"""The `headwatch` commands, one a file. They run in the command's own process.

`main` imports a command's file only once the flags are parsed, so that help and unknown flags are
answered at once. Ray and vLLM are imported later still, as they read the environment on import.
"""
