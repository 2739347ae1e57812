"""The watched attention heads, and how they turn queries and keys into attention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from analyzers.rotary import Rotary

KEY_CHUNK = 4096  # keys handled at once, which bounds the scratch memory of a long sequence
UNBOUNDED = 2**62


def to_device(values: object, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.tensor(values, device=...)` without its wait for the GPU."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


@lru_cache(256)
def constant(values: tuple, device: torch.device) -> Tensor:
    """`values` as a tensor, which is cached so as to be copied once. Do not write to it."""
    return torch.tensor(values).to(device)


@dataclass(frozen=True)
class Heads:
    """The same query heads in each watched layer. A row is [layers, heads + key heads, dim]."""

    layers: tuple[int, ...]
    heads: tuple[int, ...]
    key_head_of: tuple[int, ...]  # the key head that each of `heads` reads
    dim: int
    scales: tuple[float, ...]  # the softmax scale of each layer
    soft_caps: tuple[float, ...] | None = None  # of each layer; 0 where the layer has none
    alibi_slopes: tuple[tuple[float, ...], ...] | None = None  # [layers][heads]
    sinks: tuple[tuple[float, ...], ...] | None = None  # [layers][heads]
    sliding_windows: tuple[int, ...] | None = None  # the keys that a query sees; 0 for all
    rotary: Rotary | None = None  # already applied to the rows

    @cached_property
    def key_heads(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.key_head_of)))

    @cached_property
    def key_index(self) -> list[int]:
        """For each query head, the place of its key head in `key_heads`."""
        return [self.key_heads.index(key_head) for key_head in self.key_head_of]

    @property
    def shallowest(self) -> int:
        """The index in `layers` of the watched layer that is nearest to the input."""
        return self.layers.index(min(self.layers))

    @property
    def row_shape(self) -> tuple[int, int, int]:
        return len(self.layers), len(self.heads) + len(self.key_heads), self.dim

    def split(self, rows: Tensor, dim: int = -2) -> tuple[Tensor, Tensor]:
        """The query part and the key part of a tensor whose axis `dim` runs over both."""
        queries, keys = rows.split([len(self.heads), len(self.key_heads)], dim)
        return queries, keys

    def pair(
        self, compare: Callable[[Tensor, Tensor], Tensor], queries: Tensor, keys: Tensor
    ) -> Tensor:
        """Compare each query with its key head's keys, without a copy of them for each head.

        Takes [batch, layers, heads, n, dim] and [batch, layers, key heads, length, dim], and
        returns [batch, layers, heads, n, length]. `compare` maps [..., m, dim] and
        [..., length, dim] to [..., m, length].
        """
        grouped_order, head_order = (to_device(order, keys.device) for order in self._grouping)
        grouped = queries[:, :, grouped_order].flatten(2, 3)
        grouped = grouped.unflatten(2, (len(self.key_heads), -1))
        result = torch.cat([compare(grouped, part) for part in keys.split(KEY_CHUNK, -2)], -1)
        return result.flatten(2, 3).unflatten(2, (-1, queries.shape[3]))[:, :, head_order]

    @cached_property
    def _grouping(self) -> tuple[list[int], list[int]]:
        """An order of the heads by key head, padded to equal groups by repeats, and its inverse."""
        groups: list[list[int]] = [[] for _ in self.key_heads]
        for head, key in enumerate(self.key_index):
            groups[key].append(head)
        size = max(map(len, groups))
        order = [head for group in groups for head in group + group[:1] * (size - len(group))]
        return order, [order.index(head) for head in range(len(self.heads))]

    def logits(self, queries: Tensor, keys: Tensor, distances: Tensor) -> Tensor:
        """What the model's softmax sees, in float32: [batch, layers, heads, n, length].

        `distances` is a query's position less a key's, [batch, n, length].
        """
        return self.shape_logits(self.products(queries, keys), distances)

    def products(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Scale·q·k in float32, before `shape_logits` turns it into the model's logits."""
        products = self.pair(lambda q, k: q.float() @ k.float().mT, queries, keys)
        return products.mul_(to_device(self.scales, keys.device)[:, None, None, None])

    def reach(self, device: torch.device) -> Tensor:
        """For each layer, how many keys a query sees at most, with its own."""
        windows = self.sliding_windows or (0,) * len(self.layers)
        return constant(tuple(window or UNBOUNDED for window in windows), device)

    def hidden(self, distances: Tensor) -> Tensor:
        """The keys that a query does not see: [batch, layers or 1, 1, n, length]."""
        distances = distances[:, None, None]
        if not self.sliding_windows:
            return distances < 0
        return (distances < 0) | (distances >= self.reach(distances.device)[:, None, None, None])

    def shape_logits(self, logits: Tensor, distances: Tensor) -> Tensor:
        """Apply the soft cap, ALiBi and the mask to `products`. It may overwrite them."""
        device = logits.device
        if self.soft_caps:
            caps = to_device(self.soft_caps, device)[:, None, None, None]
            logits = torch.where(caps > 0, caps * torch.tanh(logits / caps), logits)
        if self.alibi_slopes:
            slopes = to_device(self.alibi_slopes, device)[:, :, None, None]
            logits -= slopes * distances[:, None, None]
        return logits.masked_fill_(self.hidden(distances), -torch.inf)

    def attention(self, logits: Tensor) -> Tensor:
        """The softmax of `logits`, less the share that a head's sink takes."""
        attention = logits.softmax(-1)
        if self.sinks:
            sinks = to_device(self.sinks, logits.device)[:, :, None, None]
            attention *= torch.sigmoid(logits.logsumexp(-1, keepdim=True) - sinks)
        return attention
