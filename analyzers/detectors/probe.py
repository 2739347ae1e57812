"""A user's own detector, `probe.NAME`: a logistic regression on a text's mean queries and keys.

A probe on the prompt scores each piece of untrusted text, and takes the highest score. One on the
output scores the latest output tokens in each window.
"""

import re
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from analyzers.detectors.detector import Example, Weights
from analyzers.detectors.features import features, keep_units, project
from analyzers.detectors.marks import Stretches
from analyzers.detectors.regression import regress
from analyzers.heads import to_device
from analyzers.history import History
from analyzers.signal import Signal
from analyzers.windows import Windows

NAME = re.compile(r"probe\.[a-z0-9_-]{1,64}")
PROMPT, OUTPUT = "prompt", "output"  # the name of its weight vector says which it reads
PIECE = 128  # tokens; a longer message is cut into equal pieces
RECENT = 32  # output tokens that a score is about, or the window's if it has more
PENALTY = 0.5


class Probe:
    def __init__(self, name: str) -> None:
        self.SIGNAL, self.TASK = Signal(name, needs_profile=True), name

    def fit(self, examples: Sequence[Example]) -> Weights:
        """A label is true of some piece of a row, so the second round takes its highest alone."""
        kind = OUTPUT if len(examples[0].rows) > examples[0].prompt_length else PROMPT
        rows = [(_means(each, kind), each.label) for each in examples if _pieces(each, kind)]
        if len({label for _, label in rows}) < 2:
            raise ValueError("it needs rows of both labels that have untrusted text")
        for _ in range(2):
            labels = torch.cat([torch.full((len(x),), float(label)) for x, label in rows])
            weight, bias = regress(torch.cat([x for x, _ in rows]), labels, PENALTY)
            rows = [(x[(x @ weight).argmax(), None] if label else x, label) for x, label in rows]
        return {kind: weight[None], "bias": bias[None]}

    def observe(self, weights: Weights, history: History, rows: Tensor) -> None:
        if PROMPT in weights:
            keep_units(self.TASK, history, rows, weights[PROMPT], weights["bias"])
        elif history.step > 1:
            new = project(history, rows, np.arange(len(rows)), weights[OUTPUT]) + weights["bias"]
            logits = torch.cat([history.memory.get(self.TASK, new[:0]), new])
            history.memory[self.TASK] = logits[-max(RECENT, len(history.window)) :]

    def measure(self, weights: Weights, windows: Windows) -> dict[str, Tensor]:
        undefined = weights["bias"][0] * torch.nan
        logits = [self._logit(history, undefined) for history in windows.histories]
        return {self.TASK: torch.stack(logits).double().sigmoid()}

    def _logit(self, history: History, undefined: Tensor) -> Tensor:
        if self.TASK in history.memory:
            return history.memory[self.TASK].mean()
        if history.step > 1 or self.TASK not in history.derived:
            return undefined
        pieces = Stretches.of(history.untrusted).cut(PIECE)
        starts, lengths = to_device(np.stack([pieces.starts, pieces.lengths]), undefined.device)
        sums = F.pad(history.joined(self.TASK)[:, 0].double().cumsum(0), (1, 0))
        return ((sums[starts + lengths] - sums[starts]) / lengths).max().float()


def _pieces(example: Example, kind: str) -> list[np.ndarray]:
    """The positions of the tokens of each piece."""
    if kind == OUTPUT:
        first, last = example.prompt_length, len(example.rows)
        ends = [*range(first + RECENT, last, RECENT), last]
        return [np.arange(max(first, end - RECENT), end) for end in ends]
    pieces = Stretches.of(example.untrusted).cut(PIECE)
    return np.split(pieces.places, pieces.starts)[1:]


def _means(example: Example, kind: str) -> Tensor:
    each = (features(example.heads, example.rows, at) for at in _pieces(example, kind))
    return torch.stack([piece.mean(0) for piece in each])
