"""From kept Gram matrices to Cᵀ(QᵀQ)C, where CCᵀ = KᵀK. Its eigenvalues are the σ² of QKᵀ.

The kernels see a matrix as two by two tiles, and skip those that are zero or a mirror image.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from analyzers.decompose import JITTER, gram_factor
from analyzers.heads import Heads, constant
from analyzers.kernels.absorb import row_start, unpack
from analyzers.kernels.eigenvalues import MAX_SIZE
from analyzers.kernels.ragged import addresses, block_for, tensor_at


def congruent(heads: Heads, grams: Sequence[Tensor]) -> Tensor:
    """Each sequence's `Kept.grams` gives [batch, layers, heads, dim, dim]."""
    fused = grams[0].is_cuda and heads.dim <= MAX_SIZE
    return (congruent_triton if fused else congruent_torch)(heads, grams)


def congruent_torch(heads: Heads, grams: Sequence[Tensor]) -> Tensor:
    query_grams, key_grams = heads.split(unpack(torch.stack([*grams]), heads.dim), 2)
    factors = gram_factor(key_grams)[:, :, heads.key_index]
    return factors.mT @ query_grams @ factors


def congruent_triton(heads: Heads, grams: Sequence[Tensor]) -> Tensor:
    table, (layers, count, dim) = addresses(grams), heads.row_shape
    queries, half = len(heads.heads), block_for(triton.cdiv(dim, 2))
    shape = queries, count - queries, dim, half
    factors = grams[0].new_empty((len(grams), layers, count - queries, 2 * half, 2 * half))
    _factor[count - queries, layers, len(grams)](table, factors, JITTER * dim, *shape)
    products = grams[0].new_empty((len(grams), layers, queries, dim, dim))
    key_index = constant(tuple(heads.key_index), table.device)
    _multiply[queries, layers, len(grams)](
        table, factors, key_index, products, *shape, num_stages=1
    )
    return products


@triton.jit
def _upper(triangle: tl.tensor, i: tl.tensor, j: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.load(triangle + row_start(i, D) + j, mask=(i <= j) & (j < D), other=0)


@triton.jit
def _jittered(
    triangle: tl.tensor, index: tl.tensor, jitter: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    tile = _upper(triangle, index[:, None], index[None, :], D)
    return tl.where(index[:, None] == index[None, :], tile + tile * jitter, tile)


@triton.jit
def _factor(
    table: tl.tensor, factors: tl.tensor, JITTER: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """Cholesky as in `gram_factor`, row by row of R = Cᵀ. Its tile of zeros is left unwritten."""
    key, layer, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    triangle = tensor_at(table, sequence, tl.float64)
    triangle += (layer * (QUERIES + KEYS) + QUERIES + key) * (D * (D + 1) // 2)
    r = factors + ((sequence * tl.num_programs(1) + layer) * KEYS + key) * (4 * HALF * HALF)
    jitter, failed = tl.full((), JITTER, tl.float64), True
    while failed & (jitter < 2):
        failed = _try_factor(triangle, r, jitter, D, HALF)
        jitter *= 2


@triton.jit(noinline=True)  # or what is the same in each try would be held in registers
def _try_factor(
    triangle: tl.tensor, r: tl.tensor, jitter: tl.tensor, D: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    index, failed = tl.arange(0, HALF), False
    i, j = index[:, None], index[None, :]
    first, side = _jittered(triangle, index, jitter, D), _upper(triangle, i, HALF + j, D)
    for k in range(HALF):
        row, scale, negative = _pivot_row(first, index, k)
        rest = tl.sum(side * (i == k).to(tl.float64), 0) * scale
        tl.store(r + k * 2 * HALF + index, row)
        tl.store(r + k * 2 * HALF + HALF + index, rest)
        first -= row[:, None] * row[None, :]
        side -= row[:, None] * rest[None, :]
        failed |= negative
    tl.debug_barrier()
    last = _jittered(triangle, HALF + index, jitter, D)
    for k in range(HALF):
        rest = tl.load(r + k * 2 * HALF + HALF + j)
        last -= tl.load(r + k * 2 * HALF + HALF + i) * rest
    for k in range(HALF):
        row, _, negative = _pivot_row(last, index, k)
        tl.store(r + (HALF + k) * 2 * HALF + HALF + index, row)
        last -= row[:, None] * row[None, :]
        failed |= negative
    return failed


@triton.jit
def _pivot_row(tile: tl.tensor, index: tl.tensor, k: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Row k over the root of its pivot, that factor, and whether the pivot is negative."""
    row = tl.sum(tile * (index[:, None] == k).to(tl.float64), 0)
    pivot = tl.sum(tl.where(index == k, row, 0), 0)
    scale = tl.where(pivot > 0, 1 / tl.sqrt(tl.where(pivot > 0, pivot, 1)), 0)
    return tl.where(index >= k, row * scale, 0), scale, pivot < 0


@triton.jit
def _multiply(
    table: tl.tensor, factors: tl.tensor, key_index: tl.tensor, products: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """RA and then RARᵀ in its place, by upper tiles: nine products of tiles, not sixteen."""
    head, layer, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    a = tensor_at(table, sequence, tl.float64)
    a += (layer * (QUERIES + KEYS) + head) * (D * (D + 1) // 2)
    place = sequence * tl.num_programs(1) + layer
    r = factors + (place * KEYS + tl.load(key_index + head)) * (4 * HALF * HALF)
    out, index = products + (place * QUERIES + head) * D * D, tl.arange(0, HALF)
    for tile in range(3):
        i, j = (tile // 2 * HALF + index)[:, None], ((tile + 1) // 2 * HALF + index)[None, :]
        total = tl.zeros((HALF, HALF), tl.float64)
        for first in range(tile // 2 * HALF, 2 * HALF, 16):
            k = first + tl.arange(0, 16)
            above, below = _upper(a, k[:, None], j, D), _upper(a, j, k[:, None], D)
            right = tl.where(k[:, None] <= j, above, below)
            total = tl.dot(
                tl.load(r + i * 2 * HALF + k[None, :]), right, total, out_dtype=tl.float64
            )
        tl.store(out + i * D + j, total, mask=(i < D) & (j < D))
    for tile in range(3):
        tl.debug_barrier()
        i, j = (tile // 2 * HALF + index)[:, None], ((tile + 1) // 2 * HALF + index)[None, :]
        total = tl.zeros((HALF, HALF), tl.float64)
        for first in range((tile + 1) // 2 * HALF, 2 * HALF, 16):
            k = first + tl.arange(0, 16)
            left = tl.load(out + i * D + k[None, :], mask=(i < D) & (k[None, :] < D), other=0)
            total = tl.dot(
                left, tl.load(r + j * 2 * HALF + k[:, None]), total, out_dtype=tl.float64
            )
        tl.debug_barrier()
        tl.store(out + i * D + j, total, mask=(i < D) & (j < D))
        if tile == 1:
            tl.store(out + j * D + i, total, mask=(i < D) & (j < D))
