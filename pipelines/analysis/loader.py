"""Brings a snapshot's rows to the analyzer's device."""

from typing import NamedTuple

import torch
from torch import Tensor

from pipelines.formats.snapshot import Layout, Segment

MAX_MAGNITUDE = 1e17  # a float32 logit of larger numbers could overflow, and leave signals null
COPY_BYTES = 8 * 2**20


class Loaded(NamedTuple):
    segment: Segment
    rows: Tensor
    samples: Tensor | None
    finite: bool


def load(
    layout: Layout,
    segments: list[Segment],
    device: torch.device,
    up_projection: Tensor | None = None,
) -> list[Loaded]:
    """It never waits for a GPU: on a shared one, each wait is for the model too.

    The rows go in small parts, each while the next is being checked. So the model's own copies to
    the GPU never queue behind a long one.
    """
    parts = [layout.tensor(rows) for each in segments for rows in (each.rows, each.samples) if rows]
    counts, size = [len(part) for part in parts], max(1, COPY_BYTES // layout.row_bytes)
    shape = sum(counts), *layout.row_shape
    staged = torch.empty(shape, dtype=layout.torch_dtype, pin_memory=device.type == "cuda")
    target = staged.new_empty(shape, device=device) if device.type == "cuda" else staged
    finite, done, sent = [True] * len(parts), 0, 0
    for number, part in enumerate(parts):
        for rows in part.split(size):
            ends = staged[done : (done := done + len(rows))].copy_(rows).aminmax()
            finite[number] &= all(abs(float(end)) < MAX_MAGNITUDE for end in ends)
            if target is not staged and (done - sent >= size or done == len(staged)):
                target[sent:done].copy_(staged[sent:done], non_blocking=True)
                sent = done
    if layout.latent:
        assert up_projection is not None, "the replica has sent no up-projection"
        target = layout.latent.expand(layout.heads, target, up_projection)
    moved = zip(target.split(counts), finite, strict=True)
    loaded = []
    for segment in segments:
        rows, rows_finite = next(moved)
        samples, samples_finite = next(moved) if segment.samples else (None, True)
        loaded.append(Loaded(segment, rows, samples, rows_finite and samples_finite))
    return loaded
