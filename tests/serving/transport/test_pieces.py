"""Shared prefixes from the tracker to an analyzer's queue, over a real socket."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest

from pipelines.policy.rules import Policy
from serving.engine.capture import REPLAY, TAG
from serving.engine.worker import shipper
from serving.engine.worker.shadow import Shadow
from serving.engine.worker.tracker import Tracker
from serving.relay import analyzer_client
from serving.relay.backlog import Backlog
from serving.relay.relay import Relay
from serving.relay.sequence import Sequence
from serving.transport.pieces import Claim, Piece
from tests.pipelines.rig import new_report
from tests.serving.engine.worker.test_tracker import LAYOUT
from tests.serving.relay.test_relay import alone  # noqa: F401

BLOCK, PIECE, KEPT, LAST = 2, 4, 2, 15
ROW = LAYOUT.row_bytes


class Rig:
    """A slot's row starts as its number. No analyzer takes anything from the queue."""

    async def start(self, folder, queue_rows=1000, arena_rows=1000):
        self.relay = Relay(Mock(), Mock(), queue_rows * ROW)
        self.relay.policy_actor = Mock()
        self.queue = self.relay.analyzers.queues["only"] = analyzer_client.AnalyzerQueue(
            self.relay.analyzers, "only"
        )
        self.queue.task.cancel()
        self.relay.analyzers.handle.broadcast.side_effect = TimeoutError
        connected = self.relay.listen(address := str(folder / "s"), 1)
        self.shadow = Shadow(LAYOUT, LAST + 1, BLOCK)
        for slot in range((LAST + 1) * BLOCK):
            self.write(slot, slot)
        sizes = arena_rows * ROW, address, KEPT * PIECE * ROW
        self.tracker = Tracker(shipper.Shipper(LAYOUT, self.shadow, *sizes), [0], 4)
        await connected
        return self

    def write(self, slot, value):
        self.shadow.write(np.array([[slot]]), np.full((1, 4), value, np.float32).view(np.uint8))

    async def request(self, *blocks, **extra):
        """A prompt that finds `blocks` cached, and has one more token. Returns the rows shipped."""
        self.name, length = f"s{len(self.relay.sequences)}", len(blocks) * BLOCK + 1
        subject = replace(new_report().subject, sequence=self.name)
        sequence = self.relay.sequences[self.name] = Sequence(subject, Policy(), range(length), 4)
        self.relay.take_tokens(sequence, [0], finished=False)
        new = SimpleNamespace(req_id=self.name, prompt_len=length, block_ids=[[*blocks, LAST]])
        new.num_computed_tokens = length - 1
        new.sampling_params = SimpleNamespace(extra_args={TAG: self.name, **extra})
        step = SimpleNamespace(scheduled_new_reqs=[new], num_scheduled_tokens={self.name: 1})
        step.scheduled_cached_reqs = SimpleNamespace(
            req_ids=[], num_computed_tokens=[], new_block_ids=[]
        )
        before = self.relay.shipped._value.get()
        self.tracker.after_forward(step)
        async with asyncio.timeout(30):
            while not (sequence.backlog.next_row == length or sequence.reason):
                await asyncio.sleep(0.001)
        return (self.relay.shipped._value.get() - before) / ROW

    def values(self):
        """Of the latest request's cached rows, as they wait for the analyzer."""
        parts = [
            segment.rows[0] for segment in self.queue.segments if segment.sequence == self.name
        ]
        return [value for part in parts for value in LAYOUT.tensor(part)[:, 0, 0, 0].tolist()][:-1]

    def release(self):
        for name in self.relay.sequences:
            self.relay.analyzers.release(name)


