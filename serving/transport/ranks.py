"""The engine's workers as one source of rows. Under tensor parallelism each has some heads."""

import hashlib
import os
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

import numpy as np
import pyarrow as pa
import torch

from pipelines.formats.snapshot import Layout, as_buffer
from serving.transport.shadow import Shadow, Shape
from serving.transport.table import Computed, PageTable

Wanted = Sequence[tuple[PageTable, np.ndarray]]  # positions in several sequences, at least one each


class RankMerger:
    """Joins the ranks' layouts and rows into those that a single worker would have sent."""

    def __init__(self, layouts: list[Layout], up_projections: Sequence[bytes] = ()) -> None:
        self.layouts = layouts
        self.up_projection = b"".join(up_projections)
        each = [layout.heads for layout in layouts]

        def by_layer(name: str) -> tuple | None:
            ranks = [getattr(heads, name) for heads in each]
            return ranks[0] and tuple(sum(layer, ()) for layer in zip(*ranks, strict=True))

        heads = replace(
            each[0],
            heads=sum((heads.heads for heads in each), ()),
            key_head_of=sum((heads.key_head_of for heads in each), ()),
            alibi_slopes=by_layer("alibi_slopes"),
            sinks=by_layer("sinks"),
        )
        if latent := layouts[0].latent:
            digest = hashlib.sha256(self.up_projection).hexdigest()
            latent = latent.model_copy(update={"digest": digest})
        self.layout = layouts[0].model_copy(update={"heads": heads, "latent": latent})
        self.schema = self.layout.to_schema()
        self.widest_row_bytes = max(self.layout.row_bytes, self.layout.expanded.row_bytes)

    def join(self, parts: list[pa.Buffer]) -> pa.Buffer:
        if len(parts) == 1:
            return parts[0]
        queries: list[torch.Tensor] = []
        keys: dict[int, torch.Tensor] = {}
        for layout, part in zip(self.layouts, parts, strict=True):
            rows, count = layout.tensor(part), len(layout.heads.heads)
            queries.append(rows[:, :, :count])
            # Where ranks outnumber key heads, several hold the same one. All hold the latent key.
            own = rows[:, :, count:].split(1, -2)
            numbers = range(len(own)) if layout.latent else layout.heads.key_heads
            keys.update(zip(numbers, own, strict=True))
        return as_buffer(torch.cat([*queries, *keys.values()], -2))

    def expand(self, rows: pa.Buffer) -> pa.Buffer:
        """Joined rows as they are stored, with each head's own key."""
        if not (latent := (layout := self.layout).latent):
            return rows
        return as_buffer(latent.expand(layout.heads, layout.tensor(rows), self._matrices))

    @cached_property
    def _matrices(self) -> torch.Tensor:
        return self.layout.up_projection(self.up_projection, torch.device("cpu"))


class Ranks(RankMerger):
    """The replica's view of all its workers' shadow caches."""

    def __init__(self, shadows: list[Shadow]) -> None:
        super().__init__([s.layout for s in shadows], [s.up_projection for s in shadows])
        self.shadows = shadows
        self.block_size = shadows[0].block_size

    def new_rooms(self, count: int) -> list[np.ndarray]:
        """Memory to read `count` rows into. Reusing it saves the page faults."""
        return [np.empty((count, layout.row_bytes), np.uint8) for layout in self.layouts]

    def read(self, wanted: Wanted, rooms: list[np.ndarray] | None = None) -> list[pa.Buffer | None]:
        """The rows of each item, or None if some were overwritten. One copy serves all items."""
        tables = [table.ranks for table, _ in wanted]
        edges = np.cumsum([0, *(len(positions) for _, positions in wanted)])
        offsets = np.concatenate([positions for _, positions in wanted]) % self.block_size
        parts = [room[: len(offsets)] for room in rooms or self.new_rooms(len(offsets))]
        right = np.ones(len(offsets), bool)
        for rank, shadow in enumerate(self.shadows):
            pairs = zip(tables, wanted, strict=True)
            versions = [own[rank].versions[at // self.block_size] for own, (_, at) in pairs]
            right &= shadow.read(np.vstack(versions), offsets, parts[rank])
        moved = any(own is not table.ranks for own, (table, _) in zip(tables, wanted, strict=True))
        if moved and not right.all():  # a preempted sequence has just got other pages
            return self.read(wanted, rooms)
        rows, size = self.join([*map(pa.py_buffer, parts)]), self.layout.row_bytes
        whole = np.logical_and.reduceat(right, edges[:-1]).tolist()
        ranges = zip(edges.tolist(), edges[1:].tolist(), whole, strict=False)
        return [rows[start * size : end * size] if fine else None for start, end, fine in ranges]


def connect(address: str, file: int, shape: Shape) -> Callable[[list[Computed]], None]:
    """For a worker: shares its shadow cache. Returns the function that sends its messages."""
    with socket.socket(socket.AF_UNIX) as end:
        end.connect(address)
        connection = Connection(end.detach())
    connection.send(shape)
    send_handle(connection, file, None)

    def send(batch: list[Computed]) -> None:
        with suppress(ConnectionError):  # the replica is gone, and this process follows it
            connection.send(batch)

    return send


def listen(
    address: str, count: int, take: Callable[[int, list[Computed] | Exception], object]
) -> Future[Ranks]:
    """Accepts the workers. A thread for each then calls `take` with its rank and each batch.

    The last call brings the exception that ended the connection.
    """
    listener, ranks = socket.create_server(address, family=socket.AF_UNIX), Future[Ranks]()

    def accept() -> None:
        with listener:
            workers = [_open(Connection(listener.accept()[0].detach())) for _ in range(count)]
        workers.sort(key=lambda worker: worker[1].layout.heads.heads)
        ranks.set_result(Ranks([shadow for _, shadow in workers]))
        for rank, (connection, _) in enumerate(workers):
            threading.Thread(target=read, args=(rank, connection), name="rank", daemon=True).start()

    def read(rank: int, connection: Connection) -> None:
        try:
            while True:
                take(rank, connection.recv())
        except EOFError:
            take(rank, ConnectionError("the engine's worker has stopped"))
        except Exception as error:
            take(rank, error)

    threading.Thread(target=accept, name="ranks", daemon=True).start()
    return ranks


def _open(connection: Connection) -> tuple[Connection, Shadow]:
    shape = connection.recv()
    shadow = Shadow(file := recv_handle(connection), shape)
    os.close(file)
    return connection, shadow
