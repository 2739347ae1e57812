"""The injection detector's network as docs/injection.md describes it, on one stretch of text."""

import torch.nn.functional as F


def by_convolution(weights, units, kind):
    hidden = F.gelu(units + weights["kind"][kind]).T
    for taps, bias, dilation in zip(weights["taps"], weights["taps.bias"], (1, 3), strict=True):
        kernel = taps.permute(2, 1, 0)
        hidden = hidden + F.gelu(F.conv1d(hidden, kernel, bias, padding="same", dilation=dilation))
    return weights["output"][kind] @ hidden + weights["output.bias"][kind]
