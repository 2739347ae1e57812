"""One decoding step on a GPU, in Triton. It gives what `sampling` does, and never waits.

The queries are hashed and multiplied with the centres, and each sequence's mask is read once.
For each head and page, one program counts collisions from the sorted tables. Many programs
of one warp then choose their keys and fetch them, so that one chooses while others wait for memory.
The results are merged by their log-sum-exp.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from analyzers.kernels.simhash import BITS, equal_bytes
from analyzers.lsh import sampling
from analyzers.lsh.index import BLOCK, PAGE, SINKS
from analyzers.lsh.sampling import Draw, Lookup
from analyzers.lsh.tally import add_ones, new_tally, read_words

LOOKED_UP = 4096  # entries of the sorted tables that a program reads at once; at least 2,048
PAGE_WARPS = 8  # warps of a program that ranks keys
COMPARED = 18  # tables whose unsorted codes such a program reads at once
ROWS = 128  # about how many keys one warp fetches; a power of 2
SPLITS = 4, 32  # the fewest and the most warps that share a page's keys
# The bytes of keys, and of values, that it fetches at once. With fewer rows than the warp has
# threads, ptxas waits for some of the loads before it starts the others.
FETCHED = 8192
PART = tl.constexpr(1024)  # keys of a mask, or of unsorted codes, for one program; divides PAGE
# A key's rank is 0 if it is hidden, ALWAYS if it is read anyway, or else 1 more than its count.
ALWAYS, RANKS = tl.constexpr(255), tl.constexpr(256)
ONES = tl.constexpr(0x01010101)  # four keys' codes, flags or ranks are one word
_BITS, _BLOCK, _PAGE, _SINKS = map(tl.constexpr, (BITS, BLOCK, PAGE, SINKS))
_COSINES, _KEY_STEP, _QUERY_STEP, _MIN_CHANCE = map(
    tl.constexpr, (sampling.COSINES, sampling.KEY_STEP, sampling.QUERY_STEP, sampling.MIN_CHANCE)
)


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
    _hash[triton.cdiv(queries, 64), triton.cdiv(tables, 2)](
        *(q, lookup.planes, hashed, at_least, queries, tables, lookup.bits, dim, max(16, block_dim))
    )

    norms, centres, page_parts = lookup.norms, lookup.centres, PAGE // PART.value
    unranked = q.new_empty((batch, pages, PAGE), dtype=torch.uint8)
    to_centres = q.new_empty((queries, pages, PAGE // BLOCK), dtype=torch.float32)
    shown, stride = (None, 0) if visible is None else (visible.view(torch.uint8), visible.stride(0))
    _survey[batch * key_heads, pages * page_parts](
        *(q, centres, shown, length, indexed, unranked, to_centres, centres.shape[2], stride),
        *(recent, key_heads, group, dim, block_dim),
        num_warps=1,
    )

    ranks, in_order = q.new_empty((queries, pages, PAGE), dtype=torch.uint8), len(lookup.order)
    codes, stand_in = lookup.codes.view(torch.int32), lookup.codes.view(torch.int16)
    order, starts = (lookup.order, lookup.starts) if in_order else (stand_in, stand_in)
    _rank[queries, in_order + (pages - in_order) * page_parts](
        *(hashed, order, starts, codes, unranked.view(torch.int32), ranks.view(torch.int32)),
        *(at_least, pages, in_order, codes.shape[-1]),
        *(heads, group, tables, 2**lookup.bits, block_tables, LOOKED_UP // block_tables, COMPARED),
        num_warps=PAGE_WARPS,
    )

    splits = min(SPLITS[1], max(SPLITS[0], triton.next_power_of_2(int(ratio * PAGE / ROWS))))
    row_bytes = max(block_dim * k.element_size(), block_width * v.element_size())
    chosen = torch.empty_like(ranks, dtype=torch.int16)
    sums = to_centres.new_empty((queries, pages * splits))
    parts = sums.new_empty((*sums.shape, width))
    offset = sampling.lot_offset(0, draw.seed) - 2**31
    _attend[queries, splits, pages](
        *(q, k, v, norms, lookup.chances, length, ranks, at_least, chosen, to_centres, parts, sums),
        *(k.shape[2], norms.shape[2], offset, ratio, scale, splits, group, dim, width),
        *(block_dim, block_width, min(ROWS, max(1, FETCHED // row_bytes))),
        num_warps=1,
    )
    output = q.new_empty((batch, heads, width))
    _merge[queries, triton.cdiv(width, 16)](parts, sums, output, pages * splits, width, 16, 256)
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


@triton.jit
def _hash(
    q: tl.tensor, planes: tl.tensor, hashed: tl.tensor, at_least: tl.tensor, queries: int,
    TABLES: tl.constexpr, KEPT_BITS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """As `Index.hash`, with the same rounding, for 64 queries and 2 tables. Clears `at_least`."""
    rows, dims = (tl.program_id(0) * 64 + tl.arange(0, 64))[:, None], tl.arange(0, BLOCK_DIM)
    plane = (tl.program_id(1) * 2 * _BITS + tl.arange(0, 2 * _BITS))[None, :]
    vectors = tl.load(q + rows * DIM + dims[None, :], (rows < queries) & (dims[None, :] < DIM), 0)
    inside = (plane < TABLES * _BITS) & (dims[:, None] < DIM)
    normals = tl.load(planes + plane * DIM + dims[:, None], inside, 0)
    bits = (tl.dot(vectors.to(tl.float32), normals) > 0).to(tl.int32) << (plane % _BITS)
    code = tl.sum(tl.reshape(bits, (64, 2, _BITS)), 2) >> (_BITS - KEPT_BITS)
    table = (tl.program_id(1) * 2 + tl.arange(0, 2))[None, :]
    tl.store(hashed + rows * TABLES + table, code, (rows < queries) & (table < TABLES))
    for first in range(tl.program_id(1) * 8, RANKS, tl.num_programs(1) * 8):
        tl.store(at_least + rows * RANKS + first + tl.arange(0, 8)[None, :], 0, rows < queries)


@triton.jit
def _after_sinks(visible: tl.tensor, length: int) -> tl.tensor:
    """The position after the first few keys that are visible."""
    first, seen, stop = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.full((), 1, tl.int32)
    while (seen < _SINKS) & (first < length):
        keys = first + tl.arange(0, PART // 4)
        shown = tl.load(visible + keys, keys < length, 0).to(tl.int32)
        stop += tl.sum((seen + tl.cumsum(shown) < _SINKS).to(tl.int32))
        first, seen = first + PART // 4, seen + tl.sum(shown)
    return stop


@triton.jit(do_not_specialize=["centre_room", "visible_stride", "recent"])
def _survey(
    q: tl.tensor, centres: tl.tensor, visible: tl.tensor, lengths: tl.tensor, indexed: tl.tensor,
    unranked: tl.tensor, to_centres: tl.tensor, centre_room: int, visible_stride: int, recent: int,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """For a part of a key head's keys, multiplies the centres with each of its queries. For the
    first key head, it also writes the ranks that those keys have in all heads with no collision."""
    key_head, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    blocks = part * (PART // _BLOCK) + tl.arange(0, PART // _BLOCK)
    dims, sequence = tl.arange(0, BLOCK_DIM)[None, :], key_head // KEY_HEADS
    centres += (key_head * centre_room + blocks[:, None]) * DIM
    own = tl.load(centres + dims, (blocks[:, None] < centre_room) & (dims < DIM), 0)
    if key_head % KEY_HEADS == 0:
        keys, length = part * PART + tl.arange(0, PART), tl.load(lengths).to(tl.int32)
        first_recent = tl.minimum(length - recent, tl.load(indexed).to(tl.int32))
        if visible is None:
            shown, sinks = keys < length, _SINKS
        else:
            row = visible + sequence * visible_stride
            shown, sinks = tl.load(row + keys, keys < length, 0) != 0, _after_sinks(row, length)
        rank = tl.where(shown, tl.where((keys < sinks) | (keys >= first_recent), ALWAYS, 1), 0)
        tl.store(unranked + sequence * parts * PART + keys, rank.to(tl.uint8))
    for member in tl.static_range(GROUP):
        head = key_head * GROUP + member
        query = tl.load(q + head * DIM + dims, dims < DIM, 0).to(tl.float32)
        tl.store(to_centres + head * parts * (PART // _BLOCK) + blocks, tl.sum(query * own, 1))


@triton.jit(do_not_specialize=["pages", "sorted_pages"])
def _rank(
    hashed: tl.tensor, order: tl.tensor, starts: tl.tensor, codes: tl.tensor, unranked: tl.tensor,
    ranks: tl.tensor, at_least: tl.tensor, pages: int, sorted_pages: int, code_words: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, TABLES: tl.constexpr, BUCKETS: tl.constexpr,
    BLOCK_TABLES: tl.constexpr, SLOTS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """Ranks a sorted page's keys, or a part of those after the sorted pages."""
    head, page = tl.program_id(0).to(tl.int64), tl.program_id(1)
    hashed, at_least = hashed + head * TABLES, at_least + head * RANKS
    ranks += (head * pages + tl.minimum(page, sorted_pages)) * (_PAGE // 4)
    unranked += (head // HEADS * pages + tl.minimum(page, sorted_pages)) * (_PAGE // 4)
    if page < sorted_pages:
        first_table = (page * tl.num_programs(0) + head) // GROUP * TABLES
        order, starts = order + first_table * _PAGE, starts + first_table * (BUCKETS + 1)
        found = _look_up(hashed, order, starts, ranks, TABLES, BUCKETS, BLOCK_TABLES, SLOTS)
        whole = tl.arange(0, _PAGE // 4)
        _add_counts(tl.load(unranked + whole), found, ranks + whole, at_least)
    else:
        words = (page - sorted_pages) * (PART // 4) + tl.arange(0, PART // 4)
        least, counts = tl.load(unranked + words), tl.zeros((PART // 4,), tl.int32)
        codes += head // GROUP * TABLES * code_words
        needed = (least != 0) & (words < code_words)
        if tl.max(needed.to(tl.int32)) > 0:
            for table in tl.range(TABLES, loop_unroll_factor=AT_ONCE):
                theirs = tl.load(codes + table * code_words + words, needed, 0)
                counts += equal_bytes(tl.load(hashed + table) * ONES, theirs)
        _add_counts(least, counts, ranks + words, at_least)


@triton.jit
def _look_up(
    hashed: tl.tensor, order: tl.tensor, starts: tl.tensor, spare: tl.tensor,
    TABLES: tl.constexpr, BUCKETS: tl.constexpr, BLOCK_TABLES: tl.constexpr, SLOTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In each key's byte: how many of the query's buckets it is in. A thread reads 8 entries at
    once, so the reading of a bucket begins at a multiple of 8."""
    table = tl.arange(0, BLOCK_TABLES)[:, None]
    bucket = starts + table * (BUCKETS + 1) + tl.load(hashed + table, table < TABLES, 0)
    start = tl.load(bucket, table < TABLES, 0).to(tl.int32)
    stop = tl.load(bucket + 1, table < TABLES, 0).to(tl.int32)
    first, last = start // 8 * 8, (stop + 7) // 8 * 8
    tally = new_tally(spare)
    for step in range(0, tl.max(last - first), SLOTS):
        slots = first + step + tl.arange(0, SLOTS)[None, :]
        keys = tl.load(order + (table * _PAGE + slots), slots < last).to(tl.int32)
        keys = tl.where((slots >= start) & (slots < stop), keys, -1)
        add_ones(tally, tl.reshape(keys, (BLOCK_TABLES * SLOTS,), can_reorder=True))
    return read_words(tally)


@triton.jit
def _total(flags: tl.tensor) -> tl.tensor:
    """The sum of the words' bytes, each 0 or 1."""
    if flags.numel > PART // 4:  # a thread's words can be added first
        flags = tl.sum(tl.reshape(flags, (flags.numel // 4, 4)), 1)
    return tl.sum((flags * ONES) >> 24)


@triton.jit
def _add_counts(least: tl.tensor, counts: tl.tensor, ranks: tl.tensor, at_least: tl.tensor) -> None:
    """Writes the ranks. `at_least` gains the keys to sample from that have each rank or more, and
    at ALWAYS the exact ones."""
    exact = (least >> 7) & ONES
    sampled = (least & ONES) ^ exact
    found = least + (counts & (sampled * 255))
    tl.store(ranks, found)
    each, rank, left = tl.arange(0, RANKS), tl.full((), 1, tl.int32), _total(sampled)
    totals = tl.where(each == ALWAYS, _total(exact), 0)
    while left > 0:
        totals = tl.where(each == rank, left, totals)
        left -= _total(equal_bytes(found, rank * ONES))
        rank += 1
    tl.atomic_add(at_least + each, totals, totals > 0, sem="relaxed")


@triton.jit
def _level(at_least: tl.tensor, ratio: float) -> tuple[tl.tensor, tl.tensor]:
    """The count of collisions at which the budget ends, and the share that is read there."""
    rank = tl.arange(0, RANKS)
    found = tl.load(at_least + rank)
    others, exact = tl.load(at_least + 1).to(tl.float64), tl.load(at_least + ALWAYS).to(tl.float64)
    room = tl.maximum((others + exact) * ratio - exact, others * ratio / 2)
    level = tl.sum(((found > room) & (rank > 1) & (rank < ALWAYS)).to(tl.int32))
    above = tl.load(at_least + level + 2)
    tied = tl.load(at_least + level + 1) - above
    return level, tl.where(tied > 0, (room - above) / tl.maximum(tied, 1), 1.0)


@triton.jit
def _choose(
    ranks: tl.tensor, chosen: tl.tensor, level: tl.tensor, share: tl.tensor, first_lot: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Lists this program's keys that are read, and gives their number. The page's programs take 32
    keys in turn, since the keys that a query reads often lie together."""
    runs, bits = tl.arange(0, _PAGE // SPLITS // 16), tl.arange(0, 16)[None, :]
    firsts = (runs // 2 * SPLITS + tl.program_id(1)) * 32 + runs % 2 * 16
    places = firsts[:, None] + bits
    lots = places.to(tl.uint32) * _KEY_STEP + first_lot.to(tl.uint32)
    winning = tl.ceil(share * 2.0**32).to(tl.int64)
    drawn = (lots <= (tl.minimum(winning, 2**32) - 1).to(tl.uint32)) & (winning > 0)
    read = tl.load(ranks + places).to(tl.int32) > tl.where(drawn, level, level + 1)
    # For each run of 16 keys: a bit for each one that is read, and above those their number.
    flags = tl.sum(tl.where(read, (1 << bits) + (1 << 16), 0), 1)
    flags, found = flags & 0xFFFF, flags >> 16
    slots = tl.cumsum(found) - found
    for taken in range(tl.max(found)):
        lowest = flags & -flags
        bit = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # its exponent
        tl.store(chosen + slots + taken, (firsts + bit).to(tl.int16), flags > 0)
        flags ^= lowest
    tl.debug_barrier()  # other threads read the list
    return tl.sum(found)


@triton.jit(do_not_specialize=["key_room", "norm_room", "offset"])
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, norms: tl.tensor, chances: tl.tensor,
    lengths: tl.tensor, ranks: tl.tensor, at_least: tl.tensor, chosen: tl.tensor,
    to_centres: tl.tensor, parts: tl.tensor, sums: tl.tensor, key_room: int, norm_room: int,
    offset: int, ratio: float, scale: float, SPLITS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
    GATHERED: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the attention over some of a page's chosen keys, and their logits' log-sum-exp."""
    head, first = tl.program_id(0).to(tl.int64), tl.program_id(2) * _PAGE
    page = head * tl.num_programs(2) + tl.program_id(2)
    part, row = page * SPLITS + tl.program_id(1), head // GROUP * key_room + first
    k, v, norms = k + row * DIM, v + row * WIDTH, norms + head // GROUP * norm_room + first
    ranks, chosen = ranks + page * _PAGE, chosen + part * (_PAGE // SPLITS)
    to_centres += page * (_PAGE // _BLOCK)
    level, share = _level(at_least + head * RANKS, ratio)
    first_lot = (tl.load(lengths).to(tl.int64) - 1) * _QUERY_STEP + offset + 2**31
    first_lot += first.to(tl.int64) * _KEY_STEP
    count = _choose(ranks, chosen, level, share, first_lot, SPLITS)
    chances, share = chances + level * (_COSINES + 1), share.to(tl.float32)
    dims, widths = tl.arange(0, BLOCK_DIM)[None, :], tl.arange(0, BLOCK_WIDTH)
    slots = tl.arange(0, GATHERED)
    listed = tl.load(chosen + slots, slots < count, 0).to(tl.int32)
    query = tl.load(q + head * DIM + dims, dims < DIM, 0).to(tl.float32)
    size = tl.sqrt(tl.sum(query * query))
    top, total, mixed = float("-inf"), 0.0, tl.zeros((BLOCK_WIDTH,), tl.float32)
    for start in range(0, count, GATHERED):
        slots = start + tl.arange(0, GATHERED)
        keys, rows, inside = listed, listed[:, None], slots < count
        vectors = tl.load(k + (rows * DIM + dims), inside[:, None] & (dims < DIM), 0)
        values = tl.load(v + (rows * WIDTH + widths), inside[:, None] & (widths < WIDTH), 0)
        sampled = tl.load(ranks + keys, inside, 0) != ALWAYS
        norm = tl.load(norms + keys, inside & (first + keys < norm_room), 1)
        own = tl.load(to_centres + keys // _BLOCK, inside, 0)
        listed = tl.load(chosen + slots + GATHERED, slots + GATHERED < count, 0).to(tl.int32)
        products = tl.sum(query * vectors.to(tl.float32), 1)
        cosines = (products - own) / (size * norm)
        cosines = tl.clamp(tl.where(cosines == cosines, cosines, 0), -1, 1)
        cells = chances + ((cosines + 1) * (_COSINES / 2) + 0.5).to(tl.int32)
        chance = share * tl.load(cells) + (1 - share) * tl.load(cells + _COSINES + 1)
        logits = products * scale - tl.where(sampled, tl.log(tl.maximum(chance, _MIN_CHANCE)), 0)
        logits = tl.where(inside, logits, float("-inf"))
        higher = tl.maximum(top, tl.max(logits))
        weights, rescale = tl.exp(logits - higher), tl.exp(top - higher)
        mixed = mixed * rescale + tl.sum(weights[:, None] * values.to(tl.float32), 0)
        top, total = higher, total * rescale + tl.sum(weights)
    total = tl.where(total == 0, 1.0, total)
    tl.store(parts + part * WIDTH + widths, mixed / total, widths < WIDTH)
    tl.store(sums + part, top + tl.log(total))


@triton.jit(do_not_specialize=["count"])
def _merge(
    parts: tl.tensor, sums: tl.tensor, output: tl.tensor, count: int, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    head, widths = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    top, total, mixed = -3e38, 0.0, tl.zeros((COLUMNS,), tl.float32)  # less than any logit
    for start in range(0, count, AT_ONCE):
        part = start + tl.arange(0, AT_ONCE)
        rows, inside = head * count + part, part < count
        places = parts + rows[:, None] * WIDTH + widths
        each = tl.load(places, inside[:, None] & (widths < WIDTH), 0)
        logs = tl.load(sums + rows, inside, float("-inf"))
        higher = tl.maximum(top, tl.max(logs))
        weights, rescale = tl.exp(logs - higher), tl.exp(top - higher)
        mixed = mixed * rescale + tl.sum(weights[:, None] * each, 0)
        top, total = higher, total * rescale + tl.sum(weights)
    tl.store(
        output + head * WIDTH + widths, mixed / tl.where(total == 0, 1.0, total), widths < WIDTH
    )
