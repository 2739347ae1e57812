"""The tracker and the shipper over a real socket, when the arena is too small for the rows."""

from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from analyzers.heads import Heads
from pipelines.formats.snapshot import Layout
from serving.engine.capture import TAG
from serving.engine.worker.shadow import Shadow
from serving.engine.worker.shipper import Shipper
from serving.engine.worker.tracker import Tracker
from serving.transport import ranks
from serving.transport.messages import RowsLost

BLOCK, ARENA_ROWS, INTERVAL = 4, 6, 4
HEADS = Heads(layers=(0,), heads=(0,), key_head_of=(0,), dim=2, scales=(1.0,))
LAYOUT = Layout(model="model", dtype="float32", heads=HEADS)


class Engine:
    """Plays vLLM's scheduler and forward pass for request "a". A row holds its own position."""

    def __init__(self, address):
        # Until `drain`, the rows stay in the arena, as they do when an analyzer is stalled.
        self.arrived, self.positions, self.lost = SimpleQueue(), [], []
        ranks.listen(address, 1, lambda _, batch: self.arrived.put(batch), in_place=lambda _: True)
        self.shadow = Shadow(LAYOUT, 8, BLOCK)
        self.shipper = Shipper(LAYOUT, self.shadow, ARENA_ROWS * LAYOUT.row_bytes, address)
        self.tracker = Tracker(self.shipper, [0], INTERVAL)

    @property
    def waiting(self):
        return ARENA_ROWS - self.shipper.arena.room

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
        self.shipper.report_lost("end", 0)
        self.shipper.flush()
        while (batch := self.arrived.get(timeout=30))[0].sequence != "end":
            for message in batch:
                assert message.sequence == "a"
                if isinstance(message, RowsLost):
                    self.lost.append(message.start)
                else:
                    assert message.start == len(self.positions)
                    self.positions += LAYOUT.tensor(message.rows)[:, 0, 0, 0].tolist()

    def received(self):
        """The positions in the order of their arrival, and where the rows were declared lost."""
        self.drain()
        assert not self.tracker.tracked
        return self.positions, self.lost


@pytest.fixture
def engine(tmp_path_factory):
    return Engine(str(tmp_path_factory.mktemp("t") / "s"))


def test_the_last_rows_leave_before_their_blocks_are_reused(engine):
    engine.step([5, 2], range(3), prompt=3)
    for position in (3, 4):
        engine.step([5, 2], range(position, position + 1))
    assert engine.waiting == 3, "the window has not ended"
    engine.step(finished=["a"])
    assert engine.received() == ([0, 1, 2, 3, 4], [])


def test_rows_that_found_no_room_follow_when_there_is_some(engine):
    engine.step([5, 2, 7], range(9), prompt=9)
    assert engine.waiting == ARENA_ROWS
    engine.drain()
    engine.step([5, 2, 7], range(9, 10))
    assert engine.waiting == 10 - ARENA_ROWS
    engine.step(finished=["a"])
    assert engine.received() == (list(range(10)), [])


@pytest.mark.parametrize("preempted", [False, True])
def test_rows_that_never_found_room_are_reported_lost(engine, preempted):
    engine.step([5, 2, 7], range(9), prompt=9)
    if preempted:
        engine.step(preempted=["a"])
    engine.step(finished=["a"])
    assert engine.received() == (list(range(ARENA_ROWS)), [ARENA_ROWS])


def test_rows_lost_to_a_preemption_are_computed_again_and_none_leaves_twice(engine):
    engine.step([5, 2, 7], range(9), prompt=9)
    engine.step(preempted=["a"])
    engine.drain()
    engine.step([1, 0, 3], range(4), prompt=9)
    assert not engine.waiting
    engine.step([1, 0, 3], range(4, 10))
    engine.step(finished=["a"])
    assert engine.received() == (list(range(10)), [])
