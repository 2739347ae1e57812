"""Follows the scheduler, and ships each tagged sequence's rows once, a window at a time.

Rows wait in the shadow until their window ends or their blocks are about to be reused, so most
decode steps ship nothing. What a prompt found in the prefix cache goes in pieces, which other
prompts can share.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipelines.formats.snapshot import window_end
from serving.engine.capture import REPLAY, TAG
from serving.engine.worker.shipper import Shipper


@dataclass
class Tracked:
    sequence: str
    prompt_length: int
    shared: int  # how many of its first rows are shipped as pieces
    blocks: list[list[int]] = field(default_factory=list)  # in each of vLLM's cache groups
    computed: int = 0  # rows in those blocks
    most_computed: int = 0  # the most that there were before a preemption
    shipped: int = 0  # rows
    due: int = 1  # ship once this many rows are computed


@dataclass(eq=False)
class Tracker:
    shipper: Shipper
    groups: list[int]  # the cache group of each watched layer
    interval: int
    tracked: dict[str, Tracked] = field(default_factory=dict)  # by vLLM's request id

    def before_forward(self, step: Any) -> None:
        """Save the rows of sequences that have lost their blocks, which this step may overwrite."""
        self.shipper.arena.reclaim()
        for request in step.preempted_req_ids or ():
            if tracked := self.tracked.get(request):
                self._ship(tracked)
                tracked.most_computed = max(tracked.most_computed, tracked.computed)
                tracked.computed = 0  # rows that had no room are shipped once they are recomputed
        for request in step.finished_req_ids:
            if tracked := self.tracked.pop(request, None):
                self._ship(tracked)
                if tracked.shipped < max(tracked.most_computed, tracked.computed):
                    self.shipper.report_lost(tracked.sequence, tracked.shipped)
        self.shipper.flush()

    def after_forward(self, step: Any) -> None:
        self.shipper.arena.reclaim()
        scheduled, running = step.num_scheduled_tokens, step.scheduled_cached_reqs
        for new in step.scheduled_new_reqs:  # a preempted request comes back as new
            if tracked := self.tracked.get(new.req_id) or self._track(new):
                tracked.blocks = [list(blocks) for blocks in new.block_ids]
                self._advance(tracked, new.num_computed_tokens + scheduled[new.req_id])
        for request, computed, added in zip(
            running.req_ids, running.num_computed_tokens, running.new_block_ids, strict=True
        ):
            if tracked := self.tracked.get(request):
                for blocks, more in zip(tracked.blocks, added or (), strict=False):
                    blocks += more
                self._advance(tracked, computed + scheduled[request])
        self.shipper.flush()

    def _track(self, new: Any) -> Tracked | None:
        """None for an untagged request, such as those of vLLM's warm-up."""
        extra = new.sampling_params.extra_args or {}
        if not (sequence := extra.get(TAG)):
            return None
        # If a prompt had more pieces than the relay keeps, it would evict its own first ones.
        pieces = min(new.num_computed_tokens // self.shipper.piece_rows, self.shipper.max_kept)
        shared = 0 if extra.get(REPLAY) else pieces * self.shipper.piece_rows
        self.tracked[new.req_id] = Tracked(sequence, new.prompt_len, shared)
        return self.tracked[new.req_id]

    def _advance(self, tracked: Tracked, computed: int) -> None:
        tracked.computed = computed
        if computed >= tracked.due:
            self._ship(tracked)

    def _ship(self, tracked: Tracked) -> None:
        if tracked.computed <= tracked.shipped:
            return
        self._ship_pieces(tracked)
        start = tracked.shipped
        if tracked.shared <= start < tracked.computed and self.shipper.arena.room:
            shadow = self.shipper.shadow
            slots = shadow.slots(self._blocks(tracked, start, tracked.computed))
            slots = slots[start % shadow.block_size :][: tracked.computed - start]
            tracked.shipped += self.shipper.ship(tracked.sequence, start, slots)
        if tracked.shipped < max(tracked.computed, tracked.prompt_length):
            tracked.due = tracked.shipped + 1  # the rest of a prompt, or what found no room
        else:
            tracked.due = window_end(tracked.shipped, tracked.prompt_length, self.interval)

    def _ship_pieces(self, tracked: Tracked) -> None:
        rows = self.shipper.piece_rows
        while (stop := tracked.shipped + rows) <= min(tracked.shared, tracked.computed):
            blocks = self._blocks(tracked, tracked.shipped, stop)
            if not self.shipper.ship_piece(tracked.sequence, tracked.shipped, blocks):
                if self.shipper.arena.room >= rows:  # but fragmented: ship the rest unshared
                    tracked.shared = tracked.shipped
                return
            tracked.shipped = stop

    def _blocks(self, tracked: Tracked, start: int, stop: int) -> np.ndarray:
        """The blocks that hold the positions from `start` to `stop`, as [n, layers]."""
        size = self.shipper.shadow.block_size
        first, last = start // size, -(-stop // size)
        return np.array([tracked.blocks[group][first:last] for group in self.groups]).T
