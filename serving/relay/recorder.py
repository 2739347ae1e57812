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
        self.begun: set[str] = set()  # those of which the thread has been given rows
        self.thread = ThreadPoolExecutor(1, "recorder")
        self.waiting_bytes = 0
        self.outcomes = Counter("headwatch_recorded_sequences", "Sampled sequences", ["outcome"])
        for outcome in get_args(Outcome):
            self.outcomes.labels(outcome)
        size = Gauge("headwatch_recording_bytes", "The size of the recording's folder")
        size.set_function(lambda: writer.nbytes)

    def begin(self, sequence: Sequence) -> bool:
        """Returns whether it is in the sample, as all choices of a request are or none."""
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
        parts = RankRows(
            cast(RankRows, segment.rows)
        )  # without claims: a slow disk fills no other queue
        segment = replace(segment, rows=None, shared=None)

        def add(partial_file: PartialFile) -> None:
            self.writer.add(partial_file, replace(segment, rows=self.merger.join(parts)))

        if (partial_file := self.running.get(segment.sequence)) and self._submit(
            add, partial_file, parts.size
        ):
            self.begun.add(segment.sequence)

    def end(self, sequence: Sequence, verdict: Verdict | None) -> None:
        """`verdict` has its report, or is None if the engine refused the sequence."""
        name, output = sequence.subject.sequence, sequence.tokens[sequence.prompt_length :]
        partial_file, report = self.running.pop(name, None), verdict and verdict.report

        def finish(partial_file: PartialFile) -> None:
            self.writer.finish(
                partial_file, Trailer(output_ids=output, report=orjson.loads(report or ""))
            )
            self.outcomes.labels(partial_file.dropped or "written").inc()

        if partial_file and verdict and self.settings.record_flagged and verdict.action == "allow":
            partial_file.dropped = "unflagged"
        if partial_file and not (report and self._submit(finish, partial_file, len(report))):
            if partial_file.dropped:
                self.outcomes.labels(partial_file.dropped).inc()
            if name in self.begun:  # and so no more can wait than sequences were running
                self.thread.submit(self.writer.remove, partial_file)
        self.begun.discard(name)

    async def flush(self) -> None:
        await asyncio.wrap_future(self.thread.submit(lambda: None))

    def _submit(
        self, job: Callable[[PartialFile], None], partial_file: PartialFile, size: int
    ) -> bool:
        size += JOB_BYTES
        if self.waiting_bytes + size > self.settings.queue_bytes:
            partial_file.dropped = partial_file.dropped or "behind"
        if partial_file.dropped:
            return False
        self.waiting_bytes += size
        done = asyncio.wrap_future(self.thread.submit(job, partial_file))
        done.add_done_callback(partial(self._account, size))
        return True

    def _account(self, size: int, job: asyncio.Future) -> None:
        self.waiting_bytes -= size
        if error := job.exception():
            logger.error("The recording has lost a sequence", exc_info=error)
