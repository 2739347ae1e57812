"""A history: all that an analyzer has derived from one sequence's rows so far.

What a history has written is never changed. So a checkpoint is a shallow copy, and the histories
that continue it share all that came before.
"""

from bisect import bisect_left
from copy import copy
from math import prod

import numpy as np
import torch
from torch import Tensor

from analyzers.heads import Heads
from analyzers.kernels.absorb import SAMPLED_QUERIES, Addition, Sums, absorb, sample_positions
from analyzers.kernels.ragged import PAGE


class History:
    """Queries are dropped once they are in the Gram matrices."""

    sums: Sums  # from the first rows on
    sampled: Tensor  # the window's sampled queries, [SAMPLED_QUERIES, layers, heads, dim]

    def __init__(self, heads: Heads, method: str) -> None:
        self.heads = heads
        self.method = method
        # What follows from the rows alone. A checkpoint keeps these and the `sums`.
        self.length = 0
        self.token_ids = np.zeros(0, np.int32)  # the token of each row
        self.untrusted = np.zeros(0, np.uint8)  # each row's mark; see `detectors/marks.py`
        self.pages: list[Tensor] = []  # of keys, each [PAGE, layers, key heads, dim]
        self.derived: dict[str, tuple[Tensor, ...]] = {}  # what `extend` was given, by name
        # What depends on where the sequence's windows end.
        self.step = 0  # the step at which the current window ends; 0 in a checkpoint
        self.window = range(0)  # the positions of the current window's rows
        self.positions: list[int] = []  # the positions of its sampled queries
        self.memory: dict[str, Tensor] = {}  # what signals carry from one window to the next
        self.output_text: str | None = None  # of the output's rows, if the replica has sent it
        self.tool_repeats: int | None = None  # known at step 1, if the prompt was a conversation
        self.floor = 0.5  # no rule fires on a passage with a lower score
        self.incomplete = False  # whether a plug-in has failed on it

    @property
    def prompt_length(self) -> int:
        """Right only at the end of a window, when `length` has caught up with `step`."""
        return self.length - self.step + 1

    def checkpoint(self) -> "History":
        """A copy, of which any number of prompts can take a copy in turn, and continue it."""
        other = copy(self)
        other.step, other.memory = 0, {}
        other.output_text, other.tool_repeats, other.incomplete = None, None, False
        vars(other).pop("sampled", None)
        return other

    def append(
        self,
        rows: Tensor,
        step: int,
        window_end: int,
        token_ids: np.ndarray | None = None,
        untrusted: np.ndarray | None = None,
    ) -> None:
        """Take the next rows, [n, layers, heads + key heads, dim], of the window at `step`."""
        absorb([self.reserve(rows, step, window_end, token_ids, untrusted)])

    def reserve(
        self,
        rows: Tensor,
        step: int,
        window_end: int,
        token_ids: np.ndarray | None = None,
        untrusted: np.ndarray | None = None,
    ) -> Addition:
        """The first half of `append`. The second is `absorb`, which serves many histories."""
        (layers, count, dim), queries = self.heads.row_shape, len(self.heads.heads)
        start, self.length = self.length, self.length + len(rows)
        if not self.step:
            self.sampled = rows.new_zeros((SAMPLED_QUERIES, layers, queries, dim))
            if start % PAGE:  # the history that began this page may go on writing to it
                self.pages = [*self.pages[:-1], self.pages[-1].clone()]
        if step != self.step:
            self.step, self.window = step, range(0 if step == 1 else start, window_end)
            self.positions = sample_positions(self.window.start, window_end)
        if token_ids is not None:
            self.token_ids = np.append(self.token_ids, token_ids)
        marks = np.zeros(len(rows), np.uint8) if untrusted is None else untrusted
        self.untrusted = np.append(self.untrusted, marks)
        keys, triangles = (layers, count - queries, dim), (layers, count, dim * (dim + 1) // 2)
        lacking = range(len(self.pages) * PAGE, self.length, PAGE)
        self.pages = self.pages + [rows.new_empty((PAGE, *keys)) for _ in lacking]
        if self.method != "gram":
            self.extend("queries", self.heads.split(rows)[0].clone())
        before = self.sums if start else None
        grams = rows.new_empty(triangles, dtype=torch.float64) if self.method == "gram" else None
        self.sums = Sums(rows.new_empty(keys, dtype=torch.float64), grams)
        targets = self.pages[start // PAGE :], self.sampled, before, self.sums
        return Addition(rows.contiguous(), start, self.window, *targets)

    def take_earlier_samples(self, start: int, rows: Tensor | None) -> None:
        """A prompt that was continued at `start` needs its sampled rows from before that too."""
        if bisect_left(self.positions, start) != (0 if rows is None else len(rows)):
            raise ValueError("a continued prompt lacks some of its sampled rows")
        if rows is not None:
            self.sampled[: len(rows)] = self.heads.split(rows)[0]

    def key_parts(self, start: int = 0) -> list[Tensor]:
        """Views that join to the keys from position `start` on."""
        firsts = range(start - start % PAGE, self.length, PAGE)
        return [self.pages[at // PAGE][max(0, start - at) : self.length - at] for at in firsts]

    def keys(self) -> Tensor:
        """A copy of all keys, [length, layers, key heads, dim]."""
        return torch.cat(self.key_parts())

    def extend(self, name: str, values: Tensor) -> None:
        self.derived = self.derived | {name: (*self.derived.get(name, ()), values)}

    def joined(self, name: str) -> Tensor:
        return torch.cat(self.derived[name])

    def arrays(self) -> list[Tensor | np.ndarray]:
        """All that takes much memory."""
        derived = (part for parts in self.derived.values() for part in parts)
        own = *vars(self).get("sums", ()), vars(self).get("sampled"), self.token_ids, self.untrusted
        return [each for each in (*self.pages, *derived, *own) if each is not None]

    def nbytes(self, length: int, dtype: torch.dtype) -> int:
        """About the memory that it takes once it has `length` rows, if it shares none."""
        (_, count, dim), queries = self.heads.row_shape, len(self.heads.heads)
        vectors = (length + -length % PAGE) * (count - queries) + SAMPLED_QUERIES * queries
        vectors += 0 if self.method == "gram" else length * queries
        sums = count - queries + (count * (dim + 1) / 2 if self.method == "gram" else 0)
        return int(prod(self.heads.row_shape[::2]) * (vectors * dtype.itemsize + sums * 8))
