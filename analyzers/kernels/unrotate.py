"""Kernels that read rows as they would be at position 0. `turns` is from `turns_per_position`."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from analyzers.heads import Heads, to_device
from analyzers.kernels.ragged import PAGE, block_for, page_table, tensor_at
from analyzers.rotary import Rotary, split_pairs, turns_per_position

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Three bfloat16 products keep a cosine within 1e-5. The interpreter does not have them.
PRECISION = tl.constexpr("ieee" if INTERPRETED else "bf16x3")


def undo_rotary(rotary: Rotary | None, rows: Tensor, positions: Tensor) -> Tensor:
    """[n, layers, heads, dim] at integer `positions` as they would be at 0, in float32."""
    if rotary is None:
        return rows.float()
    turns = turns_per_position(rotary, rows.device)
    if rows.is_cuda:
        return undo_triton(rows, positions, turns, rotary.interleaved)
    angles = positions[:, None, None, None] * turns[:, None] * math.tau
    cos, sin = angles.cos().float(), angles.sin().float()
    rows = rows.to(torch.float32, copy=True)
    x, y = split_pairs(rows, angles.shape[-1], rotary.interleaved)
    x[:], y[:] = x * cos + y * sin, y * cos - x * sin
    return rows


def undo_triton(rows: Tensor, positions: Tensor, turns: Tensor, interleaved: bool) -> Tensor:
    n, layers, heads, dim = rows.shape
    plain = rows.new_empty(rows.shape, dtype=torch.float32)
    _undo[n, layers](
        *(rows.contiguous(), positions.contiguous(), turns, plain, heads),
        *(dim, turns.shape[1], interleaved, block_for(triton.cdiv(dim, 2))),
    )
    return plain


def nearest_torch(
    heads: Heads,
    keys: Sequence[list[Tensor]],
    counts: list[int],
    directions: Tensor,
    centre: Tensor,
) -> Tensor:
    """Each direction's largest cosine with its sequence's first `count` keys, unrotated, centred.

    `keys` are each history's pages, and `directions` is [batch, layers, key heads, n, dim].
    """
    nearest = directions.new_full(directions.shape[:-1], -1)
    for pages, count, towards, best in zip(keys, counts, directions, nearest, strict=True):
        for page, at in zip(pages, torch.arange(count).split(PAGE), strict=False):
            part = F.normalize(undo_rotary(heads.rotary, page[: len(at)], at) - centre, dim=-1)
            best.clamp_(min=(towards @ part.permute(1, 2, 3, 0)).amax(-1))
    return nearest


def nearest_triton(
    heads: Heads,
    keys: Sequence[list[Tensor]],
    counts: list[int],
    directions: Tensor,
    centre: Tensor,
) -> Tensor:
    _, layers, key_heads, n, dim = directions.shape
    rotary = heads.rotary or Rotary(((0.0,) * (dim // 2),) * layers, False)
    turns, lengths = turns_per_position(rotary, centre.device), to_device(counts, directions.device)
    nearest = directions.new_full(directions.shape[:-1], -1)
    table = page_table(keys)
    _nearest[len(keys) * layers * key_heads, table.shape[1]](
        *(table, keys[0][0], lengths, directions.contiguous(), centre.contiguous()),
        *(turns, nearest, layers, key_heads, n, PAGE, 64 if dim <= 128 else 32),
        *(dim, turns.shape[1], rotary.interleaved, block_for(triton.cdiv(dim, 2))),
        num_stages=2,
    )
    return nearest


@triton.jit
def _pairs(PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """The two dimensions of each pair. Those that do not turn are paired as neighbours."""
    pair = tl.arange(0, BLOCK)[None, :]
    if INTERLEAVED:
        first, second = 2 * pair, 2 * pair + 1
    elif PAIRS == BLOCK:
        first, second = pair, pair + PAIRS
    else:
        first = tl.where(pair < PAIRS, pair, 2 * pair)
        second = tl.where(pair < PAIRS, pair + PAIRS, 2 * pair + 1)
    return pair, first, second


@triton.jit
def _fixed(turns: tl.tensor) -> tl.tensor:
    """As integers in 2⁻⁶⁴ of a turn. Whole turns overflow, so large positions lose no precision."""
    return ((turns - tl.floor(turns)) * 2.0**63).to(tl.int64) << 1


@triton.jit
def _cos_sin(fixed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Within half a turn, the GPU's own instructions are right to 5e-7."""
    angles = (fixed >> 32).to(tl.int32).to(tl.float32) * (math.tau / 2**32)
    if INTERPRETED:
        cos, sin = tl.cos(angles), tl.sin(angles)
    else:
        cos, sin = libdevice.fast_cosf(angles), libdevice.fast_sinf(angles)
    return cos, sin


