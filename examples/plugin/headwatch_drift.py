"""A plug-in: how far the latest output has moved away from the prompt, in the space of keys."""

import torch.nn.functional as F

from analyzers import Signal, Window

SIGNALS = [Signal("example.drift")]
RECENT = 32  # tokens of the prompt, and of the output


def measure(window: Window) -> dict[str, float | None]:
    if window.step == 1:  # there is no output yet
        return {"example.drift": None}
    split, end = window.prompt_length, len(window.token_ids)
    parts = range(max(0, split - RECENT), split), range(max(split, end - RECENT), end)
    prompt, output = (window.keys(part).mean(0).flatten() for part in parts)
    return {"example.drift": (1 - F.cosine_similarity(prompt, output, 0).item()) / 2}
