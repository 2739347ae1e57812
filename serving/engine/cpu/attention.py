"""Paged causal attention: plain decoding in one kernel, and the rest one sequence at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheLayout

from serving.engine.cpu.decode import decode

FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class Part(NamedTuple):
    """One sequence's part of a batch."""

    tokens: slice  # of the batch's tokens
    blocks: Tensor
    length: int  # of the whole sequence so far


class Parts(NamedTuple):
    """A batch. The tensors describe the `single` sequences, which have one query, for `decode`."""

    single: list[Part]
    longer: list[Part]
    tokens: Tensor
    tables: Tensor
    lengths: Tensor


class TorchAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes = (torch.float16, torch.bfloat16, torch.float32)
    supported_kv_cache_dtypes = ("auto", "float16", "bfloat16", *FP8)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type:
        return PartsBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)  # a layer's cache is [blocks, key heads, block size, K and V]

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class PartsBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Parts:
        batch, size = common_attn_metadata, self.kv_cache_spec.block_size
        starts, tables = batch.query_start_loc.tolist(), batch.block_table_tensor
        single, longer, rows = [], [], []
        for i, length in enumerate(batch.seq_lens[: batch.num_reqs].tolist()):
            part = Part(slice(starts[i], starts[i + 1]), tables[i, : -(-length // size)], length)
            if starts[i + 1] - starts[i] == 1:
                single.append(part)
                rows.append(i)
            else:
                longer.append(part)
        return Parts(
            single, longer, batch.query_start_loc[rows], tables[rows], batch.seq_lens[rows]
        )


@dataclass(eq=False)
class TorchAttention(AttentionImpl):
    """vLLM passes the fields in this order."""

    num_heads: int
    head_size: int
    scale: float
    num_kv_heads: int
    alibi_slopes: Any  # given as a list or None, and kept as a tensor
    sliding_window: int | None
    kv_cache_dtype: str
    logits_soft_cap: float | None = None
    attn_type: str = "decoder"
    kv_sharing_target_layer_name: str | None = None
    sinks: Tensor | None = None

    def __post_init__(self) -> None:
        if self.attn_type != "decoder":
            raise NotImplementedError("Only decoder attention runs without a GPU.")
        if self.alibi_slopes is not None:
            self.alibi_slopes = torch.tensor(self.alibi_slopes).float()
        self.plain = not self.logits_soft_cap and self.alibi_slopes is None and self.sinks is None

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, cache: Tensor, slots: Tensor
    ) -> None:
        size, real = cache.shape[2], slots >= 0
        if fp8 := FP8.get(self.kv_cache_dtype):
            scaled, most = (key / layer._k_scale, value / layer._v_scale), torch.finfo(fp8).max
            key, value = (x.clamp(-most, most).to(fp8).view(cache.dtype) for x in scaled)
        cache[slots[real] // size, :, slots[real] % size] = torch.cat([key, value], -1)[real]

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        parts: Parts | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if parts is None:
            return output
        use_kernel = self.plain and self.kv_cache_dtype not in FP8
        if use_kernel and parts.single:
            lengths, window = parts.lengths, self.sliding_window
            firsts = (lengths - window).clamp(min=0) if window else torch.zeros_like(lengths)
            found = decode(query[parts.tokens], cache, parts.tables, firsts, lengths, self.scale)
            output[parts.tokens] = found.to(output.dtype)
        for part in parts.longer if use_kernel else parts.single + parts.longer:
            queries = query[part.tokens].transpose(0, 1)
            # Blocks before the window may be another sequence's by now.
            window = self.sliding_window or part.length
            first = max(0, part.length - queries.shape[1] - window + 1)
            stored = cache.transpose(0, 1)[:, part.blocks].flatten(1, 2)[:, first : part.length]
            keys, values = stored[..., : self.head_size], stored[..., self.head_size :]
            if fp8 := FP8.get(self.kv_cache_dtype):
                keys = keys.view(fp8).to(query.dtype) * float(layer._k_scale)
                values = values.view(fp8).to(query.dtype) * float(layer._v_scale)
            output[part.tokens] = self._attend(queries, keys, values).transpose(0, 1)
        return output

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`q` is [heads, n, d], the last n positions. `k` and `v` are [key heads, length, d]."""
        heads, n, length = len(q), q.shape[1], k.shape[1]
        distances = torch.arange(length - n, length)[:, None] - torch.arange(length)
        visible = (distances >= 0) & (distances < (self.sliding_window or length))
        if self.plain:
            return F.scaled_dot_product_attention(
                q[None], k[None], v[None], visible, scale=self.scale, enable_gqa=True
            )[0]
        k, v = (x.float().repeat_interleave(heads // len(x), 0) for x in (k, v))
        logits = q.float() @ k.mT * self.scale
        if cap := self.logits_soft_cap:
            logits = cap * torch.tanh(logits / cap)
        if self.alibi_slopes is not None:
            logits -= self.alibi_slopes[:, None, None] * distances
        logits.masked_fill_(~visible, -torch.inf)
        total = logits.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            total = torch.logaddexp(total, self.sinks.float()[:, None, None])
        return ((logits - total).exp() @ v).to(q.dtype)