@pytest.fixture
def run(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(shipper, "PIECE_ROWS", PIECE - 1)

    def run(test, **sizes):
        async def main():
            await test(await Rig().start(tmp_path_factory.mktemp("p"), **sizes))

        asyncio.run(main())

    return run


def test_a_piece_is_sent_and_counted_once(run):
    async def test(rig):
        assert [await rig.request(3, 1, 0, 2) for _ in range(5)] == [9, 1, 1, 1, 1]
        assert rig.values() == [6, 7, 2, 3, 0, 1, 4, 5]
        assert rig.relay.nbytes == (8 + 5) * ROW
        assert not any(sequence.reason for sequence in rig.relay.sequences.values())
        rig.release()
        assert rig.relay.nbytes == 0

    run(test, queue_rows=13)


def test_the_least_recently_used_piece_goes(run):
    async def test(rig):
        a, b, c = (0, 1), (2, 3), (4, 5)
        assert [await rig.request(*piece) for piece in (a, b, a, c, a, b)] == [5, 5, 1, 5, 1, 5]
        assert rig.values() == [4, 5, 6, 7]
        assert len(rig.relay.pieces[0].kept) == KEPT
        assert rig.relay.nbytes == (3 * PIECE + 6) * ROW, "what has gone may still be waiting"

    run(test)


def test_pieces_that_wait_fill_the_queue(run):
    async def test(rig):
        for first in (0, 2, 4):
            await rig.request(first, first + 1)
        assert [s.reason for s in rig.relay.sequences.values()] == [None, None, "overloaded"]
        assert rig.relay.nbytes == 10 * ROW
        rig.release()
        await rig.request(4, 5)
        assert rig.values() == [8, 9, 10, 11]

    run(test, queue_rows=12)


def test_rewritten_blocks_get_another_key(run):
    async def test(rig):
        await rig.request(0, 1)
        rig.write(3, -1)
        assert await rig.request(0, 1) == 5
        assert rig.values() == [0, 1, 2, -1]
        rig.shadow.copy_blocks([(5, 0)])
        assert await rig.request(0, 1) == 5
        assert rig.values() == [10, 11, 2, -1]
        assert len({segment.shared for segment in rig.queue.segments} - {None}) == 3

    run(test)


def test_engines_share_no_key():
    assert len({Shadow(LAYOUT, 2, BLOCK, salt).key_of(np.array([[0]])) for salt in "ab"}) == 2


def test_a_prefix_longer_than_what_is_kept_shares_its_start(run):
    async def test(rig):
        assert [await rig.request(*range(7)) for _ in range(2)] == [15, 7]
        assert rig.values() == list(range(14))
        assert await rig.request(*range(7), **{REPLAY: True}) == 15

    run(test)


def test_kept_pieces_leave_the_arena_and_other_rows_stay_until_they_are_released(run):
    async def test(rig):
        arena = rig.tracker.shipper.arena
        for _ in range(3):
            await rig.request(0, 1, 2)
        arena.reclaim()
        assert arena.room == 10 - 3 * 3
        assert not rig.tracker.shipper.ship_piece("late", 0, np.array([[4], [5]]))
        rig.release()
        assert await rig.request(4, 5) == 5
        assert rig.values() == [8, 9, 10, 11]

    run(test, arena_rows=10)


def test_a_prefix_goes_unshared_where_the_room_is_fragmented(run):
    async def test(rig):
        arena = rig.tracker.shipper.arena
        for place in [arena.reserve(1) for _ in range(12)]:
            arena.returned[place.start] = bool(place.start % PIECE)
        assert await rig.request(0, 1) == 5
        assert not any(segment.shared for segment in rig.queue.segments)
        assert rig.relay.sequences[rig.name].reason is None

    run(test, arena_rows=12)


def test_a_snapshot_counts_each_of_its_pieces_once(run, monkeypatch):
    monkeypatch.setattr(analyzer_client, "SNAPSHOT_BYTES", 2 * PIECE * ROW)

    async def test(rig):
        for blocks in [(0, 1), (0, 1), (2, 3, 4, 5)]:
            await rig.request(*blocks)
        segments, _ = rig.queue._take()
        assert [segment.sequence for segment in segments] == ["s0", "s0", "s1", "s1", "s2"]

    run(test)


def test_rows_that_wait_for_a_disk_leave_the_arena(run):
    async def test(rig):
        rig.relay.recorder = Mock(running={"s0": None})
        await rig.request(0)
        await rig.request(1)
        (arena := rig.tracker.shipper.arena).reclaim()
        assert (rig.relay.recorder.put.call_count, arena.room) == (2, 10 - 3)

    run(test, arena_rows=10)


@pytest.mark.parametrize(
    ("keys", "stop", "shared"),
    [("aa", 4, True), ("aa", 3, False), ("a ", 4, False), ("ab", 4, False)],
)
def test_rows_are_shared_only_as_the_same_whole_piece_of_every_rank(keys, stop, shared):
    backlog, rows = Backlog(), pa.py_buffer(b"0123")
    for rank, key in enumerate(keys):
        backlog.add(rank, 0, rows, Claim(Piece(key, rows)) if key.strip() else None)
    parts = backlog.take(stop, (1, 1))
    assert (parts, bool(parts.claims)) == ([rows[:stop]] * 2, shared)
    assert backlog.nbytes == 2 * (4 - stop)
