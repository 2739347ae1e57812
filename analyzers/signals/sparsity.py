"""How much of a head's attention hashing alone would find: centred SimHash, two collisions."""

from torch import Tensor

from analyzers.signal import Signal
from analyzers.windows import Windows

SIGNALS = (Signal("lsh.fraction", "mean"), Signal("lsh.mass", "mean"))


def measure(windows: Windows) -> dict[str, Tensor]:
    visible = windows.distances[:, None, None, :, 0] + 1
    if windows.heads.sliding_windows:
        visible = visible.minimum(windows.heads.reach(windows.device)[:, None, None])
    retrieved, mass, _ = windows.sampled_attention
    return {
        "lsh.fraction": windows.mean_over_queries(retrieved / visible).clamp(max=1),
        "lsh.mass": windows.mean_over_queries(mass).clamp(max=1),
    }
