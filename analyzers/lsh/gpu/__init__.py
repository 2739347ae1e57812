"""A decoding step on a GPU, in Triton. It runs in the program that uses the library.

`launch` runs the kernels of `begin`, `rank` and `attend`, in that order.
"""

from analyzers.lsh.gpu.launch import decode, sort, store

__all__ = ["decode", "sort", "store"]
