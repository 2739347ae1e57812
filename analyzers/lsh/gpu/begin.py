"""What a step needs before it can rank keys: the queries' codes, the mask, and the products of the
queries with the centres. The three are small and independent, so they share one launch."""

import triton
import triton.language as tl

from analyzers.kernels.simhash import BITS
from analyzers.lsh.index import BLOCK, PAGE, SINKS

PART = tl.constexpr(1024)  # keys of a mask, or of unsorted codes, for one program; divides PAGE
CENTRES = tl.constexpr(32)  # for one program; divides those of a page
# A key's rank is 0 if it is hidden, ALWAYS if it is read anyway, or else 1 more than its count.
ALWAYS, RANKS = tl.constexpr(255), tl.constexpr(256)
_BITS, _BLOCK, _PAGE, _SINKS = map(tl.constexpr, (BITS, BLOCK, PAGE, SINKS))


@triton.jit(do_not_specialize=["pages", "centre_room", "visible_stride", "recent"])
def begin(
    q: tl.tensor, planes: tl.tensor, centres: tl.tensor, visible: tl.tensor, lengths: tl.tensor,
    indexed: tl.tensor, hashed: tl.tensor, at_least: tl.tensor, unranked: tl.tensor,
    to_centres: tl.tensor, pages: int, centre_room: int, visible_stride: int, recent: int,
    HASHING: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, TABLES: tl.constexpr,
    KEPT_BITS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Of a sequence's programs, the first hash, the next read the mask, and the rest multiply."""
    sequence, job = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, parts, blocks = sequence * HEADS, pages * (_PAGE // PART), pages * (_PAGE // _BLOCK)
    q += head * DIM
    if job < HASHING:
        hashed, at_least = hashed + head * TABLES, at_least + head * RANKS
        _hash(job, q, planes, hashed, at_least, HEADS, TABLES, KEPT_BITS, DIM, BLOCK_DIM)
    elif job < HASHING + parts:
        unranked += sequence * pages * _PAGE
        _read_mask(
            job - HASHING, visible, sequence * visible_stride, lengths, indexed, unranked, recent
        )
    else:
        centres += head // GROUP * centre_room * DIM
        to_centres += head * blocks
        _multiply(
            job - HASHING - parts,
            q,
            centres,
            to_centres,
            blocks,
            centre_room,
            GROUP,
            DIM,
            BLOCK_DIM,
        )


@triton.jit
def _hash(
    job: int, q: tl.tensor, planes: tl.tensor, hashed: tl.tensor, at_least: tl.tensor,
    HEADS: tl.constexpr, TABLES: tl.constexpr, KEPT_BITS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """As `Index.hash`, with the same rounding, for 64 queries and 2 tables. Clears `at_least`."""
    pairs = (TABLES + 1) // 2
    pair, rows = job % pairs, (job // pairs * 64 + tl.arange(0, 64))[:, None]
    plane, dims = (pair * 2 * _BITS + tl.arange(0, 2 * _BITS))[None, :], tl.arange(0, BLOCK_DIM)
    vectors = tl.load(q + rows * DIM + dims[None, :], (rows < HEADS) & (dims[None, :] < DIM), 0)
    inside = (plane < TABLES * _BITS) & (dims[:, None] < DIM)
    normals = tl.load(planes + plane * DIM + dims[:, None], inside, 0)
    bits = (tl.dot(vectors.to(tl.float32), normals) > 0).to(tl.int32) << (plane % _BITS)
    code = tl.sum(tl.reshape(bits, (64, 2, _BITS)), 2) >> (_BITS - KEPT_BITS)
    table = (pair * 2 + tl.arange(0, 2))[None, :]
    tl.store(hashed + rows * TABLES + table, code, (rows < HEADS) & (table < TABLES))
    for first in range(pair * 8, RANKS, pairs * 8):
        tl.store(at_least + rows * RANKS + first + tl.arange(0, 8)[None, :], 0, rows < HEADS)


@triton.jit
def _after_sinks(visible: tl.tensor, length: int) -> tl.tensor:
    """The position after the first few keys that are visible."""
    first, seen, stop = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.full((), 1, tl.int32)
    while (seen < _SINKS) & (first < length):
        keys = first + tl.arange(0, PART)
        shown = tl.load(visible + keys, keys < length, 0).to(tl.int32)
        stop += tl.sum((seen + tl.cumsum(shown) < _SINKS).to(tl.int32))
        first, seen = first + PART, seen + tl.sum(shown)
    return stop


@triton.jit
def _read_mask(
    part: int, visible: tl.tensor, row: int, lengths: tl.tensor, indexed: tl.tensor,
    unranked: tl.tensor, recent: int,
) -> None:  # fmt: skip
    """Writes the ranks that a part of the keys have with no collision, in all heads."""
    keys, length = part * PART + tl.arange(0, PART), tl.load(lengths).to(tl.int32)
    first_recent = tl.minimum(length - recent, tl.load(indexed).to(tl.int32))
    if visible is None:
        shown, sinks = keys < length, _SINKS
    else:
        visible += row
        shown, sinks = tl.load(visible + keys, keys < length, 0) != 0, _after_sinks(visible, length)
    rank = tl.where(shown, tl.where((keys < sinks) | (keys >= first_recent), ALWAYS, 1), 0)
    tl.store(unranked + keys, rank.to(tl.uint8))


@triton.jit
def _multiply(
    job: int, q: tl.tensor, centres: tl.tensor, to_centres: tl.tensor, blocks: int, room: int,
    GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies some of a key head's centres with each of its queries."""
    key_head, some = job * CENTRES // blocks, job * CENTRES % blocks + tl.arange(0, CENTRES)
    dims = tl.broadcast_to(tl.arange(0, BLOCK_DIM)[None, :], CENTRES, BLOCK_DIM)
    inside = (some[:, None] < room) & (dims < DIM)
    own = tl.load(centres + (key_head * room + some[:, None]) * DIM + dims, inside, 0)
    for member in tl.static_range(GROUP):
        head = key_head * GROUP + member
        # Read in the centres' shape, which makes Triton share both out among the threads alike.
        query = tl.load(q + head * DIM + dims, inside, 0).to(tl.float32)
        tl.store(to_centres + head * blocks + some, tl.sum(query * own, 1))
