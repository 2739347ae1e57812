"""`LSHKVCache`, and the attention implementation "lsh", which importing this gives transformers."""

import warnings
from collections.abc import Iterable
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from analyzers.lsh import cpu, gpu, sampling
from analyzers.lsh.attention import (
    REFUSED,
    LSHAttention,
    check_pair,
    check_query,
    full_mask,
    real_keys,
    whole,
)
from analyzers.lsh.index import GrowingTensor

MAX_LAYER = 2**16
# An attention function gets no cache, only the keys that `update` has returned.
LAYER_OF_KEYS = WeakIdKeyDictionary()


class LSHLayer(DynamicLayer):
    """One layer's keys and values, and their index. It is exact if `lsh` is None."""

    def __init__(self, lsh: LSHAttention | None, home: torch.device | None) -> None:
        super().__init__()
        self.lsh, self.home = lsh, home  # `home` is the device to store on; None: the model's
        self.stored = GrowingTensor(2), GrowingTensor(2)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.is_initialized and self.keys is not None and self.values is not None:
            for name, old, new in (("key", self.keys, keys), ("value", self.values, values)):
                shapes = [(*x.shape[:2], x.shape[3], x.dtype) for x in (new, old)]
                if shapes[0] != shapes[1]:
                    raise ValueError(
                        f"{name}_states must have the cache's batch, heads, dim and dtype: "
                        "{} against {}".format(*shapes)
                    )
        self._follow_edits()
        for stored, part in zip(self.stored, (keys, values), strict=True):
            stored.append(part.detach().to(self.home or part.device))
        self._publish()
        return self._published

    def _follow_edits(self) -> None:
        """Transformers crops, reorders and resets a layer by replacing its tensors. Start over."""
        if self.is_initialized and self.keys is self._published[0]:
            return
        self.stored = GrowingTensor(2), GrowingTensor(2)
        self.index = (self.lsh or LSHAttention()).new_index()
        if self.is_initialized and self.keys is not None and self.values is not None:
            self.stored[0].append(self.keys)
            self.stored[1].append(self.values)
            self._publish()

    def _publish(self) -> None:
        self.keys, self.values = self._published = self.stored[0].tensor, self.stored[1].tensor
        self.is_initialized, self.device = True, self.keys.device
        LAYER_OF_KEYS[self.keys] = ref(self)

    def attend(self, query: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
        self._follow_edits()
        (keys, values), lsh = self._published, self.lsh or LSHAttention(1, sample_ratio=1)
        check_query(query, keys, "query")
        q, length = query.to(keys.device), keys.shape[2]
        mask = full_mask(mask, q, length)
        if self.index.length < max(1, length - lsh.recent):  # the latest keys are read anyway
            self.index.extend(keys, real_keys(mask), query.device)
        plain = mask is None or (mask.dtype == torch.bool and mask.shape[1] == 1)
        carried = keys.dtype in cpu.CARRIERS and values.dtype in cpu.CARRIERS
        if not (plain and q.shape[2] == 1 and (keys.is_cpu or keys.is_cuda) and carried):
            return lsh.attend(self.index, q, keys, values, mask, scale).to(query.device)
        scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
        k, v = (stored.room for stored in self.stored)
        if keys.is_cuda:
            shown, share = None if mask is None else mask[:, 0, 0], lsh.sample_ratio
            with torch.cuda.device(keys.device):
                output = gpu.decode(
                    self.index, q[:, :, 0], k, v, length, shown, share, lsh.recent, scale
                )
            return output[:, :, None].to(query)
        visible = torch.ones(len(q), 1, length, dtype=torch.bool) if mask is None else mask[:, 0]
        exact = sampling.always_read(visible, torch.tensor([length - 1]), lsh.recent)
        visible, exact = visible[:, 0], exact[:, 0]
        room = sampling.budget(lsh.sample_ratio, visible.sum(1), exact.sum(1))
        output = cpu.decode(self.index, q[:, :, 0].float(), k, v, visible, exact, room, scale)
        return output[:, :, None].to(query)


class LSHKVCache(Cache):
    """Keys and values by layer, with an index that hashes each key once.

    `exact_layers` keep exact attention. With `device="cpu"` under a model on a GPU, the other
    layers' keys, values and tables stay in CPU memory. `settings` are those of `LSHAttention`.
    """

    def __init__(
        self,
        lsh: LSHAttention | None = None,
        exact_layers: Iterable[int] = (),
        device: torch.device | str | None = None,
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

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        check_pair("key_states", key_states, "value_states", value_states)
        for number in range(len(self.layers), whole("layer_idx", layer_idx, 0, MAX_LAYER) + 1):
            exact = number in self.exact_layers
            self.layers.append(LSHLayer(None, None) if exact else LSHLayer(self.lsh, self.home))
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
    layer = LAYER_OF_KEYS[key]() if key in LAYER_OF_KEYS else None
    if query.shape[2] > 1 or options.get("sliding_window") or (layer and not layer.lsh):
        key, value = key.to(query.device), value.to(query.device)
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if layer:
        if value is not layer.values:
            raise ValueError('attn_implementation "lsh" cannot follow a model that alters values')
        return layer.attend(query, attention_mask, options.get("scaling")).transpose(1, 2), None
    warnings.warn(
        "Each step hashes every key, with the default settings: pass cache=LSHKVCache(). "
        "If you have, this model alters its cached keys, and the cache's settings do not apply",
        stacklevel=1,
    )
    output = LSHAttention().attention(query, key, value, attention_mask, options.get("scaling"))
    return output.transpose(1, 2), None


AttentionInterface.register("lsh", lsh_attention_forward)
AttentionMaskInterface.register("lsh", sdpa_mask)
