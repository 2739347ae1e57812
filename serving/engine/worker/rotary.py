"""Finds a model's rotary embedding by trying it: configurations and modules differ too much."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase

from analyzers.rotary import MAX_MISFIT, Rotary, measure_rotary
from serving.engine import patches
from serving.engine.worker.layers import latent_of

TOKEN = 100  # any ordinary token id


@torch.inference_mode()
def probe_rotary(worker: Any, layers: list[Any], watched: list[Any]) -> Rotary | None:
    """Run one token at several positions with attention off: only position changes its keys.

    None if the watched layers have no rotary embedding. Raises if it cannot be measured.
    """
    last = worker.model_config.max_model_len - 1
    positions = [0, *(2**n for n in range(last.bit_length())), last]
    keys = {}

    def record(layer: Any, *inputs: Tensor, output: Tensor, **_: Any) -> Tensor:
        if layer in watched and latent_of(layer):  # only the last part of each head's key turns
            keys[layer] = F.pad(inputs[2], (layer.qk_nope_head_dim, 0))
        elif layer in watched:  # one that shares another's keys may get none
            keys[layer] = inputs[1].clone()
        return output.zero_()

    mixers = [each for each in worker.get_model().modules() if isinstance(each, MambaBase)]
    # Qwen3.5 calls a mixer's `forward_cuda` itself, which runs none of the mixer's hooks.
    ends = [*mixers, *(mixer.out_proj for mixer in mixers if hasattr(mixer, "out_proj"))]
    hooks = [end.register_forward_hook(_zero_output, with_kwargs=True) for end in ends]
    places = torch.tensor(positions, device=worker.device)
    tokens = torch.full_like(places, min(TOKEN, worker.model_config.get_vocab_size() - 1))
    if worker.model_config.uses_mrope:
        places = places.repeat(3, 1)
    originals = [
        _replace(each, partial(record, each) if latent_of(each) else record) for each in layers
    ]
    try:
        each = np.ones(len(positions), np.int32)
        with (
            # Layers that can take adapters must be told that these tokens have none.
            worker.model_runner.maybe_select_dummy_loras(worker.lora_config, each),
            set_forward_context(None, worker.vllm_config, len(positions), skip_compiled=True),
        ):
            worker.get_model()(input_ids=tokens, positions=places, intermediate_tensors=None)
    finally:
        for layer, forward in zip(layers, originals, strict=True):
            _replace(layer, forward)
        for hook in hooks:
            hook.remove()
    found = torch.stack([keys[layer] for layer in watched], 1).float()
    rotary = measure_rotary(found, positions)
    # A model with rotary parameters may leave some layers without them, whose keys do not move.
    expected = getattr(worker.model_config.hf_text_config, "rope_parameters", None)
    moved = (found - found[0]).square().sum() / found.square().sum()
    if expected and not rotary and not moved < MAX_MISFIT:
        raise ValueError("the keys change with their position, but not by a rotation")
    return rotary


def _replace(layer: Any, forward: Callable) -> Callable:
    replace = patches.replace_latent_attention if latent_of(layer) else patches.replace_attention
    return replace(layer, forward)


def _zero_output(_: Any, args: tuple, options: dict[str, Any], result: Any) -> None:
    """Outside a real batch, a hybrid model's other mixers leave their output uninitialised."""
    if result is None:
        result = options["output"] if "output" in options else args[-1]
    (result[0] if isinstance(result, tuple) else result).zero_()
