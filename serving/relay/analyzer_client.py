"""A replica's calls to the analyzer pool: one queue an analyzer, one snapshot at a time in each."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any, cast

import pyarrow as pa
import ray
from prometheus_client import Gauge
from ray.exceptions import OutOfMemoryError, RayActorError

from pipelines.actors.calls import await_call, call_all, for_large_messages
from pipelines.formats.snapshot import Segment, encode
from pipelines.log import logger
from pipelines.messages import AnalysisRequest, AnalysisResult
from pipelines.policy.report import Reason
from serving.transport.ranks import RankMerger, RankRows

# A snapshot is full once it reaches one of these three sizes.
SNAPSHOT_BYTES = 256 * 2**20  # with each of its pieces once, as the analyzer may have none yet
UNSHARED_BYTES = SNAPSHOT_BYTES // 2  # without pieces, so that a burst of prompts goes in stages
EXPANDED_BYTES = 4 * SNAPSHOT_BYTES  # with a piece counted for every segment that refers to it
SMALL_BYTES = 4 * 2**20  # segments below this size are joined before they are stored
# A busy replica gathers windows, as a snapshot costs an analyzer some milliseconds at any size.
SPACING_SECONDS_PER_SEQUENCE, MAX_SPACING_SECONDS = 0.0005, 0.08
DISCOVERY_SECONDS = 1
PREPARE_SECONDS = 90  # for the analyzers to compile their kernels
SILENCE_SECONDS = 3  # to answer a ping; short, so that a replay ends within the default timeout


def size_of(segment: Segment) -> int:
    return segment.rows.size if segment.rows is not None else 0


def unshared_size(segment: Segment) -> int:
    """Zero for a piece, which `Pieces` counts once for all the segments that refer to it."""
    return 0 if segment.shared else size_of(segment)


def store(snapshot: pa.Table) -> ray.ObjectRef:
    """Puts it into Ray's object store. Small chunks are joined, as each costs waits for the GIL."""
    rows, chunks = snapshot["rows"], []
    for small, run in groupby(rows.chunks, lambda c: c.get_total_buffer_size() < SMALL_BYTES):
        parts = [*run]
        chunks += [pa.concat_arrays(parts)] if small else parts
    place = snapshot.schema.get_field_index("rows")
    return ray.put(snapshot.set_column(place, "rows", pa.chunked_array(chunks, rows.type)))


class AnalyzerQueue:
    def __init__(self, client: "AnalyzerClient", name: str) -> None:
        self.client = client
        self.name = name
        self.handle = client.handle.options(session_id=name)
        self.sequences: set[str] = set()  # those whose history is at this analyzer
        self.segments: list[Segment] = []
        self.ended: list[str] = []  # sequences whose histories the next call lets the analyzer drop
        # The sequences in each snapshot under way. A released sequence is taken out, so that its
        # results are ignored: they may follow a window whose finding was lost.
        self.in_flight: deque[set[str]] = deque()
        self.nbytes = 0  # of the unshared rows that are queued or being sent
        self.wake = asyncio.Event()
        self.storing, self.calling = asyncio.Lock(), asyncio.Lock()
        self.next_call = 0.0
        self.task = asyncio.create_task(self._run())

    def put(self, segment: Segment) -> None:
        self.sequences.add(segment.sequence)
        self.segments.append(segment)
        self.nbytes += unshared_size(segment)
        self._schedule()

    def release(self, sequence: str) -> None:
        self.sequences.remove(sequence)
        self.nbytes -= sum(unshared_size(s) for s in self.segments if s.sequence == sequence)
        self.segments = [segment for segment in self.segments if segment.sequence != sequence]
        for names in self.in_flight:
            names.discard(sequence)
        self.ended.append(sequence)
        self._schedule()

    def _schedule(self) -> None:
        """Sets the time of the next call, unless it is set. More segments can join until then."""
        if not self.wake.is_set():
            spacing = SPACING_SECONDS_PER_SEQUENCE * len(self.sequences)
            self.next_call = time.monotonic() + min(spacing, MAX_SPACING_SECONDS)
            self.wake.set()

    async def _run(self) -> None:
        """Two senders take turns, so that the next snapshot is stored while a call is under way."""
        await asyncio.gather(self._send(), self._send())

    async def _send(self) -> None:
        while True:
            async with self.storing:
                await self._wait_for_turn()
                segments, ended = self._take()
                size, names = sum(map(unshared_size, segments)), {s.sequence for s in segments}
                self.in_flight.append(names)
                stored = asyncio.ensure_future(asyncio.to_thread(self._store, segments))
                await asyncio.wait([stored])
                await self.calling.acquire()
            try:
                result = await self._call(AnalysisRequest(self.name, *await stored, ended))
            except RayActorError:
                result = None
            except Exception as error:
                logger.exception("Analyzer %s failed on a snapshot", self.name)
                self.ended += ended
                reason: Reason = "internal_error"
                if isinstance(error, OSError | OutOfMemoryError):  # the call did not get through
                    reason = "analyzer_lost"
                result = AnalysisResult(failures=dict.fromkeys(names, reason))
            finally:
                segments.clear()  # frees the rows and claims, even if a traceback keeps the list
                del stored
                self.calling.release()
            if result is None:
                return self.client.remove(self, "is gone")
            self.nbytes -= size
            result.keep_only(self.in_flight.popleft())
            self.client.on_result(result)

    async def _call(self, request: AnalysisRequest) -> AnalysisResult | None:
        return await await_call(self.handle.analyze.remote(request))

    async def _wait_for_turn(self) -> None:
        """A small snapshot waits for the call before it and for `next_call`, to gather more."""
        await self.wake.wait()
        if sum(map(unshared_size, self.segments)) < UNSHARED_BYTES / 2:
            async with self.calling:
                await asyncio.sleep(self.next_call - time.monotonic())

    def _take(self) -> tuple[list[Segment], list[str]]:
        """Takes the next snapshot's segments off the queue, and the sequences that have ended."""
        count, unshared, size, expanded, keys = 0, 0, 0, 0, set()
        # A small remainder is not worth a stage of its own.
        in_stages = sum(map(unshared_size, self.segments)) > 1.5 * UNSHARED_BYTES
        for segment in self.segments:
            stage_full = in_stages and unshared >= UNSHARED_BYTES
            if stage_full or size >= SNAPSHOT_BYTES or expanded >= EXPANDED_BYTES:
                break
            unshared += unshared_size(segment)
            size += unshared_size(segment) if segment.shared in keys else size_of(segment)
            expanded += size_of(segment)
            keys.add(segment.shared)
            count += 1
        segments, self.segments = self.segments[:count], self.segments[count:]
        ended, self.ended = self.ended, []
        self.next_call = 0.0
        if not self.segments:
            self.wake.clear()
        return segments, ended

    def _store(self, segments: list[Segment]) -> tuple[Any, dict[str, Any]]:
        """Stores the snapshot, and any of its pieces that are new. Returns their ObjectRefs."""
        if not segments:
            return None, {}
        merger, joined, pieces = self.client.merger, [], {}
        for segment in segments:
            parts = cast(RankRows, segment.rows)
            joined.append(replace(segment, rows=None if segment.shared else merger.join(parts)))
            if segment.shared:
                piece = parts.claims[0].piece
                with piece.storing:  # another queue's thread may be storing it
                    if piece.stored is None:
                        piece.stored = ray.put(merger.join(parts))
                pieces[segment.shared] = piece.stored
        return store(encode(merger.schema, joined)), pieces


