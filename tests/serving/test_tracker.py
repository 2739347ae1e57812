"""The tracker and the shipper over a real socket, when the ring is too small for the rows."""

import socket
import threading
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from analyzers.heads import Heads
from pipelines.snapshot import Layout, decode
from pipelines.wire import Wire
from serving.engine.shadow import Shadow
from serving.engine.shipper import Shipper
from serving.engine.tracker import TAG, Tracker
from tests.serving.harness import wait_until

BLOCK, RING_ROWS, INTERVAL = 4, 6, 4
HEADS = Heads(layers=(0,), heads=(0,), key_head_of=(0,), dim=2, scales=(1.0,))
LAYOUT = Layout(model="model", dtype="float32", heads=HEADS)


class Engine:
    """Plays vLLM's scheduler and forward pass for request "a". A row holds its own position."""

    def __init__(self, listener):
        self.shadow = Shadow(LAYOUT, 8, BLOCK)
        ring_bytes = RING_ROWS * LAYOUT.row_bytes
        self.shipper = Shipper(LAYOUT, self.shadow, ring_bytes, listener.getsockname())
        self.tracker = Tracker(self.shipper, [0], INTERVAL)
        self.stream = pa.ipc.open_stream(Wire(listener.accept()[0]))
        # Until `drain`, the relay is as good as stalled.
        self.flowing, writer = threading.Event(), self.shipper.writer
        self.shipper.writer = SimpleNamespace(
            write_table=lambda table: self.flowing.wait() and writer.write_table(table)
        )

    def step(self, blocks=(), positions=range(0), prompt=None, preempted=(), finished=()):
        """With `prompt`, its length, the request is new or comes back."""
        tag = SimpleNamespace(extra_args={TAG: "a"})
        new = SimpleNamespace(req_id="a", prompt_len=prompt, sampling_params=tag)
        new.block_ids, new.num_computed_tokens = [blocks], positions.start
        running = SimpleNamespace(req_ids=[], num_computed_tokens=[], new_block_ids=[])
        if positions and not prompt:
            vars(running).update(
                req_ids=["a"], num_computed_tokens=[positions.start], new_block_ids=[None]
            )
        step = SimpleNamespace(
            preempted_req_ids=preempted,
            finished_req_ids=finished,
            num_scheduled_tokens={"a": len(positions)},
            scheduled_new_reqs=[new] if prompt else [],
            scheduled_cached_reqs=running,
        )
        self.tracker.before_forward(step)
        if preempted or finished:
            for slot in range(8 * BLOCK):  # another sequence gets its blocks in this very step
                self.write(slot, -1)
        for position in positions:
            self.write(blocks[position // BLOCK] * BLOCK + position % BLOCK, position)
        self.tracker.after_forward(step)

    def write(self, slot, value):
        self.shadow.write(np.array([[slot]]), np.full((1, 4), value, np.float32).view(np.uint8))

    def drain(self):
        self.flowing.set()
        wait_until(lambda: self.shipper.sent == self.shipper.put)

    def received(self):
        """The positions in the order of their arrival, and where the rows were declared lost."""
        self.shipper.report_lost("end", 0)
        self.shipper.flush()
        self.drain()
        positions, lost = [], []
        for segment in (segment for batch in self.stream for segment in decode(batch)):
            if segment.sequence == "end":
                break
            assert segment.sequence == "a"
            if segment.rows is None:
                lost.append(segment.start)
            else:
                assert segment.start == len(positions)
                positions += LAYOUT.tensor(segment.rows)[:, 0, 0, 0].tolist()
        assert not self.tracker.tracked
        return positions, lost


@pytest.fixture
def engine():
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")
        listener.listen()
        yield Engine(listener)


def test_the_last_rows_leave_before_their_blocks_are_reused(engine):
    engine.step([5, 2], range(3), prompt=3)
    for position in (3, 4):
        engine.step([5, 2], range(position, position + 1))
    assert engine.shipper.put == 3, "the window has not ended"
    engine.step(finished=["a"])
    assert engine.received() == ([0, 1, 2, 3, 4], [])


def test_rows_that_found_no_room_follow_when_there_is_some(engine):
    engine.step([5, 2, 7], range(9), prompt=9)
    assert engine.shipper.put == RING_ROWS
    engine.drain()
    engine.step([5, 2, 7], range(9, 10))
    assert engine.shipper.put == 10
    engine.step(finished=["a"])
    assert engine.received() == (list(range(10)), [])


@pytest.mark.parametrize("preempted", [False, True])
def test_rows_that_never_found_room_are_reported_lost(engine, preempted):
    engine.step([5, 2, 7], range(9), prompt=9)
    if preempted:
        engine.step(preempted=["a"])
    engine.step(finished=["a"])
    assert engine.received() == (list(range(RING_ROWS)), [RING_ROWS])


def test_rows_lost_to_a_preemption_are_computed_again_and_none_leaves_twice(engine):
    engine.step([5, 2, 7], range(9), prompt=9)
    engine.step(preempted=["a"])
    engine.drain()
    engine.step([1, 0, 3], range(4), prompt=9)
    assert engine.shipper.put == RING_ROWS
    engine.step([1, 0, 3], range(4, 10))
    engine.step(finished=["a"])
    assert engine.received() == (list(range(10)), [])
