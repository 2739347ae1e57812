"""Whether an agent is stuck. The replica counts that in the request's messages."""

import torch
from torch import Tensor

from analyzers.signal import Signal
from analyzers.windows import Windows

SIGNALS = (Signal("tools.repeats", buckets=(0, 1, 2, 3, 4, 6, 8, 16, 32), step_one=True),)


def measure(windows: Windows) -> dict[str, Tensor]:
    counts = [history.tool_repeats for history in windows.histories]
    return {"tools.repeats": torch.tensor([torch.nan if n is None else float(n) for n in counts])}
