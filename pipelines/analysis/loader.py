"""Brings a snapshot's rows to the analyzer's device, and caches shared pieces there."""

from collections import OrderedDict

import torch
from torch import Tensor

from analyzers.windows import Memo
from pipelines.formats.snapshot import Layout, Segment
from pipelines.policy.report import Reason

MAX_MAGNITUDE = 1e17  # a float32 logit of larger numbers could overflow, and leave signals null


class Loader:
    def __init__(self, device: torch.device, max_bytes: int) -> None:
        self.device = device
        self.max_bytes = max_bytes
        self.shared: OrderedDict[str, Tensor] = OrderedDict()  # pieces, least recently used first
        self.memos: dict[str, Memo] = {}  # by piece; they only get the room that pieces leave

    def load(self, layout: Layout, segments: list[Segment]) -> list[Tensor | Reason]:
        """Each segment's rows, or why they cannot be used."""
        # A shared piece is named by its key, and any other segment by its index.
        names = [segment.shared or i for i, segment in enumerate(segments)]
        uncached = {
            name: layout.tensor(segment.rows)
            for name, segment in zip(names, segments, strict=True)
            if segment.rows and name not in self.shared
        }
        found = dict(zip(uncached, self._copy([*uncached.values()]), strict=True))
        found.update(self.shared.items())
        for name in dict.fromkeys(names):
            if isinstance(name, str) and isinstance(rows := found.get(name), Tensor):
                self.shared[name] = rows.clone() if name in uncached else rows
                self.shared.move_to_end(name)
        self._make_room()
        # A piece is missing if it neither came with the snapshot nor is still in the cache.
        return [found.get(name, "overloaded") for name in names]

    def memo(self, segment: Segment) -> Memo | None:
        return self.memos.setdefault(segment.shared, {}) if segment.shared else None

    def _make_room(self) -> None:
        """Get within `max_bytes`: drop memos first and then pieces, least recently used first."""
        self.memos = {name: memo for name, memo in self.memos.items() if name in self.shared}
        size = sum(rows.nbytes for rows in self.shared.values())
        size += sum(each.nbytes for memo in self.memos.values() for each in memo.values())
        for name in [*self.shared]:
            if size > self.max_bytes:
                size -= sum(each.nbytes for each in self.memos.pop(name, {}).values())
        while size > self.max_bytes:
            size -= self.shared.popitem(last=False)[1].nbytes

    def _copy(self, parts: list[Tensor]) -> list[Tensor | Reason]:
        """One asynchronous copy for all parts: on a shared GPU, each sync waits for the model."""
        if not parts:
            return []
        counts, pinned = [len(part) for part in parts], self.device.type == "cuda"
        shape = sum(counts), *parts[0].shape[1:]
        staged = torch.empty(shape, dtype=parts[0].dtype, pin_memory=pinned)
        usable = [
            all(abs(float(end)) < MAX_MAGNITUDE for end in place.copy_(part).aminmax())
            for part, place in zip(parts, staged.split(counts), strict=True)
        ]
        pairs = zip(staged.to(self.device, non_blocking=True).split(counts), usable, strict=True)
        return [rows if fine else "non_finite" for rows, fine in pairs]
