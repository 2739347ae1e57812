"""Takes each forward pass's rows from the device to host memory, while the next pass runs.

The taps write into one half of a buffer on the device. The other half is copied into a ring in
pinned memory, on a side stream and by DMA alone.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from pipelines.formats.snapshot import Layout

RING_BYTES = 2**30  # a power of two, to which torch rounds pinned memory up
RING_STEPS = 3  # the least it holds: a step being copied, one running and one being launched
COPY_BYTES = 32 * 2**20  # so that the copy of the sampled tokens need not wait for a whole step's


def staging_bytes(layout: Layout, tokens: int) -> int:
    """What `Staging` takes on the device."""
    return 2 * tokens * (layout.row_bytes + len(layout.heads.layers) * torch.int64.itemsize)


@dataclass
class Staged:
    """A step's part of the ring: slots, [n, layers], with their rows, [n, bytes]."""

    parts: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    copied: Any = None  # on a GPU, the event after which they may be read


class Staging:
    """Only the engine's thread may use it. `tokens` is the most that a step can have."""

    def __init__(self, layout: Layout, tokens: int, device: torch.device) -> None:
        shape, dtype, pinned = layout.row_shape, layout.torch_dtype, device.type == "cuda"
        self.rows = torch.empty(2, tokens, *shape, dtype=dtype, device=device)
        self.slots = torch.full((2, tokens, shape[0]), -1, device=device)
        self.half = torch.zeros(1, dtype=torch.int64, device=device)  # that the taps write into
        self.turn = 0  # the value of `half`, on the host
        self.capacity = max(RING_STEPS * tokens, RING_BYTES // layout.row_bytes)
        self.ring_rows = torch.empty(self.capacity, *shape, dtype=dtype, pin_memory=pinned)
        self.ring_slots = torch.empty(self.capacity, shape[0], dtype=torch.int64, pin_memory=pinned)
        self.arrays = self.ring_slots.numpy(), self.ring_rows.flatten(1).view(torch.uint8).numpy()
        self.copy_rows = max(1, COPY_BYTES // layout.row_bytes)
        self.cursor = self.used = 0
        self.stream = torch.cuda.Stream(device) if pinned else None
        self.copied: Any = None  # the event of the latest copy

    @property
    def room(self) -> int:
        return self.capacity - self.used

    def free(self, count: int) -> None:
        """Frees the oldest `count` rows of the ring, which the follower has read."""
        self.used -= count
        if not self.used:
            self.cursor = 0  # a ring that keeps up touches only its first pages

    def take(self, count: int) -> Staged:
        """Starts to copy a forward pass's `count` rows, without padding. The ring must have room.

        The halves swap here and not before a pass, so that a dummy run cannot spoil a copy either.
        """
        if not count:
            return Staged()
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream())
        with nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
            parts = self._copy(count)
        if self.stream is not None:
            if self.copied is not None:  # of the half that is written next; only the GPU waits
                torch.cuda.current_stream().wait_event(self.copied)
            self.copied = torch.cuda.Event(blocking=True)
            self.copied.record(self.stream)
        self.turn = 1 - self.turn
        self.half.fill_(self.turn)
        return Staged(parts, self.copied)

    def _copy(self, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        parts, done = [], 0
        while size := min(count - done, self.copy_rows, self.capacity - self.cursor):
            source, target = slice(done, done + size), slice(self.cursor, self.cursor + size)
            self.ring_slots[target].copy_(self.slots[self.turn, source], non_blocking=True)
            self.ring_rows[target].copy_(self.rows[self.turn, source], non_blocking=True)
            parts.append((self.arrays[0][target], self.arrays[1][target]))
            self.cursor = (self.cursor + size) % self.capacity
            done += size
        self.used += count
        return parts
