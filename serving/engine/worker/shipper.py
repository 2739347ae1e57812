"""Takes rows from the shadow cache to the relay, without ever waiting for it."""

import os
import socket
import threading
from collections import OrderedDict
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from queue import SimpleQueue

import numpy as np

from pipelines.formats.snapshot import Layout
from serving.engine.worker.shadow import Shadow
from serving.transport.arena import WorkerArena, new_file
from serving.transport.messages import PieceEviction, PieceReference, RowsInArena, RowsLost, Sent

SEGMENT_BYTES = 32 * 2**20  # of the rows in one message
BATCH_BYTES = 4 * SEGMENT_BYTES  # a batch this large leaves without waiting for the step's end
PIECE_ROWS = 256  # rounded up to whole blocks


class Shipper:
    """Copies rows into the arena, and has a thread send the relay a message about them.

    Call `flush` before the shadow changes. Copies are put off until then and made in one go, since
    each one takes the GIL from the engine's step.
    """

    def __init__(
        self, layout: Layout, shadow: Shadow, arena_bytes: int, address: str, piece_bytes: int = 0
    ) -> None:
        """The relay keeps up to `piece_bytes` of shared pieces."""
        self.shadow = shadow
        self.segment_rows = max(1, SEGMENT_BYTES // layout.row_bytes)
        self.batch_rows = BATCH_BYTES // layout.row_bytes
        self.piece_rows = -(-PIECE_ROWS // shadow.block_size) * shadow.block_size
        self.max_kept = min(piece_bytes, arena_bytes) // layout.row_bytes // self.piece_rows
        self.kept: OrderedDict[str, None] = OrderedDict()  # keys, the least recently used first
        self.batch: list[Sent] = []
        self.slots: list[np.ndarray] = []  # in the shadow, of the rows that are yet to be copied
        self.place = range(0)  # in the arena, for those rows
        self.queue: SimpleQueue[list[Sent]] = SimpleQueue()
        with socket.socket(socket.AF_UNIX) as end:
            end.connect(address)
            self.connection = Connection(end.detach())
        file = new_file(arena_bytes, layout.row_bytes)
        self.arena = WorkerArena(file, layout.row_bytes)
        self.connection.send(layout)
        send_handle(self.connection, file, None)
        os.close(file)
        threading.Thread(target=self._send, name="shipper", daemon=True).start()

    def ship(self, sequence: str, start: int, slots: np.ndarray) -> int:
        """Ships as many of the rows at `slots`, [n, layers], as have room. Returns how many."""
        done = 0
        while place := self.arena.reserve(min(len(slots) - done, self.segment_rows)):
            self._put(RowsInArena(sequence, start + done, place), slots[done : done + len(place)])
            done += len(place)
        return done

    def ship_piece(self, sequence: str, start: int, blocks: np.ndarray) -> bool:
        """Ship the piece in `blocks`, [n, layers], or only its key. Returns whether it had room."""
        if (key := self.shadow.key_of(blocks)) in self.kept:
            self.kept.move_to_end(key)
            self.batch.append(PieceReference(sequence, start, key))
            return True
        if not (place := self.arena.reserve(self.piece_rows, least=self.piece_rows)):
            return False
        if len(self.kept) == self.max_kept:
            self.batch.append(PieceEviction(self.kept.popitem(last=False)[0]))
        self.kept[key] = None
        self._put(RowsInArena(sequence, start, place, key), self.shadow.slots(blocks))
        return True

    def report_lost(self, sequence: str, start: int) -> None:
        self.batch.append(RowsLost(sequence, start))

    def flush(self) -> None:
        if self.batch:
            self._copy()
            self.queue.put(self.batch)
            self.batch = []

    def _put(self, message: RowsInArena, slots: np.ndarray) -> None:
        if message.place.start != self.place.stop:
            self._copy()
        self.place = range(message.place.start - len(self.place), message.place.stop)
        self.slots.append(slots)
        self.batch.append(message)
        if len(self.place) >= self.batch_rows:
            self.flush()

    def _copy(self) -> None:
        if self.slots:
            rows = self.arena.rows[self.place.start : self.place.stop]
            self.shadow.read(np.concatenate(self.slots), rows)
            self.slots, self.place = [], range(0)

    def _send(self) -> None:
        with suppress(ConnectionError):  # the replica is gone, and this process follows it
            while True:
                self.connection.send(self.queue.get())
