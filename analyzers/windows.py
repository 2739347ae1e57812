"""What analyzers read: each sequence's history, and a batch of windows that have just ended."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from analyzers.heads import Heads, to_device
from analyzers.kernels.absorb import SAMPLED_QUERIES, HistoryBuffers, absorb, sample_positions
from analyzers.kernels.sampled import (
    MIN_COLLISIONS,
    SEED,
    TABLES,
    SampledAttention,
    attend_sampled_triton,
)
from analyzers.kernels.simhash import collisions, hyperplanes, simhash

KEY_BLOCK = 128  # a history's key buffer grows by this many rows, so that few windows reallocate it
Memo = dict[Hashable, Tensor]  # results computed from one shared piece, for other sequences to use


class History:
    """An analyzer's state for one sequence. Queries are dropped once in the Gram matrices."""

    buffers: HistoryBuffers  # allocated when the first rows arrive

    def __init__(self, heads: Heads, method: str) -> None:
        self.heads = heads
        self.method = method
        self.length = 0
        self.token_ids = np.zeros(0, np.int32)  # the token of each row
        self.untrusted = np.zeros(0, np.uint8)  # each row's mark: TRUSTED, DOCUMENT or OWN
        self.step = 0  # the step at which the current window ends
        self.window = range(0)  # the positions of the current window's rows
        self.positions: list[int] = []  # the positions of its sampled queries
        # "keys" is [length, layers, key heads, dim], and "queries" is there unless the method is
        # gram. Signals and detectors add what they carry from one window to the next.
        self.tensors: dict[str, Tensor] = {}
        self.memo: Memo | None = None  # of the rows last appended, if they are a shared piece

    @property
    def prompt_length(self) -> int:
        """Right only at the end of a window, when `length` has caught up with `step`."""
        return self.length - self.step + 1

    def append(
        self,
        rows: Tensor,
        step: int,
        window_end: int,
        token_ids: np.ndarray | None = None,
        untrusted: np.ndarray | None = None,
        memo: Memo | None = None,
    ) -> None:
        """Take the next rows, [n, layers, heads + key heads, dim], of the window at `step`."""
        if step != self.step:
            self.step, self.window = step, range(self.length, window_end)
            self.positions = sample_positions(self.length, window_end)
        if token_ids is not None:
            self.token_ids = np.append(self.token_ids, token_ids)
        marks = np.zeros(len(rows), np.uint8) if untrusted is None else untrusted
        self.untrusted = np.append(self.untrusted, marks)
        self._reserve(rows, _capacity(max(window_end, self.length + len(rows))))
        self.memo = memo
        self._absorb(rows)
        if self.method != "gram":
            self.extend("queries", self.heads.split(rows)[0])
        self.length += len(rows)
        self.tensors["keys"] = self.buffers.keys[: self.length]

    def _absorb(self, rows: Tensor) -> None:
        """A shared piece adds the same to every sequence's Gram matrices, so its memo has that."""
        if self.memo is None or (grams := self.buffers.grams) is None:
            return absorb(self.buffers, rows, self.length, self.window)
        fresh = None if "grams" in self.memo else torch.zeros_like(grams)
        absorb(self.buffers._replace(grams=fresh), rows, self.length, self.window)
        if fresh is not None:
            self.memo["grams"] = fresh
        grams.add_(self.memo["grams"])

    def _reserve(self, rows: Tensor, capacity: int) -> None:
        (layers, count, dim), queries = self.heads.row_shape, len(self.heads.heads)
        if not self.length:
            triangles = layers, count, dim * (dim + 1) // 2
            self.buffers = HistoryBuffers(
                rows.new_empty((capacity, layers, count - queries, dim)),
                rows.new_zeros((layers, count - queries, dim), dtype=torch.float64),
                rows.new_zeros((SAMPLED_QUERIES, layers, queries, dim)),
                rows.new_zeros(triangles, dtype=torch.float64) if self.method == "gram" else None,
            )
        elif capacity > len(self.buffers.keys):
            keys = rows.new_empty((capacity, *self.buffers.keys.shape[1:]))
            keys[: self.length] = self.tensors["keys"]
            self.buffers = self.buffers._replace(keys=keys)

    def extend(self, name: str, rows: Tensor) -> None:
        self.tensors[name] = torch.cat([self.tensors.get(name, rows[:0]), rows])

    def nbytes(self, length: int, dtype: torch.dtype) -> int:
        """The memory that this history takes once it has `length` rows."""
        (layers, count, dim), queries = self.heads.row_shape, len(self.heads.heads)
        vectors = _capacity(length) * (count - queries) + SAMPLED_QUERIES * queries
        vectors += 0 if self.method == "gram" else length * queries
        sums = count - queries + (count * (dim + 1) / 2 if self.method == "gram" else 0)
        return int(layers * dim * (vectors * dtype.itemsize + sums * 8))


