"""The GPU kernels of an analyzer or a user's program, each with a twin in torch for the CPU."""
