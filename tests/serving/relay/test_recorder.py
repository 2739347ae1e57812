"""The recorder by itself: its sample, and a disk that stands still."""

import asyncio
import random
import threading
from dataclasses import replace

import pytest
from prometheus_client import REGISTRY

from pipelines import read_recording
from pipelines.formats.snapshot import Layout
from pipelines.messages import Verdict
from pipelines.policy.rules import Policy
from pipelines.recording.writer import RecordingWriter
from serving.relay.recorder import Recorder
from serving.relay.sequence import Sequence
from serving.settings.model import Settings
from serving.transport.ranks import RankMerger, RankRows
from tests.pipelines.recording.test_recording import HEADS, rows_of
from tests.pipelines.rig import new_report, segments_of


@pytest.fixture
def recorder_with(tmp_path, monkeypatch):
    monkeypatch.setattr(REGISTRY, "register", lambda _: None)
    merger = RankMerger([Layout(model="m", dtype="float32", heads=HEADS)])
    return lambda **settings: Recorder(
        Settings(**settings), RecordingWriter(tmp_path, 2**30), merger
    )


def sequence_of(number):
    request = random.Random(number).randbytes(16).hex()
    return Sequence(new_report(sequence=request).subject, Policy(), range(5), 4)


def test_the_sample_is_the_share_that_was_asked_for(recorder_with):
    recorder = recorder_with(record_sample=0.1)
    assert 160 < sum(recorder.begin(sequence_of(n)) for n in range(2000)) < 240


def test_a_disk_that_stands_still_delays_nothing_and_takes_bounded_memory(recorder_with, tmp_path):
    recorder, moving = recorder_with(queue_bytes=100_000), threading.Event()

    async def run():
        recorder.thread.submit(moving.wait)
        for sequence in map(sequence_of, range(200)):
            recorder.begin(sequence)
            for segment in segments_of(sequence.subject.sequence, rows_of(9), 5, 4):
                recorder.put(replace(segment, rows=RankRows([segment.rows])))
            recorder.end(sequence, Verdict("checked", "allow", report=b"{}"))
        waiting = recorder.waiting_bytes, recorder.thread._work_queue.qsize()
        moving.set()
        await recorder.flush()
        return waiting

    nbytes, jobs = asyncio.run(run())
    counts = {s.labels["outcome"]: s.value for s in recorder.outcomes.collect()[0].samples}
    assert (90_000 < nbytes <= 100_000, jobs < 50, recorder.waiting_bytes) == (True, True, 0)
    assert counts["written"] + counts["behind"] == 200
    assert [len(each.token_ids) for each in read_recording(tmp_path)] == [9] * int(
        counts["written"]
    )
    assert 0 < counts["written"] == len(list(tmp_path.iterdir()))
