"""One decoding step on the CPU, compiled by Numba. It gives what `sampling` does.

Collisions come from sorted tables, and only the sampled keys and values are fetched. Torch has no
operation that reads scattered rows without first copying them.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from analyzers.kernels.cpu import CARRIERS, compiled, parallel, use_torch_threads, widen
from analyzers.kernels.simhash import BITS
from analyzers.lsh import sampling
from analyzers.lsh.index import BLOCK, PAGE, SINKS
from analyzers.lsh.sampling import COSINES, KEY_STEP, MIN_CHANCE, Draw, Lookup

AHEAD = 8  # a row is prefetched this many rows before it is read
ALWAYS = 255  # stands for the count of collisions of a key that is always read


def decode(
    lookup: Lookup, draw: Draw, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None,
    length: Tensor | int, indexed: Tensor | int, scale: float,
) -> Tensor:  # fmt: skip
    """As `step.decode`."""
    length, indexed, wide = int(length), int(indexed), q.detach().float()
    shown = (
        np.ones((len(q), length), bool)
        if visible is None
        else visible[:, :length].contiguous().numpy()
    )
    output = wide.new_empty((*q.shape[:2], v.shape[-1]))
    tensors = output, wide, k.view(CARRIERS[k.dtype]), v.view(CARRIERS[v.dtype])
    arrays = (x.detach().contiguous().numpy() for x in (*tensors, *lookup))
    use_torch_threads()
    offset = sampling.lot_offset(length - 1, draw.seed)
    _decode(
        *arrays, lookup.bits, shown, min(length - draw.recent, indexed), draw.ratio, offset, scale
    )
    return output.to(q.dtype)


def sort(codes: Tensor, buckets: int) -> tuple[Tensor, Tensor]:
    order = torch.empty(codes.shape, dtype=torch.int16)
    starts = torch.zeros((*codes.shape[:3], buckets + 1), dtype=torch.int16)
    _sort(*(x.flatten(0, 2).numpy() for x in (codes, order, starts)))
    return order, starts


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return types.void(types.intp), generate


@compiled
def _fetch(rows: Any, row: int) -> None:
    size = rows.strides[0]
    for line in range(0, size, 64):
        _prefetch(np.intp(rows.ctypes.data) + row * size + line)


@compiled
def _dot(query: Any, rows: Any, row: int) -> Any:
    total = np.float32(0)
    for i in range(len(query)):
        total += query[i] * widen(rows[row, i])
    return total


@compiled
def _sort(codes: Any, order: Any, starts: Any) -> None:
    for table in range(len(codes)):
        for code in codes[table]:
            starts[table, code + 1] += 1
        starts[table] = np.cumsum(starts[table])
        places = starts[table].copy()
        for key, code in enumerate(codes[table]):
            order[table, places[code]] = key
            places[code] += 1


@compiled
def _hash(query: Any, planes: Any, bits: int) -> Any:
    """As `Index.hash`."""
    own = np.zeros(len(planes), np.uint8)
    for table in range(len(planes)):
        for bit in range(bits):
            own[table] |= (_dot(query, planes[table], BITS - bits + bit) > 0) << bit
    return own


@compiled
def _count_page(counts: Any, own: Any, order: Any, starts: Any) -> None:
    for table, code in enumerate(own):
        _prefetch(np.intp(order.ctypes.data) + 2 * (table * PAGE + starts[table, code]))
    for table, code in enumerate(own):
        for key in order[table, starts[table, code] : starts[table, code + 1]]:
            counts[np.uint16(key)] += 1


@compiled
def _rank(counts: Any, visible: Any, first_recent: int) -> None:
    """`counts` become 0 for a hidden key, ALWAYS for one that is read anyway, or else 1 more."""
    for j in range(len(counts)):
        counts[j] = (counts[j] + 1) * visible[j]
    for j in range(max(0, first_recent), len(counts)):
        counts[j] = ALWAYS * visible[j]
    j = sinks = 0
    while sinks < SINKS and j < len(counts):
        counts[j] = ALWAYS * visible[j]
        j, sinks = j + 1, sinks + visible[j]


@compiled
def _choose(counts: Any, ratio: float, offset: int) -> Any:
    """Takes ranked `counts`. Returns the keys to read, the level and the share."""
    level, always = 0, _at_least(counts, ALWAYS)
    wide, narrow = _at_least(counts, 1) - always, _at_least(counts, 2) - always
    room = max(ratio * (wide + always) - always, ratio / 2 * wide)
    while narrow > room:
        level += 1
        wide, narrow = narrow, _at_least(counts, level + 2) - always
    share = (room - narrow) / (wide - narrow) if wide > narrow else 1.0
    chosen, n = np.empty(wide + always + 1, np.uint32), 0
    for j in range(len(counts)):  # without a branch, which could not be predicted
        chosen[np.uint64(n)] = j
        n += counts[j] > level
    taken = 0
    for key in chosen[:n]:
        chosen[taken] = key
        lot = (np.int64(key) * KEY_STEP + offset) & 0xFFFFFFFF
        taken += (counts[key] > level + 1) | (lot < share * 2**32)
    return chosen[:taken], level, share


@compiled
def _at_least(counts: Any, least: int) -> int:
    total, bound = np.uint32(0), np.uint8(least)
    for j in range(len(counts)):
        total = np.uint32(total + np.uint32(counts[j] >= bound))
    return int(np.int64(total))


@compiled
def _mix(output: Any, logits: Any, chosen: Any, values: Any) -> None:
    output[:] = 0
    if len(chosen):
        weights = np.exp(logits - logits.max())
        weights /= weights.sum()
        for n, key in enumerate(chosen):
            _fetch(values, chosen[min(n + AHEAD, len(chosen) - 1)])
            weight = weights[n]
            for i in range(len(output)):
                output[i] += weight * widen(values[key, i])


@parallel
def _decode(
    output: Any, q: Any, k: Any, v: Any, order: Any, starts: Any, codes: Any, norms: Any,
    centres: Any, planes: Any, chances: Any, bits: int, visible: Any, first_recent: int,
    ratio: float, offset: int, scale: float,
) -> None:  # fmt: skip
    heads = q.shape[1]
    for task in numba.prange(len(q) * heads):
        b, head = np.int64(task) // heads, np.int64(task) % heads
        g, own = head // (heads // k.shape[1]), _hash(q[b, head], planes, bits)
        counts = np.zeros(visible.shape[1], np.uint8)
        for page in range(len(order)):
            _count_page(counts[page * PAGE :], own, order[page, b, g], starts[page, b, g])
        _count_rest(counts, own, codes[b, g], len(order) * PAGE, max(0, first_recent))
        _rank(counts, visible[b], first_recent)
        chosen, level, share = _choose(counts, ratio, offset)
        key_side = k[b, g], norms[b, g], centres[b, g]
        logits = _logits(q[b, head], key_side, chosen, counts, chances[level:], share, scale)
        _mix(output[b, head], logits, chosen, v[b, g])


@compiled
def _count_rest(counts: Any, own: Any, codes: Any, start: int, stop: int) -> None:
    """Count the collisions of the keys after the last full page, which have no sorted tables."""
    rest = counts[start:stop]
    for table, code in enumerate(own):
        theirs = codes[table][: len(rest)]
        for j in range(len(rest)):
            rest[j] += theirs[j] == code


@compiled
def _logits(
    query: Any, key_side: Any, chosen: Any, ranks: Any, chances: Any, share: float, scale: float
) -> Any:
    """`chances` start at the query's level."""
    keys, norms, centres = key_side
    logits = np.empty(len(chosen), np.float32)
    table = np.log(np.maximum(share * chances[0] + (1 - share) * chances[1], MIN_CHANCE))
    length, block, to_centre = np.sqrt(np.sum(query * query)), -1, np.float32(0)
    for n, key in enumerate(chosen):
        _fetch(keys, chosen[min(n + AHEAD, len(chosen) - 1)])
        product = _dot(query, keys, key)
        logits[n] = product * scale
        if ranks[key] != ALWAYS:
            if key // BLOCK != block:
                block = key // BLOCK
                to_centre = _dot(query, centres, block)
            cosine = (product - to_centre) / (length * norms[key])
            cosine = 0 if np.isnan(cosine) else min(1, max(-1, cosine))
            logits[n] -= table[int((cosine + 1) * (COSINES / 2) + 0.5)]
    return logits
