"""Finds a loaded model's attention layers, and describes the watched heads that this rank has."""

from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention

from analyzers.heads import Heads
from pipelines.errors import UserError
from pipelines.formats.latent import Latent


def find_layer(layers: dict[str, Any], number: int, advice: str) -> Any:
    """Goes by the number in a layer's name, as the rest of the name differs between models."""
    found = [layer for name, layer in layers.items() if str(number) in name.split(".")]
    if len(found) != 1:
        raise UserError(f"layer {number} has {len(found)} attention modules; {advice}")
    (layer,) = found
    if not _is_plain(layer):
        raise UserError(f"layer {number} is not plain causal attention; {advice}")
    return layer


def _is_plain(layer: Any) -> bool:
    if type(layer) is MLAAttention:
        return not (layer.use_sparse or layer.non_causal_multi_token_decode)
    return type(layer) is Attention and layer.attn_type == "decoder" and not layer.use_alibi_sqrt


def latent_of(layer: Any) -> Latent | None:
    if not isinstance(layer, MLAAttention):
        return None
    return Latent(rank=layer.kv_lora_rank, rotary_dim=layer.qk_rope_head_dim)


def dim_of(layer: Any) -> int:
    return layer.qk_head_dim if latent_of(layer) else layer.head_size


def up_projection(layers: list[Any], heads: list[int]) -> bytes:
    """Of latent layers, as `Layout.up_projection` reads it. `heads` are this rank's numbers."""
    matrices = torch.stack([layer.W_UK_T.detach()[heads].cpu() for layer in layers], 1)
    return matrices.contiguous().view(torch.uint8).numpy().tobytes()


def find_watched(layers: dict[str, Any], numbers: tuple[int, ...]) -> list[Any]:
    watched = [find_layer(layers, number, "change --layers") for number in numbers]
    for number, layer in zip(numbers, watched, strict=True):
        if layer.kv_sharing_target_layer_name is not None:
            raise UserError(f"layer {number} uses another layer's keys; change --layers")
        if latent_of(layer) and not hasattr(layer, "W_UK_T"):
            backend = type(layer.impl).__name__
            raise UserError(f"{backend} packs the keys' matrices: give another --attention-backend")
    kinds = {(each.num_heads, each.num_kv_heads, dim_of(each), latent_of(each)) for each in watched}
    if len(kinds) > 1:
        raise UserError("the watched layers differ in their heads; give --layers that are alike")
    return watched


def keeping_blocks(layers: list[Any], watched: list[Any]) -> list[Any]:
    """The layers that must keep their blocks past a sliding window, as signals read every row.

    If a watched layer must, all do. Otherwise vLLM would split the layers into many cache groups
    of small blocks, and each block takes a whole page of the shadow cache.
    """
    if not any(layer.sliding_window for layer in watched):
        return []
    mixed = len({layer.sliding_window for layer in layers}) > 1
    if mixed and any("FlashInfer" in type(layer.impl).__name__ for layer in layers):
        raise UserError(
            "FlashInfer cannot keep the blocks of a watched sliding-window layer: "
            "give another --attention-backend, or watch only --layers with full attention"
        )
    return [layer for layer in layers if layer.sliding_window]


def describe(layers: list[Any], numbers: tuple[int, ...], own: dict[int, int], group: int) -> Heads:
    """`own` maps this rank's watched heads to local numbers. `group` is heads per key head."""

    def of_heads(name: str, absent: float) -> tuple[tuple[float, ...], ...] | None:
        values = [logit_term(layer, name) for layer in layers]
        if all(value is None for value in values):
            return None
        return tuple(
            tuple(absent if value is None else float(value[head]) for head in own.values())
            for value in values
        )

    caps = tuple(soft_cap(layer) for layer in layers)
    windows = tuple(layer.sliding_window or 0 for layer in layers)
    return Heads(
        layers=numbers,
        heads=tuple(own),
        key_head_of=tuple(head // group for head in own),
        dim=dim_of(layers[0]),
        scales=tuple(float(layer.impl.scale) for layer in layers),
        soft_caps=caps if any(caps) else None,
        alibi_slopes=of_heads("alibi_slopes", 0),
        sinks=of_heads("sinks", torch.finfo(torch.float32).min),
        sliding_windows=windows if any(windows) else None,
    )


def logit_term(layer: Any, name: str) -> Any:
    """An attribute of the layer's backend, or None. A composite backend has it in its parts."""
    terms = (getattr(part, name, None) for part in layer.impl.get_impl_variants())
    return next((term for term in terms if term is not None), None)


def soft_cap(layer: Any) -> float:
    return float(logit_term(layer, "logits_soft_cap") or 0)


def group_of(layer: Any, groups: list[Any]) -> int:
    """Which of vLLM's cache groups, each with a block table of its own, holds the layer's keys."""
    name = layer.kv_sharing_target_layer_name or layer.layer_name
    return next(i for i, group in enumerate(groups) if name in group.layer_names)
