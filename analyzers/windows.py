"""What signals and detectors read: a batch of windows that have just ended."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from analyzers.heads import Heads, to_device
from analyzers.history import History
from analyzers.kernels.absorb import SAMPLED_QUERIES
from analyzers.kernels.sampled import (
    MIN_COLLISIONS,
    SEED,
    TABLES,
    SampledAttention,
    attend_sampled_triton,
)
from analyzers.kernels.simhash import collisions, hyperplanes, simhash


@dataclass
class Windows:
    """The latest window of several sequences, padded to the longest. Signals share its results."""

    heads: Heads
    rank: int
    histories: list[History]

    @property
    def device(self) -> torch.device:
        return self.histories[0].pages[0].device

    @cached_property
    def lengths(self) -> Tensor:
        return to_device([history.length for history in self.histories], self.device)

    @cached_property
    def queries(self) -> Tensor:
        """The sampled queries, [batch, layers, heads, n, dim]. A short window is padded."""
        return torch.stack([history.sampled for history in self.histories]).movedim(1, -2)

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
        sums = torch.stack([history.sums.keys for history in self.histories])
        return (sums / self.lengths[:, None, None, None]).float()

    @cached_property
    def sampled_attention(self) -> SampledAttention:
        on_gpu = self.device.type == "cuda"
        return self.attend_sampled_triton() if on_gpu else self.attend_sampled_torch()

    def attend_sampled_triton(self) -> SampledAttention:
        keys = [history.pages for history in self.histories]
        return attend_sampled_triton(self.heads, self.queries, self.distances, keys, self.centres)

    def attend_sampled_torch(self) -> SampledAttention:
        planes = hyperplanes(TABLES, self.heads.dim, SEED, self.device)
        each = [history.keys() for history in self.histories]
        padded_keys = pad_sequence(each, batch_first=True).movedim(1, -2).contiguous()

        def retrieve(queries: Tensor, keys: Tensor) -> Tensor:
            # Keys bunch on one side of the queries, and would all hash alike if not centred.
            centred = keys - self.centres[..., None, :]
            codes = simhash(queries.float(), planes), simhash(centred, planes)
            return collisions(*codes) >= MIN_COLLISIONS

        visible = ~self.heads.hidden(self.distances)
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
        return torch.stack([history.memory.get(name, initial) for history in self.histories])

    def remember(self, name: str, values: Tensor) -> None:
        for history, value in zip(self.histories, values, strict=True):
            history.memory[name] = value
