"""Follows the scheduler, and tells the replica where each tagged sequence's rows are.

It does so when a window has ended, or when the sequence loses its blocks. So most decode steps send
nothing for most sequences.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipelines.formats.snapshot import window_end
from serving.engine.capture import PATIENCE, TAG
from serving.engine.worker.shadow import ShadowWriter
from serving.transport.table import Computed


@dataclass
class Tracked:
    sequence: str
    prompt_length: int
    longest: int  # the rows that it has if it runs to its `max_tokens`
    cached: int  # rows that it found in the prefix cache
    patience: float  # for how many seconds it can wait for a spare page
    blocks: list[list[int]] = field(default_factory=list)  # in each of vLLM's cache groups
    computed: int = 0  # rows in those blocks
    lent: int = 0  # how many of those blocks the replica knows
    told: int = 0  # rows that the replica knows, also from before a preemption
    due: int = 1  # tell it once so many rows are computed


@dataclass(eq=False)
class Tracker:
    shadow: ShadowWriter
    send: Callable[[list[Computed]], None]
    groups: list[int]  # the cache group of each watched layer
    interval: int
    tracked: dict[str, Tracked] = field(default_factory=dict)  # by vLLM's request id
    latest_patience: float = 30  # it stands for the requests that have ended, or are yet to come
    batch: list[Computed] = field(default_factory=list)

    @property
    def patience(self) -> float:
        """While the follower waits it announces no window, so the shortest timeout decides."""
        return min([self.latest_patience, *(each.patience for each in self.tracked.values())])

    def before_forward(self, step: Any) -> None:
        """Lends the last pages of sequences that have lost their blocks to this step."""
        for request in step.preempted_req_ids or ():
            if tracked := self.tracked.get(request):
                if tracked.computed >= tracked.told:  # or it had not caught up since the last time
                    self._tell(tracked, preempted=True)
                tracked.computed, tracked.lent, tracked.due = 0, 0, tracked.told + 1
        for request in step.finished_req_ids:
            if (tracked := self.tracked.pop(request, None)) and tracked.computed > tracked.told:
                self._tell(tracked)
        self._flush()

    def after_forward(self, step: Any, accepted: dict[str, int] | None = None) -> None:
        """`accepted` has each request's final rows, where some of the step's may be of drafts."""

        def advance(request: str, before: int) -> None:
            tracked, added = self.tracked[request], step.num_scheduled_tokens[request]
            tracked.computed = accepted[request] if accepted else before + added
            if tracked.computed >= tracked.due:
                self._tell(tracked)

        running = step.scheduled_cached_reqs
        for new in step.scheduled_new_reqs:  # a preempted request comes back as new
            if tracked := self.tracked.get(new.req_id) or self._track(new):
                tracked.blocks = [list(blocks) for blocks in new.block_ids]
                advance(new.req_id, new.num_computed_tokens)
        for request, computed, added in zip(
            running.req_ids, running.num_computed_tokens, running.new_block_ids, strict=True
        ):
            if tracked := self.tracked.get(request):
                for blocks, more in zip(tracked.blocks, added or (), strict=False):
                    blocks += more
                advance(request, computed)
        self._flush()

    def _track(self, new: Any) -> Tracked | None:
        """None for an untagged request, such as those of vLLM's warm-up."""
        params = new.sampling_params
        if not (sequence := (params.extra_args or {}).get(TAG)):
            return None
        self.latest_patience = params.extra_args.get(PATIENCE, self.latest_patience)
        lengths = new.prompt_len, new.prompt_len + params.max_tokens - 1, new.num_computed_tokens
        self.tracked[new.req_id] = Tracked(sequence, *lengths, self.latest_patience)
        return self.tracked[new.req_id]

    def _tell(self, tracked: Tracked, preempted: bool = False) -> None:
        length, first = tracked.computed, tracked.lent
        tracked.told, tracked.lent = length, -(-length // self.shadow.block_size)
        blocks = [tracked.blocks[group][first : tracked.lent] for group in self.groups]
        versions = self.shadow.lend(np.array(blocks, np.int64).T)
        message = Computed(tracked.sequence, length, first, versions, tracked.cached, preempted)
        self.batch.append(message)
        if length < tracked.prompt_length:  # each chunk of a prompt can leave at once
            tracked.due = length + 1
        else:
            end = window_end(length, tracked.prompt_length, self.interval)
            tracked.due = min(end, tracked.longest)

    def _flush(self) -> None:
        if self.batch:
            self.send(self.batch)
            self.batch = []
