"""Hands a replica's rows and reports to the recording, in a thread that nothing waits for."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import cast, get_args

import orjson
from prometheus_client import Counter, Gauge

from pipelines.actors.policy_actor import Verdict
from pipelines.formats.snapshot import Segment
from pipelines.log import logger
from pipelines.recording.file import Header, Trailer
from pipelines.recording.writer import Draft, Drafts, Outcome
from serving.relay.sequence import Sequence
from serving.settings.model import Settings
from serving.transport.ranks import Joint, Parts

JOB_BYTES = 2048  # what a waiting job takes beside its rows


class Recorder:
    def __init__(self, settings: Settings, drafts: Drafts, joint: Joint) -> None:
        self.settings = settings
        self.drafts = drafts
        self.joint = joint
        self.running: dict[str, Draft] = {}
        self.begun: set[str] = set()  # those of which the thread has been given rows
        self.thread = ThreadPoolExecutor(1, "recorder")
        self.waiting_bytes = 0
        self.outcomes = Counter("headwatch_recorded_sequences", "Sampled sequences", ["outcome"])
        for outcome in get_args(Outcome):
            self.outcomes.labels(outcome)
        size = Gauge("headwatch_recording_bytes", "The size of the recording's folder")
        size.set_function(lambda: drafts.nbytes)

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
            self.running[subject.sequence] = Draft(self.joint.layout, header)
        return sampled

    def put(self, segment: Segment) -> None:
        parts = Parts(cast(Parts, segment.rows))  # without claims: a slow disk fills no other queue
        segment = replace(segment, rows=None, shared=None)

        def add(draft: Draft) -> None:
            self.drafts.add(draft, replace(segment, rows=self.joint.join(parts)))

        if (draft := self.running.get(segment.sequence)) and self._submit(add, draft, parts.size):
            self.begun.add(segment.sequence)

    def end(self, sequence: Sequence, verdict: Verdict | None) -> None:
        """`verdict` has its report, or is None if the engine refused the sequence."""
        name, output = sequence.subject.sequence, sequence.tokens[sequence.prompt_length :]
        draft, report = self.running.pop(name, None), verdict and verdict.report

        def finish(draft: Draft) -> None:
            self.drafts.finish(draft, Trailer(output_ids=output, report=orjson.loads(report or "")))
            self.outcomes.labels(draft.dropped or "written").inc()

        if draft and verdict and self.settings.record_flagged and verdict.action == "allow":
            draft.dropped = "unflagged"
        if draft and not (report and self._submit(finish, draft, len(report))):
            if draft.dropped:
                self.outcomes.labels(draft.dropped).inc()
            if name in self.begun:  # and so no more can wait than sequences were running
                self.thread.submit(self.drafts.remove, draft)
        self.begun.discard(name)

    async def flush(self) -> None:
        await asyncio.wrap_future(self.thread.submit(lambda: None))

    def _submit(self, job: Callable[[Draft], None], draft: Draft, size: int) -> bool:
        size += JOB_BYTES
        if self.waiting_bytes + size > self.settings.queue_bytes:
            draft.dropped = draft.dropped or "behind"
        if draft.dropped:
            return False
        self.waiting_bytes += size
        done = asyncio.wrap_future(self.thread.submit(job, draft))
        done.add_done_callback(partial(self._account, size))
        return True

    def _account(self, size: int, job: asyncio.Future) -> None:
        self.waiting_bytes -= size
        if error := job.exception():
            logger.error("The recording has lost a sequence", exc_info=error)
