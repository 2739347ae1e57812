"""The engine's workers as one source of rows. Under tensor parallelism each has some heads."""

import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import numpy as np
import pyarrow as pa
import torch

from pipelines.formats.snapshot import Layout, as_buffer
from serving.transport.arena import ReplicaArena
from serving.transport.messages import Received, Rows, RowsInArena, Sent
from serving.transport.pieces import Claim


class RankRows(list[pa.Buffer]):
    """The rows of the same positions from each rank, not yet joined."""

    claims: tuple[Claim, ...] = ()  # one for each rank, if the rows are a whole piece

    @property
    def size(self) -> int:
        return sum(part.size for part in self)


class RankMerger:
    """Joins the ranks' layouts and rows into those that a single worker would have sent."""

    def __init__(self, layouts: list[Layout]) -> None:
        self.layouts = layouts
        self.row_bytes = tuple(layout.row_bytes for layout in layouts)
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
        self.layout = layouts[0].model_copy(update={"heads": heads})
        self.schema = self.layout.to_schema()

    def join(self, parts: RankRows) -> pa.Buffer:
        if len(parts) == 1:
            return parts[0]
        queries: list[torch.Tensor] = []
        keys: dict[int, torch.Tensor] = {}
        for layout, part in zip(self.layouts, parts, strict=True):
            own_queries, own_keys = layout.heads.split(layout.tensor(part))
            queries.append(own_queries)
            # Where ranks outnumber key heads, several hold the same one.
            keys.update(zip(layout.heads.key_heads, own_keys.split(1, -2), strict=True))
        return as_buffer(torch.cat([*queries, *keys.values()], -2))


def listen(
    address: str,
    ranks: int,
    take: Callable[[int, list[Received] | Exception], object],
    in_place: Callable[[RowsInArena], bool] = lambda _: False,
) -> Future[RankMerger]:
    """Accepts the workers. A thread for each then calls `take` with its rank and each batch.

    The last call brings the exception that ended the connection. Rows stay in the arena if
    `in_place` says so, and otherwise are copied out of it.
    """
    listener, merger = socket.create_server(address, family=socket.AF_UNIX), Future[RankMerger]()

    def accept() -> None:
        with listener:
            workers = [_Worker(listener.accept()[0]) for _ in range(ranks)]
        workers.sort(key=lambda worker: worker.layout.heads.heads)
        merger.set_result(RankMerger([worker.layout for worker in workers]))
        for rank, worker in enumerate(workers):
            threading.Thread(target=read, args=(rank, worker), name="rows", daemon=True).start()

    def read(rank: int, worker: _Worker) -> None:
        try:
            while True:
                take(rank, [worker.open(each, in_place) for each in worker.connection.recv()])
        except EOFError:
            take(rank, ConnectionError("the engine's worker has stopped"))
        except Exception as error:
            take(rank, error)

    threading.Thread(target=accept, name="ranks", daemon=True).start()
    return merger


class _Worker:
    """The replica's end of a `Shipper`."""

    def __init__(self, end: socket.socket) -> None:
        self.connection = Connection(end.detach())
        self.layout: Layout = self.connection.recv()
        self.arena = ReplicaArena(file := recv_handle(self.connection), self.layout.row_bytes)
        os.close(file)

    def open(self, message: Sent, in_place: Callable[[RowsInArena], bool]) -> Received:
        if not isinstance(message, RowsInArena):
            return message
        rows = self.arena.borrow(message.place)
        rows = rows if in_place(message) else pa.py_buffer(np.copy(rows))
        return Rows(message.sequence, message.start, rows, message.piece)
