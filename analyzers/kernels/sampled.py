"""The sampled queries' true attention, and the keys that hashing finds, in one pass over the keys.

A program has a block of one key head's keys and a *quad*: four of its heads, whose 32 sampled
queries are the bits of a word. So a key is compared with all of them at once, and no code or logit
is ever stored. `analyzers.windows` has the torch twin.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from analyzers.heads import Heads, constant
from analyzers.kernels.ragged import PAGE, block_for, page_table, tensor_at
from analyzers.kernels.simhash import hyperplanes

TABLES, SEED = 150, 0  # the same planes for every head, analyzer and run
MIN_COLLISIONS = 2
TABLES_AT_ONCE = 8


class SampledAttention(NamedTuple):
    retrieved: Tensor  # how many keys hashing finds, [batch, layers, heads, queries]
    mass: Tensor  # the true attention on those
    shallow_logits: Tensor  # of the shallowest layer, over its heads: [batch, queries, length]


def attend_sampled_triton(
    heads: Heads, queries: Tensor, distances: Tensor, keys: Sequence[list[Tensor]], centres: Tensor
) -> SampledAttention:
    """The arguments are those of `Windows`, but `keys` are each history's pages."""
    batch, layers, count, n, dim = queries.shape
    device, length, block_d = queries.device, distances.shape[-1], block_for(dim)
    order, back, key_heads, shares = (constant(each, device) for each in _quads(heads))
    quads, planes = len(key_heads), _planes(dim, device)
    grouped = queries.index_select(2, order).contiguous()
    signs = queries.new_empty((batch * layers * quads, len(planes)), dtype=torch.int32)
    _hash_queries[(len(signs),)](grouped, planes, signs, len(planes), dim, block_d, num_stages=2)

    # Each program reads all the planes, so it takes as many keys as fit.
    block, warps = (128, 8) if block_d * queries.itemsize <= 256 else (32, 4)
    blocks = triton.cdiv(length, block)
    parts = centres.new_full((3, batch, layers, 4 * quads, n, blocks), -torch.inf)
    shallow = centres.new_empty((batch, quads, n, length))
    slopes = heads.alibi_slopes and constant(heads.alibi_slopes, device).float()[:, order]
    _attend_sampled[len(signs), blocks](
        *(page_table(keys), centres, key_heads, grouped, distances[:, :, 0].contiguous()),
        *(constant(heads.scales, device), heads.soft_caps and constant(heads.soft_caps, device)),
        heads.reach(device) if heads.sliding_windows else None,
        *(slopes, shares, planes, signs, parts, shallow, length, heads.shallowest),
        *(layers, len(heads.key_heads), quads, dim, block_d, block),
        *(TABLES, len(planes), TABLES_AT_ONCE, PAGE),
        num_warps=warps,
        num_stages=3 if block_d <= 256 else 1,
    )
    parts = parts.index_select(3, back)
    everything, found = parts[:2].logsumexp(-1)
    if heads.sinks:
        everything = everything.logaddexp(constant(heads.sinks, device)[:, :, None])
    hidden = heads.hidden(distances)[:, heads.shallowest if heads.sliding_windows else 0, 0]
    logits = (shallow.sum(1) / count).masked_fill_(hidden, -torch.inf)
    return SampledAttention(parts[2].clamp(min=0).sum(-1), (found - everything).exp(), logits)


@lru_cache(16)
def _quads(heads: Heads) -> tuple[tuple, tuple, tuple, tuple]:
    """The heads' order in quads, its inverse, each quad's key head, and a mask: 0 for padding."""
    order: list[int] = []
    for key in range(len(heads.key_heads)):
        group = [head for head, own in enumerate(heads.key_index) if own == key]
        order += group + group[:1] * (-len(group) % 4)
    back = tuple(order.index(head) for head in range(len(heads.heads)))
    key_heads = tuple(heads.key_index[head] for head in order[::4])
    return tuple(order), back, key_heads, tuple(float(i in back) for i in range(len(order)))


@lru_cache(16)
def _planes(dim: int, device: torch.device) -> Tensor:
    """[planes, padded dim]: one bit of TABLES_AT_ONCE tables after another."""
    planes = hyperplanes(TABLES, dim, SEED, device)
    planes = F.pad(planes, (0, block_for(dim) - dim, 0, 0, 0, -TABLES % TABLES_AT_ONCE))
    return planes.unflatten(0, (-1, TABLES_AT_ONCE)).transpose(1, 2).flatten(0, 2).half()


@triton.jit
def _as_half(vectors: tl.tensor) -> tl.tensor:
    """Scaled to fit float16, which is safe since a vector's length does not change its hash."""
    largest = tl.max(tl.abs(vectors), 1, keep_dims=True)
    return (vectors * tl.div_rn(1.0, tl.maximum(largest, 1e-37))).to(tl.float16)


