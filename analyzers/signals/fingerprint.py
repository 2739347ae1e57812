"""Twenty numbers that say how far back the shallowest watched layer looks, in SGLang's layout."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from analyzers.signal import SHARES, Signal
from analyzers.windows import Windows

SIGNALS = (Signal("fingerprint.entropy"), Signal("fingerprint.drift", None, (*SHARES, 1.5, 2)))
TOP_K = 10
BINS = 16
EPSILON = 1e-9


def measure(windows: Windows) -> dict[str, Tensor]:
    each = fingerprints(windows.sampled_attention.shallow_logits, windows.distances + 1)
    fingerprint = windows.mean_over_queries(each.mT)
    previous = windows.recall("fingerprint", torch.full_like(fingerprint[0], torch.nan))
    windows.remember("fingerprint", fingerprint)
    return {
        "fingerprint": fingerprint,
        "fingerprint.entropy": fingerprint[:, 3],
        "fingerprint.drift": (fingerprint - previous).norm(dim=-1),
    }


def fingerprints(logits: Tensor, distances: Tensor, k: int = TOP_K) -> Tensor:
    """[..., 20] from [..., length] logits averaged over heads. A query's own key is at 1."""
    top = logits.topk(min(k, logits.shape[-1]))
    exponents = torch.frexp(distances.gather(-1, top.indices).clamp(min=1).float()).exponent
    bins = (exponents - 1).clamp(max=BINS - 1).long()
    histogram = logits.new_zeros((*logits.shape[:-1], BINS))
    histogram.scatter_add_(-1, bins, top.values.softmax(-1))
    histogram /= histogram.sum(-1, keepdim=True) + EPSILON
    entropy = -(histogram * (histogram + EPSILON).log()).sum(-1) / math.log(BINS)
    local, mid, far = (part.sum(-1) for part in histogram.split([3, 5, 8], -1))
    return torch.cat([torch.stack([local, mid, far, entropy.abs()], -1), histogram], -1)


def manifold(fingerprint: Sequence[float]) -> str:
    local, mid, far, entropy = fingerprint[:4]
    if local > 0.6:
        return "syntax_floor"
    if mid > 0.4:
        return "semantic_bridge"
    if far > 0.3:
        return "long_range"
    return "diffuse" if entropy > 0.8 else "unknown"
