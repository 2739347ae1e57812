"""The rotary embedding of the watched layers, and how to measure it."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

MAX_MISFIT = 1e-3  # share of the keys' energy that no rotation explains; bfloat16 leaves 1e-5


@dataclass(frozen=True)
class Rotary:
    """Each pair of a head's leading dimensions turns by its frequency times the position."""

    frequencies: tuple[tuple[float, ...], ...]  # [layers][pairs], in radians
    interleaved: bool  # pairs are neighbours; otherwise i goes with i + pairs


@lru_cache(16)
def turns_per_position(rotary: Rotary, device: torch.device) -> Tensor:
    """The frequencies in whole turns, as float64 [layers, pairs]."""
    return (torch.tensor(rotary.frequencies, dtype=torch.float64) / math.tau).to(device)


def measure_rotary(keys: Tensor, positions: list[int]) -> Rotary | None:
    """From the keys, [n, layers, heads, dim], of one token alone at each of `positions`.

    Those are 0, 1 and then at most double each time, so that every angle refines the last
    estimate. None if the keys differ by something other than a rotation, or not at all.
    """
    keys, dim = keys.double().cpu(), keys.shape[-1]

    def misfit(count: int, interleaved: bool) -> float:
        lengths = torch.hypot(*split_pairs(keys, count, interleaved))
        invariant = torch.cat([lengths, keys[..., 2 * count :]], -1)  # what no rotation changes
        return float((invariant - invariant[0]).square().sum() / keys.square().sum())

    shapes = [*((count, False) for count in range(dim // 2 + 1)), (dim // 2, True)]
    count, interleaved = min(shapes, key=lambda shape: misfit(*shape))
    if not count or not misfit(count, interleaved) < MAX_MISFIT:
        return None
    points = torch.complex(*split_pairs(keys, count, interleaved))
    angles = (points * points[0].conj()).sum(2).angle()
    frequencies = angles[1]
    for position, angle in zip(positions[2:], angles[2:], strict=True):
        error = (angle - position * frequencies + math.pi) % math.tau - math.pi
        frequencies = frequencies + error / position
    return Rotary(tuple(map(tuple, frequencies.tolist())), interleaved)


def split_pairs(rows: Tensor, count: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    if interleaved:
        return rows[..., : 2 * count : 2], rows[..., 1 : 2 * count : 2]
    return rows[..., :count], rows[..., count : 2 * count]
