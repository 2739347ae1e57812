"""Half-precision products in float32, for a CPU that has no instructions for them.

Torch's own are several times as slow there. The stored weights stay in half precision.
"""

from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from analyzers.kernels.cpu import CARRIERS, compiled, parallel, use_torch_threads, widen

INSTRUCTIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}  # in the names of capabilities
TILE = 2**19  # weights widened at once: few enough to stay in the CPU's cache for their product
FEW_TOKENS = 16  # up to so many tokens, it is faster to widen each weight as it is read


def is_emulated(dtype: torch.dtype) -> bool:
    found = [name for name, present in torch.cpu.get_capabilities().items() if present]
    return dtype in INSTRUCTIONS and not any(INSTRUCTIONS[dtype] in name for name in found)


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    tokens = x.numel() // x.shape[-1]
    if tokens <= 1:  # memory bandwidth is then the limit, so widening gains nothing
        return F.linear(x, weight, bias)
    wide = x.float().reshape(tokens, -1)
    if tokens <= FEW_TOKENS:
        output = wide.new_empty(tokens, len(weight))
        use_torch_threads()
        _multiply(output.numpy(), wide.numpy(), weight.view(CARRIERS[weight.dtype]).numpy())
    else:
        tiles = weight.split(max(1, TILE // weight.shape[1]))
        output = torch.cat([F.linear(wide, tile.float()) for tile in tiles], -1)
    return (output if bias is None else output.add_(bias)).to(x.dtype).view(*x.shape[:-1], -1)


@parallel
def _multiply(output: Any, x: Any, weight: Any) -> None:
    for n in numba.prange(len(weight)):
        _column(output, x, weight, n)


@compiled
def _column(output: Any, x: Any, weight: Any, n: int) -> None:
    """Column `n` of the product. Each widened weight serves four tokens, padded with the last."""
    last = len(x) - 1
    for a in range(0, len(x), 4):
        b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
        sum_a = sum_b = sum_c = sum_d = np.float32(0)
        for i in range(x.shape[1]):
            wide = widen(weight[n, i])
            sum_a += x[a, i] * wide
            sum_b += x[b, i] * wide
            sum_c += x[c, i] * wide
            sum_d += x[d, i] * wide
        output[a, n], output[b, n], output[c, n], output[d, n] = sum_a, sum_b, sum_c, sum_d
