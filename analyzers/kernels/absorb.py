"""Adds a sequence's new rows to its history's buffers. On a GPU that is one launch."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from analyzers.kernels.gram import gram_matrix
from analyzers.kernels.ragged import block_for

SAMPLED_QUERIES = 8  # of each window, for which attention is computed
TILE, ROWS = 64, 16  # a program adds to a TILE × TILE part of a Gram matrix, ROWS rows at a time


class HistoryBuffers(NamedTuple):
    keys: Tensor  # [capacity, layers, key heads, dim]
    key_sums: Tensor  # float64 [layers, key heads, dim]
    sampled: Tensor  # the window's sampled queries, [SAMPLED_QUERIES, layers, heads, dim]
    grams: Tensor | None  # float64 upper triangles, [layers, heads + key heads, dim·(dim + 1) / 2]


def sample_positions(start: int, end: int) -> list[int]:
    """Evenly spaced rows of the window [start, end), always with its last; all of a short one."""
    count = min(SAMPLED_QUERIES, end - start)
    return [start + (end - start) * (i + 1) // count - 1 for i in range(count)]


def absorb(buffers: HistoryBuffers, rows: Tensor, start: int, window: range) -> None:
    """`rows`, [n, layers, heads + key heads, dim], begin at position `start` in `window`."""
    (absorb_triton if rows.is_cuda else absorb_torch)(buffers, rows, start, window)


def absorb_torch(buffers: HistoryBuffers, rows: Tensor, start: int, window: range) -> None:
    queries, keys = rows.tensor_split([buffers.sampled.shape[2]], 2)
    buffers.keys[start : start + len(rows)] = keys
    buffers.key_sums.add_(keys.sum(0, dtype=torch.float64))
    for i, position in enumerate(sample_positions(window.start, window.stop)):
        if start <= position < start + len(rows):
            buffers.sampled[i] = queries[position - start]
    if buffers.grams is not None:
        upper, _ = _triangle(rows.shape[-1], rows.device)
        buffers.grams.add_(gram_matrix(rows.movedim(0, -2)).flatten(-2)[..., upper])


def unpack(triangles: Tensor, dim: int) -> Tensor:
    """The whole symmetric matrices, [..., dim, dim], from their packed upper triangles."""
    return triangles[..., _triangle(dim, triangles.device)[1]]


@lru_cache(16)
def _triangle(dim: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where a triangle's numbers are in the flat matrix, and the matrix's in the triangle."""
    rows, columns = torch.triu_indices(dim, dim)
    places = torch.empty(dim, dim, dtype=torch.int64)
    places[rows, columns] = places[columns, rows] = torch.arange(len(rows))
    return (rows * dim + columns).to(device), places.to(device)


def absorb_triton(buffers: HistoryBuffers, rows: Tensor, start: int, window: range) -> None:
    n, layers, heads, dim = rows.shape
    tile, queries = min(TILE, block_for(dim)), buffers.sampled.shape[2]
    across = 0 if buffers.grams is None else triton.cdiv(dim, tile)
    # Without Gram matrices, any float64 tensor stands in: None would compile a second kernel.
    grams = buffers.grams if across else buffers.key_sums
    _absorb[layers * heads, 1 + across * (across + 1) // 2](
        *(rows.contiguous(), *buffers[:3], grams, n, start, window.start, len(window)),
        *(layers, heads, queries, dim, block_for(dim), tile, ROWS, SAMPLED_QUERIES),
    )


@triton.jit(do_not_specialize=["n", "start", "first", "span"])
def _absorb(
    rows: tl.tensor, keys: tl.tensor, key_sums: tl.tensor, sampled: tl.tensor, grams: tl.tensor,
    n: int, start: int, first: int, span: int,
    LAYERS: tl.constexpr, HEADS: tl.constexpr, QUERIES: tl.constexpr, D: tl.constexpr,
    BLOCK_D: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, SAMPLED: tl.constexpr,
) -> None:  # fmt: skip
    """A head has a program for each tile of its triangle, and one that copies its rows."""
    vector, tile = tl.program_id(0).to(tl.int64), tl.program_id(1) - 1
    layer, head, dims = vector // HEADS, vector % HEADS, tl.arange(0, BLOCK_D)[None, :]
    STRIDE: tl.constexpr = LAYERS * HEADS * D
    rows += vector * D
    if tile >= 0:
        _add_tile(rows, grams + vector * (D * (D + 1) // 2), n, tile, STRIDE, D, TILE, ROWS)
    elif head < QUERIES:
        i, count = tl.arange(0, SAMPLED).to(tl.int64)[:, None], tl.minimum(span, SAMPLED)
        at = first + span * (i + 1) // count - 1 - start
        here = (i < count) & (at >= 0) & (at < n) & (dims < D)
        query = tl.load(rows + at * STRIDE + dims, mask=here)
        tl.store(sampled + ((i * LAYERS + layer) * QUERIES + head) * D + dims, query, mask=here)
    else:
        own = (layer * (HEADS - QUERIES) + head - QUERIES) * D + dims
        total = tl.zeros((ROWS, BLOCK_D), tl.float64)
        for done in range(0, n, ROWS):
            row = (done + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            inside = (row < n) & (dims < D)
            key = tl.load(rows + row * STRIDE + dims, mask=inside, other=0)
            tl.store(keys + (start + row) * (LAYERS * (HEADS - QUERIES) * D) + own, key, inside)
            total += key.to(tl.float32).to(tl.float64)
        tl.atomic_add(key_sums + own, tl.sum(total, 0, keep_dims=True), dims < D, sem="relaxed")


@triton.jit
def _add_tile(
    rows: tl.tensor, triangle: tl.tensor, n: int, tile: int,
    STRIDE: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    across = ((tl.sqrt(8.0 * tile + 2) - 1) / 2).to(tl.int32)
    i = ((tile - across * (across + 1) // 2) * TILE + tl.arange(0, TILE))[:, None]
    j = (across * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float64)
    for done in range(0, n, ROWS):
        at = (done + tl.arange(0, ROWS)).to(tl.int64)
        left = tl.load(rows + at[None, :] * STRIDE + i, (at[None, :] < n) & (i < D), other=0)
        right = tl.load(rows + at[:, None] * STRIDE + j, (at[:, None] < n) & (j < D), other=0)
        total = tl.dot(_widen(left), _widen(right), total, out_dtype=tl.float64)
    places, inside = triangle + row_start(i, D) + j, (i <= j) & (j < D)
    tl.store(places, tl.load(places, inside) + total, inside)


@triton.jit
def row_start(i: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Where in a triangle the first number of row `i` would be."""
    return i * D - i * (i + 1) // 2


@triton.jit
def _widen(x: tl.tensor) -> tl.tensor:
    """Triton fails on a float64 product that it traces to a narrower load. The sum hides it."""
    return tl.sum(x.to(tl.float32)[:, :, None], 2).to(tl.float64)
