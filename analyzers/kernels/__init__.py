"""The GPU kernels, in Triton and CUDA C++. They run in an analyzer, or in a user's own program.

Each has a plain torch twin, which is its path on the CPU and its reference in tests.
"""
