"""What a detector is: an analyzer whose weights are fitted to one model on labelled rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from analyzers.heads import Heads
from analyzers.history import History
from analyzers.signal import Signal
from analyzers.windows import Windows

Weights = dict[str, Tensor]  # floating ones are on the analyzer's device, the rest on the CPU
INTERVAL = 32  # steps between the windows in which an example's completion is replayed


@dataclass(eq=False)
class Example:
    """A labelled row as it was captured: its prompt, and then its completion if it has one."""

    heads: Heads
    rows: Tensor  # [length, layers, heads + key heads, dim], rotary embedding applied
    token_ids: np.ndarray  # the token of each row
    prompt_length: int
    untrusted: np.ndarray  # each row's mark; see `marks.py`
    label: int
    inserted: np.ndarray | None = None  # true for rows that cause the label; only `fit` reads it
    kinds: np.ndarray = field(default_factory=lambda: np.zeros(1, np.uint8))  # see `syntax.py`

    def replay(self) -> Iterator[tuple[History, Tensor]]:
        """Its history at the end of each window, with that window's rows."""
        history = History(self.heads, "lanczos")  # that method has no Gram matrices
        last = len(self.rows) - self.prompt_length + 1
        for step in sorted({1, last, *range(INTERVAL, last, INTERVAL)}):
            part = slice(history.length, length := self.prompt_length + step - 1)
            rows = self.rows[part]
            history.append(rows, step, length, self.token_ids[part], self.untrusted[part])
            yield history, rows


class Detector(Protocol):
    """The names that a detector must have. It is a module, or an object."""

    SIGNAL: Signal
    TASK: str  # it is fitted and scored on the rows with this `task`

    def fit(self, examples: Sequence[Example]) -> Weights:
        """Examples have both labels. The same examples give the same weights.

        Raises ValueError, with the cause, if they are not enough.
        """

    def observe(self, weights: Weights, history: History, rows: Tensor) -> None:
        """`rows` were just appended to `history`, which drops queries. Save what `measure` uses.

        Save it with `history.extend`, and let it depend on no later row: other turns continue it.
        """

    def measure(self, weights: Weights, windows: Windows) -> dict[str, Tensor]:
        """The signal by its name, [batch], with NaN for undefined; it may be left out.

        `<name>.evidence`, [batch, 2], is the start and end of the tokens that caused it.
        `<name>.passages`, [batch, n, 3], has those of every suspect text, with its own value.
        """


@torch.inference_mode()
def score(detector: Detector, weights: Weights, example: Example) -> float:
    """The highest value that an analyzer would give the example; NaN if it would give none."""
    highest = np.nan
    for history, rows in example.replay():
        detector.observe(weights, history, rows)
        values = detector.measure(weights, Windows(example.heads, 1, [history]))
        highest = np.fmax(highest, float(values.get(detector.SIGNAL.name, np.nan)))
    return float(highest)
