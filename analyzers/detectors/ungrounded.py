"""Output that departs from its prompt, read from the keys of the latest output tokens.

Experimental: on a source that it was not fitted on, it does no better than word overlap.

Two logistic regressions are averaged. One reads how near each output key is to its nearest key in
the prompt, a soft word overlap; the other reads the output keys themselves.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from analyzers.detectors.detector import Example, Weights
from analyzers.detectors.regression import regress
from analyzers.heads import Heads, to_device
from analyzers.history import History
from analyzers.kernels.unrotate import nearest_torch, nearest_triton, undo_rotary
from analyzers.signal import Signal
from analyzers.windows import Windows

SIGNAL = Signal("ungrounded.score", needs_profile=True)
TASK = "ungrounded"
RECENT = 32  # a score is about this many of the latest output tokens
PENALTIES = {"nearness": 0.02, "keys": 0.5}  # on the squared weights of standardised features


def fit(examples: Sequence[Example]) -> Weights:
    heads = examples[0].heads
    keys = [heads.split(example.rows)[1] for example in examples]
    means = [undo_rotary(heads.rotary, each, torch.arange(len(each))).mean(0) for each in keys]
    centre = torch.stack(means).mean(0)
    features, labels = [], []
    for example in examples:
        for history, _ in example.replay():
            if history.step > 1:
                features.append(_features(heads, centre, [history]))
                labels.append(float(example.label))
    weights = {"centre": centre}
    for name, penalty in PENALTIES.items():
        x = torch.cat([each[name] for each in features])
        weights[name], weights[f"{name}.bias"] = regress(x, torch.tensor(labels), penalty)
    return weights


def observe(weights: Weights, history: History, rows: Tensor) -> None:
    """The history's keys are all that `measure` needs."""


def measure(weights: Weights, windows: Windows) -> dict[str, Tensor]:
    if all(history.step == 1 for history in windows.histories):
        return {}
    features = _features(windows.heads, weights["centre"], windows.histories)
    logits = [x @ weights[name] + weights[f"{name}.bias"] for name, x in features.items()]
    return {SIGNAL.name: torch.stack(logits).mean(0).sigmoid()}


def _features(heads: Heads, centre: Tensor, histories: list[History]) -> dict[str, Tensor]:
    """Means over each sequence's recent output, [batch, n]; NaN where there is no output yet."""
    device, keys = centre.device, [history.pages for history in histories]
    prompts = [history.prompt_length for history in histories]
    lengths = [history.length for history in histories]
    tails = [part for each in histories for part in each.key_parts(max(0, each.length - RECENT))]
    numbers = [prompts, lengths, [*accumulate(min(RECENT, length) for length in lengths)]]
    starts, ends, tail_ends = to_device(numbers, device)[:, :, None]
    back = 1 + torch.arange(RECENT, device=device)
    shares = (ends - back >= starts) / (ends - starts).clamp(max=RECENT)
    back = back.minimum(ends)
    recent = torch.cat(tails).index_select(0, (tail_ends - back).flatten())
    recent = undo_rotary(heads.rotary, recent, (ends - back).flatten()) - centre
    recent = recent.unflatten(0, (len(keys), RECENT)).movedim(1, -2)
    search = nearest_triton if centre.is_cuda else nearest_torch
    nearest = search(heads, keys, prompts, F.normalize(recent, dim=-1), centre)
    return {
        "nearness": (nearest * shares[:, None, None]).sum(-1).flatten(1),
        "keys": (recent * shares[:, None, None, :, None]).sum(-2).flatten(1),
    }
