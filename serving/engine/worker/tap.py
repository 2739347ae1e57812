"""The tap: writes the watched heads' Q and K rows, and their slots, into the staging buffer.

The write is one kernel launch from the attention backend's `forward`, so a CUDA graph records
and replays it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.forward_context import get_forward_context

from pipelines.errors import UserError
from serving.engine import patches


class Target(NamedTuple):
    """One layer's part of the staging buffer, by half and by a token's index in the batch."""

    rows: Tensor  # [2, tokens, heads + key heads, dim], contiguous in the last two
    slots: Tensor  # [2, tokens]
    half: Tensor  # [1]: which to write into. A graph reads it anew at each replay


class Tap:
    """Wraps the `forward` of the attention backend that vLLM chose for a watched layer."""

    def __init__(self, layer: Any, heads: list[int], device: torch.device) -> None:
        """`heads` are numbered as in this rank's tensors."""
        key_heads = sorted({head * layer.num_kv_heads // layer.num_heads for head in heads})
        self.heads = torch.tensor(heads + key_heads, device=device)
        self.queries = len(heads)
        quantise = patches.take_query_quantiser(layer)
        self.quantise = quantise if layer.impl.supports_quant_query_input else None
        self.target: Target | None = None
        self.reached = False
        self.attend = patches.replace_attention(layer, self.forward)

    def forward(self, layer: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.reached = True
        if query.dtype != layer.dtype:
            raise UserError("this model quantises its own queries: remove --kv-cache-dtype")
        slots = get_forward_context().slot_mapping.get(layer.layer_name)
        if slots is not None and self.target is not None:  # both are None while vLLM profiles
            write = write_rows_triton if query.is_cuda else write_rows_torch
            tokens = min(len(query), self.target.slots.shape[1])  # any more are padding
            write(self.target, slots[:tokens], query, key, self.heads, self.queries)
        if self.quantise:
            query = self.quantise(query.flatten(1), layer._q_scale)[0].view(query.shape)
        return self.attend(layer, query, key, *args, **kwargs)


def write_rows_torch(
    target: Target, slots: Tensor, query: Tensor, key: Tensor, heads: Tensor, queries: int
) -> None:
    """`query` and `key` are [tokens, all heads, dim]. A slot of -1 is padding, and gets no row."""
    half, count = int(target.half), len(slots)
    rows = torch.cat([query[:count, heads[:queries]], key[:count, heads[queries:]]], 1)
    target.rows[half, :count][slots >= 0] = rows[slots >= 0]
    target.slots[half, :count] = slots


def write_rows_triton(
    target: Target, slots: Tensor, query: Tensor, key: Tensor, heads: Tensor, queries: int
) -> None:
    count, dim = target.rows.shape[2:]
    _write_rows[(len(slots), triton.cdiv(count, 8))](
        *(*target, slots, query, key, heads),
        *(*target.rows.stride()[:2], *target.slots.stride(), *query.stride(), *key.stride()),
        QUERIES=queries,
        HEADS=count,
        D=dim,
        BLOCK_D=triton.next_power_of_2(dim),
    )


@triton.jit
def _write_rows(
    staged_rows: tl.tensor, staged_slots: tl.tensor, which_half: tl.tensor,
    slots: tl.tensor, query: tl.tensor, key: tl.tensor, heads: tl.tensor,
    row_half_stride: int, row_token_stride: int, slot_half_stride: int, slot_token_stride: int,
    q_token_stride: int, q_head_stride: int, q_dim_stride: int,
    k_token_stride: int, k_head_stride: int, k_dim_stride: int,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    half = tl.load(which_half).to(tl.int64)
    if tl.program_id(1) == 0:
        tl.store(staged_slots + half * slot_half_stride + token * slot_token_stride, slot)
    place = (tl.program_id(1) * 8 + tl.arange(0, 8))[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    head = tl.load(heads + place, mask=place < HEADS, other=0)
    wanted = (slot >= 0) & (place < HEADS) & (dims < D)
    q_at = query + token * q_token_stride + head * q_head_stride + dims * q_dim_stride
    k_at = key + token * k_token_stride + head * k_head_stride + dims * k_dim_stride
    q = tl.load(q_at, mask=wanted & (place < QUERIES))
    k = tl.load(k_at, mask=wanted & (place >= QUERIES))
    row = staged_rows + half * row_half_stride + token * row_token_stride
    tl.store(row + place * D + dims, tl.where(place < QUERIES, q, k), wanted)
