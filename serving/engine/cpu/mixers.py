"""Layers that vLLM has only compiled kernels for, in torch: linear attention, and experts."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name


def delta_attention(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType
) -> None:
    """The gated delta rule, token by token, in place of vLLM's `cpu_gdn_attention_core`."""
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    # The cache holds each sequence's recent inputs, for the convolution, and its recurrent state.
    batch, (recent, states) = context.attn_metadata[layer.prefix], layer.kv_cache[:2]
    recent = recent if is_conv_state_dim_first() else recent.mT  # [slots, channels, width - 1]
    decays = (-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias)).exp()
    for i, (start, stop) in enumerate(pairwise(batch.non_spec_query_start_loc.tolist())):
        slot = batch.non_spec_state_indices_tensor[i]
        if batch.has_initial_state is not None and not batch.has_initial_state[i]:
            recent[slot], states[slot] = 0, 0
        inputs = torch.cat([recent[slot], mixed_qkv[start:stop].T], 1)
        recent[slot] = inputs[:, stop - start :]
        mixed = F.conv1d(inputs, layer.conv1d.weight, layer.conv1d.bias, groups=len(inputs))
        q, k, v = (part[0].float() for part in layer.rearrange_mixed_qkv(F.silu(mixed).T))
        q, k = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (q, k))
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        state = states[slot].float()  # [heads, value dim, key dim]
        for t, token in enumerate(range(start, stop)):
            state = state * decays[token, :, None, None]
            surprise = v[t, :, :, None] - state @ k[t, :, :, None]
            state = state + b[token, :, None, None].float().sigmoid() * surprise * k[t, :, None]
            core_attn_out[token] = (state @ q[t, :, :, None])[..., 0] * q.shape[-1] ** -0.5
        states[slot] = state


def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def _clamped_swiglu(both: Tensor) -> Tensor:
    """That of gpt-oss, whose gates and values alternate."""
    gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


GATES = {"silu": _swiglu, "swigluoai": _clamped_swiglu}


def mix_experts(
    output: Tensor,
    inputs: Tensor,
    gate_and_up: Tensor,
    down: Tensor,
    first_bias: Tensor | None,
    second_bias: Tensor | None,
    weights: Tensor,
    chosen: Tensor,
    already_weighted: bool,
    activation: str,
    _isa: str,
) -> None:
    """In place of `cpu_fused_moe`. `weights` and `chosen` are [tokens, experts per token]."""
    if activation not in GATES or already_weighted:
        raise NotImplementedError(f"Without a GPU, experts run only with {' or '.join(GATES)}.")
    total = torch.zeros_like(output)  # `output` may share its memory with `inputs`
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        first, second = (
            each if each is None else each[expert] for each in (first_bias, second_bias)
        )
        hidden = GATES[activation](F.linear(inputs[tokens], gate_and_up[expert], first))
        result = F.linear(hidden, down[expert], second) * weights[tokens, places, None]
        total.index_add_(0, tokens, result.to(total.dtype))
    output.copy_(total)
