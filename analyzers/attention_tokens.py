"""The keys that each query looks at most: SGLang's scores, and the true attention on the same."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from analyzers.heads import Heads, to_device
from analyzers.signals.fingerprint import fingerprints

MAX_LOGITS = 2**24  # computed at once, unless one query has more; scratch is a few float32 copies


class Bias(NamedTuple):
    """Added to one key's logit in every head of a layer. A later one takes an earlier's place."""

    layer: int
    position: int
    value: float
    start: int = 0  # the position of the first query that it applies to


class TopKeys(NamedTuple):
    """[layers, queries, k], largest first. Past the last candidate, the logit is -inf."""

    positions: Tensor
    logits: Tensor  # scale·q·k, averaged over heads
    scores: Tensor  # their softmax over the k alone
    probs: Tensor  # the mean over heads of the model's own attention
    normaliser: Tensor  # [layers, queries]: the log-sum-exp of all candidates' logits
    fingerprint: Tensor  # [layers, queries, 20]


def top_tokens(
    heads: Heads,
    queries: Tensor,
    rows: Sequence[int],
    keys: Tensor,
    k: int,
    averaged: Sequence[int],
    window: int = 0,
    biases: Sequence[Bias] = (),
) -> TopKeys:
    """An exact search, for the `queries` [n, layers, heads, dim] that stand at `rows`.

    `keys` is [length, layers, key heads, dim], and `averaged` lists the heads to average over. If
    `window` is not 0, only the last `window` keys up to a query are candidates.
    """
    device, keys = keys.device, keys.movedim(0, -2)[None]
    chosen = to_device([heads.heads.index(head) for head in averaged], device)
    size = max(1, MAX_LOGITS // (queries[0, ..., 0].numel() * keys.shape[3]))
    parts = []
    for first in range(0, len(rows), size):
        here = rows[first : first + size]
        distances = to_device(here, device)[:, None] - torch.arange(keys.shape[3], device=device)
        products = heads.products(queries[first : first + size].movedim(0, -2)[None], keys)
        outside = heads.hidden(distances[None])[0, :, 0] | (distances >= (window or keys.shape[3]))
        mean = products[0, :, chosen].mean(1).masked_fill_(outside, -torch.inf)
        top = mean.topk(min(k, keys.shape[3]))
        logits = heads.shape_logits(products, distances[None])
        if biases:
            logits += _dense_biases(biases, heads.layers, here, keys.shape[3]).to(device)[:, None]
        probs = heads.attention(logits)[0, :, chosen].mean(1).gather(-1, top.indices)
        back = (distances + 1).expand_as(mean).gather(-1, top.indices)
        found = top.indices, top.values, top.values.softmax(-1), probs, mean.logsumexp(-1)
        parts.append(TopKeys(*found, fingerprints(top.values, back, k)))
    return TopKeys(*(torch.cat(each, 1) for each in zip(*parts, strict=True)))


def _dense_biases(
    biases: Sequence[Bias], layers: tuple[int, ...], rows: Sequence[int], length: int
) -> Tensor:
    """The biases as one tensor to add to the logits, [layers, rows, length]."""
    dense = torch.zeros(len(layers), length, len(rows))
    reached = (bias for bias in biases if bias.layer in layers and bias.position < length)
    for start, together in groupby(reached, lambda bias: bias.start):
        numbers, positions, values, _ = zip(*together, strict=True)
        places = torch.tensor([layers.index(n) for n in numbers]), torch.tensor(positions)
        holds = torch.tensor(rows) >= start
        dense[places] = torch.where(holds, torch.tensor(values)[:, None], dense[places])
    return dense.mT
