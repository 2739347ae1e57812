"""From the tap through staging into the shadow cache, with a ring that the steps overrun."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from analyzers.heads import Heads
from pipelines.formats.snapshot import Layout
from serving.engine.config import shadow_budget
from serving.engine.worker import follower, memory, staging
from serving.engine.worker.follower import Follower
from serving.engine.worker.memory import limit_cache
from serving.engine.worker.shadow import ShadowWriter
from serving.engine.worker.tap import Target, write_rows_torch, write_rows_triton
from serving.settings.model import Settings
from tests.support.harness import wait_until

TOKENS, BLOCK, BLOCKS, DIM = 8, 4, 6, 64
HEADS = Heads(layers=(0, 1), heads=(0,), key_head_of=(0,), dim=DIM, scales=(1.0, 1.0))
LAYOUT = Layout(model="model", dtype="float32", heads=HEADS)


class Engine:
    """Every number in a token's row is the same. The second layer has its slots in reverse."""

    def __init__(self, device):
        self.device = torch.device(device)
        self.staging = staging.Staging(LAYOUT, TOKENS, self.device)
        self.shadow, self.tracker = ShadowWriter(LAYOUT, BLOCKS, BLOCK, 0), Mock()
        self.follower = Follower(self.staging, self.shadow, self.tracker)
        self.heads = torch.tensor([0, 0], device=device)
        self.slots = torch.full((2, TOKENS), -1, device=device)
        self.values = torch.zeros(TOKENS, 1, DIM, device=device)
        self.forward()
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.forward()
            self.forward = graph.replay

    def forward(self):
        write = write_rows_triton if self.values.is_cuda else write_rows_torch
        rows, slots, half = self.staging.rows, self.staging.slots, self.staging.half
        for i in range(2):
            target = Target(rows[:, :, i], slots[:, :, i], half)
            write(target, self.slots[i], self.values, self.values, self.heads, 1)

    def step(self, slots=(), value=0, copies=None):
        step = SimpleNamespace(total_num_scheduled_tokens=len(slots), kv_cache_block_copies=copies)
        self.follower.before_forward(step)
        if len(slots):
            self.slots[:, : len(slots)] = torch.from_numpy(both(slots).T.copy()).to(self.device)
            self.values.fill_(value)
            self.forward()
        self.follower.after_forward(step)
        self.slots.fill_(-1)
        self.forward()  # a dummy run

    def held(self):
        """What each slot has once the follower has caught up, as [slots, layers]."""
        done = threading.Event()
        self.tracker.before_forward.side_effect = lambda step: step is last and done.set()
        last = SimpleNamespace(total_num_scheduled_tokens=0, kv_cache_block_copies=None)
        self.follower.after_forward(last)
        assert done.wait(30)
        return self.look()

    def look(self):
        blocks, offsets = np.divmod(both(range(BLOCKS * BLOCK)), BLOCK)
        cells = self.shadow.cells[self.shadow.cells_of(self.shadow.page_of[blocks], offsets)]
        rows = cells.view(np.float32).reshape(-1, 2, 2 * DIM)
        assert (rows == rows[..., :1]).all()
        return rows[..., 0]


