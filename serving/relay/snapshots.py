"""Decides which rows the next snapshot for an analyzer has, and then copies them into it."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray

from analyzers.kernels.absorb import sample_positions
from pipelines.formats.snapshot import Segment, encode, take_apart
from serving.relay.checkpoints import Directory, least_rows, places_in_prompt
from serving.relay.sequence import Sequence
from serving.transport.ranks import Ranks
from serving.transport.table import PageTable


@dataclass(eq=False)
class Cursor:
    """How far a sequence's rows have been sent to its analyzer."""

    sequence: Sequence
    position: int  # of the next row to send. Until it has begun, a better checkpoint can move it
    ready: int = 0  # how many rows may be sent
    due: float = math.inf  # by when some of those should have gone
    begun: bool = False
    checkpoints: set[int] = field(default_factory=set)  # where it is to leave new ones

    @property
    def backlog(self) -> int:
        return max(0, self.ready - self.position)


@dataclass(eq=False)
class Plan:
    """A snapshot without its rows. It is made in the event loop, and stored in a thread."""

    ranks: Ranks
    segments: list[Segment] = field(default_factory=list)
    rows: list[tuple[PageTable, np.ndarray]] = field(default_factory=list)  # of each segment
    samples: list[tuple[PageTable, np.ndarray]] = field(default_factory=list)  # of each `resume`
    reused: dict[str, int] = field(default_factory=dict)  # rows, by sequence
    unfinished: set[str] = field(default_factory=set)  # sequences with more of their prompt to come
    count: int = 0  # of all rows and samples

    def add(self, cursor: Cursor, directory: Directory, most: int) -> None:
        """Adds up to `most` of the sequence's waiting rows."""
        sequence, layout, resume = cursor.sequence, self.ranks.layout, None
        least = least_rows(layout.heads, layout.torch_dtype.itemsize, self.ranks.block_size)
        if not cursor.begun:  # it may continue what an earlier part of this very plan keeps
            cursor.begun = True
            cursor.position, resume = directory.find(sequence, cursor.ready)
            cursor.checkpoints = places_in_prompt(sequence, cursor.position, least)
        last = len(sequence.tokens) - 1  # the next turn continues here, if it repeats the answer
        if sequence.finished and sequence.grain and last >= least and not last % sequence.grain:
            cursor.checkpoints.add(last)
        if resume:
            earlier = sample_positions(0, sequence.prompt_length)
            if earlier := earlier[: bisect_left(earlier, cursor.position)]:
                self.samples.append((sequence.pages, np.array(earlier)))
            self.reused[sequence.subject.sequence] = cursor.position
            self.count += len(earlier)
        stop = cursor.position + min(most, cursor.backlog)
        for segment, positions in sequence.segments(cursor.position, stop, cursor.checkpoints):
            end = cursor.position = segment.start + len(positions)
            segment.resume, resume = resume, None
            if end in cursor.checkpoints:
                segment.keep = directory.add(sequence, end)
            if sequence.attention:
                segment.ask = sequence.attention.request_entries(end, sequence.biases)
            self.segments.append(segment)
            self.rows.append((sequence.pages, positions))
            self.count += len(positions)
        if cursor.position < sequence.prompt_length:
            self.unfinished.add(sequence.subject.sequence)
        else:  # an earlier part of this plan may have added it
            self.unfinished.discard(sequence.subject.sequence)

    def store(self, rooms: list[np.ndarray]) -> tuple[Any, set[str]]:
        """Puts the snapshot into Ray's object store, and returns its ObjectRef.

        Also returns the sequences that were left out of it, because their rows were overwritten.
        """
        if not self.segments:
            return None, set()
        found = self.ranks.read([*self.rows, *self.samples], rooms)
        wanted = zip(self.samples, found[len(self.rows) :], strict=True)
        samples, lost = {table: rows for (table, _), rows in wanted}, set()
        for segment, (table, _), rows in zip(self.segments, self.rows, found, strict=False):
            segment.rows = rows
            if segment.resume:
                segment.samples = samples.get(table)
            if rows is None or samples.get(table, True) is None:
                lost.add(segment.sequence)
        whole = [segment for segment in self.segments if segment.sequence not in lost]
        return ray.put(take_apart(encode(self.ranks.schema, whole))), lost
