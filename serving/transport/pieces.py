"""Pieces: runs of a cached prefix's rows, which a worker sends once and then refers to by key.

The worker decides which pieces the replica keeps, and bounds their number. `messages.py` has the
messages that bring a piece, refer to it and evict it.
"""

import threading
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import pyarrow as pa

PIECE_SHARE = 1 / 2  # of --queue-bytes, that the kept pieces may take


@dataclass
class Piece:
    key: str
    rows: pa.Buffer  # from one rank
    stored: Any = None  # on the first rank's piece: the ObjectRef of all ranks' rows, once stored
    storing: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class Claim:
    """Counts a piece against --queue-bytes, once, while any sequence's queued rows refer to it.

    All those rows hold the same claim, and `Pieces` holds it weakly, so it ends with the last.
    """

    piece: Piece


class Pieces:
    """The pieces from one rank, by key. Each has `size` bytes."""

    def __init__(self) -> None:
        self.kept: dict[str, Piece] = {}
        self.claims: WeakValueDictionary[str, Claim] = WeakValueDictionary()
        self.size = 0

    @property
    def nbytes(self) -> int:
        """The bytes of the pieces that wait for an analyzer, evicted ones included."""
        return len(self.claims) * self.size

    def keep(self, key: str, rows: pa.Buffer) -> None:
        claim = self.claims.get(key)
        self.kept[key] = claim.piece if claim else Piece(key, rows)
        self.size = rows.size

    def drop(self, key: str) -> None:
        del self.kept[key]

    def claim(self, key: str) -> Claim:
        return self.claims.setdefault(key, Claim(self.kept[key]))
