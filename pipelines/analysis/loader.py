"""Brings a snapshot's rows to the analyzer's device."""

from typing import NamedTuple

import torch
from torch import Tensor

from pipelines.formats.snapshot import Layout, Segment

MAX_MAGNITUDE = 1e17  # a float32 logit of larger numbers could overflow, and leave signals null


class Loaded(NamedTuple):
    segment: Segment
    rows: Tensor
    samples: Tensor | None
    finite: bool


def load(layout: Layout, segments: list[Segment], device: torch.device) -> list[Loaded]:
    """One asynchronous copy for all segments: on a shared GPU, each sync waits for the model."""
    parts = [layout.tensor(rows) for each in segments for rows in (each.rows, each.samples) if rows]
    counts = [len(part) for part in parts]
    shape = sum(counts), *layout.heads.row_shape
    staged = torch.empty(shape, dtype=layout.torch_dtype, pin_memory=device.type == "cuda")
    finite = [
        all(abs(float(end)) < MAX_MAGNITUDE for end in place.copy_(part).aminmax())
        for part, place in zip(parts, staged.split(counts), strict=True)
    ]
    moved = zip(staged.to(device, non_blocking=True).split(counts), finite, strict=True)
    loaded = []
    for segment in segments:
        rows, rows_finite = next(moved)
        samples, samples_finite = next(moved) if segment.samples else (None, True)
        loaded.append(Loaded(segment, rows, samples, rows_finite and samples_finite))
    return loaded
