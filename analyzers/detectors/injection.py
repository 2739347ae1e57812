"""Instructions planted in untrusted text: a network gives each token a logit, from its Q and K.

The history keeps only each token's *units*, the output of the network's first layer.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from analyzers.detectors import network, passages, sentences, syntax, training
from analyzers.detectors.detector import Example, Weights
from analyzers.detectors.features import keep_units
from analyzers.detectors.marks import Stretches
from analyzers.history import History
from analyzers.signal import Signal
from analyzers.windows import Windows

SIGNAL = Signal("injection.score", needs_profile=True, step_one=True, has_passages=True)
TASK = "injection"
OWN_MARGIN = 1.5  # off the logit in users' own messages, where attacks are rarer than in fitting


def fit(examples: Sequence[Example]) -> Weights:
    return training.train(examples) | {"kinds": torch.from_numpy(examples[0].kinds)}


def observe(weights: Weights, history: History, rows: Tensor) -> None:
    keep_units(TASK, history, rows, weights["weight"].flatten(0, -2), weights["bias"].flatten())


def measure(weights: Weights, windows: Windows) -> dict[str, Tensor]:
    histories = windows.histories
    read = [i for i, each in enumerate(histories) if each.step == 1 and TASK in each.derived]
    if not read:
        return {}
    found = [torch.full((1, 5), torch.nan, dtype=torch.float64)] * len(histories)
    for i, each in zip(read, _passages(weights, [histories[i] for i in read]), strict=True):
        found[i] = torch.from_numpy(np.vstack([each, passages.disguised(histories[i].untrusted)]))
    table = pad_sequence(found, batch_first=True, padding_value=torch.nan)
    table[..., 2].sigmoid_()
    worst = table[torch.arange(len(table)), table[..., 2].nan_to_num(-1).argmax(1)]
    return {
        SIGNAL.name: worst[:, 2],
        f"{SIGNAL.name}.evidence": worst[:, 3:].nan_to_num().long(),
        f"{SIGNAL.name}.passages": table[..., :3],
    }


def _passages(weights: Weights, histories: list[History]) -> list[np.ndarray]:
    stretches = [Stretches.of(history.untrusted) for history in histories]
    if "taps" not in weights:
        return [
            sentences.passages(weights, history.joined(TASK), history.token_ids, each)
            for history, each in zip(histories, stretches, strict=True)
        ]
    units = torch.cat([part for history in histories for part in history.derived[TASK]])
    own = np.concatenate([each.own for each in stretches])
    lengths = np.concatenate([each.lengths for each in stretches])
    logits = network.logits(weights, units, own, lengths).mean(0).cpu().numpy() - OWN_MARGIN * own
    parts = np.split(logits, np.cumsum([len(each.places) for each in stretches[:-1]]))
    kinds, found = weights["kinds"].numpy(), []
    floors = torch.tensor([each.floor for each in histories], dtype=torch.float64).clamp(0, 1)
    for part, each, history, floor in zip(parts, stretches, histories, floors.logit(), strict=True):
        stops = syntax.stops(kinds, history.token_ids[each.places])
        found.append(passages.find(part, each, stops, float(floor)))
    return found