@triton.jit
def _hash_queries(
    queries: tl.tensor, planes: tl.tensor, signs: tl.tensor,
    PLANES: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A word for each plane: which of the quad's queries do not lie on its positive side."""
    quad, bit, dims = tl.program_id(0).to(tl.int64), tl.arange(0, 32), tl.arange(0, BLOCK_D)
    own = tl.load(queries + (quad * 32 + bit[:, None]) * D + dims, dims[None, :] < D, other=0)
    own = _as_half(own.to(tl.float32))
    for first in range(0, PLANES, 64):
        plane = first + tl.arange(0, 64)
        sides = tl.dot(tl.load(planes + plane[:, None] * BLOCK_D + dims), own.T) <= 0
        tl.store(signs + quad * PLANES + plane, tl.sum(sides.to(tl.int32) << bit[None, :], 1))


@triton.jit(do_not_specialize=["longest", "shallowest"])
def _attend_sampled(
    table: tl.tensor, centres: tl.tensor, key_heads: tl.tensor, queries: tl.tensor,
    positions: tl.tensor, scales: tl.tensor, caps: tl.tensor, reach: tl.tensor, slopes: tl.tensor,
    shares: tl.tensor, planes: tl.tensor, signs: tl.tensor, parts: tl.tensor, shallow: tl.tensor,
    longest: int, shallowest: int,
    LAYERS: tl.constexpr, KEYS: tl.constexpr, QUADS: tl.constexpr, D: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK: tl.constexpr, TABLES: tl.constexpr, PLANES: tl.constexpr,
    WIDTH: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    program, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    sequence, layer, quad = program // (LAYERS * QUADS), program // QUADS % LAYERS, program % QUADS
    bit, dims = tl.arange(0, 32), tl.arange(0, BLOCK_D)[None, :]
    at = tl.load(positions + sequence * 8 + bit % 8)
    last = tl.max(at)
    if first > last:
        return
    vector, rows = layer * KEYS + tl.load(key_heads + quad), (first + tl.arange(0, BLOCK))[:, None]
    page = sequence * tl.cdiv(longest, PAGE) + first // PAGE
    places = tensor_at(table, page, queries.dtype.element_ty) + vector * D + dims
    keys = tl.load(places + rows % PAGE * (LAYERS * KEYS * D), (rows <= last) & (dims < D), 0)

    own = tl.load(queries + (program * 32 + bit[:, None]) * D + dims, dims < D, other=0)
    logits = tl.dot(keys, own.T, input_precision="tf32x3") * tl.load(scales + layer)
    if caps is not None:
        cap = tl.load(caps + layer)
        capped = cap * (2 * tl.sigmoid(2 * logits / tl.where(cap > 0, cap, 1)) - 1)
        logits = tl.where(cap > 0, capped, logits)
    if slopes is not None:
        logits -= tl.load(slopes + (layer * QUADS + quad) * 4 + bit // 8) * (at[None, :] - rows)
    if layer == shallowest:
        sums = tl.sum(tl.reshape(logits * tl.load(shares + quad * 4 + bit // 8), (BLOCK, 4, 8)), 1)
        query = (sequence * QUADS + quad) * 8 + tl.arange(0, 8)[None, :]
        tl.store(shallow + query * longest + rows, sums, mask=rows <= last)

    centre = tl.load(centres + (sequence * LAYERS * KEYS + vector) * D + dims, dims < D, other=0)
    centred = _as_half(centre - keys.to(tl.float32))
    words = _collide_twice(centred, planes, signs + program * PLANES, TABLES, PLANES, WIDTH)
    visible = rows <= at[None, :]
    if reach is not None:
        visible &= at[None, :] - rows < tl.load(reach + layer)
    found = visible & ((words[:, None] >> bit[None, :]) & 1 != 0)
    top = tl.max(tl.where(visible, logits, -3e38), 0)
    weights = tl.exp(tl.where(visible, logits - top, -float("inf")))
    size = tl.num_programs(0).to(tl.int64) * 32 * tl.num_programs(1)
    parts += (program * 32 + bit) * tl.num_programs(1) + tl.program_id(1)
    tl.store(parts, top + tl.log(tl.sum(weights, 0)))
    tl.store(parts + size, top + tl.log(tl.sum(tl.where(found, weights, 0), 0)))
    tl.store(parts + 2 * size, tl.sum(found.to(tl.float32), 0))


@triton.jit
def _collide_twice(
    keys: tl.tensor, planes: tl.tensor, signs: tl.tensor,
    TABLES: tl.constexpr, PLANES: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A word for each key: the queries whose code it has in two tables or more.

    `keys` come negated, so that a product's sign bit is the bit of the code.
    """
    ROWS: tl.constexpr = keys.shape[0]
    column, dims = tl.arange(0, 8 * WIDTH)[None, :], tl.arange(0, keys.shape[1])[:, None]
    once = tl.zeros((ROWS, WIDTH), tl.int32)
    twice = tl.zeros_like(once)
    for first in range(0, PLANES, 8 * WIDTH):
        plane = first + column
        words = tl.load(signs + plane)
        sides = tl.dot(keys, tl.load(planes + plane * keys.shape[1] + dims))
        agree = words ^ (sides.to(tl.int32, bitcast=True) >> 31)
        agree = tl.permute(tl.reshape(agree, (ROWS, 2, 2, 2, WIDTH)), (0, 4, 1, 2, 3))
        for _ in tl.static_range(3):  # over a table's eight bits
            half, other = tl.split(agree)
            agree = half & other
        agree = tl.where(first // 8 + tl.arange(0, WIDTH)[None, :] < TABLES, agree, 0)
        twice |= once & agree
        once |= agree
    return tl.reduce((once, twice), 1, _count_to_two)[1]


@triton.jit
def _count_to_two(
    once: tl.tensor, twice: tl.tensor, other_once: tl.tensor, other_twice: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return once | other_once, twice | other_twice | (once & other_once)
