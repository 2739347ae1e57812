"""The tracker and the shadow cache over a real socket, with vLLM's part played by the test."""

from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from analyzers.heads import Heads
from pipelines.formats.snapshot import Layout
from serving.engine.capture import TAG
from serving.engine.worker.shadow import ShadowWriter
from serving.engine.worker.tracker import Tracker
from serving.transport import ranks
from serving.transport.table import PageTable

BLOCK, BLOCKS, SPARE, INTERVAL = 4, 8, 3, 4
HEADS = Heads(layers=(0,), heads=(0,), key_head_of=(0,), dim=2, scales=(1.0,))
LAYOUT = Layout(model="model", dtype="float32", heads=HEADS)


class Engine:
    """Plays vLLM's scheduler and forward pass for request "a". A row holds its own position."""

    def __init__(self, address):
        self.arrived, self.max_tokens = SimpleQueue(), 99
        accepted = ranks.listen(address, 1, lambda _, batch: self.arrived.put(batch))
        self.shadow = ShadowWriter(LAYOUT, BLOCKS, BLOCK, SPARE * BLOCK * LAYOUT.row_bytes)
        self.send = ranks.connect(address, self.shadow.file, self.shadow.shape)
        self.tracker, self.ranks = Tracker(self.shadow, self.send, [0], INTERVAL), accepted.result()
        self.table = PageTable(self.ranks.shadows)

    def step(self, blocks=(), positions=range(0), prompt=None, preempted=(), finished=(), final=0):
        """With `prompt`, its length, the request is new or comes back.

        With `final`, the rows from there on are those of rejected drafts.
        """
        params = SimpleNamespace(extra_args={TAG: "a"}, max_tokens=self.max_tokens)
        new = SimpleNamespace(req_id="a", prompt_len=prompt, sampling_params=params)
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
            for slot in range(BLOCKS * BLOCK):  # another sequence gets its blocks in this very step
                self.write(slot, -1)
        for position in positions:
            slot = blocks[position // BLOCK] * BLOCK + position % BLOCK
            self.write(slot, -1 if 0 < final <= position else position)
        self.tracker.after_forward(step, {"a": final} if final else None)

    def write(self, slot, value):
        row = np.full((1, 4), value, np.float32).view(np.uint8)
        self.shadow.write(np.array([[slot]]), row, lambda: False)

    def rows(self):
        """What the replica can read by now, or None if some of it was overwritten."""
        self.send([])
        while batch := self.arrived.get(timeout=30):
            for computed in batch:
                self.table.update(0, computed)
        (rows,) = self.ranks.read([(self.table, np.arange(self.table.length))])
        return rows and LAYOUT.tensor(rows)[:, 0, 0, 0].tolist()

    def assert_nothing_is_left(self):
        self.table.give_back()
        assert not self.tracker.tracked
        assert (self.shadow.lent == self.shadow.returned).all()


@pytest.fixture
def engine(tmp_path_factory):
    return Engine(str(tmp_path_factory.mktemp("t") / "s"))


def test_the_last_rows_outlast_the_reuse_of_their_blocks(engine):
    engine.step([5, 2], range(3), prompt=3)
    for position in (3, 4):
        engine.step([5, 2], range(position, position + 1))
    assert engine.rows() == [0, 1, 2], "the window has not ended"
    engine.step(finished=["a"])
    assert engine.rows() == [0, 1, 2, 3, 4]
    engine.assert_nothing_is_left()


def test_the_row_of_a_rejected_draft_is_never_announced(engine):
    engine.step([5, 2, 7], range(3), prompt=3, final=3)
    engine.step([5, 2, 7], range(3, 7), final=4)
    assert engine.rows() == [0, 1, 2], "only drafts have passed the end of the window"
    engine.step([5, 2, 7], range(4, 8), final=7)
    assert engine.rows() == [*range(7)]
    engine.step([5, 2, 7], range(7, 11), final=8)  # a draft begins a block, and so does its heir
    engine.step([5, 2, 7], range(8, 12), final=9)
    engine.step(finished=["a"])
    assert engine.rows() == [*range(9)]
    engine.assert_nothing_is_left()


def test_the_row_before_max_tokens_is_announced_at_once(engine):
    engine.max_tokens = 2
    engine.step([5], range(3), prompt=3)
    engine.step([5], range(3, 4))
    assert engine.rows() == [0, 1, 2, 3]


def test_rows_without_a_spare_page_are_never_mistaken_for_the_new_ones(engine):
    engine.step([5, 2, 7, 0], range(SPARE * BLOCK + 1), prompt=SPARE * BLOCK + 1)
    assert engine.rows() == [*range(SPARE * BLOCK + 1)]
    engine.step(finished=["a"])
    assert engine.rows() is None
    engine.assert_nothing_is_left()


@pytest.mark.parametrize("returned", [False, True])
def test_a_preempted_sequence_keeps_its_old_pages_until_the_new_ones_have_as_many(engine, returned):
    engine.step([5, 2, 7], range(9), prompt=9)
    engine.step(preempted=["a"])
    assert (engine.rows(), engine.table.preempted) == ([*range(9)], True)
    for _ in range(2):  # the second preemption comes before it has caught up
        engine.step([1, 0, 3], range(4), prompt=9)
        assert engine.rows() == [*range(9)]
        engine.step(preempted=["a"])
    if returned:
        engine.table.give_back()
        assert engine.table.length == 0
    engine.step([4, 6, 1], range(10), prompt=9)
    assert (engine.rows(), engine.table.preempted) == ([*range(10)], False)
    engine.step(finished=["a"])
    assert engine.rows() == [*range(10)]
    engine.assert_nothing_is_left()
