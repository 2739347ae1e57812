"""Hands a replica's rows and reports to the recording, in a thread that nothing waits for."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import cast, get_args

import orjson
from prometheus_client import Counter, Gauge

from pipelines.formats.snapshot import Segment
from pipelines.log import logger
from pipelines.messages import Verdict
from pipelines.recording.file import Header, Trailer
from pipelines.recording.writer import Outcome, PartialFile, RecordingWriter
from serving.relay.sequence import Sequence
from serving.settings.model import Settings
from serving.transport.ranks import RankMerger, RankRows

JOB_BYTES = 2048  # what a waiting job takes beside its rows


class Recorder:
    def __init__(self, settings: Settings, writer: RecordingWriter, merger: RankMerger) -> None:
        self.settings = settings
        self.writer = writer
        self.merger = merger
        self.running: dict[str, PartialFile] = {}
        self.begun: set[str] = set()  # the running sequences of which the thread has got rows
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
            self.running[subject.sequence] = PartialFile(self.merger.layout, header)
        return sampled

    def put(self, segment: Segment) -> None:
        if not (file := self.running.get(segment.sequence)):
            return
        # This copy has no claims, so a slow disk does not keep pieces counted in the relay's queue.
        parts = RankRows(cast(RankRows, segment.rows))
        segment = replace(segment, rows=None, shared=None)

        def add() -> None:
            self.writer.add(file, replace(segment, rows=self.merger.join(parts)))

        if self._submit(add, file, parts.size):
            self.begun.add(segment.sequence)

    def end(self, sequence: Sequence, verdict: Verdict | None) -> None:
        """`verdict` has its report, or is None if the engine refused the sequence."""
        if not (file := self.running.pop(name := sequence.subject.sequence, None)):
            return
        output, report = sequence.tokens[sequence.prompt_length :], verdict and verdict.report

        def finish() -> None:
            self.writer.finish(file, Trailer(output_ids=output, report=orjson.loads(report or "")))
            self.outcomes.labels(file.dropped or "written").inc()

        if verdict and self.settings.record_flagged and verdict.action == "allow":
            file.dropped = "unflagged"
        if not (report and self._submit(finish, file, len(report))):
            if file.dropped:
                self.outcomes.labels(file.dropped).inc()
            if name in self.begun:  # so these jobs, which are not counted, stay few on a slow disk
                self.thread.submit(self.writer.remove, file)
        self.begun.discard(name)

    async def flush(self) -> None:
        await asyncio.wrap_future(self.thread.submit(lambda: None))

    def _submit(self, job: Callable[[], None], file: PartialFile, size: int) -> bool:
        """Returns False if the file is dropped, as it is once too many bytes wait for the disk."""
        size += JOB_BYTES
        if self.waiting_bytes + size > self.settings.queue_bytes:
            file.dropped = file.dropped or "behind"
        if file.dropped:
            return False
        self.waiting_bytes += size
        done = asyncio.wrap_future(self.thread.submit(job))
        done.add_done_callback(partial(self._job_done, size))
        return True

    def _job_done(self, size: int, job: asyncio.Future) -> None:
        self.waiting_bytes -= size
        if error := job.exception():
            logger.error("The recording has lost a sequence", exc_info=error)
