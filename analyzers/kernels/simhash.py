"""SimHash codes of one byte a table, and the count of tables in which two codes agree."""

from functools import lru_cache

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from analyzers.kernels.ragged import block_for

BITS = 8


@lru_cache(16)
def hyperplanes(tables: int, dim: int, seed: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tables, BITS, dim, generator=generator).to(device)


def simhash(x: Tensor, planes: Tensor) -> Tensor:
    """Float32 [..., n, d] and [tables, BITS, d] give uint8 [..., tables, n].

    Bit b of a code is set where the vector lies on the positive side of the table's plane b.
    A GPU multiplies in TF32, so a vector within 0.002 of its norm from a plane may fall either way.
    """
    return (simhash_triton if x.is_cuda else simhash_torch)(x, planes)


def collisions(a: Tensor, b: Tensor) -> Tensor:
    """Codes of [..., tables, m] and [..., tables, n] give uint8 [..., m, n]; tables < 256."""
    return (collisions_triton if a.is_cuda else collisions_torch)(a, b)


def simhash_torch(x: Tensor, planes: Tensor) -> Tensor:
    columns = x.mT.contiguous()
    codes = x.new_zeros((*x.shape[:-2], len(planes), x.shape[-2]), dtype=torch.uint8)
    for bit in range(BITS):
        sides = planes[:, bit].expand(*x.shape[:-2], -1, -1) @ columns > 0
        codes.add_(sides.view(torch.uint8), alpha=1 << bit)
    return codes


def collisions_torch(a: Tensor, b: Tensor) -> Tensor:
    counts = a.new_zeros((*a.shape[:-2], a.shape[-1], b.shape[-1]))
    for table in range(a.shape[-2]):
        counts += (a[..., table, :, None] == b[..., table, None, :]).view(torch.uint8)
    return counts


def simhash_triton(x: Tensor, planes: Tensor) -> Tensor:
    *batch, n, d = x.shape
    codes = x.new_empty((*batch, len(planes), n), dtype=torch.uint8)
    grid = (x.numel() // (n * d), triton.cdiv(n, 64))
    block = block_for(d)
    stages = 3 if block <= 128 else 1  # three tiles of wider planes overflow shared memory
    x, planes = x.contiguous(), planes.contiguous()
    _simhash[grid](x, planes, codes, n, len(planes), d, block, 64, num_stages=stages)
    return codes


def collisions_triton(a: Tensor, b: Tensor) -> Tensor:
    *batch, tables, m = a.shape
    n = b.shape[-1]
    # Four of b's codes to a 32-bit word, against one of a's four times over.
    left = a[..., None].repeat_interleave(4, -1).view(torch.int32).contiguous()
    right = F.pad(b, (0, -n % 4)).flatten().view(torch.int32)
    words = triton.cdiv(n, 4)
    counts = right.new_empty((*batch, m, words))
    grid = (a.numel() // (tables * m), triton.cdiv(m, 32), triton.cdiv(words, 32))
    _collisions[grid](left, right, counts, m, words, tables, 32, 32, num_warps=4)
    return counts.view(torch.uint8)[..., :n]


@triton.jit(do_not_specialize=["n"])
def _simhash(
    x: tl.tensor, planes: tl.tensor, codes: tl.tensor, n: int,
    TABLES: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    batch = tl.program_id(0).to(tl.int64)
    rows = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    dims = tl.arange(0, BLOCK_D)
    vectors = tl.load(
        x + (batch * n + rows) * D + dims[None, :], mask=(rows < n) & (dims[None, :] < D), other=0
    )
    for first in range(0, TABLES, 8):  # eight tables of eight bits at a time
        plane = (first * 8 + tl.arange(0, 64))[None, :]
        inside = (plane < TABLES * 8) & (dims[:, None] < D)
        normals = tl.load(planes + plane * D + dims[:, None], mask=inside, other=0)
        bits = (tl.dot(vectors, normals) > 0).to(tl.int32) << (plane % 8)
        code = tl.sum(tl.reshape(bits, (BLOCK_N, 8, 8)), 2).to(tl.uint8)
        table = (first + tl.arange(0, 8))[None, :]
        place = (batch * TABLES + table) * n + rows
        tl.store(codes + place, code, mask=(rows < n) & (table < TABLES))


@triton.jit
def equal_bytes(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Of 32-bit words: 1 in each byte where they agree. Elsewhere the sum sets a top bit."""
    different = left ^ right
    return (~(((different & 0x7F7F7F7F) + 0x7F7F7F7F) | different) >> 7) & 0x01010101


@triton.jit(do_not_specialize=["m", "n"])
def _collisions(
    a: tl.tensor, b: tl.tensor, counts: tl.tensor, m: int, n: int,
    TABLES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    batch = tl.program_id(0).to(tl.int64)
    rows = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for table in tl.range(TABLES, loop_unroll_factor=5):
        left = tl.load(a + (batch * TABLES + table) * m + rows, mask=rows < m)
        right = tl.load(b + (batch * TABLES + table) * n + columns, mask=columns < n)
        total += equal_bytes(left, right)
    inside = (rows < m) & (columns < n)
    tl.store(counts + (batch * m + rows) * n + columns, total, mask=inside)
