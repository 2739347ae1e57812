"""The recorder by itself: its sample, a continued turn, and a disk that stands still."""

import asyncio
import random
import threading

import numpy as np
import pytest
import torch

from pipelines import read_recording
from pipelines.messages import Verdict
from pipelines.policy.rules import Policy
from pipelines.recording.writer import RecordingWriter
from serving.relay import recorder as recorder_module
from serving.relay.recorder import Recorder
from serving.relay.sequence import Sequence
from serving.settings.model import Settings
from tests.pipelines.rig import new_report
from tests.serving.relay.rig import BLOCK, LAYOUT, Rig, alone, rows_of, until  # noqa: F401
from tests.serving.relay.test_checkpoints import text


@pytest.fixture
def recording_rig(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "SEGMENT_BYTES", 16 * LAYOUT.row_bytes)

    def make(**settings):
        rig = Rig()
        writer = RecordingWriter(tmp_path, 2**30)
        rig.relay.recorder = Recorder(Settings(**settings), writer, rig.client.ranks)
        rig.relay._end = lambda *_: asyncio.sleep(0, Verdict("checked", "allow", report=b"{}"))
        return rig, rig.relay.recorder

    return make


def outcomes(recorder):
    return {name: recorder.outcomes.labels(name)._value.get() for name in ("written", "behind")}


def test_the_sample_is_the_share_that_was_asked_for(recording_rig):
    async def run():
        _, recorder = recording_rig(record_sample=0.1)
        names = (random.Random(number).randbytes(16).hex() for number in range(2000))
        subjects = (new_report(sequence=name).subject for name in names)
        return sum(recorder.begin(Sequence(subject, Policy(), [1], 4)) for subject in subjects)

    assert 160 < asyncio.run(run()) < 240


def test_a_continued_turn_is_recorded_with_every_row(recording_rig, tmp_path):
    async def run():
        rig, recorder = recording_rig()
        await rig.check(rig.run(text(100)))
        await rig.check(rig.run(text(100) + text(9), text(6)))
        await recorder.flush()
        await until(lambda: not rig.lent)
        return rig.shipped

    assert asyncio.run(run()) < 130
    _, turn = read_recording(tmp_path)
    assert turn.token_ids == [*text(100), *text(9), *text(6)[:-1]]
    assert torch.equal(turn.q(0)[0], rows_of(turn.token_ids)[:, 0, 0])


def test_a_disk_that_stands_still_delays_nothing_and_takes_bounded_memory(
    recording_rig, tmp_path, monkeypatch
):
    monkeypatch.setattr(recorder_module, "HOLD_SECONDS", 0.1)

    async def run():
        (rig, recorder), moving = recording_rig(queue_bytes=100_000), threading.Event()
        recorder.thread.submit(moving.wait)
        for number in range(60):
            await rig.check(rig.run(text(5, number), text(5)))
        await until(lambda: not rig.lent)
        assert 90_000 < recorder.waiting_bytes <= 100_000
        assert recorder.thread._work_queue.qsize() < 50
        slots = np.arange(BLOCK)[:, None]  # of the first sequence
        rig.shadow.write(slots, np.zeros((BLOCK, LAYOUT.row_bytes), np.uint8), lambda: False)
        moving.set()
        await recorder.flush()
        await until(lambda: not (recorder.waiting_bytes or recorder.reading))
        return outcomes(recorder)

    counts, recorded = asyncio.run(run()), [*read_recording(tmp_path)]
    assert counts["written"] + counts["behind"] == 60
    assert 0 < counts["written"] == len(recorded) == len(list(tmp_path.iterdir()))
    assert recorded[0].header.subject.sequence == "1", "the overwritten one was recorded"
    assert all(torch.equal(each.q(0)[0], rows_of(each.token_ids)[:, 0, 0]) for each in recorded)
    assert {len(each.token_ids) for each in recorded} == {9}
