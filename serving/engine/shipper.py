"""Takes rows from the shadow cache to the relay, without ever waiting for it."""

import socket
import threading
from collections import OrderedDict
from queue import SimpleQueue

import numpy as np
import pyarrow as pa

from pipelines.snapshot import Layout, Segment, encode
from pipelines.wire import Wire
from serving.engine.memory import lazy_bytes
from serving.engine.shadow import Shadow

SEGMENT_BYTES = 32 * 2**20
PIECE_ROWS = 256  # rounded up to whole blocks


class Shipper:
    """Copies rows into a ring, and a thread sends them from there."""

    def __init__(
        self, layout: Layout, shadow: Shadow, ring_bytes: int, address: str, kept_bytes: int = 0
    ) -> None:
        """The relay keeps up to `kept_bytes` of pieces, as `serving.pieces` describes."""
        self.shadow = shadow
        self.schema = layout.to_schema()
        self.segment_rows = max(1, SEGMENT_BYTES // layout.row_bytes)
        self.ring = lazy_bytes(max(1, ring_bytes // layout.row_bytes), layout.row_bytes)
        self.piece_rows = -(-PIECE_ROWS // shadow.block_size) * shadow.block_size
        self.max_kept = min(kept_bytes // layout.row_bytes, len(self.ring)) // self.piece_rows
        self.kept: OrderedDict[str, None] = OrderedDict()  # keys, the least recently used first
        # Rows ever put, flushed and sent. Each counter has one thread that writes to it.
        self.put = self.flushed = self.sent = 0
        self.cursor = 0
        self.batch: list[Segment] = []
        self.queue: SimpleQueue[tuple[list[Segment], int]] = SimpleQueue()
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
        self.writer = pa.ipc.new_stream(Wire(connection), self.schema)
        self.writer.write_batch(pa.RecordBatch.from_pylist([], self.schema))  # sends the schema
        threading.Thread(target=self._send, name="shipper", daemon=True).start()

    def ship(self, sequence: str, start: int, slots: np.ndarray) -> int:
        """Ship the rows at `slots`, [n, layers], for as far as there is room. Returns how many."""
        done = 0
        while count := min(
            len(slots) - done, self.segment_rows, self._room(), len(self.ring) - self.cursor
        ):
            rows = self._gather(slots[done : done + count])
            self.batch.append(Segment(sequence, start + done, rows))
            done += count
            if self.put - self.flushed >= self.segment_rows // 2:
                self.flush()  # so that it travels while the next is gathered
        return done

    def ship_piece(self, sequence: str, start: int, blocks: np.ndarray) -> bool:
        """Ship the piece in `blocks`, [n, layers], or only its key. Returns whether it had room."""
        key, rows = self.shadow.name(blocks), None
        if key not in self.kept:
            room, tail = self._room(), len(self.ring) - self.cursor
            skipped = tail if tail < self.piece_rows else 0  # a piece does not wrap around
            if skipped + self.piece_rows > room:
                return False
            self._advance(skipped)
            rows = self._gather(self.shadow.slots(blocks))
            if len(self.kept) == self.max_kept:
                self.batch.append(Segment("", 0, None, shared=self.kept.popitem(last=False)[0]))
        self.kept[key] = None
        self.kept.move_to_end(key)
        self.batch.append(Segment(sequence, start, rows, shared=key))
        return True

    def _room(self) -> int:
        used = self.put - self.sent
        if not used:
            self.cursor = 0  # a ring that keeps up touches only its first pages
        return len(self.ring) - used

    def _gather(self, slots: np.ndarray) -> pa.Buffer:
        rows = self.ring[self.cursor : self.cursor + len(slots)]
        self.shadow.read(slots, rows)
        self._advance(len(slots))
        return pa.py_buffer(rows)

    def _advance(self, count: int) -> None:
        self.cursor = (self.cursor + count) % len(self.ring)
        self.put += count

    def report_lost(self, sequence: str, start: int) -> None:
        self.batch.append(Segment(sequence, start, None))

    def flush(self) -> None:
        if self.batch:
            self.queue.put((self.batch, self.put))
            self.batch, self.flushed = [], self.put

    def _send(self) -> None:
        try:
            while True:
                segments, put = self.queue.get()
                self.writer.write_table(encode(self.schema, segments))
                self.sent = put
        except ConnectionError:
            pass  # the replica is gone, and this process follows it