def _capacity(length: int) -> int:
    return length + -length % KEY_BLOCK


@dataclass
class Windows:
    """The latest window of several sequences, padded to the longest. Signals share its results."""

    heads: Heads
    rank: int
    histories: list[History]

    @property
    def device(self) -> torch.device:
        return self.histories[0].tensors["keys"].device

    @cached_property
    def lengths(self) -> Tensor:
        return to_device([history.length for history in self.histories], self.device)

    @cached_property
    def queries(self) -> Tensor:
        """The sampled queries, [batch, layers, heads, n, dim]. A short window is padded."""
        return torch.stack([history.buffers.sampled for history in self.histories]).movedim(1, -2)

    @cached_property
    def distances(self) -> Tensor:
        """How far back each key is from each sampled query, [batch, n, length]; later is < 0."""
        n = SAMPLED_QUERIES
        padded = [(history.positions + [0] * n)[:n] for history in self.histories]
        keys = torch.arange(max(history.length for history in self.histories), device=self.device)
        return to_device(padded, self.device)[:, :, None] - keys

    @cached_property
    def centres(self) -> Tensor:
        """The mean key, [batch, layers, key heads, dim]."""
        sums = torch.stack([history.buffers.key_sums for history in self.histories])
        return (sums / self.lengths[:, None, None, None]).float()

    @cached_property
    def sampled_attention(self) -> SampledAttention:
        on_gpu = self.device.type == "cuda"
        return self.attend_sampled_triton() if on_gpu else self.attend_sampled_torch()

    def attend_sampled_triton(self) -> SampledAttention:
        keys = [history.buffers.keys for history in self.histories]
        return attend_sampled_triton(self.heads, self.queries, self.distances, keys, self.centres)

    def attend_sampled_torch(self) -> SampledAttention:
        planes = hyperplanes(TABLES, self.heads.dim, SEED, self.device)
        each = [history.tensors["keys"] for history in self.histories]
        padded_keys = pad_sequence(each, batch_first=True).movedim(1, -2).contiguous()

        def retrieve(queries: Tensor, keys: Tensor) -> Tensor:
            # Keys bunch on one side of the queries, and would all hash alike if not centred.
            centred = keys - self.centres[..., None, :]
            codes = simhash(queries.float(), planes), simhash(centred, planes)
            return collisions(*codes) >= MIN_COLLISIONS

        visible = (self.distances >= 0)[:, None, None]
        found = (self.heads.pair(retrieve, self.queries, padded_keys) & visible).float()
        logits = self.heads.logits(self.queries, padded_keys, self.distances)
        mass = (self.heads.attention(logits) * found).sum(-1)
        return SampledAttention(found.sum(-1), mass, logits[:, self.heads.shallowest].mean(1))

    @cached_property
    def _query_weights(self) -> Tensor:
        counts = [len(history.positions) for history in self.histories]
        rows = [[1 / count] * count + [0.0] * (SAMPLED_QUERIES - count) for count in counts]
        return to_device(rows, self.device)

    def mean_over_queries(self, values: Tensor) -> Tensor:
        """Average [batch, ..., n] over each window's own sampled queries."""
        return torch.einsum("b...n,bn->b...", values, self._query_weights)

    def recall(self, name: str, initial: Tensor) -> Tensor:
        """What each sequence's previous window remembered under `name`, stacked."""
        return torch.stack([history.tensors.get(name, initial) for history in self.histories])

    def remember(self, name: str, values: Tensor) -> None:
        for history, value in zip(self.histories, values, strict=True):
            history.tensors[name] = value
