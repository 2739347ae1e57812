"""The maths: signals and detectors over attention's queries and keys, and their GPU kernels.

It runs in the analyzers, in batch jobs and in a user's own program. It needs neither Ray nor vLLM.
"""

from typing import Any

from analyzers.decompose import singular_values, svd
from analyzers.detectors import injection, ungrounded
from analyzers.detectors.detector import Detector
from analyzers.lsh.attention import LSHAttention
from analyzers.signals import fingerprint, repetition, sparsity, spectra

__all__ = [
    "ANALYZERS",
    "DETECTORS",
    "SIGNALS",
    "LSHAttention",
    "LSHKVCache",
    "singular_values",
    "svd",
]

# Each module has SIGNALS and `measure(windows)`, which returns tensors by name, batch first.
ANALYZERS = (spectra, sparsity, fingerprint, repetition)

# A detector needs a profile. Each module has what `Detector` lists. Listing it here is all that
# profiles, `headwatch calibrate` and `headwatch eval` need.
_DETECTORS: tuple[Detector, ...] = (injection, ungrounded)
DETECTORS = {detector.SIGNAL.name: detector for detector in _DETECTORS}

SIGNALS = {signal.name: signal for analyzer in ANALYZERS for signal in analyzer.SIGNALS}
SIGNALS |= {name: detector.SIGNAL for name, detector in DETECTORS.items()}


def __getattr__(name: str) -> Any:
    if name != "LSHKVCache":
        raise AttributeError(f"module 'analyzers' has no attribute {name!r}")
    from analyzers.lsh.cache import LSHKVCache  # transformers and Numba take seconds to load

    return LSHKVCache
