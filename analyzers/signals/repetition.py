"""Whether the output is looping, from token ids alone.

A sequence loops if it ends in two exact copies of some stretch, back to back, and has begun a
third. Rows of a table differ somewhere, and a quotation stops short of the third copy.
"""

import numpy as np
import torch
from torch import Tensor

from analyzers.heads import to_device
from analyzers.history import History
from analyzers.signal import Signal
from analyzers.windows import Windows

SIGNALS = (Signal("repetition.score"),)
FULL = 24  # this many repeated tokens score 1; fewer are common in ruled lines, indents and zeros


def measure(windows: Windows) -> dict[str, Tensor]:
    scores = [_score(history) for history in windows.histories]
    return {"repetition.score": to_device(scores, windows.device, torch.float32)}


def _score(history: History) -> float:
    if history.step == 1:  # a prompt alone is not the model's loop
        return 0.0
    return loop_score(history.token_ids) if len(history.token_ids) == history.length else np.nan


def loop_score(token_ids: np.ndarray) -> float:
    """The share of the last FULL tokens that repeat the token one period before, in a loop."""
    # Newest first, and one character a token, so that `str.find` does the search in linear time.
    tokens = (token_ids[::-1] & 0xFFFFF).astype(np.uint32) + 1
    text = tokens.view(f"U{len(tokens)}").item()
    longest = period = 0
    while longest < FULL:
        # A better loop has a longer period, and repeats more tokens than either of these. What is
        # sought thus grows geometrically, and a few searches cover every period.
        period = text.find(text[: max(longest, period + 1) + 1], period + 1)
        if not 0 < 2 * period < len(tokens):
            break
        earlier = tokens[period : period + max(period + 1, FULL)]
        repeated = int(np.append(tokens[: len(earlier)] == earlier, False).argmin())
        if repeated > period:
            longest = repeated
    return min(longest, FULL) / FULL
