"""Attends over the keys of the highest ranks.

Many programs of one warp each choose their keys and fetch them, so that one chooses while others
wait for memory. Their results are merged by their log-sum-exp.
"""

import triton
import triton.language as tl

from analyzers.lsh import sampling
from analyzers.lsh.gpu.begin import ALWAYS, RANKS
from analyzers.lsh.index import BLOCK, PAGE

_BLOCK, _PAGE = tl.constexpr(BLOCK), tl.constexpr(PAGE)
_COSINES, _KEY_STEP, _QUERY_STEP, _MIN_CHANCE = map(
    tl.constexpr, (sampling.COSINES, sampling.KEY_STEP, sampling.QUERY_STEP, sampling.MIN_CHANCE)
)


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
def attend(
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
def merge(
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