class AnalyzerClient:
    """Follows the pool as analyzers come and go. A sequence stays in its queue until a replay."""

    merger: RankMerger  # known before the first rows

    def __init__(self, handle: Any, on_result: Callable[[AnalysisResult], None]) -> None:
        self.handle = for_large_messages(handle)
        self.on_result = on_result
        self.layout: str | None = None  # that of the joined rows, as JSON
        self.queues: dict[str, AnalyzerQueue] = {}  # round robin: the first gets the next sequence
        self.queue_of: dict[str, AnalyzerQueue] = {}
        self.answering = Gauge("headwatch_analyzers", "Analyzers that answer this replica")
        self.task = asyncio.create_task(self._discover())

    @property
    def nbytes(self) -> int:
        return sum(queue.nbytes for queue in self.queues.values())

    async def prepare(self, merger: RankMerger) -> None:
        """Waits until the analyzers are ready for this layout. New ones learn it from a ping."""
        self.merger, layout = merger, merger.layout.model_dump_json()
        await call_all(self.handle, PREPARE_SECONDS, "prepare", layout)
        self.layout = layout

    def put(self, segment: Segment) -> None:
        if segment.start == 0 and self.queues:
            first = self.queues.pop(next(iter(self.queues)))
            self.queues[first.name] = self.queue_of[segment.sequence] = first
        if queue := self.queue_of.get(segment.sequence):
            queue.put(segment)
        else:
            self.on_result(AnalysisResult(failures={segment.sequence: "analyzer_lost"}))

    def release(self, sequence: str) -> None:
        if queue := self.queue_of.pop(sequence, None):
            queue.release(sequence)

    def remove(self, queue: AnalyzerQueue, why: str) -> None:
        logger.warning("Analyzer %s %s, with %d sequences", queue.name, why, len(queue.sequences))
        del self.queues[queue.name]
        queue.task.cancel()
        del queue.task  # its traceback would keep the queue in a cycle, with the rows on their way
        queue.segments.clear()
        for sequence in queue.sequences:
            del self.queue_of[sequence]
        self.on_result(AnalysisResult(failures=dict.fromkeys(queue.sequences, "analyzer_lost")))

    def close(self) -> None:
        for task in (self.task, *(queue.task for queue in self.queues.values())):
            task.cancel()

    async def _discover(self) -> None:
        while True:
            question = "ping", list(self.queue_of), self.layout
            answers, silent = await call_all(self.handle, SILENCE_SECONDS, *question)
            names = [name for name in answers if name]
            self.answering.set(len(names))
            for name in set(names) - self.queues.keys():
                self.queues[name] = AnalyzerQueue(self, name)
            if names or not silent:  # if none answers, the silent ones are kept: they may recover
                for name in self.queues.keys() - set(names):
                    self.remove(self.queues[name], "does not answer" if silent else "is gone")
            await asyncio.sleep(DISCOVERY_SECONDS)
