"""Both ends of an arena, and copies that are split between threads."""

import os

import numpy as np
import pytest
import torch

from serving.engine.worker import memory
from serving.engine.worker.shadow import Shadow
from serving.transport.arena import ReplicaArena, WorkerArena, new_file
from tests.serving.engine.worker.test_tracker import LAYOUT


def ends(rows):
    file = new_file(rows * LAYOUT.row_bytes, LAYOUT.row_bytes)
    try:
        return WorkerArena(file, LAYOUT.row_bytes), ReplicaArena(file, LAYOUT.row_bytes)
    finally:
        os.close(file)


@pytest.mark.parametrize("seed", range(5))
def test_borrowed_rows_never_change_and_all_room_comes_back(seed):
    (worker, replica), draw, held, short = ends(50), np.random.default_rng(seed), [], 0
    for value in range(1000):
        worker.reclaim()
        assert worker.room == 50 - sum(len(rows) for rows, _ in held) // LAYOUT.row_bytes
        count, room = int(draw.integers(1, 20)), worker.room
        place = worker.reserve(count)
        assert len(place) <= count
        assert bool(place) == bool(room)
        short += 0 < len(place) < min(count, room)
        if place:
            worker.rows[place.start : place.stop] = value % 256
            held.append((replica.borrow(place), value % 256))
        assert all(set(rows.to_pybytes()) == {own} for rows, own in held)
        held = [each for each in held if draw.random() < 0.85]
    assert short, "the arena was never in fragments"
    held.clear()
    worker.reclaim()
    assert worker.reserve(50) == range(50)


def test_a_view_of_a_slice_keeps_the_whole_place():
    worker, replica = ends(4)
    view = LAYOUT.tensor(replica.borrow(worker.reserve(4)).slice(LAYOUT.row_bytes))[1:]
    worker.reclaim()
    assert not worker.room
    worker.rows.view(np.float32)[:] = 7
    assert torch.equal(view, torch.full((2, 1, 2, 2), 7.0))
    del view
    worker.reclaim()
    assert worker.room == 4


def test_a_piece_gets_one_whole_place_or_none():
    worker, replica = ends(6)
    first, kept, last = (replica.borrow(worker.reserve(2)) for _ in range(3))
    del first, last
    worker.reclaim()
    assert (worker.room, worker.reserve(4, least=4)) == (4, range(0))
    del kept
    worker.reclaim()
    assert worker.reserve(4, least=4) == range(4)


def test_large_copies_in_parts_equal_whole_ones(monkeypatch):
    monkeypatch.setattr(memory, "PART_BYTES", 64)
    draw, shadow = np.random.default_rng(0), Shadow(LAYOUT, 16, 4)
    slots, order = draw.permutation(64)[:61, None], draw.permutation(61)
    rows = draw.integers(256, size=(61, LAYOUT.row_bytes), dtype=np.uint8)
    shadow.write(slots, rows)
    shadow.read(slots[order], found := np.empty_like(rows))
    assert np.array_equal(shadow.cells[slots[:, 0]], rows)
    assert np.array_equal(found, rows[order])
