"""The injection detector's network, after its first layer: convolutions along the text."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from analyzers.detectors.detector import Weights
from analyzers.heads import to_device

UNITS, WIDTH, DILATIONS = 64, 9, (1, 3)


def shapes(features: int) -> dict[str, tuple[int, ...]]:
    """Of its weights. Those with a leading 2 are for documents, and for a user's own words."""
    return {
        "weight": (UNITS, features),
        "bias": (UNITS,),
        "kind": (2, UNITS),
        "taps": (len(DILATIONS), WIDTH, UNITS, UNITS),
        "taps.bias": (len(DILATIONS), UNITS),
        "output": (2, UNITS),
        "output.bias": (2,),
    }


def logits(weights: Weights, units: Tensor, own: np.ndarray, lengths: np.ndarray) -> Tensor:
    """One for each token of `units`, [tokens, UNITS], which are stretches of these `lengths`.

    Zeros between the stretches keep them apart, so no logit depends on a later message.
    """
    gap = WIDTH // 2 * max(DILATIONS)
    spaced = np.arange(len(units)) + gap * np.arange(len(lengths)).repeat(lengths)
    places, kind = to_device(np.stack([spaced, own]), units.device)
    size, hidden = int(spaced[-1]) + 1, F.gelu(units + weights["kind"][kind])
    for taps, bias, dilation in zip(weights["taps"], weights["taps.bias"], DILATIONS, strict=True):
        padded = hidden.new_zeros(size + 2 * gap, hidden.shape[1]).index_copy(
            0, places + gap, hidden
        )
        # Plain products, since cuDNN would make a new plan for each length.
        total = bias.expand(size, -1)
        for offset, tap in enumerate(taps, -(len(taps) // 2)):
            total = total.addmm(padded[gap + offset * dilation :][:size], tap)
        hidden = hidden + F.gelu(total.index_select(0, places))
    return (hidden * weights["output"][kind]).sum(1) + weights["output.bias"][kind]
