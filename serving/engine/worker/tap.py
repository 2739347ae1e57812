"""The tap: writes the watched heads' Q and K rows, and their slots, into the staging buffer.

The write is one kernel launch from the attention backend's `forward`, so a CUDA graph records
and replays it.
"""

from math import prod
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from vllm.forward_context import get_forward_context

from pipelines.errors import UserError
from pipelines.formats.latent import Latent
from serving.engine import patches
from serving.engine.worker.layers import latent_of


class Target(NamedTuple):
    """One layer's part of the staging buffer, by half and by a token's index in the batch."""

    rows: Tensor  # [2, tokens, heads + key heads, dim], contiguous in the last two
    slots: Tensor  # [2, tokens]
    half: Tensor  # [1]: which to write into. A graph reads it anew at each replay


class Tap:
    def __init__(self, layer: Any, heads: list[int], keys: list[int], device: torch.device) -> None:
        """`heads` and `keys` are numbered as in this rank's tensors."""
        self.name = layer.layer_name
        self.heads = torch.tensor(heads + keys, device=device)
        self.queries = len(heads)
        self.target: Target | None = None
        self.reached = False

    def write(self, query: Tensor, key: Tensor) -> None:
        self.reached = True
        slots = get_forward_context().slot_mapping.get(self.name)
        if slots is not None and self.target is not None:  # both are None while vLLM profiles
            write = write_rows_triton if query.is_cuda else write_rows_torch
            tokens = min(len(query), self.target.slots.shape[1])  # any more are padding
            write(self.target, slots[:tokens], query, key, self.heads, self.queries)


class KeyTap(Tap):
    """Wraps the `forward` of the attention backend that vLLM chose for a watched layer."""

    def __init__(self, layer: Any, heads: list[int], device: torch.device) -> None:
        key_heads = sorted({head * layer.num_kv_heads // layer.num_heads for head in heads})
        super().__init__(layer, heads, key_heads, device)
        quantise = patches.take_query_quantiser(layer)
        self.quantise = quantise if layer.impl.supports_quant_query_input else None
        self.attend = patches.replace_attention(layer, self.forward)

    def forward(self, layer: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if query.dtype != layer.dtype:
            raise UserError("this model quantises its own queries: remove --kv-cache-dtype")
        self.write(query, key)
        if self.quantise:
            query = self.quantise(query.flatten(1), layer._q_scale)[0].view(query.shape)
        return self.attend(layer, query, key, *args, **kwargs)


class LatentTap(Tap):
    """Cuts the latent key and its rotary part into vectors, which are then written as keys are."""

    def __init__(self, layer: Any, heads: list[int], device: torch.device) -> None:
        self.shape = cast(Latent, latent_of(layer)).vectors(layer.qk_head_dim), layer.qk_head_dim
        super().__init__(layer, heads, [*range(self.shape[0])], device)
        self.attend = patches.replace_latent_attention(layer, self.forward)

    def forward(
        self, query: Tensor, latent: Tensor, rotary: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        key = torch.cat([latent, rotary[:, 0]], 1)
        if padding := prod(self.shape) - key.shape[1]:
            key = F.pad(key, (0, padding))
        self.write(query, key.unflatten(1, self.shape))
        return self.attend(query, latent, rotary, *args, **kwargs)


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
