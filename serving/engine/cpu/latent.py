"""Latent attention. vLLM has folded each head's keys into its queries, so all read one cache."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.attention.backend import MLAAttentionImpl

from serving.engine.cpu.attention import Part, PartsBuilder, TorchAttentionBackend


class Batch(NamedTuple):
    """With the names that vLLM reads. It calls every token a decoding one, and so needs no more."""

    decode: list[Part]
    num_decodes: int
    num_decode_tokens: int
    num_actual_tokens: int
    num_prefills: int = 0


class TorchLatentBackend(TorchAttentionBackend):
    supported_kv_cache_dtypes = ("auto",)

    @staticmethod
    def get_impl_cls() -> type:
        return TorchLatentAttention

    @staticmethod
    def get_builder_cls() -> type:
        return BatchBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True


class BatchBuilder(PartsBuilder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Any:
        parts = super().build(common_prefix_len, common_attn_metadata)
        every, tokens = parts.single + parts.longer, common_attn_metadata.num_actual_tokens
        return Batch(every, len(every), tokens, tokens)


class TorchLatentAttention(MLAAttentionImpl):
    def __init__(self, scale: float, kv_lora_rank: int, **_: Any) -> None:
        self.scale, self.rank = scale, kv_lora_rank

    def do_kv_cache_update(
        self, latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor, *_: Any
    ) -> None:
        """The cache is [blocks, block size, the latent key and its rotary part]."""
        size, real = cache.shape[1], slots >= 0
        cache[slots[real] // size, slots[real] % size] = torch.cat([latent, rotary[:, 0]], -1)[real]

    def forward_mqa(
        self, query: tuple[Tensor, Tensor], cache: Tensor, batch: Batch, _layer: Any
    ) -> tuple[Tensor, None]:
        queries, output = torch.cat(query, -1), query[0].new_empty(query[0].shape)
        for tokens, blocks, length in batch.decode:
            own, keys = queries[tokens], cache[blocks].flatten(0, 1)[:length]
            visible = torch.arange(length - len(own), length)[:, None] >= torch.arange(length)
            output[tokens] = F.scaled_dot_product_attention(
                own, keys, keys[:, : self.rank], visible[:, None], scale=self.scale
            )
        return output, None
