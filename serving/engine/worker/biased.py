"""Paged attention with additive biases, for single rows: a Triton kernel and its torch twin.

A row is computed whole, by a shifted softmax. Correcting the unbiased result instead would
overflow for large biases, and cancel for very negative ones.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

JOB_WORDS = 5  # the length of `Job.words`
PROGRAMS = 32  # for each key head. They share the jobs, as a CUDA graph fixes the size of the grid


class Paged(NamedTuple):
    """One layer's KV cache, and the other inputs of its softmax."""

    cache: Tensor  # [pages, key heads, page size, K and V]; a block is one page or several
    table: Tensor  # [sequences of the batch, blocks]
    block_size: int
    scale: float
    soft_cap: float
    slopes: Tensor | None  # float32 [heads], as are the sinks
    sinks: Tensor | None


class Job(NamedTuple):
    """One token whose attention output must be computed again, with biases."""

    token: int  # its index among the step's tokens
    sequence: int  # its sequence's index in the batch
    length: int  # how many keys it attends to
    biases: Tensor  # from `pack`

    @property
    def words(self) -> tuple[int, ...]:
        return *self[:3], self.biases.data_ptr(), self.biases.shape[1]


def pack(biases: dict[int, float]) -> Tensor:
    """Int32 [2, n]: the positions in order, and the bits of their float32 values."""
    positions, values = zip(*sorted(biases.items()), strict=True)
    bits = torch.tensor(values, dtype=torch.float32).view(torch.int32)
    return torch.stack([torch.tensor(positions, dtype=torch.int32), bits])


def redo_rows_torch(output: Tensor, query: Tensor, paged: Paged, jobs: list[Job]) -> None:
    """`query` and `output` are [tokens, heads, dim]."""
    key_heads, page, dim = *paged.cache.shape[1:3], query.shape[-1]
    for token, sequence, length, (positions, bits) in jobs:
        at = torch.arange(length, device=query.device)
        slots = paged.table[sequence, at // paged.block_size].long() * paged.block_size
        slots += at % paged.block_size
        stored = paged.cache[slots // page, :, slots % page].float().transpose(0, 1)
        grouped = query[token].float().unflatten(0, (key_heads, -1))
        logits = (grouped @ stored[..., :dim].mT).flatten(0, 1) * paged.scale
        if paged.soft_cap:
            logits = paged.soft_cap * torch.tanh(logits / paged.soft_cap)
        if paged.slopes is not None:
            logits -= paged.slopes[:, None] * (length - 1 - at)
        reached = positions < length
        logits[:, positions[reached]] += bits.view(torch.float32)[reached]
        if paged.sinks is not None:
            logits = torch.cat([logits, paged.sinks[:, None]], 1)
        weights = logits.softmax(-1)[:, :length].unflatten(0, (key_heads, -1))
        output[token] = (weights @ stored[..., dim:]).flatten(0, 1)


def redo_rows_triton(
    output: Tensor, query: Tensor, paged: Paged, jobs: Tensor, span: Tensor
) -> None:
    """`jobs` has a row of `Job.words` for each job. Only `jobs[span[0] : span[1]]` are computed."""
    key_heads, page = paged.cache.shape[1:3]
    group, dim, value_dim = query.shape[1] // key_heads, query.shape[2], output.shape[2]
    _redo_rows[(PROGRAMS, key_heads)](
        *(output, query, paged.cache, paged.table, jobs, span, paged.slopes, paged.sinks),
        *(*output.stride()[:2], *query.stride()[:2], *paged.cache.stride()[:3]),
        *(paged.table.stride(0), paged.scale, paged.soft_cap, paged.block_size, page),
        *(group, dim, value_dim),
        *(max(16, triton.next_power_of_2(size)) for size in (group, dim, value_dim)),
        TILE=64 if dim * query.itemsize <= 256 else 32,
    )


@triton.jit
def _redo_rows(
    output: tl.tensor, query: tl.tensor, cache: tl.tensor, table: tl.tensor,
    jobs: tl.tensor, span: tl.tensor, slopes: tl.tensor, sinks: tl.tensor,
    o_token_stride: int, o_head_stride: int, q_token_stride: int, q_head_stride: int,
    page_stride: int, key_head_stride: int, slot_stride: int, table_stride: int, scale: float,
    SOFT_CAP: tl.constexpr, BLOCK_SIZE: tl.constexpr, PAGE: tl.constexpr,
    GROUP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    key_head = tl.program_id(1).to(tl.int64)
    heads, real = key_head * GROUP + tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_G) < GROUP
    dims, value_dims = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_DV)[None, :]
    for job in range(tl.load(span) + tl.program_id(0), tl.load(span + 1), tl.num_programs(0)):
        words = jobs + job * 5
        token, sequence, length = tl.load(words), tl.load(words + 1), tl.load(words + 2)
        biases, count = tl.load(words + 3).to(tl.pointer_type(tl.int32)), tl.load(words + 4)
        q_at = query + token * q_token_stride + heads[:, None] * q_head_stride + dims
        q = tl.load(q_at, mask=real[:, None] & (dims < D), other=0)
        if sinks is not None:
            top = tl.load(sinks + heads, mask=real, other=0)
            total = tl.full([BLOCK_G], 1, tl.float32)
        else:
            top = tl.full([BLOCK_G], -float("inf"), tl.float32)
            total = tl.zeros([BLOCK_G], tl.float32)
        result = tl.zeros([BLOCK_G, BLOCK_DV], tl.float32)
        passed = count * 0  # biases before this tile
        for first in range(0, length, TILE):
            at = first + tl.arange(0, TILE)
            seen = at < length
            block = tl.load(table + sequence * table_stride + at // BLOCK_SIZE, mask=seen, other=0)
            slot = block.to(tl.int64) * BLOCK_SIZE + at % BLOCK_SIZE
            row = cache + slot // PAGE * page_stride + key_head * key_head_stride
            row = (row + slot % PAGE * slot_stride)[:, None]
            k = tl.load(row + dims, mask=seen[:, None] & (dims < D), other=0)
            logits = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if SOFT_CAP > 0:
                logits = SOFT_CAP * (2 * tl.sigmoid(2 * logits / SOFT_CAP) - 1)
            if slopes is not None:
                slope = tl.load(slopes + heads, mask=real, other=0)
                logits -= slope[:, None] * (length - 1 - at)[None, :].to(tl.float32)
            # Positions are sorted and distinct, so the next TILE of them hold all of this tile's.
            near = passed + tl.arange(0, TILE)
            positions = tl.load(biases + near, mask=near < count, other=2**31 - 1)
            values = tl.load(biases + count + near, mask=near < count, other=0)
            values = values.to(tl.float32, bitcast=True)
            logits += tl.sum(tl.where(positions[:, None] == at[None, :], values[:, None], 0), 0)
            passed += tl.sum((positions < first + TILE).to(tl.int64))
            logits = tl.where(seen[None, :], logits, -float("inf"))
            new_top = tl.maximum(top, tl.max(logits, 1))
            weights, shrink = tl.exp(logits - new_top[:, None]), tl.exp(top - new_top)
            v = tl.load(row + D + value_dims, mask=seen[:, None] & (value_dims < DV), other=0)
            added = tl.dot(weights.to(v.dtype), v, input_precision="ieee")
            result = result * shrink[:, None] + added
            top, total = new_top, total * shrink + tl.sum(weights, 1)
        o_at = output + token * o_token_stride + heads[:, None] * o_head_stride + value_dims
        tl.store(o_at, result / total[:, None], mask=real[:, None] & (value_dims < DV))
