"""Hands a replica's rows and reports to the recording, in a thread that nothing waits for."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np
import orjson
from prometheus_client import Counter, Gauge

from pipelines.formats.snapshot import Segment
from pipelines.log import logger
from pipelines.messages import Verdict
from pipelines.recording.file import Header, Trailer
from pipelines.recording.writer import Outcome, PartialFile, RecordingWriter
from serving.relay.sequence import Sequence
from serving.settings.model import Settings
from serving.transport.ranks import Ranks
from serving.transport.table import PageTable

SEGMENT_BYTES = 32 * 2**20  # of the rows that are read and written at once
JOB_BYTES, ROW_BYTES = 2048, 16  # what a waiting job takes. Its rows are still in the shadow cache
HOLD_SECONDS = 2  # for so long, rows that wait for the disk keep their pages from the engine


class Recorder:
    """It reads the shadow cache by itself, and so gets the rows that an analyzer has no need of."""

    def __init__(self, settings: Settings, writer: RecordingWriter, ranks: Ranks) -> None:
        self.settings = settings
        self.writer = writer
        self.ranks = ranks
        self.segment_rows = max(1, SEGMENT_BYTES // ranks.widest_row_bytes)
        self.running: dict[str, PartialFile] = {}
        self.taken: dict[str, int] = {}  # of a running sequence: how many rows the thread has got
        self.reading: dict[str, tuple[asyncio.Future, float]] = {}  # its last such job, and since
        self.thread = ThreadPoolExecutor(1, "recorder")
        self.waiting_bytes = 0
        self.outcomes = Counter("headwatch_recorded_sequences", "Sampled sequences", ["outcome"])
        for outcome in get_args(Outcome):
            self.outcomes.labels(outcome)
        size = Gauge("headwatch_recording_bytes", "The size of the recording's folder")
        size.set_function(lambda: writer.nbytes)

    def begin(self, sequence: Sequence) -> bool:
        """Returns whether the sequence is sampled. A request's choices are all sampled, or none."""
        subject, settings = sequence.subject, self.settings
        if sampled := int(subject.request[:8], 16) < settings.record_sample * 16**8:
            header = Header(
                subject=subject,
                prompt_length=sequence.prompt_length,
                policy=sequence.policy,
                rank=settings.rank,
                svd_method=settings.svd_method,
            )
            self.running[subject.sequence] = PartialFile(self.ranks.layout.expanded, header)
        return sampled

    def put(self, sequence: Sequence) -> None:
        """Call this whenever more of its rows may be ready."""
        if not (file := self.running.get(name := sequence.subject.sequence)):
            return
        start, stop = self.taken.get(name, 0), sequence.ready_rows
        if start >= stop or file.dropped:
            return
        cuts = range(start, stop, self.segment_rows)
        add = partial(self._add, file, sequence.pages, [*sequence.segments(start, stop, cuts)])
        if job := self._submit(add, file, ROW_BYTES * (stop - start)):
            self.taken[name], self.reading[name] = stop, (job, time.monotonic())
            job.add_done_callback(partial(self._read, name))

    def _add(
        self, file: PartialFile, pages: PageTable, segments: list[tuple[Segment, np.ndarray]]
    ) -> None:
        for segment, positions in segments:
            if not file.dropped and (rows := self.ranks.read([(pages, positions)])[0]):
                self.writer.add(file, replace(segment, rows=self.ranks.expand(rows)))
            else:
                file.dropped = file.dropped or "behind"
                return self.writer.remove(file)

    def _read(self, name: str, job: asyncio.Future) -> None:
        if self.reading[name][0] is job:
            del self.reading[name]

    def needs_rows(self, name: str) -> bool:
        """Whether the sequence's pages should stay lent. After that they last until reused."""
        return name in self.reading and time.monotonic() - self.reading[name][1] < HOLD_SECONDS

    def end(self, sequence: Sequence, verdict: Verdict | None) -> None:
        """`verdict` has its report, or is None if the sequence is to be left out."""
        if not (file := self.running.pop(name := sequence.subject.sequence, None)):
            return
        output, report = sequence.tokens[sequence.prompt_length :], verdict and verdict.report
        marks = sequence.marks

        def finish() -> None:
            self.writer.finish(file, Trailer.of(output, orjson.loads(report or ""), marks))
            self.outcomes.labels(file.dropped or "written").inc()

        if verdict and self.settings.record_flagged and verdict.action == "allow":
            file.dropped = "unflagged"
        if not (
            report and self._submit(finish, file, len(report) + ROW_BYTES * sequence.prompt_length)
        ):
            if file.dropped:
                self.outcomes.labels(file.dropped).inc()
            if name in self.taken:  # so these jobs, which are not counted, stay few on a slow disk
                self.thread.submit(self.writer.remove, file)
        self.taken.pop(name, None)

    async def flush(self) -> None:
        await asyncio.wrap_future(self.thread.submit(lambda: None))

    def _submit(
        self, job: Callable[[], None], file: PartialFile, size: int
    ) -> asyncio.Future | None:
        """Returns None if the file is dropped, as it is once too many bytes wait for the disk."""
        size += JOB_BYTES
        if self.waiting_bytes + size > self.settings.queue_bytes:
            file.dropped = file.dropped or "behind"
        if file.dropped:
            return None
        self.waiting_bytes += size
        done = asyncio.wrap_future(self.thread.submit(job))
        done.add_done_callback(partial(self._job_done, size))
        return done

    def _job_done(self, size: int, job: asyncio.Future) -> None:
        self.waiting_bytes -= size
        if error := job.exception():
            logger.error("The recording has lost a sequence", exc_info=error)
