"""One launch for many sequences: a kernel finds each one's tensor by its address, uncopied."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor


def addresses(tensors: Sequence[Tensor]) -> Tensor:
    """Of contiguous tensors that each begin their own allocation."""
    table = torch.tensor([tensor.data_ptr() for tensor in tensors])
    return table.to(tensors[0].device, non_blocking=True)


def block_for(size: int) -> int:
    """Blocks are powers of two, and a matrix product needs 16."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def tensor_at(table: tl.tensor, index: int, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(table + index).to(tl.pointer_type(dtype)), 16)