@triton.jit
def _undo(
    rows: tl.tensor, positions: tl.tensor, turns: tl.tensor, plain: tl.tensor, HEADS: tl.constexpr,
    D: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, layer = tl.program_id(0).to(tl.int64), tl.program_id(1)
    pair, first, second = _pairs(PAIRS, INTERLEAVED, BLOCK)
    rates = _fixed(tl.load(turns + layer * PAIRS + pair, pair < PAIRS, other=0))
    cos, sin = _cos_sin(tl.load(positions + row) * rates)
    for done in range(0, HEADS, 16):
        head = (done + tl.arange(0, 16))[:, None]
        at = ((row * tl.num_programs(1) + layer) * HEADS + head) * D
        has_x, has_y = (head < HEADS) & (first < D), (head < HEADS) & (second < D)
        x = tl.load(rows + at + first, has_x, other=0).to(tl.float32)
        y = tl.load(rows + at + second, has_y, other=0).to(tl.float32)
        tl.store(plain + at + first, x * cos + y * sin, has_x)
        tl.store(plain + at + second, y * cos - x * sin, has_y)


@triton.jit
def _nearest(
    table: tl.tensor, like: tl.tensor, lengths: tl.tensor, directions: tl.tensor,
    centre: tl.tensor, turns: tl.tensor, nearest: tl.tensor,
    LAYERS: tl.constexpr, HEADS: tl.constexpr, N: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, D: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one key head's keys in one page, ROWS at a time."""
    program, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * PAGE
    sequence, vector = program // (LAYERS * HEADS), program % (LAYERS * HEADS)
    end = tl.minimum(tl.load(lengths + sequence).to(tl.int32), start + PAGE)
    if end <= start:
        return
    pair, first, second = _pairs(PAIRS, INTERLEAVED, BLOCK)
    rates = _fixed(tl.load(turns + vector // HEADS * PAIRS + pair, pair < PAIRS, other=0))
    page = sequence * tl.num_programs(1) + tl.program_id(1)
    keys = tensor_at(table, page, like.dtype.element_ty) + vector * D
    own = directions + (program * N + tl.arange(0, N)[:, None]) * D
    own_x, own_y = tl.load(own + first, first < D, 0), tl.load(own + second, second < D, 0)
    centre_x = tl.load(centre + vector * D + first, first < D, other=0)
    centre_y = tl.load(centre + vector * D + second, second < D, other=0)
    best = tl.full((ROWS, N), -1, tl.float32)
    for done in range(start, end, ROWS):
        row = (done + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        at = keys + (row - start) * (LAYERS * HEADS * D)
        x = tl.load(at + first, (row < end) & (first < D), other=0).to(tl.float32)
        y = tl.load(at + second, (row < end) & (second < D), other=0).to(tl.float32)
        cos, sin = _cos_sin(row * rates)
        x, y = x * cos + y * sin - centre_x, y * cos - x * sin - centre_y
        products = tl.dot(x, own_x.T, input_precision=PRECISION)
        products = tl.dot(y, own_y.T, products, input_precision=PRECISION)
        norms = tl.maximum(tl.sqrt(tl.sum(x * x + y * y, 1, keep_dims=True)), 1e-12)
        best = tl.maximum(best, tl.where(row < end, products * (1 / norms), -1))
    tl.atomic_max(nearest + program * N + tl.arange(0, N), tl.max(best, 0), sem="relaxed")
