"""Attention for the sequences that have one query, read straight from the paged cache."""

from typing import Any

import numba
import numpy as np
from torch import Tensor

from analyzers.kernels.cpu import CARRIERS, compiled, parallel, use_torch_threads, widen


def decode(
    query: Tensor, cache: Tensor, tables: Tensor, firsts: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    """Each query attends to its positions `first` to `length`. [sequences, heads, d] in float32.

    `cache` is [blocks, key heads, block size, K and V], and `tables` has each sequence's blocks.
    """
    grouped = (query.float() * scale).view(len(query), cache.shape[1], -1, query.shape[-1])
    output, stored = grouped.new_zeros(grouped.shape), cache.view(CARRIERS[cache.dtype])
    use_torch_threads()
    _decode(*(each.numpy() for each in (output, grouped, stored, tables, firsts, lengths)))
    return output.flatten(1, 2)


@parallel
def _decode(output: Any, q: Any, cache: Any, tables: Any, firsts: Any, lengths: Any) -> None:
    for job in numba.prange(len(q) * q.shape[1]):
        i, head = job % len(q), job // len(q)  # so that threads share the long sequences
        _attend_group(output[i, head], q[i, head], cache, head, tables[i], firsts[i], lengths[i])


@compiled
def _attend_group(
    output: Any, q: Any, cache: Any, head: int, table: Any, first: int, end: int
) -> None:
    """Attention for one sequence's query heads that share the key head `head`."""
    size, dim = cache.shape[2], q.shape[1]
    weights, row = np.empty((len(q), end - first), np.float32), np.empty(dim, np.float32)
    for at in range(first, end):
        _widen_row(row, cache[table[at // size], head, at % size, :dim])
        for g in range(len(q)):
            logit = np.float32(0)
            for j in range(dim):
                logit += q[g, j] * row[j]
            weights[g, at - first] = logit
    for own in weights:
        own[:] = np.exp(own - own.max())
        own /= own.sum()
    for at in range(first, end):
        _widen_row(row, cache[table[at // size], head, at % size, dim:])
        for g in range(len(q)):
            weight = weights[g, at - first]
            for j in range(dim):
                output[g, j] += weight * row[j]


@compiled
def _widen_row(row: Any, stored: Any) -> None:
    for j in range(len(row)):
        row[j] = widen(stored[j])
