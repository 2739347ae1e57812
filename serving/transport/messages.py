"""The messages from a worker to its replica, with one type for each. They are sent in batches."""

from typing import NamedTuple

import pyarrow as pa


class RowsInArena(NamedTuple):
    """The worker has written consecutive rows of a sequence into the arena."""

    sequence: str
    start: int  # the position of the first row
    place: range  # in the arena
    piece: str | None = None  # if they are a new piece, the key under which the replica keeps it


class Rows(NamedTuple):
    """What `RowsInArena` becomes once the replica has opened it."""

    sequence: str
    start: int
    rows: pa.Buffer
    piece: str | None = None


class PieceReference(NamedTuple):
    """The sequence's rows from `start` on are a piece that the replica already keeps."""

    sequence: str
    start: int
    piece: str


class PieceEviction(NamedTuple):
    """The worker will not refer to this piece again, so the replica need not keep it."""

    piece: str


class RowsLost(NamedTuple):
    """The sequence ended while the arena had no room for its rows from `start` on."""

    sequence: str
    start: int


Sent = RowsInArena | PieceReference | PieceEviction | RowsLost
Received = Rows | PieceReference | PieceEviction | RowsLost
