"""One decoding step, on whichever device has the query, and the same as an op for torch.compile."""

import json
import math
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from analyzers.lsh import cpu, gpu
from analyzers.lsh.sampling import Draw, Lookup

ALIGNMENT = 256  # of the parts of a packed look-up, in bytes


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


def pack(lookup: Lookup) -> tuple[Tensor, str]:
    """A copy in one tensor, and its layout. A compiled step checks each of its inputs each time."""
    parts = (part.flatten().view(torch.uint8) for part in lookup)
    packed = torch.cat([F.pad(part, (0, -len(part) % ALIGNMENT)) for part in parts])
    return packed, json.dumps([(str(x.dtype).removeprefix("torch."), x.shape) for x in lookup])


def unpack(packed: Tensor, layout: str) -> Lookup:
    """Its parts are views of `packed`."""
    parts, start = [], 0
    for name, shape in json.loads(layout):
        dtype = getattr(torch, name)
        size = math.prod(shape) * dtype.itemsize
        parts.append(packed[start : start + size].view(dtype).view(shape))
        start += size + -size % ALIGNMENT
    return Lookup(*parts)


@torch.library.custom_op("headwatch::lsh_decode", mutates_args=())
def decode_op(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, length: Tensor, indexed: Tensor,
    packed: Tensor, layout: str, ratio: float, recent: int, seed: int, scale: float,
) -> Tensor:  # fmt: skip
    draw = Draw(ratio, recent, seed)
    return decode(unpack(packed, layout), draw, q, k, v, visible, length, indexed, scale)


@decode_op.register_fake
def _output(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty((*q.shape[:2], v.shape[-1]))
