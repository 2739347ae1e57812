"""One decoding step, on whichever device has the query, and the same as an op for torch.compile."""

from types import ModuleType

import torch
from torch import Tensor

from analyzers.lsh import cpu, gpu
from analyzers.lsh.sampling import Draw, Lookup


def kernels_for(tensor: Tensor) -> ModuleType:
    return gpu if tensor.is_cuda else cpu


def has_kernels(keys: Tensor, values: Tensor) -> bool:
    return (keys.is_cpu or keys.is_cuda) and {keys.dtype, values.dtype} <= cpu.CARRIERS.keys()


def is_plain(mask: Tensor | None) -> bool:
    """Whether the kernels take it."""
    return mask is None or (mask.dtype == torch.bool and mask.shape[1] == 1)


def decode(
    lookup: Lookup, draw: Draw, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None,
    length: Tensor | int, indexed: Tensor | int, scale: float,
) -> Tensor:  # fmt: skip
    """`q` is [batch, heads, dim]. `k` and `v` are contiguous, and may be longer than `length`.

    `visible` is [batch, length or more], or None for all keys. `lookup` has the first `indexed`
    keys, and all later ones are read. For a `q` on a GPU, `k`, `v` and the sorted tables may be in
    pinned CPU memory.
    """
    if visible is not None and visible.stride(1) != 1:
        visible = visible.contiguous()
    with torch.cuda.device_of(q):
        return kernels_for(q).decode(lookup, draw, q, k, v, visible, length, indexed, scale)


@torch.library.custom_op("headwatch::lsh_decode", mutates_args=())
def decode_op(
    lookup: list[Tensor], ratio: float, recent: int, seed: int, q: Tensor, k: Tensor, v: Tensor,
    visible: Tensor | None, length: Tensor, indexed: Tensor, scale: float,
) -> Tensor:  # fmt: skip
    draw = Draw(ratio, recent, seed)
    return decode(Lookup(*lookup), draw, q, k, v, visible, length, indexed, scale)


@decode_op.register_fake
def _output(
    lookup: list[Tensor], ratio: float, recent: int, seed: int, q: Tensor, k: Tensor, v: Tensor,
    *_: object,
) -> Tensor:  # fmt: skip
    return q.new_empty((*q.shape[:2], v.shape[-1]))