def both(slots):
    slots = np.array(slots)
    return np.stack([slots, np.where(slots < 0, -1, BLOCKS * BLOCK - 1 - slots)], 1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def engine(request, monkeypatch):
    monkeypatch.setattr(staging, "RING_BYTES", 0)
    monkeypatch.setattr(staging, "COPY_BYTES", 3 * LAYOUT.row_bytes)
    return Engine(request.param)


def test_every_write_lands_in_order(engine):
    draw, expected = np.random.default_rng(0), np.zeros(BLOCKS * BLOCK + 1)
    seen = []

    def look(_step, _accepted):
        seen.append(engine.look()[:, 0].tolist())

    engine.tracker.after_forward.side_effect, history = look, []
    for value in range(1, 200):
        slots = draw.permutation(np.arange(-1, BLOCKS * BLOCK))[: draw.integers(TOKENS + 1)]
        engine.step(slots, value)
        expected[slots] = value
        history.append(expected[:-1].tolist())
    assert (engine.held() == expected[:-1, None]).all()
    assert seen[: len(history)] == history


def test_a_block_is_copied_before_the_step_writes(engine):
    engine.step(range(4), 1)
    engine.step([0, 11], 2, copies=[(0, 2)])
    assert engine.held()[:12, 0].tolist() == [2, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1, 2]


def test_the_engine_waits_for_a_full_ring(engine):
    moving = threading.Event()
    engine.tracker.before_forward.side_effect = lambda _: moving.wait()
    for value in (1, 2, 3):
        engine.step(range(8 * value - 8, 8 * value), value)
    with ThreadPoolExecutor(1) as thread:
        step = SimpleNamespace(total_num_scheduled_tokens=1)
        waiting = thread.submit(engine.follower.before_forward, step)
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        moving.set()
    engine.step([0], 4)
    assert engine.held()[:, 1].tolist() == [4, *[1] * 7, *[2] * 8, *[3] * 8]


@pytest.mark.parametrize("release", ["pages return", "ring is full", "time is up"])
def test_rows_wait_in_the_ring_for_lent_pages_but_never_hold_up_the_engine(
    engine, release, monkeypatch
):
    shadow, row = engine.shadow, np.empty((1, LAYOUT.row_bytes), np.uint8)
    engine.step(range(8), 1)
    engine.held()
    lent = shadow.lend(both([0, 4]) // BLOCK)  # two pages of the first layer, and one spare
    engine.tracker.patience = 0.3 if release == "time is up" else 600
    pauses = threading.Semaphore(0)
    monkeypatch.setattr(follower, "time", Mock(wraps=time, sleep=lambda _: pauses.release()))
    engine.step(range(8), 2)
    assert pauses.acquire(timeout=30)
    if release == "pages return":
        assert shadow.read(lent[1:], np.array([0]), row).all()
        assert row.view(np.float32)[0, 0] == 1
        shadow.give_back(lent)
    for _ in range(staging.RING_STEPS * (release == "ring is full")):
        engine.step(range(8), 2)
    wait_until(lambda: not shadow.read(lent[1:], np.array([0]), row).any())
    if release != "pages return":
        shadow.give_back(lent)
    assert engine.held()[:8, 0].tolist() == [2] * 8


def test_the_engine_fails_with_its_follower(engine):
    engine.tracker.before_forward.side_effect = KeyError("broken")

    def run():
        for _ in range(staging.RING_STEPS + 1):
            engine.step(range(TOKENS))

    for _ in range(2):
        with pytest.raises(RuntimeError, match="missed a step"):
            run()


def test_replicas_on_one_machine_divide_the_default_budget():
    whole = shadow_budget(Settings())
    assert shadow_budget(Settings(replicas=2, max_replicas=4)) == whole // 4
    assert shadow_budget(Settings(replicas=2, node_groups=True)) == whole
    assert shadow_budget(Settings(replicas=2, shadow_bytes="1GiB")) == 2**30


@pytest.mark.parametrize("most", [0, 5, 20_000_001, 2**40])
def test_no_more_memory_is_allocated_at_start_than_allowed(most):
    shadow = ShadowWriter(LAYOUT, 10_000, BLOCK, 0, most)
    allocated = os.fstat(shadow.file).st_blocks * 512
    assert 0 <= allocated - min(most, shadow.pages.nbytes) < 2**22  # the counters, and a huge page


@pytest.mark.parametrize(
    ("budget", "least", "size", "warning"),
    [
        (30, 5, 105, None),
        (20, 5, 60, "raise --shadow-bytes"),
        (20, 8, 80, "lower --max-model-len"),
        (20, 99, 105, "lower --max-model-len"),
    ],
)
def test_the_cache_follows_the_budget_or_the_log_says_so(budget, least, size, warning, monkeypatch):
    monkeypatch.setattr(memory, "logger", logger := Mock())
    assert limit_cache(105, budget, least, block=10, block_shadow=3) == size
    said = [warning in call.args[0] for call in logger.warning.call_args_list]
    assert said == [True] * bool(warning)
