"""One launch for many sequences: a kernel finds each one's tensor by its address, uncopied."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from analyzers.heads import to_device

PAGE = 256  # a history's keys lie in pages of so many rows, which histories share


def addresses(tensors: Sequence[Tensor]) -> Tensor:
    """A table on their device. Each tensor must be contiguous and begin its own allocation."""
    return to_device([tensor.data_ptr() for tensor in tensors], tensors[0].device)


def page_table(keys: Sequence[Sequence[Tensor]]) -> Tensor:
    """The addresses of each sequence's pages, [sequences, most pages]."""
    most = max(map(len, keys))
    table = [[page.data_ptr() for page in pages] + [0] * (most - len(pages)) for pages in keys]
    return to_device(table, keys[0][0].device)


def block_for(size: int) -> int:
    """The least Triton block that holds `size`: a power of two, and at least 16 for `tl.dot`."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def tensor_at(table: tl.tensor, index: int, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(table + index).to(tl.pointer_type(dtype)), 16)
