"""`LSHKVCache`, and the attention implementation "lsh", which importing this gives transformers."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from analyzers.lsh.attention import REFUSED, LSHAttention, check_pair, shown, whole
from analyzers.lsh.layer import LAYER_OF_KEYS, LSHLayer
from analyzers.lsh.static import ATTRIBUTE, StaticLSHLayer

MAX_LAYER = 2**16


class LSHKVCache(Cache):
    """Keys and values by layer, with an index that hashes each key once.

    `exact_layers` keep exact attention. With `device="cpu"` under a model on a GPU, the other
    layers' keys, values and sorted tables stay in CPU memory. With `max_cache_len` it is a static
    cache, whose steps `generate` compiles. `settings` are those of `LSHAttention`.
    """

    def __init__(
        self,
        lsh: LSHAttention | None = None,
        exact_layers: Iterable[int] = (),
        device: torch.device | str | None = None,
        max_cache_len: int | None = None,
        **settings: Any,
    ) -> None:
        if lsh is not None and (settings or not isinstance(lsh, LSHAttention)):
            raise TypeError("lsh must be an LSHAttention; or leave it out, and name its settings")
        if not isinstance(exact_layers, Iterable):
            raise ValueError(f"exact_layers must be a list of layers, not {exact_layers!r}")
        super().__init__(layers=[])
        self.lsh = lsh or LSHAttention(**settings)
        self.exact_layers = {whole("each of exact_layers", n, 0, MAX_LAYER) for n in exact_layers}
        self.home = None if device is None else torch.device(device)
        self.room = (
            None if max_cache_len is None else whole("max_cache_len", max_cache_len, 1, 2**31)
        )
        if self.room and self.home:
            raise ValueError(
                "max_cache_len needs the cache on the model's device: leave out device"
            )

    @property
    def is_compileable(self) -> bool:
        return bool(self.room)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """A model asks before each pass, and `generate` does so outside of what it has compiled."""
        if self.home:
            for layer in self.layers:
                layer.in_a_step = query_length == 1
        if self.room and query_length == 1 and not is_compiling():
            length = self.get_seq_length()
            for layer in self.layers:
                if length and layer.is_initialized:
                    layer.prepare(length)
        return super().get_mask_sizes(query_length, layer_idx)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        check_pair("key_states", key_states, "value_states", value_states)
        for number in range(len(self.layers), whole("layer_idx", layer_idx, 0, MAX_LAYER) + 1):
            lsh, home = (None, None) if number in self.exact_layers else (self.lsh, self.home)
            self.layers.append(StaticLSHLayer(lsh, self.room) if self.room else LSHLayer(lsh, home))
        return super().update(key_states, value_states, layer_idx)

    def get(self, layer_idx: int) -> tuple[Tensor, Tensor]:
        layer = self._filled(layer_idx)
        return layer.keys, layer.values

    def attention_with_lsh(
        self, query: Tensor, layer_idx: int, mask: Tensor | None = None, scale: float | None = None
    ) -> Tensor:
        """As `LSHAttention.attention`, the queries being the cache's last positions."""
        return self._filled(layer_idx).attend(query, mask, scale)

    def _filled(self, layer_idx: int) -> Any:
        if not self.get_seq_length(whole("layer_idx", layer_idx, 0, MAX_LAYER)):
            raise ValueError(f"the cache is empty at layer_idx {layer_idx}: call update first")
        return self.layers[layer_idx]


def lsh_attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,  # which some models pass by this name
    **options: Any,
) -> tuple[Tensor, None]:
    """A step of one token is sampled. A prefill is exact, as is a sliding window."""
    for name in REFUSED:
        if options.get(name) is not None:
            raise ValueError(f'attn_implementation "lsh" cannot apply this model\'s {name}')
    fixed, scale = getattr(key, ATTRIBUTE, None), options.get("scaling")
    layer = LAYER_OF_KEYS[key]() if not fixed and key in LAYER_OF_KEYS else None
    if layer and options.get("sliding_window"):
        layer.lsh = None  # so that it is never indexed
    if fixed and fixed.lookup is None:  # transformers would copy the keys for each query head
        output = F.scaled_dot_product_attention(
            query, key, value, attention_mask, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous(), None
    split = layer and key.device != query.device  # its keys stay where they are, sampled or not
    exact = layer and not (layer.samples or split)
    if query.shape[2] > 1 or options.get("sliding_window") or exact:
        if layer:
            layer.note_pass(query, attention_mask)
        key, value = key.to(query.device), value.to(query.device)
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if (source := fixed or layer) and value is not source.values:
        raise ValueError('attn_implementation "lsh" cannot follow a model that alters values')
    if fixed:
        return fixed.attend(query, key, attention_mask, scale).transpose(1, 2), None
    if layer:
        return layer.attend(query, attention_mask, scale).transpose(1, 2), None
    if attention_mask is not None and not shown(attention_mask[..., -1]).any():
        raise ValueError('attn_implementation "lsh" cannot follow this model in a static cache')
    warnings.warn(
        "Each step hashes every key, with the default settings: pass cache=LSHKVCache(). "
        "If you have, this model alters its cached keys, and the cache's settings do not apply",
        stacklevel=1,
    )
    output = LSHAttention().attention(query, key, value, attention_mask, scale)
    return output.transpose(1, 2), None


AttentionInterface.register("lsh", lsh_attention_forward)
AttentionMaskInterface.register("lsh", sdpa_mask)
