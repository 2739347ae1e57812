"""The injection detector's network as docs/injection.md describes it, on one stretch of text."""

import torch
import torch.nn.functional as F


def by_convolution(weights, units, kind):
    """Each member's logits. `units` is [tokens, members, units]."""
    members = []
    for m, own in enumerate(units.unbind(1)):
        hidden = F.gelu(own + weights["kind"][kind, m]).T
        for layer, dilation in enumerate((1, 3)):
            kernel, bias = (
                weights["taps"][layer, :, m].permute(2, 1, 0),
                weights["taps.bias"][layer, m],
            )
            hidden = hidden + F.gelu(F.conv1d(hidden, kernel, bias, 1, "same", dilation))
        members.append(weights["output"][kind, m] @ hidden + weights["output.bias"][kind, m])
    return torch.stack(members)
