"""The injection detector's network, after its first layer: convolutions along the text.

It has several members, which were fitted from different starts. Their mean errs less on text that
is unlike all they have seen.
"""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from analyzers.detectors.detector import Weights
from analyzers.heads import to_device

MEMBERS, UNITS, WIDTH, DILATIONS = 4, 32, 9, (1, 3)


def shapes(features: int) -> dict[str, tuple[int, ...]]:
    """Of its weights. Those with a leading 2 are for documents, and for a user's own words."""
    return {
        "weight": (MEMBERS, UNITS, features),
        "bias": (MEMBERS, UNITS),
        "kind": (2, MEMBERS, UNITS),
        "taps": (len(DILATIONS), WIDTH, MEMBERS, UNITS, UNITS),
        "taps.bias": (len(DILATIONS), MEMBERS, UNITS),
        "output": (2, MEMBERS, UNITS),
        "output.bias": (2, MEMBERS),
    }


def logits(weights: Weights, units: Tensor, own: np.ndarray, lengths: np.ndarray) -> Tensor:
    """[members, tokens]. `units` is [tokens, members · units], in stretches of these `lengths`.

    Zeros between the stretches keep them apart, so no logit depends on a later message.
    """
    gap = WIDTH // 2 * max(DILATIONS)
    spaced = np.arange(len(units)) + gap * np.arange(len(lengths)).repeat(lengths)
    places, kind = to_device(np.stack([spaced, own]), units.device)

    def by_kind(name: str) -> Tensor:
        return weights[name].index_select(0, kind).transpose(0, 1)

    units = units.unflatten(1, weights["bias"].shape).transpose(0, 1)
    size, hidden = int(spaced[-1]) + 1, F.gelu(units + by_kind("kind"))
    for taps, bias, dilation in zip(weights["taps"], weights["taps.bias"], DILATIONS, strict=True):
        padded = hidden.new_zeros(len(hidden), size + 2 * gap, hidden.shape[2])
        padded.index_copy_(1, places + gap, hidden)
        # Plain products, since cuDNN would make a new plan for each length.
        total = bias[:, None]
        for offset, tap in enumerate(taps, -(len(taps) // 2)):
            total = total.baddbmm(padded.narrow(1, gap + offset * dilation, size), tap)
        hidden = hidden + F.gelu(total.index_select(1, places))
    return (hidden * by_kind("output")).sum(2) + by_kind("output.bias")
