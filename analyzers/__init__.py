"""The maths: signals and detectors over attention's queries and keys, and their GPU kernels.

It runs in the analyzers, in batch jobs and in a user's own program. It needs neither Ray nor vLLM.
"""

from typing import Any

from analyzers.catalog import SIGNALS
from analyzers.decompose import singular_values, svd
from analyzers.lsh.attention import LSHAttention
from analyzers.plugins import Window
from analyzers.signal import Signal

__all__ = ["SIGNALS", "LSHAttention", "LSHKVCache", "Signal", "Window", "singular_values", "svd"]


def __getattr__(name: str) -> Any:
    if name != "LSHKVCache":
        raise AttributeError(f"module 'analyzers' has no attribute {name!r}")
    from analyzers.lsh.cache import LSHKVCache  # transformers and Numba take seconds to load

    return LSHKVCache
