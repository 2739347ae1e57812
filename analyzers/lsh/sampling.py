"""Which keys a query reads, and how likely each was to be read. This is the reference, in torch.

A key collides with a query in each table with probability x = (1 - angle/π)^bits. A query reads the
keys with the most collisions, as many as its budget allows: all with more than some level, and a
random share of those at that level. A read key's logit is lowered by the log of its chance.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from analyzers.kernels.simhash import collisions, hyperplanes
from analyzers.lsh.index import BLOCK, PAGE, SINKS, Index

COSINES = 2048  # steps from -1 to 1 in the table of chances
MIN_CHANCE = 1e-4  # which bounds one key's weight
# Irrational shares of 2³². They give each key a *lot*, a pseudo-random number that breaks ties.
KEY_STEP, QUERY_STEP, SEED_STEP = 0x9E3779B9, 0x6A09E667, 0xBB67AE85


class Sample(NamedTuple):
    read: Tensor  # the keys to read, as booleans [batch, heads, queries, length]
    exact: Tensor  # those of them that are read whatever their hash
    level: Tensor  # the count of collisions at which the budget ends, [batch, heads, queries, 1]
    share: Tensor  # the share that is read of the keys with exactly that count


class Lookup(NamedTuple):
    """An index as a decoding step reads it. `codes`, `norms` and `centres` have room to spare."""

    order: Tensor
    starts: Tensor
    codes: Tensor
    norms: Tensor
    centres: Tensor
    planes: Tensor
    chances: Tensor

    @classmethod
    def of(cls, index: Index) -> "Lookup":
        codes, centres = index.codes.room, index.centres.room
        order, starts = (
            part.tensor
            if part.length
            else codes.new_empty((0, *codes.shape[:3], n), dtype=torch.int16)
            for part, n in ((index.order, PAGE), (index.starts, 2**index.bits + 1))
        )
        planes = hyperplanes(index.tables, centres.shape[-1], index.seed, codes.device)
        table = chances(index.tables, index.bits, codes.device)
        return cls(order, starts, codes, index.norms.room, centres, planes, table)

    @property
    def bits(self) -> int:
        return (self.starts.shape[-1] - 2).bit_length()


class Draw(NamedTuple):
    """The settings that a step needs besides."""

    ratio: float
    recent: int
    seed: int


@cache
def chances(tables: int, bits: int, device: torch.device) -> Tensor:
    """[tables + 2, COSINES + 1]: at [n, c], the chance of n or more collisions at cosine step c."""
    cosines = torch.linspace(-1, 1, COSINES + 1, dtype=torch.float64)
    each = torch.distributions.Binomial(tables, (1 - cosines.acos() / torch.pi) ** bits)
    exactly = each.log_prob(torch.arange(tables + 1)[:, None]).exp()
    at_least = exactly.flip(0).cumsum(0).flip(0)
    return torch.cat([at_least, torch.zeros_like(at_least[:1])]).float().to(device)


def always_read(visible: Tensor, positions: Tensor, recent: int) -> Tensor:
    """Of `visible`, [..., queries, length], the first few and the latest."""
    latest = torch.arange(visible.shape[-1], device=visible.device) > positions[:, None] - recent
    return visible & (latest | (visible.cumsum(-1) <= SINKS))


def budget(ratio: float, visible: Tensor, exact: Tensor) -> Tensor:
    """How many keys to sample. However many are exact, at least half `ratio` of the others."""
    return torch.maximum(ratio * visible.double() - exact, ratio / 2 * (visible - exact).double())


def lot_offset(position: Tensor | int, seed: int) -> Tensor | int:
    return position * QUERY_STEP + seed * SEED_STEP % 2**32


def sample(
    index: Index,
    codes: Tensor,
    q: Tensor,
    positions: Tensor,
    visible: Tensor,
    ratio: float,
    recent: int,
) -> Sample:
    """`q` is [batch, heads, queries, dim], and `visible` broadcasts to the result."""
    length = visible.shape[-1]
    counts = collisions(index.hash(by_key_head(q, codes)), codes).reshape(*q.shape[:3], -1).long()
    exact = always_read(visible, positions, recent)
    candidates = (visible & ~exact).expand_as(counts)
    room = budget(ratio, visible.sum(-1, True), exact.sum(-1, True))
    histogram = counts.new_zeros((*q.shape[:3], index.tables + 2))
    histogram.scatter_add_(-1, counts, candidates.long())
    at_least = histogram.flip(-1).cumsum(-1).flip(-1)
    level = (at_least[..., 1:] > room).sum(-1, True)
    tied = histogram.gather(-1, level)
    share = ((room - at_least.gather(-1, level + 1)) / tied).where(tied > 0, 1)
    keys = torch.arange(length, device=q.device)
    lots = (keys * KEY_STEP + lot_offset(positions[:, None], index.seed)) % 2**32
    drawn = (counts > level) | ((counts == level) & (lots < share * 2**32))
    return Sample(exact | (candidates & drawn), exact, level, share.float())


def log_chances(index: Index, q: Tensor, products: Tensor, chosen: Sample) -> Tensor:
    """`products` holds each q·k. The chance of a key that is always read is 1."""
    length, group = products.shape[-1], q.shape[1] // index.norms.tensor.shape[1]
    to_centres = by_key_head(q, index.norms.tensor) @ index.centres.tensor.mT
    to_centres = to_centres.reshape(*q.shape[:3], -1).repeat_interleave(BLOCK, -1)[..., :length]
    norms = index.norms.tensor[:, :, None, :length].repeat_interleave(group, 1)
    cosines = ((products - to_centres) / (q.norm(dim=-1, keepdim=True) * norms)).nan_to_num()
    steps = ((cosines.clamp(-1, 1) + 1) * (COSINES / 2) + 0.5).long()  # ties go up, as in kernels
    table = chances(index.tables, index.bits, q.device)
    chance = table[chosen.level + 1, steps].lerp(table[chosen.level, steps], chosen.share)
    return chance.clamp(min=MIN_CHANCE).log().masked_fill(chosen.exact, 0)


def by_key_head(x: Tensor, like: Tensor) -> Tensor:
    """[batch, heads, queries, ...] as [batch, key heads, its heads' queries, ...]."""
    return x.reshape(len(x), like.shape[1], -1, x.shape[-1])
