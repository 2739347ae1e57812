"""What each setting costs in keys read and in error on one layer's tensors, and which to choose."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from analyzers.lsh.attention import LSHAttention
from analyzers.lsh.sampling import always_read, by_key_head

RATIOS = (0.05, 0.1, 0.15, 0.2, 0.25)
TABLES = ((4, 64), (8, 64), (12, 128), (50, 32), (100, 32), (200, 64))  # num_hashes, bucket_size
TOP_K, WINDOW = "top-k", "sliding window"


class Setting(NamedTuple):
    method: tuple[int, int] | str  # one of TABLES, or a baseline
    ratio: float


class Result(NamedTuple):
    read: float  # the share of the visible keys that are read
    error: float  # of the attention's output, relative: the median over heads and queries


def sweep(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Iterator[tuple[Setting, Result]]:
    """Tensors are as for `LSHAttention.attention`."""
    q, k, v = q.float(), k.float(), v.float()
    keys = torch.arange(k.shape[2], device=k.device)
    positions = keys[-q.shape[2] :]
    visible = keys <= positions[:, None]
    logits = (by_key_head(q, k) @ k.mT).reshape(*q.shape[:3], -1) * scale

    def attend_to(read: Tensor) -> Tensor:
        weights = logits.masked_fill(~read, -torch.inf).softmax(-1)
        return (by_key_head(weights, v) @ v).reshape(*q.shape[:3], -1)

    def result(read: Tensor, output: Tensor) -> Result:
        errors = (output - exact).norm(dim=-1) / exact.norm(dim=-1)
        return Result((read.sum(-1) / visible.sum(-1)).mean().item(), errors.nanmedian().item())

    exact, ranks = attend_to(visible), logits.masked_fill(~visible, -torch.inf).argsort(-1, True)
    for ratio in RATIOS:
        count = round(ratio * len(keys))
        top = torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, ranks[..., :count], True)
        baselines = {TOP_K: top & visible, WINDOW: always_read(visible, positions, count)}
        for name, read in baselines.items():
            yield Setting(name, ratio), result(read, attend_to(read))
    for tables in TABLES:
        index = LSHAttention(*tables).new_index()
        for ratio in RATIOS:
            parts = LSHAttention(*tables, ratio).attend_in_parts(index, q, k, v, None, scale)
            output, read = (torch.cat(each, 2) for each in zip(*parts, strict=True))
            yield Setting(tables, ratio), result(read, output)


class Advice(NamedTuple):
    setting: Setting
    exact_layers: list[int]
    read: float  # the share of the keys that are read, over all layers, the exact ones too


def advise(results: dict[Setting, dict[int, Result]], max_error: float) -> Advice:
    """The least work that keeps every layer within `max_error`, by leaving the others exact."""

    def advice(setting: Setting) -> Advice:
        layers = results[setting]
        exact = [layer for layer, result in layers.items() if not result.error <= max_error]
        return Advice(setting, exact, fmean(1 if n in exact else layers[n].read for n in layers))

    options = [advice(setting) for setting in results if setting.method in TABLES]
    return min(options, key=lambda option: (round(option.read, 2), option.setting.method))
