"""Launches a decoding step. It gives what `sampling` does, and never waits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from analyzers.kernels.ragged import block_for
from analyzers.lsh import sampling
from analyzers.lsh.gpu.attend import attend, merge
from analyzers.lsh.gpu.begin import CENTRES, PART, RANKS, begin
from analyzers.lsh.gpu.rank import rank_keys
from analyzers.lsh.index import BLOCK, PAGE
from analyzers.lsh.sampling import Draw, Lookup

# These, and the limits on registers below, were tuned on an H200.
LOOKED_UP = 2048  # entries of the sorted tables that a program reads at once; no fewer will do
COMPARED = 18  # tables whose unsorted codes a program reads at once
ROWS = 128  # about how many keys one warp fetches; a power of 2
SPLITS = 4, 32  # the fewest and the most warps that share a page's keys
# The bytes of keys, and of values, that a warp fetches at once. With fewer rows than it has
# threads, ptxas waits for some of the loads before it starts the others.
FETCHED = 8192


def decode(
    lookup: Lookup, draw: Draw, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None,
    length: Tensor | int, indexed: Tensor | int, scale: float,
) -> Tensor:  # fmt: skip
    """As `step.decode`. With lengths that are tensors, it launches the same whatever they are."""
    (batch, heads, dim), key_heads, width = q.shape, k.shape[1], v.shape[-1]
    most = length if isinstance(length, int) else k.shape[2]
    length, indexed = (
        torch.full((), n, device=q.device) if isinstance(n, int) else n for n in (length, indexed)
    )
    group, pages, q = heads // key_heads, triton.cdiv(most, PAGE), q.detach().contiguous()
    queries, tables = batch * heads, len(lookup.planes)
    ratio, recent = draw.ratio, min(draw.recent, most)
    block_dim, block_width, block_tables = map(triton.next_power_of_2, (dim, width, tables))

    hashed = q.new_empty((queries, tables), dtype=torch.int32)
    at_least = q.new_empty((queries, RANKS.value), dtype=torch.int32)
    norms, centres, page_parts = lookup.norms, lookup.centres, PAGE // PART.value
    unranked = q.new_empty((batch, pages, PAGE), dtype=torch.uint8)
    to_centres = q.new_empty((queries, pages, PAGE // BLOCK), dtype=torch.float32)
    shown, stride = (None, 0) if visible is None else (visible.view(torch.uint8), visible.stride(0))
    hashing = triton.cdiv(heads, 64) * triton.cdiv(tables, 2)
    begin[batch, hashing + pages * page_parts + pages * key_heads * PAGE // BLOCK // CENTRES.value](
        *(q, lookup.planes, centres, shown, length, indexed, hashed, at_least, unranked),
        *(to_centres, pages, centres.shape[2], stride, recent),
        *(hashing, heads, group, tables, lookup.bits, dim, block_for(dim)),
    )

    ranks, in_order = q.new_empty((queries, pages, PAGE), dtype=torch.uint8), len(lookup.order)
    codes, stand_in = lookup.codes.view(torch.int32), lookup.codes.view(torch.int16)
    order, starts = (lookup.order, lookup.starts) if in_order else (stand_in, stand_in)
    rank_keys[queries, in_order + (pages - in_order) * page_parts](
        *(hashed, order, starts, codes, unranked.view(torch.int32), ranks.view(torch.int32)),
        *(at_least, pages, in_order, codes.shape[-1]),
        *(heads, group, tables, 2**lookup.bits, block_tables, LOOKED_UP // block_tables, COMPARED),
        num_warps=8,
        maxnreg=40,
    )

    splits = min(SPLITS[1], max(SPLITS[0], triton.next_power_of_2(int(ratio * PAGE / ROWS))))
    row_bytes = max(block_dim * k.element_size(), block_width * v.element_size())
    chosen = torch.empty_like(ranks, dtype=torch.int16)
    sums = to_centres.new_empty((queries, pages * splits))
    parts = sums.new_empty((*sums.shape, width))
    offset = sampling.lot_offset(0, draw.seed) - 2**31
    attend[queries, splits, pages](
        *(q, k, v, norms, lookup.chances, length, ranks, at_least, chosen, to_centres, parts, sums),
        *(k.shape[2], norms.shape[2], offset, ratio, scale, splits, group, dim, width),
        *(block_dim, block_width, min(ROWS, max(1, FETCHED // row_bytes))),
        num_warps=1,
        maxnreg=128,
    )
    output = q.new_empty((batch, heads, width))
    merge[queries, triton.cdiv(width, 16)](parts, sums, output, pages * splits, width, 16, 256)
    return output


def sort(codes: Tensor, buckets: int) -> tuple[Tensor, Tensor]:
    ascending, order = codes.short().sort()
    each = torch.arange(buckets + 1, dtype=torch.int16, device=codes.device)
    return order.short(), torch.searchsorted(ascending, each.repeat(*codes.shape[:3], 1)).short()


def store(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, position: int) -> None:
    """Writes one token into `k` and `v`. Torch's own copy to pinned memory would wait."""
    widths = k.shape[3], v.shape[3]
    tensors = keys.detach().contiguous(), values.detach().contiguous(), k, v
    with torch.cuda.device_of(keys):
        _store[(len(k) * k.shape[1],)](
            *tensors, position, k.shape[2], *widths, triton.next_power_of_2(max(widths))
        )


@triton.jit(do_not_specialize=["position", "room"])
def _store(
    keys: tl.tensor, values: tl.tensor, k: tl.tensor, v: tl.tensor, position: int, room: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    head, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_DIM)
    row, in_key, in_value = head * room + position, dims < DIM, dims < WIDTH
    tl.store(k + row * DIM + dims, tl.load(keys + head * DIM + dims, in_key), in_key)
    tl.store(v + row * WIDTH + dims, tl.load(values + head * WIDTH + dims, in_value), in_value)
