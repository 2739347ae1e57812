"""Ranks each head's keys by the number of tables in which they collide with its query."""

import triton
import triton.language as tl

from analyzers.kernels.simhash import equal_bytes
from analyzers.lsh.gpu.begin import ALWAYS, PART, RANKS
from analyzers.lsh.gpu.tally import add_ones, new_tally, read_words
from analyzers.lsh.index import PAGE

ONES = tl.constexpr(0x01010101)  # four keys' codes, flags or ranks are one word
_PAGE = tl.constexpr(PAGE)


@triton.jit(do_not_specialize=["pages", "sorted_pages"])
def rank_keys(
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
