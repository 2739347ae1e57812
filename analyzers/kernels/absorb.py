"""Adds new rows to their sequences' histories. On a GPU that is one launch for all of them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from analyzers.heads import to_device
from analyzers.kernels.gram import gram_matrix
from analyzers.kernels.ragged import PAGE, block_for, tensor_at

SAMPLED_QUERIES = 8  # of each window, for which attention is computed
TILE, ROWS = 64, 16  # a program adds to a TILE × TILE part of a Gram matrix, ROWS rows at a time
LINE = 11  # the numbers that describe one addition to the kernel


class Sums(NamedTuple):
    """Over all rows of a history, in float64. They are written once, so histories share them."""

    keys: Tensor  # [layers, key heads, dim]
    grams: Tensor | None  # upper triangles, [layers, heads + key heads, dim·(dim + 1) / 2]


class Addition(NamedTuple):
    """The next rows of one sequence, and where they go."""

    rows: Tensor  # contiguous, [n, layers, heads + key heads, dim]
    start: int  # the position of the first
    window: range
    pages: list[Tensor]  # for the keys, from that of `start` on: [PAGE, layers, key heads, dim]
    sampled: Tensor  # the window's sampled queries, [SAMPLED_QUERIES, layers, heads, dim]
    before: Sums | None  # None for the first rows
    after: Sums


def sample_positions(start: int, end: int) -> list[int]:
    """Evenly spaced rows of the window [start, end), always with its last; all of a short one."""
    count = min(SAMPLED_QUERIES, end - start)
    return [start + (end - start) * (i + 1) // count - 1 for i in range(count)]


def absorb(additions: Sequence[Addition]) -> None:
    """Each is of another sequence."""
    if additions and additions[0].rows.is_cuda:
        return absorb_triton(additions)
    for addition in additions:
        absorb_torch(addition)


def absorb_torch(addition: Addition) -> None:
    rows, start, window, pages, sampled, before, after = addition
    queries, keys = rows.tensor_split([sampled.shape[2]], 2)
    offset = start % PAGE
    parts = keys.tensor_split([*range(PAGE - offset, len(keys), PAGE)])
    for page, part in zip(pages, parts, strict=True):
        page[offset : offset + len(part)], offset = part, 0
    after.keys.copy_(keys.sum(0, dtype=torch.float64) + (before.keys if before else 0))
    for i, position in enumerate(sample_positions(window.start, window.stop)):
        if start <= position < start + len(rows):
            sampled[i] = queries[position - start]
    if after.grams is not None:
        upper, _ = _triangle(rows.shape[-1], rows.device)
        after.grams.copy_(gram_matrix(rows.movedim(0, -2)).flatten(-2)[..., upper])
        if before and before.grams is not None:
            after.grams.add_(before.grams)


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


def absorb_triton(additions: Sequence[Addition]) -> None:
    """One table has a line for each addition, and then the addresses of all their pages."""
    rows, *_, sampled, _, after = additions[0]
    _, layers, heads, dim = rows.shape
    tile, lines, pages = min(TILE, block_for(dim)), [], list[int]()
    across = 0 if after.grams is None else triton.cdiv(dim, tile)
    for each in sorted(additions, key=lambda each: -len(each.rows)):  # the longest starts first
        tensors = each.rows, each.sampled, *(each.before or (None, None)), *each.after
        lines += [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        lines += [len(each.rows), each.start, each.window.start, len(each.window)]
        lines.append(LINE * len(additions) + len(pages) - each.start // PAGE)
        pages += [page.data_ptr() for page in each.pages]
    _absorb[layers * heads, 1 + across * (across + 1) // 2, len(additions)](
        *(to_device(lines + pages, rows.device), sampled, math.gcd(16, rows[0].nbytes)),
        *(layers, heads, sampled.shape[2], dim, block_for(dim), tile, ROWS, SAMPLED_QUERIES),
        *(PAGE, LINE),
    )


@triton.jit
def _absorb(
    table: tl.tensor, like: tl.tensor, ALIGNMENT: tl.constexpr,
    LAYERS: tl.constexpr, HEADS: tl.constexpr, QUERIES: tl.constexpr, D: tl.constexpr,
    BLOCK_D: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, SAMPLED: tl.constexpr,
    PAGE: tl.constexpr, LINE: tl.constexpr,
) -> None:  # fmt: skip
    """A head has a program for each tile of its triangle, and one that copies its rows."""
    vector, tile = tl.program_id(0).to(tl.int64), tl.program_id(1) - 1
    layer, head, dims = vector // HEADS, vector % HEADS, tl.arange(0, BLOCK_D)[None, :]
    STRIDE: tl.constexpr = LAYERS * HEADS * D
    line = table + tl.program_id(2) * LINE
    rows = tl.load(line).to(tl.pointer_type(like.dtype.element_ty))
    rows = tl.multiple_of(rows, ALIGNMENT) + vector * D
    n, start = tl.load(line + 6).to(tl.int32), tl.load(line + 7)
    if tile >= 0:
        triangle = vector * (D * (D + 1) // 2)
        before, after = tensor_at(line, 3, tl.float64), tensor_at(line, 5, tl.float64)
        _add_tile(rows, before + triangle, after + triangle, start, n, tile, STRIDE, D, TILE, ROWS)
    elif head < QUERIES:
        first, span = tl.load(line + 8), tl.load(line + 9)
        i, count = tl.arange(0, SAMPLED).to(tl.int64)[:, None], tl.minimum(span, SAMPLED)
        at = first + span * (i + 1) // count - 1 - start
        here = (i < count) & (at >= 0) & (at < n) & (dims < D)
        query = tl.load(rows + at * STRIDE + dims, mask=here)
        sampled = tensor_at(line, 1, like.dtype.element_ty)
        tl.store(sampled + ((i * LAYERS + layer) * QUERIES + head) * D + dims, query, mask=here)
    else:
        own = (layer * (HEADS - QUERIES) + head - QUERIES) * D + dims
        pages, total = table + tl.load(line + 10), tl.zeros((ROWS, BLOCK_D), tl.float64)
        for done in range(-(start % ROWS).to(tl.int32), n, ROWS):  # no ROWS lie in two pages
            row = (done + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            inside = (row >= 0) & (row < n) & (dims < D)
            key = tl.load(rows + row * STRIDE + dims, mask=inside, other=0)
            page = tensor_at(pages, (start + done) // PAGE, like.dtype.element_ty)
            place = (start + row) % PAGE * (LAYERS * (HEADS - QUERIES) * D)
            tl.store(page + place + own, key, inside)
            total += key.to(tl.float32).to(tl.float64)
        sums = tl.load(tensor_at(line, 2, tl.float64) + own, (dims < D) & (start > 0), other=0)
        sums += tl.sum(total, 0, keep_dims=True)
        tl.store(tensor_at(line, 4, tl.float64) + own, sums, dims < D)


@triton.jit
def _add_tile(
    rows: tl.tensor, before: tl.tensor, after: tl.tensor, start: int, n: int, tile: int,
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
    places, inside = row_start(i, D) + j, (i <= j) & (j < D)
    total += tl.load(before + places, inside & (start > 0), other=0)
    tl.store(after + places, total, inside)


@triton.jit
def row_start(i: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Where in a triangle the first number of row `i` would be."""
    return i * D - i * (i + 1) // 2


@triton.jit
def _widen(x: tl.tensor) -> tl.tensor:
    """Triton fails on a float64 product that it traces to a narrower load. The sum hides it."""
    return tl.sum(x.to(tl.float32)[:, :, None], 2).to(tl.float64)
